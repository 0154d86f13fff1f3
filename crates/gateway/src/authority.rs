//! The gateway's certificate authority: one root for each home, and a leaf for each host whose TLS
//! the gateway terminates.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use dormouse_base::text::prefix;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use secrecy::{ExposeSecret, SecretString};
use time::{Duration, OffsetDateTime};

use crate::tls::{HTTP_PROTOCOLS, crypto};
use crate::{Error, Host};

/// Certificates start this long ago, for guests whose clocks are behind.
const BACKDATE: Duration = Duration::days(7);
const ROOT_LIFETIME: Duration = Duration::days(30 * 365);
const LEAF_LIFETIME: Duration = Duration::days(30);
const MAX_CACHED_LEAVES: usize = 1024;
const MAX_COMMON_NAME: usize = 64;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate_pem: String,
    leaf_key: KeyPair,
    leaves: Mutex<HashMap<Host, Leaf>>,
}

struct Leaf {
    issued_at: OffsetDateTime,
    config: Arc<ServerConfig>,
}

impl Authority {
    /// Makes a new root. Returns its key and then its certificate, in PEM.
    pub fn generate() -> Result<SecretString, Error> {
        let key = KeyPair::generate()?;
        let certificate = root_params().self_signed(&key)?;
        Ok(format!("{}{}", key.serialize_pem(), certificate.pem()).into())
    }

    /// Loads a root that [`Authority::generate`] has made.
    pub fn load(pem: &SecretString) -> Result<Self, Error> {
        let pem = pem.expose_secret();
        let certificate_start = pem.find("-----BEGIN CERTIFICATE").unwrap_or_default();
        let (key, certificate) = pem.split_at(certificate_start);
        Ok(Self {
            issuer: Issuer::new(root_params(), KeyPair::from_pem(key)?),
            certificate_pem: certificate.to_owned(),
            leaf_key: KeyPair::generate()?,
            leaves: Mutex::default(),
        })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    /// The SHA-256 of the key that every leaf has. That key is new at each start.
    pub fn leaf_pin(&self) -> Vec<u8> {
        let key = rcgen::PublicKeyData::subject_public_key_info(&self.leaf_key);
        digest(&SHA256, &key).as_ref().to_vec()
    }

    /// The TLS settings with which to pose as `host`.
    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>, Error> {
        let now = OffsetDateTime::now_utc();
        if let Some(leaf) = self.leaves.lock().get(host)
            && now - leaf.issued_at < LEAF_LIFETIME / 2
        {
            return Ok(leaf.config.clone());
        }

        let config = Arc::new(self.issue(host, now)?);
        let mut leaves = self.leaves.lock();
        if leaves.len() >= MAX_CACHED_LEAVES {
            leaves.clear();
        }
        let leaf = Leaf {
            issued_at: now,
            config: config.clone(),
        };
        leaves.insert(host.clone(), leaf);
        Ok(config)
    }

    fn issue(&self, host: &Host, now: OffsetDateTime) -> Result<ServerConfig, Error> {
        let leaf = leaf_params(host, now)?.signed_by(&self.leaf_key, &self.issuer)?;
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key.into())?;
        config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
        // The default cache of sessions would be made anew for each host, and a resumed session
        // would skip little.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// Leaves take their issuer's name from these parameters, so the name is a stored format.
fn root_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name("dormouse gateway CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.not_before = OffsetDateTime::now_utc() - BACKDATE;
    params.not_after = params.not_before + ROOT_LIFETIME;
    params
}

fn leaf_params(host: &Host, now: OffsetDateTime) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new([host.to_string()])?;
    params.distinguished_name = common_name(prefix(host.as_str(), MAX_COMMON_NAME));
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    params.not_before = now - BACKDATE;
    params.not_after = now + LEAF_LIFETIME;
    // Leaves share a key, from which the default serial number would be derived.
    params.serial_number = Some(dormouse_base::random::<16>().to_vec().into());
    Ok(params)
}

fn common_name(name: &str) -> DistinguishedName {
    let mut names = DistinguishedName::new();
    names.push(DnType::CommonName, name);
    names
}
