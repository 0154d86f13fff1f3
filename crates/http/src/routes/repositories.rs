//! Forges, their repositories, and a chat's changes to one. No route ever gives a token back.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_agent::repository::{Change, Changes};
use dormouse_api::repository::{
    Checkout, Diff, FileDiff, Forge, NewForge, NewPull, Pull, Repository, RepositoryDetail, Setup,
};
use dormouse_api::units;
use dormouse_forge::Identity;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, OwnChat};
use crate::error::Result;
use crate::extract::Body;

/// A forge, and a repository's owner and name.
type Which = Path<(String, String, String)>;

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

fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

fn forge(dormouse_forge::Forge { name, spec, .. }: dormouse_forge::Forge) -> Forge {
    Forge {
        name,
        kind: word(spec.kind),
        url: spec.url(),
        login: spec.login,
        git_name: spec.name,
        git_email: spec.email,
    }
}

fn repository(found: dormouse_forge::Repository) -> Repository {
    Repository {
        name: found.full_name,
        default_branch: found.default_branch,
        private: found.private,
    }
}

fn pull(pull: dormouse_forge::Pull) -> Pull {
    Pull {
        number: pull.number,
        url: pull.url,
        state: word(pull.state),
    }
}

pub async fn checkout_of(app: &App, chat: &dormouse_chat::Chat) -> Result<Option<Checkout>> {
    let Some(checkout) = chat.spec.checkout.clone() else {
        return Ok(None);
    };
    let (watch, name) = (
        dormouse_agent::repository::watch(&app.agent, &chat.id)
            .await?
            .unwrap_or_default(),
        checkout.name().to_owned(),
    );
    let dormouse_chat::Checkout {
        forge,
        base,
        folder,
        ..
    } = checkout;
    Ok(Some(Checkout {
        forge,
        name,
        base,
        folder,
        branch: watch.branch,
        pull: watch.pull.map(pull),
        watch: watch.wakes,
    }))
}

#[utoipa::path(get, path = "/api/v1/forges", responses((status = 200, body = [Forge])))]
async fn list_forges(Caller(user): Caller, State(app): State<App>) -> Result<Json<Vec<Forge>>> {
    Ok(Json(
        app.forges
            .list(&user.id)
            .await?
            .into_iter()
            .map(forge)
            .collect(),
    ))
}

/// Tries the token, and keeps it in the place of any earlier one for that host. Running chats use it at once.
#[utoipa::path(post, path = "/api/v1/forges", request_body = NewForge, responses((status = 201, body = Forge), (status = 422, description = "The forge refuses the token")))]
async fn connect_forge(
    Caller(user): Caller,
    State(app): State<App>,
    Body(new): Body<NewForge>,
) -> Result<(StatusCode, Json<Forge>)> {
    let (url, identity) = (
        new.url.as_deref().unwrap_or("github.com"),
        Identity {
            name: new.git_name,
            email: new.git_email,
        },
    );
    let connected = app
        .forges
        .connect(&user.id, url, new.token.into(), identity)
        .await?;
    app.sandboxes.secrets_changed(&user.id);
    Ok((StatusCode::CREATED, Json(forge(connected))))
}

/// Its chats keep their clones, and lose the token at once.
#[utoipa::path(delete, path = "/api/v1/forges/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn disconnect_forge(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.forges.disconnect(&user.id, &name).await?;
    app.sandboxes.secrets_changed(&user.id);
    Ok(StatusCode::NO_CONTENT)
}

/// Up to 300 that the token can see.
#[utoipa::path(get, path = "/api/v1/forges/{name}/repositories", params(("name" = String, Path)), responses((status = 200, body = [Repository])))]
async fn list_repositories(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Vec<Repository>>> {
    Ok(Json(
        app.forges
            .client(&user.id, &name)
            .await?
            .repositories()
            .await?
            .into_iter()
            .map(repository)
            .collect(),
    ))
}

#[utoipa::path(get, path = "/api/v1/forges/{name}/repositories/{owner}/{repository}", params(("name" = String, Path), ("owner" = String, Path), ("repository" = String, Path)), responses((status = 200, body = RepositoryDetail)))]
async fn get_repository(
    Caller(user): Caller,
    State(app): State<App>,
    Path((forge, owner, name)): Which,
) -> Result<Json<RepositoryDetail>> {
    let client = app.forges.client(&user.id, &forge).await?;
    let found = repository(client.repository(&format!("{owner}/{name}")).await?);
    let (branches, setup) = (
        client.branches(&found.name).await?,
        dormouse_agent::repository::setup_script(&app.agent, &user.id, &forge, &found.name).await?,
    );
    Ok(Json(RepositoryDetail {
        repository: found,
        branches,
        setup,
    }))
}

/// Sets the script that runs once in a new clone. The next new chat clones afresh, even if the script is the same.
#[utoipa::path(put, path = "/api/v1/forges/{name}/repositories/{owner}/{repository}/setup", params(("name" = String, Path), ("owner" = String, Path), ("repository" = String, Path)), request_body = Setup, responses((status = 204, description = "Stored")))]
async fn set_setup(
    Caller(user): Caller,
    State(app): State<App>,
    Path((forge, owner, name)): Which,
    setup: Result<Body<Setup>>,
) -> Result<StatusCode> {
    let found = app
        .forges
        .client(&user.id, &forge)
        .await?
        .repository(&format!("{owner}/{name}"))
        .await?;
    dormouse_agent::repository::set_setup_script(
        &app.agent,
        &user.id,
        &forge,
        &found.full_name,
        &units::text(setup?.0.script.as_bytes()),
    )
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Against the branch that it started from, committed or not. It wakes the sandbox.
#[utoipa::path(get, path = "/api/v1/chats/{id}/changes", params(("id" = String, Path)), responses((status = 200, body = Diff)))]
async fn get_changes(OwnChat(chat): OwnChat, State(app): State<App>) -> Result<Json<Diff>> {
    let Changes {
        branch,
        unpushed,
        files,
        more,
    } = dormouse_agent::repository::changes(&app.agent, &chat).await?;
    let file = |Change {
                    path,
                    kind,
                    added,
                    removed,
                    patch,
                    cut,
                }| FileDiff {
        path,
        kind: kind.into(),
        added,
        removed,
        patch,
        cut,
    };
    Ok(Json(Diff {
        branch,
        unpushed,
        files: files.into_iter().map(file).collect(),
        more,
    }))
}

/// Commits whatever is not committed, pushes, and opens a pull request unless one is open.
#[utoipa::path(post, path = "/api/v1/chats/{id}/pull", params(("id" = String, Path)), request_body = NewPull, responses((status = 200, body = Pull)))]
async fn open_pull(
    OwnChat(chat): OwnChat,
    State(app): State<App>,
    Body(new): Body<NewPull>,
) -> Result<Json<Pull>> {
    Ok(Json(pull(
        dormouse_agent::repository::publish(&app.agent, &chat, &new.title, &new.body).await?,
    )))
}
