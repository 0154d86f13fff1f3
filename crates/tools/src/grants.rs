//! Finds, grants and revokes the rules that say which tools a caller may use.
//!
//! A chat follows its agent's rules, and a sandbox without a chat has rules of its own. What those
//! rules mean for one tool is decided in `permission`.

use std::sync::Arc;

use dormouse_api::tools::{ToolRules, Verdict};
use dormouse_base::{ChatId, SandboxId, UserId};
use dormouse_chat::{Agents, Chats, Conversations};
use dormouse_sandbox::Sandboxes;
use dormouse_store::Store;

use crate::error::Error;
use crate::permission::{END_USERS, Neighbour};
use crate::tool::{Role, ToolCaller};

pub struct Grants {
    store: Store,
    agents: Agents,
    chats: Chats,
    sandboxes: Arc<Sandboxes>,
}

impl Grants {
    pub fn new(store: Store, conversations: &Conversations, sandboxes: Arc<Sandboxes>) -> Self {
        Self {
            store,
            agents: conversations.agents.clone(),
            chats: conversations.chats.clone(),
            sandboxes,
        }
    }

    /// The rules that apply to the caller now.
    pub async fn rules(&self, caller: &ToolCaller) -> Result<ToolRules, Error> {
        match (&caller.chat, &caller.sandbox) {
            (Some(chat), _) => {
                let chat = self.chats.by_id(chat).await?;
                Ok(self.agents.tool_rules(&chat).await?)
            }
            (None, Some(sandbox)) => self.sandbox_rules(sandbox).await,
            (None, None) => Ok(ToolRules::new()),
        }
    }

    /// A sandbox's stored rules never change, and its forks copy them, so revocations are applied
    /// as the rules are read.
    async fn sandbox_rules(&self, id: &SandboxId) -> Result<ToolRules, Error> {
        let sandbox = self.sandboxes.get(id)?;
        let mut rules = sandbox.spec.tools.clone();
        let granted_at = sandbox.spec.tools_granted_at;
        for namespace in self.store.revoked_since(&sandbox.owner, granted_at).await? {
            revoke_rules(&mut rules, &namespace);
        }
        Ok(rules)
    }

    /// The other chats in the caller's sandbox, each with its rules.
    pub async fn neighbours(&self, caller: &ToolCaller) -> Result<Vec<Neighbour>, Error> {
        let (Some(own_chat), Some(sandbox)) = (&caller.chat, &caller.sandbox) else {
            return Ok(Vec::new());
        };
        let mut neighbours = Vec::new();
        for chat in self.chats.in_sandbox(sandbox).await? {
            if chat.id == *own_chat {
                continue;
            }
            let neighbour = Neighbour {
                role: Role::of_chat(&chat),
                rules: self.agents.tool_rules(&chat).await?,
                agent: chat.agent,
            };
            if !neighbours.contains(&neighbour) {
                neighbours.push(neighbour);
            }
        }
        Ok(neighbours)
    }

    /// Lets the chat's agent call what `pattern` matches without asking, from now on.
    pub async fn allow(&self, chat: &ChatId, pattern: &str) -> Result<(), Error> {
        Ok(self.agents.allow_tool(chat, pattern).await?)
    }

    /// Takes back all that the owner has granted in `namespace`, to agents, chats and sandboxes.
    pub async fn revoke(&self, owner: &UserId, namespace: &str) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let revoke = |rules: &mut ToolRules| revoke_rules(rules, namespace);
        self.agents
            .change_all_tool_rules(&mut tx, owner, revoke)
            .await?;
        tx.record_revocation(owner, namespace).await?;
        tx.commit().await?;
        tracing::info!(user = %owner, namespace, "permissions revoked");
        Ok(())
    }
}

/// Removes the rules that grant something in `namespace`. Restrictions stay, and so does `*`, which
/// names no connection.
fn revoke_rules(rules: &mut ToolRules, namespace: &str) {
    let names_it = |pattern: &str| {
        let scope = pattern
            .split_once('.')
            .map_or(pattern, |(scope, _action)| scope);
        scope.split_once(':').map_or(scope, |(_role, name)| name) == namespace
    };
    rules.retain(|pattern, verdict| !(names_it(pattern) && *verdict == Verdict::Allow));

    // End users answer their own approvals, so `ask` is a grant to them, unless it narrows an
    // `allow` of everything.
    let allows_everything = rules.get(&format!("{END_USERS}*")) == Some(&Verdict::Allow);
    let denies_namespace = rules.get(&format!("{END_USERS}{namespace}")) == Some(&Verdict::Deny);
    if denies_namespace || !allows_everything {
        rules.retain(|pattern, verdict| {
            !(names_it(pattern) && pattern.starts_with(END_USERS) && *verdict == Verdict::Ask)
        });
    }
}

#[cfg(test)]
mod tests {
    use Verdict::{Allow, Ask, Deny};

    use super::*;

    fn left_of(rules: &[(&str, Verdict)]) -> Vec<String> {
        let mut rules: ToolRules = rules
            .iter()
            .map(|(pattern, verdict)| (pattern.to_string(), *verdict))
            .collect();
        revoke_rules(&mut rules, "crm");
        rules.into_keys().collect()
    }

    #[test]
    fn every_grant_of_the_namespace_is_revoked() {
        let grants = [
            ("crm", Allow),
            ("crm.odd:name", Allow),
            ("main:crm.send", Allow),
            ("task:crm", Allow),
            ("user:crm.search", Allow),
            ("user:crm", Ask),
        ];
        assert_eq!(left_of(&grants), Vec::<String>::new());
    }

    #[test]
    fn only_grants_of_that_namespace_are_revoked() {
        let rules = [
            ("*", Allow),
            ("crm.pay", Deny),
            ("crm.send", Ask),
            ("crm2", Allow),
            ("web.crm", Allow),
        ];
        assert_eq!(
            left_of(&rules),
            ["*", "crm.pay", "crm.send", "crm2", "web.crm"]
        );
    }

    #[test]
    fn revoking_never_widens_what_end_users_may_do() {
        assert_eq!(
            left_of(&[("user:*", Allow), ("user:crm.send", Ask)]),
            ["user:*", "user:crm.send"]
        );
    }
}
