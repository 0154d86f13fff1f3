//! What must be the same when RAM is loaded as when it was saved.
//!
//! A guest goes on relying on the CPU features that it saw at boot. So a host may have gained some,
//! and may not have lost any. They are the features that KVM offers a guest: the host kernel's own
//! flags change with its security updates.

use std::collections::BTreeSet;
use std::sync::LazyLock;

#[derive(Debug, Clone, Default)]
pub struct Fingerprint {
    /// The VMM, its devices and the model of CPU, for a person to read. Saved RAM must have the
    /// same name.
    pub name: String,
    /// The CPU features that a guest sees. Saved RAM must have no others.
    pub features: BTreeSet<String>,
}

/// How saved RAM differs from what a host can load. The text completes "the saved RAM …".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("is from {saved}, and this is {host}")]
    Name { saved: String, host: String },
    #[error("needs CPU features that this host no longer offers ({})", .lost.join(", "))]
    Features { lost: Vec<String> },
}

impl Fingerprint {
    /// Checks that RAM which was saved under `name` and `features` can be loaded under this
    /// fingerprint.
    pub(crate) fn admit(&self, name: &str, features: &BTreeSet<String>) -> Result<(), Mismatch> {
        if name != self.name && name != HOST.in_format_1(&self.name) {
            return Err(Mismatch::Name {
                saved: name.to_owned(),
                host: self.name.clone(),
            });
        }
        let lost: Vec<_> = features.difference(&self.features).cloned().collect();
        if !lost.is_empty() {
            return Err(Mismatch::Features { lost });
        }
        Ok(())
    }
}

/// The host's CPU, as `/proc/cpuinfo` describes it.
struct Cpu {
    model: String,
    flags: String,
}

static HOST: LazyLock<Cpu> =
    LazyLock::new(|| Cpu::parse(&std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default()));

impl Cpu {
    fn parse(info: &str) -> Self {
        let text = |name: &str| cpuinfo_field(info, name).unwrap_or_default().to_owned();
        let is_arm = cpuinfo_field(info, "Features").is_some();
        if is_arm {
            let model = ["CPU implementer", "CPU part", "CPU variant"].map(text);
            return Self {
                model: model.join(" "),
                flags: text("Features"),
            };
        }
        Self {
            model: text("model name"),
            flags: text("flags"),
        }
    }

    /// A fingerprint's `name` as format 1 of RAM images has it. That lists no features, and has a
    /// hash of the kernel's flags after the model instead.
    fn in_format_1(&self, name: &str) -> String {
        let model = format!(" on {}", self.model);
        let hash = crc32fast::hash(self.flags.as_bytes());
        name.replacen(&model, &format!("{model} ({hash:08x})"), 1)
    }
}

fn cpuinfo_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    let line = info.lines().find(|line| line.starts_with(name))?;
    let (_, value) = line.split_once(": ")?;
    Some(value)
}

pub fn cpu_model() -> &'static str {
    &HOST.model
}

/// What a guest on KVM sees of the CPU.
pub fn kvm_features() -> BTreeSet<String> {
    static FEATURES: LazyLock<BTreeSet<String>> = LazyLock::new(ask_kvm);
    FEATURES.clone()
}

/// Each feature is named by its place in CPUID, as in `7.0.ebx.16`. Without KVM no guest sees any.
#[cfg(target_arch = "x86_64")]
fn ask_kvm() -> BTreeSet<String> {
    /// The leaves, subleaves and registers in which each bit is a feature.
    const FLAGS: [(u32, u32, &[&str]); 10] = [
        (0x1, 0, &["ecx", "edx"]),
        (0x7, 0, &["ebx", "ecx", "edx"]),
        (0x7, 1, &["eax", "edx"]),
        (0x7, 2, &["edx"]),
        (0xd, 0, &["eax", "edx"]),
        (0xd, 1, &["eax"]),
        (0x4000_0001, 0, &["eax"]),
        (0x8000_0001, 0, &["ecx", "edx"]),
        (0x8000_0008, 0, &["ebx"]),
        (0x8000_0021, 0, &["eax"]),
    ];

    let offered = kvm_ioctls::Kvm::new()
        .and_then(|kvm| kvm.get_supported_cpuid(kvm_bindings::KVM_MAX_CPUID_ENTRIES));
    let Ok(offered) = offered else {
        return BTreeSet::new();
    };

    let mut features = BTreeSet::new();
    for entry in offered.as_slice() {
        let leaf = entry.function;
        let subleaf = entry.index;
        let known = FLAGS.iter().find(|(a, b, _)| (*a, *b) == (leaf, subleaf));
        let Some((_, _, flag_registers)) = known else {
            continue;
        };
        let registers = [
            ("eax", entry.eax),
            ("ebx", entry.ebx),
            ("ecx", entry.ecx),
            ("edx", entry.edx),
        ];
        for (register, value) in registers {
            if flag_registers.contains(&register) {
                let bits = (0..u32::BITS).filter(|bit| value & (1 << bit) != 0);
                features.extend(bits.map(|bit| format!("{leaf:x}.{subleaf}.{register}.{bit}")));
            }
        }
    }
    features
}

/// On arm64 the kernel lists only what the hardware has.
#[cfg(not(target_arch = "x86_64"))]
fn ask_kvm() -> BTreeSet<String> {
    HOST.flags.split_whitespace().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn features(names: &str) -> BTreeSet<String> {
        names.split_whitespace().map(str::to_owned).collect()
    }

    fn host_with(names: &str) -> Fingerprint {
        Fingerprint {
            name: "ours".into(),
            features: features(names),
        }
    }

    #[test]
    fn a_host_may_gain_features() {
        let host = host_with("aes avx");
        assert_eq!(host.admit("ours", &features("aes avx")), Ok(()));
        assert_eq!(host.admit("ours", &features("aes")), Ok(()));
    }

    #[test]
    fn a_host_may_not_lose_a_feature() {
        let host = host_with("aes avx");
        let mismatch = host.admit("ours", &features("aes rtm")).unwrap_err();
        assert_eq!(
            mismatch.to_string(),
            "needs CPU features that this host no longer offers (rtm)"
        );
    }

    #[test]
    fn a_fingerprint_of_format_1_is_admitted_while_the_kernels_flags_are_the_same() {
        let name = |cpu: &str| format!("QEMU 7.2, Kvm on {cpu}, layout 1, link 1");
        let host = Fingerprint {
            name: name(&HOST.model),
            features: features("aes"),
        };
        let saved_with = |flags: &str| {
            name(&format!(
                "{} ({:08x})",
                HOST.model,
                crc32fast::hash(flags.as_bytes())
            ))
        };
        assert_eq!(host.admit(&saved_with(&HOST.flags), &features("")), Ok(()));
        assert!(host.admit(&saved_with("others"), &features("")).is_err());
    }

    #[test]
    fn arm_processors_are_told_apart() {
        let model = |part| Cpu::parse(&format!("Features\t: fp asimd\nCPU part\t: {part}\n")).model;
        assert_ne!(model("0xd0c"), model("0xd40"));
    }
}
