//! Time-based one-time codes, by RFC 6238. Pure.

use aws_lc_rs::hmac;
use url::Url;

pub struct Totp {
    key: hmac::Key,
    digits: u32,
    pub period: u64,
}

impl Totp {
    /// `seed` is base32, or an `otpauth://totp/` URL.
    pub fn read(seed: &str) -> Result<Self, String> {
        let url = Url::parse(seed).ok();
        if url
            .as_ref()
            .is_some_and(|url| !url.as_str().to_lowercase().starts_with("otpauth://totp"))
        {
            return Err("only time-based seeds (TOTP) are known".into());
        }
        let given = |name: &str| {
            Some(
                url.as_ref()?
                    .query_pairs()
                    .find(|pair| pair.0.eq_ignore_ascii_case(name))?
                    .1,
            )
        };
        let algorithm = match &*given("algorithm").map_or("SHA1".into(), |name| name.to_uppercase())
        {
            "SHA1" => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            "SHA256" => hmac::HMAC_SHA256,
            "SHA512" => hmac::HMAC_SHA512,
            _ => return Err("the TOTP seed's algorithm must be SHA1, SHA256 or SHA512".into()),
        };
        let digits = given("digits")
            .map_or(Ok(6), |digits| digits.parse())
            .ok()
            .filter(|digits| (6..=9).contains(digits));
        let period = given("period")
            .map_or(Ok(30), |period| period.parse())
            .ok()
            .filter(|period| (5..=600).contains(period));
        let (digits, period) = digits
            .zip(period)
            .ok_or("a TOTP code has 6 to 9 digits, and lasts 5 to 600 seconds")?;
        let mut base32 = data_encoding::BASE32_NOPAD.specification();
        (base32.check_trailing_bits, base32.ignore) = (false, " -=".into());
        let secret = given("secret").unwrap_or(seed.into()).to_uppercase();
        let key = base32
            .encoding()
            .ok()
            .and_then(|base32| base32.decode(secret.as_bytes()).ok());
        let key = key
            .filter(|key| key.len() >= 5)
            .ok_or("the TOTP seed must be base32, or an otpauth:// URL")?;
        Ok(Self {
            key: hmac::Key::new(algorithm, &key),
            digits,
            period,
        })
    }

    pub fn at(&self, seconds: u64) -> String {
        let tag = hmac::sign(&self.key, &(seconds / self.period).to_be_bytes());
        let (tag, width) = (tag.as_ref(), self.digits as usize);
        let start = usize::from(tag[tag.len() - 1] & 15);
        let number = tag[start..start + 4]
            .iter()
            .fold(0, |number, &byte| number << 8 | u32::from(byte));
        format!(
            "{:0width$}",
            (number & 0x7fff_ffff) % 10u32.pow(self.digits)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_those_of_the_rfc() {
        let seed = |length| data_encoding::BASE32.encode(&b"1234567890".repeat(7)[..length]);
        for (algorithm, length, code) in [
            ("SHA1", 20, "07081804"),
            ("sha256", 32, "68084774"),
            ("SHA512", 64, "25091201"),
        ] {
            let url = format!(
                "otpauth://totp/Shop:ada?secret={}&algorithm={algorithm}&digits=8",
                seed(length)
            );
            assert_eq!(Totp::read(&url).unwrap().at(1_111_111_109), code);
        }
        assert_eq!(
            Totp::read("gezd gnbv gy3t qojq gezd gnbv gy3t qojq")
                .unwrap()
                .at(59),
            "287082"
        );
        for wrong in [
            "steam://ABCDEFGH",
            "otpauth://hotp/a?secret=GEZDGNBV",
            "otpauth://totp/a",
            "123456",
        ] {
            assert!(Totp::read(wrong).is_err(), "{wrong}");
        }
    }
}
