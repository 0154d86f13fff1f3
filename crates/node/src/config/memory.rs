//! The `[memory]` and `[storage]` sections.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_memory::{Bucket, Settings, Summariser};
use dormouse_model::{Api, Model};
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::Config;
use super::values::{duration, size};

const DEFAULT_MIB: u64 = 1024;
const DEFAULT_MIRROR_AFTER: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// In MiB.
    #[serde(deserialize_with = "size")]
    max_size: Option<u64>,
    #[serde(deserialize_with = "duration")]
    mirror_after: Option<Duration>,
    time_zone: Option<String>,
    model: Option<String>,
    model_api: Api,
    model_url: Option<String>,
    /// One of the operator's.
    pub model_secret: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    url: Option<String>,
    endpoint: Option<String>,
    region: Option<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    role_arn: Option<String>,
    sts_endpoint: Option<String>,
}

impl Memory {
    pub fn model(&self) -> Option<Model> {
        self.model.clone().map(|name| Model {
            api: self.model_api,
            name,
            url: self.model_url.clone(),
        })
    }

    pub(super) fn zone(&self) -> anyhow::Result<TimeZone> {
        let named = self
            .time_zone
            .as_deref()
            .map(|name| TimeZone::get(name.trim()))
            .transpose();
        Ok(named
            .ok()
            .context("memory.time_zone is no time zone; write it as Europe/Paris")?
            .unwrap_or_else(TimeZone::system))
    }
}

fn endpoint(key: &str, given: &Option<String>) -> anyhow::Result<Option<String>> {
    let read = |text: &String| {
        text.trim()
            .parse::<url::Url>()
            .ok()
            .filter(|url| url.has_host() && ["http", "https"].contains(&url.scheme()))
    };
    let wrong =
        || format!("write storage.{key} as https://s3.example.com or http://127.0.0.1:8333");
    given
        .as_ref()
        .map(|text| {
            read(text)
                .map(|url| url.as_str().trim_end_matches('/').into())
                .with_context(wrong)
        })
        .transpose()
}

impl Storage {
    /// `None` for a folder.
    pub(super) fn bucket(&self) -> anyhow::Result<Option<Bucket>> {
        let Some((scheme, rest)) = self
            .url
            .as_deref()
            .and_then(|url| url.trim().split_once("://"))
        else {
            return Ok(None);
        };
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // They stand in a policy, where some other letters are wildcards.
        let is_plain = rest
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte));
        ensure!(
            scheme == "s3" && !name.is_empty() && is_plain,
            "write storage.url as s3://bucket/prefix, of letters, digits and `-_./`, or as a folder's path"
        );
        ensure!(
            self.access_key_id.is_some() == self.secret_access_key.is_some(),
            "give both storage.access_key_id and storage.secret_access_key"
        );
        Ok(Some(Bucket {
            name: name.into(),
            prefix: prefix.trim_matches('/').into(),
            region: self.region.clone().unwrap_or("us-east-1".into()),
            endpoint: endpoint("endpoint", &self.endpoint)?,
            key: self
                .access_key_id
                .clone()
                .zip(self.secret_access_key.clone()),
            role: self.role_arn.clone(),
            sts_endpoint: endpoint("sts_endpoint", &self.sts_endpoint)?,
        }))
    }
}

impl Config {
    pub fn notices(&self) -> Vec<String> {
        let unsigned = matches!(self.storage.bucket(), Ok(Some(Bucket { key: None, .. })));
        Vec::from_iter(
            unsigned
                .then(|| "[storage] has no access_key_id, so requests to S3 are not signed".into()),
        )
    }

    pub fn memory_settings(
        &self,
        home: &Path,
        summariser: Option<Arc<dyn Summariser>>,
        allowance: Arc<dyn dormouse_memory::Allowance>,
    ) -> anyhow::Result<Settings> {
        let roots = self
            .gateway
            .extra_ca
            .iter()
            .map(|path| fs_err::read(home.join(path)))
            .collect::<Result<Vec<_>, _>>()?;
        let storage = match self.storage.bucket()? {
            Some(bucket) => dormouse_memory::Storage::in_bucket(bucket, &roots),
            None => dormouse_memory::Storage::in_folder(
                home.join(self.storage.url.as_deref().unwrap_or("storage")),
            ),
        };
        Ok(Settings {
            folder: home.join("memory"),
            storage: storage.context("cannot use storage.url")?,
            max_size: self.memory.max_size.unwrap_or(DEFAULT_MIB).min(1 << 20) << 20,
            mirror_after: self.memory.mirror_after.unwrap_or(DEFAULT_MIRROR_AFTER),
            zone: self.memory.zone()?,
            summariser,
            allowance,
        })
    }
}
