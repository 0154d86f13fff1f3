//! Files into a page and out of it. The agent names no path in the browser's sandbox, and neither does a site.

use dormouse_api::browser::Access;
use serde_json::json;
use tokio::time::timeout;

use crate::chromium::{DOWNLOADS, Download, MAX_DOWNLOAD};
use crate::attempt::Turn;
use crate::veil::Veil;
use crate::{Error, Outcome, Result, site};

/// A shorter secret is in many a large file by chance.
const SHORTEST_IN_FILE: usize = 8;

impl Turn<'_> {
    pub(super) async fn upload(
        &mut self,
        reference: &str,
        files: &[(String, Vec<u8>)],
    ) -> Result<()> {
        let (tab, chromium, mut paths) = (self.tab.clone(), self.tab.chromium.clone(), Vec::new());
        let element = self
            .element(&tab.frames().await?, reference, Access::Act)
            .await?;
        for (name, content) in files {
            paths.push(format!(
                "/tmp/uploads/{}/{name}",
                dormouse_base::new_id('u')
            ));
            chromium.upload(&paths[paths.len() - 1], content).await?;
        }
        let mut input = (element.frame.session.clone(), element.handle.node);
        if element.run("about", &[]).await?["isFile"] != true {
            chromium.change(|state| state.chooser = None);
            self.click(reference, false, false).await?;
            let asked = timeout(
                tab.briefly().patience,
                chromium.until(|state| state.chooser.clone()),
            )
            .await;
            input = asked
                .map_err(|_| element.cannot("it was clicked, and has asked for no file"))??;
        }
        let params = json!({"backendNodeId": input.1, "files": paths});
        self.act(async {
            tab.call_in(&input.0, "DOM.setFileInputFiles", params)
                .await
                .map(drop)
        })
        .await
    }

    pub(super) async fn check_file(&self, content: &[u8]) -> Result<()> {
        let (mut secrets, mut cookies) = (
            self.context.secrets.clone(),
            self.tab.chromium.cookies().await?,
        );
        secrets.retain(|secret| secret.len() >= SHORTEST_IN_FILE);
        cookies.retain(|cookie| cookie["httpOnly"] == true);
        match Veil::new(&secrets, &cookies).holds(content) {
            true => Err(Error::Conflict(
                "the file holds a password, a card's number or a cookie, so it is withheld".into(),
            )),
            false => Ok(()),
        }
    }

    /// Starts one by a click or a URL, and collects it. With neither, it collects the oldest that has started by itself.
    pub(super) async fn download(
        &mut self,
        reference: Option<&str>,
        url: Option<&str>,
    ) -> Result<Outcome> {
        let (chromium, patience) = (self.tab.chromium.clone(), self.tab.patience);
        let earlier = if reference.or(url).is_some() {
            chromium.state.borrow().downloads.len()
        } else {
            0
        };
        match (reference, url) {
            (Some(_), Some(_)) => {
                return Err(Error::Invalid(
                    "give `--ref` or `--url`, and not both".into(),
                ));
            }
            (Some(reference), None) => self.click(reference, false, false).await?,
            (None, Some(url)) => {
                let url = site::web_url(url)?;
                self.check(Some(&url), Some("GET"), Access::Read).await?;
                self.context.acts += 1;
                self.tab.navigate(&url).await?;
            }
            (None, None) => {}
        }
        let none = |_| {
            Error::Page(
                "no download has started; if the file has opened as a page, use `read` or `pdf`"
                    .into(),
            )
        };
        let started = chromium.until(|state| {
            (state.downloads.len() > earlier || state.trouble.is_some()).then_some(())
        });
        timeout(patience, started).await.map_err(none)??;
        let ended = chromium.until(|state| {
            state
                .downloads
                .get(earlier)
                .is_none_or(|one| one.is_whole.is_some())
                .then_some(())
        });
        let slow = |_| {
            Error::Page(
                "the download is still under way; collect it with `cloud_browser download`".into(),
            )
        };
        timeout(3 * patience, ended).await.map_err(slow)??;
        let place = chromium
            .state
            .borrow()
            .downloads
            .get(earlier)
            .and_then(|download| download.place.clone());
        match place.filter(|place| !self.is_granted(Some(place), Access::Read)) {
            // Asking starts the step again, which would click twice.
            Some(place) if reference.or(url).is_some() => {
                let site = site::of(&place);
                return Err(Error::Conflict(format!(
                    "the file comes from {site}; collect it with `cloud_browser download`, which asks the user"
                )));
            }
            Some(place) => self.check_grant(&place, Access::Read)?,
            None => {}
        }
        let taken = chromium.change(|state| {
            (state.downloads.len() > earlier).then(|| state.downloads.remove(earlier))
        });
        let Some(Download {
            id,
            name,
            is_whole: Some(true),
            ..
        }) = taken
        else {
            return Err(Error::Page(format!(
                "the download has failed, or is over {} MiB",
                MAX_DOWNLOAD >> 20
            )));
        };
        let content = chromium
            .download(&format!("{DOWNLOADS}/{id}"), MAX_DOWNLOAD)
            .await?;
        self.check_file(&content).await?;
        let about = json!({"name": name, "size": content.len()});
        Ok(Outcome {
            files: vec![(name, content)],
            ..Outcome::new("", about)
        })
    }
}
