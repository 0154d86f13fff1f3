//! Makes a shape, with all of a create's work done in it that is the same for every sandbox.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dormouse_gateway::{SandboxEgress, audit};
use dormouse_link::message::Identity;
use dormouse_vmm::{AfterSave, Image, SaveRam};
use fs_err as fs;

use super::{SPEC_FILE, Shape};
use crate::disk_usage::{self, DISK_OVERHEAD};
use crate::error::{Error, host_io};
use crate::guest::Guest;
use crate::layout::{self, DISK, RAM, UNPUBLISHED_RAM};
use crate::sandbox::shared::Shared;
use crate::scratch::ScratchFolder;
use crate::spec::Spec;
use crate::start::{self, TemplateGrant};
use crate::vm::Vm;
use crate::{fault, identity, outbound};

const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A disk that is this close to its limit counts as having met it.
const LIMIT_MARGIN: u64 = 1 << 20;
const SNAPSHOT_TAKEN: &str = "its snapshot has been taken";

impl Shared {
    /// `folder` holds the read-only disks, and becomes the shape's folder.
    pub(super) async fn make_shape(
        &self,
        shape: &Shape,
        mut folder: ScratchFolder,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let started = Instant::now();
        let spec = &shape.spec.machine;
        self.boot_and_save(spec, &folder, room).await?;
        if let Some(room) = room
            && disk_usage::of_folders(&[folder.to_path_buf()]) > room
        {
            return Err(too_large(room));
        }
        if self.gains_from_prefetching(spec) && layout::has_ram(&folder) {
            match self.with_prefetched_pages(spec, &folder).await {
                Ok(improved) => folder = improved,
                Err(error) => {
                    tracing::warn!(%error, "a template's snapshot has no pages to prefetch");
                }
            }
        }

        let from = folder.to_path_buf();
        let to = shape.folder.clone();
        let json = dormouse_base::canonical_json(&shape.spec);
        host_io(move || {
            layout::discard_unpublished_ram(&from);
            fs::write(from.join(SPEC_FILE), json)?;
            layout::make_durable(&from)?;
            fs::rename(&from, &to)
        })
        .await?;
        let elapsed = started.elapsed();
        tracing::info!(shape = %shape.key, ?elapsed, "made a template's snapshot");

        self.sweep_shapes().await;
        Ok(())
    }

    /// Leaves a disk in `folder`, and RAM if that can be saved.
    async fn boot_and_save(
        &self,
        spec: &Spec,
        folder: &Path,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let mut vm = self.boot_on_blank_disk(spec, folder).await?;
        // No owner could read the audit log of a start command, so it is thrown away.
        let audit_folder = self.scratch.folder()?;
        if spec.image.start.is_some() {
            let grant = Arc::new(TemplateGrant::new(&self.gateway, &spec.image).await);
            let audit = audit::Log::new(audit_folder.to_path_buf());
            let egress = SandboxEgress::new(self.gateway.clone(), grant, audit);
            vm.spawn(outbound::forward(egress, vm.guest.link.clone()));
        }

        let saved = self.set_up_and_save(&mut vm, spec, folder, room).await;
        vm.kill(SNAPSHOT_TAKEN).await;
        saved
    }

    async fn boot_on_blank_disk(&self, spec: &Spec, folder: &Path) -> Result<Vm, Error> {
        let disk = folder.join(DISK);
        let bytes = spec.disk_mib << 20;
        dormouse_base::blocking(move || dormouse_image::blank_disk(&disk, bytes))
            .await
            .map_err(Error::host)?;
        if !self.has_vms() {
            layout::mark_native(folder).map_err(Error::host)?;
        }

        let driver = self.platform.driver();
        let machine_spec = self.platform.machine_spec(folder, spec).await?;
        let mut vm = Vm::new(driver.start(&machine_spec).await?);
        vm.watch_disk(self.capacity.disk_watch());
        Ok(vm)
    }

    async fn set_up_and_save(
        &self,
        vm: &mut Vm,
        spec: &Spec,
        folder: &Path,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let timeout = self.settings.boot_timeout + start::extra_boot_time(spec);
        let set_up = |guest: Guest| self.set_up_guest(guest, spec, room);
        let mut stalled = vm.stalled.subscribe();
        let booted = tokio::select! {
            booted = vm.run_with_timeout(timeout, set_up) => booted.map_err(as_boot_error),
            () = self.shutting_down() => Err(Error::ShuttingDown),
            _ = stalled.wait_for(|&stalled| stalled) => Err(Error::DiskFull),
            error = wait_until_outgrown(folder, room) => Err(error),
        };
        booted?;
        fault::step("shape.booted")?;
        if !self.has_vms() {
            return Ok(());
        }

        match self.save_ram_into(vm, folder).await {
            Ok(()) => Ok(()),
            Err(Error::DiskFull) => Err(Error::DiskFull),
            Err(error) => {
                tracing::warn!(%error, "a template's RAM cannot be saved, so its sandboxes boot");
                Ok(())
            }
        }
    }

    /// Mounts the disks, fills the caches and runs the start command. It leaves a VM frozen, and a
    /// container halted.
    async fn set_up_guest(
        &self,
        guest: Guest,
        spec: &Spec,
        room: Option<u64>,
    ) -> Result<(), Error> {
        guest.mount(spec).await?;
        let make_identity = || Identity {
            disk_limit: room,
            ..identity::anonymous("sandbox", &self.gateway)
        };
        guest.configure(make_identity).await?;

        // What these read is then in RAM that every sandbox shares. Many images have no Bash.
        let user = &spec.user;
        guest
            .warm_caches(user, &["/bin/bash", "-lc", "true"])
            .await?;
        guest
            .warm_caches(user, &["/bin/sh", "-c", "/bin/true"])
            .await?;
        guest.warm_caches(user, &["/bin/true"]).await?;

        let started = start::run(&guest, spec, self.has_vms()).await;
        // The start command may not say that it met the limit, and may not even fail.
        if let Some(room) = room
            && guest.disk_used().await? + LIMIT_MARGIN >= room
        {
            return Err(too_large(room));
        }
        started?;

        if self.has_vms() {
            guest.freeze_with_disk().await
        } else {
            guest.halt().await
        }
    }

    /// A shape with a start command does not gain: what its programs write is not bounded, and
    /// each sandbox would get a copy of that.
    fn gains_from_prefetching(&self, spec: &Spec) -> bool {
        let driver = self.platform.driver();
        driver.accelerated() && driver.saves() == SaveRam::Changed && spec.image.start.is_none()
    }

    /// Takes a later snapshot than the one in `folder`, whose own pages are those that a create
    /// writes.
    ///
    /// On KVM a guest stops up to three times for a shared page that it reads and then writes. It
    /// stops once for a page that was written into its VMM before it ran.
    async fn with_prefetched_pages(
        &self,
        spec: &Spec,
        folder: &Path,
    ) -> Result<ScratchFolder, Error> {
        let (mut vm, copy) = self.rehearse_create(spec, folder).await?;
        let saved = self.freeze_and_save(&mut vm, &copy).await;
        vm.kill(SNAPSHOT_TAKEN).await;
        saved?;
        Ok(copy)
    }

    async fn freeze_and_save(&self, vm: &mut Vm, folder: &Path) -> Result<(), Error> {
        let freeze = async |guest: Guest| guest.freeze_with_disk().await;
        vm.run_with_timeout(self.settings.boot_timeout, freeze)
            .await?;
        self.save_ram_into(vm, folder).await
    }

    async fn save_ram_into(&self, vm: &mut Vm, folder: &Path) -> Result<(), Error> {
        let _room = self.capacity.reserve_disk(vm.machine.save_size())?;
        let unsealed = vm
            .save(&folder.join(UNPUBLISHED_RAM), AfterSave::Stops)
            .await?;
        let folder = folder.to_owned();
        host_io(move || {
            unsealed.seal()?;
            layout::publish_ram(&folder)
        })
        .await
    }

    /// Restores a copy of the snapshot in `folder`, and does in it what a create and a first
    /// command do. Returns the running machine and its folder.
    pub(super) async fn rehearse_create(
        &self,
        spec: &Spec,
        folder: &Path,
    ) -> Result<(Vm, ScratchFolder), Error> {
        let copy = self.copy_to_scratch(spec, folder).await?;
        let driver = self.platform.driver();
        let image = Image::open(&copy.join(RAM), &driver.fingerprint())?;
        let to_verify = image.clone();
        dormouse_base::blocking(move || to_verify.verify()).await?;

        let machine_spec = self.platform.machine_spec(&copy, spec).await?;
        let mut vm = Vm::new(driver.restore(&machine_spec, &image).await?);
        if let Err(error) = self.run_first_command(&mut vm, spec, &copy).await {
            vm.kill("it failed").await;
            return Err(error);
        }
        Ok((vm, copy))
    }

    async fn copy_to_scratch(&self, spec: &Spec, folder: &Path) -> Result<ScratchFolder, Error> {
        self.capacity.check_disk(0)?;
        let copy = self.scratch.folder()?;
        let spec = spec.clone();
        let from = folder.to_owned();
        let to = copy.to_path_buf();
        host_io(move || {
            layout::copy_all(&spec, &from, &to)?;
            layout::make_durable(&to)
        })
        .await?;
        Ok(copy)
    }

    /// Resumes a machine that has just been restored in `folder`, and runs `/bin/true` in it.
    async fn run_first_command(
        &self,
        vm: &mut Vm,
        spec: &Spec,
        folder: &Path,
    ) -> Result<(), Error> {
        layout::retire_ram(folder).map_err(Error::host)?;
        layout::discard_unpublished_ram(folder);
        vm.resume().await?;

        let run = async |guest: Guest| {
            guest
                .configure(|| identity::anonymous("rehearsal", &self.gateway))
                .await?;
            guest.warm_caches(&spec.user, &["/bin/true"]).await
        };
        vm.run_with_timeout(self.settings.boot_timeout, run).await
    }
}

/// Returns only if the disk in `folder` grows well past `room`, as it can when root in a VM has
/// lifted its limit.
async fn wait_until_outgrown(folder: &Path, room: Option<u64>) -> Error {
    let Some(room) = room else {
        return std::future::pending().await;
    };
    while disk_usage::of_disk(folder) <= room.saturating_add(DISK_OVERHEAD) {
        tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
    }
    too_large(room)
}

fn too_large(room: u64) -> Error {
    Error::Quota(format!(
        "the template's start command needs more disk, with its RAM, \
         than the {} MiB that are left of your quota",
        room >> 20
    ))
}

/// Reports any failure of a guest's set-up as a failed boot, unless the quota is its cause.
fn as_boot_error(error: Error) -> Error {
    match error {
        Error::Quota(_) => error,
        _ => Error::Boot(error.to_string()),
    }
}
