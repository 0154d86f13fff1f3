//! Reaching a connection's server: trying it out, opening its session, and handing it calls.

use std::sync::Arc;
use std::time::Duration;

use dormouse_api::tools as api;
use dormouse_base::UserId;
use dormouse_store::Table;
use tokio_util::sync::CancellationToken;

use super::keys::{self, Part};
use super::{Connections, Held, Kind, Spec, Target, describe};
use crate::mcp::{self, Session, Trouble};
use crate::reveal::{Reader, Reply};
use crate::{Error, Failure, Input, Output, mail};

impl Connections {
    /// Tries it afresh, and lists its tools again. If its owner must sign in first, `redirect` is where that ends.
    /// The sign-in's link stops working once `revoked` is cancelled.
    pub async fn connect(
        &self,
        owner: &UserId,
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
        Ok(api::Connection {
            sign_in,
            ..describe(name, &held.spec)
        })
    }

    /// Waits for a code from a sender in any of the owner's mail accounts, in a message that has come since `after` and is
    /// not among `used`. Returns it with that message's number, or `None` if they have no account.
    pub async fn mailed_code(
        &self,
        owner: &UserId,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>, Error> {
        let mut accounts = self.store.list::<Spec>(Table::Connections, owner).await?;
        accounts.retain(|row| matches!(row.spec.kind, Kind::Mail(_)));
        if accounts.is_empty() {
            return Ok(None);
        }
        let arguments = serde_json::json!({"from": from, "timeout": 90, "after": after / 1000, "used": used, "needs_code": true});
        let input = Input {
            arguments,
            ..Input::default()
        };
        let identities: Vec<_> = accounts
            .iter()
            .map(|account| account.spec.identity())
            .collect();
        let mut looks = Vec::new();
        for (account, identity) in accounts.iter().zip(&identities) {
            let target = Target {
                owner,
                name: &account.name,
                identity,
            };
            looks.push(Box::pin(self.call(target, "code", &input, Reader::Owner)));
        }
        match futures_util::future::select_ok(looks).await {
            Ok((
                Reply {
                    output: Output { value, .. },
                    ..
                },
                _,
            )) => Ok(value["code"]
                .as_str()
                .map(Into::into)
                .zip(value["uid"].as_u64())),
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
                            Ok(output)
                                if reader == Reader::Agent && spec.relays_mail(name, action) =>
                            {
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
                Ok(Reply {
                    output,
                    secret_message,
                }) => {
                    return Ok(Reply {
                        output: keys::scrub_output(output, &redactor),
                        secret_message,
                    });
                }
                Err(Trouble::Stale) if !std::mem::replace(&mut is_fresh, true) => continue,
                Err(Trouble::SignIn(_))
                    if spec.oauth.is_some() && !std::mem::replace(&mut is_fresh, true) =>
                {
                    continue;
                }
                Err(Trouble::Unknown(why)) => Failure::Unknown(redactor.redact(&why)),
                Err(trouble @ Trouble::SignIn(_)) => Failure::Failed(format!(
                    "{}; the owner must connect `{name}` again",
                    trouble.text()
                )),
                Err(trouble) => Failure::Failed(redactor.redact(&trouble.text())),
            };
            return Err(failure);
        }
    }
}

impl Held<'_> {
    async fn try_out(&mut self) -> Result<(), Trouble> {
        *self.session = None;
        for is_fresh in [false, true] {
            let key = self.key(is_fresh).await?;
            let tried = match &self.spec.kind {
                Kind::Mail(account) => {
                    account
                        .with(
                            &self.all.gateway,
                            key.ok_or(Trouble::SignIn(String::new()))?,
                            self.spec.oauth.is_some(),
                        )
                        .check()
                        .await
                }
                // Some list their tools to anyone, and want a token only for a call.
                _ if key.is_none()
                    && self
                        .spec
                        .oauth
                        .as_ref()
                        .is_some_and(|client| client.id.is_some()) =>
                {
                    Err(Trouble::SignIn(String::new()))
                }
                _ => self.open(key).await.map(drop),
            };
            match tried {
                Err(Trouble::SignIn(_))
                    if !is_fresh && self.unseal(Part::Refresh).await.is_some() => {}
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
                Session::remote(
                    mcp::Remote::new(self.all.gateway.clone(), header.clone(), key),
                    url,
                    patience,
                )
                .await?
            }
            Kind::Local { command, sandbox } => {
                let gone = |_| {
                    Trouble::Failed(format!(
                        "its sandbox has been deleted; add `{}` again",
                        self.name
                    ))
                };
                Session::local(
                    self.all.sandboxes.get(sandbox).map_err(gone)?,
                    command,
                    patience,
                )
                .await?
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
