//! One step of an agent's on a lease: it waits its turn, is checked against grants, and has secrets taken out of its result.
//!
//! Nobody is asked anything while the turn is held. A step that needs an answer gives up before it has done anything,
//! and is tried again from the start, on the page as it then is.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use dormouse_api::browser::Access;
use dormouse_approvals::Question;
use serde_json::json;
use tokio::sync::MutexGuard;
use url::Url;

use crate::fill::CodeSource;
use crate::grants::{Grants, LeaseGrant};
use crate::page::{Element, Frame, Handle, Survey, Tab};
use crate::veil::Veil;
use crate::{
    Action, Browsers, Client, Error, Lease, Outcome, Result, Step, Vault, clip, rejected, site,
};

const MAX_TRIES: usize = 8;
const MAX_TIMEOUT: u64 = 300;
const MAX_REFERENCES: usize = 200_000;
/// Of the fields that pages call secret, and of the values seen in those.
const MAX_MARKED: usize = 10_000;
const MAX_SEEN: usize = 200;

/// What a lease remembers from one step to the next.
#[derive(Default)]
pub struct Context {
    /// By element: its number, and its tab.
    references: HashMap<Handle, (u64, u64)>,
    referred: u64,
    /// Fields that hold a secret or have held one, whatever type they have now.
    pub marked: HashSet<Handle>,
    pub secrets: Vec<String>,
    /// The sessions of the frames that have been given one.
    pub filled_in: HashSet<String>,
    /// Those that last as long as the lease.
    grants: Vec<LeaseGrant>,
    /// Steps that may have changed a page.
    pub acts: u64,
    pub signed_in_at: Option<i64>,
    pub used_mail: Vec<u64>,
}

#[derive(Debug)]
pub enum Want {
    Grant(Url, Access),
    /// `terms` are all that must be the same once the user has agreed.
    Consent {
        question: Question,
        picture: Vec<u8>,
        terms: String,
    },
    Code {
        origin: String,
        source: CodeSource,
    },
}

impl From<Want> for Error {
    fn from(want: Want) -> Self {
        Self::Wants(Box::new(want))
    }
}

/// What a step has been given since its first try.
#[derive(Default)]
pub struct Given {
    pub terms: Option<String>,
    /// An origin, and a code for it.
    pub code: Option<(String, String)>,
}

pub struct Turn<'a> {
    pub client: &'a dyn Client,
    pub vault: &'a Vault,
    pub given: &'a Given,
    pub context: MutexGuard<'a, Context>,
    pub tab: Tab,
    /// `None` for the user, who needs no grant.
    grants: Option<Grants>,
}

impl Context {
    pub fn refer(&mut self, tab: u64, handle: Handle) -> String {
        let Self {
            references,
            referred,
            ..
        } = self;
        let (number, _) = references.entry(handle).or_insert_with(|| {
            *referred += 1;
            (*referred, tab)
        });
        format!("e{number}")
    }

    /// Learns which fields are secret, so that they stay hidden when the page reveals them, and what they hold.
    pub fn learn(&mut self, survey: &Survey) {
        for document in &survey.documents {
            for node in document.nodes.iter().filter(|node| node.name == "input") {
                let (handle, secrets) = (document.frame.handle(node.id), &mut self.secrets);
                self.marked.extend(
                    (node.is_secret() && self.marked.len() < MAX_MARKED).then(|| handle.clone()),
                );
                let is_new = secrets.len() < MAX_SEEN
                    && (1..1024).contains(&node.text.len())
                    && !secrets.contains(&node.text);
                secrets
                    .extend((is_new && self.marked.contains(&handle)).then(|| node.text.clone()));
            }
        }
    }

    /// Forgets those of documents that a tab has left.
    pub fn prune(&mut self, tab: u64, frames: &[Frame]) {
        let (is_full, loaders): (_, HashSet<_>) = (
            self.references.len() > MAX_REFERENCES,
            frames.iter().map(|frame| &frame.loader).collect(),
        );
        self.references.retain(|handle, (_, its_tab)| {
            !is_full && (*its_tab != tab || loaders.contains(&handle.loader))
        });
    }
}

impl Browsers {
    pub async fn step(&self, client: &dyn Client, step: Step) -> Result<Outcome> {
        let lease = self.lease(client.whose(), client.agent(), step.lease.as_deref())?;
        if let Action::HandOver { reason } = &step.action {
            return lease.hand_over(client, reason).await;
        }
        let patience = step.timeout.map_or(lease.chromium.patience(), |seconds| {
            Duration::from_secs(seconds.clamp(1, MAX_TIMEOUT))
        });
        let (hand_backs, mut given) = (lease.control.borrow().hand_backs, Given::default());
        for _ in 0..MAX_TRIES {
            let context = lease.turn().await?;
            if step.action.access() == Access::Act
                && lease.control.borrow().hand_backs != hand_backs
            {
                return Err(Error::Conflict(
                    "that was not done, since the user had taken over; they are done, so look at the page again".into(),
                ));
            }
            let stored = self.grants(client.whose()).await?;
            let grants = client
                .agent()
                .map(|agent| Grants::new(&agent.name, stored, &context.grants));
            let tab = Tab::current(&lease.chromium, patience).await?;
            let mut turn = Turn {
                client,
                vault: &self.vault,
                given: &given,
                context,
                tab,
                grants,
            };
            let want = match turn.perform(&step).await {
                Err(Error::Wants(want)) => want,
                done => return turn.report(done).await,
            };
            drop(turn);
            tokio::select! {
                got = self.get(&lease, client, *want, &mut given) => got?,
                control = lease.until(|control| control.released.is_some()) => control.check(&lease.id)?,
            }
        }
        Err(Error::Page(
            "the page kept changing while the user was asked, so nothing was done".into(),
        ))
    }

    async fn get(
        &self,
        lease: &Lease,
        client: &dyn Client,
        want: Want,
        given: &mut Given,
    ) -> Result<()> {
        match want {
            Want::Grant(url, access) => {
                let agent = client.agent().ok_or_else(rejected)?;
                let grant = self
                    .ask_for_grant(client, agent, &lease.profile, &url, access)
                    .await?;
                lease.context.lock().await.grants.extend(grant);
            }
            Want::Consent {
                question,
                picture,
                terms,
            } => {
                client
                    .ask(question, Some(picture))
                    .await?
                    .filter(|chosen| chosen == "once")
                    .ok_or_else(rejected)?;
                given.terms = Some(terms);
            }
            Want::Code { origin, source } => {
                given.code = Some((
                    origin.clone(),
                    source.fetch(&self.vault, lease, client, &origin).await?,
                ))
            }
        }
        Ok(())
    }
}

impl Turn<'_> {
    pub fn is_granted(&self, url: Option<&Url>, access: Access) -> bool {
        let Some((grants, url)) = self.grants.as_ref().zip(url) else {
            return true;
        };
        grants.allow(url, access)
    }

    pub fn check_grant(&self, url: &Url, access: Access) -> Result<()> {
        self.is_granted(Some(url), access)
            .then_some(())
            .ok_or_else(|| Want::Grant(url.clone(), access).into())
    }

    /// By the agent's policy, and then by its grants. `method` is that of a request that is about to be made.
    pub async fn check(
        &self,
        url: Option<&Url>,
        method: Option<&str>,
        access: Access,
    ) -> Result<()> {
        let Some(url) = url else { return Ok(()) };
        if let Some(outlet) = self
            .tab
            .chromium
            .outlet
            .as_ref()
            .filter(|_| self.client.agent().is_some())
        {
            let port = url.port_or_known_default().unwrap_or_default();
            outlet
                .admits(site::host(url), port, method, url.path())
                .await
                .map_err(Error::Conflict)?;
        }
        self.check_grant(url, access)
    }

    pub async fn check_page(&self, access: Access) -> Result<()> {
        self.check(self.tab.place().await?.as_ref(), None, access)
            .await
    }

    /// A page's grant lets its frames be read. Acting in one takes its own site's.
    pub fn check_frame(&self, frames: &[Frame], frame: &Frame, access: Access) -> Result<()> {
        let upward = std::iter::successors(Some(frame), |frame| {
            frames
                .iter()
                .find(|other| Some(&other.id) == frame.parent.as_ref())
        });
        let place = upward
            .take(frames.len())
            .find_map(|frame| site::place(&frame.url));
        place
            .filter(|_| access == Access::Act)
            .map_or(Ok(()), |place| self.check_grant(&place, access))
    }

    pub fn handle(&self, reference: &str) -> Result<Handle> {
        let number = reference
            .trim()
            .trim_matches(['[', ']', '@'])
            .trim_start_matches("ref=")
            .trim_start_matches('e')
            .parse()
            .ok();
        match self
            .context
            .references
            .iter()
            .find(|(_, known)| Some(known.0) == number)
        {
            Some((handle, (_, tab))) if *tab == self.tab.number => Ok(handle.clone()),
            Some((_, (_, tab))) => Err(Error::Invalid(format!(
                "{reference} is in tab {tab}, and the current tab is {}",
                self.tab.number
            ))),
            None => Err(Error::Missing(format!(
                "{:?} is no reference to this page; a new snapshot gives them, as in `e12`",
                clip(reference, 40)
            ))),
        }
    }

    pub async fn element(
        &self,
        frames: &[Frame],
        reference: &str,
        access: Access,
    ) -> Result<Element> {
        let element = self
            .tab
            .element(frames, &self.handle(reference)?, reference)
            .await?;
        self.check_frame(frames, &element.frame, access)
            .map(|()| element)
    }

    pub async fn survey(&mut self) -> Result<Survey> {
        self.tab
            .survey()
            .await
            .inspect(|survey| self.context.learn(survey))
    }

    pub async fn veil(&self) -> Result<Veil> {
        Ok(Veil::new(
            &self.context.secrets,
            &self.tab.chromium.cookies().await?,
        ))
    }

    /// A line, and the same as JSON. Of a page that the agent may not read, it has only the site.
    pub async fn describe(&self, tab: &Tab) -> (String, serde_json::Value) {
        let (state, number) = (tab.state(), tab.number);
        if let Some(place) = state
            .place
            .as_ref()
            .filter(|place| !self.is_granted(Some(place), Access::Read))
        {
            let site = site::of(place);
            return (
                format!("Tab {number}: a page of {site}; reading it asks the user"),
                json!({"tab": number, "site": site}),
            );
        }
        let (title, url) = (
            if state.is_known {
                tab.title().await
            } else {
                String::new()
            },
            &state.url,
        );
        let status = state
            .status
            .filter(|&status| status >= 400)
            .map(|status| format!(" (HTTP {status})"))
            .unwrap_or_default();
        let line = format!("Tab {number}: {} {url}{status}", json!(title));
        (
            line,
            json!({"tab": number, "url": url, "title": title, "status": state.status}),
        )
    }

    /// Adds where the browser now is, and what has happened by itself.
    async fn report(mut self, done: Result<Outcome>) -> Result<Outcome> {
        let chromium = self.tab.chromium.clone();
        let (news, trouble) =
            chromium.change(|state| (std::mem::take(&mut state.news), state.trouble.take()));
        let veil = self.veil().await?;
        let mut outcome = match (done, trouble) {
            (Ok(outcome), None) => outcome,
            (Err(error), None) => return Err(Error::Page(veil.hide(&error.to_string()))),
            (_, Some(trouble)) => return Err(Error::Page(veil.hide(&trouble))),
        };
        self.tab = Tab::current(&chromium, self.tab.patience).await?;
        let ((line, page), state) = (self.describe(&self.tab).await, self.tab.state());
        let dialog = state.dialog.map(|(kind, message)| {
            format!(
                "A dialog is open: {kind} {message:?}. Answer it with `cloud_browser dialog --accept` or `--dismiss`."
            )
        });
        let mut news: Vec<_> = news
            .into_iter()
            .chain(dialog)
            .filter(|_| page.get("url").is_some())
            .collect();
        let downloads = chromium.state.borrow().downloads.len();
        news.extend(
            (downloads > 0).then(|| {
                format!("Downloads to collect with `cloud_browser download`: {downloads}")
            }),
        );
        let lines = [line].into_iter().chain(news.clone()).chain([outcome.text]);
        outcome.text = veil.hide(&lines.collect::<Vec<_>>().join("\n"));
        let mut value = page;
        value["news"] = news.into();
        for (key, more) in outcome.value.as_object_mut().into_iter().flatten() {
            value[key] = more.take();
        }
        veil.hide_in(&mut value);
        outcome
            .files
            .iter_mut()
            .for_each(|(name, _)| *name = veil.hide(name));
        Ok(Outcome { value, ..outcome })
    }
}
