//! Going to pages, and between tabs.

use dormouse_api::browser::Access;
use serde_json::json;

use crate::page::Tab;
use crate::attempt::Turn;
use crate::{Outcome, Result, site};

impl Turn<'_> {
    pub(super) async fn navigate(&mut self, url: &str, in_new_tab: bool) -> Result<()> {
        let url = site::web_url(url)?;
        self.check(Some(&url), Some("GET"), Access::Read).await?;
        self.context.acts += 1;
        self.tab = match in_new_tab {
            true => Tab::open(&self.tab.chromium, self.tab.patience).await?,
            false => self.tab.clone().revived().await?,
        };
        self.tab.navigate(&url).await.or_else(|error| {
            if matches!(error, crate::Error::Dialog(_)) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    pub(super) async fn go_by(&mut self, steps: i64) -> Result<()> {
        let (tab, (entry, url)) = (self.tab.clone(), self.tab.history(steps).await?);
        self.check(site::place(&url).as_ref(), None, Access::Read)
            .await?;
        self.act(async {
            tab.call("Page.navigateToHistoryEntry", json!({"entryId": entry}))
                .await
                .map(drop)
        })
        .await
    }

    pub(super) async fn reload(&mut self) -> Result<()> {
        let was = self.tab.state();
        // It would send the form again.
        self.check_page(if was.was_posted {
            Access::Act
        } else {
            Access::Read
        })
        .await?;
        let tab = self.tab.clone().revived().await?;
        self.tab = tab.clone();
        match was.place.filter(|_| tab.number != was.number) {
            Some(place) => self.act(tab.navigate(&place)).await,
            None => {
                self.act(async { tab.call("Page.reload", json!({})).await.map(drop) })
                    .await
            }
        }
    }

    pub(super) async fn tabs(
        &mut self,
        new: Option<&str>,
        switch: Option<u64>,
        close: Option<u64>,
    ) -> Result<Outcome> {
        let (chromium, patience) = (self.tab.chromium.clone(), self.tab.patience);
        let numbered = |number| Tab::numbered(&chromium, number, patience);
        let (switch, close) = (
            switch.map(numbered).transpose()?,
            close.map(numbered).transpose()?,
        );
        if let Some(url) = new {
            self.navigate(url, true).await?;
        }
        switch.iter().for_each(Tab::choose);
        if let Some(tab) = close {
            tab.close().await?;
        }
        let current = Tab::current(&chromium, patience).await?.number;
        let numbers: Vec<_> = chromium
            .state
            .borrow()
            .tabs
            .iter()
            .map(|tab| tab.number)
            .collect();
        let (mut lines, mut all) = (Vec::new(), Vec::new());
        for tab in numbers.into_iter().flat_map(numbered) {
            let (line, about) = self.describe(&tab).await;
            lines.extend((tab.number != current).then(|| format!("- {line}")));
            all.push(about);
        }
        let text = if lines.is_empty() {
            "There is no other tab.".into()
        } else {
            format!("The others:\n{}", lines.join("\n"))
        };
        Ok(Outcome::new(text, json!({"tabs": all})))
    }
}
