//! The workload's own PID 1: this program run again, to make the namespaces, keep them alive and reap orphans.
//!
//! It holds nothing and does nothing else, so systemd can take its place.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::boot::{CGROUPS, mount, mount_with};
use crate::{container, disks, identity, jobs, systemd, tools};

pub const ROLE: &str = "stub";
pub const READY: &str = "ready";
/// A variable. With it /run stays on the disk, where a build's step is expected to leave things.
pub const KEEP_RUN: &str = "KEEP_RUN";

/// Prints one line, [`READY`] or why not. A line on stdin, of arguments as JSON, makes it systemd.
#[expect(unsafe_code)]
pub fn main() -> ! {
    if let Err(error) = build() {
        println!("{error:#}");
        std::process::exit(1);
    }
    // SAFETY: ignoring a signal installs no handler. For this one it makes the kernel reap every child at once.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    println!("{READY}");
    if let Some(Ok(arguments)) = std::io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .map(|line| serde_json::from_str(&line))
        && let Err(error) = systemd::take_over(arguments)
    {
        eprintln!("init: cannot run systemd: {error}");
    }
    loop {
        std::thread::park();
    }
}

const TAME: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

#[expect(unsafe_code)]
fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and that flag is never given.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | flags) }
}

/// In a machine, the argument names the workload's cgroup.
fn build() -> anyhow::Result<()> {
    let Some(cgroup) = std::env::args().nth(2) else {
        unshare(UnshareFlags::empty())?;
        let program = container::copy_mounts("/init")?;
        return container::enter_root()
            .and_then(|()| furnish(program))
            .and_then(|()| container::finish_stub());
    };
    fs::write(format!("{cgroup}/cgroup.procs"), "0")?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    unshare(UnshareFlags::NEWCGROUP)?;
    let program = container::copy_mounts("/init")?;
    for outer in ["/proc", "/sys"] {
        rustix::mount::unmount(outer, UnmountFlags::DETACH)?;
    }
    // Rootless containers may mount /proc only while some copy of it has nothing bound over it. This hidden one is that.
    mount("proc", "/proc", "proc", "")?;
    // `pivot_root` refuses an initramfs. Covering it serves as well: whoever joins the namespace lands on top.
    std::env::set_current_dir(disks::ROOT)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;

    mount_with("proc", "/proc", "proc", TAME, "")?;
    mount_with("sysfs", "/sys", "sysfs", TAME, "")?;
    mount_with("cgroup2", CGROUPS, "cgroup2", TAME, "")?;
    mount("devtmpfs", "/dev", "devtmpfs", "")?;
    furnish(program)?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::SHARED | MountPropagationFlags::REC,
    )?;

    // A cgroup that hands controllers down may hold no process itself. The name is the one that systemd uses.
    fs::create_dir(format!("{CGROUPS}/init.scope"))?;
    fs::write(format!("{CGROUPS}/init.scope/cgroup.procs"), "0")?;
    fs::write(format!("{CGROUPS}/cgroup.subtree_control"), "+cpu +pids")?;
    Ok(jobs::drop_capabilities()?)
}

/// What every workload has in /dev, /run and /proc. `program` is a mount of this one.
fn furnish(program: std::os::fd::OwnedFd) -> anyhow::Result<()> {
    mount(
        "devpts",
        "/dev/pts",
        "devpts",
        "gid=5,mode=620,ptmxmode=666",
    )?;
    mount_with("tmpfs", "/dev/shm", "tmpfs", TAME, "mode=1777")?;
    if std::env::var_os(KEEP_RUN).is_none() {
        fs::create_dir_all("/run").and_then(|()| std::env::set_current_dir("/run"))?;
        mount_with("tmpfs", "/run", "tmpfs", TAME, "mode=755,size=20%")?;
        copy_covered(Path::new("."), &mut 10_000);
        std::env::set_current_dir("/")?;
        mount_with("tmpfs", "/run/lock", "tmpfs", TAME, "mode=1777,size=5m")?;
        // What the workload has done to its own folders must never keep it from booting.
        if let Err(error) = tools::install(program) {
            eprintln!("init: the workload has no `tools`: {error:#}");
        }
    }
    for (name, target) in [
        ("fd", "fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ] {
        let _ = symlink(format!("/proc/self/{target}"), format!("/dev/{name}")); // An earlier stub may have made it.
    }
    // Through this file root could crash the kernel with one `echo`. A kernel may be built without it.
    let _ = rustix::mount::mount_bind("/dev/null", "/proc/sysrq-trigger");
    // Root in an earlier workload may have removed the file.
    let _ = rustix::mount::mount_bind(identity::BOOT_ID, "/proc/sys/kernel/random/boot_id");
    Ok(())
}

/// Copies what it can from the template's /run, which is the working folder, into the one that covers it. Images keep
/// their servers' folders there.
fn copy_covered(folder: &Path, left: &mut usize) {
    for from in fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        let (to, Ok(about), 1..) = (
            Path::new("/run").join(&from),
            from.symlink_metadata(),
            *left,
        ) else {
            return;
        };
        *left -= 1;
        let made = match about.file_type() {
            kind if kind.is_dir() => fs::create_dir(&to).map(|()| copy_covered(&from, left)),
            // Init mounts over this one.
            kind if kind.is_symlink() && from != Path::new("./lock") => {
                fs::read_link(&from).and_then(|target| symlink(target, &to))
            }
            kind if kind.is_file() => fs::copy(&from, &to).map(drop),
            _ => continue,
        };
        if made
            .and_then(|()| lchown(&to, Some(about.uid()), Some(about.gid())))
            .is_ok()
            && !about.is_symlink()
        {
            let _ = fs::set_permissions(&to, about.permissions());
        }
    }
}
