//! The `COPY` and `ADD` instructions.

use anyhow::{Context, ensure};
use dormouse_dockerfile::{Copy, Variables};
use dormouse_oci::{Checked, Data, Inode, Kind, Ownership, Source, Tree};

use super::{Builder, expand_optional};
use crate::build::accounts;
use crate::build::draft::Draft;
use crate::build::shell::{absolute, parse_mode};

/// The limit on all of a Dockerfile's here-documents together, once they are expanded.
const MAX_HERE_DOCUMENT_BYTES: usize = 16 << 20;

impl Builder<'_> {
    /// `from` has the files of the user's folder, or of the stage or image that `--from` names.
    pub(super) fn copy(
        &self,
        draft: &mut Draft,
        copy: &Copy,
        from: &Tree,
        variables: &Variables,
    ) -> anyhow::Result<()> {
        let requested = requested_ownership(&draft.image.tree, copy, variables)?;
        let workdir = draft.workdir().unwrap_or("/");
        let destination = absolute(&copy.destination.expand(variables)?, workdir);

        // Downloads and here-documents are in no tree yet, so they are gathered in this one.
        let mut generated = Tree::default();
        let sources = self.find_sources(copy, from, variables, &mut generated)?;
        self.add_here_documents(copy, variables, &mut generated)?;

        let mut files = Vec::new();
        for source in sources {
            let archive = if copy.is_add {
                self.open_archive(&source)?
            } else {
                None
            };
            match archive {
                Some(archive) => {
                    let contents = archive.source(b"")?;
                    draft
                        .image
                        .copy(&[contents], &format!("{destination}/"), requested)?;
                }
                None => files.push(source),
            }
        }
        files.extend(generated.find("*")?);
        if files.is_empty() {
            return Ok(());
        }

        // What comes from the user's folder is root's. What comes from an image keeps its owner.
        let mut ownership = requested;
        if ownership.owner.is_none() && copy.from.is_none() {
            ownership.owner = Some(accounts::ROOT);
        }
        draft.image.copy(&files, &destination, ownership)
    }

    /// Finds the instruction's paths in `from`, and downloads its URLs into `downloads`.
    fn find_sources<'t>(
        &self,
        copy: &Copy,
        from: &'t Tree,
        variables: &Variables,
        downloads: &mut Tree,
    ) -> anyhow::Result<Vec<Source<'t>>> {
        let mut sources = Vec::new();
        for word in &copy.sources {
            let path = word.expand(variables)?;
            if copy.is_add && is_url(&path) {
                let checksum = expand_optional(&copy.checksum, variables)?;
                let data = self
                    .download(&path, checksum.as_deref())
                    .with_context(|| format!("cannot download {path}"))?;
                let file = Inode::new(Kind::File(data), 0o600);
                downloads.put(file_name_in(&path).as_bytes(), file.into())?;
                continue;
            }

            ensure!(copy.checksum.is_none(), "`--checksum` is for a URL");
            let mut found = from.find(&path);
            if copy.from.is_none() {
                found = found
                    .context("it must be in the build's folder, and not left out by .dockerignore");
            }
            sources.extend(found?);
        }
        Ok(sources)
    }

    fn add_here_documents(
        &self,
        copy: &Copy,
        variables: &Variables,
        tree: &mut Tree,
    ) -> anyhow::Result<()> {
        for (name, content) in &copy.documents {
            let content = content.expand(variables)?;
            let total = self.here_document_bytes.get() + content.len();
            ensure!(
                total <= MAX_HERE_DOCUMENT_BYTES,
                "here-documents may expand to {} MiB together",
                MAX_HERE_DOCUMENT_BYTES >> 20
            );
            self.here_document_bytes.set(total);
            tree.write_file(name, content, 0o644)?;
        }
        Ok(())
    }

    fn download(&self, url: &str, checksum: Option<&str>) -> anyhow::Result<Data> {
        let without_fragment = url.split('#').next().unwrap_or_default();
        ensure!(
            url.starts_with("http") && !without_fragment.ends_with(".git"),
            "ADD takes only files over HTTPS; clone a repository with RUN"
        );
        let body = dormouse_oci::fetch(self.work, url)?;
        match checksum {
            Some(digest) => self.work.blobs.put_raw(Checked::new(body, digest)?),
            None => self.work.blobs.put_raw(body),
        }
    }

    /// Returns the files in a source that is a tar, plain or compressed.
    fn open_archive(&self, source: &Source<'_>) -> anyhow::Result<Option<Tree>> {
        let Some(data) = source.data() else {
            return Ok(None);
        };
        let mut data = data.clone();
        if data.is_compressed() {
            // The cache decompresses what it is given.
            data = self.work.blobs.put(None, data)?;
        }
        if !data.is_tar() {
            return Ok(None);
        }
        Ok(Some(Tree::of(&data)?))
    }
}

/// Reads `--chown` and `--chmod`. Names of users are looked up in `tree`.
fn requested_ownership(
    tree: &Tree,
    copy: &Copy,
    variables: &Variables,
) -> anyhow::Result<Ownership> {
    let mut ownership = Ownership::default();
    if let Some(owner) = expand_optional(&copy.owner, variables)? {
        ownership.owner = Some(accounts::ids(tree, &owner)?);
    }
    if let Some(mode) = expand_optional(&copy.mode, variables)? {
        ownership.mode = Some(parse_mode(&mode).context("`--chmod` takes an octal mode, as 755")?);
    }
    Ok(ownership)
}

fn is_url(source: &str) -> bool {
    source.contains("://") || source.starts_with("git@")
}

/// The name that a download is saved under.
fn file_name_in(url: &str) -> &str {
    let without_query = url.split(['?', '#']).next().unwrap_or_default();
    match without_query.rsplit('/').next() {
        None | Some("") => "download",
        Some(name) => name,
    }
}
