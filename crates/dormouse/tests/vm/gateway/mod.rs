//! Real clients in a guest, through the gateway to servers on loopback.
//!
//! The address guard is tested in the gateway's own crate, where nothing is dialled.

mod approvals;
mod basics;
mod clients;
mod outside;
mod policy;
mod protocols;
mod secrets;
mod sites;
mod tools;
