//! Describes a sandbox in the API's shape, for routes and for an end user's export.
//!
//! A description made here holds no token.

use dormouse_agent::{AGENT_LABEL, CHAT_LABEL};
use dormouse_api::sandbox as api;
use dormouse_api::units::timestamp;
use dormouse_sandbox::{Sandbox, State};

/// The version of E2B's in-sandbox daemon that we report: the highest that its SDKs check for.
pub const ENVD_VERSION: &str = "0.6.4";

/// The API's `endAt` is required, so a sandbox without a timeout reports this.
const NEVER: &str = "9999-01-01T00:00:00.000Z";

/// When the sandbox's timeout last started, or else when it was created, in Unix milliseconds.
pub fn started_at(sandbox: &Sandbox) -> i64 {
    match sandbox.lifetime() {
        Some(lifetime) => lifetime.started_at,
        None => sandbox.created_at,
    }
}

/// The API's `state` of the sandbox.
pub fn run_state(sandbox: &Sandbox) -> api::RunState {
    if sandbox.is_running() {
        api::RunState::Running
    } else {
        api::RunState::Paused
    }
}

/// What a paused sandbox has kept: its RAM and disk, or only its disk.
fn pause_mode(sandbox: &Sandbox, state: State) -> Option<api::PauseMode> {
    if sandbox.is_running() {
        return None;
    }
    match state {
        State::Cold | State::Failed => Some(api::PauseMode::Filesystem),
        State::Starting | State::Awake | State::Asleep => Some(api::PauseMode::Full),
    }
}

/// Describes a sandbox as lists show it, without its tokens, network or life cycle.
pub fn describe(sandbox: &Sandbox) -> api::Sandbox {
    let spec = &sandbox.spec;
    let status = sandbox.status();
    let lifetime = sandbox.lifetime();

    let end_at = match lifetime {
        Some(lifetime) => timestamp(lifetime.ends_at),
        None => NEVER.into(),
    };
    let retention_ms = lifetime.and_then(|lifetime| lifetime.retention_ms);
    let expires_at = lifetime.and_then(|lifetime| lifetime.expires_at());
    let services = spec.image.services.iter();

    api::Sandbox {
        id: sandbox.id.to_string(),
        template: spec.template.clone(),
        alias: spec.template.clone(),
        client: "dormouse".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: None,
        traffic_access_token: None,
        started_at: timestamp(started_at(sandbox)),
        end_at,
        cpu_count: spec.cpus,
        ram_mib: spec.ram_mib,
        disk_mib: spec.disk_mib,
        state: run_state(sandbox),
        paused_retention_seconds: retention_ms.map(|millis| millis.unsigned_abs() / 1000),
        expires_at: expires_at.map(timestamp),
        metadata: spec.metadata.clone(),
        network: None,
        allow_internet_access: None,
        lifecycle: None,
        pause_mode: pause_mode(sandbox, status.state),
        dormouse: api::SandboxExtras {
            name: sandbox.name.clone(),
            state: status.state.into(),
            failure: status.failure,
            agent: spec.labels.get(AGENT_LABEL).cloned(),
            chat: spec.labels.get(CHAT_LABEL).cloned(),
            end_user: spec.end_user().map(String::from),
            vmm_pid: status.vmm_pid,
            boot_ms: status.boot_ms,
            restored: status.restored,
            notice: status.notice,
            services: services.map(|service| service.name.clone()).collect(),
        },
    }
}
