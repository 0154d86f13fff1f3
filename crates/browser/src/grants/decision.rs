//! Decides what one agent may do at a URL when several grants overlap. No I/O.
//!
//! One grant is narrower than another if neither its site nor its agent is wider, and one of them
//! is narrower. The narrowest grant decides. Where each of two is narrower in one way, the stricter
//! one does.

use dormouse_api::browser::{Access, SiteGrant};
use url::Url;

use crate::site;

/// Stands for every agent, or for any site.
const ANY: &str = "*";

/// A grant that lasts only as long as a lease. It adds to what the stored grants allow, and never
/// takes from that.
#[derive(Clone)]
pub struct LeaseGrant {
    grant: SiteGrant,
    /// What was stored for the same agent and site when this grant was given. The grant lapses if
    /// the user changes that.
    overrides: Option<Access>,
}

/// The grants of one agent, with those for every agent.
pub struct Grants {
    stored: Vec<SiteGrant>,
    for_lease: Vec<LeaseGrant>,
}

/// Orders grants that cover one URL, among which a longer site lies under a shorter one.
fn site_rank(grant: &SiteGrant) -> usize {
    if grant.site == ANY {
        0
    } else {
        grant.site.len()
    }
}

fn agent_rank(grant: &SiteGrant) -> usize {
    usize::from(grant.agent != ANY)
}

fn is_narrower(grant: &SiteGrant, other: &SiteGrant) -> bool {
    let is_within = site_rank(grant) >= site_rank(other) && agent_rank(grant) >= agent_rank(other);
    is_within && !has_same_scope(grant, other)
}

fn has_same_scope(grant: &SiteGrant, other: &SiteGrant) -> bool {
    grant.agent == other.agent && grant.site == other.site
}

/// Whether the user may well have meant the grant for this URL, though it does not cover it. That
/// is so for the URL's `www.` form, which shares its logins, and for a public suffix above it.
fn is_near(grant: &SiteGrant, url: &Url) -> bool {
    grant.site.strip_prefix("www.") == Some(site::host(url)) || site::is_under(&grant.site, url)
}

/// Whether the grants allow this access: each one that covers the URL must allow it, or be
/// overruled by a narrower one.
fn decide(grants: &[&SiteGrant], url: &Url, access: Access) -> bool {
    let is_enough = |grant: &SiteGrant| grant.access >= Some(access);
    let covering: Vec<&SiteGrant> = grants
        .iter()
        .copied()
        .filter(|grant| site::covers(&grant.site, url))
        .collect();
    if covering.is_empty() {
        return false;
    }

    let is_only_any_site = covering.iter().all(|grant| grant.site == ANY);
    let is_limited_nearby = grants
        .iter()
        .any(|grant| is_near(grant, url) && !is_enough(grant));
    if is_only_any_site && is_limited_nearby {
        return false;
    }

    let is_overruled = |grant: &SiteGrant| covering.iter().any(|other| is_narrower(other, grant));
    covering
        .iter()
        .all(|&grant| is_enough(grant) || is_overruled(grant))
}

impl Grants {
    pub fn new(agent: &str, mut stored: Vec<SiteGrant>, for_lease: &[LeaseGrant]) -> Self {
        stored.retain(|grant| grant.agent == ANY || grant.agent == agent);
        let for_lease = for_lease
            .iter()
            .filter(|lease_grant| lease_grant.grant.agent == agent)
            .cloned()
            .collect();
        Self { stored, for_lease }
    }

    pub fn allow(&self, url: &Url, access: Access) -> bool {
        let stored: Vec<&SiteGrant> = self.stored.iter().collect();
        decide(&stored, url, access)
            || self
                .for_lease
                .iter()
                .any(|lease_grant| self.allow_with_lease_grant(lease_grant, url, access))
    }

    /// Decides as if a lease's grant were stored, in place of the one for the same agent and site.
    fn allow_with_lease_grant(&self, lease_grant: &LeaseGrant, url: &Url, access: Access) -> bool {
        if self.stored_access(&lease_grant.grant) != lease_grant.overrides {
            return false;
        }
        let others = self
            .stored
            .iter()
            .filter(|grant| !has_same_scope(grant, &lease_grant.grant));
        let grants: Vec<&SiteGrant> = others.chain([&lease_grant.grant]).collect();
        decide(&grants, url, access)
    }

    fn stored_access(&self, like: &SiteGrant) -> Option<Access> {
        self.stored
            .iter()
            .find(|grant| has_same_scope(grant, like))?
            .access
    }

    /// The site to name in a question about `url`. No grant is narrower than the agent's own for
    /// this site, so the user's answer will decide.
    pub fn site_to_ask_for<'a>(&'a self, url: &'a Url) -> &'a str {
        let covering = self
            .stored
            .iter()
            .filter(|grant| grant.site != ANY && site::covers(&grant.site, url));
        match covering.max_by_key(|grant| site_rank(grant)) {
            Some(narrowest) => &narrowest.site,
            None => site::of(url),
        }
    }

    /// Makes a grant that lasts for the lease.
    pub fn for_lease(&self, grant: SiteGrant) -> LeaseGrant {
        LeaseGrant {
            overrides: self.stored_access(&grant),
            grant,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    /// Reads `AGENT SITE ACCESS`.
    fn grant(text: &str) -> SiteGrant {
        let words: Vec<&str> = text.split(' ').collect();
        let access = if words[2] == "act" {
            Access::Act
        } else {
            Access::Read
        };
        SiteGrant {
            agent: words[0].into(),
            site: words[1].into(),
            access: Some(access),
        }
    }

    fn adas_grants(stored: &[&str], for_lease: &[LeaseGrant]) -> Grants {
        Grants::new(
            "ada",
            stored.iter().copied().map(grant).collect(),
            for_lease,
        )
    }

    fn may_act(grants: &Grants, url: &str) -> bool {
        grants.allow(&site::web_url(url).unwrap(), Access::Act)
    }

    #[test]
    fn the_narrowest_grant_decides() {
        for (stored, url, expected) in [
            (
                ["ada * act", "ada bank.test read"],
                "login.bank.test:8443",
                false,
            ),
            (["ada * act", "ada bank.test read"], "shop.test", true),
            (["ada * read", "ada shop.test act"], "shop.test", true),
            (
                ["ada bank.test act", "ada pay.bank.test read"],
                "pay.bank.test",
                false,
            ),
            (
                ["ada bank.test act", "ada pay.bank.test read"],
                "bank.test",
                true,
            ),
            (
                ["ada bank.test read", "ada help.bank.test act"],
                "help.bank.test",
                true,
            ),
            (
                ["* bank.test act", "ada bank.test read"],
                "bank.test",
                false,
            ),
            (["* bank.test read", "ada bank.test act"], "bank.test", true),
            (["* * act", "ada * read"], "bank.test", false),
            (["* * act", "bo bank.test read"], "bank.test", true),
            (["ada shop.test act", "bo * act"], "bank.test", false),
        ] {
            assert_eq!(
                may_act(&adas_grants(&stored, &[]), url),
                expected,
                "{stored:?} at {url}"
            );
        }
    }

    #[test]
    fn the_stricter_grant_decides_where_neither_is_narrower() {
        assert!(!may_act(
            &adas_grants(&["ada * act", "* bank.test read"], &[]),
            "bank.test"
        ));
        assert!(!may_act(
            &adas_grants(&["ada * read", "* bank.test act"], &[]),
            "bank.test"
        ));
    }

    #[test]
    fn a_grant_to_read_the_www_form_or_a_public_suffix_limits_one_for_any_site() {
        assert!(!may_act(
            &adas_grants(&["ada * act", "ada www.bank.test read"], &[]),
            "bank.test"
        ));
        assert!(!may_act(
            &adas_grants(&["ada * act", "ada gov.uk read"], &[]),
            "tax.gov.uk"
        ));
        assert!(!may_act(
            &adas_grants(&["ada * read", "ada gov.uk act"], &[]),
            "tax.gov.uk"
        ));
    }

    #[test]
    fn an_answer_for_the_lease_does_not_open_a_narrower_site() {
        let stored = ["ada bank.test read", "* pay.bank.test read"];
        let answer = adas_grants(&stored, &[]).for_lease(grant("ada bank.test act"));
        let grants = adas_grants(&stored, &[answer]);
        assert!(may_act(&grants, "bank.test"));
        assert!(!may_act(&grants, "pay.bank.test"));
    }

    #[test]
    fn an_answer_for_the_lease_yields_to_a_later_grant() {
        let acting = adas_grants(&[], &[]).for_lease(grant("ada bank.test act"));
        assert!(!may_act(
            &adas_grants(&["ada bank.test read"], &[acting]),
            "bank.test"
        ));
        let reading = adas_grants(&[], &[]).for_lease(grant("ada bank.test read"));
        assert!(may_act(
            &adas_grants(&["ada * act"], &[reading]),
            "bank.test"
        ));
    }

    /// Each key is `AGENT SITE`, and each value an access.
    fn stored_grants() -> impl Strategy<Value = BTreeMap<String, String>> {
        let scope = r"(ada|\*) (\*|test|a\.test|www\.a\.test|b\.a\.test)";
        prop::collection::btree_map(scope, "read|act", 0..8)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_yes_is_enough_whatever_is_stored(
            stored in stored_grants(),
            url in r"(www\.|b\.|c\.b\.)?a\.test",
        ) {
            let stored: Vec<SiteGrant> = stored
                .iter()
                .map(|(scope, access)| grant(&format!("{scope} {access}")))
                .collect();
            let before = Grants::new("ada", stored.clone(), &[]);
            let parsed = site::web_url(&url).unwrap();
            let yes = grant(&format!("ada {} act", before.site_to_ask_for(&parsed)));
            let after = Grants::new("ada", stored, &[before.for_lease(yes)]);
            prop_assert!(may_act(&after, &url));
        }
    }
}
