//! Keeps guests' cookies apart on previews that differ only in their port, which cookies ignore.
//! This module does no I/O.
//!
//! For each cookie that a guest sets, the browser gets a *record*: an `HttpOnly` cookie under a
//! name that only this sandbox has.
//!
//! | The guest sets | The browser keeps |
//! |---|---|
//! | `name=value; HttpOnly` | `dormouse_g<tag>name=v.<value>` |
//! | `name=value` | `dormouse_g<tag>name=h.<hash of value>`, and `name=value` |
//!
//! A cookie that is not `HttpOnly` must keep its name for the page's scripts, so its record only
//! tells us later whose the cookie is. Both kinds of record have the same name, since programs
//! often delete a cookie without repeating `HttpOnly`.

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};
use dormouse_base::SandboxId;

use super::headers::{is_our_cookie, replace};
use crate::cookies;

/// The start of every record's name.
const RECORD_PREFIX: &[u8] = b"dormouse_g";
/// The start of a record's content, if the rest is the cookie's value.
const VALUE_PREFIX: &[u8] = b"v.";
/// The start of a record's content, if the rest is a hash of the cookie's value.
const HASH_PREFIX: &[u8] = b"h.";
/// Hashes are short, since a cookie's name and value must fit into 4096 bytes together.
const HASH_DIGITS: usize = 12;

/// One sandbox's share of a browser's cookies.
pub struct CookieJar {
    /// A hash of the sandbox's id, since the id itself may be all that guards the sandbox's ports.
    tag: Vec<u8>,
}

/// A record that a browser has sent back.
struct Record<'a> {
    /// The tag of the jar that the record belongs to.
    tag: &'a [u8],
    /// The name that the guest gave its cookie.
    name: &'a [u8],
    content: &'a [u8],
}

impl<'a> Record<'a> {
    fn parse(cookie: &'a [u8]) -> Option<Self> {
        let (record_name, content) = split_pair(cookie)?;
        let tagged_name = record_name.strip_prefix(RECORD_PREFIX)?;
        let (tag, name) = tagged_name.split_at_checked(HASH_DIGITS)?;
        Some(Self { tag, name, content })
    }

    /// The cookie's value, if this is the record of an `HttpOnly` cookie.
    fn value(&self) -> Option<&'a [u8]> {
        self.content.strip_prefix(VALUE_PREFIX)
    }
}

impl CookieJar {
    pub fn of(sandbox: &SandboxId) -> Self {
        Self {
            tag: short_hash(sandbox.as_bytes()),
        }
    }

    /// Gives this sandbox's cookies in a request their names back, and takes out the cookies that
    /// other guests have set.
    pub fn unpack(&self, headers: &mut HeaderMap) {
        let records: Vec<Record> = cookies::in_request(headers)
            .filter_map(Record::parse)
            .collect();
        let kept: Vec<Vec<u8>> = cookies::in_request(headers)
            .filter_map(|cookie| self.unpack_one(cookie, &records))
            .collect();

        let header = cookies::join(kept.iter().map(Vec::as_slice));
        replace(headers, COOKIE, header);
    }

    /// Returns a cookie as this guest is to see it, or `None` if the guest is not to see it.
    fn unpack_one(&self, cookie: &[u8], records: &[Record]) -> Option<Vec<u8>> {
        match Record::parse(cookie) {
            Some(record) if record.tag == self.tag => Some(join_pair(record.name, record.value()?)),
            None if self.may_see(cookie, records) => Some(cookie.to_vec()),
            _ => None,
        }
    }

    /// Whether a cookie that is not a record goes to this guest. One that no record claims does,
    /// since a script has set it.
    fn may_see(&self, cookie: &[u8], records: &[Record]) -> bool {
        let Some((name, value)) = split_pair(cookie) else {
            return true;
        };
        let claim = hash_content(value);
        let (own, others): (Vec<&Record>, Vec<&Record>) = records
            .iter()
            .filter(|record| record.name == name)
            .partition(|record| record.tag == self.tag);

        if own.iter().any(|record| record.content == claim) {
            return true;
        }
        let shadows_http_only = own.iter().any(|record| record.value().is_some());
        let is_another_guests = others.iter().any(|record| record.content == claim);
        !shadows_http_only && !is_another_guests
    }

    /// Turns the guest's cookies in a response into records.
    ///
    /// The response must have been confined to its origin already. Any cookie of the server's that
    /// it still has was therefore set by the server, and stays as it is.
    pub fn pack(&self, headers: &mut HeaderMap) {
        let mut packed = Vec::new();
        for cookie in headers.get_all(SET_COOKIE) {
            if is_our_cookie(cookie.as_bytes()) {
                packed.push(cookie.clone());
            } else if let Some(replacements) = self.pack_one(cookie) {
                packed.extend(replacements);
            }
        }
        replace(headers, SET_COOKIE, packed);
    }

    /// Returns the `Set-Cookie` value for the cookie's own name, and the one for its record.
    fn pack_one(&self, cookie: &HeaderValue) -> Option<[HeaderValue; 2]> {
        let mut parts = cookies::split(cookie);
        let (name, value) = split_pair(parts.next()?)?;
        // A cookie with no name is sent back as its bare value, which could pass for any other.
        if name.is_empty() {
            return None;
        }
        let mut attributes: Vec<&[u8]> = parts.collect();
        let record_name = [RECORD_PREFIX, self.tag.as_slice(), name].concat();

        let is_http_only = attributes
            .iter()
            .any(|attribute| is_attribute(attribute, "httponly"));
        if !is_http_only {
            attributes.push(b"HttpOnly");
            let record = set_cookie(&record_name, &hash_content(value), &attributes)?;
            return Some([cookie.clone(), record]);
        }

        let content = [VALUE_PREFIX, value].concat();
        let record = set_cookie(&record_name, &content, &attributes)?;

        // The guest means to replace any earlier cookie of this name, so that one is deleted.
        attributes.retain(|attribute| {
            !is_attribute(attribute, "expires") && !is_attribute(attribute, "max-age")
        });
        attributes.push(b"Max-Age=0");
        let deletion = set_cookie(name, b"", &attributes)?;
        Some([deletion, record])
    }
}

fn short_hash(bytes: &[u8]) -> Vec<u8> {
    let hash = digest(&SHA256, bytes);
    hex::encode(&hash.as_ref()[..HASH_DIGITS / 2]).into_bytes()
}

/// The content of the record that claims a cookie with this value.
fn hash_content(value: &[u8]) -> Vec<u8> {
    [HASH_PREFIX, short_hash(value).as_slice()].concat()
}

/// Splits `name=value`.
fn split_pair(pair: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    let name = pair[..equals].trim_ascii();
    let value = pair[equals + 1..].trim_ascii();
    Some((name, value))
}

fn join_pair(name: &[u8], value: &[u8]) -> Vec<u8> {
    [name, value].join(&b'=')
}

fn is_attribute(attribute: &[u8], name: &str) -> bool {
    let attribute_name = split_pair(attribute).map_or(attribute, |(name, _)| name);
    attribute_name.eq_ignore_ascii_case(name.as_bytes())
}

fn set_cookie(name: &[u8], value: &[u8], attributes: &[&[u8]]) -> Option<HeaderValue> {
    let pair = join_pair(name, value);
    let parts = std::iter::once(pair.as_slice()).chain(attributes.iter().copied());
    cookies::join(parts)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The cookies that a browser holds for one host, by name.
    #[derive(Default)]
    struct Browser(BTreeMap<String, String>);

    impl Browser {
        fn receive(&mut self, sandbox: &str, cookie: &str) {
            let mut headers = HeaderMap::new();
            headers.insert(SET_COOKIE, cookie.parse().unwrap());
            CookieJar::of(&SandboxId::from(sandbox)).pack(&mut headers);
            for header in headers.get_all(SET_COOKIE) {
                let header = header.to_str().unwrap();
                let (name, value) = header.split(';').next().unwrap().split_once('=').unwrap();
                if header.contains("Max-Age=0") {
                    self.0.remove(name);
                } else {
                    self.0.insert(name.into(), value.into());
                }
            }
        }

        fn sends_to(&self, sandbox: &str) -> String {
            let mut headers = HeaderMap::new();
            for (name, value) in &self.0 {
                headers.append(COOKIE, format!("{name}={value}").parse().unwrap());
            }
            CookieJar::of(&SandboxId::from(sandbox)).unpack(&mut headers);
            headers
                .get(COOKIE)
                .map_or("", |cookies| cookies.to_str().unwrap())
                .to_owned()
        }
    }

    #[test]
    fn each_sandbox_has_its_own_http_only_cookie_of_a_name() {
        let mut browser = Browser::default();
        browser.receive("a", "session=of-a; HttpOnly");
        browser.receive("b", "session=of-b; Path=/; httponly");
        browser.0.insert("session".into(), "from-a-script".into());

        assert_eq!(browser.sends_to("a"), "session=of-a");
        assert_eq!(browser.sends_to("b"), "session=of-b");
    }

    #[test]
    fn a_cookie_for_scripts_keeps_its_name() {
        let mut browser = Browser::default();
        browser.receive("a", "csrf=of-a");

        assert_eq!(browser.0["csrf"], "of-a");
    }

    #[test]
    fn a_cookie_for_scripts_goes_only_to_the_guest_that_set_it() {
        let mut browser = Browser::default();
        browser.receive("a", "csrf=of-a");

        assert_eq!(browser.sends_to("a"), "csrf=of-a");
        assert_eq!(browser.sends_to("b"), "");
    }

    #[test]
    fn a_cookie_that_a_script_has_changed_reaches_the_guest() {
        let mut browser = Browser::default();
        browser.receive("a", "theme=light");
        browser.0.insert("theme".into(), "dark".into());

        assert_eq!(browser.sends_to("a"), "theme=dark");
    }

    #[test]
    fn an_http_only_cookie_is_deleted_without_repeating_that_attribute() {
        let mut browser = Browser::default();
        browser.receive("a", "session=1; HttpOnly");
        browser.receive("a", "session=; Max-Age=0");

        assert!(browser.0.is_empty());
    }

    #[test]
    fn a_cookie_with_no_name_is_not_set() {
        let mut browser = Browser::default();
        browser.receive("b", "=session=forged");

        assert!(browser.0.is_empty());
    }
}
