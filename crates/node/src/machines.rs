//! Finds the VMMs that the configuration allows, and puts them in the order of their trials.
//!
//! A trial boots a guest on a candidate. The platform uses the first candidate that passes, or its
//! fallback if none does.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_arch::Arch;
use dormouse_gateway::Gateway;
use dormouse_image::Cache;
use dormouse_sandbox::{Candidate, Platform};
use dormouse_vmm::{Container, Driver as VmmDriver, Firecracker, Qemu, open_kvm};

use crate::config::{Acceleration, Config, Driver};

/// The default timeout of a trial, which `sandbox.boot_timeout` overrides. Emulation boots a guest
/// in a quarter of this time, so a KVM that needs more is of no use.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(15);

const SHARED_KERNEL: &str = "sandboxes are containers: they share this host's kernel, so a flaw \
    in it lets one reach the host and the others; their sleep keeps files and ends processes";
pub const CONTAINER_OFFER: &str = "`--driver container` runs at the host's own speed, but needs \
    root, and its sandboxes share the host's kernel, so a flaw in that lets one out";
const WITHOUT_FIRECRACKER: &str = "sandboxes run on QEMU, which is slower to create and wake \
    them, takes more RAM, and shows a guest more code to attack";

/// The drivers that sandboxes may run on, and what the operator should know about that choice.
pub struct DriverCandidates {
    /// The drivers to try, the best first.
    candidates: Vec<Candidate>,
    fallback: Arc<dyn VmmDriver>,
    pub no_kvm: Option<NoKvm>,
    /// Why `auto` will not try Firecracker on a host that has KVM.
    pub no_firecracker: Option<String>,
    pub notices: Vec<String>,
}

/// Why KVM will not be tried, and what to do about that.
pub struct NoKvm {
    pub reason: String,
    pub advice: String,
}

impl NoKvm {
    fn because(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            advice: CONTAINER_OFFER.into(),
        }
    }

    /// Returns `None` if `/dev/kvm` opens.
    pub fn of_host() -> Option<Self> {
        let error = open_kvm().err()?;
        if error.kind() != std::io::ErrorKind::PermissionDenied {
            return Some(Self::because(error.to_string()));
        }
        let uid = rustix::process::geteuid().as_raw();
        let advice = format!(
            "this host has KVM, so run `sudo usermod --append --groups kvm $(id -un {uid})`, \
             log in again, and start the server again"
        );
        Some(Self {
            reason: error.to_string(),
            advice,
        })
    }
}

impl DriverCandidates {
    /// Finds the VMMs, after fetching Firecracker if this host can use it and has none. `driver`
    /// overrides the configuration's.
    pub async fn gather(
        home: &Home,
        config: &Config,
        driver: Option<Driver>,
        gateway: &Gateway,
    ) -> anyhow::Result<Self> {
        let driver = driver.unwrap_or(config.vmm.driver);
        let fetch_failure = match fetch_firecracker(home, config, driver, gateway).await {
            Ok(()) => None,
            Err(error) if driver == Driver::Firecracker => return Err(error),
            Err(error) => Some(error),
        };

        let mut machines = Self::find(home, config, driver)?;
        if let Some(error) = fetch_failure {
            machines.no_firecracker = Some(without_firecracker(&error));
        }
        Ok(machines)
    }

    fn new(candidates: Vec<Candidate>, fallback: Arc<dyn VmmDriver>) -> Self {
        Self {
            candidates,
            fallback,
            no_kvm: None,
            no_firecracker: None,
            notices: Vec::new(),
        }
    }

    /// The platform that boots `guest_init` on these drivers. It takes the candidates.
    pub fn take_platform(&mut self, home: &Home, guest_init: &'static [u8]) -> Platform {
        let candidates = std::mem::take(&mut self.candidates);
        Platform::new(
            home.root.join("boot"),
            Cache::new(&home.cache),
            candidates,
            self.fallback.clone(),
            guest_init,
        )
    }

    fn find(home: &Home, config: &Config, driver: Driver) -> anyhow::Result<Self> {
        if Arch::guest() != Arch::HOST {
            return Self::foreign(home, config, driver);
        }
        match (driver, config.vmm.acceleration) {
            (Driver::Container, _) => Self::containers(home, config),
            (Driver::Firecracker, _) => Self::firecracker(home, config),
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

    /// Guests whose kind of processor is not the host's can only be emulated.
    fn foreign(home: &Home, config: &Config, driver: Driver) -> anyhow::Result<Self> {
        let architecture = Arch::guest().debian();
        let reason = format!("DORMOUSE_FOREIGN_INIT makes them {architecture}");
        ensure!(
            matches!(driver, Driver::Auto | Driver::Qemu),
            "only QEMU can run these guests, since {reason}"
        );
        Self::emulated(home, config, NoKvm::because(reason))
    }

    fn containers(home: &Home, config: &Config) -> anyhow::Result<Self> {
        let runtime = Container::find(&config.vmm.runc(&home.root))?;
        let mut machines = Self::new(Vec::new(), Arc::new(runtime));
        machines.notices.push(SHARED_KERNEL.into());
        if config.sandbox.pool > 0 {
            let notice = "sandbox.pool has no effect on containers";
            machines.notices.push(notice.into());
        }
        Ok(machines)
    }

    fn firecracker(home: &Home, config: &Config) -> anyhow::Result<Self> {
        let vmm = &config.vmm;
        ensure!(
            vmm.acceleration != Acceleration::Emulation,
            "Firecracker cannot emulate; use the `qemu` driver"
        );
        // Without KVM no release is fetched, and then KVM is the cause to name.
        if vmm.firecracker_release(&home.root).is_some() {
            require_kvm().context("Firecracker needs KVM")?;
        }
        let firecracker = Firecracker::find(&vmm.firecracker(&home.root))?;
        require_kvm().context("Firecracker needs KVM")?;
        Ok(Self::new(Vec::new(), firecracker.saving(vmm.save_ram)))
    }

    fn emulated(home: &Home, config: &Config, no_kvm: NoKvm) -> anyhow::Result<Self> {
        let qemu = Qemu::find(&config.vmm.qemu(&home.root))?;
        let mut machines = Self::new(Vec::new(), qemu.saving(config.vmm.save_ram));
        machines.no_kvm = Some(no_kvm);
        Ok(machines)
    }

    /// Tries Firecracker, then QEMU on KVM, then emulation, as far as the configuration allows.
    fn on_kvm(home: &Home, config: &Config, driver: Driver) -> anyhow::Result<Self> {
        let vmm = &config.vmm;
        let qemu = Qemu::find(&vmm.qemu(&home.root))?;

        let mut candidates = Vec::new();
        let mut no_firecracker = None;
        if driver == Driver::Auto {
            match Firecracker::find(&vmm.firecracker(&home.root)) {
                Ok(found) => {
                    let firecracker = found.saving(vmm.save_ram);
                    candidates.push(candidate(config, firecracker, found.version()));
                }
                Err(error) => no_firecracker = Some(without_firecracker(&error.into())),
            }
        }

        let qemu_on_kvm = qemu
            .with(dormouse_vmm::Acceleration::Kvm)
            .saving(vmm.save_ram);
        let fallback = if vmm.acceleration == Acceleration::Kvm {
            qemu_on_kvm
        } else {
            candidates.push(candidate(config, qemu_on_kvm, qemu.version()));
            qemu.saving(vmm.save_ram)
        };

        let mut machines = Self::new(candidates, fallback);
        machines.no_firecracker = no_firecracker;
        Ok(machines)
    }
}

fn candidate(config: &Config, driver: Arc<dyn VmmDriver>, version: &str) -> Candidate {
    let host = rustix::system::uname();
    Candidate {
        driver,
        version: format!("{version} on {:?} {:?}", host.release(), host.version()),
        timeout: config.sandbox.boot_timeout.unwrap_or(TRIAL_TIMEOUT),
    }
}

/// Fetches the configured release of Firecracker, unless it is there already or would not be used.
async fn fetch_firecracker(
    home: &Home,
    config: &Config,
    driver: Driver,
    gateway: &Gateway,
) -> anyhow::Result<()> {
    let is_usable = matches!(driver, Driver::Auto | Driver::Firecracker)
        && config.vmm.acceleration != Acceleration::Emulation
        && Arch::guest() == Arch::HOST
        && open_kvm().is_ok();
    match config.vmm.firecracker_release(&home.root) {
        Some(release) if is_usable && !release.program().exists() => release.fetch(gateway).await,
        _ => Ok(()),
    }
}

fn require_kvm() -> anyhow::Result<()> {
    match NoKvm::of_host() {
        Some(NoKvm { reason, advice }) => bail!("{reason}; {advice}"),
        None => Ok(()),
    }
}

fn without_firecracker(reason: &anyhow::Error) -> String {
    format!(
        "Firecracker is not used ({reason:#}), so {WITHOUT_FIRECRACKER}; \
         `vmm.driver = \"qemu\"` accepts that"
    )
}

/// The platform that a server on this home has, ready to boot guests.
pub async fn platform(home: &Home, guest_init: &'static [u8]) -> anyhow::Result<Platform> {
    let config = Config::load(&home.config_file())?;
    let platform =
        DriverCandidates::find(home, &config, config.vmm.driver)?.take_platform(home, guest_init);
    platform.prepare().await?;
    Ok(platform)
}

/// The home's `[vmm]` section, written so that it means the same in any other home.
pub fn vmm_settings(home: &Home) -> anyhow::Result<String> {
    let vmm = Config::load(&home.config_file())?.vmm;
    let choices = format!(
        "driver = '{:?}'\nacceleration = '{:?}'\nsave_ram = '{:?}'",
        vmm.driver, vmm.acceleration, vmm.save_ram
    );
    let choices = choices.to_lowercase();

    // A JSON string is a TOML string too.
    let quote = |path: PathBuf| serde_json::json!(path);
    let qemu = quote(vmm.qemu(&home.root));
    let firecracker = quote(vmm.firecracker(&home.root));
    let runc = quote(vmm.runc(&home.root));
    Ok(format!(
        "[vmm]\n{choices}\nqemu = {qemu}\nfirecracker = {firecracker}\nrunc = {runc}\n"
    ))
}

/// The runtime that the `container` driver has on this home.
pub fn container_runtime(home: &Home) -> anyhow::Result<Container> {
    let config = Config::load(&home.config_file())?;
    Ok(Container::find(&config.vmm.runc(&home.root))?)
}

/// The driver that the home's configuration asks for.
pub fn configured_driver(home: &Home) -> anyhow::Result<Driver> {
    Ok(Config::load(&home.config_file())?.vmm.driver)
}
