//! Fetches a release of Firecracker into a home, for a host that has KVM and no Firecracker of its own.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use dormouse_arch::Arch;
use dormouse_gateway::Gateway;
use dormouse_vmm::Firecracker;
use fs_err as fs;
use http_body_util::{BodyExt, Limited};
use hyper::header::{LOCATION, USER_AGENT};
use url::Url;

const RELEASES: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const PROGRAMS: [&str; 2] = [Firecracker::PROGRAM, "jailer"];
/// The whole download's, which the server's start waits for.
const PATIENCE: Duration = Duration::from_secs(120);
/// For each reply's head. Behind a firewall that drops packets, every start of the server waits this long.
const REPLY_PATIENCE: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 8;
/// An archive is about 8 MB, and a program 3 MB.
const MAX_BYTES: usize = 64 << 20;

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

    /// Where its `firecracker` is once it has been fetched. Its `jailer` is beside that.
    pub fn program(&self) -> PathBuf {
        self.folder.join(Firecracker::PROGRAM)
    }

    pub async fn fetch(self, gateway: &Gateway) -> anyhow::Result<()> {
        let version = self.version.clone();
        tracing::info!(version, "fetching Firecracker");
        let fetch = async {
            let archive = tokio::time::timeout(PATIENCE, self.download(gateway))
                .await
                .context("it took too long")??;
            tokio::task::spawn_blocking(move || self.unpack(&archive)).await?
        };
        fetch
            .await
            .with_context(|| format!("cannot fetch Firecracker {version}"))
    }

    /// The end of the names of the archive and of the programs in it.
    fn suffix(&self) -> String {
        format!("v{}-{}", self.version, Arch::HOST.name())
    }

    async fn download(&self, gateway: &Gateway) -> anyhow::Result<Bytes> {
        let url = format!(
            "{RELEASES}/v{}/firecracker-{}.tgz",
            self.version,
            self.suffix()
        );
        let expected = match pinned_checksum(&self.version) {
            Some(pinned) => pinned.to_owned(),
            None => {
                let line = get(gateway, &format!("{url}.sha256.txt")).await?;
                String::from_utf8_lossy(&line)
                    .split_whitespace()
                    .next()
                    .unwrap_or_default()
                    .to_lowercase()
            }
        };
        let archive = get(gateway, &url).await?;
        let found = hex::encode(digest(&SHA256, &archive));
        ensure!(
            found == expected,
            "its archive has the SHA-256 {found}, and should have {expected:.64}"
        );
        Ok(archive)
    }

    /// The folder appears whole or not at all. It blocks.
    fn unpack(&self, archive: &[u8]) -> anyhow::Result<()> {
        let parent = self.folder.parent().context("a release needs a folder")?;
        fs::create_dir_all(parent)?;
        let staging = tempfile::tempdir_in(parent)?;
        for program in PROGRAMS {
            let path = staging.path().join(program);
            let content = extract(
                archive,
                &format!("release-{0}/{program}-{0}", self.suffix()),
            )?;
            dormouse_base::write_private(&path, &content)?;
            fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
        }
        let _ = fs::remove_dir_all(&self.folder); // Someone may have deleted one of its programs.
        Ok(fs::rename(staging.path(), &self.folder)?)
    }
}

/// The SHA-256 of a release's archive for this host, as other projects that fetch it have published it.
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

fn extract(archive: &[u8], name: &str) -> anyhow::Result<Vec<u8>> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.path()? == Path::new(name) {
            ensure!(
                entry.size() <= MAX_BYTES as u64,
                "`{name}` is over {} MiB",
                MAX_BYTES >> 20
            );
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return Ok(content);
        }
    }
    bail!("its archive has no `{name}`")
}

/// Goes through the gateway, so the operator's proxy and mapped hosts apply.
async fn get(gateway: &Gateway, url: &str) -> anyhow::Result<Bytes> {
    let mut url = Url::parse(url)?;
    for _ in 0..=MAX_REDIRECTS {
        let host = url.host_str().unwrap_or_default().to_owned();
        let request = hyper::Request::get(url.as_str())
            .header(USER_AGENT, "dormouse")
            .body(Vec::new())?;
        let reply = tokio::time::timeout(REPLY_PATIENCE, gateway.open(request)).await;
        let reply = reply
            .with_context(|| format!("{host} does not answer"))?
            .map_err(|why| anyhow!("{host}: {why}"))?;
        let status = reply.status();
        if let Some(next) = reply.headers().get(LOCATION)
            && status.is_redirection()
        {
            url = url.join(next.to_str()?)?;
            continue;
        }
        ensure!(status.is_success(), "{host} answered {status}");
        let body = Limited::new(reply.into_body(), MAX_BYTES).collect().await;
        return Ok(body
            .map_err(|why| anyhow!("the answer from {host} is cut short or too large: {why}"))?
            .to_bytes());
    }
    bail!("it redirects over {MAX_REDIRECTS} times")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_release_is_pinned() {
        assert!(super::pinned_checksum(dormouse_vmm::Firecracker::RECOMMENDED).is_some());
    }
}
