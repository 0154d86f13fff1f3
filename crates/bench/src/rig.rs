//! The server that is measured, in a home of its own, and the bare machines beside it.
//!
//! A bare machine is the same VMM with the same disk and RAM, but with no server around it. It is
//! the baseline of most figures.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::home::{Home, SCRATCH};
use dormouse_api::host::ServerStatus;
use dormouse_api::sandbox::Sandbox;
use dormouse_sandbox::Platform;
use dormouse_sandbox::bare::{self, BareCopy};
use fs_err as fs;
use serde_json::Value;

use crate::api::Api;
use crate::page;
use crate::report::Report;
use crate::scale::Scale;

/// The folder for bare machines in the rig's home.
const BARE_FOLDER: &str = "bare";
/// Where a home keeps its lean kernel.
const LEAN_KERNEL: &str = "boot/lean/vmlinux";
const SETTLE_TIME: Duration = Duration::from_millis(200);

/// Gives the host time to finish with the last machine. The kernel takes a machine apart in the
/// background, and that work would be charged to whatever is timed next.
pub async fn settle() {
    tokio::time::sleep(SETTLE_TIME).await;
}

pub struct Rig {
    pub api: Api,
    pub scale: Scale,
    pub home: Home,
    guest_init: &'static [u8],
    /// Whether the user's home has the lean kernel, which the rig's home then has too.
    pub has_lean_kernel: bool,
    /// The `[vmm]` section of the user's configuration.
    vmm_settings: String,
    page_address: SocketAddr,
    server: Option<Child>,
    platform: Option<Platform>,
    /// The digest of the default template. It tells that template's snapshots from others of the
    /// same size.
    template_digest: Value,
}

/// The snapshot of a booted template, from which the server makes sandboxes of one size.
struct TemplateSnapshot {
    folder: PathBuf,
    /// What was booted, as the server has recorded it.
    spec: Value,
}

impl TemplateSnapshot {
    fn read(folder: PathBuf) -> Option<Self> {
        let json = fs::read(folder.join("shape.json")).ok()?;
        let mut record: Value = serde_json::from_slice(&json).ok()?;
        let spec = record["spec"].take();
        Some(Self { folder, spec })
    }
}

impl Rig {
    /// Makes an empty home for the benchmark inside the user's home.
    pub async fn new(
        user_home: &Home,
        scale: Scale,
        guest_init: &'static [u8],
    ) -> anyhow::Result<Self> {
        let home = Home {
            root: user_home.root.join("bench"),
            cache: user_home.cache.clone(),
        };
        ensure!(
            !home.is_locked()?,
            "a benchmark's server is running on {}; wait for it, or end it",
            home.root.display()
        );

        let vmm_settings = dormouse_server::vmm_settings(user_home)?;
        let lean_kernel = user_home.root.join(LEAN_KERNEL);
        let mut rig = Self {
            api: Api::new()?,
            scale,
            home,
            guest_init,
            has_lean_kernel: lean_kernel.exists(),
            vmm_settings,
            page_address: page::serve().await?,
            server: None,
            platform: None,
            template_digest: Value::Null,
        };
        rig.clear().await?;
        fs::create_dir_all(&rig.home.root)?;

        if rig.has_lean_kernel {
            let copy = rig.home.root.join(LEAN_KERNEL);
            if let Some(folder) = copy.parent() {
                fs::create_dir_all(folder)?;
            }
            fs::copy(lean_kernel, copy)?;
        }
        Ok(rig)
    }

    /// Starts the server, and has it build the default template and its snapshot. Returns a report
    /// with no rows yet.
    pub async fn prepare(&mut self) -> anyhow::Result<Report> {
        self.start_server(0).await?;
        let first = self.api.create().await?;
        self.api.delete(&first).await?;

        let snapshots = self.template_snapshots()?;
        let snapshot = snapshots.first().context("the template has no snapshot")?;
        self.template_digest = snapshot.spec["template_digest"].clone();
        self.platform = Some(dormouse_server::platform(&self.home, self.guest_init).await?);

        let status: ServerStatus = self.api.get_and_read("/api/v1/status").await?;
        Ok(Report {
            execution_mode: status.execution_mode(),
            driver: status.driver,
            accelerated: status.accelerated,
            reflinks: dormouse_sandbox::has_reflinks(&self.home.root),
            rows: Vec::new(),
        })
    }

    /// Starts the server with this many pooled machines, and returns once it answers requests.
    pub async fn start_server(&mut self, pool_size: u32) -> anyhow::Result<()> {
        fs::write(self.home.config_file(), self.config(pool_size))?;
        let log: std::fs::File = fs::File::create(self.home.log_file())?.into();
        let server = Command::new(std::env::current_exe()?)
            .arg("serve")
            .env("DORMOUSE_HOME", &self.home.root)
            .env("DORMOUSE_CACHE", &self.home.cache)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        let server = self.server.insert(server);

        // The server prints its URL once it is ready.
        let stdout = server.stdout.take().context("the server has no stdout")?;
        let first_line = tokio::task::spawn_blocking(|| BufReader::new(stdout).lines().next());
        let Some(url) = first_line.await? else {
            let log = fs::read_to_string(self.home.log_file())?;
            bail!("the server did not start: {}", log.trim());
        };
        self.api.url = url?;
        self.api.key = self.home.key()?;
        self.api.get("/health").await?;
        Ok(())
    }

    fn config(&self, pool_size: u32) -> String {
        format!(
            "[server]\n\
             listen = '127.0.0.1:0'\n\
             [gateway]\n\
             mapped_only = true\n\
             [sandbox]\n\
             idle = '1d'\n\
             pool = {pool_size}\n\
             [gateway.hosts]\n\
             '{}' = 'http://{}'\n\
             {}",
            page::HOST,
            self.page_address,
            self.vmm_settings
        )
    }

    pub async fn stop_server(&mut self) -> anyhow::Result<()> {
        self.api.post("/api/v1/shutdown", Value::Null).await?;
        let mut server = self.server.take().context("no server is running")?;
        tokio::task::spawn_blocking(move || server.wait()).await??;
        Ok(())
    }

    pub fn server_pid(&self) -> u32 {
        self.server.as_ref().map_or(0, Child::id)
    }

    /// Ends the server and every machine, and removes the home.
    pub async fn clear(&mut self) -> anyhow::Result<()> {
        if let Some(mut server) = self.server.take() {
            server.kill()?;
            server.wait()?;
        }
        if self.home.root.exists() {
            for folder in [BARE_FOLDER, "sandboxes", SCRATCH, "boot/trial"] {
                bare::clear(&self.home.root.join(folder)).await?;
            }
            fs::remove_dir_all(&self.home.root)?;
        }
        Ok(())
    }

    pub fn folder_of(&self, sandbox: &Sandbox) -> PathBuf {
        self.home.root.join("sandboxes").join(&sandbox.id)
    }

    /// The folder of the default template's snapshot for sandboxes of this one's size.
    pub fn template_snapshot_of(&self, sandbox: &Sandbox) -> anyhow::Result<PathBuf> {
        for TemplateSnapshot { folder, spec } in self.template_snapshots()? {
            let is_default_template = spec["template_digest"] == self.template_digest;
            if is_default_template && spec["ram_mib"] == sandbox.ram_mib {
                return Ok(folder);
            }
        }
        bail!("the template has no snapshot")
    }

    fn template_snapshots(&self) -> anyhow::Result<Vec<TemplateSnapshot>> {
        let entries = fs::read_dir(self.home.root.join("shapes"))?.flatten();
        let snapshots = entries.filter_map(|entry| TemplateSnapshot::read(entry.path()));
        Ok(snapshots.collect())
    }

    /// Copies a snapshot or a sleeping sandbox into the form in which a bare VMM would have saved
    /// it, with all its RAM in one file. Returns the copy's folder.
    pub async fn flatten(&self, from: &Path) -> anyhow::Result<PathBuf> {
        let to = self.new_bare_folder();
        bare::flatten(self.platform()?, from, &to).await?;
        Ok(to)
    }

    /// Prepares a bare machine of the same size as `like`, with a copy of the disk and RAM in
    /// `from`.
    pub async fn prepare_bare(&self, from: &Path, like: &Sandbox) -> anyhow::Result<BareCopy> {
        let to = self.new_bare_folder();
        let platform = self.platform()?;
        Ok(BareCopy::new(platform, from, &to, like.cpu_count, like.ram_mib).await?)
    }

    fn new_bare_folder(&self) -> PathBuf {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        self.home.root.join(BARE_FOLDER).join(number.to_string())
    }

    fn platform(&self) -> anyhow::Result<&Platform> {
        self.platform.as_ref().context("the rig is not prepared")
    }
}
