//! A user's skills: folders of instructions and scripts that their agents can use.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use dormouse_api::tools::Skill;
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::Result;
use dormouse_http_common::{extract, routes};
use dormouse_node::library;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_skills, add_skill))
        .routes(routes!(delete_skill))
}

/// Lists the caller's skills.
#[utoipa::path(get, path = "/api/v1/skills", responses((status = 200, body = [Skill])))]
async fn list_skills(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<Skill>>> {
    let skills = app.library.skills(&user.id).await?;
    Ok(Json(skills.all.into_iter().map(describe).collect()))
}

/// Adds a skill, or replaces the one of that name for new chats.
///
/// The body is a tar of up to 64 MiB, which holds one folder with a `SKILL.md`.
#[utoipa::path(
    post,
    path = "/api/v1/skills",
    request_body(content_type = "application/x-tar"),
    responses((status = 201, body = Skill))
)]
async fn add_skill(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    request: Request,
) -> Result<(StatusCode, Json<Skill>)> {
    let tar = extract::read(request, dormouse_templates::MAX_SKILL).await?;
    let skill = library::add_skill(&app, &user.id, tar.into()).await?;
    Ok((StatusCode::CREATED, Json(describe(skill))))
}

/// Deletes a skill. Chats that have it keep their copy.
#[utoipa::path(
    delete,
    path = "/api/v1/skills/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_skill(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.library.remove_skill(&user.id, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(skill: dormouse_templates::Skill) -> Skill {
    Skill {
        name: skill.name,
        description: skill.description,
    }
}
