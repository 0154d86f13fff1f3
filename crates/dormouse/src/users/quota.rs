//! Shows and sets users' limits: `quota` and `user quota`.

use clap::{ArgGroup, Args};
use dormouse_api::host::{Allowance, Quota, User};
use dormouse_api::units::{self, InvalidSize};
use indicatif::BinaryBytes;

use crate::client::{Client, encode};
use crate::output::{self, Format};

pub async fn show(client: &Client, format: Format) -> anyhow::Result<()> {
    let allowance: Allowance = client.get("/api/v1/quota").await?;
    if format.json {
        output::json(&allowance);
    } else {
        output::list(format, &[allowance], ["AWAKE", "RAM", "DISK"], cells);
    }
    Ok(())
}

/// A table's cells for a user's awake sandboxes, their RAM, and their disk space.
pub fn cells(allowance: &Allowance) -> [String; 3] {
    let Allowance { used, limit } = allowance;
    let count = |count: u64| count.to_string();
    let size = |mib: u64| BinaryBytes(mib.saturating_mul(1 << 20)).to_string();
    [
        used_of_limit(used.awake.map(count), limit.awake.map(count)),
        used_of_limit(used.ram_mib.map(size), limit.ram_mib.map(size)),
        used_of_limit(used.disk_mib.map(size), limit.disk_mib.map(size)),
    ]
}

fn used_of_limit(used: Option<String>, limit: Option<String>) -> String {
    match (used, limit) {
        (Some(used), Some(limit)) => format!("{used} of {limit}"),
        (Some(only), None) | (None, Some(only)) => only,
        (None, None) => String::new(),
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct QuotaArgs {
    /// The user's name.
    name: String,
    /// How many of the user's sandboxes may be awake at once.
    #[arg(long, group = "change", value_name = "N", value_parser = count_limit)]
    awake: Option<Limit>,
    /// How much RAM the user's awake sandboxes may have together.
    #[arg(long, group = "change", value_name = "SIZE", value_parser = size_limit)]
    ram: Option<Limit>,
    /// How much of the host's disk the user's sandboxes, chats and other data may take.
    #[arg(long, group = "change", value_name = "SIZE", value_parser = size_limit)]
    disk: Option<Limit>,
    /// Go back to the limits in the server's configuration.
    #[arg(long, group = "change", conflicts_with_all = ["awake", "ram", "disk"])]
    default: bool,
}

#[derive(Clone, Copy)]
enum Limit {
    Unlimited,
    AtMost(u64),
}

#[derive(Debug, thiserror::Error)]
#[error("write a whole number, or `none`")]
struct InvalidCount;

fn count_limit(text: &str) -> Result<Limit, InvalidCount> {
    if means_unlimited(text) {
        return Ok(Limit::Unlimited);
    }
    let count = text.trim().parse().map_err(|_| InvalidCount)?;
    Ok(Limit::AtMost(count))
}

fn size_limit(text: &str) -> Result<Limit, InvalidSize> {
    if means_unlimited(text) {
        return Ok(Limit::Unlimited);
    }
    units::mebibytes(text).map(Limit::AtMost)
}

fn means_unlimited(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}

pub async fn set(client: &Client, args: QuotaArgs) -> anyhow::Result<()> {
    let path = format!("/api/v1/users/{}/quota", encode(&args.name));
    if args.default {
        return client.delete(&path).await;
    }

    // The route replaces all three limits, so those that are not given are read first.
    let users: Vec<User> = client.get("/api/v1/users").await?;
    let user = users.iter().find(|user| user.name == args.name);
    let old = user.map(|user| user.quota.limit).unwrap_or_default();
    let new = Quota {
        awake: apply(args.awake, old.awake),
        ram_mib: apply(args.ram, old.ram_mib),
        disk_mib: apply(args.disk, old.disk_mib),
    };
    client.put(&path, &new).await?;
    Ok(())
}

/// A limit as the API has it, after a change that may not have been given.
fn apply(change: Option<Limit>, old: Option<u64>) -> Option<u64> {
    match change {
        Some(Limit::AtMost(value)) => Some(value),
        Some(Limit::Unlimited) => None,
        None => old,
    }
}
