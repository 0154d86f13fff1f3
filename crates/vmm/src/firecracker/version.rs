//! The releases of Firecracker that must not be used, and why.

/// The release that dormouse fetches, and that its tests have been run on.
pub const RECOMMENDED: &str = "1.15.1";

/// Why a release that has been asked for by its number is refused.
#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    #[error("that is no release; write it as `{}`", RECOMMENDED)]
    Malformed,
    #[error("Firecracker {version} {fault}; use release {}", RECOMMENDED)]
    Faulty {
        version: String,
        fault: &'static str,
    },
}

/// What is wrong with the release that prints `banner` for `--version`, if anything is known to be.
pub fn fault(banner: &str) -> Option<&'static str> {
    match parse_banner(banner) {
        Some(version) => known_fault(version),
        None => Some("does not say its version"),
    }
}

pub fn check_release(version: &str) -> Result<(), ReleaseError> {
    let numbers = parse(version).ok_or(ReleaseError::Malformed)?;
    if let Some(fault) = known_fault(numbers) {
        let version = version.to_owned();
        return Err(ReleaseError::Faulty { version, fault });
    }
    Ok(())
}

fn known_fault(version: [u32; 3]) -> Option<&'static str> {
    // The numbers are those of Firecracker's issues and pull requests.
    match version {
        // 5705.
        _ if version < [1, 14, 2] => Some("corrupts the saved RAM of guests that have over 3 GiB"),
        // 5809.
        [1, 14, 2 | 3] | [1, 15, 0] => Some("makes a guest's clock jump at every wake"),
        // 5969 and 6100.
        [1, 16, 0 | 1] => Some("can lose the link to a guest after a snapshot"),
        _ => None,
    }
}

fn parse_banner(banner: &str) -> Option<[u32; 3]> {
    let version = banner.trim().strip_prefix("Firecracker v")?;
    // A build from source may add `-dev` or `-dirty`.
    parse(version.split('-').next()?)
}

fn parse(version: &str) -> Option<[u32; 3]> {
    let numbers: Vec<u32> = version
        .split('.')
        .map(|number| number.parse().ok())
        .collect::<Option<_>>()?;
    numbers.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_sound(version: &str) -> bool {
        fault(&format!("Firecracker v{version}")).is_none()
    }

    #[test]
    fn sound_releases_are_accepted() {
        for sound in [
            RECOMMENDED,
            "1.14.4",
            "1.14.10",
            "1.15.1-dirty",
            "1.16.2",
            "1.17.0-dev",
            "2.0.0",
        ] {
            assert!(is_sound(sound), "{sound}");
        }
    }

    #[test]
    fn faulty_releases_are_refused() {
        for faulty in [
            "0.25.2",
            "1.9.1",
            "1.13.9",
            "1.14.3",
            "1.15.0",
            "1.15.0-dev",
            "1.16.0",
            "1.16.1",
            "1.15",
            "",
        ] {
            assert!(!is_sound(faulty), "{faulty}");
        }
    }
}
