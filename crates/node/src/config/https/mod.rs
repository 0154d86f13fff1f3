//! Decides from the `[server]` section whether the server speaks HTTPS itself, and with which
//! certificate. Nothing here listens, or talks to a certificate authority.

mod certificate;

use std::io::Read;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

pub use self::certificate::Certificate;
use super::server::Server;
use super::text_file;

/// The default port, and the only one on which a certificate authority checks a domain.
pub const PORT: u16 = 443;
const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
const MAX_FILE_BYTES: u64 = 1 << 20;

/// How the server is to serve HTTPS.
pub struct Plan {
    pub source: Source,
    pub domain: String,
    /// The certificate to present at the start. There is none until an ACME order has succeeded.
    pub first: Option<Certificate>,
    pub address: SocketAddr,
}

/// Where the certificate comes from.
pub enum Source {
    /// The server orders it from the certificate authority with this directory URL.
    Acme { directory: String },
    /// The operator provides it.
    Own(Files),
}

/// The PEM files of the operator's own certificate. Both paths may name one file.
pub struct Files {
    pub chain: PathBuf,
    pub key: PathBuf,
}

impl Plan {
    /// Returns `None` if the settings do not ask for HTTPS. Paths are relative to `home`.
    pub fn of(settings: &Server, home: &Path) -> anyhow::Result<Option<Self>> {
        let every_address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT));
        let address = settings.https_listen.unwrap_or(every_address);

        if let Some(chain) = &settings.certificate {
            let key = settings.private_key.as_ref().unwrap_or(chain);
            let files = Files {
                chain: home.join(chain),
                key: home.join(key),
            };
            let plan = Self::with_own_certificate(files, settings.domain.as_deref(), address)?;
            return Ok(Some(plan));
        }
        if settings.private_key.is_some() {
            bail!("server.private_key needs server.certificate");
        }
        let Some(domain) = &settings.domain else {
            return Ok(None);
        };

        let directory = settings.acme_directory.as_deref().unwrap_or(LETS_ENCRYPT);
        let directory = directory.trim().to_owned();
        ensure!(
            directory.starts_with("https://"),
            "server.acme_directory must be an https:// URL"
        );
        Ok(Some(Self {
            source: Source::Acme { directory },
            domain: domain.clone(),
            first: None,
            address,
        }))
    }

    /// Without a `domain`, the server takes the certificate's first name that is not a wildcard.
    fn with_own_certificate(
        files: Files,
        domain: Option<&str>,
        address: SocketAddr,
    ) -> anyhow::Result<Self> {
        let certificate = files.read(domain)?;
        let mut names = certificate.names.iter().map(String::as_str);
        let single_host = names.find(|name| !name.starts_with('*'));
        let domain = domain
            .or(single_host)
            .context("server.certificate names no single host; set server.domain")?
            .to_owned();
        Ok(Self {
            source: Source::Own(files),
            domain,
            first: Some(certificate),
            address,
        })
    }
}

impl Files {
    /// Reads the certificate and its key. If a `domain` is given, the certificate must cover it.
    pub fn read(&self, domain: Option<&str>) -> anyhow::Result<Certificate> {
        self.read_and_check(domain).with_context(|| {
            let chain = self.chain.display();
            format!("cannot use server.certificate ({chain}) with its key")
        })
    }

    fn read_and_check(&self, domain: Option<&str>) -> anyhow::Result<Certificate> {
        let key = if self.key == self.chain {
            String::new()
        } else {
            read_pem(&self.key)?
        };
        let chain = read_pem(&self.chain)?;
        // The first key counts, so an old one that was left in the chain's file must come second.
        let certificate = Certificate::from_pem(&format!("{key}\n{chain}"))?;

        if let Some(domain) = domain
            && !certificate.covers(domain)
        {
            let names = certificate.names.join(", ");
            bail!("it is not for {domain}, but for: {names}");
        }
        Ok(certificate)
    }
}

fn read_pem(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let file = fs_err::File::open(path)?;
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is over 1 MiB",
        path.display()
    );
    text_file::decode_pem(&bytes).with_context(|| format!("cannot read {}", path.display()))
}
