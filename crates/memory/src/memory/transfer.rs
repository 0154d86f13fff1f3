//! Git's smart HTTP protocol. Git itself serves a fetch. A push is parsed here, and the repository
//! checks and merges it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::OwnedSemaphorePermit;

use super::Memory;
use crate::error::{Error, Result};
use crate::git::{Git, is_object_id};
use crate::repository::{MAIN, PushError, RefUpdate};
use crate::text;

const PUSH_TIMEOUT: Duration = Duration::from_secs(1200);
const PUSH_CAPABILITIES: &str = "report-status delete-refs side-band-64k ofs-delta";
/// The most that the commands before a push's pack may take, in bytes.
const MAX_COMMANDS: u64 = 64 << 10;
const MAX_UPDATES: usize = 100;
const MAX_REF_NAME: usize = 299;
const MAX_CONFLICT_WARNINGS: usize = 20;

/// The packet that ends a list of packets.
const FLUSH: &[u8] = b"0000";
/// A packet starts with its length, in this many hex digits.
const LENGTH_DIGITS: usize = 4;
const MAX_BAND_DATA: usize = 60_000;
/// The side bands for a push's result, and for messages to its user.
const RESULT_BAND: u8 = 1;
const MESSAGE_BAND: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Fetch,
    Push,
}

impl Service {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Fetch, Self::Push]
            .into_iter()
            .find(|service| service.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fetch => "git-upload-pack",
            Self::Push => "git-receive-pack",
        }
    }
}

/// The paths that conflicted in a push, or why it was not merged.
type PushOutcome = Result<Vec<String>, PushError>;

impl Memory {
    /// The answer to `GET info/refs`.
    pub async fn advertise(&self, service: Service) -> Result<Vec<u8>> {
        let _slot = self.fetch_slots.acquire().await;
        let mut answer = packet(format!("# service={}\n", service.name()));
        answer.extend(FLUSH);
        match service {
            Service::Fetch => {
                let git = self.upload_pack(&["--advertise-refs"]);
                answer.extend(git.bytes().await?);
            }
            Service::Push => {
                let head = self.head();
                answer.extend(packet(format!("{head} {MAIN}\0{PUSH_CAPABILITIES}\n")));
                answer.extend(FLUSH);
            }
        }
        Ok(answer)
    }

    /// Answers a fetch. The answer is written to a file first, so that a client which does not read
    /// it holds no process. Keep the permit for as long as the file.
    pub async fn fetch(&self, request: Vec<u8>) -> Result<(tokio::fs::File, OwnedSemaphorePermit)> {
        let spool_slot = self.spool_slots.clone().acquire_owned().await;
        let spool_slot = spool_slot.map_err(anyhow::Error::from)?;
        let _fetch_slot = self.fetch_slots.acquire().await;

        let mut answer = self.repository.temporary_file()?;
        let git = self.upload_pack(&[]).input(request);
        // Git tells the client of a failure in the answer itself.
        git.stdout(answer.try_clone()?).output().await?;
        answer.rewind()?;
        Ok((answer.into(), spool_slot))
    }

    fn upload_pack(&self, options: &[&str]) -> Git {
        let path = self.repository.path.to_string_lossy();
        let git = self.repository.git(&["upload-pack", "--stateless-rpc"]);
        git.args(options).args(&[&*path])
    }

    /// Answers a push. A refusal is an answer too, and has its reason. What is accepted is durable
    /// when this returns.
    pub async fn push(&self, request: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
        let _slot = self.spool_slots.acquire().await;
        let repository = &self.repository;
        let mut body = repository.temporary_file()?;
        let limit = repository.max_size.saturating_sub(repository.size()) + MAX_COMMANDS;
        let spooling = spool(request, body.try_clone()?, limit);
        let spooled = tokio::time::timeout(PUSH_TIMEOUT, spooling).await;
        let bytes = spooled.map_err(io::Error::from)??;

        let commands = Commands::read(&mut body)?;
        let outcome = match commands.updates.as_slice() {
            // Before a large push, git tries an empty one.
            [] => return Ok(Vec::new()),
            [update] => self.receive(update, body, bytes).await,
            _ => Err(PushError::SeveralRefs),
        };
        self.log_push(&outcome, bytes);
        Ok(commands.answer(&outcome))
    }

    async fn receive(&self, update: &RefUpdate, pack: File, bytes: u64) -> PushOutcome {
        let _reservation = self.reserve(bytes).await?;
        self.repository.receive(update, pack).await
    }

    fn log_push(&self, outcome: &PushOutcome, bytes: u64) {
        let memory = &self.id;
        let user = &self.owner;
        match outcome {
            Ok(conflicts) => {
                let conflicts = conflicts.len();
                tracing::info!(%memory, %user, bytes, conflicts, "push merged");
            }
            Err(error) => {
                let reason = error.label();
                tracing::info!(%memory, %user, bytes, %reason, "push refused");
            }
        }
    }
}

/// Copies up to `limit` bytes of a request into `file`, and returns how many.
async fn spool(request: impl AsyncRead + Unpin, file: File, limit: u64) -> io::Result<u64> {
    let mut file = tokio::fs::File::from_std(file);
    let mut request = request.take(limit);
    let bytes = tokio::io::copy(&mut request, &mut file).await?;

    // A client that is still sending would not see why it is refused.
    request.set_limit(u64::MAX);
    tokio::io::copy(&mut request, &mut tokio::io::sink()).await?;
    Ok(bytes)
}

/// Frames data as one of git's `pkt-line`s.
fn packet(data: impl AsRef<[u8]>) -> Vec<u8> {
    let data = data.as_ref();
    let mut packet = format!("{:04x}", LENGTH_DIGITS + data.len()).into_bytes();
    packet.extend_from_slice(data);
    packet
}

fn side_band_packet(band: u8, data: &[u8]) -> Vec<u8> {
    let mut payload = vec![band];
    payload.extend_from_slice(data);
    packet(payload)
}

/// The part of a push that comes before its pack.
struct Commands {
    updates: Vec<RefUpdate>,
    /// Whether the client takes messages beside the result.
    has_side_bands: bool,
    pack_offset: usize,
}

impl Commands {
    /// Reads the commands of a push, and leaves `body` at the start of the pack.
    fn read(body: &mut File) -> Result<Self> {
        let mut start = Vec::new();
        body.rewind()?;
        Read::take(&*body, MAX_COMMANDS).read_to_end(&mut start)?;
        let Some(commands) = Self::parse(&start) else {
            return Err(Error::Invalid("that is not a git push".into()));
        };
        body.seek(SeekFrom::Start(commands.pack_offset as u64))?;
        Ok(commands)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut updates = Vec::new();
        let mut has_side_bands = false;
        let mut offset = 0;
        loop {
            let data_start = offset + LENGTH_DIGITS;
            let digits = str::from_utf8(bytes.get(offset..data_start)?).ok()?;
            let length = usize::from_str_radix(digits, 16).ok()?;
            if length == 0 {
                return Some(Self {
                    updates,
                    has_side_bands,
                    pack_offset: data_start,
                });
            }
            let line = str::from_utf8(bytes.get(data_start..offset + length)?).ok()?;
            offset += length;

            let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            has_side_bands |= capabilities.contains("side-band-64k");
            let words: Vec<&str> = command.trim_end().split(' ').collect();
            match words[..] {
                ["shallow", _] => {}
                [old, new, name] if updates.len() < MAX_UPDATES => {
                    updates.push(parse_update(old, new, name)?);
                }
                _ => return None,
            }
        }
    }

    fn answer(&self, outcome: &PushOutcome) -> Vec<u8> {
        let report = self.status_report(outcome);
        if !self.has_side_bands {
            return report;
        }

        let mut answer = Vec::new();
        let conflicts = outcome.as_deref().unwrap_or_default();
        for path in conflicts.iter().take(MAX_CONFLICT_WARNINGS) {
            let warning = format!(
                "conflict in {}: both sides are kept; run `git pull`, settle it and commit\n",
                text::printable(path)
            );
            answer.extend(side_band_packet(MESSAGE_BAND, warning.as_bytes()));
        }
        for part in report.chunks(MAX_BAND_DATA) {
            answer.extend(side_band_packet(RESULT_BAND, part));
        }
        answer.extend(FLUSH);
        answer
    }

    fn status_report(&self, outcome: &PushOutcome) -> Vec<u8> {
        let mut report = packet("unpack ok\n");
        for RefUpdate { name, .. } in &self.updates {
            let status = match outcome {
                Ok(_) => format!("ok {name}\n"),
                Err(error) => format!("ng {name} {}\n", text::printable(error.to_string())),
            };
            report.extend(packet(status));
        }
        report.extend(FLUSH);
        report
    }
}

fn parse_update(old: &str, new: &str, name: &str) -> Option<RefUpdate> {
    if !is_object_id(old) || !is_object_id(new) || name.len() > MAX_REF_NAME {
        return None;
    }
    Some(RefUpdate {
        old: old.to_owned(),
        new: new.to_owned(),
        name: name.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample_push() -> Vec<u8> {
        let old = "0".repeat(40);
        let new = "a".repeat(40);
        let mut push = packet(format!("{old} {new} {MAIN}\0 side-band-64k"));
        push.extend(b"0000PACK");
        push
    }

    #[test]
    fn a_push_is_read_up_to_its_pack() {
        let push = sample_push();
        let commands = Commands::parse(&push).unwrap();
        assert_eq!(commands.updates.len(), 1);
        assert!(commands.has_side_bands);
        assert_eq!(commands.pack_offset, push.len() - "PACK".len());
    }

    proptest! {
        #![proptest_config(crate::repeatable_cases())]

        #[test]
        fn a_damaged_push_is_refused_or_names_only_commits(
            position in 0usize..130,
            byte: u8,
            length in 0usize..140,
        ) {
            let mut push = sample_push();
            if let Some(damaged) = push.get_mut(position) {
                *damaged = byte;
            }
            push.truncate(length);

            if let Some(commands) = Commands::parse(&push) {
                for update in commands.updates {
                    prop_assert!(is_object_id(&update.old) && is_object_id(&update.new));
                }
            }
        }
    }
}
