//! Keeps guests' cookies apart on previews that differ only in their port, which cookies ignore. Pure.
//!
//! Each cookie that a guest sets becomes an `HttpOnly` record in the browser, under a name that only its sandbox has.
//! The record of an `HttpOnly` cookie holds the value, and takes the cookie's place. Any other cookie must keep its name
//! for the page's scripts, so its record holds a hash, which tells us later whose it is. Both kinds of record have the
//! same name, since programs often delete a cookie without repeating `HttpOnly`.

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};

use super::headers::{cookies, is_ours, joined, parts, replace};

/// What the name of every sandbox's record starts with.
const RECORD: &[u8] = b"dormouse_g";
/// In hexadecimal digits. It is short, since a cookie's name and value must fit into 4096 bytes together.
const HASH_LENGTH: usize = 12;
/// What a record's value starts with.
const HOLDS_VALUE: &[u8] = b"v.";
const HOLDS_HASH: &[u8] = b"h.";

/// One sandbox's share of a browser's cookies.
pub struct Jar {
    /// A hash of the sandbox's id, since the id itself may be all that guards its ports.
    tag: Vec<u8>,
}

/// A record that a browser has sent back.
struct Record<'a> {
    tag: &'a [u8],
    name: &'a [u8],
    content: &'a [u8],
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    hex::encode(&digest(&SHA256, bytes).as_ref()[..HASH_LENGTH / 2]).into_bytes()
}

fn name_and_value(pair: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((pair[..equals].trim_ascii(), pair[equals + 1..].trim_ascii()))
}

fn pair(name: &[u8], value: &[u8]) -> Vec<u8> {
    [name, value].join(&b'=')
}

fn is_attribute(attribute: &[u8], name: &str) -> bool {
    let given = name_and_value(attribute).map_or(attribute, |(given, _)| given);
    given.eq_ignore_ascii_case(name.as_bytes())
}

fn set_cookie(first: &[u8], attributes: &[&[u8]]) -> Option<HeaderValue> {
    joined(std::iter::once(first).chain(attributes.iter().copied()))
}

impl<'a> Record<'a> {
    fn parse(cookie: &'a [u8]) -> Option<Self> {
        let (name, content) = name_and_value(cookie)?;
        let (tag, name) = name.strip_prefix(RECORD)?.split_at_checked(HASH_LENGTH)?;
        Some(Self { tag, name, content })
    }
}

impl Jar {
    pub fn of(sandbox: &str) -> Self {
        Self {
            tag: hash(sandbox.as_bytes()),
        }
    }

    /// Gives this sandbox's cookies their names back in a request, and takes out those that other guests have set.
    pub fn unpack(&self, headers: &mut HeaderMap) {
        let records: Vec<Record> = cookies(headers).filter_map(Record::parse).collect();
        let mut kept: Vec<Vec<u8>> = Vec::new();
        for cookie in cookies(headers) {
            match Record::parse(cookie) {
                Some(record) if record.tag == self.tag => {
                    kept.extend(
                        record
                            .content
                            .strip_prefix(HOLDS_VALUE)
                            .map(|value| pair(record.name, value)),
                    );
                }
                None if self.may_see(cookie, &records) => kept.push(cookie.to_vec()),
                _ => {}
            }
        }
        replace(headers, COOKIE, joined(kept.iter().map(Vec::as_slice)));
    }

    /// Whether a cookie that is no record goes to this guest. One that no record claims does, since a script has set it.
    fn may_see(&self, cookie: &[u8], records: &[Record]) -> bool {
        let Some((name, value)) = name_and_value(cookie) else {
            return true;
        };
        let claim = [HOLDS_HASH, hash(value).as_slice()].concat();
        let (own, others): (Vec<&Record>, Vec<&Record>) = records
            .iter()
            .filter(|record| record.name == name)
            .partition(|record| record.tag == self.tag);
        if own.iter().any(|record| record.content == claim) {
            return true;
        }
        let shadows_http_only = own
            .iter()
            .any(|record| record.content.starts_with(HOLDS_VALUE));
        let is_anothers = others.iter().any(|record| record.content == claim);
        !shadows_http_only && !is_anothers
    }

    /// Turns the guest's cookies in a response into records. The response must have been confined already.
    pub fn pack(&self, headers: &mut HeaderMap) {
        let mut packed = Vec::new();
        for cookie in headers.get_all(SET_COOKIE) {
            if is_ours(cookie.as_bytes()) {
                packed.push(cookie.clone());
            } else {
                packed.extend(self.pack_one(cookie).into_iter().flatten());
            }
        }
        replace(headers, SET_COOKIE, packed);
    }

    /// Returns the header for the cookie's own name, and the one for its record.
    fn pack_one(&self, cookie: &HeaderValue) -> Option<[HeaderValue; 2]> {
        let mut all = parts(cookie);
        // A cookie with no name is sent back as its bare value, which could pass for any other cookie.
        let (name, value) = name_and_value(all.next()?).filter(|(name, _)| !name.is_empty())?;
        let mut attributes: Vec<&[u8]> = all.collect();
        let record_name = [RECORD, self.tag.as_slice(), name].concat();
        let record = |kind: &[u8], content: &[u8]| pair(&record_name, &[kind, content].concat());

        if !attributes
            .iter()
            .any(|attribute| is_attribute(attribute, "httponly"))
        {
            attributes.push(b"HttpOnly");
            return Some([
                cookie.clone(),
                set_cookie(&record(HOLDS_HASH, &hash(value)), &attributes)?,
            ]);
        }
        let private = set_cookie(&record(HOLDS_VALUE, value), &attributes)?;
        // The guest means to replace any earlier cookie of this name.
        attributes.retain(|attribute| {
            !is_attribute(attribute, "expires") && !is_attribute(attribute, "max-age")
        });
        attributes.push(b"Max-Age=0");
        Some([set_cookie(&pair(name, b""), &attributes)?, private])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The cookies of one host, by name.
    #[derive(Default)]
    struct Browser(BTreeMap<String, String>);

    impl Browser {
        fn receive(&mut self, sandbox: &str, cookie: &str) {
            let mut headers = HeaderMap::new();
            headers.insert(SET_COOKIE, cookie.parse().unwrap());
            Jar::of(sandbox).pack(&mut headers);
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
            Jar::of(sandbox).unpack(&mut headers);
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
    fn a_cookie_for_scripts_keeps_its_name_and_goes_only_to_the_guest_that_set_it() {
        let mut browser = Browser::default();
        browser.receive("a", "csrf=of-a");

        assert_eq!(browser.0["csrf"], "of-a");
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
