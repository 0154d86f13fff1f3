//! An element of a page, and the operations that run on it inside the page.
//!
//! `element.js` implements those operations.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::Tab;
use super::frames::{Frame, NodeHandle, stale};
use super::keys::Key;
use crate::{Error, Result, text};

const SCRIPT: &str = include_str!("element.js");

pub struct Element {
    pub(super) tab: Tab,
    pub frame: Frame,
    pub handle: NodeHandle,
    /// What error messages call the element.
    pub name: String,
    /// The id of the element's JavaScript object in our isolated world.
    object_id: Value,
}

pub struct ElementInfo {
    /// The origin of the element's own frame.
    pub origin: String,
    pub is_file_input: bool,
    /// The state of a checkbox, a radio button or a switch. Other elements have none.
    pub checked: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Typing {
    AtOnce,
    KeyByKey,
}

impl Tab {
    /// Finds the element that a handle stands for. `name` is what error messages call it.
    pub async fn element(
        &self,
        frames: &[Frame],
        handle: &NodeHandle,
        name: &str,
    ) -> Result<Element> {
        let Some(frame) = frames.iter().find(|frame| frame.loader == handle.loader) else {
            return Err(stale(name));
        };
        let object_id = match self.resolve_node(frame, handle.node).await {
            Err(Error::Refused(_)) => return Err(stale(name)),
            resolved => resolved?,
        };
        Ok(Element {
            tab: self.clone(),
            frame: frame.clone(),
            handle: handle.clone(),
            name: name.into(),
            object_id,
        })
    }

    async fn resolve_node(&self, frame: &Frame, node: i64) -> Result<Value> {
        let world = self.isolated_world(&frame.session, &frame.id).await?;
        let params = json!({"backendNodeId": node, "executionContextId": world});
        let reply = self
            .call_in(&frame.session, "DOM.resolveNode", params)
            .await?;
        Ok(reply["object"]["objectId"].clone())
    }

    /// Whether a node has the focus. A document has it if anything in it does.
    pub async fn node_has_focus(&self, frames: &[Frame], handle: &NodeHandle) -> Result<bool> {
        self.ask_node(frames, handle, "hasFocus", &[]).await
    }

    /// Runs an operation that answers yes or no. A node that has left the page answers no.
    pub(super) async fn ask_node(
        &self,
        frames: &[Frame],
        handle: &NodeHandle,
        operation: &str,
        values: &[Value],
    ) -> Result<bool> {
        let answer = match self.element(frames, handle, "an element").await {
            Ok(element) => element.ask(operation, values).await,
            Err(error) => Err(error),
        };
        match answer {
            Err(Error::Missing(_)) => Ok(false),
            answer => answer,
        }
    }
}

impl Element {
    /// Runs an operation once. If the element is not ready, the result has a `retry` reason.
    pub(super) async fn run(&self, operation: &str, values: &[Value]) -> Result<Value> {
        let mut arguments = vec![json!({"value": operation})];
        arguments.extend(values.iter().map(|value| json!({"value": value})));
        let params = json!({
            "objectId": self.object_id,
            "functionDeclaration": SCRIPT,
            "arguments": arguments,
            "returnByValue": true,
        });
        let call = self
            .tab
            .call_in(&self.frame.session, "Runtime.callFunctionOn", params);
        let reply = match call.await {
            Err(Error::Refused(_)) => return Err(stale(&self.name)),
            reply => reply?,
        };

        if reply.get("exceptionDetails").is_some() {
            return Err(self.error("it is not an element of the usual kind"));
        }
        let result = &reply["result"]["value"];
        if result["gone"] == true {
            return Err(stale(&self.name));
        }
        if let Some(reason) = result["error"].as_str() {
            return Err(self.error(reason));
        }
        Ok(result.clone())
    }

    /// Runs an operation again and again, until the element is ready for it or time is up.
    async fn run_when_ready(&self, operation: &str, values: &[Value]) -> Result<Value> {
        let deadline = Instant::now() + self.tab.timeout;
        loop {
            let result = self.run(operation, values).await?;
            let Some(reason) = result["retry"].as_str() else {
                return Ok(result);
            };
            if Instant::now() > deadline {
                return Err(self.timeout_error(reason));
            }
            self.tab.yield_to_page().await;
        }
    }

    async fn ask(&self, operation: &str, values: &[Value]) -> Result<bool> {
        let result = self.run(operation, values).await?;
        Ok(result["answer"] == true)
    }

    /// The error for an action that cannot be done with this element.
    pub fn error(&self, reason: &str) -> Error {
        Error::Page(format!("that cannot be done with {}: {reason}", self.name))
    }

    pub(super) fn timeout_error(&self, reason: &str) -> Error {
        self.error(&format!("after {} s, {reason}", self.tab.timeout.as_secs()))
    }

    pub async fn describe(&self) -> Result<ElementInfo> {
        let info = self.run("describe", &[]).await?;
        Ok(ElementInfo {
            origin: text(&info["origin"]).into(),
            is_file_input: info["isFileInput"] == true,
            checked: info["checked"].as_bool(),
        })
    }

    pub async fn has_focus(&self) -> Result<bool> {
        self.ask("hasFocus", &[]).await
    }

    /// Gives the element the focus.
    ///
    /// An element that does not take it counts as gone: pages disable a form while they send it.
    pub async fn take_focus(&self) -> Result<()> {
        if !self.ask("takeFocus", &[]).await? {
            return Err(stale(&self.name));
        }
        Ok(())
    }

    /// Replaces the element's text by typing.
    pub async fn type_text(&self, text: &str, typing: Typing) -> Result<()> {
        let focused = self.run_when_ready("focusAndSelect", &[]).await?;
        if focused["isPicker"] == true {
            return self.set_value(text).await;
        }
        if text.is_empty() {
            let delete: Key = "Delete".parse()?;
            return self.tab.press(&delete).await;
        }
        if typing == Typing::AtOnce {
            return self
                .tab
                .execute("Input.insertText", json!({"text": text}))
                .await;
        }
        for letter in text.chars() {
            self.tab.press(&Key::from_char(letter)).await?;
        }
        Ok(())
    }

    /// Replaces a field's value without typing.
    pub async fn set_value(&self, text: &str) -> Result<()> {
        self.run("setValue", &[text.into()]).await?;
        Ok(())
    }

    /// Selects these options of a `<select>`, each by its label or its value.
    pub async fn select_options(&self, options: &[String]) -> Result<()> {
        let spellings: Value = options.iter().map(|option| json!([option])).collect();
        self.run_when_ready("selectOptions", &[spellings]).await?;
        Ok(())
    }

    /// Enters the first of `spellings` that fits the field, if its frame is still at `origin`.
    pub async fn fill(&self, origin: &str, spellings: &[String]) -> Result<()> {
        let values = [json!(origin), json!(spellings)];
        self.run_when_ready("fill", &values).await?;
        Ok(())
    }

    /// Has the element's text drawn as dots, until it is unmasked.
    pub async fn mask(&self) -> Result<()> {
        self.run("mask", &[]).await?;
        Ok(())
    }

    pub async fn unmask(&self) -> Result<()> {
        self.run("unmask", &[]).await?;
        Ok(())
    }

    /// Waits until the element's frame has been painted.
    pub async fn wait_for_paint(&self) -> Result<()> {
        self.tab
            .wait_for_paint(&self.frame.session, &self.frame.id)
            .await
    }
}
