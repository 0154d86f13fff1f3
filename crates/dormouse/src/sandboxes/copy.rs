//! `cp`: copies a file or folder into or out of a sandbox, as a tar stream in constant memory.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use futures_util::TryStreamExt;
use reqwest::Method;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::client::upload::{self, CHUNK_BYTES};
use crate::client::{Client, SandboxClient, encode};

#[derive(Args)]
pub struct CopyArgs {
    /// What to copy: a local path, or `SANDBOX:PATH`.
    source: OsString,
    /// Where to put the copy: `SANDBOX:PATH`, or a local path.
    destination: OsString,
    /// The user who owns what is created in the sandbox.
    #[arg(short, long)]
    user: Option<String>,
}

/// The side of a copy that is in a sandbox.
pub struct RemotePath<'a> {
    /// The sandbox's id or name.
    pub sandbox: &'a str,
    pub path: &'a OsStr,
    /// The user to act as, if not the template's.
    pub user: Option<&'a str>,
}

impl<'a> RemotePath<'a> {
    /// Parses `SANDBOX:PATH`, or returns `None` for a local path. A local path with a colon in it
    /// needs a slash before that, as in `./a:b`.
    fn parse(text: &'a OsStr, user: Option<&'a str>) -> Option<Self> {
        let bytes = text.as_bytes();
        let colon = bytes.iter().position(|&byte| byte == b':')?;
        let sandbox = str::from_utf8(&bytes[..colon]).ok()?;
        if sandbox.is_empty() || sandbox.contains('/') {
            return None;
        }
        Some(Self {
            sandbox,
            path: OsStr::from_bytes(&bytes[colon + 1..]),
            user,
        })
    }

    fn route(&self) -> String {
        let route = format!("/files?archive=true&path={}", encode(self.path.as_bytes()));
        match self.user {
            Some(user) => format!("{route}&username={}", encode(user)),
            None => route,
        }
    }
}

pub async fn run(client: &Client, args: CopyArgs) -> anyhow::Result<()> {
    let user = args.user.as_deref();
    let remote_source = RemotePath::parse(&args.source, user);
    let remote_destination = RemotePath::parse(&args.destination, user);
    match (remote_source, remote_destination) {
        (None, Some(remote)) => copy_in(client, PathBuf::from(&args.source), remote).await,
        (Some(remote), None) => copy_out(client, remote, PathBuf::from(&args.destination)).await,
        _ => bail!(
            "exactly one side must be SANDBOX:PATH; write a local path that has a colon as `./PATH`"
        ),
    }
}

/// Copies a local file or folder into a sandbox.
pub async fn copy_in(
    client: &Client,
    source: PathBuf,
    destination: RemotePath<'_>,
) -> anyhow::Result<()> {
    let sandbox = SandboxClient::find(client, destination.sandbox).await?;
    let request = sandbox.request(Method::POST, &destination.route());
    upload::send_archive(client, request, source).await?;
    Ok(())
}

/// Copies a file or folder out of a sandbox.
pub async fn copy_out(
    client: &Client,
    source: RemotePath<'_>,
    destination: PathBuf,
) -> anyhow::Result<()> {
    let sandbox = SandboxClient::find(client, source.sandbox).await?;
    let request = sandbox.request(Method::GET, &source.route());
    let response = client.send(request).await?;

    let stream = response
        .bytes_stream()
        .map_err(|_| io::Error::other("the sandbox's side of the copy broke off"));
    let blocking_reader = SyncIoBridge::new(StreamReader::new(stream));
    let archive = BufReader::with_capacity(CHUNK_BYTES, blocking_reader);

    // The archive must hold what was asked for, so that a guest cannot choose what it overwrites.
    let expected_name = dormouse_archive::top_name(Path::new(source.path)).to_owned();
    let unpacking = tokio::task::spawn_blocking(move || {
        dormouse_archive::unpack(archive, &destination, Some(&expected_name))
            .with_context(|| format!("cannot write {}", destination.display()))
    });
    unpacking.await??;
    Ok(())
}
