//! Paths within an image. They are bytes, since an image's names need not be UTF-8.

use anyhow::ensure;

use crate::shown;

pub const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 256;

/// Joins two paths with a slash, unless either is empty.
pub fn join(folder: impl AsRef<[u8]>, name: impl AsRef<[u8]>) -> Vec<u8> {
    let folder = folder.as_ref();
    let name = name.as_ref();
    if folder.is_empty() || name.is_empty() {
        return [folder, name].concat();
    }
    [folder, name].join(&b'/')
}

/// Splits a path into its folder and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub fn parent(path: &[u8]) -> &[u8] {
    let (folder, _name) = split(path);
    folder
}

/// What stands between the slashes of a path.
pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// The path with no slash at either end, and no `.` or `..`. The root is empty.
pub fn normalise(path: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut kept: Vec<&[u8]> = Vec::new();
    for name in names(path) {
        match name {
            b"" | b"." => {}
            b".." => ensure!(kept.pop().is_some(), "`{}` leaves its root", shown(path)),
            _ => kept.push(name),
        }
    }

    let has_valid_names = kept
        .iter()
        .all(|name| name.len() <= MAX_NAME && !name.contains(&0));
    ensure!(
        path.len() <= MAX_PATH && kept.len() <= MAX_DEPTH && has_valid_names,
        "`{}` is over {MAX_PATH} bytes or {MAX_DEPTH} folders deep, or has a name that no file can",
        shown(path)
    );
    Ok(kept.join(&b'/'))
}
