//! Types what the vault holds into a page.
//!
//! Invariant: a secret goes only to the frame whose own origin has been checked, and only while the turn is held, so
//! that nothing is observed between the typing and the end of the submission.

mod codes;
mod fields;

use dormouse_api::browser::Access;
use dormouse_api::vault::ItemKind;
use dormouse_base::now;
use serde::Deserialize;
use serde_json::json;

pub use self::codes::CodeSource;
use self::fields::{Field, Plan};
use crate::page::{Element, Frame, Key};
use crate::attempt::{Turn, Want};
use crate::vault::Item;
use crate::{Error, Outcome, Result, clip, question, site, text};

const SECRETS: [&str; 4] = ["password", "code", "number", "cvc"];

#[derive(Deserialize)]
pub struct Fill {
    kind: Option<ItemKind>,
    item: Option<String>,
    /// Each is `PURPOSE=REF`.
    #[serde(default)]
    field: Vec<String>,
    submit: Option<String>,
    no_submit: Option<bool>,
    from: Option<String>,
}

/// A field that has been found, with the origin of its own frame.
struct Target<'a> {
    purpose: &'static str,
    field: Field<'a>,
    element: Element,
    origin: String,
}

/// The ways of writing one part of an item, the likeliest first. There are none if it lacks that part.
fn spellings(item: &Item, Target { purpose, field, .. }: &Target) -> Vec<String> {
    let (month, year) = item.get("expiry").split_once('/').unwrap_or_default();
    let (first, last) = item
        .get("full_name")
        .rsplit_once(' ')
        .unwrap_or((item.get("full_name"), ""));
    let wants_century = field
        .node
        .get("placeholder")
        .is_some_and(|hint| hint.to_lowercase().contains("yyyy"));
    let mut all = match *purpose {
        "expiry" if field.node.get("type") == Some("month") => vec![format!("20{year}-{month}")],
        "expiry" if wants_century => vec![format!("{month}/20{year}")],
        "expiry" => vec![format!("{month}/{year}"), format!("{month}{year}")],
        "exp_month" => vec![month.into(), month.trim_start_matches('0').into()],
        "exp_year" => vec![format!("20{year}"), year.into()],
        "first_name" => vec![first.into()],
        "last_name" => vec![last.into()],
        purpose => vec![item.get(purpose).into()],
    };
    all.retain(|one| !one.is_empty());
    all
}

fn only_one(mut items: Vec<(String, Item)>, none: String) -> Result<Item> {
    if items.len() > 1 {
        let all: Vec<_> = items
            .iter()
            .take(20)
            .map(|(id, item)| format!("{id} ({})", item.summary()))
            .collect();
        return Err(Error::Invalid(format!(
            "several items fit; choose with `--item`: {}",
            all.join(", ")
        )));
    }
    items
        .pop()
        .map(|(_, item)| item)
        .ok_or(Error::Missing(none))
}

impl Turn<'_> {
    /// The fields that the agent has named. It cannot have a secret put where the page would show or publish it.
    fn named<'a>(
        &self,
        kind: ItemKind,
        named: &[String],
        fields: &[Field<'a>],
    ) -> Result<Plan<'a>> {
        let (mut plan, purposes) = (Plan::new(), fields::purposes(kind));
        for pair in named {
            let wrong = || {
                Error::Invalid(format!(
                    "write a field as PURPOSE=REF, with one of {}",
                    purposes.join(", ")
                ))
            };
            let (purpose, reference) = pair.split_once('=').ok_or_else(wrong)?;
            let (purpose, handle) = (
                *purposes
                    .iter()
                    .find(|known| **known == purpose)
                    .ok_or_else(wrong)?,
                self.handle(reference)?,
            );
            let fits = |field: &&Field| match purpose {
                "password" => field.node.is_password(),
                "code" => field.may_take_code(),
                _ => true,
            };
            let unfit = || {
                Error::Invalid(format!(
                    "{reference} is no field for a {purpose}, so nothing is filled"
                ))
            };
            let field = fields
                .iter()
                .find(|field| field.handle() == handle)
                .filter(fits)
                .ok_or_else(unfit)?;
            plan.extend(if purpose == "code" {
                fields::boxes(fields, field)
            } else {
                vec![(purpose, field.clone())]
            });
        }
        Ok(plan)
    }

    async fn targets<'a>(&self, frames: &[Frame], plan: Plan<'a>) -> Result<Vec<Target<'a>>> {
        let mut targets = Vec::new();
        for (purpose, field) in plan {
            let element = self
                .tab
                .element(
                    frames,
                    &field.handle(),
                    &format!("the field for the {purpose}"),
                )
                .await?;
            let origin = text(&element.run("about", &[]).await?["origin"]).to_owned();
            targets.push(Target {
                purpose,
                field,
                element,
                origin,
            });
        }
        Ok(targets)
    }

    /// The first form that has a login for its own origin, and that login.
    async fn login<'a>(
        &self,
        frames: &[Frame],
        plans: Vec<Plan<'a>>,
        items: &[(String, Item)],
    ) -> Result<(Vec<Target<'a>>, Item)> {
        let mut origins = Vec::new();
        for plan in plans {
            let targets = self.targets(frames, plan).await?;
            let fitting: Vec<_> = items
                .iter()
                .filter(|(_, item)| targets.iter().all(|to| item.is_for(&to.origin)))
                .cloned()
                .collect();
            if !fitting.is_empty() {
                return Ok((targets, only_one(fitting, String::new())?));
            }
            origins.extend(targets.into_iter().map(|target| target.origin));
        }
        origins.dedup();
        Err(Error::Missing(format!(
            "the form is at {}, and no login that you may use is for that origin, so nothing is filled. Ask the user for one with `tools \
             vault request --url URL`, or to let another be used there with `tools vault update`",
            origins.join(" and ")
        )))
    }

    /// Nothing stands in for this question: no rule, and no grant.
    async fn get_consent(
        &mut self,
        card: &Item,
        targets: &[Target<'_>],
        submit: Option<&Element>,
    ) -> Result<()> {
        let page = self
            .tab
            .state()
            .place
            .as_ref()
            .map(site::origin)
            .unwrap_or_default();
        if let Some(open) = targets
            .iter()
            .map(|to| &to.origin)
            .chain([&page])
            .find(|origin| !origin.starts_with("https://"))
        {
            return Err(Error::Conflict(format!(
                "a card is filled only over https, and this form is at {open}"
            )));
        }
        let Some(agent) = self.client.agent() else {
            return Ok(());
        };
        let line = |to: &Target| {
            format!(
                "{}: into {:?} at {}\n",
                to.purpose,
                clip(to.field.label(), 60),
                to.origin
            )
        };
        let (lines, places): (String, Vec<_>) = targets
            .iter()
            .map(|to| (line(to), &to.element.handle))
            .unzip();
        let terms = format!(
            "{} {} {places:?} {:?} {lines}",
            self.context.acts,
            card.get("number"),
            submit.map(|button| &button.handle)
        );
        if self.given.terms.as_ref() == Some(&terms) {
            return Ok(());
        }
        let title = format!(
            "Let {} pay at {page} with the card {}?",
            agent.name,
            card.summary()
        );
        let question = question(
            title,
            format!("{lines}It can then send the form."),
            &[("once", "Fill the card", "allow_once")],
        );
        Err(Want::Consent {
            question,
            picture: self.screenshot("jpeg", true).await?,
            terms,
        }
        .into())
    }

    pub async fn fill(&mut self, fill: &Fill) -> Result<Outcome> {
        let items = match &fill.item {
            Some(which) => vec![self.vault.find(self.client.whose(), which).await?],
            None => self.vault.items(self.client.whose()).await?,
        };
        let kind = fill
            .kind
            .or(fill.from.as_ref().map(|_| ItemKind::Code))
            .or(fill.item.as_ref().map(|_| items[0].spec.kind))
            .unwrap_or_default();
        let stored = if kind == ItemKind::Code {
            ItemKind::Login
        } else {
            kind
        };
        let items: Vec<_> = items
            .into_iter()
            .filter(|item| item.spec.kind == stored)
            .map(|item| (item.name, item.spec))
            .collect();
        let is_passing = matches!(kind, ItemKind::Login | ItemKind::Code);
        if is_passing && fill.no_submit == Some(true) {
            return Err(Error::Invalid(
                "a login or a code is always submitted; `--submit REF` names the button".into(),
            ));
        }

        let survey = self.survey().await?;
        let (frames, fields) = (&survey.frames, fields::all(&survey.documents));
        let mut plans = match kind {
            _ if !fill.field.is_empty() => vec![self.named(kind, &fill.field, &fields)?],
            ItemKind::Login => fields::logins(&fields),
            ItemKind::Code => vec![fields::code(&fields)],
            ItemKind::Card | ItemKind::Address => vec![fields::parts(kind, &fields)],
        };
        plans.retain(|plan| !plan.is_empty());
        let Some(first) = plans.first().cloned() else {
            return Err(Error::Missing(format!(
                "this tab shows no field for a {}; name one with `--field PURPOSE=REF`",
                kind.name()
            )));
        };
        let none = format!(
            "the vault has no {0}; ask the user for one with `tools vault request --kind {0}`",
            kind.name()
        );
        let (targets, item) = match kind {
            ItemKind::Login => self.login(frames, plans, &items).await?,
            ItemKind::Code => (self.targets(frames, first).await?, Item::default()),
            ItemKind::Card | ItemKind::Address => (
                self.targets(frames, first).await?,
                only_one(items.clone(), none)?,
            ),
        };
        targets
            .iter()
            .try_for_each(|to| self.check_frame(frames, to.field.frame, Access::Act))?;
        let submit = match &fill.submit {
            Some(reference) => Some(self.element(frames, reference, Access::Act).await?),
            None => None,
        };
        let values = match kind {
            ItemKind::Code => self.code(&targets, &items, fill).await?,
            _ => targets.iter().map(|to| spellings(&item, to)).collect(),
        };
        if kind == ItemKind::Card {
            self.get_consent(&item, &targets, submit.as_ref()).await?;
        }
        let (filled, lacking): (Vec<_>, Vec<_>) = targets
            .iter()
            .zip(values)
            .partition(|(_, values)| !values.is_empty());
        if filled.is_empty() || lacking.iter().any(|(to, _)| to.purpose == "password") {
            let part = lacking.last().map_or("", |(to, _)| to.purpose);
            return Err(Error::Missing(format!(
                "that {} has no {part}; ask for it with `tools vault request --item`",
                kind.name()
            )));
        }
        let submits =
            submit.is_some() || (kind != ItemKind::Address && fill.no_submit != Some(true));
        if kind == ItemKind::Login {
            self.context.signed_in_at = Some(now());
        }
        let is_sent = self
            .enter(frames, &filled, submits, submit, is_passing)
            .await?;

        let mut purposes: Vec<_> = filled.iter().map(|(to, _)| to.purpose).collect();
        purposes.dedup();
        let (origin, all) = (&filled[0].0.origin, purposes.join(", "));
        let next = match (submits, is_sent) {
            (false, _) => "It is not submitted.",
            (true, false) => {
                "The form went away before it could be submitted; some pages send it by themselves."
            }
            (true, true) => {
                "It is submitted. If the page has not moved on, fill it again with `--submit REF`."
            }
        };
        let about = json!({"filled": purposes, "origin": origin, "submitted": is_sent});
        Ok(Outcome::new(
            format!("Filled at {origin}: {all}. {next}"),
            about,
        ))
    }

    /// Returns whether the button or Enter was pressed. With `clears`, a secret that is still in its field afterwards is taken out again.
    async fn enter(
        &mut self,
        frames: &[Frame],
        filled: &[(&Target<'_>, Vec<String>)],
        submits: bool,
        button: Option<Element>,
        clears: bool,
    ) -> Result<bool> {
        let (tab, secret): (_, Vec<_>) = (
            self.tab.clone(),
            filled
                .iter()
                .filter(|(to, _)| SECRETS.contains(&to.purpose))
                .collect(),
        );
        for (to, values) in &secret {
            self.context.marked.insert(to.element.handle.clone());
            self.context.secrets.extend(values.clone());
            self.context
                .filled_in
                .insert(to.element.frame.session.clone());
        }
        let mut is_sent = false;
        let done = self.act(async {
            for (to, values) in filled {
                to.element
                    .insist("enter", &[json!(to.origin), json!(values)])
                    .await?;
            }
            // Some pages send a code by themselves as soon as it is whole.
            let last = &filled[filled.len() - 1].0.element;
            tab.settle().await?;
            let point = match &button {
                _ if !submits => return Ok(()),
                Some(button) => button.aim(frames, true).await.map(Some),
                None => last.focus_for_enter().await.map(|()| None),
            };
            is_sent = point.is_ok();
            match point {
                Ok(Some(point)) => tab.click(point, "left", 1).await,
                Ok(None) => tab.press(&Key::of('\n')).await,
                Err(Error::Missing(_)) => Ok(()),
                Err(error) => Err(error),
            }
        });
        let done = done.await;
        for (to, _) in secret.iter().filter(|_| clears) {
            // Most often its page has gone. If the page hangs, the field is still hidden.
            if let Err(Error::Page(_)) = to.element.run("set", &["".into()]).await {
                break;
            }
        }
        done.map(|()| is_sent)
    }
}
