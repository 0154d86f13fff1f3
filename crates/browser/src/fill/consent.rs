//! Has the user approve each filling of a card. No rule and no grant stands in for this question.

use dormouse_base::clip;

use super::refuse;
use super::targets::Target;
use crate::attempt::{Attempt, Extent, ImageFormat};
use crate::page::Element;
use crate::prompt::{self, Prompt};
use crate::vault::Item;
use crate::{Error, Result, site};

const MAX_LABEL_BYTES: usize = 60;

impl Attempt<'_> {
    /// Ends the attempt with a prompt, unless the user has agreed to exactly this filling.
    pub(super) async fn check_consent(
        &mut self,
        card: &Item,
        targets: &[Target<'_>],
        button: Option<&Element>,
    ) -> Result<()> {
        let page_origin = match self.tab.state().effective_url {
            Some(url) => site::origin(&url),
            None => String::new(),
        };
        for target in targets {
            check_https(&target.origin)?;
        }
        check_https(&page_origin)?;

        let Some(agent) = self.client.agent() else {
            return Ok(());
        };
        let fields: String = targets.iter().map(describe_target).collect();
        let terms = self.terms(card, targets, button, &fields);
        if self.answers.agreed_terms.as_ref() == Some(&terms) {
            return Ok(());
        }

        let title = format!(
            "Let {} pay at {page_origin} with the card {}?",
            agent.name,
            card.summary()
        );
        let detail = format!("{fields}It can then send the form.");
        let question = prompt::question(title, detail, vec![prompt::allow_once("Fill the card")]);
        let picture = self
            .screenshot(ImageFormat::Jpeg, Extent::WholePage)
            .await?;
        Err(Prompt::Consent {
            question,
            picture,
            terms,
        }
        .into())
    }

    /// Everything that the user agrees to. If any of it changes, they are asked again.
    fn terms(
        &self,
        card: &Item,
        targets: &[Target<'_>],
        button: Option<&Element>,
        fields: &str,
    ) -> String {
        let changes = self.context.change_count;
        let number = card.get("number");
        let handles: Vec<_> = targets
            .iter()
            .map(|target| &target.element.handle)
            .collect();
        let button = button.map(|button| &button.handle);
        format!("{changes} {number} {handles:?} {button:?} {fields}")
    }
}

fn check_https(origin: &str) -> Result<()> {
    if origin.starts_with("https://") {
        return Ok(());
    }
    let message = format!("a card is filled only over https, and this form is at {origin}");
    Err(refuse(
        "the card's form is not https",
        Error::Conflict(message),
    ))
}

fn describe_target(target: &Target<'_>) -> String {
    let label = clip(target.field.label(), MAX_LABEL_BYTES);
    format!("{}: into {label:?} at {}\n", target.purpose, target.origin)
}
