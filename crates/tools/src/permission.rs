//! Decides whether a caller may use a tool, and whether the owner must be asked first. Pure.
//!
//! Help and the host's own check of a call both come from [`ToolWithPermission::new`], so they
//! cannot disagree.

use dormouse_api::tools::{ToolRules, Verdict};

use crate::tool::{ASYNC, Effect, Role, Tool, ToolCaller};

/// The prefix of the rules that apply to end users.
pub(crate) const END_USERS: &str = "user:";

/// How a tool stands with one caller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Permission {
    /// The caller may call it, after the owner's approval if `asks` is set.
    Executable { asks: bool },
    /// Only an agent in this other role may call it.
    Delegated(Role),
    /// The caller may not call it, for this reason.
    Unavailable(&'static str),
}

impl Permission {
    /// The permission's name in help and in the API.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Executable { .. } => "executable",
            Self::Delegated(_) => "delegated",
            Self::Unavailable(_) => "unavailable",
        }
    }

    /// Whether the tool may be called, but only after an approval.
    pub fn asks(&self) -> bool {
        matches!(self, Self::Executable { asks: true })
    }
}

/// A tool, and how it stands with one caller.
#[derive(Debug, Clone)]
pub struct ToolWithPermission {
    pub namespace: String,
    pub tool: Tool,
    pub permission: Permission,
}

/// Another chat in the caller's sandbox.
///
/// Either chat's processes can pass for the other's, so each is held to the other's rules too.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Neighbour {
    pub agent: String,
    pub role: Role,
    pub rules: ToolRules,
}

/// Whether a caller may use a tool that acts through the owner's own accounts.
#[derive(Clone, Copy)]
enum AccountAccess {
    /// The tool uses no such account, or the caller is the owner or one of the owner's own chats.
    NotRestricted,
    /// A rule names the tool for this kind of caller.
    ByRule(Verdict),
    NoRule,
}

impl ToolWithPermission {
    /// Judges a tool by the caller's own rules.
    pub(crate) fn new(namespace: &str, tool: Tool, caller: &ToolCaller, rules: &ToolRules) -> Self {
        let mut listed = Self {
            namespace: namespace.to_owned(),
            tool,
            permission: Permission::Executable { asks: false },
        };
        listed.permission = listed.permission_with(caller, rules);
        listed
    }

    pub fn path(&self) -> String {
        format!("{}.{}", self.namespace, self.tool.action)
    }

    /// The reason why the tool may not be called, if it may not.
    pub fn refusal(&self) -> Option<&'static str> {
        match self.permission {
            Permission::Executable { .. } => None,
            Permission::Delegated(Role::Main) => {
                Some("only the main agent may call it; ask it with `tools agent_message send`")
            }
            Permission::Delegated(_) => {
                Some("only a task agent may call it; start one with `tools agent_message start`")
            }
            Permission::Unavailable(reason) => Some(reason),
        }
    }

    /// What the rules, or else the tool's effect, say for a role. `None` if it is not for that
    /// role.
    pub fn verdict(&self, role: Role, rules: &ToolRules) -> Option<Verdict> {
        if self.tool.only.is_some_and(|only| only != role) {
            return None;
        }
        // A rule that names the role beats any rule that does not.
        let rule = self
            .narrowest_rule(&format!("{}:", role.name()), rules)
            .or_else(|| self.narrowest_rule("", rules));
        let default = match self.tool.effect {
            Effect::Read | Effect::Write => Verdict::Allow,
            _ => Verdict::Ask,
        };
        Some(rule.unwrap_or(default))
    }

    /// Finds the rule with this prefix that names the action, or else the namespace, or else `*`.
    fn narrowest_rule(&self, prefix: &str, rules: &ToolRules) -> Option<Verdict> {
        let scopes = [&self.path(), &self.namespace, "*"];
        scopes
            .iter()
            .find_map(|scope| rules.get(&format!("{prefix}{scope}")).copied())
    }

    fn permission_with(&self, caller: &ToolCaller, rules: &ToolRules) -> Permission {
        if let Some(lacks) = self.tool.lacks {
            return Permission::Unavailable(lacks);
        }
        // These tools only look at the caller's own earlier calls.
        if self.namespace == ASYNC {
            return Permission::Executable { asks: false };
        }

        let access = self.account_access(caller, rules);
        match (self.verdict_for(caller.role, access, rules), caller.role) {
            (Verdict::Allow, _) | (Verdict::Ask, Role::Owner) => {
                Permission::Executable { asks: false }
            }
            (Verdict::Ask, Role::Main | Role::Task) => Permission::Executable { asks: true },
            (Verdict::Ask, Role::Sandbox) => Permission::Unavailable(
                "it needs an approval, and this sandbox has no chat to ask in",
            ),
            (Verdict::Deny, role) => self.permission_when_denied(role, access, rules),
        }
    }

    /// The owner's rules for their own chats must never open their accounts to an end user.
    fn account_access(&self, caller: &ToolCaller, rules: &ToolRules) -> AccountAccess {
        if !self.tool.uses_owner_accounts {
            return AccountAccess::NotRestricted;
        }
        let rule = if caller.role == Role::Sandbox {
            self.narrowest_rule("", rules)
        } else if caller.end_user.is_some() {
            self.narrowest_rule(END_USERS, rules)
        } else {
            return AccountAccess::NotRestricted;
        };
        match rule {
            Some(verdict) => AccountAccess::ByRule(verdict),
            None => AccountAccess::NoRule,
        }
    }

    fn verdict_for(&self, role: Role, access: AccountAccess, rules: &ToolRules) -> Verdict {
        let usual = self.verdict(role, rules).unwrap_or(Verdict::Deny);
        if usual == Verdict::Deny {
            return Verdict::Deny;
        }
        match access {
            AccountAccess::NotRestricted => usual,
            AccountAccess::ByRule(verdict) => verdict,
            AccountAccess::NoRule => Verdict::Deny,
        }
    }

    /// Says who else may call a tool that `role` may not, or else why nobody may.
    fn permission_when_denied(
        &self,
        role: Role,
        access: AccountAccess,
        rules: &ToolRules,
    ) -> Permission {
        let other_role = match role {
            Role::Main => Some(Role::Task),
            Role::Task => Some(Role::Main),
            Role::Sandbox | Role::Owner => None,
        };
        if let Some(other_role) = other_role
            && self.verdict_for(other_role, access, rules) != Verdict::Deny
        {
            return Permission::Delegated(other_role);
        }
        match access {
            AccountAccess::NoRule => Permission::Unavailable(
                "it uses the owner's accounts, and no rule of theirs gives it to you",
            ),
            _ => Permission::Unavailable("the owner has denied it"),
        }
    }

    /// Lowers the tool's permission to the strictest that it has with any of the neighbours.
    pub(crate) fn limited_by(mut self, caller: &ToolCaller, neighbours: &[Neighbour]) -> Self {
        for neighbour in neighbours {
            let Permission::Executable { asks } = self.permission else {
                break;
            };
            // A task agent can still report from a sandbox that a main agent has moved into.
            let role = match self.tool.only {
                Some(Role::Task) => Role::Task,
                _ => neighbour.role,
            };
            let as_neighbour = ToolCaller {
                role,
                ..caller.clone()
            };
            let is_other_agent = caller.agent.as_ref() != Some(&neighbour.agent);
            let could_borrow_grants = self.tool.uses_agents_grants && is_other_agent;

            self.permission = match self.permission_with(&as_neighbour, &neighbour.rules) {
                Permission::Executable {
                    asks: neighbour_asks,
                } => Permission::Executable {
                    asks: asks || neighbour_asks || could_borrow_grants,
                },
                Permission::Delegated(_) | Permission::Unavailable(_) => {
                    Permission::Unavailable("another chat that shares this sandbox may not call it")
                }
            };
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use Verdict::{Allow, Ask, Deny};

    use super::*;

    const FREE: Permission = Permission::Executable { asks: false };
    const ASKS: Permission = Permission::Executable { asks: true };
    const RISKY_EFFECTS: [Effect; 4] = [Effect::Send, Effect::Pay, Effect::Delete, Effect::Unknown];

    fn caller(role: Role) -> ToolCaller {
        ToolCaller {
            owner: "u".into(),
            end_user: None,
            role,
            sandbox: None,
            chat: None,
            agent: Some("me".into()),
            memory: None,
        }
    }

    fn end_user(role: Role) -> ToolCaller {
        ToolCaller {
            end_user: Some("customer".into()),
            ..caller(role)
        }
    }

    fn rules_of(rules: &[(&str, Verdict)]) -> ToolRules {
        rules
            .iter()
            .map(|(pattern, verdict)| (pattern.to_string(), *verdict))
            .collect()
    }

    /// The permission of `mail.act`, which uses the owner's accounts.
    fn permission(caller: ToolCaller, effect: Effect, rules: &[(&str, Verdict)]) -> Permission {
        let mut tool = Tool::new("act", effect, "");
        tool.uses_owner_accounts = true;
        ToolWithPermission::new("mail", tool, &caller, &rules_of(rules)).permission
    }

    fn reading(caller: ToolCaller, rules: &[(&str, Verdict)]) -> Permission {
        permission(caller, Effect::Read, rules)
    }

    /// The permission of a tool that the main agent `me` may call freely, beside a neighbour that
    /// has one verdict for everything.
    fn beside(tool: Tool, agent: &str, role: Role, verdict: Verdict) -> Permission {
        let neighbour = Neighbour {
            agent: agent.into(),
            role,
            rules: rules_of(&[("*", verdict)]),
        };
        let caller = caller(Role::Main);
        let listed = ToolWithPermission::new("mail", tool, &caller, &rules_of(&[("*", Allow)]));
        listed.limited_by(&caller, &[neighbour]).permission
    }

    fn send() -> Tool {
        Tool::new("send", Effect::Send, "")
    }

    #[track_caller]
    fn assert_unavailable(permission: Permission) {
        assert!(
            matches!(permission, Permission::Unavailable(_)),
            "{permission:?}"
        );
    }

    #[test]
    fn reading_needs_no_approval() {
        assert_eq!(reading(caller(Role::Main), &[]), FREE);
    }

    #[test]
    fn an_agent_asks_before_a_risky_effect() {
        for effect in RISKY_EFFECTS {
            assert_eq!(permission(caller(Role::Task), effect, &[]), ASKS);
        }
    }

    #[test]
    fn the_owner_is_never_asked() {
        for effect in RISKY_EFFECTS {
            assert_eq!(permission(caller(Role::Owner), effect, &[]), FREE);
        }
    }

    #[test]
    fn a_denied_tool_is_unavailable() {
        assert_unavailable(reading(caller(Role::Main), &[("mail", Deny)]));
    }

    #[test]
    fn the_narrowest_rule_wins() {
        let rules = [("*", Deny), ("mail", Ask), ("mail.act", Allow)];
        assert_eq!(permission(caller(Role::Main), Effect::Send, &rules), FREE);
    }

    #[test]
    fn a_rule_for_the_role_beats_a_narrower_one() {
        let rules = [("task:*", Deny), ("mail.act", Allow)];
        let found = reading(caller(Role::Task), &rules);
        assert_eq!(found, Permission::Delegated(Role::Main));
    }

    #[test]
    fn a_sandbox_uses_the_owners_accounts_only_by_a_rule() {
        assert_unavailable(reading(caller(Role::Sandbox), &[]));
        assert_eq!(reading(caller(Role::Sandbox), &[("mail", Allow)]), FREE);
    }

    #[test]
    fn a_sandbox_without_a_chat_cannot_ask() {
        assert_unavailable(reading(caller(Role::Sandbox), &[("mail", Ask)]));
    }

    #[test]
    fn an_end_user_uses_the_owners_accounts_only_by_a_rule_for_end_users() {
        let for_the_owner = [("*", Allow), ("main:mail.act", Allow)];
        assert_unavailable(reading(end_user(Role::Main), &for_the_owner));
        assert_unavailable(reading(end_user(Role::Owner), &[]));
        assert_eq!(reading(end_user(Role::Main), &[("user:mail", Ask)]), ASKS);
    }

    #[test]
    fn a_rule_for_end_users_does_not_lift_a_denial() {
        let rules = [("user:mail", Allow), ("mail", Deny)];
        assert_unavailable(reading(end_user(Role::Main), &rules));
    }

    #[test]
    fn the_strictest_chat_of_a_sandbox_decides() {
        assert_eq!(beside(send(), "other", Role::Main, Allow), FREE);
        assert_eq!(beside(send(), "other", Role::Main, Ask), ASKS);
        assert_unavailable(beside(send(), "other", Role::Main, Deny));
    }

    #[test]
    fn a_tool_for_main_agents_is_unavailable_beside_a_task_agent() {
        let tool = send().only_for(Role::Main);
        assert_unavailable(beside(tool, "me", Role::Task, Allow));
    }

    #[test]
    fn using_an_agents_grants_asks_beside_another_agent() {
        let tool = send().using_agents_grants();
        assert_eq!(beside(tool.clone(), "me", Role::Main, Allow), FREE);
        assert_eq!(beside(tool, "other", Role::Main, Allow), ASKS);
    }
}
