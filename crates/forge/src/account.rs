//! An account at a forge: which kind of forge it is, where its APIs are, and who the account's
//! owner is to git. No I/O.

use dormouse_gateway::{Host, UrlBase};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::Error;
use crate::text::printable_prefix;

const GITHUB: &str = "github.com";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    GitHub,
    /// Gitea or Forgejo.
    Gitea,
}

/// This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub kind: Kind,
    /// The forge's front page.
    pub web: UrlBase,
    pub login: String,
    /// The name and the address that commits are made under.
    pub name: String,
    pub email: String,
}

/// The name and the address to make commits under. What is `None` is taken from the forge.
#[derive(Debug, Default)]
pub struct Identity {
    pub name: Option<String>,
    pub email: Option<String>,
}

impl Account {
    pub fn url(&self) -> String {
        url_of(&self.web)
    }

    pub fn api_url(&self) -> String {
        url_of(&self.api())
    }

    pub fn is_github_com(&self) -> bool {
        self.web.host == GITHUB
    }

    /// The root of the REST API.
    pub(crate) fn api(&self) -> UrlBase {
        if self.is_github_com() {
            return github_api("");
        }
        match self.kind {
            Kind::GitHub => self.below_front_page("/api/v3"),
            Kind::Gitea => self.below_front_page("/api/v1"),
        }
    }

    /// The GraphQL endpoint, if the forge has one.
    pub(crate) fn graphql(&self) -> Option<UrlBase> {
        match self.kind {
            Kind::GitHub if self.is_github_com() => Some(github_api("/graphql")),
            Kind::GitHub => Some(self.below_front_page("/api/graphql")),
            Kind::Gitea => None,
        }
    }

    fn below_front_page(&self, path: &str) -> UrlBase {
        UrlBase {
            path: format!("{}{path}", self.web.path),
            ..self.web.clone()
        }
    }
}

fn github_api(path: &str) -> UrlBase {
    UrlBase {
        host: format!("api.{GITHUB}"),
        port: 443,
        path: path.into(),
    }
}

/// The host of `place`, and its port unless that is 443.
pub(crate) fn authority(place: &UrlBase) -> String {
    let host = match place.host.parse::<Host>() {
        Ok(host) => host.bracketed(),
        Err(_) => place.host.clone(),
    };
    if place.port == 443 {
        host
    } else {
        format!("{host}:{}", place.port)
    }
}

fn url_of(place: &UrlBase) -> String {
    format!("https://{}{}", authority(place), place.path)
}

/// Parses a forge's address as people paste it: with or without a scheme, and for github.com as
/// any of its pages.
pub(crate) fn parse_address(text: &str) -> Result<UrlBase, Error> {
    let text = text.trim();
    let with_scheme = if text.contains("://") {
        text.to_owned()
    } else {
        format!("https://{text}")
    };
    let url = Url::parse(&with_scheme).map_err(|_| not_an_address(text))?;
    if url.scheme() == "http" {
        let reason = "a token goes only over HTTPS; \
                      the operator can map a name to a forge on loopback in [gateway.hosts]";
        return Err(Error::Invalid(reason.into()));
    }
    front_page_of(&url).ok_or_else(|| not_an_address(text))
}

fn front_page_of(url: &Url) -> Option<UrlBase> {
    if url.scheme() != "https" || !url.username().is_empty() || url.password().is_some() {
        return None;
    }
    let host: Host = url.host_str()?.parse().ok()?;
    if host
        .as_str()
        .trim_start_matches("www.")
        .trim_start_matches("api.")
        == GITHUB
    {
        return Some(UrlBase {
            host: GITHUB.into(),
            port: 443,
            path: String::new(),
        });
    }

    let path = url.path().trim_end_matches('/');
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte);
    if !path.bytes().all(is_plain) {
        return None;
    }
    Some(UrlBase {
        host: host.to_string(),
        port: url.port().unwrap_or(443),
        path: path.into(),
    })
}

fn not_an_address(text: &str) -> Error {
    Error::Invalid(format!(
        "`{}` is not a forge's address; write it as `https://{GITHUB}`",
        printable_prefix(text, 80)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_paste_it() {
        for (given, meant) in [
            (" GitHub.com\n", "https://github.com"),
            (
                "https://www.github.com/someone/project?tab=readme",
                "https://github.com",
            ),
            (
                "https://git.example.com:3000/forge/",
                "https://git.example.com:3000/forge",
            ),
            ("https://[2001:db8::1]", "https://[2001:db8::1]"),
        ] {
            assert_eq!(url_of(&parse_address(given).unwrap()), meant);
        }
    }

    #[test]
    fn an_unsafe_or_malformed_address_is_refused() {
        for bad in [
            "",
            "http://git.example.com",
            "ssh://git.example.com",
            "https://me:token@example.com",
            "example.com/a*",
        ] {
            assert!(parse_address(bad).is_err(), "{bad}");
        }
    }
}
