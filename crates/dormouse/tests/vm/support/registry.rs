//! Debian's `docker-registry`, behind a token service whose one user may read and write everything.

use std::path::PathBuf;
use std::process::Command;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::RUNTIME;
use super::daemon::{Daemon, free_port, tool};
use super::host::{http_client, send};
use super::images::{BlobStore, INDEX, MANIFEST};
use super::origin::Origin;

pub const USER: &str = "builder";
pub const PASSWORD: &str = "p@ss word:1";
/// The repository that anyone may read.
pub const PUBLIC: &str = "library/tiny";
/// The repository that only [`USER`] may read.
pub const PRIVATE: &str = "team/app";

type Signer = rcgen::CertifiedKey<rcgen::KeyPair>;

pub struct Registry {
    pub address: String,
    /// The token service.
    pub tokens: Origin,
    write_token: String,
    folder: tempfile::TempDir,
    _running: Daemon,
}

fn new_signer() -> Signer {
    let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let parameters = rcgen::CertificateParams::new(["tokens".into()]).unwrap();
    let cert = parameters.self_signed(&signing_key).unwrap();
    Signer { cert, signing_key }
}

/// A JSON web token that allows these actions on these repositories.
fn token(signer: &Signer, repositories: &[&str], actions: &[&str]) -> String {
    let access: Vec<_> = repositories
        .iter()
        .map(|name| json!({"type": "repository", "name": name, "actions": actions}))
        .collect();
    let certificate = BASE64_STANDARD.encode(signer.cert.der());
    let header = json!({"typ": "JWT", "alg": "ES256", "x5c": [certificate]});
    let claims =
        json!({"iss": "tokens", "aud": "registry", "exp": 4_000_000_000u64, "access": access});
    let signed = [header, claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");

    let pkcs8 = signer.signing_key.serialize_der();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pkcs8).unwrap();
    let signature = key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// Gives `read_token` to a client that has not logged in, and `write_token` to [`USER`].
fn start_token_service(read_token: String, write_token: String) -> Origin {
    let credentials = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
    let login = format!("Basic {credentials}\n");
    Origin::start(move |seen| {
        if !seen.headers.contains("authorization") {
            axum::Json(json!({"token": read_token})).into_response()
        } else if seen.headers.contains(&login) {
            axum::Json(json!({"access_token": write_token})).into_response()
        } else {
            StatusCode::UNAUTHORIZED.into_response()
        }
    })
}

impl Registry {
    /// Starts a registry. `realm` is where it sends clients for a token, if not straight to the
    /// token service.
    pub fn start(realm: Option<&str>) -> Self {
        let signer = new_signer();
        let read_token = token(&signer, &[PUBLIC], &["pull"]);
        let write_token = token(&signer, &[PUBLIC, PRIVATE], &["pull", "push"]);
        let tokens = start_token_service(read_token, write_token.clone());

        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder.path()}},
            "http": {"addr": address, "relativeurls": true},
            "auth": {"token": {
                "realm": realm.unwrap_or(&tokens.url),
                "service": "registry",
                "issuer": "tokens",
                "rootcertbundle": "signer.pem",
            }},
        });
        std::fs::write(folder.path().join("signer.pem"), signer.cert.pem()).unwrap();
        std::fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();

        let mut command = Command::new(tool("registry/usr/bin/docker-registry"));
        command
            .args(["serve", "config.yml"])
            .env_clear()
            .current_dir(&folder);
        let running = Daemon::start(&mut command, port);
        Self {
            address,
            tokens,
            write_token,
            folder,
            _running: running,
        }
    }

    /// Pushes the blob that the descriptor `top` names, after all that it refers to. `tag` is a
    /// digest unless the blob is a manifest or an index.
    pub fn push(&self, repository: &str, tag: &str, blobs: &BlobStore, top: &Value) {
        let bytes = blobs.get(top).to_vec();
        let media_type = top["mediaType"].as_str().unwrap();
        let request = if [INDEX, MANIFEST].contains(&media_type) {
            for part in parts_of(&bytes) {
                self.push(repository, part["digest"].as_str().unwrap(), blobs, &part);
            }
            let path = format!("/v2/{repository}/manifests/{tag}");
            self.request(Method::PUT, &path)
                .header("content-type", media_type)
        } else {
            let location = self.begin_upload(repository);
            self.request(Method::PUT, &format!("{location}&digest={tag}"))
        };

        let (status, body) = send(request.body(bytes));
        assert_eq!(status, 201, "{body}");
    }

    /// Returns the path to which a blob may be put.
    fn begin_upload(&self, repository: &str) -> String {
        let request = self.request(Method::POST, &format!("/v2/{repository}/blobs/uploads/"));
        let response = RUNTIME.block_on(request.send()).unwrap();
        assert_eq!(response.status(), 202, "{response:?}");
        response.headers()["location"].to_str().unwrap().to_owned()
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        http_client()
            .request(method, format!("http://{}{path}", self.address))
            .bearer_auth(&self.write_token)
    }

    /// The file in which the registry keeps a blob.
    pub fn file_of(&self, digest: &str) -> PathBuf {
        let hex = digest.strip_prefix("sha256:").unwrap();
        let path = format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]);
        self.folder.path().join(path)
    }
}

/// The descriptors that a manifest or an index lists.
fn parts_of(document: &[u8]) -> Vec<Value> {
    let document: Value = serde_json::from_slice(document).unwrap();
    let mut parts = Vec::new();
    for key in ["manifests", "layers"] {
        if let Some(listed) = document[key].as_array() {
            parts.extend_from_slice(listed);
        }
    }
    if let Some(config) = document.get("config") {
        parts.push(config.clone());
    }
    parts
}
