//! The installed harnesses. They are the operator's, and every user may use them.

use std::io::Read;

use dormouse_image::squash;
use dormouse_store::{NamedRecord, Table};

use super::Library;
use crate::harnesses::{HarnessSpec, find_recipe};
use crate::{Error, Progress, folder};

pub type Harness = NamedRecord<HarnessSpec>;

impl Library {
    pub async fn harness(&self, name: &str) -> Result<Harness, Error> {
        let harness = self
            .store
            .get(Table::Harnesses, &self.operator, name)
            .await?;
        harness.ok_or_else(|| not_installed(name))
    }

    pub async fn harnesses(&self) -> Result<Vec<Harness>, Error> {
        Ok(self.store.list(Table::Harnesses, &self.operator).await?)
    }

    /// Installs one of the harnesses that dormouse has a recipe for.
    pub async fn install_harness(&self, name: &str, progress: Progress) -> Result<(), Error> {
        let recipe = find_recipe(name).ok_or_else(|| Error::NoRecipe(name.to_owned()))?;
        self.build_shared(Table::Harnesses, name, move |cache, disks| {
            recipe.install(cache, disks, &*progress)
        })
        .await
    }

    /// Makes a harness of the files in `tar`, which is read on a thread that may block.
    ///
    /// `spec` says how the harness is run. Its digest and size are filled in here.
    pub async fn add_harness(
        &self,
        name: &str,
        spec: HarnessSpec,
        tar: impl Read + Send + 'static,
    ) -> Result<(), Error> {
        self.build_shared(Table::Harnesses, name, move |_, disks| {
            let (digest, bytes) =
                disks.make(|disk| squash(disk, |pipe| folder::repack(tar, pipe)))?;
            Ok(HarnessSpec {
                digest,
                bytes,
                ..spec
            })
        })
        .await
    }

    pub async fn remove_harness(&self, name: &str) -> Result<(), Error> {
        let was_installed = self
            .store
            .remove(Table::Harnesses, &self.operator, name)
            .await?;
        self.sweep().await?;
        if !was_installed {
            return Err(not_installed(name));
        }
        Ok(())
    }
}

fn not_installed(name: &str) -> Error {
    let hint = match find_recipe(name) {
        Some(_) => format!("the operator can install it with `dormouse harness install {name}`"),
        None => "`dormouse harness ls` lists those that are".into(),
    };
    Error::NoHarness {
        name: name.to_owned(),
        hint,
    }
}
