//! Keeps a VMM to the files that it needs, and from the network, other processes and their sockets.
//!
//! Landlock does most of it, and seccomp filters make up for an older Landlock. Each VMM has a filter of its own besides.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
    path_beneath_rules,
};

use crate::seccomp::Filter;

const NEWEST: ABI = ABI::V9;
/// The first version of Landlock that controls truncation.
const BARS_TRUNCATION: u64 = 3;

/// Programs, libraries, firmware and facts about the hardware. Those that do not exist are passed over.
const SYSTEM: &[&str] = &[
    "/usr",
    "/lib",
    "/lib64",
    "/nix/store",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/gnutls",
    "/etc/crypto-policies",
    "/proc/cpuinfo",
    "/proc/sys/vm",
    "/sys/devices/system",
    "/sys/kernel/mm",
    "/sys/module",
    "/dev/urandom",
];

#[derive(Debug, Clone, Default)]
pub struct Reach {
    pub read: Vec<PathBuf>,
    /// Files that it may change, and not replace.
    pub write: Vec<PathBuf>,
    /// Folders in which it may make plain files and sockets.
    pub fill: Vec<PathBuf>,
    /// A file that it will open for reading and writing, and that it gets for reading only.
    pub substitute: Option<PathBuf>,
}

pub struct Rules {
    ruleset: OwnedFd,
    filters: Vec<Filter>,
}

impl Rules {
    /// `None` if the kernel has no Landlock.
    pub fn new(reach: &Reach) -> io::Result<Option<Self>> {
        let write = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate;
        let fill = write | AccessFs::MakeReg | AccessFs::MakeSock | AccessFs::RemoveFile;
        let build = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(NEWEST))?
                .handle_access(AccessNet::from_all(NEWEST))?
                .scope(Scope::from_all(NEWEST))?
                .create()?
                .add_rules(path_beneath_rules(SYSTEM, AccessFs::from_read(NEWEST)))?
                .add_rules(path_beneath_rules(
                    ["/dev/null", "/dev/kvm"],
                    write | AccessFs::IoctlDev,
                ))?
                .add_rules(path_beneath_rules(&reach.read, AccessFs::from_read(NEWEST)))?
                .add_rules(path_beneath_rules(&reach.write, write))?
                .add_rules(path_beneath_rules(&reach.fill, fill))
        };
        let Some(ruleset) = Option::<OwnedFd>::from(build().map_err(io::Error::other)?) else {
            return Ok(None);
        };
        let mut filters = vec![Filter::against_connections()];
        if landlock_version() < Some(BARS_TRUNCATION) {
            filters.push(Filter::against_truncation());
        }
        Ok(Some(Self { ruleset, filters }))
    }

    /// For use between fork and exec: it allocates nothing and takes no lock.
    #[expect(unsafe_code)]
    pub fn enforce(&self) -> io::Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: the call takes an open descriptor and flags, and touches none of our memory.
        let done = unsafe {
            libc::syscall(
                libc::SYS_landlock_restrict_self,
                self.ruleset.as_raw_fd(),
                0,
            )
        };
        if done < 0 {
            return Err(io::Error::last_os_error());
        }
        self.filters.iter().try_for_each(Filter::enforce)
    }
}

/// The version of Landlock that the kernel offers, if any.
#[expect(unsafe_code)]
pub fn landlock_version() -> Option<u64> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no attributes and makes nothing.
    let version = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            std::ptr::null::<u8>(),
            0,
            ASK_VERSION,
        )
    };
    version.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    #[test]
    #[expect(unsafe_code)]
    fn a_confined_program_has_its_own_files_and_no_others() {
        let folder = tempfile::tempdir().unwrap();
        let [shared, own, secret, out] =
            ["shared", "own", "secret", "out"].map(|name| folder.path().join(name));
        [&shared, &own, &secret]
            .iter()
            .for_each(|path| std::fs::write(path, "text").unwrap());
        std::fs::create_dir(&out).unwrap();
        let reach = Reach {
            read: vec![shared],
            write: vec![own],
            fill: vec![out],
            substitute: None,
        };
        let may = |script: &str| {
            let rules = Rules::new(&reach)
                .unwrap()
                .expect("this test needs a kernel with Landlock");
            let mut command = Command::new("/bin/sh");
            // SAFETY: `enforce` is made for this.
            unsafe { command.pre_exec(move || rules.enforce()) };
            command
                .args(["-c", script])
                .current_dir(folder.path())
                .output()
                .unwrap()
                .status
                .success()
        };
        assert!(may("cat shared own && echo >>own && echo >out/state"));
        for script in [
            "cat secret",
            "echo >>shared",
            "rm own",
            "echo >new",
            "ln -s ../secret out/link",
            "ls .",
        ] {
            assert!(!may(script), "{script}");
        }
        assert!(may("bash -c ': </dev/null'"));
        assert!(!may("bash -c ': </dev/udp/127.0.0.1/9'"));
    }
}
