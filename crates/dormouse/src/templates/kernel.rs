//! `kernel`: switches between Debian's kernel and a lean one.

use clap::Subcommand;
use dormouse_api::host::Kernel;

use super::progress;
use crate::client::Client;
use crate::output::{Format, line, note};

const KERNEL: &str = "/api/v1/kernel";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Compile a lean kernel, which boots faster than Debian's, and use it from now on.
    Build {
        /// Compile today's source, even if the cache has a kernel.
        #[arg(long)]
        fresh: bool,
    },
    /// Print which kernel sandboxes boot.
    Show(Format),
    /// Go back to Debian's kernel.
    Rm,
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Build { fresh } => build(client, fresh).await,
        Command::Show(format) => show(client, format).await,
        Command::Rm => client.delete(KERNEL).await,
    }
}

async fn build(client: &Client, fresh: bool) -> anyhow::Result<()> {
    let path = format!("{KERNEL}/build?fresh={fresh}");
    let response = client.post(&path, &()).await?;
    progress::watch("building the kernel", response).await?;
    note("new sandboxes use it, and the others from their next cold boot");
    Ok(())
}

async fn show(client: &Client, format: Format) -> anyhow::Result<()> {
    let kernel: Kernel = client.get(KERNEL).await?;
    if format.json {
        line(serde_json::to_string(&kernel)?);
    } else {
        line(kernel.kind);
    }
    Ok(())
}
