//! `memory unsaved`: the work that sandboxes could not save.

use dormouse_api::memory::{Edited, RestoreUnsaved, Unsaved};
use indicatif::HumanBytes;
use reqwest::Method;

use super::Remote;
use crate::arguments::UnsavedCommand;
use crate::client::encode;
use crate::output::{self, line, note, plain};

const PAGE: usize = 1000;

async fn list(remote: &Remote) -> anyhow::Result<Vec<Unsaved>> {
    let mut all: Vec<Unsaved> = Vec::new();
    loop {
        let cursor = all.last().map(|work| encode(&work.id)).unwrap_or_default();
        let page: Vec<Unsaved> = remote
            .get(&format!("/unsaved?limit={PAGE}&cursor={cursor}"))
            .await?;
        let is_last = page.len() < PAGE;
        all.extend(page);
        if is_last {
            all.sort_by(|first, second| first.time.cmp(&second.time));
            return Ok(all);
        }
    }
}

fn show(work: &Unsaved) {
    line(format_args!(
        "{}  {}  sandbox {}: {}",
        work.id,
        work.time,
        work.sandbox,
        plain(&work.reason)
    ));
    for file in &work.files {
        line(format_args!(
            "    {} ({})",
            plain(&file.path),
            HumanBytes(file.size)
        ));
    }
}

pub(super) async fn run(remote: &Remote, command: UnsavedCommand) -> anyhow::Result<()> {
    match command {
        UnsavedCommand::Ls(format) if format.json => output::json(&list(remote).await?),
        UnsavedCommand::Ls(_) => list(remote).await?.iter().for_each(show),
        UnsavedCommand::Show { id, path } => {
            let request = remote.request(
                Method::GET,
                &format!("/unsaved/{}/file?path={}", encode(id), encode(path)),
            );
            let mut response = remote.client.send(request).await?;
            let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stdout());
            while let Some(chunk) = response.chunk().await? {
                if is_terminal {
                    output::raw(plain(&String::from_utf8_lossy(&chunk)).as_bytes());
                } else {
                    output::raw(&chunk);
                }
            }
        }
        UnsavedCommand::Restore { id, paths } => {
            let request = remote.request(Method::POST, &format!("/unsaved/{}/restore", encode(id)));
            let Edited { conflicts } = remote
                .answer(request.json(&RestoreUnsaved { paths }))
                .await?;
            for path in conflicts {
                note(format_args!(
                    "note: {path} has changed since, and both sides are kept"
                ));
            }
        }
        UnsavedCommand::Rm { id } => {
            remote
                .client
                .send(remote.request(Method::DELETE, &format!("/unsaved/{}", encode(id))))
                .await?;
        }
    }
    Ok(())
}
