//! One account's requests to its forge's REST API.
//!
//! Gitea's API is modelled on GitHub's, so most requests are the same for both.

use std::sync::Arc;

use dormouse_gateway::Gateway;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;
use crate::account::{Account, Kind};
use crate::text::printable_prefix;

const MAX_PAGES: usize = 6;
/// The most items on a page that Gitea gives by default.
const PAGE_SIZE: usize = 50;

pub struct Client {
    pub(crate) gateway: Arc<Gateway>,
    /// The forge's name: its host, and its port unless that is 443.
    pub name: String,
    pub account: Account,
    pub(crate) token: SecretString,
}

impl Client {
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.call(Method::GET, path, Vec::new()).await
    }

    pub(crate) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<T, Error> {
        self.call(Method::POST, path, body.to_string().into_bytes())
            .await
    }

    /// Gets the first 300 items of a list, page by page.
    pub(crate) async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, Error> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let size_parameter = match self.account.kind {
            Kind::GitHub => "per_page",
            Kind::Gitea => "limit",
        };

        let mut items = Vec::new();
        for number in 1..=MAX_PAGES {
            let page_path = format!("{path}{separator}{size_parameter}={PAGE_SIZE}&page={number}");
            let page: Option<Vec<T>> = self.get(&page_path).await?;
            let page = page.unwrap_or_default();
            // Some of Gitea's lists have no pages and come whole, so a longer page is the last too.
            let is_last = page.len() != PAGE_SIZE;
            items.extend(page);
            if is_last {
                break;
            }
        }
        Ok(items)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<T, Error> {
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
            .body(body)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let reply = self.gateway.send(request).await;
        let reply = reply.map_err(|error| self.unreachable(error.to_string()))?;

        let status = reply.status();
        tracing::debug!(forge = %self.name, status = status.as_u16(), "the forge answered");
        match status.as_u16() {
            200..300 => serde_json::from_slice(reply.body())
                .map_err(|_| self.refused(status, "its answer is not what was asked for".into())),
            401 => Err(Error::BadToken(self.name.clone())),
            500.. => Err(self.unreachable(format!("it answered {status}"))),
            _ => Err(self.refused(status, self.reason_for(status, reply.body()))),
        }
    }

    /// The forge's own words for a refusal, or else the status.
    fn reason_for(&self, status: StatusCode, body: &[u8]) -> String {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let messages = [&body["message"], &body["errors"][0]["message"]];
        let messages: Vec<&str> = messages.into_iter().filter_map(Value::as_str).collect();
        // Gitea repeats a token that it has not understood.
        let reason = messages.join(": ").replace(self.token.expose_secret(), "…");
        if reason.is_empty() {
            return status.to_string();
        }
        printable_prefix(&reason, 400)
    }

    fn refused(&self, status: StatusCode, reason: String) -> Error {
        Error::Refused {
            forge: self.name.clone(),
            status: status.as_u16(),
            reason,
        }
    }

    fn unreachable(&self, reason: String) -> Error {
        Error::Unreachable {
            forge: self.name.clone(),
            reason,
        }
    }
}
