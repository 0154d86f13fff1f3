//! Links to a sandbox's port. A link works until it expires, is withdrawn, or its issuer is revoked.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use dormouse_base::now;
use dormouse_sandbox::Sandbox;
use dormouse_store::PreviewLinkRow;
use tokio_util::sync::CancellationToken;

use crate::App;
use crate::credentials::Credential;
use crate::error::{Error, Result};

const MAX_PER_SANDBOX: usize = 1000;

#[derive(Clone)]
pub struct Link {
    pub row: PreviewLinkRow,
    /// This is cancelled however the link ends.
    pub ended: CancellationToken,
}

impl Link {
    pub fn time_left(&self) -> Duration {
        let millis = self.row.expires_at.saturating_sub(now());
        Duration::from_millis(u64::try_from(millis).unwrap_or(0))
    }

    fn works(&self) -> bool {
        !self.ended.is_cancelled() && !self.time_left().is_zero()
    }
}

/// The links of every sandbox, by id.
#[derive(Default)]
pub struct Links(Mutex<HashMap<String, Link>>);

impl Links {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads the links that an earlier server made.
    pub async fn load(&self, app: &App) -> dormouse_store::Result<()> {
        for row in app.store.all_preview_links().await? {
            if let (Ok(sandbox), Some(issuer)) = (
                app.sandboxes.get(&row.sandbox),
                app.credentials.get(&row.issuer),
            ) {
                self.activate(app, sandbox, &issuer, row);
            }
        }
        Ok(())
    }

    /// Makes a link work, and starts a task that forgets it when it ends.
    fn activate(&self, app: &App, sandbox: Arc<Sandbox>, issuer: &Credential, row: PreviewLinkRow) {
        let link = Link {
            row,
            ended: issuer.revoked.child_token(),
        };
        self.all().insert(link.row.id.clone(), link.clone());
        let app = app.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = link.ended.cancelled() => {}
                () = tokio::time::sleep(link.time_left()) => {}
                () = sandbox.deleted() => {}
            }
            link.ended.cancel();
            app.preview_links.all().remove(&link.row.id);
        });
    }

    /// Returns the new link and its token.
    pub async fn create(
        &self,
        app: &App,
        issuer: &Credential,
        sandbox: &Arc<Sandbox>,
        port: u16,
        seconds: u64,
    ) -> Result<(PreviewLinkRow, String)> {
        if self.of_sandbox(&sandbox.id).len() >= MAX_PER_SANDBOX {
            let message =
                format!("a sandbox may have {MAX_PER_SANDBOX} preview links at once; withdraw one");
            return Err(Error::new(StatusCode::CONFLICT, message));
        }
        let created_at = now();
        let row = PreviewLinkRow {
            id: dormouse_base::new_id('l'),
            issuer: issuer.id.clone(),
            sandbox: sandbox.id.clone(),
            port,
            created_at,
            expires_at: created_at + seconds.cast_signed() * 1000,
        };
        app.store.add_preview_link(&sandbox.owner, &row).await?;
        self.activate(app, sandbox.clone(), issuer, row.clone());
        let token = format!("{}.{}", row.id, app.store.token(&signed_text(&row.id)));
        Ok((row, token))
    }

    /// Returns the link that a token belongs to, if that link opens this port now.
    pub fn check(&self, app: &App, token: &str, sandbox: &str, port: u16) -> Option<Link> {
        let (id, signature) = token.split_once('.')?;
        if !app.store.is_token(&signed_text(id), signature.as_bytes()) {
            return None;
        }
        let link = self.all().get(id).cloned()?;
        let opens_port = link.works() && link.row.sandbox == sandbox && link.row.port == port;
        opens_port.then_some(link)
    }

    /// Returns the sandbox's links that still work, in no order.
    pub fn of_sandbox(&self, sandbox: &str) -> Vec<Link> {
        self.all()
            .values()
            .filter(|link| link.row.sandbox == sandbox && link.works())
            .cloned()
            .collect()
    }

    /// Withdraws the sandbox's links that match, and ends their connections. Returns whether any matched.
    pub async fn withdraw(
        &self,
        app: &App,
        sandbox: &str,
        matches: impl Fn(&PreviewLinkRow) -> bool,
    ) -> Result<bool> {
        let mut links = self.of_sandbox(sandbox);
        links.retain(|link| matches(&link.row));
        let ids: Vec<String> = links.iter().map(|link| link.row.id.clone()).collect();
        app.store.remove_preview_links(&ids).await?;
        for link in &links {
            link.ended.cancel();
        }
        Ok(!links.is_empty())
    }
}

fn signed_text(link: &str) -> String {
    format!("preview link {link}")
}
