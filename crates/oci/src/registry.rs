//! Pulls an image by the OCI distribution protocol.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, USER_AGENT, WWW_AUTHENTICATE};
use http::{Request, Response, StatusCode};
use serde_json::Value;
use url::Url;

use crate::layer::Data;
use crate::manifest::{self, Described, Descriptor, Manifest, Shelf, read};
use crate::{Blobs, Checked, Download, Image, Reference, shown};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 8;
/// Tries in a row that bring no byte.
pub(crate) const MAX_TRIES: u32 = 4;
pub(crate) const PAUSE: Duration = Duration::from_millis(250);

pub type Reply = Response<Box<dyn Read>>;

pub trait Transport {
    /// Follows no redirect. With `on_loopback`, the user has named this very host, and it speaks plain HTTP.
    fn send(&self, request: Request<Vec<u8>>, on_loopback: bool) -> anyhow::Result<Reply>;
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Login {
    pub host: String,
    pub username: String,
    pub password: String,
}

/// In the error of a pull that got no answer from this host.
#[derive(Debug)]
pub struct Unreachable(String);

impl std::fmt::Display for Unreachable {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "cannot reach {}", self.0)
    }
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(url::Host::Domain("localhost")),
    }
}

struct Client<'a> {
    transport: &'a dyn Transport,
    /// Else a registry could send the server to the host's own services.
    began_on_loopback: bool,
}

impl Client<'_> {
    /// `Authorization` goes only to the first URL's host.
    fn get(&self, first: &Url, authorization: Option<&str>, from: u64) -> anyhow::Result<Reply> {
        let mut url = first.clone();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::get(url.as_str())
                .header(ACCEPT, format!("{MANIFESTS}, */*;q=0.1"))
                .header(USER_AGENT, "dormouse");
            if let Some(authorization) =
                authorization.filter(|_| url.authority() == first.authority())
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            if from > 0 {
                request = request.header(RANGE, format!("bytes={from}-"));
            }
            let reply = self.transport.send(
                request.body(Vec::new())?,
                self.began_on_loopback && is_loopback(&url),
            );
            let reply =
                reply.with_context(|| Unreachable(url.host_str().unwrap_or_default().into()))?;
            match reply
                .headers()
                .get(LOCATION)
                .filter(|_| reply.status().is_redirection())
            {
                Some(next) => url = url.join(next.to_str()?)?,
                None => return Ok(reply),
            }
        }
        bail!("it redirects over {MAX_REDIRECTS} times")
    }
}

/// Follows redirects. `authorization` goes only to the URL's own host.
pub fn request(
    transport: &dyn Transport,
    url: &Url,
    authorization: Option<&str>,
    from: u64,
) -> anyhow::Result<Reply> {
    Client {
        transport,
        began_on_loopback: is_loopback(url),
    }
    .get(url, authorization, from)
}

/// The body of one URL, as it comes.
pub fn fetch(transport: &dyn Transport, url: &str) -> anyhow::Result<Box<dyn Read>> {
    let reply = request(transport, &url.parse()?, None, 0)?;
    ensure!(
        reply.status() == StatusCode::OK,
        "it answered {}",
        reply.status()
    );
    Ok(reply.into_body())
}

struct Registry<'a> {
    client: Client<'a>,
    reference: &'a Reference,
    basic: Option<String>,
    authorization: Option<String>,
    blobs: &'a Blobs,
    say: &'a dyn Fn(String),
}

/// The manifest is always asked for, so a tag that has moved is followed. Layers come from `blobs` where they can.
pub fn pull(
    reference: &Reference,
    login: Option<&Login>,
    transport: &dyn Transport,
    blobs: &Blobs,
    say: &dyn Fn(String),
) -> anyhow::Result<Image> {
    let login = login.filter(|login| Reference::host_of(&login.host) == reference.host);
    let basic = login.map(|login| {
        format!(
            "Basic {}",
            BASE64.encode(format!("{}:{}", login.username, login.password))
        )
    });
    let client = Client {
        transport,
        began_on_loopback: reference.is_on_loopback(),
    };
    let mut registry = Registry {
        client,
        reference,
        basic,
        authorization: None,
        blobs,
        say,
    };
    let top = registry
        .get(&format!("manifests/{}", reference.version), 0)?
        .into_body();
    let top = if reference.version.contains(':') {
        read(Checked::new(top, &reference.version)?)
    } else {
        read(top)
    };
    manifest::assemble(
        &mut registry,
        top.context("cannot read its manifest")?,
        blobs,
    )
}

/// The value of `name` in a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let rest = challenge
        .split([' ', ','])
        .find_map(|pair| {
            pair.split_once('=')
                .filter(|(key, _)| key.eq_ignore_ascii_case(name))
        })?
        .1;
    let start = rest.as_ptr().addr() - challenge.as_ptr().addr();
    challenge[start..]
        .strip_prefix('"')
        .map_or(Some(rest), |quoted| quoted.split('"').next())
}

impl Registry<'_> {
    /// Signs in when it is asked to, which may be again once a token has lapsed.
    fn get(&mut self, path: &str, from: u64) -> anyhow::Result<Reply> {
        let (url, mut tries, mut has_signed_in) = (self.reference.url(path)?, 0, false);
        loop {
            let reply = self.client.get(&url, self.authorization.as_deref(), from)?;
            match reply.status() {
                status if status.is_success() => return Ok(reply),
                StatusCode::UNAUTHORIZED if !has_signed_in => {
                    let challenge = reply
                        .headers()
                        .get(WWW_AUTHENTICATE)
                        .and_then(|value| value.to_str().ok());
                    (self.authorization, has_signed_in) =
                        (self.sign_in(&url, challenge.unwrap_or_default())?, true);
                }
                status if status.is_server_error() && tries < MAX_TRIES => {
                    tries += 1;
                    std::thread::sleep(PAUSE * tries);
                }
                _ => return Err(self.refusal(reply)),
            }
        }
    }

    fn sign_in(&self, base: &Url, challenge: &str) -> anyhow::Result<Option<String>> {
        let Some(realm) = parameter(challenge, "realm")
            .filter(|_| challenge.to_lowercase().starts_with("bearer"))
        else {
            return Ok(self.basic.clone());
        };
        let mut url = base.join(realm)?;
        url.query_pairs_mut()
            .extend_pairs(parameter(challenge, "service").map(|service| ("service", service)))
            .append_pair(
                "scope",
                &format!("repository:{}:pull", self.reference.repository),
            );
        let reply = self.client.get(&url, self.basic.as_deref(), 0)?;
        if !reply.status().is_success() {
            return Err(self.refusal(reply));
        }
        let granted: Value = read(reply.into_body()).context("cannot read the registry's token")?;
        let token = ["token", "access_token"]
            .iter()
            .find_map(|key| granted[key].as_str().filter(|token| !token.is_empty()));
        Ok(Some(format!(
            "Bearer {}",
            token.context("the registry gave no token")?
        )))
    }

    fn refusal(&self, reply: Reply) -> anyhow::Error {
        let (host, status) = (&self.reference.host, reply.status());
        let said = read::<Value>(reply.into_body()).unwrap_or_default();
        let said = said["errors"][0]["message"]
            .as_str()
            .map(|text| format!(" ({})", shown(text)))
            .unwrap_or_default();
        let advice = match (status.as_u16(), &self.basic) {
            (401 | 403, Some(_)) => {
                "; check the user and password, and that they may read this image"
            }
            (401 | 403, None) => "; check the image's name, or give a user and password for it",
            (404, _) => "; check the image's name and tag",
            (429, _) => "; try again later, or sign in for a higher limit",
            _ => "",
        };
        anyhow!("{host} answered {status}{said}{advice}")
    }

    fn download(&mut self, kind: &str, which: &Descriptor) -> anyhow::Result<Checked<impl Read>> {
        let path = format!("{kind}/{}", which.digest);
        Checked::new(
            Download::new(which.size, move |from| self.get(&path, from)),
            &which.digest,
        )
    }
}

impl Shelf for Registry<'_> {
    fn manifest(&mut self, which: &Descriptor) -> anyhow::Result<Manifest> {
        read(self.download("manifests", which)?)
    }

    fn config(&mut self, which: &Descriptor) -> anyhow::Result<Described> {
        read(self.download("blobs", which)?)
    }

    fn layer(&mut self, which: &Descriptor) -> anyhow::Result<Data> {
        let (blobs, key) = (self.blobs, format!("layer {}", which.digest));
        let (had, name) = (
            blobs.get(&key),
            shown(which.digest.get(..19).unwrap_or_default()),
        );
        #[expect(clippy::cast_precision_loss)]
        (self.say)(format!(
            "layer {name}, {:.1} MB: {}",
            which.size as f64 / 1e6,
            if had.is_some() {
                "cached"
            } else {
                "downloading"
            }
        ));
        had.map_or_else(|| blobs.put(Some(&key), self.download("blobs", which)?), Ok)
    }
}
