//! The ways in which a sandbox gets a running machine: from the pool, from saved RAM, by a boot, or by adoption.

use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::{Identity, Kill};
use dormouse_vmm::Error::{Load, Unusable};
use rustix::fs::{CWD, RenameFlags};
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Held, Owner, Running};
use crate::activity::Activity;
use crate::capacity::Place;
use crate::layout::{self, DISK, RAM};
use crate::pool::Warm;
use crate::shapes::About;
use crate::vm::{Vm, Watch};
use crate::{
    Error, Guest, Sandbox, State, Status, abandoned, blocking, egress, fault, identity, quota,
    start, usage,
};

const MIN_ROOM: u64 = 1 << 20;
/// How long a delete waits for the step that is under way, before it ends the machine under that step.
const DELETE_PATIENCE: Duration = Duration::from_secs(5);
/// A guest cannot make its chats hear of kills more often than this.
const BETWEEN_KILL_NOTICES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Boot,
    Restore,
    Adoption,
}

impl Owner {
    /// Returns what the asker should be told, if its saved RAM was of no use.
    pub(super) async fn wake(&mut self) -> Result<Option<String>, Error> {
        let (started, sandbox) = (Instant::now(), self.sandbox.clone());
        let (shared, is_first) = (&sandbox.shared, self.phase.is_provisional());
        if !shared.platform.driver().is_vm()
            && sandbox.folder.join(DISK).exists()
            && !layout::is_native(&sandbox.folder)
        {
            return Err(Error::Conflict(dormouse_vmm::Error::VmDisk.to_string()));
        }
        if shared.capacity.is_full() {
            return Err(Error::Stalled);
        }
        let _admitted = shared.admit(&sandbox).await?;
        let was_saved = sandbox.mark_unsaved();
        let shape = match is_first && !sandbox.folder.join(DISK).exists() {
            true => Some(About::of(shared, &sandbox.spec).await?),
            false => None,
        };
        let warm = match &shape {
            Some(shape) => shared.shapes.pool.take(&shape.key()).await,
            None => None,
        };
        let risen = match warm {
            Some(warm) => self.move_in(warm).await.map(|()| (Origin::Restore, None)),
            // Nobody is put to sleep for a spare.
            None if sandbox.spec.spare => {
                let place = shared
                    .capacity
                    .try_place(sandbox.spec.ram_mib)
                    .ok_or(Error::NoRoom)?;
                self.rise(shape.as_ref(), place).await
            }
            None => {
                let place = shared
                    .make_room(sandbox.spec.ram_mib)
                    .await
                    .inspect_err(|_| shared.metrics.trouble("no_room"))?;
                self.rise(shape.as_ref(), place).await
            }
        };
        if let Some(shape) = shape.and_then(|about| shared.existing_shape(&about.key())) {
            shape.touch();
            shared.refill(&shape.key);
        }
        let (origin, notice) = match risen {
            Ok(risen) => risen,
            Err(error) => return Err(self.stay_down(error).await),
        };
        let guest = self.running()?.vm.guest.clone();
        let memory_notice = self.unless_lost(sandbox.recall(guest, was_saved)).await?;
        let notice = notice
            .into_iter()
            .chain(memory_notice)
            .reduce(|first, second| format!("{first}; {second}"));
        let restored = origin == Origin::Restore;
        shared.metrics.time(
            if is_first {
                "create"
            } else if restored {
                "wake"
            } else {
                "boot"
            },
            started.elapsed(),
        );
        let boot_ms = started.elapsed().as_millis().try_into().ok();
        self.declare_awake(Status {
            boot_ms,
            restored,
            notice: notice.clone(),
            ..Status::new(State::Awake)
        })
        .await;
        Ok(notice)
    }

    /// Every request of a greeting may be repeated, so it serves however far the earlier server had got.
    pub(super) async fn adopt(&mut self) {
        match self.greet(Origin::Adoption).await {
            Ok(()) => self.declare_awake(Status::new(State::Awake)).await,
            Err(error) => self.fail(&error.to_string()).await,
        }
    }

    async fn move_in(&mut self, warm: Warm) -> Result<(), Error> {
        let Warm {
            vm, folder, place, ..
        } = warm;
        self.sandbox.announce(Status::new(State::Starting)).await;
        self.keep_machine(vm, place);
        rustix::fs::renameat_with(
            CWD,
            &*folder,
            CWD,
            &self.sandbox.folder,
            RenameFlags::EXCHANGE,
        )
        .map_err(Error::host)?;
        fault::step("pool.taken")?;
        self.greet(Origin::Restore)
            .await
            .map_err(|error| Error::Boot(error.to_string()))
    }

    async fn rise(
        &mut self,
        shape: Option<&About>,
        mut place: Place,
    ) -> Result<(Origin, Option<String>), Error> {
        let sandbox = self.sandbox.clone();
        sandbox.announce(Status::new(State::Starting)).await;
        if let Some(about) = shape {
            let room = match about.spec.image.start {
                Some(_) => {
                    sandbox
                        .shared
                        .room_for_shape(&sandbox.owner, &about.spec.template_digest)
                        .await?
                }
                None => None,
            };
            let shape = tokio::select! {
                shape = sandbox.shared.shape(about, &sandbox.folder, room) => shape?,
                () = sandbox.deleted() => return Err(sandbox.gone()),
            };
            // A start command may have written any amount, and each sandbox gets a copy of that.
            if about.spec.image.start.is_some() {
                let size = layout::allocated(std::fs::metadata(shape.folder.join(DISK)));
                sandbox
                    .shared
                    .check_disk_quota(&sandbox.owner, size)
                    .await?;
            }
            let to = sandbox.folder.clone();
            blocking(move || {
                layout::copy_disk(&shape.folder, &to)
                    .and_then(|()| layout::share_ram(&shape.folder, &to))
            })
            .await?;
            if sandbox.folder.join(RAM).exists() {
                self.keep_ram();
            }
        }
        let mut notice = None;
        if let Held::SavedRam { .. } = self.held {
            // A shape's image is verified when it is handed out.
            let is_verified = shape.is_some();
            let why = match self.restore(is_verified).await? {
                Err(why) => why,
                Ok(vm) => {
                    self.keep_machine(vm, place);
                    fault::step("wake.retired")?;
                    let error = match self.greet(Origin::Restore).await {
                        Ok(()) => return Ok((Origin::Restore, None)),
                        Err(error @ Error::Lost(_)) => error,
                        Err(error) => return Err(error),
                    };
                    let Running {
                        vm, _place: kept, ..
                    } = *self.take_machine().ok_or_else(|| error.clone())?;
                    vm.kill(&error.to_string()).await;
                    place = kept;
                    format!("the sandbox did not come back from its saved RAM: {error}")
                }
            };
            let text = format!(
                "{why}, so it boots from its disk: its files are whole, and its processes have ended"
            );
            sandbox.shared.metrics.trouble("ram_lost");
            sandbox.notify(text.clone()).await;
            notice = Some(text);
        }
        self.retire_ram().await?;
        let spec = sandbox
            .shared
            .platform
            .machine(&sandbox.folder, &sandbox.spec)
            .await?;
        let driver = sandbox.shared.platform.driver_for_boot(spec.cpus)?;
        self.keep_machine(Vm::attend(driver.start(&spec).await?), place);
        self.greet(Origin::Boot)
            .await
            .map_err(|error| Error::Boot(error.to_string()))?;
        Ok((Origin::Boot, notice))
    }

    /// A paused machine whose image has been retired, or why the image is of no use. After an `Err` it is kept.
    async fn restore(&mut self, is_verified: bool) -> Result<Result<Vm, String>, Error> {
        let Sandbox {
            spec,
            folder,
            shared,
            ..
        } = &*self.sandbox.clone();
        let spec = shared.platform.machine(folder, spec).await?;
        let load = async || {
            let (image, driver) = shared.platform.open_image(&folder.join(RAM))?;
            // The VMM takes longer to start than the checksums take, and runs nothing until they have been checked.
            let copy = image.clone();
            let verified =
                tokio::task::spawn_blocking(
                    move || if is_verified { Ok(()) } else { copy.verify() },
                );
            let machine = driver.restore(&spec, &image).await;
            match (
                verified
                    .await
                    .map_err(std::io::Error::other)
                    .unwrap_or_else(|error| Err(error.into())),
                machine,
            ) {
                (Err(damage), Ok(machine)) => {
                    machine.kill().await;
                    Err(damage)
                }
                (verified, machine) => verified.and(machine),
            }
        };
        // A whole image is given up only if it fails twice on a host that has room.
        let loaded = match load().await {
            Err(Load(_)) => shared.capacity.check_disk(MIN_ROOM).map(|()| load())?.await,
            loaded => loaded,
        };
        let machine = match loaded {
            Err(error @ (Unusable(_) | Load(_))) => return Ok(Err(error.to_string())),
            loaded => loaded?,
        };
        if let Err(error) = async {
            fault::step("wake.loaded")
                .map(|()| self.retire_ram())?
                .await
        }
        .await
        {
            machine.kill().await;
            return Err(error);
        }
        Ok(Ok(Vm::attend(machine)))
    }

    /// Nothing may write to the disk before this has returned.
    pub(super) async fn retire_ram(&mut self) -> Result<(), Error> {
        let folder = self.sandbox.folder.clone();
        layout::retire(&folder).map_err(Error::host)?;
        if let Held::SavedRam { .. } = self.held {
            self.held = Held::Nothing;
        }
        if self.phase.is_provisional() {
            Ok(())
        } else {
            blocking(move || layout::sync(&folder)).await
        }
    }

    pub(super) fn keep_machine(&mut self, mut vm: Vm, place: Place) {
        let sandbox = &self.sandbox;
        sandbox
            .status
            .send_modify(|status| status.vmm_pid = Some(vm.machine.pid()));
        vm.watch_over(Watch {
            disk: Some(sandbox.shared.capacity.disk_watch()),
            patience: None,
        });
        vm.tasks
            .spawn(egress::serve(sandbox.clone(), vm.guest.link.clone()));
        vm.tasks
            .spawn(report_stalls(sandbox.clone(), vm.stalled.subscribe()));
        vm.tasks
            .spawn(usage::meter(sandbox.clone(), vm.machine.clone()));
        vm.tasks
            .spawn(report_kills(sandbox.clone(), vm.guest.clone()));
        vm.tasks
            .spawn(abandoned::keep_ending(sandbox.clone(), vm.guest.clone()));
        vm.tasks.spawn(quota::disk::keep_guest_informed(
            sandbox.clone(),
            vm.guest.clone(),
        ));
        vm.tasks.spawn(quota::disk::keep_within_limit(
            sandbox.clone(),
            vm.machine.clone(),
        ));
        let is_emulated = !sandbox.shared.platform.driver().accelerated();
        let activity = Activity::new(vm.machine.clone(), vm.guest.link.clone(), is_emulated);
        vm.tasks.spawn(activity.clone().keep_measuring());
        let (doomed, machine) = (sandbox.clone(), vm.machine.clone());
        vm.tasks.spawn(async move {
            doomed.deleted().await;
            tokio::time::sleep(DELETE_PATIENCE).await;
            machine.start_kill();
            "it was deleted".into()
        });
        self.held = Held::Machine(Box::new(Running {
            vm,
            _place: place,
            next_check: Instant::now(),
            was_busy: false,
            activity,
            lasting_waste: 0,
        }));
    }

    /// Gives the guest its identity, and meanwhile stores that it is running.
    async fn greet(&mut self, origin: Origin) -> Result<(), Error> {
        let (sandbox, Held::Machine(running)) = (&self.sandbox, &mut self.held) else {
            return Ok(());
        };
        let (vm, patience) = (&mut running.vm, sandbox.shared.settings.boot_timeout);
        let greet = async {
            if origin != Origin::Boot {
                vm.go_on().await?;
            }
            let converse = async |guest: Guest| {
                if origin != Origin::Restore {
                    guest.mount(&sandbox.spec).await?;
                }
                let environment = match sandbox.spec.image.start {
                    Some(_) => Some(serde_json::json!(sandbox.environment().await?).to_string()),
                    None => None,
                };
                guest
                    .configure(|| Identity {
                        environment: environment.clone(),
                        ..identity::of(sandbox)
                    })
                    .await?;
                let is_vm = sandbox.shared.platform.driver().is_vm();
                match if origin == Origin::Boot {
                    start::run(&guest, &sandbox.spec, is_vm).await
                } else {
                    Ok(())
                } {
                    // Its files must stay within reach, so that what is wrong can be mended.
                    Err(Error::Guest(failure)) => {
                        sandbox.notify(failure.message).await;
                        Ok(())
                    }
                    started => started,
                }
            };
            tokio::select! {
                greeted = vm.within(patience + start::patience(&sandbox.spec), converse) => greeted,
                () = sandbox.deleted() => Err(sandbox.gone()),
            }
        };
        let store = async {
            let folder = sandbox.folder.clone();
            let _ = tokio::task::spawn_blocking(move || layout::discard_unpublished(&folder)).await;
            self.phase
                .commit(
                    sandbox,
                    if origin == Origin::Boot {
                        State::Starting
                    } else {
                        State::Awake
                    }
                    .name(),
                )
                .await
        };
        let (greeted, stored) = tokio::join!(greet, store);
        greeted
            .and(stored)
            .and_then(|()| fault::step("wake.greeted"))?;
        vm.watch_over(Watch {
            patience: Some(patience),
            disk: None,
        });
        Ok(())
    }

    async fn declare_awake(&mut self, status: Status) {
        self.touch();
        let Ok(Running { vm, .. }) = self.running() else {
            return;
        };
        let stalled = vm.stalled.subscribe();
        let status = Status {
            vmm_pid: Some(vm.machine.pid()),
            guest: Some(vm.guest.clone()),
            ..status
        };
        self.publish(status).await;
        // A stall may have begun or ended while that was being stored.
        self.sandbox
            .status
            .send_modify(|status| status.stalled = *stalled.borrow());
    }

    /// Leaves it as a failed wake must, and passes the error on.
    async fn stay_down(&mut self, error: Error) -> Error {
        // With no room for its log, a VMM cannot even say why it has not started.
        let error = match error {
            Error::Host(_) if self.sandbox.shared.capacity.is_full() => Error::Stalled,
            error => error,
        };
        match (&self.held, &error) {
            (Held::SavedRam { .. }, _) if !self.phase.is_provisional() => {
                self.sandbox.announce(Status::new(State::Asleep)).await;
            }
            (_, Error::Boot(why)) => self.fail(why).await,
            _ => self.fail(&error.to_string()).await,
        }
        if self.phase.is_provisional() {
            self.held = Held::Nothing;
            let _ = layout::uproot(&self.sandbox.folder); // The next start tries again.
        }
        error
    }
}

async fn report_stalls(sandbox: Arc<Sandbox>, mut watch: watch::Receiver<bool>) -> String {
    while watch.changed().await.is_ok() {
        let stalled = *watch.borrow_and_update();
        if sandbox
            .status
            .send_if_modified(|status| std::mem::replace(&mut status.stalled, stalled) != stalled)
            && stalled
        {
            sandbox.shared.metrics.trouble("stalled");
            sandbox.notify(Error::Stalled.to_string()).await;
        }
    }
    std::future::pending().await
}

async fn report_kills(sandbox: Arc<Sandbox>, guest: Guest) -> String {
    // Asking sooner would make the wake wait for this request too.
    let _ = sandbox
        .status
        .subscribe()
        .wait_for(|status| status.guest.is_some())
        .await;
    let sandbox = &sandbox;
    let report = |kill: Kill| async move {
        let name = kill.name.map(|name| {
            name.chars()
                .filter(|letter| !letter.is_control())
                .take(32)
                .collect::<String>()
        });
        let victim = name.map_or("its largest process".into(), |name| format!("`{name}`"));
        let ram_mib = sandbox.spec.ram_mib;
        sandbox.shared.metrics.trouble("out_of_memory");
        sandbox
            .notify(format!(
                "the sandbox ran out of memory (it has {ram_mib} MiB), so {victim} was killed"
            ))
            .await;
        tokio::time::sleep(BETWEEN_KILL_NOTICES).await;
    };
    let _ = guest.watch_kills(report).await; // A guest that is lost is reported by others.
    std::future::pending().await
}
