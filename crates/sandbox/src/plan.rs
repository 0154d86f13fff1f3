//! Decides what a sandbox's task does next.
//!
//! Invariant: the decision is a pure function of the situation and the request, with no I/O and
//! no clock.

/// What a sandbox's task is asked for, by a caller or by one of its own timers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    /// A caller needs the guest.
    Use,
    Sleep {
        /// Whether to sleep even if there is work in progress.
        force: bool,
        /// Whether to keep only the disk.
        cold: bool,
    },
    /// The sandbox's idle time has passed.
    Idle,
    /// The host is short of RAM, or the owner's quota is.
    MakeRoom,
    /// The sandbox has been asleep for as long as RAM is kept.
    Expire,
    /// A fork or a named snapshot needs a copy.
    Copy,
    /// This changes nothing, and is answered once the steps before it are done.
    Wait,
    /// A backup wants to read the disk. A running sandbox has been copied by the time that this
    /// is planned.
    Lend,
    /// The owner needs the room of the files that the guest has deleted.
    Trim,
    /// The server is stopping.
    Shutdown,
    Delete,
}

/// Where the guest's RAM is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ram {
    Running,
    Saved,
    None,
}

#[derive(Debug, Clone, Copy)]
pub struct Situation {
    pub ram: Ram,
    /// Whether there is work in progress, even after any wait that the request allows.
    pub busy: bool,
    /// Whether a hold keeps the sandbox from falling asleep by itself.
    pub held: bool,
    pub throwaway: bool,
    pub shutting_down: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Nothing,
    /// The guest is restored from saved RAM if there is any, and is booted otherwise.
    Wake,
    /// RAM is saved and the VMM ends.
    Save {
        /// Whether the commands that someone waits for are ended first.
        cut_short: bool,
    },
    /// The workload ends, the guest flushes its disk and the VMM ends.
    Halt,
    /// The saved RAM is deleted.
    DropRam,
    /// The guest is frozen, copied and thawed.
    CopyRunning,
    /// The files of a sandbox that has no machine are copied.
    CopyFiles,
    /// The disks of a sandbox that has no machine are linked.
    LinkFiles,
    /// The disk's free blocks go back to the host.
    Trim,
    Destroy,
    RefuseBusy,
    RefuseShuttingDown,
}

pub fn plan(now: Situation, request: Request) -> Step {
    let save = Step::Save { cut_short: false };
    match (request, now.ram) {
        (Request::Delete, _) => Step::Destroy,
        (Request::Wait, _) => Step::Nothing,

        (Request::Use | Request::Copy, _) if now.shutting_down => Step::RefuseShuttingDown,
        (Request::Use, Ram::Running) => Step::Nothing,
        (Request::Use, _) => Step::Wake,
        (Request::Copy, Ram::Running) => Step::CopyRunning,
        (Request::Copy, _) => Step::CopyFiles,

        (Request::Lend, Ram::Running) => Step::Nothing,
        (Request::Lend, _) => Step::LinkFiles,

        (Request::Trim, Ram::Running) => Step::Trim,
        (Request::Trim, _) => Step::Nothing,

        (Request::Idle | Request::MakeRoom, Ram::Running) if now.busy || now.held => {
            Step::RefuseBusy
        }
        (Request::Idle, Ram::Running) if now.throwaway => Step::Destroy,
        (Request::Idle | Request::MakeRoom, Ram::Running) => save,
        (Request::Idle | Request::MakeRoom, _) => Step::Nothing,

        (Request::Sleep { force: false, .. }, Ram::Running) if now.busy => Step::RefuseBusy,
        (Request::Sleep { cold: true, .. }, Ram::Running) => Step::Halt,
        (Request::Sleep { cold: true, .. }, Ram::Saved) => Step::DropRam,
        (Request::Sleep { .. }, Ram::Running) => Step::Save {
            cut_short: now.busy,
        },
        (Request::Sleep { .. }, _) => Step::Nothing,

        (Request::Expire, Ram::Saved) if now.throwaway => Step::Destroy,
        (Request::Expire, Ram::Saved) => Step::DropRam,
        (Request::Expire, _) => Step::Nothing,

        (Request::Shutdown, _) if now.throwaway => Step::Destroy,
        (Request::Shutdown, Ram::Running) => save,
        (Request::Shutdown, _) => Step::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Request::*;
    use super::*;

    /// A sandbox as its user knows it: a count of writes, kept on the disk and in RAM.
    #[derive(Debug, Default)]
    struct Model {
        /// The count that the user expects to find in RAM.
        expected: u32,
        disk: u32,
        /// The count in the RAM of the running machine, if there is one.
        running: Option<u32>,
        image: Option<SavedImage>,
    }

    #[derive(Debug, Clone, Copy)]
    struct SavedImage {
        ram: u32,
        /// The state of the disk that the image belongs to.
        disk: u32,
    }

    impl Model {
        fn ram(&self) -> Ram {
            match (self.running, self.image) {
                (Some(_), Some(_)) => panic!("a machine runs beside a published image"),
                (Some(_), None) => Ram::Running,
                (None, Some(_)) => Ram::Saved,
                (None, None) => Ram::None,
            }
        }

        /// Checks that `step` is allowed, and does it.
        fn apply(&mut self, step: Step, request: Request, now: Situation) {
            let is_forced = matches!(request, Sleep { force: true, .. });
            match step {
                Step::Wake => {
                    assert!(self.running.is_none() && !now.shutting_down);
                    let mut ram = 0;
                    if let Some(image) = self.image.take() {
                        assert_eq!(image.disk, self.disk);
                        ram = image.ram;
                    }
                    self.running = Some(ram);
                }
                Step::Save { cut_short } => {
                    assert!(!now.busy || is_forced || request == Shutdown);
                    assert!(!cut_short || is_forced);
                    assert!(!now.held || !matches!(request, Idle | MakeRoom));
                    self.image = Some(SavedImage {
                        ram: self.running.take().unwrap(),
                        disk: self.disk,
                    });
                }
                Step::Halt | Step::DropRam => {
                    assert!(matches!(request, Sleep { cold: true, .. } | Expire));
                    assert!(!now.busy || is_forced);
                    if step == Step::Halt {
                        assert!(self.running.take().is_some());
                    } else {
                        assert!(self.image.take().is_some());
                    }
                    self.expected = 0;
                }
                Step::CopyRunning | Step::Trim => assert!(self.running.is_some()),
                Step::CopyFiles | Step::LinkFiles => assert!(self.running.is_none()),
                Step::Destroy => {
                    let is_thrown_away = now.throwaway && (request == Shutdown || !now.busy);
                    assert!(request == Delete || is_thrown_away);
                    assert_ne!(request, MakeRoom);
                }
                Step::RefuseBusy => assert!(now.busy || now.held),
                Step::RefuseShuttingDown => assert!(now.shutting_down),
                Step::Nothing => assert_ne!(request, Delete),
            }
        }

        /// Checks that a request which was not refused has had its effect. A use also writes.
        fn check_effect(&mut self, request: Request) {
            match request {
                Use => {
                    assert_eq!(self.running, Some(self.expected));
                    self.expected += 1;
                    self.disk += 1;
                    self.running = Some(self.expected);
                }
                Sleep { cold: true, .. } => assert_eq!(self.ram(), Ram::None),
                Sleep { .. } | Shutdown => assert!(self.running.is_none()),
                _ => {}
            }
        }
    }

    fn any_request() -> impl Strategy<Value = Request> {
        prop_oneof![
            8 => Just(Use),
            8 => any::<(bool, bool)>().prop_map(|(force, cold)| Sleep { force, cold }),
            12 => prop::sample::select(vec![Idle, MakeRoom, Expire, Copy, Lend, Trim, Wait]),
            1 => prop::sample::select(vec![Shutdown, Delete]),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_order_of_requests_loses_work_that_nobody_gave_up(
            requests in prop::collection::vec((any_request(), any::<(bool, bool)>()), 0..40),
            throwaway: bool,
        ) {
            let mut model = Model::default();
            let mut shutting_down = false;
            for (request, (busy, held)) in requests {
                let ram = model.ram();
                shutting_down |= request == Shutdown;
                let busy = busy && ram == Ram::Running;
                let now = Situation { ram, busy, held, throwaway, shutting_down };

                let step = plan(now, request);
                model.apply(step, request, now);
                match step {
                    Step::Destroy => break,
                    Step::RefuseBusy | Step::RefuseShuttingDown => {}
                    _ => model.check_effect(request),
                }
            }
        }
    }
}
