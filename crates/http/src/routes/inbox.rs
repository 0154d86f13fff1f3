//! The list of a user's chats, as it changes.

use axum::extract::State;
use axum::response::Response;
use dormouse_api::chat::Changes;
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::Error;
use dormouse_http_common::{events, routes};
use dormouse_node::chat_feed::{ChatFeed, Update};
use futures_util::stream;
use utoipa_axum::router::OpenApiRouter;

use super::chats;
use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(follow_chats))
}

/// Streams the caller's list of chats as server-sent events.
///
/// The first event has all of the chats, and later ones have those that change. Reading wakes
/// nothing.
#[utoipa::path(
    get,
    path = "/api/v1/inbox",
    responses((status = 200, content_type = "text/event-stream", body = Changes))
)]
async fn follow_chats(ActingAsSelf(user): ActingAsSelf, State(app): State<App>) -> Response {
    let feed = ChatFeed::new(app.node().clone(), user.id);
    events::stream(stream::try_unfold(feed, next_event))
}

/// Waits for the feed's next update. An empty one keeps the connection alive.
async fn next_event(mut feed: ChatFeed) -> anyhow::Result<Option<(String, ChatFeed)>> {
    let update = match feed.next_update(events::KEEPALIVE).await {
        Ok(update) => update,
        Err(error) => anyhow::bail!(Error::from(error).message),
    };
    let event = format!("data: {}\n\n", serde_json::json!(describe(update)));
    Ok(Some((event, feed)))
}

fn describe(update: Update) -> Changes {
    Changes {
        whole: update.is_whole_list,
        chats: update.chats.into_iter().map(chats::describe).collect(),
        deleted: update.deleted.into_iter().map(String::from).collect(),
    }
}
