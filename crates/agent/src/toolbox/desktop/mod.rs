//! The `desktop` namespace: the screen, mouse and keyboard of the caller's own sandbox.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_link::message::{ByteBuf, Output as Printed, Spawn, Status, Stderr};
use dormouse_sandbox::{Lease, Sandbox};
use dormouse_templates::desktop;
use dormouse_tools::Effect::{Read, Write};
use dormouse_tools::{Caller, Failure, File, Input, Namespace, Output, Tool};
use serde_json::{Value, json};

use super::Toolbox;
use super::keyboard::{Stretch, keys, stretches};
use super::visitor::Visitor;

const MAX_OUTPUT: usize = 8 << 20;
const MAX_TEXT: usize = 4000;
const MAX_NOTCHES: u64 = 100;
const TIME_LIMIT_MS: u64 = 300_000;
/// For a program to read what was typed, before its keys may get other meanings.
const SETTLE: Duration = Duration::from_secs(1);

pub struct Desktop(pub Arc<Toolbox>);

impl Desktop {
    fn sandbox(&self, caller: &Caller) -> Option<Arc<Sandbox>> {
        self.0
            .context
            .sandboxes
            .get(caller.sandbox.as_ref()?)
            .ok()
            .filter(|sandbox| sandbox.spec.image.has_service(desktop::NAME))
    }
}

#[async_trait]
impl Namespace for Desktop {
    fn name(&self) -> &'static str {
        desktop::NAME
    }

    fn gives_way(&self) -> bool {
        true
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let at = |action, about| {
            Tool::new(action, Write, about)
                .needs("x", "integer", "Pixels from the left")
                .needs("y", "integer", "Pixels from the top")
        };
        let all = [
            at("click", "Click at a point.")
                .may("button", "left|middle|right", "The default is left")
                .may("double", "boolean", "Twice"),
            at("drag", "Drag from one point to another.")
                .needs("to_x", "integer", "Where to let go")
                .needs("to_y", "integer", "Where to let go"),
            Tool::new("focus", Write, "Bring a window to the front.").needs(
                "window",
                "integer",
                "Its number in `windows`",
            ),
            Tool::new(
                "launch",
                Write,
                "Start a program, such as `xfce4-terminal`, `firefox-esr URL` or `xdg-open FILE`.",
            )
            .needs("command", "string", "For a shell"),
            at("move", "Move the mouse to a point."),
            Tool::new("press", Write, "Press a key.").needs(
                "key",
                "string",
                "Such as Enter, F5 or ctrl+c",
            ),
            Tool::new(
                "screenshot",
                Read,
                "Save a picture of the screen in your sandbox. Other actions take its pixels.",
            )
            .may("attach", "boolean", "Put the file in the chat too"),
            at("scroll", "Turn the wheel at a point.")
                .may("direction", "down|up|left|right", "The default is down")
                .may("notches", "integer", "3 unless you say, and 100 at most"),
            Tool::new("type", Write, "Type into the window that has the focus.")
                .needs("text", "string", "Up to 4,000 letters")
                .may("submit", "boolean", "Press Enter afterwards"),
            Tool::new("windows", Read, "List the windows, with their places."),
        ];
        let lacks = self
            .sandbox(caller)
            .is_none()
            .then_some("it needs a sandbox of the `desktop` template");
        all.map(|tool| tool.lacking(lacks)).into()
    }

    async fn call(
        &self,
        caller: &Caller,
        id: &str,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let lease = self
            .sandbox(caller)
            .ok_or("your sandbox has no desktop")?
            .wake()
            .await?;
        let xdotool = async |words: &str| {
            run(
                &lease,
                &["xdotool"]
                    .into_iter()
                    .chain(words.split(' '))
                    .collect::<Vec<_>>(),
            )
            .await
        };
        match action {
            "screenshot" => {
                return self
                    .screenshot(&lease, caller, id, input.flag("attach"))
                    .await;
            }
            "windows" => {
                return Ok(Output::list(
                    windows(&run(&lease, &["wmctrl", "-lG"]).await?),
                    "No window is open.",
                ));
            }
            "focus" => {
                xdotool(&format!(
                    "windowactivate {}",
                    input.number("window").unwrap_or_default()
                ))
                .await?
            }
            "launch" => {
                let script = r#"setsid sh -c "$1" </dev/null >/dev/null 2>&1 & sleep 1; kill -0 $! 2>/dev/null || wait $!"#;
                run(&lease, &["sh", "-c", script, "sh", input.text("command")]).await?
            }
            "press" => {
                let key = input.text("key");
                press(&lease, &stretches(key)[0], "key", &keys(key)?).await?
            }
            "type" if input.text("text").chars().count() > MAX_TEXT => {
                return Err("that is over 4,000 letters; write a file instead".into());
            }
            "type" => {
                let text = [
                    input.text("text"),
                    if input.flag("submit") { "\n" } else { "" },
                ]
                .concat();
                for stretch in stretches(&text) {
                    press(&lease, &stretch, "type", stretch.text).await?;
                }
                Vec::new()
            }
            _ => {
                xdotool(&gesture(
                    action,
                    input,
                    size(&xdotool("getdisplaygeometry").await?)?,
                )?)
                .await?
            }
        };
        Ok(Output::new("Done.", json!({})))
    }
}

impl Desktop {
    async fn screenshot(
        &self,
        lease: &Lease,
        caller: &Caller,
        id: &str,
        attach: bool,
    ) -> Result<Output, Failure> {
        let png = run(lease, &["scrot", "--pointer", "-"]).await?;
        let side = |at: usize| Some(u32::from_be_bytes(*png.get(at..)?.first_chunk()?));
        let (width, height) = side(16).zip(side(20)).ok_or("the screen gave no picture")?;
        let text = format!("The screen is {width} by {height} pixels.");
        let files = vec![File::new("screen.png", png)];
        if attach {
            Visitor::new(&self.0, caller, id)?
                .notify("From the desktop:", &files)
                .await?;
        }
        Ok(Output {
            files,
            ..Output::new(text, json!({"width": width, "height": height}))
        })
    }
}

async fn press(
    lease: &Lease,
    letters: &Stretch<'_>,
    how: &str,
    what: &str,
) -> Result<Vec<u8>, Failure> {
    let bindings = letters.bindings();
    if !bindings.is_empty() {
        let expressions = bindings.iter().flat_map(|binding| ["-e", binding]);
        run(
            lease,
            &["xmodmap"]
                .into_iter()
                .chain(expressions)
                .collect::<Vec<_>>(),
        )
        .await?;
    }
    let printed = run(lease, &["xdotool", how, "--clearmodifiers", "--", what]).await?;
    if !bindings.is_empty() {
        tokio::time::sleep(SETTLE).await;
    }
    Ok(printed)
}

/// Its stdout, if it succeeds and says nothing of a key that it does not know.
async fn run(lease: &Lease, argv: &[&str]) -> Result<Vec<u8>, Failure> {
    let (id, words) = (
        dormouse_base::new_id('p'),
        argv.iter().map(|&word| ByteBuf::from(word)).collect(),
    );
    let spawn = Spawn {
        id,
        argv: words,
        stderr: Stderr::Tail,
        timeout_ms: Some(TIME_LIMIT_MS),
        ..Spawn::default()
    };
    let (mut output, mut printed) = (lease.spawn_attached(spawn).await?, Vec::new());
    while printed.len() <= MAX_OUTPUT {
        match output.next().await? {
            Printed::Data { bytes, .. } => printed.extend_from_slice(&bytes),
            Printed::Gap(_) => {}
            Printed::End(exit) if exit.stderr_tail.contains("No such key name") => {
                return Err("there is no such key".into());
            }
            Printed::End(exit) if exit.status == Status::Code(0) => return Ok(printed),
            Printed::End(exit) if exit.status == Status::Code(127) => {
                return Err("there is no such program".into());
            }
            Printed::End(exit) => {
                return Err(
                    format!("it ended with {} {}", exit.status, exit.stderr_tail)
                        .trim()
                        .into(),
                );
            }
        }
        output.acknowledge(output.offset).await;
    }
    Err(format!("its answer is over {} MiB", MAX_OUTPUT >> 20).into())
}

fn size(geometry: &[u8]) -> Result<(u64, u64), Failure> {
    let text = String::from_utf8_lossy(geometry);
    let mut sides = text.split_whitespace().map_while(|side| side.parse().ok());
    Ok(sides
        .next()
        .zip(sides.next())
        .ok_or("the screen has no size")?)
}

/// As xdotool's words.
fn gesture(action: &str, input: &Input, (width, height): (u64, u64)) -> Result<String, String> {
    let go = |x, y| match input.number(x).zip(input.number(y)) {
        Some((x, y)) if x < width && y < height => Ok(format!("mousemove {x} {y}")),
        _ => Err(format!(
            "that point is off the screen, which is {width} by {height} pixels"
        )),
    };
    let button = |names: &[&str], given| names.iter().position(|name| *name == input.text(given));
    let then = match action {
        "click" => {
            let times = 1 + u8::from(input.flag("double"));
            format!(
                " click --repeat {times} {}",
                1 + button(&["left", "middle", "right"], "button").unwrap_or(0)
            )
        }
        "scroll" => {
            let times = input.number("notches").unwrap_or(3).clamp(1, MAX_NOTCHES);
            format!(
                " click --repeat {times} --delay 20 {}",
                4 + button(&["up", "down", "left", "right"], "direction").unwrap_or(1)
            )
        }
        // Toolkits begin a drag at the first motion, and need another to follow it.
        "drag" => format!(
            " mousedown 1 sleep 0.2 mousemove_relative 10 10 sleep 0.2 {} sleep 0.2 mouseup 1",
            go("to_x", "to_y")?
        ),
        _ => String::new(),
    };
    Ok(go("x", "y")? + &then)
}

/// From `wmctrl -lG`. Panels and the background are on every workspace, and are left out.
fn windows(listing: &[u8]) -> Vec<Value> {
    let window = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [id, workspace, x, y, width, height, _host, title @ ..] = &words[..] else {
            return None;
        };
        let (id, number) = (
            u32::from_str_radix(id.strip_prefix("0x")?, 16).ok()?,
            |word: &str| word.parse::<i32>().ok(),
        );
        let [x, y, width, height] = [x, y, width, height].map(|word| number(word));
        (*workspace != "-1")
            .then(|| json!({"window": id, "title": title.join(" "), "x": x, "y": y, "width": width, "height": height}))
    };
    String::from_utf8_lossy(listing)
        .lines()
        .filter_map(window)
        .take(200)
        .collect()
}
