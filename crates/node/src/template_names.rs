//! The rules for the names that templates and snapshots share. A sandbox can be made from either.

use dormouse_api::template::Aliased;
use dormouse_base::UserId;
use dormouse_templates::BUILT_IN;

use crate::{Error, Node, Result};

/// What one name means among snapshots and among templates, whose spellings may differ.
#[derive(Clone, Copy)]
pub struct SourceNames<'a> {
    pub snapshot: &'a str,
    /// A template, one `NAME:TAG` or an alias.
    pub template: &'a str,
}

/// Refuses a template's name for a new snapshot.
///
/// A new sandbox's source is looked up among snapshots first, so the template would be hidden.
pub async fn check_snapshot_name(node: &Node, owner: &UserId, name: &str) -> Result<()> {
    if node.library.check_template(owner, name).await.is_ok() {
        let message = format!("`{name}` is the name of a template");
        return Err(Error::Conflict(message));
    }
    Ok(())
}

/// Deletes the owner's snapshot if there is one, and otherwise their template.
pub async fn delete(node: &Node, owner: &UserId, names: SourceNames<'_>) -> Result<()> {
    let sandboxes = &node.sandboxes;
    match sandboxes.find_snapshot(owner, names.snapshot).await? {
        Some(snapshot) => sandboxes.delete_snapshot(&snapshot).await?,
        None => {
            node.builds.remove(owner, names.template).await?;
            sandboxes.sweep().await;
        }
    }
    Ok(())
}

/// Looks for `name` among built templates, then built-in ones, and then snapshots.
pub async fn resolve(node: &Node, user: &UserId, name: &str) -> Result<Aliased> {
    let template = node.library.real_name(user, name).await?;
    let has_tag = name.contains(':');
    if has_tag {
        node.library.check_template(user, name).await?;
    }

    let versions = node.library.versions(user).await?;
    let built = versions.iter().find(|version| version.name == template);
    let public = if let Some(version) = built {
        node.library.is_operator(&version.owner)
    } else if BUILT_IN.contains(&template.as_str()) {
        true
    } else if node.sandboxes.find_snapshot(user, name).await?.is_some() {
        false
    } else {
        return Err(dormouse_templates::Error::NoTemplate(name.into()).into());
    };
    Ok(Aliased { template, public })
}
