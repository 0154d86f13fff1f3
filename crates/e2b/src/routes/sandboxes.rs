//! The routes that list, describe and delete sandboxes. A name serves wherever a path has `{id}`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::sandbox::{Lifecycle, RunState, Sandbox, TimeoutAction};
use dormouse_api::units::timestamp;
use dormouse_api::usage::Sample;
use dormouse_base::UserId;
use dormouse_http_common::auth::{ActingUser, Authenticated, OwnSandbox};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::paging::{Page, Paging, by_time};
use dormouse_http_common::{notice, routes};
use dormouse_node::Node;
use dormouse_node::credentials::{Credential, Scope};
use dormouse_node::sandbox_view::{describe, run_state, started_at};
use dormouse_sandbox::{AtEnd, Lifetime, Spec};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::network::describe_network;
use crate::names::matches_filter;
use crate::quirks::Quirks;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(list_sandboxes))
        .routes(routes!(get_sandbox, delete_sandbox))
        .routes(routes!(get_console))
        .routes(routes!(get_sandbox_metrics))
}

/// Describes a sandbox in full, with tokens that work until `credential` is revoked.
pub fn describe_with_tokens(
    node: &Node,
    credential: &Credential,
    sandbox: &dormouse_sandbox::Sandbox,
) -> Sandbox {
    let token = |scope: Scope| {
        node.credentials
            .sandbox_token(credential, scope, &sandbox.id)
    };
    let is_private = !sandbox.spec.public;
    Sandbox {
        envd_access_token: Some(token(Scope::Access)),
        traffic_access_token: is_private.then(|| token(Scope::Traffic)),
        allow_internet_access: Some(!sandbox.policy().allow.is_empty()),
        network: Some(describe_network(sandbox)),
        lifecycle: sandbox.lifetime().map(describe_lifecycle),
        ..describe(sandbox)
    }
}

fn describe_lifecycle(lifetime: Lifetime) -> Lifecycle {
    let on_timeout = match lifetime.at_end {
        AtEnd::Delete => TimeoutAction::Kill,
        AtEnd::Pause | AtEnd::PauseCold => TimeoutAction::Pause,
    };
    Lifecycle {
        auto_resume: lifetime.auto_resume,
        on_timeout,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// The states to list: `running`, `paused`, or both with a comma between them.
    state: Option<String>,
    /// Pairs of the form `KEY=VALUE&…`, each percent-encoded. A sandbox must match them all.
    metadata: Option<String>,
    /// The template or snapshot that the sandboxes were made from, as `NAME` or `NAME:TAG`.
    template: Option<String>,
    /// The earliest `startedAt` to list, such as `2030-01-31T12:00:00Z`.
    started_after: Option<String>,
    /// The order by `startedAt`: `asc` or `desc`. The default is `desc` for E2B's SDKs, and `asc`
    /// for any other client.
    order: Option<String>,
}

/// Lists the caller's sandboxes. Listing keeps none of them awake.
#[utoipa::path(
    get,
    path = "/v2/sandboxes",
    params(ListQuery, Paging),
    responses((status = 200, body = [Sandbox]))
)]
async fn list_sandboxes(
    acting: ActingUser,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Query(query): Query<ListQuery>,
    Query(paging): Query<Paging>,
) -> Result<Page<Sandbox>> {
    let newest_first = match query.order.as_deref() {
        None => quirks.newest_first,
        Some("asc") => false,
        Some("desc") => true,
        Some(_) => return Err(Error::invalid("`order` must be `asc` or `desc`")),
    };
    let filter = Filter::parse(&node, &acting.user.id, &query, quirks).await?;

    let mut sandboxes = node.sandboxes.list(&acting.user.id);
    sandboxes.retain(|sandbox| acting.sees(sandbox.spec.end_user().as_ref()));
    sandboxes.retain(|sandbox| filter.matches(sandbox));

    let items = sandboxes.iter().map(|sandbox| {
        let sort_key = by_time(started_at(sandbox), &sandbox.id);
        (sort_key, describe(sandbox))
    });
    paging.page(items, newest_first)
}

/// The conditions that a sandbox must meet to be listed.
struct Filter {
    /// With none, every state matches.
    states: Vec<RunState>,
    /// The keys and values that the sandbox's metadata must have.
    metadata: Vec<(String, String)>,
    started_after_ms: Option<i64>,
    /// `NAME` or `NAME:TAG`, where an alias has been replaced by the name that it stands for.
    template: Option<String>,
    hides_build_sandboxes: bool,
}

impl Filter {
    async fn parse(node: &Node, user: &UserId, query: &ListQuery, quirks: Quirks) -> Result<Self> {
        let states = parse_states(query.state.as_deref().unwrap_or_default())?;
        let metadata = parse_metadata(query.metadata.as_deref().unwrap_or_default(), quirks)?;
        let started_after_ms = match &query.started_after {
            Some(time) => Some(parse_started_after(time)?),
            None => None,
        };
        let template = match &query.template {
            Some(given) => Some(resolve_template(node, user, given).await?),
            None => None,
        };
        Ok(Self {
            states,
            metadata,
            started_after_ms,
            template,
            hides_build_sandboxes: quirks.hides_build_sandboxes,
        })
    }

    fn matches(&self, sandbox: &dormouse_sandbox::Sandbox) -> bool {
        let spec = &sandbox.spec;
        if self.hides_build_sandboxes && spec.for_layer {
            return false;
        }

        if !self.states.is_empty() && !self.states.contains(&run_state(sandbox)) {
            return false;
        }

        let source = spec.origin.as_ref().unwrap_or(&spec.template);
        if let Some(template) = &self.template
            && !matches_filter(template, source)
        {
            return false;
        }

        if let Some(earliest) = self.started_after_ms
            && started_at(sandbox) < earliest
        {
            return false;
        }

        let mut pairs = self.metadata.iter();
        pairs.all(|(key, value)| spec.metadata.get(key) == Some(value))
    }
}

fn parse_states(list: &str) -> Result<Vec<RunState>> {
    let mut states = Vec::new();
    for state in list.split(',') {
        match state {
            "" => {}
            "running" => states.push(RunState::Running),
            "paused" => states.push(RunState::Paused),
            _ => {
                return Err(Error::invalid(
                    "`state` must be `running`, `paused`, or both with a comma",
                ));
            }
        }
    }
    Ok(states)
}

fn parse_metadata(list: &str, quirks: Quirks) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    for pair in list.split('&').filter(|pair| !pair.is_empty()) {
        let Some((key, value)) = pair.split_once('=') else {
            return Err(Error::invalid(
                "`metadata` must be KEY=VALUE pairs with `&` between them",
            ));
        };
        pairs.push((decode_word(key, quirks), decode_word(value, quirks)));
    }
    Ok(pairs)
}

fn decode_word(word: &str, quirks: Quirks) -> String {
    let spaced = word.replace('+', " ");
    let decoded = percent_decode_str(&spaced).decode_utf8_lossy();
    if quirks.filters_encoded_twice {
        return percent_decode_str(&decoded)
            .decode_utf8_lossy()
            .into_owned();
    }
    decoded.into_owned()
}

fn parse_started_after(text: &str) -> Result<i64> {
    match text.parse::<jiff::Timestamp>() {
        Ok(time) => Ok(time.as_millisecond()),
        Err(_) => Err(Error::invalid(
            "`startedAfter` must be a time such as 2030-01-31T12:00:00Z",
        )),
    }
}

/// Replaces an alias with its template's name, and keeps any tag.
async fn resolve_template(node: &Node, user: &UserId, given: &str) -> Result<String> {
    let name = node.library.real_name(user, given).await?;
    Ok(match given.split_once(':') {
        Some((_, tag)) => format!("{name}:{tag}"),
        None => name,
    })
}

/// Describes a sandbox, with the tokens for its processes, files and ports.
#[utoipa::path(
    get,
    path = "/sandboxes/{id}",
    params(("id" = String, Path)),
    responses((status = 200, body = Sandbox))
)]
async fn get_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    Authenticated(credential): Authenticated,
    State(node): State<Arc<Node>>,
) -> Json<Sandbox> {
    Json(describe_with_tokens(&node, &credential, &sandbox))
}

/// Stops a sandbox's VM and deletes its disk. Its forks and snapshots are not affected.
#[utoipa::path(
    delete,
    path = "/sandboxes/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    State(node): State<Arc<Node>>,
) -> Result<(StatusCode, HeaderMap)> {
    sandbox.delete().await?;

    let memory = sandbox.spec.memory.as_ref().map(|grant| &grant.id);
    let headers = notice::unsaved(&node, Some(&sandbox.id), memory).await;
    Ok((StatusCode::NO_CONTENT, headers))
}

/// Returns the end of a sandbox's console output, from its last two boots at most.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/console",
    params(("id" = String, Path)),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The console"),
    )
)]
async fn get_console(OwnSandbox(sandbox): OwnSandbox) -> Vec<u8> {
    sandbox.console()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TimeRange {
    /// The time of the earliest sample to return, in Unix seconds.
    start: Option<i64>,
    /// The time of the latest sample to return, in Unix seconds.
    end: Option<i64>,
}

/// Returns a sandbox's use of CPU, RAM and disk, as the host sees it.
///
/// There is a sample for each 5 seconds of the last 10 minutes that the sandbox was awake. Asking
/// does not wake the sandbox.
#[utoipa::path(
    get,
    path = "/sandboxes/{id}/metrics",
    params(("id" = String, Path), TimeRange),
    responses((status = 200, body = [Sample]))
)]
async fn get_sandbox_metrics(
    OwnSandbox(sandbox): OwnSandbox,
    Query(range): Query<TimeRange>,
) -> Json<Vec<Sample>> {
    let seconds = range.start.unwrap_or_default()..=range.end.unwrap_or(i64::MAX);
    let samples = sandbox
        .samples()
        .into_iter()
        .map(|sample| describe_sample(&sandbox.spec, sample))
        .filter(|sample| seconds.contains(&sample.timestamp_unix));
    Json(samples.collect())
}

fn describe_sample(spec: &Spec, sample: dormouse_sandbox::Sample) -> Sample {
    Sample {
        timestamp: timestamp(sample.time),
        timestamp_unix: sample.time / 1000,
        cpu_count: spec.cpus,
        cpu_used_pct: sample.cpu_percent,
        mem_used: sample.own_ram,
        mem_cache: sample.shared_ram,
        mem_total: spec.ram_mib << 20,
        disk_used: sample.disk,
        disk_total: spec.disk_mib << 20,
    }
}
