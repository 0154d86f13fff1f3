//! A process's output, kept by offset until the host has it. This module does no I/O.

use std::collections::VecDeque;

use dormouse_link::message::{Channel, Exit, Mode, Output};

const MAX_CHUNK: usize = 60 * 1024;

pub struct Log {
    pub mode: Mode,
    bytes: VecDeque<u8>,
    /// The runs that `bytes` consists of, oldest first.
    runs: VecDeque<Run>,
    /// The offset of the first of `bytes`.
    start: u64,
    /// The offset before which output may be dropped. It is never below `start`.
    acknowledged: u64,
    /// How many streams are attached.
    pub readers: usize,
    pub exit: Option<Exit>,
}

/// Consecutive bytes of one channel. They go on up to the start of the next run.
struct Run {
    start: u64,
    channel: Channel,
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

impl Log {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            bytes: VecDeque::new(),
            runs: VecDeque::new(),
            start: 0,
            acknowledged: 0,
            readers: 0,
            exit: None,
        }
    }

    /// The offset after the last byte, which is how much output there has been.
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_all_acknowledged(&self) -> bool {
        self.acknowledged == self.end()
    }

    fn may_drop_unread(&self) -> bool {
        self.mode == Mode::Detached && self.readers == 0
    }

    /// While this is false the process's pipes are left unread, which blocks it.
    pub fn has_room(&self) -> bool {
        self.may_drop_unread() || index(self.end() - self.acknowledged) < self.mode.buffer()
    }

    pub fn push(&mut self, channel: Channel, bytes: &[u8]) {
        if self.runs.back().is_none_or(|run| run.channel != channel) {
            let start = self.end();
            self.runs.push_back(Run { start, channel });
        }
        self.make_room_for(bytes.len());
        // Doubling would waste most of a buffer that is only just over its size.
        if self.bytes.len() + bytes.len() > self.mode.buffer() {
            self.bytes.reserve_exact(bytes.len());
        }
        self.bytes.extend(bytes);
    }

    /// Drops as little as it can. Acknowledged output stays until its room is needed, for whoever
    /// attaches later.
    fn make_room_for(&mut self, length: usize) {
        let excess = (self.bytes.len() + length).saturating_sub(self.mode.buffer());
        let droppable = if self.may_drop_unread() {
            self.bytes.len()
        } else {
            index(self.acknowledged - self.start)
        };
        let dropped = excess.min(droppable);
        self.bytes.drain(..dropped);
        self.start += dropped as u64;
        self.acknowledged = self.acknowledged.max(self.start);

        while self
            .runs
            .get(1)
            .is_some_and(|next| next.start <= self.start)
        {
            self.runs.pop_front();
        }
    }

    pub fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = offset.clamp(self.acknowledged, self.end());
    }

    /// The output that follows `offset`, which is advanced past it. `None` means that there is none
    /// yet.
    pub fn read(&self, offset: &mut u64) -> Option<Output> {
        if *offset < self.start {
            let missed = self.start - *offset;
            *offset = self.start;
            return Some(Output::Gap(missed));
        }
        if *offset >= self.end() {
            return self.exit.clone().map(Output::End);
        }

        let next_run = self.runs.partition_point(|run| run.start <= *offset);
        let channel = self.runs[next_run - 1].channel;
        let run_end = self.runs.get(next_run).map_or(self.end(), |run| run.start);

        let available = self.contiguous_from(*offset);
        let length = available.len().min(index(run_end - *offset)).min(MAX_CHUNK);
        *offset += length as u64;
        let bytes = available[..length].to_vec().into();
        Some(Output::Data { channel, bytes })
    }

    /// The bytes from `offset` up to the end, or to where the ring buffer wraps.
    fn contiguous_from(&self, offset: u64) -> &[u8] {
        let (front, back) = self.bytes.as_slices();
        let at = index(offset - self.start);
        if at < front.len() {
            &front[at..]
        } else {
            &back[at - front.len()..]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const MAX_WRITE: usize = 65_536;

    /// The channel that the test writes this byte to.
    fn channel_of(byte: u8) -> Channel {
        if byte.is_multiple_of(3) {
            Channel::Stderr
        } else {
            Channel::Stdout
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        /// The reader keeps losing its place and going back to what it last acknowledged.
        #[test]
        fn an_attached_process_loses_nothing(
            steps in prop::collection::vec((0..6u8, 1..MAX_WRITE), 300),
        ) {
            let mut log = Log::new(Mode::Attached);
            let mut written = Vec::new();
            let mut seen = 0;
            let mut acknowledged = 0;
            for (byte, (step, size)) in (0..=u8::MAX).cycle().zip(steps) {
                match step {
                    0..=2 if log.has_room() => {
                        log.push(channel_of(byte), &vec![byte; size]);
                        written.resize(written.len() + size, byte);
                    }
                    3 => seen = acknowledged,
                    _ => {
                        let from = index(seen);
                        match log.read(&mut seen) {
                            Some(Output::Data { channel, bytes }) => {
                                prop_assert!(bytes[..] == written[from..index(seen)]);
                                prop_assert!(bytes.iter().all(|&byte| channel_of(byte) == channel));
                            }
                            other => prop_assert_eq!((other, from), (None, written.len())),
                        }
                        if size % 2 == 0 {
                            acknowledged = seen;
                            log.acknowledge(seen);
                        }
                    }
                }
                prop_assert!(log.held_bytes() < Mode::Attached.buffer() + MAX_WRITE);
            }
        }
    }

    /// The log of a detached process that has written 6 KiB more than it holds.
    fn overflowed_log() -> Log {
        let mut log = Log::new(Mode::Detached);
        for _ in 0..1030 {
            assert!(log.has_room());
            log.push(Channel::Stdout, &[0; 1024]);
        }
        log
    }

    #[test]
    fn the_dropped_output_of_a_detached_process_shows_as_a_gap() {
        assert_eq!(overflowed_log().read(&mut 0), Some(Output::Gap(6 * 1024)));
    }

    #[test]
    fn a_detached_process_waits_for_a_reader_that_is_attached() {
        let mut log = overflowed_log();
        log.readers = 1;
        assert!(!log.has_room());
    }
}
