//! Writes the accessibility trees of a tab's frames as one compact outline, with a line and a
//! reference for each node that matters. No I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dormouse_base::clip;
use serde_json::Value;

use super::dom::{Document, Redactions};
use super::frames::NodeHandle;
use crate::redactor::{HIDDEN, PageRedactor};
use crate::{collapse_whitespace, items, text};

const MAX_LINES: usize = 20_000;
const MAX_TEXT_BYTES: usize = 500;
const MAX_INDENT: usize = 24;

/// The roles that are left out, with all their children.
const SKIPPED_ROLES: &str = "InlineTextBox LineBreak ListMarker";
/// The roles that, unless they have a name, say nothing that their children do not.
const WRAPPER_ROLES: &str = "none generic LabelText paragraph strong emphasis rowgroup \
    MenuListPopup group section sectionheader sectionfooter Legend code time mark LayoutTable \
    LayoutTableRow LayoutTableCell image";
/// The roles that an agent can act on.
const CONTROL_ROLES: &str = "button link textbox searchbox combobox listbox option checkbox radio \
    switch slider spinbutton tab menuitem menuitemcheckbox menuitemradio treeitem clickable Date \
    DateTime InputTime ColorWell DisclosureTriangle iframe";
/// The roles whose children are the browser's own parts of a field.
const FIELD_ROLES: &str = "textbox searchbox spinbutton slider Date DateTime InputTime";
/// The elements that are not worth calling clickable, even if they listen for clicks.
const NEVER_CLICKABLE_TAGS: &str = "html body label #document";
const STATES: [&str; 8] = [
    "checked", "pressed", "selected", "expanded", "disabled", "required", "focused", "modal",
];

pub struct Outline<'a> {
    /// The frames, the main one first.
    frames: Vec<FrameTree<'a>>,
    /// For each element that shows a frame, that frame's index in `frames`.
    frames_by_owner: HashMap<NodeHandle, usize>,
    redactor: &'a PageRedactor,
    only_controls: bool,
}

/// One frame's accessibility tree, with what its document adds to that.
struct FrameTree<'a> {
    document: &'a Document,
    /// The array of accessibility nodes, the root first.
    nodes: Value,
    redactions: Redactions,
    /// The DOM nodes that listen for clicks.
    clickable: HashSet<i64>,
    /// The DOM nodes that contain a secret field. A name that Chromium makes of such a node's
    /// contents has the field's value in it.
    around_secrets: HashSet<i64>,
}

/// An accessibility node that is still to be visited.
struct Visit<'a> {
    frame: usize,
    id: &'a str,
    depth: usize,
    /// The name in the line that the node is written under.
    parent_name: Arc<str>,
}

/// An accessibility node as the outline shows it.
struct Entry<'a> {
    node: &'a Value,
    handle: Option<NodeHandle>,
    role: &'a str,
    name: String,
    /// The index of the frame that the node shows.
    inner_frame: Option<usize>,
    is_redacted: bool,
}

impl<'a> Outline<'a> {
    pub fn new(redactor: &'a PageRedactor, only_controls: bool) -> Self {
        Self {
            frames: Vec::new(),
            frames_by_owner: HashMap::new(),
            redactor,
            only_controls,
        }
    }

    /// Adds a frame's accessibility nodes. The main frame, which has no owner, must come first.
    pub fn add_frame(
        &mut self,
        document: &'a Document,
        owner: Option<NodeHandle>,
        nodes: Value,
        redactions: Redactions,
    ) {
        if let Some(owner) = owner {
            self.frames_by_owner.insert(owner, self.frames.len());
        }
        self.frames.push(FrameTree {
            document,
            nodes,
            clickable: clickable_nodes(document),
            around_secrets: nodes_around_secrets(document, &redactions),
            redactions,
        });
    }

    /// Writes the outline. `reference_for` gives a node the name by which an agent refers to it.
    pub fn write(&self, mut reference_for: impl FnMut(NodeHandle) -> String) -> String {
        let mut outline = String::new();
        if self.frames.is_empty() {
            return outline;
        }
        // Each node is visited once, even if the browser reports a tree with a cycle.
        let mut unvisited: Vec<_> = self.frames.iter().map(FrameTree::nodes_by_id).collect();
        let mut stack = vec![self.visit_root(0, 0)];
        let mut lines = 0;

        while let Some(visit) = stack.pop() {
            let Some(node) = unvisited[visit.frame].remove(visit.id) else {
                continue;
            };
            let Some(mut entry) = self.entry(&self.frames[visit.frame], node) else {
                continue;
            };

            let mut depth = visit.depth;
            let mut parent_name = visit.parent_name;
            if self.deserves_line(&entry, &parent_name) {
                lines += 1;
                if lines > MAX_LINES {
                    return outline + &format!("[It is cut here, after {MAX_LINES} lines.]\n");
                }
                let reference = entry.handle.take().map(&mut reference_for);
                self.write_line(&mut outline, &entry, depth, reference);
                depth += 1;
                parent_name = entry.name.as_str().into();
            }

            if let Some(inner_frame) = entry.inner_frame {
                stack.push(self.visit_root(inner_frame, depth));
            }
            if !entry.shows_children() {
                continue;
            }
            for child in items(&node["childIds"]).iter().rev() {
                stack.push(Visit {
                    frame: visit.frame,
                    id: text(child),
                    depth,
                    parent_name: parent_name.clone(),
                });
            }
        }
        outline
    }

    fn visit_root(&self, frame: usize, depth: usize) -> Visit<'_> {
        Visit {
            frame,
            id: text(&self.frames[frame].nodes[0]["nodeId"]),
            depth,
            parent_name: Arc::default(),
        }
    }

    /// Works out how to show a node. Returns `None` if it is left out with all its children.
    fn entry<'n>(&self, frame: &FrameTree<'_>, node: &'n Value) -> Option<Entry<'n>> {
        let dom_node = node["backendDOMNodeId"].as_i64();
        let handle = dom_node.map(|id| frame.document.frame.handle(id));
        let inner_frame = handle
            .as_ref()
            .and_then(|handle| self.frames_by_owner.get(handle));
        let redaction = dom_node.and_then(|id| frame.redactions.get(&id));
        let is_clickable = dom_node.is_some_and(|id| frame.clickable.contains(&id));
        let is_around_secret = dom_node.is_some_and(|id| frame.around_secrets.contains(&id));

        let role = match text(&node["role"]["value"]) {
            role if is_among(SKIPPED_ROLES, role) => return None,
            _ if node["ignored"] == true && inner_frame.is_none() => "none",
            "RootWebArea" => "none",
            "StaticText" => "text",
            _ if inner_frame.is_some() => "iframe",
            "generic" if is_editor(node) => "textbox",
            "generic" | "image" if is_clickable => "clickable",
            role => role,
        };
        let name = match redaction {
            Some(redacted) if role == "text" => self.display_text(redacted),
            _ if is_around_secret => String::new(),
            _ => self.display_text(text(&node["name"]["value"])),
        };
        Some(Entry {
            node,
            handle,
            role,
            name,
            inner_frame: inner_frame.copied(),
            is_redacted: redaction.is_some(),
        })
    }

    fn deserves_line(&self, entry: &Entry<'_>, parent_name: &str) -> bool {
        if self.only_controls && !is_among(CONTROL_ROLES, entry.role) {
            return false;
        }
        match entry.role {
            "none" => false,
            "text" => !parent_name.contains(&entry.name),
            role => !entry.name.is_empty() || !is_among(WRAPPER_ROLES, role),
        }
    }

    /// Writes a line such as `- textbox "Email" [e12] [required] = "ada@mail.test"`.
    fn write_line(
        &self,
        outline: &mut String,
        entry: &Entry<'_>,
        depth: usize,
        reference: Option<String>,
    ) {
        let indent = "  ".repeat(depth.min(MAX_INDENT));
        outline.extend([indent.as_str(), "- ", entry.role]);
        if !entry.name.is_empty() {
            outline.extend([" ", quoted(&entry.name).as_str()]);
        }
        if let Some(reference) = reference {
            outline.extend([" [", reference.as_str(), "]"]);
        }
        for state in STATES {
            let value = property(entry.node, state);
            if *value == true || *value == "true" {
                outline.extend([" [", state, "]"]);
            } else if *value == "mixed" {
                outline.extend([" [", state, "=mixed]"]);
            }
        }
        if let Some(value) = self.value_of(entry) {
            outline.extend([" = ", value.as_str()]);
        }
        if let Some(url) = self.url_of(entry) {
            outline.extend([" ", url.as_str()]);
        }
        outline.push('\n');
    }

    fn value_of(&self, entry: &Entry<'_>) -> Option<String> {
        if entry.is_redacted && entry.role != "text" {
            return Some(HIDDEN.into());
        }
        match &entry.node["value"]["value"] {
            Value::String(value) if !value.is_empty() => Some(quoted(&self.display_text(value))),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }

    /// The URL of a link or a frame.
    fn url_of(&self, entry: &Entry<'_>) -> Option<String> {
        let url = match entry.inner_frame {
            Some(index) => self.frames[index].document.frame.url.as_str(),
            None => text(property(entry.node, "url")),
        };
        if entry.role == "image" || !url.starts_with("http") {
            return None;
        }
        Some(self.display_text(url))
    }

    /// Redacts a text, and makes one short line of it.
    fn display_text(&self, text: &str) -> String {
        let redacted = self.redactor.hide(text);
        clip(&collapse_whitespace(&redacted), MAX_TEXT_BYTES)
    }
}

impl FrameTree<'_> {
    fn nodes_by_id(&self) -> HashMap<&str, &Value> {
        let nodes = items(&self.nodes).iter();
        nodes.map(|node| (text(&node["nodeId"]), node)).collect()
    }
}

impl Entry<'_> {
    fn shows_children(&self) -> bool {
        let is_field =
            is_among(FIELD_ROLES, self.role) || *property(self.node, "editable") == "plaintext";
        !self.is_redacted && !is_field && self.role != "text"
    }
}

fn clickable_nodes(document: &Document) -> HashSet<i64> {
    document
        .nodes
        .iter()
        .filter(|node| node.is_clickable && !is_among(NEVER_CLICKABLE_TAGS, &node.name))
        .map(|node| node.id)
        .collect()
}

/// Finds all the ancestors of the redacted fields.
fn nodes_around_secrets(document: &Document, redactions: &Redactions) -> HashSet<i64> {
    let mut ancestors = HashSet::new();
    // Going backwards visits every node before its parent.
    for node in document.nodes.iter().rev() {
        let is_secret_field = !node.is_text() && redactions.contains_key(&node.id);
        let holds_secret = is_secret_field || ancestors.contains(&node.id);
        if holds_secret && let Some(parent) = node.parent {
            ancestors.insert(document.nodes[parent].id);
        }
    }
    ancestors
}

/// Whether `word` is in a list that is separated by spaces.
fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|other| other == word)
}

/// Whether the node is the root of a `contenteditable` area.
fn is_editor(node: &Value) -> bool {
    property(node, "editable").is_string() && *property(node, "focusable") == true
}

fn property<'a>(node: &'a Value, name: &str) -> &'a Value {
    let properties = items(&node["properties"]);
    match properties.iter().find(|property| property["name"] == name) {
        Some(property) => &property["value"]["value"],
        None => &Value::Null,
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
