//! The workload's users. A static program cannot use NSS, so this reads `/etc/passwd` and
//! `/etc/group` itself.

use std::io;
use std::path::{Path, PathBuf};

use dormouse_link::message::{Failure, FailureKind, Reply};
use rustix::process::{Gid, Uid};

use crate::config_file;

/// Root exists even when `/etc/passwd` does not, so that the file can be mended.
const ROOT_ENTRY: &str = "root:x:0:0::/root:/bin/sh";
/// The most characters of an owner's name that a file's description has.
const MAX_NAME: usize = 64;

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
    /// Looks up `USER` or `USER:GROUP`, each of which is a name or a number. Call it from inside
    /// the workload.
    pub fn find(user: &str) -> Reply<Self> {
        AccountFiles::read().find(user).ok_or_else(|| {
            let message = format!("the sandbox has no user named `{user}`");
            Failure::new(FailureKind::NoUser, message)
        })
    }

    /// The account on this line of `/etc/passwd`, if that is the line of `user`. It has no groups
    /// yet.
    fn from_line(line: &str, user: &str) -> Option<Self> {
        let fields: Vec<_> = line.split(':').collect();
        let [name, _password, uid, gid, _comment, home, shell] = fields[..] else {
            return None;
        };
        if name != user && uid != user {
            return None;
        }
        let home = if home.is_empty() { "/" } else { home };
        Some(Self {
            name: name.into(),
            uid: Uid::from_raw(parse_id(uid)?),
            gid: Gid::from_raw(parse_id(gid)?),
            groups: Vec::new(),
            home: home.into(),
            shell: shell.into(),
        })
    }

    /// Makes `path` absolute. Relative paths and `~` start at the user's home.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        Path::new(&self.home).join(path.strip_prefix("~").unwrap_or(path))
    }

    /// Gives the calling thread alone this account's ids. It allocates nothing, so it may run
    /// between fork and exec.
    pub fn assume(&self) -> io::Result<()> {
        rustix::thread::set_thread_groups(&self.groups)?;
        rustix::thread::set_thread_gid(self.gid)?;
        rustix::thread::set_thread_uid(self.uid)?;
        Ok(())
    }
}

/// The texts of `/etc/passwd` and `/etc/group`.
pub struct AccountFiles {
    passwd: String,
    group: String,
}

impl AccountFiles {
    /// Reads both files. Call it from inside the workload.
    pub fn read() -> Self {
        Self {
            passwd: config_file::read("/etc/passwd").unwrap_or_default(),
            group: config_file::read("/etc/group").unwrap_or_default(),
        }
    }

    /// The user's name, or else the number as text.
    pub fn user_name(&self, uid: u32) -> String {
        name_of_id(&self.passwd, uid)
    }

    /// The group's name, or else the number as text.
    pub fn group_name(&self, gid: u32) -> String {
        name_of_id(&self.group, gid)
    }

    fn find(&self, user_and_group: &str) -> Option<Account> {
        let (user, group) = match user_and_group.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (user_and_group, None),
        };
        let mut account = self.find_user(user)?;
        if let Some(group) = group {
            account.gid = Gid::from_raw(self.find_group(group)?);
        }

        account.groups.push(account.gid);
        for line in self.group.lines() {
            if let Some(gid) = gid_if_member(line, &account.name) {
                account.groups.push(Gid::from_raw(gid));
            }
        }
        Some(account)
    }

    fn find_user(&self, user: &str) -> Option<Account> {
        // As in Docker, a number needs no entry.
        let unlisted = parse_id(user).map(|uid| format!("{uid}:x:{uid}:0::/:/bin/sh"));
        let fallbacks = std::iter::once(ROOT_ENTRY).chain(unlisted.as_deref());
        let mut lines = self.passwd.lines().chain(fallbacks);
        lines.find_map(|line| Account::from_line(line, user))
    }

    fn find_group(&self, group: &str) -> Option<u32> {
        if let Some(gid) = parse_id(group) {
            return Some(gid);
        }
        let gid = self.group.lines().find_map(|line| {
            let after_name = line.strip_prefix(group)?.strip_prefix(':')?;
            after_name.split(':').nth(1)
        })?;
        parse_id(gid)
    }
}

/// The id on this line of `/etc/group`, if the line lists `user` as a member.
fn gid_if_member(line: &str, user: &str) -> Option<u32> {
    let fields: Vec<_> = line.split(':').collect();
    let [_name, _password, gid, members] = fields[..] else {
        return None;
    };
    if !members.split(',').any(|member| member == user) {
        return None;
    }
    parse_id(gid)
}

/// In both files, the name is a line's first field and the id its third.
fn name_of_id(file: &str, id: u32) -> String {
    let id = id.to_string();
    for line in file.lines() {
        let mut fields = line.split(':');
        let name = fields.next().unwrap_or_default();
        if fields.nth(1) == Some(id.as_str()) {
            return name.chars().take(MAX_NAME).collect();
        }
    }
    id
}

/// The largest number is no id: system calls take it to mean "leave it as it is".
fn parse_id(text: &str) -> Option<u32> {
    match text.parse::<u32>() {
        Ok(u32::MAX) | Err(_) => None,
        Ok(id) => Some(id),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "broken line\nuser:x:1000:1001:A user:/home/user:/bin/bash\n";

    fn find(user: &str, passwd: &str, group: &str) -> Option<Account> {
        let files = AccountFiles {
            passwd: passwd.into(),
            group: group.into(),
        };
        files.find(user)
    }

    #[test]
    fn a_user_has_the_groups_that_list_it() {
        let groups = "docker:x:9:other,user\nstaff:x:50:username\n";
        let account = find("user", PASSWD, groups).unwrap();
        assert_eq!(account.groups, [Gid::from_raw(1001), Gid::from_raw(9)]);
    }

    #[test]
    fn a_user_is_found_by_number() {
        assert_eq!(find("1000", PASSWD, "").unwrap().name, "user");
    }

    #[test]
    fn an_unlisted_number_can_be_given_a_group_by_name() {
        let account = find("7:staff", PASSWD, "staff:x:50:").unwrap();
        assert_eq!(account.gid, Gid::from_raw(50));
    }

    #[test]
    fn part_of_a_name_finds_nobody() {
        assert_eq!(find("use", PASSWD, ""), None);
    }

    #[test]
    fn root_needs_no_entry() {
        assert_eq!(find("root", "", "").unwrap().uid, Uid::ROOT);
    }

    #[test]
    fn paths_start_at_home() {
        let account = find("user", PASSWD, "").unwrap();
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
