//! One request and its reply, for as long as any part of either is on its way.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderValue};
use tokio::sync::OwnedSemaphorePermit;

use crate::audit::Record;
use crate::connection::Connection;

/// Both bodies share this, so the request counts against the quota, and its audit record stays
/// open, until both have ended.
pub struct Exchange {
    pub connection: Arc<Connection>,
    pub record: Arc<Record>,
    /// The names of the secrets that the request carries.
    secrets: Vec<String>,
    _permit: OwnedSemaphorePermit,
}

/// Bytes of a reply that keep their exchange alive.
struct Queued {
    bytes: Bytes,
    _exchange: Arc<Exchange>,
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Exchange {
    pub fn new(
        connection: Arc<Connection>,
        record: Arc<Record>,
        permit: OwnedSemaphorePermit,
        secrets: Vec<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            connection,
            record,
            secrets,
            _permit: permit,
        })
    }

    /// Tells the sandbox's owner of `trouble`, if the request carries a secret.
    pub fn report(&self, trouble: &str) {
        if !self.secrets.is_empty() {
            self.connection.sandbox.grant.report(trouble.into());
        }
    }

    /// Reports `status` if it rejects a secret, or says that the server is in trouble.
    pub fn report_bad_status(&self, status: StatusCode) {
        let Some(secret) = self.secrets.last() else {
            return;
        };
        let host = &self.connection.host;
        let trouble = match status.as_u16() {
            401 => format!("{host} answered {status}: it does not accept the secret {secret}"),
            429 | 500.. => format!("{host} answered {status}"),
            _ => return,
        };
        self.report(&trouble);
    }

    /// Returns `bytes`, which now keep this exchange alive until they have been sent.
    ///
    /// HTTP/2 queues what a guest will not take, and drops the rest of the reply. Without this, a
    /// guest could pile up far more replies than it may have requests.
    pub fn keep_until_sent(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Queued {
            bytes,
            _exchange: self.clone(),
        })
    }

    /// Does what [`Exchange::keep_until_sent`] does for a reply with no body, by way of a header.
    pub fn keep_until_head_is_sent(self: &Arc<Self>, headers: &mut HeaderMap) {
        let Some(value) = headers.values_mut().next() else {
            return;
        };
        let bytes = self.keep_until_sent(Bytes::copy_from_slice(value.as_bytes()));
        if let Ok(keeping) = HeaderValue::from_maybe_shared(bytes) {
            *value = keeping;
        }
        // HPACK would otherwise keep the value in its table.
        value.set_sensitive(true);
    }
}
