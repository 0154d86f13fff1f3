//! One Chromium in a sandbox of its own: starting it with a profile, commanding it, and taking the profile back.
//!
//! It runs what sites send it, so all that it says is bounded before it is kept.

mod events;
mod pipe;
mod storage;

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_gateway::Outlet;
use dormouse_link::message::{ByteBuf, Mode, Spawn, Stderr, Transfer};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

pub use self::events::{Download, MAX_TABS, State, TabState};
use self::pipe::Pipe;
use self::storage::MAX_STORAGE;
use crate::profiles::Content;
use crate::{Error, Result, items};

/// How it is started, but for what ties it to a lease.
pub const CHROMIUM: [&str; 10] = [
    "/usr/lib/chromium/chromium-headless-shell",
    "--window-size=1280,800",
    "--site-per-process",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--disk-cache-size=33554432",
    // These would show a page with no request for the agent's policy to judge.
    "--disable-back-forward-cache",
    "--disable-features=Prerender2",
];
const START: &str = include_str!("../../../../recipes/browser/start.sh");
pub const DOWNLOADS: &str = "/tmp/downloads";
pub const MAX_DOWNLOAD: usize = 25 << 20;
const PATIENCE: Duration = Duration::from_secs(20);
/// How much longer everything may take under emulation.
const SLOWNESS: u32 = 6;

pub struct Chromium {
    pub home: dormouse_sandbox::Lease,
    pub state: watch::Sender<State>,
    /// The latest of the live view, as a JPEG, with the window's size.
    pub picture: watch::Sender<(Vec<u8>, [f64; 2])>,
    /// That of the agent whose policy says where tabs may go.
    pub outlet: Option<Arc<Outlet>>,
    pub slowness: u32,
    pipe: Pipe,
}

impl Chromium {
    /// `pin` is the hash of the key with which the gateway ends TLS.
    pub async fn start(
        home: dormouse_sandbox::Lease,
        content: &Content,
        pin: &[u8],
        outlet: Option<Arc<Outlet>>,
        is_accelerated: bool,
    ) -> Result<Arc<Self>> {
        let (id, trust) = (
            dormouse_base::new_id('p'),
            format!(
                "--ignore-certificate-errors-spki-list={}",
                BASE64_STANDARD.encode(pin)
            ),
        );
        let (pipe, outgoing) = Pipe::new();
        let slowness = if is_accelerated { 1 } else { SLOWNESS };
        let chromium = Arc::new(Self {
            home,
            state: Default::default(),
            picture: Default::default(),
            outlet,
            slowness,
            pipe,
        });
        if let Some(storage) = BASE64_STANDARD
            .decode(&content.storage)
            .ok()
            .filter(|bytes| !bytes.is_empty())
        {
            chromium.upload("/dev/shm/loaded.tgz", &storage).await?;
        }
        let limit = MAX_STORAGE.to_string();
        let argv = ["/bin/sh", "-c", START, "browser", limit.as_str()]
            .into_iter()
            .chain(CHROMIUM)
            .chain([&*trust])
            .map(ByteBuf::from)
            .collect();
        let spawn = Spawn {
            id,
            argv,
            stdin: true,
            stderr: Stderr::Tail,
            mode: Mode::Resident,
            ..Spawn::default()
        };
        tokio::spawn(
            chromium
                .clone()
                .carry(chromium.home.spawn_attached(spawn).await?, outgoing),
        );

        let downloads =
            json!({"behavior": "allowAndName", "downloadPath": DOWNLOADS, "eventsEnabled": true});
        let ready = async {
            tokio::try_join!(
                chromium.call(
                    "",
                    "Fetch.enable",
                    json!({"patterns": [{"resourceType": "Document"}]})
                ),
                chromium.call("", "Browser.setDownloadBehavior", downloads),
                chromium.call("", "Target.setAutoAttach", events::attaching("page")),
                chromium.set_cookies(&content.cookies),
            )?;
            chromium
                .until(|state| state.tabs.iter().find(|tab| tab.is_known).map(drop))
                .await
        };
        let late = |_| {
            Error::Page(
                "the browser has not started in time; the host may be short of CPU or RAM".into(),
            )
        };
        timeout(3 * chromium.patience(), ready)
            .await
            .map_err(late)??;
        Ok(chromium)
    }

    pub fn patience(&self) -> Duration {
        PATIENCE * self.slowness
    }

    async fn set_cookies(&self, cookies: &[Value]) -> Result<()> {
        let set = |cookies| self.call("", "Storage.setCookies", json!({"cookies": cookies}));
        if !cookies.is_empty() && set(cookies).await.is_err() {
            // A newer Chromium may refuse one, and that must not cost the others.
            for cookie in cookies.chunks(1) {
                if let Err(error @ Error::Page(_)) = set(cookie).await {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub async fn cookies(&self) -> Result<Vec<Value>> {
        Ok(items(&self.ask("Storage.getCookies", json!({})).await?["cookies"]).to_vec())
    }

    /// A command for the browser itself, which no page can hold up.
    pub async fn ask(&self, method: &str, params: Value) -> Result<Value> {
        let late = |_| {
            Error::Page(
                "the browser does not answer; release the lease, and acquire another".into(),
            )
        };
        timeout(self.patience(), self.call("", method, params))
            .await
            .map_err(late)?
    }

    /// Waits for `look` to find something, or for the browser's end.
    pub async fn until<T>(&self, mut look: impl FnMut(&State) -> Option<T>) -> Result<T> {
        let mut states = self.state.subscribe();
        loop {
            {
                let state = states.borrow_and_update();
                match (look(&state), &state.ended) {
                    (Some(found), _) => return Ok(found),
                    (None, Some(why)) => return Err(Error::Page(why.clone())),
                    (None, None) => {}
                }
            }
            let _ = states.changed().await; // The sender is ours.
        }
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.expect("the closure has run")
    }

    fn transfer(&self, path: &str) -> Transfer {
        Transfer {
            path: ByteBuf::from(path),
            user: self.home.sandbox.spec.user.clone(),
            ..Transfer::default()
        }
    }

    pub async fn upload(&self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self
            .home
            .guest
            .upload(self.transfer(path), content)
            .await
            .map(drop)?)
    }

    pub async fn download(&self, path: &str, limit: usize) -> Result<Vec<u8>> {
        let (mut download, mut content) = (
            self.home.guest.download(self.transfer(path)).await?,
            Vec::new(),
        );
        while let Some(chunk) = download.next().await? {
            content.extend(chunk);
            if content.len() > limit {
                return Err(Error::TooMany(format!("it is over {} MiB", limit >> 20)));
            }
        }
        Ok(content)
    }
}
