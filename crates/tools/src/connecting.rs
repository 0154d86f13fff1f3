//! Ends the permissions that were given for a connection when another server or account could take its name.
//!
//! Invariant: rules are revoked under the connection's lock, before its record changes. So a crash in between loses a
//! permission but never passes one on. A call also carries the identity of the connection that it was admitted for,
//! and is made on no other.

use dormouse_api::tools::{self as api, NewConnection};
use dormouse_base::UserId;
use dormouse_chat::{Outcome, Topic};
use dormouse_sandbox::Rule;

use crate::{Error, Tools};

impl Tools {
    /// Stores a connection in place of any of that name, without trying it. `allow` is `new.allow`, parsed.
    /// If it replaces a local server, a notice says where that server's files are kept.
    pub async fn add_connection(
        &self,
        owner: &UserId,
        name: &str,
        new: NewConnection,
        allow: Vec<Rule>,
    ) -> Result<(api::Connection, Option<String>), Error> {
        let replaces_built_in = self.builtin.iter().any(|own| own.name() == name);
        let added = self
            .connections
            .add(
                &self.permissions,
                owner,
                name,
                new,
                allow,
                replaces_built_in,
            )
            .await;
        self.withdraw_orphaned_questions(owner).await;
        added
    }

    /// For a local server, returns a notice that says where its files are kept.
    pub async fn remove_connection(
        &self,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let removed = self
            .connections
            .remove(&self.permissions, owner, name)
            .await;
        self.withdraw_orphaned_questions(owner).await;
        removed
    }

    /// Ends a sign-in. Its state is its only proof, and works once. `code` is what the server has sent, or its error.
    pub async fn finish_sign_in(
        &self,
        state: &str,
        issuer: Option<&str>,
        code: Result<&str, &str>,
    ) -> Result<api::Connection, Error> {
        let sign_in = self.connections.take_sign_in(state)?;
        let finished = self
            .connections
            .finish_sign_in(&self.permissions, &sign_in, issuer, code)
            .await;
        self.withdraw_orphaned_questions(&sign_in.owner).await;
        finished
    }

    /// Takes back the open approvals of calls whose connection is gone. An answer to one would be refused anyway.
    async fn withdraw_orphaned_questions(&self, owner: &UserId) {
        for call in self.asking_calls(owner) {
            if let Some(chat) = &call.spec.caller.chat
                && self.is_orphaned(&call).await
            {
                if let Some(approval) = &call.spec.approval {
                    let approvals = &self.conversations.approvals;
                    if let Err(error) = approvals
                        .withdraw(chat, Topic::Call, Some(approval), &Outcome::Expired)
                        .await
                    {
                        tracing::warn!(call = %call.id, %error, "cannot withdraw an approval");
                    }
                }
                self.withdraw_questions(chat, &call.id).await;
            }
        }
    }
}
