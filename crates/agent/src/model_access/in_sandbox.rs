//! A model that is served by one of the owner's sandboxes. Requests go over its link, and wake it.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_model::{Api, Model, Route};
use dormouse_sandbox::Sandbox;
use dormouse_templates::model;
use hyper::body::Incoming;
use hyper::{Request, Response};

use super::Access;
use crate::context::Context;
use crate::error::Error;

struct Inside(Arc<Sandbox>);

#[async_trait]
impl Route for Inside {
    async fn send(
        &self,
        request: Request<Vec<u8>>,
        _: bool,
    ) -> Result<Response<Incoming>, dormouse_gateway::RequestError> {
        let visit = async {
            self.0
                .admit_traffic()
                .await
                .map(|()| self.0.visit(model::PORT))?
                .await
        };
        let ((mut inner, visit), (near, mut far)) = (
            visit
                .await
                .map_err(|error| dormouse_gateway::RequestError::Unreachable(error.to_string()))?,
            tokio::io::duplex(64 * 1024),
        );
        // It stays awake until the answer has ended.
        tokio::spawn(async move {
            drop((
                tokio::io::copy_bidirectional(&mut far, &mut inner).await,
                visit,
            ))
        });
        dormouse_gateway::send_on(near, request).await
    }
}

pub(crate) fn access_in_sandbox(
    context: &Context,
    owner: &str,
    name: &str,
) -> Result<Access, Error> {
    let advice = format!(
        "`dormouse create NAME -t {}` makes one that does",
        model::NAME
    );
    let found = context
        .sandboxes
        .find(owner, name)
        .ok()
        .filter(|sandbox| sandbox.spec.image.has_service(model::NAME));
    let sandbox = found.ok_or_else(|| {
        Error::Invalid(format!(
            "no sandbox named `{}` serves a model; {advice}",
            name.escape_debug()
        ))
    })?;
    let model = Model {
        api: Api::OpenAi,
        name: name.into(),
        url: Some("http://localhost/v1".into()),
    };
    Ok(Access {
        model,
        key: None,
        route: Arc::new(Inside(sandbox)),
    })
}
