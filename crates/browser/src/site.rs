//! URLs, origins and sites. Pure. A site is a domain that one party can register, with all that is under it.

use url::{Host, Url};

use crate::{Error, Result, clip};

const MAX_URL: usize = 8192;

/// An http(s) URL, of one that a person or a model has written. With no scheme it is https.
pub fn web_url(text: &str) -> Result<Url> {
    let (text, wrong) = (text.trim(), |why: &str| {
        Error::Invalid(format!("{:?} {why}", clip(text.trim(), 100)))
    });
    let is_port = |rest: &str| {
        rest.split(['/', '?', '#'])
            .next()
            .is_some_and(|port| port.parse::<u16>().is_ok())
    };
    let has_scheme = text
        .split_once(':')
        .is_some_and(|(first, rest)| !first.contains(['/', '?', '#', '[']) && !is_port(rest));
    let url = Url::parse(&if has_scheme {
        text.into()
    } else {
        format!("https://{text}")
    });
    match url.map_err(|error| wrong(&format!("is no URL: {error}")))? {
        url if !is_web(&url) => Err(wrong("is not http or https")),
        url if !url.username().is_empty() || url.password().is_some() => Err(Error::Invalid(
            "a URL may not have a user name or a password in it".into(),
        )),
        _ if text.len() > MAX_URL => Err(wrong(&format!("is over {MAX_URL} bytes"))),
        url => Ok(url),
    }
}

pub fn is_web(url: &Url) -> bool {
    ["http", "https"].contains(&url.scheme())
}

/// A `blob:` URL counts as its origin.
pub fn place(text: &str) -> Option<Url> {
    Url::parse(text.strip_prefix("blob:").unwrap_or(text))
        .ok()
        .filter(is_web)
}

pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

pub fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_end_matches('.')
}

pub fn of(url: &Url) -> &str {
    match url.host() {
        Some(Host::Domain(_)) => of_host(host(url)),
        _ => host(url),
    }
}

pub fn of_host(host: &str) -> &str {
    psl::domain_str(host)
        .filter(|_| host.parse::<std::net::IpAddr>().is_err())
        .unwrap_or(host)
}

/// Whether the URL's host is `domain`, or lies under it.
pub fn is_under(domain: &str, url: &Url) -> bool {
    host(url)
        .strip_suffix(domain)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A grant for a public suffix covers no site under it.
pub fn covers(granted: &str, url: &Url) -> bool {
    granted == "*" || (is_under(granted, url) && granted.len() >= of(url).len())
}

/// Whether a login that was saved for one origin may be typed at another: they may differ by `www.`, and by https in
/// place of http.
pub fn may_fill(saved: &str, at: &str) -> bool {
    let (Some(saved), Some(at)) = (place(saved), place(at)) else {
        return false;
    };
    let bare = |url| {
        host(url)
            .strip_prefix("www.")
            .filter(|rest| *rest == of(url))
            .unwrap_or(host(url))
    };
    bare(&saved) == bare(&at)
        && saved.port() == at.port()
        && (saved.scheme() == at.scheme() || at.scheme() == "https")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_for_its_own_origin() {
        for (saved, at) in [
            ("https://shop.test", "https://www.shop.test"),
            ("http://shop.test", "https://shop.test"),
        ] {
            assert!(may_fill(saved, at), "{at}");
        }
        for at in [
            "http://shop.test",
            "https://shop.test:8443",
            "https://shop.test.evil.test",
            "https://evilshop.test",
            "https://forum.shop.test",
            "https://sh\u{43e}p.test",
            "null",
        ] {
            assert!(!may_fill("https://shop.test", at), "{at}");
        }
        assert!(!may_fill("https://github.io", "https://www.github.io"));
    }

    #[test]
    fn a_grant_covers_its_domain_and_no_other_partys() {
        let covered = |granted, url| covers(granted, &web_url(url).unwrap());
        assert!(
            covered("shop.co.uk", "https://a.b.shop.co.uk./x")
                && covered("10.0.0.1", "10.0.0.1:8080/x")
        );
        assert!(!covered("shop.test", "evilshop.test") && !covered("github.io", "ada.github.io"));
        assert!(!covered("a.shop.test", "shop.test") && !covered("0.1", "10.0.0.1"));
        for wrong in [
            "file:///etc/passwd",
            "javascript:1+1",
            "view-source:https://a.test",
            "https://a:b@c.test",
            "",
        ] {
            assert!(web_url(wrong).is_err(), "{wrong}");
        }
    }
}
