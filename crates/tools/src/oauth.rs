//! OAuth with PKCE, for MCP servers and mail: finding the endpoints, registering, and getting tokens.
//!
//! Every address here is another server's word, so each goes through the gateway's guard.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use dormouse_gateway::Gateway;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use crate::clip;

/// A stored format: add fields with defaults, and change none. The client's secret and the tokens are sealed apart.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Client {
    pub id: Option<String>,
    pub scope: Option<String>,
    pub authorization_url: Option<String>,
    pub token_url: Option<String>,
    pub issuer: Option<String>,
    /// What the tokens are for.
    pub resource: Option<String>,
    /// The redirect that it was registered with, if we registered it.
    pub registered_for: Option<String>,
    /// Whether the secret goes in `Authorization`, and not in the form.
    pub uses_basic: bool,
    /// Of the access token, in Unix milliseconds.
    pub expires_at: Option<i64>,
}

pub struct Tokens {
    pub access: String,
    pub refresh: Option<String>,
    pub expires_at: Option<i64>,
}

pub fn https(text: &str) -> Result<Url, String> {
    let url = text.trim().parse::<Url>().ok().filter(|url| {
        url.scheme() == "https" && url.username().is_empty() && url.password().is_none()
    });
    url.ok_or_else(|| {
        format!(
            "`{}` is not an https URL with no password in it",
            clip(text, 200).escape_debug()
        )
    })
}

async fn exchange(
    gateway: &Gateway,
    request: http::request::Builder,
    body: String,
) -> Result<(u16, Value), String> {
    let request = request
        .header("accept", "application/json")
        .header("user-agent", "dormouse");
    let reply = gateway
        .send(
            request
                .body(body.into())
                .map_err(|error| error.to_string())?,
        )
        .await
        .map_err(|e| e.to_string())?;
    Ok((
        reply.status().as_u16(),
        serde_json::from_slice(reply.body()).unwrap_or_default(),
    ))
}

/// The first of these documents that has `key`.
async fn first_with(gateway: &Gateway, key: &str, urls: impl IntoIterator<Item = String>) -> Value {
    for url in urls {
        if let Ok(url) = https(&url)
            && let Ok((200, found)) =
                exchange(gateway, http::Request::get(url.as_str()), String::new()).await
            && !found[key].is_null()
        {
            return found;
        }
    }
    Value::Null
}

fn parameter(challenge: &str, name: &str) -> Option<String> {
    let (_, rest) = challenge.split_once(&format!("{name}="))?;
    rest.strip_prefix('"')
        .map_or_else(
            || rest.split([',', ' ']).next(),
            |quoted| quoted.split('"').next(),
        )
        .map(Into::into)
}

fn refusal(status: u16, answer: &Value) -> String {
    clip(
        answer["error"]
            .as_str()
            .unwrap_or(&format!("status {status}")),
        100,
    )
}

impl Client {
    /// Finds the endpoints of an MCP server's issuer, and registers there if there is no client yet. `challenge` is
    /// the server's `WWW-Authenticate`. Returns the secret of a new client.
    pub async fn prepare(
        &mut self,
        gateway: &Gateway,
        server: &Url,
        challenge: &str,
        redirect: &str,
    ) -> Result<Option<String>, String> {
        if self.registered_for.take_if(|had| had != redirect).is_some() {
            (self.id, self.token_url) = (None, None);
        }
        if self.id.is_some() && self.token_url.is_some() && self.authorization_url.is_some() {
            return Ok(None);
        }
        let well_known = |url: &Url, name: &str| {
            format!(
                "{}/.well-known/{name}{}",
                url.origin().ascii_serialization(),
                url.path().trim_end_matches('/')
            )
        };
        let root = server.join("/").map_err(|error| error.to_string())?;
        let places = [server, &root].map(|url| well_known(url, "oauth-protected-resource"));
        let about = first_with(
            gateway,
            "authorization_servers",
            parameter(challenge, "resource_metadata")
                .into_iter()
                .chain(places),
        )
        .await;
        let resource = about["resource"].as_str().unwrap_or(server.as_str());
        if https(resource)?.origin() != server.origin() {
            return Err(format!(
                "it asks for a token that is meant for another server, {}",
                clip(resource, 200)
            ));
        }
        let issuer = https(
            about["authorization_servers"][0]
                .as_str()
                .unwrap_or(root.as_str()),
        )?;
        let appended = format!(
            "{}/.well-known/openid-configuration",
            issuer.as_str().trim_end_matches('/')
        );
        let places = [
            well_known(&issuer, "oauth-authorization-server"),
            well_known(&issuer, "openid-configuration"),
            appended,
        ];
        let found = first_with(gateway, "token_endpoint", places).await;
        let endpoint = |key: &str| {
            found[key]
                .as_str()
                .map(https)
                .transpose()
                .map(|url| url.map(String::from))
        };
        let (Some(authorization), Some(token)) = (
            endpoint("authorization_endpoint")?,
            endpoint("token_endpoint")?,
        ) else {
            return Err(
                "it wants a key, and offers no way to sign in; add it again with one".into(),
            );
        };
        // One that speaks in another's name could have that one's code sent to itself.
        let named = found["issuer"]
            .as_str()
            .map(https)
            .transpose()?
            .unwrap_or(issuer.clone());
        if named.origin() != issuer.origin() && named.origin() != https(&token)?.origin() {
            return Err(format!(
                "its sign-in server, {issuer}, says that it is {named}"
            ));
        }
        let offered = about["scopes_supported"].as_array().map(|all| {
            all.iter()
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(" ")
        });
        let methods = found["token_endpoint_auth_methods_supported"].as_array();
        let has = |method: &str| methods.is_some_and(|all| all.iter().any(|one| one == method));
        self.scope = self
            .scope
            .take()
            .or_else(|| parameter(challenge, "scope"))
            .or(offered)
            .filter(|scope| !scope.is_empty());
        (self.authorization_url, self.token_url, self.resource) =
            (Some(authorization), Some(token), Some(resource.into()));
        (self.issuer, self.uses_basic) = (
            found["issuer"].as_str().map(Into::into),
            !has("client_secret_post"),
        );
        if self.id.is_some() {
            return Ok(None);
        }
        let own = || {
            format!(
                "it does not register clients by itself; make one with the redirect URL {redirect}, and add this again with its id and secret"
            )
        };
        let method = ["none", "client_secret_post"]
            .into_iter()
            .find(|method| has(method))
            .unwrap_or("client_secret_basic");
        let wanted = json!({
            "client_name": "dormouse", "redirect_uris": [redirect], "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"], "token_endpoint_auth_method": method,
            "application_type": if redirect.starts_with("https:") { "web" } else { "native" },
        });
        let request = http::Request::post(endpoint("registration_endpoint")?.ok_or_else(own)?)
            .header("content-type", "application/json");
        let (status, made) = exchange(gateway, request, wanted.to_string()).await?;
        self.id = Some(
            made["client_id"]
                .as_str()
                .ok_or_else(|| {
                    format!(
                        "it refused to register a client: {}",
                        refusal(status, &made)
                    )
                })?
                .into(),
        );
        self.registered_for = Some(redirect.into());
        self.uses_basic = made["token_endpoint_auth_method"]
            .as_str()
            .unwrap_or(method)
            == "client_secret_basic";
        Ok(made["client_secret"].as_str().map(Into::into))
    }

    /// Where the owner signs in.
    pub fn link(&self, redirect: &str, state: &str, verifier: &str) -> Result<String, String> {
        let mut url = https(
            self.authorization_url
                .as_deref()
                .ok_or("it has no OAuth endpoints; give an app password, or those")?,
        )?;
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            verifier.as_bytes(),
        ));
        // Google gives a refresh token only so.
        let offline = (url.host_str() == Some("accounts.google.com"))
            .then_some([("access_type", "offline"), ("prompt", "consent")]);
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", self.id.as_deref().unwrap_or_default()),
                ("redirect_uri", redirect),
            ])
            .extend_pairs([
                ("state", state),
                ("code_challenge", &challenge),
                ("code_challenge_method", "S256"),
            ])
            .extend_pairs(
                self.scope
                    .iter()
                    .map(|scope| ("scope", scope))
                    .chain(self.resource.iter().map(|resource| ("resource", resource))),
            )
            .extend_pairs(offline.into_iter().flatten());
        Ok(url.into())
    }

    /// `grant` is a code's or a refresh token's part of the form.
    pub async fn tokens(
        &self,
        gateway: &Gateway,
        secret: Option<&str>,
        grant: &[(&str, &str)],
    ) -> Result<Tokens, String> {
        let (id, encoded) = (self.id.as_deref().unwrap_or_default(), |text: &str| {
            form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>()
        });
        let mut request = http::Request::post(self.token_url.as_deref().unwrap_or_default())
            .header("content-type", "application/x-www-form-urlencoded");
        let mut form = [grant, &[("client_id", id)]].concat();
        form.extend(
            self.resource
                .as_deref()
                .map(|resource| ("resource", resource)),
        );
        match secret {
            Some(secret) if self.uses_basic => {
                request = request.header(
                    "authorization",
                    format!(
                        "Basic {}",
                        BASE64_STANDARD.encode(format!("{}:{}", encoded(id), encoded(secret)))
                    ),
                );
            }
            _ => form.extend(secret.map(|secret| ("client_secret", secret))),
        }
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        let (status, answer) = exchange(gateway, request, form).await?;
        let access = answer["access_token"]
            .as_str()
            .ok_or_else(|| format!("it gave no token: {}", refusal(status, &answer)))?;
        let life = answer["expires_in"]
            .as_i64()
            .or_else(|| answer["expires_in"].as_str()?.parse().ok());
        Ok(Tokens {
            access: access.into(),
            refresh: answer["refresh_token"].as_str().map(Into::into),
            expires_at: life
                .map(|seconds| dormouse_base::now().saturating_add(seconds.saturating_mul(1000))),
        })
    }
}
