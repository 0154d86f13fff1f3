//! OAuth with PKCE, for MCP servers and mail: finding the endpoints, registering a client, and
//! getting tokens.
//!
//! Every address here comes from another server, so each goes through the gateway's guard.

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use dormouse_base::{clip, now};
use dormouse_gateway::{Gateway, RequestError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

// The ways in which a client authenticates at the token endpoint.
const NO_SECRET: &str = "none";
const SECRET_IN_FORM: &str = "client_secret_post";
const SECRET_IN_HEADER: &str = "client_secret_basic";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is not an https URL with no password in it")]
    NotHttps(String),
    #[error("it asks for a token that is meant for another server, {0}")]
    ForeignResource(String),
    #[error("it wants a key, and offers no way to sign in; add it again with one")]
    NoSignIn,
    #[error("its sign-in server, {issuer}, says that it is {claimed}")]
    WrongIssuer { issuer: String, claimed: String },
    #[error(
        "it does not register clients by itself; make one with the redirect URL {redirect}, \
         and add this again with its id and secret"
    )]
    NoRegistration { redirect: String },
    #[error("it refused to register a client: {0}")]
    RegistrationRefused(String),
    #[error("it has no OAuth endpoints; give an app password, or those")]
    NoEndpoints,
    #[error("it gave no token: {0}")]
    TokenRefused(String),
    #[error(transparent)]
    BadUrl(#[from] url::ParseError),
    #[error(transparent)]
    BadRequest(#[from] http::Error),
    #[error(transparent)]
    Request(#[from] RequestError),
}

impl Error {
    /// Whether the code or refresh token is no longer good, so that the owner must sign in again.
    pub fn is_invalid_grant(&self) -> bool {
        matches!(self, Self::TokenRefused(reason) if reason.contains("invalid_grant"))
    }
}

/// An OAuth client. Its secret and its tokens are sealed apart from this.
///
/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub id: Option<String>,
    pub scope: Option<String>,
    pub authorization_url: Option<String>,
    pub token_url: Option<String>,
    pub issuer: Option<String>,
    /// The server that the tokens are for.
    pub resource: Option<String>,
    /// The redirect URL that the client was registered with, if this server registered it.
    pub registered_for: Option<String>,
    /// Whether the secret goes in the `Authorization` header, and not in the form.
    pub uses_basic: bool,
    /// When the access token expires, in Unix milliseconds.
    pub expires_at: Option<i64>,
}

pub struct Tokens {
    pub access: String,
    pub refresh: Option<String>,
    /// When the access token expires, in Unix milliseconds.
    pub expires_at: Option<i64>,
}

/// Parses an `https` URL that has no user name or password.
pub fn parse_https(text: &str) -> Result<Url, Error> {
    if let Ok(url) = Url::parse(text.trim())
        && url.scheme() == "https"
        && url.username().is_empty()
        && url.password().is_none()
    {
        return Ok(url);
    }
    Err(Error::NotHttps(clip(text, 200).escape_debug().to_string()))
}

impl Client {
    /// Whether the client has an id and both endpoints.
    pub fn is_complete(&self) -> bool {
        self.id.is_some() && self.token_url.is_some() && self.authorization_url.is_some()
    }

    /// Finds the endpoints of an MCP server's issuer, and registers there if there is no client
    /// yet. `challenge` is the server's `WWW-Authenticate` header.
    ///
    /// Returns the secret of a newly registered client.
    pub async fn prepare(
        &mut self,
        gateway: &Gateway,
        server: &Url,
        challenge: &str,
        redirect: &str,
    ) -> Result<Option<String>, Error> {
        // A registration holds only for its own redirect URL.
        if self
            .registered_for
            .as_deref()
            .is_some_and(|registered| registered != redirect)
        {
            self.registered_for = None;
            self.id = None;
            self.token_url = None;
        }
        if self.is_complete() {
            return Ok(None);
        }

        let resource = Resource::discover(gateway, server, challenge).await?;
        let issuer = Issuer::discover(gateway, &resource.issuer).await?;

        let given_scope = self.scope.take();
        let offered_scope = challenge_parameter(challenge, "scope").or(resource.scopes);
        let scope = given_scope.or(offered_scope);
        self.scope = scope.filter(|scope| !scope.is_empty());
        self.authorization_url = Some(issuer.authorization_url.to_string());
        self.token_url = Some(issuer.token_url.to_string());
        self.resource = Some(resource.id);
        self.issuer = text_field(&issuer.metadata, "issuer");
        self.uses_basic = !issuer.supports(SECRET_IN_FORM);

        if self.id.is_some() {
            return Ok(None);
        }
        self.register(gateway, &issuer, redirect).await
    }

    /// Registers a client, and returns its secret if it has one.
    async fn register(
        &mut self,
        gateway: &Gateway,
        issuer: &Issuer,
        redirect: &str,
    ) -> Result<Option<String>, Error> {
        let Some(endpoint) = url_field(&issuer.metadata, "registration_endpoint")? else {
            return Err(Error::NoRegistration {
                redirect: redirect.to_owned(),
            });
        };
        let method = [NO_SECRET, SECRET_IN_FORM]
            .into_iter()
            .find(|method| issuer.supports(method))
            .unwrap_or(SECRET_IN_HEADER);
        let application_type = if redirect.starts_with("https:") {
            "web"
        } else {
            "native"
        };
        let registration = json!({
            "client_name": "dormouse",
            "redirect_uris": [redirect],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
            "application_type": application_type,
        });

        let request =
            http::Request::post(endpoint.as_str()).header("content-type", "application/json");
        let answer = send(gateway, request, registration.to_string()).await?;
        let Some(id) = text_field(&answer.body, "client_id") else {
            return Err(Error::RegistrationRefused(answer.refusal()));
        };

        let granted_method = answer.body["token_endpoint_auth_method"].as_str();
        self.id = Some(id);
        self.registered_for = Some(redirect.to_owned());
        self.uses_basic = granted_method.unwrap_or(method) == SECRET_IN_HEADER;
        Ok(text_field(&answer.body, "client_secret"))
    }

    /// The URL at which the owner signs in.
    pub fn sign_in_link(
        &self,
        redirect: &str,
        state: &str,
        verifier: &str,
    ) -> Result<String, Error> {
        let endpoint = self
            .authorization_url
            .as_deref()
            .ok_or(Error::NoEndpoints)?;
        let mut url = parse_https(endpoint)?;
        let code_challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()));

        let mut query = vec![
            ("response_type", "code"),
            ("client_id", self.id.as_deref().unwrap_or_default()),
            ("redirect_uri", redirect),
            ("state", state),
            ("code_challenge", code_challenge.as_str()),
            ("code_challenge_method", "S256"),
        ];
        if let Some(scope) = self.scope.as_deref() {
            query.push(("scope", scope));
        }
        if let Some(resource) = self.resource.as_deref() {
            query.push(("resource", resource));
        }
        // Google gives a refresh token only with these.
        if url.host_str() == Some("accounts.google.com") {
            query.extend([("access_type", "offline"), ("prompt", "consent")]);
        }

        url.query_pairs_mut().extend_pairs(query);
        Ok(url.into())
    }

    /// Asks for tokens. `grant` is the part of the form that holds a code or a refresh token.
    pub async fn request_tokens(
        &self,
        gateway: &Gateway,
        secret: Option<&str>,
        grant: &[(&str, &str)],
    ) -> Result<Tokens, Error> {
        let id = self.id.as_deref().unwrap_or_default();
        let mut request = http::Request::post(self.token_url.as_deref().unwrap_or_default())
            .header("content-type", "application/x-www-form-urlencoded");

        let mut form = grant.to_vec();
        form.push(("client_id", id));
        if let Some(resource) = self.resource.as_deref() {
            form.push(("resource", resource));
        }
        match secret {
            Some(secret) if self.uses_basic => {
                request = request.header("authorization", basic_authorization(id, secret));
            }
            Some(secret) => form.push(("client_secret", secret)),
            None => {}
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();

        let answer = send(gateway, request, body).await?;
        let Some(access) = text_field(&answer.body, "access_token") else {
            return Err(Error::TokenRefused(answer.refusal()));
        };
        Ok(Tokens {
            access,
            refresh: text_field(&answer.body, "refresh_token"),
            expires_at: expiry(&answer.body["expires_in"]),
        })
    }
}

fn basic_authorization(id: &str, secret: &str) -> String {
    let id: String = form_urlencoded::byte_serialize(id.as_bytes()).collect();
    let secret: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}")))
}

/// When a token expires, in Unix milliseconds. Some servers give `expires_in` as a string.
fn expiry(expires_in: &Value) -> Option<i64> {
    let seconds: i64 = match expires_in {
        Value::String(text) => text.parse().ok()?,
        other => other.as_i64()?,
    };
    Some(now().saturating_add(seconds.saturating_mul(1000)))
}

/// What an MCP server says about itself as a protected resource.
struct Resource {
    id: String,
    issuer: Url,
    /// The scopes that the server supports, with spaces between them.
    scopes: Option<String>,
}

impl Resource {
    /// A server that says nothing about itself is taken to be its own issuer.
    async fn discover(gateway: &Gateway, server: &Url, challenge: &str) -> Result<Self, Error> {
        let root = server.join("/")?;
        let mut candidates: Vec<String> = Vec::new();
        if let Some(announced) = challenge_parameter(challenge, "resource_metadata") {
            candidates.push(announced);
        }
        candidates.push(well_known(server, "oauth-protected-resource"));
        candidates.push(well_known(&root, "oauth-protected-resource"));
        let metadata = fetch_metadata(gateway, &candidates, "authorization_servers").await;

        let id = metadata["resource"].as_str().unwrap_or(server.as_str());
        if parse_https(id)?.origin() != server.origin() {
            return Err(Error::ForeignResource(clip(id, 200)));
        }
        let issuer = metadata["authorization_servers"][0].as_str();
        let scopes = metadata["scopes_supported"].as_array().map(|scopes| {
            let names: Vec<&str> = scopes.iter().filter_map(Value::as_str).collect();
            names.join(" ")
        });
        Ok(Self {
            id: id.to_owned(),
            issuer: parse_https(issuer.unwrap_or(root.as_str()))?,
            scopes,
        })
    }
}

/// What an authorization server says about itself.
struct Issuer {
    authorization_url: Url,
    token_url: Url,
    metadata: Value,
}

impl Issuer {
    async fn discover(gateway: &Gateway, issuer: &Url) -> Result<Self, Error> {
        let base = issuer.as_str().trim_end_matches('/');
        let candidates = [
            well_known(issuer, "oauth-authorization-server"),
            well_known(issuer, "openid-configuration"),
            format!("{base}/.well-known/openid-configuration"),
        ];
        let metadata = fetch_metadata(gateway, &candidates, "token_endpoint").await;

        let authorization_url = url_field(&metadata, "authorization_endpoint")?;
        let token_url = url_field(&metadata, "token_endpoint")?;
        let (Some(authorization_url), Some(token_url)) = (authorization_url, token_url) else {
            return Err(Error::NoSignIn);
        };

        // An issuer that speaks in another's name could have that one's code sent to itself.
        if let Some(claimed) = url_field(&metadata, "issuer")?
            && claimed.origin() != issuer.origin()
            && claimed.origin() != token_url.origin()
        {
            return Err(Error::WrongIssuer {
                issuer: issuer.to_string(),
                claimed: claimed.to_string(),
            });
        }
        Ok(Self {
            authorization_url,
            token_url,
            metadata,
        })
    }

    /// Whether a client may authenticate at the token endpoint in this way.
    fn supports(&self, method: &str) -> bool {
        let methods = self.metadata["token_endpoint_auth_methods_supported"].as_array();
        methods.is_some_and(|methods| methods.iter().any(|listed| listed == method))
    }
}

/// The URL of a well-known document about `url`, whose path follows the document's name.
fn well_known(url: &Url, name: &str) -> String {
    let origin = url.origin().ascii_serialization();
    let path = url.path().trim_end_matches('/');
    format!("{origin}/.well-known/{name}{path}")
}

/// The first of these documents that has `key`, or else null.
async fn fetch_metadata(gateway: &Gateway, candidates: &[String], key: &str) -> Value {
    for candidate in candidates {
        let Ok(url) = parse_https(candidate) else {
            continue;
        };
        let request = http::Request::get(url.as_str());
        if let Ok(answer) = send(gateway, request, String::new()).await
            && answer.status == 200
            && !answer.body[key].is_null()
        {
            return answer.body;
        }
    }
    Value::Null
}

/// The value of a parameter of a `WWW-Authenticate` header.
fn challenge_parameter(challenge: &str, name: &str) -> Option<String> {
    let (_, rest) = challenge.split_once(&format!("{name}="))?;
    let value = match rest.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next()?,
        None => rest.split([',', ' ']).next()?,
    };
    Some(value.to_owned())
}

fn text_field(document: &Value, key: &str) -> Option<String> {
    document[key].as_str().map(str::to_owned)
}

fn url_field(document: &Value, key: &str) -> Result<Option<Url>, Error> {
    document[key].as_str().map(parse_https).transpose()
}

struct Answer {
    status: u16,
    /// The body as JSON, or null if it is anything else.
    body: Value,
}

impl Answer {
    /// The error code that the server gives, or else its status.
    fn refusal(&self) -> String {
        match self.body["error"].as_str() {
            Some(code) => clip(code, 100),
            None => format!("status {}", self.status),
        }
    }
}

async fn send(
    gateway: &Gateway,
    request: http::request::Builder,
    body: String,
) -> Result<Answer, Error> {
    let request = request
        .header("accept", "application/json")
        .header("user-agent", "dormouse")
        .body(body.into_bytes())?;
    let reply = gateway.send(request).await?;
    Ok(Answer {
        status: reply.status().as_u16(),
        body: serde_json::from_slice(reply.body()).unwrap_or_default(),
    })
}
