//! Debian's `docker-registry`, behind a token service for which one user may read and write everything.

use std::process::Command;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::RUNTIME;
use super::daemon::{Daemon, free_port, tool};
use super::host::send;
use super::images::{INDEX, MANIFEST, Shelf};
use super::origin::Origin;

pub const USER: &str = "builder";
pub const PASSWORD: &str = "p@ss word:1";
/// Anyone may read it.
pub const PUBLIC: &str = "library/tiny";
pub const PRIVATE: &str = "team/app";

pub struct Registry {
    pub address: String,
    pub tokens: Origin,
    writer: String,
    folder: tempfile::TempDir,
    _running: Daemon,
}

fn token(
    signer: &rcgen::CertifiedKey<rcgen::KeyPair>,
    repositories: &[&str],
    actions: &[&str],
) -> String {
    let access: Vec<_> = repositories
        .iter()
        .map(|name| json!({"type": "repository", "name": name, "actions": actions}))
        .collect();
    let head =
        json!({"typ": "JWT", "alg": "ES256", "x5c": [BASE64_STANDARD.encode(signer.cert.der())]});
    let claims =
        json!({"iss": "tokens", "aud": "registry", "exp": 4_000_000_000u64, "access": access});
    let signed = [head, claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let key = EcdsaKeyPair::from_pkcs8(
        &ECDSA_P256_SHA256_FIXED_SIGNING,
        &signer.signing_key.serialize_der(),
    )
    .unwrap();
    let signature = key
        .sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes())
        .unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

impl Registry {
    /// `realm` is where clients are sent for a token, if not straight to the service.
    pub fn start(realm: Option<&str>) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cert = rcgen::CertificateParams::new(["tokens".into()])
            .unwrap()
            .self_signed(&signing_key)
            .unwrap();
        let signer = rcgen::CertifiedKey { cert, signing_key };
        let (reader, writer) = (
            token(&signer, &[PUBLIC], &["pull"]),
            token(&signer, &[PUBLIC, PRIVATE], &["pull", "push"]),
        );
        let (known, theirs) = (
            format!(
                "Basic {}\n",
                BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))
            ),
            writer.clone(),
        );
        let tokens = Origin::start(move |seen| match seen.headers.contains("authorization") {
            false => axum::Json(json!({"token": reader})).into_response(),
            true if seen.headers.contains(&known) => {
                axum::Json(json!({"access_token": theirs})).into_response()
            }
            true => StatusCode::UNAUTHORIZED.into_response(),
        });
        let address = format!("127.0.0.1:{port}");
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder.path()}},
            "http": {"addr": address, "relativeurls": true},
            "auth": {"token": {"realm": realm.unwrap_or(&tokens.url), "service": "registry", "issuer": "tokens", "rootcertbundle": "signer.pem"}},
        });
        std::fs::write(folder.path().join("signer.pem"), signer.cert.pem()).unwrap();
        std::fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new(tool("registry/usr/bin/docker-registry"));
        let running = Daemon::start(
            command
                .args(["serve", "config.yml"])
                .env_clear()
                .current_dir(&folder),
            port,
        );
        Self {
            address,
            tokens,
            writer,
            folder,
            _running: running,
        }
    }

    pub fn push(&self, repository: &str, tag: &str, shelf: &Shelf, top: &Value) {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = |method, path: &str| {
            client
                .request(method, format!("http://{}{path}", self.address))
                .bearer_auth(&self.writer)
        };
        let (bytes, kind) = (shelf.get(top).to_vec(), top["mediaType"].as_str().unwrap());
        let request = if [INDEX, MANIFEST].contains(&kind) {
            let listed: Value = serde_json::from_slice(&bytes).unwrap();
            let parts = ["manifests", "layers"]
                .into_iter()
                .flat_map(|key| listed[key].as_array())
                .flatten();
            for part in parts.chain(listed.get("config")) {
                self.push(repository, part["digest"].as_str().unwrap(), shelf, part);
            }
            request(
                reqwest::Method::PUT,
                &format!("/v2/{repository}/manifests/{tag}"),
            )
            .header("content-type", kind)
        } else {
            let begun = RUNTIME
                .block_on(
                    request(
                        reqwest::Method::POST,
                        &format!("/v2/{repository}/blobs/uploads/"),
                    )
                    .send(),
                )
                .unwrap();
            assert_eq!(begun.status(), 202, "{begun:?}");
            request(
                reqwest::Method::PUT,
                &format!(
                    "{}&digest={tag}",
                    begun.headers()["location"].to_str().unwrap()
                ),
            )
        };
        let (status, said) = send(request.body(bytes));
        assert_eq!(status, 201, "{said}");
    }

    /// Where it keeps a blob.
    pub fn file_of(&self, digest: &str) -> std::path::PathBuf {
        self.folder.path().join(format!(
            "docker/registry/v2/blobs/sha256/{}/{}/data",
            &digest[7..9],
            &digest[7..]
        ))
    }
}
