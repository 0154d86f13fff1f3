//! The groups of measurements, which `dormouse bench --only` chooses among.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Create,
    Wake,
    Sleep,
    Fork,
    Pause,
    Exec,
    Tools,
    Browser,
    Desktop,
    Compute,
    Copy,
    Idle,
    Woken,
    Sleepers,
    Kernel,
}

impl Group {
    /// Every group, in the order in which they run.
    pub const ALL: [Self; 15] = [
        Self::Create,
        Self::Wake,
        Self::Sleep,
        Self::Fork,
        Self::Pause,
        Self::Exec,
        Self::Tools,
        Self::Browser,
        Self::Desktop,
        Self::Compute,
        Self::Copy,
        Self::Idle,
        Self::Woken,
        Self::Sleepers,
        Self::Kernel,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Wake => "wake",
            Self::Sleep => "sleep",
            Self::Fork => "fork",
            Self::Pause => "pause",
            Self::Exec => "exec",
            Self::Tools => "tools",
            Self::Browser => "browser",
            Self::Desktop => "desktop",
            Self::Compute => "compute",
            Self::Copy => "copy",
            Self::Idle => "idle",
            Self::Woken => "woken",
            Self::Sleepers => "sleepers",
            Self::Kernel => "kernel",
        }
    }

    /// Whether this group can be measured with a driver. Most groups need saved RAM, which
    /// containers lack, and `compute` is measured only for containers.
    pub(crate) fn applies_to(self, driver: &str) -> bool {
        match self {
            Self::Create | Self::Exec | Self::Tools | Self::Browser => true,
            Self::Compute => driver == "container",
            _ => driver != "container",
        }
    }
}
