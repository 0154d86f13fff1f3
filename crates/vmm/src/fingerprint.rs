//! What must be the same when RAM is loaded as when it was saved.
//!
//! A guest goes on relying on the CPU features that it saw at boot. So a host may have gained some, and may not have
//! lost any. They are the features that KVM offers a guest: the host kernel's own flags change with its security updates.

use std::collections::BTreeSet;
use std::sync::LazyLock;

#[derive(Debug, Clone, Default)]
pub struct Fingerprint {
    /// The VMM, its devices and the model of CPU, for a person to read. It must be equal.
    pub name: String,
    pub features: BTreeSet<String>,
}

impl Fingerprint {
    /// Says why RAM that was saved under `name` and `features` cannot be loaded. The text completes "the saved RAM …".
    pub(crate) fn admit(&self, name: &str, features: &BTreeSet<String>) -> Result<(), String> {
        if name != self.name && name != HOST.in_format_1(&self.name) {
            return Err(format!("is from {name}, and this is {}", self.name));
        }
        let lost: Vec<_> = features
            .difference(&self.features)
            .map(String::as_str)
            .collect();
        if !lost.is_empty() {
            return Err(format!(
                "needs CPU features that this host no longer offers ({})",
                lost.join(", ")
            ));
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
        let field = |name: &str| {
            let line = info.lines().find(|line| line.starts_with(name))?;
            line.split_once(": ").map(|(_, value)| value)
        };
        let text = |name| field(name).unwrap_or_default().to_owned();
        match field("Features") {
            Some(_arm) => Self {
                model: ["CPU implementer", "CPU part", "CPU variant"]
                    .map(text)
                    .join(" "),
                flags: text("Features"),
            },
            None => Self {
                model: text("model name"),
                flags: text("flags"),
            },
        }
    }

    /// Format 1 lists no features. It has a hash of the kernel's flags after the model instead.
    fn in_format_1(&self, name: &str) -> String {
        let model = format!(" on {}", self.model);
        name.replacen(
            &model,
            &format!("{model} ({:08x})", crc32fast::hash(self.flags.as_bytes())),
            1,
        )
    }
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
    let mut features = BTreeSet::new();
    for entry in offered.iter().flat_map(|all| all.as_slice()) {
        let (leaf, subleaf) = (entry.function, entry.index);
        let Some((.., flags)) = FLAGS
            .iter()
            .find(|place| (place.0, place.1) == (leaf, subleaf))
        else {
            continue;
        };
        let registers = [
            ("eax", entry.eax),
            ("ebx", entry.ebx),
            ("ecx", entry.ecx),
            ("edx", entry.edx),
        ];
        for (register, value) in registers
            .into_iter()
            .filter(|(register, _)| flags.contains(register))
        {
            let bits = (0..u32::BITS).filter(|bit| value & (1 << bit) != 0);
            features.extend(bits.map(|bit| format!("{leaf:x}.{subleaf}.{register}.{bit}")));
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

    #[test]
    fn a_host_may_gain_features_and_may_not_lose_one() {
        let host = Fingerprint {
            name: "ours".into(),
            features: features("aes avx"),
        };
        assert_eq!(host.admit("ours", &features("aes avx")), Ok(()));
        assert_eq!(host.admit("ours", &features("aes")), Ok(()));
        let refusal = host.admit("ours", &features("aes rtm")).unwrap_err();
        assert_eq!(
            refusal,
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
