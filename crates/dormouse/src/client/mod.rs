//! Finds the server and speaks HTTP to it. Nothing here knows of any particular command.

mod lines;
mod sandbox;
pub mod upload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_api::memory::{END_USER_HEADER, NOTICE_HEADER};
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::lines::{Lines, event_data};
pub use self::sandbox::{SandboxClient, sandbox_path};
use crate::output::note;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long work under way waits for a server that has gone to come back.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// A client of one server, with the key and the end user that its requests carry.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// The server's URL. Clones share it, because it changes if a local server restarts.
    url: Arc<Mutex<String>>,
    pub key: String,
    /// The server's home, if the server was found through it. The home records the current port.
    pub home: Option<Home>,
    pub end_user: Option<String>,
}

/// An error that the server answered with, as opposed to a failure to reach the server.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ApiError {
    status: StatusCode,
    message: String,
}

/// Whether an error is the server's answer with this status.
pub fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    error
        .downcast_ref::<ApiError>()
        .is_some_and(|answer| answer.status == status)
}

/// Percent-encodes bytes for use as one part of a path or a query.
pub fn encode(text: impl AsRef<[u8]>) -> String {
    percent_encoding::percent_encode(text.as_ref(), percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// The trimmed value of an environment variable, or `None` if it is unset or blank.
pub fn env_var(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    match value.trim() {
        "" => None,
        trimmed => Some(trimmed.to_owned()),
    }
}

/// The notice for the user that the server has put in a response's headers, if any.
pub fn notice_of(response: &Response) -> Option<String> {
    let notice = response.headers().get(NOTICE_HEADER)?;
    Some(String::from_utf8_lossy(notice.as_bytes()).into_owned())
}

impl Client {
    /// A client of the server at `DORMOUSE_URL`, or else of the one that runs on the home.
    pub fn find() -> anyhow::Result<Self> {
        let key = env_var("DORMOUSE_KEY");
        let Some(url) = env_var("DORMOUSE_URL") else {
            return Self::local(Home::from_env()?, key);
        };
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "DORMOUSE_URL must start with http:// or https://"
        );
        let key = key.context("DORMOUSE_URL is set, so DORMOUSE_KEY must be too")?;
        Self::new(&url, key, None)
    }

    /// A client of the server that runs on `home`. With no `key`, it uses the operator's.
    pub fn local(home: Home, key: Option<String>) -> anyhow::Result<Self> {
        let Some(address) = home.address()? else {
            let service_hint = if Home::of_service().is_some() && !home.is_service_home() {
                ", or reach the package's service with `sudo`"
            } else {
                ""
            };
            bail!(
                "no server is running on {}; start one with `dormouse up`{service_hint}",
                home.root.display()
            );
        };
        let key = match key {
            Some(key) => key,
            None => home.key()?,
        };
        Self::new(&address.url, key, Some(home))
    }

    fn new(url: &str, key: String, home: Option<Home>) -> anyhow::Result<Self> {
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if url.starts_with("http://") {
            // Loading the system's root certificates would take longer than most commands do.
            builder = builder.tls_certs_only([]);
        }
        Ok(Self {
            http: builder.build()?,
            url: Arc::new(Mutex::new(url.trim_end_matches('/').to_owned())),
            key,
            home,
            end_user: None,
        })
    }

    /// Makes every request of this client act for an end user.
    pub fn acting_for(self, end_user: Option<String>) -> Self {
        Self { end_user, ..self }
    }

    /// A client for what belongs to the user alone, such as agents and templates.
    pub fn without_end_user(&self) -> Self {
        self.clone().acting_for(None)
    }

    pub fn url(&self) -> String {
        self.url.lock().clone()
    }

    /// Starts a request that carries the key, and the end user if there is one.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, self.url() + path);
        let request = request.bearer_auth(&self.key);
        match &self.end_user {
            Some(id) => request.header(END_USER_HEADER, id.as_bytes()),
            None => request,
        }
    }

    /// Sends a request. An answer with an error status becomes an error with the server's message.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("no answer from the server at {}", self.url()))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }

        let body: Value = response.json().await.unwrap_or_default();
        let message = match body["message"].as_str() {
            Some(message) => message.to_owned(),
            None => format!("{} answered {status}", self.url()),
        };
        Err(ApiError { status, message }.into())
    }

    /// Sends a request, and reads the answer as JSON.
    pub async fn send_and_read<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> anyhow::Result<T> {
        let response = self.send(request).await?;
        Ok(response.json().await?)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.send_and_read(self.request(Method::GET, path)).await
    }

    /// Sends a GET request whose answer is streamed, or is not JSON.
    pub async fn download(&self, path: &str) -> anyhow::Result<Response> {
        self.send(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &impl Serialize) -> anyhow::Result<Response> {
        self.send(self.request(Method::POST, path).json(body)).await
    }

    /// Sends a POST request, and reads the answer as JSON.
    pub async fn post_and_read<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        let request = self.request(Method::POST, path).json(body);
        self.send_and_read(request).await
    }

    pub async fn put(&self, path: &str, body: &impl Serialize) -> anyhow::Result<Response> {
        self.send(self.request(Method::PUT, path).json(body)).await
    }

    pub async fn patch(&self, path: &str, body: &impl Serialize) -> anyhow::Result<Response> {
        let request = self.request(Method::PATCH, path).json(body);
        self.send(request).await
    }

    /// Deletes something, and warns if the server has had to keep unsaved work from its memory.
    pub async fn delete(&self, path: &str) -> anyhow::Result<()> {
        let response = self.send(self.request(Method::DELETE, path)).await?;
        if let Some(notice) = notice_of(&response) {
            note(format_args!(
                "warning: {notice}; `dormouse memory unsaved ls` lists it"
            ));
        }
        Ok(())
    }

    /// Sends a request that is safe to repeat, again and again until a server answers it.
    /// Sandboxes outlive a restart of the server, so work in them can go on afterwards.
    pub async fn send_with_retry(
        &self,
        build_request: impl Fn() -> RequestBuilder,
    ) -> anyhow::Result<Response> {
        let mut gone_since: Option<Instant> = None;
        loop {
            let result = match self.refresh_url() {
                Ok(()) => self.send(build_request()).await,
                Err(error) => Err(error),
            };
            let error = match result {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };

            let has_timed_out =
                gone_since.is_some_and(|since| since.elapsed() >= RECONNECT_TIMEOUT);
            if error.is::<ApiError>() || has_timed_out {
                return Err(error);
            }
            if gone_since.is_none() {
                note("the server has gone; waiting for it to come back");
                gone_since = Some(Instant::now());
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// Reads a local server's address again. The server may come back on another port, and its old
    /// port may be anyone's by then.
    fn refresh_url(&self) -> anyhow::Result<()> {
        if let Some(home) = &self.home {
            let address = home.address()?.context("the server is not running")?;
            *self.url.lock() = address.url;
        }
        Ok(())
    }
}
