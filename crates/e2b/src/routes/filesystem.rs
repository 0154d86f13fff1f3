//! Looking at, moving and watching a sandbox's files: E2B's in-sandbox protocol, translated to the link.

use axum::Json;
use axum::response::Response;
use dormouse_api::filesystem::{
    Entries, FileEntry, FileEvent, FileEvents, Move, OneEntry, Place, Watched, Watcher,
};
use dormouse_api::process::Envelope;
use dormouse_api::units::timestamp;
use dormouse_link::files::{Entry, Event, Operation};
use dormouse_sandbox::{Lease, Sandbox};
use futures_util::{StreamExt, stream};
use rustix::fs::FileType;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Inside;
use crate::connect::{Call, end, failed, respond};
use crate::error::{Error, Result, RpcError};
use crate::extract::{Body, Enveloped};

type Answer<T> = Result<Json<T>, RpcError>;

pub fn routes() -> OpenApiRouter<App> {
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

fn user<'a>(sandbox: &'a Sandbox, call: &'a Call) -> &'a str {
    call.user.as_ref().unwrap_or(&sandbox.spec.user)
}

async fn operate<T: DeserializeOwned>(
    sandbox: &Sandbox,
    call: &Call,
    operation: Operation,
) -> Result<T> {
    Ok(sandbox
        .wake()
        .await?
        .guest
        .operate(user(sandbox, call), operation)
        .await?)
}

fn describe(entry: Entry) -> FileEntry {
    let (kind, first) = match FileType::from_raw_mode(entry.mode) {
        FileType::Directory => ("DIRECTORY", 'd'),
        FileType::Symlink => ("SYMLINK", 'L'),
        _ => ("FILE", '-'),
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev()).map(|(letter, bit)| {
        if entry.mode >> bit & 1 == 1 {
            letter
        } else {
            '-'
        }
    });
    FileEntry {
        name: entry
            .path
            .rsplit('/')
            .find(|name| !name.is_empty())
            .unwrap_or("/")
            .into(),
        kind: format!("FILE_TYPE_{kind}"),
        size: entry.size.to_string(),
        mode: entry.mode & 0o777,
        permissions: std::iter::once(first).chain(bits).collect(),
        // A guest may say anything, and the protocol's times end with the year 9999.
        modified_time: timestamp(entry.modified_ms.clamp(0, 253_370_764_800_000)),
        is_symlink: entry.target.is_some(),
        symlink_target: entry.target,
        path: entry.path,
        owner: entry.owner,
        group: entry.group,
        metadata: entry.notes,
    }
}

fn one(entry: Entry) -> Json<OneEntry> {
    Json(OneEntry {
        entry: describe(entry),
    })
}

fn tell(
    Event {
        name,
        change,
        entry,
    }: Event,
) -> FileEvent {
    FileEvent {
        name,
        kind: format!("EVENT_TYPE_{change:?}").to_uppercase(),
        entry: entry.map(|entry| describe(entry).into()),
    }
}

#[utoipa::path(post, path = "/filesystem.Filesystem/Stat", security(("sandbox" = [], "token" = [])), request_body = Place,
    responses((status = 200, body = OneEntry)))]
async fn stat(
    Inside(sandbox): Inside,
    call: Call,
    Body(Place { path, .. }): Body<Place>,
) -> Answer<OneEntry> {
    Ok(one(
        operate(&sandbox, &call, Operation::Stat { path }).await?
    ))
}

/// Makes its parents too.
#[utoipa::path(post, path = "/filesystem.Filesystem/MakeDir", security(("sandbox" = [], "token" = [])), request_body = Place,
    responses((status = 200, body = OneEntry)))]
async fn make_dir(
    Inside(sandbox): Inside,
    call: Call,
    Body(Place { path, .. }): Body<Place>,
) -> Answer<OneEntry> {
    Ok(one(operate(
        &sandbox,
        &call,
        Operation::MakeFolder { path },
    )
    .await?))
}

#[utoipa::path(post, path = "/filesystem.Filesystem/Move", security(("sandbox" = [], "token" = [])), request_body = Move,
    responses((status = 200, body = OneEntry)))]
async fn move_entry(
    Inside(sandbox): Inside,
    call: Call,
    Body(wanted): Body<Move>,
) -> Answer<OneEntry> {
    Ok(one(operate(
        &sandbox,
        &call,
        Operation::Move {
            from: wanted.source,
            to: wanted.destination,
        },
    )
    .await?))
}

/// Removes a folder with all that it holds. It succeeds if there is nothing there.
#[utoipa::path(post, path = "/filesystem.Filesystem/Remove", security(("sandbox" = [], "token" = [])), request_body = Place,
    responses((status = 200, description = "Done")))]
async fn remove_entry(
    Inside(sandbox): Inside,
    call: Call,
    Body(Place { path, .. }): Body<Place>,
) -> Answer<Value> {
    if path.is_empty() {
        return Err(Error::invalid("an empty path would remove the user's home").into());
    }
    Ok(operate(&sandbox, &call, Operation::Remove { path })
        .await
        .map(|()| Json(json!({})))?)
}

/// Up to 100,000 entries.
#[utoipa::path(post, path = "/filesystem.Filesystem/ListDir", security(("sandbox" = [], "token" = [])), request_body = Place,
    responses((status = 200, body = Entries)))]
async fn list_dir(
    Inside(sandbox): Inside,
    call: Call,
    Body(place): Body<Place>,
) -> Answer<Entries> {
    let entries = sandbox
        .wake()
        .await?
        .guest
        .list(user(&sandbox, &call), place.path, place.depth.max(1))
        .await?;
    Ok(Json(Entries {
        entries: entries.into_iter().map(describe).collect(),
    }))
}

async fn begin_watch(sandbox: &Sandbox, call: &Call, place: Place) -> Result<String> {
    let id = dormouse_base::new_id('w');
    let watch = Operation::Watch {
        id: id.clone(),
        path: place.path,
        recursive: place.recursive,
        with_entries: place.include_entry,
    };
    operate(sandbox, call, watch).await.map(|()| id)
}

/// A watch that ends with its stream.
struct Watching {
    lease: Lease,
    id: String,
}

impl Drop for Watching {
    fn drop(&mut self) {
        let (guest, id) = (self.lease.guest.clone(), std::mem::take(&mut self.id));
        tokio::spawn(async move { guest.operate::<()>("root", Operation::Unwatch { id }).await });
    }
}

#[utoipa::path(post, path = "/filesystem.Filesystem/WatchDir", security(("sandbox" = [], "token" = [])),
    request_body(content = Place, content_type = "application/connect+json"),
    responses((status = 200, content_type = "application/connect+json", body = Watched)))]
async fn watch_dir(
    Inside(sandbox): Inside,
    call: Call,
    Enveloped(place): Enveloped<Place>,
) -> Response {
    let begin = async {
        Ok(Watching {
            lease: sandbox.wake().await?,
            id: begin_watch(&sandbox, &call, place).await?,
        })
    };
    let watching = match begin.await {
        Ok(watching) => watching,
        Err(error) => return failed(error),
    };
    let events = stream::unfold(Some((watching, call)), async |state| {
        let (watching, call) = state?;
        let (lease, wait) = (
            &watching.lease,
            Operation::Events {
                id: watching.id.clone(),
                wait: true,
            },
        );
        let events = tokio::select! {
            events = lease.guest.operate::<Vec<Event>>(user(&lease.sandbox, &call), wait) => events.map_err(Error::from),
            error = call.expired() => Err(error),
        };
        let told = match events {
            Err(error) => return Some((vec![end(Some(error))], None)),
            Ok(events) if events.is_empty() => vec![Watched::Keepalive {}],
            Ok(events) => events
                .into_iter()
                .map(tell)
                .map(Watched::Filesystem)
                .collect(),
        };
        Some((
            told.into_iter().map(Envelope::Message).collect(),
            Some((watching, call)),
        ))
    });
    respond(
        stream::iter([Envelope::Message(Watched::Start {})]).chain(events.flat_map(stream::iter)),
    )
}

/// It lasts through a pause. Past 64 in a sandbox, the one that has gone longest without being read ends.
#[utoipa::path(post, path = "/filesystem.Filesystem/CreateWatcher", security(("sandbox" = [], "token" = [])), request_body = Place,
    responses((status = 200, body = Watcher)))]
async fn create_watcher(
    Inside(sandbox): Inside,
    call: Call,
    Body(place): Body<Place>,
) -> Answer<Watcher> {
    Ok(Json(Watcher {
        watcher_id: begin_watch(&sandbox, &call, place).await?,
    }))
}

#[utoipa::path(post, path = "/filesystem.Filesystem/GetWatcherEvents", security(("sandbox" = [], "token" = [])), request_body = Watcher,
    responses((status = 200, body = FileEvents)))]
async fn get_watcher_events(
    Inside(sandbox): Inside,
    call: Call,
    Body(watcher): Body<Watcher>,
) -> Answer<FileEvents> {
    let events: Vec<Event> = operate(
        &sandbox,
        &call,
        Operation::Events {
            id: watcher.watcher_id,
            wait: false,
        },
    )
    .await?;
    Ok(Json(FileEvents {
        events: events.into_iter().map(tell).collect(),
    }))
}

#[utoipa::path(post, path = "/filesystem.Filesystem/RemoveWatcher", security(("sandbox" = [], "token" = [])), request_body = Watcher,
    responses((status = 200, description = "Done")))]
async fn remove_watcher(
    Inside(sandbox): Inside,
    call: Call,
    Body(watcher): Body<Watcher>,
) -> Answer<Value> {
    Ok(operate(
        &sandbox,
        &call,
        Operation::Unwatch {
            id: watcher.watcher_id,
        },
    )
    .await
    .map(|()| Json(json!({})))?)
}
