//! Rewrites a repository's whole history, by filtering `git fast-export` into `git fast-import`.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use dormouse_base::{blocking, new_id};
use fs_err as fs;

use super::plan::Plan;
use super::survey::{Found, Survey};
use crate::error::Result;
use crate::git::{Git, spawn_streaming};
use crate::repository::{MAIN, Quarantine, Repository, init_bare, quote, unquote};
use crate::text;

/// Lists what [`rewrite_history`] would change.
pub async fn survey_history(repository: &Repository, plan: Arc<Plan>) -> Result<Survey> {
    let export = Export::start(repository, plan).await?;
    blocking(move || export.filter_into(io::sink())).await
}

/// Replaces the history, and removes every object of the old one. Returns what it has changed.
pub async fn rewrite_history(repository: &Repository, plan: Arc<Plan>) -> Result<Survey> {
    let writer = repository.writer().await;
    let quarantine = Quarantine::new(repository)?;
    let rewritten = quarantine.path().join("new");
    init_bare(&rewritten)?;

    let export = Export::start(repository, plan).await?;
    let importer = Git::new(&rewritten, &["fast-import", "--quiet"]).into_std();
    let survey = blocking(move || import(export, importer)).await?;

    // The import has kept the content of the files that have gone. This pack has only what the new
    // history reaches.
    let head = Git::new(&rewritten, &["rev-parse", MAIN]).text().await?;
    let pack_prefix = quarantine.path().join("pack/pack");
    let pack_prefix = pack_prefix.to_string_lossy();
    let git = Git::new(
        &rewritten,
        &[
            "pack-objects",
            "-q",
            "--revs",
            "--delta-base-offset",
            &pack_prefix,
        ],
    );
    git.input(format!("{head}\n")).run().await?;

    let old_objects = list_objects(&repository.path)?;
    quarantine.admit()?;
    writer.set_head(&head).await?;
    for path in old_objects {
        if fs::remove_file(&path).is_err() {
            fs::remove_dir_all(&path)?;
        }
    }
    Ok(survey)
}

/// The files and folders that hold a repository's objects, loose and packed.
fn list_objects(repository: &Path) -> io::Result<Vec<PathBuf>> {
    let loose = fs::read_dir(repository.join("objects"))?;
    let packed = fs::read_dir(repository.join("objects/pack"))?;
    let paths = loose
        .chain(packed)
        .flatten()
        .filter(|entry| entry.file_name() != "pack")
        .map(|entry| entry.path());
    Ok(paths.collect())
}

fn import(export: Export, mut importer: Command) -> Result<Survey> {
    let mut importer = spawn_streaming(importer.stdin(Stdio::piped()))?;
    let input = importer.stdin.take().context("git has no input")?;
    let survey = export.filter_into(BufWriter::new(input));

    // If the import has failed, that is why the filter could not write.
    let imported = importer.wait_with_output()?;
    if !imported.status.success() {
        // A git that is killed at its limit prints nothing.
        let reason = if imported.stderr.is_empty() {
            format!("git ended with {}", imported.status)
        } else {
            text::printable(&imported.stderr)
        };
        return Err(anyhow!("cannot rewrite the history: {reason}").into());
    }
    survey
}

/// A running `git fast-export`, and the filter for its output.
struct Export {
    git: Child,
    filter: Filter,
}

impl Export {
    async fn start(repository: &Repository, plan: Arc<Plan>) -> Result<Self> {
        let git = repository.git(&["rev-list", "--objects", "--filter=object:type=blob", MAIN]);
        let blobs = git.text().await?;
        let blob_paths = blobs
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(id, path)| (id.to_owned(), path.to_owned()))
            .collect();
        let filter = Filter {
            plan,
            blob_paths,
            blob_ids: HashMap::new(),
            counted_paths: HashSet::new(),
            current: CurrentObject::default(),
            survey: Survey::default(),
        };

        let git = repository.git(&[
            "fast-export",
            "--use-done-feature",
            "--show-original-ids",
            "--reencode=no",
            MAIN,
        ]);
        let git = spawn_streaming(git.into_std().stderr(Stdio::null()))?;
        Ok(Self { git, filter })
    }

    /// Writes the filtered history to `output`, and fails unless all of it was read.
    fn filter_into(mut self, output: impl Write) -> Result<Survey> {
        let exported = self.git.stdout.take().context("git has no output")?;
        let filtered = self.filter.run(BufReader::new(exported), output);
        let status = self.git.wait()?;
        let survey = filtered?;
        if !status.success() {
            return Err(anyhow!("cannot read the history: git ended with {status}").into());
        }
        Ok(survey)
    }
}

/// One pass over an exported history.
struct Filter {
    plan: Arc<Plan>,
    /// A path of each blob, by its id. The export gives a blob before it says where that stands.
    blob_paths: HashMap<String, String>,
    /// The id of each blob, by its mark in the export.
    blob_ids: HashMap<Vec<u8>, String>,
    /// The paths that have been counted, each once however many versions it has.
    counted_paths: HashSet<Vec<u8>>,
    current: CurrentObject,
    survey: Survey,
}

/// What the export has said so far of the blob or commit that it is at.
#[derive(Default)]
struct CurrentObject {
    is_commit: bool,
    mark: Vec<u8>,
    id: String,
    /// A commit's message, which is held back until the next line says whether it has a parent.
    message: Option<Vec<u8>>,
}

impl Filter {
    fn run(mut self, mut input: impl BufRead, mut output: impl Write) -> io::Result<Survey> {
        let mut line = Vec::new();
        while input.read_until(b'\n', &mut line)? > 0 {
            self.filter_command(&line, &mut input, &mut output)?;
            line.clear();
        }
        output.flush()?;
        Ok(self.survey)
    }

    fn filter_command(
        &mut self,
        line: &[u8],
        input: &mut impl BufRead,
        output: &mut impl Write,
    ) -> io::Result<()> {
        let (command, argument) = split_word(line.strip_suffix(b"\n").unwrap_or(line));
        if let Some(mut message) = self.current.message.take() {
            // A first commit names no parent. It gets a new id even if nothing in it changes.
            if command != b"from" {
                message.extend(format!("\n\nRewritten as {}", new_id('h')).bytes());
            }
            write_data(output, &message)?;
        }

        match command {
            b"blob" | b"commit" => {
                self.current.is_commit = command == b"commit";
                output.write_all(line)?;
            }
            b"mark" => {
                self.current.mark = argument.to_vec();
                output.write_all(line)?;
            }
            b"original-oid" => self.current.id = String::from_utf8_lossy(argument).into_owned(),
            b"author" | b"committer" => {
                output.write_all(&self.filter_identity(command, argument))?;
            }
            b"data" if self.current.is_commit => {
                let mut message = read_data(input, argument)?;
                let found = self.plan.in_messages.erase_bytes(&mut message);
                self.survey.add("commits", "messages", found);
                self.current.message = Some(message);
            }
            b"data" => {
                let mut content = read_data(input, argument)?;
                self.filter_blob(&mut content);
                write_data(output, &content)?;
                // The export ends a blob with a line break of its own, and so has `write_data`.
                input.skip_until(b'\n')?;
            }
            b"M" => {
                let (mode, rest) = split_word(argument);
                let (mark, path) = split_word(rest);
                if let Some(path) = self.filter_path(path, Some(mark)) {
                    output.write_all(&[command, mode, mark, path.as_bytes()].join(&b' '))?;
                    writeln!(output)?;
                }
            }
            b"D" => {
                if let Some(path) = self.filter_path(argument, None) {
                    writeln!(output, "D {path}")?;
                }
            }
            _ => output.write_all(line)?,
        }
        Ok(())
    }

    /// Filters `NAME <ADDRESS> TIME`, and returns the whole line. Only the name and the address may
    /// change.
    fn filter_identity(&mut self, command: &[u8], identity: &[u8]) -> Vec<u8> {
        let (person, time) = identity.split_at(memchr::memrchr(b'>', identity).unwrap_or(0));
        let mut line = command.to_vec();
        line.push(b' ');
        match memchr::memchr(b'<', person) {
            Some(bracket) => {
                line.extend(self.filter_name(&person[..bracket]));
                line.push(b'<');
                line.extend(self.filter_name(&person[bracket + 1..]));
            }
            None => line.extend(self.filter_name(person)),
        }
        line.extend_from_slice(time);
        line.push(b'\n');
        line
    }

    fn filter_name(&mut self, name: &[u8]) -> Vec<u8> {
        let mut name = name.to_vec();
        let found = self.plan.in_notes.erase_name(&mut name);
        self.survey.add("commits", "authors", found);
        name
    }

    fn filter_blob(&mut self, content: &mut Vec<u8>) {
        let CurrentObject { id, mark, .. } = &self.current;
        let path = self.blob_paths.get(id).map_or("", String::as_str);
        let found = self.plan.in_notes.erase_file(path, content);
        if !self.plan.removes(path.as_bytes(), id) {
            self.survey.add("note", path, found);
        }
        self.blob_ids.insert(mark.clone(), id.clone());
    }

    /// The path as it is to be written, or `None` if the file is to go. `mark` names the file's
    /// content, and a deletion has none.
    fn filter_path(&mut self, exported: &[u8], mark: Option<&[u8]>) -> Option<String> {
        let mut path = unquote(exported);
        let name = String::from_utf8_lossy(&path).into_owned();
        let blob = mark.and_then(|mark| self.blob_ids.get(mark));
        if self.plan.removes(&path, blob.map_or("", String::as_str)) {
            if mark.is_some() {
                self.survey.add("removed_file", &name, Found::whole());
            }
            return None;
        }

        let is_first_mention = self.counted_paths.insert(path.clone());
        let found = self.plan.in_notes.erase_path(&mut path);
        if is_first_mention {
            self.survey.add("name", &name, found);
        }
        Some(quote(&path))
    }
}

/// Splits at the first space.
fn split_word(line: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b' ', line) {
        Some(space) => (&line[..space], &line[space + 1..]),
        None => (line, &[]),
    }
}

/// Reads what follows a `data` command, whose argument is `size`.
fn read_data(input: &mut impl Read, size: &[u8]) -> io::Result<Vec<u8>> {
    let size = String::from_utf8_lossy(size).parse::<u64>();
    let size = size.map_err(io::Error::other)?;
    let mut data = Vec::new();
    input.take(size).read_to_end(&mut data)?;
    Ok(data)
}

fn write_data(output: &mut impl Write, data: &[u8]) -> io::Result<()> {
    writeln!(output, "data {}", data.len())?;
    output.write_all(data)?;
    writeln!(output)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    async fn repository_with_a_commit(folder: &Path) -> Repository {
        let path = folder.join("repository.git");
        init_bare(&path).unwrap();
        let commit = format!("commit {MAIN}\ncommitter Ada <ada@test> 1 +0000\ndata 0\n\n");
        let git = Git::new(&path, &["fast-import", "--quiet"]);
        git.input(commit).run().await.unwrap();
        Repository::open(path, 1 << 20)
    }

    #[tokio::test]
    async fn the_export_runs_under_limits() {
        let folder = tempfile::tempdir().unwrap();
        let repository = repository_with_a_commit(folder.path()).await;
        let plan = Arc::new(Plan::new(&[], &[], &BTreeSet::new()));

        let export = Export::start(&repository, plan).await.unwrap();
        // A process keeps its limits until it has been waited for.
        let limits = fs::read_to_string(format!("/proc/{}/limits", export.git.id())).unwrap();
        export.filter_into(io::sink()).unwrap();

        for name in ["Max data size", "Max cpu time"] {
            let line = limits.lines().find(|line| line.starts_with(name)).unwrap();
            assert!(!line.contains("unlimited"), "{line}");
        }
    }
}
