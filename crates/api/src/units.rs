//! Reads durations and sizes as people type them, and writes timestamps.

use std::time::{Duration, UNIX_EPOCH};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a duration; write it like `90s`, `5m` or `7d`")]
pub struct InvalidDuration(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a size; write it like `512M` or `2GiB`")]
pub struct InvalidSize(String);

/// Parses a duration such as `90s`, `5m`, `1h 30m` or `7d`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, InvalidDuration> {
    // humantime would read `5M` as five months.
    let lower = text.trim().to_lowercase();
    if let Ok(seconds) = lower.parse() {
        return Ok(Duration::from_secs(seconds));
    }
    humantime::parse_duration(&lower).map_err(|_| InvalidDuration(text.to_owned()))
}

/// Parses a size such as `512M`, `2GiB` or `1.5 gb`, and returns it in MiB.
///
/// Units are powers of 1024 however they are spelt. A bare number is refused.
pub fn mebibytes(text: &str) -> Result<u64, InvalidSize> {
    let lower = text.trim().to_lowercase();
    parse_size(&lower).ok_or_else(|| InvalidSize(text.to_owned()))
}

fn parse_size(text: &str) -> Option<u64> {
    let unit_start = text.find(|letter: char| !letter.is_ascii_digit() && letter != '.')?;
    let (number, unit) = text.split_at(unit_start);
    let mib_per_unit: u64 = match unit.trim_start() {
        "m" | "mb" | "mi" | "mib" => 1,
        "g" | "gb" | "gi" | "gib" => 1 << 10,
        "t" | "tb" | "ti" | "tib" => 1 << 20,
        _ => return None,
    };

    // The arithmetic is in integers, so that it is exact: `1.5` is 15 divided by 10.
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let numerator: u64 = format!("{whole}{fraction}").parse().ok()?;
    let decimals = u32::try_from(fraction.len()).ok()?;
    let denominator = 10u64.checked_pow(decimals)?;
    Some(numerator.checked_mul(mib_per_unit)? / denominator)
}

/// Writes a time in milliseconds since 1970 as RFC 3339.
pub fn timestamp(millis: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(millis.unsigned_abs());
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        let cases = [
            ("90s", 90),
            ("5M", 300),
            (" 5 min ", 300),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("2", 2),
        ];
        for (text, seconds) in cases {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let cases = [
            ("512M", 512),
            ("2GiB", 2048),
            ("1.5 gb", 1536),
            ("1T", 1 << 20),
        ];
        for (text, mib) in cases {
            assert_eq!(mebibytes(text), Ok(mib), "{text}");
        }
    }

    #[test]
    fn malformed_values_are_refused() {
        for text in ["", "soon", "-1s", "1,5G", "1.2.3G"] {
            assert!(duration(text).is_err(), "{text}");
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_needs_its_unit() {
        assert!(mebibytes("2048").is_err());
    }

    fn with_fixed_seed() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        }
    }

    proptest! {
        #![proptest_config(with_fixed_seed())]

        #[test]
        fn a_size_is_exact_or_refused(number: u64) {
            prop_assert_eq!(mebibytes(&format!("{number}G")).ok(), number.checked_mul(1024));
        }
    }
}
