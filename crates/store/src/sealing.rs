//! Encrypts values at rest with the home's master key.
//!
//! A sealed value is a version byte, four bytes that identify the key, a random nonce, and AES-256-GCM's output. Its
//! owner and name are the associated data, so it cannot be moved to another row.

use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use dormouse_base::{random, write_private};
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

const VERSION: u8 = 1;

pub struct Sealer {
    master: hmac::Key,
    cipher: LessSafeKey,
    header: Vec<u8>,
}

impl Sealer {
    /// A key is made only for a new home: for an old one, a new key would hide that the secrets are lost.
    pub fn open(path: &Path, may_create: bool) -> Result<Self> {
        if may_create && !path.exists() {
            write_private(
                path,
                format!("v1:{}\n", hex::encode(random::<32>())).as_bytes(),
            )?;
        }
        let text = match fs_err::read_to_string(path) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(error.into());
            }
            text => text.unwrap_or_default(),
        };
        let bytes = text
            .trim()
            .strip_prefix("v1:")
            .and_then(|key| hex::decode(key).ok())
            .filter(|key| key.len() == 32);
        let master = hmac::Key::new(
            hmac::HMAC_SHA256,
            &bytes.ok_or_else(|| Error::MasterKey(path.to_owned()))?,
        );
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&master, b"sealing").as_ref())
            .expect("the lengths match");
        let header = [&[VERSION], &hmac::sign(&master, b"key id").as_ref()[..4]].concat();
        Ok(Self {
            master,
            cipher: LessSafeKey::new(key),
            header,
        })
    }

    pub fn token(&self, subject: &str) -> String {
        hex::encode(hmac::sign(
            &self.master,
            format!("token {subject}").as_bytes(),
        ))
    }

    pub fn seal(&self, owner: &str, name: &str, value: &SecretString) -> Vec<u8> {
        let nonce = random::<NONCE_LEN>();
        let mut sealed = value.expose_secret().as_bytes().to_vec();
        self.cipher
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                bound_to(owner, name),
                &mut sealed,
            )
            .expect("values are far below the cipher's limit");
        [&self.header[..], &nonce, &sealed].concat()
    }

    pub fn unseal(&self, owner: &str, name: &str, sealed: &[u8]) -> Result<SecretString> {
        let open = || {
            let (nonce, sealed) = sealed.strip_prefix(&self.header[..])?.split_first_chunk()?;
            let mut bytes = secrecy::zeroize::Zeroizing::new(sealed.to_vec());
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let value = self
                .cipher
                .open_in_place(nonce, bound_to(owner, name), &mut bytes)
                .ok()?;
            Some(SecretString::from(str::from_utf8(value).ok()?))
        };
        open().ok_or_else(|| Error::Unseal(name.to_owned()))
    }
}

fn bound_to(owner: &str, name: &str) -> Aad<String> {
    Aad::from(format!("{owner}\0{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_whole_in_its_own_row_and_with_its_own_key() {
        let folder = tempfile::tempdir().unwrap();
        let open = |name: &str, may_create| Sealer::open(&folder.path().join(name), may_create);
        let mut sealed = open("key", true)
            .unwrap()
            .seal("ada", "TOKEN", &"hunter2".into());
        let again = open("key", false).unwrap();
        assert_eq!(
            again
                .unseal("ada", "TOKEN", &sealed)
                .unwrap()
                .expose_secret(),
            "hunter2"
        );
        assert!(again.unseal("bob", "TOKEN", &sealed).is_err());
        assert!(
            open("other", true)
                .unwrap()
                .unseal("ada", "TOKEN", &sealed)
                .is_err()
        );
        sealed[20] ^= 1;
        assert!(again.unseal("ada", "TOKEN", &sealed).is_err());
        assert!(matches!(open("lost", false), Err(Error::MasterKey(_))));
    }
}
