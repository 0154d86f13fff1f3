//! Where a sandbox's connections enter the gateway, and where the server acts in a sandbox's name.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use rustls::pki_types::ServerName;
use tokio::sync::watch;

use crate::audit::{Kind, Log, Record};
use crate::client::{destination, send_on};
use crate::connection::Connection;
use crate::limits::Quota;
use crate::refusal::Refusal;
use crate::sandbox::Sandbox;
use crate::tap::{Meter, Peekable, Tap};
use crate::{EgressGrant, Gateway, Host, Io, RequestError, dispatch};

/// A connection that lasts this long is logged as open, so that it can be seen before its end.
const LOG_AS_OPEN_AFTER: Duration = Duration::from_secs(1);
const PIPE_BUFFER: usize = 64 * 1024;

/// A running sandbox's way out, which serves all of its outbound connections.
pub struct SandboxEgress {
    sandbox: Arc<Sandbox>,
}

impl SandboxEgress {
    pub fn new(gateway: Arc<Gateway>, grant: Arc<dyn EgressGrant>, log: Arc<Log>) -> Arc<Self> {
        let quota = Quota::new(gateway.limits);
        let sandbox = Arc::new(Sandbox {
            gateway,
            grant,
            log,
            quota,
        });
        Arc::new(Self { sandbox })
    }

    /// Serves a guest's connection until it ends. `host` comes from the guest and is not trusted.
    pub async fn serve(self: Arc<Self>, host: &str, port: u16, guest: impl Io) -> io::Result<()> {
        let sandbox = &self.sandbox;
        let record = Record::new(&sandbox.log, Kind::Connection, host, port);
        let guest: Box<dyn Io> = Box::new(Tap::new(guest, Meter(record.clone())));
        // The permit is held until the connection ends.
        let permit = sandbox.quota.admit_connection().await;
        let mut changes = sandbox.grant.changes();

        if permit.is_ok() && port == 80 && sandbox.grant.has_service(host) {
            sandbox.grant.serve(host, guest).await;
            return Ok(());
        }
        let host = match host.parse::<Host>() {
            Ok(host) => host,
            Err(error) => {
                let refusal = Refusal::forbidden(error.to_string());
                record.refuse(&refusal);
                return dispatch::refuse_in_text(guest, &refusal).await;
            }
        };

        let guest = Peekable::wrap(guest);
        let connection = Connection::new(sandbox.clone(), host, port, record);
        let admitted = match &permit {
            Ok(_) => connection.admit().await,
            Err(refusal) => Err(refusal.clone()),
        };
        let (config, access) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return dispatch::refuse(&connection, guest, refusal).await,
        };

        tracing::debug!(
            sandbox = sandbox.grant.name(),
            host = %connection.host,
            port,
            ?access,
            "connection admitted"
        );
        tokio::select! {
            done = dispatch::carry(&connection, guest, config, access) => done,
            () = until_revoked(&connection, &mut changes) => Ok(()),
            () = log_as_open(&connection.record) => Ok(()),
        }
    }

    /// Checks a request that is to be made elsewhere in the sandbox's name against its policy.
    /// With no `method`, it checks any connection to the host.
    ///
    /// A refusal is logged, and put to the owner, as the sandbox's own would be.
    pub async fn admits(
        &self,
        host: &str,
        port: u16,
        method: Option<&str>,
        path: &str,
    ) -> Result<(), RequestError> {
        let sandbox = &self.sandbox;
        let parsed_host = host.parse::<Host>().map_err(RequestError::malformed)?;
        let config = sandbox.grant.egress_config().await;
        let config = config.map_err(|error| RequestError::Unreachable(error.to_string()))?;

        let decision = match method {
            Some(method) => {
                let method = method.parse::<Method>().map_err(RequestError::malformed)?;
                config
                    .policy
                    .check_request(&parsed_host, port, &method, path)
            }
            None => config.policy.check_connection(&parsed_host, port),
        };
        if let Err(denial) = decision {
            let refusal = sandbox.report_denial(denial, &parsed_host).await;
            Record::new(&sandbox.log, Kind::Connection, host, port).refuse(&refusal);
            return Err(RequestError::from_refusal(refusal));
        }
        sandbox.use_one_time_rules(&config, &parsed_host, port);
        Ok(())
    }

    /// Makes a request as a program in the sandbox would: under its policy, and in its audit log.
    pub async fn request(
        self: Arc<Self>,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, RequestError> {
        let is_https = request.uri().scheme_str() == Some("https");
        let default_port = if is_https { 443 } else { 80 };
        let (host, port) = destination(request.uri(), default_port)?;

        let (client_end, gateway_end) = tokio::io::duplex(PIPE_BUFFER);
        let egress = self.clone();
        let name = host.to_string();
        tokio::spawn(async move { egress.serve(&name, port, gateway_end).await });
        if !is_https {
            return send_on(client_end, request).await;
        }

        let name = ServerName::try_from(host.to_string()).map_err(RequestError::malformed)?;
        let secured = self
            .sandbox
            .gateway
            .guest_tls
            .connect(name, client_end)
            .await;
        let socket = secured.map_err(RequestError::tls)?;
        send_on(socket, request).await
    }
}

/// Returns once a change of policy forbids the connection.
async fn until_revoked(connection: &Connection, changes: &mut watch::Receiver<()>) {
    while changes.changed().await.is_ok() {
        if !connection.is_still_allowed().await {
            break;
        }
    }
    connection.record_cut();
}

/// Logs the connection as open once it has lasted a while. It never returns.
async fn log_as_open(record: &Record) {
    tokio::time::sleep(LOG_AS_OPEN_AFTER).await;
    record.write_as_open();
    std::future::pending().await
}
