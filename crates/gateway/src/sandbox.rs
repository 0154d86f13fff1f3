//! What all connections of one sandbox share.

use std::sync::Arc;

use crate::audit::Log;
use crate::limits::Quota;
use crate::policy::Denial;
use crate::refusal::Refusal;
use crate::{EgressConfig, EgressGrant, Gateway, Host};

pub struct Sandbox {
    pub gateway: Arc<Gateway>,
    pub grant: Arc<dyn EgressGrant>,
    pub log: Arc<Log>,
    pub quota: Quota,
}

impl Sandbox {
    /// Puts `denial` into words, and tells the grant which rule would have avoided it.
    pub async fn report_denial(&self, denial: Denial, host: &Host) -> Refusal {
        let refusal = Refusal::by_policy(&denial, host, self.grant.name());
        if let Denial::NotAllowed(rule) = denial {
            self.grant.wants(rule).await;
        }
        refusal
    }

    /// Tells the grant that its one-time rules for this host and port are being used.
    pub fn use_one_time_rules(&self, config: &EgressConfig, host: &Host, port: u16) {
        for rule in config.policy.one_time_rules(host, port) {
            self.grant.used_once(rule);
        }
    }
}
