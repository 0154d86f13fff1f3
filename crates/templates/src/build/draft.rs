//! A template in the making: its files and its settings, which each step changes. No I/O.

use dormouse_dockerfile::Variables;
use dormouse_oci::Image;

use super::accounts;
use super::shell::{DEFAULT_PATH, absolute};
use crate::spec::Weights;

#[derive(Clone, Default)]
pub struct Draft {
    pub image: Image,
    /// How the template that this draft began as starts its sandboxes.
    pub inherited: dormouse_sandbox::Image,
    pub weights: Option<Weights>,
    /// Whether the Dockerfile has set `CMD` or `ENTRYPOINT`, as opposed to its base image.
    pub has_own_command: bool,
}

impl Draft {
    pub fn new(image: Image) -> Self {
        Self {
            image,
            ..Self::default()
        }
    }

    /// The user that steps run as.
    pub fn user(&self) -> &str {
        match self.image.config.user.as_deref() {
            None | Some("") => "root",
            Some(user) => user,
        }
    }

    /// The home of the user that steps run as, if the image has that user.
    pub fn home(&self) -> Option<String> {
        let account = accounts::find(&self.image.tree, self.user())?;
        Some(account.home)
    }

    pub fn workdir(&self) -> Option<&str> {
        let folder = self.image.config.working_dir.as_deref();
        folder.filter(|folder| !folder.is_empty())
    }

    /// The image's variables, with a `PATH` if it sets none.
    pub fn variables(&self) -> Variables {
        let mut variables = self.image.config.variables();
        variables
            .entry("PATH".into())
            .or_insert_with(|| DEFAULT_PATH.into());
        variables
    }

    /// The `ENTRYPOINT` and the `CMD` together. This is empty unless the Dockerfile has set one.
    pub fn own_command(&self) -> Vec<String> {
        if !self.has_own_command {
            return Vec::new();
        }
        let config = &self.image.config;
        config
            .entrypoint
            .iter()
            .chain(&config.cmd)
            .flatten()
            .cloned()
            .collect()
    }

    /// Makes `path`, relative to `from`, the working folder. It is created if it is missing.
    pub fn set_workdir(&mut self, path: &str, from: &str) -> anyhow::Result<()> {
        let path = absolute(path, from);
        let owner = accounts::find(&self.image.tree, self.user()).map(|account| account.ids);
        self.image
            .tree
            .make_folder(path.as_bytes(), owner.unwrap_or(accounts::ROOT))?;
        self.image
            .record_change(&format!("folder {path:?} {owner:?}"));

        let folder = if path == "/" {
            "/"
        } else {
            path.trim_end_matches('/')
        };
        self.image.config.working_dir = Some(folder.into());
        Ok(())
    }
}
