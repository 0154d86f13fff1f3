//! What our own routes and E2B's share: errors as responses, authentication, bodies and tracing.
//!
//! This crate decides who is asking and turns results into responses. It defines no route, and
//! what an operation does belongs to `dormouse_node` and the crates beneath it.

pub mod auth;
pub mod cutoff;
pub mod downloads;
pub mod error;
pub mod events;
pub mod extract;
pub mod handler;
pub mod links;
pub mod notice;
pub mod paging;
pub mod room;
pub mod task;
pub mod trace;

use std::sync::Arc;

use dormouse_node::Node;

/// A router's state that leads to the node. This crate's extractors work with any such state.
pub trait NodeState: Clone + Send + Sync + 'static {
    fn node(&self) -> &Arc<Node>;
}

impl NodeState for Arc<Node> {
    fn node(&self) -> &Arc<Node> {
        self
    }
}
