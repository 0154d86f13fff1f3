//! Tries a connection out, and begins a sign-in if its server wants one.

use dormouse_api::tools as api;
use dormouse_base::UserId;
use tokio_util::sync::CancellationToken;

use super::credentials::{Credential, Renewal};
use super::sign_in::{SignIn, SignInReply};
use super::spec::Kind;
use super::{Connections, Locked};
use crate::error::Error;
use crate::grants::Grants;
use crate::mail;
use crate::reply::ConnectionError;

impl Connections {
    /// Connects afresh, and lists the server's tools again. A failure is the result's `problem`.
    ///
    /// If the owner must sign in first, the result has a link for that. The sign-in ends at
    /// `redirect`, and the link stops working once `revoked` is cancelled.
    pub async fn connect(
        &self,
        owner: &UserId,
        name: &str,
        redirect: &str,
        revoked: &CancellationToken,
    ) -> Result<api::Connection, Error> {
        let mut locked = self.lock(owner, name).await?;
        let checked = locked.check().await;

        let mut sign_in_link = None;
        let problem = match checked {
            Ok(()) => None,
            Err(ConnectionError::Unauthorized { challenge }) if locked.spec.oauth.is_some() => {
                match locked.begin_sign_in(&challenge, redirect, revoked).await {
                    Ok(link) => {
                        sign_in_link = Some(link);
                        Some("it waits for you to sign in".to_owned())
                    }
                    Err(error) => Some(error.to_string()),
                }
            }
            Err(error) => {
                let redactor = self.redactor(owner, &locked.spec).await;
                Some(redactor.redact(&error.to_string()))
            }
        };
        let works = problem.is_none();
        tracing::info!(user = %owner, connection = name, works, "connection tried");
        locked.spec.problem = problem;
        locked.save().await?;

        let mut connection = locked.spec.describe(name);
        connection.sign_in = sign_in_link;
        Ok(connection)
    }

    /// Stores the tokens of a sign-in, and connects with them.
    pub(crate) async fn finish_sign_in(
        &self,
        grants: &Grants,
        sign_in: &SignIn,
        issuer: Option<&str>,
        reply: SignInReply<'_>,
    ) -> Result<api::Connection, Error> {
        self.redeem_code(grants, sign_in, issuer, reply).await?;
        self.connect(
            &sign_in.owner,
            &sign_in.name,
            &sign_in.redirect,
            &sign_in.revoked,
        )
        .await
    }
}

impl Locked<'_> {
    /// Reaches the server anew. If it refuses the token, that is renewed and tried once more.
    async fn check(&mut self) -> Result<(), ConnectionError> {
        *self.session = None;

        let key = self.key(Renewal::IfExpiring).await?;
        let result = self.check_with(key).await;
        let is_refused = matches!(result, Err(ConnectionError::Unauthorized { .. }));
        if !is_refused || self.unseal(Credential::RefreshToken).await.is_none() {
            return result;
        }

        let key = self.key(Renewal::Forced).await?;
        self.check_with(key).await
    }

    async fn check_with(&mut self, key: Option<String>) -> Result<(), ConnectionError> {
        if let Kind::Mail(account) = &self.spec.kind {
            let key = key.ok_or_else(ConnectionError::unauthorized)?;
            let login = account.login(&self.connections.gateway, self.spec.mail_secret(key));
            return mail::check(&login).await;
        }

        // Some servers list their tools to anyone, and want a token only for a call.
        let has_client = self
            .spec
            .oauth
            .as_ref()
            .is_some_and(|client| client.id.is_some());
        if has_client && key.is_none() {
            return Err(ConnectionError::unauthorized());
        }
        self.open_session(key).await?;
        Ok(())
    }
}
