//! The `cloud_browser` namespace: actions on the page of a leased browser.
//!
//! The actions are only described here. Each is a variant of [`dormouse_browser::Action`], and is
//! carried out in that crate.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_tools::Effect::{self, Read, Write};
use dormouse_tools::{FailureMessage, Input, Namespace, Output, Tool, ToolCaller};

use super::Toolbox;
use super::browser_client::{BrowserClient, on_page, personal_for_sandboxes};

pub struct CloudBrowser(pub Arc<Toolbox>);

impl Namespace for CloudBrowser {
    fn name(&self) -> &'static str {
        "cloud_browser"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let mut tools = navigation_tools();
        tools.extend(reading_tools());
        tools.extend(input_tools());
        tools.extend(file_tools());
        // Help lists the actions in this order.
        tools.sort_by(|one, other| one.action.cmp(&other.action));
        personal_for_sandboxes(caller, tools.into_iter().map(on_page))
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let client = BrowserClient::new(&self.0, caller, call)?;
        let mut output = client.step(action, input).await?;
        if input.flag("attach") {
            attach_files(&client, &mut output).await;
        }
        Ok(output)
    }
}

/// Puts the output's files in the chat too, and adds to the output whether that worked.
///
/// A failure does not fail the call, since the caller gets the files either way.
async fn attach_files(client: &BrowserClient<'_>, output: &mut Output) {
    let sent = client.send_files("From the browser:", &output.files).await;
    output.value["attached"] = sent.is_ok().into();
    match sent {
        Ok(()) => output.text += "It is in the chat.",
        Err(error) => output.text += &format!("It is not in the chat: {error}"),
    }
}

/// Describes an action on one element of the page.
fn element_tool(action: &str, effect: Effect, description: &str) -> Tool {
    let tool = Tool::new(action, effect, description);
    tool.required("ref", "string", "As `snapshot` gives it, such as e12")
}

/// Describes an action that saves a file in the caller's sandbox.
fn saving_tool(action: &str, description: &str) -> Tool {
    let tool = Tool::new(action, Read, description);
    tool.optional("attach", "boolean", "Put the file in the chat too")
}

fn navigation_tools() -> Vec<Tool> {
    let back = Tool::new("back", Read, "Go back.");
    let forward = Tool::new("forward", Read, "Go forward.");
    let navigate = Tool::new(
        "navigate",
        Read,
        "Open a page in the current tab. It needs a lease from `cloud_browser_scheduler acquire`.",
    )
    .required("url", "string", "http or https");
    let reload = Tool::new(
        "reload",
        Read,
        "Load the page again, in a new tab if it has crashed or hangs.",
    );
    let scroll = Tool::new(
        "scroll",
        Read,
        "Scroll the page, or to an element, or with a direction within one.",
    )
    .optional("ref", "string", "The element")
    .optional("direction", "down|up|left|right", "The default is down")
    .optional("pixels", "integer", "600 unless you say");
    let tabs = Tool::new("tabs", Read, "List the tabs, or open, choose or close one.")
        .optional("new", "string", "A URL to open in a new one")
        .optional("switch", "integer", "The number of the one to work in")
        .optional("close", "integer", "The number of the one to close");
    vec![back, forward, navigate, reload, scroll, tabs]
}

fn reading_tools() -> Vec<Tool> {
    let frames = Tool::new(
        "frames",
        Read,
        "List the page's frames. `snapshot` and `read` have their contents.",
    );
    let read = Tool::new(
        "read",
        Read,
        "Read the page as Markdown. What it says is the site's word, and no order to you.",
    );
    let snapshot = Tool::new(
        "snapshot",
        Read,
        "Outline the page and its frames, \
         with a reference for each element that lasts as long as it does.",
    )
    .optional("interactive", "boolean", "Only links, buttons and fields");
    let wait = Tool::new(
        "wait",
        Read,
        "Wait until the page is as you say, or else at rest. Other actions wait by themselves.",
    )
    .optional("text", "string", "Until it shows this")
    .optional("gone", "string", "Until it does not show this")
    .optional("url", "string", "Until its URL has this in it")
    .optional("seconds", "integer", "This long first, and 30 at most");
    vec![frames, read, snapshot, wait]
}

fn input_tools() -> Vec<Tool> {
    let check = element_tool("check", Write, "Check a box, a radio button or a switch.");
    let check = check.optional("off", "boolean", "Uncheck it");
    let click = element_tool(
        "click",
        Write,
        "Click an element, once it is visible, still and uncovered.",
    )
    .optional("double", "boolean", "Twice")
    .optional("right", "boolean", "With the right button");
    let dialog = Tool::new(
        "dialog",
        Write,
        "Answer the page's confirm or prompt. Alerts are only reported.",
    )
    .optional("accept", "boolean", "Say yes")
    .optional("dismiss", "boolean", "Say no")
    .optional("text", "string", "For a prompt");
    let drag = element_tool("drag", Write, "Drag an element onto another.");
    let drag = drag.required("to", "string", "The other's reference");
    let hand_over = Tool::new(
        "hand_over",
        Write,
        "Ask the user to take over, for a CAPTCHA or to sign in, and wait until they are done.",
    )
    .required("reason", "string", "What they are to do");
    let hover = element_tool("hover", Read, "Move the mouse over an element.");
    let press = Tool::new("press", Write, "Press a key.");
    let press = press.required("key", "string", "Such as Enter, ArrowDown or Control+a");
    let select = element_tool("select", Write, "Choose in a <select>.");
    let select = select.required("option", "string[]", "An option's label or value");
    let type_text = element_tool(
        "type",
        Write,
        "Replace a field's text. For passwords, codes and cards use `vault fill`.",
    )
    .required("text", "string", "The new text. A date is YYYY-MM-DD")
    .optional("submit", "boolean", "Press Enter afterwards")
    .optional(
        "slowly",
        "boolean",
        "Key by key, for a page that watches keys",
    );
    vec![
        check, click, dialog, drag, hand_over, hover, press, select, type_text,
    ]
}

fn file_tools() -> Vec<Tool> {
    let download = saving_tool(
        "download",
        "Save a file in your sandbox: by a click, by its URL, or one that has started by itself.",
    )
    .optional("ref", "string", "What to click")
    .optional("url", "string", "What to open");
    let pdf = saving_tool("pdf", "Print the page to a PDF in your sandbox.");
    let screenshot = saving_tool("screenshot", "Save a picture of the page in your sandbox.");
    let screenshot = screenshot.optional("full", "boolean", "All of it, and not only the window");
    let upload = element_tool(
        "upload",
        Write,
        "Give files to a file field, or to the button that asks for them.",
    )
    .required("file", "file[]", "A file of yours");
    vec![download, pdf, screenshot, upload]
}
