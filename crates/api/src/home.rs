//! Where a server keeps its state, and how a client on the same machine finds it there.

use std::fs::{self, DirEntry, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

// The paths of the package's systemd service.
const SERVICE_HOME: &str = "/var/lib/dormouse";
const SERVICE_CACHE: &str = "/var/cache/dormouse";
const SERVICE_UNIT: &str = "/usr/lib/systemd/system/dormouse.service";
/// This folder exists only while systemd is running.
const SYSTEMD_RUNTIME: &str = "/run/systemd/system";

/// The home's folder for pooled machines, copies under way and lent files. The server empties it at
/// each start.
pub const SCRATCH: &str = "scratch";
const LENT_PREFIX: &str = "lent-";

/// The two folders of one server.
#[derive(Debug, Clone)]
pub struct Home {
    /// The folder with the server's configuration and all of its state.
    pub root: PathBuf,
    /// The folder for what can be made again. Several homes may share one.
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
        if !Path::new(SERVICE_UNIT).exists() || !Path::new(SYSTEMD_RUNTIME).exists() {
            return None;
        }
        Some(Self {
            root: SERVICE_HOME.into(),
            cache: SERVICE_CACHE.into(),
        })
    }

    /// Whether this is the home of the package's service.
    pub fn is_service_home(&self) -> bool {
        self.root == Path::new(SERVICE_HOME) && Self::of_service().is_some()
    }

    /// The home that this process should use.
    ///
    /// That is the user's own: `DORMOUSE_HOME` and `DORMOUSE_CACHE`, or else the XDG folders. But a
    /// user who can read the service's home, as root can, gets that one, unless they have named or
    /// already used a home of their own.
    pub fn from_env() -> io::Result<Self> {
        let own = Self::of_user();
        let has_named_own = path_variable("DORMOUSE_HOME").is_some();
        let has_used_own = own.as_ref().is_ok_and(|own| own.key_file().exists());
        if has_named_own || has_used_own {
            return own;
        }
        match Self::of_service() {
            Some(service) if fs::read_dir(&service.root).is_ok() => Ok(service),
            _ => own,
        }
    }

    fn of_user() -> io::Result<Self> {
        Ok(Self {
            root: user_folder("DORMOUSE_HOME", "XDG_DATA_HOME", ".local/share")?,
            cache: user_folder("DORMOUSE_CACHE", "XDG_CACHE_HOME", ".cache")?,
        })
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.join("config.toml")
    }

    /// The file with the operator's key.
    pub fn key_file(&self) -> PathBuf {
        self.root.join("operator.key")
    }

    /// The file that a server keeps locked for as long as it runs.
    pub fn lock_file(&self) -> PathBuf {
        self.root.join("server.lock")
    }

    /// The file with the running server's [`Address`].
    pub fn address_file(&self) -> PathBuf {
        self.root.join("server.json")
    }

    pub fn log_file(&self) -> PathBuf {
        self.root.join("server.log")
    }

    /// Where a local client can lend a file to the server, as a hard link, instead of uploading it.
    /// Returns `None` if `upload` is not a valid name.
    ///
    /// The link stands in for the upload of that name, for the one build whose id, without dashes,
    /// begins the name. No path goes through the API, so a key alone gets nobody a file of the
    /// host's.
    pub fn lent_file(&self, upload: &str) -> Option<PathBuf> {
        if !upload.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return None;
        }
        let name = format!("{LENT_PREFIX}{upload}");
        Some(self.root.join(SCRATCH).join(name))
    }

    /// The files that clients are lending now. See [`Home::lent_file`].
    pub fn lent_files(&self) -> impl Iterator<Item = PathBuf> {
        // A folder or an entry that cannot be read has nothing to lend.
        let folder = fs::read_dir(self.root.join(SCRATCH));
        let entries = folder.into_iter().flatten().flatten();
        entries.filter(is_lent).map(|entry| entry.path())
    }

    /// Whether a server is starting, running or stopping on this home.
    pub fn is_locked(&self) -> io::Result<bool> {
        let path = self.lock_file();
        let file = match File::open(&path) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(cannot_read(&path, &error)),
        };
        let attempt = file.try_lock_shared();
        Ok(matches!(attempt, Err(TryLockError::WouldBlock)))
    }

    /// The address of the server that runs on this home, once that is ready.
    ///
    /// A dead server's address is never returned: its port may be anyone's by now, and they would
    /// be sent the key.
    pub fn address(&self) -> io::Result<Option<Address>> {
        if !self.is_locked()? {
            return Ok(None);
        }
        let Ok(json) = fs::read(self.address_file()) else {
            return Ok(None);
        };
        Ok(serde_json::from_slice(&json).ok())
    }

    /// The operator's key.
    pub fn key(&self) -> io::Result<String> {
        let path = self.key_file();
        let text = fs::read_to_string(&path).map_err(|error| cannot_read(&path, &error))?;
        Ok(text.trim().to_owned())
    }
}

/// The folder that `own_variable` names, or else `dormouse` in an XDG base folder. That base is in
/// `xdg_variable`, or else at `xdg_default` in the user's home.
fn user_folder(own_variable: &str, xdg_variable: &str, xdg_default: &str) -> io::Result<PathBuf> {
    if let Some(folder) = path_variable(own_variable) {
        return std::path::absolute(folder);
    }
    let base = match path_variable(xdg_variable) {
        Some(base) if base.is_absolute() => base,
        _ => {
            let Some(user_home) = std::env::home_dir() else {
                let message = format!("there is no home folder; set {own_variable}");
                return Err(io::Error::other(message));
            };
            user_home.join(xdg_default)
        }
    };
    std::path::absolute(base.join("dormouse"))
}

/// The path in an environment variable, or `None` if the variable is unset or empty.
fn path_variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    if value.is_empty() {
        return None;
    }
    Some(value.into())
}

fn is_lent(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    name.as_encoded_bytes().starts_with(LENT_PREFIX.as_bytes())
}

fn cannot_read(path: &Path, error: &io::Error) -> io::Error {
    let message = format!("cannot read {}: {error}", path.display());
    io::Error::new(error.kind(), message)
}
