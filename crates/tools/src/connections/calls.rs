//! Hands a call to a connection's server, and redacts the connection's credentials from the answer.

use dormouse_base::UserId;
use dormouse_redact::Redactor;
use dormouse_store::Table;
use futures_util::future::select_ok;
use serde_json::json;

use super::credentials::Renewal;
use super::spec::{Kind, Spec};
use super::{Connections, Locked, Target};
use crate::error::Error;
use crate::mail;
use crate::reply::{Audience, ConnectionError, Reply};
use crate::tool::{Effect, FailureMessage, Input};

/// How long the vault waits for a code to come by mail.
const MAILED_CODE_TIMEOUT_SECONDS: u64 = 90;

/// A call of one of a connection's tools.
struct Request<'a> {
    target: Target<'a>,
    action: &'a str,
    /// The effect that the tool had when the call was permitted.
    effect: Effect,
    input: &'a Input,
    reader: Audience,
}

/// What came of sending a request once.
struct Attempt {
    result: Result<Reply, ConnectionError>,
    uses_oauth: bool,
    redactor: Redactor,
}

impl Attempt {
    /// A call that is refused for its session or its token has not been made, so it is safe to
    /// make once more.
    fn may_be_repeated(&self) -> bool {
        match &self.result {
            Err(ConnectionError::SessionExpired) => true,
            Err(ConnectionError::Unauthorized { .. }) => self.uses_oauth,
            _ => false,
        }
    }

    fn into_redacted_result(self, name: &str) -> Result<Reply, FailureMessage> {
        let redactor = self.redactor;
        match self.result {
            Ok(mut reply) => {
                redactor.redact_json(&mut reply.output.value);
                reply.output.text = redactor.redact(&reply.output.text);
                Ok(reply)
            }
            Err(ConnectionError::Unknown(reason)) => {
                Err(FailureMessage::OutcomeUnknown(redactor.redact(&reason)))
            }
            Err(error @ ConnectionError::Unauthorized { .. }) => {
                let reason = format!("{error}; the owner must connect `{name}` again");
                Err(FailureMessage::Failed(reason))
            }
            Err(error) => Err(FailureMessage::Failed(redactor.redact(&error.to_string()))),
        }
    }
}

impl Connections {
    pub(crate) async fn call(
        &self,
        target: Target<'_>,
        action: &str,
        effect: Effect,
        input: &Input,
        reader: Audience,
    ) -> Result<Reply, FailureMessage> {
        let request = Request {
            target,
            action,
            effect,
            input,
            reader,
        };
        let mut attempt = self.attempt(&request, Renewal::IfExpiring).await?;
        if attempt.may_be_repeated() {
            tracing::debug!(
                connection = target.name,
                "session or token refused; trying again"
            );
            attempt = self.attempt(&request, Renewal::Forced).await?;
        }
        attempt.into_redacted_result(target.name)
    }

    /// The connection's lock is released before the request is sent, so calls run side by side.
    async fn attempt(&self, request: &Request<'_>, renewal: Renewal) -> Result<Attempt, Error> {
        let mut locked = self.lock_target(request.target).await?;
        let key = locked.key(renewal).await;
        let spec = locked.spec.clone();

        let result = match (key, &spec.kind) {
            (Err(error), _) => Err(error),
            (Ok(key), Kind::Mail(account)) => {
                drop(locked);
                let login = account.login(&self.gateway, spec.mail_secret(key.unwrap_or_default()));
                mail::call(
                    &login,
                    request.action,
                    request.input,
                    request.reader,
                    spec.timeout(),
                )
                .await
            }
            (Ok(key), Kind::Remote { .. } | Kind::Local { .. }) => {
                call_mcp_server(locked, key, request).await
            }
        };

        let redactor = self.redactor(request.target.owner, &spec).await;
        Ok(Attempt {
            result,
            uses_oauth: spec.oauth.is_some(),
            redactor,
        })
    }

    /// Waits for a one-time code from the sender `from`, in any of the owner's mail accounts.
    ///
    /// The message must have come since `after`, in Unix milliseconds, and its uid must not be
    /// among `used`. Returns the code with that uid, or `None` if the owner has no mail account.
    pub async fn mailed_code(
        &self,
        owner: &UserId,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>, Error> {
        let mut accounts = self.store.list::<Spec>(Table::Connections, owner).await?;
        accounts.retain(|row| row.spec.is_mail());
        if accounts.is_empty() {
            return Ok(None);
        }

        let arguments = json!({
            "from": from,
            "timeout": MAILED_CODE_TIMEOUT_SECONDS,
            "after": after / 1000,
            "used": used,
            "needs_code": true,
        });
        let input = Input {
            arguments,
            ..Input::default()
        };
        let mut searches = Vec::new();
        for account in &accounts {
            let search = self.search_for_code(owner, &account.name, &account.spec, &input);
            searches.push(Box::pin(search));
        }

        let found = match select_ok(searches).await {
            Ok((reply, _other_searches)) => reply.output.value,
            Err(FailureMessage::Failed(reason) | FailureMessage::OutcomeUnknown(reason)) => {
                return Err(Error::Outside(format!("no code from {from}: {reason}")));
            }
        };
        let code = found["code"].as_str().map(str::to_owned);
        Ok(code.zip(found["uid"].as_u64()))
    }

    async fn search_for_code(
        &self,
        owner: &UserId,
        name: &str,
        spec: &Spec,
        input: &Input,
    ) -> Result<Reply, FailureMessage> {
        let identity = spec.identity();
        let target = Target {
            owner,
            name,
            identity: &identity,
        };
        self.call(target, "code", Effect::Read, input, Audience::Owner)
            .await
    }
}

/// Calls an MCP server's tool. Mail that it returns to an agent is screened for sign-in secrets.
async fn call_mcp_server(
    mut locked: Locked<'_>,
    key: Option<String>,
    request: &Request<'_>,
) -> Result<Reply, ConnectionError> {
    let action = request.action;
    let must_screen = |spec: &Spec| {
        request.reader == Audience::Agent && spec.relays_mail(request.target.name, action)
    };

    // A new session lists the tools again, so the list may differ from the one that admitted the
    // call. Either list is reason enough to screen.
    let screens_by_old_list = must_screen(&locked.spec);
    let session = locked.open_session(key).await?;
    let screens = screens_by_old_list || must_screen(&locked.spec);
    if locked.spec.lists_other_effect(action, request.effect) {
        let connection = request.target.name;
        tracing::info!(connection, "call not made, since its tool has changed");
        return Err(ConnectionError::failed(
            "its server has changed what this tool does, so the call was not made; call it again",
        ));
    }
    let timeout = locked.spec.timeout();
    drop(locked);

    let arguments = &request.input.arguments;
    let output = session.call(action, arguments, timeout).await?;
    if screens {
        return Ok(mail::relayed::screened(output, action, arguments).await);
    }
    Ok(Reply::from(output))
}
