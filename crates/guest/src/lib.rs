//! PID 1 of every sandbox: one static program that boots the machine, keeps the workload in
//! namespaces of its own, and does what the host asks over the link. Under the name `tools` it is
//! that command, and on the host it serves a container's disk.
//!
//! It knows nothing of secrets, chats or the HTTP API, and holds nothing that the workload may not
//! have.

mod account;
mod boot;
mod boot_id;
mod bulk;
mod config_file;
mod container;
mod disk_server;
mod disk_space;
mod disks;
mod export;
mod fd;
mod files;
mod identity;
mod java;
mod jobs;
mod modules;
mod mounts;
mod net;
mod out_of_memory;
mod platform;
mod process;
mod random;
mod retry_writes;
mod serial_port;
mod serve;
mod sockets;
mod stub;
mod systemd;
mod threads;
mod tools;
mod trial;
mod workload;

use std::convert::Infallible;
use std::path::Path;
use std::process::exit;
use std::time::Duration;

use anyhow::Context;
use dormouse_link::Link;
use dormouse_link::container::DISK_SERVER_ROLE;

use crate::serial_port::SerialPort;

const SERIAL_RETRY_DELAY: Duration = Duration::from_millis(100);

/// What the program has been started as.
enum Role {
    /// The `tools` command, in the workload.
    Tools,
    /// The kernel's `modprobe`.
    Modprobe,
    /// The workload's first process.
    Stub,
    /// The server of a container's disk, on the host.
    DiskServer,
    Init,
}

impl Role {
    fn from_arguments() -> Self {
        let mut arguments = std::env::args_os();
        let program = arguments.next().unwrap_or_default();
        let first_argument = arguments.next().unwrap_or_default();
        if Path::new(&program).ends_with(tools::NAME) {
            Self::Tools
        } else if program == modules::MODPROBE {
            Self::Modprobe
        } else if first_argument == stub::ROLE {
            Self::Stub
        } else if first_argument == DISK_SERVER_ROLE {
            Self::DiskServer
        } else {
            Self::Init
        }
    }
}

/// What carries the link.
#[derive(Clone, Copy)]
enum Transport {
    UnixSocket,
    Vsock,
    SerialPort,
}

pub fn main() {
    match Role::from_arguments() {
        Role::Tools => exit(tools::main()),
        Role::Modprobe => {
            let status = if modules::modprobe().is_ok() { 0 } else { 1 };
            exit(status);
        }
        Role::Stub => stub::main(),
        Role::DiskServer => {
            if let Err(error) = disk_server::main() {
                eprintln!("cannot serve the container's disk: {error}");
                exit(1);
            }
        }
        Role::Init => init(),
    }
}

fn init() -> ! {
    if rustix::process::getpid() != rustix::process::Pid::INIT {
        eprintln!("this program is the init of a dormouse sandbox, and runs only as PID 1");
        exit(2);
    }
    let Err(error) = run();
    // The kernel panics when PID 1 exits, and the host shows the last lines of the console.
    eprintln!("init: {error:#}");
    exit(1);
}

fn run() -> anyhow::Result<Infallible> {
    let transport = prepare_platform()?;
    bulk::tune_allocator();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let link = Link::guest();
        start_services(&link)?;
        carry_link(&link, transport).await
    })
}

fn prepare_platform() -> anyhow::Result<Transport> {
    if platform::is_container() {
        container::prepare().context("cannot prepare the container")?;
        return Ok(Transport::UnixSocket);
    }
    let devices = boot::prepare()?;
    if devices.vsock {
        Ok(Transport::Vsock)
    } else {
        Ok(Transport::SerialPort)
    }
}

fn start_services(link: &Link) -> anyhow::Result<()> {
    if !platform::is_container() {
        modules::serve_requests().context("cannot offer modules")?;
    }
    net::start(link).context("cannot set up the network")?;
    out_of_memory::start_watching().context("cannot watch the workload's RAM")?;
    tokio::spawn(serve::serve(link.clone()));
    Ok(())
}

async fn carry_link(link: &Link, transport: Transport) -> anyhow::Result<Infallible> {
    match transport {
        Transport::UnixSocket => sockets::carry_on_unix(link)
            .await
            .context("cannot listen for the link"),
        Transport::Vsock => sockets::carry_on_vsock(link)
            .await
            .context("cannot listen on vsock"),
        Transport::SerialPort => {
            let mut port = SerialPort::open()
                .await
                .context("cannot open the link's port")?;
            loop {
                let error = link.run(&mut port).await;
                eprintln!("init: {error}");
                tokio::time::sleep(SERIAL_RETRY_DELAY).await;
            }
        }
    }
}
