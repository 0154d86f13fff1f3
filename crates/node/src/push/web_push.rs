//! Web Push: a message that only one browser can read (RFC 8291), from a server that proves who it
//! is (RFC 8292). This module makes the request, and sending it is the caller's job.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use aws_lc_rs::{aead, agreement, hkdf, rand};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use http::uri::Authority;
use http::{Request, Uri};
use serde::{Deserialize, Serialize};

/// Every push service accepts a record of this size.
const RECORD_SIZE: u32 = 4096;
/// The byte that follows the plaintext of a message's last record.
const LAST_RECORD: u8 = 2;
/// The length of an uncompressed P-256 public key.
const PUBLIC_KEY_LENGTH: u8 = 65;
const AUTH_SECRET_LENGTH: usize = 16;
const MAX_ENDPOINT_LENGTH: usize = 2048;
/// How long a service keeps a message for a device that is off.
const TTL_SECONDS: u32 = 24 * 3600;
/// How long the server's signature is valid.
const SIGNATURE_SECONDS: i64 = 12 * 3600;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a key for push messages")]
    GenerateKey,
    #[error("the key for push messages is damaged")]
    DamagedKey,
    #[error("a push endpoint must be an https:// URL of up to 2048 bytes")]
    InvalidEndpoint,
    #[error("the subscription's keys are not a browser's")]
    InvalidSubscriptionKeys,
    #[error("cannot sign")]
    Sign,
}

/// A push subscription, as a browser gives it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subscription {
    /// The URL at the browser's push service to which messages are posted.
    pub endpoint: String,
    /// The browser's public key, in base64url.
    pub p256dh: String,
    /// The browser's authentication secret, in base64url.
    pub auth: String,
}

/// The server's identity towards push services.
pub struct Sender {
    key: EcdsaKeyPair,
    /// A `mailto:` or `https:` address at which a service can reach the operator.
    contact: String,
}

impl Sender {
    /// Makes a new private key, as text that [`Sender::new`] takes.
    pub fn generate() -> Result<String, Error> {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING)
            .map_err(|_| Error::GenerateKey)?;
        let pkcs8 = key.to_pkcs8v1().map_err(|_| Error::GenerateKey)?;
        Ok(BASE64.encode(pkcs8))
    }

    pub fn new(key: &str, contact: String) -> Result<Self, Error> {
        let pkcs8 = BASE64.decode(key).map_err(|_| Error::DamagedKey)?;
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pkcs8)
            .map_err(|_| Error::DamagedKey)?;
        Ok(Self { key, contact })
    }

    /// The key that a browser subscribes with.
    pub fn public_key(&self) -> String {
        BASE64.encode(self.key.public_key())
    }

    /// Makes the request that sends `message` to a browser. A message that is still waiting at the
    /// service is replaced by a later one with the same `topic`.
    pub fn request(
        &self,
        to: &Subscription,
        topic: &str,
        message: &[u8],
    ) -> Result<Request<Vec<u8>>, Error> {
        let endpoint: Uri = to.endpoint.parse().map_err(|_| Error::InvalidEndpoint)?;
        let service = endpoint.authority().ok_or(Error::InvalidEndpoint)?;
        let is_https = endpoint.scheme_str() == Some("https");
        let has_user_info = service.as_str().contains('@');
        if !is_https || has_user_info || to.endpoint.len() > MAX_ENDPOINT_LENGTH {
            return Err(Error::InvalidEndpoint);
        }

        let authorization = self.authorization(service)?;
        let body = encrypt(to, message).ok_or(Error::InvalidSubscriptionKeys)?;
        Request::post(&endpoint)
            .header("authorization", authorization)
            .header("content-encoding", "aes128gcm")
            .header("content-type", "application/octet-stream")
            .header("ttl", TTL_SECONDS)
            .header("urgency", "high")
            .header("topic", BASE64.encode(topic))
            .body(body)
            .map_err(|_| Error::InvalidEndpoint)
    }

    /// The `Authorization` header for one push service: a signed JWT, and the key that checks it.
    fn authorization(&self, service: &Authority) -> Result<String, Error> {
        let claims = serde_json::json!({
            "aud": format!("https://{service}"),
            "exp": dormouse_base::now() / 1000 + SIGNATURE_SECONDS,
            "sub": self.contact,
        });
        let header = BASE64.encode(r#"{"typ":"JWT","alg":"ES256"}"#);
        let signed = format!("{header}.{}", BASE64.encode(claims.to_string()));

        let signature = self
            .key
            .sign(&rand::SystemRandom::new(), signed.as_bytes())
            .map_err(|_| Error::Sign)?;
        let signature = BASE64.encode(signature);
        let public_key = self.public_key();
        Ok(format!("vapid t={signed}.{signature}, k={public_key}"))
    }
}

/// Encrypts a message as one record. Returns `None` if the subscription's keys are not valid.
fn encrypt(to: &Subscription, message: &[u8]) -> Option<Vec<u8>> {
    let their_key = decode_key(&to.p256dh, PUBLIC_KEY_LENGTH.into())?;
    let auth_secret = decode_key(&to.auth, AUTH_SECRET_LENGTH)?;

    let private_key = agreement::PrivateKey::generate(&agreement::ECDH_P256).ok()?;
    let our_key = private_key.compute_public_key().ok()?;
    let peer = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, &their_key);
    let info: [&[u8]; 3] = [b"WebPush: info\0", &their_key, our_key.as_ref()];
    let mix_in_auth = |shared: &[u8]| derive::<32>(&auth_secret, shared, &info).ok_or(());
    let secret = agreement::agree(&private_key, peer, (), mix_in_auth).ok()?;

    let salt = dormouse_base::random::<16>();
    let key = derive::<16>(&salt, &secret, &[b"Content-Encoding: aes128gcm\0"])?;
    let nonce = derive::<12>(&salt, &secret, &[b"Content-Encoding: nonce\0"])?;
    let nonce = aead::Nonce::assume_unique_for_key(nonce);
    let cipher = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_128_GCM, &key).ok()?);

    let mut record = message.to_vec();
    record.push(LAST_RECORD);
    cipher
        .seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut record)
        .ok()?;

    let mut body = salt.to_vec();
    body.extend(RECORD_SIZE.to_be_bytes());
    body.push(PUBLIC_KEY_LENGTH);
    body.extend_from_slice(our_key.as_ref());
    body.extend(record);
    Some(body)
}

/// Decodes base64url, padded or not, that must come to `length` bytes.
fn decode_key(text: &str, length: usize) -> Option<Vec<u8>> {
    let key = BASE64.decode(text.trim_end_matches('=')).ok()?;
    (key.len() == length).then_some(key)
}

/// Derives `N` bytes with HKDF-SHA-256.
fn derive<const N: usize>(salt: &[u8], secret: &[u8], info: &[&[u8]]) -> Option<[u8; N]> {
    let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(secret);
    let expanded = extracted.expand(info, KeyLength(N)).ok()?;
    let mut key = [0; N];
    expanded.fill(&mut key).ok()?;
    Some(key)
}

struct KeyLength(usize);

impl hkdf::KeyType for KeyLength {
    fn len(&self) -> usize {
        self.0
    }
}
