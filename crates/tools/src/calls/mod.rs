//! The life of a call: checked, stored, asked about, made, and recorded.
//!
//! Invariant: a call is stored as `running` before it is made. One that a new server finds so is `unknown`, and is
//! never made again. One that it finds `asking` has not been made, and goes on.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::{ApprovalId, CallId, ChatId, fault, now};
use dormouse_store::CallFilter;
use futures_util::FutureExt;
use tokio::sync::watch;

use crate::connections::{Target, replaced};
use crate::record::{ALWAYS, Call, ONCE, Record, Status, audited, question};
use crate::reveal::{Reader, Reply};
use crate::{
    Caller, Effect, Error, Failure, Input, Listed, Output, Rate, Standing, Tools, clip, lock,
    schema,
};

/// For each sandbox.
const MAX_A_MINUTE: u32 = 600;
const MAX_OPEN: usize = 32;
const MAX_ARGUMENTS: usize = 256 * 1024;
const MAX_FILES: usize = 10 << 20;
/// Whole results are kept in RAM within all of these.
const KEPT_MS: i64 = 3_600_000;
const KEPT_CALLS: usize = 1000;
const KEPT_BYTES: usize = 64 << 20;
const AUDITED_MS: i64 = 90 * 24 * 3_600_000;
/// How long a caller has to come for a result before its agent is sent a message.
const COLLECTION: Duration = Duration::from_secs(10);

pub struct Request {
    /// The same one again makes no new call, and follows the first.
    pub key: Option<String>,
    pub input: Input,
    /// In seconds.
    pub wait: Option<u64>,
}

pub type Live = Mutex<HashMap<CallId, Entry>>;

pub struct Entry {
    /// `None` until it is stored.
    call: watch::Sender<Option<Arc<Call>>>,
    who: String,
    is_collected: bool,
}

pub fn rate() -> Rate {
    Rate::new(MAX_A_MINUTE, Duration::from_secs(60))
}

fn who(caller: &Caller) -> String {
    caller.sandbox.clone().map(String::from).unwrap_or_else(|| {
        format!(
            "{} {}",
            caller.owner,
            caller.end_user.as_deref().unwrap_or_default()
        )
    })
}

/// The connection that a call was admitted for, unless its tool is built in.
fn target(call: &Call) -> Option<Target<'_>> {
    let identity = call.spec.connection.as_deref()?;
    Some(Target {
        owner: &call.owner,
        name: call.spec.namespace(),
        identity,
    })
}

impl Tools {
    /// Returns the call's id. It goes on whatever becomes of the caller.
    pub(crate) fn start(
        self: &Arc<Self>,
        caller: &Caller,
        tool: Listed,
        Request { key, mut input, .. }: Request,
    ) -> Result<CallId, Error> {
        let of_key = |key| {
            format!(
                "h{}",
                &blake3::hash(format!("{} {:?} {key}", caller.owner, caller.end_user).as_bytes())
                    .to_hex()[..20]
            )
        };
        let id = key.map(of_key).map_or_else(CallId::generate, CallId::from);
        let paths = schema::paths(&tool.tool.schema, &input);
        input.files.retain(|path, _| paths.contains(path));
        let sizes: Result<Vec<_>, _> = input
            .files
            .values()
            .map(|data| BASE64_STANDARD.decode(data).map(|bytes| bytes.len()))
            .collect();
        let size: usize = sizes
            .map_err(|_| Error::Invalid("a file's content must be base64".into()))?
            .into_iter()
            .sum();
        if size > MAX_FILES || input.arguments.to_string().len() > MAX_ARGUMENTS {
            return Err(Error::Invalid(format!(
                "a call may have {} KiB of arguments and {} MiB of files",
                MAX_ARGUMENTS >> 10,
                MAX_FILES >> 20
            )));
        }
        let (mut live, who) = (lock(&self.live), who(caller));
        let is_open = |entry: &&Entry| {
            entry.who == who
                && entry
                    .call
                    .borrow()
                    .as_ref()
                    .is_none_or(|call| call.ended_at.is_none())
        };
        let is_new = !live.contains_key(&id);
        if (is_new && live.values().filter(is_open).count() >= MAX_OPEN) || !self.rate.admits(&who)
        {
            return Err(Error::TooMany(format!(
                "you may have {MAX_OPEN} calls open, and make {MAX_A_MINUTE} a minute"
            )));
        }
        if !is_new {
            return Ok(id);
        }
        live.insert(
            id.clone(),
            Entry {
                call: watch::Sender::new(None),
                who,
                is_collected: false,
            },
        );
        let call = Call {
            id: id.clone(),
            owner: caller.owner.clone(),
            end_user: caller.end_user.clone(),
            sandbox: caller.sandbox.clone().map(String::from).unwrap_or_default(),
            status: String::new(),
            spec: Record {
                caller: caller.clone(),
                path: tool.path(),
                connection: tool.tool.connection.clone(),
                input,
                approval: None,
                output: None,
                error: None,
                size: 0,
            },
            created_at: now(),
            ended_at: None,
            is_settled: false,
        };
        tokio::spawn(self.clone().admit(call, tool));
        Ok(id)
    }

    async fn admit(self: Arc<Self>, mut call: Call, tool: Listed) {
        let complaint = || schema::complaint(&tool.tool.schema, &call.spec.input.arguments);
        let (status, error) = match (tool.refusal(), &tool.standing) {
            (Some(why), standing) => (
                Status::Denied,
                Some(format!("`{}` is {}: {why}", tool.path(), standing.name())),
            ),
            _ if let Some(complaint) = complaint() => {
                (Status::Invalid, Some(tool.with_example(&complaint)))
            }
            (_, Standing::Executable { asks: true }) => (Status::Asking, None),
            _ => (Status::Running, None),
        };
        status.set(&mut call, error);
        call.is_settled = call.ended_at.is_some();
        call.spec.approval = (status == Status::Asking).then(|| ApprovalId::generate());
        // Only a call that waits is stored with its files.
        let files = call
            .spec
            .input
            .files
            .values()
            .filter(|_| status == Status::Asking);
        let size =
            call.spec.input.arguments.to_string().len() + files.map(String::len).sum::<usize>();
        if let Err(error) = self
            .connections
            .sandboxes
            .take_room(&call.owner, size as u64)
            .await
        {
            Status::Failed.set(
                &mut call,
                Some(format!(
                    "it was not made, since it cannot be recorded: {error}"
                )),
            );
            return self.publish(audited(&call, true));
        }
        // Only a call that waits will be read back.
        let stored = if status == Status::Asking {
            self.store.add_call(&call).await
        } else {
            self.store.add_call(&audited(&call, false)).await
        };
        match stored {
            Ok(()) if call.ended_at.is_none() => return self.carry(call, Some(tool)).await,
            Ok(()) => {}
            Err(dormouse_store::Error::Taken)
                if let Ok(Some(first)) = self.store.call(&call.id).await =>
            {
                call = first
            }
            Err(error) => Status::Failed.set(
                &mut call,
                Some(format!(
                    "it was not made, since it cannot be recorded: {error}"
                )),
            ),
        }
        self.publish(audited(&call, true));
    }

    pub(crate) async fn recover(self: &Arc<Self>) -> Result<(), Error> {
        self.sweep().await?;
        for call in self.store.open_calls::<Record>().await? {
            lock(&self.live).insert(
                call.id.clone(),
                Entry {
                    call: watch::Sender::new(None),
                    who: who(&call.spec.caller),
                    is_collected: false,
                },
            );
            let tools = self.clone();
            tokio::spawn(async move {
                match call.ended_at {
                    None => tools.carry(call, None).await,
                    Some(_) => {
                        tools.publish(call.clone());
                        tools.see_to(call).await;
                    }
                }
            });
        }
        Ok(())
    }

    /// There is no `tool` for a call that an earlier server has left.
    async fn carry(self: Arc<Self>, mut call: Call, tool: Option<Listed>) {
        let made = match (Status::of(&call), tool) {
            (Status::Asking, _) => self.request_permission(&mut call).await,
            (_, Some(tool)) => Ok(tool),
            (_, None) => Err((
                Status::Unknown,
                "the server stopped while it was being made".into(),
            )),
        };
        let is_read = made
            .as_ref()
            .is_ok_and(|tool| tool.tool.effect == Effect::Read);
        let reply = match made {
            Ok(tool) => self
                .make(&call, &tool)
                .await
                .map_err(|failure| match failure {
                    Failure::Unknown(why) if !is_read => (Status::Unknown, why),
                    Failure::Unknown(why) | Failure::Failed(why) => (Status::Failed, why),
                }),
            Err(why) => Err(why),
        };
        let ended = match reply {
            Ok(reply) => match self.release(&mut call, reply).await {
                // It may have changed something, so it must not be reported as refused.
                Err((_, why)) if !is_read => Ok(Output::new(
                    format!("The call was made, but its result is withheld: {why}"),
                    serde_json::json!({"withheld": true}),
                )),
                released => released,
            },
            Err(why) => Err(why),
        };
        let (status, error) = ended
            .as_ref()
            .err()
            .cloned()
            .map_or((Status::Done, None), |(status, why)| (status, Some(why)));
        status.set(&mut call, error);
        let is_awaited = lock(&self.live)
            .get(&call.id)
            .is_some_and(|entry| entry.call.receiver_count() > 0);
        (call.spec.output, call.is_settled) = (
            ended.ok(),
            call.is_settled || is_awaited || call.spec.caller.chat.is_none(),
        );
        let (record, output) = (audited(&call, !is_read), call.spec.output.take());
        let size = record.spec.size + output.as_ref().map_or(0, Output::size);
        let mut shown = Some(Call {
            spec: Record {
                output,
                size,
                ..record.spec.clone()
            },
            ..record.clone()
        });
        // The end of a call that has changed nothing need not be durable before its caller hears of it.
        shown
            .take_if(|_| is_read)
            .into_iter()
            .for_each(|call| self.publish(call));
        self.record(&record).await;
        shown.into_iter().for_each(|call| self.publish(call));
        if let Some(chat) = record
            .spec
            .caller
            .chat
            .as_ref()
            .filter(|_| status != Status::Done)
        {
            self.withdraw_questions(chat, &record.id).await;
        }
        if let Some(chat) = record
            .spec
            .caller
            .chat
            .as_ref()
            .filter(|_| status == Status::Unknown)
        {
            let Record { path, error, .. } = &record.spec;
            let why = error.as_deref().unwrap_or_default();
            let text = format!("the outcome of {path} is unknown: {why}. It is not repeated");
            let _ = self.conversations.log.notice(chat, text).await; // The chat may have been deleted.
        }
        self.see_to(record).await;
    }

    /// Expires the questions that an ended call was still asking. An answer to one would do nothing.
    pub(crate) async fn withdraw_questions(&self, chat: &ChatId, call: &CallId) {
        if let Err(error) = self
            .conversations
            .approvals
            .withdraw_questions_of(chat, call)
            .await
        {
            tracing::warn!(%call, %error, "cannot withdraw a call's questions");
        }
    }

    async fn record(&self, call: &Call) {
        if let Err(error) = self.store.update_call(call).await {
            tracing::warn!("the end of call {} is not recorded: {error}", call.id);
        }
    }

    /// Asks the owner. The rules may change while they think.
    async fn request_permission(&self, call: &mut Call) -> Result<Listed, (Status, String)> {
        self.publish(call.clone());
        let (
            Record {
                caller,
                path,
                approval,
                ..
            },
            failed,
        ) = (call.spec.clone(), |why| (Status::Failed, why));
        let (Some(chat), Some(approval)) = (&caller.chat, approval) else {
            return Err(failed("there is no chat to ask in".into()));
        };
        let chosen = self
            .conversations
            .approvals
            .ask_for_call(chat, &approval, question(call))
            .await
            .map_err(|error| failed(error.to_string()))?;
        if self.is_orphaned(call).await {
            return Err(failed(replaced(call.spec.namespace())));
        }
        match chosen.as_deref() {
            Some(ONCE | ALWAYS) => {
                fault::step("tool.approved").map_err(|error| failed(error.to_string()))?
            }
            Some(_) => {
                return Err((
                    Status::Rejected,
                    "the user has rejected this call; do not try it another way".into(),
                ));
            }
            None => {
                // A message would set the agent going again.
                call.is_settled = true;
                return Err((
                    Status::Rejected,
                    "the user did not answer, or stopped the work, so the call was not made".into(),
                ));
            }
        }
        let (namespace, action) = path.split_once('.').unwrap_or_default();
        let tool = self
            .find(&caller, namespace, action)
            .await
            .map_err(|error| failed(error.to_string()))?;
        if let Some(why) = tool.refusal() {
            return Err((Status::Denied, why.into()));
        }
        if chosen.as_deref() == Some(ALWAYS) {
            let pattern = format!("{}:{path}", caller.role.name());
            let stored = match target(call) {
                Some(target) => {
                    self.connections
                        .allow(&self.permissions, target, chat, &pattern)
                        .await
                }
                None => self.permissions.allow(chat, &pattern).await,
            };
            stored.map_err(|error| failed(error.to_string()))?;
        }
        Status::Running.set(call, None);
        match self.store.update_call(&audited(call, false)).await {
            Ok(true) => Ok(tool),
            Ok(false) => Err(failed("its record has been erased".into())),
            Err(error) => Err(failed(format!(
                "it was not made, since it cannot be recorded: {error}"
            ))),
        }
    }

    /// Whether the call's namespace now means another connection than it was admitted for, or none.
    pub(crate) async fn is_orphaned(&self, call: &Call) -> bool {
        let current = self
            .connections
            .identity(&call.owner, call.spec.namespace())
            .await;
        current.is_ok_and(|current| current != call.spec.connection)
    }

    /// The owner's calls that wait for an approval.
    pub(crate) fn asking_calls(&self, owner: &str) -> Vec<Arc<Call>> {
        let live = lock(&self.live);
        let calls = live
            .values()
            .filter_map(|entry| entry.call.borrow().clone());
        calls
            .filter(|call| call.owner == owner && Status::of(call) == Status::Asking)
            .collect()
    }

    async fn make(
        &self,
        call: &Call,
        Listed {
            namespace, tool, ..
        }: &Listed,
    ) -> Result<Reply, Failure> {
        self.publish(call.clone());
        let Record { caller, input, .. } = &call.spec;
        let making = async {
            if let Some(target) = target(call) {
                return self
                    .connections
                    .call(target, &tool.action, input, Reader::of(caller))
                    .await;
            }
            match self
                .builtin
                .iter()
                .find(|own| own.name() == namespace.as_str())
            {
                Some(own) => own
                    .call(caller, &call.id, &tool.action, input)
                    .await
                    .map(Reply::from),
                None => Err(Failure::Failed(replaced(namespace))),
            }
        };
        let made = std::panic::AssertUnwindSafe(making).catch_unwind().await;
        if call.spec.approval.is_some() {
            fault::step("tool.made").map_err(|error| Failure::Unknown(error.to_string()))?;
        }
        made.unwrap_or_else(|_| {
            Err(Failure::Unknown(
                "it met a bug; see the server's log".into(),
            ))
        })
    }

    /// Sends the agent a message about an ended call, unless it comes for the result by itself.
    async fn see_to(&self, call: Call) {
        let Call {
            id,
            status,
            spec: Record { caller, path, .. },
            ..
        } = &call;
        let Some(chat) = caller.chat.as_ref().filter(|_| !call.is_settled) else {
            return;
        };
        tokio::time::sleep(COLLECTION).await;
        if lock(&self.live)
            .get(id)
            .is_none_or(|entry| !entry.is_collected)
        {
            let text = format!(
                "Your call of {path} has ended as `{status}`. `tools async wait {id}` prints its result."
            );
            if let Ok(chat) = self.conversations.chats.by_id(chat).await
                && let Err(error) = self.conversations.queue.tell_of_call(&chat, id, text).await
            {
                tracing::warn!(call = %id, %error, "cannot tell the agent that its call has ended");
            }
        }
        self.record(&Call {
            is_settled: true,
            ..call
        })
        .await;
    }

    pub(crate) fn publish(&self, call: Call) {
        let (mut live, has_ended) = (lock(&self.live), call.ended_at.is_some());
        if let Some(entry) = live.get(&call.id) {
            entry.call.send_replace(Some(Arc::new(call)));
        }
        if !has_ended {
            return;
        }
        let mut ended: Vec<_> = live
            .values()
            .filter_map(|entry| entry.call.borrow().clone())
            .filter(|call| call.ended_at.is_some())
            .collect();
        ended.sort_unstable_by_key(|call| std::cmp::Reverse(call.ended_at));
        let (mut bytes, oldest) = (0, Some(now() - KEPT_MS));
        for (place, call) in ended.iter().enumerate().skip(1) {
            bytes += call.spec.size;
            if place >= KEPT_CALLS || bytes > KEPT_BYTES || call.ended_at < oldest {
                live.remove(&call.id);
            }
        }
    }

    /// The call once it has ended, or as it is after `wait`. Another's is not found.
    pub(crate) async fn follow(
        &self,
        caller: &Caller,
        id: &str,
        wait: Duration,
    ) -> Result<Arc<Call>, Error> {
        let own = |call: Option<Arc<Call>>| {
            let missing = || {
                Error::Missing(format!(
                    "you have no call `{}`; it may be that of the sandbox which this is a copy of",
                    clip(id, 40)
                ))
            };
            call.filter(|call| who(&call.spec.caller) == who(caller))
                .ok_or_else(missing)
        };
        let live = lock(&self.live).get(id).map(|entry| entry.call.subscribe());
        let Some(mut live) = live else {
            return own(self.store.call(id).await?.map(Arc::new));
        };
        own(live
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|call| call.clone()))?;
        let has_ended =
            |call: &Option<Arc<Call>>| call.as_ref().is_some_and(|call| call.ended_at.is_some());
        let _ =
            tokio::time::timeout(wait, async { live.wait_for(has_ended).await.map(drop) }).await;
        let call = live.borrow().clone();
        if has_ended(&call)
            && let Some(entry) = lock(&self.live).get_mut(id)
        {
            entry.is_collected = true;
        }
        own(call)
    }

    /// The audit log, newest first.
    pub async fn calls(
        &self,
        owner: &str,
        filter: CallFilter<'_>,
        limit: u32,
    ) -> Result<Vec<Call>, Error> {
        let mut calls: Vec<Call> = self.store.calls(owner, filter, limit).await?;
        let live = lock(&self.live);
        // An end may not be stored yet.
        for call in calls.iter_mut().filter(|call| call.ended_at.is_none()) {
            if let Some(latest) = live
                .get(&call.id)
                .and_then(|entry| entry.call.borrow().clone())
            {
                *call = audited(&latest, false);
            }
        }
        Ok(calls)
    }

    pub async fn sweep(&self) -> Result<(), Error> {
        Ok(self.store.remove_calls_before(now() - AUDITED_MS).await?)
    }

    pub async fn erase_end_user(&self, owner: &str, end_user: &str) -> Result<(), Error> {
        let is_theirs =
            |call: &Arc<Call>| call.owner == owner && call.end_user.as_deref() == Some(end_user);
        lock(&self.live).retain(|_, entry| !entry.call.borrow().as_ref().is_some_and(is_theirs));
        Ok(self.store.remove_calls_of(owner, end_user).await?)
    }
}
