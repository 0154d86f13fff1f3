//! One connection from a guest: where it leads, and whether the policy still allows it.
//!
//! This module does not know which protocol the connection carries.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::audit::{Record, Verdict};
use crate::dial::{DialRequest, Dialer};
use crate::policy::{Access, Denial};
use crate::refusal::Refusal;
use crate::sandbox::Sandbox;
use crate::{EgressConfig, Host, Io};

pub struct Connection {
    pub sandbox: Arc<Sandbox>,
    pub host: Host,
    pub port: u16,
    pub record: Arc<Record>,
    state: Mutex<State>,
}

/// What a change of policy is checked against.
#[derive(Default)]
struct State {
    /// Whether bytes pass unread, so that no rule about requests could be enforced.
    is_tunnel: bool,
    /// The addresses that have been dialed for this connection.
    addresses: Vec<IpAddr>,
}

impl Connection {
    pub fn new(sandbox: Arc<Sandbox>, host: Host, port: u16, record: Arc<Record>) -> Arc<Self> {
        Arc::new(Self {
            sandbox,
            host,
            port,
            record,
            state: Mutex::default(),
        })
    }

    pub fn dialer(&self) -> &Dialer {
        &self.sandbox.gateway.dialer
    }

    /// The sandbox's current policy and secrets.
    pub async fn egress_config(&self) -> Result<Arc<EgressConfig>, Refusal> {
        let config = self.sandbox.grant.egress_config().await;
        config.map_err(|error| Refusal::unreachable(&self.host, error))
    }

    /// Turns the policy's denial, if it is one, into a refusal.
    pub async fn enforce(&self, decision: Result<Access, Denial>) -> Result<Access, Refusal> {
        match decision {
            Ok(access) => Ok(access),
            Err(denial) => Err(self.sandbox.report_denial(denial, &self.host).await),
        }
    }

    pub fn use_one_time_rules(&self, config: &EgressConfig) {
        self.sandbox
            .use_one_time_rules(config, &self.host, self.port);
    }

    /// Decides whether the connection may be made at all. It looks up no name.
    pub async fn admit(&self) -> Result<(Arc<EgressConfig>, Access), Refusal> {
        self.dialer().check_literal_address(&self.host, self.port)?;
        let config = self.egress_config().await?;
        let decision = config.policy.check_connection(&self.host, self.port);
        let access = self.enforce(decision).await?;
        Ok((config, access))
    }

    /// Whether the current policy allows the connection, as it is being used.
    pub async fn is_still_allowed(&self) -> bool {
        let Ok(config) = self.egress_config().await else {
            return false;
        };
        let Ok(access) = config.policy.check_connection(&self.host, self.port) else {
            return false;
        };

        let state = self.state.lock();
        if state.is_tunnel && access != Access::Whole {
            return false;
        }
        state.addresses.iter().all(|&address| {
            config
                .policy
                .rule_denying_address(&self.host, address, self.port)
                .is_none()
        })
    }

    pub fn mark_as_tunnel(&self) {
        self.state.lock().is_tunnel = true;
    }

    /// Opens a connection upstream, to an address that both the guard and the policy allow.
    pub async fn dial(&self) -> Result<Box<dyn Io>, Refusal> {
        let config = self.egress_config().await?;
        let denying_rule = |address: IpAddr| {
            config
                .policy
                .rule_denying_address(&self.host, address, self.port)
        };
        let request = DialRequest {
            host: &self.host,
            port: self.port,
            denying_rule: &denying_rule,
            lookups: &self.sandbox.quota.lookups,
        };
        let dialed = self.dialer().connect(&request).await?;
        if let Some(address) = dialed.address {
            self.remember_address(address);
        }
        Ok(dialed.socket)
    }

    fn remember_address(&self, address: IpAddr) {
        let mut state = self.state.lock();
        if !state.addresses.contains(&address) {
            state.addresses.push(address);
            self.record
                .update(|entry| entry.address = Some(address.to_string()));
        }
    }

    pub fn record_refusal(&self, refusal: &Refusal) {
        // A guest can cause these at will, and only the audit log is bounded.
        tracing::debug!(
            sandbox = self.sandbox.grant.name(),
            host = %self.host,
            port = self.port,
            reason = %refusal.reason,
            "connection refused"
        );
        self.record.refuse(refusal);
    }

    /// Records that the connection is being cut, since the policy no longer allows it.
    pub fn record_cut(&self) {
        tracing::info!(
            sandbox = self.sandbox.grant.name(),
            host = %self.host,
            port = self.port,
            "connection cut by a change of policy"
        );
        self.record.end(Verdict::Cut, "the policy has changed");
    }
}
