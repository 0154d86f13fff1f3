//! JSON-RPC messages, one to a line: parses the harness's, and queues ours in the cursor's outbox.
//!
//! Invariant: no I/O. A queued message is stored with the cursor before the connection sends it.

use agent_client_protocol_schema::v1::{self, ErrorCode, JsonRpcMessage, RequestId};
use dormouse_base::{canonical_json, clip};
use serde::Serialize;
use serde_json::{Map, Value};

use super::error::Refusal;
use super::incoming::{self, ErrorObject};
use super::lenient;
use crate::turn::ProcessCursor;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";
/// The id of a harness's request is bounded because it is stored while its approval is open.
const MAX_ID: usize = 256;
const MAX_METHOD: usize = 100;
const MAX_ERROR_MESSAGE: usize = 2000;
/// What harnesses say about an unknown session if they do not use ACP's code for it.
const UNKNOWN_SESSION_PHRASES: [&str; 3] =
    ["session not found", "unknown session", "no such session"];

/// A message from the harness.
pub enum Message {
    Request {
        id: Value,
        method: String,
        params: Value,
    },
    Notification {
        method: String,
        params: Value,
    },
    Response {
        id: Value,
        result: Result<Value, Refusal>,
    },
}

impl Message {
    /// Returns `None` if the line is not a JSON-RPC message.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        let mut fields: Map<String, Value> = serde_json::from_slice(line).ok()?;
        let id = fields.remove("id").filter(is_valid_id);

        match fields.remove("method") {
            Some(Value::String(method)) => {
                let params = fields.remove("params").unwrap_or_default();
                match id {
                    Some(id) => Some(Self::Request { id, method, params }),
                    None => Some(Self::Notification { method, params }),
                }
            }
            Some(_) => None,
            None => {
                let result = match fields.remove("error") {
                    None | Some(Value::Null) => Ok(fields.remove("result")?),
                    Some(error) => Err(refusal(lenient::read(error))),
                };
                Some(Self::Response { id: id?, result })
            }
        }
    }

    /// Whether the message tells of something said or done, rather than a harness's bookkeeping.
    pub fn is_conversation(&self) -> bool {
        match self {
            Self::Notification { params, .. } => incoming::is_conversation(params),
            _ => false,
        }
    }
}

fn is_valid_id(id: &Value) -> bool {
    match id {
        Value::Number(_) => true,
        Value::String(text) => text.len() <= MAX_ID,
        _ => false,
    }
}

fn refusal(error: ErrorObject) -> Refusal {
    let mut message = error
        .message
        .unwrap_or_else(|| "an error with no message".into());
    if let Some(detail) = error_detail(&error.data)
        && !message.contains(detail)
    {
        message += &format!(": {detail}");
    }

    let lowercase = message.to_lowercase();
    let says_unknown_session = UNKNOWN_SESSION_PHRASES
        .iter()
        .any(|phrase| lowercase.contains(phrase));
    Refusal {
        message: printable(&message, MAX_ERROR_MESSAGE),
        is_unknown_session: says_unknown_session || error.code == Some(ErrorCode::ResourceNotFound),
    }
}

/// Finds the explanation in an error's free-form `data`.
fn error_detail(data: &Value) -> Option<&str> {
    [Some(data), data.get("message"), data.get("details")]
        .into_iter()
        .flatten()
        .find_map(Value::as_str)
}

/// Bounds a harness's text, and replaces the control characters that could drive a terminal.
pub fn printable(text: &str, limit: usize) -> String {
    clip(text, limit).replace(|letter: char| letter.is_control() && letter != '\n', "?")
}

/// A response to the harness. The schema's own cannot echo an id that is a number but no `i64`.
#[derive(Serialize)]
#[serde(untagged)]
enum Response<T> {
    Success { id: Value, result: T },
    Failure { id: Value, error: v1::Error },
}

/// Queues a request, and returns its id.
pub fn request(process: &mut ProcessCursor, method: &str, params: impl Serialize) -> u64 {
    process.last_request += 1;
    let request = v1::Request {
        id: RequestId::Number(i64::try_from(process.last_request).unwrap_or(i64::MAX)),
        method: method.into(),
        params: Some(params),
    };
    queue(process, request);
    process.last_request
}

/// Queues a notification.
pub fn notify(process: &mut ProcessCursor, method: &str, params: impl Serialize) {
    let notification = v1::Notification {
        method: method.into(),
        params: Some(params),
    };
    queue(process, notification);
}

/// Queues the result of the harness's request `id`.
pub fn respond(process: &mut ProcessCursor, id: Value, result: impl Serialize) {
    queue(process, Response::Success { id, result });
}

/// Queues the error for a request of a method that we do not offer.
pub fn reject_method(process: &mut ProcessCursor, id: Value, method: &str) {
    let message = format!("{} is not offered", clip(method, MAX_METHOD));
    let error = v1::Error::new(ErrorCode::MethodNotFound.into(), message);
    queue(process, Response::<()>::Failure { id, error });
}

fn queue(process: &mut ProcessCursor, message: impl Serialize) {
    process.outbox += &canonical_json(&JsonRpcMessage::wrap(message));
    process.outbox.push('\n');
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_message_is_recognised() {
        let response = Message::parse(b"\xEF\xBB\xBF{\"id\":1,\"result\":null}\r");
        assert!(matches!(
            response,
            Some(Message::Response { result: Ok(_), .. })
        ));

        let request = Message::parse(br#"{"id":"a","method":"m"}"#);
        assert!(matches!(request, Some(Message::Request { .. })));

        let notification = Message::parse(br#"{"method":"m"}"#);
        assert!(matches!(notification, Some(Message::Notification { .. })));
    }

    #[test]
    fn garbage_is_no_message() {
        let too_deep = format!(r#"{{"method":"m","params":{}"#, "[".repeat(100_000));
        for garbage in [
            "hello",
            "[]",
            "{}",
            "7",
            r#"{"id":1}"#,
            r#"{"method":5}"#,
            &too_deep,
        ] {
            assert!(
                Message::parse(garbage.as_bytes()).is_none(),
                "{garbage:.40}"
            );
        }
    }

    #[test]
    fn an_errors_code_can_say_that_the_session_is_unknown() {
        assert!(refusal(lenient::read(json!({"code": -32002}))).is_unknown_session);
    }

    #[test]
    fn a_request_is_one_line_of_json_rpc() {
        let mut process = ProcessCursor::default();
        assert_eq!(request(&mut process, "m", json!({})), 1);
        let expected = r#"{"id":1,"jsonrpc":"2.0","method":"m","params":{}}"#;
        assert_eq!(process.outbox, format!("{expected}\n"));
    }

    #[test]
    fn a_rejection_echoes_the_requests_id() {
        let mut process = ProcessCursor::default();
        reject_method(&mut process, json!(1.5), "m");
        let sent: Value = serde_json::from_str(&process.outbox).unwrap();
        let error = json!({"code": -32601, "message": "m is not offered"});
        assert_eq!(sent, json!({"jsonrpc": "2.0", "id": 1.5, "error": error}));
    }
}
