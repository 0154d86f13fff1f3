//! Pairs devices with the app, lists them, and logs them out: `pair` and `device`.

use std::io::{self, IsTerminal, Write};

use clap::Subcommand;
use dormouse_api::automation::{Schedule, Webhook};
use dormouse_api::device::{Device, Pairing};
use dormouse_api::host::Revoked;

use crate::client::{Client, encode};
use crate::output::{self, Format, line, note, notice};

const DEVICES: &str = "/api/v1/devices";
const PAIRINGS: &str = "/api/v1/pairings";

/// The light modules around a QR code, by which a camera finds it.
const QR_MARGIN: usize = 2;
const BLACK_ON_WHITE: &str = "\x1b[38;5;16;48;5;231m";
const RESET_COLOURS: &str = "\x1b[0m";

pub async fn pair(client: &Client, format: Format) -> anyhow::Result<()> {
    let pairing: Pairing = client.post_and_read(PAIRINGS, &()).await?;
    if format.json {
        output::json(&pairing);
    } else {
        print_instructions(&pairing);
        line(pairing.url);
    }
    Ok(())
}

/// Prints what `pair` does, but all on stderr, for a command whose result is something else.
#[cfg(feature = "server")]
pub async fn invite(client: &Client) -> anyhow::Result<()> {
    let pairing: Pairing = client.post_and_read(PAIRINGS, &()).await?;
    print_instructions(&pairing);
    note(pairing.url);
    Ok(())
}

fn print_instructions(pairing: &Pairing) {
    print_qr_code(&pairing.qr);

    let loopback_hosts = ["//127.", "//localhost", "//[::1]"];
    if loopback_hosts.iter().any(|host| pairing.url.contains(host)) {
        notice("only this machine can reach that address; docs/owner/app.md says how a phone can");
    }
    note(format_args!(
        "Scan this, type the code {} into the app, or open the link. Each works once, for ten \
         minutes.",
        pairing.code
    ));
}

fn print_qr_code(qr: &[String]) {
    let mut stderr = io::stderr();
    let mut text = String::new();
    for row in draw_qr_code(qr) {
        if stderr.is_terminal() {
            // A camera wants dark on light, whatever the terminal's own colours are.
            text += &format!("\n{BLACK_ON_WHITE}{row}{RESET_COLOURS}");
        } else {
            text += &format!("\n{row}");
        }
    }
    // `note` would strip the colours. If stderr cannot be written, there is nowhere to say so.
    let _ = writeln!(stderr, "{text}");
}

/// Draws a QR code with its margin. Each line of text holds two rows of modules.
fn draw_qr_code(qr: &[String]) -> Vec<String> {
    let size = qr.len() + 2 * QR_MARGIN;
    let mut lines = Vec::new();
    for y in (0..size).step_by(2) {
        let cells = (0..size).map(|x| match (is_dark(qr, x, y), is_dark(qr, x, y + 1)) {
            (false, false) => ' ',
            (true, false) => '▀',
            (false, true) => '▄',
            (true, true) => '█',
        });
        lines.push(cells.collect());
    }
    lines
}

/// Whether the module at these coordinates is dark. The coordinates include the margin.
fn is_dark(qr: &[String], x: usize, y: usize) -> bool {
    if x < QR_MARGIN || y < QR_MARGIN {
        return false;
    }
    let Some(row) = qr.get(y - QR_MARGIN) else {
        return false;
    };
    row.as_bytes().get(x - QR_MARGIN) == Some(&b'#')
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the devices that are logged in.
    Ls(Format),
    /// Log a device out, with the devices that it has paired and all that they have obtained.
    Rm {
        /// The device's id.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list(client, format).await,
        Command::Rm { id } => log_out(client, &id).await,
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let devices: Vec<Device> = client.get(DEVICES).await?;
    let headings = ["ID", "NAME", "PAIRED BY", "PUSH", "LAST SEEN"];
    output::list(format, &devices, headings, |device| {
        let push = if device.push { "on" } else { "" };
        [
            device.id.clone(),
            device.name.clone(),
            device.paired_by.clone(),
            push.into(),
            device.seen_at.clone(),
        ]
    });
    Ok(())
}

async fn log_out(client: &Client, id: &str) -> anyhow::Result<()> {
    // The route does not say what ends with the device, so that is counted before and after.
    let before = count_revocable(client).await?;
    client.delete(&format!("{DEVICES}/{}", encode(id))).await?;
    let after = count_revocable(client).await?;
    report_revoked(Revoked {
        devices: before.devices.saturating_sub(after.devices),
        webhooks: before.webhooks.saturating_sub(after.webhooks),
        schedules: before.schedules.saturating_sub(after.schedules),
    });
    Ok(())
}

/// Counts the user's devices, webhooks and running schedules.
async fn count_revocable(client: &Client) -> anyhow::Result<Revoked> {
    let devices: Vec<Device> = client.get(DEVICES).await?;
    let webhooks: Vec<Webhook> = client.get("/api/v1/webhooks").await?;
    let mut schedules: Vec<Schedule> = client.get("/api/v1/schedules").await?;
    schedules.retain(|schedule| schedule.paused.is_none());
    Ok(Revoked {
        devices: devices.len(),
        webhooks: webhooks.len(),
        schedules: schedules.len(),
    })
}

/// Says on stderr what has ended with a key or a device. Otherwise the sender of a deleted webhook
/// would fail out of the user's sight.
pub fn report_revoked(revoked: Revoked) {
    note(format_args!(
        "devices signed out: {}; webhooks deleted: {}; schedules paused: {}",
        revoked.devices, revoked.webhooks, revoked.schedules
    ));
    if revoked.schedules > 0 {
        notice(
            "review those with `dormouse schedule ls`, then run `dormouse schedule resume` with an \
             id or --all",
        );
    }
    if revoked.webhooks > 0 {
        notice(
            "add those again with `dormouse webhook add`, and give their senders the new URLs and \
             secrets",
        );
    }
}
