//! The `cloud_browser_scheduler` namespace: taking and returning leases on browsers.

use std::sync::Arc;

use dormouse_api::browser::NewLease;
use dormouse_base::{CallId, LeaseId};
use dormouse_browser::{Browsers, Client};
use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Tool, ToolCaller};
use serde_json::json;

use super::browser_client::{BrowserClient, personal_for_sandboxes, with_lease};
use super::{Toolbox, unknown_action};

pub struct Scheduler(pub Arc<Toolbox>);

impl Namespace for Scheduler {
    fn name(&self) -> &'static str {
        "cloud_browser_scheduler"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let acquire = with_minutes(Tool::new(
            "acquire",
            Effect::Write,
            "Borrow a browser that has the user's logins, for `cloud_browser`. \
             Release it when you are done.",
        ))
        .optional(
            "profile",
            "string",
            "The default is `default`. A new name starts signed in nowhere",
        )
        .optional(
            "mode",
            "any|read|write",
            "Only the one writable lease of a profile keeps new logins. \
             `any` takes it if it is free, and `write` waits for it",
        )
        .optional(
            "timeout",
            "integer",
            "How many seconds to wait in line: 300 unless you say",
        );
        let extend = Tool::new("extend", Effect::Write, "Keep a lease for longer.");
        let extend = with_minutes(with_lease(extend));
        let list = Tool::new(
            "list",
            Effect::Read,
            "List your leases, and the user's profiles.",
        );
        let release = with_lease(Tool::new(
            "release",
            Effect::Write,
            "Hand a browser back. If its lease is writable, its logins are saved.",
        ));
        personal_for_sandboxes(caller, [acquire, extend, list, release])
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let browsers = &self.0.browsers;
        let client = BrowserClient::new(&self.0, caller, call)?;
        match action {
            "acquire" => acquire(browsers, &client, input).await,
            "extend" => extend(browsers, &client, input),
            "list" => list(browsers, &client).await,
            "release" => release(browsers, &client, input).await,
            _ => Err(unknown_action(action)),
        }
    }
}

/// Adds the argument that says how long a lease lasts.
fn with_minutes(tool: Tool) -> Tool {
    tool.optional(
        "minutes",
        "integer",
        "How long from now it is to last: 20 unless you say, and 120 at most",
    )
}

async fn acquire(
    browsers: &Arc<Browsers>,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let wanted: NewLease = serde_json::from_value(input.arguments.clone())?;
    let lease = browsers
        .acquire(client.principal(), client.agent(), wanted)
        .await?;

    let about_logins = if lease.writable {
        "Releasing it saves its logins"
    } else {
        "It is not writable, so new logins end with it"
    };
    let text = format!(
        "You have lease {} on the profile {} until {}. {about_logins}.",
        lease.lease_id, lease.profile, lease.expires_at
    );
    let value = json!({"lease_id": lease.lease_id, "writable": lease.writable});
    Ok(Output::new(text, value))
}

fn extend(
    browsers: &Browsers,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let id = input.maybe("lease").map(LeaseId::from);
    let minutes = input.number("minutes");
    let lease = browsers.extend(client.principal(), client.agent(), id.as_ref(), minutes)?;
    let text = format!("It lasts until {}.", lease.expires_at);
    Ok(Output::new(text, json!(lease)))
}

async fn list(browsers: &Browsers, client: &BrowserClient<'_>) -> Result<Output, FailureMessage> {
    let leases = browsers.leases(client.principal(), client.agent());
    let leases: Vec<_> = leases.into_iter().map(|lease| lease.describe()).collect();
    // Only the names are shown, since where the user has been is not for every agent to know.
    let profiles = browsers.profiles(client.principal()).await?;
    let names: Vec<_> = profiles.into_iter().map(|profile| profile.name).collect();
    Ok(Output::json(json!({"leases": leases, "profiles": names})))
}

async fn release(
    browsers: &Browsers,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let id = input.maybe("lease").map(LeaseId::from);
    let released = browsers
        .release(client.principal(), client.agent(), id.as_ref())
        .await?;
    if let Some(problem) = &released.problem {
        return Err(format!("it is released, but {problem}").into());
    }

    let text = if released.saved {
        "Released, and its profile is saved."
    } else {
        "Released."
    };
    Ok(Output::new(text, json!(released)))
}
