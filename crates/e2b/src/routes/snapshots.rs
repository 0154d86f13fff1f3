//! The routes for forks and snapshots. A snapshot is used and deleted as a template is.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use dormouse_api::ErrorBody;
use dormouse_api::snapshot::{Fork, ForkExtras, Forked, NewSnapshot, Snapshot, SnapshotExtras};
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::{ActingUser, Authenticated, OwnSandbox};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::paging::{Page, Paging, by_time};
use dormouse_http_common::routes;
use dormouse_node::credentials::Credential;
use dormouse_node::{Node, template_names};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::lifetimes::lifetime_of_fork;
use super::sandboxes::describe_with_tokens;
use crate::names::{matches_filter, snapshot_name};
use crate::quirks::Quirks;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(fork_sandbox))
        .routes(routes!(take_snapshot))
        .routes(routes!(list_snapshots))
}

/// Makes running copies of a sandbox, with its disk and RAM as of one instant.
///
/// The parent keeps running, or stays asleep.
#[utoipa::path(
    post,
    path = "/sandboxes/{id}/fork",
    params(("id" = String, Path)),
    request_body = Fork,
    responses((status = 201, body = [Forked], description = "A sandbox or an error for each copy"))
)]
async fn fork_sandbox(
    OwnSandbox(parent): OwnSandbox,
    Authenticated(credential): Authenticated,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(fork): Body<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    quirks.check_unknown_keys(&fork.others)?;
    let count = fork.count.unwrap_or(1);
    let lifetime = lifetime_of_fork(parent.lifetime(), fork.timeout, quirks)?;

    let forked = node.sandboxes.fork(&parent, count, lifetime).await?;
    let described = describe_forks(&node, &credential, forked)?;
    Ok((StatusCode::CREATED, Json(described)))
}

/// Describes each copy or its failure. If every copy has failed, so has the request.
fn describe_forks(
    node: &Node,
    credential: &Credential,
    forked: dormouse_sandbox::Forked,
) -> Result<Vec<Forked>> {
    let all_failed = forked.children.iter().all(|child| child.is_err());
    let dormouse = ForkExtras {
        paused_ms: forked.paused.as_secs_f64() * 1000.0,
    };

    let mut described = Vec::new();
    for child in forked.children {
        described.push(match child {
            Ok(sandbox) => Forked {
                sandbox: Some(describe_with_tokens(node, credential, &sandbox)),
                error: None,
                dormouse,
            },
            Err(error) if all_failed => return Err(error.into()),
            Err(error) => Forked {
                sandbox: None,
                error: Some(error_body(error.into())),
                dormouse,
            },
        });
    }
    Ok(described)
}

fn error_body(error: Error) -> ErrorBody {
    ErrorBody {
        code: error.status.as_u16(),
        message: error.message,
    }
}

/// Takes a snapshot of a sandbox. The snapshot's id or name then serves as a `templateID`.
///
/// A snapshot that one of E2B's SDKs takes replaces any other of the same name.
#[utoipa::path(
    post,
    path = "/sandboxes/{id}/snapshots",
    params(("id" = String, Path)),
    request_body = NewSnapshot,
    responses((status = 201, body = Snapshot), (status = 409, description = "The name is taken"))
)]
async fn take_snapshot(
    OwnSandbox(sandbox): OwnSandbox,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(new): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    quirks.check_unknown_keys(&new.others)?;
    if let Some(name) = &new.name {
        template_names::check_snapshot_name(&node, &sandbox.owner, name).await?;
    }

    let keep_ram = new.memory.unwrap_or(true);
    let sandboxes = &node.sandboxes;
    let snapshot = match new.name {
        Some(name) if quirks.snapshots_go_by_name => {
            let name = snapshot_name(&name);
            sandboxes.replace_snapshot(&sandbox, name, keep_ram).await?
        }
        name => sandboxes.snapshot(&sandbox, name, keep_ram).await?,
    };
    Ok((StatusCode::CREATED, Json(describe(snapshot, quirks))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Lists only the snapshots that were taken of this sandbox.
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    /// Lists only the snapshot with this name or id.
    name: Option<String>,
}

impl Filter {
    fn matches(&self, snapshot: &dormouse_sandbox::Snapshot) -> bool {
        if let Some(sandbox) = &self.sandbox
            && snapshot.spec.sandbox != *sandbox
        {
            return false;
        }

        let Some(wanted) = self.name.as_deref() else {
            return true;
        };
        let name = snapshot.name.as_deref();
        snapshot.id == wanted || name.is_some_and(|name| matches_filter(wanted, name))
    }
}

/// Lists the caller's snapshots, oldest first.
#[utoipa::path(
    get,
    path = "/snapshots",
    params(Filter, Paging),
    responses((status = 200, body = [Snapshot]))
)]
async fn list_snapshots(
    acting: ActingUser,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Snapshot>> {
    let mut snapshots = node.sandboxes.snapshots(&acting.user.id).await?;
    snapshots.retain(|snapshot| acting.sees(snapshot.spec.spec.end_user().as_ref()));
    snapshots.retain(|snapshot| filter.matches(snapshot));

    let items = snapshots.into_iter().map(|snapshot| {
        let sort_key = by_time(snapshot.created_at, &snapshot.id);
        (sort_key, describe(snapshot, quirks))
    });
    paging.ascending(items)
}

fn describe(snapshot: dormouse_sandbox::Snapshot, quirks: Quirks) -> Snapshot {
    let saved = snapshot.spec;
    let end_user = saved.spec.end_user().map(String::from);

    // At E2B a named snapshot's id leads to the newest of that name. An end user's snapshot keeps
    // its own id all the same, since the SDKs delete a snapshot without saying whose it is.
    let id = match &snapshot.name {
        Some(name) if quirks.snapshots_go_by_name && end_user.is_none() => name.clone(),
        _ => snapshot.id.to_string(),
    };

    Snapshot {
        id,
        names: snapshot.name.into_iter().collect(),
        dormouse: SnapshotExtras {
            sandbox: saved.sandbox.to_string(),
            template: saved.spec.template,
            ram: saved.ram,
            repository: saved.seed.map(|seed| seed.subject),
            end_user,
            created_at: timestamp(snapshot.created_at),
        },
    }
}
