//! What all builds share: the library, sandboxes, the gateway, and each user's caches.

use std::path::PathBuf;
use std::sync::Arc;

use dormouse_api::home::Home;
use dormouse_base::UserId;
use dormouse_gateway::Gateway;
use dormouse_oci::{Blobs, Limits, LocalFile};
use dormouse_sandbox::Sandboxes;

use crate::library::Library;

pub struct Environment {
    pub library: Arc<Library>,
    pub sandboxes: Arc<Sandboxes>,
    pub gateway: Arc<Gateway>,
    pub home: Home,
    pub limits: Limits,
}

impl Environment {
    /// The folder that has two caches for each user: one of layers, and one of uploads.
    pub fn blobs_folder(&self) -> PathBuf {
        self.home.cache.join("layers")
    }

    /// A user's cache of images' layers, and of the results of steps.
    pub fn layers(&self, owner: &UserId) -> Blobs {
        Blobs::new(self.blobs_folder().join(owner), self.limits_of(owner))
    }

    /// A user's cache of uploads. It is kept apart from the layers, so that a layer never takes the
    /// room of an upload that a build still needs.
    pub fn uploads(&self, owner: &UserId) -> Blobs {
        let folder = self.blobs_folder().join(format!("{owner}.uploads"));
        Blobs::new(folder, self.limits_of(owner))
    }

    /// Opens the file that a client on this machine has linked in place of an upload.
    pub fn lent_file(&self, owner: &UserId, hash: &str) -> Option<LocalFile> {
        let path = self.home.lent_file(hash)?;
        LocalFile::open(&path, &self.limits_of(owner))
    }

    /// The server's limits, lowered to the user's quota.
    fn limits_of(&self, owner: &UserId) -> Limits {
        let quota_mib = self.sandboxes.quota_of(owner).disk_mib;
        let quota = quota_mib.map_or(u64::MAX, |mib| mib.saturating_mul(1 << 20));
        Limits {
            size: self.limits.size.min(quota),
            ..self.limits
        }
    }
}
