//! Reads certificates, and makes those that sign themselves.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use rcgen::{CertificateParams, CustomExtension, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    pub names: Vec<String>,
    /// In Unix milliseconds.
    pub starts_at: i64,
    pub expires_at: i64,
}

impl Certificate {
    /// The text has a private key and its chain, in any order.
    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        // A block that was pasted may be indented.
        let pem = pem.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let mut chain = CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .unwrap_or_default();
        anyhow::ensure!(!chain.is_empty(), "there is no whole PEM certificate");
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes());
        let key = key.map_err(|_| anyhow!("there is no PEM private key, or it has a password"))?;
        let key = dormouse_gateway::crypto()
            .key_provider
            .load_private_key(key)?;
        let fits = |leaf: &CertificateDer<'static>| {
            CertifiedKey::new(vec![leaf.clone()], key.clone())
                .keys_match()
                .is_ok()
        };
        let place = chain
            .iter()
            .position(fits)
            .context("the private key is not the certificate's")?;
        chain[..=place].rotate_right(1);
        chain.dedup();

        let (_, leaf) =
            x509_parser::parse_x509_certificate(&chain[0]).map_err(|error| anyhow!("{error}"))?;
        let others = leaf
            .subject_alternative_name()
            .ok()
            .flatten()
            .into_iter()
            .flat_map(|all| &all.value.general_names);
        let names = others.filter_map(|name| {
            if let GeneralName::DNSName(name) = name {
                Some(name.to_lowercase())
            } else {
                None
            }
        });
        let names = names.collect();
        let [starts_at, expires_at] =
            [leaf.validity.not_before, leaf.validity.not_after].map(|time| time.timestamp() * 1000);
        Ok(Self {
            key: Arc::new(CertifiedKey::new(chain, key)),
            names,
            starts_at,
            expires_at,
        })
    }

    pub fn covers(&self, domain: &str) -> bool {
        let wildcard = domain.split_once('.').map(|(_, rest)| format!("*.{rest}"));
        self.names
            .iter()
            .any(|name| name == domain || Some(name) == wildcard.as_ref())
    }
}

/// With `proof`, it is the answer to a CA's challenge.
pub fn self_signed(domain: &str, proof: Option<&[u8]>) -> anyhow::Result<Arc<CertifiedKey>> {
    let (mut params, key) = (
        CertificateParams::new([domain.to_owned()])?,
        KeyPair::generate()?,
    );
    params
        .custom_extensions
        .extend(proof.map(CustomExtension::new_acme_identifier));
    let signer = dormouse_gateway::crypto()
        .key_provider
        .load_private_key(PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    Ok(Arc::new(CertifiedKey::new(
        vec![params.self_signed(&key)?.into()],
        signer,
    )))
}
