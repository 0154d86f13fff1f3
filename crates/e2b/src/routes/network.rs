//! A sandbox's policy in E2B's words.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::sandbox::{self as api, ALL_TRAFFIC, Network, NetworkUpdate, Transform};
use dormouse_sandbox::{HeaderRule, HostPattern, Policy, Sandbox};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::policy::{hosts, rules, texts};
use crate::auth::OwnSandbox;
use crate::error::{Error, Result};
use crate::extract::Body;
use crate::{App, e2b};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(set_network))
}

/// As at E2B, what is allowed beats what is denied, and all else is open.
pub async fn read(app: &App, owner: &str, given: &NetworkUpdate, by_sdk: bool) -> Result<Policy> {
    e2b::refuse("network.", &given.others)?;
    let (allow, deny) = (rules(app, &given.allow_out)?, rules(app, &given.deny_out)?);
    let headers = header_rules(app, owner, &given.rules).await?;
    if given.allow_internet_access == Some(false)
        || texts(&deny).iter().any(|range| range == ALL_TRAFFIC)
    {
        return Ok(Policy {
            allow,
            headers,
            ..Policy::default()
        });
    }
    let is_name = |host: &&String| {
        host.split('/')
            .next()
            .unwrap_or_default()
            .parse::<std::net::IpAddr>()
            .is_err()
            && *host != "*"
    };
    if let Some(name) = given
        .allow_out
        .iter()
        .find(is_name)
        .filter(|_| by_sdk && deny.is_empty())
    {
        let why = format!(
            "`allowOut` has `{name}`, but all else is open too; put `{ALL_TRAFFIC}` in `denyOut` to close that"
        );
        return Err(Error::invalid(why));
    }
    let exceptions = if deny.is_empty() && !by_sdk {
        Vec::new()
    } else {
        hosts(app, &given.allow_out)?
    };
    Ok(Policy {
        deny,
        exceptions,
        headers,
        ..Policy::open()
    })
}

async fn header_rules(app: &App, owner: &str, given: &api::HeaderRules) -> Result<Vec<HeaderRule>> {
    let mut read = Vec::new();
    for (host, rules) in &given.0 {
        let hosts: HostPattern = host.parse().map_err(Error::invalid)?;
        if hosts == HostPattern::Any {
            return Err(Error::invalid(
                "a rule for `*` would hand its headers to anyone",
            ));
        }
        read.push(HeaderRule {
            hosts,
            set: rules
                .iter()
                .flat_map(|rule| rule.transform.headers.clone())
                .collect(),
        });
    }
    app.secrets.check_header_rules(&owner.into(), &read).await?;
    Ok(read)
}

pub fn describe(sandbox: &Sandbox) -> Network {
    let Policy {
        allow,
        deny,
        exceptions,
        headers,
        ..
    } = sandbox.policy();
    let (allow_out, deny_out) = match allow == Policy::open().allow {
        true => (texts(&exceptions), texts(&deny)),
        false => (texts(&allow), vec![ALL_TRAFFIC.into()]),
    };
    let rule = |rule: HeaderRule| {
        (
            rule.hosts.to_string(),
            vec![api::HeaderRule {
                transform: Transform { headers: rule.set },
            }],
        )
    };
    Network {
        allow_out,
        deny_out,
        rules: api::HeaderRules(headers.into_iter().map(rule).collect()),
        allow_public_traffic: Some(sandbox.spec.public),
        mask_request_host: sandbox.spec.request_host.clone(),
        ..Network::default()
    }
}

/// E2B's way to replace what is allowed and denied, and the header rules. The rest of the policy stays.
#[utoipa::path(put, path = "/sandboxes/{id}/network", params(("id" = String, Path)), request_body = NetworkUpdate,
    responses((status = 204, description = "Changed")))]
async fn set_network(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    headers: HeaderMap,
    Body(given): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    let Policy {
        allow,
        deny,
        exceptions,
        headers,
        ..
    } = read(&app, &sandbox.owner, &given, e2b::is_sdk(&headers)).await?;
    let mut draft = sandbox.draft_policy().await;
    draft.policy = Policy {
        allow,
        deny,
        exceptions,
        headers,
        ..sandbox.policy()
    };
    Ok(draft.save().await.map(|_| StatusCode::NO_CONTENT)?)
}
