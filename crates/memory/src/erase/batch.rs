//! Erases in a batch of observations. A sandbox may have written anything into one.

use std::io::{self, BufRead, Read, Write};

use serde_json::{Map, Value};

use super::eraser::{Eraser, is_binary};
use super::survey::Found;

const MAX_LINE: u64 = 64 << 20;
/// How many bytes of lines that are no JSON are searched together.
const MAX_PLAIN_RUN: usize = 8 << 20;
/// The fields that say which event a line is. Forgetting leaves them.
const LABELS: [&str; 6] = ["type", "chat", "agent", "seq", "time", "turn"];

type Event = Map<String, Value>;

/// Copies a batch without what is to be forgotten. If it finds no places, the copy is not to be
/// used.
pub fn erase_in_batch(
    eraser: &Eraser,
    mut input: impl BufRead,
    mut output: impl Write,
) -> io::Result<Found> {
    let mut found = Found::default();
    // Lines that are no JSON gather here, since a text may wrap over them.
    let mut plain_run = Vec::new();
    loop {
        let mut line = Vec::new();
        input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)?;
        if is_binary(&line) {
            return Ok(Found {
                is_left_in_binary: true,
                ..Found::default()
            });
        }

        let is_at_end = line.is_empty();
        let event = serde_json::from_slice::<Event>(&line).ok();
        if is_at_end || event.is_some() || plain_run.len() > MAX_PLAIN_RUN {
            found += eraser.erase_bytes(&mut plain_run);
            output.write_all(&std::mem::take(&mut plain_run))?;
        }
        if is_at_end {
            output.flush()?;
            return Ok(found);
        }

        // An event that names a file which is to go most likely holds its text.
        if eraser.mentions_a_path(&line) {
            found += Found::whole();
            continue;
        }
        let Some(mut event) = event else {
            plain_run.extend(line);
            continue;
        };

        let in_event = erase_in_event(eraser, &mut event);
        if in_event.places == 0 {
            output.write_all(&line)?;
        } else {
            writeln!(output, "{}", Value::Object(event))?;
        }
        found += in_event;
    }
}

fn erase_in_event(eraser: &Eraser, event: &mut Event) -> Found {
    let mut found = Found::default();
    for (name, value) in event {
        if !LABELS.contains(&name.as_str()) {
            found += eraser.erase_json(value);
        }
    }
    found
}
