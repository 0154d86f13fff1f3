//! Chromium's accessibility trees as one compact outline, with a line and a reference for each thing that matters. Pure.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use serde_json::Value;

use super::{Document, Handle};
use crate::veil::{HIDDEN, Veil};
use crate::{clip, items, text};

const MAX_LINES: usize = 20_000;
const MAX_TEXT: usize = 500;
const MAX_INDENT: usize = 24;
const LEFT_OUT: &str = "InlineTextBox LineBreak ListMarker";
/// With no name, these say nothing that their children do not.
const PLAIN: &str = "none generic LabelText paragraph strong emphasis rowgroup MenuListPopup group section sectionheader \
    sectionfooter Legend code time mark LayoutTable LayoutTableRow LayoutTableCell image";
const CONTROLS: &str = "button link textbox searchbox combobox listbox option checkbox radio switch slider spinbutton tab menuitem \
    menuitemcheckbox menuitemradio treeitem clickable Date DateTime InputTime ColorWell DisclosureTriangle iframe";
/// Their children are parts of the browser's own.
const CLOSED: &str = "textbox searchbox spinbutton slider Date DateTime InputTime";
const STATES: [&str; 8] = [
    "checked", "pressed", "selected", "expanded", "disabled", "required", "focused", "modal",
];

/// One frame: its document, the nodes of its accessibility tree, and its texts and fields that hold secrets.
pub type Source<'a> = (&'a Document, Value, HashMap<i64, Arc<str>>);

pub struct Outline<'a> {
    pub sources: Vec<Source<'a>>,
    /// By the element that shows a frame: that frame's place in `sources`.
    pub inner: HashMap<Handle, usize>,
    pub veil: &'a Veil,
    pub only_controls: bool,
}

fn is_among(all: &str, role: &str) -> bool {
    all.split(' ').any(|one| one == role)
}

fn property<'a>(node: &'a Value, name: &str) -> &'a Value {
    items(&node["properties"])
        .iter()
        .find(|one| one["name"] == name)
        .map_or(&Value::Null, |one| &one["value"]["value"])
}

impl Outline<'_> {
    fn shown(&self, text: &str) -> String {
        clip(
            &self
                .veil
                .hide(text)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" "),
            MAX_TEXT,
        )
    }

    pub fn write(&self, mut refer: impl FnMut(Handle) -> String) -> String {
        let by_id = |(_, tree, _): &'_ Source| {
            items(tree)
                .iter()
                .enumerate()
                .map(|(at, node)| (text(&node["nodeId"]).to_owned(), at))
                .collect()
        };
        let mut unseen: Vec<HashMap<String, usize>> = self.sources.iter().map(by_id).collect();
        let clickable = |(document, ..): &Source| {
            let nodes = document.nodes.iter().filter(|node| {
                node.is_clickable && !is_among("html body label #document", &node.name)
            });
            nodes.map(|node| node.id).collect()
        };
        let clickable: Vec<HashSet<i64>> = self.sources.iter().map(clickable).collect();
        // A name that is made of an element's contents has its fields' values in it.
        let around = |(document, _, veiled): &Source| {
            let mut around = HashSet::new();
            for node in document.nodes.iter().rev() {
                let holds =
                    around.contains(&node.id) || (!node.is_text() && veiled.contains_key(&node.id));
                around.extend(
                    node.parent
                        .filter(|_| holds)
                        .map(|parent| document.nodes[parent].id),
                );
            }
            around
        };
        let around: Vec<HashSet<i64>> = self.sources.iter().map(around).collect();
        let root = |source: usize| {
            self.sources
                .get(source)
                .map_or("", |source| text(&source.1[0]["nodeId"]))
        };
        // Each is a source, a node, its depth, and the name of the line that it is under.
        let (mut stack, mut out, mut lines) = (
            vec![(0, root(0), 0, Arc::<str>::default())],
            String::new(),
            0,
        );
        while let Some((source, id, depth, above)) = stack.pop() {
            let Some(at) = unseen.get_mut(source).and_then(|unseen| unseen.remove(id)) else {
                continue;
            };
            let (document, tree, veiled) = &self.sources[source];
            let (node, dom) = (&tree[at], tree[at]["backendDOMNodeId"].as_i64());
            let (handle, instead) = (
                dom.map(|dom| document.frame.handle(dom)),
                dom.and_then(|dom| veiled.get(&dom)),
            );
            let (inner, mut name) = (
                handle.as_ref().and_then(|handle| self.inner.get(handle)),
                self.shown(text(&node["name"]["value"])),
            );
            let role = match text(&node["role"]["value"]) {
                role if is_among(LEFT_OUT, role) => continue,
                _ if node["ignored"] == true && inner.is_none() => "none",
                "RootWebArea" => "none",
                "StaticText" => "text",
                _ if inner.is_some() => "iframe",
                "generic"
                    if property(node, "editable").is_string()
                        && *property(node, "focusable") == true =>
                {
                    "textbox"
                }
                "generic" | "image" if dom.is_some_and(|dom| clickable[source].contains(&dom)) => {
                    "clickable"
                }
                role => role,
            };
            if let Some(instead) = instead.filter(|_| role == "text") {
                name = self.shown(instead);
            } else if dom.is_some_and(|dom| around[source].contains(&dom)) {
                name.clear();
            }
            let is_empty = match role {
                "none" => true,
                "text" => above.contains(&name),
                _ => name.is_empty() && is_among(PLAIN, role),
            };
            let is_written = !is_empty && (!self.only_controls || is_among(CONTROLS, role));
            if is_written {
                lines += 1;
                if lines > MAX_LINES {
                    return out + &format!("[It is cut here, after {MAX_LINES} lines.]\n");
                }
                out += &format!("{}- {role}", "  ".repeat(MAX_INDENT.min(depth)));
                out.extend((!name.is_empty()).then(|| format!(" {}", Value::from(&*name))));
                out.extend(handle.map(|handle| format!(" [{}]", refer(handle))));
                let address = inner.map_or(text(property(node, "url")), |&inner| {
                    &self.sources[inner].0.frame.url
                });
                self.describe(
                    &mut out,
                    node,
                    instead.is_some() && role != "text",
                    if role == "image" { "" } else { address },
                );
            }
            let (depth, above) = if is_written {
                (depth + 1, name.into())
            } else {
                (depth, above)
            };
            stack.extend(inner.map(|&inner| (inner, root(inner), depth, Arc::default())));
            let is_field = is_among(CLOSED, role) || *property(node, "editable") == "plaintext";
            if instead.is_none() && !is_field && role != "text" {
                stack.extend(
                    items(&node["childIds"])
                        .iter()
                        .rev()
                        .map(|child| (source, text(child), depth, above.clone())),
                );
            }
        }
        out
    }

    fn describe(&self, out: &mut String, node: &Value, is_secret: bool, address: &str) {
        for state in STATES {
            let _ = match property(node, state) {
                value if *value == true || *value == "true" => write!(out, " [{state}]"),
                value if *value == "mixed" => write!(out, " [{state}=mixed]"),
                _ => Ok(()),
            };
        }
        let _ = match &node["value"]["value"] {
            _ if is_secret => write!(out, " = {HIDDEN}"),
            Value::String(value) if !value.is_empty() => {
                write!(out, " = {}", Value::from(self.shown(value)))
            }
            Value::Number(value) => write!(out, " = {value}"),
            _ => Ok(()),
        };
        out.extend(
            address
                .starts_with("http")
                .then(|| format!(" {}", self.shown(address))),
        );
        out.push('\n');
    }
}
