//! The mouse and the keyboard.
//!
//! They may replace what a secret field holds, but never move it elsewhere or edit it.

use dormouse_api::browser::Access;
use serde_json::json;

use crate::attempt::Attempt;
use crate::page::{
    Click, Document, DomSnapshot, Element, Frame, Key, Point, PointerIntent, ScrollDistance, Tab,
    Typing,
};
use crate::{Error, Result};

const DEFAULT_SCROLL_PIXELS: u32 = 600;
const MAX_KEY_BY_KEY_BYTES: usize = 1000;

pub struct TextInput<'a> {
    pub text: &'a str,
    pub typing: Typing,
    pub presses_enter: bool,
}

impl TextInput<'_> {
    fn check(&self) -> Result<()> {
        if self.typing == Typing::AtOnce {
            return Ok(());
        }
        if self.text.len() > MAX_KEY_BY_KEY_BYTES {
            return Err(Error::Invalid(format!(
                "`--slowly` takes up to {MAX_KEY_BY_KEY_BYTES} bytes"
            )));
        }
        // The keys after a tab would go to another element, which may hold a secret or be in
        // another site's frame.
        if self.text.contains('\t') {
            return Err(Error::Invalid(
                "`--slowly` types no tab; use `press Tab`".into(),
            ));
        }
        Ok(())
    }

    async fn send(&self, tab: &Tab, element: &Element) -> Result<()> {
        element.type_text(self.text, self.typing).await?;
        if self.presses_enter {
            tab.press(&Key::enter()).await?;
        }
        Ok(())
    }
}

impl Attempt<'_> {
    /// Finds an element, and checks that the agent may act in its frame.
    pub(super) async fn element_to_act_on(&self, reference: &str) -> Result<Element> {
        let frames = self.tab.frames().await?;
        self.element(&frames, reference, Access::Act).await
    }

    async fn locate(
        &self,
        frames: &[Frame],
        reference: &str,
        intent: PointerIntent,
    ) -> Result<Point> {
        let access = match intent {
            PointerIntent::Hover => Access::Read,
            PointerIntent::Press => Access::Act,
        };
        let element = self.element(frames, reference, access).await?;
        element.locate(frames, intent).await
    }

    pub(super) async fn click(&mut self, reference: &str, click: Click) -> Result<()> {
        let tab = self.tab.clone();
        let frames = tab.frames().await?;
        let point = self
            .locate(&frames, reference, PointerIntent::Press)
            .await?;
        self.interact(tab.click(point, click)).await
    }

    pub(super) async fn hover(&mut self, reference: &str) -> Result<()> {
        let tab = self.tab.clone();
        let frames = tab.frames().await?;
        let point = self
            .locate(&frames, reference, PointerIntent::Hover)
            .await?;
        self.interact(tab.hover(point)).await
    }

    pub(super) async fn type_text(&mut self, reference: &str, input: TextInput<'_>) -> Result<()> {
        input.check()?;
        let tab = self.tab.clone();
        let element = self.element_to_act_on(reference).await?;
        self.interact(input.send(&tab, &element)).await
    }

    pub(super) async fn press(&mut self, key: &str) -> Result<()> {
        let key: Key = key.parse()?;
        let tab = self.tab.clone();
        let snapshot = self.snapshot_dom().await?;
        if key.uses_clipboard() {
            return Err(Error::Invalid(
                "there is no clipboard; read the page, and use `type`".into(),
            ));
        }
        if is_focus_in_unresponsive_frame(&tab, &snapshot).await? {
            return Err(Error::Page(
                "the focus is in a frame that does not answer; try again, or click elsewhere"
                    .into(),
            ));
        }

        for document in &snapshot.documents {
            self.check_grant_if_focused(&snapshot.frames, document)
                .await?;
            if !key.leaves_text_alone() {
                self.check_no_secret_is_focused(&snapshot.frames, document)
                    .await?;
            }
        }
        self.interact(tab.press(&key)).await
    }

    /// Requires the grant to act in a document, but only if keys would go to that document.
    async fn check_grant_if_focused(&self, frames: &[Frame], document: &Document) -> Result<()> {
        let Err(missing_grant) = self.check_acting_in(frames, &document.frame) else {
            return Ok(());
        };
        let Some(root) = document.nodes.first() else {
            return Ok(());
        };
        let handle = document.frame.handle(root.id);
        if self.tab.node_has_focus(frames, &handle).await? {
            return Err(missing_grant);
        }
        Ok(())
    }

    async fn check_no_secret_is_focused(
        &self,
        frames: &[Frame],
        document: &Document,
    ) -> Result<()> {
        for node in &document.nodes {
            if !node.is_input() || node.text.is_empty() {
                continue;
            }
            let handle = document.frame.handle(node.id);
            if !self.context.secret_fields.contains(&handle) {
                continue;
            }
            let element = self
                .tab
                .element(frames, &handle, "the focused element")
                .await?;
            if element.has_focus().await? {
                return Err(Error::Invalid(
                    "the focus is in a field that holds a secret, which takes only Enter, Tab and \
                     Escape"
                        .into(),
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn select(&mut self, reference: &str, options: &[String]) -> Result<()> {
        let element = self.element_to_act_on(reference).await?;
        self.interact(element.select_options(options)).await
    }

    pub(super) async fn set_checked(&mut self, reference: &str, wanted: bool) -> Result<()> {
        let element = self.element_to_act_on(reference).await?;
        let Some(is_checked) = element.describe().await?.checked else {
            return Err(element.error("it is no checkbox, radio button or switch"));
        };
        if is_checked == wanted {
            return Ok(());
        }

        self.click(reference, Click::PLAIN).await?;
        // An error here is no failure: the click may have led to another page.
        if let Ok(after) = element.describe().await
            && after.checked == Some(is_checked)
        {
            return Err(element.error("a click does not change it"));
        }
        Ok(())
    }

    /// Scrolls at an element or in the window. An element alone is only scrolled into view.
    pub(super) async fn scroll(
        &mut self,
        reference: Option<&str>,
        direction: Option<&str>,
        pixels: Option<u32>,
    ) -> Result<()> {
        let distance = if reference.is_some() && direction.is_none() && pixels.is_none() {
            ScrollDistance::NONE
        } else {
            scroll_distance(direction, pixels)
        };

        let tab = self.tab.clone();
        let frames = tab.frames().await?;
        let point = match reference {
            Some(reference) => Some(
                self.locate(&frames, reference, PointerIntent::Hover)
                    .await?,
            ),
            None => None,
        };
        self.interact(tab.scroll(point, distance)).await
    }

    pub(super) async fn drag(&mut self, from: &str, to: &str) -> Result<()> {
        let tab = self.tab.clone();
        let frames = self.snapshot_dom().await?.frames;
        let from = self.element(&frames, from, Access::Act).await?;
        let to = self.element(&frames, to, Access::Act).await?;
        if self.context.secret_fields.contains(&from.handle) {
            return Err(from.error("it holds a secret"));
        }
        let redactor = self.redactor().await?;
        self.interact(tab.drag(&frames, &from, &to, &redactor))
            .await
    }

    pub(super) async fn answer_dialog(&mut self, accepts: bool, text: Option<&str>) -> Result<()> {
        let tab = self.tab.clone();
        let Some(dialog) = tab.state().dialog else {
            return Err(Error::Invalid("no dialog is open in this tab".into()));
        };
        if let Some(url) = &dialog.url {
            self.check_grant(url, Access::Act)?;
        }

        // While the state has a dialog, every command fails, the answer too.
        tab.update(|tab| tab.dialog = None);
        let answer = json!({"accept": accepts, "promptText": text.unwrap_or_default()});
        self.interact(tab.execute("Page.handleJavaScriptDialog", answer))
            .await
    }
}

fn scroll_distance(direction: Option<&str>, pixels: Option<u32>) -> ScrollDistance {
    let pixels = f64::from(pixels.unwrap_or(DEFAULT_SCROLL_PIXELS));
    let (right, down) = match direction {
        None | Some("down") => (0.0, pixels),
        Some("up") => (0.0, -pixels),
        Some("left") => (-pixels, 0.0),
        Some(_) => (pixels, 0.0),
    };
    ScrollDistance { right, down }
}

/// Whether keys would go to a frame that the snapshot lacks, and whose site is therefore unknown.
async fn is_focus_in_unresponsive_frame(tab: &Tab, snapshot: &DomSnapshot) -> Result<bool> {
    if snapshot.unresponsive_sessions.is_empty() {
        return Ok(false);
    }
    let frames = &snapshot.frames;
    let mut owners_of_known_frames = Vec::new();
    for document in &snapshot.documents {
        if let Some(owner) = tab.frame_owner(frames, &document.frame).await? {
            owners_of_known_frames.push(owner);
        }
    }

    for document in &snapshot.documents {
        for node in &document.nodes {
            if !node.may_hold_frame() {
                continue;
            }
            let handle = document.frame.handle(node.id);
            let is_known = owners_of_known_frames.contains(&handle);
            if !is_known && tab.node_has_focus(frames, &handle).await? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
