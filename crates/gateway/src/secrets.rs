//! Swaps placeholders for secrets in a request's head. No I/O.
//!
//! A reply may repeat a secret. Such a repeat is called an echo, and `dormouse_redact` finds it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_redact::Matcher;
use hyper::Uri;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use crate::refusal::Refusal;
use crate::{Fence, Host, HostPattern};

/// The most placeholders in one request. A secret may be far longer than its placeholder.
const MAX_SWAPS: usize = 16;
/// The longest Basic token that is searched for as a whole. The guest chooses its length.
const MAX_BASIC_TOKEN: usize = 512;

const ESCAPED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

pub struct Secret {
    pub name: String,
    /// The hosts that the secret may be sent to.
    pub hosts: Vec<HostPattern>,
    /// What the guest has in place of the value.
    pub placeholder: String,
    pub value: SecretString,
    /// Whether the placeholder is swapped in a URL's query too, which servers tend to log.
    pub in_query: bool,
    /// With a fence, the placeholder is swapped only in `Authorization`, and only in requests that
    /// the fence allows.
    pub fence: Option<Fence>,
}

/// A secret, with the search for its echoes.
pub struct ActiveSecret {
    pub secret: Secret,
    pub echoes: Matcher,
}

impl ActiveSecret {
    pub fn new(secret: Secret) -> Self {
        let echoes = Matcher::new(secret.value.expose_secret(), &secret.placeholder);
        Self { secret, echoes }
    }

    pub fn is_for(&self, host: &Host) -> bool {
        self.secret
            .hosts
            .iter()
            .any(|pattern| pattern.matches(host))
    }
}

impl Secret {
    /// Whether the placeholder is the request's whole token or password. A forge may repeat any
    /// other part of the credentials, in a form that no search would find.
    pub(crate) fn authenticates(&self, headers: &HeaderMap) -> bool {
        let Some(header) = only_authorization(headers) else {
            return false;
        };
        if let Some(basic) = BasicCredentials::parse(header) {
            let Some((user, password)) = basic.login.split_once(':') else {
                return false;
            };
            return !user.contains(&self.placeholder) && password == self.placeholder;
        }

        let Some((scheme, token)) = header.split_once(' ') else {
            return false;
        };
        let takes_token =
            scheme.eq_ignore_ascii_case("token") || scheme.eq_ignore_ascii_case("bearer");
        takes_token && token == self.placeholder
    }

    fn may_go_in(&self, header: &HeaderName) -> bool {
        if self.fence.is_some() {
            header == AUTHORIZATION
        } else {
            header != HOST
        }
    }

    fn does_not_fit(&self) -> Refusal {
        Refusal::forbidden(format!(
            "the secret {} cannot stand in this request",
            self.name
        ))
    }

    /// A value that is not ASCII stays out of headers. Many servers would read it as Latin-1, and
    /// could echo it in a form that no search finds.
    fn does_not_fit_in_header(&self) -> Refusal {
        if self.value.expose_secret().is_ascii() {
            return self.does_not_fit();
        }
        Refusal::forbidden(format!(
            "the secret {} is not ASCII, so it cannot stand in a header, except inside Basic \
             credentials",
            self.name
        ))
    }
}

/// The text of the `Authorization` header, if there is exactly one.
fn only_authorization(headers: &HeaderMap) -> Option<&str> {
    let mut values = headers.get_all(AUTHORIZATION).iter();
    let first = values.next()?;
    if values.next().is_some() {
        return None;
    }
    first.to_str().ok()
}

struct BasicCredentials<'a> {
    /// The word `Basic`, as the guest has spelt it.
    scheme: &'a str,
    token: &'a str,
    /// The `user:password` that the token encodes.
    login: String,
}

impl<'a> BasicCredentials<'a> {
    fn parse(header: &'a str) -> Option<Self> {
        let (scheme, token) = header.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let token = token.trim();
        let login = String::from_utf8(BASE64_STANDARD.decode(token).ok()?).ok()?;
        Some(Self {
            scheme,
            token,
            login,
        })
    }
}

/// Swaps the placeholders of `secrets` in `head`, whose URI must be a bare path and query.
/// Returns the names of the secrets that were used.
///
/// Basic credentials that it makes are added to `echoes`, since a reply may repeat them whole.
pub fn swap<'a>(
    head: &mut Parts,
    secrets: impl Iterator<Item = &'a Secret>,
    echoes: &mut Matcher,
) -> Result<Vec<String>, Refusal> {
    let mut swapper = Swapper {
        echoes,
        placeholders: 0,
    };
    let mut used = Vec::new();
    for secret in secrets {
        if secret.fence.is_some() && !secret.authenticates(&head.headers) {
            continue;
        }
        let is_in_headers = swapper.swap_in_headers(secret, &mut head.headers)?;
        let is_in_query = swapper.swap_in_query(secret, &mut head.uri)?;
        if is_in_headers || is_in_query {
            used.push(secret.name.clone());
        }
    }

    if swapper.placeholders > MAX_SWAPS {
        let reason = format!("a request may have up to {MAX_SWAPS} placeholders");
        return Err(Refusal::forbidden(reason));
    }
    Ok(used)
}

struct Swapper<'a> {
    echoes: &'a mut Matcher,
    /// How many placeholders the request has had. Past [`MAX_SWAPS`], nothing more is swapped.
    placeholders: usize,
}

impl Swapper<'_> {
    /// Returns whether anything was swapped.
    fn swap_in_headers(
        &mut self,
        secret: &Secret,
        headers: &mut HeaderMap,
    ) -> Result<bool, Refusal> {
        let mut has_swapped = false;
        for (name, value) in headers.iter_mut() {
            if !secret.may_go_in(name) {
                continue;
            }
            let Ok(text) = str::from_utf8(value.as_bytes()) else {
                continue;
            };
            let mut swapped = self.replace(text, &secret.placeholder, secret.value.expose_secret());
            if swapped.is_none() && name == AUTHORIZATION {
                swapped = self.swap_in_basic(secret, text);
            }
            if let Some(swapped) = swapped {
                *value =
                    HeaderValue::try_from(swapped).map_err(|_| secret.does_not_fit_in_header())?;
                value.set_sensitive(true);
                has_swapped = true;
            }
        }
        Ok(has_swapped)
    }

    /// Returns the new header, if `header` is Basic credentials that hold the placeholder.
    fn swap_in_basic(&mut self, secret: &Secret, header: &str) -> Option<String> {
        let basic = BasicCredentials::parse(header)?;
        let login = self.replace(
            &basic.login,
            &secret.placeholder,
            secret.value.expose_secret(),
        )?;
        let token = BASE64_STANDARD.encode(login);
        // In a longer token, the secret's own base64 forms are still found.
        if token.len() <= MAX_BASIC_TOKEN {
            self.echoes.include_encoded(&token, basic.token);
        }
        Some(format!("{} {token}", basic.scheme))
    }

    /// Returns whether anything was swapped.
    fn swap_in_query(&mut self, secret: &Secret, uri: &mut Uri) -> Result<bool, Refusal> {
        if !secret.in_query {
            return Ok(false);
        }
        let Some(query) = uri.query() else {
            return Ok(false);
        };
        let value = utf8_percent_encode(secret.value.expose_secret(), ESCAPED_IN_QUERY).to_string();
        let Some(query) = self.replace(query, &secret.placeholder, &value) else {
            return Ok(false);
        };
        let swapped = format!("{}?{query}", uri.path());
        *uri = Uri::try_from(swapped).map_err(|_| secret.does_not_fit())?;
        Ok(true)
    }

    /// Returns `None` if `text` has no placeholder, or if the request has too many.
    fn replace(&mut self, text: &str, placeholder: &str, value: &str) -> Option<String> {
        let count = text.matches(placeholder).count();
        self.placeholders += count;
        if count == 0 || self.placeholders > MAX_SWAPS {
            return None;
        }
        Some(text.replace(placeholder, value))
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    const PLACEHOLDER: &str = "the-placeholder";
    const NOT_ASCII: &str = "mot-de-passe-à-moi";

    /// Swaps [`NOT_ASCII`] into an `Authorization` header, and returns the new header.
    fn swap_into(authorization: &str) -> Result<HeaderValue, Refusal> {
        let secret = Secret {
            name: "KEY".to_owned(),
            hosts: Vec::new(),
            placeholder: PLACEHOLDER.to_owned(),
            value: SecretString::from(NOT_ASCII.to_owned()),
            in_query: false,
            fence: None,
        };
        let request = Request::get("/").header(AUTHORIZATION, authorization);
        let (mut head, ()) = request.body(()).unwrap().into_parts();
        swap(&mut head, std::iter::once(&secret), &mut Matcher::default())?;
        Ok(head.headers[AUTHORIZATION].clone())
    }

    fn basic(password: &str) -> String {
        let token = BASE64_STANDARD.encode(format!("ada:{password}"));
        format!("Basic {token}")
    }

    #[test]
    fn a_secret_that_is_not_ascii_is_refused_in_a_header_with_that_reason() {
        let reason = swap_into(&format!("Bearer {PLACEHOLDER}"))
            .unwrap_err()
            .reason;
        assert!(reason.contains("KEY is not ASCII"), "{reason}");
    }

    #[test]
    fn a_secret_that_is_not_ascii_goes_in_basic_credentials() {
        let header = swap_into(&basic(PLACEHOLDER)).unwrap();
        assert_eq!(header.to_str().unwrap(), basic(NOT_ASCII));
    }
}
