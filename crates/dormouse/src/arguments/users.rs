//! The commands for users, their quotas and their devices. The comments here are their help.

use clap::{Args, Subcommand};
use dormouse_api::units;

use super::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum DeviceCommand {
    /// List devices
    Ls(Format),
    /// Sign a device out, with the devices that it paired and all that they obtained
    Rm { id: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum UserCommand {
    /// Add a user and print their key, which cannot be shown again
    Add { name: String },
    /// Print a new key for a user, and revoke the old one with its devices, tokens, links and webhooks. Their schedules pause
    Rekey { name: String },
    /// List users, with what they use of their quotas
    Ls(Format),
    /// Give a user limits of their own. `none` is no limit, and what is left out stays as it is
    Quota(QuotaOptions),
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct QuotaOptions {
    pub name: String,
    /// How many of their sandboxes may be awake
    #[arg(long, group = "change", value_name = "N", value_parser = |text: &str| limit(text, count))]
    pub awake: Option<Limit>,
    /// The RAM of those together
    #[arg(long, group = "change", value_name = "SIZE", value_parser = |text: &str| limit(text, units::mebibytes))]
    pub ram: Option<Limit>,
    /// What their sandboxes and snapshots may take of the host's disk
    #[arg(long, group = "change", value_name = "SIZE", value_parser = |text: &str| limit(text, units::mebibytes))]
    pub disk: Option<Limit>,
    /// Give them the configuration's limits again
    #[arg(long, group = "change", conflicts_with_all = ["awake", "ram", "disk"])]
    pub default: bool,
}

#[derive(Clone, Copy)]
pub struct Limit(pub Option<u64>);

fn limit(text: &str, read: fn(&str) -> Result<u64, String>) -> Result<Limit, String> {
    (!text.trim().eq_ignore_ascii_case("none"))
        .then(|| read(text))
        .transpose()
        .map(Limit)
}

fn count(text: &str) -> Result<u64, String> {
    text.trim()
        .parse()
        .map_err(|_| "write a whole number, or `none`".into())
}
