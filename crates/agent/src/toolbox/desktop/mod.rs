//! The `desktop` namespace: the screen, mouse and keyboard of the caller's own sandbox.

mod keyboard;
mod x11;

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_sandbox::Sandbox;
use dormouse_templates::desktop;
use dormouse_tools::Effect::{Read, Write};
use dormouse_tools::{FailureMessage, File, Input, Namespace, Output, Tool, ToolCaller};
use serde_json::json;

use self::x11::{Button, Display, Point, Size};
use super::browser_client::BrowserClient;
use super::{Toolbox, unknown_action};

const MAX_TEXT_CHARS: usize = 4000;
const DEFAULT_NOTCHES: u64 = 3;
const MAX_NOTCHES: u64 = 100;

pub struct Desktop(pub Arc<Toolbox>);

impl Namespace for Desktop {
    fn name(&self) -> &'static str {
        desktop::NAME
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let lacks = match self.sandbox_with_desktop(caller) {
            Some(_) => None,
            None => Some("it needs a sandbox of the `desktop` template"),
        };
        let tools = all_tools().into_iter();
        tools.map(|tool| tool.unavailable_if(lacks)).collect()
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let Some(sandbox) = self.sandbox_with_desktop(caller) else {
            return Err("your sandbox has no desktop".into());
        };
        let display = Display::new(sandbox.wake().await?);
        match action {
            "click" => click(&display, input).await,
            "drag" => drag(&display, input).await,
            "focus" => focus(&display, input).await,
            "launch" => launch(&display, input).await,
            "move" => move_mouse(&display, input).await,
            "press" => press(&display, input).await,
            "screenshot" => self.screenshot(&display, caller, call, input).await,
            "scroll" => scroll(&display, input).await,
            "type" => type_text(&display, input).await,
            "windows" => windows(&display).await,
            _ => Err(unknown_action(action)),
        }
    }
}

fn all_tools() -> Vec<Tool> {
    let click = point_tool("click", "Click at a point.")
        .optional("button", "left|middle|right", "The default is left")
        .optional("double", "boolean", "Twice");
    let drag = point_tool("drag", "Drag from one point to another.")
        .required("to_x", "integer", "Where to let go")
        .required("to_y", "integer", "Where to let go");
    let focus = Tool::new("focus", Write, "Bring a window to the front.");
    let focus = focus.required("window", "integer", "Its number in `windows`");
    let launch = Tool::new(
        "launch",
        Write,
        "Start a program, such as `xfce4-terminal`, `firefox-esr URL` or `xdg-open FILE`.",
    )
    .required("command", "string", "For a shell");
    let move_mouse = point_tool("move", "Move the mouse to a point.");
    let press = Tool::new("press", Write, "Press a key.");
    let press = press.required("key", "string", "Such as Enter, F5 or ctrl+c");
    let screenshot = Tool::new(
        "screenshot",
        Read,
        "Save a picture of the screen in your sandbox. Other actions take its pixels.",
    )
    .optional("attach", "boolean", "Put the file in the chat too");
    let scroll = point_tool("scroll", "Turn the wheel at a point.")
        .optional("direction", "down|up|left|right", "The default is down")
        .optional("notches", "integer", "3 unless you say, and 100 at most");
    let type_text = Tool::new("type", Write, "Type into the window that has the focus.")
        .required("text", "string", "Up to 4,000 letters")
        .optional("submit", "boolean", "Press Enter afterwards");
    let windows = Tool::new("windows", Read, "List the windows, with their places.");
    vec![
        click, drag, focus, launch, move_mouse, press, screenshot, scroll, type_text, windows,
    ]
}

/// Describes an action at a point of the screen.
fn point_tool(action: &str, description: &str) -> Tool {
    Tool::new(action, Write, description)
        .required("x", "integer", "Pixels from the left")
        .required("y", "integer", "Pixels from the top")
}

impl Desktop {
    /// The caller's sandbox, if it has one and that has a desktop.
    fn sandbox_with_desktop(&self, caller: &ToolCaller) -> Option<Arc<Sandbox>> {
        let id = caller.sandbox.as_ref()?;
        match self.0.context.sandboxes.get(id) {
            Ok(sandbox) if sandbox.spec.image.has_service(desktop::NAME) => Some(sandbox),
            _ => None,
        }
    }

    async fn screenshot(
        &self,
        display: &Display,
        caller: &ToolCaller,
        call: &CallId,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let png = display.screenshot().await?;
        let Some(Size { width, height }) = Size::of_png(&png) else {
            return Err("the screen gave no picture".into());
        };
        let text = format!("The screen is {width} by {height} pixels.");
        let mut output = Output::new(text, json!({"height": height, "width": width}));
        output.files.push(File::new("screen.png", png));

        if input.flag("attach") {
            let client = BrowserClient::new(&self.0, caller, call)?;
            client
                .send_files("From the desktop:", &output.files)
                .await?;
        }
        Ok(output)
    }
}

async fn click(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let point = point_argument(input, "x", "y", display.size().await?)?;
    let button = match input.text("button") {
        "middle" => Button::Middle,
        "right" => Button::Right,
        _ => Button::Left,
    };
    let times = if input.flag("double") { 2 } else { 1 };
    display.click(point, button, times).await?;
    Ok(done())
}

async fn drag(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let screen = display.size().await?;
    let from = point_argument(input, "x", "y", screen)?;
    let to = point_argument(input, "to_x", "to_y", screen)?;
    display.drag(from, to).await?;
    Ok(done())
}

async fn focus(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let window = input.number("window").unwrap_or_default();
    display.focus(window).await?;
    Ok(done())
}

async fn launch(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    display.launch(input.text("command")).await?;
    Ok(done())
}

async fn move_mouse(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let point = point_argument(input, "x", "y", display.size().await?)?;
    display.move_mouse(point).await?;
    Ok(done())
}

async fn press(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    display.press(input.text("key")).await?;
    Ok(done())
}

async fn scroll(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let point = point_argument(input, "x", "y", display.size().await?)?;
    let wheel = match input.text("direction") {
        "up" => Button::WheelUp,
        "left" => Button::WheelLeft,
        "right" => Button::WheelRight,
        _ => Button::WheelDown,
    };
    let notches = input.number("notches").unwrap_or(DEFAULT_NOTCHES);
    let notches = notches.clamp(1, MAX_NOTCHES);
    display.scroll(point, wheel, notches).await?;
    Ok(done())
}

async fn type_text(display: &Display, input: &Input) -> Result<Output, FailureMessage> {
    let mut text = input.text("text").to_owned();
    if text.chars().count() > MAX_TEXT_CHARS {
        return Err("that is over 4,000 letters; write a file instead".into());
    }
    if input.flag("submit") {
        text.push('\n');
    }
    display.type_text(&text).await?;
    Ok(done())
}

async fn windows(display: &Display) -> Result<Output, FailureMessage> {
    let windows = display.windows().await?;
    let described = windows.iter().map(|window| json!(window)).collect();
    Ok(Output::list(described, "No window is open."))
}

/// The point whose coordinates are the arguments with these names. It must be on the screen.
fn point_argument(
    input: &Input,
    x_name: &str,
    y_name: &str,
    screen: Size,
) -> Result<Point, FailureMessage> {
    let Size { width, height } = screen;
    if let Some(x) = input.number(x_name)
        && let Some(y) = input.number(y_name)
        && x < width
        && y < height
    {
        return Ok(Point { x, y });
    }
    Err(format!("that point is off the screen, which is {width} by {height} pixels").into())
}

fn done() -> Output {
    Output::new("Done.", json!({}))
}
