//! Templates, their tags and their aliases, on E2B's routes. A user sees their own and the operator's.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::template::{Aliased, Build, Status, Tag, Tagged, Tagging, Template};
use dormouse_api::units::timestamp;
use dormouse_sandbox::Sizes;
use dormouse_templates::{BUILT_IN, DEFAULT_TAG, Version};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Caller;
use crate::e2b::{self, Page, Paging};
use crate::error::{Error, Result};
use crate::extract::Body;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(get_template))
        .routes(routes!(delete_template))
        .routes(routes!(get_alias, set_alias))
        .routes(routes!(add_tags, remove_tags))
        .routes(routes!(list_tags))
}

pub fn missing(name: &str) -> Error {
    dormouse_templates::Error::NoTemplate(name.into()).into()
}

/// What is known of a build that has no record: a built-in template's, or an old one.
pub fn build_of(app: &App, version: &Version, all: &[Version]) -> Build {
    let (machine, time) = (
        version.machine(&Sizes::default(), app.sandboxes.accelerated()),
        timestamp(version.created_at),
    );
    Build {
        id: version.build(),
        status: Status::Ready,
        created_at: time.clone(),
        updated_at: time.clone(),
        finished_at: Some(time),
        cpu_count: machine.cpus,
        ram_mib: machine.ram_mib,
        tags: tags_of(&version.name, &version.build(), all),
    }
}

pub fn tags_of(name: &str, build: &str, all: &[Version]) -> Vec<String> {
    all.iter()
        .filter(|version| version.name == name && version.build() == build)
        .map(|version| version.tag.clone())
        .collect()
}

async fn describe_all(app: &App, user: &str) -> Result<Vec<Template>> {
    let (mut versions, aliases) = (
        app.library.versions(user).await?,
        app.library.aliases(user).await?,
    );
    let (builds, sandboxes) = (app.builds.list(user).await?, app.sandboxes.list(user));
    versions.sort_by_key(|version| {
        (
            version.name.clone(),
            version.tag != DEFAULT_TAG,
            -version.created_at,
        )
    });
    let describe = |all: &[Version]| {
        let (main, times) = (&all[0], all.iter().map(|version| version.created_at));
        let (machine, build) = (
            main.machine(&Sizes::default(), app.sandboxes.accelerated()),
            build_of(app, main, all),
        );
        let aliases = aliases
            .iter()
            .filter(|alias| alias.spec == main.name)
            .map(|alias| alias.name.clone());
        let names: Vec<_> = std::iter::once(main.name.clone()).chain(aliases).collect();
        let builds: Vec<_> = builds
            .iter()
            .filter(|build| build.spec.template == main.name)
            .collect();
        let spawned: Vec<_> = sandboxes
            .iter()
            .filter(|sandbox| sandbox.spec.template == main.name)
            .collect();
        Template {
            id: main.name.clone(),
            aliases: names.clone(),
            names,
            public: app.library.is_operator(&main.owner),
            is_default: main.spec.build.is_none(),
            build: build.id.clone(),
            created_at: timestamp(main.created_at),
            cpu_count: machine.cpus,
            ram_mib: machine.ram_mib,
            disk_mib: machine.disk_mib,
            digest: main.spec.digest.clone(),
            bytes: main.spec.bytes,
            default_build: (main.tag == DEFAULT_TAG).then_some(build),
            tags: all.iter().map(|version| version.tag.clone()).collect(),
            updated_at: timestamp(times.max().unwrap_or_default()),
            created_by: None,
            last_spawned_at: spawned.last().map(|sandbox| timestamp(sandbox.created_at)),
            spawn_count: spawned.len(),
            build_count: builds.len().max(1),
            envd_version: e2b::ENVD_VERSION.into(),
            build_status: builds
                .last()
                .map_or(Status::Ready, |build| build.spec.status),
        }
    };
    Ok(versions
        .chunk_by(|a, b| a.name == b.name)
        .map(describe)
        .collect())
}

/// Those that have been built, by name.
#[utoipa::path(get, path = "/v2/templates", params(Paging), responses((status = 200, body = [Template])))]
async fn list_templates(
    Caller(user): Caller,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> Result<Page<Template>> {
    paging.page(
        describe_all(&app, &user.id)
            .await?
            .into_iter()
            .map(|template| (template.id.clone(), template)),
        false,
    )
}

#[utoipa::path(get, path = "/v2/templates/{name}", params(("name" = String, Path)), responses((status = 200, body = Template)))]
async fn get_template(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Template>> {
    let real = app.library.real_name(&user.id, &name).await?;
    describe_all(&app, &user.id)
        .await?
        .into_iter()
        .find(|template| template.id == real)
        .map(Json)
        .ok_or_else(|| missing(&name))
}

/// Deletes a snapshot, a template, one `NAME:TAG` or an alias of the caller's. Sandboxes made from it are not affected.
#[utoipa::path(delete, path = "/templates/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_template(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<StatusCode> {
    e2b::refuse_team(&headers, &name)?;
    match app
        .sandboxes
        .find_snapshot(&user.id, e2b::snapshot_name(&name))
        .await?
    {
        Some(snapshot) => app.sandboxes.delete_snapshot(&snapshot).await?,
        None => {
            app.builds.remove(&user.id, &name).await?;
            app.sandboxes.sweep().await;
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

/// The template that a name or an alias means.
#[utoipa::path(get, path = "/templates/aliases/{name}", params(("name" = String, Path)), responses((status = 200, body = Aliased)))]
async fn get_alias(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Aliased>> {
    let template = app.library.real_name(&user.id, &name).await?;
    if name.contains(':') {
        app.library.check_template(&user.id, &name).await?;
    }
    let public = match app
        .library
        .versions(&user.id)
        .await?
        .iter()
        .find(|version| version.name == template)
    {
        Some(version) => app.library.is_operator(&version.owner),
        None if BUILT_IN.contains(&&*template) => true,
        None => app
            .sandboxes
            .find_snapshot(&user.id, &name)
            .await?
            .map(|_| false)
            .ok_or_else(|| missing(&name))?,
    };
    Ok(Json(Aliased { template, public }))
}

/// Ours: makes `{name}` another name of a template, so that an id which is written into a program keeps working.
#[utoipa::path(put, path = "/templates/aliases/{name}", params(("name" = String, Path)), request_body = Aliased, responses((status = 204, description = "Done")))]
async fn set_alias(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(to): Body<Aliased>,
) -> Result<StatusCode> {
    Ok(app
        .library
        .set_alias(&user.id, &name, &to.template)
        .await
        .map(|_| StatusCode::NO_CONTENT)?)
}

#[utoipa::path(post, path = "/templates/tags", request_body = Tagging, responses((status = 201, body = Tagged)))]
async fn add_tags(
    Caller(user): Caller,
    State(app): State<App>,
    Body(new): Body<Tagging>,
) -> Result<(StatusCode, Json<Tagged>)> {
    // E2B takes `NAME:TAG` here too.
    let tags: Vec<_> = new
        .tags
        .iter()
        .map(|tag| {
            tag.split_once(':')
                .filter(|(name, _)| !name.is_empty())
                .map_or(&**tag, |(_, tag)| tag)
                .to_owned()
        })
        .collect();
    let build = app.library.tag(&user.id, &new.target, &tags).await?.build();
    Ok((StatusCode::CREATED, Json(Tagged { tags, build })))
}

#[utoipa::path(delete, path = "/templates/tags", request_body = Tagging, responses((status = 204, description = "Removed")))]
async fn remove_tags(
    Caller(user): Caller,
    State(app): State<App>,
    Body(old): Body<Tagging>,
) -> Result<StatusCode> {
    Ok(app
        .library
        .untag(&user.id, &old.target, &old.tags)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

#[utoipa::path(get, path = "/templates/{name}/tags", params(("name" = String, Path)), responses((status = 200, body = [Tag])))]
async fn list_tags(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Vec<Tag>>> {
    let real = app.library.real_name(&user.id, &name).await?;
    let describe = |version: Version| Tag {
        build: version.build(),
        created_at: timestamp(version.created_at),
        tag: version.tag,
    };
    let tags: Vec<_> = app
        .library
        .versions(&user.id)
        .await?
        .into_iter()
        .filter(|version| version.name == real)
        .map(describe)
        .collect();
    if tags.is_empty() {
        Err(missing(&name))
    } else {
        Ok(Json(tags))
    }
}
