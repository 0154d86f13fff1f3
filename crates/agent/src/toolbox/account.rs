//! The `account` namespace.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_tools::{Caller, Effect, Failure, Input, Namespace, Output, Role, Tool};
use serde_json::json;

use super::Toolbox;

pub struct Account(pub Arc<Toolbox>);

#[async_trait]
impl Namespace for Account {
    fn name(&self) -> &'static str {
        "account"
    }

    fn tools(&self, _: &Caller) -> Vec<Tool> {
        vec![
            Tool::new(
                "show",
                Effect::Read,
                "Show who you work for, and your role.",
            ),
            Tool {
                personal: true,
                ..Tool::new(
                    "usage",
                    Effect::Read,
                    "Show the owner's limits on sandboxes, and how much of them is used.",
                )
            },
        ]
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &str,
        action: &str,
        _: &Input,
    ) -> Result<Output, Failure> {
        let Caller {
            owner,
            end_user,
            role,
            sandbox,
            chat,
            agent,
            memory,
        } = caller;
        if action == "usage" {
            let (limit, used) = self.0.context.sandboxes.quota(owner).await?;
            return Ok(Output::json(
                json!({"limit": limit, "used": {"awake": used.awake, "ram_mib": used.ram_mib, "disk_mib": used.disk_mib}}),
            ));
        }
        let user = match end_user {
            None if *role != Role::Sandbox => Some(self.0.context.store.user(owner).await?.name),
            other => other.clone().map(String::from),
        };
        Ok(Output::json(
            json!({"user": user, "role": role, "agent": agent, "chat": chat, "sandbox": sandbox, "has_memory": memory.is_some()}),
        ))
    }
}
