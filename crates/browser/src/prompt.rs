//! What a step may need from the user, and the questions that ask for it. No I/O.

use dormouse_api::approval::{Choice, Question};
use dormouse_api::browser::Access;
use url::Url;

/// The id of the choice that approves a request this one time.
pub const ALLOW_ONCE: &str = "once";

/// Something that a step needs from the user before it can go on.
#[derive(Debug)]
pub enum Prompt {
    /// Permission to read the site of `url`, or to act on it.
    Grant { url: Url, access: Access },
    /// Consent to fill a card.
    Consent {
        question: Question,
        /// A JPEG of the page.
        picture: Vec<u8>,
        /// Everything that must still be the same once the user has agreed.
        terms: String,
    },
    /// A one-time code, which will be typed only at `origin`.
    Code { origin: String, source: CodeSource },
}

/// Where a one-time code is fetched from.
#[derive(Debug)]
pub enum CodeSource {
    /// The user's mail.
    Mail { sender: String },
    /// The user's mail if they have connected an account, and otherwise the user.
    MailOrUser { sender: String },
    /// The user, who enters it at a link.
    User,
}

fn choice(id: &str, name: &str, kind: &str) -> Choice {
    Choice {
        id: id.into(),
        name: name.into(),
        kind: kind.into(),
    }
}

pub fn allow_once(name: &str) -> Choice {
    choice(ALLOW_ONCE, name, "allow_once")
}

pub fn allow_always(id: &str, name: &str) -> Choice {
    choice(id, name, "allow_always")
}

/// Makes a question that offers `options`, followed by the choice to reject.
pub fn question(title: String, detail: String, mut options: Vec<Choice>) -> Question {
    options.push(choice("no", "Reject", "reject_once"));
    Question {
        title,
        detail: Some(detail),
        options,
        rule: None,
        image: None,
    }
}
