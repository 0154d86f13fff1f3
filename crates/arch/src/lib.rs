//! The guests' kind of processor, and what each registry calls it. It knows nothing of machines.

use std::path::PathBuf;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the server runs on x86-64 and arm64; `make client` builds the CLI alone");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
}

/// The path of an init that was built for the other architecture, if `DORMOUSE_FOREIGN_INIT` names
/// one. Guests then have that architecture, and are emulated.
pub fn foreign_init() -> Option<PathBuf> {
    let path = std::env::var_os("DORMOUSE_FOREIGN_INIT")?;
    if path.is_empty() {
        return None;
    }
    Some(path.into())
}

impl Arch {
    /// The architecture that the server runs on.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::X86_64
    };

    /// The architecture of guests, which is the host's unless there is a [`foreign_init`].
    pub fn guest() -> Self {
        if foreign_init().is_none() {
            return Self::HOST;
        }
        match Self::HOST {
            Self::X86_64 => Self::Arm64,
            Self::Arm64 => Self::X86_64,
        }
    }

    /// The name that `uname`, QEMU, Rust and Python's wheels use.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The name that Debian and OCI images use.
    pub fn debian(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The platform, as Docker writes it.
    pub fn platform(self) -> &'static str {
        match self {
            Self::X86_64 => "linux/amd64",
            Self::Arm64 => "linux/arm64",
        }
    }

    /// The architecture's folder in a conda channel.
    pub fn conda(self) -> &'static str {
        match self {
            Self::X86_64 => "linux-64",
            Self::Arm64 => "linux-aarch64",
        }
    }

    fn npm(self) -> &'static str {
        match self {
            Self::X86_64 => "x64",
            Self::Arm64 => "arm64",
        }
    }

    /// Replaces `@ARCH@` and `@NPM_ARCH@` in `text` with this architecture's names.
    pub fn fill(self, text: &str) -> String {
        text.replace("@ARCH@", self.name())
            .replace("@NPM_ARCH@", self.npm())
    }
}
