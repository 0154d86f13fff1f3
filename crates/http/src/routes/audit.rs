//! A sandbox's audit log.

use axum::Json;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::network::EgressEntry;
use dormouse_api::units::timestamp;
use dormouse_gateway::audit::Entry;
use dormouse_sandbox::Sandbox;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::OwnSandbox;
use crate::error::{Error, Result};
use crate::{App, events};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_egress))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// The `seq` of the last entry that is not wanted. `Last-Event-ID` wins over it.
    after: Option<u64>,
    /// True gives all of them as server-sent events, and then new ones as they come.
    follow: Option<bool>,
}

async fn page(sandbox: &Sandbox, after: u64) -> std::io::Result<Vec<EgressEntry>> {
    let describe = |(seq, entry): (u64, Entry)| EgressEntry {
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
    };
    Ok(sandbox
        .audit
        .read(after)
        .await?
        .into_iter()
        .map(describe)
        .collect())
}

/// Up to 512 of the connections and requests that it has made, in the order of their ends. Reading wakes nothing.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/egress", params(("id" = String, Path), Reading),
    responses((status = 200, content(([EgressEntry] = "application/json"), (EgressEntry = "text/event-stream")))))]
async fn get_egress(
    OwnSandbox(sandbox): OwnSandbox,
    headers: HeaderMap,
    Query(reading): Query<Reading>,
) -> Result<Response> {
    let after = events::last_id(&headers)?.or(reading.after).unwrap_or(0);
    if reading.follow != Some(true) {
        let failed = |error| {
            Error::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("cannot read the audit log: {error}"),
            )
        };
        return Ok(Json(page(&sandbox, after).await.map_err(failed)?).into_response());
    }
    let grown = sandbox.audit.watch();
    let read = move |after| {
        let sandbox = sandbox.clone();
        async move {
            Ok(page(&sandbox, after)
                .await?
                .into_iter()
                .map(|entry| (entry.seq, entry))
                .collect())
        }
    };
    Ok(events::respond(after, Some(grown), read))
}
