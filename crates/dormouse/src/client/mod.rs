//! Finds the server and speaks HTTP to it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use dormouse_api::home::Home;
use dormouse_api::memory::END_USER_HEADER;
use dormouse_api::process::{SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_api::sandbox::Sandbox;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::output;

/// How long work under way waits for a server that has gone to come back.
const COMEBACK: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Arc<Mutex<String>>,
    pub key: String,
    /// A local server's, where it says which port it has.
    pub home: Option<Home>,
    pub end_user: Option<String>,
}

/// The server's answer, when that is an error.
#[derive(Debug)]
pub struct Refused {
    pub status: StatusCode,
    message: String,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refused {}

pub fn refused_with(error: &anyhow::Error, status: StatusCode) -> bool {
    error
        .downcast_ref::<Refused>()
        .is_some_and(|refused| refused.status == status)
}

/// Bytes as one part of a path or a query.
pub fn encode(text: impl AsRef<[u8]>) -> String {
    percent_encoding::percent_encode(text.as_ref(), percent_encoding::NON_ALPHANUMERIC).to_string()
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

impl Client {
    /// The server at `DORMOUSE_URL`, or else the home's.
    pub fn find() -> anyhow::Result<Self> {
        let Some(url) = variable("DORMOUSE_URL") else {
            return Self::local(Home::from_env()?, variable("DORMOUSE_KEY"));
        };
        anyhow::ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "DORMOUSE_URL must start with http:// or https://"
        );
        Self::new(
            url,
            variable("DORMOUSE_KEY").context("DORMOUSE_URL is set, so DORMOUSE_KEY must be too")?,
            None,
        )
    }

    /// With no `key`, it is the operator.
    pub fn local(home: Home, key: Option<String>) -> anyhow::Result<Self> {
        let address = home.address()?;
        let address = address.with_context(|| {
            let service = Home::of_service()
                .filter(|_| !home.is_the_services())
                .map(|_| ", or reach the package's service with `sudo`");
            format!(
                "no server is running on {}; start one with `dormouse up`{}",
                home.root.display(),
                service.unwrap_or_default()
            )
        })?;
        Self::new(address.url, key.map_or_else(|| home.key(), Ok)?, Some(home))
    }

    fn new(url: String, key: String, home: Option<Home>) -> anyhow::Result<Self> {
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(Duration::from_secs(10));
        if url.starts_with("http://") {
            http = http.tls_certs_only([]); // Loading the system's roots would take longer than most commands do.
        }
        let http = http.redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(Self {
            http,
            url: Arc::new(Mutex::new(url.trim_end_matches('/').to_owned())),
            key,
            home,
            end_user: None,
        })
    }

    pub fn acting_for(self, end_user: Option<String>) -> Self {
        Self { end_user, ..self }
    }

    /// A client with no end user, for what belongs to the user alone, such as agents and templates.
    pub fn for_user(&self) -> Self {
        self.clone().acting_for(None)
    }

    pub fn url(&self) -> String {
        self.url
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .http
            .request(method, self.url() + path)
            .bearer_auth(&self.key);
        self.end_user.iter().fold(request, |request, id| {
            request.header(END_USER_HEADER, id.as_bytes())
        })
    }

    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let response =
            response.with_context(|| format!("no answer from the server at {}", self.url()))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response
            .json::<serde_json::Value>()
            .await
            .unwrap_or_default();
        let message = body["message"].as_str().map_or_else(
            || format!("{} answered {status}", self.url()),
            str::to_owned,
        );
        Err(Refused { status, message }.into())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        Ok(self
            .send(self.request(Method::GET, path))
            .await?
            .json()
            .await?)
    }

    pub async fn post(&self, path: &str, body: &impl Serialize) -> anyhow::Result<Response> {
        self.send(self.request(Method::POST, path).json(body)).await
    }

    pub async fn delete(&self, path: &str) -> anyhow::Result<()> {
        let response = self.send(self.request(Method::DELETE, path)).await?;
        if let Some(notice) = response.headers().get(dormouse_api::memory::NOTICE_HEADER) {
            let notice = String::from_utf8_lossy(notice.as_bytes());
            crate::output::note(format_args!(
                "warning: {notice}; `dormouse memory unsaved ls` lists it"
            ));
        }
        Ok(())
    }

    /// For a request that may be repeated: it is, until a server answers. Sandboxes outlive a server's restart.
    pub async fn persist(&self, request: impl Fn() -> RequestBuilder) -> anyhow::Result<Response> {
        let mut gone = None;
        loop {
            let sent = match self.relocate() {
                Ok(()) => self.send(request()).await,
                Err(gone) => Err(gone),
            };
            match sent {
                Err(error)
                    if !error.is::<Refused>()
                        && gone.is_none_or(|since: Instant| since.elapsed() < COMEBACK) => {}
                done => return done,
            }
            gone.get_or_insert_with(|| {
                output::note("the server has gone; waiting for it to come back");
                Instant::now()
            });
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// A local server may come back on another port, and its old one may be anyone's by then.
    fn relocate(&self) -> anyhow::Result<()> {
        if let Some(home) = &self.home {
            *self.url.lock().unwrap_or_else(PoisonError::into_inner) =
                home.address()?.context("the server is not running")?.url;
        }
        Ok(())
    }

    pub async fn enter(&self, sandbox: &str) -> anyhow::Result<Inside> {
        self.inside(self.get(&format!("/sandboxes/{}", encode(sandbox))).await?)
    }

    pub fn inside(&self, sandbox: Sandbox) -> anyhow::Result<Inside> {
        Ok(Inside {
            client: self.clone(),
            token: sandbox
                .envd_access_token
                .context("the server gave no access token")?,
            id: sandbox.id,
        })
    }
}

/// A client of one sandbox's processes and files.
#[derive(Clone)]
pub struct Inside {
    pub client: Client,
    pub id: String,
    token: String,
}

impl Inside {
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .http
            .request(method, self.client.url() + path)
            .header(SANDBOX_HEADER, &self.id)
            .header(TOKEN_HEADER, &self.token)
    }
}

/// A streamed answer, line by line.
pub struct Lines {
    response: Response,
    buffer: Vec<u8>,
}

impl Lines {
    pub fn new(response: Response) -> Self {
        Self {
            response,
            buffer: Vec::new(),
        }
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> reqwest::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.buffer.drain(..=end).collect()));
            }
            let Some(chunk) = self.response.chunk().await? else {
                return Ok(None);
            };
            self.buffer.extend_from_slice(&chunk);
        }
    }
}
