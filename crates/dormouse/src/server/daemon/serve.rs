//! `serve`: runs the server in this process. Every way of starting the server ends up here.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use clap::Args;
use dormouse_api::home::Home;
use dormouse_api::host::ServerStatus;
use dormouse_server::{Asset, Embedded, Ending, Server};

use super::logging::LogFormat;
use super::options::ServerOptions;
use super::readiness::Readiness;
use super::{logging, service};
use crate::exit::{self, Exit};
use crate::output::line;
use crate::server::status::announce;

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    options: ServerOptions,
    /// Leave the terminal, and report readiness on stdout. This is how `up` starts the server.
    #[arg(long, hide = true)]
    background: bool,
    /// Take a free port if no address is set and the default one is in use.
    #[arg(long, hide = true)]
    any_port: bool,
}

pub async fn run(args: ServeArgs) -> Exit {
    let format = args.options.log_format.unwrap_or_default();
    logging::init(format, args.options.log_level.unwrap_or_default());
    match (serve(args, format).await, format) {
        (Ok(()), _) => Ok(exit::SUCCESS),
        (Err(error), LogFormat::Text) => Err(error),
        (Err(error), LogFormat::Json) => {
            tracing::error!(error = format!("{error:#}"), "server failed");
            Ok(exit::FAILURE)
        }
    }
}

async fn serve(args: ServeArgs, format: LogFormat) -> anyhow::Result<()> {
    if args.background {
        // This fails after a reload, when the process has a session of its own already.
        let _ = rustix::process::setsid();
    }
    // The path is read now, because an upgrade puts another file there.
    let program = std::env::current_exe()?;
    let home = Home::from_env()?;
    service::check_user(&home)?;

    let driver = args.options.driver.map(|name| name.parse()).transpose()?;
    let options = dormouse_server::Options {
        listen: args.options.listen,
        driver,
        domain: args.options.domain,
        https_listen: args.options.https_listen,
        any_port: args.any_port,
    };
    let started = Server::start(home, options, embedded()).await;
    if args.background {
        let readiness = match &started {
            Ok(server) => Readiness::Ready(Box::new(server.status())),
            Err(error) => Readiness::Failed(format!("{error:#}")),
        };
        readiness.report();
    }

    let server = started?;
    match format {
        LogFormat::Text => announce(&server.status()),
        LogFormat::Json => log_start(&server.status()),
    }
    if !args.background {
        line(server.status().url);
    }
    service::notify_ready();

    match server.run().await? {
        Ending::Stopped => Ok(()),
        Ending::Reload => {
            // The pid stays the same, so the VMMs stay this process's children, and a service
            // manager sees no change.
            let arguments = std::env::args_os().skip(1);
            let error = Command::new(&program).args(arguments).exec();
            Err(error).context("cannot reload")
        }
    }
}

fn embedded() -> Embedded {
    let app = dormouse_web::ASSETS.iter().map(|asset| Asset {
        path: asset.path,
        gzipped: asset.gzipped,
    });
    Embedded {
        guest_init: dormouse_init::GUEST_INIT,
        app: app.collect(),
    }
}

fn log_start(status: &ServerStatus) {
    tracing::info!(
        version = status.version,
        url = status.url,
        "server is listening"
    );
    for notice in &status.notices {
        tracing::warn!(notice, "notice for the operator");
    }
}
