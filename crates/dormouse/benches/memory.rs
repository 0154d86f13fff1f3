//! Times searching a memory beside `rg`, and saving one note from a guest at two sizes of memory.
//! Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use self::support::Host;

const ROUNDS: usize = 11;
const SMALL_MEMORY_NOTES: usize = 5_000;
const LARGE_MEMORY_NOTES: usize = 50_000;
const NOTES_PER_FOLDER: usize = 500;
const WORDS_PER_NOTE: usize = 150;
/// The rank of the rarest word.
const VOCABULARY: u16 = 30_000;

/// Each kind of query, with the rank of the word that it looks for.
const QUERIES: [(&str, usize); 3] = [
    ("a rare word", 9000),
    ("a middling word", 400),
    ("a word in most notes", 5),
];
/// Each way of saving, with its shell command.
const SAVES: [(&str, &str); 2] = [
    ("`git save`", "git save Change $note"),
    ("`git commit -a`", "git commit -qam Change"),
];

fn main() {
    let small = host_with_notes(SMALL_MEMORY_NOTES);
    let large = host_with_notes(LARGE_MEMORY_NOTES);
    println!("| What | Median | Baseline | Median | Ratio |\n|---|--:|---|--:|--:|");

    for (query, rank) in QUERIES {
        let word = word_of_rank(rank);
        let search = large.command(&["memory", "search", &word]);
        let mut rg = large.program("rg");
        rg.args(["-il", &word, "notes"]);
        compare(&format!("Search for {query}"), search, "`rg -il`", rg);
    }

    for (way, save) in SAVES {
        let script = format!(
            "set -e; cd /memory; note=knowledge/3/n1500.md; echo more >>$note; {save}; \
             git rev-parse HEAD"
        );
        let arguments = ["exec", "box", "--", "sh", "-c", &script];
        compare(
            &format!("Saving one note by {way}"),
            large.command(&arguments),
            "At 5,000 notes",
            small.command(&arguments),
        );
        assert_saved(&large);
        assert_saved(&small);
    }
}

/// Checks that the server has the guest's last commit.
fn assert_saved(host: &Host) {
    let server_head = &host.json(&["memory", "status"])["head"];
    let guest_head = host.sh("git -C /memory rev-parse HEAD");
    assert_eq!(*server_head, guest_head);
}

/// Times two commands in alternation, and prints their row of the table.
fn compare(name: &str, mut ours: Command, baseline_name: &str, mut baseline: Command) {
    // The first run of each only warms the caches.
    time_command(&mut ours);
    time_command(&mut baseline);

    let mut our_times = Vec::new();
    let mut baseline_times = Vec::new();
    for _ in 0..ROUNDS {
        our_times.push(time_command(&mut ours));
        baseline_times.push(time_command(&mut baseline));
    }

    let ours = median(our_times);
    let baseline = median(baseline_times);
    let ratio = ours.div_duration_f64(baseline);
    println!("| {name} | {ours:.1?} | {baseline_name} | {baseline:.1?} | {ratio:.2} |");
}

fn time_command(command: &mut Command) -> Duration {
    let started = Instant::now();
    let output = command.output().unwrap();
    let time = started.elapsed();
    let has_worked = output.status.success() && !output.stdout.is_empty();
    assert!(has_worked, "{command:?}: {output:?}");
    time
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Starts a server whose memory has this many notes, with a sandbox `box` that has the memory.
fn host_with_notes(count: usize) -> Host {
    let host = Host::start("");
    let mut words = RandomWords::new();
    for number in 0..count {
        write_note(&host, number, &words.text(WORDS_PER_NOTE));
    }

    host.run(&["memory", "import", "notes"]).ok();
    host.run(&["memory", "reindex"]).ok();
    host.run(&["memory", "mirror"]).ok();
    let create = ["create", "box", "--memory", "--idle", "1h"];
    host.run(&create).ok();
    host.sh("cd /memory; git status -s; sync");
    host
}

fn write_note(host: &Host, number: usize, text: &str) {
    let folder = format!("notes/knowledge/{}", number / NOTES_PER_FOLDER);
    let folder = host.folder.join(folder);
    std::fs::create_dir_all(&folder).unwrap();

    let linked = number / 2;
    let note = format!("---\nid: n{number}\ntype: fact\naliases: []\n---\n{text} [[n{linked}]]\n");
    std::fs::write(folder.join(format!("n{number}.md")), note).unwrap();
}

/// A made-up word of seven letters, which is the same in every run.
fn word_of_rank(rank: usize) -> String {
    let hash = blake3::hash(&rank.to_le_bytes());
    let to_letter = |byte: &u8| char::from(b'a' + byte % 26);
    hash.as_bytes()[..7].iter().map(to_letter).collect()
}

/// Draws words by Zipf's law, in the same order in every run.
struct RandomWords {
    by_rank: Vec<String>,
    random: blake3::OutputReader,
}

impl RandomWords {
    fn new() -> Self {
        Self {
            by_rank: (0..=usize::from(VOCABULARY)).map(word_of_rank).collect(),
            random: blake3::Hasher::new().finalize_xof(),
        }
    }

    fn text(&mut self, word_count: usize) -> String {
        let mut words = Vec::new();
        for _ in 0..word_count {
            let mut bytes = [0; 4];
            self.random.fill(&mut bytes);
            let uniform = f64::from(u32::from_le_bytes(bytes)) / f64::from(u32::MAX);
            #[expect(clippy::cast_possible_truncation, reason = "it is at most VOCABULARY")]
            let rank = f64::from(VOCABULARY).powf(uniform) as usize;
            words.push(self.by_rank[rank].as_str());
        }
        words.join(" ")
    }
}
