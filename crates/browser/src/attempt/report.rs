//! Turns an attempt's result into what the agent gets: it adds where the browser now is and what
//! has happened by itself, and redacts secrets.

use dormouse_api::browser::Access;
use serde_json::{Value, json};

use super::Attempt;
use crate::client::Outcome;
use crate::page::Tab;
use crate::redactor::PageRedactor;
use crate::{Error, Result, site};

/// What an agent is told of a tab.
pub struct TabSummary {
    pub line: String,
    pub json: Value,
    /// Whether the agent may read the tab's page. If not, the summary names only the site.
    is_readable: bool,
}

impl Attempt<'_> {
    pub async fn summarize(&self, tab: &Tab) -> TabSummary {
        let state = tab.state();
        let number = tab.number;
        if let Some(url) = &state.effective_url
            && !self.is_granted(url, Access::Read)
        {
            let site = site::of(url);
            return TabSummary {
                line: format!("Tab {number}: a page of {site}; reading it asks the user"),
                json: json!({"tab": number, "site": site}),
                is_readable: false,
            };
        }

        let url = &state.url;
        let title = if state.is_url_known {
            tab.title().await
        } else {
            String::new()
        };
        let failure = match state.http_status {
            Some(status @ 400..) => format!(" (HTTP {status})"),
            _ => String::new(),
        };
        TabSummary {
            line: format!("Tab {number}: {} {url}{failure}", json!(title)),
            json: json!({"tab": number, "url": url, "title": title, "status": state.http_status}),
            is_readable: true,
        }
    }

    /// Ends the attempt, and returns its result in the form that the agent may see.
    pub async fn report(self, result: Result<Outcome>) -> Result<Outcome> {
        let chromium = &self.tab.chromium;
        let (mut notices, problem) =
            chromium.update(|state| (std::mem::take(&mut state.notices), state.problem.take()));
        let redactor = self.redactor().await?;
        if let Some(problem) = problem {
            return Err(Error::Page(redactor.hide(&problem)));
        }
        let outcome = result.map_err(|error| Error::Page(redactor.hide(&error.to_string())))?;

        let tab = Tab::current(chromium, self.tab.timeout).await?;
        let summary = self.summarize(&tab).await;
        if let Some(dialog) = tab.state().dialog {
            notices.push(format!(
                "A dialog is open: {dialog}. Answer it with `cloud_browser dialog --accept` or \
                 `--dismiss`."
            ));
        }
        // The notices so far quote the page.
        if !summary.is_readable {
            notices.clear();
        }
        let downloads = chromium.state.borrow().downloads.len();
        if downloads > 0 {
            notices.push(format!(
                "Downloads to collect with `cloud_browser download`: {downloads}"
            ));
        }

        let mut outcome = with_context(outcome, summary, notices);
        redact(&mut outcome, &redactor);
        Ok(outcome)
    }
}

/// Puts the tab's summary and the notices before an action's own result.
fn with_context(outcome: Outcome, summary: TabSummary, notices: Vec<String>) -> Outcome {
    let mut lines = vec![summary.line];
    lines.extend(notices.iter().cloned());
    lines.push(outcome.text);

    let mut value = summary.json;
    value["news"] = notices.into();
    if let Value::Object(fields) = outcome.value {
        for (key, field) in fields {
            value[key] = field;
        }
    }
    Outcome {
        text: lines.join("\n"),
        value,
        files: outcome.files,
    }
}

fn redact(outcome: &mut Outcome, redactor: &PageRedactor) {
    outcome.text = redactor.hide(&outcome.text);
    redactor.hide_in(&mut outcome.value);
    for (name, _) in &mut outcome.files {
        *name = redactor.hide(name);
    }
}
