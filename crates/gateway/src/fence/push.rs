//! The start of a push over git's smart HTTP, which lists the refs that it changes.
//! gitprotocol-pack(5) has the format.

use dormouse_base::text::quoted;

use super::objects::{Format, Id, is_id};
use super::packet::{self, DATA_BAND, FLUSH, HEADER_LENGTH};
use super::scope::{OutOfScope, is_chat_branch};

const MAX_REFS: usize = 100;
const MAX_REF_NAME: usize = 512;
/// How much of a report goes into one packet of a side band.
const BAND_CHUNK: usize = 32 * 1024;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Push {
    pub updates: Vec<Update>,
    /// How many bytes the list of refs takes. The pack follows it.
    pub list_length: usize,
    capabilities: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Update {
    /// The ref's full name.
    pub name: String,
    /// The object that the ref is to point to.
    pub new: Id,
}

impl Update {
    pub fn branch(&self) -> &str {
        self.name.strip_prefix("refs/heads/").unwrap_or(&self.name)
    }

    fn is_deletion(&self) -> bool {
        self.new.bytes().all(|digit| digit == b'0')
    }
}

impl Push {
    /// Reads the list of refs at the start of `body`. Returns `None` if it goes on past the end.
    pub fn read(body: &[u8]) -> Result<Option<Self>, OutOfScope> {
        let mut push = Self::default();
        let mut rest = body;
        while let Some(header) = rest.first_chunk::<HEADER_LENGTH>() {
            let length = packet::length(header).ok_or_else(malformed)?;
            if length == 0 {
                push.list_length = body.len() - rest.len() + HEADER_LENGTH;
                return Ok(Some(push));
            }
            if length <= HEADER_LENGTH {
                return Err(malformed());
            }
            let Some((line, after)) = rest.split_at_checked(length) else {
                break;
            };
            push.read_line(&line[HEADER_LENGTH..])?;
            rest = after;
        }
        Ok(None)
    }

    fn read_line(&mut self, line: &[u8]) -> Result<(), OutOfScope> {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = str::from_utf8(line).map_err(|_| malformed())?;
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.capabilities
            .extend(capabilities.split_whitespace().map(str::to_owned));

        let words: Vec<&str> = command.split(' ').collect();
        match words[..] {
            ["shallow", id] if is_id(id) => Ok(()),
            [old, new, name] if is_id(old) && is_id(new) => {
                if name.len() > MAX_REF_NAME || self.updates.len() >= MAX_REFS {
                    return Err(malformed());
                }
                self.updates.push(Update {
                    name: name.into(),
                    new: new.to_ascii_lowercase(),
                });
                Ok(())
            }
            _ => Err(malformed()),
        }
    }

    /// The repository's hash function, or `None` if the push changes no ref.
    pub fn format(&self) -> Option<Format> {
        Format::of(&self.updates.first()?.new)
    }

    fn has_capability(&self, name: &str) -> bool {
        self.capabilities.iter().any(|given| given == name)
    }

    /// Refuses what no chat may push.
    pub fn check(&self) -> Result<(), OutOfScope> {
        // With a push option, Gitea can be told to make a repository public.
        if self
            .capabilities
            .iter()
            .any(|given| given.contains("push-options"))
        {
            return Err(OutOfScope::new("push options"));
        }
        for update in &self.updates {
            let name = &update.name;
            if update.is_deletion() {
                return Err(OutOfScope::new(format!("deleting {}", quoted(name))));
            }
            if !name.strip_prefix("refs/heads/").is_some_and(is_chat_branch) {
                return Err(OutOfScope::new(format!("pushing to {}", quoted(name))));
            }
        }
        Ok(())
    }

    /// A server's report that rejects every ref, which git shows with the `reason`. Returns `None`
    /// if the client has asked for no report.
    pub fn rejection_report(&self, reason: &str) -> Option<Vec<u8>> {
        if !self.has_capability("report-status") && !self.has_capability("report-status-v2") {
            return None;
        }
        let mut report = packet::encode(b"unpack ok\n");
        for update in &self.updates {
            let line = format!("ng {} dormouse: {reason}\n", update.name);
            report.extend(packet::encode(line.as_bytes()));
        }
        report.extend_from_slice(FLUSH);

        if self.has_capability("side-band-64k") {
            return Some(in_data_band(&report));
        }
        Some(report)
    }
}

fn malformed() -> OutOfScope {
    OutOfScope::new("a push that is signed, or not as git sends one")
}

fn in_data_band(data: &[u8]) -> Vec<u8> {
    let mut packets = Vec::new();
    for chunk in data.chunks(BAND_CHUNK) {
        let content = [&[DATA_BAND][..], chunk].concat();
        packets.extend(packet::encode(&content));
    }
    packets.extend_from_slice(FLUSH);
    packets
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Names of refs, each with whether it is deleted.
    fn any_refs() -> impl Strategy<Value = Vec<(String, bool)>> {
        let name = r"refs/(heads|tags)/(dormouse/|dormouse|)(a|a/b|\.\./main)";
        prop::collection::vec((name, prop::bool::weighted(0.1)), 1..4)
    }

    fn encode_list(refs: &[(String, bool)]) -> Vec<u8> {
        let mut list = Vec::new();
        for (name, is_deleted) in refs {
            let old = "a".repeat(40);
            let new = if *is_deleted { "0" } else { "b" }.repeat(40);
            let capabilities = if list.is_empty() {
                "\0 report-status"
            } else {
                ""
            };
            let line = format!("{old} {new} {name}{capabilities}");
            list.extend(packet::encode(line.as_bytes()));
        }
        list.extend_from_slice(FLUSH);
        list
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_list_is_read_only_once_it_is_whole(refs in any_refs()) {
            let list = encode_list(&refs);
            for cut in 0..list.len() {
                prop_assert_eq!(Push::read(&list[..cut]), Ok(None));
            }

            let push = Push::read(&[&list[..], b"PACK"].concat()).unwrap().unwrap();
            let updates = push.updates.iter();
            let read: Vec<_> = updates.map(|one| (one.name.clone(), one.is_deletion())).collect();
            prop_assert_eq!(read, refs);
            prop_assert_eq!(push.list_length, list.len());
        }

        #[test]
        fn a_list_passes_only_if_every_ref_does(refs in any_refs()) {
            let push = Push::read(&encode_list(&refs)).unwrap().unwrap();
            let is_allowed = refs.iter().all(|(name, is_deleted)| {
                !is_deleted && name.starts_with("refs/heads/dormouse/a")
            });
            prop_assert_eq!(push.check().is_ok(), is_allowed);
        }

        #[test]
        fn a_damaged_list_that_passes_names_no_other_branch(at in 0..120usize, byte: u8) {
            let mut list = encode_list(&[("refs/heads/dormouse/a".into(), false)]);
            list[at] = byte;
            if let Ok(Some(push)) = Push::read(&list) && push.check().is_ok() {
                for update in &push.updates {
                    prop_assert!(update.name.starts_with("refs/heads/dormouse/"));
                }
            }
        }
    }
}
