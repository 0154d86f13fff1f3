//! What a sandbox's task does next. A pure function of its situation and the request: no I/O and no clock.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Use,
    Sleep {
        force: bool,
        cold: bool,
    },
    /// Its idle time has passed.
    Idle,
    /// The host is short of RAM.
    MakeRoom,
    /// It has been asleep for as long as RAM is kept.
    Expire,
    /// For a fork or a named snapshot.
    Copy,
    /// It changes nothing, and is answered once the steps before it are done.
    Wait,
    /// A backup wants to read its disk. A running one has been copied by the time that this is planned.
    Lend,
    /// Its owner needs the room of the files that it has deleted.
    Trim,
    Shutdown,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ram {
    Running,
    Saved,
    None,
}

#[derive(Debug, Clone, Copy)]
pub struct Situation {
    pub ram: Ram,
    /// Whether it has work in progress, even after any wait that the request allows.
    pub busy: bool,
    /// Whether a hold keeps it from falling asleep by itself.
    pub held: bool,
    pub throwaway: bool,
    pub shutting_down: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Nothing,
    /// From saved RAM if there is any, else by a boot.
    Wake,
    /// RAM is saved and the VMM ends. With `cut_short`, the commands that someone waits for are ended first.
    Save {
        cut_short: bool,
    },
    /// The workload ends, the guest flushes and the VMM ends.
    Halt,
    DropRam,
    CopyRunning,
    CopyFiles,
    LinkFiles,
    /// The disk's free blocks go back to the host.
    Trim,
    Destroy,
    RefuseBusy,
    RefuseShuttingDown,
}

pub fn plan(now: Situation, request: Request) -> Step {
    match (request, now.ram) {
        (Request::Delete, _) => Step::Destroy,
        (Request::Use | Request::Copy, _) if now.shutting_down => Step::RefuseShuttingDown,
        (Request::Use, Ram::Running) => Step::Nothing,
        (Request::Use, _) => Step::Wake,
        (Request::Copy, Ram::Running) => Step::CopyRunning,
        (Request::Copy, _) => Step::CopyFiles,
        (Request::Lend, Ram::Running) => Step::Nothing,
        (Request::Lend, _) => Step::LinkFiles,
        (Request::Trim, Ram::Running) => Step::Trim,
        (Request::Trim | Request::Wait, _) => Step::Nothing,

        (Request::Idle | Request::MakeRoom, Ram::Running) if now.busy || now.held => {
            Step::RefuseBusy
        }
        (Request::Sleep { force: false, .. }, Ram::Running) if now.busy => Step::RefuseBusy,
        (Request::Idle, Ram::Running) | (Request::Expire, Ram::Saved) | (Request::Shutdown, _)
            if now.throwaway =>
        {
            Step::Destroy
        }
        (Request::Sleep { cold: true, .. }, Ram::Running) => Step::Halt,
        (Request::Sleep { .. }, Ram::Running) => Step::Save {
            cut_short: now.busy,
        },
        (Request::Idle | Request::MakeRoom | Request::Shutdown, Ram::Running) => {
            Step::Save { cut_short: false }
        }
        (Request::Sleep { cold: true, .. } | Request::Expire, Ram::Saved) => Step::DropRam,
        (
            Request::Sleep { .. }
            | Request::Idle
            | Request::MakeRoom
            | Request::Expire
            | Request::Shutdown,
            _,
        ) => Step::Nothing,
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
        written: u32,
        disk: u32,
        running: Option<u32>,
        /// RAM, and the disk that it belongs to.
        image: Option<(u32, u32)>,
    }

    fn request() -> impl Strategy<Value = Request> {
        prop_oneof![
            8 => Just(Use),
            8 => any::<(bool, bool)>().prop_map(|(force, cold)| Sleep { force, cold }),
            12 => prop::sample::select(vec![Idle, MakeRoom, Expire, Copy, Lend, Trim, Wait]),
            1 => prop::sample::select(vec![Shutdown, Delete]),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_order_of_requests_loses_work_that_nobody_gave_up(
            requests in prop::collection::vec((request(), any::<(bool, bool)>()), 0..40), throwaway: bool,
        ) {
            let (mut model, mut shutting_down) = (Model::default(), false);
            for (request, (busy, held)) in requests {
                let ram = match (model.running, model.image) {
                    (Some(_), Some(_)) => panic!("a machine runs beside a published image"),
                    (Some(_), None) => Ram::Running,
                    (None, Some(_)) => Ram::Saved,
                    (None, None) => Ram::None,
                };
                shutting_down |= request == Shutdown;
                let busy = busy && ram == Ram::Running;
                let step = plan(Situation { ram, busy, held, throwaway, shutting_down }, request);
                let forced = matches!(request, Sleep { force: true, .. });
                match step {
                    Step::Wake => {
                        prop_assert!(model.running.is_none() && !shutting_down);
                        let (kept, disk) = model.image.take().unwrap_or((0, model.disk));
                        prop_assert_eq!(disk, model.disk);
                        model.running = Some(kept);
                    }
                    Step::Save { cut_short } => {
                        prop_assert!(!busy || forced || request == Shutdown);
                        prop_assert!(!cut_short || forced);
                        prop_assert!(!held || !matches!(request, Idle | MakeRoom));
                        model.image = Some((model.running.take().unwrap(), model.disk));
                    }
                    Step::Halt | Step::DropRam => {
                        let asked = matches!(request, Sleep { cold: true, .. } | Expire);
                        prop_assert!(asked && (!busy || forced));
                        let had = if step == Step::Halt { model.running.take().is_some() } else { model.image.take().is_some() };
                        prop_assert!(had);
                        model.written = 0;
                    }
                    Step::CopyRunning | Step::Trim => prop_assert!(model.running.is_some()),
                    Step::CopyFiles | Step::LinkFiles => prop_assert!(model.running.is_none()),
                    Step::Destroy => {
                        prop_assert!(request == Delete || (throwaway && (request == Shutdown || !busy)));
                        prop_assert!(request != MakeRoom);
                        break;
                    }
                    Step::RefuseBusy => prop_assert!(busy || held),
                    Step::RefuseShuttingDown => prop_assert!(shutting_down),
                    Step::Nothing => prop_assert!(request != Delete),
                }
                match (request, step) {
                    (_, Step::RefuseBusy | Step::RefuseShuttingDown) => {}
                    (Use, _) => {
                        prop_assert_eq!(model.running, Some(model.written));
                        (model.written, model.disk) = (model.written + 1, model.disk + 1);
                        model.running = Some(model.written);
                    }
                    (Sleep { cold, .. }, _) => prop_assert!(model.running.is_none() && !(cold && model.image.is_some())),
                    (Shutdown, _) => prop_assert!(model.running.is_none()),
                    _ => {}
                }
            }
        }
    }
}
