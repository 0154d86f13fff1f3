//! Ways of seeing a page. Each hides secrets as elements, before any text or picture is made.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::browser::Access;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::page::{Document, Outline};
use crate::attempt::Turn;
use crate::veil::Veil;
use crate::{Action, Error, Outcome, Result, text};

const MAX_COVERED: usize = 500;
const MAX_SIDE: f64 = 8192.0;
const MAX_PAUSE: u64 = 30;
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
pub struct Wait {
    text: Option<String>,
    gone: Option<String>,
    url: Option<String>,
    seconds: Option<u64>,
}

fn plain(text: &str) -> String {
    text.split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .to_lowercase()
}

impl Turn<'_> {
    pub(super) async fn look(&mut self, action: &Action) -> Result<Outcome> {
        let file = |name: &str, content| Outcome {
            files: vec![(name.into(), content)],
            ..Outcome::default()
        };
        let outcome = match action {
            Action::Snapshot { interactive } => self.snapshot(*interactive == Some(true)).await,
            Action::Screenshot { full } => self
                .screenshot("png", *full == Some(true))
                .await
                .map(|png| file("screenshot.png", png)),
            Action::Pdf => self
                .capture("Page.printToPDF", json!({"printBackground": true}))
                .await
                .map(|pdf| file("page.pdf", pdf)),
            Action::Frames => self.frames().await,
            _ => self.read().await,
        };
        // The page may have gone to another site meanwhile.
        self.check_page(Access::Read).await.and(outcome)
    }

    fn veiled(&self, document: &Document, veil: &Veil) -> HashMap<i64, Arc<str>> {
        document.veiled(veil, |handle| self.context.marked.contains(handle))
    }

    async fn frames(&mut self) -> Result<Outcome> {
        let (frames, mut lines, mut all) = (self.tab.frames().await?, Vec::new(), Vec::new());
        for frame in &frames[1..] {
            let Ok(Some(owner)) = self.tab.briefly().owner(&frames, frame).await else {
                continue;
            };
            let reference = self.context.refer(self.tab.number, owner);
            lines.push(format!("- iframe [{reference}] {}", frame.url));
            all.push(json!({"ref": reference, "url": frame.url}));
        }
        Ok(Outcome::new(
            if all.is_empty() {
                "It has no frames.".into()
            } else {
                lines.join("\n")
            },
            json!({"frames": all}),
        ))
    }

    async fn read(&mut self) -> Result<Outcome> {
        let (survey, veil, mut parts) = (self.survey().await?, self.veil().await?, Vec::new());
        for document in &survey.documents {
            let markdown = self
                .client
                .markdown(&document.html(&self.veiled(document, &veil)));
            let is_shown = document.frame.parent.is_some() && !markdown.trim().is_empty();
            parts.extend(is_shown.then(|| format!("---\nIn the frame {}:", document.frame.url)));
            parts.extend(Some(markdown.trim().to_owned()).filter(|markdown| !markdown.is_empty()));
        }
        let markdown = parts.join("\n\n");
        Ok(Outcome::new(
            format!("\n{markdown}"),
            json!({"markdown": markdown}),
        ))
    }

    async fn snapshot(&mut self, only_controls: bool) -> Result<Outcome> {
        let (survey, veil, brief) = (self.survey().await?, self.veil().await?, self.tab.briefly());
        let mut outline = Outline {
            sources: Vec::new(),
            inner: HashMap::new(),
            veil: &veil,
            only_controls,
        };
        for document in &survey.documents {
            let (frame, is_main) = (&document.frame, document.frame.parent.is_none());
            let tab = if is_main { &self.tab } else { &brief };
            let tree = tab.call_in(
                &frame.session,
                "Accessibility.getFullAXTree",
                json!({"frameId": frame.id}),
            );
            match tokio::try_join!(tree, tab.owner(&survey.frames, frame)) {
                Ok((mut tree, owner)) => {
                    outline
                        .inner
                        .extend(owner.map(|owner| (owner, outline.sources.len())));
                    let nodes = tree.get_mut("nodes").map(Value::take).unwrap_or_default();
                    outline
                        .sources
                        .push((document, nodes, self.veiled(document, &veil)));
                }
                Err(error) if is_main => return Err(error),
                Err(_) => {}
            }
        }
        let number = self.tab.number;
        self.context.prune(number, &survey.frames);
        let text = outline.write(|handle| self.context.refer(number, handle));
        Ok(Outcome::new(&text, json!({"snapshot": text})))
    }

    /// While it is made, whatever holds a secret is drawn as dots.
    async fn capture(&mut self, method: &str, params: Value) -> Result<Vec<u8>> {
        let (survey, veil, mut covered) = (self.survey().await?, self.veil().await?, Vec::new());
        let secret = |document: &Document| {
            self.veiled(document, &veil)
                .into_keys()
                .map(|node| document.frame.handle(node))
                .collect::<Vec<_>>()
        };
        let secret: Vec<_> = survey.documents.iter().flat_map(secret).collect();
        if secret.len() > MAX_COVERED
            || survey
                .silent
                .iter()
                .any(|session| self.context.filled_in.contains(session))
        {
            return Err(Error::Page(
                "not all of the page's secrets can be covered, so there is no picture; try again, or take a snapshot"
                    .into(),
            ));
        }
        let capture = async {
            for handle in &secret {
                covered.push(
                    self.tab
                        .element(&survey.frames, handle, "a secret's element")
                        .await?,
                );
                covered[covered.len() - 1]
                    .run("cover", &[true.into()])
                    .await?;
            }
            // Frames in other processes draw at their own pace.
            for element in covered
                .iter()
                .filter(|element| element.frame.session != self.tab.session)
            {
                element.draw().await?;
            }
            self.tab.call(method, params).await
        };
        let captured = capture.await;
        for element in &covered {
            if let Err(Error::Page(_)) = element.run("cover", &[false.into()]).await {
                break;
            }
        }
        let bytes = BASE64_STANDARD
            .decode(text(&captured?["data"]))
            .map_err(|_| Error::Page("the picture is damaged".into()))?;
        self.check_file(&bytes).await.map(|()| bytes)
    }

    pub async fn screenshot(&mut self, format: &str, is_whole_page: bool) -> Result<Vec<u8>> {
        let mut params = json!({"format": format, "captureBeyondViewport": is_whole_page});
        if is_whole_page {
            let size = &self.tab.call("Page.getLayoutMetrics", json!({})).await?["cssContentSize"];
            let [width, height] = ["width", "height"]
                .map(|side| size[side].as_f64().unwrap_or_default().clamp(1.0, MAX_SIDE));
            params["clip"] = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
        }
        self.capture("Page.captureScreenshot", params).await
    }

    /// It goes by what the agent could read, or it would tell whether a guess is the start of a secret.
    async fn is_met(&mut self, wait: &Wait) -> Result<bool> {
        let (survey, veil) = (self.survey().await?, self.veil().await?);
        let words = |document: &Document| {
            let (veiled, shown) = (
                self.veiled(document, &veil),
                document
                    .nodes
                    .iter()
                    .filter(|node| node.is_text() && node.is_shown),
            );
            shown
                .map(|node| veiled.get(&node.id).map_or(&*node.text, |shown| shown))
                .collect::<String>()
        };
        let (page, url) = (
            plain(&survey.documents.iter().map(words).collect::<String>()),
            veil.hide(&self.tab.state().url),
        );
        let has = |text: &String| page.contains(&plain(text));
        let is_met = wait.text.iter().all(has)
            && !wait.gone.iter().any(has)
            && wait.url.iter().all(|part| url.contains(part));
        self.check_page(Access::Read).await.map(|()| is_met)
    }

    pub(super) async fn wait(&mut self, wait: &Wait) -> Result<Outcome> {
        sleep(Duration::from_secs(
            wait.seconds.unwrap_or_default().min(MAX_PAUSE),
        ))
        .await;
        let deadline = Instant::now() + self.tab.patience;
        loop {
            match self.is_met(wait).await {
                Ok(true) => return self.tab.settle().await.map(|()| Outcome::default()),
                Ok(false) | Err(Error::Refused(_)) if Instant::now() < deadline => {
                    sleep(LOOK_EVERY).await
                }
                Ok(false) => {
                    return Err(Error::Page(format!(
                        "that has not happened in {} s",
                        self.tab.patience.as_secs()
                    )));
                }
                Err(error) => return Err(error),
            }
        }
    }
}
