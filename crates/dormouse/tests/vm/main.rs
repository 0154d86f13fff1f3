//! The real binary with real VMs, run by an ordinary user. Only the model and outside sites are scripted, on loopback.
#![allow(clippy::unwrap_used)]

mod acp;
mod api;
mod app;
mod automation;
mod backups;
mod boxes;
mod browsers;
mod chats;
mod containers;
mod crashes;
mod e2b;
mod files;
mod firecracker;
mod forks;
mod gateway;
mod harnesses;
mod https;
mod lifecycle;
mod limits;
mod machines;
mod memory;
mod operations;
mod package;
mod ports;
mod processes;
mod repositories;
mod seal;
mod sleep;
mod spares;
mod support;
mod templates;
mod tools;
mod trouble;
