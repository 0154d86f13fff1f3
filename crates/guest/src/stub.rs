//! The workload's own PID 1: this program run again, to make the namespaces, keep them alive and
//! reap orphans.
//!
//! It holds nothing and does nothing else, so systemd can take its place.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use dormouse_link::container::ROOT;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::mounts::{self, CGROUPS, mount, mount_with};
use crate::threads::unshare;
use crate::{boot_id, container, jobs, systemd, tools};

/// The stub's first argument. In a VM, the second is the path of the workload's cgroup.
pub const ROLE: &str = "stub";
/// The line that the stub prints once it has set the workload up.
pub const READY: &str = "ready";
/// With this variable set, /run stays on the disk, where a build's step is expected to leave
/// things.
pub const KEEP_RUN: &str = "KEEP_RUN";

const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
/// The most entries of the template's /run that are copied.
const MAX_RUN_ENTRIES: usize = 10_000;

/// Prints one line, which is [`READY`] or an error. A line on stdin, of arguments as JSON, then
/// makes the stub become systemd.
#[expect(unsafe_code)]
pub fn main() -> ! {
    let set_up = match std::env::args().nth(2) {
        Some(cgroup) => set_up_in_vm(&cgroup),
        None => set_up_in_container(),
    };
    if let Err(error) = set_up {
        println!("{error:#}");
        std::process::exit(1);
    }
    // SAFETY: ignoring a signal installs no handler. For this one it makes the kernel reap every
    // child at once.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    println!("{READY}");

    if let Some(arguments) = wait_for_systemd_arguments() {
        let Err(error) = systemd::take_over(arguments);
        eprintln!("init: cannot run systemd: {error}");
    }
    loop {
        std::thread::park();
    }
}

fn wait_for_systemd_arguments() -> Option<Vec<String>> {
    let line = io::stdin().lines().next()?.ok()?;
    serde_json::from_str(&line).ok()
}

fn set_up_in_container() -> anyhow::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    let program = mounts::clone_tree("/init")?;
    container::enter_root()?;
    populate_root(program)?;
    container::seal_stub()
}

fn set_up_in_vm(cgroup: &str) -> anyhow::Result<()> {
    fs::write(format!("{cgroup}/cgroup.procs"), "0")?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)?;
    let program = mounts::clone_tree("/init")?;
    enter_root_in_vm()?;
    populate_root(program)?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::SHARED | MountPropagationFlags::REC,
    )?;

    // A cgroup that hands controllers down may hold no process itself. The name is the one that
    // systemd uses.
    fs::create_dir(format!("{CGROUPS}/init.scope"))?;
    fs::write(format!("{CGROUPS}/init.scope/cgroup.procs"), "0")?;
    fs::write(format!("{CGROUPS}/cgroup.subtree_control"), "+cpu +pids")?;
    jobs::drop_capabilities()?;
    Ok(())
}

/// Moves into the workload's root, and mounts the kernel's file systems there.
fn enter_root_in_vm() -> anyhow::Result<()> {
    rustix::mount::unmount("/proc", UnmountFlags::DETACH)?;
    rustix::mount::unmount("/sys", UnmountFlags::DETACH)?;
    // Rootless containers may mount /proc only while some copy of it has nothing bound over it.
    // This hidden one is that.
    mount("proc", "/proc", "proc", "")?;

    // `pivot_root` refuses an initramfs. Covering it serves as well: whoever joins the namespace
    // lands on top.
    std::env::set_current_dir(ROOT)?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;

    mount_with("proc", "/proc", "proc", NOSUID_NODEV, "")?;
    mount_with("sysfs", "/sys", "sysfs", NOSUID_NODEV, "")?;
    mount_with("cgroup2", CGROUPS, "cgroup2", NOSUID_NODEV, "")?;
    mount("devtmpfs", "/dev", "devtmpfs", "")
}

/// Adds what every workload has in /dev, /run and /proc. `program` is a detached mount of this
/// program.
fn populate_root(program: OwnedFd) -> anyhow::Result<()> {
    mount(
        "devpts",
        "/dev/pts",
        "devpts",
        "gid=5,mode=620,ptmxmode=666",
    )?;
    mount_with("tmpfs", "/dev/shm", "tmpfs", NOSUID_NODEV, "mode=1777")?;
    if std::env::var_os(KEEP_RUN).is_none() {
        mount_run()?;
        // What the workload has done to its own folders must never keep it from booting.
        if let Err(error) = tools::install(program) {
            eprintln!("init: the workload has no `tools`: {error:#}");
        }
    }

    for (target, link) in [
        ("/proc/self/fd", "/dev/fd"),
        ("/proc/self/fd/0", "/dev/stdin"),
        ("/proc/self/fd/1", "/dev/stdout"),
        ("/proc/self/fd/2", "/dev/stderr"),
    ] {
        let _ = symlink(target, link); // An earlier stub may have made it.
    }
    // Through this file root could crash the kernel with one `echo`. A kernel may be built without
    // it.
    let _ = rustix::mount::mount_bind("/dev/null", "/proc/sysrq-trigger");
    // Root in an earlier workload may have removed the file.
    let _ = rustix::mount::mount_bind(boot_id::PATH, "/proc/sys/kernel/random/boot_id");
    Ok(())
}

/// Covers /run with a tmpfs that starts as a copy of it. Images keep their servers' folders there.
fn mount_run() -> anyhow::Result<()> {
    fs::create_dir_all("/run")?;
    // The covered folder stays within reach as the working folder.
    std::env::set_current_dir("/run")?;
    mount_with("tmpfs", "/run", "tmpfs", NOSUID_NODEV, "mode=755,size=20%")?;
    let mut budget = MAX_RUN_ENTRIES;
    copy_into_run(Path::new("."), &mut budget);
    std::env::set_current_dir("/")?;

    mount_with(
        "tmpfs",
        "/run/lock",
        "tmpfs",
        NOSUID_NODEV,
        "mode=1777,size=5m",
    )
}

/// Copies what it can of `folder`, which is relative to the covered /run, until `budget` entries
/// have been tried.
fn copy_into_run(folder: &Path, budget: &mut usize) {
    let Ok(entries) = fs::read_dir(folder) else {
        return;
    };
    for entry in entries.flatten() {
        if *budget == 0 {
            return;
        }
        let from = entry.path();
        let Ok(metadata) = from.symlink_metadata() else {
            return;
        };
        *budget -= 1;
        let _ = copy_entry(&from, &metadata, budget);
    }
}

fn copy_entry(from: &Path, metadata: &Metadata, budget: &mut usize) -> io::Result<()> {
    let to = Path::new("/run").join(from);
    if metadata.is_dir() {
        fs::create_dir(&to)?;
        copy_into_run(from, budget);
    } else if metadata.is_file() {
        fs::copy(from, &to)?;
    } else if metadata.is_symlink() && from != Path::new("./lock") {
        // A link at /run/lock is left out, since a tmpfs is mounted there.
        symlink(fs::read_link(from)?, &to)?;
    } else {
        return Ok(());
    }

    lchown(&to, Some(metadata.uid()), Some(metadata.gid()))?;
    if !metadata.is_symlink() {
        fs::set_permissions(&to, metadata.permissions())?;
    }
    Ok(())
}
