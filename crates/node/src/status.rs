//! The server's status, with the notices that tell its operator what is wrong or could be better.
//!
//! Every user may read the status, so it says nothing about any one user.

use dormouse_api::host::{Https, ServerStatus};

use crate::Node;
use crate::machines::CONTAINER_OFFER;

const OUTDATED_LEAN_KERNEL: &str = "the lean kernel was built by an earlier release, so guests \
    boot Debian's; run `dormouse kernel build` again";
const AFTER_FAILED_TRIAL: &str = "each start tries it again, unless `vmm.acceleration` is \
    `\"kvm\"` to use it anyway, or `\"emulation\"` to go without";

/// The status of a server that does not speak HTTPS itself.
pub fn status(node: &Node) -> ServerStatus {
    status_with_https(node, None)
}

/// The server's status. A problem with `https` is also listed among the notices.
pub fn status_with_https(node: &Node, https: Option<Https>) -> ServerStatus {
    let mut notices = driver_notices(node);
    notices.extend(node.notices.iter().cloned());
    notices.extend(https.as_ref().and_then(|https| https.problem.clone()));
    notices.extend(node.backups.notice());
    if node.platform.has_outdated_lean_kernel() {
        notices.push(OUTDATED_LEAN_KERNEL.into());
    }
    notices.extend(memory_notice(node));

    let driver = node.platform.driver();
    ServerStatus {
        url: node.url.clone(),
        pid: std::process::id(),
        driver: driver.name().into(),
        accelerated: driver.accelerated(),
        version: env!("CARGO_PKG_VERSION").into(),
        notices,
        public_url: node.public_url.clone(),
        https,
        started_at: node.started_at,
    }
}

/// Says why the driver in use is slower or isolates less than the best one would.
fn driver_notices(node: &Node) -> Vec<String> {
    let driver = node.platform.driver();
    let mut failed_trials = node.platform.rejected().to_vec();
    let mut notices = Vec::new();

    if !driver.accelerated() {
        notices.push(emulation_notice(node, failed_trials.pop()));
    }
    notices.extend(failed_trials);
    // Where KVM does not work, nothing is lost without Firecracker.
    if driver.accelerated() {
        notices.extend(node.no_firecracker.clone());
    }
    if let Some(reason) = driver.unconfined() {
        notices.push(format!(
            "VMMs are not confined to their own files, since {reason}"
        ));
    }
    notices
}

fn emulation_notice(node: &Node, last_failed_trial: Option<String>) -> String {
    let (reason, advice) = match (&node.no_kvm, last_failed_trial) {
        (Some(no_kvm), _) => (no_kvm.reason.clone(), no_kvm.advice.as_str()),
        (None, Some(failure)) => (format!("{failure}; {AFTER_FAILED_TRIAL}"), CONTAINER_OFFER),
        (None, None) => ("KVM has not been tried yet".into(), CONTAINER_OFFER),
    };
    format!("guests are emulated, which is slower than KVM and isolates less ({reason}); {advice}")
}

fn memory_notice(node: &Node) -> Option<String> {
    let memories = node.memories.all();
    let behind = memories
        .iter()
        .filter(|memory| !memory.problems().is_empty())
        .count();
    if behind == 0 {
        return None;
    }
    Some(format!(
        "memories that are behind: {behind}; `dormouse memory status` and the server's log say why"
    ))
}
