//! Screenshots and PDFs with their secrets masked, and the check of every file that leaves the
//! browser.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::Attempt;
use crate::page::{DomSnapshot, Element, Frame, NodeHandle};
use crate::redactor::PageRedactor;
use crate::{Error, Result, text};

const MAX_MASKED_NODES: usize = 500;
/// The limit on a screenshot's width and height, in pixels.
const MAX_SIDE: f64 = 8192.0;
/// A shorter secret would occur by chance in many large files.
const MIN_SECRET_BYTES_IN_FILE: usize = 8;

#[derive(Clone, Copy)]
pub enum ImageFormat {
    Png,
    Jpeg,
}

/// How much of a page a screenshot shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Viewport,
    WholePage,
}

impl Attempt<'_> {
    pub async fn screenshot(&mut self, format: ImageFormat, extent: Extent) -> Result<Vec<u8>> {
        let format = match format {
            ImageFormat::Png => "png",
            ImageFormat::Jpeg => "jpeg",
        };
        let is_whole_page = extent == Extent::WholePage;
        let mut params = json!({"format": format, "captureBeyondViewport": is_whole_page});
        if is_whole_page {
            let metrics = self.tab.call("Page.getLayoutMetrics", json!({})).await?;
            let width = clamped_side(&metrics["cssContentSize"]["width"]);
            let height = clamped_side(&metrics["cssContentSize"]["height"]);
            params["clip"] = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
        }
        self.capture("Page.captureScreenshot", params).await
    }

    pub async fn pdf(&mut self) -> Result<Vec<u8>> {
        self.capture("Page.printToPDF", json!({"printBackground": true}))
            .await
    }

    /// Runs a command that renders the page. Meanwhile, whatever holds a secret is drawn as dots.
    async fn capture(&mut self, method: &str, params: Value) -> Result<Vec<u8>> {
        let snapshot = self.snapshot_dom().await?;
        let redactor = self.redactor().await?;
        let secret_nodes = self.nodes_to_mask(&snapshot, &redactor)?;

        let mut masked = Vec::new();
        let masking = self
            .mask(&snapshot.frames, &secret_nodes, &mut masked)
            .await;
        let reply = match masking {
            Ok(()) => self.tab.call(method, params).await,
            Err(error) => Err(error),
        };
        for element in &masked {
            // If the page hangs, each further element would only wait as long again.
            if let Err(Error::Page(_)) = element.unmask().await {
                break;
            }
        }

        let reply = reply?;
        let Ok(content) = BASE64_STANDARD.decode(text(&reply["data"])) else {
            return Err(Error::Page("the picture is damaged".into()));
        };
        self.check_file(&content).await?;
        Ok(content)
    }

    /// Lists the nodes that show secrets. Fails if there may be some that cannot be masked.
    fn nodes_to_mask(
        &self,
        snapshot: &DomSnapshot,
        redactor: &PageRedactor,
    ) -> Result<Vec<NodeHandle>> {
        let mut nodes = Vec::new();
        for document in &snapshot.documents {
            for node in self.redactions(document, redactor).into_keys() {
                nodes.push(document.frame.handle(node));
            }
        }

        let misses_filled_frame = snapshot
            .unresponsive_sessions
            .iter()
            .any(|session| self.context.filled_sessions.contains(session));
        if nodes.len() > MAX_MASKED_NODES || misses_filled_frame {
            tracing::info!("picture refused: its secrets cannot all be masked");
            return Err(Error::Page(
                "not all of the page's secrets can be covered, so there is no picture; try again, \
                 or take a snapshot"
                    .into(),
            ));
        }
        Ok(nodes)
    }

    /// Masks the nodes. Even after a failure, `masked` has every element that may need unmasking.
    async fn mask(
        &self,
        frames: &[Frame],
        nodes: &[NodeHandle],
        masked: &mut Vec<Element>,
    ) -> Result<()> {
        for handle in nodes {
            let element = self
                .tab
                .element(frames, handle, "a secret's element")
                .await?;
            let result = element.mask().await;
            masked.push(element);
            result?;
        }
        // Frames in other processes paint at their own pace.
        for element in masked.iter() {
            if element.frame.session != self.tab.session {
                element.wait_for_paint().await?;
            }
        }
        Ok(())
    }

    /// Fails if a file holds a secret, or a cookie that scripts cannot read.
    pub async fn check_file(&self, content: &[u8]) -> Result<()> {
        let mut secrets = self.context.secrets.clone();
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES_IN_FILE);
        let mut cookies = self.tab.chromium.cookies().await?;
        cookies.retain(|cookie| cookie["httpOnly"] == true);

        if PageRedactor::new(&secrets, &cookies).holds(content) {
            tracing::info!("file withheld: it holds a secret");
            return Err(Error::Conflict(
                "the file holds a password, a card's number or a cookie, so it is withheld".into(),
            ));
        }
        Ok(())
    }
}

fn clamped_side(pixels: &Value) -> f64 {
    pixels.as_f64().unwrap_or_default().clamp(1.0, MAX_SIDE)
}
