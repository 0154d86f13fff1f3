//! Decides where a one-time code comes from. A code is fetched for one origin, and typed at no
//! other.

use std::time::Duration;

use dormouse_base::now;
use dormouse_store::NamedRecord;
use url::Url;

use super::refuse;
use super::targets::{Target, at_most_one, logins_for};
use crate::attempt::Attempt;
use crate::prompt::{CodeSource, Prompt};
use crate::vault::{Item, Totp};
use crate::{Error, Result, site};

/// A code with no more seconds than this left would be stale on arrival.
const STALE_SECONDS: u64 = 3;

impl Attempt<'_> {
    /// Returns what to type into each of the targets, of which there must be at least one.
    ///
    /// Ends the attempt with a prompt if the code must first be fetched from mail or the user.
    pub(super) async fn code_values(
        &mut self,
        targets: &[Target<'_>],
        logins: &[NamedRecord<Item>],
        from: Option<&str>,
    ) -> Result<Vec<Vec<String>>> {
        let origin = &targets[0].origin;
        let is_one_origin = targets.iter().all(|target| target.origin == *origin);
        let url = match site::document_url(origin) {
            Some(url) if is_one_origin => url,
            _ => {
                let message = "the fields for a code must be at one http(s) origin";
                let error = Error::Invalid(message.into());
                return Err(refuse("the code's fields have no one origin", error));
            }
        };

        let code = match &self.answers.code {
            Some(code) if code.origin == *origin => code.value.clone(),
            Some(_) => {
                let message = "the page has gone to another origin, so the code is not filled";
                return Err(refuse(
                    "the origin has changed",
                    Error::Conflict(message.into()),
                ));
            }
            None => generate_or_prompt(origin, &url, &logins_for(targets, logins), from).await?,
        };
        self.context.secrets.push(code.clone());
        split_among_boxes(code, targets.len())
    }
}

/// Generates the code from a login's TOTP seed, or fails with a prompt to fetch it.
async fn generate_or_prompt(
    origin: &str,
    url: &Url,
    logins: &[&NamedRecord<Item>],
    from: Option<&str>,
) -> Result<String> {
    let mut with_seed = logins.to_vec();
    with_seed.retain(|login| !login.spec.get("totp").is_empty());
    let uses_seed = match from {
        Some(from) => from == "totp",
        None => !with_seed.is_empty(),
    };
    if !uses_seed {
        let source = choose_source(origin, url, logins, from)?;
        let origin = origin.into();
        return Err(Prompt::Code { origin, source }.into());
    }

    let Some(login) = at_most_one(with_seed)? else {
        let message =
            format!("no login for {origin} has a TOTP seed; use `--from mail` or `--from user`");
        return Err(refuse("no login has a TOTP seed", Error::Missing(message)));
    };
    generate(login.get("totp")).await
}

fn choose_source(
    origin: &str,
    url: &Url,
    logins: &[&NamedRecord<Item>],
    from: Option<&str>,
) -> Result<CodeSource> {
    // Mail is read only for an origin that has a login, since other hosts of the same site may be
    // other people's.
    if logins.is_empty() && from == Some("mail") {
        let message = format!("no login is for {origin}, so no mailed code is; use `--from user`");
        return Err(refuse(
            "no login is for the code's origin",
            Error::Missing(message),
        ));
    }
    if logins.is_empty() || from == Some("user") {
        return Ok(CodeSource::User);
    }

    let saved_sender = logins
        .iter()
        .map(|login| login.spec.get("mail_from"))
        .find(|sender| !sender.is_empty());
    let sender = saved_sender.unwrap_or(site::of(url)).to_owned();
    match from {
        Some(_) => Ok(CodeSource::Mail { sender }),
        None => Ok(CodeSource::MailOrUser { sender }),
    }
}

/// Returns the current code, or waits for the next if the current one is about to expire.
async fn generate(seed: &str) -> Result<String> {
    let totp = Totp::parse(seed).map_err(|error| Error::Invalid(error.to_string()))?;
    let seconds_left = totp.period - unix_seconds() % totp.period;
    if seconds_left <= STALE_SECONDS {
        tokio::time::sleep(Duration::from_secs(seconds_left)).await;
    }
    Ok(totp.code_at(unix_seconds()))
}

fn unix_seconds() -> u64 {
    now().unsigned_abs() / 1000
}

/// Gives the whole code to one field, or one letter of it to each of several.
fn split_among_boxes(code: String, boxes: usize) -> Result<Vec<Vec<String>>> {
    if boxes == 1 {
        return Ok(vec![vec![code]]);
    }
    if boxes != code.chars().count() {
        let message = format!("the page has {boxes} boxes, and the code is of another length");
        return Err(refuse(
            "the code has the wrong length",
            Error::Conflict(message),
        ));
    }
    Ok(code
        .chars()
        .map(|letter| vec![letter.to_string()])
        .collect())
}
