//! Finds the VMMs that the configuration allows, and puts them in the order of their trials.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_api::home::Home;
use dormouse_arch::Arch;
use dormouse_gateway::Gateway;
use dormouse_image::Cache;
use dormouse_sandbox::{Candidate, Platform};
use dormouse_vmm::{Acceleration as Mode, Container, Driver as _, Firecracker, Qemu, open_kvm};

use crate::config::{Acceleration, Config, Driver, Vmm};

/// Emulation boots a guest in a quarter of this, so a KVM that needs more is of no use. `sandbox.boot_timeout` overrides it.
const KVM_TRIAL: Duration = Duration::from_secs(15);

const SHARED_KERNEL: &str = "sandboxes are containers: they share this host's kernel, so a flaw in it lets one reach \
    the host and the others; their sleep keeps files and ends processes";
pub const CONTAINER_OFFER: &str = "`--driver container` runs at the host's own speed, but needs root, and its \
    sandboxes share the host's kernel, so a flaw in that lets one out";
const WITHOUT_FIRECRACKER: &str = "sandboxes run on QEMU, which is slower to create and wake them, takes more RAM, and \
    shows a guest more code to attack";

pub struct Machines {
    pub platform: Platform,
    pub no_kvm: Option<NoKvm>,
    /// Why `auto` will not try Firecracker on a host that has KVM.
    pub no_firecracker: Option<String>,
    pub notices: Vec<String>,
}

/// Why KVM will not be tried, and what to do about that.
pub struct NoKvm {
    pub why: String,
    pub advice: String,
}

impl NoKvm {
    fn because(why: impl Into<String>) -> Self {
        Self {
            why: why.into(),
            advice: CONTAINER_OFFER.into(),
        }
    }

    /// `None` if `/dev/kvm` opens.
    pub fn of_host() -> Option<Self> {
        let error = open_kvm().err()?;
        if error.kind() != std::io::ErrorKind::PermissionDenied {
            return Some(Self::because(error.to_string()));
        }
        let advice = format!(
            "this host has KVM, so run `sudo usermod --append --groups kvm $(id -un {})`, log in again, and start the \
             server again",
            rustix::process::geteuid().as_raw()
        );
        Some(Self {
            why: error.to_string(),
            advice,
        })
    }
}

impl Machines {
    /// First fetches Firecracker, if this host can use it and has none. `driver` wins over the configuration's.
    pub async fn gather(
        home: &Home,
        config: &Config,
        driver: Option<Driver>,
        gateway: &Gateway,
    ) -> anyhow::Result<Self> {
        let driver = driver.unwrap_or(config.vmm.driver);
        let can_use_it = matches!(driver, Driver::Auto | Driver::Firecracker)
            && config.vmm.acceleration != Acceleration::Emulation
            && Arch::guest() == Arch::HOST
            && open_kvm().is_ok();
        let fetched = match config.firecracker_release(&home.root) {
            Some(release) if can_use_it && !release.program().exists() => {
                release.fetch(gateway).await
            }
            _ => Ok(()),
        };
        match fetched {
            Ok(()) => Self::find(home, config, driver),
            Err(error) if driver == Driver::Firecracker => Err(error),
            Err(error) => Ok(Self {
                no_firecracker: Some(without_firecracker(&error)),
                ..Self::find(home, config, driver)?
            }),
        }
    }

    fn new(
        home: &Home,
        candidates: Vec<Candidate>,
        fallback: Arc<dyn dormouse_vmm::Driver>,
    ) -> Self {
        let platform = Platform::new(
            home.root.join("boot"),
            Cache::new(&home.cache),
            candidates,
            fallback,
        );
        Self {
            platform,
            no_kvm: None,
            no_firecracker: None,
            notices: Vec::new(),
        }
    }

    fn find(home: &Home, config: &Config, driver: Driver) -> anyhow::Result<Self> {
        let Vmm {
            acceleration,
            save_ram,
            ..
        } = config.vmm;
        if Arch::guest() != Arch::HOST {
            let why = format!(
                "DORMOUSE_FOREIGN_INIT makes them {}",
                Arch::guest().debian()
            );
            ensure!(
                matches!(driver, Driver::Auto | Driver::Qemu),
                "only QEMU can run these guests, since {why}"
            );
            return Self::emulated(home, config, NoKvm::because(why));
        }
        match (driver, acceleration) {
            (Driver::Container, _) => {
                let found = Arc::new(Container::find(&config.runc(&home.root))?);
                let mut notices = vec![SHARED_KERNEL.to_owned()];
                if config.sandbox.pool > 0 {
                    notices.push("sandbox.pool has no effect on containers".into());
                }
                Ok(Self {
                    notices,
                    ..Self::new(home, Vec::new(), found)
                })
            }
            (Driver::Firecracker, _) => {
                ensure!(
                    acceleration != Acceleration::Emulation,
                    "Firecracker cannot emulate; use the `qemu` driver"
                );
                // Without KVM no release is fetched, and then that is the cause to name.
                if config.firecracker_release(&home.root).is_some() {
                    require_kvm().context("Firecracker needs KVM")?;
                }
                let found = Firecracker::find(&config.firecracker(&home.root))?;
                require_kvm().context("Firecracker needs KVM")?;
                Ok(Self::new(home, Vec::new(), found.saving(save_ram)))
            }
            (_, Acceleration::Emulation) => {
                Self::emulated(home, config, NoKvm::because("config.toml asks for it"))
            }
            (_, Acceleration::Kvm) => {
                require_kvm().context("vmm.acceleration is `kvm`")?;
                Self::on_kvm(home, config, driver)
            }
            (_, Acceleration::Auto) => match NoKvm::of_host() {
                Some(no_kvm) => Self::emulated(home, config, no_kvm),
                None => Self::on_kvm(home, config, driver),
            },
        }
    }

    fn emulated(home: &Home, config: &Config, no_kvm: NoKvm) -> anyhow::Result<Self> {
        let qemu = Qemu::find(&config.qemu(&home.root))?;
        Ok(Self {
            no_kvm: Some(no_kvm),
            ..Self::new(home, Vec::new(), qemu.saving(config.vmm.save_ram))
        })
    }

    fn on_kvm(home: &Home, config: &Config, driver: Driver) -> anyhow::Result<Self> {
        let Vmm {
            acceleration,
            save_ram,
            ..
        } = config.vmm;
        let qemu = Qemu::find(&config.qemu(&home.root))?;
        let host = rustix::system::uname();
        let candidate = |driver, version: &str| Candidate {
            driver,
            version: format!("{version} on {:?} {:?}", host.release(), host.version()),
            patience: config.sandbox.boot_timeout.unwrap_or(KVM_TRIAL),
        };

        let mut candidates = Vec::new();
        let mut no_firecracker = None;
        if driver == Driver::Auto {
            match Firecracker::find(&config.firecracker(&home.root)) {
                Ok(found) => candidates.push(candidate(found.saving(save_ram), found.version())),
                Err(error) => no_firecracker = Some(without_firecracker(&error.into())),
            }
        }
        let qemu_on_kvm = qemu.with(Mode::Kvm).saving(save_ram);
        let fallback = match acceleration {
            Acceleration::Kvm => qemu_on_kvm,
            _ => {
                candidates.push(candidate(qemu_on_kvm, qemu.version()));
                qemu.saving(save_ram)
            }
        };
        Ok(Self {
            no_firecracker,
            ..Self::new(home, candidates, fallback)
        })
    }
}

fn require_kvm() -> anyhow::Result<()> {
    match NoKvm::of_host() {
        Some(NoKvm { why, advice }) => anyhow::bail!("{why}; {advice}"),
        None => Ok(()),
    }
}

fn without_firecracker(why: &anyhow::Error) -> String {
    format!(
        "Firecracker is not used ({why:#}), so {WITHOUT_FIRECRACKER}; `vmm.driver = \"qemu\"` accepts that"
    )
}

/// The platform that a server on this home has.
pub async fn platform(home: &Home) -> anyhow::Result<Platform> {
    let config = Config::load(&home.config_file())?;
    let Machines { platform, .. } = Machines::find(home, &config, config.vmm.driver)?;
    Ok(platform.prepare().await.map(|()| platform)?)
}

/// The home's `[vmm]` section, written so that it means the same in any other home.
pub fn vmm_settings(home: &Home) -> anyhow::Result<String> {
    let config = Config::load(&home.config_file())?;
    let Vmm {
        driver,
        acceleration,
        save_ram,
        ..
    } = &config.vmm;
    let choices = format!(
        "driver = '{driver:?}'\nacceleration = '{acceleration:?}'\nsave_ram = '{save_ram:?}'"
    );
    // A JSON string is a TOML one too.
    let program = |path| serde_json::json!(path);
    let [qemu, firecracker, runc] = [Config::qemu, Config::firecracker, Config::runc]
        .map(|find| program(find(&config, &home.root)));
    Ok(format!(
        "[vmm]\n{}\nqemu = {qemu}\nfirecracker = {firecracker}\nrunc = {runc}\n",
        choices.to_lowercase()
    ))
}

/// The runtime that the `container` driver has on this home.
pub fn container_runtime(home: &Home) -> anyhow::Result<Container> {
    Ok(Container::find(
        &Config::load(&home.config_file())?.runc(&home.root),
    )?)
}

pub fn configured_driver(home: &Home) -> anyhow::Result<Driver> {
    Ok(Config::load(&home.config_file())?.vmm.driver)
}
