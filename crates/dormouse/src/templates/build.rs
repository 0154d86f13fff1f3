//! `template build`: has the server build a template from local files or from a registry.
//!
//! A build takes four steps: ask the server for a build's id, upload the local files, send the
//! recipe, and follow the build's log to its end.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, Args};
use dormouse_api::template::{
    BuildStatus, LogLevel, Login, NewBuild, Recipe, RecipeExtras, Requested, Service, Status,
    UploadLink, Weights,
};
use dormouse_api::units;
use reqwest::{Method, Url};
use tempfile::TempPath;

use super::built_in;
use super::sources::{Files, Gguf, Source};
use crate::client::{Client, encode, upload};
use crate::output::note;
use crate::values::{self, ExpectedForm};
use crate::{input, terminal};

const MAX_PASSWORD_BYTES: u64 = 64 * 1024;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(group(ArgGroup::new("source").args(["from", "file", "weights"]).multiple(true)))]
pub struct BuildArgs {
    /// `NAME` or `NAME:TAG`. The built-in templates are `base`, `browser`, `code-interpreter-v1`,
    /// `desktop`, `docker` and `model`.
    name: String,
    /// The folder that the Dockerfile's `COPY` reads [default: the Dockerfile's folder]
    #[arg(requires = "file")]
    context: Option<PathBuf>,
    /// Build from an image in a registry, from another template, or from a file: an OCI archive, a
    /// `docker save` archive, or a tar of a root file system.
    #[arg(long, value_name = "IMAGE", conflicts_with = "file")]
    from: Option<String>,
    /// Build from this Dockerfile.
    #[arg(short, long, value_name = "DOCKERFILE")]
    file: Option<PathBuf>,
    /// Set one of the Dockerfile's `ARG`s.
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::assignment, requires = "file")]
    build_arg: Vec<(String, String)>,
    /// The Dockerfile's stage to build [default: the last stage]
    #[arg(long, value_name = "STAGE", requires = "file")]
    target: Option<String>,
    /// A command that is already running in every new sandbox [default: the Dockerfile's own
    /// `ENTRYPOINT` and `CMD`]
    #[arg(long, value_name = "COMMAND", requires = "source")]
    start: Option<String>,
    /// Boot the image's systemd.
    #[arg(long, requires = "source")]
    systemd: bool,
    /// A command that is started at every boot, and again if it fails.
    #[arg(long, value_name = "NAME[@USER]=COMMAND", value_parser = service, requires = "source")]
    service: Vec<Service>,
    /// A model for the `model` template: a GGUF file, or `OWNER/REPOSITORY[:QUANTIZATION]` on
    /// Hugging Face.
    #[arg(long, value_name = "MODEL")]
    weights: Option<String>,
    /// A command that succeeds once the start command is ready.
    #[arg(long, value_name = "COMMAND", requires = "source")]
    ready: Option<String>,
    /// A port that the start command listens on once it is ready.
    #[arg(long, value_name = "PORT")]
    #[arg(requires = "source", conflicts_with = "ready")]
    ready_port: Option<u16>,
    /// Another name for the template.
    #[arg(long, requires = "source")]
    alias: Vec<String>,
    /// The number of CPUs for the build's steps, and the default for the template's sandboxes.
    #[arg(long, requires = "source")]
    cpus: Option<u32>,
    /// The amount of RAM for the build's steps, and the default for the template's sandboxes.
    #[arg(long, value_parser = units::mebibytes, requires = "source")]
    ram: Option<u64>,
    /// Log in to the registry or to Hugging Face as this user. The password or token comes from
    /// stdin.
    #[arg(long, value_name = "USER", requires = "source")]
    login: Option<String>,
    /// The registry that the password is for [default: the registry of `--from`]
    #[arg(long, value_name = "HOST", requires = "login")]
    registry: Option<String>,
    /// Run every step again. For a built-in template, use today's packages.
    #[arg(long, visible_alias = "no-cache")]
    fresh: bool,
}

/// Parses `NAME[@USER]=COMMAND`.
fn service(text: &str) -> Result<Service, ExpectedForm> {
    let (label, command) = text.split_once('=').ok_or(ExpectedForm("NAME=COMMAND"))?;
    let (name, user) = match label.split_once('@') {
        Some((name, user)) => (name, Some(user.to_owned())),
        None => (label, None),
    };
    Ok(Service {
        name: name.to_owned(),
        command: command.to_owned(),
        user,
    })
}

pub async fn run(client: &Client, args: BuildArgs) -> anyhow::Result<()> {
    if args.from.is_none() && args.file.is_none() && args.weights.is_none() {
        return built_in::build(client, &args.name, args.fresh).await;
    }
    let started = Instant::now();
    let name = args.name.clone();
    let build = start(client, args).await?;

    let outcome = tokio::select! {
        outcome = follow_log(client, &build) => outcome,
        _ = tokio::signal::ctrl_c() => interrupt(client, &build).await,
    };
    outcome.with_context(|| format!("cannot build `{name}`"))?;

    let seconds = started.elapsed().as_secs();
    note(format_args!("built {name} in {seconds} s"));
    Ok(())
}

/// Gives the server all that it needs for a build, which it then runs by itself.
async fn start(client: &Client, args: BuildArgs) -> anyhow::Result<Requested> {
    // Everything local is opened first, so that a mistake costs the server nothing.
    let source = open_source(&args)?;
    let login = read_login(&args, &source)?;
    let local_weights = open_local_weights(&args)?;
    if source.is_empty() {
        built_in::ensure_built(client, Some("model")).await?;
    }

    let request = NewBuild {
        name: args.name,
        cpu_count: args.cpus,
        ram_mib: args.ram,
        ..NewBuild::default()
    };
    let build: Requested = client.post_and_read("/v3/templates", &request).await?;

    let mut uploader = Uploader::new(client, &build);
    let files = match source.files {
        Some(files) => Some(uploader.send(files, "").await?),
        None => None,
    };
    let weights = match local_weights {
        Some(Gguf { file, path, name }) => {
            let files = uploader.send(Files::Single { file, path }, "0").await?;
            Some(Weights::Upload { name, files })
        }
        None => args.weights.map(Weights::HuggingFace),
    };

    let recipe = Recipe {
        from_image: source.image,
        from_image_registry: login,
        force: Some(args.fresh),
        start_cmd: args.start,
        ready_cmd: args.ready,
        dormouse: Some(RecipeExtras {
            dockerfile: source.dockerfile,
            files,
            build_args: args.build_arg.into_iter().collect(),
            target: args.target,
            ready_port: args.ready_port,
            aliases: args.alias,
            systemd: args.systemd,
            services: args.service,
            weights,
        }),
        ..Recipe::default()
    };
    let path = format!("/v2/templates/{}/builds/{}", build.template, build.build);
    client.post(&path, &recipe).await?;

    // The build has started, so the server no longer needs the uploader's hard links.
    drop(uploader);
    Ok(build)
}

fn open_source(args: &BuildArgs) -> anyhow::Result<Source> {
    if let Some(dockerfile) = &args.file {
        return Source::from_dockerfile(dockerfile.clone(), args.context.clone());
    }
    match &args.from {
        Some(from) => Source::from_image(from.clone()),
        None => Ok(Source::default()),
    }
}

/// Reads the password for `--login` from stdin, if that option was given.
fn read_login(args: &BuildArgs, source: &Source) -> anyhow::Result<Option<Login>> {
    let Some(username) = &args.login else {
        return Ok(None);
    };
    ensure!(
        args.registry.is_some() || source.image.is_some() || args.weights.is_some(),
        "say which registry the password is for, with `--registry HOST`"
    );
    ensure!(
        !terminal::is_interactive(),
        "the password comes from stdin; pipe it in"
    );

    let bytes = input::read_up_to(io::stdin(), MAX_PASSWORD_BYTES)?;
    let password = input::decode_secret("the password", &bytes)?;
    ensure!(!password.is_empty(), "stdin has no password");
    Ok(Some(Login {
        kind: "registry".into(),
        username: username.clone(),
        password,
        host: args.registry.clone(),
        ..Login::default()
    }))
}

/// Opens the value of `--weights` if it is a local file, and not a name on Hugging Face.
fn open_local_weights(args: &BuildArgs) -> anyhow::Result<Option<Gguf>> {
    let Some(weights) = &args.weights else {
        return Ok(None);
    };
    let is_local = weights.starts_with(['.', '/']) || Path::new(weights).exists();
    if !is_local {
        return Ok(None);
    }
    Gguf::open(PathBuf::from(weights)).map(Some)
}

/// Gets the files of one build to the server.
///
/// A server on the same file system is given a hard link in place of an upload. The links are
/// removed when the uploader is dropped, so it must live until the build has started.
struct Uploader<'a> {
    client: &'a Client,
    build: &'a Requested,
    links: Vec<TempPath>,
}

impl<'a> Uploader<'a> {
    fn new(client: &'a Client, build: &'a Requested) -> Self {
        Self {
            client,
            build,
            links: Vec::new(),
        }
    }

    /// Sends files, and returns the name by which a recipe refers to them. `suffix` tells apart the
    /// uploads of one build.
    async fn send(&mut self, files: Files, suffix: &str) -> anyhow::Result<String> {
        let name = format!("{}{suffix}", self.build.build.replace('-', ""));
        let link = match &files {
            Files::Single { path, .. } => self.link_into_home(&name, path),
            Files::Folder(_) => None,
        };

        let path = format!("/templates/{}/files/{name}", self.build.template);
        let destination: UploadLink = self.client.get(&path).await?;
        match link {
            Some(link) if destination.present => self.links.push(link),
            unused_link => {
                drop(unused_link);
                self.upload(files, &destination.url).await?;
            }
        }
        Ok(name)
    }

    /// Makes a hard link to a file in the server's home, if the two are on one file system.
    fn link_into_home(&self, name: &str, file: &Path) -> Option<TempPath> {
        let link = self.client.home.as_ref()?.lent_file(name)?;
        std::fs::hard_link(file.canonicalize().ok()?, &link).ok()?;
        TempPath::try_from_path(link).ok()
    }

    async fn upload(&self, files: Files, url: &str) -> anyhow::Result<()> {
        // The request carries our key, so it goes to our server whatever host the URL names.
        let url = Url::parse(url)?;
        let path = format!("{}?{}", url.path(), url.query().unwrap_or_default());
        let request = self.client.request(Method::PUT, &path);
        match files {
            Files::Folder(context) => {
                upload::send_written(self.client, request, move |out| context.pack(out)).await?;
            }
            Files::Single { file, .. } => {
                let request = request.body(upload::file_body(file));
                self.client.send(request).await?;
            }
        }
        Ok(())
    }
}

/// Prints a build's log as it grows, until the build has succeeded or failed.
async fn follow_log(client: &Client, build: &Requested) -> anyhow::Result<()> {
    let path = format!(
        "/templates/{}/builds/{}/status",
        build.template, build.build
    );
    let started = Instant::now();
    let mut offset = 0;
    loop {
        let request = || client.request(Method::GET, &format!("{path}?logsOffset={offset}"));
        let report: BuildStatus = client.send_with_retry(request).await?.json().await?;

        for entry in &report.log_entries {
            if entry.level == LogLevel::Warn {
                note(format_args!("warning: {}", entry.message));
            } else {
                note(&entry.message);
            }
        }
        offset += report.log_entries.len();
        // The log comes in pages, and is read to its end before the status counts.
        if !report.log_entries.is_empty() {
            continue;
        }

        match report.status {
            Status::Ready => return Ok(()),
            Status::Error => {
                let reason = report.reason.map(|reason| reason.message);
                bail!(reason.unwrap_or_default());
            }
            Status::Waiting | Status::Building => {
                // Polling slows as time passes, so that it adds little to a build of any length.
                let interval = started.elapsed() / 40;
                tokio::time::sleep(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
            }
        }
    }
}

/// Cancels a build after Ctrl-C. The result is always an error, since nothing was built.
async fn interrupt(client: &Client, build: &Requested) -> anyhow::Result<()> {
    cancel(client, &build.template, Some(build.build.as_str())).await?;
    bail!("it was cancelled")
}

/// Cancels one build of a template, or with no `build` all that are under way.
pub async fn cancel(client: &Client, template: &str, build: Option<&str>) -> anyhow::Result<()> {
    let mut path = format!("/api/v1/templates/{}/cancel", encode(template));
    if let Some(build) = build {
        path += &format!("?build={build}");
    }
    client.send(client.request(Method::POST, &path)).await?;
    Ok(())
}
