//! What a template's build needs of sandboxes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::layout::{self, DISK};
use crate::shapes::About;
use crate::{Error, Sandbox, Sandboxes, Spec, blocking};

impl Sandboxes {
    /// A running throwaway whose template is the disk at `root`. It boots, since a snapshot would never be used again.
    pub async fn create_for_layer(
        &self,
        owner: &str,
        spec: Spec,
        root: PathBuf,
    ) -> Result<Arc<Sandbox>, Error> {
        let is_vm = self.shared.platform.driver().is_vm();
        let fill = move |spec: &Spec, to: &Path| {
            layout::link_disks(spec, to, |_, _| root.clone())?;
            dormouse_image::blank_disk(&to.join(DISK), spec.disk_mib << 20)
                .map_err(std::io::Error::other)?;
            if is_vm {
                Ok(())
            } else {
                layout::mark_native(to)
            }
        };
        self.create_awake_with(
            owner,
            None,
            Spec {
                throwaway: true,
                for_layer: true,
                ..spec
            },
            fill,
        )
        .await
    }

    /// Boots it, runs its start command and takes the snapshot that its sandboxes will start from. That may
    /// take `room` bytes at most.
    pub async fn prepare(&self, spec: &Spec, room: Option<u64>) -> Result<(), Error> {
        self.check(spec)?;
        let _place = self.shared.make_room(spec.ram_mib).await?;
        let (folder, link) = (self.scratch()?, self.link_disks());
        let (linked, to) = (spec.clone(), folder.to_path_buf());
        blocking(move || link(&linked, &to)).await?;
        self.shared
            .shape(&About::of(&self.shared, spec).await?, &folder, room)
            .await
            .map(drop)
    }

    /// Refuses to let the owner take `bytes` more of the host's disk.
    pub async fn check_room(&self, owner: &str, bytes: u64) -> Result<(), Error> {
        self.shared.capacity.check_disk(0)?;
        self.shared.check_disk_quota(owner, bytes).await
    }
}
