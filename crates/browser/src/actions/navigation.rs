//! Going to pages, and opening, switching and closing tabs.

use dormouse_api::browser::Access;
use serde_json::json;
use url::Url;

use crate::attempt::Attempt;
use crate::client::Outcome;
use crate::page::{HistoryDirection, Tab};
use crate::{Error, Result, site};

impl Attempt<'_> {
    /// Parses a URL that the agent wants to open, checks it, and counts the page as changed.
    pub(super) async fn begin_navigation(&mut self, url: &str) -> Result<Url> {
        let url = site::web_url(url)?;
        self.check_url(&url, Some("GET"), Access::Read).await?;
        self.context.change_count += 1;
        Ok(url)
    }

    pub(super) async fn navigate(&mut self, url: &str) -> Result<()> {
        let url = self.begin_navigation(url).await?;
        self.tab = self.tab.clone().recover().await?;
        self.load(&url).await
    }

    async fn navigate_in_new_tab(&mut self, url: &str) -> Result<()> {
        let url = self.begin_navigation(url).await?;
        self.tab = Tab::open(&self.tab.chromium, self.tab.timeout).await?;
        self.load(&url).await
    }

    async fn load(&self, url: &Url) -> Result<()> {
        match self.tab.navigate(url).await {
            // The page has opened a dialog while it loaded, and that is reported.
            Err(Error::Dialog(_)) => Ok(()),
            result => result,
        }
    }

    pub(super) async fn go_in_history(&mut self, direction: HistoryDirection) -> Result<()> {
        let tab = self.tab.clone();
        let entry = tab.history_entry(direction).await?;
        if let Some(url) = site::document_url(&entry.url) {
            self.check_url(&url, None, Access::Read).await?;
        }
        let params = json!({"entryId": entry.id});
        self.interact(tab.execute("Page.navigateToHistoryEntry", params))
            .await
    }

    pub(super) async fn reload(&mut self) -> Result<()> {
        let before = self.tab.state();
        // Reloading the result of a form sends the form again.
        let access = if before.was_posted {
            Access::Act
        } else {
            Access::Read
        };
        self.check_page(access).await?;

        self.tab = self.tab.clone().recover().await?;
        let tab = self.tab.clone();
        let is_replaced = tab.number != before.number;
        if is_replaced && let Some(url) = &before.effective_url {
            return self.interact(tab.navigate(url)).await;
        }
        self.interact(tab.execute("Page.reload", json!({}))).await
    }

    /// Opens, switches and closes tabs, in that order, and then lists them.
    pub(super) async fn tabs(
        &mut self,
        new: Option<&str>,
        switch: Option<u64>,
        close: Option<u64>,
    ) -> Result<Outcome> {
        // A wrong number fails the step before it has done anything.
        let switch = switch
            .map(|number| self.tab_by_number(number))
            .transpose()?;
        let close = close.map(|number| self.tab_by_number(number)).transpose()?;

        if let Some(url) = new {
            self.navigate_in_new_tab(url).await?;
        }
        if let Some(tab) = switch {
            tab.activate();
        }
        if let Some(tab) = close {
            tab.close().await?;
        }
        self.list_tabs().await
    }

    async fn list_tabs(&self) -> Result<Outcome> {
        let current = Tab::current(&self.tab.chromium, self.tab.timeout).await?;
        let mut other_lines = Vec::new();
        let mut tabs = Vec::new();
        for number in self.tab_numbers() {
            let Ok(tab) = self.tab_by_number(number) else {
                continue;
            };
            let summary = self.summarize(&tab).await;
            // Every result starts with the current tab's line anyway.
            if number != current.number {
                other_lines.push(format!("- {}", summary.line));
            }
            tabs.push(summary.json);
        }

        let text = if other_lines.is_empty() {
            "There is no other tab.".into()
        } else {
            format!("The others:\n{}", other_lines.join("\n"))
        };
        Ok(Outcome::new(text, json!({"tabs": tabs})))
    }

    fn tab_numbers(&self) -> Vec<u64> {
        let state = self.tab.chromium.state.borrow();
        state.tabs.iter().map(|tab| tab.number).collect()
    }

    fn tab_by_number(&self, number: u64) -> Result<Tab> {
        Tab::by_number(&self.tab.chromium, number, self.tab.timeout)
    }
}
