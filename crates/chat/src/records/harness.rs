//! The three kinds of program that can run a chat's turns.

use std::fmt;

use dormouse_store::specs::HarnessSpec;
use serde::{Deserialize, Serialize};

/// The harness that an agent asks for. It is stored and sent as its name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum HarnessName {
    #[default]
    Shell,
    Builtin,
    /// The name of an installed harness.
    Acp(String),
}

impl HarnessName {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Shell => "shell",
            Self::Builtin => "builtin",
            Self::Acp(name) => name,
        }
    }
}

impl From<String> for HarnessName {
    fn from(name: String) -> Self {
        match name.as_str() {
            "shell" => Self::Shell,
            "builtin" => Self::Builtin,
            _ => Self::Acp(name),
        }
    }
}

impl From<HarnessName> for String {
    fn from(name: HarnessName) -> Self {
        name.as_str().to_owned()
    }
}

impl fmt::Display for HarnessName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// The harness that a chat has, which is what its agent's [`HarnessName`] meant when the chat's
/// sandbox was made.
#[derive(Debug, Clone)]
pub enum Harness {
    /// Runs each message as a command in the sandbox.
    Shell,
    /// Runs the model's loop on the host, and only its commands in the sandbox.
    Builtin,
    /// Runs an agent program in the sandbox, and speaks the Agent Client Protocol with it.
    Acp(Box<AcpHarness>),
}

/// One installed version of an agent program.
#[derive(Debug, Clone)]
pub struct AcpHarness {
    pub name: String,
    pub spec: HarnessSpec,
}

impl Harness {
    pub fn acp(name: String, spec: HarnessSpec) -> Self {
        Self::Acp(Box::new(AcpHarness { name, spec }))
    }

    /// Whether a message is run as a command. Other people's words must then never become one.
    pub fn is_shell(&self) -> bool {
        matches!(self, Self::Shell)
    }

    pub fn is_builtin(&self) -> bool {
        matches!(self, Self::Builtin)
    }
}
