//! Whose quota is what. Keeping to one is the sandboxes' business.

use dormouse_api::host::{self as api, Allowance};
use dormouse_sandbox::Quota;
use dormouse_store::User;

use crate::App;
use crate::error::Result;

pub fn of(user: &User, usual: Quota) -> Quota {
    let own = user
        .quota
        .as_deref()
        .and_then(|own| serde_json::from_str::<Option<Quota>>(own).ok()?);
    own.unwrap_or(if user.operator {
        Quota::default()
    } else {
        usual
    })
}

/// With `None` the user has the usual one again.
pub async fn set(app: &App, user: &User, own: Option<api::Quota>) -> Result<()> {
    let own = own.map(
        |api::Quota {
             awake,
             ram_mib,
             disk_mib,
         }| Quota {
            awake,
            ram_mib,
            disk_mib,
        },
    );
    app.store
        .set_quota(&user.id, &serde_json::json!(own).to_string())
        .await?;
    app.sandboxes.set_quota(
        &user.id,
        of(&app.store.user(&user.id).await?, app.usual_quota),
    );
    Ok(())
}

pub async fn describe(app: &App, user: &User) -> Result<Allowance> {
    let (
        Quota {
            awake,
            ram_mib,
            disk_mib,
        },
        used,
    ) = app.sandboxes.quota(&user.id).await?;
    let used = api::Quota {
        awake: Some(used.awake),
        ram_mib: Some(used.ram_mib),
        disk_mib: Some(used.disk_mib),
    };
    Ok(Allowance {
        limit: api::Quota {
            awake,
            ram_mib,
            disk_mib,
        },
        used,
    })
}
