//! Opens the local files that a template is built from. It never talks to the server.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use dormouse_dockerfile::{Context, MAX_BYTES};

use crate::input;

const ARCHIVE_EXTENSIONS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

/// Local files that the server needs for a build.
pub enum Files {
    /// One file that is sent as it is: an image's archive, or a model's weights.
    Single { file: File, path: PathBuf },
    /// A Dockerfile's context, which is sent as a tar.
    Folder(Context),
}

/// What a template's root disk is made from. With every field empty, it is the `model` template.
#[derive(Default)]
pub struct Source {
    /// The name of an image in a registry, or of another template.
    pub image: Option<String>,
    /// The text of a Dockerfile.
    pub dockerfile: Option<String>,
    pub files: Option<Files>,
}

impl Source {
    /// Reads the Dockerfile at `path`, or in the folder at `path`. The context is included only if
    /// a step reads it.
    pub fn from_dockerfile(mut path: PathBuf, context: Option<PathBuf>) -> anyhow::Result<Self> {
        if path.is_dir() {
            path.push("Dockerfile");
        }
        let text = read_text(&path)?;

        let folder = context.unwrap_or_else(|| Path::new(".").join(&path).with_file_name(""));
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let ignored = read_ignore_list(&path, &folder)?;
        let context = Context::new(folder, &ignored)?;

        let reads_context = dormouse_dockerfile::parse(&text)?.reads_context();
        Ok(Self {
            image: None,
            dockerfile: Some(text),
            files: reads_context.then_some(Files::Folder(context)),
        })
    }

    /// Takes the value of `--from` as a local archive if it looks like one, and else as a name.
    pub fn from_image(from: String) -> anyhow::Result<Self> {
        let path = PathBuf::from(&from);
        let is_archive = ARCHIVE_EXTENSIONS.iter().any(|end| from.ends_with(end));
        let is_local = from.starts_with(['.', '/']) || is_archive || path.is_file();
        if !is_local {
            return Ok(Self {
                image: Some(from),
                ..Self::default()
            });
        }

        ensure!(
            !path.is_dir(),
            "{from} is a folder; make a tar of it, with `tar -C {from} -cf image.tar .`"
        );
        let file = fs_err::File::open(&path)?.into();
        Ok(Self {
            files: Some(Files::Single { file, path }),
            ..Self::default()
        })
    }

    pub fn is_empty(&self) -> bool {
        self.image.is_none() && self.dockerfile.is_none() && self.files.is_none()
    }
}

/// The patterns of the files to leave out of a context. As in Docker, a Dockerfile may have a list
/// of its own, which takes the place of the folder's.
fn read_ignore_list(dockerfile: &Path, folder: &Path) -> anyhow::Result<String> {
    let candidates = [
        dockerfile.with_added_extension("dockerignore"),
        folder.join(".dockerignore"),
    ];
    match candidates.iter().find(|list| list.exists()) {
        Some(list) => read_text(list),
        None => Ok(String::new()),
    }
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = input::read_up_to(fs_err::File::open(path)?, MAX_BYTES as u64 + 1)?;
    ensure!(bytes.len() <= MAX_BYTES, "{} is over 1 MiB", path.display());
    input::decode_file(path, &bytes)
}

/// An open file of a model's weights.
pub struct Gguf {
    pub file: File,
    pub path: PathBuf,
    /// The file's name, without its folder.
    pub name: String,
}

impl Gguf {
    /// Opens a file and checks its format, so that a wrong one is refused before gigabytes of it
    /// are sent.
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let mut file = fs_err::File::open(&path)?;
        let mut magic = [0; 4];
        let is_gguf = file.read_exact(&mut magic).is_ok() && magic == *b"GGUF";
        ensure!(
            is_gguf,
            "{} is not a GGUF file, which is the format that llama.cpp reads",
            path.display()
        );
        file.rewind()?;

        let name = path.file_name().unwrap_or_default();
        let name = name.to_string_lossy().into_owned();
        Ok(Self {
            file: file.into(),
            path,
            name,
        })
    }
}
