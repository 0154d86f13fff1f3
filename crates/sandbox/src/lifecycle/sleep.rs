//! The steps that hold a running sandbox still: to sleep, to go cold, and to be copied.

use std::time::Duration;

use dormouse_link::message::Selector;
use dormouse_vmm::Afterwards;
use tokio::time::{Instant, sleep};

use super::{Owner, is_command, phase};
use crate::layout::{self, RAM, UNPUBLISHED};
use crate::sandbox::Destination;
use crate::{Error, Guest, KILL_GRACE, SIGKILL, SIGTERM, State, Status, blocking, fault, identity};

const ASLEEP: &str = "it was put to sleep";
const OVER_QUOTA: &str = "your disk quota is used up, so the sandbox sleeps without its RAM: its files are whole, and its \
    processes have ended";
const NO_RAM: &str = "the `container` driver has no RAM snapshots, so it cannot copy running processes; \
    copy the disk alone with `dormouse snapshot create --cold`";
/// How long a guest may take to flush its disk.
const FLUSH_PATIENCE: Duration = Duration::from_secs(120);

impl Owner {
    /// Something that the guest does with its disk. A delete does not wait for it.
    pub(super) async fn flush<T>(
        &mut self,
        work: impl AsyncFnOnce(Guest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let sandbox = self.sandbox.clone();
        tokio::select! {
            done = self.running()?.vm.within(FLUSH_PATIENCE, work) => done,
            () = sandbox.deleted() => Err(sandbox.gone()),
        }
    }

    /// If this fails the sandbox goes on running, unless its machine is what failed.
    pub(super) async fn save(&mut self, cut_short: bool) -> Result<(), Error> {
        let (started, sandbox) = (Instant::now(), self.sandbox.clone());
        let vm = &self.running()?.vm;
        if !vm.machine.can_save() {
            self.halt().await;
            return Ok(());
        }
        let (guest, needed) = (vm.guest.clone(), vm.machine.save_size());
        if !sandbox.spec.spare && sandbox.shared.disk_room(&sandbox.owner).await? == Some(0) {
            sandbox.notify(OVER_QUOTA.into()).await;
            self.halt().await;
            return Ok(());
        }
        // From here on, whoever needs the guest waits for a wake.
        sandbox.status.send_modify(|status| status.guest = None);
        let save = async {
            let _room = sandbox.shared.capacity.claim_disk(needed)?;
            if cut_short {
                guest.begin_to_stop(ASLEEP, false);
                self.flush(end_commands).await?;
            }
            self.flush(async |guest| guest.freeze(true).await).await?;
            self.trim_frozen().await;
            fault::step("sleep.frozen")?;
            let unsealed = self
                .running()?
                .vm
                .save(&sandbox.folder.join(UNPUBLISHED), Afterwards::Stops)
                .await?;
            fault::step("sleep.saved")?;
            let folder = sandbox.folder.clone();
            blocking(move || unsealed.seal().and_then(|_| layout::publish(&folder))).await?;
            fault::step("sleep.published")
        };
        if let Err(error) = save.await {
            sandbox.shared.metrics.trouble("sleep_failed");
            guest.carry_on();
            let retired = if sandbox.folder.join(RAM).exists() {
                self.retire_ram().await
            } else {
                Ok(())
            };
            layout::discard_unpublished(&sandbox.folder);
            self.go_on(retired, &error).await?;
            sandbox
                .status
                .send_modify(|status| status.guest = Some(guest));
            return Err(Error::StaysAwake(Box::new(error)));
        }
        guest.begin_to_stop(ASLEEP, true);
        let running = self.take_machine();
        if let Some(running) = &running {
            running.vm.machine.kill().await;
        }
        let _ = fault::step("sleep.killed");
        self.keep_ram();
        self.publish(Status::new(State::Asleep)).await;
        guest.end(ASLEEP);
        sandbox.shared.metrics.time("sleep", started.elapsed());
        Ok(())
    }

    /// Lets a sandbox that was held still run again, if it is `fit` to, and sets its clock. Otherwise it has failed.
    pub(super) async fn go_on(
        &mut self,
        fit: Result<(), Error>,
        cause: &Error,
    ) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        let resume = async {
            fit?;
            if matches!(cause, Error::Lost(_) | Error::NotFound(_)) {
                return Err(cause.clone());
            }
            self.resume().await
        };
        let resumed = resume.await;
        if let Err(error) = &resumed {
            self.fail(&error.to_string()).await;
        }
        resumed.map_err(|error| {
            if *sandbox.doomed.borrow() {
                sandbox.gone()
            } else {
                error
            }
        })
    }

    pub(super) async fn resume(&mut self) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        self.running()?.vm.go_on().await?;
        self.flush(async |guest| guest.configure(|| identity::of(&sandbox)).await)
            .await
    }

    pub(super) async fn halt(&mut self) {
        let Ok(running) = self.running() else { return };
        running.vm.guest.begin_to_stop(ASLEEP, false);
        self.phase
            .record(&self.sandbox, phase::STOPPING, None)
            .await;
        let _ = fault::step("halt.stored");
        match self.flush(async |guest| guest.halt().await).await {
            Err(error) => {
                self.fail(&format!(
                    "it could not flush its disk before sleeping: {error}"
                ))
                .await
            }
            Ok(()) => {
                self.trim_frozen().await;
                if let Some(running) = self.take_machine() {
                    running.vm.kill(ASLEEP).await;
                }
                self.publish(Status::new(State::Cold)).await;
            }
        }
    }

    /// The disk was flushed and frozen when RAM was saved, so it is whole without it.
    pub(super) async fn drop_ram(&mut self) -> Result<(), Error> {
        self.phase
            .record(&self.sandbox, State::Cold.name(), None)
            .await;
        self.retire_ram().await?;
        let folder = self.sandbox.folder.clone();
        let _ = tokio::task::spawn_blocking(move || layout::discard_unpublished(&folder)).await;
        self.sandbox.announce(Status::new(State::Cold)).await;
        Ok(())
    }

    /// Returns how long its processes stood still.
    pub(super) async fn copy_running(
        &mut self,
        destination: Destination,
    ) -> Result<Duration, Error> {
        let (sandbox, Destination { folder, ram }) = (self.sandbox.clone(), destination);
        let machine = self.running()?.vm.machine.clone();
        if ram && !machine.can_save() {
            return Err(Error::Conflict(
                match machine.is_vm() {
                    true => "an earlier release started this sandbox; put it to sleep once first",
                    false => NO_RAM,
                }
                .into(),
            ));
        }
        let _room =
            sandbox
                .shared
                .capacity
                .claim_disk(if ram { machine.save_size() } else { 0 })?;
        layout::share_disks(&sandbox.spec, &sandbox.folder, &folder).map_err(Error::host)?;
        let mut stopped = Instant::now();
        let copy = async {
            // Most of what is unwritten goes out while the workload still runs.
            self.flush(async |guest| guest.sync().await).await?;
            stopped = Instant::now();
            self.flush(async |guest| guest.freeze(true).await).await?;
            fault::step("copy.frozen")?;
            let unsealed = match ram {
                true => Some(
                    self.running()?
                        .vm
                        .save(&folder.join(RAM), Afterwards::GoesOn)
                        .await?,
                ),
                false => machine
                    .hold_disk()
                    .await
                    .map(|()| None)
                    .map_err(Error::host)?,
            };
            let (from, to) = (sandbox.folder.clone(), folder.clone());
            blocking(move || layout::copy_disk(&from, &to)).await?;
            fault::step("copy.saved").map(|()| unsealed)
        };
        let unsealed = match copy.await {
            Ok(unsealed) => unsealed,
            Err(error) => return Err(self.go_on(Ok(()), &error).await.err().unwrap_or(error)),
        };
        if let Err(error) = self.resume().await {
            return self
                .go_on(Err(error.clone()), &error)
                .await
                .map(|()| Duration::ZERO);
        }
        let paused = stopped.elapsed();
        blocking(|| unsealed.map(dormouse_vmm::Unsealed::seal).transpose()).await?;
        self.touch();
        Ok(paused)
    }

    pub(super) async fn copy_files(&mut self, destination: Destination) -> Result<(), Error> {
        let (sandbox, Destination { folder, ram }) = (self.sandbox.clone(), destination);
        blocking(move || {
            layout::share_disks(&sandbox.spec, &sandbox.folder, &folder)?;
            layout::copy_disk(&sandbox.folder, &folder)?;
            if ram {
                layout::share_ram(&sandbox.folder, &folder)
            } else {
                Ok(())
            }
        })
        .await
    }
}

async fn end_commands(guest: Guest) -> Result<(), Error> {
    for signal in [SIGTERM, SIGKILL] {
        let deadline = Instant::now() + KILL_GRACE;
        for process in guest.processes().await?.into_iter().filter(is_command) {
            let _ = guest.signal(Selector::Id(process.id), signal).await; // It may have just ended.
        }
        while guest.processes().await?.iter().any(is_command) && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
    }
    Ok(())
}
