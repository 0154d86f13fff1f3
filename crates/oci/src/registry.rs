//! Pulls an image by the OCI distribution protocol. It does not know how a request is sent.

use std::fmt;
use std::io::Read;

use crate::network::{MAX_TRIES, PAUSE, Reply, is_loopback};
use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::{ACCEPT, AUTHORIZATION, RANGE, USER_AGENT, WWW_AUTHENTICATE};
use http::{Request, StatusCode};
use serde_json::Value;
use url::Url;

use crate::layer::Data;
use crate::manifest::{self, ConfigFile, Descriptor, ImageSource, Manifest, read};
use crate::{Blobs, Checked, Download, Image, Reference, shown};

const ACCEPTED_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    */*;q=0.1";
/// How much of a layer's digest is shown: `sha256:` and twelve digits.
const SHORT_DIGEST: usize = 19;

pub trait Transport {
    /// Sends a GET request, and follows its redirects. `Authorization` must go only to the
    /// request's own origin. A host that gives no answer is marked as [`Unreachable`].
    ///
    /// With `on_loopback`, the user has named a host on loopback, which speaks plain HTTP. Without
    /// it, no request may go there, or a registry could send the server to its own services.
    fn send(&self, request: Request<Vec<u8>>, on_loopback: bool) -> anyhow::Result<Reply>;
}

/// A user's credentials for one registry. It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Login {
    pub host: String,
    pub username: String,
    pub password: String,
}

/// The context of an error that says that a host gave no answer.
#[derive(Debug)]
pub struct Unreachable(String);

impl Unreachable {
    pub fn new(host: &str) -> Self {
        Self(host.to_owned())
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot reach {}", self.0)
    }
}

/// Gets `url` from the byte `from` on. `authorization` goes only to the URL's own origin.
pub fn request(
    transport: &dyn Transport,
    url: &Url,
    authorization: Option<&str>,
    from: u64,
) -> anyhow::Result<Reply> {
    transport.send(build_request(url, authorization, from)?, is_loopback(url))
}

/// The body of one URL, as it comes.
pub fn fetch(transport: &dyn Transport, url: &str) -> anyhow::Result<Box<dyn Read>> {
    let reply = request(transport, &url.parse()?, None, 0)?;
    let status = reply.status();
    ensure!(status == StatusCode::OK, "it answered {status}");
    Ok(reply.into_body())
}

fn build_request(
    url: &Url,
    authorization: Option<&str>,
    from: u64,
) -> http::Result<Request<Vec<u8>>> {
    let mut request = Request::get(url.as_str())
        .header(ACCEPT, ACCEPTED_TYPES)
        .header(USER_AGENT, "dormouse");
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    if from > 0 {
        request = request.header(RANGE, format!("bytes={from}-"));
    }
    request.body(Vec::new())
}

/// Pulls an image, and tells `report` of each layer.
///
/// The manifest is always asked for, so a tag that has moved is followed. Layers come from `blobs`
/// where they can.
pub fn pull(
    reference: &Reference,
    login: Option<&Login>,
    transport: &dyn Transport,
    blobs: &Blobs,
    report: &dyn Fn(String),
) -> anyhow::Result<Image> {
    let login = login.filter(|login| Reference::host_of(&login.host) == reference.host);
    let mut registry = Registry {
        transport,
        reference,
        basic_credentials: login.map(basic_credentials),
        authorization: None,
        blobs,
        report,
    };

    let body = registry
        .get(&format!("manifests/{}", reference.version), 0)?
        .into_body();
    let is_digest = reference.version.contains(':');
    let top_manifest = if is_digest {
        read(Checked::new(body, &reference.version)?)
    } else {
        read(body)
    };
    let top_manifest = top_manifest.context("cannot read its manifest")?;
    manifest::assemble(&mut registry, top_manifest, blobs)
}

fn basic_credentials(login: &Login) -> String {
    let pair = format!("{}:{}", login.username, login.password);
    format!("Basic {}", BASE64.encode(pair))
}

/// One pull from one registry.
struct Registry<'a> {
    transport: &'a dyn Transport,
    reference: &'a Reference,
    /// The user's login, as the value of an `Authorization` header.
    basic_credentials: Option<String>,
    /// What requests are sent with, once the registry has asked for anything.
    authorization: Option<String>,
    blobs: &'a Blobs,
    report: &'a dyn Fn(String),
}

impl Registry<'_> {
    fn send(&self, url: &Url, authorization: Option<&str>, from: u64) -> anyhow::Result<Reply> {
        let request = build_request(url, authorization, from)?;
        self.transport
            .send(request, self.reference.is_on_loopback())
    }

    /// Gets `path` from the byte `from` on. It logs in when the registry asks for that, which may
    /// happen again once a token has expired.
    fn get(&mut self, path: &str, from: u64) -> anyhow::Result<Reply> {
        let url = self.reference.url(path)?;
        let mut has_logged_in = false;
        let mut retries = 0;
        loop {
            let reply = self.send(&url, self.authorization.as_deref(), from)?;
            let status = reply.status();
            if status.is_success() {
                return Ok(reply);
            }

            if status == StatusCode::UNAUTHORIZED && !has_logged_in {
                self.authorization = self.log_in(&url, challenge_of(&reply))?;
                has_logged_in = true;
            } else if status.is_server_error() && retries < MAX_TRIES {
                retries += 1;
                std::thread::sleep(PAUSE * retries);
            } else {
                return Err(self.explain_refusal(reply));
            }
        }
    }

    /// Returns the `Authorization` that answers the `challenge` which came from `base`.
    fn log_in(&self, base: &Url, challenge: &str) -> anyhow::Result<Option<String>> {
        let wants_token = challenge.to_lowercase().starts_with("bearer");
        let realm = match challenge_parameter(challenge, "realm") {
            Some(realm) if wants_token => realm,
            _ => return Ok(self.basic_credentials.clone()),
        };

        let mut url = base.join(realm)?;
        if let Some(service) = challenge_parameter(challenge, "service") {
            url.query_pairs_mut().append_pair("service", service);
        }
        let scope = format!("repository:{}:pull", self.reference.repository);
        url.query_pairs_mut().append_pair("scope", &scope);

        let reply = self.send(&url, self.basic_credentials.as_deref(), 0)?;
        if !reply.status().is_success() {
            return Err(self.explain_refusal(reply));
        }
        let granted: Value = read(reply.into_body()).context("cannot read the registry's token")?;
        let token = token_in(&granted).context("the registry gave no token")?;
        Ok(Some(format!("Bearer {token}")))
    }

    fn explain_refusal(&self, reply: Reply) -> anyhow::Error {
        let status = reply.status();
        let body = read::<Value>(reply.into_body()).unwrap_or_default();
        let message = match body["errors"][0]["message"].as_str() {
            Some(message) => format!(" ({})", shown(message)),
            None => String::new(),
        };
        let advice = match status.as_u16() {
            401 | 403 if self.basic_credentials.is_some() => {
                "; check the user and password, and that they may read this image"
            }
            401 | 403 => "; check the image's name, or give a user and password for it",
            404 => "; check the image's name and tag",
            429 => "; try again later, or sign in for a higher limit",
            _ => "",
        };
        anyhow!("{} answered {status}{message}{advice}", self.reference.host)
    }

    /// Downloads from `manifests` or `blobs`, resuming after a cut and checking the digest.
    fn download(
        &mut self,
        endpoint: &str,
        descriptor: &Descriptor,
    ) -> anyhow::Result<Checked<impl Read>> {
        let path = format!("{endpoint}/{}", descriptor.digest);
        let download = Download::new(descriptor.size, move |from| self.get(&path, from));
        Checked::new(download, &descriptor.digest)
    }

    fn report_layer(&self, descriptor: &Descriptor, state: &str) {
        let name = shown(descriptor.digest.get(..SHORT_DIGEST).unwrap_or_default());
        #[expect(clippy::cast_precision_loss)]
        let megabytes = descriptor.size as f64 / 1e6;
        (self.report)(format!("layer {name}, {megabytes:.1} MB: {state}"));
    }
}

impl ImageSource for Registry<'_> {
    fn manifest(&mut self, descriptor: &Descriptor) -> anyhow::Result<Manifest> {
        read(self.download("manifests", descriptor)?)
    }

    fn config(&mut self, descriptor: &Descriptor) -> anyhow::Result<ConfigFile> {
        read(self.download("blobs", descriptor)?)
    }

    fn layer(&mut self, descriptor: &Descriptor) -> anyhow::Result<Data> {
        let blobs = self.blobs;
        let key = format!("layer {}", descriptor.digest);
        if let Some(cached) = blobs.get(&key) {
            self.report_layer(descriptor, "cached");
            return Ok(cached);
        }
        self.report_layer(descriptor, "downloading");
        blobs.put(Some(&key), self.download("blobs", descriptor)?)
    }
}

fn challenge_of(reply: &Reply) -> &str {
    match reply.headers().get(WWW_AUTHENTICATE) {
        Some(value) => value.to_str().unwrap_or_default(),
        None => "",
    }
}

/// The value of `name` in a challenge such as `Bearer realm="https://auth.test",service=hub`.
fn challenge_parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let mut word_start = 0;
    for word in challenge.split([' ', ',']) {
        if let Some((key, value)) = word.split_once('=')
            && key.eq_ignore_ascii_case(name)
        {
            // A quoted value may have spaces and commas, and so go on past this word.
            let rest = &challenge[word_start + key.len() + 1..];
            return match rest.strip_prefix('"') {
                Some(quoted) => quoted.split('"').next(),
                None => Some(value),
            };
        }
        word_start += word.len() + 1;
    }
    None
}

/// Docker's token servers call the token `token`, and OAuth's call it `access_token`.
fn token_in(granted: &Value) -> Option<&str> {
    let fields = [&granted["token"], &granted["access_token"]];
    fields
        .into_iter()
        .filter_map(Value::as_str)
        .find(|token| !token.is_empty())
}
