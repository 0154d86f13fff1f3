//! A frame's document as Chromium has laid it out, with shadow trees in their places, closed ones
//! too. Finds the secrets in a document, and writes it as HTML. No I/O.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use url::Url;

use super::frames::{Frame, NodeHandle};
use crate::redactor::{HIDDEN, PageRedactor};

/// The limit on a tab's text and attributes together.
pub const MAX_TEXT_BYTES: usize = 32 << 20;
/// The `autocomplete` tokens of fields that hold secrets.
const SECRET_TOKENS: [&str; 5] = [
    "current-password",
    "new-password",
    "one-time-code",
    "cc-number",
    "cc-csc",
];
/// The tags that mean something in Markdown.
const MARKDOWN_TAGS: &str = "a b blockquote br code dd dl dt em h1 h2 h3 h4 h5 h6 hr i img li ol \
    p pre strong table td th tr ul";
/// The Markdown tags that have no end tag.
const VOID_TAGS: [&str; 3] = ["br", "hr", "img"];

/// For each node that shows a secret or a part of one, by id: the text to show in its place.
pub type Redactions = HashMap<i64, Arc<str>>;

#[derive(Default)]
pub struct Node {
    pub id: i64,
    /// The index of the node's parent, which comes before all its children.
    pub parent: Option<usize>,
    /// The tag in lower case, or `#text` for a text.
    pub name: String,
    /// The content of a text, or the value of a field.
    pub text: String,
    pub attributes: Vec<(&'static str, String)>,
    pub is_visible: bool,
    /// Whether the node is over one pixel wide and high.
    pub has_area: bool,
    pub is_inline: bool,
    pub is_clickable: bool,
}

pub struct Document {
    pub frame: Frame,
    /// The URL that relative links are resolved against.
    pub base: Option<Url>,
    /// The nodes, in document order.
    pub nodes: Vec<Node>,
}

/// A visible text node, and where its text lies in the visible text of the whole document.
struct TextSpan {
    node: i64,
    range: Range<usize>,
}

/// An element whose children are being written.
struct OpenElement {
    index: usize,
    end_tag: Option<&'static str>,
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        let (_, value) = self.attributes.iter().find(|(other, _)| *other == name)?;
        Some(value)
    }

    pub fn is_text(&self) -> bool {
        self.name == "#text"
    }

    pub fn is_visible_text(&self) -> bool {
        self.is_text() && self.is_visible
    }

    pub fn is_input(&self) -> bool {
        self.name == "input"
    }

    /// Whether the node is an element that can show another document.
    pub fn may_hold_frame(&self) -> bool {
        matches!(self.name.as_str(), "iframe" | "frame" | "object" | "embed")
    }

    /// Whether the node's `autocomplete` attribute has this token.
    pub fn has_autocomplete(&self, token: &str) -> bool {
        let tokens = self.attribute("autocomplete").unwrap_or_default();
        tokens
            .split_whitespace()
            .any(|other| other.eq_ignore_ascii_case(token))
    }

    pub fn is_password(&self) -> bool {
        let kind = self.attribute("type").unwrap_or_default();
        self.is_input() && kind.eq_ignore_ascii_case("password")
    }

    /// Whether the page itself says that the node holds a secret.
    pub fn is_secret_field(&self) -> bool {
        self.is_password()
            || (self.is_input()
                && SECRET_TOKENS
                    .iter()
                    .any(|token| self.has_autocomplete(token)))
    }

    /// The tag that stands for the node in simplified HTML, if it needs one.
    fn simplified_tag(&self) -> Option<&'static str> {
        if !self.is_visible {
            return None;
        }
        if let Some(tag) = MARKDOWN_TAGS.split(' ').find(|tag| *tag == self.name) {
            return Some(tag);
        }
        let is_element = !self.name.starts_with(['#', ':']);
        let is_row_group = matches!(self.name.as_str(), "tbody" | "thead");
        (is_element && !self.is_inline && !is_row_group).then_some("div")
    }
}

impl Document {
    /// Finds the texts and the fields that show a secret, or a part of one.
    ///
    /// A field for which `is_secret_field` holds is hidden whatever its value is.
    pub fn redactions(
        &self,
        redactor: &PageRedactor,
        is_secret_field: impl Fn(&NodeHandle) -> bool,
    ) -> Redactions {
        let mut redactions = Redactions::new();
        let mut visible_text = String::new();
        let mut spans = Vec::new();
        for node in &self.nodes {
            if node.text.is_empty() {
                continue;
            }
            if node.is_visible_text() {
                let start = visible_text.len();
                visible_text += &node.text;
                spans.push(TextSpan {
                    node: node.id,
                    range: start..visible_text.len(),
                });
                continue;
            }
            if self.is_script_or_style(node) {
                continue;
            }
            // A text that is not visible on the screen may still be printed.
            if is_secret_field(&self.frame.handle(node.id)) || redactor.holds(node.text.as_bytes())
            {
                redactions.insert(node.id, HIDDEN.into());
            }
        }

        // A secret may be spread over several texts, so they are searched as one.
        let secrets = redactor.find(visible_text.as_bytes());
        let mut secrets_passed = 0;
        for span in spans {
            while secrets
                .get(secrets_passed)
                .is_some_and(|secret| secret.end <= span.range.start)
            {
                secrets_passed += 1;
            }
            if let Some(shown) = redact_span(&visible_text, span.range, &secrets[secrets_passed..])
            {
                redactions.insert(span.node, shown.into());
            }
        }
        redactions
    }

    fn is_script_or_style(&self, node: &Node) -> bool {
        node.parent
            .is_some_and(|parent| matches!(self.nodes[parent].name.as_str(), "script" | "style"))
    }

    /// Writes what is visible as simplified HTML, without the values of fields.
    pub fn html(&self, redactions: &Redactions) -> String {
        let mut html = String::new();
        let mut open = Vec::<OpenElement>::new();
        for (index, node) in self.nodes.iter().enumerate() {
            while let Some(element) = open.pop_if(|element| Some(element.index) != node.parent) {
                element.close(&mut html);
            }
            if html.len() > MAX_TEXT_BYTES {
                break;
            }

            let tag = node.simplified_tag();
            if let Some(tag) = tag {
                html += &self.start_tag(tag, node);
            } else if node.is_visible_text() {
                html += &escape(shown_text(node, redactions));
            }
            let end_tag = tag.filter(|tag| !VOID_TAGS.contains(tag));
            open.push(OpenElement { index, end_tag });
        }
        while let Some(element) = open.pop() {
            element.close(&mut html);
        }
        html
    }

    /// Joins the visible texts.
    pub fn visible_text(&self, redactions: &Redactions) -> String {
        let texts = self.nodes.iter().filter(|node| node.is_visible_text());
        texts.map(|node| shown_text(node, redactions)).collect()
    }

    fn start_tag(&self, tag: &str, node: &Node) -> String {
        let href = match self.link_target(node) {
            Some(url) => format!(" href=\"{}\"", escape(url.as_str())),
            None => String::new(),
        };
        let alt = escape(node.attribute("alt").unwrap_or_default());
        format!("<{tag}{href} alt=\"{alt}\">")
    }

    fn link_target(&self, node: &Node) -> Option<Url> {
        let href = node.attribute("href")?;
        self.base.as_ref()?.join(href).ok()
    }
}

impl OpenElement {
    fn close(self, html: &mut String) {
        if let Some(tag) = self.end_tag {
            html.extend(["</", tag, ">"]);
        }
    }
}

fn shown_text<'a>(node: &'a Node, redactions: &'a Redactions) -> &'a str {
    match redactions.get(&node.id) {
        Some(redacted) => redacted,
        None => &node.text,
    }
}

/// Returns `text[span]` without its secrets, or `None` if it has none.
///
/// `secrets` are in order, and none of them ends before the span. A secret that runs over several
/// spans leaves its placeholder in the first.
fn redact_span(text: &str, span: Range<usize>, secrets: &[Range<usize>]) -> Option<String> {
    let mut shown = String::new();
    let mut position = span.start;
    for secret in secrets.iter().take_while(|secret| secret.start < span.end) {
        if secret.start >= span.start {
            shown.extend([&text[position..secret.start], HIDDEN]);
        }
        position = secret.end.min(span.end);
    }
    if position == span.start {
        return None;
    }
    Some(shown + &text[position..span.end])
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Makes a document of `text`, cut into nodes of these lengths and one for the rest.
    fn cut_up(text: &str, lengths: Vec<usize>) -> Document {
        let mut letters = text.chars();
        let mut nodes = Vec::new();
        for (id, length) in (0..).zip(lengths.into_iter().chain([text.len()])) {
            nodes.push(Node {
                id,
                name: "#text".into(),
                text: letters.by_ref().take(length).collect(),
                is_visible: true,
                ..Node::default()
            });
        }
        Document {
            frame: Frame::default(),
            base: None,
            nodes,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_secret_is_hidden_however_the_page_cuts_it_up(
            lengths in prop::collection::vec(1..6usize, 30),
        ) {
            let document = cut_up("é hünter2! and hünter2!hünter2! end", lengths);
            let redactor = PageRedactor::new(&["hünter2!".into()], &[]);
            let redactions = document.redactions(&redactor, |_| false);
            prop_assert_eq!(document.html(&redactions), "é [hidden] and [hidden][hidden] end");
        }
    }
}
