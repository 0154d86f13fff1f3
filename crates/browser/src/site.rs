//! URLs, origins and sites. No I/O.
//!
//! A site is a domain that one party can register, with everything under it.

use std::net::IpAddr;

use dormouse_base::clip;
use url::{Host, Url};

use crate::Error;

const MAX_URL_BYTES: usize = 8192;
/// How much of a bad URL an error quotes.
const MAX_QUOTED_BYTES: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error("{text:?} is no URL: {cause}")]
    Malformed {
        text: String,
        cause: url::ParseError,
    },
    #[error("{0:?} is not http or https")]
    NotWeb(String),
    #[error("a URL may not have a user name or a password in it")]
    HasCredentials,
    #[error("{0:?} is over {max} bytes", max = MAX_URL_BYTES)]
    TooLong(String),
}

impl From<UrlError> for Error {
    fn from(error: UrlError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Parses an http(s) URL that a person or a model has written. One with no scheme is https.
pub fn web_url(text: &str) -> Result<Url, UrlError> {
    let text = text.trim();
    let quoted = || clip(text, MAX_QUOTED_BYTES);

    let parsed = if has_scheme(text) {
        Url::parse(text)
    } else {
        Url::parse(&format!("https://{text}"))
    };
    let url = parsed.map_err(|cause| UrlError::Malformed {
        text: quoted(),
        cause,
    })?;

    if !is_web(&url) {
        return Err(UrlError::NotWeb(quoted()));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(UrlError::HasCredentials);
    }
    if text.len() > MAX_URL_BYTES {
        return Err(UrlError::TooLong(quoted()));
    }
    Ok(url)
}

/// Tells the colon after a scheme from one before a port, in a path or in an IPv6 address.
fn has_scheme(text: &str) -> bool {
    let Some((before, after)) = text.split_once(':') else {
        return false;
    };
    let port = after.split(['/', '?', '#']).next().unwrap_or_default();
    !before.contains(['/', '?', '#', '[']) && port.parse::<u16>().is_err()
}

pub fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Parses a URL or an origin that the browser has reported, if it is http(s).
///
/// A `blob:` URL counts as its origin.
pub fn document_url(text: &str) -> Option<Url> {
    let text = text.strip_prefix("blob:").unwrap_or(text);
    Url::parse(text).ok().filter(is_web)
}

pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// The URL's host, without a trailing dot.
pub fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_end_matches('.')
}

/// The site that a URL belongs to. An IP address is a site of its own.
pub fn of(url: &Url) -> &str {
    match url.host() {
        Some(Host::Domain(_)) => of_host(host(url)),
        _ => host(url),
    }
}

/// The site that a host belongs to. An IP address is a site of its own.
pub fn of_host(host: &str) -> &str {
    if host.parse::<IpAddr>().is_ok() {
        return host;
    }
    psl::domain_str(host).unwrap_or(host)
}

/// Whether the URL's host is `domain`, or lies under it.
pub fn is_under(domain: &str, url: &Url) -> bool {
    host(url)
        .strip_suffix(domain)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a grant for the domain `granted` applies to the URL.
///
/// A grant for a public suffix covers no site under it.
pub fn covers(granted: &str, url: &Url) -> bool {
    granted == "*" || (is_under(granted, url) && granted.len() >= of(url).len())
}

/// Whether a login that was saved for one origin may be typed at another.
///
/// The two may differ by `www.`, and by https in place of http.
pub fn may_fill(saved_origin: &str, page_origin: &str) -> bool {
    let (Some(saved), Some(page)) = (document_url(saved_origin), document_url(page_origin)) else {
        return false;
    };
    host_without_www(&saved) == host_without_www(&page)
        && saved.port() == page.port()
        && (saved.scheme() == page.scheme() || page.scheme() == "https")
}

/// Drops `www.` only if it comes right before the site. Under a public suffix it names a party.
fn host_without_www(url: &Url) -> &str {
    match host(url).strip_prefix("www.") {
        Some(rest) if rest == of(url) => rest,
        _ => host(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_covered(granted: &str, url: &str) -> bool {
        covers(granted, &web_url(url).unwrap())
    }

    #[test]
    fn a_login_fills_at_the_www_form_of_its_site() {
        assert!(may_fill("https://shop.test", "https://www.shop.test"));
    }

    #[test]
    fn a_login_for_http_fills_over_https() {
        assert!(may_fill("http://shop.test", "https://shop.test"));
    }

    #[test]
    fn a_login_fills_at_no_other_origin() {
        for origin in [
            "http://shop.test",
            "https://shop.test:8443",
            "https://shop.test.evil.test",
            "https://evilshop.test",
            "https://forum.shop.test",
            "https://sh\u{43e}p.test",
            "null",
        ] {
            assert!(!may_fill("https://shop.test", origin), "{origin}");
        }
    }

    #[test]
    fn www_under_a_public_suffix_is_another_party() {
        assert!(!may_fill("https://github.io", "https://www.github.io"));
    }

    #[test]
    fn a_grant_covers_everything_under_its_domain() {
        assert!(is_covered("shop.co.uk", "https://a.b.shop.co.uk./x"));
        assert!(is_covered("10.0.0.1", "10.0.0.1:8080/x"));
    }

    #[test]
    fn a_grant_covers_no_other_domain() {
        assert!(!is_covered("shop.test", "evilshop.test"));
        assert!(!is_covered("github.io", "ada.github.io"));
        assert!(!is_covered("a.shop.test", "shop.test"));
        assert!(!is_covered("0.1", "10.0.0.1"));
    }

    #[test]
    fn only_plain_web_urls_are_accepted() {
        for text in [
            "file:///etc/passwd",
            "javascript:1+1",
            "view-source:https://a.test",
            "https://a:b@c.test",
            "",
        ] {
            assert!(web_url(text).is_err(), "{text}");
        }
    }
}
