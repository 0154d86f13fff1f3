//! Chooses the fields to fill, and the vault's item that goes into them.

use dormouse_api::vault::ItemKind;
use dormouse_store::NamedRecord;

use super::fields::{self, Field, Plan, Slot};
use super::refuse;
use crate::attempt::Attempt;
use crate::page::{DomSnapshot, Element, Frame};
use crate::vault::Item;
use crate::{Error, Result};

/// How many items an error lists to choose from.
const MAX_LISTED_ITEMS: usize = 20;

/// A field that is to be filled.
pub struct Target<'a> {
    pub purpose: &'static str,
    pub field: Field<'a>,
    pub element: Element,
    /// The origin of the field's own frame.
    pub origin: String,
}

pub struct Form<'a> {
    /// The fields to fill, of which there is at least one.
    pub targets: Vec<Target<'a>>,
    /// The item that goes into the fields. A one-time code has none.
    pub item: Option<&'a Item>,
}

impl Attempt<'_> {
    /// Chooses what to fill: the fields that the agent has named, or else the likeliest form.
    pub(super) async fn choose_form<'a>(
        &self,
        snapshot: &'a DomSnapshot,
        kind: ItemKind,
        named_fields: &[String],
        items: &'a [NamedRecord<Item>],
    ) -> Result<Form<'a>> {
        let fields = fields::find_all(&snapshot.documents);
        let mut plans = if named_fields.is_empty() {
            fields::guess_plans(kind, &fields)
        } else {
            vec![self.plan_named_fields(kind, named_fields, &fields)?]
        };
        if plans.is_empty() {
            let message = format!(
                "this tab shows no field for a {}; name one with `--field PURPOSE=REF`",
                kind.name()
            );
            return Err(refuse(
                "the page has no such field",
                Error::Missing(message),
            ));
        }

        if kind == ItemKind::Login {
            return self.choose_login_form(&snapshot.frames, plans, items).await;
        }
        let targets = self
            .resolve_targets(&snapshot.frames, plans.remove(0))
            .await?;
        if kind == ItemKind::Code {
            return Ok(Form {
                targets,
                item: None,
            });
        }
        let Some(item) = at_most_one(items.iter().collect())? else {
            let message = format!(
                "the vault has no {0}; ask the user for one with `tools vault request --kind {0}`",
                kind.name()
            );
            return Err(refuse(
                "the vault has no such item",
                Error::Missing(message),
            ));
        };
        Ok(Form {
            targets,
            item: Some(item),
        })
    }

    /// Reads the agent's `PURPOSE=REF` pairs.
    ///
    /// The agent cannot have a secret put where the page would show it or publish it.
    fn plan_named_fields<'a>(
        &self,
        kind: ItemKind,
        pairs: &[String],
        fields: &[Field<'a>],
    ) -> Result<Plan<'a>> {
        let mut plan = Plan::new();
        for pair in pairs {
            let (purpose, reference) = parse_pair(kind, pair)?;
            let handle = self.resolve(reference)?;
            let field = match fields.iter().find(|field| field.handle() == handle) {
                Some(field) if field.may_take(purpose) => field,
                _ => {
                    let message =
                        format!("{reference} is no field for a {purpose}, so nothing is filled");
                    return Err(refuse("the named field is unfit", Error::Invalid(message)));
                }
            };

            if purpose == "code" {
                plan.extend(fields::code_boxes(fields, field));
            } else {
                plan.push(Slot::new(purpose, field));
            }
        }
        Ok(plan)
    }

    /// Chooses the first form for whose own origin there is a login.
    async fn choose_login_form<'a>(
        &self,
        frames: &[Frame],
        plans: Vec<Plan<'a>>,
        logins: &'a [NamedRecord<Item>],
    ) -> Result<Form<'a>> {
        let mut origins = Vec::new();
        for plan in plans {
            let targets = self.resolve_targets(frames, plan).await?;
            if let Some(login) = at_most_one(logins_for(&targets, logins))? {
                return Ok(Form {
                    targets,
                    item: Some(login),
                });
            }
            origins.extend(targets.into_iter().map(|target| target.origin));
        }

        origins.dedup();
        let message = format!(
            "the form is at {}, and no login that you may use is for that origin, so nothing is \
             filled. Ask the user for one with `tools vault request --url URL`, or to let another \
             be used there with `tools vault update`",
            origins.join(" and ")
        );
        Err(refuse(
            "no login is for the form's origin",
            Error::Missing(message),
        ))
    }

    /// Finds each field's element, and asks it for its origin.
    async fn resolve_targets<'a>(
        &self,
        frames: &[Frame],
        plan: Plan<'a>,
    ) -> Result<Vec<Target<'a>>> {
        let mut targets = Vec::new();
        for Slot { purpose, field } in plan {
            let name = format!("the field for the {purpose}");
            let element = self.tab.element(frames, &field.handle(), &name).await?;
            let origin = element.describe().await?.origin;
            targets.push(Target {
                purpose,
                field,
                element,
                origin,
            });
        }
        Ok(targets)
    }
}

/// Splits `PURPOSE=REF`.
fn parse_pair(kind: ItemKind, pair: &str) -> Result<(&'static str, &str)> {
    let purposes = fields::purposes(kind);
    if let Some((given, reference)) = pair.split_once('=')
        && let Some(&purpose) = purposes.iter().find(|purpose| **purpose == given)
    {
        return Ok((purpose, reference));
    }
    Err(Error::Invalid(format!(
        "write a field as PURPOSE=REF, with one of {}",
        purposes.join(", ")
    )))
}

/// The logins that may be typed into every one of the targets.
pub fn logins_for<'a>(
    targets: &[Target<'_>],
    logins: &'a [NamedRecord<Item>],
) -> Vec<&'a NamedRecord<Item>> {
    logins
        .iter()
        .filter(|login| {
            targets
                .iter()
                .all(|target| login.spec.is_for(&target.origin))
        })
        .collect()
}

/// Returns the only candidate, if there is one. With several, the agent has to choose.
pub fn at_most_one(candidates: Vec<&NamedRecord<Item>>) -> Result<Option<&Item>> {
    if candidates.len() <= 1 {
        return Ok(candidates.into_iter().next().map(|item| &item.spec));
    }
    let listed: Vec<String> = candidates
        .iter()
        .take(MAX_LISTED_ITEMS)
        .map(|item| format!("{} ({})", item.name, item.spec.summary()))
        .collect();
    let message = format!(
        "several items fit; choose with `--item`: {}",
        listed.join(", ")
    );
    Err(refuse("several items fit", Error::Invalid(message)))
}
