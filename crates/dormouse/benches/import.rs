//! Times importing an image through the CLI, beside `sqfstar` on the same tar in the same run.
//! Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use self::support::{Host, peak_mib};

const ROUNDS: usize = 7;
/// The size of each image, in copies of the base template's files.
const IMAGE_SIZES: [u8; 2] = [1, 4];

fn main() {
    println!(
        "| Tar | `sqfstar` | Import | Ratio | With an upload | Ratio | The server's peak \
         | When idle |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for copies in IMAGE_SIZES {
        print_row(copies);
    }
}

fn print_row(copies: u8) {
    let host = Host::start("");
    let tar = make_tar(&host, copies);
    // A restart resets the server's peak RAM.
    host.run(&["down"]).ok();
    host.up();
    let idle_mib = peak_mib(host.server_pid());

    let mut local = Vec::new();
    let mut uploaded = Vec::new();
    let mut bare = Vec::new();
    for _ in 0..ROUNDS {
        local.push(time_import(&host, host.command(&[]), &tar));
        uploaded.push(time_import(&host, host.remote(&host.key(), &[]), &tar));
        bare.push(time_sqfstar(&host, &tar));
    }

    let local = median(local);
    let uploaded = median(uploaded);
    let bare = median(bare);
    println!(
        "| {} MiB | {} ms | {} ms | {:.2} | {} ms | {:.2} | {} MiB | {idle_mib} MiB |",
        tar.metadata().unwrap().len() >> 20,
        bare.as_millis(),
        local.as_millis(),
        local.div_duration_f64(bare),
        uploaded.as_millis(),
        uploaded.div_duration_f64(bare),
        peak_mib(host.server_pid())
    );
}

/// Times an import through `client`, which is the CLI with no arguments yet.
fn time_import(host: &Host, mut client: Command, tar: &Path) -> Duration {
    client.args(["template", "build", "imported", "--from"]);
    let time = time_command(client.arg(tar));
    host.run(&["template", "rm", "imported"]).ok();
    time
}

fn time_sqfstar(host: &Host, tar: &Path) -> Duration {
    let disk = host.folder.join("bare.squashfs");
    let mut sqfstar = Command::new("sqfstar");
    sqfstar
        .args(dormouse_image::SQUASH_OPTIONS)
        .arg(&disk)
        .stdin(File::open(tar).unwrap());
    let time = time_command(&mut sqfstar);
    std::fs::remove_file(disk).unwrap();
    time
}

fn time_command(command: &mut Command) -> Duration {
    // Syncing first keeps this command from waiting for the last one's writes.
    rustix::fs::sync();
    let started = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    started.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Makes a tar that holds the files of the base template `copies` times over.
fn make_tar(host: &Host, copies: u8) -> PathBuf {
    let base = host.folder.join("base.tar");
    let status = host
        .command(&["run", "--", "sudo", "tar", "-C", "/", "-c"])
        .args(["usr", "etc", "var"])
        .stdout(File::create(&base).unwrap())
        .status()
        .unwrap();
    assert!(status.success());

    let path = host.folder.join("image.tar");
    let mut image = tar::Builder::new(BufWriter::new(File::create(&path).unwrap()));
    for number in 0..copies {
        append_copy(&mut image, &base, number);
    }
    image.finish().unwrap();
    support::host::chown_to_product_user(&path);
    path
}

/// Appends the files and folders of the tar `base`, under a folder that is named by `number`.
fn append_copy(image: &mut tar::Builder<impl Write>, base: &Path, number: u8) {
    let mut archive = tar::Archive::new(File::open(base).unwrap());
    for entry in archive.entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut header = entry.header().clone();
        if !header.entry_type().is_file() && !header.entry_type().is_dir() {
            continue;
        }
        let name = Path::new(&number.to_string()).join(entry.path().unwrap());

        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        // Each copy gets different bytes, or else squashfs would store them only once.
        for byte in &mut bytes {
            *byte ^= number;
        }
        image.append_data(&mut header, name, &bytes[..]).unwrap();
    }
}
