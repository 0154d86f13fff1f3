//! The ways in to a sandbox's ports: `preview` and `forward`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use dormouse_api::network::{NewPreview, Preview, PreviewLink, TUNNEL};
use dormouse_api::sandbox::Sandbox;
use dormouse_api::units;
use reqwest::Method;
use reqwest::header::{CONNECTION, UPGRADE};
use tokio::net::{TcpListener, TcpStream};

use crate::client::{Client, encode, sandbox_path};
use crate::output::{self, Format, line, note};
use crate::values::ExpectedForm;

/// How long to wait after a failed `accept`, which means that no file descriptor is free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct PreviewArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// The port that the web server listens on in the sandbox.
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(required_unless_present_any = ["list", "withdraw"])]
    port: Option<u16>,
    /// Serve the preview on a port of its own on the host. This is the default where no host name
    /// would lead to the server.
    #[arg(long)]
    own_port: bool,
    /// How long the link works [default: `24h`]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::duration)]
    lifetime: Option<Duration>,
    /// Revoke every link to the port, and close its port on the host.
    #[arg(long, conflicts_with_all = ["own_port", "lifetime"])]
    close: bool,
    /// List the sandbox's links that still work.
    #[arg(long, conflicts_with_all = ["port", "own_port", "lifetime", "close"])]
    list: bool,
    /// Revoke one link, by the id that `--list` shows.
    #[arg(long, value_name = "ID")]
    #[arg(conflicts_with_all = ["port", "own_port", "lifetime", "close", "list"])]
    withdraw: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn preview(client: &Client, args: PreviewArgs) -> anyhow::Result<()> {
    let path = format!("/api/v1{}/previews", sandbox_path(&args.sandbox));
    if args.list {
        return list_links(client, &path, args.format).await;
    }
    if let Some(link) = &args.withdraw {
        let link_path = format!("{path}/links/{}", encode(link));
        return client.delete(&link_path).await;
    }
    let port = args.port.context("name the port to preview")?;
    if args.close {
        return client.delete(&format!("{path}/{port}")).await;
    }

    let request = NewPreview {
        port,
        // Without the flag, the choice is the server's.
        own_port: args.own_port.then_some(true),
        seconds: args.lifetime.map(|lifetime| lifetime.as_secs()),
    };
    let preview: Preview = client.post_and_read(&path, &request).await?;
    if args.format.json {
        output::json(&preview);
    } else {
        line(preview.url);
    }
    Ok(())
}

async fn list_links(client: &Client, path: &str, format: Format) -> anyhow::Result<()> {
    let links: Vec<PreviewLink> = client.get(path).await?;
    let headings = ["ID", "PORT", "MADE BY", "EXPIRES"];
    output::list(format, &links, headings, |link| {
        [
            link.id.clone(),
            link.port.to_string(),
            link.made_by.clone(),
            link.expires_at.clone(),
        ]
    });
    Ok(())
}

#[derive(Args)]
pub struct ForwardArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// A port in the sandbox, and the local port that leads to it. Without `LOCAL` the two have the
    /// same number, and a `LOCAL` of 0 picks a free port.
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = port_mapping)]
    ports: Vec<PortMapping>,
    /// The address to listen on. Whoever can reach it needs no key.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
    bind: IpAddr,
}

#[derive(Clone, Copy)]
struct PortMapping {
    local: u16,
    remote: u16,
}

/// Parses `[LOCAL:]PORT`.
fn port_mapping(text: &str) -> Result<PortMapping, ExpectedForm> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse::<u16>(), remote.parse::<u16>()) {
        (Ok(local), Ok(remote @ 1..)) => Ok(PortMapping { local, remote }),
        _ => Err(ExpectedForm("5432 or 15432:5432")),
    }
}

/// Prints each address that it listens on, and then forwards until the program is ended. Listening
/// does not keep the sandbox awake, but an open connection does.
pub async fn forward(client: &Client, args: ForwardArgs) -> anyhow::Result<()> {
    let sandbox: Sandbox = client.get(&sandbox_path(&args.sandbox)).await?;

    // Every port is bound before any is announced, so that a failure leaves stdout empty.
    let mut listeners = Vec::new();
    for PortMapping { local, remote } in args.ports {
        let bound = TcpListener::bind((args.bind, local)).await;
        let listener = bound.with_context(|| {
            format!("cannot listen on port {local}; `0:{remote}` picks a free one")
        })?;
        listeners.push((listener, remote));
    }

    for (listener, remote) in listeners {
        line(listener.local_addr()?);
        let path = format!("/api/v1/sandboxes/{}/ports/{remote}", sandbox.id);
        tokio::spawn(accept_connections(listener, client.clone(), path));
    }
    let name = args.sandbox;
    note(format_args!("forwarding to {name}; Ctrl-C stops it"));
    std::future::pending().await
}

async fn accept_connections(listener: TcpListener, client: Client, path: String) {
    loop {
        let Ok((socket, _peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let client = client.clone();
        let path = path.clone();
        tokio::spawn(async move {
            if let Err(error) = tunnel(&client, &path, socket).await {
                output::error(&error);
            }
        });
    }
}

/// Carries one connection through an upgraded request to the server.
async fn tunnel(client: &Client, path: &str, mut socket: TcpStream) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let request = || {
        client
            .request(Method::GET, path)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, TUNNEL)
    };
    let response = client.send_with_retry(request).await?;
    let mut upgraded = response.upgrade().await?;
    // Either side may end the connection in any way, and none of them is our failure.
    let _ = tokio::io::copy_bidirectional(&mut socket, &mut upgraded).await;
    Ok(())
}
