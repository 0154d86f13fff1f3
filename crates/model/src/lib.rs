//! Clients for model APIs, which are reached through the gateway's guard or in a sandbox.
//!
//! This crate knows nothing of chats or memory.

mod anthropic;
mod api;
mod draft;
mod failure;
mod message;
mod openai;
mod reply;
mod route;

use std::time::Duration;

use dormouse_gateway::RequestError;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use tokio::time::timeout;

pub use api::Api;
pub use failure::{CompletionError, Failure};
pub use message::{
    Answer, BadArguments, Call, Delta, IncompleteAnswer, Message, Part, Prompt, Role, Stop, Tool,
    Usage,
};
pub use reply::Reply;
pub use route::Route;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ANSWER: usize = 8 << 20;
/// A limit on output tokens that leaves room for long thinking before a short answer. Thinking
/// counts towards the limit, and some models do not let it be turned off.
pub const AMPLE_TOKENS: u64 = 32_000;
/// A limit on output tokens that even the oldest models accept.
const MODEST_TOKENS: u64 = 4096;

#[derive(Debug, Clone)]
pub struct Model {
    pub api: Api,
    pub name: String,
    /// The API's base URL, including its `/v1`. With none, the API's default host is used.
    pub url: Option<String>,
}

/// A reply that was not streamed.
struct WholeReply {
    status: StatusCode,
    /// The reply's JSON, or `null` if it is not JSON.
    body: Value,
}

impl Model {
    /// Starts a streamed answer. Whether to ask again after a failure is the caller's choice.
    pub async fn stream(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        prompt: &Prompt<'_>,
    ) -> Result<Reply, Failure> {
        let mut request = match self.api {
            Api::Anthropic => anthropic::stream_request(self, prompt),
            Api::OpenAi => openai::stream_request(self, prompt),
        };
        loop {
            let posted = timeout(REQUEST_TIMEOUT, self.post(route, key, &request)).await;
            let response = posted.unwrap_or(Err(RequestError::TimedOut))?;
            let started = Reply::start(self.api, key, response).await;
            if let Err(Failure::Permanent(reason)) = &started
                && self.api == Api::OpenAi
                && openai::amend(&mut request, reason)
            {
                tracing::debug!(model = %self.name, "a parameter was refused; asking without it");
                continue;
            }
            return started;
        }
    }

    /// Asks one question, with no tools. Returns the answer's text only if the model finished it.
    pub async fn complete(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        instructions: &str,
        question: &str,
    ) -> Result<String, CompletionError> {
        let mut request = match self.api {
            Api::Anthropic => anthropic::question_request(self, instructions, question),
            Api::OpenAi => openai::question_request(self, instructions, question),
        };
        let mut reply = self.post_and_read(route, key, &request).await?;
        if self.api == Api::Anthropic && anthropic::refuses_token_limit(&reply.body) {
            tracing::debug!(model = %self.name, "the limit on tokens was refused; lowering it");
            request["max_tokens"] = MODEST_TOKENS.into();
            reply = self.post_and_read(route, key, &request).await?;
        }

        if !reply.status.is_success() {
            // Only the error's type is passed on, since its message may repeat the key.
            let kind = string(&reply.body["error"]["type"]).to_owned();
            return Err(CompletionError::Status {
                status: reply.status,
                kind,
            });
        }
        let answer = match self.api {
            Api::Anthropic => anthropic::read_answer(&reply.body),
            Api::OpenAi => openai::read_answer(&reply.body),
        };
        Ok(answer.whole_text()?)
    }

    async fn post_and_read(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        request: &Value,
    ) -> Result<WholeReply, CompletionError> {
        let exchange = async { read_whole(self.post(route, key, request).await?).await };
        match timeout(REQUEST_TIMEOUT, exchange).await {
            Ok(outcome) => outcome,
            Err(_) => Err(RequestError::TimedOut.into()),
        }
    }

    async fn post(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        body: &Value,
    ) -> Result<Response<Incoming>, RequestError> {
        let request = self.http_request(key, body);
        let request = request.map_err(|error| RequestError::Malformed(error.to_string()))?;
        route.send(request, key.is_some()).await
    }

    fn http_request(&self, key: Option<&str>, body: &Value) -> http::Result<Request<Vec<u8>>> {
        let mut request = Request::post(self.endpoint()).header("content-type", "application/json");
        if let Some(key) = key {
            request = match self.api {
                Api::Anthropic => request.header("x-api-key", key),
                Api::OpenAi => request.header("authorization", format!("Bearer {key}")),
            };
        }
        if self.api == Api::Anthropic {
            request = request.header("anthropic-version", anthropic::VERSION);
        }
        request.body(body.to_string().into_bytes())
    }

    fn endpoint(&self) -> String {
        let path = match self.api {
            Api::Anthropic => "messages",
            Api::OpenAi => "chat/completions",
        };
        match &self.url {
            Some(base) => format!("{}/{path}", base.trim_end_matches('/')),
            None => format!("https://{}/v1/{path}", self.api.default_host()),
        }
    }
}

async fn read_whole(response: Response<Incoming>) -> Result<WholeReply, CompletionError> {
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_ANSWER)
        .collect()
        .await;
    let body = body.map_err(|_| CompletionError::Truncated)?.to_bytes();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    Ok(WholeReply { status, body })
}

/// The text of `value`, which is empty unless it is a string.
fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
