//! A build's folder as a tar, without what its `.dockerignore` leaves out.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context as _;
use fs_err as fs;
use globset::{GlobBuilder, GlobMatcher};

/// The folder that a Dockerfile is built in.
pub struct Context {
    folder: PathBuf,
    rules: Vec<Rule>,
}

/// One line of a `.dockerignore`.
struct Rule {
    pattern: GlobMatcher,
    /// Whether the line starts with `!`, and so brings back what earlier lines leave out.
    is_exception: bool,
}

impl Rule {
    fn parse(line: &str) -> Result<Self, globset::Error> {
        let line = line.trim();
        let exception = line.strip_prefix('!');
        let glob = to_glob(exception.unwrap_or(line).trim());
        let glob = GlobBuilder::new(&glob).literal_separator(true).build()?;
        Ok(Self {
            pattern: glob.compile_matcher(),
            is_exception: exception.is_some(),
        })
    }

    /// Whether the rule matches `path`, or a folder that it is in.
    fn covers(&self, path: &Path) -> bool {
        path.ancestors()
            .any(|ancestor| ancestor != "" && self.pattern.is_match(ancestor))
    }

    /// Whether the rule could match something in `folder`, to judge by what comes before its first
    /// wildcard.
    fn may_match_within(&self, folder: &Path) -> bool {
        let pattern = self.pattern.glob().glob();
        let wildcard = pattern.find(['*', '?', '[', '\\']);
        let fixed_start = &pattern.as_bytes()[..wildcard.unwrap_or(pattern.len())];
        let folder = [folder.as_os_str().as_encoded_bytes(), b"/"].concat();
        fixed_start.starts_with(&folder) || (wildcard.is_some() && folder.starts_with(fixed_start))
    }
}

/// Translates one of Docker's patterns into the syntax of `globset`.
fn to_glob(pattern: &str) -> String {
    let names: Vec<&str> = pattern
        .split('/')
        .filter(|name| !matches!(*name, "" | "."))
        .collect();
    let glob = names.join("/").replace('{', "[{]").replace('}', "[}]");
    // Docker lets `**` stand before the rest of a name.
    match glob.strip_prefix("**") {
        Some(rest) if !rest.starts_with('/') => format!("**/*{rest}"),
        _ => glob,
    }
}

impl Context {
    /// `ignored` is the text of a `.dockerignore`.
    pub fn new(folder: PathBuf, ignored: &str) -> anyhow::Result<Self> {
        let mut rules = Vec::new();
        for (index, line) in ignored.lines().enumerate() {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let number = index + 1;
            let rule = Rule::parse(line);
            rules.push(rule.with_context(|| format!("line {number} of .dockerignore"))?);
        }
        Ok(Self { folder, rules })
    }

    /// The index of the rule that leaves `path` out, if one does. The last that covers it decides.
    fn excluding_rule(&self, path: &Path) -> Option<usize> {
        let index = self.rules.iter().rposition(|rule| rule.covers(path))?;
        if self.rules[index].is_exception {
            return None;
        }
        Some(index)
    }

    /// Whether a rule after the one that leaves `folder` out could bring back something in it.
    fn may_keep_within(&self, folder: &Path, excluding_rule: usize) -> bool {
        self.rules[excluding_rule..]
            .iter()
            .any(|rule| rule.is_exception && rule.may_match_within(folder))
    }

    /// Writes the folder as a tar. Links are kept as links. Sockets, pipes and devices are left
    /// out.
    pub fn pack(&self, out: impl Write) -> io::Result<()> {
        let mut tar = tar::Builder::new(out);
        tar.follow_symlinks(false);
        tar.sparse(false);

        let mut pending_folders = vec![PathBuf::new()];
        while let Some(folder) = pending_folders.pop() {
            for entry in fs::read_dir(self.folder.join(&folder))? {
                let entry = entry?;
                let name = folder.join(entry.file_name());
                let kind = entry.file_type()?;
                let excluded_by = self.excluding_rule(&name);

                let is_packable = kind.is_file() || kind.is_dir() || kind.is_symlink();
                if is_packable && excluded_by.is_none() {
                    append(&mut tar, &entry.path(), &name)?;
                }
                if kind.is_dir() && excluded_by.is_none_or(|rule| self.may_keep_within(&name, rule))
                {
                    pending_folders.push(name);
                }
            }
        }
        tar.into_inner()?.flush()
    }
}

fn append(tar: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    tar.append_path_with_name(path, name).map_err(|error| {
        let message = format!("cannot read {}: {error}", path.display());
        io::Error::new(error.kind(), message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 6] = [
        "a.md",
        "keep.md",
        "sub/b.md",
        "sub/c.pyc",
        "mods/x",
        "mods/wanted",
    ];

    /// The sorted names in the tar of a folder that has [`FILES`] and this `.dockerignore`.
    fn packed(ignored: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        for name in FILES {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let context = Context::new(folder.path().to_owned(), ignored).unwrap();
        let mut bytes = Vec::new();
        context.pack(&mut bytes).unwrap();

        let mut archive = tar::Archive::new(bytes.as_slice());
        let mut names = Vec::new();
        for entry in archive.entries().unwrap() {
            names.push(entry.unwrap().path().unwrap().display().to_string());
        }
        names.sort();
        names.join(" ")
    }

    #[test]
    fn the_last_rule_that_matches_decides() {
        let ignored = "# *\n*.md\n !keep.md \n/mods/\n**/*.pyc";
        assert_eq!(packed(ignored), "keep.md sub sub/b.md");
    }

    #[test]
    fn an_exception_reaches_into_a_folder_that_is_left_out() {
        assert_eq!(packed("*\n!./mods/wanted"), "mods/wanted");
        assert_eq!(packed("**.md\nmods\n!**/x"), "mods/x sub sub/c.pyc");
    }
}
