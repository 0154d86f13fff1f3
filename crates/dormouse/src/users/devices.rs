//! Pairs devices with the app, lists them, and signs them out.

use std::io::{IsTerminal, Write};

use dormouse_api::automation::{Schedule, Webhook};
use dormouse_api::device::{Device, Pairing};
use dormouse_api::host::Revoked;

use crate::arguments::{DeviceCommand, Format};
use crate::client::{Client, encode};
use crate::output::{self, line, note};

/// Light modules around a QR code, by which a camera finds it.
const MARGIN: usize = 2;

async fn pairing(client: &Client) -> anyhow::Result<Pairing> {
    Ok(client.post("/api/v1/pairings", &()).await?.json().await?)
}

pub async fn pair(client: &Client, format: Format) -> anyhow::Result<()> {
    let pairing = pairing(client).await?;
    if format.json {
        output::json(&pairing);
    } else {
        explain(&pairing);
        line(pairing.url);
    }
    Ok(())
}

/// All on stderr, for a command whose result is something else.
#[cfg(feature = "server")]
pub async fn invite(client: &Client) -> anyhow::Result<()> {
    let pairing = pairing(client).await?;
    explain(&pairing);
    note(pairing.url);
    Ok(())
}

fn explain(pairing: &Pairing) {
    let mut stderr = std::io::stderr();
    // A camera wants dark on light, whatever the terminal's own colours are.
    let (start, end) = if stderr.is_terminal() {
        ("\x1b[38;5;16;48;5;231m", "\x1b[0m")
    } else {
        ("", "")
    };
    let _ = writeln!(
        stderr,
        "{}",
        draw(&pairing.qr)
            .map(|row| format!("\n{start}{row}{end}"))
            .collect::<String>()
    ); // As `note`.
    if ["//127.", "//localhost", "//[::1]"]
        .iter()
        .any(|host| pairing.url.contains(host))
    {
        note("note: only this machine can reach that address; docs/owner/app.md says how a phone can");
    }
    note(format_args!(
        "Scan this, type the code {} into the app, or open the link. Each works once, for ten minutes.",
        pairing.code
    ));
}

/// Two rows of modules to a line of text.
fn draw(qr: &[String]) -> impl Iterator<Item = String> {
    let is_dark = |x: usize, y: usize| {
        let place = x.checked_sub(MARGIN).zip(y.checked_sub(MARGIN));
        place.and_then(|(x, y)| qr.get(y)?.as_bytes().get(x)) == Some(&b'#')
    };
    let size = qr.len() + 2 * MARGIN;
    let cell = move |x, y| {
        [' ', '▀', '▄', '█'][usize::from(is_dark(x, y)) + 2 * usize::from(is_dark(x, y + 1))]
    };
    (0..size)
        .step_by(2)
        .map(move |y| (0..size).map(|x| cell(x, y)).collect())
}

pub async fn device(client: &Client, command: DeviceCommand) -> anyhow::Result<()> {
    match command {
        DeviceCommand::Ls(format) => {
            let devices: Vec<Device> = client.get("/api/v1/devices").await?;
            output::list(
                format,
                &devices,
                ["ID", "NAME", "PAIRED BY", "PUSH", "LAST SEEN"],
                |device| {
                    [
                        device.id.clone(),
                        device.name.clone(),
                        device.paired_by.clone(),
                        if device.push { "on" } else { "" }.into(),
                        device.seen_at.clone(),
                    ]
                },
            );
            Ok(())
        }
        DeviceCommand::Rm { id } => sign_out(client, &id).await,
    }
}

/// Counts the user's devices, webhooks and running schedules.
async fn count_revocable(client: &Client) -> anyhow::Result<Revoked> {
    let devices: Vec<Device> = client.get("/api/v1/devices").await?;
    let webhooks: Vec<Webhook> = client.get("/api/v1/webhooks").await?;
    let schedules: Vec<Schedule> = client.get("/api/v1/schedules").await?;
    let running = schedules
        .iter()
        .filter(|schedule| schedule.paused.is_none())
        .count();
    Ok(Revoked {
        devices: devices.len(),
        webhooks: webhooks.len(),
        schedules: running,
    })
}

async fn sign_out(client: &Client, id: &str) -> anyhow::Result<()> {
    let before = count_revocable(client).await?;
    client
        .delete(&format!("/api/v1/devices/{}", encode(id)))
        .await?;
    let after = count_revocable(client).await?;
    report_revoked(Revoked {
        devices: before.devices.saturating_sub(after.devices),
        webhooks: before.webhooks.saturating_sub(after.webhooks),
        schedules: before.schedules.saturating_sub(after.schedules),
    });
    Ok(())
}

/// Says on stderr what has ended with a key or a device, since a deleted webhook's sender fails out of sight.
pub fn report_revoked(
    Revoked {
        devices,
        webhooks,
        schedules,
    }: Revoked,
) {
    note(format_args!(
        "devices signed out: {devices}; webhooks deleted: {webhooks}; schedules paused: {schedules}"
    ));
    if schedules > 0 {
        note(
            "note: review those with `dormouse schedule ls`, then run `dormouse schedule resume` with an id or --all",
        );
    }
    if webhooks > 0 {
        note(
            "note: add those again with `dormouse webhook add`, and give their senders the new URLs and secrets",
        );
    }
}
