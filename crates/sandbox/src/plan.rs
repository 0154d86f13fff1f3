//! What a sandbox's task does next. A pure function of its situation and the request: no I/O and no clock.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Use,
    Sleep {
        force: bool,
    },
    /// The idle time has passed with no lease.
    Idle,
    Shutdown,
    Delete,
}

#[derive(Debug, Clone, Copy)]
pub struct Situation {
    pub running: bool,
    /// Whether it has work in progress, even after any wait that the request allows.
    pub busy: bool,
    pub throwaway: bool,
    pub shutting_down: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Nothing,
    Boot,
    /// The guest flushes and the VMM ends.
    Halt,
    Destroy,
    RefuseBusy,
    RefuseShuttingDown,
}

pub fn plan(now: Situation, request: Request) -> Step {
    match request {
        Request::Delete => Step::Destroy,
        Request::Use if now.shutting_down => Step::RefuseShuttingDown,
        Request::Use if now.running => Step::Nothing,
        Request::Use => Step::Boot,
        Request::Idle if now.busy => Step::Nothing,
        Request::Sleep { force: false } if now.busy => Step::RefuseBusy,
        Request::Idle | Request::Shutdown if now.throwaway => Step::Destroy,
        Request::Idle | Request::Shutdown | Request::Sleep { .. } if now.running => Step::Halt,
        Request::Idle | Request::Shutdown | Request::Sleep { .. } => Step::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_every_situation_work_and_disks_end_only_when_someone_said_so() {
        use Request::*;
        for bits in 0..16 {
            let now = Situation {
                running: bits & 1 > 0,
                busy: bits & 2 > 0,
                throwaway: bits & 4 > 0,
                shutting_down: bits & 8 > 0,
            };
            for request in [Use, Sleep { force: false }, Sleep { force: true }, Idle, Shutdown, Delete] {
                let step = plan(now, request);
                if now.busy && matches!(step, Step::Halt | Step::Destroy) {
                    assert!(matches!(request, Sleep { force: true } | Shutdown | Delete), "{now:?} {request:?}");
                }
                assert!(step != Step::Destroy || request == Delete || now.throwaway, "{now:?} {request:?}");
                assert!(step != Step::Boot || !(now.running || now.shutting_down), "{now:?} {request:?}");
                assert!(step != Step::Halt || now.running, "{now:?} {request:?}");
            }
        }
    }
}
