//! Where a server keeps its state, and how a client on the same machine finds it there.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The package's service has these.
const SERVICE_HOME: &str = "/var/lib/dormouse";
const SERVICE_CACHE: &str = "/var/cache/dormouse";
const SERVICE_UNIT: &str = "/usr/lib/systemd/system/dormouse.service";
/// The home's folder for pooled machines, copies under way and lent files. It is emptied at each start.
pub const SCRATCH: &str = "scratch";
const LENT: &str = "lent-";

#[derive(Debug, Clone)]
pub struct Home {
    pub root: PathBuf,
    /// Holds only what can be made again. Several homes may share one.
    pub cache: PathBuf,
}

/// What a running server writes to [`Home::address_file`] once it is ready.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    pub pid: u32,
}

impl Home {
    /// The home of the package's service, if that is installed and systemd is running.
    pub fn of_service() -> Option<Self> {
        let is_there = [SERVICE_UNIT, "/run/systemd/system"]
            .iter()
            .all(|path| Path::new(path).exists());
        is_there.then(|| Self {
            root: SERVICE_HOME.into(),
            cache: SERVICE_CACHE.into(),
        })
    }

    pub fn is_the_services(&self) -> bool {
        self.root == Path::new(SERVICE_HOME) && Self::of_service().is_some()
    }

    /// `DORMOUSE_HOME` and `DORMOUSE_CACHE`, or else the XDG folders. Whoever may read the service's home, as root may,
    /// gets that one unless they have used their own.
    pub fn from_env() -> io::Result<Self> {
        let own = Self::named_by_env();
        let is_chosen = std::env::var_os("DORMOUSE_HOME").is_some_and(|value| !value.is_empty())
            || own.as_ref().is_ok_and(|own| own.key_file().exists());
        Self::of_service()
            .filter(|service| !is_chosen && fs::read_dir(&service.root).is_ok())
            .map_or(own, Ok)
    }

    fn named_by_env() -> io::Result<Self> {
        let folder =
            |ours: &str, xdg: &str, default: &str| {
                let variable = |name| {
                    std::env::var_os(name)
                        .filter(|value| !value.is_empty())
                        .map(PathBuf::from)
                };
                let base = || {
                    variable(xdg)
                        .filter(|path| path.is_absolute())
                        .or_else(|| Some(std::env::home_dir()?.join(default)))
                };
                let path = variable(ours).or_else(|| Some(base()?.join("dormouse")));
                std::path::absolute(path.ok_or_else(|| {
                    io::Error::other(format!("there is no home folder; set {ours}"))
                })?)
            };
        Ok(Self {
            root: folder("DORMOUSE_HOME", "XDG_DATA_HOME", ".local/share")?,
            cache: folder("DORMOUSE_CACHE", "XDG_CACHE_HOME", ".cache")?,
        })
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.join("config.toml")
    }

    pub fn key_file(&self) -> PathBuf {
        self.root.join("operator.key")
    }

    /// Locked for as long as a server runs.
    pub fn lock_file(&self) -> PathBuf {
        self.root.join("server.lock")
    }

    pub fn address_file(&self) -> PathBuf {
        self.root.join("server.json")
    }

    pub fn log_file(&self) -> PathBuf {
        self.root.join("server.log")
    }

    /// A hard link here stands in for the upload of that name, for the one build whose id, without dashes, begins the name.
    /// No path goes through the API, so a key alone gets nobody a file of the host's.
    pub fn lent_file(&self, upload: &str) -> Option<PathBuf> {
        let is_plain = upload.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_plain.then(|| self.root.join(SCRATCH).join(format!("{LENT}{upload}")))
    }

    pub fn lent_files(&self) -> impl Iterator<Item = PathBuf> {
        let all = fs::read_dir(self.root.join(SCRATCH))
            .into_iter()
            .flatten()
            .flatten();
        all.filter(|entry| {
            entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(LENT.as_bytes())
        })
        .map(|entry| entry.path())
    }

    /// Whether a server is starting, running or stopping.
    pub fn is_locked(&self) -> io::Result<bool> {
        match File::open(self.lock_file()) {
            Ok(lock) => Ok(matches!(
                lock.try_lock_shared(),
                Err(TryLockError::WouldBlock)
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(about(&self.lock_file(), &error)),
        }
    }

    /// The running server's. A dead one's is never returned: its port may be anyone's by now, and would get the key.
    pub fn address(&self) -> io::Result<Option<Address>> {
        let address = || serde_json::from_slice(&fs::read(self.address_file()).ok()?).ok();
        Ok(self.is_locked()?.then(address).flatten())
    }

    pub fn key(&self) -> io::Result<String> {
        fs::read_to_string(self.key_file())
            .map(|key| key.trim().to_owned())
            .map_err(|error| about(&self.key_file(), &error))
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot read {}: {error}", path.display()),
    )
}
