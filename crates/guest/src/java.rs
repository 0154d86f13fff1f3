//! Java reads no PEM file and no variable of the usual kind, so the system's roots are copied into a key store for it.

use std::fs;
use std::io;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_link::message::{CA_BUNDLE, JAVA_TRUST};

use crate::account::read_settings;
use crate::identity::replace;

/// What programs expect of a trust store. It guards nothing.
const PASSWORD: &str = "changeit";

/// Call it from inside the workload. The store carries the time of the bundle that it was made from.
pub fn refresh_trust() -> io::Result<()> {
    let changed = fs::metadata(CA_BUNDLE)?.modified()?;
    if fs::metadata(JAVA_TRUST)
        .and_then(|store| store.modified())
        .is_ok_and(|made| made == changed)
    {
        return Ok(());
    }
    replace(
        Path::new(JAVA_TRUST),
        &key_store(&read_settings(CA_BUNDLE)?),
    )?
    .set_modified(changed)
}

/// In the JKS format, which every Java reads, and with no password given.
fn key_store(bundle: &str) -> Vec<u8> {
    const MAGIC_AND_VERSION: &[u8] = b"\xFE\xED\xFE\xED\0\0\0\x02";
    const TRUSTED_CERTIFICATE: &[u8] = b"\0\0\0\x02";
    let decode = |block: &str| {
        BASE64_STANDARD
            .decode(
                block
                    .split('-')
                    .next()?
                    .split_whitespace()
                    .collect::<String>(),
            )
            .ok()
    };
    let certificates: Vec<_> = bundle
        .split("-----BEGIN CERTIFICATE-----")
        .skip(1)
        .filter_map(decode)
        .collect();
    let count = |number: usize| u32::try_from(number).unwrap_or_default().to_be_bytes();

    let mut store = [MAGIC_AND_VERSION, &count(certificates.len())].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, time) = (format!("root-{index}"), [0; 8]);
        let head = [
            TRUSTED_CERTIFICATE,
            &count(alias.len())[2..],
            alias.as_bytes(),
            &time,
            b"\0\x05X.509",
        ];
        store.extend_from_slice(
            &[&head.concat()[..], &count(certificate.len()), certificate].concat(),
        );
    }
    let mut digest = sha1_smol::Sha1::from(
        PASSWORD
            .encode_utf16()
            .flat_map(u16::to_be_bytes)
            .collect::<Vec<_>>(),
    );
    digest.update(b"Mighty Aphrodite"); // The format's own salt.
    digest.update(&store);
    store.extend(digest.digest().bytes());
    store
}
