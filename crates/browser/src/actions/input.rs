//! The mouse and the keyboard. They may replace what a secret field holds, but never move it or edit it.

use dormouse_api::browser::Access;
use serde_json::json;

use crate::page::{Key, Survey, Tab};
use crate::attempt::Turn;
use crate::{Error, Result};

const USUAL_SCROLL: u32 = 600;
const MAX_SLOW_TEXT: usize = 1000;

/// Whether keys would go to a frame that the survey lacks, and whose site is therefore unknown.
async fn is_focus_in_silent_frame(tab: &Tab, survey: &Survey) -> Result<bool> {
    if survey.silent.is_empty() {
        return Ok(false);
    }
    let mut owners_of_known = Vec::new();
    for document in &survey.documents {
        owners_of_known.push(tab.owner(&survey.frames, &document.frame).await?);
    }
    for document in &survey.documents {
        for node in &document.nodes {
            if !node.may_hold_frame() {
                continue;
            }
            let handle = document.frame.handle(node.id);
            let is_known = owners_of_known.contains(&Some(handle.clone()));
            if !is_known
                && tab
                    .ask_node(&survey.frames, &handle, "focused", &[])
                    .await?
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Turn<'_> {
    pub(super) async fn click(
        &mut self,
        reference: &str,
        is_double: bool,
        is_right: bool,
    ) -> Result<()> {
        let (tab, frames) = (self.tab.clone(), self.tab.frames().await?);
        let point = self
            .element(&frames, reference, Access::Act)
            .await?
            .aim(&frames, true)
            .await?;
        self.act(tab.click(
            point,
            if is_right { "right" } else { "left" },
            1 + u8::from(is_double),
        ))
        .await
    }

    pub(super) async fn hover(&mut self, reference: &str) -> Result<()> {
        let (tab, frames) = (self.tab.clone(), self.tab.frames().await?);
        let point = self
            .element(&frames, reference, Access::Read)
            .await?
            .aim(&frames, false)
            .await?;
        self.act(tab.hover(point)).await
    }

    pub(super) async fn write(
        &mut self,
        reference: &str,
        text: &str,
        submits: bool,
        key_by_key: bool,
    ) -> Result<()> {
        if key_by_key && text.len() > MAX_SLOW_TEXT {
            return Err(Error::Invalid(format!(
                "`--slowly` takes up to {MAX_SLOW_TEXT} bytes"
            )));
        }
        // The keys after a tab would go to another element, which may be in another site's frame or hold a secret.
        if key_by_key && text.contains('\t') {
            return Err(Error::Invalid(
                "`--slowly` types no tab; use `press Tab`".into(),
            ));
        }
        let (tab, element) = (
            self.tab.clone(),
            self.element(&self.tab.frames().await?, reference, Access::Act)
                .await?,
        );
        self.act(async {
            element.write(text, key_by_key).await?;
            if submits {
                tab.press(&Key::of('\n')).await
            } else {
                Ok(())
            }
        })
        .await
    }

    pub(super) async fn press(&mut self, key: &str) -> Result<()> {
        let (tab, key, survey) = (self.tab.clone(), key.parse::<Key>()?, self.survey().await?);
        if key.uses_clipboard() {
            return Err(Error::Invalid(
                "there is no clipboard; read the page, and use `type`".into(),
            ));
        }
        if is_focus_in_silent_frame(&tab, &survey).await? {
            return Err(Error::Page(
                "the focus is in a frame that does not answer; try again, or click elsewhere"
                    .into(),
            ));
        }
        let has_focus = async |handle| {
            let element = tab
                .element(&survey.frames, &handle, "the focused element")
                .await?;
            Ok::<_, Error>(element.run("focused", &[]).await?["is"] == true)
        };
        for document in &survey.documents {
            if let Err(wants) = self.check_frame(&survey.frames, &document.frame, Access::Act)
                && let Some(root) = document.nodes.first()
                && tab
                    .ask_node(
                        &survey.frames,
                        &document.frame.handle(root.id),
                        "focused",
                        &[],
                    )
                    .await?
            {
                return Err(wants);
            }
            for node in &document.nodes {
                let is_filled = !key.only_leaves() && node.name == "input" && !node.text.is_empty();
                if is_filled
                    && self
                        .context
                        .marked
                        .contains(&document.frame.handle(node.id))
                    && has_focus(document.frame.handle(node.id)).await?
                {
                    return Err(Error::Invalid(
                        "the focus is in a field that holds a secret, which takes only Enter, Tab and Escape".into(),
                    ));
                }
            }
        }
        self.act(tab.press(&key)).await
    }

    pub(super) async fn select(&mut self, reference: &str, options: &[String]) -> Result<()> {
        let element = self
            .element(&self.tab.frames().await?, reference, Access::Act)
            .await?;
        let wanted = [options.iter().map(|option| json!([option])).collect()];
        self.act(async { element.insist("choose", &wanted).await.map(drop) })
            .await
    }

    pub(super) async fn tick(&mut self, reference: &str, wanted: bool) -> Result<()> {
        let element = self
            .element(&self.tab.frames().await?, reference, Access::Act)
            .await?;
        match element.run("about", &[]).await?["checked"].as_bool() {
            None => return Err(element.cannot("it is no checkbox, radio button or switch")),
            Some(is) if is == wanted => return Ok(()),
            Some(_) => self.click(reference, false, false).await?,
        }
        // The click may have led to another page.
        let is_unchanged = element
            .run("about", &[])
            .await
            .is_ok_and(|about| about["checked"] == !wanted);
        if is_unchanged {
            Err(element.cannot("a click does not change it"))
        } else {
            Ok(())
        }
    }

    pub(super) async fn scroll(
        &mut self,
        reference: Option<&str>,
        direction: Option<&str>,
        pixels: Option<u32>,
    ) -> Result<()> {
        let (tab, frames, far) = (
            self.tab.clone(),
            self.tab.frames().await?,
            f64::from(pixels.unwrap_or(USUAL_SCROLL)),
        );
        let by = match direction {
            None if reference.is_some() && pixels.is_none() => [0.0, 0.0],
            None | Some("down") => [0.0, far],
            Some("up") => [0.0, -far],
            Some("left") => [-far, 0.0],
            Some(_) => [far, 0.0],
        };
        let point = match reference {
            Some(reference) => Some(
                self.element(&frames, reference, Access::Read)
                    .await?
                    .aim(&frames, false)
                    .await?,
            ),
            None => None,
        };
        self.act(async {
            if by == [0.0, 0.0] {
                Ok(())
            } else {
                tab.wheel(point, by).await
            }
        })
        .await
    }

    pub(super) async fn drag(&mut self, from: &str, to: &str) -> Result<()> {
        let (tab, frames) = (self.tab.clone(), self.survey().await?.frames);
        let (from, to) = (
            self.element(&frames, from, Access::Act).await?,
            self.element(&frames, to, Access::Act).await?,
        );
        if self.context.marked.contains(&from.handle) {
            return Err(from.cannot("it holds a secret"));
        }
        let veil = self.veil().await?;
        self.act(tab.drag(&frames, &from, &to, &veil)).await
    }

    pub(super) async fn answer(&mut self, accepts: bool, text: Option<&str>) -> Result<()> {
        let tab = self.tab.clone();
        tab.state()
            .dialog
            .ok_or_else(|| Error::Invalid("no dialog is open in this tab".into()))?;
        if let Some(place) = tab.state().dialog_place {
            self.check_grant(&place, Access::Act)?;
        }
        tab.change(|tab| tab.dialog = None);
        let answer = json!({"accept": accepts, "promptText": text.unwrap_or_default()});
        self.act(async {
            tab.call("Page.handleJavaScriptDialog", answer)
                .await
                .map(drop)
        })
        .await
    }
}
