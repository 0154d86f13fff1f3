//! The ways in to a sandbox's ports.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use dormouse_api::network::{NewPreview, Preview, PreviewLink, TUNNEL};
use dormouse_api::sandbox::Sandbox;
use reqwest::Method;
use reqwest::header::{CONNECTION, UPGRADE};
use tokio::net::{TcpListener, TcpStream};

use crate::arguments::PreviewOptions;
use crate::client::{Client, encode};
use crate::output::{self, line, note};
use crate::sandboxes;

pub async fn preview(client: &Client, options: PreviewOptions) -> anyhow::Result<()> {
    let PreviewOptions {
        sandbox,
        port,
        own_port,
        life,
        close,
        list,
        withdraw,
        format,
    } = options;
    let path = format!("/api/v1{}/previews", sandboxes::path(&sandbox));
    if list {
        let links: Vec<PreviewLink> = client.get(&path).await?;
        output::list(
            format,
            &links,
            ["ID", "PORT", "MADE BY", "EXPIRES"],
            |link| {
                [
                    link.id.clone(),
                    link.port.to_string(),
                    link.made_by.clone(),
                    link.expires_at.clone(),
                ]
            },
        );
        return Ok(());
    }
    if let Some(link) = withdraw {
        return client
            .delete(&format!("{path}/links/{}", encode(link)))
            .await;
    }
    let port = port.context("name the port to preview")?;
    if close {
        return client.delete(&format!("{path}/{port}")).await;
    }
    let new = NewPreview {
        port,
        own_port: own_port.then_some(true),
        seconds: life.map(|life| life.as_secs()),
    };
    let preview: Preview = client.post(&path, &new).await?.json().await?;
    match format.json {
        true => output::json(&preview),
        false => line(preview.url),
    }
    Ok(())
}

/// Prints each address that it listens on. Listening keeps nothing awake; a connection does.
pub async fn forward(
    client: &Client,
    sandbox: &str,
    ports: &[(u16, u16)],
    bind: IpAddr,
) -> anyhow::Result<()> {
    let id = client.get::<Sandbox>(&sandboxes::path(sandbox)).await?.id;
    let mut listeners = Vec::new();
    for &(local, port) in ports {
        let listener = TcpListener::bind((bind, local)).await;
        let advice = || format!("cannot listen on port {local}; `0:{port}` picks a free one");
        listeners.push((listener.with_context(advice)?, port));
    }
    for (listener, port) in listeners {
        line(listener.local_addr()?);
        tokio::spawn(accept(
            listener,
            client.clone(),
            format!("/api/v1/sandboxes/{id}/ports/{port}"),
        ));
    }
    note(format_args!("forwarding to {sandbox}; Ctrl-C stops it"));
    std::future::pending().await
}

async fn accept(listener: TcpListener, client: Client, path: String) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await; // There is no descriptor to spare.
            continue;
        };
        let (client, path) = (client.clone(), path.clone());
        tokio::spawn(async move {
            carry(&client, &path, socket)
                .await
                .map_err(|error| note(format_args!("error: {error:#}")))
        });
    }
}

async fn carry(client: &Client, path: &str, mut socket: TcpStream) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let request = || {
        client
            .request(Method::GET, path)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, TUNNEL)
    };
    let mut tunnel = client.persist(request).await?.upgrade().await?;
    let _ = tokio::io::copy_bidirectional(&mut socket, &mut tunnel).await; // Either side may end it in any way.
    Ok(())
}
