//! What a template's build needs of sandboxes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_base::UserId;

use super::Sandboxes;
use crate::error::{Error, host_io};
use crate::layout::{self, DISK};
use crate::sandbox::{Sandbox, ShapeSpec};
use crate::spec::Spec;

impl Sandboxes {
    /// Makes a running throwaway whose template is the disk at `root`. It boots, since a shape of
    /// that template would never be used again.
    pub async fn create_for_layer(
        &self,
        owner: &UserId,
        mut spec: Spec,
        root: PathBuf,
    ) -> Result<Arc<Sandbox>, Error> {
        spec.throwaway = true;
        spec.for_layer = true;
        let is_vm = self.has_vms();
        let fill = move |spec: &Spec, to: &Path| -> io::Result<()> {
            layout::link_read_only_disks(spec, to, |_| root.clone())?;
            dormouse_image::blank_disk(&to.join(DISK), spec.disk_mib << 20)
                .map_err(io::Error::other)?;
            if !is_vm {
                layout::mark_native(to)?;
            }
            Ok(())
        };
        self.create_awake_with(owner, None, spec, fill).await
    }

    /// Boots a template, runs its start command, and takes the snapshot that its sandboxes will
    /// start from. The snapshot may take at most `room` bytes.
    pub async fn prepare(&self, spec: &Spec, room: Option<u64>) -> Result<(), Error> {
        self.check(spec)?;
        let _ram = self.shared.reserve_ram(spec.ram_mib).await?;

        let disks = self.scratch()?;
        let link_disks = self.disk_linker();
        let owned_spec = spec.clone();
        let to = disks.to_path_buf();
        host_io(move || link_disks(&owned_spec, &to)).await?;

        let shape = ShapeSpec::of(&self.shared, spec).await?;
        self.shared.shape(&shape, &disks, room).await?;
        Ok(())
    }
}
