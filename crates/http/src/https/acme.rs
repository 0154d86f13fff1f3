//! Orders and renews a certificate from a certificate authority (CA) by ACME.
//!
//! The CA's check comes to the HTTPS port itself (TLS-ALPN-01), so port 80 stays closed. The
//! account and the certificate are stored as sealed values of the operator's.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use dormouse_api::units::timestamp;
use dormouse_base::now;
use dormouse_gateway::Gateway;
use dormouse_node::Node;
use dormouse_node::config::https::Certificate;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::header::{HeaderValue, USER_AGENT};
use instant_acme::{
    Account, AccountBuilder, AuthorizationStatus, BodyWrapper, BytesResponse, ChallengeType,
    HttpClient, Identifier, NewAccount, NewOrder, Order, OrderStatus, Problem, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use secrecy::{ExposeSecret, SecretString};

use super::{Https, self_signed};

/// The wait after a first failed order. Let's Encrypt allows five failed checks of a name an hour.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(5 * 60);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4 * 3600);
/// How often the clock is read while a renewal is awaited. A timer stands still while the host is
/// suspended, so one long sleep could end too late.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// How the CA is polled while it checks the proof, and while it issues the certificate.
const POLLING: RetryPolicy = RetryPolicy::new()
    .timeout(Duration::from_secs(90))
    .backoff(1.3);

const PRODUCT: &str = concat!("dormouse/", env!("CARGO_PKG_VERSION"));
/// The subject under which the account is stored. A certificate's subject is its domain.
const ACCOUNT_SUBJECT: &str = "an account";
const NO_AUTHORIZATION: &str = "the CA asks for no proof";

/// Presents the stored certificate or orders one, and renews it for as long as the server runs.
pub async fn keep_renewing(https: &Https, node: &Node, directory: &str) {
    let client = Client {
        https,
        node,
        directory,
    };
    let domain = &https.domain;

    match client.stored_certificate().await {
        Ok(Some(stored)) => {
            https.present(&stored);
            sleep_until_due(&stored).await;
        }
        Ok(None) => {}
        Err(error) => {
            let error = format!("{error:#}");
            tracing::warn!(%domain, %error, "the stored certificate cannot be used");
        }
    }

    loop {
        let certificate = order_with_retries(&client).await;
        let expires_at = timestamp(certificate.expires_at);
        tracing::info!(%domain, %expires_at, "certificate issued");
        https.present(&certificate);
        https.clear_problem();

        // By a wrong clock a new certificate may be due at once, and orders must not then follow
        // one another for ever.
        let lifetime_ms = (certificate.expires_at - certificate.starts_at).unsigned_abs();
        let shortest_wait = (Duration::from_millis(lifetime_ms) / 3).min(MAX_RETRY_DELAY);
        tokio::time::sleep(shortest_wait).await;
        sleep_until_due(&certificate).await;
    }
}

/// Sleeps until a third of the certificate's life is left.
async fn sleep_until_due(certificate: &Certificate) {
    let lifetime_ms = certificate.expires_at - certificate.starts_at;
    let due_at = certificate.expires_at - lifetime_ms / 3;
    while let Ok(left_ms @ 1..) = u64::try_from(due_at - now()) {
        tokio::time::sleep(Duration::from_millis(left_ms).min(CLOCK_CHECK_INTERVAL)).await;
    }
}

/// Orders until an order succeeds. Each failure is shown in the server's status.
async fn order_with_retries(client: &Client<'_>) -> Certificate {
    let https = client.https;
    let mut delay = FIRST_RETRY_DELAY;
    loop {
        let ordered = client.order().await;
        https.set_challenge_answer(None);
        let error = match ordered {
            Ok(certificate) => return certificate,
            Err(error) => error,
        };

        let domain = &https.domain;
        let minutes = delay.as_secs() / 60;
        https.report_problem(format!(
            "the order of a certificate for {domain} failed: {error:#}. Check that the name leads \
             to this server and that port 443 is open to all, then run `dormouse reload`; else it \
             is tried again within {minutes} minutes"
        ));
        tokio::time::sleep(delay).await;
        delay = (delay * 3).min(MAX_RETRY_DELAY);
    }
}

/// A client of one CA, for the server's one domain.
struct Client<'a> {
    https: &'a Https,
    node: &'a Node,
    /// The URL of the CA's directory.
    directory: &'a str,
}

impl Client<'_> {
    /// Orders a certificate, from the proof of the domain to storing the result.
    async fn order(&self) -> anyhow::Result<Certificate> {
        let mut order = self.open_order().await?;
        self.offer_proof(&mut order).await?;

        let is_ready = matches!(order.poll_ready(&POLLING).await, Ok(OrderStatus::Ready));
        if !is_ready {
            let reason = refusal_reason(&mut order).await?;
            bail!("{reason}");
        }

        let domain = &self.https.domain;
        let pem = finalize(&mut order, domain).await?;
        let certificate = Certificate::from_pem(&pem)
            .map_err(|error| anyhow!("the CA's answer is of no use: {error}"))?;
        if let Err(error) = self.save(domain, pem).await {
            let error = format!("{error:#}");
            tracing::warn!(
                %error,
                "the certificate cannot be stored, so the next start orders another"
            );
        }
        Ok(certificate)
    }

    /// Opens an order with the stored account, or with a new one if the CA does not accept that.
    async fn open_order(&self) -> anyhow::Result<Order> {
        let names = [Identifier::Dns(self.https.domain.clone())];

        if let Some(account) = self.stored_account().await? {
            match account.new_order(&NewOrder::new(&names)).await {
                Err(instant_acme::Error::Api(problem)) if is_account_gone(&problem) => {
                    tracing::info!("the CA has forgotten or closed the account; making a new one");
                }
                order => return Ok(order?),
            }
        }

        let account = self.create_account().await?;
        Ok(account.new_order(&NewOrder::new(&names)).await?)
    }

    /// Starts to answer the order's challenge, and asks the CA to check it. Does nothing if the CA
    /// still trusts an earlier proof.
    async fn offer_proof(&self, order: &mut Order) -> anyhow::Result<()> {
        let mut authorizations = order.authorizations();
        let mut authorization = authorizations.next().await.context(NO_AUTHORIZATION)??;
        if authorization.status != AuthorizationStatus::Pending {
            return Ok(());
        }

        let mut challenge = authorization
            .challenge(ChallengeType::TlsAlpn01)
            .context("the CA does not offer TLS-ALPN-01")?;
        let answer = self_signed::challenge_answer(
            &self.https.domain,
            challenge.key_authorization().digest().as_ref(),
        )?;
        self.https.set_challenge_answer(Some(answer));
        challenge.set_ready().await?;
        Ok(())
    }

    fn account_builder(&self) -> AccountBuilder {
        let transport = GatewayTransport(self.node.gateway.clone());
        Account::builder_with_http(Box::new(transport))
    }

    async fn create_account(&self) -> anyhow::Result<Account> {
        let request = NewAccount {
            contact: &[],
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) = self
            .account_builder()
            .create(&request, self.directory.to_owned(), None)
            .await?;

        let credentials = serde_json::to_string(&credentials)?;
        self.save(ACCOUNT_SUBJECT, credentials).await?;
        Ok(account)
    }

    async fn stored_account(&self) -> anyhow::Result<Option<Account>> {
        let Some(stored) = self.load(ACCOUNT_SUBJECT).await? else {
            return Ok(None);
        };
        let credentials = serde_json::from_str(stored.expose_secret())?;
        let account = self.account_builder().from_credentials(credentials).await?;
        Ok(Some(account))
    }

    async fn stored_certificate(&self) -> anyhow::Result<Option<Certificate>> {
        let Some(pem) = self.load(&self.https.domain).await? else {
            return Ok(None);
        };
        Ok(Some(Certificate::from_pem(pem.expose_secret())?))
    }

    /// The name of a sealed value. It includes the CA, so that a change of CA starts afresh.
    fn stored_name(&self, subject: &str) -> String {
        format!("{subject} from {}", self.directory)
    }

    async fn load(&self, subject: &str) -> anyhow::Result<Option<SecretString>> {
        let store = &self.node.store;
        let operator = store.operator().await?;
        let name = self.stored_name(subject);
        Ok(store.sealed_value(&operator.id, &name).await?)
    }

    async fn save(&self, subject: &str, value: String) -> anyhow::Result<()> {
        let store = &self.node.store;
        let operator = store.operator().await?;
        let name = self.stored_name(subject);
        let value = SecretString::from(value);
        store.set_sealed_value(&operator.id, &name, &value).await?;
        Ok(())
    }
}

fn is_account_gone(problem: &Problem) -> bool {
    let kind = problem.r#type.as_deref().unwrap_or_default();
    kind.ends_with(":accountDoesNotExist") || kind.ends_with(":unauthorized")
}

/// Asks the CA why an order did not become ready.
async fn refusal_reason(order: &mut Order) -> anyhow::Result<String> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await.context(NO_AUTHORIZATION)??;
    let state = authorization.refresh().await?;

    let detail = state
        .challenges
        .iter()
        .find_map(|challenge| challenge.error.as_ref()?.detail.clone());
    Ok(detail.unwrap_or_else(|| "the CA has not accepted the proof in time".into()))
}

/// Has the CA certify a new key. Returns the key and its chain, as PEM.
async fn finalize(order: &mut Order, domain: &str) -> anyhow::Result<String> {
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::new([domain.to_owned()])?;
    params.distinguished_name = DistinguishedName::new();
    let signing_request = params.serialize_request(&key)?;

    order.finalize_csr(signing_request.der()).await?;
    let chain = order.poll_certificate(&POLLING).await?;
    Ok(format!("{}\n{chain}", key.serialize_pem()))
}

/// Sends ACME's requests through the gateway, so the operator's proxy, roots and mappings apply.
struct GatewayTransport(Arc<Gateway>);

impl HttpClient for GatewayTransport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        Box::pin(send(self.0.clone(), request))
    }
}

async fn send(
    gateway: Arc<Gateway>,
    request: Request<BodyWrapper<Bytes>>,
) -> Result<BytesResponse, instant_acme::Error> {
    let (mut head, body) = request.into_parts();
    head.headers
        .insert(USER_AGENT, HeaderValue::from_static(PRODUCT));
    let Ok(body) = body.collect().await;
    let request = Request::from_parts(head, Vec::from(body.to_bytes()));

    match gateway.send(request).await {
        Ok(response) => Ok(response.map(Full::new).into()),
        Err(error) => {
            let message = format!("the CA cannot be reached: {error}");
            Err(instant_acme::Error::Other(message.into()))
        }
    }
}
