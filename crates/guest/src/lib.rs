//! PID 1 of every sandbox: one static program that boots the machine, keeps the workload in namespaces of its own,
//! and does what the host asks over the link. Under the name `tools` it is that command, and on the host it serves a
//! container's disk.
//!
//! It knows nothing of secrets, chats or the HTTP API, and holds nothing that the workload may not have.

mod account;
mod boot;
mod bulk;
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
mod net;
mod out_of_memory;
mod process;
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

use anyhow::Context;
use dormouse_link::Link;

pub fn main() {
    if std::env::args_os()
        .next()
        .is_some_and(|name| std::path::Path::new(&name).ends_with(tools::NAME))
    {
        std::process::exit(tools::main());
    }
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == modules::HELPER)
    {
        std::process::exit(modules::ask().is_err().into());
    }
    if std::env::args_os()
        .nth(1)
        .is_some_and(|role| role == stub::ROLE)
    {
        stub::main();
    }
    if std::env::args_os()
        .nth(1)
        .is_some_and(|role| role == dormouse_link::container::DISK_SERVER_ROLE)
    {
        if let Err(error) = disk_server::main() {
            eprintln!("cannot serve the container's disk: {error}");
            std::process::exit(1);
        }
        return;
    }
    if rustix::process::getpid() != rustix::process::Pid::INIT {
        eprintln!("this program is the init of a dormouse sandbox, and runs only as PID 1");
        std::process::exit(2);
    }
    let Err(error) = run();
    // The kernel panics when PID 1 exits, and the host shows the last lines of the console.
    eprintln!("init: {error:#}");
    std::process::exit(1);
}

fn run() -> anyhow::Result<std::convert::Infallible> {
    let on_vsock = match container::is_one() {
        true => container::prepare()
            .map(|()| false)
            .context("cannot prepare the container")?,
        false => boot::prepare()?,
    };
    bulk::keep_heap();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let link = Link::guest();
            if !container::is_one() {
                modules::offer().context("cannot offer modules")?;
            }
            net::start(&link).context("cannot set up the network")?;
            out_of_memory::watch().context("cannot watch the workload's RAM")?;
            tokio::spawn(serve::serve(link.clone()));
            if container::is_one() {
                return sockets::carry_on_unix(&link)
                    .await
                    .context("cannot listen for the link");
            }
            if on_vsock {
                return sockets::carry_on_vsock(&link)
                    .await
                    .context("cannot listen on vsock");
            }
            let mut port = serial_port::Port::open()
                .await
                .context("cannot open the link's port")?;
            loop {
                eprintln!("init: {}", link.run(&mut port).await);
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        })
}
