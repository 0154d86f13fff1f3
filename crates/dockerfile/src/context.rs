//! A build's folder as a tar, without what its `.dockerignore` leaves out.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use fs_err as fs;
use globset::{GlobBuilder, GlobMatcher};

pub struct Context {
    folder: PathBuf,
    rules: Vec<Rule>,
}

struct Rule {
    pattern: GlobMatcher,
    keeps: bool,
}

impl Context {
    /// `ignored` is the text of a `.dockerignore`.
    pub fn new(folder: PathBuf, ignored: &str) -> anyhow::Result<Self> {
        let lines = (1..)
            .zip(ignored.lines())
            .filter(|(_, line)| !line.starts_with('#') && !line.trim().is_empty());
        let rule = |(number, line): (usize, &str)| {
            let (keeps, pattern) = line
                .trim()
                .strip_prefix('!')
                .map_or((false, line), |rest| (true, rest));
            let parts: Vec<_> = pattern
                .trim()
                .split('/')
                .filter(|part| !["", "."].contains(part))
                .collect();
            let pattern = parts.join("/").replace('{', "[{]").replace('}', "[}]");
            // Docker lets `**` stand before the rest of a name.
            let pattern = pattern
                .strip_prefix("**")
                .filter(|rest| !rest.starts_with('/'))
                .map_or(pattern.clone(), |rest| format!("**/*{rest}"));
            let glob = GlobBuilder::new(&pattern).literal_separator(true).build();
            anyhow::Ok(Rule {
                pattern: glob
                    .with_context(|| format!("line {number} of .dockerignore"))?
                    .compile_matcher(),
                keeps,
            })
        };
        Ok(Self {
            folder,
            rules: lines.map(rule).collect::<Result<_, _>>()?,
        })
    }

    /// The last rule that matches it, or a folder that it is in, decides.
    fn deciding_rule(&self, name: &Path) -> Option<usize> {
        let matches = |rule: &Rule| {
            name.ancestors()
                .any(|part| part != "" && rule.pattern.is_match(part))
        };
        self.rules.iter().rposition(matches)
    }

    /// Whether a later rule could bring back something inside a folder that is left out.
    fn may_keep_within(&self, folder: &Path, decided_by: usize) -> bool {
        self.rules[decided_by..]
            .iter()
            .filter(|rule| rule.keeps)
            .any(|rule| {
                let pattern = rule.pattern.glob().glob();
                let fixed = pattern
                    .split(['*', '?', '[', '\\'])
                    .next()
                    .unwrap_or_default()
                    .as_bytes();
                let folder = [folder.as_os_str().as_encoded_bytes(), b"/"].concat();
                fixed.starts_with(&folder)
                    || (fixed.len() < pattern.len() && folder.starts_with(fixed))
            })
    }

    /// Links are kept as links. Sockets, pipes and devices are left out.
    pub fn pack(&self, out: impl Write) -> io::Result<()> {
        let (mut tar, mut pending) = (tar::Builder::new(out), vec![PathBuf::new()]);
        tar.follow_symlinks(false);
        tar.sparse(false);
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(self.folder.join(&folder))? {
                let entry = entry?;
                let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
                let left_out_by = self
                    .deciding_rule(&name)
                    .filter(|&rule| !self.rules[rule].keeps);
                if left_out_by.is_none() && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
                    let unreadable = |error: io::Error| {
                        io::Error::new(
                            error.kind(),
                            format!("cannot read {}: {error}", entry.path().display()),
                        )
                    };
                    tar.append_path_with_name(entry.path(), &name)
                        .map_err(unreadable)?;
                }
                if kind.is_dir() && left_out_by.is_none_or(|rule| self.may_keep_within(&name, rule))
                {
                    pending.push(name);
                }
            }
        }
        tar.into_inner()?.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_rule_that_matches_decides() {
        let folder = tempfile::tempdir().unwrap();
        for name in [
            "a.md",
            "keep.md",
            "sub/b.md",
            "sub/c.pyc",
            "mods/x",
            "mods/wanted",
        ] {
            fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
            fs::write(folder.path().join(name), "").unwrap();
        }
        for (ignored, expected) in [
            (
                "# *\n*.md\n !keep.md \n/mods/\n**/*.pyc",
                "keep.md sub sub/b.md",
            ),
            ("*\n!./mods/wanted", "mods/wanted"),
            ("**.md\nmods\n!**/x", "mods/x sub sub/c.pyc"),
        ] {
            let mut bytes = Vec::new();
            Context::new(folder.path().into(), ignored)
                .unwrap()
                .pack(&mut bytes)
                .unwrap();
            let mut tar = tar::Archive::new(&*bytes);
            let mut names: Vec<_> = tar
                .entries()
                .unwrap()
                .map(|entry| entry.unwrap().path().unwrap().display().to_string())
                .collect();
            names.sort();
            assert_eq!(names.join(" "), expected);
        }
    }
}
