//! Users' secrets: what one may be, where it may go, and opening it for use.
//!
//! This is the only crate that unseals a user's secret. A guest never gets the value: it holds a
//! placeholder, which the gateway swaps on the way to the secret's hosts. This crate knows nothing
//! of sandboxes or chats.

mod header_rules;
mod spec;

use dormouse_api::sandbox::NewSecret;
use dormouse_base::{InvalidName, UserId, check_name, check_variable};
use dormouse_store::Store;
use secrecy::SecretString;

pub use spec::{Secret, SecretSpec};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no secret named `{0}`")]
    NotFound(String),
    /// A sandbox or an agent names a secret that does not exist.
    #[error("there is no secret named `{0}`; make it with `dormouse secret set {0} --host HOST`")]
    NotSet(String),
    #[error("a secret named `{0}` exists already")]
    Taken(String),
    #[error("{0}")]
    Invalid(String),
    /// A header rule holds one of E2B's references that is not to a secret.
    #[error("`{0}` is not supported")]
    UnsupportedReference(String),
    #[error("the operator has no secret `{name}`, which {setting} names")]
    NoOperatorSecret { name: String, setting: &'static str },
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

/// Every user's secrets.
#[derive(Clone)]
pub struct Secrets {
    store: Store,
}

impl Secrets {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    /// The owner's secrets, ordered by name.
    pub async fn list(&self, owner: &UserId) -> Result<Vec<Secret>, Error> {
        Ok(self.store.secrets(owner).await?)
    }

    /// Those of the named secrets that exist.
    pub async fn named(&self, owner: &UserId, names: &[String]) -> Result<Vec<Secret>, Error> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let mut secrets = self.list(owner).await?;
        secrets.retain(|secret| names.contains(&secret.name));
        Ok(secrets)
    }

    /// Refuses a name that is not one of the owner's secrets.
    pub async fn check_exist(&self, owner: &UserId, names: &[String]) -> Result<(), Error> {
        let secrets = self.named(owner, names).await?;
        for name in names {
            if !secrets.iter().any(|secret| secret.name == *name) {
                return Err(Error::NotSet(name.clone()));
            }
        }
        Ok(())
    }

    pub async fn find(&self, owner: &UserId, id_or_name: &str) -> Result<Secret, Error> {
        let mut secrets = self.list(owner).await?.into_iter();
        secrets
            .find(|secret| secret.id == id_or_name || secret.name == id_or_name)
            .ok_or_else(|| Error::NotFound(id_or_name.to_owned()))
    }

    pub async fn create(&self, owner: &UserId, new: NewSecret) -> Result<Secret, Error> {
        let name = new.name.clone().unwrap_or_default();
        // A secret without hosts is only for header rules, so it never becomes a variable.
        let is_for_header_rules = new.hosts.is_none() && check_name(&name).is_ok();
        if !is_for_header_rules {
            check_variable(&name)?;
        }
        if self.find(owner, &name).await.is_ok() {
            return Err(Error::Taken(name));
        }
        self.save(owner, &name, SecretSpec::default(), new).await
    }

    /// Gives a secret a new value. The settings that `new` leaves out stay as they are.
    pub async fn update(&self, secret: Secret, new: NewSecret) -> Result<Secret, Error> {
        self.save(&secret.owner, &secret.name, secret.spec, new)
            .await
    }

    async fn save(
        &self,
        owner: &UserId,
        name: &str,
        mut spec: SecretSpec,
        new: NewSecret,
    ) -> Result<Secret, Error> {
        spec::check_value(&new.value)?;
        spec.apply(&new)?;
        let value = SecretString::from(new.value);
        let secret = self.store.set_secret(owner, name, &spec, &value).await?;
        tracing::info!(user = %owner, name, version = secret.version, "secret set");
        Ok(secret)
    }

    pub async fn remove(&self, secret: &Secret) -> Result<(), Error> {
        self.store.remove_secret(&secret.id).await?;
        tracing::info!(user = %secret.owner, name = %secret.name, "secret removed");
        Ok(())
    }

    /// Unseals a secret for a request that the host makes itself.
    pub fn value(&self, secret: &Secret) -> Result<SecretString, Error> {
        Ok(self.store.unseal(secret)?)
    }

    /// Unseals a secret for the gateway to swap into a sandbox's requests.
    pub fn for_gateway(&self, secret: &Secret) -> Result<dormouse_gateway::Secret, Error> {
        Ok(dormouse_gateway::Secret {
            name: secret.name.clone(),
            hosts: secret.spec.hosts.clone(),
            placeholder: secret.placeholder.clone(),
            value: self.value(secret)?,
            in_query: secret.spec.query,
            fence: None,
        })
    }

    /// Unseals the operator's secret `name`, which the configuration key `setting` asks for.
    pub async fn operators_value(
        &self,
        name: &str,
        setting: &'static str,
    ) -> Result<SecretString, Error> {
        let operator = self.store.operator().await?;
        let secrets = self.list(&operator.id).await?;
        let Some(secret) = secrets.iter().find(|secret| secret.name == name) else {
            let name = name.to_owned();
            return Err(Error::NoOperatorSecret { name, setting });
        };
        self.value(secret)
    }

    /// Everything that is sealed for the owner, tokens of forges and connections included, so
    /// that it can be redacted from a text.
    pub async fn values_to_redact(&self, owner: &UserId) -> Result<Vec<SecretString>, Error> {
        let mut values = Vec::new();
        for secret in self.list(owner).await? {
            values.push(self.value(&secret)?);
        }
        values.extend(self.store.sealed_values(owner).await?);
        Ok(values)
    }
}
