//! An owner's sign-in by OAuth: the link that begins it, and the code that ends it.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dormouse_base::{ConnectionId, UserId, clip, now, random};
use tokio_util::sync::CancellationToken;

use super::credentials::{Credential, TokenError};
use super::spec::Kind;
use super::{Connections, Locked};
use crate::error::Error;
use crate::grants::Grants;
use crate::oauth;

const SIGN_IN_LIFETIME_MS: i64 = 15 * 60_000;

/// What an authorization server sends back with the owner's browser.
#[derive(Clone, Copy)]
pub enum SignInReply<'a> {
    /// The authorization code, which is exchanged for tokens.
    Code(&'a str),
    /// The server's reason for giving no code.
    Refused(&'a str),
}

/// A sign-in whose link has been given out.
pub struct SignIn {
    pub owner: UserId,
    /// The connection's name.
    pub name: String,
    /// The URL to which the owner's browser brings the code.
    pub redirect: String,
    /// Cancelled when the key or device that began the sign-in is revoked.
    pub revoked: CancellationToken,
    connection_id: ConnectionId,
    /// The PKCE code verifier.
    verifier: String,
    expires_at: i64,
}

impl SignIn {
    fn is_open(&self) -> bool {
        self.expires_at > now() && !self.revoked.is_cancelled()
    }
}

fn stale_sign_in() -> Error {
    Error::Missing("this sign-in has been used or has expired; connect again".into())
}

fn random_token() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(random::<32>())
}

impl Locked<'_> {
    /// Returns the link for the owner to follow. Saving the record is left to the caller.
    pub(super) async fn begin_sign_in(
        &mut self,
        challenge: &str,
        redirect: &str,
        revoked: &CancellationToken,
    ) -> Result<String, TokenError> {
        let mut client = self.spec.oauth.clone().unwrap_or_default();
        if let Kind::Remote { url, .. } = &self.spec.kind {
            let server = oauth::parse_https(url)?;
            let earlier_id = client.id.clone();
            let gateway = &self.connections.gateway;
            let secret = client
                .prepare(gateway, &server, challenge, redirect)
                .await?;
            if client.id != earlier_id {
                self.seal(Credential::ClientSecret, secret.as_deref())
                    .await?;
            }
        }

        let state = random_token();
        let verifier = random_token();
        let link = client.sign_in_link(redirect, &state, &verifier)?;
        self.spec.oauth = Some(client);

        let sign_in = SignIn {
            owner: self.owner.clone(),
            name: self.name.to_owned(),
            redirect: redirect.to_owned(),
            revoked: revoked.clone(),
            connection_id: self.spec.id.clone(),
            verifier,
            expires_at: now() + SIGN_IN_LIFETIME_MS,
        };
        self.connections.remember_sign_in(state, sign_in);
        Ok(link)
    }
}

impl Connections {
    /// Only a connection's latest sign-in can be finished.
    fn remember_sign_in(&self, state: String, sign_in: SignIn) {
        let mut sign_ins = self.sign_ins.lock();
        sign_ins.retain(|_, other| other.is_open() && other.connection_id != sign_in.connection_id);
        sign_ins.insert(state, sign_in);
    }

    /// Finds the sign-in that has this OAuth state. That works only once.
    pub(crate) fn take_sign_in(&self, state: &str) -> Result<SignIn, Error> {
        let removed = self.sign_ins.lock().remove(state);
        match removed {
            Some(sign_in) if sign_in.is_open() => Ok(sign_in),
            _ => Err(stale_sign_in()),
        }
    }

    /// Exchanges a sign-in's code for tokens, and stores them.
    pub(super) async fn redeem_code(
        &self,
        grants: &Grants,
        sign_in: &SignIn,
        issuer: Option<&str>,
        reply: SignInReply<'_>,
    ) -> Result<(), Error> {
        let mut locked = self.lock(&sign_in.owner, &sign_in.name).await?;
        let is_same_connection = locked.spec.id == sign_in.connection_id;
        match &locked.spec.oauth {
            Some(client) if is_same_connection => check_issuer(client, issuer)?,
            _ => return Err(stale_sign_in()),
        }
        let code = match reply {
            SignInReply::Code(code) => code,
            SignInReply::Refused(reason) => {
                let message = format!("the sign-in was refused: {}", clip(reason, 200));
                return Err(Error::Outside(message));
            }
        };

        // An MCP server does not say whose account a token opens, so a further sign-in may be to
        // another one. A mail account is fixed by its address.
        if !locked.spec.is_mail() && locked.unseal(Credential::Key).await.is_some() {
            grants.revoke(&sign_in.owner, &sign_in.name).await?;
            locked.spec.account_changes += 1;
            locked.save().await?;
        }

        let grant = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", sign_in.verifier.as_str()),
            ("redirect_uri", sign_in.redirect.as_str()),
        ];
        if let Err(error) = locked.obtain_tokens(&grant).await {
            return Err(Error::Outside(error.to_string()));
        }
        tracing::info!(user = %sign_in.owner, connection = %sign_in.name, "signed in");
        Ok(())
    }
}

/// Refuses an answer that names another issuer than the client's.
fn check_issuer(client: &oauth::Client, claimed: Option<&str>) -> Result<(), Error> {
    if let (Some(claimed), Some(expected)) = (claimed, &client.issuer)
        && claimed.trim_end_matches('/') != expected.trim_end_matches('/')
    {
        return Err(Error::invalid(
            "this answer is from another server than the one that was asked",
        ));
    }
    Ok(())
}
