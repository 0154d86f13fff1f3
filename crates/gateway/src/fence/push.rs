//! The start of a push over git's smart HTTP, which lists the refs that it changes. gitprotocol-pack(5) has the format.

use super::is_chat_branch;
use super::objects::{Format, Id};
use crate::quoted;

const MAX_REFS: usize = 100;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Push {
    pub updates: Vec<Update>,
    /// How many bytes the list takes. The pack follows it.
    pub length: usize,
    capabilities: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Update {
    /// The ref's full name.
    pub name: String,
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

fn is_object(word: &str) -> bool {
    Format::of(word).is_some()
}

pub(super) fn packet(content: &[u8]) -> Vec<u8> {
    [format!("{:04x}", content.len() + 4).as_bytes(), content].concat()
}

/// The length that a packet starts with, which counts these four digits too.
pub(super) fn packet_length(digits: &[u8; 4]) -> Option<usize> {
    digits.iter().try_fold(0, |sum, &digit| {
        Some(16 * sum + char::from(digit).to_digit(16)? as usize)
    })
}

impl Push {
    /// `None` if the list goes on past the end of `bytes`. The error completes "not for …".
    pub fn read(mut bytes: &[u8]) -> Result<Option<Self>, String> {
        let (mut push, odd) = (Self::default(), || {
            "a push that is signed, or not as git sends one".to_owned()
        });
        let total = bytes.len();
        while let Some(digits) = bytes.first_chunk::<4>() {
            let line = match packet_length(digits) {
                Some(0) => {
                    push.length = total - bytes.len() + digits.len();
                    return Ok(Some(push));
                }
                Some(length @ 5..) if length > bytes.len() => break,
                Some(length @ 5..) => &bytes.split_off(..length).ok_or_else(odd)?[4..],
                _ => return Err(odd()),
            };
            let line =
                str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).map_err(|_| odd())?;
            let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            push.capabilities
                .extend(capabilities.split_whitespace().map(str::to_owned));
            match command.split(' ').collect::<Vec<_>>()[..] {
                ["shallow", object] if is_object(object) => {}
                [old, new, name]
                    if is_object(old)
                        && is_object(new)
                        && name.len() <= 512
                        && push.updates.len() < MAX_REFS =>
                {
                    push.updates.push(Update {
                        name: name.into(),
                        new: new.to_ascii_lowercase(),
                    });
                }
                _ => return Err(odd()),
            }
        }
        Ok(None)
    }

    /// The repository's hash function, or `None` if the push changes no ref.
    pub fn format(&self) -> Option<Format> {
        Format::of(&self.updates.first()?.new)
    }

    fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|given| given == capability)
    }

    /// Refuses what no chat may push. The error completes "not for …".
    pub fn check(&self) -> Result<(), String> {
        // With one of these, Gitea makes a repository public.
        if self
            .capabilities
            .iter()
            .any(|given| given.contains("push-options"))
        {
            return Err("push options".into());
        }
        self.updates
            .iter()
            .try_for_each(|update| match update.name.strip_prefix("refs/heads/") {
                _ if update.is_deletion() => Err(format!("deleting {}", quoted(&update.name))),
                Some(branch) if is_chat_branch(branch) => Ok(()),
                _ => Err(format!("pushing to {}", quoted(&update.name))),
            })
    }

    /// A server's answer that rejects every ref, for git to show with the reason. Of a 403 it shows only the number.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        let lines = self
            .updates
            .iter()
            .map(|update| format!("ng {} dormouse: {reason}\n", update.name));
        let lines = ["unpack ok\n".to_owned()]
            .into_iter()
            .chain(lines)
            .map(|line| packet(line.as_bytes()));
        let mut report: Vec<u8> = lines.flatten().chain(*b"0000").collect();
        if self.has("side-band-64k") {
            report = report
                .chunks(32 * 1024)
                .flat_map(|part| packet(&[&[1], part].concat()))
                .chain(*b"0000")
                .collect();
        }
        (self.has("report-status") || self.has("report-status-v2")).then_some(report)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn list(refs: &[(String, bool)]) -> Vec<u8> {
        let line = |(index, (name, is_deleted)): (usize, &(String, bool))| {
            let new = if *is_deleted { "0" } else { "b" }.repeat(40);
            packet(
                format!(
                    "{} {new} {name}{}",
                    "a".repeat(40),
                    if index == 0 { "\0 report-status" } else { "" }
                )
                .as_bytes(),
            )
        };
        refs.iter()
            .enumerate()
            .flat_map(line)
            .chain(*b"0000")
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_list_is_read_only_once_it_is_whole_and_passes_only_if_every_ref_does(
            refs in prop::collection::vec(("refs/(heads|tags)/(dormouse/|dormouse|)(a|a/b|\\.\\./main)", prop::bool::weighted(0.1)), 1..4),
        ) {
            let bytes = list(&refs);
            for cut in 0..bytes.len() {
                prop_assert_eq!(Push::read(&bytes[..cut]), Ok(None));
            }
            let push = Push::read(&[&bytes[..], b"PACK"].concat()).unwrap().unwrap();
            let fine = refs.iter().all(|(name, is_deleted)| !is_deleted && name.starts_with("refs/heads/dormouse/a"));
            let read: Vec<_> = push.updates.iter().map(|update| (update.name.clone(), update.is_deletion())).collect();
            prop_assert_eq!((read, push.length, push.check().is_ok()), (refs, bytes.len(), fine));
        }

        #[test]
        fn a_damaged_list_never_names_another_branch_and_passes(at in 0..120usize, byte: u8) {
            let mut bytes = list(&[("refs/heads/dormouse/a".into(), false)]);
            bytes[at] = byte;
            if let Ok(Some(push)) = Push::read(&bytes) && push.check().is_ok() {
                prop_assert!(push.updates.iter().all(|update| update.name.starts_with("refs/heads/dormouse/")));
            }
        }
    }
}
