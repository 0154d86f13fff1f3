//! Decides which quota each user has. The sandboxes' ledger enforces it.

use dormouse_api::host::{self as api, Allowance};
use dormouse_sandbox::Quota;
use dormouse_store::User;

use crate::{Node, Result};

/// A user's own quota if they have one. Otherwise the operator has no limits, and everyone else
/// has the `usual` quota.
pub fn of(user: &User, usual: Quota) -> Quota {
    match own_quota(user) {
        Some(own) => own,
        None if user.operator => Quota::default(),
        None => usual,
    }
}

fn own_quota(user: &User) -> Option<Quota> {
    let json = user.quota.as_deref()?;
    // A quota that has been taken away is stored as `null`.
    serde_json::from_str::<Option<Quota>>(json).unwrap_or_default()
}

/// Gives a user a quota of their own, or with `None` the usual one again.
pub async fn set(node: &Node, user: &User, own: Option<api::Quota>) -> Result<()> {
    let own = own.map(|own| Quota {
        awake: own.awake,
        ram_mib: own.ram_mib,
        disk_mib: own.disk_mib,
    });
    let json = serde_json::json!(own).to_string();
    node.store.set_quota(&user.id, &json).await?;

    let updated = node.store.user(&user.id).await?;
    let quota = of(&updated, node.usual_quota);
    node.sandboxes.set_quota(&user.id, quota);
    tracing::info!(user = %user.id, quota = %json, "quota set");
    Ok(())
}

/// A user's limits, and how much of each they use.
pub async fn describe(node: &Node, user: &User) -> Result<Allowance> {
    let (limit, used) = node.sandboxes.quota(&user.id).await?;
    Ok(Allowance {
        limit: api::Quota {
            awake: limit.awake,
            ram_mib: limit.ram_mib,
            disk_mib: limit.disk_mib,
        },
        used: api::Quota {
            awake: Some(used.awake),
            ram_mib: Some(used.ram_mib),
            disk_mib: Some(used.disk_mib),
        },
    })
}
