//! Checks the old release's disks, snapshot and preview.

use super::{Upgraded, read_file};
use crate::support::assert_has;
use crate::support::chat::Chat;

pub(super) fn has_its_disks(Upgraded { host, .. }: &Upgraded) {
    assert_eq!(
        read_file(host, "box", "/home/user/note.txt"),
        "After the snapshot.\n"
    );
    assert_eq!(read_file(host, "box", "/etc/motd"), "From the template.\n");
    host.write("new.txt", "After the upgrade.\n");
    host.cli("cp new.txt box:/home/user/new.txt").ok();
    assert_eq!(
        read_file(host, "box", "/home/user/new.txt"),
        "After the upgrade.\n"
    );
}

pub(super) fn has_its_snapshot(Upgraded { host, .. }: &Upgraded) {
    host.cli("create copy --template before").ok();
    assert_eq!(
        read_file(host, "copy", "/home/user/note.txt"),
        "Before the snapshot.\n"
    );
}

pub(super) fn gives_a_new_chat_its_old_disks(Upgraded { host, .. }: &Upgraded) {
    let new_chat = Chat::new(host, "custom");
    assert_eq!(
        read_file(host, &new_chat.sandbox, "/opt/harness/main.txt"),
        "From the harness.\n"
    );
    assert_has(
        &read_file(host, &new_chat.sandbox, "/mnt/skills/baking/SKILL.md"),
        "Knead it.",
    );
}

pub(super) fn keeps_its_previews_port(upgraded: &Upgraded) {
    let link = upgraded.host.cli("preview --own-port box 8000").ok();
    assert_has(&link, &format!(":{}/", upgraded.preview_port));
}
