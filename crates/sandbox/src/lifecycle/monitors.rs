//! The background tasks of a sandbox's machine. They end with the machine, and one that returns
//! gives the reason why the machine has failed.

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::Kill;
use dormouse_vmm::Machine;
use tokio::sync::watch;
use tokio::time::sleep;

use super::activity::Activity;
use crate::error::Error;
use crate::guest::Guest;
use crate::metrics::ProblemKind;
use crate::outbound;
use crate::sandbox::Sandbox;
use crate::vm::Vm;

/// How long a delete waits for the step that is under way, before it ends the machine anyway.
const DELETE_GRACE: Duration = Duration::from_secs(5);
/// A guest cannot make its chats hear of killed processes more often than this.
const OOM_NOTICE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_PROCESS_NAME_CHARS: usize = 32;

/// Starts all the tasks, and returns the meter of the guest's activity that one of them feeds.
pub fn start(sandbox: &Arc<Sandbox>, vm: &mut Vm) -> Arc<Activity> {
    let guest = vm.guest.clone();
    let machine = vm.machine.clone();
    let stalled = vm.stalled.subscribe();
    let is_emulated = !sandbox.shared.platform.driver().accelerated();
    let activity = Activity::new(machine.clone(), guest.link.clone(), is_emulated);

    vm.watch_disk(sandbox.shared.capacity.disk_watch());
    vm.spawn(outbound::forward(
        sandbox.guest_egress(),
        guest.link.clone(),
    ));
    vm.spawn(report_stalls(sandbox.clone(), stalled));
    vm.spawn(sandbox.clone().keep_sampling(machine.clone()));
    vm.spawn(report_oom_kills(sandbox.clone(), guest.clone()));
    vm.spawn(sandbox.clone().keep_ending_abandoned(guest.clone()));
    vm.spawn(sandbox.clone().keep_sending_disk_limit(guest));
    vm.spawn(sandbox.clone().enforce_disk_limit(machine.clone()));
    vm.spawn(activity.clone().keep_measuring());
    vm.spawn(kill_when_deleted(sandbox.clone(), machine));
    activity
}

/// Copies the machine's stalls into the sandbox's status, and tells the owner when one begins.
async fn report_stalls(sandbox: Arc<Sandbox>, mut stalled: watch::Receiver<bool>) -> String {
    while stalled.changed().await.is_ok() {
        let is_stalled = *stalled.borrow_and_update();
        let has_changed = sandbox.status.send_if_modified(|status| {
            std::mem::replace(&mut status.stalled, is_stalled) != is_stalled
        });
        if has_changed && is_stalled {
            sandbox.shared.metrics.count(ProblemKind::Stalled);
            sandbox.notify(Error::Stalled.to_string()).await;
        }
    }
    std::future::pending().await
}

/// Tells the owner whenever a process is killed for want of RAM.
async fn report_oom_kills(sandbox: Arc<Sandbox>, guest: Guest) -> String {
    // Asking sooner would make the wake wait for this request too.
    sandbox.guest_available().await;
    if let Ok(mut kills) = guest.watch_oom_kills().await {
        while let Ok(kill) = kills.next().await {
            sandbox.shared.metrics.count(ProblemKind::OutOfMemory);
            sandbox
                .notify(describe_kill(kill, sandbox.spec.ram_mib))
                .await;
            sleep(OOM_NOTICE_INTERVAL).await;
        }
    }
    // Other tasks report a guest that is lost.
    std::future::pending().await
}

fn describe_kill(kill: Kill, ram_mib: u64) -> String {
    let victim = match kill.name {
        Some(name) => {
            let printable = name.chars().filter(|letter| !letter.is_control());
            let name: String = printable.take(MAX_PROCESS_NAME_CHARS).collect();
            format!("`{name}`")
        }
        None => "its largest process".to_owned(),
    };
    format!("the sandbox ran out of memory (it has {ram_mib} MiB), so {victim} was killed")
}

async fn kill_when_deleted(sandbox: Arc<Sandbox>, machine: Arc<Machine>) -> String {
    sandbox.deleted().await;
    sleep(DELETE_GRACE).await;
    machine.start_kill();
    "it was deleted".into()
}
