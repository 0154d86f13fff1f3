//! Inputs whose content does not matter to the tests that use them.

/// A cron pattern that does not fire during a test.
pub const EVERY_LEAP_DAY: &str = "0 0 29 2 *";

/// Returns bytes that do not compress, and are the same on every run.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Returns what `seq LAST` prints.
pub fn numbered_lines(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}
