//! The operator's upstream proxy: HTTP's `CONNECT`, in the clear or over TLS, or SOCKS5.

use std::io;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use crate::{Error, Host, Io, Rule};

const DEFAULT_SOCKS_PORT: u16 = 1080;

pub struct Proxy {
    pub(super) host: Host,
    pub(super) port: u16,
    protocol: Protocol,
    login: Option<Login>,
    /// Whether the proxy is given names. Guarding addresses is then its job, since the gateway
    /// sees none.
    pub resolves: bool,
    /// Hosts that are dialed directly.
    pub bypass: Vec<Rule>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Http,
    Https,
    Socks5,
}

struct Login {
    user: String,
    password: SecretString,
}

impl FromStr for Proxy {
    type Err = Error;

    /// No error repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let url = url::Url::parse(text).map_err(|_| malformed())?;
        let protocol = match url.scheme() {
            "http" => Protocol::Http,
            "https" => Protocol::Https,
            "socks5" | "socks5h" => Protocol::Socks5,
            _ => return Err(malformed()),
        };
        if url.path().len() > 1 {
            return Err(malformed());
        }
        let host = url.host_str().ok_or_else(malformed)?;

        let password = url.password().unwrap_or_default();
        let login = match url.username() {
            "" => None,
            user => Some(Login {
                user: percent_decode_str(user).decode_utf8_lossy().into_owned(),
                password: percent_decode_str(password)
                    .decode_utf8_lossy()
                    .into_owned()
                    .into(),
            }),
        };
        Ok(Self {
            host: host.parse().map_err(|_| malformed())?,
            port: url.port_or_known_default().unwrap_or(DEFAULT_SOCKS_PORT),
            protocol,
            login,
            resolves: url.scheme() == "socks5h",
            bypass: Vec::new(),
        })
    }
}

fn malformed() -> Error {
    let reason = "it is not of the form http://, https:// or socks5://[USER:PASSWORD@]HOST[:PORT]";
    Error::Invalid(reason.into())
}

impl Proxy {
    pub(super) fn uses_tls(&self) -> bool {
        self.protocol == Protocol::Https
    }

    /// Whether connections to this host and port go through the proxy.
    pub(super) fn is_for(&self, host: &Host, port: u16) -> bool {
        !self.bypass.iter().any(|rule| rule.covers(host, port))
    }

    /// Turns `socket`, which leads to the proxy, into a connection to `host`.
    pub(super) async fn tunnel(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
        port: u16,
    ) -> io::Result<Box<dyn Io>> {
        let tunnel = match self.protocol {
            Protocol::Socks5 => self.socks_tunnel(socket, host, port).await,
            Protocol::Http | Protocol::Https => self.http_tunnel(socket, host, port).await,
        };
        tunnel.map_err(|error| io::Error::other(format!("the operator's proxy failed: {error}")))
    }

    async fn socks_tunnel(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
        port: u16,
    ) -> io::Result<Box<dyn Io>> {
        let target = match host.address() {
            Some(address) => TargetAddr::Ip((address, port).into()),
            None => TargetAddr::Domain(host.as_str().into(), port),
        };
        let stream = match &self.login {
            None => Socks5Stream::connect_with_socket(socket, target).await,
            Some(Login { user, password }) => {
                let password = password.expose_secret();
                Socks5Stream::connect_with_password_and_socket(socket, target, user, password).await
            }
        };
        Ok(stream.map_err(io::Error::other)?.into_inner())
    }

    async fn http_tunnel(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
        port: u16,
    ) -> io::Result<Box<dyn Io>> {
        let request = self.connect_request(host, port).map_err(io::Error::other)?;
        let handshake = http1::handshake(TokioIo::new(socket)).await;
        let (sender, connection) = handshake.map_err(io::Error::other)?;

        let driving = async { connection.with_upgrades().await.map_err(io::Error::other) };
        let (tunnel, ()) = tokio::try_join!(request_tunnel(sender, request), driving)?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }

    fn connect_request(
        &self,
        host: &Host,
        port: u16,
    ) -> hyper::http::Result<Request<Empty<Bytes>>> {
        let target = format!("{}:{port}", host.bracketed());
        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some(Login { user, password }) = &self.login {
            let token = BASE64_STANDARD.encode(format!("{user}:{}", password.expose_secret()));
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {token}"));
        }
        request.body(Empty::new())
    }
}

async fn request_tunnel(
    mut sender: SendRequest<Empty<Bytes>>,
    request: Request<Empty<Bytes>>,
) -> io::Result<Upgraded> {
    let reply = sender
        .send_request(request)
        .await
        .map_err(io::Error::other)?;
    if !reply.status().is_success() {
        return Err(io::Error::other(format!("it answered {}", reply.status())));
    }
    hyper::upgrade::on(reply).await.map_err(io::Error::other)
}
