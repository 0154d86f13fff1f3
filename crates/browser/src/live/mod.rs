//! The user's live view of a lease, and their input while they have taken over.
//!
//! No grant or policy applies to the user, and the agent's steps wait for them.

mod gestures;
mod viewer;

pub use self::gestures::Gesture;
pub use self::viewer::{ViewUpdate, Viewer};
