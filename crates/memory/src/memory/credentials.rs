//! Short-lived credentials from STS, which can read one memory's mirror and add to its observations.

use anyhow::Context;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Bucket, Error, Memory, Result, text};

const LIFE_SECONDS: &str = "3600";
/// AWS's SDKs ask for new ones from 15 minutes before the end.
const LEAST_LEFT_MS: i64 = 20 * 60_000;

/// In the form that AWS's `credential_process` wants. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    #[serde(skip_deserializing, default = "one")]
    version: u8,
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

fn one() -> u8 {
    1
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    assume_role_result: Granted,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Granted {
    credentials: Credentials,
}

impl Memory {
    /// Putting an object can replace one, so a sandbox puts only here, apart from the server's own batches.
    pub fn added_observations(&self) -> String {
        self.settings
            .storage
            .url(&format!("{}/added", self.observations_prefix()))
    }

    fn policy(&self, bucket: &Bucket) -> Value {
        let arn = |url: String| url.replacen("s3://", "arn:aws:s3:::", 1);
        let (mirror, added) = (
            arn(self.settings.storage.url(&self.mirror_prefix())),
            arn(self.added_observations()),
        );
        let prefix = format!("{}/{}*", bucket.prefix, self.mirror_prefix());
        let listing = json!({"StringLike": {"s3:prefix": prefix.trim_start_matches('/')}});
        let uploads = [
            "PutObject",
            "AbortMultipartUpload",
            "CreateMultipartUpload",
            "UploadPart",
            "CompleteMultipartUpload",
        ]
        .map(|action| format!("s3:{action}"));
        json!({"Version": "2012-10-17", "Statement": [
            // SeaweedFS takes a listing's prefix as its resource, and AWS as a condition.
            {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": [mirror, format!("{mirror}/*")]},
            {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [format!("arn:aws:s3:::{}", bucket.name)], "Condition": listing},
            {"Effect": "Allow", "Action": uploads, "Resource": [format!("{added}/*")]},
        ]})
    }

    /// The next ones are new.
    pub fn drop_credentials(&self) {
        self.upkeep().credentials = None;
    }

    /// Those of the last few credentials, which a guest may print.
    pub fn issued_secrets(&self) -> Vec<String> {
        self.upkeep().issued.clone()
    }

    /// They have at least 20 minutes left.
    pub async fn credentials(&self) -> Result<Credentials> {
        let lasts = |had: &Credentials| {
            had.expiration
                .parse::<jiff::Timestamp>()
                .is_ok_and(|end| end.as_millisecond() - dormouse_base::now() > LEAST_LEFT_MS)
        };
        if let Some(had) = self.upkeep().credentials.clone().filter(lasts) {
            return Ok(had);
        }
        let storage = &self.settings.storage;
        let (
            Some(
                bucket @ Bucket {
                    key: Some((key_id, secret_key)),
                    role: Some(role),
                    ..
                },
            ),
            Some(client),
        ) = (&storage.bucket, &storage.http)
        else {
            return Err(Error::Invalid(
                "credentials need an S3 `storage.url`, with its key and `storage.role_arn`".into(),
            ));
        };
        let ask = async {
            let fields = [
                ("Action", "AssumeRole"),
                ("Version", "2011-06-15"),
                ("DurationSeconds", LIFE_SECONDS),
                ("RoleArn", role),
                ("RoleSessionName", &self.id),
                ("Policy", &self.policy(bucket).to_string()),
            ];
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .finish();
            let endpoint = bucket
                .sts_endpoint
                .clone()
                .or(bucket.endpoint.clone())
                .unwrap_or_else(|| format!("https://sts.{}.amazonaws.com", bucket.region));
            let mut request = http::Request::post(&endpoint)
                .header("content-type", "application/x-www-form-urlencoded")
                .body(form.clone().into())?;
            let key = AwsCredential {
                key_id: key_id.clone(),
                secret_key: secret_key.clone(),
                token: None,
            };
            AwsAuthorizer::new(&key, "sts", &bucket.region).try_authorize(&mut request, None)?;
            let answer = client
                .post(endpoint)
                .headers(request.headers().clone())
                .body(form)
                .send()
                .await?;
            let (status, said) = (answer.status(), answer.text().await?);
            let why = said
                .split("<Message>")
                .nth(1)
                .and_then(|rest| rest.split('<').next())
                .unwrap_or_default();
            anyhow::ensure!(
                status.is_success(),
                "it answered {status}: {}",
                text::shown(why)
            );
            Ok(quick_xml::de::from_str::<Answer>(&said)
                .ok()
                .context("its answer has no credentials")?
                .assume_role_result
                .credentials)
        };
        let granted = self.note(
            "credentials",
            ask.await
                .map_err(|error: anyhow::Error| Error::Outside(format!("STS failed: {error:#}"))),
        )?;
        let mut upkeep = self.upkeep();
        upkeep.issued.splice(
            ..0,
            [
                granted.secret_access_key.clone(),
                granted.session_token.clone(),
            ],
        );
        upkeep.issued.truncate(32);
        Ok(upkeep.credentials.insert(granted).clone())
    }
}
