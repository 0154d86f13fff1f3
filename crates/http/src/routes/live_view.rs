//! The WebSocket of a browser's live view: pictures go out, and the user's gestures come in.
//!
//! docs/owner/browser.md lists the messages. The route in `browser.rs` has checked who is watching.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::ws::{Message, WebSocket};
use dormouse_browser::{Lease, ViewUpdate};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::websocket;

/// The most that one message from the client may hold.
pub const MAX_MESSAGE_BYTES: usize = 16 * 1024;

/// Serves the live view until the lease ends or the client goes away.
pub async fn serve(socket: WebSocket, lease: Arc<Lease>) {
    let (to_client, from_client) = socket.split();
    let (problem_sender, problem_receiver) = mpsc::channel(1);
    tokio::select! {
        _ = send_view(to_client, &lease, problem_receiver) => {}
        () = receive_gestures(from_client, &lease, problem_sender) => {}
    }
}

/// Sends pictures, scenes, heartbeats and problems with gestures, until the lease ends.
async fn send_view(
    mut client: SplitSink<WebSocket, Message>,
    lease: &Arc<Lease>,
    mut problems: mpsc::Receiver<String>,
) -> Result<(), axum::Error> {
    let mut viewer = lease.watch();
    let mut heartbeats = tokio::time::interval(websocket::PING_INTERVAL);
    loop {
        let message = tokio::select! {
            _ = heartbeats.tick() => {
                // The ping draws a pong. A page's script cannot see pings, so it gets `{}` too.
                client.feed(Message::Ping(Bytes::new())).await?;
                json_message(json!({}))
            }
            Some(problem) = problems.recv() => json_message(json!({"problem": problem})),
            sight = viewer.next() => match sight {
                ViewUpdate::Picture(jpeg) => Message::binary(jpeg),
                ViewUpdate::Scene(scene) => json_message(json!({"scene": scene})),
                ViewUpdate::Ended(reason) => {
                    return client.send(json_message(json!({"ended": reason}))).await;
                }
            },
        };
        client.send(message).await?;
    }
}

/// Performs the client's gestures, until the client goes away.
async fn receive_gestures(
    mut client: SplitStream<WebSocket>,
    lease: &Arc<Lease>,
    problems: mpsc::Sender<String>,
) {
    while let Some(message) = websocket::next_message(&mut client).await {
        let Message::Text(text) = message else {
            continue;
        };
        let problem = match serde_json::from_str(&text) {
            Ok(gesture) => match lease.apply_gesture(gesture).await {
                Ok(()) => continue,
                Err(error) => error.to_string(),
            },
            Err(_) => "that message is no gesture".to_owned(),
        };
        // A problem is dropped while an earlier one waits, so a slow client holds up no gesture.
        let _ = problems.try_send(problem);
    }
}

fn json_message(json: Value) -> Message {
    Message::text(json.to_string())
}
