//! The commands that run the server, or work on its host.

mod restore;
mod service;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};
use dormouse_api::home::Home;
use dormouse_api::host::ServerStatus;
use dormouse_server::{Ending, Server, Verdict};
use fs_err as fs;

use crate::Exit;
use crate::arguments::{Format, ServerCommand, ServerOptions};
use crate::client::{Client, variable};
use crate::output::{self, line, note};
use crate::running::{announce, settled, wait_until};

/// The size at which a start moves the server's log aside.
const ROTATE_LOG_AT: u64 = 8 << 20;

/// What a server in the background tells whoever started it, as one line of JSON.
type Readiness = Result<ServerStatus, String>;

pub async fn run(command: ServerCommand) -> Exit {
    match command {
        ServerCommand::Up(options) => up(&options).await?,
        ServerCommand::Serve {
            options,
            background,
            any_port,
        } => serve(options, background, any_port).await?,
        ServerCommand::Doctor(format) => return doctor(format),
        ServerCommand::Bench {
            only,
            quick,
            harness,
            format,
        } => {
            bench(
                dormouse_bench::Options {
                    groups: only,
                    quick,
                    harness,
                },
                format,
            )
            .await?
        }
        ServerCommand::Restore { file, check } => restore::restore(&file, check).await?,
    }
    Ok(0)
}

async fn serve(options: ServerOptions, background: bool, any_port: bool) -> anyhow::Result<()> {
    if background {
        let _ = rustix::process::setsid(); // After a reload it has its own session already.
    }
    // An upgrade puts another file at this path.
    let (program, home) = (std::env::current_exe()?, Home::from_env()?);
    service::check_user(&home)?;
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let driver = options.driver.map(|driver| driver.parse()).transpose()?;
    let ServerOptions {
        listen,
        domain,
        https_listen,
        ..
    } = options;
    let server = Server::start(
        home,
        dormouse_server::Options {
            listen,
            driver,
            domain,
            https_listen,
            any_port,
        },
    )
    .await;
    if background {
        let readiness: Readiness = server
            .as_ref()
            .map(Server::status)
            .map_err(|error| format!("{error:#}"));
        // Whoever started us may have gone, and that is no reason to stop.
        let _ = std::io::Write::write_all(
            &mut std::io::stdout(),
            format!("{}\n", serde_json::json!(readiness)).as_bytes(),
        );
    }
    let server = server?;
    announce(&server.status());
    if !background {
        line(server.status().url);
    }
    service::report_ready();
    match server.run().await? {
        Ending::Stopped => Ok(()),
        // With the same pid, its VMMs stay its children, and a service manager sees no change.
        Ending::Reload => Err(Command::new(&program)
            .args(std::env::args_os().skip(1))
            .exec())
        .context("cannot reload"),
    }
}

async fn up(options: &ServerOptions) -> anyhow::Result<()> {
    let home = Home::from_env()?;
    let url = match home.address()? {
        _ if home.is_the_services() => service::start(&home, options)?,
        // Asked for another address, it falls through, and the second server says why it cannot start.
        Some(running)
            if options
                .listen
                .is_none_or(|wanted| running.url.ends_with(&format!(":{}", wanted.port()))) =>
        {
            note(format_args!(
                "a server is already running on {} (pid {})",
                home.root.display(),
                running.pid
            ));
            running.url
        }
        _ => {
            if Home::of_service().is_some() && variable("DORMOUSE_HOME").is_none() {
                note(
                    "note: this server is your own; `sudo dormouse up` starts the package's service, which outlasts a reboot",
                );
            }
            launch(&home, options, false)?.url
        }
    };
    let client = Client::local(home, None)?;
    let status = settled(&client).await?;
    ensure!(
        options.domain.is_none() || status.https.is_some(),
        "it has no HTTPS; stop it with `dormouse down` first"
    );
    announce(&status);
    line(url);
    if let Err(error) = crate::devices::invite(&client).await {
        note(format_args!("note: there is no link to the app: {error:#}"));
    }
    Ok(())
}

fn launch(home: &Home, options: &ServerOptions, any_port: bool) -> anyhow::Result<ServerStatus> {
    let open_log = || {
        fs::create_dir_all(&home.root)?;
        if fs::metadata(home.log_file()).is_ok_and(|log| log.len() > ROTATE_LOG_AT) {
            fs::rename(home.log_file(), home.log_file().with_extension("log.1"))?;
        }
        fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(home.log_file())
    };
    let log = open_log().context("cannot use the home folder (DORMOUSE_HOME)")?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["serve", "--background"])
        .args(any_port.then_some("--any-port"));
    command.args(options.flags());
    command
        .env("DORMOUSE_HOME", &home.root)
        .env("DORMOUSE_CACHE", &home.cache)
        .current_dir("/");
    let mut server = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log.into_parts().0)
        .spawn()?;

    let mut said = String::new();
    BufReader::new(server.stdout.take().context("the server has no stdout")?)
        .read_line(&mut said)?;
    let readiness = serde_json::from_str::<Readiness>(&said);
    let status = readiness.map_err(|_| {
        anyhow!(
            "the server ended as it started; see {}",
            home.log_file().display()
        )
    })?;
    if status.is_err() {
        server.wait()?; // It holds the home's lock until it has gone.
    }
    status.map_err(anyhow::Error::msg)
}

/// A client, of a server that is started if there is none.
pub async fn ensure() -> anyhow::Result<Client> {
    if variable("DORMOUSE_URL").is_none() {
        let home = Home::from_env()?;
        if home.is_the_services() && !home.is_locked()? {
            service::start(&home, &ServerOptions::default())?;
        }
        // Another command may be starting one at the same moment.
        if !home.is_locked()?
            && let Err(error) = launch(&home, &ServerOptions::default(), true).inspect(announce)
            && !home.is_locked()?
        {
            return Err(error);
        }
        wait_until("start", async || {
            Ok(home.address()?.is_some() || !home.is_locked()?)
        })
        .await?;
    }
    Client::find()
}

fn doctor(format: Format) -> Exit {
    let home = Home::from_env()?;
    service::become_its_user(&home)?;
    let checks = dormouse_server::doctor(&home);
    output::list(format, &checks, ["CHECK", "RESULT", "DETAIL"], |check| {
        [
            check.name.into(),
            format!("{:?}", check.verdict).to_lowercase(),
            check.detail.clone(),
        ]
    });
    Ok(checks
        .iter()
        .any(|check| check.verdict == Verdict::Error)
        .into())
}

async fn bench(options: dormouse_bench::Options, format: Format) -> anyhow::Result<()> {
    let report = dormouse_bench::run(&Home::from_env()?, options, |step| {
        note(format_args!("bench: {step}"))
    })
    .await?;
    match format.json {
        true => output::json(&report),
        false => line(report),
    }
    Ok(())
}
