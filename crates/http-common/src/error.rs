//! Gives each crate's errors a status, and puts them in the API's one shape.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use dormouse_api::ErrorBody;
use dormouse_api::process::ConnectError;
use dormouse_base::text::quoted;
use dormouse_link::message::FailureKind;

const RETRY_SECONDS: &str = "5";

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed request, as its client is to see it.
#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
    /// Whether the same request may work in a moment. The response then has `Retry-After`.
    is_retryable: bool,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            is_retryable: false,
        }
    }

    /// An error that is expected to pass, so that the client should send the request again soon.
    pub fn passing(status: StatusCode, message: &str) -> Self {
        Self::new(status, message).retryable()
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message.to_string())
    }

    /// The error for an option or a feature of E2B's that dormouse does not have.
    pub fn unsupported(option: &str) -> Self {
        let option = quoted(option);
        Self::invalid(format!(
            "dormouse does not support {option}; its docs/builder/e2b.md lists what it does"
        ))
    }

    fn retryable(mut self) -> Self {
        self.is_retryable = true;
        self
    }

    /// Makes a response's error from another crate's error and its causes. An internal error is
    /// logged, unless it only says that the disk is full.
    fn caused(status: StatusCode, error: impl Into<anyhow::Error>) -> Self {
        let message = format!("{:#}", error.into());
        if status != StatusCode::INTERNAL_SERVER_ERROR {
            return Self::new(status, message);
        }
        if message.contains("No space left on device") {
            let message = format!("the host's disk is full: {message}");
            return Self::new(StatusCode::INSUFFICIENT_STORAGE, message);
        }
        tracing::error!(error = %message, "internal error");
        Self::new(status, message)
    }

    /// Converts the error to the Connect protocol's shape, which has a named code for the status.
    pub fn into_connect(self) -> ConnectError {
        let code = match self.status.as_u16() {
            400 | 413 => "invalid_argument",
            401 => "unauthenticated",
            404 => "not_found",
            409 => "already_exists",
            408 => "deadline_exceeded",
            429 | 507 => "resource_exhausted",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        ConnectError {
            code: code.into(),
            message: self.message,
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let retry_after = self.is_retryable.then_some([(RETRY_AFTER, RETRY_SECONDS)]);
        let body = ErrorBody {
            code: self.status.as_u16(),
            message: self.message,
        };
        (self.status, retry_after, Json(body)).into_response()
    }
}

/// An error on a Connect route, whose clients want a named code.
pub struct RpcError(Error);

impl<E: Into<Error>> From<E> for RpcError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for RpcError {
    fn into_response(self) -> Response {
        (self.0.status, Json(self.0.into_connect())).into_response()
    }
}

impl From<dormouse_node::Error> for Error {
    fn from(error: dormouse_node::Error) -> Self {
        use dormouse_node::Error as E;
        match error {
            E::Invalid(message) => Self::new(StatusCode::BAD_REQUEST, message),
            E::Missing(message) => Self::new(StatusCode::NOT_FOUND, message),
            E::Conflict(message) => Self::new(StatusCode::CONFLICT, message),
            E::Unavailable(message) => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
            E::Incomplete(message) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, message),
            E::Other(error) => Self::caused(StatusCode::INTERNAL_SERVER_ERROR, error),
            E::Agent(error) => error.into(),
            E::Browser(error) => error.into(),
            E::Chat(error) => error.into(),
            E::Forge(error) => error.into(),
            E::Library(error) => error.into(),
            E::Memory(error) => error.into(),
            E::Name(error) => error.into(),
            E::Sandbox(error) => error.into(),
            E::Secrets(error) => error.into(),
            E::Store(error) => error.into(),
            E::Tools(error) => error.into(),
        }
    }
}

impl From<dormouse_store::Error> for Error {
    fn from(error: dormouse_store::Error) -> Self {
        let status = match error {
            dormouse_store::Error::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            dormouse_store::Error::Taken => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_sandbox::Error> for Error {
    fn from(error: dormouse_sandbox::Error) -> Self {
        use dormouse_sandbox::Error as E;
        let status = match &error {
            E::NotFound(_) | E::Missing(_) => StatusCode::NOT_FOUND,
            E::NoRoom => return Self::caused(StatusCode::SERVICE_UNAVAILABLE, error).retryable(),
            E::StaysAwake(cause) if matches!(**cause, E::DiskFull) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            E::NameTaken(_) | E::Conflict(_) => StatusCode::CONFLICT,
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Quota(_) => StatusCode::TOO_MANY_REQUESTS,
            // Not 409, which E2B's clients take to mean that it was paused already.
            E::Busy => StatusCode::LOCKED,
            E::Crowded => return Self::caused(StatusCode::TOO_MANY_REQUESTS, error).retryable(),
            E::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            E::Stalled | E::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            E::Lost(_) | E::Paused(_) => StatusCode::BAD_GATEWAY,
            E::Boot(_) | E::Host(_) | E::StaysAwake(_) => StatusCode::INTERNAL_SERVER_ERROR,
            E::Guest(failure) => status_of_guest_failure(&failure.kind),
        };
        Self::caused(status, error)
    }
}

fn status_of_guest_failure(kind: &FailureKind) -> StatusCode {
    match kind {
        FailureKind::NotFound | FailureKind::NoProgram => StatusCode::NOT_FOUND,
        FailureKind::NoUser => StatusCode::UNAUTHORIZED,
        FailureKind::Exists => StatusCode::CONFLICT,
        FailureKind::Invalid => StatusCode::BAD_REQUEST,
        FailureKind::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        FailureKind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
        FailureKind::Other => StatusCode::BAD_GATEWAY,
    }
}

impl From<dormouse_templates::Error> for Error {
    fn from(error: dormouse_templates::Error) -> Self {
        use dormouse_templates::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::Sandbox(error) => return error.into(),
            E::Name(error) => return error.into(),
            E::NotOwn(_) => StatusCode::FORBIDDEN,
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Conflict(_) => StatusCode::CONFLICT,
            E::NoTemplate(_)
            | E::NotBuiltIn(_)
            | E::Missing(_)
            | E::NoHarness { .. }
            | E::NoRecipe(_) => StatusCode::NOT_FOUND,
            E::Build { .. } => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_memory::Error> for Error {
    fn from(error: dormouse_memory::Error) -> Self {
        use dormouse_memory::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Missing(_) => StatusCode::NOT_FOUND,
            E::Conflict(_) => StatusCode::CONFLICT,
            E::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            E::OverQuota(_) => StatusCode::TOO_MANY_REQUESTS,
            E::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            E::Upstream(_) => StatusCode::BAD_GATEWAY,
            E::Io(_) | E::Index(_) | E::Other(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::caused(status, anyhow::Error::msg(error.to_string()))
    }
}

impl From<dormouse_tools::Error> for Error {
    fn from(error: dormouse_tools::Error) -> Self {
        use dormouse_tools::Error as E;
        let status = match error {
            E::Chat(error) => return error.into(),
            E::Secrets(error) => return error.into(),
            E::Store(error) => return error.into(),
            E::Sandbox(error) => return error.into(),
            E::Library(error) => return error.into(),
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Missing(_) => StatusCode::NOT_FOUND,
            E::TooMany(_) => StatusCode::TOO_MANY_REQUESTS,
            E::Outside(_) => StatusCode::BAD_GATEWAY,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_browser::Error> for Error {
    fn from(error: dormouse_browser::Error) -> Self {
        use dormouse_browser::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::Sandbox(error) => return error.into(),
            E::Library(error) => return error.into(),
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Missing(_) => StatusCode::NOT_FOUND,
            E::Conflict(_) | E::Dialog(_) | E::NeedsUser(_) => StatusCode::CONFLICT,
            E::TooMany(_) => StatusCode::TOO_MANY_REQUESTS,
            E::Page(_) | E::Refused(_) => StatusCode::BAD_GATEWAY,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_forge::Error> for Error {
    fn from(error: dormouse_forge::Error) -> Self {
        use dormouse_forge::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::NotConnected(_) | E::Missing(_) => StatusCode::NOT_FOUND,
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            // Not 401, which would say that the caller's own key or cookie is wrong.
            E::BadToken(_) | E::Refused { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            E::Unreachable { .. } => StatusCode::BAD_GATEWAY,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_base::InvalidName> for Error {
    fn from(error: dormouse_base::InvalidName) -> Self {
        Self::invalid(error)
    }
}

impl From<dormouse_secrets::Error> for Error {
    fn from(error: dormouse_secrets::Error) -> Self {
        use dormouse_secrets::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::UnsupportedReference(reference) => return Self::unsupported(&reference),
            E::NotFound(_) => StatusCode::NOT_FOUND,
            E::Taken(_) => StatusCode::CONFLICT,
            E::NotSet(_) | E::Invalid(_) | E::Name(_) | E::NoOperatorSecret { .. } => {
                StatusCode::BAD_REQUEST
            }
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_chat::Error> for Error {
    fn from(error: dormouse_chat::Error) -> Self {
        use dormouse_chat::Error as E;
        let status = match error {
            E::Store(error) => return error.into(),
            E::NoAgent(_) | E::NoChat(_) | E::NoFile(_) | E::NoApproval(_) | E::Missing(_) => {
                StatusCode::NOT_FOUND
            }
            E::Unsigned => StatusCode::UNAUTHORIZED,
            E::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            E::Files(_) => StatusCode::INTERNAL_SERVER_ERROR,
            E::Invalid(_) | E::NoSuchOption { .. } => StatusCode::BAD_REQUEST,
            E::Conflict(_) | E::AlreadyResolved(_) => StatusCode::CONFLICT,
            E::QueueFull(_) => StatusCode::TOO_MANY_REQUESTS,
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_agent::Error> for Error {
    fn from(error: dormouse_agent::Error) -> Self {
        use dormouse_agent::Error as E;
        let status = match error {
            E::Browser(error) => return error.into(),
            E::Chat(error) => return error.into(),
            E::Forge(error) => return error.into(),
            E::Library(error) => return error.into(),
            E::Memory(error) => return error.into(),
            E::Sandbox(error) => return error.into(),
            E::Secrets(error) => return error.into(),
            E::Store(error) => return error.into(),
            E::Invalid(_) | E::Name(_) => StatusCode::BAD_REQUEST,
            E::Conflict(_) => StatusCode::CONFLICT,
            E::Missing(_) => StatusCode::NOT_FOUND,
            E::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            E::Git(_) => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::caused(status, error)
    }
}
