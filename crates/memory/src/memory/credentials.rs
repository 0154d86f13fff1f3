//! Short-lived credentials, which can read one memory's mirror and add to its observations.

use serde_json::{Value, json};

use super::{Job, Memory};
use crate::error::{Error, Result};
use crate::storage::Bucket;
use crate::sts::{Credentials, Sts};

const MAX_REMEMBERED_SECRETS: usize = 32;
const UPLOAD_ACTIONS: [&str; 5] = [
    "s3:PutObject",
    "s3:AbortMultipartUpload",
    "s3:CreateMultipartUpload",
    "s3:UploadPart",
    "s3:CompleteMultipartUpload",
];

impl Memory {
    /// The URL under which a sandbox may add observations. Putting an object can replace one, so
    /// this lies apart from the server's own batches.
    pub fn added_observations(&self) -> String {
        let prefix = format!("{}/added", self.observations_prefix());
        self.storage().url(&prefix)
    }

    /// Credentials that have at least 20 minutes left.
    pub async fn credentials(&self) -> Result<Credentials> {
        let cached = self.runtime.lock().credentials.clone();
        if let Some(credentials) = cached
            && credentials.are_fresh()
        {
            return Ok(credentials);
        }

        let Some(sts) = Sts::of(self.storage()) else {
            return Err(Error::Invalid(
                "credentials need an S3 `storage.url`, with its key and `storage.role_arn`".into(),
            ));
        };
        let policy = self.policy(sts.bucket).to_string();
        let issued = sts.assume_role(&self.id, &policy).await;
        let issued = issued.map_err(|error| Error::Upstream(format!("STS failed: {error:#}")));
        let credentials = self.track(Job::Credentials, issued)?;

        tracing::debug!(memory = %self.id, user = %self.owner, "credentials issued");
        self.cache_credentials(&credentials);
        Ok(credentials)
    }

    fn cache_credentials(&self, credentials: &Credentials) {
        let mut runtime = self.runtime.lock();
        runtime.issued_secrets.splice(..0, credentials.secrets());
        runtime.issued_secrets.truncate(MAX_REMEMBERED_SECRETS);
        runtime.credentials = Some(credentials.clone());
    }

    /// Makes the next call of [`Memory::credentials`] ask for new ones.
    pub fn drop_credentials(&self) {
        self.runtime.lock().credentials = None;
    }

    /// The secrets of the last few credentials, which a guest may print.
    pub fn issued_secrets(&self) -> Vec<String> {
        self.runtime.lock().issued_secrets.clone()
    }

    fn policy(&self, bucket: &Bucket) -> Value {
        let mirror = arn_of(&self.storage().url(&self.mirror_prefix()));
        let added = arn_of(&self.added_observations());
        let mirror_keys = format!("{}/{}*", bucket.prefix, self.mirror_prefix());

        // SeaweedFS takes a listing's prefix as its resource, and AWS takes it as a condition.
        let read_mirror = json!({
            "Effect": "Allow",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [mirror, format!("{mirror}/*")],
        });
        let list_mirror_on_aws = json!({
            "Effect": "Allow",
            "Action": ["s3:ListBucket"],
            "Resource": [format!("arn:aws:s3:::{}", bucket.name)],
            "Condition": {"StringLike": {"s3:prefix": mirror_keys.trim_start_matches('/')}},
        });
        let add_observations = json!({
            "Effect": "Allow",
            "Action": UPLOAD_ACTIONS,
            "Resource": [format!("{added}/*")],
        });
        json!({
            "Version": "2012-10-17",
            "Statement": [read_mirror, list_mirror_on_aws, add_observations],
        })
    }
}

fn arn_of(s3_url: &str) -> String {
    s3_url.replacen("s3://", "arn:aws:s3:::", 1)
}
