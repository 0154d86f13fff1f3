//! A process's output, kept by offset until the host has it. No I/O.

use std::collections::VecDeque;

use dormouse_link::message::{Channel, Exit, Mode, Output};

const MAX_CHUNK: usize = 60 * 1024;

pub struct Log {
    pub mode: Mode,
    bytes: VecDeque<u8>,
    /// Where each run of one channel starts.
    runs: VecDeque<(u64, Channel)>,
    start: u64,
    acknowledged: u64,
    pub readers: usize,
    pub exit: Option<Exit>,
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

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn held(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_received(&self) -> bool {
        self.acknowledged == self.end()
    }

    fn may_drop(&self) -> bool {
        self.mode == Mode::Detached && self.readers == 0
    }

    /// While this is false the process's pipes are left unread, which blocks it.
    pub fn has_room(&self) -> bool {
        self.may_drop() || index(self.end() - self.acknowledged) < self.mode.buffer()
    }

    /// Acknowledged output stays until its room is needed, for whoever attaches later.
    pub fn push(&mut self, channel: Channel, bytes: &[u8]) {
        if self.runs.back().is_none_or(|&(_, last)| last != channel) {
            self.runs.push_back((self.end(), channel));
        }
        let excess = (self.bytes.len() + bytes.len()).saturating_sub(self.mode.buffer());
        let spare = if self.may_drop() {
            self.bytes.len()
        } else {
            index(self.acknowledged - self.start)
        };
        self.start += self.bytes.drain(..excess.min(spare)).len() as u64;
        self.acknowledged = self.acknowledged.max(self.start);
        while self
            .runs
            .get(1)
            .is_some_and(|&(from, _)| from <= self.start)
        {
            self.runs.pop_front();
        }
        // Doubling would waste most of a buffer that is only just over its size.
        if self.bytes.len() + bytes.len() > self.mode.buffer() {
            self.bytes.reserve_exact(bytes.len());
        }
        self.bytes.extend(bytes);
    }

    pub fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = offset.clamp(self.acknowledged, self.end());
    }

    /// What follows `offset`, which it advances. `None` means nothing yet.
    pub fn read(&self, offset: &mut u64) -> Option<Output> {
        if *offset < self.start {
            return Some(Output::Gap(
                self.start - std::mem::replace(offset, self.start),
            ));
        }
        if *offset >= self.end() {
            return self.exit.clone().map(Output::End);
        }
        let next = self.runs.partition_point(|&(from, _)| from <= *offset);
        let until = self.runs.get(next).map_or(self.end(), |&(from, _)| from);
        let (front, back) = self.bytes.as_slices();
        let at = index(*offset - self.start);
        let bytes = if at < front.len() {
            &front[at..]
        } else {
            &back[at - front.len()..]
        };
        let bytes = &bytes[..bytes.len().min(index(until - *offset)).min(MAX_CHUNK)];
        *offset += bytes.len() as u64;
        Some(Output::Data {
            channel: self.runs[next - 1].1,
            bytes: bytes.to_vec().into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The reader keeps losing its place and going back to what it last acknowledged.
        #[test]
        fn an_attached_process_loses_nothing(steps in prop::collection::vec((0..6u8, 1..65_536usize), 300)) {
            let mut log = Log::new(Mode::Attached);
            let (mut written, mut seen, mut acknowledged) = (Vec::new(), 0, 0);
            for (number, (step, size)) in (0..=u8::MAX).cycle().zip(steps) {
                match step {
                    0..=2 if log.has_room() => {
                        let channel = if number % 3 == 0 { Channel::Stderr } else { Channel::Stdout };
                        log.push(channel, &vec![number; size]);
                        written.resize(written.len() + size, number);
                    }
                    3 => seen = acknowledged,
                    _ => {
                        let from = index(seen);
                        match log.read(&mut seen) {
                            Some(Output::Data { channel, bytes }) => {
                                prop_assert!(bytes[..] == written[from..index(seen)]);
                                prop_assert!(bytes.iter().all(|byte| (byte % 3 == 0) == (channel == Channel::Stderr)));
                            }
                            other => prop_assert_eq!((other, from), (None, written.len())),
                        }
                        if size % 2 == 0 {
                            acknowledged = seen;
                            log.acknowledge(seen);
                        }
                    }
                }
                prop_assert!(log.held() < Mode::Attached.buffer() + 65_536);
            }
        }
    }

    #[test]
    fn a_detached_process_drops_its_oldest_output_and_marks_the_gap() {
        let mut log = Log::new(Mode::Detached);
        for _ in 0..1030 {
            assert!(log.has_room());
            log.push(Channel::Stdout, &[0; 1024]);
        }
        assert_eq!(log.read(&mut 0), Some(Output::Gap(6 * 1024)));
        log.readers = 1;
        assert!(!log.has_room(), "a reader gets all that follows");
    }
}
