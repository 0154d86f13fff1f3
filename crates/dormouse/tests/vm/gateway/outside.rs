//! The outside world: one HTTPS server for several sites, with a CA of its own, and a server that is not HTTP.

use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Request, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_gateway::Authority;
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::support::{Host, RUNTIME};

pub const SECRET: &str = "sk-canary/4b1e0c7d9a+e3f2";
const SITES: [&str; 5] = [
    "api.test",
    "other.test",
    "git.test",
    "index.test",
    "denied.test",
];

pub struct Outside {
    shared: Arc<Shared>,
    https: u16,
    pub greeter: u16,
    _tasks: JoinSet<()>,
}

struct Shared {
    ca: Authority,
    /// `index.test` serves its files, and `git.test` the repositories in it.
    folder: tempfile::TempDir,
    heads: Mutex<Vec<String>>,
    go_on: Notify,
}

/// Returns the port.
pub fn listen<F: Future<Output: Send> + Send + 'static>(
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

impl Outside {
    pub fn start() -> Self {
        let (ca, folder) = (
            Authority::load(&Authority::generate().unwrap()).unwrap(),
            tempfile::tempdir().unwrap(),
        );
        let shared = Arc::new(Shared {
            ca,
            folder,
            heads: Mutex::default(),
            go_on: Notify::new(),
        });
        let (mut tasks, serving) = (JoinSet::new(), shared.clone());
        let https = listen(&mut tasks, move |socket| {
            serve_https(serving.clone(), socket)
        });
        // It speaks first, listens to the end, and only then says how much it has heard.
        let greeter = listen(&mut tasks, async |mut socket: TcpStream| {
            socket.write_all(b"hello\n").await?;
            let heard = socket.read_to_end(&mut Vec::new()).await?;
            socket.write_all(format!("{heard}\n").as_bytes()).await
        });
        Self {
            shared,
            https,
            greeter,
            _tasks: tasks,
        }
    }

    /// A server that knows the sites and has the secret `KEY` for two of them. `keys` go under `[gateway]`, and `hosts`
    /// under `[gateway.hosts]`.
    pub fn host(&self, keys: &str, hosts: &str) -> Host {
        let sites = SITES
            .map(|site| format!("'{site}:443' = 'tcp://127.0.0.1:{}'\n", self.https))
            .concat();
        let greeter = format!("'raw.test' = 'tcp://127.0.0.1:{}'", self.greeter);
        let host = Host::stopped(&format!(
            "extra_ca = ['ca.pem']\n{keys}\n[gateway.hosts]\n{sites}{greeter}\n{hosts}"
        ));
        host.write("home/ca.pem", self.shared.ca.certificate_pem());
        host.up();
        host.pipe(
            &[
                "secret",
                "set",
                "KEY",
                "--query",
                "--host",
                "api.test,git.test",
            ],
            SECRET.as_bytes(),
        )
        .ok();
        host
    }

    pub fn folder(&self) -> &Path {
        self.shared.folder.path()
    }

    /// The heads of the requests that this site has had.
    pub fn heads(&self, site: &str) -> Vec<String> {
        self.shared
            .heads
            .lock()
            .unwrap()
            .iter()
            .filter(|head| head.starts_with(site))
            .cloned()
            .collect()
    }

    pub fn last(&self, site: &str) -> String {
        self.heads(site).pop().expect("the site was sent a request")
    }
}

/// Makes `box`, whose TLS is all inspected, as an agent's is.
pub fn inspected_box(host: &Host, options: &[&str]) {
    host.run(&[&["create", "box", "--secret", "KEY"], options].concat())
        .ok();
    host.run(&["policy", "box", "--inspect"]).ok();
}

async fn serve_https(shared: Arc<Shared>, socket: TcpStream) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    let start = tokio_rustls::LazyConfigAcceptor::new(Default::default(), socket).await?;
    let site = start.client_hello().server_name().unwrap().to_owned();
    let socket = start
        .into_stream(shared.ca.server_for(&site.parse().unwrap()).unwrap())
        .await?;
    let h2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
    let service = hyper::service::service_fn(move |request| {
        let (shared, site) = (shared.clone(), site.clone());
        async move { Ok::<_, Infallible>(answer(shared, &site, request).await) }
    });
    let socket = TokioIo::new(socket);
    match h2 {
        true => {
            hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(socket, service)
                .await
        }
        false => {
            hyper::server::conn::http1::Builder::new()
                .serve_connection(socket, service)
                .with_upgrades()
                .await
        }
    }
    .map_err(std::io::Error::other)
}

fn header(headers: &HeaderMap, name: &str) -> String {
    headers
        .get(name)
        .map_or("", |value| value.to_str().unwrap())
        .to_owned()
}

async fn answer(shared: Arc<Shared>, site: &str, request: Request<Incoming>) -> Response {
    let headers: String = request
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()))
        .collect();
    let head = format!(
        "{site} {:?} {}\n{headers}",
        request.version(),
        request.uri().path_and_query().unwrap()
    );
    shared.heads.lock().unwrap().push(head.clone());
    let key = header(request.headers(), "authorization");
    match (site, request.uri().path()) {
        ("git.test", _) => git(shared.folder.path().to_owned(), request).await,
        ("index.test", path) => file(&shared.folder.path().join(&path[1..])),
        (_, "/echo") => ([("x-echo", key)], head).into_response(),
        (_, "/echo/split") => {
            let slowly =
                async |byte| Ok::<_, Infallible>((tokio::task::yield_now().await, vec![byte]).1);
            Body::from_stream(stream::iter(head.into_bytes()).then(slowly)).into_response()
        }
        (_, "/echo/gzip") => {
            let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            packed.write_all(head.as_bytes()).unwrap();
            ([("content-encoding", "gzip")], packed.finish().unwrap()).into_response()
        }
        (_, "/echo/base64") => BASE64_STANDARD.encode(head).into_response(),
        (_, "/away") => Redirect::temporary("https://other.test/echo").into_response(),
        (_, "/events") => {
            let second = async move { (shared.go_on.notified().await, "data: second\n\n").1 };
            let events = stream::iter(["data: first\n\n"])
                .chain(stream::once(second))
                .map(Ok::<_, Infallible>);
            (
                [("content-type", "text/event-stream")],
                Body::from_stream(events),
            )
                .into_response()
        }
        (_, "/go-on") => {
            shared.go_on.notify_one();
            Response::default()
        }
        (_, "/digest") => {
            let digest = request.into_data_stream().fold(
                Default::default(),
                async |mut sum: crc32fast::Hasher, data| {
                    sum.update(&data.unwrap());
                    sum
                },
            );
            digest.await.finalize().to_string().into_response()
        }
        (_, "/zeros") => {
            let mebibytes = request.uri().query().unwrap().parse::<usize>().unwrap();
            let zeros = stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![0; 64 << 10])))
                .take(mebibytes * 16);
            Body::from_stream(zeros).into_response()
        }
        (_, "/socket") => websocket(request, key),
        (_, "/test.Echo/Chat") => {
            // Each message goes back as it comes, and a last one repeats the key.
            let last = [
                &[0][..],
                &u32::try_from(key.len()).unwrap().to_be_bytes(),
                key.as_bytes(),
            ]
            .concat();
            let trailers = [("grpc-status", "0"), ("x-seen", &key)]
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let end = [
                Frame::data(last.into()),
                Frame::trailers(HeaderMap::from_iter(trailers)),
            ]
            .map(Ok);
            let frames = request
                .into_data_stream()
                .map(|data| data.map(Frame::data))
                .chain(stream::iter(end));
            (
                [("content-type", "application/grpc")],
                Body::new(StreamBody::new(frames)),
            )
                .into_response()
        }
        (_, "/test.Echo/Missing") => [
            ("content-type", "application/grpc"),
            ("grpc-status", "5"),
            ("grpc-message", "no such thing"),
        ]
        .into_response(),
        _ => "hello".into_response(),
    }
}

fn file(path: &Path) -> Response {
    match (std::fs::read(path), std::fs::read(path.join("index.html"))) {
        (Ok(file), _) => file.into_response(),
        (_, Ok(page)) => axum::response::Html(page).into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

/// It speaks first, with the key, and then repeats each message.
fn websocket(request: Request<Incoming>, key: String) -> Response {
    let accept = tungstenite::handshake::derive_accept_key(
        header(request.headers(), "sec-websocket-key").as_bytes(),
    );
    tokio::spawn(async move {
        let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut socket =
            WebSocketStream::from_raw_socket(socket, tungstenite::protocol::Role::Server, None)
                .await;
        socket.send(Message::text(key)).await.unwrap();
        while let Some(Ok(message)) = socket.next().await {
            if message.is_text() || message.is_binary() {
                socket.send(message).await.unwrap();
            }
        }
    });
    let headers = [
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-accept", &accept),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

/// Git's own server, for those who have the secret.
async fn git(root: PathBuf, request: Request<Incoming>) -> Response {
    let (head, body) = request.into_parts();
    if header(&head.headers, "authorization")
        != format!("Basic {}", BASE64_STANDARD.encode(format!("me:{SECRET}")))
    {
        return (
            StatusCode::UNAUTHORIZED,
            [("www-authenticate", "Basic realm=\"git\"")],
        )
            .into_response();
    }
    let body = body.collect().await.unwrap().to_bytes();
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "me")]);
    backend.envs([
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
    ]);
    backend.env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (variable, name) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        backend.env(variable, header(&head.headers, name));
    }
    let run = move || {
        let mut child = backend
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(&body).unwrap();
        child.wait_with_output().unwrap().stdout
    };
    let output = tokio::task::spawn_blocking(run).await.unwrap();
    let (lines, body) = output.split_at(memchr::memmem::find(&output, b"\r\n\r\n").unwrap() + 4);
    let headers = str::from_utf8(lines)
        .unwrap()
        .lines()
        .filter_map(|line| line.split_once(": "));
    headers
        .fold(Response::builder(), |reply, (name, value)| {
            reply.header(name, value)
        })
        .body(body.to_vec().into())
        .unwrap()
}
