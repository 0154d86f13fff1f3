//! The `[gateway]` section.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use dormouse_api::units;
use dormouse_gateway::{Groups, Limits, Proxy, Routes, Rule, Settings, SystemNetwork};
use ipnet::IpNet;
use serde::Deserialize;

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

fn each<T, E: Display>(
    key: &str,
    texts: &[String],
    parse: impl Fn(&str) -> Result<T, E>,
) -> anyhow::Result<Vec<T>> {
    let one = |text: &String| {
        parse(text.trim()).map_err(|error| anyhow!("cannot use `{text}` in gateway.{key}: {error}"))
    };
    texts.iter().map(one).collect()
}

impl Gateway {
    /// Paths are relative to `home`.
    pub fn settings(&self, home: &Path) -> anyhow::Result<Settings> {
        let mut groups = Groups::new(crate::packages::find);
        for (name, members) in &self.groups {
            let members = each(&format!("groups.{name}"), members, Rule::parse_hosts)?;
            groups
                .add(name, members)
                .with_context(|| format!("cannot use `{name}` in [gateway.groups]"))?;
        }
        let exempt = each("exempt", &self.exempt, |text| groups.parse_hosts(text))?;
        let usual = Limits::default();
        let limits = Limits {
            connections: self.connections.unwrap_or(usual.connections),
            rate: self.rate.unwrap_or(usual.rate),
        };
        let most = Limits::MOST_CONNECTIONS;
        ensure!(
            (1..=most).contains(&limits.connections),
            "gateway.connections must be from 1 to {most}"
        );
        ensure!(
            (1..=1_000_000).contains(&limits.rate),
            "gateway.rate must be from 1 to 1000000"
        );
        Ok(Settings {
            routes: self.routes(home)?,
            groups,
            exempt,
            limits,
        })
    }

    fn routes(&self, home: &Path) -> anyhow::Result<Routes> {
        let range = |text: &str| {
            let range = text
                .parse::<IpNet>()
                .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            range.map_err(|_| "it is not an address, or a range such as 10.1.0.0/16")
        };
        let allow_private = each("allow_private", &self.allow_private, range)?;
        let mut routes = Routes {
            mapped_only: self.mapped_only,
            allow_private,
            ..Routes::default()
        };
        for (host, upstream) in &self.hosts {
            let invalid = |error| anyhow!("cannot use `{host}` in [gateway.hosts]: {error}");
            routes.hosts.insert(
                host.trim().parse().map_err(invalid)?,
                upstream.trim().parse().map_err(invalid)?,
            );
        }
        if let Some(proxy) = &self.proxy {
            let mut proxy: Proxy = proxy.trim().parse().context("cannot use gateway.proxy")?;
            proxy.resolves |= self.proxy_resolves;
            proxy.bypass = each("no_proxy", &self.no_proxy, Rule::parse_hosts)?;
            routes.proxy = Some(proxy);
        }
        for path in &self.extra_ca {
            let read = || {
                anyhow::Ok(dormouse_gateway::parse_roots(
                    units::text(&fs_err::read(home.join(path))?).as_bytes(),
                )?)
            };
            routes.extra_roots.extend(
                read().with_context(|| {
                    format!("cannot use {} in gateway.extra_ca", path.display())
                })?,
            );
        }
        Ok(routes)
    }

    pub fn network(&self) -> anyhow::Result<SystemNetwork> {
        let server = |text: &str| {
            let server = text
                .parse::<SocketAddr>()
                .or_else(|_| text.parse::<IpAddr>().map(|address| (address, 53).into()));
            server.map_err(|_| "it is not an address, with or without a port")
        };
        Ok(SystemNetwork {
            name_servers: each("name_servers", &self.name_servers, server)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_named_and_a_password_is_not() {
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
            let error = toml::from_str::<Gateway>(text)
                .unwrap()
                .settings(Path::new("/"))
                .err()
                .expect(text);
            let error = format!("{error:#}");
            assert!(
                error.contains(expected) && !error.contains("hunter2"),
                "{text}: {error}"
            );
        }
    }
}
