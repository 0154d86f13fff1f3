//! Decides who holds a lease on one profile, and who waits. No I/O.
//!
//! Requests are admitted in the order of their arrival. A request is overtaken only if it insists
//! on writing, and only while another lease writes.

use dormouse_api::browser::LeaseMode;

/// How many leases one profile may have at a time. At most one of them writes.
pub const MAX_LEASES: usize = 5;

/// Whether a lease saves its changes to the profile.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Reader,
    Writer,
}

struct Holder {
    ticket: u64,
    role: Role,
}

struct Waiter {
    ticket: u64,
    mode: LeaseMode,
}

#[derive(Default)]
pub struct Queue {
    holders: Vec<Holder>,
    waiters: Vec<Waiter>,
    last_ticket: u64,
}

impl Queue {
    /// Adds a request, and returns its ticket.
    pub fn join(&mut self, mode: LeaseMode) -> u64 {
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.waiters.push(Waiter { ticket, mode });
        self.admit_waiters();
        ticket
    }

    /// Removes a request, whether it has been admitted or still waits.
    pub fn leave(&mut self, ticket: u64) {
        self.holders.retain(|holder| holder.ticket != ticket);
        self.waiters.retain(|waiter| waiter.ticket != ticket);
        self.admit_waiters();
    }

    /// The role in which a request has been admitted, or `None` while it waits.
    pub fn role_of(&self, ticket: u64) -> Option<Role> {
        let holder = self.holders.iter().find(|holder| holder.ticket == ticket)?;
        Some(holder.role)
    }

    pub fn waiting(&self) -> usize {
        self.waiters.len()
    }

    fn admit_waiters(&mut self) {
        let mut index = 0;
        while let Some(&Waiter { ticket, mode }) = self.waiters.get(index) {
            match self.free_role(mode) {
                Some(role) => {
                    self.waiters.remove(index);
                    self.holders.push(Holder { ticket, role });
                }
                None => index += 1,
            }
        }
    }

    /// The role that a request would get now, or `None` if it has to wait.
    fn free_role(&self, mode: LeaseMode) -> Option<Role> {
        if self.holders.len() >= MAX_LEASES {
            return None;
        }
        let has_writer = self
            .holders
            .iter()
            .any(|holder| holder.role == Role::Writer);
        match mode {
            LeaseMode::Read => Some(Role::Reader),
            LeaseMode::Any if has_writer => Some(Role::Reader),
            LeaseMode::Write if has_writer => None,
            LeaseMode::Any | LeaseMode::Write => Some(Role::Writer),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MODES: [LeaseMode; 3] = [LeaseMode::Any, LeaseMode::Read, LeaseMode::Write];

    #[derive(Clone, Copy)]
    struct Request {
        ticket: u64,
        mode: LeaseMode,
        role: Option<Role>,
    }

    /// Each move is a kind and an index. The kinds below 3 join, and the others leave.
    fn moves() -> impl Strategy<Value = Vec<(usize, usize)>> {
        prop::collection::vec((0..5usize, 0..40usize), 0..120)
    }

    /// Plays the moves, and calls `check` with all open requests after each one.
    fn play(moves: &[(usize, usize)], check: fn(&[Request])) {
        let mut queue = Queue::default();
        let mut requests = Vec::new();
        for &(kind, index) in moves {
            if let Some(&mode) = MODES.get(kind) {
                let ticket = queue.join(mode);
                requests.push(Request {
                    ticket,
                    mode,
                    role: None,
                });
            } else if !requests.is_empty() {
                let leaving = requests.remove(index % requests.len());
                queue.leave(leaving.ticket);
            }
            for request in &mut requests {
                request.role = queue.role_of(request.ticket);
            }
            check(&requests);
        }
    }

    fn holders(requests: &[Request]) -> impl Iterator<Item = &Request> {
        requests.iter().filter(|request| request.role.is_some())
    }

    fn waiters(requests: &[Request]) -> impl Iterator<Item = &Request> {
        requests.iter().filter(|request| request.role.is_none())
    }

    fn is_writer(request: &&Request) -> bool {
        request.role == Some(Role::Writer)
    }

    fn check_limits(requests: &[Request]) {
        assert!(holders(requests).count() <= MAX_LEASES);
        assert!(holders(requests).filter(is_writer).count() <= 1);
    }

    fn check_roles(requests: &[Request]) {
        for holder in holders(requests) {
            match holder.mode {
                LeaseMode::Read => assert_eq!(holder.role, Some(Role::Reader)),
                LeaseMode::Write => assert_eq!(holder.role, Some(Role::Writer)),
                LeaseMode::Any => {}
            }
        }
    }

    fn check_waits(requests: &[Request]) {
        let is_full = holders(requests).count() == MAX_LEASES;
        let has_writer = holders(requests).any(|holder| is_writer(&holder));
        for waiter in waiters(requests) {
            assert!(is_full || (waiter.mode == LeaseMode::Write && has_writer));
        }
    }

    fn check_order(requests: &[Request]) {
        for waiter in waiters(requests) {
            for later in holders(requests).filter(|holder| holder.ticket > waiter.ticket) {
                assert_eq!(waiter.mode, LeaseMode::Write);
                assert_eq!(later.role, Some(Role::Reader));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_profile_has_at_most_five_leases_with_one_writer(moves in moves()) {
            play(&moves, check_limits);
        }

        #[test]
        fn a_lease_gets_the_role_that_it_insists_on(moves in moves()) {
            play(&moves, check_roles);
        }

        #[test]
        fn nobody_waits_without_need(moves in moves()) {
            play(&moves, check_waits);
        }

        #[test]
        fn only_a_reader_overtakes_a_waiting_writer(moves in moves()) {
            play(&moves, check_order);
        }
    }
}
