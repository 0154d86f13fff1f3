//! The routes for templates, their tags and their aliases.
//!
//! A user sees their own templates and the operator's.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use dormouse_api::template::{Aliased, Build, Status, Tag, Tagged, Tagging, Template};
use dormouse_api::units::timestamp;
use dormouse_base::{BuildId, UserId};
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::paging::{Page, Paging};
use dormouse_http_common::routes;
use dormouse_node::Node;
use dormouse_node::sandbox_view::ENVD_VERSION;
use dormouse_node::template_names::{self, SourceNames};
use dormouse_sandbox::{Sandbox, Sizes};
use dormouse_templates::{DEFAULT_TAG, Version};
use utoipa_axum::router::OpenApiRouter;

use crate::names::snapshot_name;
use crate::quirks::Quirks;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(get_template))
        .routes(routes!(delete_template))
        .routes(routes!(get_alias, set_alias))
        .routes(routes!(add_tags, remove_tags))
        .routes(routes!(list_tags))
}

pub fn no_such_template(name: &str) -> Error {
    dormouse_templates::Error::NoTemplate(name.into()).into()
}

/// Describes the build that made `version`, from the version alone.
///
/// This is all that is known of a build that has no record: a built-in template's, or an old one.
pub fn describe_build_of(node: &Node, version: &Version, versions: &[Version]) -> Build {
    let machine = version.machine(&Sizes::default(), node.sandboxes.accelerated());
    let time = timestamp(version.created_at);
    Build {
        id: version.build_id().into(),
        status: Status::Ready,
        created_at: time.clone(),
        updated_at: time.clone(),
        finished_at: Some(time),
        cpu_count: machine.cpus,
        ram_mib: machine.ram_mib,
        tags: tags_of_build(&version.name, &version.build_id(), versions),
    }
}

/// The tags of a template that now lead to this build.
pub fn tags_of_build(template: &str, build: &BuildId, versions: &[Version]) -> Vec<String> {
    versions
        .iter()
        .filter(|version| version.name == template && version.build_id() == *build)
        .map(|version| version.tag.clone())
        .collect()
}

/// Describes every template that the user sees, by name.
async fn describe_templates(node: &Node, user: &UserId) -> Result<Vec<Template>> {
    let mut versions = node.library.versions(user).await?;
    let aliases = node.library.aliases(user).await?;
    let builds = node.builds.list(user).await?;
    let sandboxes = node.sandboxes.list(user);

    // A template's first version stands for it: the one with the default tag, or else the newest.
    versions.sort_by_key(|version| {
        let has_other_tag = version.tag != DEFAULT_TAG;
        (version.name.clone(), has_other_tag, -version.created_at)
    });

    let mut templates = Vec::new();
    for versions in versions.chunk_by(|a, b| a.name == b.name) {
        let name = &versions[0].name;
        let mut names = vec![name.clone()];
        for alias in aliases.iter().filter(|alias| alias.spec == *name) {
            names.push(alias.name.clone());
        }
        templates.push(describe_template(
            node, versions, names, &builds, &sandboxes,
        ));
    }
    Ok(templates)
}

/// Describes one template, from its `versions` and all of the user's builds and sandboxes.
fn describe_template(
    node: &Node,
    versions: &[Version],
    names: Vec<String>,
    all_builds: &[dormouse_templates::Build],
    all_sandboxes: &[Arc<Sandbox>],
) -> Template {
    let main = &versions[0];
    let machine = main.machine(&Sizes::default(), node.sandboxes.accelerated());
    let main_build = describe_build_of(node, main, versions);
    let updated_at = versions.iter().map(|version| version.created_at).max();

    let builds: Vec<_> = all_builds
        .iter()
        .filter(|build| build.spec.template == main.name)
        .collect();
    let sandboxes: Vec<_> = all_sandboxes
        .iter()
        .filter(|sandbox| sandbox.spec.template == main.name)
        .collect();

    Template {
        id: main.name.clone(),
        aliases: names.clone(),
        names,
        public: node.library.is_operator(&main.owner),
        is_default: main.spec.build.is_none(),
        build: main_build.id.clone(),
        created_at: timestamp(main.created_at),
        cpu_count: machine.cpus,
        ram_mib: machine.ram_mib,
        disk_mib: machine.disk_mib,
        digest: main.spec.digest.clone(),
        bytes: main.spec.bytes,
        default_build: (main.tag == DEFAULT_TAG).then_some(main_build),
        tags: versions.iter().map(|version| version.tag.clone()).collect(),
        updated_at: timestamp(updated_at.unwrap_or_default()),
        created_by: None,
        last_spawned_at: sandboxes.last().map(|last| timestamp(last.created_at)),
        spawn_count: sandboxes.len(),
        build_count: builds.len().max(1),
        envd_version: ENVD_VERSION.into(),
        build_status: builds.last().map_or(Status::Ready, |last| last.spec.status),
    }
}

/// Lists the templates that have been built, by name.
#[utoipa::path(
    get,
    path = "/v2/templates",
    params(Paging),
    responses((status = 200, body = [Template]))
)]
async fn list_templates(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Query(paging): Query<Paging>,
) -> Result<Page<Template>> {
    let templates = describe_templates(&node, &user.id).await?;
    let items = templates
        .into_iter()
        .map(|template| (template.id.clone(), template));
    paging.ascending(items)
}

/// Describes the template that has this name or alias.
#[utoipa::path(
    get,
    path = "/v2/templates/{name}",
    params(("name" = String, Path)),
    responses((status = 200, body = Template))
)]
async fn get_template(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<Template>> {
    let real_name = node.library.real_name(&user.id, &name).await?;
    let templates = describe_templates(&node, &user.id).await?;

    let found = templates
        .into_iter()
        .find(|template| template.id == real_name);
    let template = found.ok_or_else(|| no_such_template(&name))?;
    Ok(Json(template))
}

/// Deletes a snapshot, a template, one `NAME:TAG` or an alias that belongs to the caller.
///
/// Sandboxes that were made from it are not affected.
#[utoipa::path(
    delete,
    path = "/templates/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_template(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    quirks: Quirks,
) -> Result<StatusCode> {
    quirks.check_template_name(&name)?;
    let names = SourceNames {
        snapshot: snapshot_name(&name),
        template: &name,
    };
    template_names::delete(&node, &user.id, names).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns the template that a name or an alias stands for.
#[utoipa::path(
    get,
    path = "/templates/aliases/{name}",
    params(("name" = String, Path)),
    responses((status = 200, body = Aliased))
)]
async fn get_alias(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<Aliased>> {
    let aliased = template_names::resolve(&node, &user.id, &name).await?;
    Ok(Json(aliased))
}

/// Makes `{name}` another name for a template.
///
/// An id that is written into a program can so keep working. E2B does not have this route.
#[utoipa::path(
    put,
    path = "/templates/aliases/{name}",
    params(("name" = String, Path)),
    request_body = Aliased,
    responses((status = 204, description = "Done"))
)]
async fn set_alias(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Body(target): Body<Aliased>,
) -> Result<StatusCode> {
    node.library
        .set_alias(&user.id, &name, &target.template)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Points tags at the build that `target` names.
#[utoipa::path(
    post,
    path = "/templates/tags",
    request_body = Tagging,
    responses((status = 201, body = Tagged))
)]
async fn add_tags(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Body(tagging): Body<Tagging>,
) -> Result<(StatusCode, Json<Tagged>)> {
    let tags: Vec<String> = tagging
        .tags
        .iter()
        .map(|tag| bare_tag(tag).into())
        .collect();
    let version = node.library.tag(&user.id, &tagging.target, &tags).await?;
    let build = version.build_id().into();
    Ok((StatusCode::CREATED, Json(Tagged { tags, build })))
}

/// E2B takes `NAME:TAG` in place of a tag.
fn bare_tag(given: &str) -> &str {
    match given.split_once(':') {
        Some((name, tag)) if !name.is_empty() => tag,
        _ => given,
    }
}

/// Removes tags from a template.
#[utoipa::path(
    delete,
    path = "/templates/tags",
    request_body = Tagging,
    responses((status = 204, description = "Removed"))
)]
async fn remove_tags(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Body(tagging): Body<Tagging>,
) -> Result<StatusCode> {
    node.library
        .untag(&user.id, &tagging.target, &tagging.tags)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists a template's tags, each with the build that it leads to.
#[utoipa::path(
    get,
    path = "/templates/{name}/tags",
    params(("name" = String, Path)),
    responses((status = 200, body = [Tag]))
)]
async fn list_tags(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<Vec<Tag>>> {
    let real_name = node.library.real_name(&user.id, &name).await?;
    let mut versions = node.library.versions(&user.id).await?;
    versions.retain(|version| version.name == real_name);
    if versions.is_empty() {
        return Err(no_such_template(&name));
    }
    Ok(Json(versions.into_iter().map(describe_tag).collect()))
}

fn describe_tag(version: Version) -> Tag {
    Tag {
        build: version.build_id().into(),
        created_at: timestamp(version.created_at),
        tag: version.tag,
    }
}
