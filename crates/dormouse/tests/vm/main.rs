//! The real binary with real VMs, run by an ordinary user. Only the model and outside sites are scripted, on loopback.
#![allow(clippy::unwrap_used)]

mod acp;
mod api;
mod chats;
mod files;
mod gateway;
mod harnesses;
mod lifecycle;
mod machines;
mod processes;
mod seal;
mod support;
mod trouble;
