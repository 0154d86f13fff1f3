//! Chooses the origin of a link to a preview. This module does no I/O.

use axum::http::uri::Authority;
use dormouse_base::SandboxId;
use dormouse_node::config::PreviewDomain;

use crate::https::Https;

/// The hosts for which `*.localhost` leads to the same server.
const LOOPBACK_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

/// What is known of the ways by which one caller can reach the server.
pub struct Origins<'a> {
    pub preview_domain: Option<&'a PreviewDomain>,
    pub https: Option<&'a Https>,
    /// The `Host` of the caller's request, which is the one name that is known to work for them.
    pub server: Authority,
    /// Whether the caller's request came over the server's own TLS.
    pub is_secure: bool,
}

impl Origins<'_> {
    /// The origin whose host names the sandbox and its port, if such a name would work.
    pub fn by_name(&self, sandbox: &SandboxId, port: u16) -> Option<String> {
        let label = format!("{port}-{sandbox}");
        let server_port = match self.server.port() {
            Some(server_port) => format!(":{server_port}"),
            None => String::new(),
        };

        let Some(domain) = self.preview_domain else {
            if self.is_secure || !LOOPBACK_HOSTS.contains(&self.server.host()) {
                return None;
            }
            return Some(format!("http://{label}.localhost{server_port}"));
        };
        let name = &domain.name;

        // A domain with a scheme leads to a proxy in front of the server, and has its own port.
        if let Some(scheme) = &domain.scheme {
            return Some(format!("{scheme}://{label}.{name}"));
        }
        if !self.is_secure {
            return Some(format!("http://{label}.{name}{server_port}"));
        }
        // Only the operator's own certificate can have a wildcard.
        if self.https?.uses_acme() {
            return None;
        }
        Some(format!("https://{label}.{name}{server_port}"))
    }

    /// The origin of a preview that has a port of its own on the host.
    pub fn by_host_port(&self, host_port: u16) -> String {
        match self.https {
            Some(https) => format!("https://{}:{host_port}", https.domain),
            None => format!("http://{}:{host_port}", self.server.host()),
        }
    }
}
