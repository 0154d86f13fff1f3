//! An account: which kind of forge it is at, where that has its parts, and who its owner is to git.

use std::sync::Arc;

use dormouse_gateway::{Gateway, Host, Place};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Client, Error, shown};

const GITHUB: &str = "github.com";
const MAX_TOKEN: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    GitHub,
    /// Forgejo too.
    Gitea,
}

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub kind: Kind,
    pub web: Place,
    pub login: String,
    /// For commits.
    pub name: String,
    pub email: String,
}

/// What is `None` is taken from the forge.
#[derive(Debug, Default)]
pub struct Identity {
    pub name: Option<String>,
    pub email: Option<String>,
}

#[derive(Deserialize)]
struct User {
    id: u64,
    login: String,
    #[serde(alias = "full_name")]
    name: Option<String>,
    email: Option<String>,
}

pub(crate) fn authority(place: &Place) -> String {
    let host = place
        .host
        .parse::<Host>()
        .map_or_else(|_| place.host.clone(), |host| host.bracketed());
    if place.port == 443 {
        host
    } else {
        format!("{host}:{}", place.port)
    }
}

pub(crate) fn url_of(place: &Place) -> String {
    format!("https://{}{}", authority(place), place.path)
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

    fn below(&self, at_github_com: &str, elsewhere: &str) -> Place {
        match self.is_github_com() {
            true => Place {
                host: format!("api.{GITHUB}"),
                port: 443,
                path: at_github_com.into(),
            },
            false => Place {
                path: format!("{}{elsewhere}", self.web.path),
                ..self.web.clone()
            },
        }
    }

    pub(crate) fn api(&self) -> Place {
        self.below(
            "",
            if self.kind == Kind::GitHub {
                "/api/v3"
            } else {
                "/api/v1"
            },
        )
    }

    pub(crate) fn graphql(&self) -> Option<Place> {
        (self.kind == Kind::GitHub).then(|| self.below("/graphql", "/api/graphql"))
    }
}

/// As people paste it: with or without a scheme, and for github.com any of its pages.
fn read_place(text: &str) -> Result<Place, Error> {
    let text = text.trim();
    let invalid = || {
        Error::Invalid(format!(
            "`{}` is not a forge's address; write it as `https://{GITHUB}`",
            shown(text, 80)
        ))
    };
    let url = Url::parse(&if text.contains("://") {
        text.into()
    } else {
        format!("https://{text}")
    })
    .map_err(|_| invalid())?;
    if url.scheme() == "http" {
        let advice = "the operator can map a name to a forge on loopback in [gateway.hosts]";
        return Err(Error::Invalid(format!(
            "a token goes only over HTTPS; {advice}"
        )));
    }
    let host: Host = url
        .host_str()
        .and_then(|host| host.parse().ok())
        .ok_or_else(invalid)?;
    let path = url.path().trim_end_matches('/');
    let is_plain = path
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte));
    match host
        .as_str()
        .trim_start_matches("www.")
        .trim_start_matches("api.")
    {
        _ if url.scheme() != "https" || !url.username().is_empty() || url.password().is_some() => {
            Err(invalid())
        }
        GITHUB => Ok(Place {
            host: GITHUB.into(),
            port: 443,
            path: String::new(),
        }),
        _ if is_plain => Ok(Place {
            host: host.to_string(),
            port: url.port().unwrap_or(443),
            path: path.into(),
        }),
        _ => Err(invalid()),
    }
}

/// Finds out which kind of forge it is by asking who the token's owner is.
pub(crate) async fn sign_in(
    gateway: Arc<Gateway>,
    url: &str,
    token: SecretString,
    identity: Identity,
) -> Result<Client, Error> {
    let (web, token) = (
        read_place(url)?,
        SecretString::from(token.expose_secret().trim()),
    );
    let text = token.expose_secret();
    if !(1..=MAX_TOKEN).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Invalid(format!(
            "a token is one word of up to {MAX_TOKEN} ASCII characters"
        )));
    }
    let account = Account {
        kind: Kind::GitHub,
        web,
        login: String::new(),
        name: String::new(),
        email: String::new(),
    };
    let kinds: &[Kind] = if account.is_github_com() {
        &[Kind::GitHub]
    } else {
        &[Kind::Gitea, Kind::GitHub]
    };
    let mut client = Client {
        gateway,
        name: authority(&account.web),
        account,
        token,
    };
    for &kind in kinds {
        client.account.kind = kind;
        let user: User = match client.get("/user").await {
            Err(Error::Refused {
                status: 200..400 | 404..=406,
                ..
            }) => continue,
            user => user?,
        };
        let first = |choices: [Option<String>; 2]| {
            choices
                .into_iter()
                .flatten()
                .map(|text| shown(text.trim(), 200))
                .find(|text| !text.is_empty())
        };
        let hidden = || {
            format!(
                "{}+{}@users.noreply.{}",
                user.id, user.login, client.account.web.host
            )
        };
        client.account.email = first([identity.email, user.email]).unwrap_or_else(hidden);
        client.account.name =
            first([identity.name, user.name]).unwrap_or_else(|| user.login.clone());
        client.account.login = shown(&user.login, 100);
        return Ok(client);
    }
    let url = client.account.url();
    Err(Error::Invalid(format!(
        "{url} does not answer as GitHub, Gitea or Forgejo does; give the address of its front page"
    )))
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
            assert_eq!(url_of(&read_place(given).unwrap()), meant);
        }
        for bad in [
            "",
            "http://git.example.com",
            "ssh://git.example.com",
            "https://me:token@example.com",
            "example.com/a*",
        ] {
            assert!(read_place(bad).is_err(), "{bad}");
        }
    }
}
