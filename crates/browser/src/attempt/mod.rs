//! One attempt at a step, and the checks that every action goes through.
//!
//! An attempt holds its lease's lock, and nobody is asked anything while that is held. An attempt
//! that needs an answer fails with [`Error::NeedsUser`] before it has done anything. The step is
//! then attempted again from the start, on the page as it is by then.

mod capture;
mod report;

use dormouse_api::browser::Access;
use tokio::sync::MutexGuard;
use url::Url;

pub use self::capture::{Extent, ImageFormat};
use crate::client::Client;
use crate::context::LeaseContext;
use crate::grants::Grants;
use crate::page::{Document, DomSnapshot, Element, Frame, NodeHandle, Redactions, Tab};
use crate::prompt::Prompt;
use crate::redactor::PageRedactor;
use crate::vault::Vault;
use crate::{Error, Result, site};

pub struct Attempt<'a> {
    pub client: &'a dyn Client,
    pub vault: &'a Vault,
    pub answers: &'a Answers,
    pub context: MutexGuard<'a, LeaseContext>,
    pub tab: Tab,
    /// The calling agent's grants. The user needs none, and has `None`.
    pub grants: Option<Grants>,
}

/// What the user has supplied since a step's first attempt.
#[derive(Default)]
pub struct Answers {
    /// The terms on which the user has agreed to fill a card.
    pub agreed_terms: Option<String>,
    pub code: Option<OneTimeCode>,
}

pub struct OneTimeCode {
    /// The only origin at which the code may be typed.
    pub origin: String,
    pub value: String,
}

impl Attempt<'_> {
    pub fn is_granted(&self, url: &Url, access: Access) -> bool {
        match &self.grants {
            Some(grants) => grants.allow(url, access),
            None => true,
        }
    }

    /// Ends the attempt with a prompt for the user, unless a grant allows this access.
    pub fn check_grant(&self, url: &Url, access: Access) -> Result<()> {
        if self.is_granted(url, access) {
            return Ok(());
        }
        tracing::debug!(site = site::of(url), ?access, "no grant covers the site");
        let url = url.clone();
        Err(Prompt::Grant { url, access }.into())
    }

    /// Checks a URL against the agent's network policy, and then against its grants.
    ///
    /// `method` is that of the request that is about to be made, if one is.
    pub async fn check_url(&self, url: &Url, method: Option<&str>, access: Access) -> Result<()> {
        self.check_policy(url, method).await?;
        self.check_grant(url, access)
    }

    async fn check_policy(&self, url: &Url, method: Option<&str>) -> Result<()> {
        // The user may step in an agent's lease, and the agent's policy does not bind them.
        if self.client.agent().is_none() {
            return Ok(());
        }
        let Some(egress) = &self.tab.chromium.egress else {
            return Ok(());
        };
        let host = site::host(url);
        let port = url.port_or_known_default().unwrap_or_default();
        if let Err(refusal) = egress.admits(host, port, method, url.path()).await {
            tracing::info!(host, port, "site refused by the agent's policy");
            return Err(Error::Conflict(refusal.to_string()));
        }
        Ok(())
    }

    /// Checks the page that the tab shows. A tab that has never shown a web page passes.
    pub async fn check_page(&self, access: Access) -> Result<()> {
        match self.tab.effective_url().await? {
            Some(url) => self.check_url(&url, None, access).await,
            None => Ok(()),
        }
    }

    /// Checks that the agent may act in a frame, which takes a grant for the frame's own site.
    ///
    /// Reading needs no such check, since a page's grant lets all its frames be read.
    pub fn check_acting_in(&self, frames: &[Frame], frame: &Frame) -> Result<()> {
        // A frame with no web URL, such as `about:blank`, belongs to the frame around it.
        let outwards = std::iter::successors(Some(frame), |frame| frame.find_parent(frames));
        let url = outwards
            .take(frames.len())
            .find_map(|frame| site::document_url(&frame.url));
        match url {
            Some(url) => self.check_grant(&url, Access::Act),
            None => Ok(()),
        }
    }

    /// Finds the node that a reference such as `e12` stands for.
    pub fn resolve(&self, reference: &str) -> Result<NodeHandle> {
        self.context.references.resolve(reference, self.tab.number)
    }

    /// Finds the element that a reference stands for, and checks the grant for its frame.
    pub async fn element(
        &self,
        frames: &[Frame],
        reference: &str,
        access: Access,
    ) -> Result<Element> {
        let handle = self.resolve(reference)?;
        let element = self.tab.element(frames, &handle, reference).await?;
        if access == Access::Act {
            self.check_acting_in(frames, &element.frame)?;
        }
        Ok(element)
    }

    /// Captures the page, and learns the secrets in its fields.
    pub async fn snapshot_dom(&mut self) -> Result<DomSnapshot> {
        let snapshot = self.tab.snapshot_dom().await?;
        self.context.learn_secrets(&snapshot);
        Ok(snapshot)
    }

    /// Makes a redactor for the secrets that are known now, and for the browser's cookies.
    pub async fn redactor(&self) -> Result<PageRedactor> {
        let cookies = self.tab.chromium.cookies().await?;
        Ok(PageRedactor::new(&self.context.secrets, &cookies))
    }

    pub fn redactions(&self, document: &Document, redactor: &PageRedactor) -> Redactions {
        document.redactions(redactor, |handle| {
            self.context.secret_fields.contains(handle)
        })
    }

    /// Runs `input`, which may change the page, and waits for whatever that sets off.
    ///
    /// A tab that the input opens becomes the current one.
    pub async fn interact(&mut self, input: impl Future<Output = Result<()>>) -> Result<()> {
        let newest_tab = self.tab.chromium.state.borrow().newest_tab;
        self.context.change_count += 1;
        self.tab.update(|tab| tab.pending_loads.clear());

        let result = match input.await {
            Ok(()) => self.settle(newest_tab).await,
            Err(error) => Err(error),
        };
        match result {
            // Opening a dialog and closing the tab are effects of the input, which are reported.
            Err(Error::Dialog(_)) => Ok(()),
            Err(_) if self.tab.is_closed() => Ok(()),
            result => result,
        }
    }

    /// Waits for the tab to settle, and follows a pop-up that is newer than `newest_before`.
    async fn settle(&self, newest_before: u64) -> Result<()> {
        self.tab.settle().await?;

        let newest = self.tab.chromium.state.borrow().newest_tab;
        if newest == newest_before {
            return Ok(());
        }
        let Ok(popup) = Tab::by_number(&self.tab.chromium, newest, self.tab.timeout) else {
            return Ok(());
        };
        popup.activate();
        match popup.settle().await {
            // A tab that was opened for a download closes by itself.
            Err(_) if popup.is_closed() => Ok(()),
            result => result,
        }
    }
}
