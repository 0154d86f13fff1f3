//! One-time links and codes. They are kept only in memory, so a restart ends them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::Instant;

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
    owner: String,
    expires: Instant,
}

fn letters<const N: usize>() -> String {
    dormouse_store::random::<N>().iter().map(|&byte| char::from(LETTERS[usize::from(byte) % LETTERS.len()])).collect()
}

/// As people type it: in any case, with any spacing, and with the letters that look like digits.
fn as_issued(typed: &str) -> String {
    let bare: String = typed.chars().take(100).filter(char::is_ascii_alphanumeric).collect();
    bare.to_ascii_uppercase().replace('O', "0").replace(['I', 'L'], "1")
}

impl Pairings {
    pub const LIFE: Duration = Duration::from_secs(600);

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.open.retain(|open| open.expires > Instant::now());
        state.wrong.retain(|when| when.elapsed() < WRONG_WITHIN);
        state
    }

    /// A link's token and a code. Each works once by itself, since an app on an iPhone's Home Screen does not share the
    /// cookies of the browser that opened the link.
    pub fn issue(&self, owner: &str) -> (String, String) {
        let (token, code, mut state) = (letters::<26>(), letters::<CODE_LENGTH>(), self.state());
        for secret in [&token, &code] {
            if state.open.iter().filter(|open| open.owner == owner).count() >= MAX_OPEN_EACH {
                let oldest = state.open.iter().position(|open| open.owner == owner);
                state.open.remove(oldest.unwrap_or_default());
            }
            state.open.push(Open { secret: secret.clone(), owner: owner.into(), expires: Instant::now() + Self::LIFE });
        }
        (token, format!("{}-{}", &code[..4], &code[4..]))
    }

    /// Returns its owner. A link cannot be guessed, so it works even while someone is guessing codes.
    pub fn redeem(&self, typed: &str) -> Result<String> {
        let (secret, mut state) = (as_issued(typed), self.state());
        let is_barred = state.wrong.len() >= MAX_WRONG;
        let is_it = |open: &Open| {
            aws_lc_rs::constant_time::verify_slices_are_equal(open.secret.as_bytes(), secret.as_bytes()).is_ok()
        };
        match state.open.iter().position(is_it) {
            Some(found) if !is_barred || secret.len() > CODE_LENGTH => Ok(state.open.remove(found).owner),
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
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_works_once_for_ten_minutes_and_guessing_bars_only_codes() {
        let pairings = Pairings::default();
        let redeem = |typed: &str| pairings.redeem(typed).map_err(|error| error.status.as_u16());
        let (token, code) = pairings.issue("ada");
        let sloppy = format!(" {} ", code.to_lowercase().replace('-', "\u{2013}").replace('0', "o").replace('1', "l"));
        assert_eq!(
            [redeem(&sloppy), redeem(&code), redeem(&token), redeem(&token)],
            [Ok("ada".into()), Err(401), Ok("ada".into()), Err(401)]
        );

        let ((token, code), (late, _)) = (pairings.issue("ada"), pairings.issue("ada"));
        assert_eq!((0..20).filter(|_| redeem("") == Err(401)).count(), MAX_WRONG - 2);
        assert_eq!([redeem(&code), redeem(&token)], [Err(429), Ok("ada".into())]);
        tokio::time::sleep(WRONG_WITHIN).await;
        assert!(redeem(&code).is_ok());
        tokio::time::sleep(Pairings::LIFE).await;
        assert_eq!(redeem(&late), Err(401));
    }
}
