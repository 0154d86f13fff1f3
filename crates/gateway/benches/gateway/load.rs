//! The client and the origin. Every reply is checked, so a proxy that skips its work fails the run.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use dormouse_gateway::{Authority, parse_roots};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{HOST, ROUND_TIME, SECRET};

const CONNECTIONS: usize = 16;
const PIECE: usize = 64 * 1024;
const LARGE: usize = 64 << 20;

type Body = BoxBody<Bytes, Infallible>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Requests,
    Download,
    Upload,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
}

/// Keeps TLS from making a system call for each 4 KiB. The link has such a buffer too.
pub fn buffered(socket: TcpStream) -> BufReader<TcpStream> {
    BufReader::with_capacity(PIECE, socket)
}

/// A large body of random letters and digits, which are harder to search than zeros would be.
fn large() -> Body {
    static TEXT: LazyLock<Bytes> = LazyLock::new(|| {
        let numbers = std::iter::successors(Some(1u32), |last| {
            Some(last.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
        });
        numbers
            .map(|number| number.to_be_bytes()[0])
            .filter(u8::is_ascii_alphanumeric)
            .take(PIECE)
            .collect()
    });
    StreamBody::new(futures_util::stream::iter(
        (0..LARGE / PIECE).map(|_| Ok(Frame::data(TEXT.clone()))),
    ))
    .boxed()
}

async fn length_of(mut body: Incoming) -> hyper::Result<usize> {
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        length += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(length)
}

async fn answer(request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let has_secret = request
        .headers()
        .get("x-api-key")
        .is_some_and(|key| key == SECRET);
    ensure!(has_secret, "the secret was not swapped in");
    let body = if request.uri().path() == "/large" {
        large()
    } else {
        let received = length_of(request.into_body()).await?;
        Full::from(format!("{SECRET} {received:<1000}")).boxed()
    };
    Ok(Response::builder()
        .header("content-type", "text/plain")
        .body(body)?)
}

/// Starts the origin, and returns its port.
pub async fn start_origin(ca: &Authority) -> anyhow::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    let tls = TlsAcceptor::from(ca.server_for(&HOST.parse()?)?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(tls.clone(), socket));
        }
    });
    Ok(port)
}

async fn serve(tls: TlsAcceptor, socket: TcpStream) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let socket = tls.accept(buffered(socket)).await?;
    let is_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
    let socket = TokioIo::new(socket);
    let service = hyper::service::service_fn(answer);
    if is_http2 {
        server::conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(socket, service)
            .await?;
    } else {
        server::conn::http1::Builder::new()
            .serve_connection(socket, service)
            .await?;
    }
    Ok(())
}

/// A proxy, or the origin itself, as the client reaches it.
#[derive(Clone)]
pub struct Target {
    from: Ipv4Addr,
    port: u16,
    tls: TlsConnector,
    /// The key that the client sends, and that it must see in replies.
    key: &'static str,
}

enum Sender {
    Http1(client::conn::http1::SendRequest<Body>),
    Http2(client::conn::http2::SendRequest<Body>),
}

impl Target {
    pub fn new(port: u16, ca: &str, key: &'static str) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(parse_roots(ca.as_bytes())?);
        let config = rustls::ClientConfig::builder_with_provider(dormouse_gateway::crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self {
            from: Ipv4Addr::LOCALHOST,
            port,
            tls: Arc::new(config).into(),
            key,
        })
    }

    pub fn coming_from(self, from: Ipv4Addr) -> Self {
        Self { from, ..self }
    }

    /// Requests or megabytes a second, on connections that have each been used do_work already.
    pub async fn rate(&self, work: Work, version: Version) -> anyhow::Result<f64> {
        let (connections, amount_each_time) = match work {
            Work::Requests => (CONNECTIONS, 1.0),
            Work::Download | Work::Upload => (1, LARGE as f64 / 1e6),
        };
        let mut senders = Vec::new();
        for _ in 0..connections {
            let mut sender = self.connect(version).await?;
            self.do_work(&mut sender, Work::Requests).await?;
            senders.push(sender);
        }
        let started = Instant::now();
        let repeat = async |mut sender| {
            let mut done = 0.0;
            while started.elapsed() < ROUND_TIME {
                self.do_work(&mut sender, work).await?;
                done += amount_each_time;
            }
            anyhow::Ok(done)
        };
        let done = futures_util::future::try_join_all(senders.into_iter().map(repeat)).await?;
        Ok(done.iter().sum::<f64>() / started.elapsed().as_secs_f64())
    }

    /// The times of 500 requests that come 5 ms apart, in milliseconds.
    pub async fn delays(&self) -> anyhow::Result<Vec<f64>> {
        let mut sender = self.connect(Version::Http1).await?;
        let mut delays = Vec::new();
        for _ in 0..500 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let started = Instant::now();
            self.do_work(&mut sender, Work::Requests).await?;
            delays.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        Ok(delays)
    }

    /// Asks as fast as it can, and connects again whenever it is refused.
    pub async fn flood(&self) {
        let until_refused = async || {
            let mut sender = self.connect(Version::Http1).await?;
            while self.do_work(&mut sender, Work::Requests).await.is_ok() {}
            anyhow::Ok(())
        };
        let clients = (0..CONNECTIONS).map(|_| async { while until_refused().await.is_ok() {} });
        futures_util::future::join_all(clients).await;
    }

    /// Starts `count` downloads on as many connections, and reads none. They last until the result
    /// is dropped.
    pub async fn hoard(&self, count: u32, version: Version) -> anyhow::Result<impl Sized + use<>> {
        let mut held = Vec::new();
        for _ in 0..count {
            let mut sender = self.connect(version).await?;
            let reply = self
                .send(&mut sender, "GET", "/large", Body::default())
                .await?;
            held.push((reply, sender));
        }
        Ok(held)
    }

    async fn connect(&self, version: Version) -> anyhow::Result<Sender> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((self.from, 0).into())?;
        let socket = socket
            .connect((Ipv4Addr::LOCALHOST, self.port).into())
            .await?;
        socket.set_nodelay(true)?;
        let protocol = match version {
            Version::Http1 => "http/1.1",
            Version::Http2 => "h2",
        };
        let tls = self.tls.with_alpn(vec![protocol.into()]);
        let socket = TokioIo::new(tls.connect(HOST.try_into()?, buffered(socket)).await?);
        if version == Version::Http2 {
            let (sender, connection) = client::conn::http2::Builder::new(TokioExecutor::new())
                .max_frame_size(64 * 1024)
                .handshake(socket)
                .await?;
            tokio::spawn(connection);
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) = client::conn::http1::Builder::new()
            .max_buf_size(PIECE)
            .handshake(socket)
            .await?;
        tokio::spawn(connection);
        Ok(Sender::Http1(sender))
    }

    async fn send(
        &self,
        sender: &mut Sender,
        method: &str,
        path: &str,
        body: Body,
    ) -> anyhow::Result<Response<Incoming>> {
        let request = Request::builder()
            .method(method)
            .header("x-api-key", self.key);
        let reply = match sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender
                    .send_request(request.uri(path).header("host", HOST).body(body)?)
                    .await?
            }
            Sender::Http2(sender) => {
                sender
                    .send_request(request.uri(format!("https://{HOST}{path}")).body(body)?)
                    .await?
            }
        };
        ensure!(reply.status() == 200, "the reply is {}", reply.status());
        Ok(reply)
    }

    /// Does `work` once, and checks the reply.
    async fn do_work(&self, sender: &mut Sender, work: Work) -> anyhow::Result<()> {
        let (method, path, body, sent) = match work {
            Work::Requests => ("GET", "/", Body::default(), 0),
            Work::Download => ("GET", "/large", Body::default(), 0),
            Work::Upload => ("PUT", "/", large(), LARGE),
        };
        let reply = self.send(sender, method, path, body).await?;
        let is_right = match work {
            // Waking a task costs less than waking the runtime's main future.
            Work::Download => tokio::spawn(length_of(reply.into_body())).await?? == LARGE,
            Work::Requests | Work::Upload => {
                let body = reply.collect().await?.to_bytes();
                body.trim_ascii_end() == format!("{} {sent}", self.key).as_bytes()
            }
        };
        ensure!(is_right, "the reply is cut short, or shows the secret");
        Ok(())
    }
}
