//! The ways of reading a page, and of waiting for it to show something.
//!
//! Each hides the nodes that hold secrets before it makes any text or picture.

use std::time::Duration;

use dormouse_api::browser::Access;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::attempt::{Attempt, Extent, ImageFormat};
use crate::client::Outcome;
use crate::page::Outline;
use crate::{Error, Result, collapse_whitespace};

const MAX_PAUSE_SECONDS: u64 = 30;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What to wait for. All the conditions that are given must hold.
#[derive(Deserialize)]
pub struct Wait {
    /// A text that must be on the page.
    text: Option<String>,
    /// A text that must not be on the page.
    gone: Option<String>,
    /// A text that must be in the tab's URL.
    url: Option<String>,
    /// A pause that comes before the conditions are first checked.
    seconds: Option<u64>,
}

impl Wait {
    fn is_met_by(&self, page_text: &str, url: &str) -> bool {
        let page_text = normalize(page_text);
        let is_on_page = |text: &str| page_text.contains(&normalize(text));
        self.text.as_deref().is_none_or(is_on_page)
            && !self.gone.as_deref().is_some_and(is_on_page)
            && self.url.as_deref().is_none_or(|part| url.contains(part))
    }
}

fn normalize(text: &str) -> String {
    collapse_whitespace(text).to_lowercase()
}

impl Attempt<'_> {
    pub(super) async fn list_frames(&mut self) -> Result<Outcome> {
        let frames = self.tab.frames().await?;
        let tab = self.tab.with_short_timeout();
        let mut lines = Vec::new();
        let mut listed = Vec::new();
        for frame in &frames[1..] {
            let Ok(Some(owner)) = tab.frame_owner(&frames, frame).await else {
                continue;
            };
            let reference = self.context.references.name(tab.number, owner);
            lines.push(format!("- iframe [{reference}] {}", frame.url));
            listed.push(json!({"ref": reference, "url": frame.url}));
        }

        let text = if lines.is_empty() {
            "It has no frames.".into()
        } else {
            lines.join("\n")
        };
        Ok(Outcome::new(text, json!({"frames": listed})))
    }

    pub(super) async fn read_markdown(&mut self) -> Result<Outcome> {
        let snapshot = self.snapshot_dom().await?;
        let redactor = self.redactor().await?;

        let mut sections = Vec::new();
        for document in &snapshot.documents {
            let html = document.html(&self.redactions(document, &redactor));
            let markdown = self.client.markdown(&html);
            let markdown = markdown.trim();
            if markdown.is_empty() {
                continue;
            }
            if !document.frame.is_main() {
                sections.push(format!("---\nIn the frame {}:", document.frame.url));
            }
            sections.push(markdown.to_owned());
        }
        let markdown = sections.join("\n\n");
        Ok(Outcome::new(
            format!("\n{markdown}"),
            json!({"markdown": markdown}),
        ))
    }

    /// Outlines the page's accessibility tree, which the tool calls a snapshot.
    pub(super) async fn outline(&mut self, only_controls: bool) -> Result<Outcome> {
        let snapshot = self.snapshot_dom().await?;
        let redactor = self.redactor().await?;
        let impatient = self.tab.with_short_timeout();

        let mut outline = Outline::new(&redactor, only_controls);
        for document in &snapshot.documents {
            let frame = &document.frame;
            let tab = if frame.is_main() {
                &self.tab
            } else {
                &impatient
            };
            let params = json!({"frameId": frame.id});
            let replies = tokio::try_join!(
                tab.call_in(&frame.session, "Accessibility.getFullAXTree", params),
                tab.frame_owner(&snapshot.frames, frame),
            );
            let (mut tree, owner) = match replies {
                Ok(replies) => replies,
                Err(error) if frame.is_main() => return Err(error),
                Err(_) => continue,
            };
            let nodes = tree.get_mut("nodes").map(Value::take).unwrap_or_default();
            outline.add_frame(document, owner, nodes, self.redactions(document, &redactor));
        }

        let tab = self.tab.number;
        let references = &mut self.context.references;
        references.prune(tab, &snapshot.frames);
        let text = outline.write(|handle| references.name(tab, handle));
        Ok(Outcome::new(&text, json!({"snapshot": text})))
    }

    pub(super) async fn screenshot_file(&mut self, extent: Extent) -> Result<Outcome> {
        let png = self.screenshot(ImageFormat::Png, extent).await?;
        Ok(Outcome::file("screenshot.png", png))
    }

    pub(super) async fn pdf_file(&mut self) -> Result<Outcome> {
        let pdf = self.pdf().await?;
        Ok(Outcome::file("page.pdf", pdf))
    }

    pub(super) async fn wait(&mut self, wait: &Wait) -> Result<()> {
        let pause = wait.seconds.unwrap_or_default().min(MAX_PAUSE_SECONDS);
        sleep(Duration::from_secs(pause)).await;

        let deadline = Instant::now() + self.tab.timeout;
        loop {
            let is_met = self.is_met(wait).await;
            let has_time = Instant::now() < deadline;
            match is_met {
                Ok(true) => return self.tab.settle().await,
                // Chromium refuses commands while the page is being replaced.
                Ok(false) | Err(Error::Refused(_)) if has_time => sleep(POLL_INTERVAL).await,
                Ok(false) => {
                    let seconds = self.tab.timeout.as_secs();
                    return Err(Error::Page(format!("that has not happened in {seconds} s")));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Checks the conditions against the redacted page. Otherwise waiting would tell the agent
    /// whether a guess is the start of a secret.
    async fn is_met(&mut self, wait: &Wait) -> Result<bool> {
        let snapshot = self.snapshot_dom().await?;
        let redactor = self.redactor().await?;

        let mut page_text = String::new();
        for document in &snapshot.documents {
            page_text += &document.visible_text(&self.redactions(document, &redactor));
        }
        let url = redactor.hide(&self.tab.state().url);
        let is_met = wait.is_met_by(&page_text, &url);

        // The page may have gone to another site while it was read.
        self.check_page(Access::Read).await?;
        Ok(is_met)
    }
}
