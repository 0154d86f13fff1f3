//! Forks and named snapshots, on E2B's routes. A snapshot is used and deleted as a template is.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::ErrorBody;
use dormouse_api::snapshot::{Fork, ForkExtras, Forked, NewSnapshot, Snapshot, SnapshotExtras};
use dormouse_api::units::timestamp;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::with_token;
use crate::App;
use crate::auth::{Acting, OwnSandbox};
use crate::credentials::Credential;
use crate::e2b::{self, Page, Paging};
use crate::error::{Error, Result};
use crate::extract::Body;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(fork_sandbox))
        .routes(routes!(take_snapshot))
        .routes(routes!(list_snapshots))
}

/// Makes running copies, with the disk and RAM of one instant. The parent goes on, or stays asleep.
#[utoipa::path(post, path = "/sandboxes/{id}/fork", params(("id" = String, Path)), request_body = Fork,
    responses((status = 201, body = [Forked], description = "A sandbox or an error for each")))]
async fn fork_sandbox(
    OwnSandbox(parent): OwnSandbox,
    credential: Credential,
    State(app): State<App>,
    headers: HeaderMap,
    Body(fork): Body<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    e2b::refuse_from(&headers, &fork.others)?;
    let lifetime =
        super::lifetimes::of_fork(parent.lifetime(), fork.timeout, e2b::is_sdk(&headers))?;
    let forked = app
        .sandboxes
        .fork(&parent, fork.count.unwrap_or(1), lifetime)
        .await?;
    let dormouse = ForkExtras {
        paused_ms: forked.paused.as_secs_f64() * 1000.0,
    };
    if let Some(Err(error)) = forked
        .children
        .first()
        .filter(|_| forked.children.iter().all(Result::is_err))
    {
        return Err(error.clone().into());
    }
    let describe = |child: Result<std::sync::Arc<_>, _>| match child.map_err(Error::from) {
        Ok(child) => Forked {
            sandbox: Some(with_token(&app, &credential, &child)),
            error: None,
            dormouse,
        },
        Err(Error {
            status, message, ..
        }) => Forked {
            sandbox: None,
            error: Some(ErrorBody {
                code: status.as_u16(),
                message,
            }),
            dormouse,
        },
    };
    Ok((
        StatusCode::CREATED,
        Json(forked.children.into_iter().map(describe).collect()),
    ))
}

/// To E2B's SDKs a named one's id is its name, since there the id leads to the newest of that name. An end
/// user's keeps its own id, since the SDKs delete a snapshot without saying whose it is.
fn describe(snapshot: dormouse_sandbox::Snapshot, by_sdk: bool) -> Snapshot {
    let dormouse_sandbox::SnapshotSpec {
        sandbox,
        spec,
        ram,
        seed,
    } = snapshot.spec;
    let created_at = timestamp(snapshot.created_at);
    let end_user = spec.end_user().map(Into::into);
    let goes_by_name = by_sdk && spec.end_user().is_none();
    let repository = seed.map(|seed| seed.subject);
    let dormouse = SnapshotExtras {
        sandbox,
        template: spec.template,
        ram,
        repository,
        end_user,
        created_at,
    };
    Snapshot {
        id: snapshot
            .name
            .clone()
            .filter(|_| goes_by_name)
            .unwrap_or(snapshot.id.into()),
        names: snapshot.name.into_iter().collect(),
        dormouse,
    }
}

/// Its id or name then serves as a `templateID`. From E2B's SDKs, it replaces one of the same name.
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", params(("id" = String, Path)), request_body = NewSnapshot,
    responses((status = 201, body = Snapshot), (status = 409, description = "The name is taken")))]
async fn take_snapshot(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    headers: HeaderMap,
    Body(new): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    e2b::refuse_from(&headers, &new.others)?;
    let (by_sdk, ram) = (e2b::is_sdk(&headers), new.memory.unwrap_or(true));
    if let Some(name) = &new.name
        && app
            .library
            .check_template(&sandbox.owner, name)
            .await
            .is_ok()
    {
        return Err(Error::new(
            StatusCode::CONFLICT,
            format!("`{name}` is the name of a template"),
        ));
    }
    let snapshot = match new.name {
        Some(name) if by_sdk => {
            app.sandboxes
                .replace_snapshot(&sandbox, e2b::snapshot_name(&name), ram)
                .await?
        }
        name => app.sandboxes.snapshot(&sandbox, name, ram).await?,
    };
    Ok((StatusCode::CREATED, Json(describe(snapshot, by_sdk))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Only those taken of this sandbox.
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    /// Only the one with this name or id.
    name: Option<String>,
}

/// Oldest first.
#[utoipa::path(get, path = "/snapshots", params(Filter, Paging), responses((status = 200, body = [Snapshot])))]
async fn list_snapshots(
    acting: Acting,
    State(app): State<App>,
    headers: HeaderMap,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Snapshot>> {
    let mut all = app.sandboxes.snapshots(&acting.user.id).await?;
    all.retain(|snapshot| {
        acting.sees(snapshot.spec.spec.end_user())
            && filter
                .sandbox
                .as_ref()
                .is_none_or(|sandbox| snapshot.spec.sandbox == *sandbox)
            && filter.name.as_deref().is_none_or(|name| {
                snapshot.id == name
                    || snapshot
                        .name
                        .as_deref()
                        .is_some_and(|own| e2b::names(name, own))
            })
    });
    paging.page(
        all.into_iter().map(|one| {
            (
                e2b::by_time(one.created_at, &one.id),
                describe(one, e2b::is_sdk(&headers)),
            )
        }),
        false,
    )
}
