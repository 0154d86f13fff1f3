//! A home with its server, driven through the CLI and the API.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use serde_json::Value;

use super::slots::Slot;
use super::small_disk::SmallDisk;
use super::{RUNTIME, assert_has, eventually};

/// Who runs the product when the tests are run by root.
const NOBODY: u32 = 65534;
const DEBUG_BUILD: &str = env!("CARGO_BIN_EXE_dormouse");

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The `container` driver and Firecracker's jailer need root.
fn unprivileged() -> Option<u32> {
    let needs_root = in_containers() || std::env::var_os("DORMOUSE_TEST_AS_ROOT").is_some();
    is_root().then_some(if needs_root { 0 } else { NOBODY })
}

pub fn under_the_jailer() -> bool {
    driver() == "firecracker" && unprivileged() == Some(0)
}

/// Whether guests must run on KVM. Otherwise they do only if the product's user may, and it works.
pub fn on_kvm() -> bool {
    setting("DORMOUSE_TEST_ACCELERATION", "auto") == "kvm"
}

/// The options for as many CPUs as most users' sandboxes have. The emulated machine has one, and so would they by default.
pub fn usual_cpus() -> &'static [&'static str] {
    if on_kvm() { &["--cpus", "2"] } else { &[] }
}

/// Whether the host is itself emulated, so that everything takes many times as long.
pub fn is_slow() -> bool {
    std::env::var_os("DORMOUSE_TEST_SLOW_HOST").is_some()
}

/// Holds every test's folder and the cache that they share. Root's checkout may be closed to other users.
static SHARED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = std::env::var_os("DORMOUSE_TEST_FOLDER") {
        let owner = unprivileged().unwrap_or(rustix::process::geteuid().as_raw());
        assert!(
            Command::new("chown")
                .arg("-R")
                .arg(owner.to_string())
                .arg(&folder)
                .status()
                .unwrap()
                .success()
        );
        return folder.into();
    }
    let Some(user) = unprivileged() else {
        return PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    };
    let folder = PathBuf::from(format!("/tmp/dormouse-tests-{user}"));
    if fs::create_dir(&folder).is_ok() {
        give(&folder);
    }
    assert_eq!(
        fs::symlink_metadata(&folder).unwrap().uid(),
        user,
        "{} is someone else's",
        folder.display()
    );
    folder
});

fn setting(variable: &str, default: &str) -> String {
    std::env::var(variable).unwrap_or(default.into())
}

pub fn driver() -> String {
    setting("DORMOUSE_TEST_DRIVER", "qemu")
}

pub fn in_containers() -> bool {
    driver() == "container"
}

pub fn on_lean_kernel() -> bool {
    setting("DORMOUSE_TEST_KERNEL", "debian") == "lean"
}

pub fn give(path: &Path) {
    lchown(path, unprivileged(), unprivileged()).unwrap();
}

pub struct Host {
    pub folder: PathBuf,
    pub home: PathBuf,
    pub cache: PathBuf,
    pub program: PathBuf,
    /// Who runs the product, if not whoever runs the tests.
    pub user: Option<u32>,
    /// Set if the home is a small file system of its own.
    pub(super) small_disk: Option<SmallDisk>,
    _cleanup: tempfile::TempDir,
    _slot: Arc<Slot>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn fails(self, cause: &str) {
        assert_ne!(self.code, 0, "{self:#?}");
        assert_has(&self.stderr, cause);
    }
}

impl Host {
    /// With no server yet. `config` follows `[gateway]`, which never lets anything but loopback be dialled.
    pub fn stopped(config: &str) -> Self {
        Self::with_program(&setting("DORMOUSE_TEST_PROGRAM", DEBUG_BUILD), config)
    }

    /// The same with a debug build, whichever the other tests have, since only that takes faults from the folder `faults`.
    pub fn stopped_for_faults(config: &str) -> Self {
        Self::with_program(&setting("DORMOUSE_TEST_DEBUG_PROGRAM", DEBUG_BUILD), config)
    }

    fn with_program(built: &str, config: &str) -> Self {
        let slot = Slot::take();
        // The space is there on purpose.
        let cleanup = tempfile::Builder::new()
            .prefix("a test ")
            .tempdir_in(&*SHARED)
            .unwrap();
        let folder = cleanup.path().to_owned();
        give(&folder);
        let (home, cache, program) = (
            folder.join("home"),
            SHARED.join("cache"),
            folder.join("dormouse"),
        );
        // Copying with a child keeps the file from being open for writing in this process while another thread forks.
        assert!(
            fs::hard_link(built, &program).is_ok()
                || Command::new("cp")
                    .arg(built)
                    .arg(&program)
                    .status()
                    .unwrap()
                    .success()
        );
        let host = Self {
            folder,
            home,
            cache,
            program,
            user: unprivileged(),
            small_disk: None,
            _cleanup: cleanup,
            _slot: slot,
        };
        ["home", "elsewhere", "faults"]
            .iter()
            .for_each(|name| drop(host.make_folder(name)));
        host.configure(config);
        host
    }

    pub fn start(config: &str) -> Self {
        Self::stopped(config).started()
    }

    pub fn started(self) -> Self {
        self.up();
        if on_lean_kernel() {
            self.run(&["kernel", "build"]).ok();
        }
        self
    }

    /// A server with one sandbox, named `box`.
    pub fn with_sandbox(options: &[&str]) -> Self {
        let host = Self::start("");
        host.run(&[&["create", "box"], options].concat()).ok();
        host
    }

    /// The `DORMOUSE_TEST_` variables apply unless `config` says otherwise.
    pub fn configure(&self, config: &str) {
        self.configure_server("", config);
    }

    /// `server` follows `[server]`.
    pub fn configure_server(&self, server: &str, config: &str) {
        let mut defaults = vec![
            ("vmm", "driver", driver()),
            (
                "vmm",
                "acceleration",
                setting("DORMOUSE_TEST_ACCELERATION", "auto"),
            ),
            (
                "vmm",
                "save_ram",
                setting("DORMOUSE_TEST_SAVE_RAM", "changed"),
            ),
        ];
        if is_slow() {
            defaults.push(("sandbox", "boot_timeout", "10m".into()));
        }
        let mut config = config.to_owned();
        for (section, key, value) in defaults {
            let header = format!("[{section}]\n");
            if !config.contains(&header) {
                config += &format!("\n{header}");
            }
            if !config.contains(&format!("{key} = ")) {
                config = config.replace(&header, &format!("{header}{key} = '{value}'\n"));
            }
        }
        self.write(
            self.home.join("config.toml"),
            format!("[server]\nlisten = '127.0.0.1:0'\n{server}\n[gateway]\nmapped_only = true\n{config}"),
        );
    }

    pub fn make_folder(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.folder.join(name);
        fs::create_dir(&path).unwrap();
        give(&path);
        path
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.join(name);
        fs::write(&path, content).unwrap();
        give(&path);
        path
    }

    pub fn write_program(&self, name: &str, content: &str) -> PathBuf {
        let (text, path) = (self.write("program.txt", content), self.folder.join(name));
        assert!(
            Command::new("cp")
                .arg(text)
                .arg(&path)
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        path
    }

    /// Any program, as the ordinary user, with this home.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let group = if on_kvm() {
            Some(fs::metadata("/dev/kvm").unwrap().gid())
        } else {
            self.user
        };
        let ids = self.user.zip(group);
        let mut command = match &self.small_disk {
            Some(disk) => disk.command(ids, &self.folder, program),
            None => Command::new(program),
        };
        command
            .env("DORMOUSE_HOME", self.own_home())
            .env("DORMOUSE_CACHE", &self.cache)
            .env("HOST_ONLY", "not for guests");
        command.env("DORMOUSE_FAULTS", self.folder.join("faults"));
        command
            .env_remove("DORMOUSE_URL")
            .env_remove("DORMOUSE_KEY")
            .current_dir(&self.folder);
        command.envs(
            ["HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"]
                .map(|name| (name, self.folder.join("elsewhere"))),
        );
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if let Some((user, group)) = ids
            && self.small_disk.is_none()
        {
            command.uid(user).gid(group);
        }
        command
    }

    /// The home's path as the product sees it.
    fn own_home(&self) -> PathBuf {
        if self.small_disk.is_some() {
            self.folder.join("home")
        } else {
            self.home.clone()
        }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.program);
        command.args(arguments);
        command
    }

    /// As a client on another machine, which knows only the server's address and a key.
    pub fn remote(&self, key: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command
            .env("DORMOUSE_URL", self.url())
            .env("DORMOUSE_KEY", key);
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.spawn(arguments))
    }

    pub fn pipe(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut child = self
            .command(arguments)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            Ran::of(child)
        })
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).ok()).unwrap()
    }

    pub fn up(&self) {
        self.run(&["up"]).ok();
    }

    /// Makes the harness `scripted`, which does what its prompt says.
    pub fn add_scripted_harness(&self) {
        self.add_scripted_harness_with(&[]);
    }

    pub fn add_scripted_harness_with(&self, options: &[&str]) {
        self.make_folder("files");
        self.write("files/harness.py", include_str!("../fixtures/harness.py"));
        self.write("files/scenes.py", include_str!("../fixtures/scenes.py"));
        let timeout = if is_slow() { "5m" } else { "20s" };
        let add = [
            "harness",
            "add",
            "scripted",
            "--dir",
            "files",
            "--timeout",
            timeout,
        ];
        self.run(&[&add, options, &["--", "python3", "harness.py"]].concat())
            .ok();
    }

    /// Returns once a sandbox is ready for a new chat, with its harness started.
    pub fn wait_for_spare(&self) {
        eventually("a spare", || {
            (self.metric("dormouse_spares") > 0.0).then_some(())
        });
    }

    /// Runs a script in `box`, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.sh_in("box", script)
    }

    #[track_caller]
    pub fn sh_in(&self, sandbox: &str, script: &str) -> String {
        self.run(&["exec", sandbox, "--", "bash", "-c", script])
            .ok()
    }

    pub fn folder_of(&self, sandbox: &str) -> PathBuf {
        self.home
            .join("sandboxes")
            .join(self.sandbox(sandbox)["id"].as_str().unwrap())
    }

    /// Returns the id of a fork, or where there are none of a sandbox made from a copy of its disk.
    pub fn copy_of(&self, sandbox: &str) -> String {
        match in_containers() {
            true => self
                .run(&[
                    "create",
                    "-t",
                    &self.run(&["snapshot", "create", sandbox, "--cold"]).ok(),
                ])
                .ok(),
            false => self.run(&["fork", sandbox]).ok(),
        }
    }

    /// The processes that work below this folder of the home.
    pub fn machines_in(&self, folder: &str) -> Vec<u32> {
        let folder = self.own_home().join(folder);
        all_pids()
            .filter(|&pid| {
                workplace(pid).is_some_and(|path| path != folder && path.starts_with(&folder))
            })
            .collect()
    }

    /// Its id and its access token.
    pub fn access(&self, sandbox: &str) -> (String, String) {
        let (_, about) = self.api("GET", &format!("/sandboxes/{sandbox}"), Value::Null);
        (
            about["sandboxID"].as_str().unwrap().into(),
            about["envdAccessToken"].as_str().unwrap().into(),
        )
    }

    /// A request with the sandbox's access token.
    pub fn inside(&self, sandbox: &str, method: &str, path: &str) -> reqwest::RequestBuilder {
        let (id, token) = self.access(sandbox);
        self.request(method, path)
            .header("e2b-sandbox-id", id)
            .header("x-access-token", token)
    }

    /// 0 if there is none of that name.
    pub fn metric(&self, name: &str) -> f64 {
        let (_, text) = send(self.request("GET", "/metrics").bearer_auth(self.key()));
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap_or_default()
    }

    /// By id or name.
    pub fn sandbox(&self, which: &str) -> Value {
        let all = self.json(&["ls"]);
        all.as_array()
            .unwrap()
            .iter()
            .find(|row| row["id"] == which || row["name"] == which)
            .cloned()
            .unwrap_or_default()
    }

    pub fn wait_for_state(&self, sandbox: &str, state: &str) {
        eventually(&format!("{sandbox} to be {state}"), || {
            (self.sandbox(sandbox)["state"] == state).then_some(())
        });
    }

    pub fn vmm_pid(&self, sandbox: &str) -> u32 {
        self.sandbox(sandbox)["vmm_pid"]
            .as_u64()
            .unwrap()
            .try_into()
            .unwrap()
    }

    pub fn server_pid(&self) -> u32 {
        self.json(&["status"])["pid"]
            .as_u64()
            .unwrap()
            .try_into()
            .unwrap()
    }

    pub fn crash_server(&self) {
        super::kill(self.server_pid());
        self.wait_for_no_server();
    }

    /// Starts a server in place of one that has crashed by itself.
    pub fn recover(&self) {
        self.wait_for_no_server();
        self.up();
    }

    fn wait_for_no_server(&self) {
        eventually("the lock to be free", || {
            fs::File::open(self.home.join("server.lock"))
                .unwrap()
                .try_lock_shared()
                .ok()
        });
    }

    pub fn key(&self) -> String {
        fs::read_to_string(self.home.join("operator.key"))
            .unwrap()
            .trim()
            .to_owned()
    }

    pub fn url(&self) -> String {
        let address: Value =
            serde_json::from_slice(&fs::read(self.home.join("server.json")).unwrap()).unwrap();
        address["url"].as_str().unwrap().to_owned()
    }

    /// With no key.
    pub fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
            reqwest::Client::builder()
                .no_proxy()
                .pool_max_idle_per_host(0)
                .build()
                .unwrap()
        });
        CLIENT.request(method.parse().unwrap(), self.url() + path)
    }

    /// As the operator.
    pub fn api(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let (status, text) = send(
            self.request(method, path)
                .bearer_auth(self.key())
                .json(&body),
        );
        (status, serde_json::from_str(&text).unwrap_or_default())
    }

    /// As the operator, acting for one of their end users.
    pub fn api_for(&self, end_user: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = self
            .request(method, path)
            .bearer_auth(self.key())
            .header("dormouse-user", end_user.as_bytes());
        let (status, text) = send(request.json(&body));
        (status, serde_json::from_str(&text).unwrap_or_default())
    }
}

pub fn all_pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Its working folder; or for a container's init, or a jailed Firecracker, the folder that its disk is in.
pub fn workplace(pid: u32) -> Option<PathBuf> {
    let cwd = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    let command_line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    if command_line.starts_with(b"/firecracker\0") {
        // In its jail it knows no path of the host's, but for that of its console.
        return Some(
            fs::read_link(format!("/proc/{pid}/fd/1"))
                .ok()?
                .parent()?
                .to_owned(),
        );
    }
    if !command_line.starts_with(b"/init\0container\0") {
        return Some(cwd);
    }
    // Its stderr is a log beside its disk.
    Some(
        fs::read_link(format!("/proc/{pid}/fd/2"))
            .ok()?
            .parent()?
            .to_owned(),
    )
}

/// Of the stream that never ends, it reads the first event.
pub fn send(request: reqwest::RequestBuilder) -> (u16, String) {
    RUNTIME.block_on(async {
        let mut response = request.send().await.unwrap();
        let status = response.status().as_u16();
        match response.url().path() {
            "/api/v1/inbox" => (
                status,
                String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).into(),
            ),
            _ => (status, response.text().await.unwrap()),
        }
    })
}

impl Drop for Host {
    fn drop(&mut self) {
        let log = fs::read_to_string(self.home.join("server.log")).unwrap_or_default();
        // Deleting is quicker than flushing.
        let listed: Value =
            serde_json::from_str(&self.run(&["ls", "--json"]).stdout).unwrap_or_default();
        for id in listed
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|row| row["id"].as_str())
        {
            if std::thread::panicking() {
                eprintln!("--- console of {id}\n{}", self.run(&["logs", id]).stdout);
            }
            self.run(&["rm", id]);
        }
        let down = self.run(&["down"]);

        let ours =
            |pid: &u32| workplace(*pid).is_some_and(|path| path.starts_with(self.own_home()));
        let leaked: Vec<u32> = all_pids().filter(ours).collect();
        leaked.iter().copied().for_each(super::kill);
        if std::thread::panicking() {
            return eprintln!("--- server.log\n{log}");
        }
        down.ok(); // It succeeds only once no server holds the home.
        assert!(leaked.is_empty(), "processes were left behind");
        assert!(!log.contains("panicked"), "{log}");
        let strays: Vec<_> = fs::read_dir(self.folder.join("elsewhere"))
            .unwrap()
            .collect();
        assert!(
            strays.is_empty(),
            "written outside the home and the cache: {strays:?}"
        );
    }
}
