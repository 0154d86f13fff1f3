//! Adding, replacing and removing a connection, with the sandbox that a local server runs in.

use std::sync::Arc;

use dormouse_api::tools::{self as api, NewConnection};
use dormouse_base::UserId;
use dormouse_sandbox::{Policy, Rule, Sandbox, Sizes};
use dormouse_store::Table;
use dormouse_templates::BASE;

use super::keys::Part;
use super::{Connections, Held, Kind, Spec, describe};
use crate::{Error, Permissions, mail, oauth, offers};

const MAX_CONNECTIONS: usize = 50;
const USUAL_TIMEOUT: u64 = 300;
/// The label by which a sandbox says whose server it runs.
const LABEL: &str = "connection";

impl Connections {
    /// Only stores it, in place of any of that name. [`Connections::connect`] tries it. `allow` is `new.allow`, read.
    /// If it replaces a local server, a notice says where that server's files are kept.
    pub(crate) async fn add(
        &self,
        permissions: &Permissions,
        owner: &UserId,
        name: &str,
        mut new: NewConnection,
        allow: Vec<Rule>,
        replaces_built_in: bool,
    ) -> Result<(api::Connection, Option<String>), Error> {
        offers::apply(&mut new)?;
        let timeout_seconds = new.timeout_seconds.unwrap_or(USUAL_TIMEOUT);
        let key = new
            .key
            .as_deref()
            .map(str::trim)
            .filter(|key| !key.is_empty());
        let is_for_sandbox = new.template.is_some()
            || !allow.is_empty()
            || !new.secrets.is_empty()
            || !new.env.is_empty();
        let wrong = match () {
            () if !(1..=3600).contains(&timeout_seconds) => {
                Some("a call's time limit is from a second to an hour")
            }
            () if key.is_some_and(|key| key.len() > 8192 || key.contains(char::is_control)) => {
                Some("a key is one line of up to 8 KiB")
            }
            () if new
                .header
                .as_ref()
                .is_some_and(|name| name.parse::<http::HeaderName>().is_err()) =>
            {
                Some("`header` is only a header's name, such as `X-API-Key`")
            }
            () if new.command.is_empty() && is_for_sandbox => {
                Some("a template, hosts, secrets and variables are for a local server")
            }
            () if !new.command.is_empty() && key.is_some() => {
                Some("a local server gets its key as a secret, of which it sees only a placeholder")
            }
            () => None,
        };
        wrong.map_or(Ok(()), |why| Err(Error::Invalid(why.into())))?;
        if self
            .list(owner)
            .await?
            .iter()
            .filter(|other| other.name != name)
            .count()
            >= MAX_CONNECTIONS
        {
            return Err(Error::TooMany(format!(
                "a user may have {MAX_CONNECTIONS} connections; remove one"
            )));
        }
        let api::OAuthClient {
            client_id: id,
            client_secret,
            scope,
            authorization_url,
            token_url,
        } = new.oauth.clone();
        authorization_url
            .iter()
            .chain(&token_url)
            .try_for_each(|url| oauth::https(url).map(drop))
            .map_err(Error::Invalid)?;
        let mut client = oauth::Client {
            id,
            scope,
            authorization_url,
            token_url,
            ..Default::default()
        };
        let kind = match (&new.url, new.command.is_empty(), &new.mail) {
            (Some(url), true, None) => Kind::Remote {
                url: oauth::https(url).map_err(Error::Invalid)?.into(),
                header: new.header.clone().filter(|_| key.is_some()),
            },
            (None, false, None) => Kind::Local {
                sandbox: self.make_sandbox(owner, name, &new, allow).await?.into(),
                command: new.command.clone(),
            },
            (None, true, Some(account)) => Kind::Mail(
                mail::Account::of(account, key.is_none().then_some(&mut client))
                    .map_err(Error::Invalid)?,
            ),
            _ => {
                return Err(Error::Invalid(
                    "give one of an offer, a URL, a command and a mail account".into(),
                ));
            }
        };
        let (id, problem) = (
            dormouse_base::new_id('n'),
            Some("it has not been connected yet".into()),
        );
        let spec = Spec {
            id,
            account_changes: 0,
            kind,
            timeout_seconds,
            oauth: key.is_none().then_some(client),
            tools: Vec::new(),
            problem,
        };
        let mut held = Held {
            all: self,
            owner,
            name,
            spec,
            session: self.slot(owner, name).lock_owned().await,
        };
        held.seal(Part::Key, key).await?;
        held.seal(Part::ClientSecret, client_secret.as_deref().map(str::trim))
            .await?;
        let old = self
            .store
            .get::<Spec>(Table::Connections, owner, name)
            .await?;
        if old.is_some() || replaces_built_in {
            permissions.revoke(owner, name).await?;
        }
        held.save().await?;
        let described = describe(name, &held.spec);
        let Some(old) = old else {
            return Ok((described, None));
        };
        held.spec = old.spec;
        let notice = held.clear().await?;
        Ok((described, notice))
    }

    async fn make_sandbox(
        &self,
        owner: &UserId,
        name: &str,
        new: &NewConnection,
        allow: Vec<Rule>,
    ) -> Result<String, Error> {
        let secrets = dormouse_secrets::Secrets::new(self.store.clone());
        secrets.check_exist(owner, &new.secrets).await?;
        let mut spec = self
            .library
            .template(owner, new.template.as_deref().unwrap_or(BASE))
            .await?
            .machine(&Sizes::default(), self.sandboxes.accelerated());
        spec.policy = Policy {
            allow,
            allow_secret_hosts: true,
            ..Policy::default()
        };
        (spec.secrets, spec.env, spec.labels) = (
            new.secrets.clone(),
            new.env.clone(),
            [(LABEL.into(), name.into())].into(),
        );
        let wanted = Some(format!("tool-{name}"))
            .filter(|wanted| self.sandboxes.find(owner, wanted).is_err());
        Ok(self
            .sandboxes
            .create(owner, wanted, spec)
            .await?
            .id
            .to_string())
    }

    /// Takes a local server's sandbox out of use without losing its files. Returns a notice that says where they are.
    async fn retire_sandbox(
        &self,
        name: &str,
        sandbox: &Arc<Sandbox>,
    ) -> Result<Option<String>, Error> {
        let id = &sandbox.id;
        // It gets a disk when it first runs.
        if sandbox.disk_used() == 0 {
            sandbox.delete().await?;
            return Ok(None);
        }
        // The whole id would make the name too long.
        let snapshot = format!("tool-{name}-{}", &id[id.len().saturating_sub(8)..]);
        // The server ends first, so that it writes nothing after the copy.
        let copied = match sandbox.sleep(true, true).await {
            Ok(()) => self
                .sandboxes
                .snapshot(sandbox, Some(snapshot.clone()), false)
                .await
                .map(drop),
            Err(error) => Err(error),
        };
        // A connection can be removed even when there is no room for a copy.
        if let Err(error) = copied {
            tracing::warn!(sandbox = %id, %error, "a local server's sandbox is kept, since its snapshot failed");
            return Ok(Some(format!(
                "the old server's files are kept in the sandbox `{id}`"
            )));
        }
        sandbox.delete().await?;
        Ok(Some(format!(
            "the old server's files are kept in the snapshot `{snapshot}`"
        )))
    }

    /// For a local server, returns a notice that says where its files are kept.
    pub(crate) async fn remove(
        &self,
        permissions: &Permissions,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let mut held = self.hold(owner, name).await?;
        permissions.revoke(owner, name).await?;
        let notice = held.clear().await?;
        self.store.remove(Table::Connections, owner, name).await?;
        Ok(notice)
    }
}

impl Held<'_> {
    /// Removes all that it has but its record and a local server's files. Returns a notice that says where those are.
    async fn clear(&mut self) -> Result<Option<String>, Error> {
        *self.session = None;
        let mut notice = None;
        if let Kind::Local { sandbox, .. } = &self.spec.kind
            && let Ok(sandbox) = self.all.sandboxes.get(sandbox)
        {
            notice = self.all.retire_sandbox(self.name, &sandbox).await?;
        }
        for part in Part::ALL {
            self.seal(part, None).await?;
        }
        Ok(notice)
    }
}
