//! The real binary with real VMs, run by an ordinary user. Only the model and outside sites are
//! scripted, on loopback.
//!
//! The Makefile selects groups by fragments such as `sleep::`, which match anywhere in a test's
//! path. So the name of a scenario must not end with the name of a group.
#![allow(clippy::unwrap_used)]

mod acp;
mod api;
mod app;
mod automation;
mod background;
mod backups;
mod boxes;
mod browsers;
mod chats;
mod containers;
mod crashes;
mod e2b;
mod end_users;
mod files;
mod firecracker;
mod forks;
mod full_disk;
mod gateway;
mod harnesses;
mod https;
mod idempotency;
mod lifecycle;
mod limits;
mod machines;
mod memory;
mod operations;
mod package;
mod paused_turns;
mod ports;
mod processes;
mod quotas;
mod repositories;
mod revoking;
mod seal;
mod setup;
mod sleep;
mod soak;
mod spares;
mod support;
mod templates;
mod tools;
mod trouble;
mod unknown_fields;
mod upgrade;
