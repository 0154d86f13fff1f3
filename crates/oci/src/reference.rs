//! An image's name, as Docker reads one.

use std::str::FromStr;

use anyhow::ensure;

const HUB: &str = "docker.io";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    /// With its port, if it has one.
    pub host: String,
    pub repository: String,
    /// A digest, or else a tag.
    pub version: String,
}

impl Reference {
    /// The one spelling of a registry's name.
    pub fn host_of(given: &str) -> String {
        match given
            .trim_start_matches("https://")
            .trim_end_matches('/')
            .to_lowercase()
            .as_str()
        {
            "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com" => HUB.into(),
            host => host.into(),
        }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.url("")
            .is_ok_and(|url| crate::registry::is_loopback(&url))
    }

    pub(crate) fn url(&self, rest: &str) -> Result<url::Url, url::ParseError> {
        let host = if self.host == HUB {
            "registry-1.docker.io"
        } else {
            &self.host
        };
        format!("https://{host}/v2/{}/{rest}", self.repository).parse()
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(given: &str) -> anyhow::Result<Self> {
        let text = ["docker://", "https://", "http://"]
            .iter()
            .fold(given.trim(), |text, scheme| text.trim_start_matches(scheme));
        let (name, digest) = text
            .split_once('@')
            .map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (host, name) = name
            .split_once('/')
            .filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost")
            .unwrap_or((HUB, name));
        let ((path, tag), host) = (
            name.split_once(':').unwrap_or((name, "latest")),
            Self::host_of(host),
        );
        let is_word = |word: &str, others: &[u8]| {
            word.starts_with(|first: char| {
                first.is_ascii_alphanumeric() || first == '_' || first == '['
            }) && word
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
        };
        let fits = text.len() <= 512
            && is_word(&host, b".-:[]")
            && path
                .split('/')
                .all(|part| is_word(part, b"._-") && part == part.to_lowercase())
            && is_word(tag, b"._-")
            && digest.is_none_or(|digest| crate::Checked::new((), digest).is_ok());
        ensure!(
            fits,
            "`{}` is not an image's name, such as `debian:12` or `ghcr.io/owner/name@sha256:…`",
            crate::shown(given)
        );
        let repository = if host == HUB && !path.contains('/') {
            format!("library/{path}")
        } else {
            path.into()
        };
        Ok(Self {
            host,
            repository,
            version: digest.unwrap_or(tag).into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lead_where_dockers_do() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (name, expected) in [
            (
                "debian",
                "https://registry-1.docker.io/v2/library/debian/latest",
            ),
            (
                "index.docker.io/oven/bun:1.2",
                "https://registry-1.docker.io/v2/oven/bun/1.2",
            ),
            ("localhost:5000/a/b", "https://localhost:5000/v2/a/b/latest"),
            (
                &format!("ghcr.io/a:1@{digest}"),
                &format!("https://ghcr.io/v2/a/{digest}"),
            ),
        ] {
            let reference: Reference = name.parse().unwrap();
            assert_eq!(
                reference.url(&reference.version).unwrap().as_str(),
                expected
            );
        }
        for name in [
            "",
            "Debian",
            "a b",
            "a/../b",
            "a:",
            "a@sha256:12",
            "a.io/b?c",
            "./image.tar",
        ] {
            assert!(name.parse::<Reference>().is_err(), "{name}");
        }
    }
}
