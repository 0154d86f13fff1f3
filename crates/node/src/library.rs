//! Changes the library: the operator's built-in templates and harnesses, and each user's skills.

use std::io::Read;
use std::ops::RangeInclusive;
use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_chat::HarnessName;
use dormouse_sandbox::Sizes;
use dormouse_templates::{Harness, HarnessSpec, Progress, Skill};

use crate::{Error, Node, Result};

/// The part of a template's progress that fetching the kernel stands for.
const KERNEL_SHARE: f32 = 0.1;
const HARNESS_TIMEOUT_SECONDS: RangeInclusive<u64> = 1..=3600;

/// A built-in template that may be built. Only [`TemplateBuild::check`] makes one.
pub struct TemplateBuild {
    operator: UserId,
    name: String,
    fresh: bool,
}

impl TemplateBuild {
    /// Checks that `name` is built in, and that no snapshot of the operator's has taken the name.
    ///
    /// With `fresh`, the build uses today's packages in place of the cache's copy.
    pub async fn check(node: &Node, operator: UserId, name: String, fresh: bool) -> Result<Self> {
        if !dormouse_templates::BUILT_IN.contains(&name.as_str()) {
            return Err(dormouse_templates::Error::NotBuiltIn(name).into());
        }
        let is_built = node.library.find(&operator, &name).await?.is_some();
        if !is_built
            && node
                .sandboxes
                .find_snapshot(&operator, &name)
                .await?
                .is_some()
        {
            let message = format!("`{name}` is a snapshot of your own; remove it first");
            return Err(Error::Conflict(message));
        }
        Ok(Self {
            operator,
            name,
            fresh,
        })
    }

    /// Fetches the kernel, builds the template, and runs its start command if it has one.
    pub async fn run(self, node: Arc<Node>, progress: Progress) -> Result<()> {
        progress(0.0, "fetching the kernel");
        node.platform.prepare().await?;

        let build_progress = after_kernel(progress.clone());
        node.library
            .build_template(&self.name, self.fresh, build_progress)
            .await?;
        node.sandboxes.sweep().await;

        let template = node.library.template(&self.operator, &self.name).await?;
        let machine = template.machine(&Sizes::default(), node.sandboxes.accelerated());
        if machine.image.start.is_some() {
            progress(1.0, "running its start command");
            node.sandboxes.prepare(&machine, None).await?;
        }
        Ok(())
    }
}

/// Scales a build's progress into the part of the whole that follows the kernel's.
fn after_kernel(progress: Progress) -> Progress {
    Arc::new(move |fraction: f32, step: &str| {
        progress(KERNEL_SHARE + fraction * (1.0 - KERNEL_SHARE), step);
    })
}

/// A harness that dormouse has a recipe for. Only [`HarnessInstall::check`] makes one.
pub struct HarnessInstall {
    name: String,
}

impl HarnessInstall {
    /// Checks that there is a recipe for `name`.
    pub fn check(name: String) -> Result<Self> {
        if !dormouse_templates::installable().contains(&name.as_str()) {
            return Err(dormouse_templates::Error::NoRecipe(name).into());
        }
        Ok(Self { name })
    }

    /// Installs the harness from its makers' package.
    pub async fn run(self, node: Arc<Node>, progress: Progress) -> Result<()> {
        node.library.install_harness(&self.name, progress).await?;
        Ok(())
    }
}

/// Adds or replaces a harness, whose files are the one folder in `tar`.
pub async fn add_harness(
    node: &Node,
    name: &str,
    spec: HarnessSpec,
    tar: impl Read + Send + 'static,
) -> Result<Harness> {
    dormouse_base::check_name(name)?;
    let is_reserved = !matches!(HarnessName::from(name.to_owned()), HarnessName::Acp(_));
    if is_reserved {
        return Err(Error::invalid(format!("the name `{name}` is reserved")));
    }
    if spec.command.is_empty() || !HARNESS_TIMEOUT_SECONDS.contains(&spec.timeout_seconds) {
        return Err(Error::invalid(
            "a harness needs a command, and a time limit of from a second to an hour",
        ));
    }

    node.library.add_harness(name, spec, tar).await?;
    tracing::info!(harness = name, "harness added");
    Ok(node.library.harness(name).await?)
}

/// Removes a harness. Chats that use it keep their copy.
pub async fn remove_harness(node: &Node, name: &str) -> Result<()> {
    node.library.remove_harness(name).await?;
    node.sandboxes.sweep().await;
    tracing::info!(harness = name, "harness removed");
    Ok(())
}

/// Adds or replaces a user's skill, within their disk quota.
pub async fn add_skill(node: &Node, owner: &UserId, tar: Vec<u8>) -> Result<Skill> {
    // A skill is kept as an archive, and once more on the disk of skills.
    let bytes_needed = 2 * tar.len() as u64;
    let _room = node.sandboxes.reserve_storage(owner, bytes_needed).await?;

    let skill = node.library.add_skill(owner, tar).await?;
    Ok(skill)
}
