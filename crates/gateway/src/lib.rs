//! Everything that leaves a sandbox: policy, the guarded dialer, TLS, secrets and the audit log.
//!
//! A running sandbox has a [`SandboxEgress`], and its [`EgressGrant`] is all that the gateway knows
//! of it. Each connection arrives with the name that the guest looked up, and takes these steps:
//!
//! | Module | Step |
//! |---|---|
//! | `egress` | Admits or refuses the connection, by `limits` and `policy` |
//! | `dispatch` | Finds out the protocol, and passes the bytes through or terminates TLS |
//! | `dial` | Resolves the name, checks the addresses and connects |
//! | `relay` | Checks each request, swaps its placeholders for `secrets`, and scrubs the reply |
//!
//! The server's own requests go through `client`, and so through the same dialer.
//!
//! This crate knows no VMM and no agent.

pub mod audit;
mod authority;
mod client;
mod connection;
mod dial;
mod dispatch;
mod egress;
mod error;
mod fence;
mod gateway;
mod grant;
mod host;
mod limits;
mod policy;
mod refusal;
mod relay;
mod sandbox;
mod secrets;
mod sniff;
mod tap;
mod text;
mod tls;

use tokio::io::{AsyncRead, AsyncWrite};

pub use authority::Authority;
pub use client::{FinalReply, RedirectError, RequestError, follow_redirects, send_on};
pub use dial::{Network, Permit, Proxy, Routes, SystemNetwork, Upstream, UpstreamKey};
pub use egress::SandboxEgress;
pub use error::Error;
pub use fence::{
    BRANCH_PREFIX, Baseline, CiFile, Fence, PushGuard, PushRefusal, UrlBase, is_chat_branch,
};
pub use gateway::{Gateway, Settings};
pub use grant::{EgressConfig, EgressConfigError, EgressGrant};
pub use host::{Host, HostPattern};
pub use limits::Limits;
pub use policy::{Groups, HeaderRule, Policy, Ports, Rule};
pub use secrets::Secret;
pub use tls::{crypto, parse_roots};

/// A byte stream in both directions, such as a socket.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}
