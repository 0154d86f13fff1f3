//! Drives a sandbox's X display by running xdotool, xmodmap, wmctrl and scrot there.
//!
//! What those programs print comes from the guest, so it is bounded and may be anything.

use std::time::Duration;

use dormouse_base::new_id;
use dormouse_link::message::{ByteBuf, Exit, Output, Spawn, Status, Stderr};
use dormouse_sandbox::Lease;
use dormouse_tools::FailureMessage;
use serde::Serialize;

use super::keyboard::{self, Segment};

const MAX_OUTPUT_BYTES: usize = 8 << 20;
const MAX_WINDOWS: usize = 200;
const COMMAND_TIMEOUT_MS: u64 = 300_000;
/// How long a program gets to read what was typed, before the spare keys may get other meanings.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// The status with which a shell reports a program that does not exist.
const NOT_FOUND: Status = Status::Code(127);
/// Starts `$1` in a session of its own, and fails if that has failed within a second.
const LAUNCH_SCRIPT: &str =
    r#"setsid sh -c "$1" </dev/null >/dev/null 2>&1 & sleep 1; kill -0 $! 2>/dev/null || wait $!"#;

/// A position in pixels, from the top left corner of the screen.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: u64,
    pub y: u64,
}

impl Point {
    /// The xdotool command that moves the mouse here.
    fn mousemove(self) -> String {
        format!("mousemove {} {}", self.x, self.y)
    }
}

/// A size in pixels.
#[derive(Clone, Copy)]
pub struct Size {
    pub width: u64,
    pub height: u64,
}

impl Size {
    /// Reads the size of a picture from its PNG header.
    pub fn of_png(png: &[u8]) -> Option<Self> {
        let width: [u8; 4] = png.get(16..20)?.try_into().ok()?;
        let height: [u8; 4] = png.get(20..24)?.try_into().ok()?;
        Some(Self {
            width: u32::from_be_bytes(width).into(),
            height: u32::from_be_bytes(height).into(),
        })
    }

    /// Parses what `xdotool getdisplaygeometry` prints.
    fn parse(geometry: &str) -> Option<Self> {
        let mut words = geometry.split_whitespace();
        let width = words.next()?.parse().ok()?;
        let height = words.next()?.parse().ok()?;
        Some(Self { width, height })
    }
}

/// The mouse's buttons, with X's numbers. To X, a notch of the wheel is a click of a button.
#[derive(Clone, Copy)]
pub enum Button {
    Left = 1,
    Middle = 2,
    Right = 3,
    WheelUp = 4,
    WheelDown = 5,
    WheelLeft = 6,
    WheelRight = 7,
}

/// An open window, as the `windows` action shows it.
#[derive(Serialize)]
pub struct Window {
    #[serde(rename = "window")]
    id: u32,
    title: String,
    x: Option<i32>,
    y: Option<i32>,
    width: Option<i32>,
    height: Option<i32>,
}

impl Window {
    /// Parses a line of `wmctrl -lG`. Returns `None` for a panel or the background.
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [id, workspace, x, y, width, height, _host, title @ ..] = words.as_slice() else {
            return None;
        };
        // Panels and the background are on every workspace.
        if *workspace == "-1" {
            return None;
        }
        Some(Self {
            id: u32::from_str_radix(id.strip_prefix("0x")?, 16).ok()?,
            title: title.join(" "),
            x: x.parse().ok(),
            y: y.parse().ok(),
            width: width.parse().ok(),
            height: height.parse().ok(),
        })
    }
}

/// The display of a sandbox that is awake.
pub struct Display {
    lease: Lease,
}

impl Display {
    pub fn new(lease: Lease) -> Self {
        Self { lease }
    }

    pub async fn size(&self) -> Result<Size, FailureMessage> {
        let printed = self.run(&["xdotool", "getdisplaygeometry"]).await?;
        let geometry = String::from_utf8_lossy(&printed);
        Size::parse(&geometry).ok_or_else(|| "the screen has no size".into())
    }

    /// A PNG of the whole screen, with the mouse's pointer.
    pub async fn screenshot(&self) -> Result<Vec<u8>, FailureMessage> {
        self.run(&["scrot", "--pointer", "-"]).await
    }

    pub async fn windows(&self) -> Result<Vec<Window>, FailureMessage> {
        let printed = self.run(&["wmctrl", "-lG"]).await?;
        let listing = String::from_utf8_lossy(&printed);
        let windows = listing.lines().filter_map(Window::parse);
        Ok(windows.take(MAX_WINDOWS).collect())
    }

    pub async fn focus(&self, window: u64) -> Result<(), FailureMessage> {
        self.xdotool(format!("windowactivate {window}")).await
    }

    /// Starts a shell command, and does not wait for it to end.
    pub async fn launch(&self, command: &str) -> Result<(), FailureMessage> {
        let argv = ["sh", "-c", LAUNCH_SCRIPT, "sh", command];
        self.run(&argv).await?;
        Ok(())
    }

    pub async fn move_mouse(&self, to: Point) -> Result<(), FailureMessage> {
        self.xdotool(to.mousemove()).await
    }

    pub async fn click(&self, at: Point, button: Button, times: u64) -> Result<(), FailureMessage> {
        let go_there = at.mousemove();
        let button = button as u8;
        let commands = format!("{go_there} click --repeat {times} {button}");
        self.xdotool(commands).await
    }

    pub async fn scroll(
        &self,
        at: Point,
        wheel: Button,
        notches: u64,
    ) -> Result<(), FailureMessage> {
        let go_there = at.mousemove();
        let button = wheel as u8;
        let commands = format!("{go_there} click --repeat {notches} --delay 20 {button}");
        self.xdotool(commands).await
    }

    pub async fn drag(&self, from: Point, to: Point) -> Result<(), FailureMessage> {
        // Toolkits begin a drag at the first motion, and need another to follow it.
        let commands = format!(
            "{} mousedown 1 sleep 0.2 mousemove_relative 10 10 sleep 0.2 {} sleep 0.2 mouseup 1",
            from.mousemove(),
            to.mousemove()
        );
        self.xdotool(commands).await
    }

    /// Presses a key or a combination, written as people write them.
    pub async fn press(&self, combination: &str) -> Result<(), FailureMessage> {
        let keys = keyboard::parse_combination(combination)?;
        let segments = keyboard::segments(combination);
        self.send_keys(&segments[0], "key", &keys).await
    }

    pub async fn type_text(&self, text: &str) -> Result<(), FailureMessage> {
        for segment in keyboard::segments(text) {
            self.send_keys(&segment, "type", segment.text).await?;
        }
        Ok(())
    }

    /// Gives keys to the segment's rare letters, and runs xdotool's `key` or `type` command.
    async fn send_keys(
        &self,
        segment: &Segment<'_>,
        command: &str,
        argument: &str,
    ) -> Result<(), FailureMessage> {
        let bindings = segment.bindings();
        if !bindings.is_empty() {
            let mut xmodmap = vec!["xmodmap"];
            for binding in &bindings {
                xmodmap.extend(["-e", binding.as_str()]);
            }
            self.run(&xmodmap).await?;
        }

        let xdotool = ["xdotool", command, "--clearmodifiers", "--", argument];
        self.run(&xdotool).await?;
        if !bindings.is_empty() {
            tokio::time::sleep(SETTLE_TIME).await;
        }
        Ok(())
    }

    /// Runs a chain of xdotool's commands, in which no word has a space.
    async fn xdotool(&self, commands: String) -> Result<(), FailureMessage> {
        let mut argv = vec!["xdotool"];
        argv.extend(commands.split(' '));
        self.run(&argv).await?;
        Ok(())
    }

    /// Runs a program that must succeed, and returns its standard output.
    async fn run(&self, argv: &[&str]) -> Result<Vec<u8>, FailureMessage> {
        let spawn = Spawn {
            id: new_id('p'),
            argv: argv.iter().copied().map(ByteBuf::from).collect(),
            stderr: Stderr::Tail,
            timeout_ms: Some(COMMAND_TIMEOUT_MS),
            ..Spawn::default()
        };
        let mut output = self.lease.spawn_attached(spawn).await?;
        let mut printed = Vec::new();
        while printed.len() <= MAX_OUTPUT_BYTES {
            match output.next().await? {
                Output::Data { bytes, .. } => printed.extend_from_slice(&bytes),
                Output::Gap(_) => {}
                Output::End(exit) => {
                    check_exit(&exit)?;
                    return Ok(printed);
                }
            }
            output.acknowledge(output.offset).await;
        }
        Err(format!("its answer is over {} MiB", MAX_OUTPUT_BYTES >> 20).into())
    }
}

fn check_exit(exit: &Exit) -> Result<(), FailureMessage> {
    // xdotool only warns of a key that it does not know, and still succeeds.
    if exit.stderr_tail.contains("No such key name") {
        return Err("there is no such key".into());
    }
    match exit.status {
        Status::Code(0) => Ok(()),
        NOT_FOUND => Err("there is no such program".into()),
        status => {
            let reason = format!("it ended with {status} {}", exit.stderr_tail);
            Err(reason.trim().into())
        }
    }
}
