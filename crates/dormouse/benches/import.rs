//! Importing an image through the CLI, beside `sqfstar` on the same tar in the same run. Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use self::support::{Host, peak_mib};

const ROUNDS: usize = 7;
const COPIES: [usize; 2] = [1, 4];

fn main() {
    println!(
        "| Tar | `sqfstar` | Import | Ratio | With an upload | Ratio | The server's peak | When idle |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for copies in COPIES {
        let host = Host::start("");
        let tar = make_tar(&host, copies);
        host.run(&["down"]).ok();
        host.up();
        let idle = peak_mib(host.server_pid());
        let [mut local, mut uploaded, mut bare] = [const { Vec::new() }; 3];
        let import = |mut client: Command| {
            let took = timed(
                client
                    .args(["template", "build", "imported", "--from"])
                    .arg(&tar),
            );
            host.run(&["template", "rm", "imported"]).ok();
            took
        };
        for _ in 0..ROUNDS {
            local.push(import(host.command(&[])));
            uploaded.push(import(host.remote(&host.key(), &[])));
            let disk = host.folder.join("bare.squashfs");
            let mut sqfstar = Command::new("sqfstar");
            sqfstar
                .args(dormouse_image::SQUASH_OPTIONS)
                .arg(&disk)
                .stdin(File::open(&tar).unwrap());
            bare.push(timed(&mut sqfstar));
            std::fs::remove_file(disk).unwrap();
        }
        let [local, uploaded, bare] =
            [local, uploaded, bare].map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
        println!(
            "| {} MiB | {} ms | {} ms | {:.2} | {} ms | {:.2} | {} MiB | {idle} MiB |",
            tar.metadata().unwrap().len() >> 20,
            bare.as_millis(),
            local.as_millis(),
            local.div_duration_f64(bare),
            uploaded.as_millis(),
            uploaded.div_duration_f64(bare),
            peak_mib(host.server_pid())
        );
    }
}

/// The files of the base template, so many times over. No copy's bytes are another's, or they would be stored once.
fn make_tar(host: &Host, copies: usize) -> std::path::PathBuf {
    let (base, path) = (host.folder.join("base.tar"), host.folder.join("image.tar"));
    let mut export = host.command(&[
        "run", "--", "sudo", "tar", "-C", "/", "-c", "usr", "etc", "var",
    ]);
    assert!(
        export
            .stdout(File::create(&base).unwrap())
            .status()
            .unwrap()
            .success()
    );
    let mut out = tar::Builder::new(std::io::BufWriter::new(File::create(&path).unwrap()));
    for copy in 0..copies {
        for entry in tar::Archive::new(File::open(&base).unwrap())
            .entries()
            .unwrap()
        {
            let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
            let (mut header, name) = (
                entry.header().clone(),
                Path::new(&copy.to_string()).join(entry.path().unwrap()),
            );
            if header.entry_type().is_file() || header.entry_type().is_dir() {
                std::io::Read::read_to_end(&mut entry, &mut bytes).unwrap();
                bytes
                    .iter_mut()
                    .for_each(|byte| *byte ^= u8::try_from(copy).unwrap());
                out.append_data(&mut header, name, &bytes[..]).unwrap();
            }
        }
    }
    out.finish().unwrap();
    support::host::give(&path);
    path
}

/// Neither side waits for the other's writes.
fn timed(command: &mut Command) -> Duration {
    rustix::fs::sync();
    let start = Instant::now();
    let ran = command.output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    start.elapsed()
}
