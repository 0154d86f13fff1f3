//! Who has a lease on one profile, and who waits. Pure.
//!
//! Seats are given in the order of arrival. Only one who waits to write is ever passed, and only while another writes.

use dormouse_api::browser::LeaseMode;

pub const SEATS: usize = 5;

#[derive(Default)]
pub struct Seats {
    /// Each with whether it may write.
    seated: Vec<(u64, bool)>,
    waiting: Vec<(u64, LeaseMode)>,
    tickets: u64,
}

impl Seats {
    pub fn join(&mut self, mode: LeaseMode) -> u64 {
        self.tickets += 1;
        self.waiting.push((self.tickets, mode));
        self.seat();
        self.tickets
    }

    pub fn leave(&mut self, ticket: u64) {
        self.seated.retain(|seated| seated.0 != ticket);
        self.waiting.retain(|waiting| waiting.0 != ticket);
        self.seat();
    }

    /// `None` while it waits.
    pub fn may_write(&self, ticket: u64) -> Option<bool> {
        self.seated
            .iter()
            .find(|seated| seated.0 == ticket)
            .map(|seated| seated.1)
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    fn seat(&mut self) {
        let Self {
            seated, waiting, ..
        } = self;
        waiting.retain(|&(ticket, mode)| {
            let has_writer = seated.iter().any(|seated| seated.1);
            let fits = seated.len() < SEATS && !(has_writer && mode == LeaseMode::Write);
            seated.extend(fits.then_some((ticket, !has_writer && mode != LeaseMode::Read)));
            !fits
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn five_sit_one_writes_and_nobody_is_passed_unfairly(steps in prop::collection::vec((0..5usize, 0..40usize), 0..120)) {
            let (mut seats, mut all) = (Seats::default(), Vec::new());
            for (what, which) in steps {
                match [LeaseMode::Any, LeaseMode::Read, LeaseMode::Write].get(what) {
                    Some(&mode) => all.push((seats.join(mode), mode)),
                    None if all.is_empty() => {}
                    None => seats.leave(all.remove(which % all.len()).0),
                }
                let seated: Vec<_> = all.iter().filter_map(|&(ticket, mode)| Some((ticket, mode, seats.may_write(ticket)?))).collect();
                let writers: Vec<_> = seated.iter().filter(|one| one.2).collect();
                prop_assert!(seated.len() <= SEATS && writers.len() <= 1);
                prop_assert!(seated.iter().all(|&(_, mode, writes)| mode == LeaseMode::Any || writes == (mode == LeaseMode::Write)));
                for &(ticket, mode) in all.iter().filter(|one| seats.may_write(one.0).is_none()) {
                    prop_assert!(seated.len() == SEATS || (mode == LeaseMode::Write && writers.len() == 1));
                    prop_assert!(seated.iter().all(|one| one.0 < ticket || (mode == LeaseMode::Write && !one.2)));
                }
            }
        }
    }
}
