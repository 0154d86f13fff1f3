//! Reaches the processes and files of one sandbox, whose routes take its access token.

use anyhow::Context;
use dormouse_api::process::{SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_api::sandbox::Sandbox;
use reqwest::{Method, RequestBuilder};

use super::{Client, encode};

/// The path of a sandbox in the API, from its id or its name.
pub fn sandbox_path(sandbox: &str) -> String {
    format!("/sandboxes/{}", encode(sandbox))
}

/// A client of one sandbox's processes and files.
#[derive(Clone)]
pub struct SandboxClient {
    pub client: Client,
    pub id: String,
    token: String,
}

impl SandboxClient {
    /// Looks a sandbox up by its id or its name.
    pub async fn find(client: &Client, sandbox: &str) -> anyhow::Result<Self> {
        let sandbox = client.get(&sandbox_path(sandbox)).await?;
        Self::new(client, sandbox)
    }

    pub fn new(client: &Client, sandbox: Sandbox) -> anyhow::Result<Self> {
        let token = sandbox.envd_access_token;
        Ok(Self {
            client: client.clone(),
            id: sandbox.id,
            token: token.context("the server gave no access token")?,
        })
    }

    /// Starts a request that carries the sandbox's id and access token, in place of the key.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .http
            .request(method, self.client.url() + path)
            .header(SANDBOX_HEADER, &self.id)
            .header(TOKEN_HEADER, &self.token)
    }
}
