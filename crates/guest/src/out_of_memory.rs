//! Kills the process that has eaten the workload's RAM, and tells the host of each such kill.
//!
//! The kernel kills only when it can free nothing at all. Before that the workload can stand still
//! for many minutes, in one of two ways: the pages of its programs are dropped and read again
//! without end, or a single page fault goes on reclaiming the pages that it has just allocated. So
//! a thread here looks once a second, and kills the largest process when next to no RAM is left for
//! files and the workload is stalled in either way.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use dormouse_link::Stream;
use dormouse_link::message::{self, Kill, Reply};
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;
use tokio::sync::broadcast;

use crate::mounts::CGROUPS;
use crate::{jobs, platform};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// The workload must be stalled in this many samples in a row.
const STALLED_SAMPLES: u32 = 3;
/// RAM is full only when this percentage of the limit is taken.
const FULL_PERCENT: u64 = 80;
/// RAM is full only when the page cache has no more than this percentage of the limit.
const CACHE_PERCENT: u64 = 2;
/// A cache of this size counts as next to nothing, however low the limit is.
const SMALL_CACHE: u64 = 16 << 20;
/// A program that only reads a large file again and again keeps its own code in RAM, and has fewer
/// faults than this.
const FAULTS_PER_SECOND: f64 = 10.0;
/// The share of its time that a stalled workload spends on reclaiming.
const RECLAIMING_SHARE: f64 = 0.75;

static KILLS: LazyLock<broadcast::Sender<Kill>> = LazyLock::new(|| broadcast::Sender::new(16));

/// Sends each kill to the host, until the host has gone.
pub async fn report_kills(mut stream: Stream) -> io::Result<()> {
    let mut kills = KILLS.subscribe();
    loop {
        let kill = tokio::select! {
            kill = kills.recv() => kill,
            // The host sends nothing, so this returns only when the stream ends.
            closed = stream.read_u8() => {
                closed?;
                return Ok(());
            }
        };
        // Kills that come faster than the host reads them are dropped.
        if let Ok(kill) = kill {
            message::send(&mut stream, &Reply::Ok(kill)).await?;
        }
    }
}

/// Starts the thread that watches the workload's RAM.
pub fn start_watching() -> io::Result<()> {
    let folder = if platform::is_container() {
        CGROUPS
    } else {
        jobs::SEALED
    };
    std::thread::Builder::new().spawn(move || watch(&Cgroup { folder }))?;
    Ok(())
}

fn watch(cgroup: &Cgroup) {
    let mut kernel_kills = 0;
    let mut stall = Stall::default();
    loop {
        std::thread::sleep(SAMPLE_INTERVAL);
        let count = cgroup.kernel_kills().unwrap_or_default();
        if count > kernel_kills {
            kernel_kills = count;
            stall = Stall::default();
            let _ = KILLS.send(Kill { name: None }); // No server may be listening.
        }

        if !stall.has_lasted(cgroup.paging_while_full()) {
            continue;
        }
        let Some(pid) = largest_process() else {
            continue;
        };
        // If the process that took the RAM has just ended, or the kernel has killed it, the largest
        // process is an innocent one.
        if cgroup.kernel_kills() == Some(kernel_kills) && cgroup.paging_while_full().is_some() {
            kill(pid);
        }
    }
}

/// The workload's counts of paging at some moment.
#[derive(Clone, Copy)]
struct Paging {
    at: Instant,
    /// The bytes of files that are in RAM.
    cache: u64,
    /// All the bytes that have been read again after being dropped.
    reread: u64,
    major_faults: u64,
    /// All the time that the workload has spent on reclaiming, if the kernel measures that. Reads
    /// of a squashfs are not in it.
    reclaiming: Duration,
}

impl Paging {
    fn shows_stall_since(&self, before: &Self) -> bool {
        let span = self.at - before.at;
        let per_second =
            |now: u64, before: u64| now.saturating_sub(before) as f64 / span.as_secs_f64();
        let rereads_its_cache = per_second(self.reread, before.reread) >= self.cache as f64;
        let faults_often = per_second(self.major_faults, before.major_faults) >= FAULTS_PER_SECOND;
        let mostly_reclaims =
            self.reclaiming.saturating_sub(before.reclaiming) >= span.mul_f64(RECLAIMING_SHARE);
        (rereads_its_cache && faults_often) || mostly_reclaims
    }
}

#[derive(Default)]
struct Stall {
    last: Option<Paging>,
    stalled_samples: u32,
}

impl Stall {
    /// Takes a sample, which is `None` unless RAM is full, and says whether the stall has lasted
    /// long enough for a kill. After saying so it starts afresh.
    fn has_lasted(&mut self, paging: Option<Paging>) -> bool {
        let is_stalled = match (self.last, paging) {
            (Some(last), Some(now)) => now.shows_stall_since(&last),
            _ => false,
        };
        self.last = paging;
        self.stalled_samples = if is_stalled {
            self.stalled_samples + 1
        } else {
            0
        };
        if self.stalled_samples < STALLED_SAMPLES {
            return false;
        }
        *self = Self::default();
        true
    }
}

/// The cgroup that has the workload's limit.
struct Cgroup {
    folder: &'static str,
}

impl Cgroup {
    /// A container's limits may be in version 1 of cgroups, whose files have other names.
    fn read(&self, v2_name: &str, v1_name: &str) -> Option<String> {
        let folder = self.folder;
        fs::read_to_string(format!("{folder}/{v2_name}"))
            .or_else(|_| fs::read_to_string(format!("{folder}/memory/{v1_name}")))
            .ok()
    }

    fn read_number(&self, v2_name: &str, v1_name: &str) -> Option<u64> {
        self.read(v2_name, v1_name)?.trim().parse().ok()
    }

    /// How many processes the kernel has killed for want of RAM.
    fn kernel_kills(&self) -> Option<u64> {
        let events = self.read("memory.events", "memory.oom_control")?;
        field(&events, "oom_kill ")
    }

    /// The counts of paging, or `None` unless RAM is full.
    fn paging_while_full(&self) -> Option<Paging> {
        let limit = self.read_number("memory.max", "memory.limit_in_bytes")?;
        let used = self.read_number("memory.current", "memory.usage_in_bytes")?;
        if used < limit / 100 * FULL_PERCENT {
            return None;
        }

        let counts = self.read("memory.stat", "memory.stat")?;
        let cache = field(&counts, "active_file ")? + field(&counts, "inactive_file ")?;
        if cache > SMALL_CACHE.max(limit / 100 * CACHE_PERCENT) {
            return None;
        }
        Some(Paging {
            at: Instant::now(),
            cache,
            reread: field(&counts, "workingset_refault_file ")? * rustix::param::page_size() as u64,
            major_faults: field(&counts, "pgmajfault ")?,
            reclaiming: self.time_reclaiming().unwrap_or_default(),
        })
    }

    fn time_reclaiming(&self) -> Option<Duration> {
        let pressure = fs::read_to_string(format!("{}/memory.pressure", self.folder)).ok()?;
        // The first line is about the time for which at least one process has waited.
        let (_, micros) = pressure.lines().next()?.split_once("total=")?;
        Some(Duration::from_micros(micros.parse().ok()?))
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.parse().ok())
}

/// The process that the kernel would choose to kill.
fn largest_process() -> Option<Pid> {
    let mut largest = None;
    let mut highest_rank = (0, 0);
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        if let Some(pid) = pid_of(&entry)
            && let Some(rank) = rank_of(&entry.path())
            && rank > highest_rank
        {
            highest_rank = rank;
            largest = Some(pid);
        }
    }
    largest
}

fn pid_of(entry: &fs::DirEntry) -> Option<Pid> {
    let number = entry.file_name().to_str()?.parse().ok()?;
    Pid::from_raw(number)
}

/// The kernel's score for a process, and its resident pages. The score is coarse, so the pages
/// settle a tie. `None` for init, the stub and the kernel's own threads, which score 0.
fn rank_of(process: &Path) -> Option<(u64, u64)> {
    let score = nth_number(&process.join("oom_score"), 0)?;
    if score == 0 {
        return None;
    }
    let resident_pages = nth_number(&process.join("statm"), 1)?;
    Some((score, resident_pages))
}

fn nth_number(file: &Path, index: usize) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.split_whitespace().nth(index)?.parse().ok()
}

fn kill(pid: Pid) {
    let comm = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let name = comm.trim().to_owned();
    let _ = explain_on_stderr(pid); // Its stderr may be closed or full.
    if rustix::process::kill_process(pid, Signal::KILL).is_ok() {
        eprintln!("out of memory: killed {name}");
        let _ = KILLS.send(Kill { name: Some(name) }); // No server may be listening.
    }
}

/// Says why on the process's own stderr, so that an agent that has started it learns the cause.
fn explain_on_stderr(pid: Pid) -> io::Result<()> {
    let stderr = format!("/proc/{pid}/fd/2");
    if !fs::metadata(&stderr)?.file_type().is_fifo() {
        return Ok(());
    }
    let mut stderr = File::options()
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(stderr)?;
    stderr.write_all(b"Killed: the sandbox is out of memory\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the workload has done in one second while RAM was full.
    #[derive(Clone, Copy, Default)]
    struct Second {
        reread_mib: u64,
        major_faults: u64,
        reclaiming_ms: u64,
    }

    const THRASHING: Option<Second> = Some(Second {
        reread_mib: 100,
        major_faults: 900,
        reclaiming_ms: 250,
    });
    const STUCK: Option<Second> = Some(Second {
        reread_mib: 0,
        major_faults: 0,
        reclaiming_ms: 1000,
    });

    fn verdicts(seconds: &[Option<Second>]) -> Vec<bool> {
        let mut stall = Stall::default();
        let at = Instant::now();
        let mut paging = Paging {
            at,
            cache: 8 << 20,
            reread: 0,
            major_faults: 0,
            reclaiming: Duration::ZERO,
        };
        let mut verdicts = Vec::new();
        for second in seconds {
            let Second {
                reread_mib,
                major_faults,
                reclaiming_ms,
            } = second.unwrap_or_default();
            paging.at += Duration::from_secs(1);
            paging.reread += reread_mib << 20;
            paging.major_faults += major_faults;
            paging.reclaiming += Duration::from_millis(reclaiming_ms);
            verdicts.push(stall.has_lasted(second.map(|_| paging)));
        }
        verdicts
    }

    #[test]
    fn a_stall_of_three_seconds_kills_once() {
        assert_eq!(
            verdicts(&[THRASHING; 6]),
            [false, false, false, true, false, false]
        );
        assert_eq!(
            verdicts(&[STUCK; 6]),
            [false, false, false, true, false, false]
        );
    }

    #[test]
    fn a_full_workload_that_makes_progress_is_left_alone() {
        let reading_a_large_file = Some(Second {
            reread_mib: 500,
            major_faults: 0,
            reclaiming_ms: 300,
        });
        let starting_programs = Some(Second {
            reread_mib: 2,
            major_faults: 100,
            reclaiming_ms: 10,
        });
        assert!(!verdicts(&[reading_a_large_file; 20]).contains(&true));
        assert!(!verdicts(&[starting_programs; 20]).contains(&true));
    }

    #[test]
    fn a_stall_that_keeps_ending_is_left_alone() {
        let seconds = [THRASHING, THRASHING, THRASHING, None].repeat(5);
        assert!(!verdicts(&seconds).contains(&true));
    }
}
