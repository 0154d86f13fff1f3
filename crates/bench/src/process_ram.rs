//! Reads how much RAM a process has, from `/proc`. Every figure is in MB.

use std::io;

use anyhow::Context;

/// The process's proportional share (PSS), in which a shared page is split among its users.
pub fn proportional(pid: u32) -> anyhow::Result<f64> {
    read_field(pid, "smaps_rollup", "Pss:")
}

/// The process's resident set (RSS).
pub fn resident(pid: u32) -> anyhow::Result<f64> {
    read_field(pid, "status", "VmRSS:")
}

/// The largest that the process's resident set has been since [`reset_peak`].
pub fn peak(pid: u32) -> anyhow::Result<f64> {
    read_field(pid, "status", "VmHWM:")
}

pub fn reset_peak(pid: u32) -> io::Result<()> {
    fs_err::write(format!("/proc/{pid}/clear_refs"), "5")
}

fn read_field(pid: u32, file: &str, field: &str) -> anyhow::Result<f64> {
    let text = fs_err::read_to_string(format!("/proc/{pid}/{file}"))?;
    let kib = parse_field(&text, field).with_context(|| format!("{file} has no {field}"))?;
    Ok(kib * 1024.0 / 1e6)
}

/// The number on a line such as `Pss:   1234 kB`.
fn parse_field(text: &str, field: &str) -> Option<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    let number = value.split_whitespace().next()?;
    number.parse().ok()
}
