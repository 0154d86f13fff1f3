//! SeaweedFS as S3 and STS, and git-remote-s3 as a client of it.

use std::process::Command;

use serde_json::json;

use super::daemon::{Daemon, free_port, tool};
use super::eventually;

pub const KEY_ID: &str = "operator-key";
pub const SECRET: &str = "operator-secret-7f3a9c21";
const ROLE: &str = "arn:aws:iam::role/Sandboxes";

pub struct S3 {
    pub endpoint: String,
    command: Command,
    port: u16,
    running: Option<Daemon>,
    _folder: tempfile::TempDir,
}

impl S3 {
    /// `None`, and says so, where `make test` could not install it.
    pub fn start() -> Option<Self> {
        let (program, folder) = (tool("seaweedfs/bin/weed"), tempfile::tempdir().unwrap());
        if !program.exists() {
            super::skip("there is no SeaweedFS; `make test` installs it if micromamba is on PATH");
            return None;
        }
        let identities = json!({"identities": [{"name": "operator", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin", "Read", "Write", "List"]}]});
        let allow = |statement| json!({"Version": "2012-10-17", "Statement": [statement]});
        let roles = json!({
            "sts": {"tokenDuration": "1h", "maxSessionLength": "12h", "issuer": "tests", "signingKey": "YSBrZXkgZm9yIHNpZ25pbmcgaW4gdGhlIHRlc3RzIG9ubHk="},
            "policy": {"defaultEffect": "Deny"},
            "policies": [{"name": "all", "document": allow(json!({"Effect": "Allow", "Action": ["s3:*"], "Resource": ["*"]}))}],
            "roles": [{"roleName": "Sandboxes", "roleArn": ROLE, "attachedPolicies": ["all"], "trustPolicy": allow(json!({"Effect": "Allow", "Principal": "*", "Action": ["sts:AssumeRole"]}))}],
        });
        std::fs::write(folder.path().join("s3.json"), identities.to_string()).unwrap();
        std::fs::write(folder.path().join("iam.json"), roles.to_string()).unwrap();
        let (mut command, port) = (Command::new(program), free_port());
        command
            .env_clear()
            .current_dir(&folder)
            .args("server -dir=. -s3 -s3.config=s3.json -s3.iam.config=iam.json".split(' '));
        command.args(
            "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false -s3.port.iceberg=0".split(' '),
        );
        command
            .args("-master.volumeSizeLimitMB=64 -volume.max=30 -volume.minFreeSpace=0".split(' '));
        command.args(["filer.localSocket", "s3.localSocket"].map(|flag| format!("-{flag}={flag}")));
        let others =
            "master.port master.port.grpc volume.port volume.port.grpc filer.port filer.port.grpc s3.port.grpc"
                .split(' ');
        command
            .arg(format!("-s3.port={port}"))
            .args(others.map(|flag| format!("-{flag}={}", free_port())));
        let mut s3 = Self {
            endpoint: format!("http://127.0.0.1:{port}"),
            command,
            port,
            running: None,
            _folder: folder,
        };
        s3.resume();
        Some(s3)
    }

    pub fn halt(&mut self) {
        self.running = None;
    }

    /// Returns once an object can be written.
    pub fn resume(&mut self) {
        self.running = Some(Daemon::start(&mut self.command, self.port));
        let script = "\ntry: s3.create_bucket(Bucket='bucket')\nexcept Exception: pass\ns3.put_object(Bucket='bucket', Key='ready', Body=b'x' * 9999)";
        eventually("S3 to take objects", || self.try_python(script).ok());
    }

    /// The `[storage]` section.
    pub fn config(&self) -> String {
        format!(
            "[storage]\nurl = 's3://bucket/some/prefix'\nendpoint = '{}'\naccess_key_id = '{KEY_ID}'\nsecret_access_key = '{SECRET}'\nrole_arn = '{ROLE}'\n",
            self.endpoint
        )
    }

    /// With the operator's key, and git-remote-s3 on its `PATH`.
    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env(
            "PATH",
            format!("{}:/usr/bin:/bin", tool("s3-client/bin").display()),
        );
        command.envs([
            ("AWS_ENDPOINT_URL", &*self.endpoint),
            ("AWS_ACCESS_KEY_ID", KEY_ID),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
        ]);
        command.envs([
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_MAX_ATTEMPTS", "1"),
        ]);
        command
    }

    /// Runs a script that has a client as `s3`.
    pub fn try_python(&self, script: &str) -> Result<String, String> {
        let ran = self
            .client("python3")
            .args([
                "-c",
                &format!("import boto3; s3 = boto3.client('s3')\n{script}"),
            ])
            .output()
            .unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if ran.status.success() {
            Ok(text(&ran.stdout))
        } else {
            Err(text(&ran.stderr))
        }
    }

    /// Below an `s3://bucket/…` URL.
    pub fn keys(&self, url: &str) -> Vec<String> {
        let prefix = url.strip_prefix("s3://bucket/").unwrap();
        let listed = self.try_python(&format!(
            "for one in s3.list_objects_v2(Bucket='bucket', Prefix='{prefix}/').get('Contents', []): print(one['Key'])"
        ));
        listed
            .unwrap()
            .lines()
            .map(|key| key[prefix.len() + 1..].to_owned())
            .collect()
    }
}
