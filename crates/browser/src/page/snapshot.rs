//! Captures the documents of all of a tab's frames, and decodes Chromium's format for them.
//!
//! That format has one array for each property of the nodes. Its strings are indexes into a table.

use futures_util::future::join_all;
use serde_json::{Value, json};
use url::Url;

use super::Tab;
use super::dom::{Document, MAX_TEXT_BYTES, Node};
use super::frames::Frame;
use crate::{Error, Result, items, text};

/// A document's base URL is limited, since every relative link repeats it.
const MAX_BASE_BYTES: usize = 8192;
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

pub struct DomSnapshot {
    pub frames: Vec<Frame>,
    pub documents: Vec<Document>,
    /// The sessions of the frames that have not answered, and whose documents are missing.
    pub unresponsive_sessions: Vec<String>,
}

impl Tab {
    /// Captures every frame that answers. Only the main frame has to.
    pub async fn snapshot_dom(&self) -> Result<DomSnapshot> {
        let frames = self.frames().await?;
        let mut sessions: Vec<&str> = frames.iter().map(|frame| frame.session.as_str()).collect();
        sessions.dedup();

        let mut unresponsive_sessions = self.state().frame_sessions;
        let mut calls = Vec::new();
        for session in &sessions {
            calls.push(self.capture_session(session));
        }
        let replies = join_all(calls).await;

        let mut documents = Vec::new();
        let mut bytes_left = MAX_TEXT_BYTES;
        for (index, reply) in replies.into_iter().enumerate() {
            let reply = match reply {
                Ok(reply) => reply,
                Err(error) if index == 0 => return Err(error),
                Err(_) => continue,
            };
            unresponsive_sessions.retain(|session| session != sessions[index]);
            documents.extend(decode_documents(&reply, &frames, &mut bytes_left)?);
        }
        Ok(DomSnapshot {
            frames,
            documents,
            unresponsive_sessions,
        })
    }

    async fn capture_session(&self, session: &str) -> Result<Value> {
        let tab = if session == self.session {
            self.clone()
        } else {
            self.with_short_timeout()
        };
        let params = json!({"computedStyles": ["visibility", "display"]});
        tab.call_in(session, "DOMSnapshot.captureSnapshot", params)
            .await
    }
}

/// Decodes those documents of one session that belong to a known frame.
fn decode_documents(
    reply: &Value,
    frames: &[Frame],
    bytes_left: &mut usize,
) -> Result<Vec<Document>> {
    let mut decoder = Decoder {
        strings: items(&reply["strings"]),
        bytes_left,
    };
    let mut documents = Vec::new();
    for document in items(&reply["documents"]) {
        let frame_id = decoder.string(&document["frameId"]);
        let Some(frame) = frames.iter().find(|frame| frame.id == frame_id) else {
            continue;
        };
        let Some(nodes) = decoder.nodes(document) else {
            return Err(Error::Page(format!(
                "the page has over {} MiB of text",
                MAX_TEXT_BYTES >> 20
            )));
        };
        documents.push(Document {
            frame: frame.clone(),
            base: decoder.base_url(document),
            nodes,
        });
    }
    Ok(documents)
}

/// Decodes nodes. A method returns `None` if the text is over its limit or the reply is malformed.
struct Decoder<'a> {
    strings: &'a [Value],
    /// How much more text may be copied. The table has each string only once, however many nodes
    /// use it, so the size of the reply is no bound.
    bytes_left: &'a mut usize,
}

impl<'a> Decoder<'a> {
    fn string(&self, index: &Value) -> &'a str {
        let strings = self.strings;
        let entry = as_index(index).and_then(|index| strings.get(index));
        entry.map_or("", text)
    }

    fn copy_string(&mut self, index: &Value) -> Option<String> {
        let string = self.string(index);
        *self.bytes_left = self.bytes_left.checked_sub(string.len())?;
        Some(string.to_owned())
    }

    fn base_url(&self, document: &Value) -> Option<Url> {
        let base = self.string(&document["baseURL"]);
        if base.len() > MAX_BASE_BYTES {
            return None;
        }
        base.parse().ok()
    }

    fn nodes(&mut self, document: &Value) -> Option<Vec<Node>> {
        let columns = &document["nodes"];
        let mut nodes = Vec::new();
        for (index, id) in items(&columns["backendNodeId"]).iter().enumerate() {
            nodes.push(self.node(columns, index, id.as_i64()?)?);
        }

        // These columns list only the nodes that have the property.
        for column in [&columns["inputValue"], &columns["textValue"]] {
            for (index, value) in items(&column["index"]).iter().zip(items(&column["value"])) {
                nodes.get_mut(as_index(index)?)?.text = self.copy_string(value)?;
            }
        }
        for index in items(&columns["isClickable"]["index"]) {
            nodes.get_mut(as_index(index)?)?.is_clickable = true;
        }

        self.apply_layout(&document["layout"], &mut nodes)?;
        Some(nodes)
    }

    fn node(&mut self, columns: &Value, index: usize, id: i64) -> Option<Node> {
        let mut attributes = Vec::new();
        let (pairs, _) = items(&columns["attributes"][index]).as_chunks::<2>();
        for [name, value] in pairs {
            let name = self.string(name);
            if let Some(kept) = KEPT_ATTRIBUTES.into_iter().find(|kept| *kept == name) {
                attributes.push((kept, self.copy_string(value)?));
            }
        }

        let mut node = Node {
            id,
            parent: as_index(&columns["parentIndex"][index]).filter(|&parent| parent < index),
            name: self
                .copy_string(&columns["nodeName"][index])?
                .to_lowercase(),
            attributes,
            ..Node::default()
        };
        if node.is_text() {
            node.text = self.copy_string(&columns["nodeValue"][index])?;
        }
        Some(node)
    }

    fn apply_layout(&self, layout: &Value, nodes: &mut [Node]) -> Option<()> {
        for (row, index) in items(&layout["nodeIndex"]).iter().enumerate() {
            let node = nodes.get_mut(as_index(index)?)?;

            // The styles are in the order in which they were asked for.
            let styles = &layout["styles"][row];
            node.is_visible = self.string(&styles[0]) == "visible";
            node.is_inline = self.string(&styles[1]).starts_with("inline");

            let bounds = &layout["bounds"][row];
            let width = bounds[2].as_f64().unwrap_or_default();
            let height = bounds[3].as_f64().unwrap_or_default();
            node.has_area = width > 1.0 && height > 1.0;
        }
        Some(())
    }
}

fn as_index(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}
