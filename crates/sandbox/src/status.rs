//! A sandbox's state as callers see it, and its phase as the database stores it.

use dormouse_api::sandbox::SandboxState;

use crate::guest::Guest;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// A machine is being booted or restored.
    Starting,
    /// The guest is running.
    Awake,
    /// The guest's RAM is saved, and the sandbox has no process on the host.
    Asleep,
    /// Only the disk exists.
    Cold,
    /// The sandbox is cold because its VM did not boot, or ended by itself. The next use boots it.
    Failed,
}

impl State {
    pub(crate) const ALL: [Self; 5] = [
        Self::Starting,
        Self::Awake,
        Self::Asleep,
        Self::Cold,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Awake => "awake",
            Self::Asleep => "asleep",
            Self::Cold => "cold",
            Self::Failed => "failed",
        }
    }

    /// Whether a sandbox in this state has a machine, or is getting one.
    pub(crate) fn is_up(self) -> bool {
        matches!(self, Self::Starting | Self::Awake)
    }
}

impl From<State> for SandboxState {
    fn from(state: State) -> Self {
        match state {
            State::Starting => Self::Starting,
            State::Awake => Self::Awake,
            State::Asleep => Self::Asleep,
            State::Cold => Self::Cold,
            State::Failed => Self::Failed,
        }
    }
}

#[derive(Clone)]
pub struct Status {
    pub state: State,
    /// Why the sandbox is in [`State::Failed`].
    pub failure: Option<String>,
    pub vmm_pid: Option<u32>,
    /// How long the sandbox took to come up, if that happened under this server.
    pub boot_ms: Option<u64>,
    /// Whether the sandbox came up from saved RAM.
    pub restored: bool,
    /// What went wrong as the sandbox came up, such as its saved RAM being of no use.
    pub notice: Option<String>,
    /// Whether the machine is paused until the host's disk has room.
    pub stalled: bool,
    /// The guest, while the sandbox is awake. Using it does not keep the sandbox awake.
    pub guest: Option<Guest>,
}

impl Status {
    pub(crate) fn new(state: State) -> Self {
        Self {
            state,
            failure: None,
            vmm_pid: None,
            boot_ms: None,
            restored: false,
            notice: None,
            stalled: false,
            guest: None,
        }
    }
}

/// What a sandbox's row says: a state, or a step that the next server must finish or undo.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// No caller has been told of the sandbox yet, so a new server deletes it.
    Creating,
    /// The sandbox has never run, and has no disk to keep.
    New,
    /// The guest is being halted, to keep only its disk.
    Stopping,
    Deleting,
    In(State),
}

impl Phase {
    /// An unknown name reads as `awake`, which leaves it to the files and processes to decide.
    pub fn parse(name: &str) -> Self {
        match name {
            "creating" => Self::Creating,
            "new" => Self::New,
            "stopping" => Self::Stopping,
            "deleting" => Self::Deleting,
            _ => {
                let state = State::ALL.into_iter().find(|state| state.name() == name);
                Self::In(state.unwrap_or(State::Awake))
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::New => "new",
            Self::Stopping => "stopping",
            Self::Deleting => "deleting",
            Self::In(state) => state.name(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_phase_is_read_back_from_its_name() {
        let steps = [
            Phase::Creating,
            Phase::New,
            Phase::Stopping,
            Phase::Deleting,
        ];
        for phase in steps.into_iter().chain(State::ALL.map(Phase::In)) {
            assert_eq!(Phase::parse(phase.name()), phase);
        }
    }
}
