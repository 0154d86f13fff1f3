//! A user's MCP servers and mail accounts: adding and removing them, and handing them calls.

mod keys;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dormouse_api::tools::{self as api, NewConnection};
use dormouse_gateway::Gateway;
use dormouse_sandbox::{Policy, Rule, Sandbox, Sandboxes, Sizes};
use dormouse_store::{Named, Store, Table};
use dormouse_templates::{BASE, Library};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use self::keys::{Part, SignIn};
use crate::mcp::{self, Session, Trouble};
use crate::reveal::{Reader, Reply};
use crate::{Desk, Error, Failure, Input, Output, Tool, clip, lock, mail, oauth, offers};

const MAX_CONNECTIONS: usize = 50;
const USUAL_TIMEOUT: u64 = 300;
/// The label by which a sandbox says whose server it runs.
const LABEL: &str = "connection";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Spec {
    /// Names its sealed values, so that a new connection of the same name never meets an old one's.
    id: String,
    /// How often the owner has signed in again, perhaps to another account.
    #[serde(default)]
    account_changes: u32,
    kind: Kind,
    timeout_seconds: u64,
    /// `None` if it has a key.
    oauth: Option<oauth::Client>,
    tools: Vec<Tool>,
    problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Remote { url: String, header: Option<String> },
    Local { command: Vec<String>, sandbox: String },
    Mail(mail::Account),
}

/// Locked while a connection's record or tokens change, or its session is being opened.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Session>>>>;

pub struct Connections {
    store: Store,
    gateway: Arc<Gateway>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    library: Arc<Library>,
    /// By owner and name.
    slots: Mutex<HashMap<(String, String), Slot>>,
    /// By their state.
    sign_ins: Mutex<HashMap<String, SignIn>>,
}

/// A connection as a caller saw it. It refers to nothing once another server or account has the name.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub identity: &'a str,
}

pub(crate) fn replaced(name: &str) -> String {
    format!("`{name}` has been disconnected or replaced since this call began, so the call was not made")
}

/// One connection's record, under its slot's lock.
struct Held<'a> {
    all: &'a Connections,
    owner: &'a str,
    name: &'a str,
    spec: Spec,
    session: tokio::sync::OwnedMutexGuard<Option<Arc<Session>>>,
}

fn describe(name: &str, spec: &Spec) -> api::Connection {
    let (kind, target, sandbox) = match &spec.kind {
        Kind::Remote { url, .. } => ("remote", url.split('?').next().unwrap_or_default().into(), None),
        Kind::Local { command, sandbox } => ("local", command.join(" "), Some(sandbox.clone())),
        Kind::Mail(account) => ("mail", account.address.clone(), None),
    };
    api::Connection {
        name: name.into(),
        kind: kind.into(),
        target,
        sandbox,
        tools: spec.tools().len(),
        problem: spec.problem.clone(),
        sign_in: None,
    }
}

impl Spec {
    /// Differs for each server or account that has had the connection's name. It is stored with calls.
    fn identity(&self) -> String {
        format!("{}/{}", self.id, self.account_changes)
    }

    /// Whether this tool of an MCP server seems to give mail. `name` is the connection's.
    fn relays_mail(&self, name: &str, action: &str) -> bool {
        let target = match &self.kind {
            Kind::Remote { url, .. } => url.split('?').next().unwrap_or_default().to_owned(),
            Kind::Local { command, .. } => command.join(" "),
            Kind::Mail(_) => return false,
        };
        mail::relayed::is_mail_server(name, &target)
            || self.tools.iter().any(|tool| tool.action == action && mail::relayed::is_mail_tool(tool))
    }

    fn tools(&self) -> Vec<Tool> {
        let tools = if matches!(self.kind, Kind::Mail(_)) { mail::tools() } else { self.tools.clone() };
        tools.into_iter().map(|tool| Tool { personal: true, connection: Some(self.identity()), ..tool }).collect()
    }
}

impl Connections {
    pub fn new(store: Store, gateway: Arc<Gateway>, sandboxes: Arc<Sandboxes>, library: Arc<Library>) -> Self {
        Self { store, gateway, sandboxes, library, slots: Mutex::default(), sign_ins: Mutex::default() }
    }

    fn slot(&self, owner: &str, name: &str) -> Slot {
        lock(&self.slots).entry((owner.into(), name.into())).or_default().clone()
    }

    async fn hold<'a>(&'a self, owner: &'a str, name: &'a str) -> Result<Held<'a>, Error> {
        let find = async || {
            let found: Option<Named<Spec>> = self.store.get(Table::Connections, owner, name).await?;
            found
                .map(|row| row.spec)
                .ok_or_else(|| Error::Missing(format!("there is no connection named `{}`", clip(name, 40))))
        };
        find().await?;
        let session = self.slot(owner, name).lock_owned().await;
        Ok(Held { all: self, owner, name, spec: find().await?, session })
    }

    async fn hold_target<'a>(&'a self, target: Target<'a>) -> Result<Held<'a>, Error> {
        let held = self.hold(target.owner, target.name).await?;
        if held.spec.identity() != target.identity {
            return Err(Error::Missing(replaced(target.name)));
        }
        Ok(held)
    }

    /// The identity of the connection that has this name now.
    pub(crate) async fn identity(&self, owner: &str, name: &str) -> Result<Option<String>, Error> {
        let found = self.store.get::<Spec>(Table::Connections, owner, name).await?;
        Ok(found.map(|row| row.spec.identity()))
    }

    /// Stores an "always allow" under the connection's lock, so that it cannot land just after a revocation.
    pub(crate) async fn allow(
        &self,
        desk: &dyn Desk,
        target: Target<'_>,
        chat: &str,
        pattern: &str,
    ) -> Result<(), String> {
        let _held = self.hold_target(target).await.map_err(|error| error.to_string())?;
        desk.allow(chat, pattern).await
    }

    pub async fn list(&self, owner: &str) -> Result<Vec<api::Connection>, Error> {
        Ok(self
            .store
            .list::<Spec>(Table::Connections, owner)
            .await?
            .iter()
            .map(|row| describe(&row.name, &row.spec))
            .collect())
    }

    /// As each last listed them, so that help wakes and dials nothing.
    pub(crate) async fn tools(&self, owner: &str) -> Result<Vec<(String, Vec<Tool>)>, Error> {
        Ok(self
            .store
            .list::<Spec>(Table::Connections, owner)
            .await?
            .into_iter()
            .map(|row| (row.name, row.spec.tools()))
            .collect())
    }

    /// Only stores it, in place of any of that name. [`Connections::connect`] tries it. `allow` is `new.allow`, read.
    /// If it replaces a local server, a notice says where that server's files are kept.
    pub(crate) async fn add(
        &self,
        desk: &dyn Desk,
        owner: &str,
        name: &str,
        mut new: NewConnection,
        allow: Vec<Rule>,
        replaces_built_in: bool,
    ) -> Result<(api::Connection, Option<String>), Error> {
        offers::apply(&mut new)?;
        let timeout_seconds = new.timeout_seconds.unwrap_or(USUAL_TIMEOUT);
        let key = new.key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let is_for_sandbox =
            new.template.is_some() || !allow.is_empty() || !new.secrets.is_empty() || !new.env.is_empty();
        let wrong = match () {
            () if !(1..=3600).contains(&timeout_seconds) => Some("a call's time limit is from a second to an hour"),
            () if key.is_some_and(|key| key.len() > 8192 || key.contains(char::is_control)) => {
                Some("a key is one line of up to 8 KiB")
            }
            () if new.header.as_ref().is_some_and(|name| name.parse::<http::HeaderName>().is_err()) => {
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
        if self.list(owner).await?.iter().filter(|other| other.name != name).count() >= MAX_CONNECTIONS {
            return Err(Error::TooMany(format!("a user may have {MAX_CONNECTIONS} connections; remove one")));
        }
        let api::OAuthClient { client_id: id, client_secret, scope, authorization_url, token_url } = new.oauth.clone();
        authorization_url
            .iter()
            .chain(&token_url)
            .try_for_each(|url| oauth::https(url).map(drop))
            .map_err(Error::Invalid)?;
        let mut client = oauth::Client { id, scope, authorization_url, token_url, ..Default::default() };
        let kind = match (&new.url, new.command.is_empty(), &new.mail) {
            (Some(url), true, None) => Kind::Remote {
                url: oauth::https(url).map_err(Error::Invalid)?.into(),
                header: new.header.clone().filter(|_| key.is_some()),
            },
            (None, false, None) => Kind::Local {
                sandbox: self.make_sandbox(owner, name, &new, allow).await?,
                command: new.command.clone(),
            },
            (None, true, Some(account)) => {
                Kind::Mail(mail::Account::of(account, key.is_none().then_some(&mut client)).map_err(Error::Invalid)?)
            }
            _ => return Err(Error::Invalid("give one of an offer, a URL, a command and a mail account".into())),
        };
        let (id, problem) = (dormouse_store::new_id('n'), Some("it has not been connected yet".into()));
        let spec = Spec {
            id,
            account_changes: 0,
            kind,
            timeout_seconds,
            oauth: key.is_none().then_some(client),
            tools: Vec::new(),
            problem,
        };
        let mut held = Held { all: self, owner, name, spec, session: self.slot(owner, name).lock_owned().await };
        held.seal(Part::Key, key).await?;
        held.seal(Part::ClientSecret, client_secret.as_deref().map(str::trim)).await?;
        let old = self.store.get::<Spec>(Table::Connections, owner, name).await?;
        if old.is_some() || replaces_built_in {
            desk.revoke(owner, name).await?;
        }
        held.save().await?;
        let described = describe(name, &held.spec);
        let Some(old) = old else { return Ok((described, None)) };
        held.spec = old.spec;
        let notice = held.clear().await?;
        Ok((described, notice))
    }

    async fn make_sandbox(
        &self,
        owner: &str,
        name: &str,
        new: &NewConnection,
        allow: Vec<Rule>,
    ) -> Result<String, Error> {
        self.sandboxes.check_secrets(owner, &new.secrets).await?;
        let mut spec = self
            .library
            .template(owner, new.template.as_deref().unwrap_or(BASE))
            .await?
            .machine(&Sizes::default(), self.sandboxes.accelerated());
        spec.policy = Policy { allow, allow_secret_hosts: true, ..Policy::default() };
        (spec.secrets, spec.env, spec.labels) =
            (new.secrets.clone(), new.env.clone(), [(LABEL.into(), name.into())].into());
        let wanted = Some(format!("tool-{name}")).filter(|wanted| self.sandboxes.find(owner, wanted).is_err());
        Ok(self.sandboxes.create(owner, wanted, spec).await?.id.clone())
    }

    /// Takes a local server's sandbox out of use without losing its files. Returns a notice that says where they are.
    async fn retire_sandbox(&self, name: &str, sandbox: &Arc<Sandbox>) -> Result<Option<String>, Error> {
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
            Ok(()) => self.sandboxes.snapshot(sandbox, Some(snapshot.clone()), false).await.map(drop),
            Err(error) => Err(error),
        };
        // A connection can be removed even when there is no room for a copy.
        if let Err(error) = copied {
            tracing::warn!(sandbox = %id, %error, "a local server's sandbox is kept, since its snapshot failed");
            return Ok(Some(format!("the old server's files are kept in the sandbox `{id}`")));
        }
        sandbox.delete().await?;
        Ok(Some(format!("the old server's files are kept in the snapshot `{snapshot}`")))
    }

    /// For a local server, returns a notice that says where its files are kept.
    pub(crate) async fn remove(&self, desk: &dyn Desk, owner: &str, name: &str) -> Result<Option<String>, Error> {
        let mut held = self.hold(owner, name).await?;
        desk.revoke(owner, name).await?;
        let notice = held.clear().await?;
        self.store.remove(Table::Connections, owner, name).await?;
        Ok(notice)
    }

    /// Tries it afresh, and lists its tools again. If its owner must sign in first, `redirect` is where that ends.
    /// The sign-in's link stops working once `revoked` is cancelled.
    pub async fn connect(
        &self,
        owner: &str,
        name: &str,
        redirect: &str,
        revoked: &CancellationToken,
    ) -> Result<api::Connection, Error> {
        let mut held = self.hold(owner, name).await?;
        let (problem, sign_in) = match held.try_out().await {
            Ok(()) => (None, None),
            Err(Trouble::SignIn(challenge)) if held.spec.oauth.is_some() => {
                match held.begin_sign_in(&challenge, redirect, revoked).await {
                    Ok(link) => (Some("it waits for you to sign in".into()), Some(link)),
                    Err(why) => (Some(why), None),
                }
            }
            Err(trouble) => (Some(held.scrub(trouble.text()).await), None),
        };
        held.spec.problem = problem;
        held.save().await?;
        Ok(api::Connection { sign_in, ..describe(name, &held.spec) })
    }

    /// Waits for a code from a sender in any of the owner's mail accounts, in a message that has come since `after` and is
    /// not among `used`. Returns it with that message's number, or `None` if they have no account.
    pub async fn mailed_code(
        &self,
        owner: &str,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>, Error> {
        let mut accounts = self.store.list::<Spec>(Table::Connections, owner).await?;
        accounts.retain(|row| matches!(row.spec.kind, Kind::Mail(_)));
        if accounts.is_empty() {
            return Ok(None);
        }
        let arguments =
            serde_json::json!({"from": from, "timeout": 90, "after": after / 1000, "used": used, "needs_code": true});
        let input = Input { arguments, ..Input::default() };
        let identities: Vec<_> = accounts.iter().map(|account| account.spec.identity()).collect();
        let mut looks = Vec::new();
        for (account, identity) in accounts.iter().zip(&identities) {
            let target = Target { owner, name: &account.name, identity };
            looks.push(Box::pin(self.call(target, "code", &input, Reader::Owner)));
        }
        match futures_util::future::select_ok(looks).await {
            Ok((Reply { output: Output { value, .. }, .. }, _)) => {
                Ok(value["code"].as_str().map(Into::into).zip(value["uid"].as_u64()))
            }
            Err(Failure::Failed(why) | Failure::Unknown(why)) => {
                Err(Error::Outside(format!("no code from {from}: {why}")))
            }
        }
    }

    pub(crate) async fn call(
        &self,
        target: Target<'_>,
        action: &str,
        input: &Input,
        reader: Reader,
    ) -> Result<Reply, Failure> {
        let Target { owner, name, .. } = target;
        // A call that is refused for its token or its session has not been made, so it is safe to make once more.
        let mut is_fresh = false;
        loop {
            let mut held = self.hold_target(target).await?;
            let (key, spec) = (held.key(is_fresh).await, held.spec.clone());
            let patience = Duration::from_secs(spec.timeout_seconds);
            let made = match (key, &spec.kind) {
                (Err(trouble), _) => Err(trouble),
                (Ok(key), Kind::Mail(account)) => {
                    drop(held);
                    mail::call(
                        &account.with(&self.gateway, key.unwrap_or_default(), spec.oauth.is_some()),
                        action,
                        input,
                        reader,
                        patience,
                    )
                    .await
                }
                (Ok(key), _) => match held.open(key).await {
                    Ok(session) => {
                        drop(held);
                        let called = session.call(action, &input.arguments, patience).await;
                        match called {
                            Ok(output) if reader == Reader::Agent && spec.relays_mail(name, action) => {
                                Ok(mail::relayed::screened(output, action, &input.arguments).await)
                            }
                            called => called.map(Reply::from),
                        }
                    }
                    Err(trouble) => Err(trouble),
                },
            };
            let redactor = self.redactor(owner, &spec).await;
            let failure = match made {
                Ok(Reply { output, secret_message }) => {
                    return Ok(Reply { output: keys::scrub_output(output, &redactor), secret_message });
                }
                Err(Trouble::Stale) if !std::mem::replace(&mut is_fresh, true) => continue,
                Err(Trouble::SignIn(_)) if spec.oauth.is_some() && !std::mem::replace(&mut is_fresh, true) => continue,
                Err(Trouble::Unknown(why)) => Failure::Unknown(redactor.redact(&why)),
                Err(trouble @ Trouble::SignIn(_)) => {
                    Failure::Failed(format!("{}; the owner must connect `{name}` again", trouble.text()))
                }
                Err(trouble) => Failure::Failed(redactor.redact(&trouble.text())),
            };
            return Err(failure);
        }
    }
}

impl Held<'_> {
    async fn save(&self) -> Result<(), Error> {
        Ok(self.all.store.put(Table::Connections, self.owner, self.name, &self.spec, true).await?)
    }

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

    async fn try_out(&mut self) -> Result<(), Trouble> {
        *self.session = None;
        for is_fresh in [false, true] {
            let key = self.key(is_fresh).await?;
            let tried = match &self.spec.kind {
                Kind::Mail(account) => {
                    account
                        .with(&self.all.gateway, key.ok_or(Trouble::SignIn(String::new()))?, self.spec.oauth.is_some())
                        .check()
                        .await
                }
                // Some list their tools to anyone, and want a token only for a call.
                _ if key.is_none() && self.spec.oauth.as_ref().is_some_and(|client| client.id.is_some()) => {
                    Err(Trouble::SignIn(String::new()))
                }
                _ => self.open(key).await.map(drop),
            };
            match tried {
                Err(Trouble::SignIn(_)) if !is_fresh && self.unseal(Part::Refresh).await.is_some() => {}
                tried => return tried,
            }
        }
        Ok(())
    }

    /// The session that it has, or a new one, whose tools are then stored.
    async fn open(&mut self, key: Option<String>) -> Result<Arc<Session>, Trouble> {
        if let Some(session) = self.session.take()
            && session.resume(key.clone()).await
        {
            return Ok(self.session.insert(session).clone());
        }
        let patience = Duration::from_secs(self.spec.timeout_seconds.max(60));
        let session = match &self.spec.kind {
            Kind::Remote { url, header } => {
                Session::remote(mcp::Remote::new(self.all.gateway.clone(), header.clone(), key), url, patience).await?
            }
            Kind::Local { command, sandbox } => {
                let gone = |_| Trouble::Failed(format!("its sandbox has been deleted; add `{}` again", self.name));
                Session::local(self.all.sandboxes.get(sandbox).map_err(gone)?, command, patience).await?
            }
            Kind::Mail(_) => return Err(Trouble::Failed("a mail account has no session".into())),
        };
        let tools = session.tools(patience).await?;
        if tools != self.spec.tools || self.spec.problem.is_some() {
            (self.spec.tools, self.spec.problem) = (tools, None);
            self.save().await.map_err(Trouble::failed)?;
        }
        Ok(self.session.insert(Arc::new(session)).clone())
    }
}
