//! Describes a commit in the language of `git fast-import`.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};

use super::MAX_FILE;
use super::path::{check_path, quote};
use crate::error::{Error, Result};
use crate::text;

pub const SYMLINK_MODE: &str = "120000";
const FILE_MODE: &str = "100644";
const EXECUTABLE_MODE: &str = "100755";
const TREE_MODE: &str = "040000";

/// Git's mode for the plain file that a tar header describes.
pub fn file_mode(header: &tar::Header) -> &'static str {
    let is_executable = header.mode().unwrap_or_default() & 0o100 != 0;
    if is_executable {
        EXECUTABLE_MODE
    } else {
        FILE_MODE
    }
}

/// Who a commit is by.
#[derive(Clone, Copy)]
pub enum Author<'a> {
    Server,
    Person(&'a str),
    Agent(&'a str),
}

impl Author<'_> {
    /// The name and the address. The address's domain records the kind of author.
    fn identity(self) -> String {
        let (name, domain) = match self {
            Self::Server => ("dormouse", "server"),
            Self::Person(name) => (name, "person"),
            Self::Agent(name) => (name, "sandbox"),
        };
        format!("{name} <{name}@{domain}.invalid>")
    }
}

/// The lines of a commit that come before its changes. It has at most two parents.
pub fn commit_header(parents: &[&str], author: Author<'_>, message: &str) -> String {
    let identity = author.identity();
    let time = dormouse_base::now() / 1000;
    let length = message.len();
    let mut header = format!(
        "commit refs/staged\nmark :1\n\
         committer {identity} {time} +0000\n\
         data {length}\n{message}\n"
    );
    for (keyword, parent) in ["from", "merge"].into_iter().zip(parents) {
        header.push_str(&format!("{keyword} {parent}\n"));
    }
    header
}

/// The changes to files that one commit makes, gathered in a temporary file.
pub struct Changes {
    commands: BufWriter<File>,
}

impl Changes {
    pub(super) fn new(temporary: File) -> Self {
        Self {
            commands: BufWriter::new(temporary),
        }
    }

    /// Adds or replaces a plain file.
    pub fn write(&mut self, path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Result<()> {
        let content = content.as_ref();
        self.copy(path.as_ref(), FILE_MODE, content.len() as u64, content)
    }

    /// Adds or replaces a file, whose `size` bytes are read from `content`.
    pub fn copy(&mut self, path: &[u8], mode: &str, size: u64, content: impl Read) -> Result<()> {
        check_path(path)?;
        if size > MAX_FILE {
            return Err(Error::TooLarge(format!(
                "`{}` is over the limit of {} MiB for a file",
                text::printable(path),
                MAX_FILE >> 20
            )));
        }

        writeln!(self.commands, "M {mode} inline {}", quote(path))?;
        writeln!(self.commands, "data {size}")?;
        let copied = io::copy(&mut content.take(size), &mut self.commands)?;
        if copied != size {
            let path = text::printable(path);
            return Err(Error::Invalid(format!("`{path}` is cut short")));
        }
        Ok(())
    }

    /// Puts an object that the repository has already at `path`.
    pub fn put_object(&mut self, path: &[u8], mode: &str, object: &str) -> Result<()> {
        writeln!(self.commands, "M {mode} {object} {}", quote(path))?;
        Ok(())
    }

    /// Replaces all files with those of `tree`.
    pub fn replace_tree(&mut self, tree: &str) -> Result<()> {
        self.put_object(b"", TREE_MODE, tree)
    }

    pub fn remove(&mut self, path: impl AsRef<[u8]>) -> Result<()> {
        let path = path.as_ref();
        check_path(path)?;
        writeln!(self.commands, "D {}", quote(path))?;
        Ok(())
    }

    /// Writes the whole input of `git fast-import` to `stream`, and returns that ready to be read.
    /// The import prints the commit's id, and leaves no branch behind.
    pub(super) fn into_stream(self, header: &str, mut stream: File) -> io::Result<File> {
        let mut commands = self.commands.into_inner()?;
        commands.rewind()?;

        stream.write_all(header.as_bytes())?;
        io::copy(&mut commands, &mut stream)?;
        stream.write_all(b"\nget-mark :1\nreset refs/staged\n\ndone\n")?;
        stream.rewind()?;
        Ok(stream)
    }
}
