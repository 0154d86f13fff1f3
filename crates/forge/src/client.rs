//! One account's requests to its forge's REST API. Gitea's is modelled on GitHub's, so most are the same for both.

use std::sync::Arc;

use dormouse_gateway::Gateway;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Account, Error, Kind, shown};

const MAX_PAGES: usize = 6;
/// The most that Gitea gives by default.
const PAGE: usize = 50;

pub struct Client {
    pub(crate) gateway: Arc<Gateway>,
    /// Its host, and its port unless that is 443.
    pub name: String,
    pub account: Account,
    pub(crate) token: SecretString,
}

/// For a path or a query. A slash stays, as both forges want it in a branch's name.
pub(crate) fn encode(text: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b'-')
        .remove(b'_')
        .remove(b'.');
    utf8_percent_encode(text, ESCAPED).to_string()
}

impl Client {
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.call(Method::GET, path, None).await
    }

    /// The first 300 of a list. `path` ends in `?` or `&`.
    pub(crate) async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, Error> {
        let (mut all, size) = (
            Vec::new(),
            if self.account.kind == Kind::GitHub {
                "per_page"
            } else {
                "limit"
            },
        );
        for page in 1..=MAX_PAGES {
            let some: Option<Vec<T>> = self
                .get(&format!("{path}{size}={PAGE}&page={page}"))
                .await?;
            // Some of Gitea's lists have no pages, and come whole.
            let is_last = some.as_ref().is_none_or(|some| some.len() != PAGE);
            all.extend(some.into_iter().flatten());
            if is_last {
                break;
            }
        }
        Ok(all)
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<T, Error> {
        let unreachable = |why: String| Error::Unreachable {
            forge: self.name.clone(),
            why,
        };
        let request = Request::builder()
            .method(method)
            .uri(self.account.api_url() + path)
            .header(
                AUTHORIZATION,
                format!("token {}", self.token.expose_secret()),
            )
            .header(USER_AGENT, concat!("dormouse/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/json")
            .body(
                body.map(|body| body.to_string().into_bytes())
                    .unwrap_or_default(),
            );
        let reply = self
            .gateway
            .send(request.map_err(|error| Error::Invalid(error.to_string()))?)
            .await
            .map_err(unreachable)?;
        let refused = |why| Error::Refused {
            forge: self.name.clone(),
            status: reply.status().as_u16(),
            why,
        };
        match reply.status().as_u16() {
            200..300 => serde_json::from_slice(reply.body())
                .map_err(|_| refused("its answer is not what was asked for".into())),
            401 => Err(Error::BadToken(self.name.clone())),
            500.. => Err(unreachable(format!("it answered {}", reply.status()))),
            _ => {
                let said: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
                let words = [&said["message"], &said["errors"][0]["message"]].map(Value::as_str);
                let words = words.into_iter().flatten().collect::<Vec<_>>().join(": ");
                // Gitea repeats a token that it has not understood.
                let words = shown(&words.replace(self.token.expose_secret(), "…"), 400);
                Err(refused(if words.is_empty() {
                    reply.status().to_string()
                } else {
                    words
                }))
            }
        }
    }
}
