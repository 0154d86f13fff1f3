//! E2B's way of naming templates and snapshots: `TEAM/NAME:TAG`, where only `NAME` is required.

use dormouse_templates::split_tag;

/// The name of the snapshot that `given` means, which is without a team or the default tag.
pub fn snapshot_name(given: &str) -> &str {
    let name = match given.split_once('/') {
        Some((_team, name)) => name,
        None => given,
    };
    name.strip_suffix(":default").unwrap_or(name)
}

/// Whether a filter, `NAME` or `NAME:TAG`, selects `candidate`. `NAME` selects every tag.
pub fn matches_filter(filter: &str, candidate: &str) -> bool {
    let (wanted_name, wanted_tag) = split_tag(filter);
    let (name, tag) = split_tag(candidate);
    let takes_any_tag = !filter.contains(':');
    name == wanted_name && (takes_any_tag || tag == wanted_tag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshots_name_has_no_team_or_default_tag() {
        assert_eq!(snapshot_name("acme/web:default"), "web");
        assert_eq!(snapshot_name("web:v2"), "web:v2");
    }

    #[test]
    fn a_filter_without_a_tag_selects_every_tag() {
        assert!(matches_filter("web", "web:v2"));
    }

    #[test]
    fn a_filter_with_a_tag_selects_only_that_tag() {
        assert!(matches_filter("web:v2", "web:v2"));
        assert!(!matches_filter("web:v2", "web"));
    }
}
