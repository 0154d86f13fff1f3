//! An image's users, read from and written to its files, so that it needs no program of its own for that.

use anyhow::Context;
use dormouse_oci::{Image, Inode, Kind, Ownership, Tree};

pub struct Account {
    pub ids: (u32, u32),
    pub home: String,
}

fn rows(tree: &Tree, path: &str) -> Vec<Vec<String>> {
    let fields = |line: &str| line.split(':').map(str::to_owned).collect::<Vec<_>>();
    tree.text(path)
        .lines()
        .map(fields)
        .filter(|row| row.len() >= 3)
        .collect()
}

/// `USER` or `USER:GROUP`, by name or number.
pub fn find(tree: &Tree, given: &str) -> Option<Account> {
    let (user, group) = given
        .split_once(':')
        .map_or((given, None), |(user, group)| (user, Some(group)));
    let (uid, gid, home) = match rows(tree, "etc/passwd")
        .into_iter()
        .find(|row| row[0] == user || row[2] == user)
    {
        Some(row) => (
            row[2].parse().ok()?,
            row.get(3)?.parse().ok()?,
            row.get(5)?.clone(),
        ),
        None if user == "root" => (0, 0, "/root".into()),
        None => (user.parse().ok()?, user.parse().ok()?, "/".into()),
    };
    let named = |group: &str| {
        rows(tree, "etc/group")
            .into_iter()
            .find(|row| row[0] == group)?[2]
            .parse()
            .ok()
    };
    let gid = group.map_or(Some(gid), |group| {
        group
            .parse()
            .ok()
            .or_else(|| named(group))
            .or((group == "root").then_some(0))
    })?;
    Some(Account {
        ids: (uid, gid),
        home,
    })
}

pub fn ids(tree: &Tree, given: &str) -> anyhow::Result<(u32, u32)> {
    find(tree, given)
        .map(|account| account.ids)
        .with_context(|| format!("the image has no user or group `{given}`"))
}

/// Does nothing if there is one of that name.
pub fn add(image: &mut Image, name: &str) -> anyhow::Result<()> {
    if find(&image.tree, name).is_some() {
        return Ok(());
    }
    dormouse_base::check_name(name)?;
    let (users, groups) = (
        rows(&image.tree, "etc/passwd"),
        rows(&image.tree, "etc/group"),
    );
    let taken: std::collections::HashSet<u32> = users
        .iter()
        .chain(&groups)
        .filter_map(|row| row[2].parse().ok())
        .collect();
    let uid = (1000..)
        .find(|id| !taken.contains(id))
        .context("no user id is free")?;
    let group = groups
        .iter()
        .find(|row| row[0] == name)
        .and_then(|row| row[2].parse().ok());
    let (gid, home, shell) = (
        group.unwrap_or(uid),
        format!("/home/{name}"),
        super::finish::shell(&image.tree).unwrap_or("/bin/sh"),
    );
    let has_shadow = image.tree.file("etc/shadow").is_some();
    for (path, line, is_wanted) in [
        (
            "etc/passwd",
            format!("{name}:x:{uid}:{gid}::{home}:{shell}"),
            true,
        ),
        ("etc/group", format!("{name}:x:{gid}:"), group.is_none()),
        ("etc/shadow", format!("{name}:*:::::::"), has_shadow),
    ] {
        let text = image
            .tree
            .text(path)
            .lines()
            .chain([&*line])
            .flat_map(|line| [line, "\n"])
            .collect::<String>();
        is_wanted
            .then(|| image.tree.write_file(path, text, 0o644))
            .transpose()?;
    }
    image.advance(&format!("user {name}"));
    image.tree.put(
        home.as_bytes(),
        Inode {
            owner: (uid, gid),
            ..Inode::new(Kind::Folder, 0o755)
        }
        .into(),
    )?;
    let before = image.tree.clone();
    let skeleton: Vec<_> = before.source(b"etc/skel", true).into_iter().collect();
    image.copy(
        &skeleton,
        &format!("{home}/"),
        Ownership {
            owner: Some((uid, gid)),
            mode: None,
        },
    )
}
