//! A connection's key or tokens: sealed, renewed, got by signing in, and kept out of what its server says.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dormouse_api::tools as api;
use dormouse_base::{now, random};
use dormouse_redact::Redactor;
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;

use super::{Connections, Held, Kind, Spec};
use crate::mcp::Trouble;
use crate::{Error, Output, Permissions, lock, oauth};

const SIGN_IN_MS: i64 = 15 * 60_000;
/// A token is renewed this long before its end.
const EARLY_MS: i64 = 60_000;

#[derive(Debug, Clone, Copy)]
pub enum Part {
    /// A key, a password or an access token.
    Key,
    Refresh,
    ClientSecret,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Key, Self::Refresh, Self::ClientSecret];

    fn name(self, spec: &Spec) -> String {
        let part = match self {
            Self::Key => "key",
            Self::Refresh => "refresh token",
            Self::ClientSecret => "client secret",
        };
        format!("connection {} {part}", spec.id)
    }
}

pub struct SignIn {
    pub owner: String,
    name: String,
    connection: String,
    verifier: String,
    redirect: String,
    ends_at: i64,
    /// Cancelled when the key or device that began the sign-in is revoked.
    revoked: CancellationToken,
}

impl SignIn {
    fn is_open(&self) -> bool {
        self.ends_at > now() && !self.revoked.is_cancelled()
    }
}

fn stale_sign_in() -> Error {
    Error::Missing("this sign-in has been used or has expired; connect again".into())
}

pub fn scrub_output(mut output: Output, redactor: &Redactor) -> Output {
    redactor.redact_json(&mut output.value);
    Output {
        text: redactor.redact(&output.text),
        ..output
    }
}

impl Connections {
    pub(super) async fn redactor(&self, owner: &str, spec: &Spec) -> Redactor {
        let mut values = Vec::new();
        for part in Part::ALL {
            values.extend(
                self.store
                    .sealed_value(owner, &part.name(spec))
                    .await
                    .ok()
                    .flatten(),
            );
        }
        Redactor::new(values.iter().map(|value| value.expose_secret()))
    }

    pub(crate) fn take_sign_in(&self, state: &str) -> Result<SignIn, Error> {
        lock(&self.sign_ins)
            .remove(state)
            .filter(SignIn::is_open)
            .ok_or_else(stale_sign_in)
    }

    pub(crate) async fn finish_sign_in(
        &self,
        permissions: &Permissions,
        sign_in: &SignIn,
        issuer: Option<&str>,
        code: Result<&str, &str>,
    ) -> Result<api::Connection, Error> {
        let SignIn {
            owner,
            name,
            connection,
            verifier,
            redirect,
            revoked,
            ..
        } = sign_in;
        let mut held = self.hold(owner, name).await?;
        let client = held
            .spec
            .oauth
            .clone()
            .filter(|_| held.spec.id == *connection)
            .ok_or_else(stale_sign_in)?;
        if issuer
            .zip(client.issuer.as_deref())
            .is_some_and(|(said, known)| said.trim_end_matches('/') != known.trim_end_matches('/'))
        {
            return Err(Error::Invalid(
                "this answer is from another server than the one that was asked".into(),
            ));
        }
        let code = code.map_err(|why| {
            Error::Outside(format!(
                "the sign-in was refused: {}",
                crate::clip(why, 200)
            ))
        })?;
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier.as_str()),
            ("redirect_uri", redirect.as_str()),
        ];
        // An MCP server does not say whose account a token opens, so a further sign-in may be to another one.
        // A mail account is fixed by its address.
        if !matches!(held.spec.kind, Kind::Mail(_)) && held.unseal(Part::Key).await.is_some() {
            permissions.revoke(owner, name).await?;
            held.spec.account_changes += 1;
            held.save().await?;
        }
        held.get_tokens(&grant).await.map_err(Error::Outside)?;
        drop(held);
        self.connect(owner, name, redirect, revoked).await
    }
}

impl Held<'_> {
    pub(super) async fn unseal(&self, part: Part) -> Option<String> {
        Some(
            self.all
                .store
                .sealed_value(self.owner, &part.name(&self.spec))
                .await
                .ok()??
                .expose_secret()
                .into(),
        )
    }

    pub(super) async fn seal(&self, part: Part, value: Option<&str>) -> Result<(), Error> {
        let (store, name) = (&self.all.store, part.name(&self.spec));
        match value {
            Some(value) => {
                store
                    .set_sealed_value(self.owner, &name, &value.into())
                    .await?
            }
            None => store.remove_sealed_value(self.owner, &name).await?,
        }
        Ok(())
    }

    pub(super) async fn scrub(&self, text: String) -> String {
        self.all
            .redactor(self.owner, &self.spec)
            .await
            .redact(&text)
    }

    /// With `is_fresh`, a token is renewed whatever its age.
    pub(super) async fn key(&mut self, is_fresh: bool) -> Result<Option<String>, Trouble> {
        let is_old = |client: &oauth::Client| {
            is_fresh || client.expires_at.is_some_and(|end| end - EARLY_MS < now())
        };
        if self.spec.oauth.as_ref().is_some_and(is_old)
            && let Some(refresh) = self.unseal(Part::Refresh).await
        {
            match self
                .get_tokens(&[("grant_type", "refresh_token"), ("refresh_token", &refresh)])
                .await
            {
                Err(why) if why.contains("invalid_grant") => {
                    return Err(Trouble::SignIn(String::new()));
                }
                renewed => renewed.map_err(|why| {
                    Trouble::Failed(format!("its token cannot be renewed: {why}"))
                })?,
            }
        }
        Ok(self.unseal(Part::Key).await)
    }

    async fn get_tokens(&mut self, grant: &[(&str, &str)]) -> Result<(), String> {
        let (client, secret) = (
            self.spec.oauth.clone().unwrap_or_default(),
            self.unseal(Part::ClientSecret).await,
        );
        let tokens = client
            .tokens(&self.all.gateway, secret.as_deref(), grant)
            .await?;
        let keep = async {
            // The old refresh token may be spent, so the new one is stored first.
            if let Some(refresh) = &tokens.refresh {
                self.seal(Part::Refresh, Some(refresh)).await?;
            }
            self.seal(Part::Key, Some(&tokens.access)).await?;
            self.spec.oauth = Some(oauth::Client {
                expires_at: tokens.expires_at,
                ..client
            });
            self.save().await
        };
        keep.await.map_err(|error| error.to_string())
    }

    /// Returns the link for the owner to follow. Saving the record is left to the caller.
    pub(super) async fn begin_sign_in(
        &mut self,
        challenge: &str,
        redirect: &str,
        revoked: &CancellationToken,
    ) -> Result<String, String> {
        let mut client = self.spec.oauth.clone().unwrap_or_default();
        if let Kind::Remote { url, .. } = &self.spec.kind {
            let (had, secret) = (
                client.id.clone(),
                client
                    .prepare(&self.all.gateway, &oauth::https(url)?, challenge, redirect)
                    .await?,
            );
            if client.id != had {
                self.seal(Part::ClientSecret, secret.as_deref())
                    .await
                    .map_err(|error| error.to_string())?;
            }
        }
        let [state, verifier] = [(); 2].map(|()| BASE64_URL_SAFE_NO_PAD.encode(random::<32>()));
        let link = client.link(redirect, &state, &verifier)?;
        self.spec.oauth = Some(client);
        let (owner, name, connection) = (
            self.owner.to_owned(),
            self.name.to_owned(),
            self.spec.id.clone(),
        );
        let mut begun = lock(&self.all.sign_ins);
        begun.retain(|_, other| other.is_open() && other.connection != connection);
        begun.insert(
            state,
            SignIn {
                owner,
                name,
                connection,
                verifier,
                redirect: redirect.into(),
                ends_at: now() + SIGN_IN_MS,
                revoked: revoked.clone(),
            },
        );
        Ok(link)
    }
}
