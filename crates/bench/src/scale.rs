//! The sizes and the numbers of rounds of a run.

#[derive(Clone, Copy)]
pub struct Scale {
    /// How often to repeat what takes under a second.
    pub rounds: usize,
    /// How often to repeat what takes longer.
    pub slow_rounds: usize,
    /// How many copies one fork makes.
    pub forks: u32,
    /// How much is on the disk of the larger parent in the `pause` group.
    pub written_mib: u64,
    /// How much the `copy` group copies each way.
    pub copied_mib: usize,
    /// How many sandboxes the `idle` group makes.
    pub idle: usize,
    /// How many sandboxes the `woken` group makes.
    pub woken: usize,
    /// How many sandboxes the `sleepers` group makes.
    pub sleepers: usize,
}

impl Scale {
    pub const FULL: Self = Self {
        rounds: 21,
        slow_rounds: 5,
        forks: 10,
        written_mib: 2048,
        copied_mib: 256,
        idle: 50,
        woken: 20,
        sleepers: 1000,
    };

    pub const QUICK: Self = Self {
        rounds: 2,
        slow_rounds: 1,
        forks: 2,
        written_mib: 16,
        copied_mib: 4,
        idle: 2,
        woken: 2,
        sleepers: 10,
    };
}
