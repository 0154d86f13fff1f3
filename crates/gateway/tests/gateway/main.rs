//! The gateway between scripted guests and scripted origins, all in memory.
//!
//! The network records what it is asked, and dials nothing.
#![allow(clippy::unwrap_used)]

mod client;
mod echoes;
mod guard;
mod limits;
mod policy;
mod protocols;
mod proxy;
mod secrets;
mod world;
