//! The mouse. It goes to an element only once that is visible, still and uncovered, in its frame and each one around it.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Element, Frame, Tab};
use crate::veil::Veil;
use crate::{Error, Result};

const DRAG_STEPS: u8 = 5;

pub type Point = [f64; 2];

impl Element {
    /// Finds the element's point in the tab's window. To be pressed, it must be enabled and show no frame at that point.
    pub async fn aim(&self, frames: &[Frame], will_press: bool) -> Result<Point> {
        let (tab, mut owners, deadline) = (
            &self.tab,
            Vec::<Self>::new(),
            Instant::now() + self.tab.patience,
        );
        while let Some(owner) = tab
            .owner(frames, &owners.last().unwrap_or(self).frame)
            .await?
            && owners.len() < frames.len()
        {
            owners.push(tab.element(frames, &owner, &self.name).await?);
        }
        let mut last = Value::Null;
        loop {
            let own_point = self.run("point", &[will_press.into()]).await?;
            let mut point = own_point.clone();
            for owner in &owners {
                if point.get("not").is_none() {
                    point = owner.run("through", &[point]).await?;
                }
            }
            match point["x"].as_f64().zip(point["y"].as_f64()) {
                Some(found) if point == last => {
                    // The press would land in another document, whose site's grant has not been checked.
                    if will_press && self.shows_frame_at(frames, own_point).await? {
                        return Err(
                            self.cannot("it shows a frame; name an element inside that frame")
                        );
                    }
                    return Ok(found.into());
                }
                _ if Instant::now() > deadline && !last.is_null() => {
                    return Err(self.late(point["not"].as_str().unwrap_or("it is still moving")));
                }
                _ => last = point,
            }
            tab.breathe().await;
        }
    }

    /// Whether a frame lies at this point of the element's document, in a shadow tree of any kind too.
    async fn shows_frame_at(&self, frames: &[Frame], point: Value) -> Result<bool> {
        // A frame in another process is missing from `frames` if it does not answer.
        let has_frames = frames.len() > 1 || !self.tab.state().sessions.is_empty();
        if !has_frames {
            return Ok(false);
        }
        let survey = self.tab.survey().await?;
        let Some(document) = survey
            .documents
            .iter()
            .find(|document| document.frame.id == self.frame.id)
        else {
            return Err(self.cannot("its frame does not answer"));
        };
        let values = [point];
        for node in &document.nodes {
            if node.may_hold_frame()
                && node.has_area
                && self
                    .tab
                    .ask_node(
                        frames,
                        &document.frame.handle(node.id),
                        "shows_frame_at",
                        &values,
                    )
                    .await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Tab {
    async fn mouse(&self, kind: &str, [x, y]: Point, button: &str, count: u8) -> Result<()> {
        let held = match button {
            "left" if kind != "mouseReleased" => 1,
            "right" if kind != "mouseReleased" => 2,
            _ => 0,
        };
        let event = json!({"type": kind, "x": x, "y": y, "button": button, "buttons": held, "clickCount": count});
        self.call("Input.dispatchMouseEvent", event).await.map(drop)
    }

    pub async fn hover(&self, point: Point) -> Result<()> {
        self.mouse("mouseMoved", point, "none", 0).await
    }

    pub async fn click(&self, point: Point, button: &str, times: u8) -> Result<()> {
        self.hover(point).await?;
        for count in 1..=times {
            self.mouse("mousePressed", point, button, count).await?;
            self.mouse("mouseReleased", point, button, count).await?;
        }
        Ok(())
    }

    /// With no `point`, in the middle of the window.
    pub async fn wheel(&self, point: Option<Point>, [right, down]: Point) -> Result<()> {
        let [x, y] = point.unwrap_or([640.0, 400.0]);
        let event = json!({"type": "mouseWheel", "x": x, "y": y, "deltaX": right, "deltaY": down});
        self.call("Input.dispatchMouseEvent", event).await.map(drop)
    }

    /// It serves pages that follow the mouse, and those that use HTML's drag and drop.
    pub async fn drag(
        &self,
        frames: &[Frame],
        from: &Element,
        to: &Element,
        veil: &Veil,
    ) -> Result<()> {
        let start = from.aim(frames, true).await?;
        self.chromium.change(|state| state.dragged = None);
        self.call("Input.setInterceptDrags", json!({"enabled": true}))
            .await?;
        self.hover(start).await?;
        self.mouse("mousePressed", start, "left", 1).await?;
        let mut end = start;
        let carry = async {
            end = to.aim(frames, true).await?;
            for step in 1..=DRAG_STEPS {
                let between = |axis: usize| {
                    start[axis]
                        + (end[axis] - start[axis]) * f64::from(step) / f64::from(DRAG_STEPS)
                };
                self.mouse("mouseMoved", [between(0), between(1)], "left", 0)
                    .await?;
            }
            self.breathe().await;
            let Some(data) = self.chromium.change(|state| state.dragged.take()) else {
                return Ok(());
            };
            let is_secret = veil.holds(data.to_string().as_bytes());
            for kind in if is_secret {
                &["dragCancel"][..]
            } else {
                &["dragEnter", "dragOver", "drop"]
            } {
                self.call(
                    "Input.dispatchDragEvent",
                    json!({"type": kind, "x": end[0], "y": end[1], "data": data}),
                )
                .await?;
            }
            if is_secret {
                Err(Error::Invalid(
                    "what would be dragged holds a secret".into(),
                ))
            } else {
                Ok(())
            }
        };
        let carried = carry.await;
        self.chromium.send(
            &self.session,
            "Input.setInterceptDrags",
            json!({"enabled": false}),
        );
        carried.and(self.mouse("mouseReleased", end, "left", 1).await)
    }
}
