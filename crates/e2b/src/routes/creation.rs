//! Makes sandboxes, on E2B's routes.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use dormouse_api::sandbox::{Network, NetworkUpdate, NewSandbox, Sandbox};
use dormouse_base::UserId;
use dormouse_sandbox::{END_USER, Policy, Sizes, Spec};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::{Described, with_token};
use crate::auth::{Acting, check_end_user};
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::{Body, header};
use crate::{App, e2b};

const KEY_LABEL: &str = "idempotency-key";
/// In metadata, which is all that E2B's SDKs can add to a create.
const MEMORY: &str = "dormouse.memory";
const MAX_KEY: usize = 256;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox))
        .routes(routes!(create_sandbox_v1))
}

/// `None` if the request says nothing of it.
async fn policy(
    app: &App,
    owner: &UserId,
    new: &NewSandbox,
    by_sdk: bool,
) -> Result<Option<Policy>> {
    let Network {
        allow_out,
        deny_out,
        rules,
        others,
        ..
    } = new.network.clone().unwrap_or_default();
    e2b::refuse("network.", &others)?;
    let in_e2bs_words =
        allow_out.len() + deny_out.len() + rules.0.len() > 0 || new.allow_internet_access.is_some();
    let e2bs = NetworkUpdate {
        allow_out,
        deny_out,
        rules,
        others,
        allow_internet_access: new.allow_internet_access,
    };
    match &new.dormouse.policy {
        Some(_) if in_e2bs_words => Err(Error::invalid(
            "give either `dormouse.policy` or E2B's network settings, not both",
        )),
        Some(ours) => super::policy::read(app, ours).map(Some),
        None if in_e2bs_words => super::network::read(app, owner, &e2bs, by_sdk)
            .await
            .map(Some),
        None => Ok(None),
    }
}

/// Makes a running sandbox of a template or a snapshot. A built-in template is built at its first use. The same
/// `Idempotency-Key` again gives the same sandbox, for as long as that exists.
#[utoipa::path(post, path = "/v2/sandboxes", request_body = NewSandbox, responses(
    (status = 201, body = Sandbox),
    (status = 503, description = "The host is short of RAM; `Retry-After` says when to try again"),
))]
async fn create_sandbox(
    Acting { user, end_user }: Acting,
    credential: Credential,
    State(app): State<App>,
    headers: HeaderMap,
    Body(mut new): Body<NewSandbox>,
) -> Result<Described> {
    e2b::refuse_from(&headers, &new.others)?;
    let metadata = new.metadata.get_or_insert_default();
    if end_user.is_some_and(|id| *metadata.entry(END_USER.into()).or_insert(id.clone()) != id) {
        return Err(Error::invalid(
            "`Dormouse-User` and `dormouse.user` name different end users",
        ));
    }
    let end_user = metadata.get(END_USER).cloned();
    end_user.iter().try_for_each(|id| check_end_user(id))?;
    let sandbox = match header(&headers, "idempotency-key") {
        None => create(&app, &user.id, new, e2b::is_sdk(&headers), None).await?,
        Some(key) if key.len() > MAX_KEY => {
            return Err(Error::invalid(format!(
                "`Idempotency-Key` may be {MAX_KEY} bytes at most"
            )));
        }
        Some(key) => {
            let _alone = app.creating.lock(format!("{} {key}", user.id)).await;
            match app.sandboxes.search(|made| {
                made.owner == user.id
                    && made.spec.end_user() == end_user.as_deref()
                    && made
                        .spec
                        .labels
                        .get(KEY_LABEL)
                        .is_some_and(|had| had == key)
            }) {
                Some(made) => made,
                None => create(&app, &user.id, new, e2b::is_sdk(&headers), Some(key)).await?,
            }
        }
    };
    Ok((
        StatusCode::CREATED,
        Json(with_token(&app, &credential, &sandbox)),
    ))
}

async fn create(
    app: &App,
    owner: &UserId,
    new: NewSandbox,
    by_sdk: bool,
    key: Option<&str>,
) -> Result<Arc<dormouse_sandbox::Sandbox>> {
    let (policy, lifetime) = (
        policy(app, owner, &new, by_sdk).await?,
        super::lifetimes::read(app, &new, by_sdk)?,
    );
    let (network, ours) = (new.network.unwrap_or_default(), new.dormouse);
    if network.expose_localhost_ports == Some(false) {
        return Err(e2b::unsupported("network.exposeLocalhostPorts: false"));
    }
    let request_host = network.mask_request_host.filter(|host| !host.is_empty());
    if request_host
        .as_ref()
        .is_some_and(|host| host.len() > 255 || HeaderValue::from_str(host).is_err())
    {
        return Err(Error::invalid(
            "`network.maskRequestHost` must be a host's name, with or without a port",
        ));
    }
    let idle_ms = ours
        .idle_seconds
        .map(|seconds| seconds.saturating_mul(1000));
    let sizes = Sizes {
        cpus: new.cpu_count,
        ram_mib: new.ram_mib,
        disk_mib: ours.disk_mib,
        idle_ms,
    };
    let metadata = new.metadata.unwrap_or_default();
    let (has_memory, credentials) = match metadata.get(MEMORY).map(String::as_str) {
        None => (
            ours.memory || ours.memory_credentials || metadata.contains_key(END_USER),
            ours.memory_credentials,
        ),
        Some(word @ ("true" | "false" | "credentials")) => (word != "false", word == "credentials"),
        Some(_) => {
            return Err(Error::invalid(format!(
                "`{MEMORY}` must be `true`, `false` or `credentials`"
            )));
        }
    };
    dormouse_tools::check_rules(&ours.tools)?;
    app.secrets.check_exist(owner, &ours.secrets).await?;

    let name = new.template.as_deref().unwrap_or(dormouse_templates::BASE);
    let end_user = metadata.get(END_USER).map(String::as_str);
    let snapshot = app
        .sandboxes
        .find_snapshot_for(owner, end_user, e2b::snapshot_name(name))
        .await?;
    let from = match &snapshot {
        Some(snapshot) => {
            let origin = snapshot.name.clone().or(Some(snapshot.id.to_string()));
            Spec {
                origin,
                ..resized(snapshot.spec.spec.clone(), &sizes)?
            }
        }
        None => Spec {
            policy: Policy::open(),
            ..app
                .library
                .template(owner, name)
                .await?
                .machine(&sizes, app.sandboxes.accelerated())
        },
    };
    if from
        .end_user()
        .is_some_and(|had| metadata.get(END_USER).is_none_or(|id| id != had))
    {
        return Err(Error::invalid(
            "that snapshot is of an end user's sandbox, so it serves only the same `dormouse.user`",
        ));
    }
    // E2B's SDKs ask for the internet unless they are told not to.
    policy
        .iter()
        .filter(|policy| **policy != Policy::open() || !by_sdk)
        .try_for_each(|policy| from.image.check_reach(policy))?;
    let offline = from.image.offline;
    if offline && (ours.memory || credentials || (has_memory && metadata.contains_key(MEMORY))) {
        return Err(Error::invalid(
            "a model's sandbox reaches nothing, so it cannot have a memory",
        ));
    }
    let (policy, has_memory) = if offline {
        (Some(Policy::default()), false)
    } else {
        (policy, has_memory)
    };
    let mut spec = Spec {
        env: from
            .env
            .into_iter()
            .chain(new.env_vars.unwrap_or_default())
            .collect(),
        policy: policy.unwrap_or(from.policy),
        secrets: if ours.secrets.is_empty() {
            from.secrets
        } else {
            ours.secrets
        },
        labels: key
            .into_iter()
            .map(|key| (KEY_LABEL.into(), key.into()))
            .collect(),
        public: network.allow_public_traffic.unwrap_or(by_sdk && !offline),
        throwaway: ours.throwaway,
        tools: ours.tools,
        tools_granted_at: dormouse_base::now(),
        metadata,
        lifetime,
        request_host,
        ..from
    };
    if has_memory || spec.memory.is_some() {
        let credentials = credentials || spec.memory.as_ref().is_some_and(|had| had.credentials);
        app.agent
            .memory
            .attach(owner, credentials, &mut spec)
            .await?;
    }
    Ok(match &snapshot {
        Some(snapshot) => app.sandboxes.create_from(snapshot, ours.name, spec).await?,
        None => app.sandboxes.create_awake(owner, ours.name, spec).await?,
    })
}

/// A machine that has run is what it was. Only its idle time can be chosen.
pub fn resized(spec: Spec, sizes: &Sizes) -> Result<Spec> {
    let asked = [sizes.cpus.map(u64::from), sizes.ram_mib, sizes.disk_mib];
    let has = [
        ("CPUs", u64::from(spec.cpus)),
        ("MiB of RAM", spec.ram_mib),
        ("MiB of disk", spec.disk_mib),
    ];
    match has
        .into_iter()
        .zip(asked)
        .find(|((_, has), asked)| asked.is_some_and(|asked| asked != *has))
    {
        Some(((what, has), _)) => Err(Error::invalid(format!(
            "it has {has} {what}, which cannot be changed"
        ))),
        None => Ok(Spec {
            idle_ms: sizes.idle_ms.or(spec.idle_ms),
            ..spec
        }),
    }
}

/// The same as `POST /v2/sandboxes`.
#[utoipa::path(post, path = "/sandboxes", request_body = NewSandbox, responses((status = 201, body = Sandbox)))]
async fn create_sandbox_v1(
    caller: Acting,
    credential: Credential,
    app: State<App>,
    headers: HeaderMap,
    new: Body<NewSandbox>,
) -> Result<Described> {
    create_sandbox(caller, credential, app, headers, new).await
}
