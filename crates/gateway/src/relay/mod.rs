//! Relays a guest's HTTP requests to one host: each is judged, given its secrets, sent, and its reply cleaned.
//! Bodies stream in both directions.

mod body;
mod echo;
mod fenced;
mod grpc;
mod heads;
mod inflate;
mod pool;
mod server;
mod websocket;

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use hyper::body::Body as _;
use hyper::header::{SET_COOKIE, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;

use self::body::{Body, Download, Exchange, Upload};
use self::fenced::Stopped;
use self::heads::Upgrade;
use self::pool::Pool;
use self::server::{Reply, Sent, Server};
pub use self::server::{refuse, unreadable};
use crate::audit::{Record, clip};
use crate::connection::Connection;
use crate::policy::Access;
use crate::refusal::Refusal;
use crate::secrets::{self, Echoes};
use crate::tap::{Meter, Tap};
use crate::{Fence, Io, lock};

/// How the guest's requests reach us.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// A request that the guest was willing to send like this gets no secret.
    Clear,
    /// Nor does one whose TLS named no server.
    NamelessTls,
    Tls,
}

type Upgraded = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

pub struct Relay {
    connection: Arc<Connection>,
    transport: Transport,
    server: Arc<Server>,
    pool: Arc<Pool>,
    /// What the connection goes on as, once it is no longer HTTP.
    upgraded: Mutex<Option<Upgraded>>,
}

pub fn protocol(h2: bool) -> &'static str {
    if h2 { "h2" } else { "http/1.1" }
}

impl Relay {
    /// `spare` is a connection upstream on which nothing has been said yet.
    pub async fn serve(
        connection: Arc<Connection>,
        guest: Box<dyn Io>,
        transport: Transport,
        h2: bool,
        spare: Option<Box<dyn Io>>,
    ) -> hyper::Result<()> {
        let (server, _stop_tasks) = Server::new(h2);
        let pool = Pool::new(
            connection.clone(),
            server.tasks.clone(),
            transport != Transport::Clear,
            h2,
            spare,
        );
        let relay = Arc::new(Self {
            connection,
            transport,
            server: server.clone(),
            pool,
            upgraded: Mutex::default(),
        });
        let answering = relay.clone();
        server
            .serve(guest, move |request| answering.clone().answer(request))
            .await?;
        let upgraded = lock(&relay.upgraded).take();
        if let Some(upgraded) = upgraded {
            let _ = upgraded.await; // Either side may end it in any way.
        }
        Ok(())
    }

    async fn answer(self: Arc<Self>, request: Request<Sent>) -> Reply {
        let Connection {
            outlet, host, port, ..
        } = &*self.connection;
        let record = Record::new(&outlet.log, "request", host.as_str(), *port);
        record.note(|entry| {
            (entry.inspected, entry.protocol) = (
                true,
                Some(protocol(request.version() == Version::HTTP_2).into()),
            );
            (entry.method, entry.path) = (
                Some(clip(request.method().as_str())),
                Some(clip(request.uri().path())),
            );
        });
        let is_grpc = heads::is_grpc(request.headers());
        let reply = self
            .relay(request, &record)
            .await
            .unwrap_or_else(|refusal| {
                record.refuse(&refusal);
                self.server.explain(&refusal, is_grpc)
            });
        record.note(|entry| entry.status = Some(reply.status().as_u16()));
        reply
    }

    async fn relay(
        &self,
        mut request: Request<Sent>,
        record: &Arc<Record>,
    ) -> Result<Reply, Refusal> {
        let Connection {
            outlet, host, port, ..
        } = &*self.connection;
        let place = outlet.quota.request()?;
        let from_guest = request.extensions_mut().remove::<OnUpgrade>();
        let (mut head, mut body) = request.into_parts();
        let methods = heads::check(&mut head, host)?;
        let terms = self.connection.terms().await?;
        let mut echoes = Echoes::of(terms.keys_for(host));
        let keys = || {
            terms
                .keys_for(host)
                .filter(|_| self.transport == Transport::Tls)
        };
        // A secret is never sent in the clear, and its placeholder would only mislead.
        let is_secret = |value: &str| {
            terms
                .keys_for(host)
                .any(|key| value.contains(&key.secret.placeholder))
        };
        terms.judge.set_headers(host, &mut head.headers, |value| {
            self.transport == Transport::Tls || !is_secret(value)
        });
        // A fence comes before the policy, since no rule that the owner could be asked for would open it.
        // Its paths are open for its sake alone, so they are no way out with someone else's token either.
        let is_only_way = |fence: &Fence| {
            fence.opens(host, *port, head.uri.path())
                && terms.judge.request(host, *port, &head.method, "/").is_err()
        };
        let fence = keys()
            .find_map(|key| {
                key.secret
                    .fence
                    .as_ref()
                    .filter(|fence| key.signs_in(&head.headers) || is_only_way(fence))
            })
            .cloned();
        let refuse = |fence: &Fence, what| Refusal::forbidden(fence.refusal(what));
        let content = fence.as_ref().map(|fence| {
            fence
                .check_head(host, *port, &head)
                .map_err(|what| refuse(fence, what))
        });
        let fence = content.transpose()?.zip(fence);
        let mut access = Access::ByRequest;
        for method in methods {
            access = self
                .connection
                .obey(terms.judge.request(host, *port, &method, head.uri.path()))
                .await?;
        }
        self.connection.note_use(&terms);

        if fence.is_some() {
            head.headers.remove(UPGRADE);
        }
        let upgrade =
            heads::prepare_request(&mut head, echoes.is_empty() && access == Access::Whole);
        let mut ahead = Bytes::new();
        if let Some((content, fence)) = &fence {
            ahead = match fenced::check(
                &self.connection,
                &terms,
                fence,
                *content,
                &mut head.headers,
                &mut body,
            )
            .await
            {
                Ok(ahead) => ahead,
                Err(Stopped { reason, reply }) => {
                    let refusal = Refusal::forbidden(reason);
                    return reply.inspect(|_| record.refuse(&refusal)).ok_or(refusal);
                }
            };
        }
        let checked = fence.as_ref().map(|(_, fence)| fence);
        let keys =
            keys().filter(|key| key.secret.fence.is_none() || key.secret.fence.as_ref() == checked);
        let used = secrets::swap(&mut head, keys, &mut echoes)?;
        let takes_gzip = !echoes.is_empty() && echo::ask_for_readable(&mut head.headers);
        record.note(|entry| entry.secrets.clone_from(&used));
        drop(terms);

        let exchange = Exchange::new(self.connection.clone(), record.clone(), place, used);
        let sent = self
            .pool
            .send(
                head,
                Upload::new(ahead, body, exchange.clone()),
                upgrade.is_some(),
            )
            .await;
        let (mut reply, line) = sent.inspect_err(|refusal| exchange.report(&refusal.reason))?;
        exchange.answered(reply.status());
        let from_upstream = reply.extensions_mut().remove::<OnUpgrade>();
        let (mut head, body) = reply.into_parts();
        let cannot = |why: &str| Refusal::unreachable(host, why);
        let body = if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let both = upgrade.zip(from_guest.zip(from_upstream));
            let (upgrade, both) = both.ok_or_else(|| cannot("it switched protocols unasked"))?;
            *lock(&self.upgraded) = Some(Box::pin(join(
                upgrade,
                both,
                echoes.clone(),
                record.clone(),
            )));
            Body::default()
        } else {
            let body = echo::clean_body(&mut head, body, &echoes, takes_gzip)
                .await
                .map_err(|why| cannot(&why))?;
            heads::prepare_reply(&mut head);
            Body::new(Download::new(
                body,
                exchange.clone(),
                line,
                self.server.busy(),
            ))
        };
        echo::clean_head(&mut head, &echoes);
        // A session that the token has opened would have no fence.
        if fence.is_some() {
            head.headers.remove(SET_COOKIE);
        }
        if body.is_end_stream() {
            body::tie_to_head(&mut head.headers, &exchange);
        }
        Ok(Response::from_parts(head, body))
    }
}

async fn join(
    upgrade: Upgrade,
    both: (OnUpgrade, OnUpgrade),
    echoes: Echoes,
    record: Arc<Record>,
) -> io::Result<()> {
    let (guest, upstream) = tokio::try_join!(both.0, both.1).map_err(io::Error::other)?;
    record.note(|entry| {
        entry.protocol = Some(
            if upgrade == Upgrade::WebSocket {
                "websocket"
            } else {
                "tcp"
            }
            .into(),
        )
    });
    record.write(true);
    let (mut guest, mut upstream) = (
        Tap::new(TokioIo::new(guest), Meter(record)),
        TokioIo::new(upstream),
    );
    if echoes.is_empty() {
        return tokio::io::copy_bidirectional(&mut guest, &mut upstream)
            .await
            .map(drop);
    }
    websocket::join(guest, upstream, &echoes).await
}
