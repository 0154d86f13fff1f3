//! Creates and retires the sandbox in which a local MCP server runs.

use std::sync::Arc;

use dormouse_api::tools::NewConnection;
use dormouse_base::{SandboxId, UserId, tail};
use dormouse_sandbox::{Policy, Rule, Sandbox, Sizes, SleepOptions};
use dormouse_secrets::Secrets;
use dormouse_templates::BASE;

use super::Connections;
use crate::error::Error;

/// The label by which a sandbox names the connection whose server it runs.
const LABEL: &str = "connection";

impl Connections {
    pub(super) async fn create_sandbox(
        &self,
        owner: &UserId,
        name: &str,
        new: &NewConnection,
        allow: Vec<Rule>,
    ) -> Result<SandboxId, Error> {
        let secrets = Secrets::new(self.store.clone());
        secrets.check_exist(owner, &new.secrets).await?;

        let template_name = new.template.as_deref().unwrap_or(BASE);
        let template = self.library.template(owner, template_name).await?;
        let mut spec = template.machine(&Sizes::default(), self.sandboxes.accelerated());
        spec.policy = Policy {
            allow,
            allow_secret_hosts: true,
            ..Policy::default()
        };
        spec.secrets = new.secrets.clone();
        spec.env = new.env.clone();
        spec.labels = [(LABEL.to_owned(), name.to_owned())].into();

        // The name is only a convenience, so the sandbox goes without one if it is taken.
        let wanted_name = format!("tool-{name}");
        let is_taken = self.sandboxes.find(owner, &wanted_name).is_ok();
        let sandbox_name = if is_taken { None } else { Some(wanted_name) };

        let sandbox = self.sandboxes.create(owner, sandbox_name, spec).await?;
        Ok(sandbox.id.clone())
    }

    /// Takes a server's sandbox out of use without losing its files. Returns a notice that says
    /// where they are.
    pub(super) async fn retire_sandbox(
        &self,
        name: &str,
        sandbox: &Arc<Sandbox>,
    ) -> Result<Option<String>, Error> {
        // A sandbox gets its disk when it first runs.
        if sandbox.disk_used() == 0 {
            sandbox.delete().await?;
            return Ok(None);
        }

        let id = &sandbox.id;
        // The whole id would make the name too long.
        let snapshot = format!("tool-{name}-{}", tail(id, 8));
        let place = match self.snapshot_disk(sandbox, &snapshot).await {
            Ok(()) => {
                sandbox.delete().await?;
                format!("the snapshot `{snapshot}`")
            }
            // A connection can be removed even when there is no room for a copy.
            Err(error) => {
                tracing::warn!(sandbox = %id, %error, "cannot snapshot a local server's sandbox");
                format!("the sandbox `{id}`")
            }
        };
        Ok(Some(format!("the old server's files are kept in {place}")))
    }

    async fn snapshot_disk(&self, sandbox: &Arc<Sandbox>, name: &str) -> Result<(), Error> {
        // A forced cold sleep ends the server, so that it writes nothing after the copy.
        let options = SleepOptions {
            force: true,
            cold: true,
        };
        sandbox.sleep(options).await?;
        self.sandboxes
            .snapshot(sandbox, Some(name.to_owned()), false)
            .await?;
        Ok(())
    }
}
