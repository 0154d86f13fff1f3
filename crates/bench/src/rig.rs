//! The server that is measured, in a home of its own, and the bare machines beside it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_api::host::ServerStatus;
use dormouse_api::sandbox::Sandbox;
use dormouse_sandbox::Platform;
use dormouse_sandbox::bare::{self, Prepared};
use fs_err as fs;
use serde_json::{Value, json};

use crate::api::Api;
use crate::{Report, Scale};

const BARE: &str = "bare";
const LEAN: &str = "boot/lean/vmlinux";

pub struct Rig {
    pub api: Api,
    pub scale: Scale,
    pub home: Home,
    /// Whether the home that is measured has it.
    pub has_lean_kernel: bool,
    vmm: String,
    /// Where `page.test` is served.
    page: std::net::SocketAddr,
    server: Option<Child>,
    platform: Option<Platform>,
    /// Of the default template. Others have snapshots of the same size.
    digest: Value,
}

impl Rig {
    pub async fn new(outer: &Home, scale: Scale) -> anyhow::Result<Self> {
        let home = Home {
            root: outer.root.join("bench"),
            cache: outer.cache.clone(),
        };
        ensure!(
            !home.is_locked()?,
            "a benchmark's server is running on {}; wait for it, or end it",
            home.root.display()
        );
        let vmm = dormouse_server::vmm_settings(outer)?;
        let mut rig = Self {
            api: Api::new()?,
            scale,
            home,
            has_lean_kernel: outer.root.join(LEAN).exists(),
            vmm,
            page: crate::browser::serve().await?,
            server: None,
            platform: None,
            digest: Value::Null,
        };
        rig.clear().await?;
        fs::create_dir_all(&rig.home.root)?;
        if rig.has_lean_kernel {
            let kernel = rig.home.root.join(LEAN);
            kernel.parent().map(fs::create_dir_all).transpose()?;
            fs::copy(outer.root.join(LEAN), kernel)?;
        }
        Ok(rig)
    }

    /// Starts the server, and builds the template and its snapshot.
    pub async fn prepare(&mut self) -> anyhow::Result<Report> {
        self.start(0).await?;
        self.api.delete(&self.api.create(None).await?).await?;
        self.digest = self
            .shapes()?
            .next()
            .context("the template has no snapshot")?
            .1["template_digest"]
            .take();
        self.platform = Some(dormouse_server::platform(&self.home).await?);
        let status: ServerStatus = self.api.get("/api/v1/status").await?.json().await?;
        Ok(Report {
            how: status.how(),
            driver: status.driver,
            accelerated: status.accelerated,
            reflinks: dormouse_sandbox::has_reflinks(&self.home.root),
            rows: Vec::new(),
        })
    }

    /// Returns once it has answered a request.
    pub async fn start(&mut self, pool: u32) -> anyhow::Result<()> {
        let ours = "[server]\nlisten = '127.0.0.1:0'\n[gateway]\nmapped_only = true\n[sandbox]\nidle = '1d'";
        fs::write(
            self.home.config_file(),
            format!(
                "{ours}\npool = {pool}\n[gateway.hosts]\n'page.test' = 'http://{}'\n{}",
                self.page, self.vmm
            ),
        )?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("serve")
            .env("DORMOUSE_HOME", &self.home.root)
            .env("DORMOUSE_CACHE", &self.home.cache);
        let log = fs::File::create(self.home.log_file())?.into_parts().0;
        let server = self.server.insert(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(log)
                .spawn()?,
        );
        let stdout = BufReader::new(server.stdout.take().context("the server has no stdout")?);
        let Some(url) = tokio::task::spawn_blocking(|| stdout.lines().next()).await? else {
            bail!(
                "the server did not start: {}",
                fs::read_to_string(self.home.log_file())?.trim()
            );
        };
        (self.api.url, self.api.key) = (url?, self.home.key()?);
        self.api.get("/health").await.map(drop)
    }

    pub async fn stop(&mut self) -> anyhow::Result<()> {
        self.api.post("/api/v1/shutdown", Value::Null).await?;
        let mut server = self.server.take().context("no server is running")?;
        Ok(tokio::task::spawn_blocking(move || server.wait())
            .await?
            .map(drop)?)
    }

    /// The kernel takes namespaces apart in the background, which would slow whatever is timed next.
    pub async fn settle(&self) {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }

    pub fn server_pid(&self) -> u32 {
        self.server.as_ref().map_or(0, Child::id)
    }

    /// Ends the server and every machine, and removes the home.
    pub async fn clear(&mut self) -> anyhow::Result<()> {
        if let Some(mut server) = self.server.take() {
            server.kill().and_then(|()| server.wait())?;
        }
        if self.home.root.exists() {
            for folder in [BARE, "sandboxes", "scratch", "boot/trial"] {
                bare::clear(&self.home.root.join(folder)).await?;
            }
            fs::remove_dir_all(&self.home.root)?;
        }
        Ok(())
    }

    pub fn folder_of(&self, sandbox: &Sandbox) -> PathBuf {
        self.home.root.join("sandboxes").join(&sandbox.id)
    }

    /// The template's snapshot that sandboxes of this size are made from.
    pub fn shape_of(&self, sandbox: &Sandbox) -> anyhow::Result<PathBuf> {
        let fits = |spec: &Value| {
            spec["template_digest"] == self.digest && spec["ram_mib"] == json!(sandbox.ram_mib)
        };
        Ok(self
            .shapes()?
            .find(|(_, spec)| fits(spec))
            .context("the template has no snapshot")?
            .0)
    }

    /// A copy of a snapshot or a sleeper as a bare VMM would have saved it, with all its RAM in one file.
    pub async fn flatten(&self, from: &Path) -> anyhow::Result<PathBuf> {
        let to = self.new_bare_folder();
        bare::flatten(self.platform()?, from, &to).await?;
        Ok(to)
    }

    fn new_bare_folder(&self) -> PathBuf {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        self.home
            .root
            .join(BARE)
            .join(NEXT.fetch_add(1, Ordering::Relaxed).to_string())
    }

    fn platform(&self) -> anyhow::Result<&Platform> {
        self.platform.as_ref().context("the rig is not prepared")
    }

    fn shapes(&self) -> anyhow::Result<impl Iterator<Item = (PathBuf, Value)> + use<>> {
        Ok(fs::read_dir(self.home.root.join("shapes"))?
            .flatten()
            .filter_map(|entry| {
                let mut about: Value =
                    serde_json::from_slice(&fs::read(entry.path().join("shape.json")).ok()?)
                        .ok()?;
                Some((entry.path(), about["spec"].take()))
            }))
    }

    /// A bare machine's copy of the disk and RAM in `from`, which are of a machine like `sandbox`.
    pub async fn bare(&self, from: &Path, sandbox: &Sandbox) -> anyhow::Result<Prepared> {
        let to = self.new_bare_folder();
        Ok(Prepared::new(
            self.platform()?,
            from,
            &to,
            sandbox.cpu_count,
            sandbox.ram_mib,
        )
        .await?)
    }
}

/// A field in kB of one of a process's files, such as `Pss:` in `smaps_rollup`.
pub fn megabytes(pid: u32, file: &str, field: &str) -> anyhow::Result<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let kib = text.lines().find_map(|line| {
        line.strip_prefix(field)?
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()
    });
    Ok(kib.with_context(|| format!("{file} has no {field}"))? * 1024.0 / 1e6)
}
