//! The guests' kind of processor, and what each registry calls it. It knows nothing of machines.

use std::path::PathBuf;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the server runs on x86-64 and arm64; `make client` builds the CLI alone");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
}

/// An init that was built for the other architecture. With one, guests are of that architecture, and emulated.
pub fn foreign_init() -> Option<PathBuf> {
    std::env::var_os("DORMOUSE_FOREIGN_INIT")
        .filter(|path| !path.is_empty())
        .map(Into::into)
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::X86_64
    };

    pub fn guest() -> Self {
        match (Self::HOST, foreign_init()) {
            (own, None) => own,
            (Self::X86_64, Some(_)) => Self::Arm64,
            (Self::Arm64, Some(_)) => Self::X86_64,
        }
    }

    fn pick(self, x86_64: &'static str, arm64: &'static str) -> &'static str {
        if self == Self::X86_64 { x86_64 } else { arm64 }
    }

    /// As `uname`, QEMU, Rust and Python's wheels have it.
    pub fn name(self) -> &'static str {
        self.pick("x86_64", "aarch64")
    }

    /// As Debian and OCI images have it.
    pub fn debian(self) -> &'static str {
        self.pick("amd64", "arm64")
    }

    pub fn platform(self) -> &'static str {
        self.pick("linux/amd64", "linux/arm64")
    }

    pub fn conda(self) -> &'static str {
        self.pick("linux-64", "linux-aarch64")
    }

    /// Puts its names in place of `@ARCH@` and `@NPM_ARCH@`.
    pub fn fill(self, text: &str) -> String {
        text.replace("@ARCH@", self.name())
            .replace("@NPM_ARCH@", self.pick("x64", "arm64"))
    }
}
