//! What a guest is told at every boot, create and wake, before user code runs.

use std::time::SystemTime;

use dormouse_link::message::Identity;

use crate::Sandbox;
use crate::registry::Shared;

pub fn of(sandbox: &Sandbox) -> Identity {
    let hostname = sandbox
        .name
        .as_deref()
        .unwrap_or(&sandbox.id)
        .replace(['_', '.'], "-");
    Identity {
        machine_id: sandbox.spec.machine_id.clone(),
        disk_limit: sandbox.disk_limit(),
        ..nobody(&hostname, &sandbox.shared)
    }
}

/// For a machine that is no sandbox yet.
pub fn nobody(hostname: &str, shared: &Shared) -> Identity {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Identity {
        unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
        entropy: dormouse_base::random(),
        hostname: hostname.into(),
        ca_pem: shared.gateway.ca_pem().to_owned(),
        machine_id: Some(new_machine_id()),
        environment: None,
        disk_limit: None,
    }
}

pub fn new_machine_id() -> String {
    format!("{:032x}", u128::from_ne_bytes(dormouse_base::random()))
}
