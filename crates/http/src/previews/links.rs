//! Links to a sandbox's port. A link works until it expires or is withdrawn, its issuer is
//! revoked, or its sandbox is deleted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use dormouse_base::{PreviewLinkId, SandboxId, now};
use dormouse_http_common::error::{Error, Result};
use dormouse_node::Node;
use dormouse_node::credentials::Credential;
use dormouse_sandbox::Sandbox;
use dormouse_store::PreviewLinkRow;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

const MAX_PER_SANDBOX: usize = 1000;

#[derive(Clone)]
pub(crate) struct Link {
    pub row: PreviewLinkRow,
    /// Cancelled when the link ends, for whatever reason.
    pub ended: CancellationToken,
}

impl Link {
    pub fn time_left(&self) -> Duration {
        let millis = self.row.expires_at.saturating_sub(now());
        Duration::from_millis(u64::try_from(millis).unwrap_or(0))
    }

    fn is_valid(&self) -> bool {
        !self.ended.is_cancelled() && !self.time_left().is_zero()
    }
}

/// The links of every sandbox.
pub struct Links {
    node: Arc<Node>,
    by_id: Arc<Mutex<HashMap<PreviewLinkId, Link>>>,
}

impl Links {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            by_id: Arc::default(),
        }
    }

    /// Loads the links that an earlier server made.
    pub(crate) async fn load(&self) -> dormouse_store::Result<()> {
        for row in self.node.store.all_preview_links().await? {
            if let Ok(sandbox) = self.node.sandboxes.get(&row.sandbox)
                && let Some(issuer) = self.node.credentials.get(&row.issuer)
            {
                self.activate(sandbox, &issuer, row);
            }
        }
        Ok(())
    }

    /// Returns the new link and its token.
    pub(crate) async fn create(
        &self,
        issuer: &Credential,
        sandbox: &Arc<Sandbox>,
        port: u16,
        lifetime: Duration,
    ) -> Result<(PreviewLinkRow, String)> {
        if self.of_sandbox(&sandbox.id).len() >= MAX_PER_SANDBOX {
            let message =
                format!("a sandbox may have {MAX_PER_SANDBOX} preview links at once; withdraw one");
            return Err(Error::new(StatusCode::CONFLICT, message));
        }

        let created_at = now();
        let row = PreviewLinkRow {
            id: PreviewLinkId::generate(),
            issuer: issuer.id.clone(),
            sandbox: sandbox.id.clone(),
            port,
            created_at,
            expires_at: created_at + lifetime.as_secs().cast_signed() * 1000,
        };
        let store = &self.node.store;
        store.add_preview_link(&sandbox.owner, &row).await?;
        self.activate(sandbox.clone(), issuer, row.clone());
        tracing::info!(sandbox = %sandbox.id, port, link = %row.id, "preview link created");

        let signature = store.token(&signed_text(&row.id));
        let token = format!("{}.{signature}", row.id);
        Ok((row, token))
    }

    /// Returns the link that a token belongs to, if that link opens this port now.
    pub(super) fn check(&self, token: &str, sandbox: &SandboxId, port: u16) -> Option<Link> {
        let (id, signature) = token.split_once('.')?;
        let store = &self.node.store;
        if !store.is_token(&signed_text(id), signature.as_bytes()) {
            return None;
        }
        let link = self.by_id.lock().get(id).cloned()?;
        let opens_port = link.is_valid() && link.row.sandbox == *sandbox && link.row.port == port;
        opens_port.then_some(link)
    }

    /// Returns the sandbox's links that still work, in no order.
    pub(crate) fn of_sandbox(&self, sandbox: &SandboxId) -> Vec<Link> {
        self.by_id
            .lock()
            .values()
            .filter(|link| link.row.sandbox == *sandbox && link.is_valid())
            .cloned()
            .collect()
    }

    /// Withdraws the sandbox's links that match, and ends their connections. Returns whether any
    /// link matched.
    pub(crate) async fn withdraw(
        &self,
        sandbox: &SandboxId,
        matches: impl Fn(&PreviewLinkRow) -> bool,
    ) -> Result<bool> {
        let mut links = self.of_sandbox(sandbox);
        links.retain(|link| matches(&link.row));

        let ids: Vec<PreviewLinkId> = links.iter().map(|link| link.row.id.clone()).collect();
        self.node.store.remove_preview_links(&ids).await?;
        for link in &links {
            link.ended.cancel();
            tracing::info!(%sandbox, link = %link.row.id, "preview link withdrawn");
        }
        Ok(!links.is_empty())
    }

    /// Makes a link work, and starts a task that forgets the link when it ends.
    fn activate(&self, sandbox: Arc<Sandbox>, issuer: &Credential, row: PreviewLinkRow) {
        let link = Link {
            row,
            ended: issuer.revoked.child_token(),
        };
        self.by_id.lock().insert(link.row.id.clone(), link.clone());

        let by_id = self.by_id.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = link.ended.cancelled() => {}
                () = tokio::time::sleep(link.time_left()) => {}
                () = sandbox.deleted() => {}
            }
            link.ended.cancel();
            by_id.lock().remove(&link.row.id);
        });
    }
}

/// The text whose signature is the secret half of a link's token.
fn signed_text(link_id: &str) -> String {
    format!("preview link {link_id}")
}
