//! From asking for a browser to its first page, beside Chromium alone in a sandbox that is already up.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::ensure;
use dormouse_api::sandbox::Sandbox;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::Row;
use crate::report::Samples;
use crate::rig::Rig;

const URL: &str = "http://page.test/";
const TITLE: &str = "The first page";
/// As a lease's Chromium, it has its own sandbox where the driver allows one.
const BARE: &str = r#"unshare --user true 2>/dev/null || set -- "$@" --no-sandbox; exec "$@" --user-data-dir=/dev/shm/profile"#;
const QUERY: &str = "mutation($argv:[String!]){toolExecute(argv:$argv){stdout stderr}}";

/// One small page, for as long as the program runs.
pub async fn serve() -> anyhow::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let page = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\n\r\n<title>{TITLE}</title><p>Hello"
    );
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let page = page.clone();
            tokio::spawn(async move {
                socket
                    .read(&mut [0; 8192])
                    .await
                    .and(socket.write_all(page.as_bytes()).await)
            });
        }
    });
    Ok(address)
}

async fn call(rig: &Rig, argv: &[&str], expected: &str) -> anyhow::Result<()> {
    let argv = [argv, &["--wait", "3600"]].concat();
    let answer: Value = rig
        .api
        .post(
            "/api/v1/graphql",
            json!({"query": QUERY, "variables": {"argv": argv}}),
        )
        .await?
        .json()
        .await?;
    ensure!(
        answer["data"]["toolExecute"]["stdout"]
            .as_str()
            .is_some_and(|said| said.contains(expected)),
        "{argv:?} gave {answer}"
    );
    Ok(())
}

pub async fn first_page(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let chromium = [
        &["/bin/sh", "-c", BARE, "bare"][..],
        &dormouse_browser::CHROMIUM,
        &["--dump-dom", URL],
    ]
    .concat();
    let [mut leased, mut bare] = <[Samples; 2]>::default();
    for _ in 0..=rig.scale.slow_rounds * 2 {
        let lease = async {
            call(
                rig,
                &["cloud_browser_scheduler", "acquire"],
                "You have lease",
            )
            .await?;
            call(rig, &["cloud_browser", "navigate", URL], TITLE).await
        };
        leased.time(lease).await?;
        call(rig, &["cloud_browser_scheduler", "release"], "saved").await?;
        let sandbox: Sandbox = rig
            .api
            .post(
                "/v2/sandboxes",
                json!({"templateID": "browser", "timeout": 600}),
            )
            .await?
            .json()
            .await?;
        rig.api.run_true(&sandbox).await?;
        rig.settle().await;
        let said = bare
            .time(
                rig.api
                    .run_until(&sandbox, &chromium, |said| said.contains(TITLE)),
            )
            .await?;
        ensure!(said.contains(TITLE), "Chromium has shown no page: {said}");
        rig.api.delete(&sandbox).await?;
        rig.settle().await;
    }
    // The first round has built the template and its snapshots.
    leased.0.remove(0);
    bare.0.remove(0);
    Ok(vec![Row::times(
        leased.named("Acquire to a first page"),
        bare.named("A bare Chromium to the same page"),
        1.5,
    )])
}
