//! Rewrites a repository's whole history, by filtering `git fast-export` into `git fast-import`.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::process::{Child, Stdio};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use fs_err as fs;

use crate::forget::Plan;
use crate::git::git;
use crate::repository::{MAIN, Repository, lay_out, quoted};
use crate::survey::{Found, Survey};
use crate::{Result, blocking, text};

/// Git quotes a path as C would.
fn unquoted(path: &[u8]) -> Vec<u8> {
    let Some(mut rest) = path
        .strip_prefix(b"\"")
        .and_then(|rest| rest.strip_suffix(b"\""))
    else {
        return path.into();
    };
    std::iter::from_fn(|| {
        let (byte, length) = match *rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4)
            }
            [b'\\', letter, ..] => (
                b"abtnvfr"
                    .iter()
                    .zip(7..)
                    .find(|(known, _)| **known == letter)
                    .map_or(letter, |(_, byte)| byte),
                2,
            ),
            _ => (*rest.first()?, 1),
        };
        rest = &rest[length..];
        Some(byte)
    })
    .collect()
}

/// Splits at the first space.
fn split_word(line: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b' ', line) {
        Some(space) => (&line[..space], &line[space + 1..]),
        None => (line, &[]),
    }
}

fn write_data(to: &mut impl Write, data: &[u8]) -> io::Result<()> {
    writeln!(to, "data {}", data.len())?;
    to.write_all(data)?;
    writeln!(to)
}

/// One pass over an exported history.
struct Filter {
    plan: Arc<Plan>,
    /// A path of each blob, by its id. The export gives a blob before it says where that stands.
    blob_paths: HashMap<String, String>,
    /// The id of each blob, by its mark in the export.
    blob_ids: HashMap<Vec<u8>, String>,
    /// The paths that have been counted, each once however many versions it has.
    counted: HashSet<Vec<u8>>,
    survey: Survey,
}

impl Filter {
    fn run(mut self, mut from: impl BufRead, mut to: impl Write) -> io::Result<Survey> {
        let mut is_commit = false;
        let mut mark = Vec::new();
        let mut id = String::new();
        let mut message: Option<Vec<u8>> = None;
        let mut line = Vec::new();
        while from.read_until(b'\n', &mut line)? > 0 {
            let (command, rest) = split_word(line.strip_suffix(b"\n").unwrap_or(&line));
            if let Some(mut message) = message.take() {
                // A first commit names no parent after its message. It gets a new id even if nothing in it changes.
                if command != b"from" {
                    message
                        .extend(format!("\n\nRewritten as {}", dormouse_base::new_id('h')).bytes());
                }
                write_data(&mut to, &message)?;
            }
            match command {
                b"blob" | b"commit" => {
                    is_commit = command == b"commit";
                    to.write_all(&line)?;
                }
                b"mark" => {
                    mark = rest.to_vec();
                    to.write_all(&line)?;
                }
                b"original-oid" => id = String::from_utf8_lossy(rest).into_owned(),
                b"author" | b"committer" => to.write_all(&self.identity(command, rest))?,
                b"data" => {
                    let size: u64 = String::from_utf8_lossy(rest)
                        .parse()
                        .map_err(io::Error::other)?;
                    let mut data = Vec::new();
                    from.by_ref().take(size).read_to_end(&mut data)?;
                    if is_commit {
                        self.survey.add(
                            "commits",
                            "messages",
                            self.plan.in_messages.bytes(&mut data),
                        );
                        message = Some(data);
                    } else {
                        self.blob(&id, &mut data);
                        self.blob_ids.insert(mark.clone(), id.clone());
                        write_data(&mut to, &data)?;
                        // The export ends a blob with a line break of its own, and so has `write_data`.
                        from.skip_until(b'\n')?;
                    }
                }
                b"M" => {
                    let (mode, rest) = split_word(rest);
                    let (blob, path) = split_word(rest);
                    if let Some(path) = self.path(path, blob) {
                        to.write_all(&[command, mode, blob, path.as_bytes()].join(&b' '))?;
                        writeln!(to)?;
                    }
                }
                b"D" => {
                    if let Some(path) = self.path(rest, &[]) {
                        writeln!(to, "D {path}")?;
                    }
                }
                _ => to.write_all(&line)?,
            }
            line.clear();
        }
        to.flush()?;
        Ok(self.survey)
    }

    /// The line that says who made a commit, and when. Only the name and the address may change.
    fn identity(&mut self, role: &[u8], rest: &[u8]) -> Vec<u8> {
        let (person, time) = rest.split_at(memchr::memrchr(b'>', rest).unwrap_or(0));
        let (name, address) =
            person.split_at(memchr::memchr(b'<', person).map_or(0, |bracket| bracket + 1));
        let mut line = [role, b" ".as_slice()].concat();
        for part in [name, address] {
            let mut part = part.to_vec();
            let bracket = part.pop_if(|last| *last == b'<');
            self.survey
                .add("commits", "authors", self.plan.in_notes.name(&mut part));
            line.extend(part);
            line.extend(bracket);
        }
        line.extend_from_slice(time);
        line.push(b'\n');
        line
    }

    fn blob(&mut self, id: &str, content: &mut Vec<u8>) {
        let path = self.blob_paths.get(id).map_or("", String::as_str);
        let found = self.plan.in_notes.file(path, content);
        if !self.plan.removes(path.as_bytes(), id) {
            self.survey.add("note", path, found);
        }
    }

    /// The path as it is to be written, or `None` if the file is to go.
    fn path(&mut self, exported: &[u8], mark: &[u8]) -> Option<String> {
        let mut path = unquoted(exported);
        let shown = String::from_utf8_lossy(&path).into_owned();
        if self
            .plan
            .removes(&path, self.blob_ids.get(mark).map_or("", String::as_str))
        {
            if !mark.is_empty() {
                self.survey.add("removed_file", &shown, Found::whole());
            }
            return None;
        }
        let is_new = self.counted.insert(path.clone());
        let found = self.plan.in_notes.path(&mut path);
        if is_new {
            self.survey.add("name", &shown, found);
        }
        Some(quoted(&path))
    }
}

/// Filters the export into `to`, and fails unless all of it was read.
fn filter_export(filter: Filter, mut export: Child, to: impl Write) -> Result<Survey> {
    let exported = export.stdout.take().context("git has no output")?;
    let filtered = filter.run(BufReader::new(exported), to);
    let status = export.wait()?;
    let survey = filtered?;
    if !status.success() {
        return Err(anyhow!("cannot read the history: git ended with {status}").into());
    }
    Ok(survey)
}

impl Repository {
    async fn start_export(&self, plan: Arc<Plan>) -> Result<(Filter, Child)> {
        let listed = self
            .git(&["rev-list", "--objects", "--filter=object:type=blob", MAIN])
            .text()
            .await?;
        let blob_paths = listed
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(id, path)| (id.into(), path.into()))
            .collect();
        let filter = Filter {
            plan,
            blob_paths,
            blob_ids: HashMap::new(),
            counted: HashSet::new(),
            survey: Survey::default(),
        };
        let export = self.git(&[
            "fast-export",
            "--use-done-feature",
            "--show-original-ids",
            "--reencode=no",
            MAIN,
        ]);
        Ok((
            filter,
            export.command.into_std().stderr(Stdio::null()).spawn()?,
        ))
    }

    /// What [`Repository::rewrite`] would change.
    pub(crate) async fn survey(&self, plan: Arc<Plan>) -> Result<Survey> {
        let (filter, export) = self.start_export(plan).await?;
        blocking(move || filter_export(filter, export, io::sink())).await
    }

    /// Replaces the history, and removes every object of the old one.
    pub(crate) async fn rewrite(&self, plan: Arc<Plan>) -> Result<()> {
        let writer = self.writer().await;
        let apart = tempfile::Builder::new()
            .prefix("incoming-")
            .tempdir_in(&self.path)?;
        let new = apart.path().join("new");
        let clean = apart.path().join("pack");
        lay_out(&new)?;
        fs::create_dir(&clean)?;

        let (filter, export) = self.start_export(plan).await?;
        let mut import = git(&new, &["fast-import", "--quiet"]).command.into_std();
        blocking(move || {
            let mut import = import.stdin(Stdio::piped()).spawn()?;
            let input = import.stdin.take().context("git has no input")?;
            let filtered = filter_export(filter, export, BufWriter::new(input));
            let imported = import.wait_with_output()?;
            if !imported.status.success() {
                return Err(anyhow!(
                    "cannot rewrite the history: {}",
                    text::shown(&imported.stderr)
                )
                .into());
            }
            filtered.map(drop)
        })
        .await?;

        // The import has kept the content of the files that have gone, and this pack has only what is reached.
        let head = git(&new, &["rev-parse", MAIN]).text().await?;
        git(
            &new,
            &[
                "pack-objects",
                "-q",
                "--revs",
                "--delta-base-offset",
                &clean.join("pack").to_string_lossy(),
            ],
        )
        .input(format!("{head}\n"))
        .bytes()
        .await?;
        let objects = self.path.join("objects");
        let old: Vec<_> = fs::read_dir(&objects)?
            .chain(fs::read_dir(objects.join("pack"))?)
            .flatten()
            .filter(|entry| entry.file_name() != "pack")
            .collect();
        self.take_packs(apart.path())?;
        writer.set_head(&head).await?;
        for entry in old {
            fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_path_survives_quoting(path: Vec<u8>) {
            prop_assert_eq!(unquoted(quoted(&path).as_bytes()), path);
        }
    }
}
