//! Reads single values of the configuration, and of the flags that stand for them.
//!
//! The functions that take a deserializer are for `#[serde(deserialize_with)]` on optional fields.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use dormouse_api::units;
use dormouse_gateway::Host;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::text_file::NO_BREAK_SPACE;

const YEAR_SECONDS: u64 = 365 * 24 * 3600;

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not an address to listen on; write it like `127.0.0.1:7420`")]
pub struct InvalidAddress(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is not a domain name; write it like `dormouse.example.com`, with no port or wildcard"
)]
pub struct InvalidDomain(String);

/// Parses `HOST:PORT`, where the host is an address or `localhost`. A bare port is on loopback.
pub fn parse_listen(text: &str) -> Result<SocketAddr, InvalidAddress> {
    let trimmed = text.trim();
    let port = trimmed
        .trim_start_matches("localhost")
        .trim_start_matches(':');
    if let Ok(port) = port.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    trimmed.parse().map_err(|_| InvalidAddress(text.to_owned()))
}

/// Parses an address as [`parse_listen`] does, except that a bare port is on every address.
pub fn parse_https_listen(text: &str) -> Result<SocketAddr, InvalidAddress> {
    match text.trim().trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok((Ipv6Addr::UNSPECIFIED, port).into()),
        Err(_) => parse_listen(text),
    }
}

/// Parses a domain name as people paste one: in any case, and perhaps with a scheme.
pub fn parse_domain(text: &str) -> Result<String, InvalidDomain> {
    let name = text
        .trim()
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_end_matches(['/', '.']);
    match url::Host::parse(name) {
        Ok(url::Host::Domain(name)) if is_plain_domain(&name) => Ok(name),
        _ => Err(InvalidDomain(text.to_owned())),
    }
}

fn is_plain_domain(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
    name.bytes().all(is_allowed) && name.contains('.') && name.parse::<Host>().is_ok()
}

pub fn listen<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(from)?;
    let address = parse_listen(&text).map_err(D::Error::custom)?;
    Ok(Some(address))
}

pub fn https_listen<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(from)?;
    let address = parse_https_listen(&text).map_err(D::Error::custom)?;
    Ok(Some(address))
}

pub fn domain<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(from)?;
    let domain = parse_domain(&text).map_err(D::Error::custom)?;
    Ok(Some(domain))
}

/// Reads an HTTP or HTTPS URL that has no path.
pub fn origin<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(from)?;
    match Url::parse(text.trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && url.path() == "/" => {
            Ok(Some(url.origin().ascii_serialization()))
        }
        _ => Err(D::Error::custom(
            "write it as `https://dormouse.example.com`, with no path",
        )),
    }
}

/// Reads an email address or a URL, as a `mailto:` or `https:` URL.
pub fn contact<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    match String::deserialize(from)?.trim() {
        url if url.starts_with("mailto:") || url.starts_with("https://") => Ok(Some(url.into())),
        address if address.contains('@') => Ok(Some(format!("mailto:{address}"))),
        _ => Err(D::Error::custom(
            "it must be an email address or an https:// URL",
        )),
    }
}

/// Reads a duration such as `"5m"`, or a number of seconds.
pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text.replace(NO_BREAK_SPACE, " "),
        toml::Value::Integer(seconds) => seconds.to_string(),
        other => {
            let kind = other.type_str();
            let message = format!("expected a duration such as \"5m\", not a {kind}");
            return Err(D::Error::custom(message));
        }
    };
    let duration = units::duration(&text).map_err(D::Error::custom)?;
    if !(1..=YEAR_SECONDS).contains(&duration.as_secs()) {
        return Err(D::Error::custom("it must be from a second to a year"));
    }
    Ok(Some(duration))
}

/// Reads a size such as `"2GiB"`, in MiB. Only zero may go without a unit.
pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let mebibytes = match toml::Value::deserialize(from)? {
        toml::Value::Integer(0) => 0,
        toml::Value::String(text) => units::mebibytes(&text).map_err(D::Error::custom)?,
        _ => {
            let message = "expected a size with its unit, such as \"2GiB\"";
            return Err(D::Error::custom(message));
        }
    };
    Ok(Some(mebibytes))
}

/// Reads the version of a release of Firecracker that the server can use.
pub fn firecracker_release<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(from)?;
    let version = text.trim().trim_start_matches('v');
    dormouse_vmm::Firecracker::check_release(version).map_err(D::Error::custom)?;
    Ok(Some(version.to_owned()))
}
