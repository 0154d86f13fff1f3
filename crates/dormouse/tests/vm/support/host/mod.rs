//! A test's own home and server, driven through the CLI and the API.
//!
//! This file makes the test's folder and cleans up after it. Its parts add the ways to drive it.

mod api;
mod cli;
mod machines;
mod ran;
mod sandboxes;
mod seed;
mod server;
mod settings;
mod small_disk;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

pub use self::api::{http_client, read_status, send};
pub use self::machines::{all_pids, process_folder};
pub use self::ran::Ran;
use self::settings::{SHARED_FOLDER, acceleration, product_user, setting};
pub use self::settings::{
    chown_to_product_user, driver, in_containers, is_root, is_slow, on_kvm, on_lean_kernel,
    under_the_jailer, usual_cpus,
};
use self::small_disk::SmallDisk;
use super::slots::Slot;
use super::{copy_program, kill};

const DEBUG_BUILD: &str = env!("CARGO_BIN_EXE_dormouse");
/// The folder that `$HOME`, `$TMPDIR` and their like name. The product must leave it empty.
const ELSEWHERE: &str = "elsewhere";

/// One installation of the product. Dropping it stops the server, and fails the test if the server
/// has panicked or has left processes or stray files behind.
pub struct Host {
    /// The test's own folder, which holds the home and is where commands run.
    pub folder: PathBuf,
    pub home: PathBuf,
    pub cache: PathBuf,
    pub program: PathBuf,
    /// Who runs the product, if not whoever runs the tests.
    pub user: Option<u32>,
    /// Set if the home is a small file system of its own.
    small_disk: Option<SmallDisk>,
    _cleanup: tempfile::TempDir,
    _slot: Arc<Slot>,
}

impl Host {
    /// Makes a host with no server yet. `config` continues the `[gateway]` section of config.toml,
    /// which never lets anything but loopback be dialled.
    pub fn stopped(config: &str) -> Self {
        Self::with_program(&setting("DORMOUSE_TEST_PROGRAM", DEBUG_BUILD), config)
    }

    /// Makes a stopped host that runs a debug build, whichever build the other tests run. Only a
    /// debug build takes faults from the folder `faults`.
    pub fn stopped_for_faults(config: &str) -> Self {
        Self::with_program(&setting("DORMOUSE_TEST_DEBUG_PROGRAM", DEBUG_BUILD), config)
    }

    fn with_program(built: &str, config: &str) -> Self {
        let slot = Slot::take();
        // The space in the name finds paths that the product fails to quote.
        let cleanup = tempfile::Builder::new()
            .prefix("a test ")
            .tempdir_in(&*SHARED_FOLDER)
            .unwrap();
        let folder = cleanup.path().to_owned();
        chown_to_product_user(&folder);

        let program = folder.join("dormouse");
        if fs::hard_link(built, &program).is_err() {
            copy_program(Path::new(built), &program);
        }

        let host = Self {
            home: folder.join("home"),
            cache: SHARED_FOLDER.join("cache"),
            folder,
            program,
            user: product_user(),
            small_disk: None,
            _cleanup: cleanup,
            _slot: slot,
        };
        for name in ["home", ELSEWHERE, "faults"] {
            host.make_folder(name);
        }
        host.configure(config);
        host
    }

    /// Makes a host with a running server. `config` is as for [`Host::stopped`].
    ///
    /// On VMs, its home already has `base` and a booted snapshot of it, as after a first sandbox.
    pub fn start(config: &str) -> Self {
        let host = Self::stopped(config);
        if !in_containers() && !on_lean_kernel() {
            seed::fill(&host);
        }
        host.started()
    }

    /// Makes a host with a running server on a new home, which shares no file with another's.
    pub fn start_empty(config: &str) -> Self {
        Self::stopped(config).started()
    }

    /// Starts the server of a stopped host, on the kernel that the suite is testing.
    pub fn started(self) -> Self {
        self.up();
        if on_lean_kernel() {
            self.run(&["kernel", "build"]).ok();
        }
        self
    }

    /// Makes a host with a running server and one sandbox, named `box`.
    pub fn with_sandbox(options: &[&str]) -> Self {
        let host = Self::start("");
        host.run(&[&["create", "box"], options].concat()).ok();
        host
    }

    /// Rewrites config.toml. The `DORMOUSE_TEST_` variables apply unless `config` says otherwise.
    pub fn configure(&self, config: &str) {
        self.configure_server("", config);
    }

    /// Rewrites config.toml, with `server` as further lines of its `[server]` section.
    pub fn configure_server(&self, server: &str, config: &str) {
        let mut config = config.to_owned();
        let save_ram = setting("DORMOUSE_TEST_SAVE_RAM", "changed");
        set_default(&mut config, "vmm", "driver", &driver());
        set_default(&mut config, "vmm", "acceleration", &acceleration());
        set_default(&mut config, "vmm", "save_ram", &save_ram);
        if is_slow() {
            set_default(&mut config, "sandbox", "boot_timeout", "10m");
        }

        let text = format!(
            "[server]\nlisten = '127.0.0.1:0'\n{server}\n[gateway]\nmapped_only = true\n{config}"
        );
        self.write(self.home.join("config.toml"), text);
    }

    /// Makes a folder that the product's user owns, below the test's folder.
    pub fn make_folder(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.folder.join(name);
        fs::create_dir(&path).unwrap();
        chown_to_product_user(&path);
        path
    }

    /// Writes a file that the product's user owns, below the test's folder.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.join(name);
        fs::write(&path, content).unwrap();
        chown_to_product_user(&path);
        path
    }

    /// Writes an executable file below the test's folder.
    pub fn write_program(&self, name: &str, content: &str) -> PathBuf {
        let text = self.write("program.txt", content);
        let path = self.folder.join(name);
        copy_program(&text, &path);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        path
    }

    /// The home's path as the product sees it, which differs from `home` on a small disk.
    fn product_home(&self) -> PathBuf {
        if self.small_disk.is_some() {
            self.folder.join("home")
        } else {
            self.home.clone()
        }
    }

    /// Deletes every sandbox, after printing its console if the test is failing.
    fn delete_sandboxes(&self) {
        let listed = self.run(&["ls", "--json"]).stdout;
        let sandboxes: Vec<Value> = serde_json::from_str(&listed).unwrap_or_default();
        for id in sandboxes.iter().filter_map(|row| row["id"].as_str()) {
            if std::thread::panicking() {
                eprintln!("--- console of {id}\n{}", self.run(&["logs", id]).stdout);
            }
            self.run(&["rm", id]);
        }
    }

    /// The processes that still work in the home.
    fn processes_in_home(&self) -> Vec<u32> {
        let home = self.product_home();
        all_pids()
            .filter(|&pid| process_folder(pid).is_some_and(|path| path.starts_with(&home)))
            .collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let log = fs::read_to_string(self.home.join("server.log")).unwrap_or_default();
        // Deleting sandboxes is quicker than letting `down` flush them.
        self.delete_sandboxes();
        let down = self.run(&["down"]);
        let leaked = self.processes_in_home();
        for &pid in &leaked {
            kill(pid);
        }

        if std::thread::panicking() {
            eprintln!("--- server.log\n{log}");
            return;
        }
        // `down` succeeds only once no server holds the home.
        down.ok();
        assert!(leaked.is_empty(), "processes were left behind");
        assert!(!log.contains("panicked"), "{log}");
        let strays: Vec<_> = fs::read_dir(self.folder.join(ELSEWHERE)).unwrap().collect();
        assert!(
            strays.is_empty(),
            "written outside the home and the cache: {strays:?}"
        );
    }
}

/// Sets `key` in a section of `config`, unless the test has set it already.
fn set_default(config: &mut String, section: &str, key: &str, value: &str) {
    let header = format!("[{section}]\n");
    if !config.contains(&header) {
        config.push('\n');
        config.push_str(&header);
    }
    if !config.contains(&format!("{key} = ")) {
        *config = config.replace(&header, &format!("{header}{key} = '{value}'\n"));
    }
}
