//! A real Gitea, which guests know as git.test. Its one user owns two private repositories, and her token may do anything.

use std::process::Command;

use base64::prelude::*;
use serde_json::{Value, json};

use super::daemon::{Daemon, free_port, tool};
use super::host::send;
use super::skip;

pub const BUGGY: &str = "def add(a, b):\n    return a - b\n";

pub struct Forge {
    pub url: String,
    pub token: String,
    _running: Daemon,
    _folder: tempfile::TempDir,
}

impl Forge {
    pub fn start() -> Option<Self> {
        let program = tool("gitea/bin/gitea");
        if !program.exists() {
            skip("there is no Gitea; `make test` installs it if micromamba is on PATH");
            return None;
        }
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let settings = format!(
            "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
            [server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = https://git.test/\nDISABLE_SSH = true\nOFFLINE_MODE = true
            [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 60000
            [security]\nINSTALL_LOCK = true
            [actions]\nENABLED = false
            [cron.update_checker]\nENABLED = false
            [log]\nLEVEL = Warn"
        );
        std::fs::write(folder.path().join("app.ini"), settings).unwrap();
        let gitea = |arguments: &str| {
            let mut command = Command::new(&program);
            command
                .env_clear()
                .env("PATH", "/usr/bin:/bin")
                .env("HOME", folder.path())
                .current_dir(&folder);
            command
                .arg("--work-path")
                .arg(folder.path())
                .arg("--config")
                .arg(folder.path().join("app.ini"));
            command.args(arguments.split(' '));
            command
        };
        for step in [
            "migrate",
            "admin user create --admin --username ada --password correct-horse --email ada@example.com --must-change-password=false",
        ] {
            let ran = gitea(step).output().unwrap();
            assert!(ran.status.success(), "{ran:?}");
        }
        let running = Daemon::start(&mut gitea("web"), port);
        let mut forge = Self {
            url: format!("http://127.0.0.1:{port}"),
            token: String::new(),
            _running: running,
            _folder: folder,
        };
        forge.token = forge.new_token("first");
        for name in ["app", "other"] {
            forge.api(
                "POST",
                "/user/repos",
                json!({"name": name, "private": true, "auto_init": true, "default_branch": "main"}),
            );
        }
        forge.commit("calc.py", BUGGY);
        Some(forge)
    }

    /// The line of `[gateway.hosts]` that sends this name here.
    pub fn serving(&self, name: &str) -> String {
        format!("'{name}' = '{}'\n", self.url)
    }

    pub fn new_token(&self, name: &str) -> String {
        self.api(
            "POST",
            "/users/ada/tokens",
            json!({"name": name, "scopes": ["all"]}),
        )["sha1"]
            .as_str()
            .unwrap()
            .into()
    }

    /// As the owner. It must succeed.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .unwrap();
        let request = client.request(
            method.parse().unwrap(),
            format!("{}/api/v1{path}", self.url),
        );
        let (status, text) = send(request.basic_auth("ada", Some("correct-horse")).json(&body));
        assert!(status < 300, "{method} {path}: {status} {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    /// Of `ada/app`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.api("GET", &format!("/repos/ada/app/{path}"), Value::Null)
    }

    /// Adds a file to `main` of `ada/app`.
    pub fn commit(&self, name: &str, content: &str) {
        self.api(
            "POST",
            &format!("/repos/ada/app/contents/{name}"),
            json!({"content": BASE64_STANDARD.encode(content)}),
        );
    }

    pub fn file(&self, branch: &str, name: &str) -> String {
        let content = self.get(&format!("contents/{name}?ref={branch}"))["content"].clone();
        String::from_utf8(BASE64_STANDARD.decode(content.as_str().unwrap()).unwrap()).unwrap()
    }
}
