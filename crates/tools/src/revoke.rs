//! Ends the permissions that were given for a connection when another server or account could take its name.
//!
//! Invariant: rules are revoked under the connection's lock, before its record changes. So a crash in between loses a
//! permission but never passes one on. A call also carries the identity of the connection that it was admitted for,
//! and is made on no other.

use dormouse_api::tools::{self as api, NewConnection, ToolRules, Verdict};
use dormouse_sandbox::Rule;

use crate::rules::END_USERS;
use crate::{Error, Tools};

/// Removes the rules that grant something in `namespace`. Restrictions stay, and so does `*`, which names no connection.
pub fn revoke_rules(rules: &mut ToolRules, namespace: &str) {
    let names_it = |pattern: &str| {
        let scope = pattern
            .split_once('.')
            .map_or(pattern, |(scope, _action)| scope);
        scope.split_once(':').map_or(scope, |(_role, name)| name) == namespace
    };
    rules.retain(|pattern, verdict| !(names_it(pattern) && *verdict == Verdict::Allow));

    // End users answer their own approvals, so `ask` is a grant to them, unless it narrows an `allow` of everything.
    let allows_everything = rules.get(&format!("{END_USERS}*")) == Some(&Verdict::Allow);
    let denies_namespace = rules.get(&format!("{END_USERS}{namespace}")) == Some(&Verdict::Deny);
    if denies_namespace || !allows_everything {
        rules.retain(|pattern, verdict| {
            !(names_it(pattern) && pattern.starts_with(END_USERS) && *verdict == Verdict::Ask)
        });
    }
}

impl Tools {
    /// Stores a connection in place of any of that name, without trying it. `allow` is `new.allow`, parsed.
    /// If it replaces a local server, a notice says where that server's files are kept.
    pub async fn add_connection(
        &self,
        owner: &str,
        name: &str,
        new: NewConnection,
        allow: Vec<Rule>,
    ) -> Result<(api::Connection, Option<String>), Error> {
        let replaces_built_in = self.builtin.iter().any(|own| own.name() == name);
        let added = self
            .connections
            .add(&*self.desk, owner, name, new, allow, replaces_built_in)
            .await;
        self.withdraw_orphaned_questions(owner).await;
        added
    }

    /// For a local server, returns a notice that says where its files are kept.
    pub async fn remove_connection(
        &self,
        owner: &str,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let removed = self.connections.remove(&*self.desk, owner, name).await;
        self.withdraw_orphaned_questions(owner).await;
        removed
    }

    /// Ends a sign-in. Its state is its only proof, and works once. `code` is what the server has sent, or its error.
    pub async fn finish_sign_in(
        &self,
        state: &str,
        issuer: Option<&str>,
        code: Result<&str, &str>,
    ) -> Result<api::Connection, Error> {
        let sign_in = self.connections.take_sign_in(state)?;
        let finished = self
            .connections
            .finish_sign_in(&*self.desk, &sign_in, issuer, code)
            .await;
        self.withdraw_orphaned_questions(&sign_in.owner).await;
        finished
    }

    /// Takes back the open approvals of calls whose connection is gone. An answer to one would be refused anyway.
    async fn withdraw_orphaned_questions(&self, owner: &str) {
        for call in self.asking_calls(owner) {
            if let Some(chat) = &call.spec.caller.chat
                && self.is_orphaned(&call).await
            {
                if let Some(approval) = &call.spec.approval {
                    self.desk.withdraw(chat, approval).await;
                }
                self.desk.withdraw(chat, &call.id).await;
            }
        }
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
    fn restrictions_and_other_namespaces_are_kept() {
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
