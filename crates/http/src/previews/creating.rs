//! Makes a new preview: chooses its origin, and issues a link unless the sandbox is public.

use std::sync::Arc;
use std::time::Duration;

use dormouse_api::network::Preview;
use dormouse_api::units::timestamp;
use dormouse_http_common::error::{Error, Result};
use dormouse_node::credentials::Credential;
use dormouse_sandbox::Sandbox;

use super::access::TOKEN_PARAMETER;
use super::links::Links;
use super::listeners::Listeners;
use super::origins::Origins;

pub struct PreviewOptions<'a> {
    /// The port in the sandbox.
    pub port: u16,
    /// Whether the preview gets a port on the host, rather than a host name. If this is not set, it
    /// gets a name where one would work.
    pub own_port: Option<bool>,
    /// How long the link's token works.
    pub lifetime: Duration,
    pub origins: Origins<'a>,
}

/// Makes a preview of a sandbox's port. Its link stops working when `issuer` is revoked.
pub async fn create(
    listeners: &Listeners,
    links: &Links,
    issuer: &Credential,
    sandbox: &Arc<Sandbox>,
    options: &PreviewOptions<'_>,
) -> Result<Preview> {
    let origin = open_origin(listeners, sandbox, options).await?;
    if sandbox.spec.public {
        return Ok(Preview {
            id: None,
            url: format!("{origin}/"),
            token: None,
            expires_at: None,
        });
    }

    let (link, token) = links
        .create(issuer, sandbox, options.port, options.lifetime)
        .await?;
    Ok(Preview {
        id: Some(link.id.into()),
        url: format!("{origin}/?{TOKEN_PARAMETER}={token}"),
        token: Some(token),
        expires_at: Some(timestamp(link.expires_at)),
    })
}

/// Returns the origin of a new preview. That is a host name if one would work, unless the caller
/// asks for a port. Otherwise a port is opened on the host.
async fn open_origin(
    listeners: &Listeners,
    sandbox: &Arc<Sandbox>,
    options: &PreviewOptions<'_>,
) -> Result<String> {
    let origins = &options.origins;
    let insists_on_port = options.own_port == Some(true);
    let insists_on_name = options.own_port == Some(false);

    if !insists_on_port && let Some(origin) = origins.by_name(&sandbox.id, options.port) {
        return Ok(origin);
    }
    if insists_on_name {
        let message = "this server has no `server.preview_domain` to name previews by";
        return Err(Error::invalid(message));
    }
    let host_port = listeners.open(sandbox, options.port).await?;
    Ok(origins.by_host_port(host_port))
}
