//! Time-based one-time codes, by RFC 6238. No I/O.

use std::str::FromStr;

use aws_lc_rs::hmac;
use url::Url;

const DEFAULT_DIGITS: u32 = 6;
const DEFAULT_PERIOD_SECONDS: u64 = 30;
const MIN_KEY_BYTES: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum SeedError {
    #[error("only time-based seeds (TOTP) are known")]
    NotTimeBased,
    #[error("the TOTP seed's algorithm must be SHA1, SHA256 or SHA512")]
    UnknownAlgorithm,
    #[error("a TOTP code has 6 to 9 digits, and lasts 5 to 600 seconds")]
    OutOfRange,
    #[error("the TOTP seed must be base32, or an otpauth:// URL")]
    Malformed,
}

pub struct Totp {
    key: hmac::Key,
    digits: u32,
    /// How long each code lasts, in seconds.
    pub period: u64,
}

/// The query of an `otpauth://` URL. A bare seed has no parameters.
struct Parameters(Option<Url>);

impl Totp {
    /// Parses a seed in base32, or an `otpauth://totp/` URL.
    pub fn parse(seed: &str) -> Result<Self, SeedError> {
        let parameters = Parameters::of(seed)?;
        let algorithm = parameters.algorithm()?;
        let digits = parameters.number("digits", DEFAULT_DIGITS)?;
        let period = parameters.number("period", DEFAULT_PERIOD_SECONDS)?;
        if !(6..=9).contains(&digits) || !(5..=600).contains(&period) {
            return Err(SeedError::OutOfRange);
        }

        let secret = parameters.get("secret");
        let key = decode_base32(secret.as_deref().unwrap_or(seed)).ok_or(SeedError::Malformed)?;
        if key.len() < MIN_KEY_BYTES {
            return Err(SeedError::Malformed);
        }
        Ok(Self {
            key: hmac::Key::new(algorithm, &key),
            digits,
            period,
        })
    }

    /// The code at a time, given in seconds since 1970.
    pub fn code_at(&self, seconds: u64) -> String {
        let counter = seconds / self.period;
        let signature = hmac::sign(&self.key, &counter.to_be_bytes());
        let bytes = signature.as_ref();

        // This is the "dynamic truncation" of RFC 4226.
        let offset = usize::from(bytes[bytes.len() - 1] & 0x0f);
        let mut word = [0; 4];
        word.copy_from_slice(&bytes[offset..offset + 4]);
        let number = u32::from_be_bytes(word) & 0x7fff_ffff;

        let code = number % 10u32.pow(self.digits);
        let width = self.digits as usize;
        format!("{code:0width$}")
    }
}

impl Parameters {
    fn of(seed: &str) -> Result<Self, SeedError> {
        let Ok(url) = Url::parse(seed) else {
            return Ok(Self(None));
        };
        if !url.as_str().to_lowercase().starts_with("otpauth://totp") {
            return Err(SeedError::NotTimeBased);
        }
        Ok(Self(Some(url)))
    }

    fn get(&self, name: &str) -> Option<String> {
        let mut pairs = self.0.as_ref()?.query_pairs();
        let (_, value) = pairs.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.into_owned())
    }

    fn number<T: FromStr>(&self, name: &str, default: T) -> Result<T, SeedError> {
        match self.get(name) {
            Some(text) => text.parse().map_err(|_| SeedError::OutOfRange),
            None => Ok(default),
        }
    }

    fn algorithm(&self) -> Result<hmac::Algorithm, SeedError> {
        let name = self.get("algorithm").map(|name| name.to_uppercase());
        match name.as_deref() {
            None | Some("SHA1") => Ok(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY),
            Some("SHA256") => Ok(hmac::HMAC_SHA256),
            Some("SHA512") => Ok(hmac::HMAC_SHA512),
            Some(_) => Err(SeedError::UnknownAlgorithm),
        }
    }
}

/// Decodes base32 as sites show it: in any case, in groups, and with or without padding.
fn decode_base32(text: &str) -> Option<Vec<u8>> {
    let mut specification = data_encoding::BASE32_NOPAD.specification();
    specification.check_trailing_bits = false;
    specification.ignore = " -=".into();
    let encoding = specification.encoding().ok()?;
    encoding.decode(text.to_uppercase().as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_those_of_the_rfc() {
        let key = b"1234567890".repeat(7);
        for (algorithm, key_bytes, code) in [
            ("SHA1", 20, "07081804"),
            ("sha256", 32, "68084774"),
            ("SHA512", 64, "25091201"),
        ] {
            let secret = data_encoding::BASE32.encode(&key[..key_bytes]);
            let url =
                format!("otpauth://totp/Shop:ada?secret={secret}&algorithm={algorithm}&digits=8");
            assert_eq!(Totp::parse(&url).unwrap().code_at(1_111_111_109), code);
        }
    }

    #[test]
    fn a_bare_seed_may_be_in_groups_of_small_letters() {
        let totp = Totp::parse("gezd gnbv gy3t qojq gezd gnbv gy3t qojq").unwrap();
        assert_eq!(totp.code_at(59), "287082");
    }

    #[test]
    fn other_seeds_are_refused() {
        for seed in [
            "steam://ABCDEFGH",
            "otpauth://hotp/a?secret=GEZDGNBV",
            "otpauth://totp/a",
            "123456",
        ] {
            assert!(Totp::parse(seed).is_err(), "{seed}");
        }
    }
}
