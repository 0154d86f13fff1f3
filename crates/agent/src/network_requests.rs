//! A refusal by the gateway, as a question to the chat's owner.
//!
//! The program in the sandbox has had its 403 and waits for nothing, so these approvals hold up no turn and outlive
//! theirs. No setting answers them: an agent that approves its own actions still cannot widen its own network.

use dormouse_approvals::{self as approvals, Approval, Choice, Outcome, Question};
use dormouse_sandbox::{Rule, Sandbox};
use dormouse_store::{Table, Transaction};

use crate::{Agent, Chat, Chats, Error, Event, Latest, LatestKind, Log};

/// A guest decides what is asked, and a person has to read it.
const MAX_OPEN: usize = 20;

const ONCE: &str = "once";
const ALWAYS: &str = "always";
const NEVER: &str = "never";

pub fn subject(chat: &str) -> String {
    format!("{chat}/egress")
}

fn question(rule: &Rule, is_for_end_user: bool) -> Question {
    let always = if is_for_end_user {
        "Always allow in this chat"
    } else {
        "Always allow this agent"
    };
    let options = [
        (ONCE, "Allow once", "allow_once"),
        (ALWAYS, always, "allow_always"),
        ("no", "Reject", "reject_once"),
        (NEVER, "Never in this chat", "reject_always"),
    ];
    Question {
        title: format!("Let the sandbox {} {rule}?", if rule.is_for_requests() { "send" } else { "reach" }),
        detail: Some(
            "It was refused, and will have to try again. Once lasts to the end of the turn that uses it.".into(),
        ),
        options: options.map(|(id, name, kind)| Choice { id: id.into(), name: name.into(), kind: kind.into() }).into(),
        rule: Some(rule.to_string()),
        image: None,
    }
}

impl Log {
    pub(crate) async fn ask_to_reach(
        &self,
        sandbox: &Sandbox,
        rule: &Rule,
    ) -> dormouse_store::Result<()> {
        let chats = self.store.chats_of_sandbox(&sandbox.id).await?;
        let Some(chat) = chats.first() else {
            return Ok(());
        };
        let (subject, question) = (
            subject(chat),
            question(rule, sandbox.spec.end_user().is_some()),
        );
        let mut tx = self.store.begin().await?;
        let open = approvals::open(&self.store, &subject).await?;
        if open.len() >= MAX_OPEN || open.iter().any(|open| open.question.rule == question.rule) {
            return Ok(());
        }
        let approval = dormouse_base::new_id('a');
        approvals::ask(&mut tx, &approval, &sandbox.owner, &subject, &question).await?;
        let latest = Latest::new(LatestKind::NeedsYou, &question.title);
        tx.append_event(chat, &Event::ApprovalRequested { approval, question })
            .await?;
        latest.store(&mut tx, chat).await?;
        tx.commit().await.map(|()| self.announce(chat))
    }
}

impl Chats {
    /// The answer and all that it changes are one commit.
    pub(crate) async fn answer_reach(
        &self,
        chat: &Chat,
        asked: Approval,
        option: &str,
    ) -> Result<(), Error> {
        let rule = asked.question.rule.unwrap_or_default().parse::<Rule>();
        let rule = rule.map_err(|error| Error::Invalid(error.to_string()))?;
        let sandbox = self.sandboxes.get(&chat.sandbox).ok();
        let draft =
            futures_util::future::OptionFuture::from(sandbox.as_deref().map(Sandbox::draft_policy))
                .await;

        let mut tx = self.store.begin().await?;
        let outcome =
            approvals::answer(&self.store, &mut tx, &subject(&chat.id), &asked.id, option).await?;
        let chosen = if let Outcome::Selected { option } = &outcome {
            option.clone()
        } else {
            String::new()
        };
        tx.append_event(
            &chat.id,
            &Event::ApprovalResolved {
                approval: asked.id,
                outcome,
            },
        )
        .await?;
        self.remember(&mut tx, &chat.id, &chosen, &rule).await?;
        let Some(mut draft) = draft else {
            return Ok(tx.commit().await?);
        };
        match &*chosen {
            ONCE => rule.add_to(&mut draft.policy.once),
            ALWAYS => rule.add_to(&mut draft.policy.allow),
            NEVER => rule.add_to(&mut draft.policy.deny),
            _ => {}
        }
        Ok(draft.save_with(tx).await.map(drop)?)
    }

    /// Closes the requests for rules that the sandbox's policy has been given in some other way.
    pub async fn settle_reach(&self, sandbox: &Sandbox) -> Result<(), Error> {
        let allowed: Vec<_> = sandbox
            .policy()
            .allow
            .iter()
            .map(|rule| Some(rule.to_string()))
            .collect();
        let outcome = Outcome::Selected {
            option: "policy".into(),
        };
        for chat in self.store.chats_of_sandbox(&sandbox.id).await? {
            let open = approvals::open(&self.store, &subject(&chat)).await?;
            for asked in open
                .iter()
                .filter(|asked| allowed.contains(&asked.question.rule))
            {
                let mut tx = self.store.begin().await?;
                for approval in
                    approvals::settle(&mut tx, &subject(&chat), Some(&asked.id), &outcome).await?
                {
                    tx.append_event(
                        &chat,
                        &Event::ApprovalResolved {
                            approval,
                            outcome: outcome.clone(),
                        },
                    )
                    .await?;
                }
                tx.commit().await.map(|()| self.log.grew(&chat))?;
            }
        }
        Ok(())
    }

    /// Changes the recipes of sandboxes to come. They are read under the transaction, so no change is lost.
    async fn remember(
        &self,
        tx: &mut Transaction,
        chat: &str,
        chosen: &str,
        rule: &Rule,
    ) -> Result<(), Error> {
        let Some::<Chat>(mut chat) = self.store.chat(chat).await? else {
            return Ok(());
        };
        match chosen {
            ALWAYS => rule.add_to(&mut chat.spec.agent.allow),
            NEVER => rule.add_to(&mut chat.spec.agent.deny),
            _ => return Ok(()),
        }
        tx.set_chat_spec(&chat.id, &chat.spec).await?;
        // The agent is shared by the user and all of their end users, so an end user's answer stays in its chat.
        if chat.spec.end_user.is_some() {
            return Ok(());
        }
        let agent: Option<Agent> = self
            .store
            .get(Table::Agents, &chat.owner, &chat.agent)
            .await?;
        // A newer one of the same name is another agent.
        if let Some(mut agent) = agent.filter(|agent| {
            chosen == ALWAYS && agent.name != crate::SHELL && agent.created_at <= chat.created_at
        }) {
            rule.add_to(&mut agent.spec.allow);
            tx.update(Table::Agents, &chat.owner, &agent.name, &agent.spec)
                .await?;
        }
        Ok(())
    }
}
