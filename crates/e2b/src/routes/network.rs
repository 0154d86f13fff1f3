//! Translates between a sandbox's policy and E2B's network settings.
//!
//! At E2B what is allowed beats what is denied, and all else is open.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use dormouse_api::sandbox::{self as api, ALL_TRAFFIC, Network, NetworkUpdate, Transform};
use dormouse_base::UserId;
use dormouse_http_common::auth::OwnSandbox;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::{Node, policies, policy_changes};
use dormouse_sandbox::{HeaderRule, HostPattern, Policy, Sandbox};
use utoipa_axum::router::OpenApiRouter;

use crate::quirks::{Quirks, refuse_unknown_keys};

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new().routes(routes!(set_network))
}

/// Replaces a sandbox's allowed hosts, denied hosts and header rules, in E2B's form.
///
/// The rest of the sandbox's policy does not change.
#[utoipa::path(
    put,
    path = "/sandboxes/{id}/network",
    params(("id" = String, Path)),
    request_body = NetworkUpdate,
    responses((status = 204, description = "Changed"))
)]
async fn set_network(
    OwnSandbox(sandbox): OwnSandbox,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(settings): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    let given = parse_policy(&node, &sandbox.owner, &settings, quirks).await?;
    policy_changes::replace_hosts_and_headers(&sandbox, given).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Turns E2B's network settings into a policy.
pub async fn parse_policy(
    node: &Node,
    owner: &UserId,
    settings: &NetworkUpdate,
    quirks: Quirks,
) -> Result<Policy> {
    refuse_unknown_keys("network.", &settings.others)?;
    let allow = policies::rules(node, &settings.allow_out)?;
    let deny = policies::rules(node, &settings.deny_out)?;
    let headers = parse_header_rules(&settings.rules)?;
    node.secrets.check_header_rules(owner, &headers).await?;

    let denies_all = policies::texts(&deny).contains(&ALL_TRAFFIC.to_owned());
    if denies_all || settings.allow_internet_access == Some(false) {
        return Ok(Policy {
            allow,
            headers,
            ..Policy::default()
        });
    }

    // The internet is open, so `allowOut` can only make exceptions to `denyOut`.
    if quirks.strict_allow_list && deny.is_empty() {
        refuse_host_names(&settings.allow_out)?;
    }
    let exceptions = if quirks.strict_allow_list || !deny.is_empty() {
        policies::hosts(node, &settings.allow_out)?
    } else {
        Vec::new()
    };
    Ok(Policy {
        deny,
        exceptions,
        headers,
        ..Policy::open()
    })
}

/// Refuses a host's name in `allowOut` while nothing is denied, since it would restrict nothing.
fn refuse_host_names(allow_out: &[String]) -> Result<()> {
    match allow_out.iter().find(|entry| is_host_name(entry)) {
        Some(name) => Err(Error::invalid(format!(
            "`allowOut` has `{name}`, but all else is open too; \
             put `{ALL_TRAFFIC}` in `denyOut` to close that"
        ))),
        None => Ok(()),
    }
}

/// Whether an entry names a host, rather than an address, a range of addresses or everything.
fn is_host_name(entry: &str) -> bool {
    let before_slash = entry.split('/').next().unwrap_or_default();
    entry != "*" && before_slash.parse::<IpAddr>().is_err()
}

fn parse_header_rules(given: &api::HeaderRules) -> Result<Vec<HeaderRule>> {
    let mut parsed = Vec::new();
    for (host, rules) in &given.0 {
        let hosts: HostPattern = host.parse().map_err(Error::invalid)?;
        if hosts == HostPattern::Any {
            return Err(Error::invalid(
                "a rule for `*` would hand its headers to anyone",
            ));
        }
        let headers = rules.iter().flat_map(|rule| rule.transform.headers.clone());
        parsed.push(HeaderRule {
            hosts,
            set: headers.collect(),
        });
    }
    Ok(parsed)
}

/// Describes a sandbox's policy and ports as E2B's network settings.
pub fn describe_network(sandbox: &Sandbox) -> Network {
    let policy = sandbox.policy();
    let is_open = policy.allow == Policy::open().allow;
    let (allow_out, deny_out) = if is_open {
        (
            policies::texts(&policy.exceptions),
            policies::texts(&policy.deny),
        )
    } else {
        (policies::texts(&policy.allow), vec![ALL_TRAFFIC.into()])
    };

    Network {
        allow_out,
        deny_out,
        rules: describe_header_rules(policy.headers),
        allow_public_traffic: Some(sandbox.spec.public),
        mask_request_host: sandbox.spec.request_host.clone(),
        ..Network::default()
    }
}

fn describe_header_rules(rules: Vec<HeaderRule>) -> api::HeaderRules {
    let by_host = rules.into_iter().map(|rule| {
        let transform = Transform { headers: rule.set };
        (rule.hosts.to_string(), vec![api::HeaderRule { transform }])
    });
    api::HeaderRules(by_host.collect())
}
