//! Parses a TLS certificate and its private key from PEM.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SigningKey};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

/// A certificate chain with its private key, ready to be presented.
pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    /// The DNS names that the certificate is for, in lower case.
    pub names: Vec<String>,
    /// When the certificate becomes valid, in Unix milliseconds.
    pub starts_at: i64,
    /// When the certificate expires, in Unix milliseconds.
    pub expires_at: i64,
}

impl Certificate {
    /// Parses text that has a private key and its chain, in any order.
    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        // A block that was pasted may be indented.
        let pem = pem.lines().map(str::trim).collect::<Vec<_>>().join("\n");

        let mut chain = CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .unwrap_or_default();
        ensure!(!chain.is_empty(), "there is no whole PEM certificate");

        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
            .map_err(|_| anyhow!("there is no PEM private key, or it has a password"))?;
        let key = dormouse_gateway::crypto()
            .key_provider
            .load_private_key(key)?;
        put_leaf_first(&mut chain, &key)?;

        let (_, leaf) =
            x509_parser::parse_x509_certificate(&chain[0]).map_err(|error| anyhow!("{error}"))?;
        let names = dns_names(&leaf);
        let starts_at = leaf.validity.not_before.timestamp() * 1000;
        let expires_at = leaf.validity.not_after.timestamp() * 1000;
        Ok(Self {
            key: Arc::new(CertifiedKey::new(chain, key)),
            names,
            starts_at,
            expires_at,
        })
    }

    /// Whether the certificate is for `domain`, by name or by a wildcard.
    pub fn covers(&self, domain: &str) -> bool {
        let wildcard = domain.split_once('.').map(|(_, rest)| format!("*.{rest}"));
        self.names
            .iter()
            .any(|name| name == domain || Some(name) == wildcard.as_ref())
    }
}

/// Moves the certificate that belongs to `key` to the front of the chain, where TLS wants it.
fn put_leaf_first(
    chain: &mut Vec<CertificateDer<'static>>,
    key: &Arc<dyn SigningKey>,
) -> anyhow::Result<()> {
    let matches_key = |certificate: &CertificateDer<'static>| {
        let pair = CertifiedKey::new(vec![certificate.clone()], key.clone());
        pair.keys_match().is_ok()
    };
    let position = chain
        .iter()
        .position(matches_key)
        .context("the private key is not the certificate's")?;
    chain[..=position].rotate_right(1);
    chain.dedup();
    Ok(())
}

fn dns_names(certificate: &X509Certificate<'_>) -> Vec<String> {
    let Ok(Some(extension)) = certificate.subject_alternative_name() else {
        return Vec::new();
    };
    let mut names = Vec::new();
    for name in &extension.value.general_names {
        if let GeneralName::DNSName(name) = name {
            names.push(name.to_lowercase());
        }
    }
    names
}
