//! Which tools there are, and how each stands with a caller. Help and the host's own check both ask here.

use std::collections::BTreeMap;

use dormouse_api::tools::{ToolRules, Verdict};

use crate::standing::{END_USERS, Listed, Standing};
use crate::{Caller, Error, Role, Tool, Tools, clip, command, mail};

const MAX_RULES: usize = 1000;

pub fn check_rules(rules: &ToolRules) -> Result<(), Error> {
    let is_fit = |pattern: &str| {
        let what = ["main:", "task:", END_USERS]
            .iter()
            .find_map(|prefix| pattern.strip_prefix(prefix))
            .unwrap_or(pattern);
        let (namespace, action) = what.split_once('.').unwrap_or((what, "a"));
        let is_name =
            |name: &str| !name.is_empty() && !name.contains(['*', ' ']) && name.len() <= 128;
        what == "*" || (is_name(namespace) && !namespace.contains(':') && is_name(action))
    };
    match rules.keys().find(|pattern| !is_fit(pattern)) {
        Some(wrong) => Err(Error::Invalid(format!(
            "`{}` is no pattern of tools; write `mail.send`, `mail` or `*`, after an optional `main:`, `task:` or `user:`",
            clip(wrong, 80).escape_debug()
        ))),
        None if rules.len() > MAX_RULES => Err(Error::Invalid(format!(
            "there may be {MAX_RULES} rules for tools"
        ))),
        None => Ok(()),
    }
}

/// A new rule, or with `None` the lack of one, takes the place of all that it covers.
pub fn change_rules(
    rules: &mut ToolRules,
    changes: BTreeMap<String, Option<Verdict>>,
) -> Result<(), Error> {
    check_rules(
        &changes
            .keys()
            .map(|pattern| (pattern.clone(), Verdict::Ask))
            .collect(),
    )?;
    fn parts(pattern: &str) -> (&str, &str) {
        pattern.split_once(':').unwrap_or(("", pattern))
    }
    for (role, what) in changes.keys().map(|pattern| parts(pattern)) {
        let covers = |other: &str| {
            what == "*"
                || other == what
                || other
                    .split_once('.')
                    .is_some_and(|(namespace, _)| namespace == what)
        };
        rules.retain(|other, _| {
            !((role.is_empty() || role == parts(other).0) && covers(parts(other).1))
        });
    }
    rules.extend(
        changes
            .into_iter()
            .filter_map(|(pattern, verdict)| Some((pattern, verdict?))),
    );
    check_rules(rules)
}

/// Names are the same whatever their case, and with `-`, `_` or neither.
pub(crate) fn plain(name: &str) -> String {
    name.to_lowercase().replace(['-', '_'], "")
}

/// The one that is meant, or else words that suggest the nearest.
pub(crate) fn pick<'a>(wanted: &str, names: &[&'a str]) -> Result<&'a str, String> {
    let found = names
        .iter()
        .find(|name| **name == wanted)
        .or_else(|| names.iter().find(|name| plain(name) == plain(wanted)));
    found.copied().ok_or_else(|| {
        let near = names
            .iter()
            .map(|name| {
                (
                    strsim::damerau_levenshtein(&plain(name), &plain(&clip(wanted, 80))),
                    name,
                )
            })
            .min();
        near.filter(|(distance, _)| *distance <= 3)
            .map(|(_, name)| format!("; did you mean `{name}`?"))
            .unwrap_or_default()
    })
}

impl Tools {
    /// Those of one namespace, or of all.
    pub async fn list(
        &self,
        caller: &Caller,
        namespace: Option<&str>,
    ) -> Result<Vec<Listed>, Error> {
        let own = self
            .built_in(&caller.owner, namespace.unwrap_or_default())
            .await?;
        let connected = if own.is_some() {
            Vec::new()
        } else {
            self.connections.tools(&caller.owner).await?
        };
        // The rules are read last, so that a new connection is never judged by the rules of the one that it replaced.
        let rules = self.permissions.rules(caller).await?;
        let neighbours = self.permissions.neighbours(caller).await?;
        let mut all: Vec<_> = own
            .map(|own| (own.name().to_owned(), own.tools(caller)))
            .into_iter()
            .collect();
        if all.is_empty() {
            all = self
                .builtin
                .iter()
                .map(|own| (own.name().to_owned(), own.tools(caller)))
                .collect();
            all.push((crate::tool::ASYNC.into(), command::async_tools()));
            // A stranger is not told which connections there are.
            let is_stranger = caller.end_user.is_some() || caller.role == Role::Sandbox;
            all.retain(|(own, _)| connected.iter().all(|(name, _)| name != own));
            all.extend(connected.into_iter().filter(|(name, tools)| {
                !is_stranger
                    || tools.iter().any(|tool| {
                        !matches!(
                            Listed::new(name, tool.clone(), caller, &rules).standing,
                            Standing::Unavailable(_)
                        )
                    })
            }));
            if all.iter().all(|(name, _)| name != mail::NAME) {
                let lacks = Some(
                    "no mail account is connected for you; the owner can do that in the app's settings",
                );
                all.push((
                    mail::NAME.into(),
                    mail::tools()
                        .into_iter()
                        .map(|tool| tool.lacking(lacks))
                        .collect(),
                ));
            }
            all.sort_by(|a, b| a.0.cmp(&b.0));
        }
        if let Some(wanted) = namespace {
            let names: Vec<_> = all.iter().map(|(name, _)| &**name).collect();
            let missing = |hint| {
                Error::Missing(format!(
                    "there is no namespace `{}`{hint} (`tools --help` lists them)",
                    clip(wanted, 80)
                ))
            };
            let name = pick(wanted, &names).map_err(missing)?.to_owned();
            all.retain(|(other, _)| *other == name);
        }
        let each = |(name, tools): (String, Vec<Tool>)| {
            tools
                .into_iter()
                .map(|tool| {
                    Listed::new(&name, tool, caller, &rules).limited_by(caller, &neighbours)
                })
                .collect::<Vec<_>>()
        };
        Ok(all.into_iter().flat_map(each).collect())
    }

    pub async fn find(
        &self,
        caller: &Caller,
        namespace: &str,
        action: &str,
    ) -> Result<Listed, Error> {
        let mut all = self.list(caller, Some(namespace)).await?;
        let missing = |hint| {
            Error::Missing(format!(
                "`{namespace}` has no action `{}`{hint} (`tools help {namespace}` lists them)",
                clip(action, 80)
            ))
        };
        let action = pick(
            action,
            &all.iter().map(|one| &*one.tool.action).collect::<Vec<_>>(),
        )
        .map_err(missing)?
        .to_owned();
        all.retain(|one| one.tool.action == action);
        all.pop().ok_or_else(|| missing(String::new()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Effect, Neighbour};

    #[test]
    fn the_strictest_chat_of_a_sandbox_decides() {
        let caller = Caller {
            owner: "u".into(),
            end_user: None,
            role: Role::Main,
            sandbox: None,
            chat: None,
            agent: Some("me".into()),
            memory: None,
        };
        let all = |verdict: Verdict| ToolRules::from([("*".to_owned(), verdict)]);
        let beside = |tool: &Tool, agent: &str, role: Role, verdict: Verdict| {
            let neighbour = Neighbour {
                agent: agent.into(),
                role,
                rules: all(verdict),
            };
            Listed::new("mail", tool.clone(), &caller, &all(Verdict::Allow))
                .limited_by(&caller, &[neighbour])
                .standing
        };
        let (free, asks) = (
            Standing::Executable { asks: false },
            Standing::Executable { asks: true },
        );

        let send = Tool::new("send", Effect::Send, "");
        assert_eq!(beside(&send, "other", Role::Main, Verdict::Allow), free);
        assert_eq!(beside(&send, "other", Role::Main, Verdict::Ask), asks);
        assert!(matches!(
            beside(&send, "other", Role::Main, Verdict::Deny),
            Standing::Unavailable(_)
        ));

        let for_main = send.clone().only_for(Role::Main);
        assert!(matches!(
            beside(&for_main, "me", Role::Task, Verdict::Allow),
            Standing::Unavailable(_)
        ));

        let with_grants = send.using_agents_grants();
        assert_eq!(beside(&with_grants, "me", Role::Main, Verdict::Allow), free);
        assert_eq!(
            beside(&with_grants, "other", Role::Main, Verdict::Allow),
            asks
        );
    }

    #[test]
    fn a_tool_stands_by_its_effect_its_rules_and_the_callers_role() {
        use Verdict::*;
        let (free, asks) = (
            Standing::Executable { asks: false },
            Standing::Executable { asks: true },
        );
        let standing = |role, end_user: bool, effect, rules: &[(&str, Verdict)]| {
            let end_user = end_user.then(String::new);
            let caller = Caller {
                owner: "u".into(),
                end_user: end_user.map(Into::into),
                role,
                sandbox: None,
                chat: None,
                agent: None,
                memory: None,
            };
            let rules = rules
                .iter()
                .map(|(pattern, verdict)| (pattern.to_string(), *verdict))
                .collect();
            check_rules(&rules).unwrap();
            Listed::new(
                "mail",
                Tool {
                    personal: true,
                    ..Tool::new("act", effect, "")
                },
                &caller,
                &rules,
            )
            .standing
        };
        assert_eq!(standing(Role::Main, false, Effect::Read, &[]), free);
        for effect in [Effect::Send, Effect::Pay, Effect::Delete, Effect::Unknown] {
            assert_eq!(standing(Role::Task, false, effect, &[]), asks);
            assert_eq!(standing(Role::Owner, false, effect, &[]), free);
        }
        assert_eq!(
            standing(
                Role::Main,
                false,
                Effect::Send,
                &[("*", Deny), ("mail", Ask), ("mail.act", Allow)]
            ),
            free
        );
        assert_eq!(
            standing(
                Role::Task,
                false,
                Effect::Read,
                &[("task:*", Deny), ("mail.act", Allow)]
            ),
            Standing::Delegated(Role::Main)
        );
        assert_eq!(
            standing(Role::Sandbox, false, Effect::Read, &[("mail", Allow)]),
            free
        );
        assert_eq!(
            standing(Role::Main, true, Effect::Read, &[("user:mail", Ask)]),
            asks
        );
        for (role, end_user, rules) in [
            (Role::Main, false, &[("mail", Deny)][..]),
            (Role::Main, true, &[("*", Allow), ("main:mail.act", Allow)]),
            (Role::Main, true, &[("user:mail", Allow), ("mail", Deny)]),
            (Role::Owner, true, &[]),
            (Role::Sandbox, false, &[]),
            (Role::Sandbox, false, &[("mail", Ask)]),
        ] {
            assert!(
                matches!(
                    standing(role, end_user, Effect::Read, rules),
                    Standing::Unavailable(_)
                ),
                "{role:?} {rules:?}"
            );
        }
        let mut rules = [("main:mail.send".into(), Allow), ("mailer".into(), Allow)].into();
        change_rules(&mut rules, [("mail".into(), Some(Deny))].into()).unwrap();
        assert_eq!(
            rules,
            [("mail".into(), Deny), ("mailer".into(), Allow)].into()
        );
        for wrong in ["", "mail.*", "boss:mail", "mail send"] {
            assert!(
                check_rules(&[(wrong.into(), Deny)].into()).is_err(),
                "{wrong}"
            );
        }
    }
}
