//! What the model is shown of a text file, and how its edits are made. Pure.

use super::actions::Miss;
use dormouse_base::clip;

/// Of a file that is read or edited.
pub const MAX_FILE: usize = 8 << 20;
pub const MAX_LINES: usize = 2000;

pub fn excerpt(bytes: &[u8], first: usize, count: usize, room: usize) -> Result<String, Miss> {
    if bytes[..bytes.len().min(8000)].contains(&0) {
        return Err(Miss::Failed(
            "The file is neither text nor a picture. Use a command on it.".into(),
        ));
    }
    let (text, mut shown, mut next) = (String::from_utf8_lossy(bytes), String::new(), first);
    for line in text
        .split_inclusive('\n')
        .skip(first - 1)
        .take(count.clamp(1, MAX_LINES))
    {
        if !shown.is_empty() && shown.len() + line.len() > room {
            break;
        }
        (shown, next) = (shown + &clip(line, room), next + 1);
    }
    Ok(match text.lines().count() {
        total if next <= total => {
            format!("{shown}\n[It has {total} lines. Line {next} is the next.]")
        }
        total if shown.is_empty() => format!("[It has {total} lines.]"),
        _ => shown,
    })
}

/// A model writes line ends as `\n` whatever the file has.
pub fn replace(text: &str, old: &str, new: &str, all: bool) -> Result<String, String> {
    let as_in_file = |piece: &str| {
        if text.contains("\r\n") && !(old.contains('\n') && text.contains(old)) {
            piece.replace("\r\n", "\n").replace('\n', "\r\n")
        } else {
            piece.into()
        }
    };
    let (old, new) = (as_in_file(old), as_in_file(new));
    match if old.is_empty() {
        0
    } else {
        text.matches(&old).count()
    } {
        0 => Err("`old` is not in the file. Read it again.".into()),
        count if count > 1 && !all => Err(format!(
            "`old` is in the file {count} times. Give more of it, or set `all`."
        )),
        count if count.saturating_mul(new.len()) > MAX_FILE => {
            Err("The file would grow too large.".into())
        }
        _ => Ok(text.replace(&old, &new)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_files_line_ends_and_is_never_a_guess() {
        assert_eq!(
            replace("a\r\nb\r\nc\r\n", "a\nb", "x\ny", false).unwrap(),
            "x\r\ny\r\nc\r\n"
        );
        assert_eq!(replace("a a", "a", "b", true).unwrap(), "b b");
        assert!(
            replace("a a", "a", "b", false)
                .unwrap_err()
                .contains("2 times")
        );
        assert!(replace("a", "", "b", true).is_err());
    }
}
