//! Decides whether a caller may use a tool, and whether the owner must be asked first. Pure.
//!
//! Help and the host's own check of a call both come from [`Listed::new`], so they cannot disagree.

use dormouse_api::tools::{ToolRules, Verdict};

use crate::tool::{ASYNC, Caller, Effect, Role, Tool};

/// The prefix of the rules that apply to end users.
pub(crate) const END_USERS: &str = "user:";

/// How a tool stands with one caller.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    /// The caller may call it, after the owner's approval if `asks` is set.
    Executable { asks: bool },
    /// Only an agent in this other role may call it.
    Delegated(Role),
    /// The caller may not call it, for this reason.
    Unavailable(&'static str),
}

/// A tool, and how it stands with one caller.
#[derive(Debug, Clone)]
pub struct Listed {
    pub namespace: String,
    pub tool: Tool,
    pub standing: Standing,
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

impl Listed {
    /// Judges a tool by the caller's own rules.
    pub(crate) fn new(namespace: &str, tool: Tool, caller: &Caller, rules: &ToolRules) -> Self {
        let mut listed = Self {
            namespace: namespace.to_owned(),
            tool,
            standing: Standing::Executable { asks: false },
        };
        listed.standing = listed.standing_with(caller, rules);
        listed
    }

    pub fn path(&self) -> String {
        format!("{}.{}", self.namespace, self.tool.action)
    }

    /// The reason why the tool may not be called, if it may not.
    pub fn refusal(&self) -> Option<&'static str> {
        match self.standing {
            Standing::Executable { .. } => None,
            Standing::Delegated(Role::Main) => {
                Some("only the main agent may call it; ask it with `tools agent_message send`")
            }
            Standing::Delegated(_) => {
                Some("only a task agent may call it; start one with `tools agent_message start`")
            }
            Standing::Unavailable(reason) => Some(reason),
        }
    }

    /// What the rules, or else the tool's effect, say for a role. `None` if it is not for that role.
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

    /// Of the rules with this prefix: the one for the action, or else the namespace, or else `*`.
    fn narrowest_rule(&self, prefix: &str, rules: &ToolRules) -> Option<Verdict> {
        let scopes = [&self.path(), &self.namespace, "*"];
        scopes
            .iter()
            .find_map(|scope| rules.get(&format!("{prefix}{scope}")).copied())
    }

    fn standing_with(&self, caller: &Caller, rules: &ToolRules) -> Standing {
        if let Some(lacks) = self.tool.lacks {
            return Standing::Unavailable(lacks);
        }
        // These tools only look at the caller's own earlier calls.
        if self.namespace == ASYNC {
            return Standing::Executable { asks: false };
        }

        let access = self.account_access(caller, rules);
        match (self.verdict_for(caller.role, access, rules), caller.role) {
            (Verdict::Allow, _) | (Verdict::Ask, Role::Owner) => {
                Standing::Executable { asks: false }
            }
            (Verdict::Ask, Role::Main | Role::Task) => Standing::Executable { asks: true },
            (Verdict::Ask, Role::Sandbox) => Standing::Unavailable(
                "it needs an approval, and this sandbox has no chat to ask in",
            ),
            (Verdict::Deny, role) => self.standing_when_denied(role, access, rules),
        }
    }

    /// The owner's rules for their own chats must never open their accounts to an end user.
    fn account_access(&self, caller: &Caller, rules: &ToolRules) -> AccountAccess {
        if !self.tool.personal {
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
    fn standing_when_denied(
        &self,
        role: Role,
        access: AccountAccess,
        rules: &ToolRules,
    ) -> Standing {
        let other_role = match role {
            Role::Main => Some(Role::Task),
            Role::Task => Some(Role::Main),
            Role::Sandbox | Role::Owner => None,
        };
        if let Some(other_role) = other_role
            && self.verdict_for(other_role, access, rules) != Verdict::Deny
        {
            return Standing::Delegated(other_role);
        }
        match access {
            AccountAccess::NoRule => Standing::Unavailable(
                "it uses the owner's accounts, and no rule of theirs gives it to you",
            ),
            _ => Standing::Unavailable("the owner has denied it"),
        }
    }

    /// Lowers the tool's standing to the strictest that it has with any of the neighbours.
    pub(crate) fn limited_by(mut self, caller: &Caller, neighbours: &[Neighbour]) -> Self {
        for neighbour in neighbours {
            let Standing::Executable { asks } = self.standing else {
                break;
            };
            // A task agent can still report from a sandbox that a main agent has moved into.
            let role = match self.tool.only {
                Some(Role::Task) => Role::Task,
                _ => neighbour.role,
            };
            let as_neighbour = Caller {
                role,
                ..caller.clone()
            };
            let is_other_agent = caller.agent.as_ref() != Some(&neighbour.agent);
            let could_borrow_grants = self.tool.uses_agents_grants && is_other_agent;

            self.standing = match self.standing_with(&as_neighbour, &neighbour.rules) {
                Standing::Executable {
                    asks: neighbour_asks,
                } => Standing::Executable {
                    asks: asks || neighbour_asks || could_borrow_grants,
                },
                Standing::Delegated(_) | Standing::Unavailable(_) => {
                    Standing::Unavailable("another chat that shares this sandbox may not call it")
                }
            };
        }
        self
    }
}
