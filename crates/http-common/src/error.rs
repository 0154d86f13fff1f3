//! Gives each crate's errors a status, and puts them in the API's one shape.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use dormouse_api::ErrorBody;
use dormouse_api::process::ConnectError;
use dormouse_link::message::FailureKind;

const RETRY_SECONDS: &str = "5";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
    /// Whether the same request may work in a moment.
    passing: bool,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            passing: false,
        }
    }

    pub fn passing(status: StatusCode, message: &str) -> Self {
        Self {
            passing: true,
            ..Self::new(status, message)
        }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message.to_string())
    }

    fn caused(status: StatusCode, error: impl Into<anyhow::Error>) -> Self {
        let message = format!("{:#}", error.into());
        if message.contains("No space left on device")
            && status == StatusCode::INTERNAL_SERVER_ERROR
        {
            return Self::new(
                StatusCode::INSUFFICIENT_STORAGE,
                format!("the host's disk is full: {message}"),
            );
        }
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{message}");
        }
        Self::new(status, message)
    }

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
        let retry = self.passing.then_some([(RETRY_AFTER, RETRY_SECONDS)]);
        (
            self.status,
            retry,
            Json(ErrorBody {
                code: self.status.as_u16(),
                message: self.message,
            }),
        )
            .into_response()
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
            E::NoRoom => {
                return Self {
                    passing: true,
                    ..Self::caused(StatusCode::SERVICE_UNAVAILABLE, error)
                };
            }
            E::StaysAwake(cause) if matches!(**cause, E::DiskFull) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            E::NameTaken(_) | E::Conflict(_) => StatusCode::CONFLICT,
            E::Invalid(_) => StatusCode::BAD_REQUEST,
            E::Quota(_) => StatusCode::TOO_MANY_REQUESTS,
            // Not 409, which E2B's clients take to mean that it was paused already.
            E::Busy => StatusCode::LOCKED,
            E::Crowded => {
                return Self {
                    passing: true,
                    ..Self::caused(StatusCode::TOO_MANY_REQUESTS, error)
                };
            }
            E::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            E::Stalled | E::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            E::Lost(_) | E::Paused(_) => StatusCode::BAD_GATEWAY,
            E::Boot(_) | E::Host(_) | E::StaysAwake(_) => StatusCode::INTERNAL_SERVER_ERROR,
            E::Guest(failure) => match failure.kind {
                FailureKind::NotFound | FailureKind::NoProgram => StatusCode::NOT_FOUND,
                FailureKind::NoUser => StatusCode::UNAUTHORIZED,
                FailureKind::Exists => StatusCode::CONFLICT,
                FailureKind::Invalid => StatusCode::BAD_REQUEST,
                FailureKind::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
                FailureKind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
                FailureKind::Other => StatusCode::BAD_GATEWAY,
            },
        };
        Self::caused(status, error)
    }
}

impl From<dormouse_templates::Error> for Error {
    fn from(error: dormouse_templates::Error) -> Self {
        use dormouse_templates::Error as E;
        match error {
            E::Store(error) => error.into(),
            E::Sandbox(error) => error.into(),
            E::Name(error) => error.into(),
            E::NotOwn(_) => Self::caused(StatusCode::FORBIDDEN, error),
            E::Invalid(_) => Self::caused(StatusCode::BAD_REQUEST, error),
            E::Conflict(_) => Self::caused(StatusCode::CONFLICT, error),
            E::NoTemplate(_)
            | E::NotBuiltIn(_)
            | E::Missing(_)
            | E::NoHarness { .. }
            | E::NoRecipe(_) => Self::caused(StatusCode::NOT_FOUND, error),
            E::Build { .. } => Self::caused(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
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
            E::Outside(_) => StatusCode::BAD_GATEWAY,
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
            E::Conflict(_) | E::Dialog(_) | E::Wants(_) => StatusCode::CONFLICT,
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
            E::UnsupportedReference(reference) => return crate::e2b::unsupported(&reference),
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
