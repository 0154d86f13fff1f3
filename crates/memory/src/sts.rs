//! Asks STS, the token service of AWS and of compatible stores, for short-lived credentials.

use anyhow::{Context, bail};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use serde::{Deserialize, Serialize};

use crate::storage::{AccessKey, Bucket, Storage};
use crate::text;

const LIFETIME_SECONDS: &str = "3600";
/// AWS's SDKs ask for new credentials from 15 minutes before the end.
const MIN_REMAINING_MS: i64 = 20 * 60_000;

/// Credentials in the form that AWS's `credential_process` wants. They have no `Debug`, so that
/// they cannot be logged.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    #[serde(skip_deserializing, default = "format_version")]
    version: u8,
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

fn format_version() -> u8 {
    1
}

impl Credentials {
    /// Whether the credentials last long enough to be handed out again.
    pub(crate) fn are_fresh(&self) -> bool {
        let Ok(expiration) = self.expiration.parse::<jiff::Timestamp>() else {
            return false;
        };
        expiration.as_millisecond() - dormouse_base::now() > MIN_REMAINING_MS
    }

    pub(crate) fn secrets(&self) -> [String; 2] {
        [self.secret_access_key.clone(), self.session_token.clone()]
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AssumeRoleResponse {
    assume_role_result: AssumeRoleResult,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AssumeRoleResult {
    credentials: Credentials,
}

/// A client for the STS that belongs to a bucket.
pub struct Sts<'a> {
    pub bucket: &'a Bucket,
    key: &'a AccessKey,
    role: &'a str,
    http: &'a reqwest::Client,
}

impl<'a> Sts<'a> {
    /// Returns `None` unless the storage is a bucket with a key and a role.
    pub fn of(storage: &'a Storage) -> Option<Self> {
        let bucket = storage.bucket.as_ref()?;
        Some(Self {
            bucket,
            key: bucket.key.as_ref()?,
            role: bucket.role.as_deref()?,
            http: storage.http.as_ref()?,
        })
    }

    /// Gets credentials that may do only what both the role and `policy` allow.
    pub async fn assume_role(&self, session: &str, policy: &str) -> anyhow::Result<Credentials> {
        let form = self.form(session, policy);
        let endpoint = self.endpoint();
        let headers = self.signed_headers(&endpoint, &form)?;

        let request = self.http.post(endpoint).headers(headers).body(form);
        let response = request.send().await?;
        let status = response.status();
        let body = response.text().await?;
        if !status.is_success() {
            let message = text::printable(error_message(&body).unwrap_or_default());
            bail!("it answered {status}: {message}");
        }

        // The parser's error is dropped, since it could quote a secret.
        let response = quick_xml::de::from_str::<AssumeRoleResponse>(&body)
            .ok()
            .context("its answer has no credentials")?;
        Ok(response.assume_role_result.credentials)
    }

    fn form(&self, session: &str, policy: &str) -> String {
        url::form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", "AssumeRole")
            .append_pair("Version", "2011-06-15")
            .append_pair("DurationSeconds", LIFETIME_SECONDS)
            .append_pair("RoleArn", self.role)
            .append_pair("RoleSessionName", session)
            .append_pair("Policy", policy)
            .finish()
    }

    fn endpoint(&self) -> String {
        let bucket = self.bucket;
        match bucket.sts_endpoint.as_ref().or(bucket.endpoint.as_ref()) {
            Some(endpoint) => endpoint.clone(),
            None => format!("https://sts.{}.amazonaws.com", bucket.region),
        }
    }

    fn signed_headers(&self, endpoint: &str, form: &str) -> anyhow::Result<http::HeaderMap> {
        let mut request = http::Request::post(endpoint)
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form.to_owned().into())?;
        let key = AwsCredential {
            key_id: self.key.id.clone(),
            secret_key: self.key.secret.clone(),
            token: None,
        };
        AwsAuthorizer::new(&key, "sts", &self.bucket.region).try_authorize(&mut request, None)?;
        Ok(request.headers().clone())
    }
}

fn error_message(xml: &str) -> Option<&str> {
    let (_, rest) = xml.split_once("<Message>")?;
    rest.split('<').next()
}
