//! The `[gateway]` section: how guests' connections leave the host.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use dormouse_gateway::{Groups, Limits, Proxy, Routes, Rule, Settings, SystemNetwork};
use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use serde::Deserialize;

use super::text_file;

const MAX_RATE: u32 = 1_000_000;
const DNS_PORT: u16 = 53;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Gateway {
    pub(super) extra_ca: Vec<PathBuf>,
    mapped_only: bool,
    hosts: BTreeMap<String, String>,
    groups: BTreeMap<String, Vec<String>>,
    allow_private: Vec<String>,
    exempt: Vec<String>,
    proxy: Option<String>,
    proxy_resolves: bool,
    no_proxy: Vec<String>,
    name_servers: Vec<String>,
    connections: Option<u32>,
    rate: Option<u32>,
}

/// What a gateway is made from, once the section has been checked.
pub struct GatewaySetup {
    pub settings: Settings,
    pub network: SystemNetwork,
}

#[derive(Debug, thiserror::Error)]
enum AddressError {
    #[error("it is not an address, or a range such as 10.1.0.0/16")]
    Range,
    #[error("it is not an address, with or without a port")]
    NameServer,
}

impl Gateway {
    /// Checks the section, and reads the files that it names. Paths are relative to `home`.
    pub fn resolve(&self, home: &Path) -> anyhow::Result<GatewaySetup> {
        let groups = self.groups()?;
        let exempt = parse_list("exempt", &self.exempt, |text| groups.parse_hosts(text))?;
        let limits = self.limits()?;
        let routes = self.routes(home)?;
        let name_servers = parse_list("name_servers", &self.name_servers, parse_name_server)?;
        Ok(GatewaySetup {
            settings: Settings {
                routes,
                groups,
                exempt,
                limits,
            },
            network: SystemNetwork { name_servers },
        })
    }

    fn groups(&self) -> anyhow::Result<Groups> {
        let mut groups = Groups::new(crate::packages::find);
        for (name, members) in &self.groups {
            let members = parse_list(&format!("groups.{name}"), members, Rule::parse_hosts)?;
            groups
                .add(name, members)
                .with_context(|| format!("cannot use `{name}` in [gateway.groups]"))?;
        }
        Ok(groups)
    }

    fn limits(&self) -> anyhow::Result<Limits> {
        let defaults = Limits::default();
        let connections = self.connections.unwrap_or(defaults.connections);
        let rate = self.rate.unwrap_or(defaults.rate);

        let max_connections = Limits::MOST_CONNECTIONS;
        ensure!(
            (1..=max_connections).contains(&connections),
            "gateway.connections must be from 1 to {max_connections}"
        );
        ensure!(
            (1..=MAX_RATE).contains(&rate),
            "gateway.rate must be from 1 to {MAX_RATE}"
        );
        Ok(Limits { connections, rate })
    }

    fn routes(&self, home: &Path) -> anyhow::Result<Routes> {
        let mut routes = Routes {
            mapped_only: self.mapped_only,
            allow_private: parse_list("allow_private", &self.allow_private, parse_range)?,
            ..Routes::default()
        };

        for (name, upstream) in &self.hosts {
            let invalid = |error| anyhow!("cannot use `{name}` in [gateway.hosts]: {error}");
            let host = name.trim().parse().map_err(invalid)?;
            let upstream = upstream.trim().parse().map_err(invalid)?;
            routes.hosts.insert(host, upstream);
        }

        routes.proxy = self.proxy()?;

        for path in &self.extra_ca {
            let roots = read_roots(&home.join(path))
                .with_context(|| format!("cannot use {} in gateway.extra_ca", path.display()))?;
            routes.extra_roots.extend(roots);
        }
        Ok(routes)
    }

    fn proxy(&self) -> anyhow::Result<Option<Proxy>> {
        let Some(url) = &self.proxy else {
            return Ok(None);
        };
        // The error does not repeat the URL, which may hold a password.
        let mut proxy: Proxy = url.trim().parse().context("cannot use gateway.proxy")?;
        proxy.resolves |= self.proxy_resolves;
        proxy.bypass = parse_list("no_proxy", &self.no_proxy, Rule::parse_hosts)?;
        Ok(Some(proxy))
    }
}

/// Parses each text of the list `gateway.<key>`.
fn parse_list<T, E: Display>(
    key: &str,
    texts: &[String],
    parse: impl Fn(&str) -> Result<T, E>,
) -> anyhow::Result<Vec<T>> {
    let mut values = Vec::new();
    for text in texts {
        let value = parse(text.trim())
            .map_err(|error| anyhow!("cannot use `{text}` in gateway.{key}: {error}"))?;
        values.push(value);
    }
    Ok(values)
}

fn parse_range(text: &str) -> Result<IpNet, AddressError> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(IpNet::from(address));
    }
    text.parse().map_err(|_| AddressError::Range)
}

fn parse_name_server(text: &str) -> Result<SocketAddr, AddressError> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(SocketAddr::new(address, DNS_PORT));
    }
    text.parse().map_err(|_| AddressError::NameServer)
}

fn read_roots(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = text_file::decode_pem(&fs_err::read(path)?)?;
    Ok(dormouse_gateway::parse_roots(pem.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_of(section: &str) -> String {
        let gateway: Gateway = toml::from_str(section).unwrap();
        let error = gateway.resolve(Path::new("/")).err().expect(section);
        format!("{error:#}")
    }

    #[test]
    fn an_error_does_not_show_the_password_of_a_proxy() {
        let error = error_of("proxy = 'ftp://user:hunter2@proxy'");
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            (
                "allow_private = ['db.corp']",
                "`db.corp` in gateway.allow_private: it is not an address",
            ),
            (
                "groups = { Code = ['a.test'] }",
                "`Code` cannot name a group",
            ),
            ("groups = { code = ['GET a.test'] }", "only hosts"),
            ("exempt = ['@nothing']", "there is no group `nothing`"),
            (
                "hosts = { 'a.test' = 'http://10.0.0.1' }",
                "only to loopback",
            ),
            (
                "proxy = 'ftp://user:hunter2@proxy'",
                "gateway.proxy: it is not of the form",
            ),
            ("connections = 0", "from 1 to 400"),
        ] {
            let error = error_of(text);
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
