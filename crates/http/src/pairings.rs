//! Pairs a device by a one-time link or code. These are kept only in memory, so a restart ends
//! them.
//!
//! An invitation has two secrets: a link's token and a short code. Both stop working when the
//! credential that asked for them is revoked. Once one has paired a device, the other also stops
//! working when that device is revoked.

use std::collections::VecDeque;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::http::StatusCode;
use dormouse_base::{CredentialId, InvitationId};
use dormouse_http_common::error::{Error, Result};
use dormouse_node::credentials::{Credential, Credentials};
use dormouse_store::Device;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

const MAX_SECRETS_PER_USER: usize = 20;
/// How many wrong guesses are allowed within [`GUESS_WINDOW`]. A code has 40 bits. The limit is
/// for the whole server, since behind a proxy every client has the same address.
const MAX_WRONG_GUESSES: usize = 10;
const GUESS_WINDOW: Duration = Duration::from_secs(60);
/// Crockford's base 32, in which no character can be mistaken for another.
const ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const TOKEN_LENGTH: usize = 26;
const CODE_LENGTH: usize = 8;
const MAX_TYPED_CHARS: usize = 100;
const MAX_NAME_CHARS: usize = 80;

/// The invitations that are open.
#[derive(Default)]
pub struct Pairings(Mutex<State>);

#[derive(Default)]
struct State {
    /// The unused secrets, oldest first.
    secrets: Vec<Secret>,
    wrong_guesses: VecDeque<Instant>,
}

/// A link's token or a code that has not been used yet.
struct Secret {
    text: String,
    invitation: Invitation,
    /// The device that was paired with the invitation's other secret, and may have seen this one.
    seen_by: Option<Credential>,
    expires_at: Instant,
}

/// What a link and its code both stand for.
#[derive(Clone)]
struct Invitation {
    id: InvitationId,
    issuer: Credential,
}

/// The two secrets of a new invitation.
///
/// Each works once by itself, since an app on an iPhone's Home Screen does not share the cookies
/// of the browser that opened the link.
pub struct InvitationSecrets {
    /// The secret that goes into a link.
    pub token: String,
    /// The secret that a person types, as `XXXX-XXXX`.
    pub code: String,
}

/// A device that has just been paired.
pub struct SignedIn {
    pub device: Device,
    /// The value of the device's cookie.
    pub cookie: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum RedeemError {
    #[error("that code or link is wrong, used or expired; `dormouse pair` prints a new one")]
    Wrong,
    #[error("too many wrong codes; wait a minute, or use the link")]
    Throttled,
}

impl RedeemError {
    fn into_http(self) -> Error {
        let message = self.to_string();
        match self {
            Self::Wrong => Error::new(StatusCode::UNAUTHORIZED, message),
            Self::Throttled => Error::passing(StatusCode::TOO_MANY_REQUESTS, &message),
        }
    }
}

impl Secret {
    fn is_valid(&self) -> bool {
        let mut holders = std::iter::once(&self.invitation.issuer).chain(&self.seen_by);
        self.expires_at > Instant::now() && holders.all(|holder| !holder.revoked.is_cancelled())
    }

    /// Compares in constant time.
    fn matches(&self, text: &str) -> bool {
        verify_slices_are_equal(self.text.as_bytes(), text.as_bytes()).is_ok()
    }
}

impl State {
    /// Adds a secret. A user who is at the limit loses their oldest one.
    fn add(&mut self, text: &str, invitation: &Invitation) {
        let owner = &invitation.issuer.owner;
        let is_owners = |secret: &Secret| secret.invitation.issuer.owner == *owner;
        let held = self.secrets.iter().filter(|secret| is_owners(secret));
        if held.count() >= MAX_SECRETS_PER_USER
            && let Some(oldest) = self.secrets.iter().position(is_owners)
        {
            self.secrets.remove(oldest);
        }

        self.secrets.push(Secret {
            text: text.to_owned(),
            invitation: invitation.clone(),
            seen_by: None,
            expires_at: Instant::now() + Pairings::LIFETIME,
        });
    }
}

impl Pairings {
    /// How long a link or a code works.
    pub const LIFETIME: Duration = Duration::from_secs(600);

    /// Makes an invitation with which a device can sign in as the issuer's user.
    pub fn issue(&self, issuer: &Credential) -> InvitationSecrets {
        let token = random_text::<TOKEN_LENGTH>();
        let code = random_text::<CODE_LENGTH>();
        let invitation = Invitation {
            id: InvitationId::generate(),
            issuer: issuer.clone(),
        };

        let mut state = self.lock_pruned();
        state.add(&token, &invitation);
        state.add(&code, &invitation);

        let (first_half, second_half) = code.split_at(CODE_LENGTH / 2);
        InvitationSecrets {
            token,
            code: format!("{first_half}-{second_half}"),
        }
    }

    /// Trades a link's token or a code for a new device. `replaced` is the device as which the
    /// browser is signed in already, and is signed out.
    pub async fn pair(
        &self,
        credentials: &Credentials,
        typed: &str,
        name: &str,
        replaced: Option<&Device>,
    ) -> Result<SignedIn> {
        let invitation = self.redeem(typed).map_err(RedeemError::into_http)?;

        // Signing the replaced device out would take the new one with it.
        if let Some(replaced) = replaced
            && credentials.depends_on(&invitation.issuer, &CredentialId::from(&replaced.id))
        {
            let message = "this device is signed in already, and that code came from it or from a \
                device that it paired";
            return Err(Error::new(StatusCode::CONFLICT, message));
        }

        let name = printable_name(name);
        let added = credentials.add_device(&invitation.issuer, &name).await?;
        let Some((device, credential, cookie)) = added else {
            let message = "the key or device that made that code has been revoked";
            return Err(Error::new(StatusCode::UNAUTHORIZED, message));
        };
        self.note_paired(&invitation, &credential);
        tracing::info!(user = %device.owner, device = %device.id, "device paired");

        // The replaced device is losing its cookie, and would otherwise go on getting pushes.
        if let Some(replaced) = replaced {
            credentials.sign_out(&replaced.owner, &replaced.id).await?;
        }
        Ok(SignedIn { device, cookie })
    }

    /// Uses up a link's token or a code.
    fn redeem(&self, typed: &str) -> Result<Invitation, RedeemError> {
        let text = normalise(typed);
        let mut state = self.lock_pruned();
        let is_throttled = state.wrong_guesses.len() >= MAX_WRONG_GUESSES;
        let found = state
            .secrets
            .iter()
            .position(|secret| secret.matches(&text));

        // A link cannot be guessed, so it works even while someone is guessing codes.
        let is_link = text.len() > CODE_LENGTH;
        if let Some(index) = found
            && (is_link || !is_throttled)
        {
            return Ok(state.secrets.remove(index).invitation);
        }
        if is_throttled {
            return Err(RedeemError::Throttled);
        }

        state.wrong_guesses.push_back(Instant::now());
        let wrong_guesses = state.wrong_guesses.len();
        tracing::info!(wrong_guesses, "wrong pairing code refused");
        Err(RedeemError::Wrong)
    }

    /// Makes the invitation's unused secret end with the device that its other secret has paired.
    fn note_paired(&self, invitation: &Invitation, device: &Credential) {
        let mut state = self.lock_pruned();
        for secret in &mut state.secrets {
            if secret.invitation.id == invitation.id {
                secret.seen_by = Some(device.clone());
            }
        }
    }

    /// Locks the state, and drops the secrets and the guesses that no longer count.
    fn lock_pruned(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        state.secrets.retain(Secret::is_valid);
        state
            .wrong_guesses
            .retain(|guessed_at| guessed_at.elapsed() < GUESS_WINDOW);
        state
    }
}

fn random_text<const LENGTH: usize>() -> String {
    dormouse_base::random::<LENGTH>()
        .iter()
        .map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()]))
        .collect()
}

/// Undoes what people do as they type a code: any case, any spacing, and letters for the digits
/// that look like them.
fn normalise(typed: &str) -> String {
    let bare: String = typed
        .chars()
        .take(MAX_TYPED_CHARS)
        .filter(char::is_ascii_alphanumeric)
        .collect();
    bare.to_ascii_uppercase()
        .replace('O', "0")
        .replace(['I', 'L'], "1")
}

/// Shortens a device's name, and takes its control characters out.
fn printable_name(name: &str) -> String {
    let printable: String = name
        .chars()
        .filter(|character| !character.is_control())
        .take(MAX_NAME_CHARS)
        .collect();
    printable.trim().to_owned()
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

    fn with_an_invitation() -> (Pairings, InvitationSecrets) {
        let pairings = Pairings::default();
        let issued = pairings.issue(&credential("key"));
        (pairings, issued)
    }

    /// Redeems a secret, and returns the reason if it is refused.
    fn refusal(pairings: &Pairings, typed: &str) -> Option<RedeemError> {
        pairings.redeem(typed).err()
    }

    fn guess_until_throttled(pairings: &Pairings) {
        for _ in 0..MAX_WRONG_GUESSES {
            assert_eq!(refusal(pairings, ""), Some(RedeemError::Wrong));
        }
        assert_eq!(refusal(pairings, ""), Some(RedeemError::Throttled));
    }

    #[tokio::test]
    async fn both_secrets_end_with_their_issuer() {
        let pairings = Pairings::default();
        let phone = credential("phone");
        let issued = pairings.issue(&phone);

        phone.revoked.cancel();

        assert!(pairings.redeem(&issued.token).is_err());
        assert!(pairings.redeem(&issued.code).is_err());
    }

    #[tokio::test]
    async fn a_code_ends_with_the_device_that_its_link_paired() {
        let pairings = Pairings::default();
        let key = credential("key");
        let issued = pairings.issue(&key);
        let unrelated = pairings.issue(&key);
        let phone = credential("phone");
        let invitation = pairings.redeem(&issued.token).unwrap();
        pairings.note_paired(&invitation, &phone);

        phone.revoked.cancel();

        assert!(pairings.redeem(&issued.code).is_err());
        assert!(pairings.redeem(&unrelated.code).is_ok());
    }

    #[tokio::test]
    async fn each_secret_works_once() {
        let (pairings, issued) = with_an_invitation();

        for secret in [&issued.code, &issued.token] {
            let invitation = pairings.redeem(secret).unwrap();
            assert_eq!(invitation.issuer.owner, "ada");
            assert_eq!(refusal(&pairings, secret), Some(RedeemError::Wrong));
        }
    }

    #[tokio::test]
    async fn a_code_may_be_typed_sloppily() {
        let (pairings, issued) = with_an_invitation();
        let sloppy = issued
            .code
            .to_lowercase()
            .replace('-', "\u{2013}")
            .replace('0', "o")
            .replace('1', "l");

        assert!(pairings.redeem(&format!(" {sloppy} ")).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_secret_expires() {
        let (pairings, issued) = with_an_invitation();

        tokio::time::sleep(Pairings::LIFETIME).await;

        assert_eq!(refusal(&pairings, &issued.token), Some(RedeemError::Wrong));
    }

    #[tokio::test(start_paused = true)]
    async fn guessing_blocks_codes_for_a_minute() {
        let (pairings, issued) = with_an_invitation();

        guess_until_throttled(&pairings);
        assert_eq!(
            refusal(&pairings, &issued.code),
            Some(RedeemError::Throttled)
        );

        tokio::time::sleep(GUESS_WINDOW).await;
        assert!(pairings.redeem(&issued.code).is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn guessing_does_not_block_links() {
        let (pairings, issued) = with_an_invitation();

        guess_until_throttled(&pairings);

        assert!(pairings.redeem(&issued.token).is_ok());
    }

    #[test]
    fn a_refusal_has_the_status_of_its_reason() {
        assert_eq!(RedeemError::Wrong.into_http().status, 401);
        assert_eq!(RedeemError::Throttled.into_http().status, 429);
    }
}
