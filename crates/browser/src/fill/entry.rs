//! Types the values into their fields, and submits the form.

use super::targets::Target;
use crate::attempt::Attempt;
use crate::page::{Click, Element, Frame, Key, PointerIntent, Tab};
use crate::{Error, Result};

const SECRET_PURPOSES: [&str; 4] = ["password", "code", "number", "cvc"];

/// A field, and the spellings of what goes into it.
pub struct Entry<'a> {
    pub target: &'a Target<'a>,
    pub spellings: Vec<String>,
}

/// How to submit a form.
pub enum Submit {
    Skip,
    /// Press Enter in the last field.
    PressEnter,
    Click(Box<Element>),
}

/// What has become of submitting a form.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Submission {
    Skipped,
    /// The form went away, or opened a dialog, before it could be submitted.
    FormGone,
    Submitted,
}

impl Entry<'_> {
    fn is_secret(&self) -> bool {
        SECRET_PURPOSES.contains(&self.target.purpose)
    }
}

impl Submit {
    pub fn button(&self) -> Option<&Element> {
        match self {
            Self::Click(button) => Some(button),
            Self::Skip | Self::PressEnter => None,
        }
    }
}

impl Attempt<'_> {
    /// Types the entries, of which there must be at least one, and submits the form.
    pub(super) async fn enter(
        &mut self,
        frames: &[Frame],
        entries: &[Entry<'_>],
        submit: &Submit,
    ) -> Result<Submission> {
        // The secrets are remembered first, so that they are redacted whatever fails later.
        self.remember_secrets(entries);

        let tab = self.tab.clone();
        let mut is_submitted = false;
        self.interact(type_and_submit(
            &tab,
            frames,
            entries,
            submit,
            &mut is_submitted,
        ))
        .await?;
        Ok(match submit {
            Submit::Skip => Submission::Skipped,
            _ if is_submitted => Submission::Submitted,
            _ => Submission::FormGone,
        })
    }

    fn remember_secrets(&mut self, entries: &[Entry<'_>]) {
        for entry in entries.iter().filter(|entry| entry.is_secret()) {
            let element = &entry.target.element;
            self.context.secret_fields.insert(element.handle.clone());
            self.context.secrets.extend_from_slice(&entry.spellings);
            self.context
                .filled_sessions
                .insert(element.frame.session.clone());
        }
    }
}

/// Sets `is_submitted` just before it presses the button or Enter, since the press itself fails if
/// the page answers it with a dialog or by closing.
async fn type_and_submit(
    tab: &Tab,
    frames: &[Frame],
    entries: &[Entry<'_>],
    submit: &Submit,
    is_submitted: &mut bool,
) -> Result<()> {
    for entry in entries {
        let target = entry.target;
        target
            .element
            .fill(&target.origin, &entry.spellings)
            .await?;
    }
    // Some pages send a code by themselves as soon as it is complete.
    tab.settle().await?;

    match submit {
        Submit::Skip => Ok(()),
        Submit::Click(button) => {
            let point = match button.locate(frames, PointerIntent::Press).await {
                Err(Error::Missing(_)) => return Ok(()),
                located => located?,
            };
            *is_submitted = true;
            tab.click(point, Click::PLAIN).await
        }
        Submit::PressEnter => {
            let last_field = &entries[entries.len() - 1].target.element;
            match last_field.take_focus().await {
                Err(Error::Missing(_)) => return Ok(()),
                focused => focused?,
            }
            *is_submitted = true;
            tab.press(&Key::enter()).await
        }
    }
}

/// Takes out the secrets that are still in their fields. Most often their page has gone.
pub async fn clear_secrets(entries: &[Entry<'_>]) {
    for entry in entries {
        if !entry.is_secret() {
            continue;
        }
        // If the page hangs, the secret stays in its field, where it is still redacted.
        if let Err(Error::Page(_)) = entry.target.element.set_value("").await {
            break;
        }
    }
}
