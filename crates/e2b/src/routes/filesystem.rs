//! The routes that inspect, move and watch a sandbox's files.
//!
//! They translate E2B's in-sandbox protocol into operations on the link.

use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use dormouse_api::filesystem::{
    Entries, FileEntry, FileEvent, FileEventKind, FileEvents, FileKind, Move, OneEntry,
    PathRequest, Watched, Watcher,
};
use dormouse_api::process::Envelope;
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::OpenedByToken;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{Body, Enveloped};
use dormouse_http_common::routes;
use dormouse_link::files::{Change, Entry, Event, Operation};
use dormouse_node::Node;
use dormouse_sandbox::{Lease, Sandbox};
use futures_util::{StreamExt, stream};
use rustix::fs::FileType;
use serde::de::DeserializeOwned;
use serde_json::Value;
use utoipa_axum::router::OpenApiRouter;

use crate::connect::{Call, Unary, empty_response, end_with_error, failed_stream, stream_response};

/// The start of the year 9999 in Unix milliseconds. The protocol's times end with that year.
const LATEST_TIME_MS: i64 = 253_370_764_800_000;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(stat))
        .routes(routes!(make_dir))
        .routes(routes!(move_entry))
        .routes(routes!(remove_entry))
        .routes(routes!(list_dir))
        .routes(routes!(watch_dir))
        .routes(routes!(create_watcher))
        .routes(routes!(get_watcher_events))
        .routes(routes!(remove_watcher))
}

/// The user in the sandbox that a call acts as.
fn acting_user<'a>(sandbox: &'a Sandbox, call: &'a Call) -> &'a str {
    call.user.as_ref().unwrap_or(&sandbox.spec.user)
}

/// Wakes the sandbox, and has its guest perform one operation as the call's user.
async fn perform<T: DeserializeOwned>(
    sandbox: &Sandbox,
    call: &Call,
    operation: Operation,
) -> Result<T> {
    let lease = sandbox.wake().await?;
    let user = acting_user(sandbox, call);
    Ok(lease.guest.operate(user, operation).await?)
}

/// Describes a file, a folder or a symbolic link.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/Stat",
    security(("sandbox" = [], "token" = [])),
    request_body = PathRequest,
    responses((status = 200, body = OneEntry))
)]
async fn stat(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(PathRequest { path, .. }): Body<PathRequest>,
) -> Unary<OneEntry> {
    let entry = perform(&sandbox, &call, Operation::Stat { path }).await?;
    Ok(entry_response(entry))
}

/// Creates a folder, and any of its parents that are missing.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/MakeDir",
    security(("sandbox" = [], "token" = [])),
    request_body = PathRequest,
    responses((status = 200, body = OneEntry))
)]
async fn make_dir(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(PathRequest { path, .. }): Body<PathRequest>,
) -> Unary<OneEntry> {
    let entry = perform(&sandbox, &call, Operation::MakeFolder { path }).await?;
    Ok(entry_response(entry))
}

/// Moves or renames a file or a folder.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/Move",
    security(("sandbox" = [], "token" = [])),
    request_body = Move,
    responses((status = 200, body = OneEntry))
)]
async fn move_entry(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(request): Body<Move>,
) -> Unary<OneEntry> {
    let operation = Operation::Move {
        from: request.source,
        to: request.destination,
    };
    let entry = perform(&sandbox, &call, operation).await?;
    Ok(entry_response(entry))
}

/// Removes a file, or a folder with all that it holds. Removing a missing path succeeds.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/Remove",
    security(("sandbox" = [], "token" = [])),
    request_body = PathRequest,
    responses((status = 200, description = "Done"))
)]
async fn remove_entry(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(PathRequest { path, .. }): Body<PathRequest>,
) -> Unary<Value> {
    if path.is_empty() {
        return Err(Error::invalid("an empty path would remove the user's home").into());
    }
    perform::<()>(&sandbox, &call, Operation::Remove { path }).await?;
    Ok(empty_response())
}

/// Lists up to 100,000 entries of a folder.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/ListDir",
    security(("sandbox" = [], "token" = [])),
    request_body = PathRequest,
    responses((status = 200, body = Entries))
)]
async fn list_dir(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(body): Body<PathRequest>,
) -> Unary<Entries> {
    let user = acting_user(&sandbox, &call);
    let depth = body.depth.max(1);

    let lease = sandbox.wake().await?;
    let entries = lease.guest.list(user, body.path, depth).await?;
    Ok(Json(Entries {
        entries: entries.into_iter().map(describe_entry).collect(),
    }))
}

/// Streams the changes in a folder, until the client leaves or the call times out.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/WatchDir",
    security(("sandbox" = [], "token" = [])),
    request_body(content = PathRequest, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Watched))
)]
async fn watch_dir(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Enveloped(body): Enveloped<PathRequest>,
) -> Response {
    match StreamedWatch::start(&sandbox, call, body).await {
        Ok(watch) => watch.respond(),
        Err(error) => failed_stream(error),
    }
}

/// Starts a watcher of a folder, whose changes the client then polls for.
///
/// A watcher lasts through a pause. When a sandbox has more than 64, the one that has gone longest
/// without being read ends.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/CreateWatcher",
    security(("sandbox" = [], "token" = [])),
    request_body = PathRequest,
    responses((status = 200, body = Watcher))
)]
async fn create_watcher(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(body): Body<PathRequest>,
) -> Unary<Watcher> {
    let watcher_id = start_watch(&sandbox, &call, body).await?;
    Ok(Json(Watcher { watcher_id }))
}

/// Returns the changes that a watcher has seen since it was last read.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/GetWatcherEvents",
    security(("sandbox" = [], "token" = [])),
    request_body = Watcher,
    responses((status = 200, body = FileEvents))
)]
async fn get_watcher_events(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(watcher): Body<Watcher>,
) -> Unary<FileEvents> {
    let operation = Operation::Events {
        id: watcher.watcher_id,
        wait: false,
    };
    let events: Vec<Event> = perform(&sandbox, &call, operation).await?;
    Ok(Json(FileEvents {
        events: events.into_iter().map(describe_event).collect(),
    }))
}

/// Stops a watcher.
#[utoipa::path(
    post,
    path = "/filesystem.Filesystem/RemoveWatcher",
    security(("sandbox" = [], "token" = [])),
    request_body = Watcher,
    responses((status = 200, description = "Done"))
)]
async fn remove_watcher(
    OpenedByToken(sandbox): OpenedByToken,
    call: Call,
    Body(watcher): Body<Watcher>,
) -> Unary<Value> {
    let id = watcher.watcher_id;
    perform::<()>(&sandbox, &call, Operation::Unwatch { id }).await?;
    Ok(empty_response())
}

/// Starts a watch in the guest, and returns its id.
async fn start_watch(sandbox: &Sandbox, call: &Call, body: PathRequest) -> Result<String> {
    let id = dormouse_base::new_id('w');
    let operation = Operation::Watch {
        id: id.clone(),
        path: body.path,
        recursive: body.recursive,
        with_entries: body.include_entry,
    };
    perform::<()>(sandbox, call, operation).await?;
    Ok(id)
}

/// A watch that keeps its sandbox awake, and ends when its response is dropped.
struct StreamedWatch {
    lease: Lease,
    call: Call,
    id: String,
}

impl StreamedWatch {
    async fn start(sandbox: &Sandbox, call: Call, body: PathRequest) -> Result<Self> {
        let lease = sandbox.wake().await?;
        let id = start_watch(sandbox, &call, body).await?;
        Ok(Self { lease, call, id })
    }

    fn respond(self) -> Response {
        let first = stream::iter([Envelope::Message(Watched::Start {})]);
        let batches = stream::unfold(Some(self), |watch: Option<Self>| async move {
            let watch = watch?;
            match watch.next_events().await {
                Ok(events) => Some((event_envelopes(events), Some(watch))),
                Err(error) => Some((vec![end_with_error(error)], None)),
            }
        });
        stream_response(first.chain(batches.flat_map(stream::iter)))
    }

    /// Waits for events. The guest answers with none when it has waited for a while.
    async fn next_events(&self) -> Result<Vec<Event>> {
        let user = acting_user(&self.lease.sandbox, &self.call);
        let operation = Operation::Events {
            id: self.id.clone(),
            wait: true,
        };
        tokio::select! {
            events = self.lease.guest.operate::<Vec<Event>>(user, operation) => Ok(events?),
            error = self.call.timed_out() => Err(error),
        }
    }
}

impl Drop for StreamedWatch {
    fn drop(&mut self) {
        let guest = self.lease.guest.clone();
        let sandbox = self.lease.sandbox.id.clone();
        let id = std::mem::take(&mut self.id);
        tokio::spawn(async move {
            // This fails whenever the stream has ended because the sandbox stopped.
            if let Err(error) = guest.operate::<()>("root", Operation::Unwatch { id }).await {
                tracing::debug!(%sandbox, %error, "cannot end a watch");
            }
        });
    }
}

/// One message for each event, or a keepalive if there is none.
fn event_envelopes(events: Vec<Event>) -> Vec<Envelope<Watched>> {
    if events.is_empty() {
        return vec![Envelope::Message(Watched::Keepalive {})];
    }
    events
        .into_iter()
        .map(|event| Envelope::Message(Watched::Filesystem(describe_event(event))))
        .collect()
}

fn describe_event(event: Event) -> FileEvent {
    let kind = match event.change {
        Change::Create => FileEventKind::Create,
        Change::Write => FileEventKind::Write,
        Change::Remove => FileEventKind::Remove,
        Change::Rename => FileEventKind::Rename,
        Change::Chmod => FileEventKind::Chmod,
    };
    FileEvent {
        name: event.name,
        kind,
        entry: event.entry.map(|entry| Box::new(describe_entry(entry))),
    }
}

fn entry_response(entry: Entry) -> Json<OneEntry> {
    Json(OneEntry {
        entry: describe_entry(entry),
    })
}

fn describe_entry(entry: Entry) -> FileEntry {
    let (kind, type_letter) = match FileType::from_raw_mode(entry.mode) {
        FileType::Directory => (FileKind::Directory, 'd'),
        FileType::Symlink => (FileKind::Symlink, 'L'),
        _ => (FileKind::File, '-'),
    };
    let name = entry.path.rsplit('/').find(|name| !name.is_empty());
    // A guest may report any time at all.
    let modified_ms = entry.modified_ms.clamp(0, LATEST_TIME_MS);

    FileEntry {
        name: name.unwrap_or("/").into(),
        kind,
        size: entry.size.to_string(),
        mode: entry.mode & 0o777,
        permissions: permissions_text(type_letter, entry.mode),
        modified_time: timestamp(modified_ms),
        is_symlink: entry.target.is_some(),
        symlink_target: entry.target,
        path: entry.path,
        owner: entry.owner,
        group: entry.group,
        metadata: entry.notes,
    }
}

/// Prints a mode in the style of `ls -l`, such as `drwxr-x---`.
fn permissions_text(type_letter: char, mode: u32) -> String {
    let mut text = String::from(type_letter);
    for (position, letter) in "rwxrwxrwx".chars().enumerate() {
        let is_set = mode & (0o400 >> position) != 0;
        text.push(if is_set { letter } else { '-' });
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permissions_are_printed_as_ls_prints_them() {
        assert_eq!(permissions_text('d', 0o40751), "drwxr-x--x");
    }
}
