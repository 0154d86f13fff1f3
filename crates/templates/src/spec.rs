//! What is stored of one template: its disks, and how its sandboxes start. No I/O.

use dormouse_base::BuildId;
use dormouse_sandbox::{ExtraDisk, Image, Sizes, Spec};
use serde::{Deserialize, Serialize};

use crate::model;

/// A template. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TemplateSpec {
    /// The digest of the root disk.
    pub digest: String,
    /// The size of the root disk and the weights together.
    pub bytes: u64,
    /// The user that commands run as, unless they name another.
    pub user: String,
    #[serde(default)]
    pub image: Image,
    /// The sizes that the template's sandboxes get, unless they ask for others.
    #[serde(default)]
    pub sizes: Sizes,
    /// The id of the build that has made the template. A built-in template has none.
    #[serde(default)]
    pub build: Option<BuildId>,
    /// Whether the build went on without something that it could not reach.
    #[serde(default, rename = "makeshift")]
    pub is_degraded: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
}

/// A model's files, on a disk of their own. A stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Weights {
    pub digest: String,
    pub bytes: u64,
}

impl TemplateSpec {
    pub(crate) fn weights_bytes(&self) -> u64 {
        self.weights.as_ref().map_or(0, |weights| weights.bytes)
    }

    pub(crate) fn root_bytes(&self) -> u64 {
        self.bytes - self.weights_bytes()
    }

    /// The digest and the size of each of the template's disks.
    pub(crate) fn disks(&self) -> Vec<(String, u64)> {
        let mut disks = Vec::new();
        if let Some(weights) = &self.weights {
            disks.push((weights.digest.clone(), weights.bytes));
        }
        disks.push((self.digest.clone(), self.root_bytes()));
        disks
    }

    /// Describes a sandbox of this template that may reach nothing and has no secret.
    pub fn machine(&self, name: &str, wanted: &Sizes, accelerated: bool) -> Spec {
        let sizes = Sizes {
            cpus: wanted.cpus.or(self.sizes.cpus),
            ram_mib: wanted.ram_mib.or(self.sizes.ram_mib),
            ..wanted.clone()
        };
        let weights_disk = self.weights.as_ref().map(|weights| ExtraDisk {
            digest: weights.digest.clone(),
            mount: model::MOUNT.into(),
        });
        Spec {
            image: self.image.clone(),
            extra_disks: Vec::from_iter(weights_disk),
            ..Spec::new(name, &self.digest, &self.user, &sizes, accelerated)
        }
    }
}
