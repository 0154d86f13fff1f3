//! The mouse. It goes to an element only once that element is visible, still and uncovered, both
//! in its own frame and in each frame around it.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::Tab;
use super::element::Element;
use super::frames::Frame;
use crate::redactor::PageRedactor;
use crate::{Error, Result};

const DRAG_STEPS: u8 = 5;
const WINDOW_MIDDLE: Point = Point { x: 640.0, y: 400.0 };

/// A position in the tab's window, in CSS pixels.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

/// How far to scroll, in CSS pixels.
#[derive(Clone, Copy, PartialEq)]
pub struct ScrollDistance {
    pub right: f64,
    pub down: f64,
}

/// What the mouse is about to do at an element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PointerIntent {
    Hover,
    /// The element must also be enabled, and show no frame at that point.
    Press,
}

#[derive(Clone, Copy)]
pub struct Click {
    pub is_right: bool,
    pub is_double: bool,
}

#[derive(Clone, Copy)]
enum Button {
    None,
    Left,
    Right,
}

impl ScrollDistance {
    pub const NONE: Self = Self {
        right: 0.0,
        down: 0.0,
    };
}

impl Click {
    /// A single click of the left button.
    pub const PLAIN: Self = Self {
        is_right: false,
        is_double: false,
    };
}

impl Button {
    fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Left => "left",
            Self::Right => "right",
        }
    }

    /// The button's bit in the set of buttons that are held down.
    fn bit(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Left => 1,
            Self::Right => 2,
        }
    }
}

impl Point {
    fn from_json(value: &Value) -> Option<Self> {
        Some(Self {
            x: value["x"].as_f64()?,
            y: value["y"].as_f64()?,
        })
    }

    /// Where a drag from this point to `end` is after `step` steps.
    fn dragged_towards(self, end: Self, step: u8) -> Self {
        let between =
            |from: f64, to: f64| from + (to - from) * f64::from(step) / f64::from(DRAG_STEPS);
        Self {
            x: between(self.x, end.x),
            y: between(self.y, end.y),
        }
    }
}

impl Element {
    /// Scrolls the element into view, waits until it is still, and returns its point in the window.
    pub async fn locate(&self, frames: &[Frame], intent: PointerIntent) -> Result<Point> {
        let deadline = Instant::now() + self.tab.timeout;
        let will_press = intent == PointerIntent::Press;
        let owners = self.frame_owners(frames).await?;

        let mut previous = Value::Null;
        loop {
            let in_frame = self.run("locate", &[will_press.into()]).await?;
            let in_window = translate_to_window(&owners, in_frame.clone()).await?;

            if in_window == previous
                && let Some(point) = Point::from_json(&in_window)
            {
                // The press would land in another document, whose grant has not been checked.
                if will_press && self.shows_frame_at(frames, in_frame).await? {
                    return Err(self.error("it shows a frame; name an element inside that frame"));
                }
                return Ok(point);
            }
            if Instant::now() > deadline && !previous.is_null() {
                let reason = in_window["retry"].as_str().unwrap_or("it is still moving");
                return Err(self.timeout_error(reason));
            }
            previous = in_window;
            self.tab.yield_to_page().await;
        }
    }

    /// The elements that show this element's frame and each frame around it, innermost first.
    async fn frame_owners(&self, frames: &[Frame]) -> Result<Vec<Self>> {
        let mut owners: Vec<Self> = Vec::new();
        loop {
            let outermost = owners.last().unwrap_or(self);
            let Some(handle) = self.tab.frame_owner(frames, &outermost.frame).await? else {
                return Ok(owners);
            };
            // The browser could report frames that are each other's parents.
            if owners.len() >= frames.len() {
                return Ok(owners);
            }
            let owner = self.tab.element(frames, &handle, &self.name).await?;
            owners.push(owner);
        }
    }

    /// Whether a frame lies at this point of the element's document, in any shadow tree too.
    async fn shows_frame_at(&self, frames: &[Frame], point: Value) -> Result<bool> {
        // A frame in another process is missing from `frames` if it does not answer.
        let has_frames = frames.len() > 1 || !self.tab.state().frame_sessions.is_empty();
        if !has_frames {
            return Ok(false);
        }

        let snapshot = self.tab.snapshot_dom().await?;
        let own = snapshot
            .documents
            .iter()
            .find(|document| document.frame.id == self.frame.id);
        let Some(document) = own else {
            return Err(self.error("its frame does not answer"));
        };
        let values = [point];
        for node in &document.nodes {
            if !node.may_hold_frame() || !node.has_area {
                continue;
            }
            let handle = document.frame.handle(node.id);
            if self
                .tab
                .ask_node(frames, &handle, "showsFrameAt", &values)
                .await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Carries a point outwards through the frames' owners. A reason to retry is passed on unchanged.
async fn translate_to_window(owners: &[Element], mut point: Value) -> Result<Value> {
    for owner in owners {
        if point.get("retry").is_some() {
            break;
        }
        point = owner.run("translatePoint", &[point]).await?;
    }
    Ok(point)
}

impl Tab {
    async fn mouse_event(&self, kind: &str, point: Point, button: Button, count: u8) -> Result<()> {
        let held = if kind == "mouseReleased" {
            0
        } else {
            button.bit()
        };
        let event = json!({
            "type": kind,
            "x": point.x,
            "y": point.y,
            "button": button.name(),
            "buttons": held,
            "clickCount": count,
        });
        self.execute("Input.dispatchMouseEvent", event).await
    }

    pub async fn hover(&self, point: Point) -> Result<()> {
        self.mouse_event("mouseMoved", point, Button::None, 0).await
    }

    pub async fn click(&self, point: Point, click: Click) -> Result<()> {
        let button = if click.is_right {
            Button::Right
        } else {
            Button::Left
        };
        let presses = if click.is_double { 2 } else { 1 };

        self.hover(point).await?;
        for count in 1..=presses {
            self.mouse_event("mousePressed", point, button, count)
                .await?;
            self.mouse_event("mouseReleased", point, button, count)
                .await?;
        }
        Ok(())
    }

    /// Turns the mouse wheel at a point, or else in the middle of the window.
    pub async fn scroll(&self, point: Option<Point>, distance: ScrollDistance) -> Result<()> {
        if distance == ScrollDistance::NONE {
            return Ok(());
        }
        let point = point.unwrap_or(WINDOW_MIDDLE);
        let event = json!({
            "type": "mouseWheel",
            "x": point.x,
            "y": point.y,
            "deltaX": distance.right,
            "deltaY": distance.down,
        });
        self.execute("Input.dispatchMouseEvent", event).await
    }

    /// Drags one element onto another, both on pages that follow the mouse and on those that use
    /// HTML's drag and drop.
    pub async fn drag(
        &self,
        frames: &[Frame],
        from: &Element,
        to: &Element,
        redactor: &PageRedactor,
    ) -> Result<()> {
        let start = from.locate(frames, PointerIntent::Press).await?;
        self.chromium.update(|state| state.drag_data = None);
        self.execute("Input.setInterceptDrags", json!({"enabled": true}))
            .await?;
        self.hover(start).await?;
        self.mouse_event("mousePressed", start, Button::Left, 1)
            .await?;

        // From here on the button is released whatever fails.
        let (end, dropped) = match to.locate(frames, PointerIntent::Press).await {
            Ok(end) => (end, self.move_and_drop(start, end, redactor).await),
            Err(error) => (start, Err(error)),
        };
        self.send("Input.setInterceptDrags", json!({"enabled": false}));
        let released = self
            .mouse_event("mouseReleased", end, Button::Left, 1)
            .await;
        dropped.and(released)
    }

    async fn move_and_drop(&self, start: Point, end: Point, redactor: &PageRedactor) -> Result<()> {
        for step in 1..=DRAG_STEPS {
            let point = start.dragged_towards(end, step);
            self.mouse_event("mouseMoved", point, Button::Left, 0)
                .await?;
        }
        self.yield_to_page().await;

        // Only HTML's drag and drop has data.
        let Some(data) = self.chromium.update(|state| state.drag_data.take()) else {
            return Ok(());
        };
        if redactor.holds(data.to_string().as_bytes()) {
            self.drag_event("dragCancel", end, &data).await?;
            return Err(Error::Invalid(
                "what would be dragged holds a secret".into(),
            ));
        }
        for kind in ["dragEnter", "dragOver", "drop"] {
            self.drag_event(kind, end, &data).await?;
        }
        Ok(())
    }

    async fn drag_event(&self, kind: &str, point: Point, data: &Value) -> Result<()> {
        let event = json!({"type": kind, "x": point.x, "y": point.y, "data": data});
        self.execute("Input.dispatchDragEvent", event).await
    }
}
