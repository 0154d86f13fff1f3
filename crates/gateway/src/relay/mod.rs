//! Relays a guest's HTTP requests to one host. Bodies stream in both directions.
//!
//! A request comes from `server`, is checked and given its secrets in `request`, and is sent by
//! `pool`. Its reply is scrubbed of secrets in `scrub_head` and `scrub_body`.

mod body;
mod download;
mod exchange;
mod fenced;
mod grpc;
mod heads;
mod inflate;
mod pool;
mod request;
mod scrub_body;
mod scrub_head;
mod server;
mod upgrade;
mod upload;
mod websocket;

use std::sync::Arc;

use hyper::body::{Body as _, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, SET_COOKIE};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;

use self::body::{Body, Reply};
use self::download::Download;
use self::exchange::Exchange;
use self::fenced::Rejection;
use self::pool::{Pool, PooledConnection};
use self::request::ReplyRules;
use self::server::{GuestBody, Server};
pub use self::server::{refusal_of_unreadable, refuse};
use self::upgrade::Upgraded;
use self::upload::Upload;
use crate::Io;
use crate::audit::{Kind, Record, truncate};
use crate::connection::Connection;
use crate::refusal::Refusal;
use crate::sniff::HttpVersion;

/// How the guest's requests reach the gateway. Only those over [`Transport::Tls`] get secrets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Clear,
    /// TLS whose hello named no server.
    NamelessTls,
    Tls,
}

pub struct Relay {
    connection: Arc<Connection>,
    transport: Transport,
    version: HttpVersion,
    server: Arc<Server>,
    pool: Arc<Pool>,
    /// Set once the connection has switched from HTTP to another protocol.
    upgraded: Mutex<Option<Upgraded>>,
}

impl Relay {
    /// Relays requests until the guest's connection ends. `spare` is a connection upstream on
    /// which nothing has been sent yet.
    pub async fn serve(
        connection: Arc<Connection>,
        guest: Box<dyn Io>,
        transport: Transport,
        version: HttpVersion,
        spare: Option<Box<dyn Io>>,
    ) -> hyper::Result<()> {
        let server = Server::new(version);
        let _stop_tasks = server.tasks.stop_on_drop();
        let pool = Pool::new(
            connection.clone(),
            server.tasks.clone(),
            transport,
            version,
            spare,
        );
        let relay = Arc::new(Self {
            connection,
            transport,
            version,
            server: server.clone(),
            pool,
            upgraded: Mutex::default(),
        });

        let answering = relay.clone();
        server
            .serve(guest, move |request| answering.clone().answer(request))
            .await?;

        let upgraded = relay.upgraded.lock().take();
        if let Some(upgraded) = upgraded
            && let Err(error) = upgraded.carry().await
        {
            // Either side may end such a connection in any way.
            tracing::debug!(host = %relay.connection.host, %error, "upgraded connection ended");
        }
        Ok(())
    }

    /// Answers one request, with the upstream's reply or with a refusal, and logs it.
    async fn answer(self: Arc<Self>, request: Request<GuestBody>) -> Reply {
        let record = self.begin_record(&request);
        let is_grpc = heads::is_grpc(request.headers());
        let reply = match self.forward(request, &record).await {
            Ok(reply) => reply,
            Err(Rejection {
                refusal,
                git_report,
            }) => {
                record.refuse(&refusal);
                match git_report {
                    Some(report) => reply_to_push(report),
                    None => self.server.explain(&refusal, is_grpc),
                }
            }
        };

        let status = reply.status().as_u16();
        record.update(|entry| entry.status = Some(status));
        tracing::debug!(
            sandbox = self.connection.sandbox.grant.name(),
            host = %self.connection.host,
            status,
            "request answered"
        );
        reply
    }

    fn begin_record(&self, request: &Request<GuestBody>) -> Arc<Record> {
        let Connection {
            sandbox,
            host,
            port,
            ..
        } = &*self.connection;
        let record = Record::new(&sandbox.log, Kind::Request, host.as_str(), *port);
        record.update(|entry| {
            entry.inspected = true;
            entry.protocol = Some(self.version.name().into());
            entry.method = Some(truncate(request.method().as_str()));
            entry.path = Some(truncate(request.uri().path()));
        });
        record
    }

    async fn forward(
        &self,
        mut request: Request<GuestBody>,
        record: &Arc<Record>,
    ) -> Result<Reply, Rejection> {
        let permit = self.connection.sandbox.quota.admit_request()?;
        let guest_upgrade = request.extensions_mut().remove::<OnUpgrade>();
        let (mut head, mut body) = request.into_parts();
        let prepared =
            request::prepare(&self.connection, self.transport, &mut head, &mut body).await?;
        record.update(|entry| entry.secrets.clone_from(&prepared.used_secrets));

        let exchange = Exchange::new(
            self.connection.clone(),
            record.clone(),
            permit,
            prepared.used_secrets,
        );
        let upload = Upload::new(prepared.checked_body, body, exchange.clone());
        let rules = prepared.reply_rules;
        let (reply, checkout) = match self.pool.send(head, upload, rules.upgrade).await {
            Ok(sent) => sent,
            Err(refusal) => {
                exchange.report(&refusal.reason);
                return Err(refusal.into());
            }
        };
        exchange.report_bad_status(reply.status());

        let reply = if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.switch_protocols(reply, guest_upgrade, &rules, record)?
        } else {
            self.stream_reply(reply, checkout, &rules, &exchange)
                .await?
        };
        Ok(finish_head(reply, &rules, &exchange))
    }

    /// Arranges for the connection to go on in another protocol, once the guest has the reply.
    fn switch_protocols(
        &self,
        mut reply: Response<Incoming>,
        guest: Option<OnUpgrade>,
        rules: &ReplyRules,
        record: &Arc<Record>,
    ) -> Result<Reply, Refusal> {
        let upstream = reply.extensions_mut().remove::<OnUpgrade>();
        let (Some(kind), Some(guest), Some(upstream)) = (rules.upgrade, guest, upstream) else {
            let host = &self.connection.host;
            return Err(Refusal::unreachable(host, "it switched protocols unasked"));
        };
        *self.upgraded.lock() = Some(Upgraded {
            kind,
            guest,
            upstream,
            echoes: rules.echoes.clone(),
            record: record.clone(),
        });
        Ok(reply.map(|_| Body::default()))
    }

    async fn stream_reply(
        &self,
        reply: Response<Incoming>,
        checkout: PooledConnection,
        rules: &ReplyRules,
        exchange: &Arc<Exchange>,
    ) -> Result<Reply, Refusal> {
        let (mut head, body) = reply.into_parts();
        let body = scrub_body::scrub(&mut head, body, &rules.echoes, rules.accepts_gzip).await;
        let body = body.map_err(|error| Refusal::unreachable(&self.connection.host, error))?;
        heads::prepare_reply(&mut head);

        let download = Download::new(
            body,
            exchange.clone(),
            checkout,
            self.server.pending_reply(),
        );
        Ok(Response::from_parts(head, Body::new(download)))
    }
}

/// Makes the last changes to the head of a reply from upstream.
fn finish_head(reply: Reply, rules: &ReplyRules, exchange: &Arc<Exchange>) -> Reply {
    let (mut head, body) = reply.into_parts();
    scrub_head::scrub(&mut head, &rules.echoes);
    // A session that the token has opened would have no fence.
    if rules.is_fenced {
        head.headers.remove(SET_COOKIE);
    }
    if body.is_end_stream() {
        exchange.keep_until_head_is_sent(&mut head.headers);
    }
    Response::from_parts(head, body)
}

fn reply_to_push(git_report: Vec<u8>) -> Reply {
    let content_type = HeaderValue::from_static("application/x-git-receive-pack-result");
    let mut reply = Response::new(body::full(git_report.into()));
    reply.headers_mut().insert(CONTENT_TYPE, content_type);
    reply
}
