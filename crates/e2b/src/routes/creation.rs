//! The routes that create a sandbox. They turn E2B's body into the options of `node::creating`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use dormouse_api::sandbox::{Map, Network, NetworkUpdate, NewSandbox, NewSandboxExtras, Sandbox};
use dormouse_base::{EndUserId, UserId};
use dormouse_http_common::auth::{ActingUser, Authenticated};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{Body, header};
use dormouse_http_common::routes;
use dormouse_node::creating::{self, Egress, MemoryOptions, Options, PortAccess, Source};
use dormouse_node::end_users::check_end_user;
use dormouse_node::{Node, policies};
use dormouse_sandbox::{END_USER, Policy, Sizes};
use utoipa_axum::router::OpenApiRouter;

use super::lifetimes::lifetime_of_new;
use super::network::parse_policy;
use super::sandboxes::describe_with_tokens;
use crate::names::snapshot_name;
use crate::quirks::{Quirks, refuse_unknown_keys};

/// The key in metadata that asks for a memory. Metadata is all that E2B's SDKs can add to a create.
const MEMORY_KEY: &str = "dormouse.memory";
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 256;
const MAX_HOST_BYTES: usize = 255;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox))
        .routes(routes!(create_sandbox_v1))
}

/// Creates a running sandbox from a template or a snapshot.
///
/// A built-in template is built at its first use. Repeating a request with the same
/// `Idempotency-Key` returns the same sandbox, for as long as that sandbox exists.
#[utoipa::path(
    post,
    path = "/v2/sandboxes",
    request_body = NewSandbox,
    responses(
        (status = 201, body = Sandbox),
        (
            status = 503,
            description = "The host is short of RAM; `Retry-After` says when to try again"
        ),
    )
)]
async fn create_sandbox(
    ActingUser { user, end_user }: ActingUser,
    Authenticated(credential): Authenticated,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    headers: HeaderMap,
    Body(mut new): Body<NewSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    quirks.check_unknown_keys(&new.others)?;
    let end_user = resolve_end_user(new.metadata.get_or_insert_default(), end_user)?;
    let key = idempotency_key(&headers)?;

    let options = parse_options(&node, &user.id, new, quirks);
    let sandbox = match key {
        Some(key) => {
            creating::create_once(&node, &user.id, end_user.as_ref(), key, options).await?
        }
        None => creating::create(&node, &user.id, options.await?).await?,
    };

    let described = describe_with_tokens(&node, &credential, &sandbox);
    Ok((StatusCode::CREATED, Json(described)))
}

/// Creates a running sandbox, exactly as `POST /v2/sandboxes` does.
#[utoipa::path(
    post,
    path = "/sandboxes",
    request_body = NewSandbox,
    responses((status = 201, body = Sandbox))
)]
async fn create_sandbox_v1(
    acting: ActingUser,
    credential: Authenticated,
    node: State<Arc<Node>>,
    quirks: Quirks,
    headers: HeaderMap,
    new: Body<NewSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    create_sandbox(acting, credential, node, quirks, headers, new).await
}

/// Returns the end user that the header or the metadata names, and leaves it in the metadata.
fn resolve_end_user(
    metadata: &mut Map,
    from_header: Option<EndUserId>,
) -> Result<Option<EndUserId>> {
    if let Some(id) = from_header {
        let in_metadata = metadata.entry(END_USER.into()).or_insert(id.to_string());
        if in_metadata.as_str() != id.as_str() {
            return Err(Error::invalid(
                "`Dormouse-User` and `dormouse.user` name different end users",
            ));
        }
    }
    match metadata.get(END_USER) {
        Some(id) => Ok(Some(check_end_user(id)?)),
        None => Ok(None),
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>> {
    let key = header(headers, "idempotency-key");
    if key.is_some_and(|key| key.len() > MAX_IDEMPOTENCY_KEY_BYTES) {
        return Err(Error::invalid(format!(
            "`Idempotency-Key` may be {MAX_IDEMPOTENCY_KEY_BYTES} bytes at most"
        )));
    }
    Ok(key)
}

async fn parse_options(
    node: &Node,
    owner: &UserId,
    new: NewSandbox,
    quirks: Quirks,
) -> Result<Options> {
    let egress = match requested_policy(node, owner, &new, quirks).await? {
        None => Egress::Inherited,
        Some(policy) if quirks.always_asks_for_internet && policy == Policy::open() => {
            Egress::OpenIfPossible
        }
        Some(policy) => Egress::Exactly(policy),
    };
    let lifetime = lifetime_of_new(node, &new, quirks)?;

    let network = new.network.unwrap_or_default();
    let ports = parse_port_access(&network, quirks)?;
    let request_host = parse_request_host(network.mask_request_host)?;

    let extras = new.dormouse;
    let metadata = new.metadata.unwrap_or_default();
    let memory = parse_memory(&metadata, &extras)?;

    let template = new.template.as_deref().unwrap_or(dormouse_templates::BASE);
    let source = Source {
        snapshot: snapshot_name(template).to_owned(),
        template: template.to_owned(),
    };
    let sizes = Sizes {
        cpus: new.cpu_count,
        ram_mib: new.ram_mib,
        disk_mib: extras.disk_mib,
        idle_ms: extras
            .idle_seconds
            .map(|seconds| seconds.saturating_mul(1000)),
    };

    Ok(Options {
        name: extras.name,
        source,
        sizes,
        env: new.env_vars.unwrap_or_default(),
        metadata,
        secrets: extras.secrets,
        tools: extras.tools,
        memory,
        egress,
        ports,
        request_host,
        lifetime,
        throwaway: extras.throwaway,
    })
}

/// The policy that the request gives, in our form or in E2B's, or `None` if it gives neither.
async fn requested_policy(
    node: &Node,
    owner: &UserId,
    new: &NewSandbox,
    quirks: Quirks,
) -> Result<Option<Policy>> {
    let network = new.network.clone().unwrap_or_default();
    refuse_unknown_keys("network.", &network.others)?;

    let settings = NetworkUpdate {
        allow_out: network.allow_out,
        deny_out: network.deny_out,
        rules: network.rules,
        others: network.others,
        allow_internet_access: new.allow_internet_access,
    };
    let has_e2b_settings = !settings.allow_out.is_empty()
        || !settings.deny_out.is_empty()
        || !settings.rules.0.is_empty()
        || settings.allow_internet_access.is_some();

    match &new.dormouse.policy {
        Some(_) if has_e2b_settings => Err(Error::invalid(
            "give either `dormouse.policy` or E2B's network settings, not both",
        )),
        Some(policy) => Ok(Some(policies::read(node, policy)?)),
        None if has_e2b_settings => Ok(Some(parse_policy(node, owner, &settings, quirks).await?)),
        None => Ok(None),
    }
}

fn parse_port_access(network: &Network, quirks: Quirks) -> Result<PortAccess> {
    if network.expose_localhost_ports == Some(false) {
        return Err(Error::unsupported("network.exposeLocalhostPorts: false"));
    }
    Ok(match network.allow_public_traffic {
        Some(true) => PortAccess::Public,
        None if quirks.public_by_default => PortAccess::PublicUnlessOffline,
        Some(false) | None => PortAccess::Private,
    })
}

fn parse_request_host(given: Option<String>) -> Result<Option<String>> {
    let host = given.unwrap_or_default();
    if host.is_empty() {
        return Ok(None);
    }
    if host.len() > MAX_HOST_BYTES || HeaderValue::from_str(&host).is_err() {
        return Err(Error::invalid(
            "`network.maskRequestHost` must be a host's name, with or without a port",
        ));
    }
    Ok(Some(host))
}

/// Reads the request for a memory. What the metadata says overrides the `dormouse` fields.
fn parse_memory(metadata: &Map, extras: &NewSandboxExtras) -> Result<MemoryOptions> {
    match metadata.get(MEMORY_KEY).map(String::as_str) {
        None => {
            let is_requested = extras.memory || extras.memory_credentials;
            Ok(MemoryOptions {
                enabled: is_requested.then_some(true),
                credentials: extras.memory_credentials,
                required: is_requested,
            })
        }
        Some(value @ ("true" | "credentials")) => Ok(MemoryOptions {
            enabled: Some(true),
            credentials: value == "credentials",
            required: true,
        }),
        Some("false") => Ok(MemoryOptions {
            enabled: Some(false),
            credentials: false,
            required: false,
        }),
        Some(_) => Err(Error::invalid(format!(
            "`{MEMORY_KEY}` must be `true`, `false` or `credentials`"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn false_in_the_metadata_overrides_the_fields() {
        let metadata = Map::from([(MEMORY_KEY.to_owned(), "false".to_owned())]);
        let extras = NewSandboxExtras {
            memory: true,
            memory_credentials: true,
            ..NewSandboxExtras::default()
        };
        let no_memory = MemoryOptions {
            enabled: Some(false),
            credentials: false,
            required: false,
        };
        assert_eq!(parse_memory(&metadata, &extras).unwrap(), no_memory);
    }
}
