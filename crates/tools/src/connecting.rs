//! Changes a user's connections, and ends the permissions and approvals of one whose name another
//! server or account could take.
//!
//! Invariant: rules are revoked under the connection's lock, before its record changes. So a crash
//! in between loses a permission but never passes one on. A call also carries the identity of the
//! connection that it was admitted for, and is made on no other.

use dormouse_api::tools::{self as api, NewConnection};
use dormouse_base::UserId;
use dormouse_sandbox::Rule;

use crate::Tools;
use crate::connections::{ConnectionRequest, SignInReply};
use crate::error::Error;

impl Tools {
    /// Stores a connection in place of any of that name, without trying it. `allow` is `new.allow`,
    /// parsed.
    ///
    /// If a local server is replaced, this also returns a notice of where its files are kept.
    pub async fn add_connection(
        &self,
        owner: &UserId,
        name: &str,
        new: NewConnection,
        allow: Vec<Rule>,
    ) -> Result<(api::Connection, Option<String>), Error> {
        let request = ConnectionRequest {
            new,
            allow,
            replaces_builtin: self.catalog.builtin(name).is_some(),
        };
        let added = self
            .connections
            .add(&self.grants, owner, name, request)
            .await;
        self.calls.withdraw_orphaned_questions(owner).await;
        added
    }

    /// Removes a connection. For a local server, returns a notice of where its files are kept.
    pub async fn remove_connection(
        &self,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let removed = self.connections.remove(&self.grants, owner, name).await;
        self.calls.withdraw_orphaned_questions(owner).await;
        removed
    }

    /// Finishes an OAuth sign-in. `state` is its only proof, and works once.
    pub async fn finish_sign_in(
        &self,
        state: &str,
        issuer: Option<&str>,
        reply: SignInReply<'_>,
    ) -> Result<api::Connection, Error> {
        let sign_in = self.connections.take_sign_in(state)?;
        let finished = self
            .connections
            .finish_sign_in(&self.grants, &sign_in, issuer, reply)
            .await;
        self.calls.withdraw_orphaned_questions(&sign_in.owner).await;
        finished
    }
}
