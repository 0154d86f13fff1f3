//! Keeps a VMM to the files that it needs, and from the network, other processes and their sockets.
//!
//! Landlock does most of it, and seccomp filters make up for an older Landlock. Each VMM has a
//! filter of its own besides.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};

use crate::seccomp::Filter;

const NEWEST: ABI = ABI::V9;
/// The first version of Landlock that controls truncation.
const BARS_TRUNCATION: u64 = 3;

/// Programs, libraries, firmware and facts about the hardware. Those that do not exist are passed
/// over.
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

/// What a VMM may touch, besides the system's own files.
#[derive(Debug, Clone, Default)]
pub struct AllowedPaths {
    /// Files and folders that the VMM may read and run.
    pub read: Vec<PathBuf>,
    /// Files that the VMM may change, and not replace.
    pub write: Vec<PathBuf>,
    /// Folders in which the VMM may make plain files and sockets.
    pub create_in: Vec<PathBuf>,
    /// A file that the VMM will open for reading and writing, and that it gets for reading only.
    pub substitute: Option<PathBuf>,
}

/// A confinement that is ready to be enforced in a child.
pub struct Rules {
    ruleset: OwnedFd,
    filters: Vec<Filter>,
}

impl Rules {
    /// The rules that allow only these paths, or `None` if the kernel has no Landlock.
    pub fn new(allowed: &AllowedPaths) -> io::Result<Option<Self>> {
        let ruleset = landlock_ruleset(allowed).map_err(io::Error::other)?;
        let Some(ruleset) = Option::<OwnedFd>::from(ruleset) else {
            return Ok(None);
        };

        let mut filters = vec![Filter::against_connections()];
        if landlock_version().is_none_or(|version| version < BARS_TRUNCATION) {
            filters.push(Filter::against_truncation());
        }
        Ok(Some(Self { ruleset, filters }))
    }

    /// Confines the calling thread. For use between fork and exec: it allocates nothing and takes
    /// no lock.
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
        for filter in &self.filters {
            filter.enforce()?;
        }
        Ok(())
    }
}

fn landlock_ruleset(allowed: &AllowedPaths) -> Result<RulesetCreated, RulesetError> {
    let read = AccessFs::from_read(NEWEST);
    let write = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate;
    let use_device = write | AccessFs::IoctlDev;
    let create = write | AccessFs::MakeReg | AccessFs::MakeSock | AccessFs::RemoveFile;
    Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(SYSTEM, read))?
        .add_rules(path_beneath_rules(["/dev/null", "/dev/kvm"], use_device))?
        .add_rules(path_beneath_rules(&allowed.read, read))?
        .add_rules(path_beneath_rules(&allowed.write, write))?
        .add_rules(path_beneath_rules(&allowed.create_in, create))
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

    /// Whether `script` succeeds when it is confined. Its folder has `shared` to read, `own` to
    /// write, `out/` to create files in, and a `secret`.
    #[expect(unsafe_code)]
    fn succeeds_confined(script: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        for name in ["shared", "own", "secret"] {
            std::fs::write(folder.join(name), "text").unwrap();
        }
        std::fs::create_dir(folder.join("out")).unwrap();
        let allowed = AllowedPaths {
            read: vec![folder.join("shared")],
            write: vec![folder.join("own")],
            create_in: vec![folder.join("out")],
            substitute: None,
        };
        let rules = Rules::new(&allowed).unwrap();
        let rules = rules.expect("this test needs a kernel with Landlock");

        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).current_dir(folder);
        // SAFETY: `enforce` is made for use between fork and exec.
        unsafe { command.pre_exec(move || rules.enforce()) };
        command.output().unwrap().status.success()
    }

    #[test]
    fn a_confined_program_has_its_own_files() {
        assert!(succeeds_confined(
            "cat shared own && echo >>own && echo >out/state"
        ));
    }

    #[test]
    fn a_confined_program_has_no_other_access_to_files() {
        for script in [
            "cat secret",
            "echo >>shared",
            "rm own",
            "echo >new",
            "ln -s ../secret out/link",
            "ls .",
        ] {
            assert!(!succeeds_confined(script), "{script}");
        }
    }

    #[test]
    fn a_confined_program_has_no_network() {
        assert!(succeeds_confined("bash -c ': </dev/null'"));
        assert!(!succeeds_confined("bash -c ': </dev/udp/127.0.0.1/9'"));
    }
}
