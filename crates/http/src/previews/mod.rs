//! Previews: HTTP requests for a port in a sandbox.
//!
//! A request names its sandbox and port in one of three ways:
//!
//! | Named by | Handled in | Origin of the response |
//! |---|---|---|
//! | The host, as `<port>-<sandbox>.<domain>` | `routing` | The preview's own |
//! | The host's port that the request came to | `listeners` | The preview's own |
//! | `E2b-Sandbox-Id` and `E2b-Sandbox-Port` | `routing` | None: it is sandboxed |
//!
//! All three end in `proxy`, which asks `access` whether the request may pass.
//!
//! Invariant: a request whose host names a sandbox never reaches the API's routes, and whatever a
//! guest answers has either an origin of its own or none.

mod access;
mod creating;
mod headers;
mod jar;
mod links;
mod listeners;
mod origins;
mod proxy;
mod routing;

pub(crate) use self::creating::{PreviewOptions, create};
pub use self::links::Links;
pub use self::listeners::Listeners;
pub(crate) use self::origins::Origins;
pub use self::proxy::Proxy;
pub(crate) use self::proxy::forward_as_ours;
pub use self::routing::divert;
