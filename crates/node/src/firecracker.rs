//! Fetches a release of Firecracker into a home, for a host that has KVM but no Firecracker.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use dormouse_arch::Arch;
use dormouse_gateway::Gateway;
use dormouse_gateway::{FinalReply, follow_redirects};
use dormouse_vmm::Firecracker;
use fs_err as fs;
use http::header::USER_AGENT;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use url::Url;

const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const PROGRAMS: [&str; 2] = [Firecracker::PROGRAM, "jailer"];
/// The timeout of the whole download, which the server's start waits for.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(120);
/// The timeout for the head of each reply. Behind a firewall that drops packets, every start of
/// the server waits this long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 8;
/// An archive is about 8 MB, and a program 3 MB.
const MAX_BYTES: usize = 64 << 20;

/// A version of Firecracker, and its place in a home.
pub struct Release {
    version: String,
    folder: PathBuf,
}

impl Release {
    pub fn new(home: &Path, version: &str) -> Self {
        Self {
            version: version.into(),
            folder: home.join(format!("boot/firecracker-{version}")),
        }
    }

    /// The path of `firecracker` once the release has been fetched. `jailer` is beside it.
    pub fn program(&self) -> PathBuf {
        self.folder.join(Firecracker::PROGRAM)
    }

    pub async fn fetch(self, gateway: &Gateway) -> anyhow::Result<()> {
        let version = self.version.clone();
        tracing::info!(version, "fetching Firecracker");
        let installed = self.install(gateway).await;
        installed.with_context(|| format!("cannot fetch Firecracker {version}"))
    }

    async fn install(self, gateway: &Gateway) -> anyhow::Result<()> {
        let download = tokio::time::timeout(DOWNLOAD_TIMEOUT, self.download(gateway));
        let archive = download.await.context("it took too long")??;
        dormouse_base::blocking(move || self.unpack(&archive)).await
    }

    /// The end of the names of the archive and of the programs in it.
    fn suffix(&self) -> String {
        format!("v{}-{}", self.version, Arch::HOST.name())
    }

    async fn download(&self, gateway: &Gateway) -> anyhow::Result<Bytes> {
        let name = format!("firecracker-{}.tgz", self.suffix());
        let url = format!("{RELEASES}/v{}/{name}", self.version);
        let expected = match pinned_checksum(&self.version) {
            Some(pinned) => pinned.to_owned(),
            None => published_checksum(gateway, &url).await?,
        };

        let archive = get(gateway, &url).await?;
        let found = hex::encode(digest(&SHA256, &archive));
        ensure!(
            found == expected,
            "its archive has the SHA-256 {found}, and should have {expected:.64}"
        );
        Ok(archive)
    }

    /// Unpacks the programs, so that their folder appears whole or not at all. This blocks.
    fn unpack(&self, archive: &[u8]) -> anyhow::Result<()> {
        let parent = self.folder.parent().context("a release needs a folder")?;
        fs::create_dir_all(parent)?;
        let staging = tempfile::tempdir_in(parent)?;
        for program in PROGRAMS {
            let path = staging.path().join(program);
            let name = format!("release-{0}/{program}-{0}", self.suffix());
            let content = extract(archive, &name)?;
            dormouse_base::write_private(&path, &content)?;
            fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
        }

        // The folder already exists if someone has deleted just one of its programs.
        let _ = fs::remove_dir_all(&self.folder);
        Ok(fs::rename(staging.path(), &self.folder)?)
    }
}

/// The SHA-256 of a release's archive for this host, as other projects that fetch it have
/// published it.
fn pinned_checksum(version: &str) -> Option<&'static str> {
    match (version, Arch::HOST) {
        ("1.15.1", Arch::X86_64) => {
            Some("d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a")
        }
        ("1.15.1", Arch::Arm64) => {
            Some("00654ac1e702a22744121ea9f10a4f792ebd7c3a744cba587dfac9fcb79b41a5")
        }
        _ => None,
    }
}

/// The SHA-256 that the release itself publishes beside an archive.
async fn published_checksum(gateway: &Gateway, archive_url: &str) -> anyhow::Result<String> {
    let file = get(gateway, &format!("{archive_url}.sha256.txt")).await?;
    let line = String::from_utf8_lossy(&file);
    let checksum = line.split_whitespace().next().unwrap_or_default();
    Ok(checksum.to_lowercase())
}

/// Reads one file out of a gzipped tar.
fn extract(archive: &[u8], name: &str) -> anyhow::Result<Vec<u8>> {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(archive));
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.path()? != Path::new(name) {
            continue;
        }
        ensure!(
            entry.size() <= MAX_BYTES as u64,
            "`{name}` is over {} MiB",
            MAX_BYTES >> 20
        );
        let mut content = Vec::new();
        entry.read_to_end(&mut content)?;
        return Ok(content);
    }
    bail!("its archive has no `{name}`")
}

async fn get(gateway: &Gateway, url: &str) -> anyhow::Result<Bytes> {
    let headers = HeaderMap::from_iter([(USER_AGENT, HeaderValue::from_static("dormouse"))]);
    let send = |request| send_once(gateway, request);
    let FinalReply { url, reply } =
        follow_redirects(Url::parse(url)?, headers, MAX_REDIRECTS, send).await?;

    let host = url.host_str().unwrap_or_default();
    let status = reply.status();
    ensure!(status.is_success(), "{host} answered {status}");
    match Limited::new(reply.into_body(), MAX_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) => bail!("the answer from {host} is cut short or too large: {error}"),
    }
}

async fn send_once(
    gateway: &Gateway,
    request: Request<Vec<u8>>,
) -> anyhow::Result<Response<Incoming>> {
    let host = request.uri().host().unwrap_or_default().to_owned();
    let reply = tokio::time::timeout(REPLY_TIMEOUT, gateway.open(request)).await;
    let reply = reply.with_context(|| format!("{host} does not answer"))?;
    reply.map_err(|error| anyhow!("{host}: {error}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_release_is_pinned() {
        assert!(super::pinned_checksum(dormouse_vmm::Firecracker::RECOMMENDED).is_some());
    }
}
