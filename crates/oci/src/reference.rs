//! An image's name, as Docker reads one.

use std::str::FromStr;

use anyhow::Context;
use url::Url;

use crate::digest::is_digest;
use crate::network::is_loopback;
use crate::shown;

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_API: &str = "registry-1.docker.io";
const MAX_NAME: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    /// The registry's host, with its port if it has one.
    pub host: String,
    pub repository: String,
    /// The image's digest if the name has one, and else its tag.
    pub version: String,
}

impl Reference {
    /// The one spelling of a registry's name.
    pub fn host_of(given: &str) -> String {
        let host = given.trim_start_matches("https://").trim_end_matches('/');
        let host = host.to_lowercase();
        match host.as_str() {
            "index.docker.io" | DOCKER_HUB_API | "registry.hub.docker.com" => DOCKER_HUB.to_owned(),
            _ => host,
        }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.url("").is_ok_and(|url| is_loopback(&url))
    }

    /// The URL of `path` in the registry's API for this repository.
    pub(crate) fn url(&self, path: &str) -> Result<Url, url::ParseError> {
        let host = match self.host.as_str() {
            DOCKER_HUB => DOCKER_HUB_API,
            host => host,
        };
        format!("https://{host}/v2/{}/{path}", self.repository).parse()
    }

    /// Parses `[HOST/]PATH[:TAG][@DIGEST]`.
    fn parse(text: &str) -> Option<Self> {
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest)),
            None => (text, None),
        };
        let (host, name) = match name.split_once('/') {
            Some((first, rest)) if looks_like_host(first) => (Self::host_of(first), rest),
            _ => (DOCKER_HUB.to_owned(), name),
        };
        let (path, tag) = name.split_once(':').unwrap_or((name, "latest"));

        let is_valid = text.len() <= MAX_NAME
            && is_word(&host, b".-:[]")
            && path.split('/').all(is_path_component)
            && is_word(tag, b"._-")
            && digest.is_none_or(is_digest);
        if !is_valid {
            return None;
        }

        let is_official_image = host == DOCKER_HUB && !path.contains('/');
        let repository = if is_official_image {
            format!("library/{path}")
        } else {
            path.to_owned()
        };
        Some(Self {
            host,
            repository,
            version: digest.unwrap_or(tag).to_owned(),
        })
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(given: &str) -> anyhow::Result<Self> {
        let text = given
            .trim()
            .trim_start_matches("docker://")
            .trim_start_matches("https://")
            .trim_start_matches("http://");
        Self::parse(text).with_context(|| {
            format!(
                "`{}` is not an image's name, such as `debian:12` or `ghcr.io/owner/name@sha256:…`",
                shown(given)
            )
        })
    }
}

fn looks_like_host(first_component: &str) -> bool {
    first_component.contains(['.', ':']) || first_component == "localhost"
}

fn is_path_component(component: &str) -> bool {
    is_word(component, b"._-") && component == component.to_lowercase()
}

/// Whether `word` is made of letters, digits and `signs`. It may start with no sign but `_`, or the
/// `[` of an IPv6 address.
fn is_word(word: &str, signs: &[u8]) -> bool {
    let may_start = |first: char| first.is_ascii_alphanumeric() || matches!(first, '_' | '[');
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || signs.contains(&byte);
    word.starts_with(may_start) && word.bytes().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url_of(name: &str) -> String {
        let reference: Reference = name.parse().unwrap();
        reference.url(&reference.version).unwrap().to_string()
    }

    #[test]
    fn names_lead_where_dockers_do() {
        assert_eq!(
            url_of("debian"),
            "https://registry-1.docker.io/v2/library/debian/latest"
        );
        assert_eq!(
            url_of("index.docker.io/oven/bun:1.2"),
            "https://registry-1.docker.io/v2/oven/bun/1.2"
        );
        assert_eq!(
            url_of("localhost:5000/a/b"),
            "https://localhost:5000/v2/a/b/latest"
        );
    }

    #[test]
    fn a_digest_overrides_a_tag() {
        let digest = format!("sha256:{}", "a".repeat(64));
        assert_eq!(
            url_of(&format!("ghcr.io/a:1@{digest}")),
            format!("https://ghcr.io/v2/a/{digest}")
        );
    }

    #[test]
    fn a_malformed_name_is_refused() {
        let names = [
            "",
            "Debian",
            "a b",
            "a/../b",
            "a:",
            "a@sha256:12",
            "a.io/b?c",
            "./image.tar",
        ];
        for name in names {
            assert!(name.parse::<Reference>().is_err(), "{name}");
        }
    }
}
