//! Where a one-time code comes from. It is fetched for one origin, and typed at no other.

use std::time::Duration;

use dormouse_base::now;

use super::{Fill, Target, only_one};
use crate::attempt::{Turn, Want};
use crate::vault::{Item, Totp};
use crate::{Client, Error, Lease, Result, Vault, site};

/// How old a mailed code may be when this lease has not asked for it by signing in.
const MAIL_AGE_MS: i64 = 600_000;
/// The mail server's clock is not ours.
const MAIL_SKEW_MS: i64 = 30_000;
/// A code with fewer seconds left would be stale on arrival.
const LAST_SECONDS: u64 = 3;

#[derive(Debug)]
pub enum CodeSource {
    /// With `or_user`, for a user who has no mail account here.
    Mail {
        from: String,
        or_user: bool,
    },
    User,
}

impl CodeSource {
    pub async fn fetch(
        self,
        vault: &Vault,
        lease: &Lease,
        client: &dyn Client,
        origin: &str,
    ) -> Result<String> {
        if let Self::Mail { from, or_user } = self {
            let context = lease.context.lock().await;
            let (after, used) = (
                context
                    .signed_in_at
                    .map_or(0, |at| at - MAIL_SKEW_MS)
                    .max(now() - MAIL_AGE_MS),
                context.used_mail.clone(),
            );
            drop(context);
            match client.mailed_code(&from, after, &used).await? {
                Some((code, message)) => {
                    lease.context.lock().await.used_mail.push(message);
                    return Ok(code);
                }
                None if or_user => {}
                None => {
                    return Err(Error::Missing(
                        "the user has no mail account here; use `--from user`".into(),
                    ));
                }
            }
        }
        vault.code_from_user(client, origin).await
    }
}

async fn from_seed(seed: &str) -> Result<String> {
    let (totp, seconds) = (Totp::read(seed).map_err(Error::Invalid)?, || {
        now().unsigned_abs() / 1000
    });
    let left = totp.period - seconds() % totp.period;
    if left <= LAST_SECONDS {
        tokio::time::sleep(Duration::from_secs(left)).await;
    }
    Ok(totp.at(seconds()))
}

impl Turn<'_> {
    /// What to type in each of `targets`.
    pub(super) async fn code(
        &mut self,
        targets: &[Target<'_>],
        logins: &[(String, Item)],
        fill: &Fill,
    ) -> Result<Vec<Vec<String>>> {
        let (origin, from) = (&targets[0].origin, fill.from.as_deref());
        let place = site::place(origin).filter(|_| targets.iter().all(|to| to.origin == *origin));
        let place = place.ok_or_else(|| {
            Error::Invalid("the fields for a code must be at one http(s) origin".into())
        })?;
        let logins: Vec<_> = logins
            .iter()
            .filter(|(_, login)| login.is_for(origin))
            .collect();
        let has = |field| {
            logins
                .iter()
                .filter(move |(_, login)| !login.get(field).is_empty())
                .map(|login| (*login).clone())
        };
        let code = match &self.given.code {
            Some((given_for, code)) if given_for == origin => code.clone(),
            Some(_) => {
                return Err(Error::Conflict(
                    "the page has gone to another origin, so the code is not filled".into(),
                ));
            }
            None if from == Some("totp") || (from.is_none() && has("totp").next().is_some()) => {
                let none = format!(
                    "no login for {origin} has a TOTP seed; use `--from mail` or `--from user`"
                );
                from_seed(only_one(has("totp").collect(), none)?.get("totp")).await?
            }
            None => {
                let sender = has("mail_from")
                    .next()
                    .map_or(site::of(&place).into(), |(_, login)| {
                        login.get("mail_from").into()
                    });
                // Other hosts of the same site may be other people's.
                let source = match from {
                    Some("mail") if logins.is_empty() => {
                        return Err(Error::Missing(format!(
                            "no login is for {origin}, so no mailed code is; use `--from user`"
                        )));
                    }
                    _ if from == Some("user") || logins.is_empty() => CodeSource::User,
                    _ => CodeSource::Mail {
                        from: sender,
                        or_user: from.is_none(),
                    },
                };
                return Err(Want::Code {
                    origin: origin.clone(),
                    source,
                }
                .into());
            }
        };
        self.context.secrets.push(code.clone());
        match targets.len() {
            1 => Ok(vec![vec![code]]),
            boxes if boxes == code.chars().count() => {
                Ok(code.chars().map(|letter| vec![letter.into()]).collect())
            }
            boxes => Err(Error::Conflict(format!(
                "the page has {boxes} boxes, and the code is of another length"
            ))),
        }
    }
}
