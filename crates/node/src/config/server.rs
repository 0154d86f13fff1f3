//! The `[server]` section: where the server listens, and the names by which it is reached.

use std::net::SocketAddr;
use std::path::PathBuf;

use dormouse_gateway::{Host, Ports};
use serde::Deserialize;

use super::values;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Server {
    #[serde(deserialize_with = "values::listen")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "values::origin")]
    pub public_url: Option<String>,
    #[serde(deserialize_with = "values::domain")]
    pub domain: Option<String>,
    #[serde(deserialize_with = "values::https_listen")]
    pub https_listen: Option<SocketAddr>,
    pub acme_directory: Option<String>,
    pub certificate: Option<PathBuf>,
    pub private_key: Option<PathBuf>,
    #[serde(deserialize_with = "values::contact")]
    pub push_contact: Option<String>,
    pub preview_domain: Option<PreviewDomain>,
    pub preview_ports: Option<Ports>,
}

/// A domain whose subdomains all lead to this server, so that each preview can have its own.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct PreviewDomain {
    /// The scheme of the proxy in front of the server, if the domain leads to one.
    pub scheme: Option<String>,
    /// The domain, followed by the proxy's port if one was given.
    pub name: String,
}

#[derive(Debug, thiserror::Error)]
#[error("write it as `previews.example.com`, or behind a proxy as `https://previews.example.com`")]
pub struct InvalidPreviewDomain;

impl TryFrom<String> for PreviewDomain {
    type Error = InvalidPreviewDomain;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().trim_end_matches('/');
        let (scheme, authority) = match text.split_once("://") {
            Some((scheme @ ("http" | "https"), authority)) => (Some(scheme), authority),
            Some(_) => return Err(InvalidPreviewDomain),
            None => (None, text),
        };
        let authority = authority.trim_start_matches("*.");
        let (host, port) = authority.split_once(':').unwrap_or((authority, ""));

        let host: Host = host.parse().map_err(|_| InvalidPreviewDomain)?;
        if host.address().is_some() {
            return Err(InvalidPreviewDomain);
        }
        let name = match port.parse::<u16>() {
            // Only a proxy has a port that is not the server's own.
            Ok(port) if scheme.is_some() => format!("{host}:{port}"),
            _ if port.is_empty() => host.to_string(),
            _ => return Err(InvalidPreviewDomain),
        };
        Ok(Self {
            scheme: scheme.map(str::to_owned),
            name,
        })
    }
}
