//! All that an agent can ask of a browser. None of it runs the agent's code, or gives it a cookie.

mod files;
mod input;
mod reading;
mod navigation;

use dormouse_api::browser::Access;
use serde::Deserialize;

use crate::fill::Fill;
use crate::page::Tab;
use crate::attempt::Turn;
use crate::{Error, Outcome, Result};

#[derive(Deserialize)]
pub struct Step {
    pub(crate) lease: Option<String>,
    /// In seconds, for each wait on the page.
    pub(crate) timeout: Option<u64>,
    #[serde(flatten)]
    pub(crate) action: Action,
    /// To upload, by name.
    #[serde(skip)]
    pub files: Vec<(String, Vec<u8>)>,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Navigate {
        url: String,
    },
    Back,
    Forward,
    Reload,
    Tabs {
        new: Option<String>,
        switch: Option<u64>,
        close: Option<u64>,
    },
    Frames,
    Read,
    Snapshot {
        interactive: Option<bool>,
    },
    Screenshot {
        full: Option<bool>,
    },
    Pdf,
    Wait(reading::Wait),
    Click {
        r#ref: String,
        double: Option<bool>,
        right: Option<bool>,
    },
    Type {
        r#ref: String,
        text: String,
        submit: Option<bool>,
        slowly: Option<bool>,
    },
    Press {
        key: String,
    },
    Select {
        r#ref: String,
        option: Vec<String>,
    },
    Check {
        r#ref: String,
        off: Option<bool>,
    },
    Hover {
        r#ref: String,
    },
    Scroll {
        r#ref: Option<String>,
        direction: Option<String>,
        pixels: Option<u32>,
    },
    Drag {
        r#ref: String,
        to: String,
    },
    Dialog {
        accept: Option<bool>,
        dismiss: Option<bool>,
        text: Option<String>,
    },
    Upload {
        r#ref: String,
    },
    Download {
        r#ref: Option<String>,
        url: Option<String>,
    },
    HandOver {
        reason: String,
    },
    Fill(Fill),
}

impl Action {
    pub(crate) fn access(&self) -> Access {
        match self {
            Self::Click { .. }
            | Self::Type { .. }
            | Self::Press { .. }
            | Self::Select { .. }
            | Self::Check { .. }
            | Self::Drag { .. }
            | Self::Dialog { .. }
            | Self::Upload { .. }
            | Self::Download { r#ref: Some(_), .. }
            | Self::Fill(_) => Access::Act,
            _ => Access::Read,
        }
    }
}

impl Turn<'_> {
    pub async fn perform(&mut self, step: &Step) -> Result<Outcome> {
        let is = |flag: &Option<bool>| *flag == Some(true);
        // Leaving a page takes no grant for it.
        if !matches!(
            step.action,
            Action::Navigate { .. } | Action::Back | Action::Forward | Action::Tabs { .. }
        ) {
            self.check_page(step.action.access()).await?;
        }
        let done = match &step.action {
            Action::Navigate { url } => self.navigate(url, false).await,
            Action::Back => self.go_by(-1).await,
            Action::Forward => self.go_by(1).await,
            Action::Reload => self.reload().await,
            Action::Tabs { new, switch, close } => {
                return self.tabs(new.as_deref(), *switch, *close).await;
            }
            Action::Frames
            | Action::Read
            | Action::Snapshot { .. }
            | Action::Screenshot { .. }
            | Action::Pdf => {
                return self.look(&step.action).await;
            }
            Action::Wait(wait) => return self.wait(wait).await,
            Action::Click {
                r#ref,
                double,
                right,
            } => self.click(r#ref, is(double), is(right)).await,
            Action::Type {
                r#ref,
                text,
                submit,
                slowly,
            } => self.write(r#ref, text, is(submit), is(slowly)).await,
            Action::Press { key } => self.press(key).await,
            Action::Select { r#ref, option } => self.select(r#ref, option).await,
            Action::Check { r#ref, off } => self.tick(r#ref, !is(off)).await,
            Action::Hover { r#ref } => self.hover(r#ref).await,
            Action::Scroll {
                r#ref,
                direction,
                pixels,
            } => {
                self.scroll(r#ref.as_deref(), direction.as_deref(), *pixels)
                    .await
            }
            Action::Drag { r#ref, to } => self.drag(r#ref, to).await,
            Action::Dialog {
                accept,
                dismiss,
                text,
            } if is(accept) != is(dismiss) => self.answer(is(accept), text.as_deref()).await,
            Action::Dialog { .. } => Err(Error::Invalid(
                "give either `--accept` or `--dismiss`".into(),
            )),
            Action::Upload { r#ref } => self.upload(r#ref, &step.files).await,
            Action::Download { r#ref, url } => {
                return self.download(r#ref.as_deref(), url.as_deref()).await;
            }
            Action::Fill(fill) => return self.fill(fill).await,
            Action::HandOver { .. } => unreachable!("it takes no turn"),
        };
        done.map(|()| Outcome::default())
    }

    /// Gives the page `input`, and waits for what that sets off. A tab that it opens becomes the current one.
    pub async fn act(&mut self, input: impl Future<Output = Result<()>>) -> Result<()> {
        let (chromium, patience) = (self.tab.chromium.clone(), self.tab.patience);
        let opened = chromium.state.borrow().opened;
        self.context.acts += 1;
        self.tab.change(|tab| tab.busy.clear());
        let done = async {
            input.await?;
            self.tab.settle().await?;
            let now_opened = chromium.state.borrow().opened;
            if let Some(new) = Tab::numbered(&chromium, now_opened, patience)
                .ok()
                .filter(|_| now_opened > opened)
            {
                new.choose();
                // One that was opened for a download closes by itself.
                new.settle().await.or_else(|error| {
                    Tab::numbered(&chromium, new.number, patience).map_or(Ok(()), |_| Err(error))
                })?;
            }
            Ok(())
        };
        match done.await {
            // The report tells of both.
            Err(Error::Dialog(_)) => Ok(()),
            Err(_) if chromium.state.borrow().tab(self.tab.number).is_none() => Ok(()),
            done => done,
        }
    }
}
