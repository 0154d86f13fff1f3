//! The operator's map: where a host that guests name really is.

use std::str::FromStr;

use dormouse_base::text::quoted;
use hyper::Uri;

use crate::{Error, Host};

/// A key of the map: a host, on one port or on all.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct UpstreamKey {
    pub(super) host: Host,
    pub(super) port: Option<u16>,
}

/// A value of the map: where connections go instead.
#[derive(Debug, Clone)]
pub struct Upstream {
    pub(super) scheme: Scheme,
    pub(super) host: Host,
    /// With no port, the one that the guest asked for is used.
    pub(super) port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    /// Requests go there in the clear, on loopback.
    Http,
    /// Requests go there over TLS, verified against the upstream's own name.
    Https,
    /// Only the address differs. TLS is verified against the name that the guest used.
    Tcp,
}

impl FromStr for UpstreamKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // An IPv6 address has colons too, so the whole text is tried as a host first.
        let not_a_host = match text.parse::<Host>() {
            Ok(host) => return Ok(Self { host, port: None }),
            Err(error) => error,
        };
        if let Some((host, port)) = text.rsplit_once(':')
            && let Ok(host) = host.parse::<Host>()
            && let Ok(port) = port.parse::<u16>()
        {
            return Ok(Self {
                host,
                port: Some(port),
            });
        }
        Err(not_a_host)
    }
}

impl FromStr for Upstream {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let uri = text.parse::<Uri>().map_err(|_| malformed())?;
        let (scheme, default_port) = match uri.scheme_str() {
            Some("http") => (Scheme::Http, Some(80)),
            Some("https") => (Scheme::Https, Some(443)),
            Some("tcp") => (Scheme::Tcp, None),
            _ => return Err(malformed()),
        };

        let host = uri.host().unwrap_or_default();
        let has_path = uri.path_and_query().is_some_and(|path| path != "/");
        let has_bad_port =
            uri.port_u16().is_none() && uri.authority().is_some_and(|authority| authority != host);
        if text.contains('@') || has_path || has_bad_port {
            return Err(malformed());
        }

        let host: Host = host.parse()?;
        if scheme == Scheme::Http && !is_loopback(&host) {
            return Err(Error::Invalid(format!(
                "{} would carry secrets in the clear: plain HTTP may go only to loopback",
                quoted(text)
            )));
        }
        let port = uri.port_u16().or(default_port);
        Ok(Self { scheme, host, port })
    }
}

fn malformed() -> Error {
    Error::Invalid("it is not of the form http://, https:// or tcp://HOST[:PORT]".into())
}

fn is_loopback(host: &Host) -> bool {
    host.as_str() == "localhost" || host.address().is_some_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_may_be_mapped_only_to_loopback() {
        for good in [
            "http://127.0.0.1:4000",
            "http://localhost:1/",
            "http://[::1]:2",
            "https://a.corp",
            "tcp://10.0.0.1",
        ] {
            assert!(good.parse::<Upstream>().is_ok(), "{good}");
        }
        for bad in [
            "http://10.0.0.1",
            "127.0.0.1:4000",
            "https://a.corp/v1",
            "ftp://localhost",
            "tcp://a.corp:99999",
        ] {
            assert!(bad.parse::<Upstream>().is_err(), "{bad}");
        }
    }
}
