//! SeaweedFS as S3 and STS, with boto3 and git-remote-s3 as its clients.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::daemon::{Daemon, free_port, tool};
use super::host::Ran;
use super::{args, skip, wait_until};

pub const KEY_ID: &str = "operator-key";
pub const SECRET: &str = "operator-secret-7f3a9c21";
const ROLE: &str = "arn:aws:iam::role/Sandboxes";
const PROGRAM: &str = "seaweedfs/bin/weed";

/// The condition of a scenario that needs an S3 server.
pub fn has_s3() -> bool {
    let is_installed = tool(PROGRAM).exists();
    if !is_installed {
        skip("there is no SeaweedFS; `make test` installs it if micromamba is on PATH");
    }
    is_installed
}

/// A server with one bucket, named `bucket`.
pub struct S3 {
    pub endpoint: String,
    command: Command,
    port: u16,
    running: Option<Daemon>,
    _folder: tempfile::TempDir,
}

fn identities() -> Value {
    json!({"identities": [{
        "name": "operator",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }]})
}

/// One role, which anyone may assume and which may do anything.
fn roles() -> Value {
    let policy = |statement: Value| json!({"Version": "2012-10-17", "Statement": [statement]});
    let anything = json!({"Effect": "Allow", "Action": ["s3:*"], "Resource": ["*"]});
    let anyone = json!({"Effect": "Allow", "Principal": "*", "Action": ["sts:AssumeRole"]});
    json!({
        "sts": {
            "tokenDuration": "1h",
            "maxSessionLength": "12h",
            "issuer": "tests",
            "signingKey": "YSBrZXkgZm9yIHNpZ25pbmcgaW4gdGhlIHRlc3RzIG9ubHk=",
        },
        "policy": {"defaultEffect": "Deny"},
        "policies": [{"name": "all", "document": policy(anything)}],
        "roles": [{
            "roleName": "Sandboxes",
            "roleArn": ROLE,
            "attachedPolicies": ["all"],
            "trustPolicy": policy(anyone),
        }],
    })
}

fn server_command(folder: &Path, port: u16) -> Command {
    let mut command = Command::new(tool(PROGRAM));
    command.env_clear().current_dir(folder);
    command.args(args(
        "server -dir=. -s3 -s3.config=s3.json -s3.iam.config=iam.json \
         -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false \
         -s3.port.iceberg=0 -master.volumeSizeLimitMB=64 -volume.max=30 -volume.minFreeSpace=0 \
         -filer.localSocket=filer.localSocket -s3.localSocket=s3.localSocket",
    ));
    command.arg(format!("-s3.port={port}"));
    for service in ["master", "volume", "filer"] {
        command.arg(format!("-{service}.port={}", free_port()));
        command.arg(format!("-{service}.port.grpc={}", free_port()));
    }
    command.arg(format!("-s3.port.grpc={}", free_port()));
    command
}

impl S3 {
    /// Starts a server. Ask [`has_s3`] first.
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("s3.json"), identities().to_string()).unwrap();
        std::fs::write(folder.path().join("iam.json"), roles().to_string()).unwrap();

        let port = free_port();
        let mut s3 = Self {
            endpoint: format!("http://127.0.0.1:{port}"),
            command: server_command(folder.path(), port),
            port,
            running: None,
            _folder: folder,
        };
        s3.resume();
        s3
    }

    /// Kills the server, and keeps its data.
    pub fn stop(&mut self) {
        self.running = None;
    }

    /// Starts the server again, and returns once an object can be written.
    pub fn resume(&mut self) {
        self.running = Some(Daemon::start(&mut self.command, self.port));
        let script = "try: s3.create_bucket(Bucket='bucket')\n\
                      except Exception: pass\n\
                      s3.put_object(Bucket='bucket', Key='ready', Body=b'x' * 9999)";
        wait_until("S3 to take objects", || self.python(script).code == 0);
    }

    /// The `[storage]` section of config.toml.
    pub fn config(&self) -> String {
        let endpoint = &self.endpoint;
        format!(
            "[storage]\n\
             url = 's3://bucket/some/prefix'\n\
             endpoint = '{endpoint}'\n\
             access_key_id = '{KEY_ID}'\n\
             secret_access_key = '{SECRET}'\n\
             role_arn = '{ROLE}'\n"
        )
    }

    /// A command with the operator's key, and with git-remote-s3 on its `PATH`.
    pub fn client(&self, program: &str) -> Command {
        let path = format!("{}:/usr/bin:/bin", tool("s3-client/bin").display());
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", path)
            .env("AWS_ENDPOINT_URL", &self.endpoint)
            .env("AWS_ACCESS_KEY_ID", KEY_ID)
            .env("AWS_SECRET_ACCESS_KEY", SECRET)
            .env("AWS_DEFAULT_REGION", "us-east-1")
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_MAX_ATTEMPTS", "1");
        command
    }

    /// Runs a Python script in which `s3` is a boto3 client.
    fn python(&self, script: &str) -> Ran {
        let script = format!("import boto3; s3 = boto3.client('s3')\n{script}");
        let mut command = self.client("python3");
        command
            .args(["-c", &script])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Ran::of_command(&mut command)
    }

    /// The keys below an `s3://bucket/…` URL, relative to it.
    pub fn keys(&self, url: &str) -> Vec<String> {
        let prefix = key_prefix(url);
        let script = format!(
            "listed = s3.list_objects_v2(Bucket='bucket', Prefix='{prefix}')\n\
             for one in listed.get('Contents', []): print(one['Key'])"
        );
        let listed = self.python(&script).ok();
        listed
            .lines()
            .map(|key| key[prefix.len()..].to_owned())
            .collect()
    }

    /// Deletes every object below an `s3://bucket/…` URL.
    pub fn delete_below(&self, url: &str) {
        let prefix = key_prefix(url);
        for key in self.keys(url) {
            let script = format!("s3.delete_object(Bucket='bucket', Key='{prefix}{key}')");
            self.python(&script).ok();
        }
    }
}

fn key_prefix(url: &str) -> String {
    format!("{}/", url.strip_prefix("s3://bucket/").unwrap())
}
