//! What a template says about how its files are used, and what it starts.

use std::collections::BTreeMap;

use dormouse_gateway::Policy;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A template's settings, which each of its sandboxes keeps a copy of.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Image {
    pub env: BTreeMap<String, String>,
    /// Where commands run unless they say otherwise. `None` means the user's home.
    pub workdir: Option<String>,
    /// The start command. A template that has systemd or services always has one.
    pub start: Option<Start>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub systemd: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Service>,
    /// Whether the template's sandboxes reach nothing at all, whatever their policy says.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub offline: bool,
}

/// A command that runs at each boot, and how to tell that the sandbox is ready.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// The command, which is empty if there is only something to wait for.
    pub argv: Vec<String>,
    pub ready: Ready,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ready {
    /// This command is run until it succeeds.
    Command(Vec<String>),
    /// This port accepts a connection.
    Port(u16),
    /// This many seconds have passed.
    Seconds(u64),
}

/// A program that init starts, and starts again when it fails.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub argv: Vec<String>,
    /// The user that the service runs as. `None` means the template's user.
    pub user: Option<String>,
}

impl Image {
    /// An image that starts only its services at a boot.
    pub fn serving(services: Vec<Service>, ready: Ready) -> Self {
        Self {
            services,
            start: Some(Start {
                argv: Vec::new(),
                ready,
            }),
            ..Self::default()
        }
    }

    pub fn has_service(&self, name: &str) -> bool {
        self.services.iter().any(|service| service.name == name)
    }

    /// Refuses a policy that would promise what an offline sandbox does not get.
    pub fn check_reach(&self, policy: &Policy) -> Result<(), Error> {
        let allows_nothing =
            policy.allow.is_empty() && policy.exceptions.is_empty() && policy.once.is_empty();
        if self.offline && !allows_nothing {
            return Err(Error::Invalid(
                "a model's sandbox reaches no host, and none can be allowed; \
                 copy files in with `dormouse cp`"
                    .into(),
            ));
        }
        Ok(())
    }

    pub(super) fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}
