//! Fills a form with a login, a one-time code, a card or an address from the vault.
//!
//! | Module | Job |
//! |---|---|
//! | `fields` | Finds the page's fields, and works out what each is for |
//! | `targets` | Chooses the form and the vault's item |
//! | `spellings`, `codes` | Work out what to type |
//! | `consent` | Has the user approve the filling of a card |
//! | `entry` | Types and submits |
//!
//! Invariant: a secret goes only to a frame whose own origin has been checked, and only while the
//! lease is locked, so that nothing is observed between the typing and the end of the submission.

mod codes;
mod consent;
mod entry;
mod fields;
mod spellings;
mod targets;

use dormouse_api::browser::Access;
use dormouse_api::vault::ItemKind;
use dormouse_base::now;
use dormouse_store::NamedRecord;
use serde::Deserialize;
use serde_json::json;

use self::entry::{Entry, Submission, Submit};
use self::targets::Target;
use crate::attempt::Attempt;
use crate::client::Outcome;
use crate::page::Frame;
use crate::vault::Item;
use crate::{Error, Result};

/// An agent's request to fill a form, with its arguments named as in the tool.
#[derive(Deserialize)]
pub struct Fill {
    kind: Option<ItemKind>,
    /// The id or the name of the item to use.
    item: Option<String>,
    /// The fields to fill, each as `PURPOSE=REF`. With none, the fields are guessed.
    #[serde(default)]
    field: Vec<String>,
    /// A reference to the button that submits the form.
    submit: Option<String>,
    no_submit: Option<bool>,
    /// Where a one-time code comes from: `totp`, `mail` or `user`.
    from: Option<String>,
}

impl Fill {
    /// The kind of thing to fill, given the items that the request may use.
    fn kind(&self, items: &[NamedRecord<Item>]) -> ItemKind {
        if let Some(kind) = self.kind {
            return kind;
        }
        if self.from.is_some() {
            return ItemKind::Code;
        }
        match items.first() {
            Some(item) if self.item.is_some() => item.spec.kind,
            _ => ItemKind::Login,
        }
    }

    fn forbids_submitting(&self) -> bool {
        self.no_submit == Some(true)
    }
}

/// Logs a refusal, and returns its error. The error itself may quote the vault or the page.
fn refuse(reason: &'static str, error: Error) -> Error {
    tracing::info!(reason, "fill refused");
    error
}

impl Attempt<'_> {
    pub async fn fill(&mut self, request: &Fill) -> Result<Outcome> {
        let mut items = self.usable_items(request).await?;
        let kind = request.kind(&items);
        // A code's seed and its sender are stored with a login.
        let stored_kind = if kind == ItemKind::Code {
            ItemKind::Login
        } else {
            kind
        };
        items.retain(|item| item.spec.kind == stored_kind);

        let is_sign_in = stored_kind == ItemKind::Login;
        if is_sign_in && request.forbids_submitting() {
            let message = "a login or a code is always submitted; `--submit REF` names the button";
            return Err(refuse(
                "it would not be submitted",
                Error::Invalid(message.into()),
            ));
        }

        let snapshot = self.snapshot_dom().await?;
        let frames = &snapshot.frames;
        let form = self
            .choose_form(&snapshot, kind, &request.field, &items)
            .await?;
        for target in &form.targets {
            self.check_acting_in(frames, target.field.frame)?;
        }
        let submit = self.choose_submit(frames, kind, request).await?;

        let values = match form.item {
            Some(item) => spellings::for_targets(item, &form.targets),
            None => {
                self.code_values(&form.targets, &items, request.from.as_deref())
                    .await?
            }
        };
        if kind == ItemKind::Card
            && let Some(card) = form.item
        {
            self.check_consent(card, &form.targets, submit.button())
                .await?;
        }
        let entries = pair_with_values(kind, &form.targets, values)?;

        if kind == ItemKind::Login {
            self.context.signed_in_at = Some(now());
        }
        let submission = self.enter(frames, &entries, &submit).await;
        if is_sign_in {
            entry::clear_secrets(&entries).await;
        }
        Ok(describe(kind, &entries, submission?))
    }

    /// The item that the request names, or else the whole vault.
    async fn usable_items(&self, request: &Fill) -> Result<Vec<NamedRecord<Item>>> {
        let principal = self.client.principal();
        match &request.item {
            Some(name) => Ok(vec![self.vault.find(principal, name).await?]),
            None => self.vault.items(principal).await,
        }
    }

    async fn choose_submit(
        &self,
        frames: &[Frame],
        kind: ItemKind,
        request: &Fill,
    ) -> Result<Submit> {
        if let Some(reference) = &request.submit {
            let button = self.element(frames, reference, Access::Act).await?;
            return Ok(Submit::Click(Box::new(button)));
        }
        if kind == ItemKind::Address || request.forbids_submitting() {
            return Ok(Submit::Skip);
        }
        Ok(Submit::PressEnter)
    }
}

/// Pairs each target with its spellings, and leaves out the targets that have none.
///
/// Fails if that leaves nothing, or leaves out a password.
fn pair_with_values<'a>(
    kind: ItemKind,
    targets: &'a [Target<'a>],
    values: Vec<Vec<String>>,
) -> Result<Vec<Entry<'a>>> {
    let mut entries = Vec::new();
    let mut lacking = Vec::new();
    for (target, spellings) in targets.iter().zip(values) {
        if spellings.is_empty() {
            lacking.push(target.purpose);
        } else {
            entries.push(Entry { target, spellings });
        }
    }

    if entries.is_empty() || lacking.contains(&"password") {
        let part = lacking.last().copied().unwrap_or_default();
        let message = format!(
            "that {} has no {part}; ask for it with `tools vault request --item`",
            kind.name()
        );
        return Err(refuse("the item lacks a part", Error::Missing(message)));
    }
    Ok(entries)
}

/// Logs a fill that has been done, and describes it to the agent.
fn describe(kind: ItemKind, entries: &[Entry<'_>], submission: Submission) -> Outcome {
    let origin = &entries[0].target.origin;
    tracing::info!(kind = kind.name(), %origin, ?submission, "form filled");

    let mut purposes: Vec<&str> = entries.iter().map(|entry| entry.target.purpose).collect();
    purposes.dedup();
    let advice = match submission {
        Submission::Skipped => "It is not submitted.",
        Submission::FormGone => {
            "The form went away before it could be submitted; some pages send it by themselves."
        }
        Submission::Submitted => {
            "It is submitted. If the page has not moved on, fill it again with `--submit REF`."
        }
    };
    let text = format!("Filled at {origin}: {}. {advice}", purposes.join(", "));
    let is_submitted = submission == Submission::Submitted;
    Outcome::new(
        text,
        json!({"filled": purposes, "origin": origin, "submitted": is_submitted}),
    )
}
