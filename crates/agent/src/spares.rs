//! Keeps a sandbox ready for each agent's next chat, asleep, with the harness started and an empty session open.

use std::sync::Arc;

use dormouse_sandbox::{Order, Sandbox, Spec};
use dormouse_templates::HarnessSpec;

use crate::turn::Cursor;
use crate::{AgentSpec, Chat, Chats, Error, acp};

/// `None` for an agent that gets no spares.
fn order(
    owner: &str,
    name: &str,
    agent: &AgentSpec,
    harness: Option<&HarnessSpec>,
    spec: &Spec,
) -> Option<Order> {
    let harness = harness.filter(|harness| harness.may_start_ahead())?;
    // Each end user would need a spare of their own, since those credentials are in the environment.
    if agent.memory_credentials {
        return None;
    }
    let work = serde_json::json!([harness, agent.model, agent.approve]).to_string();
    Some(Order {
        owner: owner.into(),
        purpose: name.into(),
        spec: spec.clone(),
        work,
    })
}

impl Chats {
    /// A new chat's sandbox, and the cursor that goes with it.
    pub(crate) async fn new_sandbox(
        &self,
        chat: &mut Chat,
    ) -> Result<(Arc<Sandbox>, Cursor), Error> {
        let spec = self.recipe(chat).await?;
        let mut cursor = Cursor::default();
        if let Some(order) = order(
            &chat.owner,
            &chat.agent,
            &chat.spec.agent,
            chat.spec.harness.as_ref(),
            &spec,
        ) && let Some((sandbox, process)) = self.sandboxes.create_from_spare(&order).await?
        {
            cursor.process = Some(process);
            return Ok((sandbox, cursor));
        }
        Ok((
            self.sandboxes.create(&chat.owner, None, spec).await?,
            cursor,
        ))
    }

    /// Makes the agent's spares in the background, if it lacks any. Without one a chat starts its harness itself.
    pub(crate) fn restock(self: &Arc<Self>, owner: &str, agent: &str) {
        let (chats, owner, agent) = (self.clone(), owner.to_owned(), agent.to_owned());
        tokio::spawn(async move {
            let mut made = chats.stock(&owner, &agent).await;
            // The agent or its key may have changed while the spare was being made, or have been deleted.
            if matches!(made, Ok(true)) {
                made = chats.stock(&owner, &agent).await;
            }
            match made {
                Ok(_) => {}
                Err(Error::NoAgent(_)) => chats.sandboxes.remove_spares(&owner, &agent),
                Err(error) => tracing::info!(agent, "no spare sandbox was made: {}", error.chain()),
            }
        });
    }

    /// Restocks during a turn, which may be long, once its sandbox no longer needs the CPU.
    pub(crate) fn restock_beside(self: &Arc<Self>, chat: &Chat, sandbox: Arc<Sandbox>) {
        if chat.spec.checkout.is_some() {
            return;
        }
        let (chats, owner, agent) = (self.clone(), chat.owner.clone(), chat.agent.clone());
        tokio::spawn(async move {
            sandbox.wait_until_quiet().await;
            chats.restock(&owner, &agent);
        });
    }

    /// Replaces the spares that no longer fit: one user's after a new secret, or everyone's after an upgrade.
    pub fn renew_spares(self: &Arc<Self>, user: Option<&str>) {
        for (owner, agent) in self.sandboxes.purposes_of_spares() {
            if user.is_none_or(|user| user == owner) {
                self.restock(&owner, &agent);
            }
        }
    }

    /// Returns whether a spare was made.
    async fn stock(&self, owner: &str, name: &str) -> Result<bool, Error> {
        let agent = self.agent(owner, name).await?.spec;
        let Some(harness) = self.harness_of(&agent).await? else {
            return Ok(false);
        };
        // A template is built only for someone who is waiting, and can be shown how far it is.
        if self.library.find(owner, &agent.template).await?.is_none() {
            return Ok(false);
        }
        let (spec, _skills) = self.sandbox_for(owner, &agent, Some(&harness)).await?;
        let Some(order) = order(owner, name, &agent, Some(&harness), &spec) else {
            return Ok(false);
        };
        // With no key, the user signs in inside the sandbox, and so before the harness starts.
        if harness.api.is_some() && self.sandboxes.secrets_of(owner, &spec).await?.is_empty() {
            return Ok(false);
        }
        self.sandboxes
            .stock_spares(&order, |lease| acp::start_ahead(lease, &agent, &harness))
            .await
    }
}
