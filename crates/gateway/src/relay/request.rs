//! Decides whether one request may go upstream, and gives it its secrets.
//!
//! The order is: the head's own checks, the fence's routes, the policy, the fence's check of the
//! body, and only then the secrets.

use bytes::Bytes;
use dormouse_redact::Matcher;
use hyper::Method;
use hyper::header::{HeaderMap, HeaderName, HeaderValue, UPGRADE};
use hyper::http::request::Parts;

use super::fenced::{self, Rejection};
use super::heads::{self, AllowedUpgrades, Upgrade};
use super::server::GuestBody;
use super::{Transport, scrub_head};
use crate::connection::Connection;
use crate::policy::Access;
use crate::refusal::Refusal;
use crate::{EgressConfig, Fence, Host, secrets};

/// What is known of a request that may be sent.
pub struct PreparedRequest {
    /// The body, if a fence has had to read it. Otherwise this is empty.
    pub checked_body: Bytes,
    /// The names of the secrets that the request carries.
    pub used_secrets: Vec<String>,
    pub reply_rules: ReplyRules,
}

/// How the request's reply is to be treated.
pub struct ReplyRules {
    /// The secrets that the reply must not show.
    pub echoes: Matcher,
    /// The protocol that the server may switch to.
    pub upgrade: Option<Upgrade>,
    /// Whether the guest has asked for gzip, and may be sent the body inflated.
    pub accepts_gzip: bool,
    pub is_fenced: bool,
}

pub async fn prepare(
    connection: &Connection,
    transport: Transport,
    head: &mut Parts,
    body: &mut GuestBody,
) -> Result<PreparedRequest, Rejection> {
    let host = &connection.host;
    let gets_secrets = transport == Transport::Tls;
    let methods = heads::check(head, host)?;
    let config = connection.egress_config().await?;
    let mut echoes = echoes_from(host, &config);
    set_policy_headers(&mut head.headers, host, &config, transport);

    // The fence comes before the policy, since no rule that the owner could be asked for would
    // open it.
    let fence = if gets_secrets {
        find_fence(connection, &config, head)
    } else {
        None
    };
    let body_check = match fence {
        Some(fence) => fenced::check_head(connection, fence, head)?,
        None => None,
    };
    let access = check_policy(connection, &config, methods, head.uri.path()).await?;
    connection.use_one_time_rules(&config);

    if fence.is_some() {
        head.headers.remove(UPGRADE);
    }
    let allowed_upgrades = if echoes.is_empty() && access == Access::Whole {
        AllowedUpgrades::Any
    } else {
        AllowedUpgrades::OnlyWebSocket
    };
    let upgrade = heads::prepare_request(head, allowed_upgrades);

    let mut checked_body = Bytes::new();
    if let (Some(fence), Some(check)) = (fence, body_check) {
        let headers = &mut head.headers;
        checked_body = fenced::check_body(connection, &config, fence, check, headers, body).await?;
    }

    let mut used_secrets = Vec::new();
    if gets_secrets {
        used_secrets = swap_secrets(head, host, &config, fence, &mut echoes)?;
    }
    let mut accepts_gzip = false;
    if !echoes.is_empty() {
        accepts_gzip = scrub_head::ask_for_readable_reply(&mut head.headers);
    }

    let reply_rules = ReplyRules {
        echoes,
        upgrade,
        accepts_gzip,
        is_fenced: fence.is_some(),
    };
    Ok(PreparedRequest {
        checked_body,
        used_secrets,
        reply_rules,
    })
}

/// A host may repeat what an earlier request gave it, so this is all of its secrets, used or not.
fn echoes_from(host: &Host, config: &EgressConfig) -> Matcher {
    let mut echoes = Matcher::default();
    for active in config.secrets_for(host) {
        echoes.include(&active.echoes);
    }
    echoes
}

fn set_policy_headers(
    headers: &mut HeaderMap,
    host: &Host,
    config: &EgressConfig,
    transport: Transport,
) {
    for (name, value) in config.policy.headers_for(host) {
        // A placeholder that will not be swapped would only mislead the server.
        if transport != Transport::Tls && has_placeholder(value, host, config) {
            continue;
        }
        if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse::<HeaderValue>()) {
            headers.insert(name, value);
        }
    }
}

fn has_placeholder(text: &str, host: &Host, config: &EgressConfig) -> bool {
    config
        .secrets_for(host)
        .any(|active| text.contains(&active.secret.placeholder))
}

/// The fence that the request must pass, if there is one.
fn find_fence<'a>(
    connection: &'a Connection,
    config: &'a EgressConfig,
    head: &Parts,
) -> Option<&'a Fence> {
    let host = &connection.host;
    let port = connection.port;
    for active in config.secrets_for(host) {
        let Some(fence) = &active.secret.fence else {
            continue;
        };
        if active.secret.authenticates(&head.headers) {
            return Some(fence);
        }
        // Paths that are open only for the fence's sake must be no way out with another token.
        if fence.covers(host, port, head.uri.path())
            && config
                .policy
                .check_request(host, port, &head.method, "/")
                .is_err()
        {
            return Some(fence);
        }
    }
    None
}

/// The policy must allow every one of the `methods` that a server might take the request to have.
async fn check_policy(
    connection: &Connection,
    config: &EgressConfig,
    methods: Vec<Method>,
    path: &str,
) -> Result<Access, Refusal> {
    let mut access = Access::ByRequest;
    for method in methods {
        let decision =
            config
                .policy
                .check_request(&connection.host, connection.port, &method, path);
        access = connection.enforce(decision).await?;
    }
    Ok(access)
}

/// Swaps in the host's secrets, except those with another fence than the one that was passed.
fn swap_secrets(
    head: &mut Parts,
    host: &Host,
    config: &EgressConfig,
    passed_fence: Option<&Fence>,
    echoes: &mut Matcher,
) -> Result<Vec<String>, Refusal> {
    let usable = config
        .secrets_for(host)
        .map(|active| &active.secret)
        .filter(|secret| secret.fence.is_none() || secret.fence.as_ref() == passed_fence);
    secrets::swap(head, usable, echoes)
}
