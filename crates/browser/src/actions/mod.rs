//! Everything that an agent can ask of a browser.
//!
//! No action runs the agent's code in a page, or gives the agent a cookie.

mod files;
mod input;
mod navigation;
mod reading;

use dormouse_api::browser::Access;
use dormouse_base::LeaseId;
use serde::Deserialize;

use self::input::TextInput;
use self::reading::Wait;
use crate::attempt::{Attempt, Extent};
use crate::client::Outcome;
use crate::fill::Fill;
use crate::page::{Click, HistoryDirection, Typing};
use crate::{Error, Result};

/// One request of an agent's: an action, and the lease to run it in.
#[derive(Deserialize)]
pub struct Step {
    /// The lease's id, which may be left out if the caller has only one.
    pub(crate) lease: Option<LeaseId>,
    /// The limit on each wait for the page, in seconds.
    pub(crate) timeout: Option<u64>,
    #[serde(flatten)]
    pub(crate) action: Action,
    /// The name and the content of each file to upload.
    #[serde(skip)]
    pub files: Vec<(String, Vec<u8>)>,
}

/// An action with its arguments, named as in the tool. A `ref` is a reference such as `e12`.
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
    Wait(Wait),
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
    /// The grant that the action needs.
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

    /// Whether the action only leaves the current page, which takes no grant for that page.
    fn leaves_page(&self) -> bool {
        matches!(
            self,
            Self::Navigate { .. } | Self::Back | Self::Forward | Self::Tabs { .. }
        )
    }

    /// Whether the action returns what the page shows.
    fn reads_page(&self) -> bool {
        matches!(
            self,
            Self::Frames | Self::Read | Self::Snapshot { .. } | Self::Screenshot { .. } | Self::Pdf
        )
    }
}

fn is_set(flag: &Option<bool>) -> bool {
    *flag == Some(true)
}

impl Attempt<'_> {
    /// Checks the page's grant, and performs the step's action.
    pub async fn perform(&mut self, step: &Step) -> Result<Outcome> {
        let action = &step.action;
        if !action.leaves_page() {
            self.check_page(action.access()).await?;
        }
        let result = self.dispatch(step).await;
        if action.reads_page() {
            // The page may have gone to another site while it was read.
            self.check_page(Access::Read).await?;
        }
        result
    }

    async fn dispatch(&mut self, step: &Step) -> Result<Outcome> {
        match &step.action {
            // These actions have a result of their own.
            Action::Tabs { new, switch, close } => {
                return self.tabs(new.as_deref(), *switch, *close).await;
            }
            Action::Frames => return self.list_frames().await,
            Action::Read => return self.read_markdown().await,
            Action::Snapshot { interactive } => return self.outline(is_set(interactive)).await,
            Action::Screenshot { full } => {
                let extent = if is_set(full) {
                    Extent::WholePage
                } else {
                    Extent::Viewport
                };
                return self.screenshot_file(extent).await;
            }
            Action::Pdf => return self.pdf_file().await,
            Action::Download { r#ref, url } => {
                return self.download(r#ref.as_deref(), url.as_deref()).await;
            }
            Action::Fill(fill) => return self.fill(fill).await,

            // These only succeed or fail.
            Action::Navigate { url } => self.navigate(url).await?,
            Action::Back => self.go_in_history(HistoryDirection::Back).await?,
            Action::Forward => self.go_in_history(HistoryDirection::Forward).await?,
            Action::Reload => self.reload().await?,
            Action::Wait(wait) => self.wait(wait).await?,
            Action::Click {
                r#ref,
                double,
                right,
            } => {
                let click = Click {
                    is_right: is_set(right),
                    is_double: is_set(double),
                };
                self.click(r#ref, click).await?;
            }
            Action::Type {
                r#ref,
                text,
                submit,
                slowly,
            } => {
                let input = TextInput {
                    text,
                    typing: if is_set(slowly) {
                        Typing::KeyByKey
                    } else {
                        Typing::AtOnce
                    },
                    presses_enter: is_set(submit),
                };
                self.type_text(r#ref, input).await?;
            }
            Action::Press { key } => self.press(key).await?,
            Action::Select { r#ref, option } => self.select(r#ref, option).await?,
            Action::Check { r#ref, off } => self.set_checked(r#ref, !is_set(off)).await?,
            Action::Hover { r#ref } => self.hover(r#ref).await?,
            Action::Scroll {
                r#ref,
                direction,
                pixels,
            } => {
                self.scroll(r#ref.as_deref(), direction.as_deref(), *pixels)
                    .await?;
            }
            Action::Drag { r#ref, to } => self.drag(r#ref, to).await?,
            Action::Dialog {
                accept,
                dismiss,
                text,
            } => {
                let accepts = is_set(accept);
                if accepts == is_set(dismiss) {
                    return Err(Error::Invalid(
                        "give either `--accept` or `--dismiss`".into(),
                    ));
                }
                self.answer_dialog(accepts, text.as_deref()).await?;
            }
            Action::Upload { r#ref } => self.upload(r#ref, &step.files).await?,
            Action::HandOver { .. } => unreachable!("a hand-over runs without an attempt"),
        }
        Ok(Outcome::default())
    }
}
