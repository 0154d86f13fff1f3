//! The workload's users. A static program cannot use NSS, so this reads `/etc/passwd` and `/etc/group` itself.

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use dormouse_link::message::{Failure, FailureKind, Reply};
use rustix::process::{Gid, Uid};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: String,
    pub shell: String,
}

impl Account {
    /// Call it from inside the workload.
    pub fn find(user: &str) -> Reply<Self> {
        let read = |path| read_settings(path).unwrap_or_default();
        Self::parse(user, &read("/etc/passwd"), &read("/etc/group")).ok_or_else(|| {
            Failure::new(
                FailureKind::NoUser,
                format!("the sandbox has no user named `{user}`"),
            )
        })
    }

    fn parse(user: &str, passwd: &str, group: &str) -> Option<Self> {
        let id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
        let (user, wanted_group) = user
            .split_once(':')
            .map_or((user, None), |(user, group)| (user, Some(group)));
        // Root is there even when the file is not, so that it can be mended. As in Docker, a number needs no entry.
        let unlisted = id(user).map(|uid: u32| format!("{uid}:x:{uid}:0::/:/bin/sh"));
        let lines = passwd
            .lines()
            .chain(["root:x:0:0::/root:/bin/sh"])
            .chain(unlisted.as_deref());
        let mut account = lines
            .map(|line| line.split(':').collect::<Vec<_>>())
            .find_map(|fields| match fields[..] {
                [name, _, uid, gid, _, home, shell] if name == user || uid == user => Some(Self {
                    name: name.into(),
                    uid: Uid::from_raw(id(uid)?),
                    gid: Gid::from_raw(id(gid)?),
                    groups: Vec::new(),
                    home: if home.is_empty() { "/" } else { home }.into(),
                    shell: shell.into(),
                }),
                _ => None,
            })?;
        if let Some(wanted) = wanted_group {
            let named = || {
                group.lines().find_map(|line| {
                    line.strip_prefix(wanted)?
                        .strip_prefix(':')?
                        .split(':')
                        .nth(1)
                })
            };
            account.gid = Gid::from_raw(id(wanted).or_else(|| id(named()?))?);
        }
        let memberships =
            group
                .lines()
                .filter_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
                    [_, _, gid, members]
                        if members.split(',').any(|member| member == account.name) =>
                    {
                        id(gid)
                    }
                    _ => None,
                });
        account.groups = std::iter::once(account.gid)
            .chain(memberships.map(Gid::from_raw))
            .collect();
        Some(account)
    }

    /// Relative paths and `~` start at the user's home.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path))
    }

    /// Changes the calling thread alone. It allocates nothing, so it may run between fork and exec.
    pub fn assume(&self) -> io::Result<()> {
        rustix::thread::set_thread_groups(&self.groups)?;
        rustix::thread::set_thread_gid(self.gid)?;
        Ok(rustix::thread::set_thread_uid(self.uid)?)
    }
}

/// Reads a file of the workload's, which may have made it a pipe or a device that never ends.
pub fn read_settings(path: &str) -> io::Result<String> {
    let file = std::fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let mut bytes = Vec::new();
    file.take(4 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "broken line\nuser:x:1000:1001:A user:/home/user:/bin/bash\n";

    #[test]
    fn finds_a_user_by_name_or_number_with_its_groups() {
        let account = Account::parse(
            "user",
            PASSWD,
            "docker:x:9:other,user\nstaff:x:50:username\n",
        )
        .unwrap();
        assert_eq!(account.groups, [Gid::from_raw(1001), Gid::from_raw(9)]);
        assert_eq!(Account::parse("1000", PASSWD, "").unwrap().name, "user");
        assert_eq!(
            Account::parse("7:staff", PASSWD, "staff:x:50:")
                .unwrap()
                .gid,
            Gid::from_raw(50)
        );
        assert_eq!(Account::parse("use", PASSWD, ""), None);
        assert_eq!(Account::parse("root", "", "").unwrap().uid, Uid::ROOT);
    }

    #[test]
    fn paths_start_at_home() {
        let account = Account::parse("user", PASSWD, "").unwrap();
        for (given, meant) in [
            ("a", "/home/user/a"),
            ("~/a", "/home/user/a"),
            ("/a", "/a"),
            ("~a", "/home/user/~a"),
        ] {
            assert_eq!(account.resolve(Path::new(given)), Path::new(meant));
        }
    }
}
