//! Clients for model APIs, which are reached through the gateway's guard or in a sandbox. It knows nothing of chats or memory.

mod anthropic;
mod message;
mod openai;
mod reply;

use std::time::Duration;

use async_trait::async_trait;
use dormouse_gateway::Gateway;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use message::{
    Answer, Call, Delta, Incomplete, Message, Part, Prompt, Role, Stop, Tool, Usage,
};
pub use reply::{Failure, Reply};

const PATIENCE: Duration = Duration::from_secs(600);
const MAX_ANSWER: usize = 8 << 20;
/// A limit on output tokens that leaves room for long thinking before a short answer. Thinking counts towards the
/// limit, and some models do not let it be turned off.
pub const AMPLE_TOKENS: u64 = 32_000;
/// A limit on output tokens that even the oldest models accept.
const MODEST_TOKENS: u64 = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// The Messages API.
    #[default]
    Anthropic,
    /// Chat completions, which Ollama and llama.cpp have too.
    OpenAi,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Anthropic, Self::OpenAi];

    pub fn maker(self) -> &'static str {
        match self {
            Self::Anthropic => "api.anthropic.com",
            Self::OpenAi => "api.openai.com",
        }
    }

    /// What its maker's key is usually called.
    pub fn secret(self) -> &'static str {
        match self {
            Self::Anthropic => "ANTHROPIC_API_KEY",
            Self::OpenAi => "OPENAI_API_KEY",
        }
    }

    pub fn usual_model(self) -> &'static str {
        match self {
            Self::Anthropic => "claude-sonnet-5-6",
            Self::OpenAi => "gpt-5.5",
        }
    }
}

/// How requests get to a model.
#[async_trait]
pub trait Route: Send + Sync {
    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        has_key: bool,
    ) -> Result<http::Response<Incoming>, String>;
}

#[async_trait]
impl Route for Gateway {
    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        has_key: bool,
    ) -> Result<http::Response<Incoming>, String> {
        if has_key {
            self.open(request).await
        } else {
            self.open_as_it_says(request).await
        }
    }
}

#[derive(Debug, Clone)]
pub struct Model {
    pub api: Api,
    pub name: String,
    /// Up to and with its `/v1`. With none, that of the API's maker.
    pub url: Option<String>,
}

impl Model {
    async fn post(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        body: &Value,
    ) -> Result<http::Response<Incoming>, String> {
        let (path, key) = match self.api {
            Api::Anthropic => ("messages", key.map(|key| ("x-api-key", key.to_owned()))),
            Api::OpenAi => (
                "chat/completions",
                key.map(|key| ("authorization", format!("Bearer {key}"))),
            ),
        };
        let base = self
            .url
            .clone()
            .unwrap_or_else(|| format!("https://{}/v1", self.api.maker()));
        let request = http::Request::post(format!("{}/{path}", base.trim_end_matches('/')))
            .header("content-type", "application/json");
        let version =
            (self.api == Api::Anthropic).then(|| ("anthropic-version", "2023-06-01".to_owned()));
        let request = key
            .iter()
            .chain(&version)
            .fold(request, |request, (name, value)| {
                request.header(*name, value)
            });
        let request = request
            .body(body.to_string().into())
            .map_err(|error| error.to_string())?;
        route.send(request, key.is_some()).await
    }

    /// Asks once. Whether to ask again after a failure is the caller's choice.
    pub async fn stream(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        prompt: &Prompt<'_>,
    ) -> Result<Reply, Failure> {
        let mut body = match self.api {
            Api::Anthropic => anthropic::request(self, prompt),
            Api::OpenAi => openai::request(self, prompt),
        };
        loop {
            let posted = tokio::time::timeout(PATIENCE, self.post(route, key, &body)).await;
            let response = posted
                .unwrap_or_else(|_| Err("it gave no answer in time".into()))
                .map_err(Failure::unreachable)?;
            match Reply::of(self.api, key, response).await {
                Err(Failure::Final(why))
                    if self.api == Api::OpenAi && openai::amend(&mut body, &why) => {}
                done => return done,
            }
        }
    }

    /// Asks one question, with no tools. Returns the answer's text only if the model finished it.
    pub async fn complete(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        instructions: &str,
        text: &str,
    ) -> Result<String, String> {
        let question = json!({"role": "user", "content": text});
        let mut request = match self.api {
            Api::Anthropic => {
                json!({"model": self.name, "max_tokens": AMPLE_TOKENS, "system": instructions, "messages": [question]})
            }
            // With no limit given, the model's own applies.
            Api::OpenAi => {
                json!({"model": self.name, "messages": [{"role": "system", "content": instructions}, question]})
            }
        };
        let (mut status, mut body) = self.exchange(route, key, &request).await?;
        let is_limit_refused = body["error"]["message"]
            .as_str()
            .is_some_and(|why| why.contains("max_tokens"));
        if self.api == Api::Anthropic && is_limit_refused {
            request["max_tokens"] = MODEST_TOKENS.into();
            (status, body) = self.exchange(route, key, &request).await?;
        }
        if !status.is_success() {
            // Only the error's type is passed on, since its message may repeat the key.
            let kind = body["error"]["type"].as_str().unwrap_or_default();
            return Err(format!("it answered {status} {kind}").trim_end().into());
        }
        let answer = match self.api {
            Api::Anthropic => anthropic::answer(&body),
            Api::OpenAi => openai::answer(&body),
        };
        answer.whole_text().map_err(|why| why.to_string())
    }

    /// Makes a request that is not streamed. A body that is not JSON is returned as `null`.
    async fn exchange(
        &self,
        route: &dyn Route,
        key: Option<&str>,
        request: &Value,
    ) -> Result<(http::StatusCode, Value), String> {
        let exchange = async {
            let (head, body) = self.post(route, key, request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER)
                .collect()
                .await
                .map_err(|_| "its answer is cut short")?
                .to_bytes();
            Ok::<_, String>((
                head.status,
                serde_json::from_slice::<Value>(&body).unwrap_or_default(),
            ))
        };
        tokio::time::timeout(PATIENCE, exchange)
            .await
            .map_err(|_| "it gave no answer in time")?
    }
}
