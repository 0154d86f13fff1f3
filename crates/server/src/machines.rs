//! Finds the VMMs that the configuration allows, and puts them in the order of their trials.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_api::home::Home;
use dormouse_arch::Arch;
use dormouse_image::Cache;
use dormouse_sandbox::{Candidate, Platform};
use dormouse_vmm::{Acceleration as Mode, Container, Driver as _, Firecracker, Qemu, open_kvm};

use crate::config::{Acceleration, Config, Driver, Vmm};

/// Emulation boots a guest in a quarter of this, so a KVM that needs more is of no use.
const KVM_TRIAL: Duration = Duration::from_secs(15);

const SHARED_KERNEL: &str = "sandboxes are containers: they share this host's kernel, so a flaw in it lets one reach \
    the host and the others; their sleep keeps files and ends processes";
pub const CONTAINER_OFFER: &str = "`--driver container` runs at the host's own speed, but needs root, and its \
    sandboxes share the host's kernel, so a flaw in that lets one out";

pub struct Machines {
    pub platform: Platform,
    /// Why KVM will not be tried, if it will not.
    pub no_kvm: Option<String>,
    pub notices: Vec<String>,
}

impl Machines {
    /// `driver` wins over the configuration's.
    pub fn find(home: &Home, config: &Config, driver: Option<Driver>) -> anyhow::Result<Self> {
        let (driver, acceleration, save) =
            (driver.unwrap_or(config.vmm.driver), config.vmm.acceleration, config.vmm.save_ram);
        let machines = |candidates, fallback, no_kvm, notices| {
            let platform = Platform::new(home.root.join("boot"), Cache::new(&home.cache), candidates, fallback);
            Ok(Self { platform, no_kvm, notices })
        };
        let firecracker = || Firecracker::find(&config.firecracker(&home.root));
        if Arch::guest() != Arch::HOST {
            let why = format!("DORMOUSE_FOREIGN_INIT makes them {}", Arch::guest().debian());
            ensure!(matches!(driver, Driver::Auto | Driver::Qemu), "only QEMU can run these guests, since {why}");
            return machines(Vec::new(), Qemu::find(&config.qemu(&home.root))?.saving(save), Some(why), Vec::new());
        }
        match driver {
            Driver::Container => {
                let found = Arc::new(Container::find(&config.runc(&home.root))?);
                let pool = (config.sandbox.pool > 0).then(|| "sandbox.pool has no effect on containers".into());
                return machines(Vec::new(), found, None, [SHARED_KERNEL.into()].into_iter().chain(pool).collect());
            }
            Driver::Firecracker => {
                let found = firecracker()?;
                ensure!(acceleration != Acceleration::Emulation, "Firecracker cannot emulate; use the `qemu` driver");
                open_kvm().context("Firecracker needs KVM")?;
                return machines(Vec::new(), found.saving(save), None, Vec::new());
            }
            Driver::Auto | Driver::Qemu => {}
        }

        let emulated = Qemu::find(&config.qemu(&home.root))?;
        let kvm = emulated.with(Mode::Kvm).saving(save);
        let why_not = match (acceleration, open_kvm()) {
            (Acceleration::Kvm, opened) => opened.map(|()| None).context("vmm.acceleration is `kvm`")?,
            (Acceleration::Auto, opened) => opened.err().map(|error| error.to_string()),
            (Acceleration::Emulation, _) => Some("config.toml asks for it".into()),
        };
        if why_not.is_some() {
            return machines(Vec::new(), emulated.saving(save), why_not, Vec::new());
        }

        let host = rustix::system::uname();
        let candidate = |driver, version: &str| {
            let version = format!("{version} on {:?} {:?}", host.release(), host.version());
            Candidate { driver, version, patience: KVM_TRIAL }
        };
        let (mut candidates, mut notices) = (Vec::new(), Vec::new());
        match (driver == Driver::Auto).then(firecracker) {
            Some(Ok(found)) => candidates.push(candidate(found.saving(save), found.version())),
            None | Some(Err(dormouse_vmm::Error::FirecrackerMissing(_))) => {}
            Some(Err(error)) => notices.push(format!("Firecracker is not used: {:#}", anyhow::Error::from(error))),
        }
        if acceleration == Acceleration::Kvm {
            return machines(candidates, kvm, None, notices);
        }
        candidates.push(candidate(kvm, emulated.version()));
        machines(candidates, emulated.saving(save), None, notices)
    }
}

/// The platform that a server on this home has.
pub async fn platform(home: &Home) -> anyhow::Result<Platform> {
    let Machines { platform, .. } = Machines::find(home, &Config::load(&home.config_file())?, None)?;
    Ok(platform.prepare().await.map(|()| platform)?)
}

/// The home's `[vmm]` section, written so that it means the same in any other home.
pub fn vmm_settings(home: &Home) -> anyhow::Result<String> {
    let config = Config::load(&home.config_file())?;
    let Vmm { driver, acceleration, save_ram, .. } = &config.vmm;
    let choices = format!("driver = '{driver:?}'\nacceleration = '{acceleration:?}'\nsave_ram = '{save_ram:?}'");
    // A JSON string is a TOML one too.
    let program = |path| serde_json::json!(path);
    let [qemu, firecracker, runc] =
        [Config::qemu, Config::firecracker, Config::runc].map(|find| program(find(&config, &home.root)));
    Ok(format!("[vmm]\n{}\nqemu = {qemu}\nfirecracker = {firecracker}\nrunc = {runc}\n", choices.to_lowercase()))
}

/// The runtime that the `container` driver has on this home.
pub fn container_runtime(home: &Home) -> anyhow::Result<Container> {
    Ok(Container::find(&Config::load(&home.config_file())?.runc(&home.root))?)
}

pub fn configured_driver(home: &Home) -> anyhow::Result<Driver> {
    Ok(Config::load(&home.config_file())?.vmm.driver)
}
