//! MCP's streamable HTTP transport, sent through the gateway's guard.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_base::clip;
use dormouse_gateway::Gateway;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rmcp::ServiceError;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};
use sse_stream::{Sse, SseStream};

use super::MAX_MESSAGE_BYTES;
use crate::body::read_body;
use crate::reply::ConnectionError;

const SESSION_HEADER: &str = "mcp-session-id";

type Headers = HashMap<HeaderName, HeaderValue>;
type TransportError = StreamableHttpError<ConnectionError>;
type EventStream = BoxStream<'static, Result<Sse, sse_stream::Error>>;

/// The HTTP client of one session. Its clones share their state.
#[derive(Clone)]
pub struct Remote {
    gateway: Arc<Gateway>,
    /// The header that carries the key unchanged, in place of `Authorization: Bearer`.
    key_header: Option<String>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    key: Option<String>,
    /// The error of the latest request that failed, by which a failed handshake is explained.
    last_error: Option<ConnectionError>,
    is_retired: bool,
}

/// What became of the very HTTP request that made an MCP request fail.
pub fn cause_of(error: &ServiceError) -> Option<ConnectionError> {
    let ServiceError::TransportSend(error) = error else {
        return None;
    };
    match error.error.downcast_ref::<TransportError>()? {
        StreamableHttpError::Client(cause) => Some(cause.clone()),
        _ => None,
    }
}

impl Remote {
    pub fn new(gateway: Arc<Gateway>, key_header: Option<String>, key: Option<String>) -> Self {
        let state = State {
            key,
            ..State::default()
        };
        Self {
            gateway,
            key_header,
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// Uses `key` from now on. Returns whether the session is still in use.
    pub fn resume(&self, key: Option<String>) -> bool {
        let mut state = self.state.lock();
        state.key = key;
        !state.is_retired
    }

    /// Takes the session out of use.
    pub fn retire(&self) {
        self.state.lock().is_retired = true;
    }

    pub fn take_last_error(&self) -> Option<ConnectionError> {
        self.state.lock().last_error.take()
    }

    /// Remembers an error, and wraps it for `rmcp`.
    fn report(&self, error: ConnectionError) -> TransportError {
        self.state.lock().last_error = Some(error.clone());
        StreamableHttpError::Client(error)
    }

    fn with_key(&self, request: http::request::Builder) -> http::request::Builder {
        let key = self.state.lock().key.clone();
        match (key, &self.key_header) {
            (Some(key), Some(name)) => request.header(name.as_str(), key),
            (Some(key), None) => request.header("authorization", format!("Bearer {key}")),
            (None, _) => request,
        }
    }

    async fn send(
        &self,
        method: Method,
        url: &str,
        session: Option<&str>,
        headers: Headers,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>, TransportError> {
        let mut request = http::Request::builder()
            .method(method)
            .uri(url)
            .header("user-agent", "dormouse")
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json");
        request = self.with_key(request);
        if let Some(session) = session {
            request = request.header(SESSION_HEADER, session);
        }
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request
            .body(body)
            .map_err(|error| self.report(ConnectionError::failed(error)))?;

        let error = match self.gateway.open(request).await {
            Ok(response) => match refusal_in(&response, session) {
                Some(refusal) => refusal,
                None => return Ok(response),
            },
            Err(error) if error.may_have_been_sent() => ConnectionError::Unknown(error.to_string()),
            Err(error) => ConnectionError::failed(error),
        };
        Err(self.report(error))
    }
}

impl StreamableHttpClient for Remote {
    type Error = ConnectionError;

    async fn post_message(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _auth_token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, TransportError> {
        let body = serde_json::to_vec(&message)?;
        let response = self
            .send(Method::POST, &url, session.as_deref(), headers, body)
            .await?;
        let status = response.status();
        let new_session = header(&response, SESSION_HEADER);

        if status.is_success() {
            let expects_answer = matches!(message, ClientJsonRpcMessage::Request(_));
            if status == StatusCode::ACCEPTED || !expects_answer {
                return Ok(StreamableHttpPostResponse::Accepted);
            }
            let content_type = header(&response, "content-type").unwrap_or_default();
            if content_type.starts_with("text/event-stream") {
                return Ok(StreamableHttpPostResponse::Sse(
                    events(response),
                    new_session,
                ));
            }
        }

        let location = header(&response, "location");
        let body = read_body(response.into_body(), MAX_MESSAGE_BYTES)
            .await
            .map_err(|error| self.report(ConnectionError::Unknown(error.to_string())))?;
        if status.is_success()
            && let Ok(answer) = serde_json::from_slice::<ServerJsonRpcMessage>(&body)
        {
            return Ok(StreamableHttpPostResponse::Json(answer, new_session));
        }
        Err(self.report(unexpected_answer(status, location, &body)))
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        _auth_token: Option<String>,
        headers: Headers,
    ) -> Result<(), TransportError> {
        self.send(Method::DELETE, &url, Some(&session), headers, Vec::new())
            .await?;
        Ok(())
    }

    /// Opens a stream only to resume an answer that broke off. Nothing that a server sends of its
    /// own accord is wanted.
    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        _auth_token: Option<String>,
        mut headers: Headers,
    ) -> Result<EventStream, TransportError> {
        let Some(Ok(last_event_id)) = last_event_id.map(|id| id.parse::<HeaderValue>()) else {
            return Err(StreamableHttpError::ServerDoesNotSupportSse);
        };
        headers.insert(HeaderName::from_static("last-event-id"), last_event_id);

        let response = self
            .send(Method::GET, &url, session.as_deref(), headers, Vec::new())
            .await?;
        if !response.status().is_success() {
            return Err(StreamableHttpError::ServerDoesNotSupportSse);
        }
        Ok(events(response))
    }
}

fn header(response: &Response<Incoming>, name: &str) -> Option<String> {
    let value = response.headers().get(name)?.to_str().ok()?;
    Some(value.to_owned())
}

fn events(response: Response<Incoming>) -> EventStream {
    let body = Limited::new(response.into_body(), MAX_MESSAGE_BYTES);
    SseStream::new(body.map_err(std::io::Error::other)).boxed()
}

/// The error for a response that refuses the request's key or its session.
fn refusal_in(response: &Response<Incoming>, session: Option<&str>) -> Option<ConnectionError> {
    match response.status() {
        StatusCode::UNAUTHORIZED => {
            let challenge = header(response, "www-authenticate").unwrap_or_default();
            Some(ConnectionError::Unauthorized { challenge })
        }
        StatusCode::NOT_FOUND if session.is_some() => Some(ConnectionError::SessionExpired),
        _ => None,
    }
}

/// The error for a response that is not MCP. Only a 3xx or a 4xx says that nothing was done.
fn unexpected_answer(status: StatusCode, location: Option<String>, body: &[u8]) -> ConnectionError {
    let reason = match location {
        Some(location) if status.is_redirection() => {
            let location = clip(&location, 200);
            format!("its server has moved to {location}; add it with that URL")
        }
        _ => {
            let excerpt = clip(String::from_utf8_lossy(body).trim(), 300);
            format!("its server answered {status}, and not as MCP does: {excerpt}")
        }
    };
    if status.is_client_error() || status.is_redirection() {
        ConnectionError::Failed(reason)
    } else {
        ConnectionError::Unknown(reason)
    }
}
