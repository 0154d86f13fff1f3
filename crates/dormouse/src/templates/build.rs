//! `template`: builds templates on the server, from what is here or in a registry.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use dormouse_api::template::{
    Aliased, BuildStatus, Login, NewBuild, Recipe, RecipeExtras, Requested, Status, Template,
    UploadLink, Weights,
};
use dormouse_api::units;
use indicatif::HumanBytes;
use reqwest::Method;
use tempfile::TempPath;

use crate::arguments::{TemplateBuild, TemplateCommand};
use crate::client::{Client, encode};
use crate::output::{self, note};
use crate::{copy, library, models};

const ARCHIVES: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(250);

pub async fn template(client: &Client, command: TemplateCommand) -> anyhow::Result<()> {
    match command {
        TemplateCommand::Build(wanted)
            if wanted.from.is_none() && wanted.file.is_none() && wanted.weights.is_none() =>
        {
            library::build_built_in(client, &wanted.name, wanted.fresh).await?
        }
        TemplateCommand::Build(wanted) => build(client, *wanted).await?,
        TemplateCommand::Alias { alias, template } => {
            let request = client.request(
                Method::PUT,
                &format!("/templates/aliases/{}", encode(alias)),
            );
            client
                .send(request.json(&Aliased {
                    template,
                    public: false,
                }))
                .await?;
        }
        TemplateCommand::Cancel { name } => cancel(client, &name, "").await?,
        TemplateCommand::Ls(format) => {
            let all = client.get::<Vec<Template>>("/v2/templates").await?;
            output::list(
                format,
                &all,
                ["NAME", "SIZE", "BUILT", "TAGS", "ALIASES"],
                |one| {
                    [
                        one.id.clone(),
                        HumanBytes(one.bytes).to_string(),
                        one.created_at.clone(),
                        one.tags.join(","),
                        one.names.get(1..).unwrap_or_default().join(","),
                    ]
                },
            );
        }
        TemplateCommand::Rm { name } => {
            client
                .delete(&format!("/templates/{}", encode(name)))
                .await?
        }
    }
    Ok(())
}

enum Files {
    Single(std::fs::File, PathBuf),
    Folder(dormouse_dockerfile::Context),
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)?
        .take(dormouse_dockerfile::MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= dormouse_dockerfile::MAX_BYTES,
        "{} is over 1 MiB",
        path.display()
    );
    Ok(units::text(&bytes))
}

/// Its text, and its folder if a step reads that.
fn read_dockerfile(
    path: PathBuf,
    context: Option<PathBuf>,
) -> anyhow::Result<(String, Option<Files>)> {
    let path = if path.is_dir() {
        path.join("Dockerfile")
    } else {
        path
    };
    let text = read_text(&path)?;
    let folder = context.unwrap_or_else(|| Path::new(".").join(&path).with_file_name(""));
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    // As in Docker, a Dockerfile may have a list of its own.
    let lists = [
        path.with_added_extension("dockerignore"),
        folder.join(".dockerignore"),
    ];
    let ignored = lists
        .iter()
        .find(|list| list.exists())
        .map(|list| read_text(list))
        .transpose()?;
    let context = dormouse_dockerfile::Context::new(folder, &ignored.unwrap_or_default())?;
    let files = dormouse_dockerfile::parse(&text)?
        .reads_context()
        .then_some(Files::Folder(context));
    Ok((text, files))
}

/// `None` if it is the name of an image.
fn open_archive(from: &str) -> anyhow::Result<Option<Files>> {
    let is_path =
        from.starts_with(['.', '/']) || ARCHIVES.iter().any(|ending| from.ends_with(ending));
    ensure!(
        !is_path || !Path::new(from).is_dir(),
        "{from} is a folder; make a tar of it, with `tar -C {from} -cf image.tar .`"
    );
    let open = || Ok(Files::Single(fs_err::File::open(from)?.into(), from.into()));
    (is_path || Path::new(from).is_file())
        .then(open)
        .transpose()
}

fn read_login(username: String, host: Option<String>) -> anyhow::Result<Login> {
    ensure!(
        !std::io::stdin().is_terminal(),
        "the password comes from stdin; pipe it in"
    );
    let mut bytes = Vec::new();
    std::io::stdin().take(1 << 16).read_to_end(&mut bytes)?;
    let password = units::text(&bytes).trim().to_owned();
    ensure!(!password.is_empty(), "stdin has no password");
    Ok(Login {
        kind: "registry".into(),
        username,
        password,
        host,
        ..Login::default()
    })
}

async fn build(client: &Client, wanted: TemplateBuild) -> anyhow::Result<()> {
    let started = Instant::now();
    let (dockerfile, files) = match wanted.file {
        Some(path) => {
            read_dockerfile(path, wanted.context).map(|(text, files)| (Some(text), files))?
        }
        None => (
            None,
            open_archive(wanted.from.as_deref().unwrap_or_default())?,
        ),
    };
    let from_image = wanted.from.filter(|_| files.is_none());
    ensure!(
        wanted.login.is_none()
            || wanted.registry.is_some()
            || from_image.is_some()
            || wanted.weights.is_some(),
        "say which registry the password is for, with `--registry HOST`"
    );
    let login = wanted
        .login
        .map(|user| read_login(user, wanted.registry))
        .transpose()?;

    let is_here =
        |weights: &&String| weights.starts_with(['.', '/']) || Path::new(weights).exists();
    let gguf = wanted.weights.as_ref().filter(is_here).map(PathBuf::from);
    let gguf = gguf
        .map(|path| models::open_gguf(&path).map(|(file, name)| (Files::Single(file, path), name)));
    let gguf = gguf.transpose()?;
    if from_image.is_none() && dockerfile.is_none() && files.is_none() {
        library::ensure_template(client, Some("model")).await?;
    }

    let new = NewBuild {
        name: wanted.name.clone(),
        cpu_count: wanted.cpus,
        ram_mib: wanted.ram,
        ..NewBuild::default()
    };
    let Requested {
        template, build, ..
    } = client.post("/v3/templates", &new).await?.json().await?;
    let mut links = Vec::new();
    let mut send = async |files, kind| {
        let hash = format!("{}{kind}", build.replace('-', ""));
        links.extend(hand_over(client, &template, &hash, files).await?);
        anyhow::Ok(hash)
    };
    let hash = match files {
        Some(files) => Some(send(files, "").await?),
        None => None,
    };
    let weights = match gguf {
        Some((file, name)) => Some(Weights::Upload {
            name,
            files: send(file, "0").await?,
        }),
        None => wanted.weights.map(Weights::HuggingFace),
    };
    let ours = RecipeExtras {
        dockerfile,
        files: hash,
        build_args: wanted.build_arg.into_iter().collect(),
        target: wanted.target,
        ready_port: wanted.ready_port,
        aliases: wanted.alias,
        systemd: wanted.systemd,
        services: wanted.service,
        weights,
    };
    let recipe = Recipe {
        from_image,
        from_image_registry: login,
        force: Some(wanted.fresh),
        start_cmd: wanted.start,
        ready_cmd: wanted.ready,
        dormouse: Some(ours),
        ..Recipe::default()
    };
    client
        .post(&format!("/v2/templates/{template}/builds/{build}"), &recipe)
        .await?;
    drop(links);
    let status = format!("/templates/{template}/builds/{build}/status");
    let followed = tokio::select! {
        followed = follow(client, &status) => followed,
        _ = tokio::signal::ctrl_c() => cancel(client, &template, &format!("?build={build}")).await.and(Err(anyhow::anyhow!("it was cancelled"))),
    };
    followed.with_context(|| format!("cannot build `{}`", wanted.name))?;
    note(format_args!(
        "built {} in {} s",
        wanted.name,
        started.elapsed().as_secs()
    ));
    Ok(())
}

async fn cancel(client: &Client, template: &str, query: &str) -> anyhow::Result<()> {
    client
        .send(client.request(
            Method::POST,
            &format!("/api/v1/templates/{}/cancel{query}", encode(template)),
        ))
        .await
        .map(drop)
}

/// A hard link in the server's home, if that is on the same file system.
fn lend(client: &Client, hash: &str, path: &Path) -> Option<TempPath> {
    let link = client.home.as_ref()?.lent_file(hash)?;
    std::fs::hard_link(path.canonicalize().ok()?, &link).ok()?;
    TempPath::try_from_path(link).ok()
}

/// Uploads what the server cannot read where it is. The link, if there is one, must stay until the build has started.
async fn hand_over(
    client: &Client,
    template: &str,
    hash: &str,
    files: Files,
) -> anyhow::Result<Option<TempPath>> {
    let link = if let Files::Single(_, path) = &files {
        lend(client, hash, path)
    } else {
        None
    };
    let UploadLink { present, url } = client
        .get(&format!("/templates/{template}/files/{hash}"))
        .await?;
    if let Some(link) = link.filter(|_| present) {
        return Ok(Some(link));
    }
    let url = reqwest::Url::parse(&url)?;
    let request = client.request(
        Method::PUT,
        &format!("{}?{}", url.path(), url.query().unwrap_or_default()),
    );
    match files {
        Files::Folder(context) => {
            copy::send_written(client, request, move |out| context.pack(out)).await?
        }
        Files::Single(file, _) => client.send(request.body(copy::file_body(file))).await?,
    };
    Ok(None)
}

async fn follow(client: &Client, path: &str) -> anyhow::Result<()> {
    let (started, mut offset) = (Instant::now(), 0);
    loop {
        let ask = || client.request(Method::GET, &format!("{path}?logsOffset={offset}"));
        let BuildStatus {
            status,
            log_entries,
            reason,
            ..
        } = client.persist(ask).await?.json().await?;
        for entry in &log_entries {
            note(format_args!(
                "{}{}",
                if entry.level == "warn" {
                    "warning: "
                } else {
                    ""
                },
                entry.message
            ));
        }
        offset += log_entries.len();
        match status {
            _ if !log_entries.is_empty() => {}
            Status::Ready => return Ok(()),
            Status::Error => bail!(reason.map(|reason| reason.message).unwrap_or_default()),
            Status::Waiting | Status::Building => {
                tokio::time::sleep((started.elapsed() / 40).clamp(SHORTEST_WAIT, LONGEST_WAIT))
                    .await
            }
        }
    }
}
