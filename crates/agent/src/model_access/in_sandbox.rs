//! Reaches a model that one of the owner's sandboxes serves.
//!
//! Requests go over the sandbox's link, and wake it.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_base::UserId;
use dormouse_gateway::{RequestError, send_on};
use dormouse_model::{Api, Model, Route};
use dormouse_sandbox::{self as sandbox, Sandbox};
use dormouse_templates::model;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::io::{DuplexStream, copy_bidirectional, duplex};

use super::Access;
use crate::context::Context;
use crate::error::Error;

const PIPE_BUFFER: usize = 64 * 1024;

struct SandboxRoute {
    sandbox: Arc<Sandbox>,
}

impl SandboxRoute {
    /// Connects to the model's port. The sandbox stays awake until the connection has ended.
    async fn connect(&self) -> Result<DuplexStream, sandbox::Error> {
        self.sandbox.admit_traffic().await?;
        let (mut to_model, visit) = self.sandbox.visit(model::PORT).await?;

        let (client_end, mut relay_end) = duplex(PIPE_BUFFER);
        tokio::spawn(async move {
            // The client sees a failure as the end of its connection.
            let _ = copy_bidirectional(&mut relay_end, &mut to_model).await;
            drop(visit);
        });
        Ok(client_end)
    }
}

#[async_trait]
impl Route for SandboxRoute {
    async fn send(
        &self,
        request: Request<Vec<u8>>,
        _has_key: bool,
    ) -> Result<Response<Incoming>, RequestError> {
        match self.connect().await {
            Ok(connection) => send_on(connection, request).await,
            Err(error) => Err(RequestError::Unreachable(error.to_string())),
        }
    }
}

/// Finds the model that the owner's sandbox with this name or id serves.
pub fn access(context: &Context, owner: &UserId, name: &str) -> Result<Access, Error> {
    let sandbox = match context.sandboxes.find(owner, name) {
        Ok(sandbox) if sandbox.spec.image.has_service(model::NAME) => sandbox,
        _ => {
            return Err(Error::Invalid(format!(
                "no sandbox named `{}` serves a model; `dormouse create NAME -t {}` makes one \
                 that does",
                name.escape_debug(),
                model::NAME
            )));
        }
    };
    Ok(Access {
        model: Model {
            api: Api::OpenAi,
            name: name.into(),
            url: Some("http://localhost/v1".into()),
        },
        key: None,
        route: Arc::new(SandboxRoute { sandbox }),
    })
}
