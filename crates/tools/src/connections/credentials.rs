//! A connection's key or tokens: sealing them, renewing them, and redacting them from what its
//! server says.

use dormouse_base::{UserId, now};
use dormouse_redact::Redactor;
use secrecy::{ExposeSecret, SecretString};

use super::spec::Spec;
use super::{Connections, Locked};
use crate::oauth;
use crate::reply::ConnectionError;

/// A token is renewed this long before it expires.
const RENEWAL_MARGIN_MS: i64 = 60_000;

/// One of a connection's sealed values.
#[derive(Debug, Clone, Copy)]
pub enum Credential {
    /// A key, a password or an access token.
    Key,
    RefreshToken,
    ClientSecret,
}

impl Credential {
    pub const ALL: [Self; 3] = [Self::Key, Self::RefreshToken, Self::ClientSecret];

    /// The name under which the value is stored.
    fn stored_name(self, spec: &Spec) -> String {
        let kind = match self {
            Self::Key => "key",
            Self::RefreshToken => "refresh token",
            Self::ClientSecret => "client secret",
        };
        format!("connection {} {kind}", spec.id)
    }
}

/// When an access token is renewed before it is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    IfExpiring,
    /// The token is renewed whatever its age, since the server has just refused a request.
    Forced,
}

/// Why a connection got no tokens.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    OAuth(#[from] oauth::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Connections {
    /// Hides all of a connection's credentials.
    pub(super) async fn redactor(&self, owner: &UserId, spec: &Spec) -> Redactor {
        let mut values: Vec<SecretString> = Vec::new();
        for credential in Credential::ALL {
            if let Some(value) = self.read_sealed(owner, spec, credential).await {
                values.push(value);
            }
        }
        Redactor::new(values.iter().map(|value| value.expose_secret()))
    }

    /// A value that cannot be read counts as missing.
    async fn read_sealed(
        &self,
        owner: &UserId,
        spec: &Spec,
        credential: Credential,
    ) -> Option<SecretString> {
        let name = credential.stored_name(spec);
        match self.store.sealed_value(owner, &name).await {
            Ok(value) => value,
            Err(error) => {
                tracing::warn!(user = %owner, ?credential, %error, "cannot unseal a credential");
                None
            }
        }
    }
}

impl Locked<'_> {
    pub(super) async fn unseal(&self, credential: Credential) -> Option<String> {
        let value = self
            .connections
            .read_sealed(self.owner, &self.spec, credential)
            .await?;
        Some(value.expose_secret().to_owned())
    }

    /// Stores a credential, or removes it if there is no value.
    pub(super) async fn seal(
        &self,
        credential: Credential,
        value: Option<&str>,
    ) -> Result<(), dormouse_store::Error> {
        let store = &self.connections.store;
        let name = credential.stored_name(&self.spec);
        let Some(value) = value else {
            return store.remove_sealed_value(self.owner, &name).await;
        };
        let secret = SecretString::from(value);
        store.set_sealed_value(self.owner, &name, &secret).await
    }

    /// The key, password or access token to use now.
    pub(super) async fn key(
        &mut self,
        renewal: Renewal,
    ) -> Result<Option<String>, ConnectionError> {
        if self.needs_renewal(renewal) {
            self.renew().await?;
        }
        Ok(self.unseal(Credential::Key).await)
    }

    fn needs_renewal(&self, renewal: Renewal) -> bool {
        let Some(client) = &self.spec.oauth else {
            return false;
        };
        let is_expiring = client
            .expires_at
            .is_some_and(|expiry| expiry - RENEWAL_MARGIN_MS < now());
        renewal == Renewal::Forced || is_expiring
    }

    /// Renews the access token, if there is a refresh token.
    async fn renew(&mut self) -> Result<(), ConnectionError> {
        let Some(refresh_token) = self.unseal(Credential::RefreshToken).await else {
            return Ok(());
        };
        tracing::debug!(user = %self.owner, connection = self.name, "renewing a token");
        let grant = [
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh_token.as_str()),
        ];
        match self.obtain_tokens(&grant).await {
            Ok(()) => Ok(()),
            Err(TokenError::OAuth(error)) if error.is_invalid_grant() => {
                Err(ConnectionError::unauthorized())
            }
            Err(error) => Err(ConnectionError::Failed(format!(
                "its token cannot be renewed: {error}"
            ))),
        }
    }

    /// Exchanges a grant for tokens, and stores them.
    pub(super) async fn obtain_tokens(&mut self, grant: &[(&str, &str)]) -> Result<(), TokenError> {
        let mut client = self.spec.oauth.clone().unwrap_or_default();
        let secret = self.unseal(Credential::ClientSecret).await;
        let gateway = &self.connections.gateway;
        let tokens = client
            .request_tokens(gateway, secret.as_deref(), grant)
            .await?;

        // The old refresh token may be spent, so the new one is stored first.
        if let Some(refresh) = tokens.refresh.as_deref() {
            self.seal(Credential::RefreshToken, Some(refresh)).await?;
        }
        self.seal(Credential::Key, Some(&tokens.access)).await?;
        client.expires_at = tokens.expires_at;
        self.spec.oauth = Some(client);
        Ok(self.save().await?)
    }
}
