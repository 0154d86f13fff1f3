//! Makes a shape's snapshot, with as much of a create's work done in it as is the same for every sandbox.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dormouse_gateway::{Outlet, audit};
use dormouse_link::message::Identity;
use dormouse_vmm::{Afterwards, Image, SaveRam};
use fs_err as fs;

use super::{ABOUT, Shape};
use crate::layout::{self, DISK, RAM};
use crate::quota::{disk, ledger};
use crate::registry::Shared;
use crate::scratch::ScratchFolder;
use crate::vm::{Vm, Watch};
use crate::{Error, Guest, Spec, blocking, egress, fault, identity, start};

const MEASURE_EVERY: Duration = Duration::from_millis(200);
/// A disk that is this close to its limit has met it.
const NEARLY: u64 = 1 << 20;

fn too_large(room: u64) -> Error {
    Error::Quota(format!(
        "the template's start command needs more disk, with its RAM, than the {} MiB that are left of your quota",
        room >> 20
    ))
}

/// Returns if the disk in `folder` grows well past `room`, as it can when root in a VM has lifted its limit.
async fn outgrows(folder: &Path, room: Option<u64>) -> Error {
    let Some(room) = room else {
        return std::future::pending().await;
    };
    while layout::allocated(std::fs::metadata(folder.join(DISK)))
        <= room.saturating_add(disk::OVERHEAD)
    {
        tokio::time::sleep(MEASURE_EVERY).await;
    }
    too_large(room)
}

impl Shared {
    /// `folder` holds the read-only disks, and becomes the shape's.
    pub(super) async fn make_shape(
        self: &Arc<Self>,
        shape: &Shape,
        mut folder: ScratchFolder,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let spec = &shape.about.spec;
        self.boot_and_save(spec, &folder, room).await?;
        if let Some(room) = room
            && ledger::bytes_in(&[folder.to_path_buf()]) > room
        {
            return Err(too_large(room));
        }
        if self.gains_from_prefetching(spec) && folder.join(RAM).exists() {
            match self.with_prefetched_pages(spec, &folder).await {
                Ok(better) => folder = better,
                Err(error) => {
                    tracing::warn!("a template's snapshot has no pages to prefetch: {error}")
                }
            }
        }

        let from = folder.to_path_buf();
        let to = shape.folder.clone();
        let about = serde_json::json!(shape.about).to_string();
        blocking(move || {
            layout::discard_unpublished(&from);
            fs::write(from.join(ABOUT), about)?;
            layout::make_durable(&from)?;
            fs::rename(&from, &to)
        })
        .await?;
        self.sweep_shapes().await;
        Ok(())
    }

    /// Leaves a disk in `folder`, and RAM if that can be saved.
    async fn boot_and_save(
        self: &Arc<Self>,
        spec: &Spec,
        folder: &Path,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let disk = folder.join(DISK);
        let bytes = spec.disk_mib << 20;
        blocking(move || {
            dormouse_image::blank_disk(&disk, bytes)
                .map_err(|error| std::io::Error::other(format!("{error:#}")))
        })
        .await?;
        let is_vm = self.platform.driver().is_vm();
        if !is_vm {
            layout::mark_native(folder).map_err(Error::host)?;
        }
        let machine = self
            .platform
            .driver()
            .start(&self.platform.machine(folder, spec).await?)
            .await?;
        let mut vm = Vm::attend(machine);
        vm.watch_over(Watch {
            disk: Some(self.capacity.disk_watch()),
            patience: None,
        });
        let audit = self.scratch.folder()?;
        if spec.image.start.is_some() {
            let grant = Arc::new(start::Public::new(&self.gateway, &spec.image).await);
            let outlet = Outlet::new(
                self.gateway.clone(),
                grant,
                audit::Log::new(audit.to_path_buf()),
            );
            vm.tasks.spawn(egress::carry(outlet, vm.guest.link.clone()));
        }

        let boot = async |guest: Guest| {
            guest.mount(spec).await?;
            guest
                .configure(|| Identity {
                    disk_limit: room,
                    ..identity::nobody("sandbox", self)
                })
                .await?;
            // What these read is then in RAM that every sandbox shares. Many images have no Bash.
            guest
                .rehearse(&spec.user, &["/bin/bash", "-lc", "true"])
                .await?;
            guest
                .rehearse(&spec.user, &["/bin/sh", "-c", "/bin/true"])
                .await?;
            guest.rehearse(&spec.user, &["/bin/true"]).await?;
            let started = start::run(&guest, spec, is_vm).await;
            // Its programs may not say that it was the limit that they met, or may not even fail.
            if let Some(room) = room
                && guest.disk_used().await? + NEARLY >= room
            {
                return Err(too_large(room));
            }
            started?;
            if is_vm {
                guest.freeze(true).await
            } else {
                guest.halt().await
            }
        };
        let patience = self.settings.boot_timeout + start::patience(spec);
        let mut closing = self.closing.subscribe();
        let mut stalled = vm.stalled.subscribe();
        let booted = tokio::select! {
            booted = vm.within(patience, boot) => match booted {
                Ok(()) | Err(Error::Quota(_)) => booted,
                Err(error) => Err(Error::Boot(error.to_string())),
            },
            _ = closing.wait_for(|&closing| closing) => Err(Error::ShuttingDown),
            _ = stalled.wait_for(|&stalled| stalled) => Err(Error::DiskFull),
            error = outgrows(folder, room) => Err(error),
        };
        let save = async {
            booted?;
            fault::step("shape.booted")?;
            if !is_vm {
                return Ok(());
            }
            match self.save_into(&mut vm, folder).await {
                Err(error) if !matches!(error, Error::DiskFull) => {
                    tracing::warn!(
                        "new sandboxes will boot, since a template's RAM cannot be saved: {error}"
                    );
                    Ok(())
                }
                saved => saved,
            }
        };
        let saved = save.await;
        vm.kill("its snapshot has been taken").await;
        saved
    }

    /// What a start command's programs write is not bounded, and each sandbox would get a copy of it.
    fn gains_from_prefetching(&self, spec: &Spec) -> bool {
        let driver = self.platform.driver();
        driver.accelerated() && driver.saves() == SaveRam::Changed && spec.image.start.is_none()
    }

    /// A later snapshot than the one in `folder`, whose own pages are those that a create writes.
    ///
    /// On KVM a guest stops up to three times for a shared page that it reads and then writes. It stops once for a page
    /// that was written into its VMM before it ran.
    async fn with_prefetched_pages(
        &self,
        spec: &Spec,
        folder: &Path,
    ) -> Result<ScratchFolder, Error> {
        let (mut vm, copy) = self.rehearse_create(spec, folder).await?;
        let save = async {
            vm.within(self.settings.boot_timeout, async |guest| {
                guest.freeze(true).await
            })
            .await?;
            self.save_into(&mut vm, &copy).await
        };
        let saved = save.await;
        vm.kill("its snapshot has been taken").await;
        saved?;
        Ok(copy)
    }

    /// Restores a copy of the snapshot in `folder`, and does in it what a create and a first command do.
    pub(crate) async fn rehearse_create(
        &self,
        spec: &Spec,
        folder: &Path,
    ) -> Result<(Vm, ScratchFolder), Error> {
        self.capacity.check_disk(0)?;
        let copy = self.scratch.folder()?;
        let its_spec = spec.clone();
        let from = folder.to_owned();
        let to = copy.to_path_buf();
        blocking(move || {
            layout::copy(&its_spec, &from, &to)?;
            layout::make_durable(&to)
        })
        .await?;
        let driver = self.platform.driver();
        let image = Image::open(&copy.join(RAM), &driver.fingerprint())?;
        let to_verify = image.clone();
        let verified = blocking(move || Ok(to_verify.verify())).await?;
        verified?;

        let mut vm = Vm::attend(
            driver
                .restore(&self.platform.machine(&copy, spec).await?, &image)
                .await?,
        );
        let converse = async |guest: Guest| {
            guest
                .configure(|| identity::nobody("rehearsal", self))
                .await?;
            guest.rehearse(&spec.user, &["/bin/true"]).await
        };
        let rehearse = async {
            layout::retire(&copy).map_err(Error::host)?;
            layout::discard_unpublished(&copy);
            vm.go_on().await?;
            vm.within(self.settings.boot_timeout, converse).await
        };
        if let Err(error) = rehearse.await {
            vm.kill("it failed").await;
            return Err(error);
        }
        Ok((vm, copy))
    }

    async fn save_into(&self, vm: &mut Vm, folder: &Path) -> Result<(), Error> {
        let _room = self.capacity.claim_disk(vm.machine.save_size())?;
        let unsealed = vm
            .save(&folder.join(layout::UNPUBLISHED), Afterwards::Stops)
            .await?;
        let folder = folder.to_owned();
        blocking(move || {
            unsealed.seal()?;
            layout::publish(&folder)
        })
        .await
    }
}
