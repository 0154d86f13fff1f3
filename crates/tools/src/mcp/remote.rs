//! Streamable HTTP, through the gateway's guard.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use dormouse_gateway::Gateway;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use rmcp::ServiceError;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};
use sse_stream::{Sse, SseStream};

use super::{MAX_MESSAGE, Trouble};
use crate::{clip, lock, read_body};

const SESSION: &str = "mcp-session-id";

type Headers = HashMap<HeaderName, HeaderValue>;
type Outcome<T> = Result<T, StreamableHttpError<Refused>>;

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.clone().text())]
pub struct Refused(Trouble);

#[derive(Clone)]
pub struct Remote {
    gateway: Arc<Gateway>,
    header: Option<String>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    key: Option<String>,
    last_trouble: Option<Trouble>,
    is_retired: bool,
}

/// What became of the very request that failed.
pub fn trouble_in(error: &ServiceError) -> Option<Trouble> {
    let ServiceError::TransportSend(error) = error else {
        return None;
    };
    match error.error.downcast_ref::<StreamableHttpError<Refused>>()? {
        StreamableHttpError::Client(Refused(trouble)) => Some(trouble.clone()),
        _ => None,
    }
}

fn header(response: &Response<Incoming>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.into())
}

fn events(response: Response<Incoming>) -> BoxStream<'static, Result<Sse, sse_stream::Error>> {
    SseStream::new(Limited::new(response.into_body(), MAX_MESSAGE).map_err(std::io::Error::other))
        .boxed()
}

impl Remote {
    pub fn new(gateway: Arc<Gateway>, header: Option<String>, key: Option<String>) -> Self {
        Self {
            gateway,
            header,
            state: Arc::new(Mutex::new(State {
                key,
                ..State::default()
            })),
        }
    }

    pub fn resume(&self, key: Option<String>) -> bool {
        let mut state = lock(&self.state);
        state.key = key;
        !state.is_retired
    }

    pub fn retire(&self) {
        lock(&self.state).is_retired = true;
    }

    pub fn last_trouble(&self) -> Option<Trouble> {
        lock(&self.state).last_trouble.take()
    }

    fn refused(&self, trouble: Trouble) -> StreamableHttpError<Refused> {
        lock(&self.state).last_trouble = Some(trouble.clone());
        StreamableHttpError::Client(Refused(trouble))
    }

    async fn send(
        &self,
        method: Method,
        url: &str,
        session: Option<&str>,
        more: Headers,
        body: Vec<u8>,
    ) -> Outcome<Response<Incoming>> {
        let key = lock(&self.state).key.clone();
        let key = key.map(|key| {
            self.header.as_deref().map_or_else(
                || ("authorization", format!("Bearer {key}")),
                |name| (name, key.clone()),
            )
        });
        let request = http::Request::builder()
            .method(method)
            .uri(url)
            .header("user-agent", "dormouse");
        let request = request
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        let request = key
            .into_iter()
            .chain(session.map(|id| (SESSION, id.into())))
            .fold(request, |request, (name, value)| {
                request.header(name, value)
            });
        let request = more.into_iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        });
        let request = request
            .body(body)
            .map_err(|error| self.refused(Trouble::failed(error)))?;
        let response = self.gateway.open(request).await.map_err(|why| {
            let was_never_sent = !why.may_have_been_sent();
            let why = why.to_string();
            self.refused(if was_never_sent {
                Trouble::Failed(why)
            } else {
                Trouble::Unknown(why)
            })
        })?;
        match response.status() {
            StatusCode::UNAUTHORIZED => Err(self.refused(Trouble::SignIn(
                header(&response, "www-authenticate").unwrap_or_default(),
            ))),
            StatusCode::NOT_FOUND if session.is_some() => Err(self.refused(Trouble::Stale)),
            _ => Ok(response),
        }
    }
}

impl StreamableHttpClient for Remote {
    type Error = Refused;

    async fn post_message(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        more: Headers,
    ) -> Outcome<StreamableHttpPostResponse> {
        let response = self
            .send(
                Method::POST,
                &url,
                session.as_deref(),
                more,
                serde_json::to_vec(&message)?,
            )
            .await?;
        let (status, session, moved) = (
            response.status(),
            header(&response, SESSION),
            header(&response, "location"),
        );
        if status.is_success()
            && (status == StatusCode::ACCEPTED
                || !matches!(message, ClientJsonRpcMessage::Request(_)))
        {
            return Ok(StreamableHttpPostResponse::Accepted);
        }
        if status.is_success()
            && header(&response, "content-type")
                .is_some_and(|kind| kind.starts_with("text/event-stream"))
        {
            return Ok(StreamableHttpPostResponse::Sse(events(response), session));
        }
        let body = read_body(response.into_body(), MAX_MESSAGE)
            .await
            .map_err(|why| self.refused(Trouble::Unknown(why)))?;
        if let Ok(answer) = serde_json::from_slice::<ServerJsonRpcMessage>(&body)
            && status.is_success()
        {
            return Ok(StreamableHttpPostResponse::Json(answer, session));
        }
        let why = match moved {
            Some(to) if status.is_redirection() => {
                format!(
                    "its server has moved to {}; add it with that URL",
                    clip(&to, 200)
                )
            }
            _ => format!(
                "its server answered {status}, and not as MCP does: {}",
                clip(String::from_utf8_lossy(&body).trim(), 300)
            ),
        };
        Err(
            self.refused(if status.is_client_error() || status.is_redirection() {
                Trouble::Failed(why)
            } else {
                Trouble::Unknown(why)
            }),
        )
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        more: Headers,
    ) -> Outcome<()> {
        self.send(Method::DELETE, &url, Some(&session), more, Vec::new())
            .await
            .map(drop)
    }

    /// Only to take up an answer that broke off. We want nothing that a server says of its own accord.
    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        after: Option<String>,
        _: Option<String>,
        mut more: Headers,
    ) -> Outcome<BoxStream<'static, Result<Sse, sse_stream::Error>>> {
        let after = after
            .and_then(|id| id.parse().ok())
            .ok_or(StreamableHttpError::ServerDoesNotSupportSse)?;
        more.insert(HeaderName::from_static("last-event-id"), after);
        let response = self
            .send(Method::GET, &url, session.as_deref(), more, Vec::new())
            .await?;
        if response.status().is_success() {
            Ok(events(response))
        } else {
            Err(StreamableHttpError::ServerDoesNotSupportSse)
        }
    }
}
