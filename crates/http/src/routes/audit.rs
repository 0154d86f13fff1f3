//! A sandbox's audit log: the connections and requests that it has made through the gateway.

use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::network::EgressEntry;
use dormouse_api::units::timestamp;
use dormouse_gateway::audit::Entry;
use dormouse_http_common::auth::OwnSandbox;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::{events, routes};
use dormouse_sandbox::Sandbox;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_egress))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct EgressQuery {
    /// The list starts after the entry with this `seq`. `Last-Event-ID` overrides it.
    after: Option<u64>,
    /// If true, all the entries are sent as server-sent events, and then new ones as they come.
    follow: Option<bool>,
}

/// Lists up to 512 of the connections and requests that a sandbox has made.
///
/// They are in the order in which they ended. Reading wakes nothing.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/egress",
    params(("id" = String, Path), EgressQuery),
    responses((
        status = 200,
        content(([EgressEntry] = "application/json"), (EgressEntry = "text/event-stream"))
    ))
)]
async fn get_egress(
    OwnSandbox(sandbox): OwnSandbox,
    headers: HeaderMap,
    Query(query): Query<EgressQuery>,
) -> Result<Response> {
    let after = events::last_id(&headers)?.or(query.after).unwrap_or(0);

    if query.follow == Some(true) {
        let new_entries = sandbox.audit.watch();
        let read = move |after| read_numbered(sandbox.clone(), after);
        return Ok(events::respond(after, Some(new_entries), read));
    }

    let page = read_page(&sandbox, after).await.map_err(|error| {
        let message = format!("cannot read the audit log: {error}");
        Error::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    })?;
    Ok(Json(page).into_response())
}

async fn read_page(sandbox: &Sandbox, after: u64) -> std::io::Result<Vec<EgressEntry>> {
    let entries = sandbox.audit.read(after).await?;
    let page = entries
        .into_iter()
        .map(|(seq, entry)| describe(seq, entry))
        .collect();
    Ok(page)
}

/// Reads a page for an event stream, which wants each entry paired with its number.
async fn read_numbered(
    sandbox: Arc<Sandbox>,
    after: u64,
) -> anyhow::Result<Vec<(u64, EgressEntry)>> {
    let page = read_page(&sandbox, after).await?;
    Ok(page.into_iter().map(|entry| (entry.seq, entry)).collect())
}

fn describe(seq: u64, entry: Entry) -> EgressEntry {
    EgressEntry {
        seq,
        time: timestamp(entry.time),
        kind: entry.kind,
        host: entry.host,
        port: entry.port,
        verdict: entry.verdict,
        reason: entry.reason,
        wanted: entry.wanted,
        sent: entry.sent,
        received: entry.received,
        millis: entry.millis,
        open: entry.open,
        inspected: entry.inspected,
        protocol: entry.protocol,
        address: entry.address,
        method: entry.method,
        path: entry.path,
        status: entry.status,
        secrets: entry.secrets,
    }
}
