//! One-time links and codes. They are kept only in memory, so a restart ends them.
//!
//! Both end with the credential that asked for them. Once one has paired a device, the other ends with that device too.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::Instant;

use crate::credentials::Credential;
use crate::error::{Error, Result};

const MAX_OPEN_EACH: usize = 20;
/// For the whole server, since behind a proxy every client has one address. A code has 40 bits.
const MAX_WRONG: usize = 10;
const WRONG_WITHIN: Duration = Duration::from_secs(60);
/// Crockford's: none can be taken for another.
const LETTERS: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const CODE_LENGTH: usize = 8;

#[derive(Default)]
pub struct Pairings(Mutex<State>);

#[derive(Default)]
struct State {
    open: Vec<Open>,
    wrong: VecDeque<Instant>,
}

struct Open {
    secret: String,
    invitation: Invitation,
    /// The device that was paired with the invitation's other secret, and may have seen this one.
    seen_by: Option<Credential>,
    expires: Instant,
}

/// What a link and its code both stand for.
#[derive(Clone)]
pub struct Invitation {
    id: String,
    pub issuer: Credential,
}

impl Open {
    fn works(&self) -> bool {
        let mut holders = std::iter::once(&self.invitation.issuer).chain(&self.seen_by);
        self.expires > Instant::now() && holders.all(|holder| !holder.revoked.is_cancelled())
    }
}

fn letters<const N: usize>() -> String {
    dormouse_base::random::<N>()
        .iter()
        .map(|&byte| char::from(LETTERS[usize::from(byte) % LETTERS.len()]))
        .collect()
}

/// As people type it: in any case, with any spacing, and with the letters that look like digits.
fn as_issued(typed: &str) -> String {
    let bare: String = typed
        .chars()
        .take(100)
        .filter(char::is_ascii_alphanumeric)
        .collect();
    bare.to_ascii_uppercase()
        .replace('O', "0")
        .replace(['I', 'L'], "1")
}

impl Pairings {
    pub const LIFE: Duration = Duration::from_secs(600);

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.open.retain(Open::works);
        state.wrong.retain(|when| when.elapsed() < WRONG_WITHIN);
        state
    }

    /// A link's token and a code. Each works once by itself, since an app on an iPhone's Home Screen does not share the
    /// cookies of the browser that opened the link.
    pub fn issue(&self, issuer: &Credential) -> (String, String) {
        let (token, code, mut state) = (letters::<26>(), letters::<CODE_LENGTH>(), self.state());
        let invitation = Invitation {
            id: dormouse_base::new_id('i'),
            issuer: issuer.clone(),
        };
        let is_of_same_user = |open: &Open| open.invitation.issuer.owner == issuer.owner;
        for secret in [&token, &code] {
            if state
                .open
                .iter()
                .filter(|open| is_of_same_user(open))
                .count()
                >= MAX_OPEN_EACH
            {
                let oldest = state.open.iter().position(is_of_same_user);
                state.open.remove(oldest.unwrap_or_default());
            }
            state.open.push(Open {
                secret: secret.clone(),
                invitation: invitation.clone(),
                seen_by: None,
                expires: Instant::now() + Self::LIFE,
            });
        }
        (token, format!("{}-{}", &code[..4], &code[4..]))
    }

    /// Makes the invitation's unused secret end with the device that its other secret has just paired.
    pub fn note_paired(&self, invitation: &Invitation, device: &Credential) {
        let mut state = self.state();
        for open in state
            .open
            .iter_mut()
            .filter(|open| open.invitation.id == invitation.id)
        {
            open.seen_by = Some(device.clone());
        }
    }

    /// Uses up a link's token or a code. A link cannot be guessed, so it works even while someone is guessing codes.
    pub fn redeem(&self, typed: &str) -> Result<Invitation> {
        let (secret, mut state) = (as_issued(typed), self.state());
        let is_barred = state.wrong.len() >= MAX_WRONG;
        let is_it = |open: &Open| {
            aws_lc_rs::constant_time::verify_slices_are_equal(
                open.secret.as_bytes(),
                secret.as_bytes(),
            )
            .is_ok()
        };
        match state.open.iter().position(is_it) {
            Some(found) if !is_barred || secret.len() > CODE_LENGTH => {
                Ok(state.open.remove(found).invitation)
            }
            _ if is_barred => Err(Error::passing(
                StatusCode::TOO_MANY_REQUESTS,
                "too many wrong codes; wait a minute, or use the link",
            )),
            _ => {
                state.wrong.push_back(Instant::now());
                Err(Error::new(
                    StatusCode::UNAUTHORIZED,
                    "that code or link is wrong, used or expired; `dormouse pair` prints a new one",
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio_util::sync::CancellationToken;

    use super::*;

    fn credential(id: &str) -> Credential {
        Credential {
            id: id.into(),
            owner: "ada".into(),
            issuer: None,
            revoked: CancellationToken::new(),
        }
    }

    #[tokio::test]
    async fn a_link_and_its_code_end_with_their_issuer() {
        let pairings = Pairings::default();
        let phone = credential("phone");
        let (token, code) = pairings.issue(&phone);
        phone.revoked.cancel();
        assert!(pairings.redeem(&token).is_err());
        assert!(pairings.redeem(&code).is_err());
    }

    #[tokio::test]
    async fn a_code_ends_with_the_device_that_its_link_paired() {
        let pairings = Pairings::default();
        let key = credential("key");
        let (token, code) = pairings.issue(&key);
        let (_, unrelated_code) = pairings.issue(&key);
        let phone = credential("phone");
        pairings.note_paired(&pairings.redeem(&token).unwrap(), &phone);
        phone.revoked.cancel();
        assert!(pairings.redeem(&code).is_err());
        assert!(pairings.redeem(&unrelated_code).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn each_works_once_for_ten_minutes_and_guessing_bars_only_codes() {
        let pairings = Pairings::default();
        let key = credential("key");
        let redeem = |typed: &str| {
            pairings
                .redeem(typed)
                .map(|used| used.issuer.owner)
                .map_err(|error| error.status.as_u16())
        };
        let (token, code) = pairings.issue(&key);
        let sloppy = format!(
            " {} ",
            code.to_lowercase()
                .replace('-', "\u{2013}")
                .replace('0', "o")
                .replace('1', "l")
        );
        assert_eq!(
            [
                redeem(&sloppy),
                redeem(&code),
                redeem(&token),
                redeem(&token)
            ],
            [Ok("ada".into()), Err(401), Ok("ada".into()), Err(401)]
        );

        let ((token, code), (late, _)) = (pairings.issue(&key), pairings.issue(&key));
        assert_eq!(
            (0..20).filter(|_| redeem("") == Err(401)).count(),
            MAX_WRONG - 2
        );
        assert_eq!(
            [redeem(&code), redeem(&token)],
            [Err(429), Ok("ada".into())]
        );
        tokio::time::sleep(WRONG_WITHIN).await;
        assert!(redeem(&code).is_ok());
        tokio::time::sleep(Pairings::LIFE).await;
        assert_eq!(redeem(&late), Err(401));
    }
}
