//! The operator's map: where a host that guests name really is.

use std::str::FromStr;

use hyper::Uri;

use crate::{Error, Host, quoted};

/// A key of the map: a host, on one port or on all.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Mapped {
    pub(super) host: Host,
    pub(super) port: Option<u16>,
}

#[derive(Debug, Clone)]
pub struct Upstream {
    pub(super) kind: Kind,
    pub(super) host: Host,
    /// With none, the guest's.
    pub(super) port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Requests go there in the clear, on loopback.
    Http,
    /// Requests go there over TLS, verified against the upstream's own name.
    Https,
    /// Only the address differs. TLS is verified against the name that the guest used.
    Tcp,
}

impl FromStr for Mapped {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let with_port = text
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host.parse().ok()?, port.parse().ok()?)));
        match (text.parse(), with_port) {
            (Err(_), Some((host, port))) => Ok(Self {
                host,
                port: Some(port),
            }),
            (host, _) => Ok(Self {
                host: host?,
                port: None,
            }),
        }
    }
}

impl FromStr for Upstream {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || {
            Error::Invalid("it is not of the form http://, https:// or tcp://HOST[:PORT]".into())
        };
        let uri = text.parse::<Uri>().map_err(|_| malformed())?;
        let (kind, usual) = match uri.scheme_str() {
            _ if text.contains('@') || uri.path_and_query().is_some_and(|path| path != "/") => {
                return Err(malformed());
            }
            Some("http") => (Kind::Http, Some(80)),
            Some("https") => (Kind::Https, Some(443)),
            Some("tcp") => (Kind::Tcp, None),
            _ => return Err(malformed()),
        };
        let host = uri.host().unwrap_or_default();
        if uri.port_u16().is_none() && uri.authority().is_some_and(|authority| authority != host) {
            return Err(malformed());
        }
        let host: Host = host.parse()?;
        let loopback = host.as_str() == "localhost"
            || host.address().is_some_and(|address| address.is_loopback());
        if kind == Kind::Http && !loopback {
            let why = "would carry secrets in the clear: plain HTTP may go only to loopback";
            return Err(Error::Invalid(format!("{} {why}", quoted(text))));
        }
        Ok(Self {
            kind,
            host,
            port: uri.port_u16().or(usual),
        })
    }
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
