//! The server's public API, as a program that keeps its connections open would use it.

use anyhow::{Context, bail, ensure};
use dormouse_api::chat::Chat;
use dormouse_api::process::{
    Config, Data, Envelope, ProcessEvent, SANDBOX_HEADER, STREAM_TYPE, Start, Streamed,
    TOKEN_HEADER,
};
use dormouse_api::sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const CONCURRENT_DELETES: usize = 4;

pub struct Api {
    http: reqwest::Client,
    pub url: String,
    pub key: String,
}

/// Sends a request, and fails unless the answer is a success.
pub async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    let response = request.send().await?;
    let status = response.status();
    if !status.is_success() {
        let path = response.url().path().to_owned();
        let body = response.text().await?;
        bail!("{path} answered {status}: {body}");
    }
    Ok(response)
}

impl Api {
    /// A client of no server yet. Its `url` and `key` are set each time that the server starts.
    pub fn new() -> anyhow::Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()?;
        Ok(Self {
            http,
            url: String::new(),
            key: String::new(),
        })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}{path}", self.url);
        self.http.request(method, url).bearer_auth(&self.key)
    }

    /// Starts a request for a sandbox's processes or files.
    pub fn sandbox_request(&self, sandbox: &Sandbox, method: Method, path: &str) -> RequestBuilder {
        let token = sandbox.envd_access_token.as_deref().unwrap_or_default();
        self.http
            .request(method, format!("{}{path}", self.url))
            .header(SANDBOX_HEADER, &sandbox.id)
            .header(TOKEN_HEADER, token)
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Response> {
        send(self.request(Method::GET, path)).await
    }

    pub async fn get_and_read<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        Ok(self.get(path).await?.json().await?)
    }

    pub async fn post(&self, path: &str, body: Value) -> anyhow::Result<Response> {
        send(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn post_and_read<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Value,
    ) -> anyhow::Result<T> {
        Ok(self.post(path, body).await?.json().await?)
    }

    pub async fn delete_path(&self, path: &str) -> anyhow::Result<()> {
        send(self.request(Method::DELETE, path).json(&Value::Null)).await?;
        Ok(())
    }

    /// Makes a sandbox of the default size, and returns once a first command has exited in it.
    pub async fn create(&self) -> anyhow::Result<Sandbox> {
        self.create_with(json!({})).await
    }

    /// Makes a sandbox with these settings, and returns once a first command has exited in it.
    pub async fn create_with(&self, settings: Value) -> anyhow::Result<Sandbox> {
        let sandbox: Sandbox = self.post_and_read("/v2/sandboxes", settings).await?;
        self.run_true(&sandbox).await?;
        Ok(sandbox)
    }

    /// Starts a chat with an agent, and returns the chat's sandbox.
    pub async fn create_for_agent(&self, agent: &str) -> anyhow::Result<Sandbox> {
        let path = format!("/api/v1/agents/{agent}/chats");
        let chat: Chat = self.post_and_read(&path, json!({})).await?;
        self.connect(&chat.sandbox).await
    }

    /// Wakes a sandbox if need be, and returns it with its access token.
    pub async fn connect(&self, id: &str) -> anyhow::Result<Sandbox> {
        let path = format!("/sandboxes/{id}/connect");
        self.post_and_read(&path, json!({})).await
    }

    /// Puts a sandbox to sleep with its RAM saved.
    pub async fn sleep(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        let body = json!({"memory": true, "dormouse": {"force": false}});
        self.pause(sandbox, body).await
    }

    /// Ends a sandbox's machine and keeps only its disk, so that its next use is a cold boot.
    pub async fn make_cold(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        let body = json!({"memory": false, "dormouse": {"force": true}});
        self.pause(sandbox, body).await
    }

    async fn pause(&self, sandbox: &Sandbox, body: Value) -> anyhow::Result<()> {
        let path = format!("/sandboxes/{}/pause", sandbox.id);
        self.post(&path, body).await?;
        Ok(())
    }

    pub async fn list(&self) -> anyhow::Result<Vec<Sandbox>> {
        self.get_and_read("/v2/sandboxes").await
    }

    pub async fn delete(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        let path = format!("/sandboxes/{}", sandbox.id);
        self.delete_path(&path).await
    }

    pub async fn delete_all(&self) -> anyhow::Result<()> {
        let sandboxes = self.list().await?;
        stream::iter(&sandboxes)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_DELETES, |sandbox| self.delete(sandbox))
            .await
    }

    /// Starts downloading a file from a sandbox.
    pub async fn download(&self, sandbox: &Sandbox, path: &str) -> anyhow::Result<Response> {
        let route = format!("/files?path={path}");
        send(self.sandbox_request(sandbox, Method::GET, &route)).await
    }

    /// Runs `/bin/true`, which wakes or boots the sandbox if need be.
    pub async fn run_true(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        self.run(sandbox, &["/bin/true"]).await?;
        Ok(())
    }

    /// Runs a command, which must succeed, and returns its output.
    pub async fn run(&self, sandbox: &Sandbox, argv: &[&str]) -> anyhow::Result<String> {
        self.run_until(sandbox, argv, |_| false).await
    }

    /// Runs a command until it ends or its output `is_enough`, and returns that output.
    pub async fn run_until(
        &self,
        sandbox: &Sandbox,
        argv: &[&str],
        is_enough: fn(&str) -> bool,
    ) -> anyhow::Result<String> {
        let program = argv[0];
        let mut response = self.start(sandbox, program, &argv[1..]).await?;
        let mut buffer = Vec::new();
        let mut output = String::new();

        while !is_enough(&output) {
            let Some(envelope) = Envelope::<Streamed>::take(&mut buffer) else {
                let chunk = response.chunk().await?.context("the output broke off")?;
                buffer.extend_from_slice(&chunk);
                continue;
            };
            let event = match envelope? {
                Envelope::Message(message) => message.event,
                Envelope::End(end) => {
                    if let Some(error) = end.error {
                        bail!("cannot run `{program}`: {}", error.message);
                    }
                    // Reading to the end frees the connection for the next request.
                    response.bytes().await?;
                    return Ok(output);
                }
            };
            match event {
                ProcessEvent::Data(Data::Stdout(bytes) | Data::Stderr(bytes)) => {
                    output += &String::from_utf8_lossy(&bytes.0);
                }
                ProcessEvent::End {
                    exit_code, status, ..
                } => ensure!(exit_code == 0, "`{program}` ended with {status}: {output}"),
                _ => {}
            }
        }
        Ok(output)
    }

    async fn start(
        &self,
        sandbox: &Sandbox,
        program: &str,
        arguments: &[&str],
    ) -> anyhow::Result<Response> {
        let start = Start {
            process: Config {
                cmd: program.into(),
                args: arguments.iter().map(|&word| word.into()).collect(),
                ..Config::default()
            },
            stdin: Some(false),
            ..Start::default()
        };
        let request = self
            .sandbox_request(sandbox, Method::POST, "/process.Process/Start")
            .header(CONTENT_TYPE, STREAM_TYPE)
            .body(Envelope::Message(start).encode()?);
        send(request).await
    }
}
