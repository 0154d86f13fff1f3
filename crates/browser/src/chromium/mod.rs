//! One Chromium in a sandbox of its own: starts it with a profile, sends it commands, and takes
//! the profile back.
//!
//! Chromium runs whatever sites send it, so everything that it reports is bounded before it is
//! kept.

mod connection;
mod events;
mod pipe;
mod state;
mod storage;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::{clip, new_id};
use dormouse_gateway::SandboxEgress;
use dormouse_link::message::{ByteBuf, Mode, Spawn, Stderr, Transfer};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

pub use self::pipe::BROWSER_SESSION;
use self::pipe::Pipe;
pub use self::state::{DownloadStatus, FileInput, MAX_TABS, State, TabState};
use self::storage::MAX_STORAGE_BYTES;
use crate::profiles::ProfileContent;
use crate::{Error, Result, items, text};

/// Chromium's command line, without the arguments that tie it to a lease.
pub const CHROMIUM: [&str; 10] = [
    "/usr/lib/chromium/chromium-headless-shell",
    "--window-size=1280,800",
    "--site-per-process",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--disk-cache-size=33554432",
    // These two would show a page with no request for the agent's policy to judge.
    "--disable-back-forward-cache",
    "--disable-features=Prerender2",
];
const START_SCRIPT: &str = include_str!("../../../../recipes/browser/start.sh");
pub const DOWNLOADS_FOLDER: &str = "/tmp/downloads";
pub const MAX_DOWNLOAD_BYTES: usize = 25 << 20;
const MAX_ERROR_BYTES: usize = 500;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
/// How many times longer everything may take under emulation.
const EMULATION_SLOWDOWN: u32 = 6;

pub struct Chromium {
    /// Keeps the browser's sandbox awake, and reaches its guest.
    pub vm: dormouse_sandbox::Lease,
    pub state: watch::Sender<State>,
    /// The latest picture of the live view.
    pub screencast: watch::Sender<Picture>,
    /// Judges URLs by the policy of the agent that holds the lease. A user's own lease has none.
    pub egress: Option<Arc<SandboxEgress>>,
    /// The factor by which timeouts are stretched.
    pub slowdown: u32,
    pipe: Pipe,
}

/// One picture of the live view, with the size of the window that it shows.
#[derive(Default)]
pub struct Picture {
    pub jpeg: Vec<u8>,
    pub width: f64,
    pub height: f64,
}

impl Chromium {
    /// Starts Chromium with a profile, and waits for its first tab.
    ///
    /// `gateway_pin` is the hash of the key with which the gateway terminates TLS.
    pub async fn start(
        vm: dormouse_sandbox::Lease,
        profile: &ProfileContent,
        gateway_pin: &[u8],
        egress: Option<Arc<SandboxEgress>>,
        is_accelerated: bool,
    ) -> Result<Arc<Self>> {
        let (pipe, outgoing) = Pipe::new();
        let chromium = Arc::new(Self {
            vm,
            state: watch::Sender::default(),
            screencast: watch::Sender::default(),
            egress,
            slowdown: if is_accelerated {
                1
            } else {
                EMULATION_SLOWDOWN
            },
            pipe,
        });

        chromium.upload_storage(&profile.storage).await?;
        let process = chromium.vm.spawn_attached(command(gateway_pin)).await?;
        tokio::spawn(connection::run(chromium.clone(), process, outgoing).in_current_span());

        let configured = chromium.configure(&profile.cookies);
        let Ok(result) = timeout(3 * chromium.default_timeout(), configured).await else {
            return Err(Error::Page(
                "the browser has not started in time; the host may be short of CPU or RAM".into(),
            ));
        };
        result?;
        Ok(chromium)
    }

    async fn configure(&self, cookies: &[Value]) -> Result<()> {
        let documents = json!({"patterns": [{"resourceType": "Document"}]});
        let downloads = json!({
            "behavior": "allowAndName",
            "downloadPath": DOWNLOADS_FOLDER,
            "eventsEnabled": true,
        });
        tokio::try_join!(
            self.call(BROWSER_SESSION, "Fetch.enable", documents),
            self.call(BROWSER_SESSION, "Browser.setDownloadBehavior", downloads),
            self.call(
                BROWSER_SESSION,
                "Target.setAutoAttach",
                events::auto_attach("page")
            ),
            self.set_cookies(cookies),
        )?;
        self.wait_until(|state| state.tabs.iter().any(|tab| tab.is_url_known))
            .await
    }

    async fn set_cookies(&self, cookies: &[Value]) -> Result<()> {
        if cookies.is_empty() || self.set_cookie_batch(cookies).await.is_ok() {
            return Ok(());
        }
        // A newer Chromium may refuse one cookie, and that must not cost the others.
        for cookie in cookies.chunks(1) {
            match self.set_cookie_batch(cookie).await {
                Ok(()) => {}
                Err(error @ Error::Page(_)) => return Err(error),
                Err(_) => tracing::warn!("the browser has refused a saved cookie"),
            }
        }
        Ok(())
    }

    async fn set_cookie_batch(&self, cookies: &[Value]) -> Result<()> {
        let params = json!({"cookies": cookies});
        self.call(BROWSER_SESSION, "Storage.setCookies", params)
            .await?;
        Ok(())
    }

    pub async fn cookies(&self) -> Result<Vec<Value>> {
        let reply = self.call_browser("Storage.getCookies", json!({})).await?;
        Ok(items(&reply["cookies"]).to_vec())
    }

    /// How long to wait for the browser or a page, unless a step says otherwise.
    pub fn default_timeout(&self) -> Duration {
        DEFAULT_TIMEOUT * self.slowdown
    }

    /// Sends a command without waiting for its reply. Commands arrive in the order of sending.
    pub fn send(&self, session: &str, method: &str, params: Value) {
        self.pipe.send(session, method, params);
    }

    /// Sends a command and waits for its reply, with no timeout.
    pub async fn call(&self, session: &str, method: &str, params: Value) -> Result<Value> {
        let pending = self.pipe.request(session, method, params);
        let mut reply = tokio::select! {
            biased;
            Ok(reply) = pending => reply,
            error = self.exited() => return Err(error),
        };
        if let Some(result) = reply.get_mut("result") {
            return Ok(result.take());
        }
        let message = text(&reply["error"]["message"]);
        Err(Error::Refused(clip(message, MAX_ERROR_BYTES)))
    }

    /// Sends a command to the browser itself, which no page can hold up, and waits for its reply.
    pub async fn call_browser(&self, method: &str, params: Value) -> Result<Value> {
        let reply = self.call(BROWSER_SESSION, method, params);
        match timeout(self.default_timeout(), reply).await {
            Ok(result) => result,
            Err(_) => Err(Error::Page(
                "the browser does not answer; release the lease, and acquire another".into(),
            )),
        }
    }

    /// Waits until `find` returns something. Fails if the browser exits first.
    pub async fn wait_for<T>(&self, mut find: impl FnMut(&State) -> Option<T>) -> Result<T> {
        let mut states = self.state.subscribe();
        loop {
            {
                let state = states.borrow_and_update();
                if let Some(found) = find(&state) {
                    return Ok(found);
                }
                if let Some(exit) = &state.exit {
                    return Err(Error::Page(exit.to_string()));
                }
            }
            // This cannot fail, since `self` owns the sender.
            let _ = states.changed().await;
        }
    }

    /// Waits until `condition` holds. Fails if the browser exits first.
    pub async fn wait_until(&self, condition: impl Fn(&State) -> bool) -> Result<()> {
        self.wait_for(move |state| condition(state).then_some(()))
            .await
    }

    /// Waits for the browser to exit, and returns the error that says how it did.
    pub async fn exited(&self) -> Error {
        let Err(error) = self.wait_for(|_| None::<Infallible>).await;
        error
    }

    /// Changes the state, and wakes those who wait on it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.expect("the closure has run")
    }

    /// Writes a file into the browser's sandbox.
    pub async fn upload(&self, path: &str, content: &[u8]) -> Result<()> {
        self.vm.guest.upload(self.transfer(path), content).await?;
        Ok(())
    }

    /// Reads a file of at most `limit` bytes from the browser's sandbox.
    pub async fn download(&self, path: &str, limit: usize) -> Result<Vec<u8>> {
        let mut download = self.vm.guest.download(self.transfer(path)).await?;
        let mut content = Vec::new();
        while let Some(chunk) = download.next().await? {
            content.extend(chunk);
            if content.len() > limit {
                return Err(Error::TooMany(format!("it is over {} MiB", limit >> 20)));
            }
        }
        Ok(content)
    }

    fn transfer(&self, path: &str) -> Transfer {
        Transfer {
            path: ByteBuf::from(path),
            user: self.vm.sandbox.spec.user.clone(),
            ..Transfer::default()
        }
    }
}

/// The process that unpacks the profile's storage, runs Chromium, and packs the storage again.
fn command(gateway_pin: &[u8]) -> Spawn {
    let storage_limit = MAX_STORAGE_BYTES.to_string();
    let pin = BASE64_STANDARD.encode(gateway_pin);
    let trust_gateway = format!("--ignore-certificate-errors-spki-list={pin}");

    let mut argv = vec![
        "/bin/sh",
        "-c",
        START_SCRIPT,
        "browser",
        storage_limit.as_str(),
    ];
    argv.extend(CHROMIUM);
    argv.push(&trust_gateway);
    Spawn {
        id: new_id('p'),
        argv: argv.into_iter().map(ByteBuf::from).collect(),
        stdin: true,
        stderr: Stderr::Tail,
        mode: Mode::Resident,
        ..Spawn::default()
    }
}
