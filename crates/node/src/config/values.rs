//! Reads single values of the configuration, and of the flags that stand for them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use dormouse_api::units;
use dormouse_gateway::Host;
use serde::{Deserialize, Deserializer};

/// `HOST:PORT`, where the host is an address or `localhost`; or just a port, on loopback.
pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let port = text
        .trim()
        .trim_start_matches("localhost")
        .trim_start_matches(':');
    let parsed = port
        .parse::<u16>()
        .map(|port| (Ipv4Addr::LOCALHOST, port).into())
        .or_else(|_| text.trim().parse());
    parsed.map_err(|_| {
        format!("`{text}` is not an address to listen on; write it like `127.0.0.1:7420`")
    })
}

pub fn listen<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    parse_listen(&String::deserialize(deserializer)?)
        .map(Some)
        .map_err(serde::de::Error::custom)
}

/// The same, but that a bare port is on every address.
pub fn parse_https_listen(text: &str) -> Result<SocketAddr, String> {
    let port = text.trim().trim_start_matches(':').parse::<u16>();
    port.map(|port| (Ipv6Addr::UNSPECIFIED, port).into())
        .or_else(|_| parse_listen(text))
}

pub fn https_listen<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SocketAddr>, D::Error> {
    parse_https_listen(&String::deserialize(deserializer)?)
        .map(Some)
        .map_err(serde::de::Error::custom)
}

/// As people paste it: in any case, and perhaps with a scheme.
pub fn parse_domain(text: &str) -> Result<String, String> {
    let name = text
        .trim()
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_end_matches(['/', '.']);
    let is_plain = |name: &str| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
    };
    match url::Host::parse(name) {
        Ok(url::Host::Domain(name))
            if is_plain(&name) && name.contains('.') && name.parse::<Host>().is_ok() =>
        {
            Ok(name)
        }
        _ => Err(format!(
            "`{text}` is not a domain name; write it like `dormouse.example.com`, with no port or wildcard"
        )),
    }
}

pub fn domain<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    parse_domain(&String::deserialize(deserializer)?)
        .map(Some)
        .map_err(serde::de::Error::custom)
}

pub fn origin<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let url = url::Url::parse(&String::deserialize(deserializer)?).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.path() == "/");
    let invalid =
        || serde::de::Error::custom("write it as `https://dormouse.example.com`, with no path");
    url.map(|url| Some(url.origin().ascii_serialization()))
        .ok_or_else(invalid)
}

pub fn contact<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match String::deserialize(deserializer)?.trim() {
        url if url.starts_with("mailto:") || url.starts_with("https://") => Ok(Some(url.into())),
        address if address.contains('@') => Ok(Some(format!("mailto:{address}"))),
        _ => Err(serde::de::Error::custom(
            "it must be an email address or an https:// URL",
        )),
    }
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(seconds) => seconds.to_string(),
        other => {
            return Err(serde::de::Error::custom(format!(
                "expected a duration such as \"5m\", not a {}",
                other.type_str()
            )));
        }
    };
    match units::duration(&text).map_err(serde::de::Error::custom)? {
        duration if (1..=365 * 24 * 3600).contains(&duration.as_secs()) => Ok(Some(duration)),
        _ => Err(serde::de::Error::custom(
            "it must be from a second to a year",
        )),
    }
}

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Integer(0) => Ok(Some(0)),
        toml::Value::String(text) => units::mebibytes(&text)
            .map(Some)
            .map_err(serde::de::Error::custom),
        _ => Err(serde::de::Error::custom(
            "expected a size with its unit, such as \"2GiB\"",
        )),
    }
}

pub fn firecracker_release<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(from)?;
    let version = text.trim().trim_start_matches('v');
    dormouse_vmm::Firecracker::check_release(version).map_err(serde::de::Error::custom)?;
    Ok(Some(version.to_owned()))
}
