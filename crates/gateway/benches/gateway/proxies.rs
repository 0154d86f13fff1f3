//! The two contenders, each in a process of its own.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use dormouse_gateway::audit::Log;
use dormouse_gateway::{
    Authority, EgressConfig, EgressConfigError, EgressGrant, Gateway, Policy, Rule, SandboxEgress,
    Secret, Settings, SystemNetwork, parse_roots,
};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::load::{Target, buffered};
use crate::{HOST, PLACEHOLDER, SECRET};

pub const ORIGIN_CA: &str = "origin-ca.pem";
const GATEWAY_CA: &str = "gateway-ca.pem";

/// Runs the `command` for a free port, and waits until it listens there and has written its `ca`.
async fn start(ca: &Path, command: impl FnOnce(u16) -> Command) -> anyhow::Result<(Target, Child)> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .await?
        .local_addr()?
        .port();
    let mut child = command(port)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    while TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .await
        .is_err()
    {
        ensure!(child.try_wait()?.is_none(), "it has ended");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let target = Target::new(port, &std::fs::read_to_string(ca)?, PLACEHOLDER)?;
    Ok((target, child))
}

pub async fn mitmproxy(folder: &Path, origin: u16) -> anyhow::Result<(Target, Child)> {
    std::fs::write(folder.join("addon.py"), include_str!("addon.py"))?;
    let command = |port| {
        let mut command = Command::new("mitmdump");
        command
            .current_dir(folder)
            .envs([("SECRET", SECRET), ("PLACEHOLDER", PLACEHOLDER)]);
        command.args(["--quiet", "--scripts", "addon.py", "--set", "confdir=."]);
        command.args([
            "--set",
            &format!("ssl_verify_upstream_trusted_ca={ORIGIN_CA}"),
        ]);
        command.args([
            "--mode",
            &format!("reverse:https://{HOST}:{origin}@127.0.0.1:{port}"),
        ]);
        command
    };
    start(&folder.join("mitmproxy-ca-cert.pem"), command)
        .await
        .context("cannot run mitmdump; `make bench-gateway` installs it")
}

pub async fn gateway(folder: &Path, origin: u16, rate: u32) -> anyhow::Result<(Target, Child)> {
    let mut command = Command::new(std::env::current_exe()?);
    start(&folder.join(GATEWAY_CA), |port| {
        command
            .arg("gateway")
            .arg(folder)
            .args([port, origin].map(|port| port.to_string()))
            .arg(rate.to_string());
        command
    })
    .await
}

struct Sandbox {
    config: Arc<EgressConfig>,
    changes: watch::Sender<()>,
}

#[async_trait]
impl EgressGrant for Sandbox {
    fn name(&self) -> &str {
        "bench"
    }

    async fn egress_config(&self) -> Result<Arc<EgressConfig>, EgressConfigError> {
        Ok(self.config.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn report(&self, trouble: String) {
        eprintln!("{trouble}");
    }

    async fn wants(&self, _: Rule) {}

    fn used_once(&self, _: &Rule) {}
}

fn new_gateway(folder: &Path, origin: u16, rate: u32) -> anyhow::Result<Gateway> {
    let mut settings = Settings::default();
    settings.limits.rate = rate;
    settings.routes.mapped_only = true;
    let upstream = format!("tcp://127.0.0.1:{origin}").parse()?;
    settings.routes.hosts.insert(HOST.parse()?, upstream);
    settings.routes.extra_roots = parse_roots(&std::fs::read(folder.join(ORIGIN_CA))?)?;

    let authority = Authority::load(&Authority::generate()?)?;
    let network = Arc::new(SystemNetwork::default());
    Ok(Gateway::new(settings, authority, network)?)
}

async fn new_sandbox(gateway: &Gateway) -> anyhow::Result<Sandbox> {
    let secret = Secret {
        name: "KEY".into(),
        hosts: vec![HOST.parse()?],
        placeholder: PLACEHOLDER.into(),
        value: SECRET.into(),
        in_query: false,
        fence: None,
    };
    let policy = Policy {
        allow_secret_hosts: true,
        inspect: true,
        ..Policy::default()
    };
    let config = gateway.compile_config(&policy, vec![secret]).await;
    Ok(Sandbox {
        config: Arc::new(config),
        changes: watch::Sender::new(()),
    })
}

/// Runs the gateway's own process. A socket stands in for the link, and each loopback address that
/// a client comes from is a sandbox.
pub async fn run_gateway(folder: &Path, port: u16, origin: u16, rate: u32) -> anyhow::Result<()> {
    let gateway = Arc::new(new_gateway(folder, origin, rate)?);
    std::fs::write(folder.join(GATEWAY_CA), gateway.ca_pem())?;
    let grant = Arc::new(new_sandbox(&gateway).await?);

    let mut egresses = HashMap::new();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    loop {
        let (socket, from) = listener.accept().await?;
        let egress = egresses.entry(from.ip()).or_insert_with(|| {
            let log = Log::new(folder.join(format!("audit-{port}-{}", from.ip())));
            SandboxEgress::new(gateway.clone(), grant.clone(), log)
        });
        socket.set_nodelay(true)?;
        tokio::spawn(egress.clone().serve(HOST, 443, buffered(socket)));
    }
}
