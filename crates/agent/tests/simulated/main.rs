//! Tests the runner, schedules and approvals on simulated machines, with a paused clock.
//!
//! Everything above the driver is real, down to SQLite and the link. The tests need no VM, kernel,
//! root or network. Of the host's programs they run only `mke2fs` and `cat`.

#![allow(clippy::unwrap_used)]

// The support.
mod clock;
mod driver;
mod guest;
mod script;
mod world;

// The tests.
mod approvals;
mod runner;
mod schedules;
