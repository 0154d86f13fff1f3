//! Adds, replaces and removes a connection.

use dormouse_api::tools::{self as api, NewConnection};
use dormouse_base::{ConnectionId, UserId};
use dormouse_sandbox::Rule;
use dormouse_store::Table;

use super::credentials::Credential;
use super::spec::{Kind, Spec};
use super::{Connections, Locked, offers};
use crate::error::Error;
use crate::grants::Grants;
use crate::{mail, oauth};

const MAX_CONNECTIONS: usize = 50;
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const MAX_TIMEOUT_SECONDS: u64 = 3600;
const MAX_KEY_BYTES: usize = 8192;

/// A request to add a connection.
pub(crate) struct ConnectionRequest {
    pub new: NewConnection,
    /// The rules in `new.allow`, parsed.
    pub allow: Vec<Rule>,
    /// Whether a built-in namespace has the name. Its permissions must not pass to the connection.
    pub replaces_builtin: bool,
}

impl Connections {
    /// Stores a connection in place of any of that name. [`Connections::connect`] tries it.
    ///
    /// If a local server is replaced, this also returns a notice of where its files are kept.
    pub(crate) async fn add(
        &self,
        grants: &Grants,
        owner: &UserId,
        name: &str,
        request: ConnectionRequest,
    ) -> Result<(api::Connection, Option<String>), Error> {
        let mut new = request.new;
        offers::apply(&mut new)?;
        check_settings(&new, &request.allow)?;
        self.check_count(owner, name).await?;
        let spec = self.new_spec(owner, name, &new, request.allow).await?;

        let session = self.slot(owner, name).lock_owned().await;
        let mut locked = Locked {
            connections: self,
            owner,
            name,
            spec,
            session,
        };
        let client_secret = new.oauth.client_secret.as_deref().map(str::trim);
        locked.seal(Credential::Key, key_of(&new)).await?;
        locked.seal(Credential::ClientSecret, client_secret).await?;

        let replaced = self.find(owner, name).await?;
        if replaced.is_some() || request.replaces_builtin {
            grants.revoke(owner, name).await?;
        }
        locked.save().await?;
        tracing::info!(user = %owner, connection = name, "connection added");
        let connection = locked.spec.describe(name);

        let Some(replaced) = replaced else {
            return Ok((connection, None));
        };
        locked.spec = replaced;
        let notice = locked.tear_down().await?;
        Ok((connection, notice))
    }

    /// Removes a connection. For a local server, returns a notice of where its files are kept.
    pub(crate) async fn remove(
        &self,
        grants: &Grants,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let mut locked = self.lock(owner, name).await?;
        grants.revoke(owner, name).await?;
        let notice = locked.tear_down().await?;
        self.store.remove(Table::Connections, owner, name).await?;
        tracing::info!(user = %owner, connection = name, "connection removed");
        Ok(notice)
    }

    async fn check_count(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        let existing = self.list(owner).await?;
        let others = existing.iter().filter(|other| other.name != name).count();
        if others >= MAX_CONNECTIONS {
            return Err(Error::TooMany(format!(
                "a user may have {MAX_CONNECTIONS} connections; remove one"
            )));
        }
        Ok(())
    }

    /// The record of a new connection. For a local server, this creates its sandbox.
    async fn new_spec(
        &self,
        owner: &UserId,
        name: &str,
        new: &NewConnection,
        allow: Vec<Rule>,
    ) -> Result<Spec, Error> {
        let client = oauth_client(&new.oauth)?;
        let has_key = key_of(new).is_some();
        let mut client = if has_key { None } else { Some(client) };

        let kind = match (&new.url, new.command.as_slice(), &new.mail) {
            (Some(url), [], None) => Kind::Remote {
                url: oauth::parse_https(url).map_err(Error::invalid)?.into(),
                header: if has_key { new.header.clone() } else { None },
            },
            (None, [_, ..], None) => {
                let sandbox = self.create_sandbox(owner, name, new, allow).await?;
                Kind::Local {
                    command: new.command.clone(),
                    sandbox,
                }
            }
            (None, [], Some(account)) => {
                let account = mail::Account::new(account, client.as_mut());
                Kind::Mail(account.map_err(Error::invalid)?)
            }
            _ => {
                let advice = "give one of an offer, a URL, a command and a mail account";
                return Err(Error::invalid(advice));
            }
        };
        Ok(Spec {
            id: ConnectionId::generate(),
            account_changes: 0,
            kind,
            timeout_seconds: timeout_of(new),
            oauth: client,
            tools: Vec::new(),
            problem: Some("it has not been connected yet".to_owned()),
        })
    }
}

impl Locked<'_> {
    /// Ends the connection's session, retires its sandbox and removes its credentials. The record
    /// stays. For a local server, returns a notice of where its files are kept.
    async fn tear_down(&mut self) -> Result<Option<String>, Error> {
        *self.session = None;

        let mut notice = None;
        if let Kind::Local { sandbox, .. } = &self.spec.kind
            && let Ok(sandbox) = self.connections.sandboxes.get(sandbox)
        {
            notice = self.connections.retire_sandbox(self.name, &sandbox).await?;
        }
        for credential in Credential::ALL {
            self.seal(credential, None).await?;
        }
        Ok(notice)
    }
}

/// A blank key counts as none.
fn key_of(new: &NewConnection) -> Option<&str> {
    let key = new.key.as_deref()?.trim();
    if key.is_empty() { None } else { Some(key) }
}

fn timeout_of(new: &NewConnection) -> u64 {
    new.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS)
}

fn check_settings(new: &NewConnection, allow: &[Rule]) -> Result<(), Error> {
    if !(1..=MAX_TIMEOUT_SECONDS).contains(&timeout_of(new)) {
        return Err(Error::invalid(
            "a call's time limit is from a second to an hour",
        ));
    }
    if let Some(key) = key_of(new)
        && (key.len() > MAX_KEY_BYTES || key.contains(char::is_control))
    {
        return Err(Error::invalid("a key is one line of up to 8 KiB"));
    }
    if let Some(header) = &new.header
        && header.parse::<http::HeaderName>().is_err()
    {
        return Err(Error::invalid(
            "`header` is only a header's name, such as `X-API-Key`",
        ));
    }

    let is_local = !new.command.is_empty();
    let configures_sandbox = new.template.is_some()
        || !allow.is_empty()
        || !new.secrets.is_empty()
        || !new.env.is_empty();
    if configures_sandbox && !is_local {
        return Err(Error::invalid(
            "a template, hosts, secrets and variables are for a local server",
        ));
    }
    if is_local && key_of(new).is_some() {
        return Err(Error::invalid(
            "a local server gets its key as a secret, of which it sees only a placeholder",
        ));
    }
    Ok(())
}

fn oauth_client(given: &api::OAuthClient) -> Result<oauth::Client, Error> {
    for url in given.authorization_url.iter().chain(&given.token_url) {
        oauth::parse_https(url).map_err(Error::invalid)?;
    }
    Ok(oauth::Client {
        id: given.client_id.clone(),
        scope: given.scope.clone(),
        authorization_url: given.authorization_url.clone(),
        token_url: given.token_url.clone(),
        ..oauth::Client::default()
    })
}
