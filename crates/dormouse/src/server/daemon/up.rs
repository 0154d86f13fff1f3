//! Starts a server in the background: for `up`, and for the commands that start one on demand.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use dormouse_api::home::{Address, Home};
use dormouse_api::host::ServerStatus;
use fs_err as fs;

use super::options::ServerOptions;
use super::readiness::Readiness;
use super::service;
use crate::client::{Client, env_var};
use crate::output::{line, note, notice};
use crate::server::status;
use crate::users::devices;

/// The size at which a start moves the server's log aside.
const ROTATE_LOG_AT_BYTES: u64 = 8 << 20;

pub async fn run(options: &ServerOptions) -> anyhow::Result<()> {
    let home = Home::from_env()?;
    let url = start_unless_running(&home, options)?;

    let client = Client::local(home, None)?;
    let status = status::fetch_when_settled(&client).await?;
    ensure!(
        options.domain.is_none() || status.https.is_some(),
        "it has no HTTPS; stop it with `dormouse down` first"
    );
    status::announce(&status);
    line(url);

    if let Err(error) = devices::invite(&client).await {
        notice(format_args!("there is no link to the app: {error:#}"));
    }
    Ok(())
}

/// Starts the home's server if that is needed, and returns its URL.
fn start_unless_running(home: &Home, options: &ServerOptions) -> anyhow::Result<String> {
    let running = home.address()?;
    if home.is_service_home() {
        return service::start(home, options);
    }

    // If another port is asked for, a second server is launched, and says why it cannot start.
    if let Some(running) = running
        && is_on_wanted_port(&running, options)
    {
        note(format_args!(
            "a server is already running on {} (pid {})",
            home.root.display(),
            running.pid
        ));
        return Ok(running.url);
    }

    if Home::of_service().is_some() && env_var("DORMOUSE_HOME").is_none() {
        notice(
            "this server is your own; `sudo dormouse up` starts the package's service, which \
             outlasts a reboot",
        );
    }
    Ok(launch(home, &options.to_flags())?.url)
}

fn is_on_wanted_port(running: &Address, options: &ServerOptions) -> bool {
    match options.listen {
        Some(wanted) => running.url.ends_with(&format!(":{}", wanted.port())),
        None => true,
    }
}

/// Starts a local server if none is running, unless `DORMOUSE_URL` names the server to use.
pub async fn ensure_running() -> anyhow::Result<()> {
    if env_var("DORMOUSE_URL").is_some() {
        return Ok(());
    }
    let home = Home::from_env()?;
    if home.is_service_home() && !home.is_locked()? {
        service::start(&home, &ServerOptions::default())?;
    }
    if !home.is_locked()? {
        match launch(&home, &["--any-port".to_owned()]) {
            Ok(status) => status::announce(&status),
            // Another command was starting a server at the same moment, and has won.
            Err(_) if home.is_locked()? => {}
            Err(error) => return Err(error),
        }
    }
    status::wait_until("start", async || {
        Ok(home.address()?.is_some() || !home.is_locked()?)
    })
    .await
}

/// Runs `serve --background` with these flags, and waits until it is ready or has failed.
fn launch(home: &Home, flags: &[String]) -> anyhow::Result<ServerStatus> {
    let log = open_log(home).context("cannot use the home folder (DORMOUSE_HOME)")?;
    let mut server = Command::new(std::env::current_exe()?)
        .args(["serve", "--background"])
        .args(flags)
        .env("DORMOUSE_HOME", &home.root)
        .env("DORMOUSE_CACHE", &home.cache)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()?;

    let stdout = server.stdout.take().context("the server has no stdout")?;
    let mut report = String::new();
    BufReader::new(stdout).read_line(&mut report)?;
    match serde_json::from_str(&report) {
        Ok(Readiness::Ready(status)) => Ok(*status),
        Ok(Readiness::Failed(reason)) => {
            // The server holds the home's lock until it has gone.
            server.wait()?;
            bail!(reason)
        }
        Err(_) => bail!(
            "the server ended as it started; see {}",
            home.log_file().display()
        ),
    }
}

/// Opens the server's log for appending, after moving it aside if it has grown large.
fn open_log(home: &Home) -> io::Result<std::fs::File> {
    let path = home.log_file();
    fs::create_dir_all(&home.root)?;
    if fs::metadata(&path).is_ok_and(|log| log.len() > ROTATE_LOG_AT_BYTES) {
        fs::rename(&path, path.with_extension("log.1"))?;
    }
    let log = fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(path)?;
    Ok(log.into())
}
