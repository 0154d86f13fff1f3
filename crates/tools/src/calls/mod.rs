//! The life of a call: it is checked, stored, approved if need be, made, and recorded.
//!
//! ```text
//!  start ─┬─ the rules forbid the tool ───────────────────────────▶ denied
//!         ├─ the arguments fail the schema ───────────────────────▶ invalid
//!         │
//!         ├─ needs approval ─▶ asking ─┬─ refused or unanswered ──▶ rejected
//!         │                      │     ├─ the rules have changed ─▶ denied
//!         │             approved │     └─ its connection is gone ─▶ failed
//!         │                      ▼
//!         └─ allowed ───────▶ running ─┬─ the tool has replied ───▶ done
//!                                      ├─ it was not carried out ─▶ failed
//!                                      └─ it may have been ───────▶ unknown
//! ```
//!
//! A call that cannot be stored fails without being made. A running call whose result holds a
//! sign-in secret is shown as `asking` until the owner has answered; see `reveal`.
//!
//! Invariant: a call is stored as `running` before it is made. If a new server finds it so, it
//! becomes `unknown` and is never made again. One that is found `asking` has not been made, and
//! goes on.
//!
//! Each call has a task and a `call` span of its own. Arguments and results are never logged.

mod admit;
mod approval;
mod live;
mod question;
mod record;
mod reveal;
mod run;

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{CallId, EndUserId, UserId, clip, now};
use dormouse_chat::Conversations;
use dormouse_store::{CallFilter, Store};
use tracing::{Instrument, Span};

use self::live::{LiveCalls, caller_key, has_ended};
pub use self::record::{Call, Status};
use self::record::{Record, for_audit};
use crate::catalog::Catalog;
use crate::connections::Connections;
use crate::error::Error;
use crate::grants::Grants;
use crate::tool::ToolCaller;

/// How long the audit log keeps a call.
const AUDIT_RETENTION_MS: i64 = 90 * 24 * 3_600_000;

/// Every user's calls.
pub struct Calls {
    store: Store,
    conversations: Conversations,
    catalog: Arc<Catalog>,
    connections: Arc<Connections>,
    grants: Arc<Grants>,
    live: LiveCalls,
}

impl Calls {
    pub fn new(
        store: Store,
        conversations: Conversations,
        catalog: Arc<Catalog>,
        connections: Arc<Connections>,
        grants: Arc<Grants>,
    ) -> Self {
        Self {
            store,
            conversations,
            catalog,
            connections,
            grants,
            live: LiveCalls::new(),
        }
    }

    /// Resumes the calls that an earlier server left open, or whose end it had not yet reported.
    pub async fn recover(self: &Arc<Self>) -> Result<(), Error> {
        self.sweep().await?;
        for call in self.store.open_calls::<Record>().await? {
            self.live.restore(&call);
            let span = span_of(&call);
            let calls = self.clone();
            tokio::spawn(async move { calls.resume(call).await }.instrument(span));
        }
        Ok(())
    }

    /// Returns a call once it has ended, or as it stands after `wait`. Another caller's call is
    /// not found.
    pub async fn follow(
        &self,
        caller: &ToolCaller,
        id: &CallId,
        wait: Duration,
    ) -> Result<Arc<Call>, Error> {
        let Some(mut updates) = self.live.subscribe(id) else {
            let stored: Option<Call> = self.store.call(id).await?;
            return require_own(stored.map(Arc::new), caller, id);
        };

        let admitted = match updates.wait_for(Option::is_some).await {
            Ok(call) => call.clone(),
            Err(_) => None,
        };
        require_own(admitted, caller, id)?;

        // Whatever ends the wait, the call is returned as it then stands.
        let ending = async { updates.wait_for(has_ended).await.is_ok() };
        let _ = tokio::time::timeout(wait, ending).await;

        let latest = updates.borrow().clone();
        if has_ended(&latest) {
            self.live.mark_collected(id);
        }
        require_own(latest, caller, id)
    }

    /// The audit log, newest first.
    pub async fn list(
        &self,
        owner: &UserId,
        filter: CallFilter<'_>,
        limit: u32,
    ) -> Result<Vec<Call>, Error> {
        let mut calls: Vec<Call> = self.store.calls(owner, filter, limit).await?;
        for call in &mut calls {
            // The call may have an end that is not stored yet.
            if call.ended_at.is_none()
                && let Some(latest) = self.live.latest(&call.id)
            {
                *call = for_audit(&latest);
            }
        }
        Ok(calls)
    }

    pub async fn sweep(&self) -> Result<(), Error> {
        let cutoff = now() - AUDIT_RETENTION_MS;
        Ok(self.store.remove_calls_before(cutoff).await?)
    }

    pub async fn erase_end_user(&self, owner: &UserId, end_user: &EndUserId) -> Result<(), Error> {
        self.live.erase_end_user(owner, end_user);
        Ok(self.store.remove_calls_of(owner, end_user).await?)
    }
}

fn require_own(
    call: Option<Arc<Call>>,
    caller: &ToolCaller,
    id: &CallId,
) -> Result<Arc<Call>, Error> {
    match call {
        Some(call) if caller_key(&call.spec.caller) == caller_key(caller) => Ok(call),
        _ => Err(Error::Missing(format!(
            "you have no call `{}`; it may be that of the sandbox which this is a copy of",
            clip(id, 40)
        ))),
    }
}

fn span_of(call: &Call) -> Span {
    let caller = &call.spec.caller;
    tracing::info_span!(
        "call",
        call = %call.id,
        tool = %call.spec.path,
        user = %call.owner,
        chat = caller.chat.as_deref(),
        sandbox = caller.sandbox.as_deref(),
    )
}

/// Logs the status that a call has just reached.
///
/// Only a denial's or a rejection's reason is logged. Other errors may quote arguments or results.
fn log_status(call: &Call) {
    let reason = call.spec.error.as_deref();
    match Status::of(call) {
        Status::Asking => tracing::info!("call is asking for approval"),
        Status::Running => tracing::debug!("call allowed"),
        Status::Done => tracing::debug!("call done"),
        Status::Denied => tracing::info!(reason, "call denied"),
        Status::Rejected => tracing::info!(reason, "call rejected"),
        Status::Invalid => tracing::info!("call has invalid arguments"),
        Status::Failed => tracing::info!("call failed"),
        Status::Unknown => tracing::warn!("call's outcome is unknown"),
    }
}
