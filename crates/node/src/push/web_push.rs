//! Web Push: a message that only one browser can read (RFC 8291), from a server that proves who it is (RFC 8292).
//! It makes the request, and sending that is the caller's job.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use aws_lc_rs::{aead, agreement, hkdf, rand};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use http::{Request, Uri};
use serde::{Deserialize, Serialize};

/// Every push service takes a body of this size.
const RECORD: u32 = 4096;
const MAX_ENDPOINT: usize = 2048;
/// How long a service keeps a message for a device that is off, and how long our signature is good for.
const KEEP_SECONDS: u32 = 24 * 3600;
const SIGNATURE_SECONDS: i64 = 12 * 3600;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(&'static str);

/// As a browser gives it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subscription {
    pub endpoint: String,
    pub p256dh: String,
    pub auth: String,
}

pub struct Sender {
    key: EcdsaKeyPair,
    /// A `mailto:` or `https:` address at which a service can reach the operator.
    contact: String,
}

impl Sender {
    /// A new key, as text.
    pub fn generate() -> Result<String, Error> {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING)
            .and_then(|key| key.to_pkcs8v1());
        key.map(|key| BASE64.encode(key))
            .map_err(|_| Error("cannot make a key for push messages"))
    }

    pub fn new(key: &str, contact: String) -> Result<Self, Error> {
        let key = BASE64
            .decode(key)
            .ok()
            .and_then(|key| EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key).ok());
        Ok(Self {
            key: key.ok_or(Error("the key for push messages is damaged"))?,
            contact,
        })
    }

    /// What a browser subscribes with.
    pub fn public_key(&self) -> String {
        BASE64.encode(self.key.public_key())
    }

    /// A message that is still waiting at the service is replaced by a later one of the same `topic`.
    pub fn request(
        &self,
        to: &Subscription,
        topic: &str,
        message: &[u8],
    ) -> Result<Request<Vec<u8>>, Error> {
        let not_a_url = || Error("a push endpoint must be an https:// URL of up to 2048 bytes");
        let uri = to
            .endpoint
            .parse::<Uri>()
            .ok()
            .filter(|uri| uri.scheme_str() == Some("https"));
        let uri = uri
            .filter(|_| to.endpoint.len() <= MAX_ENDPOINT)
            .ok_or_else(not_a_url)?;
        let service = uri
            .authority()
            .filter(|service| !service.as_str().contains('@'))
            .ok_or_else(not_a_url)?;

        let expiry = dormouse_base::now() / 1000 + SIGNATURE_SECONDS;
        let claims = serde_json::json!({"aud": format!("https://{service}"), "exp": expiry, "sub": self.contact});
        let signed = format!(
            "{}.{}",
            BASE64.encode(r#"{"typ":"JWT","alg":"ES256"}"#),
            BASE64.encode(claims.to_string())
        );
        let signature = self
            .key
            .sign(&rand::SystemRandom::new(), signed.as_bytes())
            .map_err(|_| Error("cannot sign"))?;
        Request::post(&uri)
            .header(
                "authorization",
                format!(
                    "vapid t={signed}.{}, k={}",
                    BASE64.encode(signature),
                    self.public_key()
                ),
            )
            .header("content-encoding", "aes128gcm")
            .header("content-type", "application/octet-stream")
            .header("ttl", KEEP_SECONDS)
            .header("urgency", "high")
            .header("topic", BASE64.encode(topic))
            .body(encrypt(to, message).ok_or(Error("the subscription's keys are not a browser's"))?)
            .map_err(|_| not_a_url())
    }
}

struct Length(usize);

impl hkdf::KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

fn derive<const N: usize>(salt: &[u8], secret: &[u8], info: &[&[u8]]) -> Option<[u8; N]> {
    let mut key = [0; N];
    hkdf::Salt::new(hkdf::HKDF_SHA256, salt)
        .extract(secret)
        .expand(info, Length(N))
        .ok()?
        .fill(&mut key)
        .ok()?;
    Some(key)
}

fn encrypt(to: &Subscription, message: &[u8]) -> Option<Vec<u8>> {
    let [theirs, auth] =
        [&to.p256dh, &to.auth].map(|text| BASE64.decode(text.trim_end_matches('=')).ok());
    let (theirs, auth) = (
        theirs.filter(|key| key.len() == 65)?,
        auth.filter(|auth| auth.len() == 16)?,
    );
    let private = agreement::PrivateKey::generate(&agreement::ECDH_P256).ok()?;
    let (ours, salt) = (
        private.compute_public_key().ok()?,
        dormouse_base::random::<16>(),
    );
    let peer = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, &theirs);
    let mix = |shared: &[u8]| {
        derive::<32>(&auth, shared, &[b"WebPush: info\0", &theirs, ours.as_ref()]).ok_or(())
    };
    let secret = agreement::agree(&private, peer, (), mix).ok()?;

    let key = derive::<16>(&salt, &secret, &[b"Content-Encoding: aes128gcm\0"])?;
    let nonce = aead::Nonce::assume_unique_for_key(derive(
        &salt,
        &secret,
        &[b"Content-Encoding: nonce\0"],
    )?);
    // The 2 marks the last record.
    let mut record = [message, &[2]].concat();
    let cipher = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_128_GCM, &key).ok()?);
    cipher
        .seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut record)
        .ok()?;
    Some(
        [
            &salt[..],
            &RECORD.to_be_bytes(),
            &[65],
            ours.as_ref(),
            &record,
        ]
        .concat(),
    )
}
