//! Orders and renews a certificate. The CA's check comes to the HTTPS port itself (TLS-ALPN-01), so port 80 stays shut.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use dormouse_api::units::timestamp;
use dormouse_base::now;
use dormouse_gateway::Gateway;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::header::{HeaderValue, USER_AGENT};
use instant_acme::{
    Account, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType, HttpClient,
    Identifier, NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use secrecy::{ExposeSecret, SecretString};

use super::Https;
use super::certificate::{Certificate, self_signed};
use crate::App;

/// Let's Encrypt allows five failed checks of a name in an hour.
const FIRST_RETRY: Duration = Duration::from_secs(5 * 60);
const LAST_RETRY: Duration = Duration::from_secs(4 * 3600);
/// The host may be suspended, and a timer stands still meanwhile.
const LONGEST_NAP: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(90);

/// Sends the protocol's requests through the gateway's dialer, so the operator's proxy, roots and mappings apply.
struct Dialer(Arc<Gateway>);

impl HttpClient for Dialer {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let gateway = self.0.clone();
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            head.headers.insert(
                USER_AGENT,
                HeaderValue::from_static(concat!("dormouse/", env!("CARGO_PKG_VERSION"))),
            );
            let Ok(body) = body.collect().await;
            let reply = gateway
                .send(Request::from_parts(head, body.to_bytes().into()))
                .await;
            let away =
                |why| instant_acme::Error::Other(format!("the CA cannot be reached: {why}").into());
            Ok(reply.map_err(away)?.map(Full::new).into())
        })
    }
}

/// The account and the certificate are sealed values of the operator's.
struct Client<'a> {
    https: &'a Https,
    app: &'a App,
    directory: &'a str,
}

pub async fn keep_renewing(https: &Https, app: &App, directory: &str) {
    let (client, mut retry) = (
        Client {
            https,
            app,
            directory,
        },
        FIRST_RETRY,
    );
    let stored = client.recall(&https.domain).await.ok().flatten();
    let mut current = stored.and_then(|pem| Certificate::from_pem(pem.expose_secret()).ok());
    loop {
        if let Some(current) = &current {
            https.present(current);
            let due = current.expires_at - (current.expires_at - current.starts_at) / 3;
            while let Ok(left @ 1..) = u64::try_from(due - now()) {
                tokio::time::sleep(Duration::from_millis(left).min(LONGEST_NAP)).await;
            }
        }
        let ordered = client.order().await;
        https.state.lock().answer = None;
        match ordered {
            Ok(new) => {
                tracing::info!(
                    "{} has a certificate until {}",
                    https.domain,
                    timestamp(new.expires_at)
                );
                https.present(&new);
                https.set_problem(None);
                // One that is due at once, by a wrong clock, must not have orders follow one another for ever.
                let life = Duration::from_millis((new.expires_at - new.starts_at).unsigned_abs());
                (current, retry) = (Some(new), FIRST_RETRY);
                tokio::time::sleep((life / 3).min(LAST_RETRY)).await;
            }
            Err(error) => {
                let (domain, minutes) = (&https.domain, retry.as_secs() / 60);
                https.set_problem(Some(format!(
                    "the order of a certificate for {domain} failed: {error:#}. Check that the name leads to this \
                     server and that port 443 is open to all, then run `dormouse reload`; else it is tried again within \
                     {minutes} minutes"
                )));
                tokio::time::sleep(retry).await;
                retry = (retry * 3).min(LAST_RETRY);
            }
        }
    }
}

impl Client<'_> {
    fn name(&self, what: &str) -> String {
        format!("{what} from {}", self.directory)
    }

    async fn recall(&self, what: &str) -> anyhow::Result<Option<SecretString>> {
        Ok(self
            .app
            .store
            .sealed_value(&self.app.store.operator().await?.id, &self.name(what))
            .await?)
    }

    async fn keep(&self, what: &str, value: String) -> anyhow::Result<()> {
        Ok(self
            .app
            .store
            .set_sealed_value(
                &self.app.store.operator().await?.id,
                &self.name(what),
                &value.into(),
            )
            .await?)
    }

    async fn open_order(&self) -> anyhow::Result<Order> {
        let builder = || Account::builder_with_http(Box::new(Dialer(self.app.gateway.clone())));
        let names = [Identifier::Dns(self.https.domain.clone())];
        if let Some(stored) = self.recall("an account").await? {
            let account = builder()
                .from_credentials(serde_json::from_str(stored.expose_secret())?)
                .await?;
            match account.new_order(&NewOrder::new(&names)).await {
                // The CA has forgotten the account, or closed it.
                Err(instant_acme::Error::Api(problem))
                    if problem.r#type.as_ref().is_some_and(|kind| {
                        kind.ends_with(":accountDoesNotExist") || kind.ends_with(":unauthorized")
                    }) => {}
                order => return Ok(order?),
            }
        }
        let new = NewAccount {
            contact: &[],
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) = builder()
            .create(&new, self.directory.to_owned(), None)
            .await?;
        self.keep("an account", serde_json::to_string(&credentials)?)
            .await?;
        Ok(account.new_order(&NewOrder::new(&names)).await?)
    }

    async fn order(&self) -> anyhow::Result<Certificate> {
        let (mut order, domain) = (self.open_order().await?, &self.https.domain);
        let mut all = order.authorizations();
        let mut authorization = all.next().await.context("the CA asks for no proof")??;
        if authorization.status == AuthorizationStatus::Pending {
            let mut challenge = authorization
                .challenge(ChallengeType::TlsAlpn01)
                .context("the CA does not offer TLS-ALPN-01")?;
            let answer = self_signed(
                domain,
                Some(challenge.key_authorization().digest().as_ref()),
            )?;
            self.https.state.lock().answer = Some(answer);
            challenge.set_ready().await?;
        }
        let patience = RetryPolicy::new().timeout(PATIENCE).backoff(1.3);
        if !matches!(order.poll_ready(&patience).await, Ok(OrderStatus::Ready)) {
            let mut all = order.authorizations();
            let mut authorization = all.next().await.context("the CA asks for no proof")??;
            let said = authorization
                .refresh()
                .await?
                .challenges
                .iter()
                .find_map(|one| one.error.as_ref()?.detail.clone());
            bail!(
                "{}",
                said.unwrap_or("the CA has not accepted the proof in time".into())
            );
        }

        let (key, mut request) = (
            rcgen::KeyPair::generate()?,
            rcgen::CertificateParams::new([domain.clone()])?,
        );
        request.distinguished_name = rcgen::DistinguishedName::new();
        order
            .finalize_csr(request.serialize_request(&key)?.der())
            .await?;
        let pem = format!(
            "{}\n{}",
            key.serialize_pem(),
            order.poll_certificate(&patience).await?
        );
        let certificate = Certificate::from_pem(&pem)
            .map_err(|error| anyhow!("the CA's answer is of no use: {error}"))?;
        if let Err(error) = self.keep(domain, pem).await {
            tracing::warn!(
                "the certificate cannot be stored, so the next start orders another: {error:#}"
            );
        }
        Ok(certificate)
    }
}
