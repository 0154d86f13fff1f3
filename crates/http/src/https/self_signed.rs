//! Makes self-signed certificates.

use std::sync::Arc;

use rcgen::{CertificateParams, CustomExtension, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

/// A certificate to present until the first order has succeeded.
pub fn placeholder(domain: &str) -> anyhow::Result<Arc<CertifiedKey>> {
    let params = CertificateParams::new([domain.to_owned()])?;
    sign(&params)
}

/// The certificate that answers a TLS-ALPN-01 challenge, given its key authorization's digest.
pub fn challenge_answer(domain: &str, digest: &[u8]) -> anyhow::Result<Arc<CertifiedKey>> {
    let mut params = CertificateParams::new([domain.to_owned()])?;
    let proof = CustomExtension::new_acme_identifier(digest);
    params.custom_extensions.push(proof);
    sign(&params)
}

fn sign(params: &CertificateParams) -> anyhow::Result<Arc<CertifiedKey>> {
    let key = KeyPair::generate()?;
    let private_key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let signer = dormouse_gateway::crypto()
        .key_provider
        .load_private_key(private_key)?;

    let chain = vec![params.self_signed(&key)?.into()];
    Ok(Arc::new(CertifiedKey::new(chain, signer)))
}
