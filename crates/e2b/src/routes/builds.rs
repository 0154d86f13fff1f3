//! The routes that build templates.
//!
//! A client requests a build, uploads its files (see `uploads`), starts it, and polls its status.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use dormouse_api::template::{Build, BuildStatus, NewBuild, Recipe, Requested, Status};
use dormouse_api::units::timestamp;
use dormouse_base::{BuildId, UserId};
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::paging::{Page, Paging};
use dormouse_http_common::routes;
use dormouse_node::Node;
use dormouse_sandbox::{Sizes, Spec};
use dormouse_templates::Version;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::templates::{describe_build_of, no_such_template, tags_of_build};
use crate::quirks::{Quirks, refuse_unknown_keys};

const MAX_LOG_ENTRIES: usize = 1000;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(request_build))
        .routes(routes!(start_build))
        .routes(routes!(get_build_status))
        .routes(routes!(list_builds))
        .routes(routes!(cancel_builds))
}

/// A spec of no template, which shows the sizes that a machine gets once defaults are filled in.
fn machine_with(node: &Node, sizes: &Sizes) -> Spec {
    Spec::new("", "", "", sizes, node.sandboxes.accelerated())
}

/// Registers a build of a template. The template does not change until the build has succeeded.
#[utoipa::path(
    post,
    path = "/v3/templates",
    request_body = NewBuild,
    responses((status = 202, body = Requested))
)]
async fn request_build(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(new): Body<NewBuild>,
) -> Result<(StatusCode, Json<Requested>)> {
    quirks.check_template_name(&new.name)?;
    refuse_unknown_keys("", &new.others)?;
    let sizes = parse_sizes(&node, &new)?;

    let build = node
        .builds
        .request(&user.id, &new.name, new.tags, sizes)
        .await?;

    let names = vec![build.spec.template.clone()];
    let requested = Requested {
        template: build.spec.template,
        build: build.name,
        public: user.operator,
        aliases: names.clone(),
        names,
        tags: build.spec.tags,
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

fn parse_sizes(node: &Node, new: &NewBuild) -> Result<Sizes> {
    let sizes = Sizes {
        cpus: new.cpu_count,
        ram_mib: new.ram_mib,
        ..Sizes::default()
    };
    let disk_mib = machine_with(node, &sizes).disk_mib;
    if new.min_free_disk_mb.is_some_and(|wanted| wanted > disk_mib) {
        return Err(Error::invalid(format!(
            "`minFreeDiskMb` may be {disk_mib} at most"
        )));
    }
    Ok(sizes)
}

/// Starts a registered build, with the recipe in the body.
#[utoipa::path(
    post,
    path = "/v2/templates/{name}/builds/{build}",
    params(("name" = String, Path), ("build" = String, Path)),
    request_body = Recipe,
    responses((status = 202, description = "Started"))
)]
async fn start_build(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path((_template, build)): Path<(String, BuildId)>,
    Body(recipe): Body<Recipe>,
) -> Result<StatusCode> {
    // A build that is not the caller's is not found, whatever keys the recipe has.
    node.builds.get(&user.id, &build).await?;
    refuse_unknown_keys("", &recipe.others)?;

    node.builds.start(&user.id, &build, recipe).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CancelQuery {
    /// The build to cancel. By default all of the template's unfinished builds are cancelled.
    build: Option<String>,
}

/// Cancels builds of a template.
///
/// The template does not change, and finished steps stay cached. E2B does not have this route.
#[utoipa::path(
    post,
    path = "/api/v1/templates/{name}/cancel",
    params(("name" = String, Path), CancelQuery),
    responses((status = 204, description = "The builds have ended"))
)]
async fn cancel_builds(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(query): Query<CancelQuery>,
) -> Result<StatusCode> {
    let build = query.build.map(BuildId::from);
    node.builds.cancel(&user.id, &name, build.as_ref()).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct LogPage {
    /// How many log entries to skip.
    logs_offset: Option<usize>,
    /// The most log entries to return: up to 1000, which is the default.
    limit: Option<usize>,
}

/// Returns a build's status, and a page of its log.
#[utoipa::path(
    get,
    path = "/templates/{name}/builds/{build}/status",
    params(("name" = String, Path), ("build" = String, Path), LogPage),
    responses((status = 200, body = BuildStatus))
)]
async fn get_build_status(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path((_template, build)): Path<(String, BuildId)>,
    Query(page): Query<LogPage>,
) -> Result<Json<BuildStatus>> {
    let offset = page.logs_offset.unwrap_or_default();
    let limit = page.limit.unwrap_or(MAX_LOG_ENTRIES).min(MAX_LOG_ENTRIES);

    let record = node.builds.get(&user.id, &build).await?.spec;
    let log_entries = node.builds.log(&user.id, &build, offset, limit).await?;

    let messages = log_entries.iter().map(|entry| entry.message.clone());
    let logs = messages.collect();
    Ok(Json(BuildStatus {
        template: record.template,
        build: build.into(),
        status: record.status,
        logs,
        log_entries,
        reason: record.reason,
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Lists only builds that have one of these statuses, which are separated by commas.
    statuses: Option<String>,
    /// Lists only builds that have one of these tags, which are separated by commas.
    tags: Option<String>,
}

impl Filter {
    fn matches(&self, build: &Build) -> bool {
        let has_status = match &self.statuses {
            Some(list) => list_contains(list, status_name(build.status)),
            None => true,
        };
        let has_tag = match &self.tags {
            Some(list) => build.tags.iter().any(|tag| list_contains(list, tag)),
            None => true,
        };
        has_status && has_tag
    }
}

fn list_contains(comma_separated: &str, word: &str) -> bool {
    comma_separated.split(',').any(|item| item == word)
}

fn status_name(status: Status) -> &'static str {
    match status {
        Status::Waiting => "waiting",
        Status::Building => "building",
        Status::Ready => "ready",
        Status::Error => "error",
    }
}

/// Lists a template's builds, newest first.
#[utoipa::path(
    get,
    path = "/templates/{name}/builds",
    params(("name" = String, Path), Filter, Paging),
    responses((status = 200, body = [Build]))
)]
async fn list_builds(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Build>> {
    let mut builds = describe_builds(&node, &user.id, &name).await?;
    if builds.is_empty() {
        return Err(no_such_template(&name));
    }
    builds.retain(|build| filter.matches(build));

    let items = builds.into_iter().map(|build| {
        let sort_key = format!("{}-{}", build.created_at, build.id);
        (sort_key, build)
    });
    paging.descending(items)
}

/// Describes a template's builds: those that have a record, and those known only by a version.
async fn describe_builds(node: &Node, user: &UserId, name: &str) -> Result<Vec<Build>> {
    let template = node.library.real_name(user, name).await?;
    let versions = node.library.versions(user).await?;
    let recorded = node.builds.list(user).await?;

    let mut builds: Vec<Build> = recorded
        .into_iter()
        .filter(|build| build.spec.template == template)
        .map(|build| describe_recorded_build(node, build, &versions))
        .collect();

    for version in versions.iter().filter(|version| version.name == template) {
        let id = version.build_id();
        if !builds.iter().any(|build| build.id == id) {
            builds.push(describe_build_of(node, version, &versions));
        }
    }
    Ok(builds)
}

fn describe_recorded_build(
    node: &Node,
    build: dormouse_templates::Build,
    versions: &[Version],
) -> Build {
    let id = BuildId::from(build.name);
    let record = build.spec;
    let machine = machine_with(node, &record.sizes);
    let updated_at = timestamp(record.updated_at);
    let has_finished = matches!(record.status, Status::Ready | Status::Error);

    Build {
        status: record.status,
        created_at: timestamp(build.created_at),
        finished_at: has_finished.then(|| updated_at.clone()),
        updated_at,
        cpu_count: machine.cpus,
        ram_mib: machine.ram_mib,
        tags: tags_of_build(&record.template, &id, versions),
        id: id.into(),
    }
}
