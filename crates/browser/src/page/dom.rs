//! The documents of a tab as Chromium has laid them out, with shadow trees, closed ones too, in their places.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Frame, Handle, Tab};
use crate::veil::{HIDDEN, Veil};
use crate::{Error, Result, items, text};

/// Of a tab's text and attributes together.
const MAX_TEXT: usize = 32 << 20;
/// Every link is made whole with it.
const MAX_BASE: usize = 8192;
const KEPT_ATTRIBUTES: [&str; 12] = [
    "id",
    "name",
    "type",
    "autocomplete",
    "placeholder",
    "aria-label",
    "maxlength",
    "inputmode",
    "disabled",
    "readonly",
    "href",
    "alt",
];
const SECRET_FIELDS: [&str; 5] = [
    "current-password",
    "new-password",
    "one-time-code",
    "cc-number",
    "cc-csc",
];
/// Those that mean something in Markdown.
const TAGS: &str = "a b blockquote br code dd dl dt em h1 h2 h3 h4 h5 h6 hr i img li ol p pre strong table td th tr ul";

#[derive(Default)]
pub struct Node {
    pub id: i64,
    /// It comes before its children.
    pub parent: Option<usize>,
    /// In small letters, and `#text` for a text.
    pub name: String,
    /// A text's, or what a field holds.
    pub text: String,
    pub attributes: Vec<(&'static str, String)>,
    pub is_shown: bool,
    pub has_area: bool,
    pub is_inline: bool,
    pub is_clickable: bool,
}

pub struct Document {
    pub frame: Frame,
    pub base: Option<url::Url>,
    pub nodes: Vec<Node>,
}

pub struct Survey {
    pub frames: Vec<Frame>,
    pub documents: Vec<Document>,
    /// The sessions of frames that have not answered.
    pub silent: Vec<String>,
}

impl Node {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|(other, _)| *other == name)
            .map(|(_, value)| &**value)
    }

    pub fn is_text(&self) -> bool {
        self.name == "#text"
    }

    /// Whether it is an element that can show another document.
    pub fn may_hold_frame(&self) -> bool {
        ["iframe", "frame", "object", "embed"].contains(&self.name.as_str())
    }

    pub fn completes(&self, token: &str) -> bool {
        self.get("autocomplete").is_some_and(|all| {
            all.split_whitespace()
                .any(|one| one.eq_ignore_ascii_case(token))
        })
    }

    pub fn is_password(&self) -> bool {
        self.name == "input"
            && self
                .get("type")
                .is_some_and(|kind| kind.eq_ignore_ascii_case("password"))
    }

    /// Whether the page itself says that it holds a secret.
    pub fn is_secret(&self) -> bool {
        self.is_password()
            || (self.name == "input" && SECRET_FIELDS.iter().any(|token| self.completes(token)))
    }
}

fn index(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

/// `room` is spent on its text, which the snapshot has only once however often it is used.
fn read_nodes(document: &Value, strings: &[Value], room: &mut usize) -> Option<Vec<Node>> {
    let (all, layout, string) = (&document["nodes"], &document["layout"], |at: &Value| {
        index(at).and_then(|at| strings.get(at)).map_or("", text)
    });
    let mut take = |at: &Value| {
        room.checked_sub(string(at).len())
            .map(|left| *room = left)
            .map(|()| string(at).to_owned())
    };
    let mut nodes = Vec::new();
    for (at, id) in items(&all["backendNodeId"]).iter().enumerate() {
        let mut attributes = Vec::new();
        for [name, value] in items(&all["attributes"][at]).as_chunks().0 {
            if let Some(name) = KEPT_ATTRIBUTES
                .into_iter()
                .find(|kept| *kept == string(name))
            {
                attributes.push((name, take(value)?));
            }
        }
        let (name, parent) = (
            take(&all["nodeName"][at])?.to_lowercase(),
            index(&all["parentIndex"][at]).filter(|&parent| parent < at),
        );
        let text = if name == "#text" {
            take(&all["nodeValue"][at])?
        } else {
            String::new()
        };
        nodes.push(Node {
            id: id.as_i64()?,
            parent,
            name,
            text,
            attributes,
            ..Node::default()
        });
    }
    for rare in [&all["inputValue"], &all["textValue"]] {
        for (at, value) in items(&rare["index"]).iter().zip(items(&rare["value"])) {
            nodes.get_mut(index(at)?)?.text = take(value)?;
        }
    }
    for at in items(&all["isClickable"]["index"]) {
        nodes.get_mut(index(at)?)?.is_clickable = true;
    }
    for (place, at) in items(&layout["nodeIndex"]).iter().enumerate() {
        let (node, styles) = (nodes.get_mut(index(at)?)?, &layout["styles"][place]);
        (node.is_shown, node.is_inline) = (
            string(&styles[0]) == "visible",
            string(&styles[1]).starts_with("inline"),
        );
        node.has_area = [2, 3]
            .iter()
            .all(|&side| layout["bounds"][place][side].as_f64() > Some(1.0));
    }
    Some(nodes)
}

impl Tab {
    pub async fn survey(&self) -> Result<Survey> {
        let (frames, mut documents, mut room) = (self.frames().await?, Vec::new(), MAX_TEXT);
        let mut sessions: Vec<_> = frames.iter().map(|frame| &frame.session).collect();
        sessions.dedup();
        let capture = async |session: &&String| {
            let tab = if **session == self.session {
                self.clone()
            } else {
                self.briefly()
            };
            tab.call_in(
                session,
                "DOMSnapshot.captureSnapshot",
                json!({"computedStyles": ["visibility", "display"]}),
            )
            .await
        };
        let mut captures = Vec::new();
        for session in &sessions {
            captures.push(capture(session));
        }
        let mut silent = self.state().sessions;
        for (place, captured) in futures_util::future::join_all(captures)
            .await
            .into_iter()
            .enumerate()
        {
            silent.retain(|session| captured.is_err() || session != sessions[place]);
            let captured = if place == 0 {
                captured?
            } else {
                captured.unwrap_or_default()
            };
            let string = |at: &Value| index(at).map_or("", |at| text(&captured["strings"][at]));
            for document in items(&captured["documents"]) {
                let frame = frames
                    .iter()
                    .find(|frame| frame.id == string(&document["frameId"]));
                let Some(frame) = frame else { continue };
                let large =
                    || Error::Page(format!("the page has over {} MiB of text", MAX_TEXT >> 20));
                let nodes = read_nodes(document, items(&captured["strings"]), &mut room)
                    .ok_or_else(large)?;
                documents.push(Document {
                    frame: frame.clone(),
                    base: Some(string(&document["baseURL"]))
                        .filter(|base| base.len() <= MAX_BASE)
                        .and_then(|base| base.parse().ok()),
                    nodes,
                });
            }
        }
        Ok(Survey {
            frames,
            documents,
            silent,
        })
    }
}

impl Document {
    /// The texts and the fields that show a secret or a part of one, each with what may be shown in its place.
    pub fn veiled(
        &self,
        veil: &Veil,
        is_marked: impl Fn(&Handle) -> bool,
    ) -> HashMap<i64, Arc<str>> {
        let (mut whole, mut ends, mut veiled) = (String::new(), Vec::new(), HashMap::new());
        for node in self.nodes.iter().filter(|node| !node.text.is_empty()) {
            let is_code = node
                .parent
                .is_some_and(|parent| ["script", "style"].contains(&&*self.nodes[parent].name));
            if node.is_text() && node.is_shown {
                whole += &node.text;
                ends.push((whole.len(), node));
            } else if !is_code
                && (is_marked(&self.frame.handle(node.id)) || veil.holds(node.text.as_bytes()))
            {
                // A text that is not shown may still be printed.
                veiled.insert(node.id, HIDDEN.into());
            }
        }
        // A secret may be spread over several texts.
        let (found, mut next) = (veil.find(whole.as_bytes()), 0);
        for (end, node) in ends {
            let (start, mut shown) = (end - node.text.len(), String::new());
            let mut from = start;
            next += found[next..]
                .iter()
                .take_while(|secret| secret.end <= start)
                .count();
            for secret in found[next..].iter().take_while(|secret| secret.start < end) {
                if secret.start >= start {
                    shown.extend([&whole[from..secret.start], HIDDEN]);
                }
                from = secret.end.min(end);
            }
            veiled.extend((from > start).then(|| (node.id, (shown + &whole[from..end]).into())));
        }
        veiled
    }

    /// What can be seen of it, as plain HTML with no fields' contents.
    pub fn html(&self, veiled: &HashMap<i64, Arc<str>>) -> String {
        let escaped = |text: &str| {
            text.replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('"', "&quot;")
        };
        let (mut html, mut open) = (String::new(), Vec::<(usize, Option<&str>)>::new());
        for (at, node) in self.nodes.iter().enumerate() {
            while let Some((_, tag)) = open.pop_if(|(above, _)| Some(*above) != node.parent) {
                html.extend(tag.map(|tag| format!("</{tag}>")));
            }
            let block = (!node.is_inline
                && !node.name.starts_with(['#', ':'])
                && !["tbody", "thead"].contains(&&*node.name))
            .then_some("div");
            let tag = TAGS
                .split(' ')
                .find(|tag| *tag == node.name)
                .or(block)
                .filter(|_| node.is_shown);
            if html.len() > MAX_TEXT {
                break;
            } else if let Some(tag) = tag {
                let link = node
                    .get("href")
                    .and_then(|href| self.base.as_ref()?.join(href).ok());
                let link = link
                    .map(|link| format!(" href=\"{}\"", escaped(link.as_str())))
                    .unwrap_or_default();
                html += &format!(
                    "<{tag}{link} alt=\"{}\">",
                    escaped(node.get("alt").unwrap_or_default())
                );
            } else if node.is_text() && node.is_shown {
                html += &escaped(veiled.get(&node.id).map_or(&node.text, |shown| shown));
            }
            open.push((at, tag.filter(|tag| !["br", "hr", "img"].contains(tag))));
        }
        html.extend(
            open.into_iter()
                .rev()
                .filter_map(|(_, tag)| Some(format!("</{}>", tag?))),
        );
        html
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_secret_is_hidden_however_the_page_cuts_it_up(cuts in prop::collection::vec(1..6usize, 30)) {
            let mut letters = "é hünter2! and hünter2!hünter2! end".chars();
            let piece = |(id, size)| Node { id, name: "#text".into(), text: letters.by_ref().take(size).collect(), is_shown: true, ..Node::default() };
            let nodes = (0..).zip(cuts.into_iter().chain([99])).map(piece).collect();
            let frame = Frame { id: String::new(), parent: None, session: String::new(), loader: String::new(), url: String::new() };
            let document = Document { frame, base: None, nodes };
            let veiled = document.veiled(&Veil::new(&["hünter2!".into()], &[]), |_| false);
            prop_assert_eq!(document.html(&veiled), "é [hidden] and [hidden][hidden] end");
        }
    }
}
