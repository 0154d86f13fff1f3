//! Looks after where a memory is kept: `status`, `mirror`, `restore` and `reindex`.

use dormouse_api::memory::Memory;
use indicatif::HumanBytes;

use super::{MEMORY, perform};
use crate::client::Client;
use crate::output::{self, Format, line, note};

pub async fn status(client: &Client, format: Format) -> anyhow::Result<()> {
    let memory: Memory = client.get(MEMORY).await?;
    if format.json {
        output::json(&memory);
    } else {
        print_status(&memory);
    }
    Ok(())
}

pub async fn mirror(client: &Client) -> anyhow::Result<()> {
    let memory: Memory = perform(client, "mirror").await?;
    print_status(&memory);
    Ok(())
}

pub async fn restore(client: &Client) -> anyhow::Result<()> {
    let memory: Memory = perform(client, "restore").await?;
    print_status(&memory);
    Ok(())
}

pub async fn reindex(client: &Client) -> anyhow::Result<()> {
    perform::<Memory>(client, "reindex").await?;
    Ok(())
}

fn print_status(memory: &Memory) {
    let size = HumanBytes(memory.bytes);
    let max_size = HumanBytes(memory.max_bytes);
    let state = match &memory.mirrored_at {
        None => "not written yet".to_owned(),
        Some(time) if memory.behind => format!("behind, last written at {time}"),
        Some(_) => "up to date".to_owned(),
    };
    line(format_args!("commit        {}", memory.head));
    line(format_args!("size          {size} of {max_size}"));
    line(format_args!("time zone     {}", memory.time_zone));
    line(format_args!("mirror        {} ({state})", memory.mirror));
    line(format_args!("observations  {}", memory.observations));
    for problem in &memory.problems {
        note(format_args!("warning: {problem}"));
    }
}
