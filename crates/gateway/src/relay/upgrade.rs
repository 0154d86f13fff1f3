//! Carries a connection that has switched from HTTP to another protocol.

use std::io;
use std::sync::Arc;

use dormouse_redact::Matcher;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::heads::Upgrade;
use super::websocket;
use crate::audit::Record;
use crate::tap::{Meter, Tap};

pub struct Upgraded {
    pub kind: Upgrade,
    pub guest: OnUpgrade,
    pub upstream: OnUpgrade,
    /// The secrets that the server must not show. If there are any, the protocol is WebSocket.
    pub echoes: Matcher,
    /// The record of the request that asked for the upgrade.
    pub record: Arc<Record>,
}

impl Upgraded {
    pub async fn carry(self) -> io::Result<()> {
        let Self {
            kind,
            guest,
            upstream,
            echoes,
            record,
        } = self;
        let (guest, upstream) = tokio::try_join!(guest, upstream).map_err(io::Error::other)?;

        let protocol = match kind {
            Upgrade::WebSocket => "websocket",
            Upgrade::Other => "tcp",
        };
        record.update(|entry| entry.protocol = Some(protocol.into()));
        record.write_as_open();

        let mut guest = Tap::new(TokioIo::new(guest), Meter(record));
        let mut upstream = TokioIo::new(upstream);
        if echoes.is_empty() {
            tokio::io::copy_bidirectional(&mut guest, &mut upstream).await?;
            return Ok(());
        }
        websocket::carry(guest, upstream, &echoes).await
    }
}
