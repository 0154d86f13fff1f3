//! The three kinds of harness. Each takes a turn from its message to its ending.

pub mod acp;
pub mod builtin;
mod diff;
mod process;
pub mod shell;
