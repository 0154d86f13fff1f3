//! Puts secrets in the place of their placeholders on the way out, and knows them again on the way back.

mod forms;
mod redact;
mod scrub;
mod spelling;

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use secrecy::{ExposeSecret, SecretString};

use self::forms::Form;
pub use self::redact::Redactor;
pub use self::scrub::{Fit, Scrubber};
use crate::refusal::Refusal;
use crate::{Fence, HostPattern};

/// In one request. A value may be far longer than its placeholder.
const MAX_SWAPS: usize = 16;
const MAX_BASIC: usize = 512;

pub struct Secret {
    pub name: String,
    pub hosts: Vec<HostPattern>,
    pub placeholder: String,
    pub value: SecretString,
    /// Whether it is swapped in a query too, which servers tend to log.
    pub in_query: bool,
    /// With one, it is swapped only in `Authorization`, and only in requests that the fence lets by.
    pub fence: Option<Fence>,
}

/// A secret, with the forms in which a reply may hold it.
pub struct Key {
    pub secret: Secret,
    forms: Vec<Arc<Form>>,
}

impl Key {
    pub fn new(secret: Secret) -> Self {
        Self {
            forms: forms::of(secret.value.expose_secret(), &secret.placeholder),
            secret,
        }
    }

    /// Whether the placeholder is the request's whole token or password. A forge may repeat any other part of a
    /// sign-in, in a form that no search would find.
    pub fn signs_in(&self, headers: &HeaderMap) -> bool {
        let mut all = headers.get_all(AUTHORIZATION).iter();
        let (Some(Ok(text)), None) = (all.next().map(HeaderValue::to_str), all.next()) else {
            return false;
        };
        let is_ours = |token: &str| token == self.secret.placeholder;
        match (basic(text), text.split_once(' ')) {
            (Some((.., login)), _) => login.split_once(':').is_some_and(|(user, password)| {
                !user.contains(&self.secret.placeholder) && is_ours(password)
            }),
            (None, Some((scheme, token))) => {
                ["token", "bearer"].contains(&&*scheme.to_lowercase()) && is_ours(token)
            }
            (None, None) => false,
        }
    }

    /// `left` counts the placeholders that the request may still have. Past that, nothing more is swapped.
    fn swap(&self, text: &str, value: &str, left: &mut Option<usize>) -> Option<String> {
        let count = text.matches(&self.secret.placeholder).count();
        *left = left.and_then(|left| left.checked_sub(count));
        (count > 0 && left.is_some()).then(|| text.replace(&self.secret.placeholder, value))
    }

    fn swap_in_basic(
        &self,
        header: &str,
        left: &mut Option<usize>,
        echoes: &mut Echoes,
    ) -> Option<String> {
        let (scheme, token, login) = basic(header)?;
        let real =
            BASE64_STANDARD.encode(self.swap(&login, self.secret.value.expose_secret(), left)?);
        // The guest chooses its length. A longer one is still caught by the secret's own forms.
        echoes
            .0
            .extend((real.len() <= MAX_BASIC).then(|| Form::new(&real, token.trim())));
        Some(format!("{scheme} {real}"))
    }

    fn swap_in_query(&self, head: &Parts, left: &mut Option<usize>) -> Option<String> {
        let query = head.uri.query().filter(|_| self.secret.in_query)?;
        let real = self.swap(
            query,
            &spelling::for_query(self.secret.value.expose_secret()),
            left,
        )?;
        Some(format!("{}?{real}", head.uri.path()))
    }
}

/// Basic credentials: the scheme as it is spelt, the token, and what that encodes.
fn basic(header: &str) -> Option<(&str, &str, String)> {
    let (scheme, token) = header
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    Some((
        scheme,
        token,
        String::from_utf8(BASE64_STANDARD.decode(token.trim()).ok()?).ok()?,
    ))
}

/// What one reply must not hold.
#[derive(Clone, Default)]
pub struct Echoes(Vec<Arc<Form>>);

impl Echoes {
    /// A host may repeat what an earlier request gave it, so this is for all of its secrets, used or not.
    pub fn of<'a>(keys: impl Iterator<Item = &'a Key>) -> Self {
        Self(keys.flat_map(|key| key.forms.iter().cloned()).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of headers lose their case on the way.
    pub fn are_in_name(&self, name: &str) -> bool {
        self.0.iter().any(|form| form.is_in_any_case(name))
    }

    pub fn are_in(&self, text: &[u8]) -> bool {
        self.0.iter().any(|form| form.find(text).is_some())
    }
}

/// Returns the names of the secrets that it used. The head's URI must be a bare path and query.
pub fn swap<'a>(
    head: &mut Parts,
    keys: impl Iterator<Item = &'a Key>,
    echoes: &mut Echoes,
) -> Result<Vec<String>, Refusal> {
    let (mut used, mut left) = (Vec::new(), Some(MAX_SWAPS));
    for key in keys {
        let unfit = || {
            Refusal::forbidden(format!(
                "the secret {} cannot stand in this request",
                key.secret.name
            ))
        };
        if key.secret.fence.is_some() && !key.signs_in(&head.headers) {
            continue;
        }
        let mut is_used = false;
        let takes_it = |name| {
            if key.secret.fence.is_some() {
                name == AUTHORIZATION
            } else {
                name != HOST
            }
        };
        for (name, value) in head.headers.iter_mut().filter(|(name, _)| takes_it(*name)) {
            let Ok(text) = str::from_utf8(value.as_bytes()) else {
                continue;
            };
            let plain = key.swap(text, key.secret.value.expose_secret(), &mut left);
            let basic =
                || (name == AUTHORIZATION).then(|| key.swap_in_basic(text, &mut left, echoes))?;
            let Some(real) = plain.or_else(basic) else {
                continue;
            };
            *value = HeaderValue::try_from(real).map_err(|_| unfit())?;
            value.set_sensitive(true);
            is_used = true;
        }
        if let Some(real) = key.swap_in_query(head, &mut left) {
            head.uri = real.try_into().map_err(|_| unfit())?;
            is_used = true;
        }
        used.extend(is_used.then(|| key.secret.name.clone()));
    }
    left.map(|_| used).ok_or_else(|| {
        Refusal::forbidden(format!("a request may have up to {MAX_SWAPS} placeholders"))
    })
}
