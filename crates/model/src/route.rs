//! How requests get to a model.

use async_trait::async_trait;
use dormouse_gateway::{Gateway, RequestError};
use http::{Request, Response};
use hyper::body::Incoming;

#[async_trait]
pub trait Route: Send + Sync {
    /// Sends `request`. If it `has_key`, it must not cross a network in the clear.
    async fn send(
        &self,
        request: Request<Vec<u8>>,
        has_key: bool,
    ) -> Result<Response<Incoming>, RequestError>;
}

#[async_trait]
impl Route for Gateway {
    async fn send(
        &self,
        request: Request<Vec<u8>>,
        has_key: bool,
    ) -> Result<Response<Incoming>, RequestError> {
        if has_key {
            self.open(request).await
        } else {
            self.open_allowing_http(request).await
        }
    }
}
