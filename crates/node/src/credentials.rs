//! The keys and paired devices that are valid, and the sandbox tokens that derive from them.
//!
//! Invariant: every way into the server traces back to one [`Credential`], and stops working when
//! that is revoked. Credentials are changed only through this module, which stores a change before
//! it applies it in memory.

use std::collections::HashMap;

use dormouse_base::{CredentialId, DeviceId, SandboxId, UserId};
use dormouse_store::{CredentialRow, Device, Result, Store, User, key_id};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// A user's key, or a paired device.
#[derive(Clone)]
pub struct Credential {
    /// The id of the key or of the device. It is no secret.
    pub id: CredentialId,
    pub owner: UserId,
    /// The id of the credential that paired this device. A key has none.
    pub issuer: Option<CredentialId>,
    /// Cancelled when the credential is revoked. A device's token is a child of its issuer's, so
    /// one cancellation reaches all descendants.
    pub revoked: CancellationToken,
}

impl Credential {
    pub fn is_device(&self) -> bool {
        self.issuer.is_some()
    }
}

/// What a sandbox token opens.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Processes, files and ports. E2B calls this the `envdAccessToken`.
    Access,
    /// Only ports. E2B calls this the `trafficAccessToken`.
    Traffic,
}

/// Every credential that is valid now.
pub struct Credentials {
    store: Store,
    /// The credentials, by id.
    valid: Mutex<HashMap<CredentialId, Credential>>,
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

    /// Makes a stored credential valid. Returns `None` if its issuer has been revoked meanwhile.
    fn insert(&self, row: CredentialRow) -> Option<Credential> {
        let CredentialRow { id, owner, issuer } = row;
        let mut valid = self.valid.lock();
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

    fn insert_key(&self, owner: &UserId, key: &str) {
        self.insert(CredentialRow {
            id: key_id(key),
            owner: owner.clone(),
            issuer: None,
        });
    }

    /// Revokes the matching credentials and their descendants.
    fn revoke(&self, matches: impl Fn(&Credential) -> bool) {
        let mut valid = self.valid.lock();
        for credential in valid.values().filter(|credential| matches(credential)) {
            let Credential { id, owner, .. } = credential;
            tracing::info!(credential = %id, user = %owner, "credential revoked");
            credential.revoked.cancel();
        }
        valid.retain(|_, credential| !credential.revoked.is_cancelled());
    }

    /// Returns `None` for a credential that is unknown or revoked.
    pub fn get(&self, id: &CredentialId) -> Option<Credential> {
        self.valid.lock().get(id).cloned()
    }

    /// Returns `None` for a key that is unknown or revoked.
    pub async fn with_key(&self, key: &str) -> Result<Option<Credential>> {
        // An id is public and holds only part of the hash, so the store must compare all of it.
        if self.store.user_with_key(key).await?.is_none() {
            return Ok(None);
        }
        Ok(self.get(&key_id(key)))
    }

    /// The user's key and paired devices.
    pub fn of_user(&self, user: &UserId) -> Vec<Credential> {
        let valid = self.valid.lock();
        let owned = valid.values().filter(|other| other.owner == *user);
        owned.cloned().collect()
    }

    /// Whether revoking the credential with the id `ancestor` would also revoke `credential`.
    pub fn depends_on(&self, credential: &Credential, ancestor: &CredentialId) -> bool {
        let issuer_of = |child: &Credential| self.get(child.issuer.as_ref()?);
        let mut lineage = std::iter::successors(Some(credential.clone()), issuer_of);
        lineage.any(|member| member.id == *ancestor)
    }

    /// Adds a user, and returns them with their key.
    pub async fn add_user(&self, name: &str) -> Result<(User, String)> {
        let (user, key) = self.store.add_user(name).await?;
        self.insert_key(&user.id, &key);
        tracing::info!(user = %user.id, "user added");
        Ok((user, key))
    }

    /// Returns the user's new key. The old key is revoked, and so is every device of theirs.
    pub async fn replace_key(&self, user: &UserId) -> Result<String> {
        let key = self.store.replace_key(user).await?;
        self.revoke(|credential| credential.owner == *user);
        self.insert_key(user, &key);
        Ok(key)
    }

    /// Pairs a device. Returns the device, its credential and its cookie's value, or `None` if the
    /// issuer has been revoked.
    pub async fn add_device(
        &self,
        issuer: &Credential,
        name: &str,
    ) -> Result<Option<(Device, Credential, String)>> {
        let added = self.store.add_device(&issuer.owner, &issuer.id, name);
        let Some((device, cookie)) = added.await? else {
            return Ok(None);
        };
        let row = CredentialRow {
            id: CredentialId::from(&device.id),
            owner: device.owner.clone(),
            issuer: Some(issuer.id.clone()),
        };
        let Some(credential) = self.insert(row) else {
            return Ok(None);
        };
        tracing::info!(device = %device.id, user = %device.owner, "device paired");
        Ok(Some((device, credential, cookie)))
    }

    /// Revokes a device and the devices that descend from it. Returns whether the owner had that
    /// device.
    pub async fn sign_out(&self, owner: &UserId, device: &DeviceId) -> Result<bool> {
        let existed = self.store.remove_device(owner, device).await?;
        if existed {
            let id = CredentialId::from(device);
            self.revoke(|credential| credential.id == id);
        }
        Ok(existed)
    }

    /// Returns this credential's own token for a sandbox, which is the same at every call.
    pub fn sandbox_token(
        &self,
        credential: &Credential,
        scope: Scope,
        sandbox: &SandboxId,
    ) -> String {
        let text = signed_text(&credential.id, scope, sandbox);
        let signature = self.store.token(&text);
        format!("{}_{signature}", credential.id)
    }

    /// Returns the credential that a token was issued to, if the token is genuine and the
    /// credential is still valid.
    pub fn check_sandbox_token(
        &self,
        token: &str,
        scope: Scope,
        sandbox: &SandboxId,
    ) -> Option<Credential> {
        let (id, signature) = token.split_once('_')?;
        let credential = self.get(&CredentialId::from(id))?;
        let text = signed_text(&credential.id, scope, sandbox);
        let is_genuine = self.store.is_token(&text, signature.as_bytes());
        is_genuine.then_some(credential)
    }
}

fn signed_text(credential: &CredentialId, scope: Scope, sandbox: &SandboxId) -> String {
    match scope {
        Scope::Access => format!("access {credential} {sandbox}"),
        Scope::Traffic => format!("traffic {credential} {sandbox}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A user with a key and a paired phone.
    struct Fixture {
        credentials: Credentials,
        key: Credential,
        phone: Credential,
        _folder: tempfile::TempDir,
    }

    impl Fixture {
        async fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let store = Store::open(folder.path()).await.unwrap();
            let credentials = Credentials::load(store).await.unwrap();
            let (_, key) = credentials.add_user("ada").await.unwrap();
            let key = credentials.get(&key_id(&key)).unwrap();
            let phone = pair(&credentials, &key).await;
            Self {
                credentials,
                key,
                phone,
                _folder: folder,
            }
        }

        /// The phone's token for the ports of the sandbox `s1`.
        fn token(&self) -> String {
            let sandbox = SandboxId::from("s1");
            self.credentials
                .sandbox_token(&self.phone, Scope::Traffic, &sandbox)
        }

        fn accepts(&self, token: &str, scope: Scope, sandbox: &str) -> bool {
            let sandbox = SandboxId::from(sandbox);
            let holder = self.credentials.check_sandbox_token(token, scope, &sandbox);
            holder.is_some()
        }
    }

    async fn pair(credentials: &Credentials, issuer: &Credential) -> Credential {
        let added = credentials.add_device(issuer, "phone").await.unwrap();
        let (_, credential, _) = added.unwrap();
        credential
    }

    #[tokio::test]
    async fn a_sandbox_token_opens_what_it_was_issued_for() {
        let fixture = Fixture::new().await;
        assert!(fixture.accepts(&fixture.token(), Scope::Traffic, "s1"));
    }

    #[tokio::test]
    async fn a_sandbox_token_serves_only_its_scope() {
        let fixture = Fixture::new().await;
        assert!(!fixture.accepts(&fixture.token(), Scope::Access, "s1"));
    }

    #[tokio::test]
    async fn a_sandbox_token_serves_only_its_sandbox() {
        let fixture = Fixture::new().await;
        assert!(!fixture.accepts(&fixture.token(), Scope::Traffic, "s2"));
    }

    #[tokio::test]
    async fn a_sandbox_token_serves_only_its_credential() {
        let fixture = Fixture::new().await;
        let as_the_key = fixture
            .token()
            .replace(fixture.phone.id.as_str(), fixture.key.id.as_str());
        assert!(!fixture.accepts(&as_the_key, Scope::Traffic, "s1"));
    }

    #[tokio::test]
    async fn revoking_reaches_descendants_that_were_paired_before_a_restart() {
        let before = Fixture::new().await;
        let child = pair(&before.credentials, &before.phone).await;
        let grandchild = pair(&before.credentials, &child).await;
        let owner = &before.key.owner;

        let store = before.credentials.store.clone();
        let credentials = Credentials::load(store).await.unwrap();
        let grandchild = credentials.get(&grandchild.id).unwrap();
        let phone = DeviceId::from(before.phone.id.as_str());
        assert!(credentials.sign_out(owner, &phone).await.unwrap());

        assert!(grandchild.revoked.is_cancelled());
        let left = credentials.of_user(owner);
        let left: Vec<_> = left.iter().map(|other| other.id.as_str()).collect();
        assert_eq!(left, [before.key.id.as_str()]);
    }
}
