//! Ties all that the server stores for a user to that user's disk quota and to the host's reserve.

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use axum::extract::MatchedPath;
use axum::http::Method;
use axum::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use axum::http::request::Parts as Request;
use dormouse_memory::Allowance;
use dormouse_sandbox::{Meter, SMALL_WRITE, Stored};

use crate::error::Result;
use crate::extract::header;
use crate::{App, Parts, ballast};

/// A request is charged at most this for its record. Whatever takes larger bodies sets room aside for them itself.
const MAX_RECORD: u64 = 512 << 10;
/// What the rows of a request with a tiny body take.
const MIN_RECORD: u64 = 512;

/// Routes that store next to nothing, or that are checked where they do. Someone who is out of room needs them in order
/// to find and delete things.
const NOT_STORING: &[&str] = &[
    "/api/v1/chats/{id}",
    "/api/v1/graphql",
    "/api/v1/memory.git/{service}",
    "/api/v1/models/{id}/predict",
    "/api/v1/pairings",
    "/api/v1/sandboxes/{id}/file",
    "/api/v1/session/presence",
    "/sandboxes/{id}/connect",
    "/sandboxes/{id}/timeout",
    "/v2/sandboxes/{id}/connect",
];

/// Sandboxes and memories need this before the rest of the server exists. Until then it finds nothing and allows all.
#[derive(Default)]
pub struct Storage(OnceLock<Weak<Parts>>);

impl Storage {
    pub fn attach(&self, app: &App) {
        self.0.get_or_init(|| Arc::downgrade(app));
    }

    fn app(&self) -> Option<App> {
        self.0.get()?.upgrade()
    }
}

async fn measure(app: &App, owner: &str) -> Result<Stored> {
    let templates = app.library.disks_of(owner).await?;
    let mut memories = app.memories.all();
    memories.retain(|memory| memory.owner == owner);
    let memories = tokio::task::spawn_blocking(move || {
        memories.iter().map(|memory| memory.bytes_on_host()).sum()
    });
    let parts: [u64; 5] = [
        app.store.bytes_of(owner).await?,
        app.agent
            .files
            .space_used(&app.store.chat_ids(owner).await?)
            .await?,
        app.library.bytes_of_skills(owner).await?,
        templates.values().sum(),
        memories.await.unwrap_or_default(),
    ];
    Ok(Stored {
        bytes: parts.iter().sum(),
        templates: templates.into_keys().collect(),
    })
}

#[async_trait]
impl Meter for Storage {
    async fn measure(&self, owner: &str) -> Result<Stored, dormouse_sandbox::Error> {
        let Some(app) = self.app() else {
            return Ok(Stored::default());
        };
        measure(&app, owner)
            .await
            .map_err(|error| dormouse_sandbox::Error::Host(error.message))
    }
}

#[async_trait]
impl Allowance for Storage {
    async fn take(
        &self,
        owner: &str,
        bytes: u64,
    ) -> dormouse_memory::Result<dormouse_memory::Room> {
        let Some(app) = self.app() else {
            return Ok(Box::new(()));
        };
        match app.sandboxes.take_room(owner, bytes).await {
            Ok(room) => Ok(Box::new(room)),
            Err(dormouse_sandbox::Error::Quota(why)) => Err(dormouse_memory::Error::OverQuota(why)),
            Err(error @ dormouse_sandbox::Error::DiskFull) => {
                Err(dormouse_memory::Error::DiskFull(error.to_string()))
            }
            Err(error) => Err(anyhow::Error::from(error).into()),
        }
    }
}

/// Marks a request that has been charged, since several extractors may ask.
#[derive(Clone)]
struct Charged;

/// Refuses a request that would store something, if its user or the host has no room. A new route is covered unless it
/// is listed as an exception.
pub async fn charge(app: &App, owner: &str, request: &mut Request) -> Result<()> {
    let route = request
        .extensions
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str);
    let may_store = [Method::POST, Method::PUT, Method::PATCH].contains(&request.method)
        && !NOT_STORING.contains(&route)
        && !ballast::is_way_out(&request.method, route);
    if !may_store || request.extensions.insert(Charged).is_some() {
        return Ok(());
    }
    let length = match header(&request.headers, CONTENT_LENGTH.as_str()) {
        Some(length) => length.parse().unwrap_or(MAX_RECORD),
        None if request.headers.contains_key(TRANSFER_ENCODING) => SMALL_WRITE + 1,
        None => 0,
    };
    drop(
        app.sandboxes
            .take_room(owner, length.clamp(MIN_RECORD, MAX_RECORD))
            .await?,
    );
    Ok(())
}
