//! Uploads and downloads.
//!
//! Neither the agent nor a site ever names a path in the browser's sandbox.

use dormouse_api::browser::Access;
use dormouse_base::new_id;
use serde_json::json;
use tokio::time::timeout;
use url::Url;

use crate::attempt::Attempt;
use crate::chromium::{DOWNLOADS_FOLDER, DownloadStatus, FileInput, MAX_DOWNLOAD_BYTES};
use crate::client::Outcome;
use crate::page::{Click, Element};
use crate::{Error, Result, site};

impl Attempt<'_> {
    /// Gives files to a file input, or to whichever input a click on the element opens.
    pub(super) async fn upload(
        &mut self,
        reference: &str,
        files: &[(String, Vec<u8>)],
    ) -> Result<()> {
        let tab = self.tab.clone();
        let element = self.element_to_act_on(reference).await?;

        let mut paths = Vec::new();
        for (name, content) in files {
            let path = format!("/tmp/uploads/{}/{name}", new_id('u'));
            tab.chromium.upload(&path, content).await?;
            paths.push(path);
        }

        let input = self.find_file_input(&element, reference).await?;
        let params = json!({"backendNodeId": input.node, "files": paths});
        let set_files = async {
            tab.call_in(&input.session, "DOM.setFileInputFiles", params)
                .await?;
            Ok(())
        };
        self.interact(set_files).await
    }

    async fn find_file_input(&mut self, element: &Element, reference: &str) -> Result<FileInput> {
        if element.describe().await?.is_file_input {
            return Ok(FileInput {
                session: element.frame.session.clone(),
                node: element.handle.node,
            });
        }

        self.tab.chromium.update(|state| state.file_chooser = None);
        self.click(reference, Click::PLAIN).await?;
        let opened = self
            .tab
            .chromium
            .wait_for(|state| state.file_chooser.clone());
        match timeout(self.tab.short_timeout(), opened).await {
            Ok(input) => input,
            Err(_) => Err(element.error("it was clicked, and has asked for no file")),
        }
    }

    /// Starts a download by a click or a URL, and collects it. With neither, this collects the
    /// oldest download that has started by itself.
    pub(super) async fn download(
        &mut self,
        reference: Option<&str>,
        url: Option<&str>,
    ) -> Result<Outcome> {
        let is_started_here = reference.is_some() || url.is_some();
        // The download's place in the list of those that nobody has collected.
        let index = if is_started_here {
            self.tab.chromium.state.borrow().downloads.len()
        } else {
            0
        };

        self.start_download(reference, url).await?;
        self.wait_for_download(index).await?;

        if let Some(source) = self.source_of_download(index) {
            // Asking the user would attempt the step again, and so start a second download.
            if is_started_here && !self.is_granted(&source, Access::Read) {
                let site = site::of(&source);
                return Err(Error::Conflict(format!(
                    "the file comes from {site}; collect it with `cloud_browser download`, which \
                     asks the user"
                )));
            }
            self.check_grant(&source, Access::Read)?;
        }
        self.collect_download(index).await
    }

    async fn start_download(&mut self, reference: Option<&str>, url: Option<&str>) -> Result<()> {
        match (reference, url) {
            (Some(_), Some(_)) => Err(Error::Invalid(
                "give `--ref` or `--url`, and not both".into(),
            )),
            (Some(reference), None) => self.click(reference, Click::PLAIN).await,
            (None, Some(url)) => {
                let url = self.begin_navigation(url).await?;
                self.tab.navigate(&url).await
            }
            (None, None) => Ok(()),
        }
    }

    /// Waits until a download has started and ended, or until there is a problem to report.
    async fn wait_for_download(&self, index: usize) -> Result<()> {
        let chromium = &self.tab.chromium;

        let started =
            chromium.wait_until(|state| state.downloads.len() > index || state.problem.is_some());
        let Ok(started) = timeout(self.tab.timeout, started).await else {
            return Err(Error::Page(
                "no download has started; if the file has opened as a page, use `read` or `pdf`"
                    .into(),
            ));
        };
        started?;

        let ended = chromium.wait_until(|state| {
            let download = state.downloads.get(index);
            download.is_none_or(|download| download.status != DownloadStatus::InProgress)
        });
        match timeout(3 * self.tab.timeout, ended).await {
            Ok(ended) => ended,
            Err(_) => Err(Error::Page(
                "the download is still under way; collect it with `cloud_browser download`".into(),
            )),
        }
    }

    fn source_of_download(&self, index: usize) -> Option<Url> {
        let state = self.tab.chromium.state.borrow();
        state.downloads.get(index)?.url.clone()
    }

    /// Takes a download off the list, and returns its file.
    async fn collect_download(&self, index: usize) -> Result<Outcome> {
        let chromium = &self.tab.chromium;
        let removed = chromium.update(|state| {
            if index >= state.downloads.len() {
                return None;
            }
            Some(state.downloads.remove(index))
        });
        let download = match removed {
            Some(download) if download.status == DownloadStatus::Completed => download,
            _ => {
                return Err(Error::Page(format!(
                    "the download has failed, or is over {} MiB",
                    MAX_DOWNLOAD_BYTES >> 20
                )));
            }
        };

        let path = format!("{DOWNLOADS_FOLDER}/{}", download.id);
        let content = chromium.download(&path, MAX_DOWNLOAD_BYTES).await?;
        self.check_file(&content).await?;
        let value = json!({"name": download.name, "size": content.len()});
        Ok(Outcome {
            value,
            ..Outcome::file(download.name, content)
        })
    }
}
