//! Durations, sizes and text as people type and save them.

use std::time::Duration;

/// `90s`, `5m`, `1h 30m`, `7d`; a bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    // humantime would read `5M` as five months.
    let lower = text.trim().to_lowercase();
    let parsed = lower
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(&lower));
    parsed.map_err(|_| format!("`{text}` is not a duration; write it like `90s`, `5m` or `7d`"))
}

/// `512M`, `2GiB`, `1.5 gb`, as MiB. Units are powers of 1024 however they are spelt. A bare number is refused.
pub fn mebibytes(text: &str) -> Result<u64, String> {
    let parse = || {
        let lower = text.trim().to_lowercase();
        let (number, unit) =
            lower.split_at(lower.find(|letter: char| !letter.is_ascii_digit() && letter != '.')?);
        let scale: u64 = match unit.trim_start() {
            "m" | "mb" | "mi" | "mib" => 1,
            "g" | "gb" | "gi" | "gib" => 1 << 10,
            "t" | "tb" | "ti" | "tib" => 1 << 20,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
        Some(digits.checked_mul(scale)? / 10u64.checked_pow(fraction.len().try_into().ok()?)?)
    };
    parse().ok_or_else(|| format!("`{text}` is not a size; write it like `512M` or `2GiB`"))
}

/// Text as editors save it: with a byte-order mark, in UTF-16, with any line ends, with pasted no-break spaces.
pub fn text(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(unit)
                .collect::<Vec<_>>(),
        )
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{A0}', " ")
}

/// RFC 3339, from milliseconds since 1970.
pub fn timestamp(millis: i64) -> String {
    humantime::format_rfc3339_millis(
        std::time::UNIX_EPOCH + Duration::from_millis(millis.unsigned_abs()),
    )
    .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn reads_what_people_type() {
        for (text, seconds) in [
            ("90s", 90),
            ("5M", 300),
            (" 5 min ", 300),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("2", 2),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for (text, size) in [
            ("512M", 512),
            ("2GiB", 2048),
            ("1.5 gb", 1536),
            ("1T", 1 << 20),
        ] {
            assert_eq!(mebibytes(text), Ok(size), "{text}");
        }
        for text in ["", "soon", "-1s", "1,5G", "1.2.3G"] {
            assert!(
                duration(text).is_err() && mebibytes(text).is_err(),
                "{text}"
            );
        }
        assert!(mebibytes("2048").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_size_is_exact_or_refused(number: u64) {
            prop_assert_eq!(mebibytes(&format!("{number}G")).ok(), number.checked_mul(1024));
        }
    }
}
