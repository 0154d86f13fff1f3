//! Habits that all of E2B's routes share: paging, and telling its SDKs from other clients.

use axum::Json;
use axum::http::HeaderMap;
use dormouse_api::sandbox::Others;
use dormouse_templates::split_tag;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::{Error, Result};
use crate::extract::header;

/// The highest version that E2B's SDKs check for.
pub const ENVD_VERSION: &str = "0.6.4";

/// Programs written for E2B expect public ports and time-outs. No other client should get those unasked.
pub fn is_sdk(headers: &HeaderMap) -> bool {
    let agent = header(headers, "user-agent").unwrap_or_default();
    header(headers, "publisher") == Some("e2b")
        || ["e2b-python-sdk/", "e2b-js-sdk/"]
            .iter()
            .any(|sdk| agent.starts_with(sdk))
}

pub fn unsupported(option: &str) -> Error {
    let shown: String = option
        .chars()
        .take(80)
        .flat_map(char::escape_debug)
        .collect();
    Error::invalid(format!(
        "dormouse does not support `{shown}`; its docs/builder/e2b.md lists what it does"
    ))
}

/// A null or an empty list asks for nothing.
pub fn refuse(within: &str, others: &Others) -> Result<()> {
    let asked = others
        .iter()
        .find(|(_, value)| !value.is_null() && value.as_array().is_none_or(|all| !all.is_empty()));
    asked.map_or(Ok(()), |(key, _)| {
        Err(unsupported(&format!("{within}{key}")))
    })
}

/// Other clients' unknown keys are passed over, unless they are options of E2B's.
pub fn refuse_from(headers: &HeaderMap, others: &Others) -> Result<()> {
    let is_option = |key: &str| is_sdk(headers) || ["mcp", "volumeMounts", "iam"].contains(&key);
    refuse(
        "",
        &others
            .iter()
            .filter(|(key, _)| is_option(key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
    )
}

/// Without E2B's team and its default tag.
pub fn snapshot_name(given: &str) -> &str {
    let name = given.split_once('/').map_or(given, |(_team, name)| name);
    name.strip_suffix(":default").unwrap_or(name)
}

/// Whether a filter means `NAME` or `NAME:TAG`. One with no tag means all of them.
pub fn names(filter: &str, own: &str) -> bool {
    let (wanted, own) = (split_tag(filter), split_tag(own));
    wanted.0 == own.0 && (wanted.1 == own.1 || !filter.contains(':'))
}

/// At E2B a user has one team. Anyone else may mean `a/web` and `b/web` as two names, and one would replace the other.
pub fn refuse_team(headers: &HeaderMap, name: &str) -> Result<()> {
    match name.contains('/') && !is_sdk(headers) {
        true => Err(Error::invalid("a template's name cannot have a `/`")),
        false => Ok(()),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// With none, all are given.
    limit: Option<usize>,
    /// From the `X-Next-Token` header, which an answer has while more remain.
    next_token: Option<String>,
}

pub type Page<T> = (Option<[(&'static str, String); 1]>, Json<Vec<T>>);

/// A place in a list that goes by time.
pub fn by_time(millis: i64, id: &str) -> String {
    format!("{millis:015}-{id}")
}

impl Paging {
    /// Each item comes with its place. A token is a place, so what is deleted between pages hides nothing else.
    pub fn page<T>(
        &self,
        items: impl IntoIterator<Item = (String, T)>,
        backwards: bool,
    ) -> Result<Page<T>> {
        let limit = Some(self.limit.unwrap_or(usize::MAX)).filter(|&limit| limit > 0);
        let limit = limit.ok_or_else(|| Error::invalid("`limit` must be 1 or more"))?;
        let order = |a: &String, b: &String| if backwards { b.cmp(a) } else { a.cmp(b) };
        let last = self.next_token.as_ref().filter(|token| !token.is_empty());
        let mut rest: Vec<_> = items
            .into_iter()
            .filter(|(place, _)| last.is_none_or(|last| order(place, last).is_gt()))
            .collect();
        rest.sort_by(|a, b| order(&a.0, &b.0));
        let next = (rest.len() > limit).then(|| [("x-next-token", rest[limit - 1].0.clone())]);
        Ok((
            next,
            Json(rest.into_iter().take(limit).map(|(_, item)| item).collect()),
        ))
    }
}
