//! The start of a call: its id, its limits, its first status, and its row in the store.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::{ApprovalId, CallId};
use tracing::Instrument;

use super::live::Reservation;
use super::record::{
    Call, CallError, Record, Status, for_audit, for_audit_with_output, new_call, set_error,
    set_status,
};
use super::{Calls, log_status, span_of};
use crate::error::Error;
use crate::permission::ToolWithPermission;
use crate::tool::{Input, ToolCaller};
use crate::{help, schema};

const MAX_ARGUMENT_BYTES: usize = 256 * 1024;
const MAX_FILE_BYTES: usize = 10 << 20;

/// What came of storing a new call.
enum Insertion {
    Stored,
    /// The store already has this call, which was made with the same key.
    Duplicate(Box<Call>),
}

impl Calls {
    /// Starts a call in a task of its own, which goes on whatever becomes of the caller.
    ///
    /// A `key` that has been used before starts nothing, and returns the first call's id.
    pub fn start(
        self: &Arc<Self>,
        caller: &ToolCaller,
        tool: ToolWithPermission,
        key: Option<&str>,
        mut input: Input,
    ) -> Result<CallId, Error> {
        let id = match key {
            Some(key) => id_for_key(caller, key),
            None => CallId::generate(),
        };
        let named_files = schema::file_paths(&tool.tool.schema, &input);
        input.files.retain(|path, _| named_files.contains(path));
        check_size(&input)?;

        if self.live.reserve(&id, caller)? == Reservation::Repeated {
            return Ok(id);
        }
        let call = new_call(id.clone(), caller, &tool, input);
        let span = span_of(&call);
        tokio::spawn(self.clone().admit(call, tool).instrument(span));
        Ok(id)
    }

    async fn admit(self: Arc<Self>, mut call: Call, tool: ToolWithPermission) {
        match first_status(&tool, &call.spec.input) {
            Ok(status) => set_status(&mut call, status),
            Err(error) => set_error(&mut call, error),
        }
        call.is_settled = call.ended_at.is_some();
        if Status::of(&call) == Status::Asking {
            call.spec.approval = Some(ApprovalId::generate());
        }

        let inserted = self.insert(&call).await;
        match inserted {
            Ok(Insertion::Stored) => log_status(&call),
            Ok(Insertion::Duplicate(first)) => {
                tracing::debug!("call repeats a stored one");
                self.live.publish(for_audit_with_output(&first));
                return;
            }
            Err(error) => {
                tracing::warn!(%error, "call failed, since it cannot be recorded");
                set_error(&mut call, CallError::not_recorded(error));
            }
        }

        if call.ended_at.is_some() {
            self.live.publish(for_audit(&call));
        } else {
            self.run(call, tool).await;
        }
    }

    async fn insert(&self, call: &Call) -> Result<Insertion, Error> {
        // Only a call that waits may be resumed by a new server, so no other is stored whole.
        let is_stored_whole = Status::of(call) == Status::Asking;

        let input = &call.spec.input;
        let mut size = input.arguments.to_string().len();
        if is_stored_whole {
            size += input.files.values().map(String::len).sum::<usize>();
        }
        let sandboxes = &self.connections.sandboxes;
        let _ = sandboxes.reserve_storage(&call.owner, size as u64).await?;

        let added = if is_stored_whole {
            self.store.add_call(call).await
        } else {
            self.store.add_call(&for_audit(call)).await
        };
        let Err(error) = added else {
            return Ok(Insertion::Stored);
        };
        if matches!(error, dormouse_store::Error::Taken)
            && let Ok(Some(first)) = self.store.call::<Record>(&call.id).await
        {
            return Ok(Insertion::Duplicate(Box::new(first)));
        }
        Err(error.into())
    }
}

/// Stored ids were derived from this exact text, so it must not change.
fn id_for_key(caller: &ToolCaller, key: &str) -> CallId {
    let scoped_key = format!("{} {:?} {key}", caller.owner, caller.end_user);
    let hash = blake3::hash(scoped_key.as_bytes()).to_hex();
    CallId::from(format!("h{}", &hash[..20]))
}

fn check_size(input: &Input) -> Result<(), Error> {
    let mut file_bytes = 0;
    for encoded in input.files.values() {
        let Ok(content) = BASE64_STANDARD.decode(encoded) else {
            return Err(Error::invalid("a file's content must be base64"));
        };
        file_bytes += content.len();
    }

    if file_bytes > MAX_FILE_BYTES || input.arguments.to_string().len() > MAX_ARGUMENT_BYTES {
        return Err(Error::Invalid(format!(
            "a call may have {} KiB of arguments and {} MiB of files",
            MAX_ARGUMENT_BYTES >> 10,
            MAX_FILE_BYTES >> 20
        )));
    }
    Ok(())
}

/// Decides whether a new call runs, asks first, or ends at once.
fn first_status(tool: &ToolWithPermission, input: &Input) -> Result<Status, CallError> {
    if let Some(refusal) = tool.refusal() {
        let reason = format!("`{}` is {}: {refusal}", tool.path(), tool.permission.name());
        return Err(CallError::new(Status::Denied, reason));
    }
    if let Err(error) = schema::validate(&tool.tool.schema, &input.arguments) {
        let reason = help::with_example(tool, &error);
        return Err(CallError::new(Status::Invalid, reason));
    }
    if tool.permission.asks() {
        return Ok(Status::Asking);
    }
    Ok(Status::Running)
}
