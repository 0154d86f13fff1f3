//! Our certificate authority: one root for each home, and a leaf for each host whose TLS the gateway ends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
};
use rcgen::{ExtendedKeyUsagePurpose, KeyUsagePurpose};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use secrecy::{ExposeSecret, SecretString};
use time::{Duration, OffsetDateTime};

use crate::{Error, Host, lock};

/// Certificates start this long ago, for guests whose clocks are behind.
const BACKDATE: Duration = Duration::days(7);
const LEAF_LIFE: Duration = Duration::days(30);
const MAX_LEAVES: usize = 1024;
/// What guests are offered, the best first.
pub const HTTP_PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate_pem: String,
    leaf_key: KeyPair,
    leaves: Mutex<HashMap<Host, (OffsetDateTime, Arc<ServerConfig>)>>,
}

/// Leaves take their issuer's name from here, so the name is part of the stored format.
fn root() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = named("dormouse gateway CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.not_before = OffsetDateTime::now_utc() - BACKDATE;
    params.not_after = params.not_before + Duration::days(30 * 365);
    params
}

fn named(name: &str) -> DistinguishedName {
    let mut names = DistinguishedName::new();
    names.push(DnType::CommonName, name);
    names
}

impl Authority {
    /// A new root, as its key and then its certificate in PEM.
    pub fn generate() -> Result<SecretString, Error> {
        let key = KeyPair::generate()?;
        Ok(format!("{}{}", key.serialize_pem(), root().self_signed(&key)?.pem()).into())
    }

    pub fn load(pem: &SecretString) -> Result<Self, Error> {
        let pem = pem.expose_secret();
        let (key, certificate) =
            pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap_or_default());
        Ok(Self {
            issuer: Issuer::new(root(), KeyPair::from_pem(key)?),
            certificate_pem: certificate.to_owned(),
            leaf_key: KeyPair::generate()?,
            leaves: Mutex::default(),
        })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    /// The SHA-256 of the key that every leaf has, which is new at each start.
    pub fn leaf_pin(&self) -> Vec<u8> {
        let key = rcgen::PublicKeyData::subject_public_key_info(&self.leaf_key);
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &key)
            .as_ref()
            .into()
    }

    /// The TLS settings of a server that is `host`.
    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>, Error> {
        let now = OffsetDateTime::now_utc();
        if let Some((_, config)) = lock(&self.leaves)
            .get(host)
            .filter(|(made, _)| now - *made < LEAF_LIFE / 2)
        {
            return Ok(config.clone());
        }
        let mut params = CertificateParams::new([host.to_string()])?;
        params.distinguished_name = named(&host.as_str()[..host.as_str().len().min(64)]);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        (params.not_before, params.not_after) = (now - BACKDATE, now + LEAF_LIFE);
        // Leaves share a key, from which the default serial number would be derived.
        params.serial_number = Some(crate::random::<16>()?.to_vec().into());

        let leaf = params.signed_by(&self.leaf_key, &self.issuer)?;
        let mut config = ServerConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![leaf.der().clone()],
                PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der()).into(),
            )?;
        config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
        // The default cache of sessions would be made anew for each host, and a resumed session would skip little.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let mut leaves = lock(&self.leaves);
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        let config = Arc::new(config);
        leaves.insert(host.clone(), (now, config.clone()));
        Ok(config)
    }
}
