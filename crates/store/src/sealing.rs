//! Encrypts values at rest with the home's master key.
//!
//! A sealed value is a version byte, four bytes that identify the key, a random nonce, and
//! AES-256-GCM's output. Its owner and name are the associated data, so it cannot be moved to
//! another row.

use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use dormouse_base::{UserId, random, write_private};
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

const VERSION: u8 = 1;
const KEY_ID_BYTES: usize = 4;
const MASTER_KEY_BYTES: usize = 32;
/// What precedes the hex digits in the master key's file.
const KEY_FILE_PREFIX: &str = "v1:";

pub struct Sealer {
    master: hmac::Key,
    cipher: LessSafeKey,
    /// The version and the key's id, with which every sealed value starts.
    header: Vec<u8>,
}

impl Sealer {
    /// Reads the master key at `path`, after making one if there is none.
    pub fn open_or_create(path: &Path) -> Result<Self> {
        if !path.exists() {
            let key = hex::encode(random::<MASTER_KEY_BYTES>());
            write_private(path, format!("{KEY_FILE_PREFIX}{key}\n").as_bytes())?;
        }
        Self::open(path)
    }

    /// Reads the master key at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let text = match fs_err::read_to_string(path) {
            Ok(text) => text,
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(error.into());
            }
            Err(_) => return Err(Error::MasterKey(path.to_owned())),
        };
        let Some(bytes) = parse_master_key(&text) else {
            return Err(Error::MasterKey(path.to_owned()));
        };

        let master = hmac::Key::new(hmac::HMAC_SHA256, &bytes);
        let sealing_key = hmac::sign(&master, b"sealing");
        let sealing_key =
            UnboundKey::new(&AES_256_GCM, sealing_key.as_ref()).expect("the lengths match");
        let key_id = hmac::sign(&master, b"key id");
        let mut header = vec![VERSION];
        header.extend_from_slice(&key_id.as_ref()[..KEY_ID_BYTES]);

        Ok(Self {
            master,
            cipher: LessSafeKey::new(sealing_key),
            header,
        })
    }

    pub fn token(&self, subject: &str) -> String {
        let message = format!("token {subject}");
        hex::encode(hmac::sign(&self.master, message.as_bytes()))
    }

    pub fn seal(&self, owner: &UserId, name: &str, value: &SecretString) -> Vec<u8> {
        let nonce = random::<NONCE_LEN>();
        let mut sealed = value.expose_secret().as_bytes().to_vec();
        self.cipher
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                associated_data(owner, name),
                &mut sealed,
            )
            .expect("values are far below the cipher's limit");
        [&self.header[..], &nonce, &sealed].concat()
    }

    pub fn unseal(&self, owner: &UserId, name: &str, sealed: &[u8]) -> Result<SecretString> {
        self.decrypt(owner, name, sealed)
            .ok_or_else(|| Error::Unseal(name.to_owned()))
    }

    fn decrypt(&self, owner: &UserId, name: &str, sealed: &[u8]) -> Option<SecretString> {
        let body = sealed.strip_prefix(&self.header[..])?;
        let (nonce, ciphertext) = body.split_first_chunk::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);

        let mut buffer = Zeroizing::new(ciphertext.to_vec());
        let plaintext = self
            .cipher
            .open_in_place(nonce, associated_data(owner, name), &mut buffer)
            .ok()?;
        let text = str::from_utf8(plaintext).ok()?;
        Some(SecretString::from(text))
    }
}

fn parse_master_key(text: &str) -> Option<Vec<u8>> {
    let digits = text.trim().strip_prefix(KEY_FILE_PREFIX)?;
    let key = hex::decode(digits).ok()?;
    if key.len() != MASTER_KEY_BYTES {
        return None;
    }
    Some(key)
}

fn associated_data(owner: &UserId, name: &str) -> Aad<String> {
    Aad::from(format!("{owner}\0{name}"))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// Seals Ada's `TOKEN` with a new key, and then opens that key again.
    fn sealed_token() -> (TempDir, Sealer, Vec<u8>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let first = Sealer::open_or_create(&path).unwrap();
        let sealed = first.seal(&"ada".into(), "TOKEN", &"hunter2".into());
        (folder, Sealer::open(&path).unwrap(), sealed)
    }

    #[test]
    fn a_value_opens_after_a_restart() {
        let (_folder, sealer, sealed) = sealed_token();
        let value = sealer.unseal(&"ada".into(), "TOKEN", &sealed).unwrap();
        assert_eq!(value.expose_secret(), "hunter2");
    }

    #[test]
    fn a_value_does_not_open_for_another_owner() {
        let (_folder, sealer, sealed) = sealed_token();
        assert!(sealer.unseal(&"bob".into(), "TOKEN", &sealed).is_err());
    }

    #[test]
    fn a_value_does_not_open_with_another_key() {
        let (folder, _, sealed) = sealed_token();
        let other = Sealer::open_or_create(&folder.path().join("other")).unwrap();
        assert!(other.unseal(&"ada".into(), "TOKEN", &sealed).is_err());
    }

    #[test]
    fn a_damaged_value_does_not_open() {
        let (_folder, sealer, mut sealed) = sealed_token();
        sealed[20] ^= 1;
        assert!(sealer.unseal(&"ada".into(), "TOKEN", &sealed).is_err());
    }

    #[test]
    fn a_lost_key_is_not_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let opened = Sealer::open(&folder.path().join("lost"));
        assert!(matches!(opened, Err(Error::MasterKey(_))));
    }
}
