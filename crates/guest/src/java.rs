//! Java reads no PEM file and no variable of the usual kind, so the system's roots are copied into
//! a key store for it.

use std::fs;
use std::io;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_link::message::{CA_BUNDLE, JAVA_TRUST};

use crate::config_file;

/// The password that programs expect of a trust store. It guards nothing.
const PASSWORD: &str = "changeit";

/// Makes the key store again if the CA bundle has changed. Call it from inside the workload.
///
/// The store is given the modification time of the bundle that it was made from.
pub fn refresh_trust() -> io::Result<()> {
    let bundle_time = fs::metadata(CA_BUNDLE)?.modified()?;
    let store_time = fs::metadata(JAVA_TRUST).and_then(|store| store.modified());
    if store_time.is_ok_and(|time| time == bundle_time) {
        return Ok(());
    }

    let certificates = certificates_in(&config_file::read(CA_BUNDLE)?);
    let store = config_file::replace(Path::new(JAVA_TRUST), &key_store(&certificates))?;
    store.set_modified(bundle_time)
}

/// The DER of each certificate in a PEM bundle. Those that cannot be decoded are left out.
fn certificates_in(bundle: &str) -> Vec<Vec<u8>> {
    let mut certificates = Vec::new();
    for block in bundle.split("-----BEGIN CERTIFICATE-----").skip(1) {
        let before_end_line = block.split('-').next().unwrap_or_default();
        let base64: String = before_end_line.split_whitespace().collect();
        if let Ok(certificate) = BASE64_STANDARD.decode(base64) {
            certificates.push(certificate);
        }
    }
    certificates
}

/// A store in the JKS format, which every Java reads, even with no password given.
fn key_store(certificates: &[Vec<u8>]) -> Vec<u8> {
    const MAGIC: u32 = 0xFEED_FEED;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATION_TIME: u64 = 0;

    let mut store: Vec<u8> = Vec::new();
    store.extend(MAGIC.to_be_bytes());
    store.extend(VERSION.to_be_bytes());
    push_count(&mut store, certificates.len());
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("root-{index}"));
        store.extend(CREATION_TIME.to_be_bytes());
        push_text(&mut store, "X.509");
        push_count(&mut store, certificate.len());
        store.extend_from_slice(certificate);
    }

    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let mut digest = sha1_smol::Sha1::from(password);
    digest.update(b"Mighty Aphrodite"); // The format's own salt.
    digest.update(&store);
    store.extend(digest.digest().bytes());
    store
}

fn push_count(store: &mut Vec<u8>, count: usize) {
    store.extend(u32::try_from(count).unwrap_or_default().to_be_bytes());
}

fn push_text(store: &mut Vec<u8>, text: &str) {
    store.extend(u16::try_from(text.len()).unwrap_or_default().to_be_bytes());
    store.extend_from_slice(text.as_bytes());
}
