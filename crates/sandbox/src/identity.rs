//! What a guest is told at every boot, create and wake, before user code runs.

use std::time::SystemTime;

use dormouse_gateway::Gateway;
use dormouse_link::message::Identity;

/// The identity of a machine that is no sandbox yet: the time, entropy and a random machine id.
pub fn anonymous(hostname: &str, gateway: &Gateway) -> Identity {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Identity {
        unix_nanos: now.as_nanos().try_into().unwrap_or(u64::MAX),
        entropy: dormouse_base::random(),
        hostname: hostname.into(),
        ca_pem: gateway.ca_pem().to_owned(),
        machine_id: Some(new_machine_id()),
        environment: None,
        disk_limit: None,
    }
}

pub fn new_machine_id() -> String {
    format!("{:032x}", u128::from_ne_bytes(dormouse_base::random()))
}
