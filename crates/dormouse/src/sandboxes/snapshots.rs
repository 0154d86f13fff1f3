//! Copies sandboxes: `fork` and `snapshot`.

use anyhow::bail;
use clap::{Args, Subcommand};
use dormouse_api::snapshot::{Fork, Forked, NewSnapshot, Snapshot};
use serde::Serialize;

use crate::client::{Client, encode, sandbox_path};
use crate::exit::{self, Exit};
use crate::output::{self, Format, line, note, notice};

#[derive(Args)]
pub struct ForkArgs {
    /// How many copies to make, up to 100.
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// The sandbox's id or name.
    sandbox: String,
}

/// Forks a sandbox. The copies that could be made are kept and printed, even if others failed.
pub async fn fork(client: &Client, args: ForkArgs) -> Exit {
    let path = format!("{}/fork", sandbox_path(&args.sandbox));
    let request = Fork {
        count: Some(args.count),
        ..Fork::default()
    };
    let results: Vec<Forked> = client.post_and_read(&path, &request).await?;

    let mut status = exit::SUCCESS;
    for result in results {
        if let Some(sandbox) = result.sandbox {
            line(&sandbox.id);
            if let Some(text) = &sandbox.dormouse.notice {
                notice(text);
            }
        }
        if let Some(error) = result.error {
            note(format_args!("error: {}", error.message));
            status = exit::FAILURE;
        }
    }
    Ok(status)
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Keep a sandbox's disk and RAM as they are now, and print the snapshot's id.
    Create(CreateArgs),
    /// List snapshots.
    Ls(Format),
    /// Delete a snapshot. Sandboxes that were made from it are not affected.
    Rm {
        /// The snapshot's id or name.
        snapshot: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(args) => create(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { snapshot } => remove(client, &snapshot).await,
    }
}

#[derive(Args)]
pub struct CreateArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// A name to use in place of the snapshot's id.
    name: Option<String>,
    /// Keep only the disk.
    #[arg(long)]
    cold: bool,
}

async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let path = format!("{}/snapshots", sandbox_path(&args.sandbox));
    let request = NewSnapshot {
        name: args.name,
        memory: Some(!args.cold),
        ..NewSnapshot::default()
    };
    let snapshot: Snapshot = client.post_and_read(&path, &request).await?;
    line(snapshot.id);
    Ok(())
}

/// A snapshot as `snapshot ls --json` prints it.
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

impl Row {
    fn new(snapshot: Snapshot) -> Self {
        let extras = snapshot.dormouse;
        Self {
            id: snapshot.id,
            name: snapshot.names.into_iter().next(),
            sandbox: extras.sandbox,
            template: extras.template,
            ram: extras.ram,
            repository: extras.repository,
            end_user: extras.end_user,
            created_at: extras.created_at,
        }
    }

    fn cells(&self) -> [String; 5] {
        let name = match (&self.name, &self.repository) {
            (Some(name), _) => name.clone(),
            (None, Some(repository)) => format!("({repository})"),
            (None, None) => String::new(),
        };
        let keeps = if self.ram { "disk, RAM" } else { "disk" };
        [
            self.id.clone(),
            name,
            keeps.into(),
            self.sandbox.clone(),
            self.created_at.clone(),
        ]
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let snapshots: Vec<Snapshot> = client.get("/snapshots").await?;
    let rows: Vec<Row> = snapshots.into_iter().map(Row::new).collect();
    let headings = ["ID", "NAME", "KEEPS", "SANDBOX", "TAKEN"];
    let end_user = |row: &Row| row.end_user.clone();
    output::list_with_end_users(format, &rows, headings, Row::cells, end_user);
    Ok(())
}

async fn remove(client: &Client, id_or_name: &str) -> anyhow::Result<()> {
    // The route also deletes templates, so it is given only what is known to be a snapshot.
    let Some(snapshot) = find(client, id_or_name).await? else {
        bail!("there is no snapshot `{id_or_name}`; `dormouse snapshot ls` lists them");
    };
    let path = format!("/templates/{}", snapshot.id);
    client.without_end_user().delete(&path).await
}

/// Looks a snapshot up. A name finds an end user's snapshot only if the client acts for them.
async fn find(client: &Client, id_or_name: &str) -> anyhow::Result<Option<Snapshot>> {
    let path = format!("/snapshots?name={}", encode(id_or_name));
    let candidates: Vec<Snapshot> = client.get(&path).await?;
    let is_meant = |snapshot: &Snapshot| {
        snapshot.id == id_or_name || snapshot.dormouse.end_user == client.end_user
    };
    Ok(candidates.into_iter().rfind(is_meant))
}
