//! Searching beside `rg`, and saving one note from a guest, at two sizes of memory. Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use self::support::Host;

const ROUNDS: usize = 11;
const SIZES: [usize; 2] = [5_000, 50_000];
const WORDS: f64 = 30_000.0;
/// The ranks of the words in a query.
const QUERIES: [(&str, usize); 3] = [
    ("a rare word", 9000),
    ("a middling word", 400),
    ("a word in most notes", 5),
];
const SAVES: [(&str, &str); 2] = [
    ("`git save`", "git save Change $note"),
    ("`git commit -a`", "git commit -qam Change"),
];

fn word(rank: usize) -> String {
    blake3::hash(&rank.to_le_bytes()).as_bytes()[..7]
        .iter()
        .map(|byte| char::from(b'a' + byte % 26))
        .collect()
}

/// Notes of 150 words, by Zipf's law, 500 to a folder.
fn filled(notes: usize) -> Host {
    let (host, mut random) = (Host::start(""), blake3::Hasher::new().finalize_xof());
    let words: Vec<_> = (0..=30_000).map(word).collect();
    let mut next = || {
        let mut bytes = [0; 4];
        random.fill(&mut bytes);
        #[expect(clippy::cast_possible_truncation)]
        &*words[WORDS.powf(f64::from(u32::from_le_bytes(bytes)) / f64::from(u32::MAX)) as usize]
    };
    for number in 0..notes {
        let (folder, text) = (
            host.folder
                .join(format!("notes/knowledge/{}", number / 500)),
            [(); 150].map(|()| next()).join(" "),
        );
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(
            folder.join(format!("n{number}.md")),
            format!(
                "---\nid: n{number}\ntype: fact\naliases: []\n---\n{text} [[n{}]]\n",
                number / 2
            ),
        )
        .unwrap();
    }
    host.run(&["memory", "import", "notes"]).ok();
    host.run(&["memory", "reindex"]).ok();
    host.run(&["memory", "mirror"]).ok();
    host.run(&["create", "box", "--memory", "--idle", "1h"])
        .ok();
    host.sh("cd /memory; git status -s; sync");
    host
}

fn compare(what: &str, baseline: &str, mut commands: [Command; 2]) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            let start = Instant::now();
            let ran = command.output().unwrap();
            times.push(start.elapsed());
            assert!(
                ran.status.success() && !ran.stdout.is_empty(),
                "{command:?}: {ran:?}"
            );
        }
    }
    let [ours, other]: [Duration; 2] =
        times.map(|mut times| *times[1..].select_nth_unstable(ROUNDS / 2).1);
    println!(
        "| {what} | {ours:.1?} | {baseline} | {other:.1?} | {:.2} |",
        ours.div_duration_f64(other)
    );
}

fn main() {
    let [small, large] = SIZES.map(filled);
    println!("| What | Median | Baseline | Median | Ratio |\n|---|--:|---|--:|--:|");
    for (what, rank) in QUERIES {
        let mut rg = large.program("rg");
        rg.args(["-il", &word(rank), "notes"]);
        compare(
            &format!("Search for {what}"),
            "`rg -il`",
            [large.command(&["memory", "search", &word(rank)]), rg],
        );
    }
    for (what, script) in SAVES {
        let script = format!(
            "set -e; cd /memory; note=knowledge/3/n1500.md; echo more >>$note; {script}; git rev-parse HEAD"
        );
        compare(
            &format!("Saving one note by {what}"),
            "At 5,000 notes",
            [&large, &small].map(|host| host.command(&["exec", "box", "--", "sh", "-c", &script])),
        );
        for host in [&large, &small] {
            assert_eq!(
                host.json(&["memory", "status"])["head"],
                host.sh("git -C /memory rev-parse HEAD")
            );
        }
    }
}
