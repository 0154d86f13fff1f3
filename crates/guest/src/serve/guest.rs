//! The state that requests share, and the requests that change it: mounting, configuring, freezing,
//! thawing and halting.
//!
//! Whoever needs both locks takes `state` before `mounted`.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use dormouse_link::message::{Extent, Failure, FailureKind, Identity, Reply, Spawn};
use tokio::sync::{Mutex, watch};

use crate::process::{Process, Table};
use crate::threads::blocking;
use crate::workload::Workload;
use crate::{boot_id, disk_space, disks, identity};

#[derive(Default)]
pub struct Guest {
    pub processes: Table,
    /// Locked for the whole of a freeze or a thaw, since a new host may ask while an earlier one's
    /// request is under way.
    state: Mutex<State>,
    /// `None` before the disks are mounted, and after a halt or an export.
    mounted: Mutex<Option<Mounted>>,
    /// The arguments for systemd, once the host has asked for it.
    systemd_arguments: OnceLock<Vec<String>>,
    /// Signalled whenever the workload has been started afresh.
    reboots: watch::Sender<()>,
    /// The identity for a workload that is started afresh, which has an empty /run.
    latest_identity: parking_lot::Mutex<Option<Arc<Identity>>>,
}

#[derive(Default)]
struct State {
    /// The last identity that was put in place completely.
    identity: Option<Arc<Identity>>,
    disk_frozen: bool,
}

struct Mounted {
    workload: Arc<Workload>,
    /// Where the further read-only drives go.
    extra: Vec<String>,
}

impl Guest {
    /// Mounts the disks and starts the workload. Asking again does nothing.
    pub async fn mount(&self, extra: Vec<String>, for_layer: bool) -> Reply<()> {
        let mut mounted = self.mounted.lock().await;
        if mounted.is_some() {
            return Ok(());
        }

        let targets = extra.clone();
        let start = move || {
            disks::assemble(for_layer)?;
            Workload::start(&targets)
        };
        let workload = blocking(start).await?;
        *mounted = Some(Mounted { workload, extra });
        Ok(())
    }

    /// The workload. It is started afresh if its first process has ended, as systemd does at a
    /// reboot.
    pub async fn workload(&self) -> Reply<Arc<Workload>> {
        let mut mounted = self.mounted.lock().await;
        let Some(mounted) = mounted.as_mut() else {
            return Err(Failure::new(FailureKind::Other, "no disk is mounted"));
        };
        if !mounted.workload.is_alive() {
            self.reboot(mounted).await?;
        }
        Ok(mounted.workload.clone())
    }

    async fn reboot(&self, mounted: &mut Mounted) -> Reply<()> {
        let targets = mounted.extra.clone();
        mounted.workload = blocking(move || Workload::start(&targets)).await?;

        let identity = self.latest_identity.lock().clone();
        if let Some(identity) = identity {
            write_identity_files(&mounted.workload, identity).await?;
        }
        if let Some(arguments) = self.systemd_arguments.get() {
            mounted.workload.start_systemd(arguments).await?;
        }
        self.reboots.send_replace(());
        Ok(())
    }

    pub fn subscribe_to_reboots(&self) -> watch::Receiver<()> {
        self.reboots.subscribe()
    }

    /// The workload if it is alive, without starting it afresh.
    async fn living_workload(&self) -> Option<Arc<Workload>> {
        let mounted = self.mounted.lock().await;
        let workload = &mounted.as_ref()?.workload;
        if !workload.is_alive() {
            return None;
        }
        Some(workload.clone())
    }

    /// Takes the workload away for good, so that nothing starts it afresh.
    pub async fn take_workload(&self) -> Option<Arc<Workload>> {
        let mounted = self.mounted.lock().await.take()?;
        Some(mounted.workload)
    }

    pub async fn spawn(&self, spawn: Spawn) -> Reply<Arc<Process>> {
        let workload = self.workload().await?;
        self.processes.spawn(&workload, spawn).await
    }

    pub async fn start_systemd(&self, env: &BTreeMap<String, String>) -> Reply<()> {
        let workload = self.workload().await?;
        let arguments = self.systemd_arguments.get_or_init(|| setenv_arguments(env));
        workload.start_systemd(arguments).await
    }

    /// Boots a workload with systemd again, if it has been powered off.
    pub async fn revive_systemd(&self) {
        if self.systemd_arguments.get().is_some() {
            let _ = self.workload().await;
        }
    }

    /// Puts an identity in place, and only then lets the workload run again. Returns the boot id.
    pub async fn configure(&self, identity: Identity) -> Reply<Option<String>> {
        let mut state = self.state.lock().await;
        identity::set_up_kernel(&identity)
            .map_err(|error| Failure::io("set the clock, entropy and name", &error))?;
        limit_disk(identity.disk_limit)?;

        let is_same_sandbox = match &state.identity {
            Some(old) => identity::is_same(old, &identity),
            None => false,
        };
        if !is_same_sandbox {
            self.become_sandbox(&mut state, Arc::new(identity)).await?;
        }
        state.thaw().await?;
        Ok(Some(boot_id::current()))
    }

    /// Turns a new guest, or a copy of another sandbox, into the sandbox that has this identity.
    async fn become_sandbox(&self, state: &mut State, identity: Arc<Identity>) -> Reply<()> {
        if let Err(error) = boot_id::renew() {
            eprintln!("init: cannot write the boot id: {error}");
        }
        self.processes.detach_all();
        state.thaw_disk().await?;
        *self.latest_identity.lock() = Some(identity.clone());

        let workload = match self.living_workload().await {
            Some(workload) => workload,
            None => {
                // A frozen workload could not be started afresh.
                state.thaw().await?;
                self.workload().await?
            }
        };
        write_identity_files(&workload, identity.clone()).await?;
        workload.restart_journald();
        state.identity = Some(identity);
        Ok(())
    }

    /// The certificate of our CA, or nothing if the guest has no identity yet.
    pub async fn ca_pem(&self) -> String {
        match &self.state.lock().await.identity {
            Some(identity) => identity.ca_pem.clone(),
            None => String::new(),
        }
    }

    pub async fn freeze(&self, disk_too: bool) -> Reply<()> {
        let mut state = self.state.lock().await;
        Workload::set_frozen(true).map_err(|error| Failure::io("freeze the workload", &error))?;
        if let Some(mounted) = self.mounted.lock().await.as_ref() {
            mounted.workload.prepare_spare_job();
        }
        if disk_too {
            state.disk_frozen = true;
            blocking(|| Ok(disks::freeze()?)).await?;
        }
        Ok(())
    }

    pub async fn thaw(&self) -> Reply<()> {
        self.state.lock().await.thaw().await
    }

    pub async fn free_extents(&self) -> Reply<Vec<Extent>> {
        let state = self.state.lock().await;
        if !state.disk_frozen {
            return Err(Failure::new(FailureKind::Invalid, "the disk is not frozen"));
        }
        blocking(|| Ok(disk_space::free_extents()?)).await
    }

    /// Ends the workload, and leaves the disk frozen and clean.
    pub async fn halt(&self) -> Reply<()> {
        let mut state = self.state.lock().await;
        let mut mounted = self.mounted.lock().await;
        let workload = match mounted.as_ref() {
            Some(mounted) => mounted.workload.clone(),
            None => return Ok(()),
        };

        state.thaw().await?;
        blocking(move || {
            workload.stop()?;
            disks::freeze()?;
            Ok(())
        })
        .await?;
        state.disk_frozen = true;
        *mounted = None;
        Ok(())
    }
}

impl State {
    async fn thaw_disk(&mut self) -> Reply<()> {
        if self.disk_frozen {
            blocking(|| Ok(disks::thaw()?)).await?;
            self.disk_frozen = false;
        }
        Ok(())
    }

    /// Thaws the disk, and then the workload.
    async fn thaw(&mut self) -> Reply<()> {
        self.thaw_disk().await?;
        Workload::set_frozen(false).map_err(|error| Failure::io("thaw the workload", &error))
    }
}

pub fn limit_disk(bytes: Option<u64>) -> Reply<()> {
    disk_space::limit(bytes).map_err(|error| Failure::io("limit the disk", &error))
}

async fn write_identity_files(workload: &Arc<Workload>, identity: Arc<Identity>) -> Reply<()> {
    let write = move |_: &Workload| {
        identity::write_files(&identity);
        Ok(())
    };
    workload.run_on_shared_thread(write).await
}

/// The arguments that have systemd give these variables to its units.
fn setenv_arguments(env: &BTreeMap<String, String>) -> Vec<String> {
    env.iter()
        .map(|(name, value)| format!("systemd.setenv={name}={value}"))
        .collect()
}
