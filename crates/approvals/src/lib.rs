//! Questions put to a person, their answers, and push messages.
//!
//! An approval is a stored record, so it outlives the server and every client. Exactly one outcome counts. This crate
//! does not know who is asking: a `subject` is only a name under which questions are grouped. Changes take the asker's
//! transaction, so that its own records change with them.

pub mod push;

use dormouse_store::{ApprovalRow, Store, Transaction};
use serde::{Deserialize, Serialize};

pub type Approval = ApprovalRow<Question, Outcome>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub title: String,
    /// What exactly would be done: a command, say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    pub options: Vec<Choice>,
    /// For a request to reach something: the rule that would allow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The id of a picture among the chat's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub id: String,
    pub name: String,
    /// `allow_once`, `allow_always`, `reject_once` or `reject_always`. Ids differ from asker to asker; kinds do not.
    pub kind: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Outcome {
    Selected {
        option: String,
    },
    /// The person stopped the work that it belonged to.
    Cancelled,
    /// Whoever asked has gone.
    Expired,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no approval `{0}`")]
    NotFound(String),
    #[error("`{given}` is not an option of this approval; it offers {offered}")]
    NoSuchOption { given: String, offered: String },
    #[error("this approval has already {0}")]
    Resolved(&'static str),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Question {
    /// The option with this id, or else the first of this kind. `allow` and `reject` stand for the one-time kinds.
    pub fn choose(&self, wanted: &str) -> Option<&Choice> {
        let kind = match wanted {
            "allow" => "allow_once",
            "reject" | "deny" => "reject_once",
            kind => kind,
        };
        let mut options = self.options.iter();
        options
            .clone()
            .find(|option| option.id == wanted)
            .or_else(|| options.find(|option| option.kind == kind))
    }
}

pub async fn ask(
    tx: &mut Transaction,
    id: &str,
    owner: &str,
    subject: &str,
    question: &Question,
) -> dormouse_store::Result<()> {
    tx.add_approval(id, owner, subject, question).await
}

/// Records a person's answer, unless the approval has an outcome already.
pub async fn answer(
    store: &Store,
    tx: &mut Transaction,
    subject: &str,
    id: &str,
    option: &str,
) -> Result<Outcome, Error> {
    let approval = find(store, subject, id)
        .await?
        .ok_or_else(|| Error::NotFound(id.to_owned()))?;
    let choice = approval
        .question
        .choose(option)
        .ok_or_else(|| Error::NoSuchOption {
            given: option.to_owned(),
            offered: approval
                .question
                .options
                .iter()
                .map(|option| format!("`{}`", option.id))
                .collect::<Vec<_>>()
                .join(", "),
        })?;
    let outcome = Outcome::Selected {
        option: choice.id.clone(),
    };
    if tx
        .resolve_approvals(subject, Some(id), &outcome)
        .await?
        .is_empty()
    {
        return Err(Error::Resolved(match approval.outcome {
            Some(Outcome::Expired) => "expired",
            Some(Outcome::Cancelled) => "been cancelled",
            _ => "been answered",
        }));
    }
    Ok(outcome)
}

/// Gives `outcome` to the subject's open approvals, or just the one named. Returns the ids of those that were open.
pub async fn settle(
    tx: &mut Transaction,
    subject: &str,
    id: Option<&str>,
    outcome: &Outcome,
) -> dormouse_store::Result<Vec<String>> {
    tx.resolve_approvals(subject, id, outcome).await
}

pub async fn find(
    store: &Store,
    subject: &str,
    id: &str,
) -> dormouse_store::Result<Option<Approval>> {
    store.approval(subject, id).await
}

pub async fn open(store: &Store, subject: &str) -> dormouse_store::Result<Vec<Approval>> {
    store.open_approvals(subject).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn exactly_one_outcome_counts() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let owner = store.operator().await.unwrap().id;
        let choice = |id: &str, kind: &str| Choice {
            id: id.into(),
            name: id.into(),
            kind: kind.into(),
        };
        let options = vec![choice("yes", "allow_once"), choice("no", "reject_once")];
        let question = Question {
            title: "Go on?".into(),
            detail: None,
            options,
            rule: None,
            image: None,
        };
        let mut tx = store.begin().await.unwrap();
        for id in ["first", "second"] {
            ask(&mut tx, id, &owner, "chat", &question).await.unwrap();
        }
        tx.commit().await.unwrap();

        let reply = async |subject, id, option| {
            let mut tx = store.begin().await.unwrap();
            let outcome = answer(&store, &mut tx, subject, id, option)
                .await
                .map_err(|error| error.to_string());
            tx.commit().await.unwrap();
            outcome
        };
        assert!(
            reply("other chat", "first", "yes")
                .await
                .unwrap_err()
                .contains("no approval")
        );
        assert!(
            reply("chat", "first", "maybe")
                .await
                .unwrap_err()
                .contains("`yes`, `no`")
        );
        assert_eq!(
            reply("chat", "first", "allow_once").await,
            Ok(Outcome::Selected {
                option: "yes".into()
            })
        );
        assert!(
            reply("chat", "first", "no")
                .await
                .unwrap_err()
                .contains("been answered")
        );

        let mut tx = store.begin().await.unwrap();
        assert_eq!(
            settle(&mut tx, "chat", None, &Outcome::Expired)
                .await
                .unwrap(),
            ["second"]
        );
        tx.commit().await.unwrap();
        assert!(
            reply("chat", "second", "yes")
                .await
                .unwrap_err()
                .contains("expired")
        );
    }
}
