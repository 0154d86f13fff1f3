//! The operator's upstream proxy: HTTP's `CONNECT`, in the clear or over TLS, or SOCKS5.

use std::io;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::rt::TokioIo;
use secrecy::{ExposeSecret, SecretString};
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use crate::{Error, Host, Io, Rule};

pub struct Proxy {
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) tls: bool,
    socks: bool,
    login: Option<(String, SecretString)>,
    /// Whether it is given names. Guarding addresses is then its job, since none is seen here.
    pub resolves: bool,
    /// Hosts that are dialled directly.
    pub bypass: Vec<Rule>,
}

impl FromStr for Proxy {
    type Err = Error;

    /// No error repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || {
            Error::Invalid(
                "it is not of the form http://, https:// or socks5://[USER:PASSWORD@]HOST[:PORT]"
                    .into(),
            )
        };
        let url = url::Url::parse(text).map_err(|_| malformed())?;
        let socks = matches!(url.scheme(), "socks5" | "socks5h");
        if !(socks || matches!(url.scheme(), "http" | "https")) || url.path().len() > 1 {
            return Err(malformed());
        }
        let decode = |text| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .into_owned()
        };
        let login = (
            decode(url.username()),
            decode(url.password().unwrap_or_default()).into(),
        );
        Ok(Self {
            host: url
                .host_str()
                .and_then(|host| host.parse().ok())
                .ok_or_else(malformed)?,
            port: url.port_or_known_default().unwrap_or(1080),
            tls: url.scheme() == "https",
            socks,
            login: Some(login).filter(|(user, _)| !user.is_empty()),
            resolves: url.scheme() == "socks5h",
            bypass: Vec::new(),
        })
    }
}

impl Proxy {
    pub(super) fn is_for(&self, host: &Host, port: u16) -> bool {
        !self
            .bypass
            .iter()
            .any(|rule| rule.covers(host) && rule.ports.is_none_or(|ports| ports.contains(port)))
    }

    /// Makes `socket`, which leads to the proxy, lead to `host`.
    pub(super) async fn open(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
        port: u16,
    ) -> io::Result<Box<dyn Io>> {
        let opened = if self.socks {
            self.socks(socket, host, port).await
        } else {
            self.connect(socket, host, port).await
        };
        opened.map_err(|error| io::Error::other(format!("the operator's proxy failed: {error}")))
    }

    async fn socks(&self, socket: Box<dyn Io>, host: &Host, port: u16) -> io::Result<Box<dyn Io>> {
        let name = || TargetAddr::Domain(host.as_str().into(), port);
        let target = host
            .address()
            .map_or_else(name, |address| TargetAddr::Ip((address, port).into()));
        let stream = match &self.login {
            None => Socks5Stream::connect_with_socket(socket, target).await,
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(
                    socket,
                    target,
                    user,
                    password.expose_secret(),
                )
                .await
            }
        };
        Ok(stream.map_err(io::Error::other)?.into_inner())
    }

    async fn connect(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
        port: u16,
    ) -> io::Result<Box<dyn Io>> {
        let target = format!("{}:{port}", host.bracketed());
        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some((user, password)) = &self.login {
            let token = BASE64_STANDARD.encode(format!("{user}:{}", password.expose_secret()));
            request = request.header(PROXY_AUTHORIZATION, format!("Basic {token}"));
        }
        let request = request
            .body(Empty::<Bytes>::new())
            .map_err(io::Error::other)?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket))
            .await
            .map_err(io::Error::other)?;
        let asked = async move {
            let reply = sender
                .send_request(request)
                .await
                .map_err(io::Error::other)?;
            if !reply.status().is_success() {
                return Err(io::Error::other(format!("it answered {}", reply.status())));
            }
            hyper::upgrade::on(reply).await.map_err(io::Error::other)
        };
        let (tunnel, ()) = tokio::try_join!(asked, async {
            connection.with_upgrades().await.map_err(io::Error::other)
        })?;
        Ok(Box::new(TokioIo::new(tunnel)))
    }
}
