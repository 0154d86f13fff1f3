//! A real Gitea, which guests know as git.test.
//!
//! Its one user, `ada`, owns the private repositories `app` and `other`. Her token may do anything.

use std::path::Path;
use std::process::Command;

use base64::prelude::*;
use serde_json::{Value, json};

use super::daemon::{Daemon, free_port, tool};
use super::host::send;
use super::{args, skip};

/// The content of `calc.py` in `ada/app`.
pub const BUGGY: &str = "def add(a, b):\n    return a - b\n";
const PROGRAM: &str = "gitea/bin/gitea";
const PASSWORD: &str = "correct-horse";

/// The condition of a scenario that starts a forge.
pub fn has_forge() -> bool {
    let is_installed = tool(PROGRAM).exists();
    if !is_installed {
        skip("there is no Gitea; `make test` installs it if micromamba is on PATH");
    }
    is_installed
}

pub struct Forge {
    pub url: String,
    pub token: String,
    _running: Daemon,
    _folder: tempfile::TempDir,
}

fn settings(port: u16) -> String {
    format!(
        "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = https://git.test/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 60000
[security]
INSTALL_LOCK = true
[actions]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn"
    )
}

/// A command for a Gitea whose data and settings are in `folder`.
fn gitea(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(tool(PROGRAM));
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("HOME", folder)
        .current_dir(folder);
    command.arg("--work-path").arg(folder);
    command.arg("--config").arg(folder.join("app.ini"));
    command.args(args(arguments));
    command
}

impl Forge {
    /// Starts the forge. Ask [`has_forge`] first.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        std::fs::write(folder.path().join("app.ini"), settings(port)).unwrap();

        let add_user = format!(
            "admin user create --admin --username ada --password {PASSWORD} \
             --email ada@example.com --must-change-password=false"
        );
        for step in ["migrate", &add_user] {
            let ran = gitea(folder.path(), step).output().unwrap();
            assert!(ran.status.success(), "{ran:?}");
        }
        let running = Daemon::start(&mut gitea(folder.path(), "web"), port);

        let mut forge = Self {
            url: format!("http://127.0.0.1:{port}"),
            token: String::new(),
            _running: running,
            _folder: folder,
        };
        forge.token = forge.new_token("first");
        for name in ["app", "other"] {
            let repository =
                json!({"name": name, "private": true, "auto_init": true, "default_branch": "main"});
            forge.api("POST", "/user/repos", repository);
        }
        forge.commit("calc.py", BUGGY);
        forge
    }

    /// The line of `[gateway.hosts]` that sends this name here.
    pub fn serving(&self, name: &str) -> String {
        format!("'{name}' = '{}'\n", self.url)
    }

    /// Makes another token of `ada`'s that may do anything.
    pub fn new_token(&self, name: &str) -> String {
        let request = json!({"name": name, "scopes": ["all"]});
        let token = self.api("POST", "/users/ada/tokens", request);
        token["sha1"].as_str().unwrap().into()
    }

    /// Calls Gitea's API as `ada`. The call must succeed.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .unwrap();
        let url = format!("{}/api/v1{path}", self.url);
        let request = client
            .request(method.parse().unwrap(), url)
            .basic_auth("ada", Some(PASSWORD))
            .json(&body);

        let (status, text) = send(request);
        assert!(status < 300, "{method} {path}: {status} {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    /// Gets a path of the API below the repository `ada/app`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.api("GET", &format!("/repos/ada/app/{path}"), Value::Null)
    }

    /// Adds a file to `main` of `ada/app`.
    pub fn commit(&self, name: &str, content: &str) {
        let file = json!({"content": BASE64_STANDARD.encode(content)});
        self.api("POST", &format!("/repos/ada/app/contents/{name}"), file);
    }

    /// Reads a file from a branch of `ada/app`.
    pub fn file(&self, branch: &str, name: &str) -> String {
        let file = self.get(&format!("contents/{name}?ref={branch}"));
        let encoded = file["content"].as_str().unwrap();
        String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
    }
}
