//! The operator's own certificate, which is read again as its files change.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_api::units::{self, timestamp};

use super::Https;
use super::certificate::Certificate;

const LOOK_EVERY: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 1 << 20;

pub struct Files {
    pub chain: PathBuf,
    pub key: PathBuf,
}

fn text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is over 1 MiB",
        path.display()
    );
    Ok(units::text(&bytes))
}

impl Files {
    pub fn read(&self, domain: Option<&str>) -> anyhow::Result<Certificate> {
        let read = || {
            // The key's file goes first, so that a key which was left in the other is not the one that counts.
            let key = if self.key == self.chain {
                String::new()
            } else {
                text(&self.key)?
            };
            let found = Certificate::from_pem(&format!("{key}\n{}", text(&self.chain)?))?;
            let names = found.names.join(", ");
            domain.map_or(Ok(()), |domain| {
                ensure!(
                    found.covers(domain),
                    "it is not for {domain}, but for: {names}"
                );
                Ok(())
            })?;
            anyhow::Ok(found)
        };
        read().with_context(|| {
            format!(
                "cannot use server.certificate ({}) with its key",
                self.chain.display()
            )
        })
    }
}

pub async fn keep_reading(https: &Https, files: &Files) {
    loop {
        https.set_problem(
            match files
                .read(Some(&https.domain))
                .inspect(|found| https.present(found))
            {
                Ok(found) if found.expires_at > dormouse_base::now() => None,
                Ok(found) => Some(format!(
                    "the certificate expired at {}; replace {}",
                    timestamp(found.expires_at),
                    files.chain.display()
                )),
                Err(error) => Some(format!(
                    "{error:#}; the one from before is served until the files are mended"
                )),
            },
        );
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
