//! Runs commands in a sandbox as if they were local: `exec`, `shell`, `attach`, `ps` and `kill`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use dormouse_api::process::{
    Base64, Config, Processes, SIGNALS, Selector, Start, StartExtras, basic_user,
};
use dormouse_api::sandbox::Map;
use dormouse_api::units;
use reqwest::header::AUTHORIZATION;

use super::holds;
use super::process::{self, Process};
use super::session::Session;
use crate::client::{Client, SandboxClient};
use crate::exit::{self, Exit};
use crate::output::{self, Format, line};
use crate::{terminal, values};

// What to run and how. `exec` and `run` share these options.
#[derive(Args, Default)]
pub struct ProcessOptions {
    /// The user to run the command as [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
    /// The working folder [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set an environment variable.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::assignment)]
    env: Vec<(String, String)>,
    /// Give the command a terminal.
    #[arg(long)]
    tty: bool,
    /// The program and its arguments. Put `--` before them.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// How a new process is joined to this program.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    WithInput,
    WithoutInput,
    Detached,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// Print the command's pid and return. The command then sleeps and wakes with the sandbox.
    #[arg(short, long)]
    detach: bool,
    /// Keep the sandbox awake until the detached command ends, for at most this long.
    #[arg(long, requires = "detach", value_name = "DURATION", value_parser = units::duration)]
    hold: Option<Duration>,
    #[command(flatten)]
    process: ProcessOptions,
}

pub async fn exec(client: &Client, args: ExecArgs) -> Exit {
    let sandbox = SandboxClient::find(client, &args.sandbox).await?;
    if args.detach {
        run_detached(&sandbox, args.process, args.hold).await
    } else {
        run_attached(&sandbox, args.process).await
    }
}

/// Runs a command with our input, output and signals, and returns its exit status.
pub async fn run_attached(sandbox: &SandboxClient, options: ProcessOptions) -> Exit {
    let has_tty = options.tty;
    // Forwarding `/dev/null` would cost a connection and a request, only to close the input.
    let mode = if terminal::is_input_null() && !has_tty {
        Mode::WithoutInput
    } else {
        Mode::WithInput
    };
    let process = match start(sandbox, options, mode).await {
        Ok(process) => process,
        Err(error) => return status_of_failed_start(error),
    };

    let session = Session::new(sandbox, &process);
    let _raw_mode = has_tty.then(terminal::raw);
    // Input and signals have tasks of their own, since writing the output blocks this thread.
    if mode == Mode::WithInput {
        tokio::spawn(session.clone().forward_input());
    }
    let signals = tokio::spawn(session.clone().forward_signals(has_tty));
    tokio::select! {
        status = session.follow_output(process.events, 0) => status,
        status = signals => status?,
    }
}

/// Starts a command, prints its pid, and leaves it running.
async fn run_detached(
    sandbox: &SandboxClient,
    options: ProcessOptions,
    hold: Option<Duration>,
) -> Exit {
    let pid = match start(sandbox, options, Mode::Detached).await {
        Ok(process) => process.pid,
        Err(error) => return status_of_failed_start(error),
    };
    line(pid);

    if let Some(duration) = hold {
        holds::add(&sandbox.client, &sandbox.id, duration, Some(pid))
            .await
            .context("the command has started, but has no hold")?;
    }
    Ok(exit::SUCCESS)
}

async fn start(
    sandbox: &SandboxClient,
    options: ProcessOptions,
    mode: Mode,
) -> anyhow::Result<Process> {
    let mut envs = Map::new();
    if options.tty {
        envs.insert("TERM".into(), "xterm-256color".into());
    }
    envs.extend(options.env);
    let words = options.command.into_iter();
    let argv = words.map(|word| Base64(word.into_encoded_bytes()));

    let start = Start {
        process: Config {
            envs,
            cwd: options.cwd,
            ..Config::default()
        },
        pty: options.tty.then(terminal::size),
        stdin: Some(mode == Mode::WithInput),
        tag: None,
        dormouse: StartExtras {
            argv: Some(argv.collect()),
            detached: mode == Mode::Detached,
            acknowledge: true,
        },
    };
    let mut request = process::start_request(sandbox, start)?;
    if let Some(user) = &options.user {
        request = request.header(AUTHORIZATION, basic_user(user));
    }
    process::start(sandbox, request).await
}

/// Reports a missing program as a shell does, with its own exit status. Other errors pass through.
fn status_of_failed_start(error: anyhow::Error) -> Exit {
    if !process::is_not_found(&error) {
        return Err(error);
    }
    output::error(&error);
    Ok(exit::NOT_FOUND)
}

#[derive(Args)]
pub struct ShellArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// The user to log in as [default: the template's user]
    #[arg(short, long)]
    user: Option<String>,
}

pub async fn shell(client: &Client, args: ShellArgs) -> Exit {
    let sandbox = SandboxClient::find(client, &args.sandbox).await?;
    let login_shell = ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" -l"#];
    let options = ProcessOptions {
        user: args.user,
        command: login_shell.map(OsString::from).into(),
        tty: terminal::is_interactive(),
        ..ProcessOptions::default()
    };
    run_attached(&sandbox, options).await
}

#[derive(Args)]
pub struct AttachArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// The command's pid, from `exec --detach` or `ps`.
    pid: u32,
    /// Skip this many bytes of output, counting stdout and stderr together.
    #[arg(long, value_name = "OFFSET", default_value_t = 0)]
    from: u64,
}

pub async fn attach(client: &Client, args: AttachArgs) -> Exit {
    let sandbox = SandboxClient::find(client, &args.sandbox).await?;
    let process = process::connect(&sandbox, Selector::Pid(args.pid), args.from).await?;
    let session = Session::new(&sandbox, &process);
    session.follow_output(process.events, args.from).await
}

#[derive(Args)]
pub struct PsArgs {
    /// The sandbox's id or name.
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

pub async fn list(client: &Client, args: PsArgs) -> anyhow::Result<()> {
    let sandbox = SandboxClient::find(client, &args.sandbox).await?;
    let request = process::rpc(&sandbox, "List").body("{}");
    let Processes { processes } = client.send_and_read(request).await?;
    output::list(args.format, &processes, ["PID", "COMMAND"], |process| {
        let Config { cmd, args, .. } = &process.config;
        [process.pid.to_string(), format!("{cmd} {}", args.join(" "))]
    });
    Ok(())
}

#[derive(Args)]
pub struct KillArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// The command's pid, from `exec --detach` or `ps`.
    pid: u32,
    /// The signal's name or number.
    #[arg(short, long, default_value = "TERM")]
    signal: String,
}

pub async fn kill(client: &Client, args: KillArgs) -> anyhow::Result<()> {
    let sandbox = SandboxClient::find(client, &args.sandbox).await?;
    let name = signal_name(&args.signal)?;
    process::send_signal(&sandbox, Selector::Pid(args.pid), name).await
}

/// The protocol's name for a signal that the user has written like `term`, `SIGTERM` or `15`.
fn signal_name(typed: &str) -> anyhow::Result<&'static str> {
    let wanted = typed.to_uppercase();
    for (name, number) in SIGNALS {
        if name == wanted.trim_start_matches("SIG") || number.to_string() == wanted {
            return Ok(name);
        }
    }
    let names = SIGNALS.map(|(name, _number)| name);
    bail!("`{typed}` is not one of {}", names.join(", "))
}
