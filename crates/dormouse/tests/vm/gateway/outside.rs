//! The outside world, on loopback: one HTTPS server for several sites, and a server that is not
//! HTTP.

use std::path::Path;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub use super::sites::SECRET;
use super::sites::Sites;
use crate::support::{Host, RUNTIME, args};

const SITES: [&str; 5] = [
    "api.test",
    "other.test",
    "git.test",
    "index.test",
    "denied.test",
];

pub struct Outside {
    sites: Arc<Sites>,
    https_port: u16,
    /// The port of the server that is not HTTP, which guests know as `raw.test`.
    pub greeter_port: u16,
    _tasks: JoinSet<()>,
}

/// The fixture of most of the gateway's tests: a server, and the outside world that it knows.
pub struct World {
    pub host: Host,
    pub outside: Outside,
}

impl World {
    /// A server with the default settings, and no sandbox.
    pub fn start() -> Self {
        Outside::start().with_server("", "")
    }

    /// Makes `box`, which has the secret `KEY` and whose TLS is all inspected, as an agent's is.
    pub fn with_inspected_box(self, options: &[&str]) -> Self {
        let create = [&["create", "box", "--secret", "KEY"], options].concat();
        self.host.run(&create).ok();
        self.host.run(&["policy", "box", "--inspect"]).ok();
        self
    }
}

impl Outside {
    pub fn start() -> Self {
        let sites = Arc::new(Sites::new());
        let mut tasks = JoinSet::new();
        let served = sites.clone();
        let https_port = listen(&mut tasks, move |socket| served.clone().serve(socket));
        let greeter_port = listen(&mut tasks, greet);
        Self {
            sites,
            https_port,
            greeter_port,
            _tasks: tasks,
        }
    }

    /// Starts a server that knows the sites, and has the secret `KEY` for `api.test` and
    /// `git.test`. `settings` are further lines of `[gateway]`, and `hosts` of `[gateway.hosts]`.
    pub fn with_server(self, settings: &str, hosts: &str) -> World {
        let mut config = format!("extra_ca = ['ca.pem']\n{settings}\n[gateway.hosts]\n");
        for site in SITES {
            config += &format!("'{site}:443' = 'tcp://127.0.0.1:{}'\n", self.https_port);
        }
        config += &format!("'raw.test' = 'tcp://127.0.0.1:{}'\n", self.greeter_port);
        config += hosts;

        let host = Host::stopped(&config);
        host.write("home/ca.pem", self.sites.ca.certificate_pem());
        host.up();
        let set_secret = args("secret set KEY --query --host api.test,git.test");
        host.pipe(&set_secret, SECRET.as_bytes()).ok();
        World {
            host,
            outside: self,
        }
    }

    /// The folder whose files `index.test` serves, and whose repositories `git.test` serves.
    pub fn folder(&self) -> &Path {
        self.sites.folder.path()
    }

    /// The heads of the requests to the sites whose names start with `site`, oldest first.
    pub fn heads(&self, site: &str) -> Vec<String> {
        let mut heads = self.sites.heads.lock().clone();
        heads.retain(|head| head.starts_with(site));
        heads
    }

    /// The head of the last request to a site.
    pub fn last(&self, site: &str) -> String {
        self.heads(site).pop().expect("the site was sent a request")
    }
}

/// Passes each connection to a new port of loopback to `serve`, and returns that port.
fn listen<F: Future<Output: Send> + Send + 'static>(
    tasks: &mut JoinSet<()>,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    let accept = async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket));
        }
    };
    tasks.spawn_on(accept, RUNTIME.handle());
    port
}

/// Speaks first, reads to the end, and only then says how many bytes it has read.
async fn greet(mut socket: TcpStream) -> std::io::Result<()> {
    socket.write_all(b"hello\n").await?;
    let length = socket.read_to_end(&mut Vec::new()).await?;
    socket.write_all(format!("{length}\n").as_bytes()).await
}
