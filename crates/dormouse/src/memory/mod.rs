//! `memory` and `end-user`.

mod forget;
mod unsaved;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use dormouse_api::memory::{
    Commit, Compacted, END_USER_HEADER, EndUser, Forget, Hit, Imported, Memory, MemoryChange, Note,
    Promoted, Report,
};
use indicatif::HumanBytes;
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::arguments::{EndUserCommand, MemoryCommand};
use crate::client::{Client, encode};
use crate::copy;
use crate::output::{self, line, note, plain};

struct Remote {
    client: Client,
}

impl Remote {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, &format!("/api/v1/memory{path}"))
    }

    async fn answer<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        Ok(self.client.send(request).await?.json().await?)
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.answer(self.request(Method::GET, path)).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.answer(self.request(Method::POST, path)).await
    }
}

fn show(memory: &Memory) {
    let state = match (&memory.mirrored_at, memory.behind) {
        (Some(time), true) => format!("behind, last written at {time}"),
        (None, _) => "not written yet".into(),
        (Some(_), false) => "up to date".into(),
    };
    line(format_args!("commit        {}", memory.head));
    line(format_args!(
        "size          {} of {}",
        HumanBytes(memory.bytes),
        HumanBytes(memory.max_bytes)
    ));
    line(format_args!("time zone     {}", memory.time_zone));
    line(format_args!("mirror        {} ({state})", memory.mirror));
    line(format_args!("observations  {}", memory.observations));
    memory
        .problems
        .iter()
        .for_each(|problem| note(format_args!("warning: {}", plain(problem))));
}

pub async fn memory(client: Client, command: MemoryCommand) -> anyhow::Result<()> {
    let remote = Remote { client };
    let read = async |name: &str| {
        remote
            .get::<Note>(&format!("/note?path={}", encode(name)))
            .await
    };
    match command {
        MemoryCommand::Status(format) if format.json => {
            output::json(&remote.get::<Memory>("").await?)
        }
        MemoryCommand::Status(_) => show(&remote.get("").await?),
        MemoryCommand::Import { folder } => import(&remote, folder).await?,
        MemoryCommand::Clone { folder } => clone(&remote, &folder).await?,
        MemoryCommand::Search {
            query,
            limit,
            format,
        } => {
            let hits: Vec<Hit> = remote
                .get(&format!(
                    "/search?limit={limit}&q={}",
                    encode(query.join(" "))
                ))
                .await?;
            match format.json {
                true => output::json(&hits),
                false => hits.iter().for_each(|hit| {
                    line(format_args!(
                        "{}\n    {}",
                        plain(&hit.path),
                        plain(&hit.snippet)
                    ))
                }),
            }
        }
        MemoryCommand::Show { note, format } if format.json => output::json(&read(&note).await?),
        MemoryCommand::Show { note, .. } => read(&note)
            .await?
            .text
            .lines()
            .for_each(|text| line(plain(text))),
        MemoryCommand::Backlinks { note, format } => output::list(
            format,
            &read(&note).await?.backlinks,
            ["PATH", "LINE"],
            |one| [one.path.clone(), one.line.to_string()],
        ),
        MemoryCommand::Check(format) if format.json => {
            output::json(&remote.get::<Report>("/check").await?)
        }
        MemoryCommand::Check(_) => {
            let Report {
                notes,
                links,
                problems,
            } = remote.get("/check").await?;
            problems.iter().for_each(|one| {
                line(plain(&format!(
                    "{}:{}: {}",
                    one.path, one.line, one.message
                )))
            });
            note(format_args!(
                "notes: {notes}, links: {links}, warnings: {}",
                problems.len()
            ));
        }
        MemoryCommand::Promote { note } => line(plain(
            &remote
                .post::<Promoted>(&format!("/promote?path={}", encode(note)))
                .await?
                .path,
        )),
        MemoryCommand::Log {
            path,
            limit,
            format,
        } => {
            let only = path
                .map(|path| format!("&path={}", encode(path.trim_end_matches('/'))))
                .unwrap_or_default();
            let commits: Vec<Commit> = remote.get(&format!("/commits?limit={limit}{only}")).await?;
            output::list(
                format,
                &commits,
                ["COMMIT", "TIME", "AUTHOR", "SUBJECT"],
                |one| {
                    [
                        one.id.chars().take(10).collect(),
                        one.time.clone(),
                        one.author.clone(),
                        one.subject.clone(),
                    ]
                },
            );
        }
        MemoryCommand::Undo { commit } => drop(
            remote
                .client
                .send(remote.request(Method::POST, &format!("/commits/{}/undo", encode(commit))))
                .await?,
        ),
        MemoryCommand::Forget {
            path: paths,
            text: texts,
            yes,
            dry_run,
            format,
        } => {
            forget::run(
                &remote,
                Forget {
                    paths,
                    texts,
                    dry_run,
                },
                yes,
                format,
            )
            .await?
        }
        MemoryCommand::Unsaved { command } => unsaved::run(&remote, command).await?,
        MemoryCommand::Compact => note(format_args!(
            "coarser notes written: {}",
            remote.post::<Compacted>("/compact").await?.notes
        )),
        MemoryCommand::Zone { name } => drop(
            remote
                .client
                .send(remote.request(Method::PATCH, "").json(&MemoryChange {
                    time_zone: Some(name),
                }))
                .await?,
        ),
        MemoryCommand::Observations {
            words,
            limit,
            format,
        } => {
            let found: Vec<Value> = remote
                .get(&format!(
                    "/observations?limit={limit}&q={}",
                    encode(words.join(" "))
                ))
                .await?;
            if format.json {
                output::json(&found)
            } else {
                found
                    .iter()
                    .for_each(|event| line(plain(&event.to_string())))
            }
        }
        MemoryCommand::Mirror => show(&remote.post("/mirror").await?),
        MemoryCommand::Restore => show(&remote.post("/restore").await?),
        MemoryCommand::Reindex => drop(remote.post::<Memory>("/reindex").await?),
        MemoryCommand::Credential { action } if action == "get" => {
            // The key is for its own server alone, wherever a clone's remotes lead.
            let asked = std::io::read_to_string(std::io::stdin())?;
            let field = |name| {
                asked
                    .lines()
                    .find_map(|line| line.strip_prefix(name))
                    .unwrap_or_default()
            };
            if format!("{}://{}", field("protocol="), field("host=")) == remote.client.url() {
                line(format_args!("username=key\npassword={}", remote.client.key));
            }
        }
        MemoryCommand::Credential { .. } => {}
    }
    Ok(())
}

/// A link is taken as a link. Git cannot hold a folder named `.git`.
fn pack(tar: &mut tar::Builder<&mut dyn Write>, top: &Path, within: &Path) -> std::io::Result<()> {
    for entry in fs_err::read_dir(top.join(within))? {
        let entry = entry?;
        let (name, kind) = (within.join(entry.file_name()), entry.file_type()?);
        if entry.file_name().eq_ignore_ascii_case(".git")
            || !(kind.is_dir() || kind.is_file() || kind.is_symlink())
        {
            note(format_args!(
                "note: {} is left out, since git cannot hold it",
                plain(&name.to_string_lossy())
            ));
        } else if kind.is_dir() {
            pack(tar, top, &name)?;
        } else {
            kind.is_symlink().then(|| {
                note(format_args!(
                    "note: {} is a link, and what it leads to is not imported",
                    plain(&name.to_string_lossy())
                ))
            });
            tar.append_path_with_name(entry.path(), &name)
                .map_err(|error| {
                    std::io::Error::new(error.kind(), format!("{}: {error}", name.display()))
                })?;
        }
    }
    Ok(())
}

async fn import(remote: &Remote, folder: PathBuf) -> anyhow::Result<()> {
    ensure!(
        fs_err::metadata(&folder)?.is_dir(),
        "{} is not a folder",
        folder.display()
    );
    let write = move |out: &mut dyn Write| {
        let mut tar = tar::Builder::new(out);
        tar.follow_symlinks(false);
        tar.sparse(false);
        pack(&mut tar, &folder, Path::new("")).and_then(|()| tar.finish())
    };
    let Imported { files, replaced } = copy::send_written(
        &remote.client,
        remote.request(Method::POST, "/import"),
        write,
    )
    .await?
    .json()
    .await?;
    replaced.iter().take(20).for_each(|path| {
        note(format_args!(
            "note: {} has been replaced; its old text is in history",
            plain(path)
        ))
    });
    note(format_args!(
        "files imported: {files}, of which replaced others: {}",
        replaced.len()
    ));
    Ok(())
}

/// The key is not stored in the clone: git asks this program for it.
async fn clone(remote: &Remote, folder: &Path) -> anyhow::Result<()> {
    remote.get::<Memory>("").await?;
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let home = crate::client::variable("DORMOUSE_HOME")
        .map(|home| {
            std::path::absolute(home).map(|home| format!("DORMOUSE_HOME={} ", quoted(&home)))
        })
        .transpose()?;
    let helper = format!(
        "credential.helper=!{}{} memory credential",
        home.unwrap_or_default(),
        quoted(&std::env::current_exe()?)
    );
    let end_user = remote
        .client
        .end_user
        .iter()
        .map(|id| format!("http.extraHeader={END_USER_HEADER}: {id}"));
    // An agent may have written a link, which must not lead to this machine's files.
    let settings = [
        "credential.helper=",
        &helper,
        "core.symlinks=false",
        "core.autocrlf=false",
        "pull.rebase=false",
    ]
    .map(String::from)
    .into_iter()
    .chain(end_user);
    let mut git = std::process::Command::new("git");
    git.args(["clone", "--quiet"])
        .args(settings.flat_map(|setting| ["--config".into(), setting]));
    let status = git
        .arg("--")
        .arg(format!("{}/api/v1/memory.git", remote.client.url()))
        .arg(folder)
        .status()
        .context("cannot run git; install it")?;
    ensure!(status.success(), "git could not clone it");
    Ok(())
}

pub async fn end_user(client: &Client, command: EndUserCommand) -> anyhow::Result<()> {
    match command {
        EndUserCommand::Ls(format) => output::list(
            format,
            &client.get::<Vec<EndUser>>("/api/v1/end-users").await?,
            ["ID", "MEMORY", "SANDBOXES", "CHATS"],
            |one| {
                [
                    one.id.clone(),
                    one.memory.clone().unwrap_or_default(),
                    one.sandboxes.to_string(),
                    one.chats.to_string(),
                ]
            },
        ),
        EndUserCommand::Export { id, file } => {
            let mut response = client
                .send(client.request(
                    Method::GET,
                    &format!("/api/v1/end-users/{}/export", encode(id)),
                ))
                .await?;
            let file = std::path::absolute(file)?;
            let mut partial = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
            while let Some(chunk) = response.chunk().await? {
                partial.write_all(&chunk)?;
            }
            partial
                .persist(&file)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        EndUserCommand::Erase { id } => {
            client
                .delete(&format!("/api/v1/end-users/{}", encode(id)))
                .await?
        }
    }
    Ok(())
}
