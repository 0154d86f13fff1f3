//! An image's users. They are read from its files and written to them, so that the image needs no
//! program of its own for that.

use std::collections::HashSet;

use anyhow::Context;
use dormouse_oci::{Image, Inode, Kind, Ownership, Tree};

use super::shell;

/// A user id and a group id.
pub type Ids = (u32, u32);

pub const ROOT: Ids = (0, 0);
const FIRST_USER_ID: u32 = 1000;
const PASSWD: &str = "etc/passwd";
const GROUP: &str = "etc/group";
const SHADOW: &str = "etc/shadow";

// The columns of `/etc/passwd`. In `/etc/group`, `NAME` and `ID` are the group's.
const NAME: usize = 0;
const ID: usize = 2;
const GROUP_ID: usize = 3;
const HOME: usize = 5;

pub struct Account {
    pub ids: Ids,
    pub home: String,
}

/// Finds `USER` or `USER:GROUP`, each by name or by number.
pub fn find(tree: &Tree, given: &str) -> Option<Account> {
    let Some((user, group)) = given.split_once(':') else {
        return find_user(tree, given);
    };
    let account = find_user(tree, user)?;
    let (uid, _) = account.ids;
    Some(Account {
        ids: (uid, find_group(tree, group)?),
        home: account.home,
    })
}

/// The ids of `USER` or `USER:GROUP`.
pub fn ids(tree: &Tree, given: &str) -> anyhow::Result<Ids> {
    let account =
        find(tree, given).with_context(|| format!("the image has no user or group `{given}`"))?;
    Ok(account.ids)
}

/// Root and numeric ids need no entry in the image.
fn find_user(tree: &Tree, user: &str) -> Option<Account> {
    let users = read_rows(tree, PASSWD);
    if let Some(row) = users
        .iter()
        .find(|row| row[NAME] == user || row[ID] == user)
    {
        let uid = row[ID].parse().ok()?;
        let gid = row.get(GROUP_ID)?.parse().ok()?;
        let home = row.get(HOME)?.clone();
        return Some(Account {
            ids: (uid, gid),
            home,
        });
    }
    if user == "root" {
        return Some(Account {
            ids: ROOT,
            home: "/root".into(),
        });
    }
    let id = user.parse().ok()?;
    Some(Account {
        ids: (id, id),
        home: "/".into(),
    })
}

/// Root and numeric ids need no entry in the image.
fn find_group(tree: &Tree, group: &str) -> Option<u32> {
    if let Ok(id) = group.parse() {
        return Some(id);
    }
    match listed_group(tree, group) {
        None if group == "root" => Some(0),
        id => id,
    }
}

fn listed_group(tree: &Tree, name: &str) -> Option<u32> {
    let groups = read_rows(tree, GROUP);
    let row = groups.iter().find(|row| row[NAME] == name)?;
    row[ID].parse().ok()
}

/// Reads the rows of a file of accounts that have at least a name and an id.
fn read_rows(tree: &Tree, path: &str) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for line in tree.text(path).lines() {
        let row: Vec<String> = line.split(':').map(str::to_owned).collect();
        if row.len() > ID {
            rows.push(row);
        }
    }
    rows
}

/// Adds a user with a group and a home, unless the image has one of that name.
pub fn add(image: &mut Image, name: &str) -> anyhow::Result<()> {
    if find(&image.tree, name).is_some() {
        return Ok(());
    }
    dormouse_base::check_name(name)?;

    let tree = &mut image.tree;
    let uid = free_id(tree).context("no user id is free")?;
    let existing_group = listed_group(tree, name);
    let gid = existing_group.unwrap_or(uid);
    let home = format!("/home/{name}");
    let shell = shell::find(tree).unwrap_or("/bin/sh");

    append_line(
        tree,
        PASSWD,
        &format!("{name}:x:{uid}:{gid}::{home}:{shell}"),
    )?;
    if existing_group.is_none() {
        append_line(tree, GROUP, &format!("{name}:x:{gid}:"))?;
    }
    if tree.file(SHADOW).is_some() {
        append_line(tree, SHADOW, &format!("{name}:*:::::::"))?;
    }
    image.record_change(&format!("user {name}"));
    create_home(image, &home, (uid, gid))
}

/// The first id that is neither a user's nor a group's.
fn free_id(tree: &Tree) -> Option<u32> {
    let mut rows = read_rows(tree, PASSWD);
    rows.extend(read_rows(tree, GROUP));
    let taken: HashSet<u32> = rows.iter().filter_map(|row| row[ID].parse().ok()).collect();
    (FIRST_USER_ID..).find(|id| !taken.contains(id))
}

fn append_line(tree: &mut Tree, path: &str, line: &str) -> anyhow::Result<()> {
    let old = tree.text(path);
    let mut text = String::new();
    for line in old.lines().chain([line]) {
        text.push_str(line);
        text.push('\n');
    }
    tree.write_file(path, text, 0o644)
}

/// Makes a home, with a copy of `/etc/skel` if the image has that.
fn create_home(image: &mut Image, home: &str, owner: Ids) -> anyhow::Result<()> {
    let folder = Inode {
        owner,
        ..Inode::new(Kind::Folder, 0o755)
    };
    image.tree.put(home.as_bytes(), folder.into())?;

    let before = image.tree.clone();
    let skeleton = Vec::from_iter(before.followed_source(b"etc/skel").ok());
    let ownership = Ownership {
        owner: Some(owner),
        mode: None,
    };
    image.copy(&skeleton, &format!("{home}/"), ownership)
}
