//! Forges, their repositories, and a chat's changes to one. No route ever gives a token back.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_agent::repository::{self, Change, Changes, Watch};
use dormouse_api::repository as api;
use dormouse_chat::Checkout;
use dormouse_forge::{Forge, Identity, Kind, Pull, PullState, Repository};
use dormouse_http_common::auth::{ActingAsSelf, OwnChat};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::forges;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const DEFAULT_FORGE: &str = "github.com";

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_forges, connect_forge))
        .routes(routes!(disconnect_forge))
        .routes(routes!(list_repositories))
        .routes(routes!(get_repository))
        .routes(routes!(set_setup))
        .routes(routes!(get_changes))
        .routes(routes!(open_pull))
}

/// Lists the forges that the caller has connected.
#[utoipa::path(get, path = "/api/v1/forges", responses((status = 200, body = [api::Forge])))]
async fn list_forges(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<api::Forge>>> {
    let forges = app.forges.list(&user.id).await?;
    Ok(Json(forges.into_iter().map(describe_forge).collect()))
}

/// Connects a forge with a token.
///
/// The token is tried, and then kept in place of any earlier one for that host. Running chats use
/// it at once.
#[utoipa::path(
    post,
    path = "/api/v1/forges",
    request_body = api::NewForge,
    responses(
        (status = 201, body = api::Forge),
        (status = 422, description = "The forge refuses the token")
    )
)]
async fn connect_forge(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Body(body): Body<api::NewForge>,
) -> Result<(StatusCode, Json<api::Forge>)> {
    let url = body.url.as_deref().unwrap_or(DEFAULT_FORGE);
    let identity = Identity {
        name: body.git_name,
        email: body.git_email,
    };

    let forge = forges::connect(&app, &user.id, url, body.token.into(), identity).await?;
    Ok((StatusCode::CREATED, Json(describe_forge(forge))))
}

/// Disconnects a forge. Its chats keep their clones, and lose the token at once.
#[utoipa::path(
    delete,
    path = "/api/v1/forges/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn disconnect_forge(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(forge): Path<String>,
) -> Result<StatusCode> {
    forges::disconnect(&app, &user.id, &forge).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists up to 300 of the repositories that the forge's token can see.
#[utoipa::path(
    get,
    path = "/api/v1/forges/{name}/repositories",
    params(("name" = String, Path)),
    responses((status = 200, body = [api::Repository]))
)]
async fn list_repositories(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(forge): Path<String>,
) -> Result<Json<Vec<api::Repository>>> {
    let found = forges::repositories(&app, &user.id, &forge).await?;
    Ok(Json(found.into_iter().map(describe_repository).collect()))
}

/// The parameters of a path that names a repository.
#[derive(Deserialize)]
struct RepositoryPath {
    #[serde(rename = "name")]
    forge: String,
    owner: String,
    repository: String,
}

impl RepositoryPath {
    fn full_name(&self) -> String {
        format!("{}/{}", self.owner, self.repository)
    }
}

/// Returns a repository, with its branches and its set-up script.
#[utoipa::path(
    get,
    path = "/api/v1/forges/{name}/repositories/{owner}/{repository}",
    params(("name" = String, Path), ("owner" = String, Path), ("repository" = String, Path)),
    responses((status = 200, body = api::RepositoryDetail))
)]
async fn get_repository(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(path): Path<RepositoryPath>,
) -> Result<Json<api::RepositoryDetail>> {
    let detail = forges::repository_detail(&app, &user.id, &path.forge, &path.full_name()).await?;
    Ok(Json(api::RepositoryDetail {
        repository: describe_repository(detail.repository),
        branches: detail.branches,
        setup: detail.setup_script,
    }))
}

/// Sets the script that runs once in a new clone of a repository.
///
/// The next new chat clones afresh, even if the script is the same.
#[utoipa::path(
    put,
    path = "/api/v1/forges/{name}/repositories/{owner}/{repository}/setup",
    params(("name" = String, Path), ("owner" = String, Path), ("repository" = String, Path)),
    request_body = api::Setup,
    responses((status = 204, description = "Stored"))
)]
async fn set_setup(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(path): Path<RepositoryPath>,
    body: Result<Body<api::Setup>>,
) -> Result<StatusCode> {
    // A missing repository is reported before any fault in the body.
    let found = forges::repository(&app, &user.id, &path.forge, &path.full_name()).await?;
    let Body(setup) = body?;

    repository::set_setup_script(
        &app.agent,
        &user.id,
        &path.forge,
        &found.full_name,
        &setup.script,
    )
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns a chat's changes against the branch that it started from, committed or not.
///
/// The request wakes the sandbox.
#[utoipa::path(
    get,
    path = "/api/v1/chats/{id}/changes",
    params(("id" = String, Path)),
    responses((status = 200, body = api::Diff))
)]
async fn get_changes(OwnChat(chat): OwnChat, State(app): State<App>) -> Result<Json<api::Diff>> {
    let changes = repository::changes(&app.agent, &chat).await?;
    Ok(Json(describe_changes(changes)))
}

/// Commits whatever a chat has not committed, pushes, and opens a pull request unless one is open.
#[utoipa::path(
    post,
    path = "/api/v1/chats/{id}/pull",
    params(("id" = String, Path)),
    request_body = api::NewPull,
    responses((status = 200, body = api::Pull))
)]
async fn open_pull(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Body(new): Body<api::NewPull>,
) -> Result<Json<api::Pull>> {
    let pull = repository::publish(&app.agent, &chat, &new.title, &new.body).await?;
    Ok(Json(describe_pull(pull)))
}

fn describe_forge(forge: Forge) -> api::Forge {
    let account = forge.spec;
    let kind = match account.kind {
        Kind::GitHub => api::ForgeKind::GitHub,
        Kind::Gitea => api::ForgeKind::Gitea,
    };
    api::Forge {
        name: forge.name,
        kind,
        url: account.url(),
        login: account.login,
        git_name: account.name,
        git_email: account.email,
    }
}

fn describe_repository(repository: Repository) -> api::Repository {
    api::Repository {
        name: repository.full_name,
        default_branch: repository.default_branch,
        private: repository.private,
    }
}

pub fn describe_checkout(checkout: Checkout, watch: Option<Watch>) -> api::Checkout {
    let watch = watch.unwrap_or_default();
    api::Checkout {
        name: checkout.name().to_owned(),
        forge: checkout.forge,
        base: checkout.base,
        folder: checkout.folder,
        branch: watch.branch,
        pull: watch.pull.map(describe_pull),
        watch: watch.wakes,
    }
}

fn describe_pull(pull: Pull) -> api::Pull {
    let state = match pull.state {
        PullState::Open => api::PullState::Open,
        PullState::Closed => api::PullState::Closed,
        PullState::Merged => api::PullState::Merged,
    };
    api::Pull {
        number: pull.number,
        url: pull.url,
        state,
    }
}

fn describe_changes(changes: Changes) -> api::Diff {
    api::Diff {
        branch: changes.branch,
        unpushed: changes.unpushed,
        files: changes.files.into_iter().map(describe_change).collect(),
        more: changes.more,
    }
}

fn describe_change(change: Change) -> api::FileDiff {
    api::FileDiff {
        path: change.path,
        kind: change.kind,
        added: change.added,
        removed: change.removed,
        patch: change.patch,
        cut: change.cut,
    }
}
