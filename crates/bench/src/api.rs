//! The server's public API, as a program that keeps its connections open would use it.

use anyhow::{Context, bail, ensure};
use dormouse_api::process::{
    Config, Data, Envelope, ProcessEvent, SANDBOX_HEADER, STREAM_TYPE, Start, Streamed,
    TOKEN_HEADER,
};
use dormouse_api::sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

pub struct Api {
    http: reqwest::Client,
    pub url: String,
    pub key: String,
}

pub async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    let response = request.send().await?;
    let (status, path) = (response.status(), response.url().path().to_owned());
    ensure!(
        status.is_success(),
        "{path} answered {status}: {}",
        response.text().await?
    );
    Ok(response)
}

impl Api {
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

    pub async fn call(&self, method: Method, path: &str, body: Value) -> anyhow::Result<Response> {
        send(
            self.http
                .request(method, format!("{}{path}", self.url))
                .bearer_auth(&self.key)
                .json(&body),
        )
        .await
    }

    pub async fn post(&self, path: &str, body: Value) -> anyhow::Result<Response> {
        self.call(Method::POST, path, body).await
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Response> {
        send(
            self.http
                .get(format!("{}{path}", self.url))
                .bearer_auth(&self.key),
        )
        .await
    }

    pub fn inside(&self, sandbox: &Sandbox, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .http
            .request(method, format!("{}{path}", self.url))
            .header(SANDBOX_HEADER, &sandbox.id);
        request.header(
            TOKEN_HEADER,
            sandbox.envd_access_token.as_deref().unwrap_or_default(),
        )
    }

    /// Returns once `/bin/true` has exited in it. With no `ram_mib` it has the default size.
    pub async fn create(&self, ram_mib: Option<u64>) -> anyhow::Result<Sandbox> {
        let sandbox = self
            .post("/v2/sandboxes", json!({"memoryMB": ram_mib}))
            .await?
            .json()
            .await?;
        self.run_true(&sandbox).await.map(|()| sandbox)
    }

    pub async fn sleep(&self, sandbox: &Sandbox, keep_ram: bool) -> anyhow::Result<()> {
        let pause = json!({"memory": keep_ram, "dormouse": {"force": !keep_ram}});
        self.post(&format!("/sandboxes/{}/pause", sandbox.id), pause)
            .await
            .map(drop)
    }

    pub async fn list(&self) -> anyhow::Result<Vec<Sandbox>> {
        Ok(self.get("/v2/sandboxes").await?.json().await?)
    }

    pub async fn delete(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        self.call(
            Method::DELETE,
            &format!("/sandboxes/{}", sandbox.id),
            Value::Null,
        )
        .await
        .map(drop)
    }

    pub async fn delete_all(&self) -> anyhow::Result<()> {
        stream::iter(&self.list().await?)
            .map(Ok)
            .try_for_each_concurrent(4, |sandbox| self.delete(sandbox))
            .await
    }

    pub async fn run_true(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        self.run(sandbox, &["/bin/true"]).await.map(drop)
    }

    /// What a command prints. It must succeed.
    pub async fn run(&self, sandbox: &Sandbox, argv: &[&str]) -> anyhow::Result<String> {
        self.run_until(sandbox, argv, |_| false).await
    }

    /// The same, but it also returns as soon as the output is `enough`.
    pub async fn run_until(
        &self,
        sandbox: &Sandbox,
        argv: &[&str],
        enough: fn(&str) -> bool,
    ) -> anyhow::Result<String> {
        let process = Config {
            cmd: argv[0].into(),
            args: argv[1..].iter().map(|&word| word.into()).collect(),
            ..Config::default()
        };
        let start = Envelope::Message(Start {
            process,
            stdin: Some(false),
            ..Start::default()
        })
        .encode()?;
        let request = self
            .inside(sandbox, Method::POST, "/process.Process/Start")
            .header(CONTENT_TYPE, STREAM_TYPE);
        let (mut response, mut buffer, mut output) =
            (send(request.body(start)).await?, Vec::new(), String::new());
        while !enough(&output) {
            match Envelope::<Streamed>::take(&mut buffer).transpose()? {
                None => buffer.extend(response.chunk().await?.context("the output broke off")?),
                Some(Envelope::Message(Streamed { event })) => match event {
                    ProcessEvent::Data(Data::Stdout(bytes) | Data::Stderr(bytes)) => {
                        output += &String::from_utf8_lossy(&bytes.0);
                    }
                    ProcessEvent::End {
                        exit_code, status, ..
                    } => {
                        ensure!(
                            exit_code == 0,
                            "`{}` ended with {status}: {output}",
                            argv[0]
                        );
                    }
                    _ => {}
                },
                Some(Envelope::End(end)) => match end.error {
                    Some(error) => bail!("cannot run `{}`: {}", argv[0], error.message),
                    // Reading to the end frees the connection for the next request.
                    None => return Ok(response.bytes().await.map(|_| output)?),
                },
            }
        }
        Ok(output)
    }
}
