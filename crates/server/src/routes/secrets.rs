//! Secrets, on E2B's routes. No route ever gives a value back.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use dormouse_api::sandbox::{NewSecret, Secret};
use dormouse_api::units::timestamp;
use dormouse_sandbox::{HostPattern, SecretSpec};
use dormouse_store::{SecretRow, User};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Caller;
use crate::e2b::{Page, Paging};
use crate::error::{Error, Result};
use crate::extract::{Body, parse_all};

const MAX_VALUE: usize = 16 * 1024;
const MAX_HOSTS: usize = 100;
/// How Claude's access and refresh tokens start. They are for their owner's own program, and not for a broker.
const SUBSCRIPTION_TOKENS: [&str; 2] = ["sk-ant-oat", "sk-ant-ort"];

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_secrets, create_secret))
        .routes(routes!(get_secret, update_secret, delete_secret))
}

fn describe(row: SecretRow<SecretSpec>) -> Secret {
    Secret {
        id: row.id,
        name: row.name,
        current_version: row.version,
        metadata: row.spec.metadata,
        created_at: timestamp(row.created_at),
        updated_at: timestamp(row.updated_at),
        placeholder: row.placeholder,
        randomized_placeholder: row.spec.nameless,
        hosts: super::policy::texts(&row.spec.hosts),
        query: row.spec.query,
    }
}

/// By id or name.
async fn find(app: &App, user: &User, id: &str) -> Result<SecretRow<SecretSpec>> {
    let found = app
        .store
        .secrets(&user.id)
        .await?
        .into_iter()
        .find(|secret| secret.id == id || secret.name == id);
    found.ok_or_else(|| {
        Error::new(
            StatusCode::NOT_FOUND,
            format!("there is no secret named `{id}`"),
        )
    })
}

/// What `new` leaves out stays as in `spec`.
async fn store(
    app: &App,
    user: &User,
    name: &str,
    mut spec: SecretSpec,
    new: NewSecret,
) -> Result<Json<Secret>> {
    if !(1..=MAX_VALUE).contains(&new.value.len()) || new.value.contains(char::is_control) {
        let rule = format!(
            "a secret goes into headers, so it must be one line of 1 to {MAX_VALUE} bytes with no control characters"
        );
        return Err(Error::invalid(rule));
    }
    if SUBSCRIPTION_TOKENS
        .iter()
        .any(|start| new.value.starts_with(start))
    {
        let why = "this is a subscription's sign-in, which dormouse never stores; use an API key, or sign in inside the sandbox";
        return Err(Error::invalid(why));
    }
    spec.nameless = new.randomized_placeholder.unwrap_or(spec.nameless);
    spec.query = new.query.unwrap_or(spec.query);
    spec.metadata = new.metadata.unwrap_or(spec.metadata);
    spec.hosts = new
        .hosts
        .as_deref()
        .map(parse_all)
        .transpose()?
        .unwrap_or(spec.hosts);
    if spec.hosts.contains(&HostPattern::Any) || spec.hosts.len() > MAX_HOSTS {
        return Err(Error::invalid(format!(
            "a secret has up to {MAX_HOSTS} hosts, and `*` would hand it to anyone"
        )));
    }
    let stored = app
        .store
        .set_secret(
            &user.id,
            name,
            &spec,
            &secrecy::SecretString::from(new.value),
        )
        .await?;
    app.sandboxes.secrets_changed(&user.id);
    app.chats.renew_spares(Some(&user.id));
    Ok(Json(describe(stored)))
}

#[utoipa::path(get, path = "/secrets", params(Paging), responses((status = 200, body = [Secret])))]
async fn list_secrets(
    Caller(user): Caller,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> Result<Page<Secret>> {
    paging.page(
        app.store
            .secrets(&user.id)
            .await?
            .into_iter()
            .map(|row| (row.name.clone(), describe(row))),
        false,
    )
}

#[utoipa::path(post, path = "/secrets", request_body = NewSecret, responses((status = 201, body = Secret)))]
async fn create_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Body(new): Body<NewSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    let name = new.name.clone().unwrap_or_default();
    // One with no hosts is for header rules, where its name need not be a variable's.
    if new.hosts.is_some() || dormouse_sandbox::check_name(&name).is_err() {
        dormouse_sandbox::check_variable(&name)?;
    }
    if find(&app, &user, &name).await.is_ok() {
        return Err(Error::new(
            StatusCode::CONFLICT,
            format!("a secret named `{name}` exists already"),
        ));
    }
    Ok((
        StatusCode::CREATED,
        store(&app, &user, &name, SecretSpec::default(), new).await?,
    ))
}

#[utoipa::path(get, path = "/secrets/{id}", params(("id" = String, Path)), responses((status = 200, body = Secret)))]
async fn get_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<Json<Secret>> {
    find(&app, &user, &id).await.map(describe).map(Json)
}

/// Running sandboxes use the new value from their next request.
#[utoipa::path(post, path = "/secrets/{id}", params(("id" = String, Path)), request_body = NewSecret, responses((status = 200, body = Secret)))]
async fn update_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
    new: Result<Body<NewSecret>>,
) -> Result<Json<Secret>> {
    let old = find(&app, &user, &id).await?;
    store(&app, &user, &old.name, old.spec, new?.0).await
}

#[utoipa::path(delete, path = "/secrets/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    app.store
        .remove_secret(&find(&app, &user, &id).await?.id)
        .await?;
    app.sandboxes.secrets_changed(&user.id);
    Ok(StatusCode::NO_CONTENT)
}
