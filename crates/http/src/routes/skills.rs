//! Skills.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use dormouse_api::tools::Skill;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::Caller;
use crate::error::Result;
use crate::{App, extract};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_skills, add_skill))
        .routes(routes!(delete_skill))
}

fn describe(skill: dormouse_templates::Skill) -> Skill {
    Skill {
        name: skill.name,
        description: skill.description,
    }
}

#[utoipa::path(get, path = "/api/v1/skills", responses((status = 200, body = [Skill])))]
async fn list_skills(Caller(user): Caller, State(app): State<App>) -> Result<Json<Vec<Skill>>> {
    Ok(Json(
        app.library
            .skills(&user.id)
            .await?
            .all
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

/// The body is a tar of one folder with a `SKILL.md`, of up to 64 MiB. It replaces a skill of that name, for new chats.
#[utoipa::path(post, path = "/api/v1/skills", request_body(content_type = "application/x-tar"), responses((status = 201, body = Skill)))]
async fn add_skill(
    Caller(user): Caller,
    State(app): State<App>,
    request: Request,
) -> Result<(StatusCode, Json<Skill>)> {
    let tar = extract::read(request, dormouse_templates::MAX_SKILL).await?;
    // It is kept as an archive, and once more on the disk of skills.
    let _room = app
        .sandboxes
        .take_room(&user.id, 2 * tar.len() as u64)
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(describe(app.library.add_skill(&user.id, tar.into()).await?)),
    ))
}

/// Chats that have it keep their copy.
#[utoipa::path(delete, path = "/api/v1/skills/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_skill(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    Ok(app
        .library
        .remove_skill(&user.id, &name)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}
