//! What the outside sites answer, over HTTP/1.1 and HTTP/2 with a CA of their own.
//!
//! Many routes repeat the request's key in some encoding, so that a test can see it scrubbed.

use std::convert::Infallible;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode};
use axum::response::{Html, IntoResponse, Redirect, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_gateway::Authority;
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::support::images::gzip;
use crate::support::origin::header_lines;

/// The value of the secret `KEY`. It has characters that a URL's query must escape.
pub const SECRET: &str = "sk-canary/4b1e0c7d9a+e3f2";

pub struct Sites {
    pub ca: Authority,
    /// `index.test` serves this folder's files, and `git.test` the repositories in it.
    pub folder: tempfile::TempDir,
    /// The head of every request, each starting with its site's name.
    pub heads: Mutex<Vec<String>>,
    /// Lets `/events` send its second event.
    go_on: Notify,
}

impl Sites {
    pub fn new() -> Self {
        Self {
            ca: Authority::load(&Authority::generate().unwrap()).unwrap(),
            folder: tempfile::tempdir().unwrap(),
            heads: Mutex::default(),
            go_on: Notify::new(),
        }
    }

    /// Serves one connection, as the site that the client names in its TLS hello.
    pub async fn serve(self: Arc<Self>, socket: TcpStream) -> std::io::Result<()> {
        socket.set_nodelay(true)?;
        let handshake = tokio_rustls::LazyConfigAcceptor::new(Default::default(), socket).await?;
        let site = handshake.client_hello().server_name().unwrap().to_owned();
        let tls_config = self.ca.server_for(&site.parse().unwrap()).unwrap();
        let socket = handshake.into_stream(tls_config).await?;
        let is_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");

        let service = hyper::service::service_fn(move |request| {
            let sites = self.clone();
            let site = site.clone();
            async move { Ok::<_, Infallible>(sites.answer(&site, request).await) }
        });
        let socket = TokioIo::new(socket);
        let served = if is_http2 {
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(socket, service)
                .await
        } else {
            http1::Builder::new()
                .serve_connection(socket, service)
                .with_upgrades()
                .await
        };
        served.map_err(std::io::Error::other)
    }

    async fn answer(self: Arc<Self>, site: &str, request: Request<Incoming>) -> Response {
        let head = format!(
            "{site} {:?} {}\n{}",
            request.version(),
            request.uri().path_and_query().unwrap(),
            header_lines(request.headers())
        );
        self.heads.lock().push(head.clone());

        let key = header(request.headers(), "authorization");
        let path = request.uri().path().to_owned();
        match (site, path.as_str()) {
            ("git.test", _) => git(self.folder.path().to_owned(), request).await,
            ("index.test", _) => file(&self.folder.path().join(&path[1..])),
            (_, "/echo") => ([("x-echo", key)], head).into_response(),
            (_, "/echo/split") => byte_by_byte(head),
            (_, "/echo/gzip") => {
                ([("content-encoding", "gzip")], gzip(head.as_bytes())).into_response()
            }
            (_, "/echo/base64") => BASE64_STANDARD.encode(head).into_response(),
            (_, "/away") => Redirect::temporary("https://other.test/echo").into_response(),
            (_, "/events") => self.two_events(),
            (_, "/go-on") => {
                self.go_on.notify_one();
                Response::default()
            }
            (_, "/digest") => crc32_of(request.into_body()).await,
            (_, "/zeros") => zeros(request.uri().query().unwrap().parse().unwrap()),
            (_, "/socket") => websocket(request, key),
            (_, "/test.Echo/Chat") => grpc_echo(request.into_body(), &key),
            (_, "/test.Echo/Missing") => grpc_not_found(),
            _ => "hello".into_response(),
        }
    }

    /// Sends one server-sent event, and a second once `/go-on` has been requested.
    fn two_events(self: Arc<Self>) -> Response {
        let first = stream::iter(["data: first\n\n"]);
        let second = stream::once(async move {
            self.go_on.notified().await;
            "data: second\n\n"
        });
        let body = Body::from_stream(first.chain(second).map(Ok::<_, Infallible>));
        ([("content-type", "text/event-stream")], body).into_response()
    }
}

/// The value of a header, or "" if there is none.
fn header(headers: &HeaderMap, name: &str) -> String {
    match headers.get(name) {
        Some(value) => value.to_str().unwrap().to_owned(),
        None => String::new(),
    }
}

/// Serves a file, or a folder's `index.html`.
fn file(path: &Path) -> Response {
    if let Ok(bytes) = std::fs::read(path) {
        return bytes.into_response();
    }
    match std::fs::read(path.join("index.html")) {
        Ok(page) => Html(page).into_response(),
        Err(_) => StatusCode::NOT_FOUND.into_response(),
    }
}

/// Sends each byte of a text as a chunk of its own.
fn byte_by_byte(text: String) -> Response {
    let chunks = stream::iter(text.into_bytes()).then(|byte| async move {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(vec![byte])
    });
    Body::from_stream(chunks).into_response()
}

async fn crc32_of(body: Incoming) -> Response {
    let mut sum = crc32fast::Hasher::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        sum.update(&chunk.unwrap());
    }
    sum.finalize().to_string().into_response()
}

fn zeros(mebibytes: usize) -> Response {
    const CHUNK: usize = 64 << 10;
    let chunk = Ok::<_, Infallible>(Bytes::from(vec![0; CHUNK]));
    let chunks = stream::repeat(chunk).take((mebibytes << 20) / CHUNK);
    Body::from_stream(chunks).into_response()
}

/// Sends each gRPC message back as it comes, and then the key in a last message and in a trailer.
fn grpc_echo(body: Incoming, key: &str) -> Response {
    // A message is a flag for compression, a length, and that many bytes.
    let mut last_message = vec![0u8];
    last_message.extend(u32::try_from(key.len()).unwrap().to_be_bytes());
    last_message.extend_from_slice(key.as_bytes());

    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    trailers.insert("x-seen", HeaderValue::from_str(key).unwrap());

    let echoes = body.into_data_stream().map(|data| data.map(Frame::data));
    let end = [
        Frame::data(Bytes::from(last_message)),
        Frame::trailers(trailers),
    ];
    let frames = echoes.chain(stream::iter(end.map(Ok)));
    let body = Body::new(StreamBody::new(frames));
    ([("content-type", "application/grpc")], body).into_response()
}

/// A gRPC error that comes in the headers, with no body.
fn grpc_not_found() -> Response {
    let headers = [
        ("content-type", "application/grpc"),
        ("grpc-status", "5"),
        ("grpc-message", "no such thing"),
    ];
    headers.into_response()
}

/// Accepts a WebSocket, which sends the key first and then repeats each message.
fn websocket(request: Request<Incoming>, key: String) -> Response {
    let accept = derive_accept_key(header(request.headers(), "sec-websocket-key").as_bytes());
    tokio::spawn(async move {
        let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut socket = WebSocketStream::from_raw_socket(socket, Role::Server, None).await;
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

/// Serves the repositories below `root` with git's own server, to a client that has the secret.
async fn git(root: PathBuf, request: Request<Incoming>) -> Response {
    let (head, body) = request.into_parts();
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{SECRET}")));
    if header(&head.headers, "authorization") != login {
        let challenge = [("www-authenticate", "Basic realm=\"git\"")];
        return (StatusCode::UNAUTHORIZED, challenge).into_response();
    }

    let body = body.collect().await.unwrap().to_bytes();
    let backend = git_backend(&root, &head);
    let running = tokio::task::spawn_blocking(move || run_cgi(backend, &body));
    running.await.unwrap()
}

fn git_backend(root: &Path, head: &Parts) -> Command {
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .env("GIT_HTTP_EXPORT_ALL", "1")
        .env("REMOTE_USER", "me")
        .env("REQUEST_METHOD", head.method.as_str())
        .env("PATH_INFO", head.uri.path())
        .env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (variable, name) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        backend.env(variable, header(&head.headers, name));
    }
    backend
}

/// Runs a CGI program, whose output is headers, a blank line and a body.
fn run_cgi(mut program: Command, input: &[u8]) -> Response {
    program.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = program.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap().stdout;

    let end_of_head = memchr::memmem::find(&output, b"\r\n\r\n").unwrap() + 4;
    let (head, body) = output.split_at(end_of_head);
    let mut response = Response::builder();
    for line in str::from_utf8(head).unwrap().lines() {
        if let Some((name, value)) = line.split_once(": ") {
            response = response.header(name, value);
        }
    }
    response.body(Body::from(body.to_vec())).unwrap()
}
