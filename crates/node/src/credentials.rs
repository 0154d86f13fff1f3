//! The keys and paired devices that are valid, and the sandbox tokens that derive from them.
//!
//! Invariant: every way into the server traces back to one [`Credential`], and stops working when that is revoked.
//! Credentials are changed only through this module, which stores a change before it applies it in memory.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dormouse_base::UserId;
use dormouse_store::{CredentialRow, Device, Result, Store, User, key_id};
use tokio_util::sync::CancellationToken;

/// A user's key, or a paired device.
#[derive(Clone)]
pub struct Credential {
    /// The id is no secret.
    pub id: String,
    pub owner: UserId,
    /// The credential that paired this device. A key has none.
    pub issuer: Option<String>,
    /// A device's token is a child of its issuer's, so one cancellation reaches all descendants.
    pub revoked: CancellationToken,
}

/// What a sandbox token opens.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Processes, files and ports. E2B calls this the `envdAccessToken`.
    Access,
    /// Only ports. E2B calls this the `trafficAccessToken`.
    Traffic,
}

pub struct Credentials {
    store: Store,
    valid: Mutex<HashMap<String, Credential>>,
}

impl Credentials {
    pub async fn load(store: Store) -> Result<Self> {
        let rows = store.all_credentials().await?;
        let credentials = Self {
            store,
            valid: Mutex::default(),
        };
        for row in rows {
            credentials.insert(row);
        }
        Ok(credentials)
    }

    fn valid(&self) -> MutexGuard<'_, HashMap<String, Credential>> {
        self.valid.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns `None` if the issuer has been revoked meanwhile.
    fn insert(&self, CredentialRow { id, owner, issuer }: CredentialRow) -> Option<Credential> {
        let mut valid = self.valid();
        let revoked = match &issuer {
            Some(issuer) => valid.get(issuer)?.revoked.child_token(),
            None => CancellationToken::new(),
        };
        let credential = Credential {
            id: id.clone(),
            owner,
            issuer,
            revoked,
        };
        valid.insert(id, credential.clone());
        Some(credential)
    }

    fn insert_key(&self, owner: &str, key: &str) {
        self.insert(CredentialRow {
            id: key_id(key),
            owner: owner.into(),
            issuer: None,
        });
    }

    /// Revokes the matching credentials and their descendants.
    fn revoke(&self, matches: impl Fn(&Credential) -> bool) {
        let mut valid = self.valid();
        for credential in valid.values().filter(|credential| matches(credential)) {
            tracing::info!(credential = %credential.id, user = %credential.owner, "credential revoked");
            credential.revoked.cancel();
        }
        valid.retain(|_, credential| !credential.revoked.is_cancelled());
    }

    /// Returns `None` for a credential that is unknown or revoked.
    pub fn get(&self, id: &str) -> Option<Credential> {
        self.valid().get(id).cloned()
    }

    /// Returns `None` for a key that is unknown or revoked.
    pub async fn with_key(&self, key: &str) -> Result<Option<Credential>> {
        // An id is public and holds only part of the hash, so the store must compare all of it.
        let is_known = self.store.user_with_key(key).await?.is_some();
        Ok(if is_known {
            self.get(&key_id(key))
        } else {
            None
        })
    }

    pub fn of_user(&self, user: &str) -> Vec<Credential> {
        self.valid()
            .values()
            .filter(|credential| credential.owner == user)
            .cloned()
            .collect()
    }

    /// Whether revoking `ancestor` would also revoke `credential`.
    pub fn depends_on(&self, credential: &Credential, ancestor: &str) -> bool {
        let mut lineage = std::iter::successors(Some(credential.clone()), |last| {
            self.get(last.issuer.as_ref()?)
        });
        lineage.any(|member| member.id == ancestor)
    }

    /// Returns the user and their key.
    pub async fn add_user(&self, name: &str) -> Result<(User, String)> {
        let (user, key) = self.store.add_user(name).await?;
        self.insert_key(&user.id, &key);
        Ok((user, key))
    }

    /// Returns the user's new key. The old key is revoked, and so is every device of theirs.
    pub async fn replace_key(&self, user: &str) -> Result<String> {
        let key = self.store.replace_key(user).await?;
        self.revoke(|credential| credential.owner == user);
        self.insert_key(user, &key);
        Ok(key)
    }

    /// Returns the device, its credential and its cookie's value, or `None` if the issuer has been revoked.
    pub async fn add_device(
        &self,
        issuer: &Credential,
        name: &str,
    ) -> Result<Option<(Device, Credential, String)>> {
        let Some((device, cookie)) = self
            .store
            .add_device(&issuer.owner, &issuer.id, name)
            .await?
        else {
            return Ok(None);
        };
        let row = CredentialRow {
            id: device.id.to_string(),
            owner: device.owner.clone(),
            issuer: Some(issuer.id.clone()),
        };
        Ok(self
            .insert(row)
            .map(|credential| (device, credential, cookie)))
    }

    /// Revokes a device and the devices that descend from it. Returns whether the owner had that device.
    pub async fn sign_out(&self, owner: &str, device: &str) -> Result<bool> {
        let existed = self.store.remove_device(owner, device).await?;
        if existed {
            self.revoke(|credential| credential.id == device);
        }
        Ok(existed)
    }

    /// Returns this credential's own token for a sandbox, which is the same at every call.
    pub fn sandbox_token(&self, credential: &Credential, scope: Scope, sandbox: &str) -> String {
        let signature = self
            .store
            .token(&signed_text(&credential.id, scope, sandbox));
        format!("{}_{signature}", credential.id)
    }

    /// Returns the credential that a token was issued to, if the token is genuine and the credential is still valid.
    pub fn check_sandbox_token(
        &self,
        token: &str,
        scope: Scope,
        sandbox: &str,
    ) -> Option<Credential> {
        let (id, signature) = token.split_once('_')?;
        let credential = self.get(id)?;
        let is_genuine = self
            .store
            .is_token(&signed_text(id, scope, sandbox), signature.as_bytes());
        is_genuine.then_some(credential)
    }
}

fn signed_text(credential: &str, scope: Scope, sandbox: &str) -> String {
    match scope {
        Scope::Access => format!("access {credential} {sandbox}"),
        Scope::Traffic => format!("traffic {credential} {sandbox}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn with_a_key(folder: &std::path::Path) -> (Credentials, Credential) {
        let store = Store::open(folder).await.unwrap();
        let credentials = Credentials::load(store).await.unwrap();
        let (_, key) = credentials.add_user("ada").await.unwrap();
        let key = credentials.get(&key_id(&key)).unwrap();
        (credentials, key)
    }

    async fn pair(credentials: &Credentials, issuer: &Credential) -> Credential {
        credentials
            .add_device(issuer, "phone")
            .await
            .unwrap()
            .unwrap()
            .1
    }

    #[tokio::test]
    async fn a_sandbox_token_serves_one_credential_one_scope_and_one_sandbox() {
        let folder = tempfile::tempdir().unwrap();
        let (credentials, key) = with_a_key(folder.path()).await;
        let phone = pair(&credentials, &key).await;
        let token = credentials.sandbox_token(&phone, Scope::Traffic, "s1");

        assert!(
            credentials
                .check_sandbox_token(&token, Scope::Traffic, "s1")
                .is_some()
        );
        assert!(
            credentials
                .check_sandbox_token(&token, Scope::Access, "s1")
                .is_none()
        );
        assert!(
            credentials
                .check_sandbox_token(&token, Scope::Traffic, "s2")
                .is_none()
        );
        assert!(
            credentials
                .check_sandbox_token(&token.replace(&phone.id, &key.id), Scope::Traffic, "s1")
                .is_none()
        );
    }

    #[tokio::test]
    async fn revoking_reaches_descendants_that_were_paired_before_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let (before, key) = with_a_key(folder.path()).await;
        let phone = pair(&before, &key).await;
        let child = pair(&before, &phone).await;
        let grandchild = pair(&before, &child).await;

        let credentials = Credentials::load(before.store.clone()).await.unwrap();
        let grandchild = credentials.get(&grandchild.id).unwrap();
        assert!(credentials.sign_out(&key.owner, &phone.id).await.unwrap());

        assert!(grandchild.revoked.is_cancelled());
        let left: Vec<_> = credentials
            .of_user(&key.owner)
            .into_iter()
            .map(|credential| credential.id)
            .collect();
        assert_eq!(left, [key.id]);
    }
}
