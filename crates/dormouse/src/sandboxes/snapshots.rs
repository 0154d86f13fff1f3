//! Forks sandboxes, and manages named snapshots.

use dormouse_api::snapshot::{Fork, Forked, NewSnapshot, Snapshot};
use serde::Serialize;

use crate::Exit;
use crate::arguments::SnapshotCommand;
use crate::client::{Client, encode};
use crate::output::{self, line, note};
use crate::sandboxes::path;

/// The children that could be made are kept, and printed, even if others could not.
pub async fn fork(client: &Client, sandbox: &str, count: u32) -> Exit {
    let response = client
        .post(
            &format!("{}/fork", path(sandbox)),
            &Fork {
                count: Some(count),
                timeout: None,
                ..Fork::default()
            },
        )
        .await?;
    let mut status = 0;
    for Forked { sandbox, error, .. } in response.json::<Vec<Forked>>().await? {
        if let Some(sandbox) = sandbox {
            line(&sandbox.id);
            sandbox
                .dormouse
                .notice
                .iter()
                .for_each(|notice| note(format_args!("note: {notice}")));
        }
        if let Some(error) = error {
            note(format_args!("error: {}", error.message));
            status = 1;
        }
    }
    Ok(status)
}

#[derive(Serialize)]
struct Row {
    id: String,
    name: Option<String>,
    sandbox: String,
    template: String,
    ram: bool,
    repository: Option<String>,
    end_user: Option<String>,
    created_at: String,
}

/// A name finds an end user's snapshot only if the client acts for them.
pub async fn find(client: &Client, id_or_name: &str) -> anyhow::Result<Option<Snapshot>> {
    let matching: Vec<Snapshot> = client
        .get(&format!("/snapshots?name={}", encode(id_or_name)))
        .await?;
    let is_meant = |snapshot: &Snapshot| {
        snapshot.id == id_or_name || snapshot.dormouse.end_user == client.end_user
    };
    Ok(matching.into_iter().rfind(is_meant))
}

pub async fn snapshot(client: &Client, command: SnapshotCommand) -> anyhow::Result<()> {
    match command {
        SnapshotCommand::Create {
            sandbox,
            name,
            cold,
        } => {
            let new = NewSnapshot {
                name,
                memory: Some(!cold),
                ..NewSnapshot::default()
            };
            line(
                client
                    .post(&format!("{}/snapshots", path(&sandbox)), &new)
                    .await?
                    .json::<Snapshot>()
                    .await?
                    .id,
            );
        }
        SnapshotCommand::Ls(format) => {
            let row = |Snapshot {
                           id,
                           names,
                           dormouse: ours,
                       }| Row {
                id,
                name: names.into_iter().next(),
                sandbox: ours.sandbox,
                template: ours.template,
                ram: ours.ram,
                repository: ours.repository,
                end_user: ours.end_user,
                created_at: ours.created_at,
            };
            let rows: Vec<_> = client
                .get::<Vec<Snapshot>>("/snapshots")
                .await?
                .into_iter()
                .map(row)
                .collect();
            let cells = |row: &Row| {
                let (name, keeps) = (
                    row.name
                        .clone()
                        .or(row.repository.as_ref().map(|name| format!("({name})")))
                        .unwrap_or_default(),
                    if row.ram { "disk, RAM" } else { "disk" },
                );
                [
                    row.id.clone(),
                    name,
                    keeps.into(),
                    row.sandbox.clone(),
                    row.created_at.clone(),
                ]
            };
            output::list_with_end_users(
                format,
                &rows,
                ["ID", "NAME", "KEEPS", "SANDBOX", "TAKEN"],
                cells,
                |row| row.end_user.clone(),
            );
        }
        SnapshotCommand::Rm { snapshot } => {
            // The route deletes templates too.
            let Some(found) = find(client, &snapshot).await? else {
                anyhow::bail!(
                    "there is no snapshot `{snapshot}`; `dormouse snapshot ls` lists them"
                );
            };
            client
                .for_user()
                .delete(&format!("/templates/{}", found.id))
                .await?;
        }
    }
    Ok(())
}
