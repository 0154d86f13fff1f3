//! The `[memory]` section, and the `[storage]` section that says where memories are mirrored.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_memory::AccessKey;
use dormouse_memory::Bucket;
use dormouse_model::{Api, Model};
use jiff::tz::TimeZone;
use serde::Deserialize;
use url::Url;

use super::values;

const DEFAULT_MIB: u64 = 1024;
const MAX_MIB: u64 = 1 << 20;
const DEFAULT_MIRROR_AFTER: Duration = Duration::from_secs(30);
const DEFAULT_FOLDER: &str = "storage";
const DEFAULT_REGION: &str = "us-east-1";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The most that one memory may take, in MiB.
    #[serde(deserialize_with = "values::size")]
    max_size: Option<u64>,
    #[serde(deserialize_with = "values::duration")]
    mirror_after: Option<Duration>,
    time_zone: Option<String>,
    model: Option<String>,
    model_api: Api,
    model_url: Option<String>,
    /// The name of the operator's secret that has the model's key.
    pub model_secret: Option<String>,
}

impl Memory {
    /// The model that writes summaries, if the operator has named one.
    pub fn model(&self) -> Option<Model> {
        Some(Model {
            api: self.model_api,
            name: self.model.clone()?,
            url: self.model_url.clone(),
        })
    }

    pub(super) fn max_bytes(&self) -> u64 {
        self.max_size.unwrap_or(DEFAULT_MIB).min(MAX_MIB) << 20
    }

    pub(super) fn mirror_after(&self) -> Duration {
        self.mirror_after.unwrap_or(DEFAULT_MIRROR_AFTER)
    }

    pub(super) fn zone(&self) -> anyhow::Result<TimeZone> {
        let Some(name) = &self.time_zone else {
            return Ok(TimeZone::system());
        };
        let zone = TimeZone::get(name.trim()).ok();
        zone.context("memory.time_zone is no time zone; write it as Europe/Paris")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// An `s3://` URL, or the path of a folder.
    url: Option<String>,
    endpoint: Option<String>,
    region: Option<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    role_arn: Option<String>,
    sts_endpoint: Option<String>,
}

impl Storage {
    /// Opens the bucket or the folder. `extra_roots` are PEM files of CAs that S3's client trusts.
    pub(super) fn open(
        &self,
        home: &Path,
        extra_roots: &[Vec<u8>],
    ) -> anyhow::Result<dormouse_memory::Storage> {
        let storage = match self.bucket()? {
            Some(bucket) => dormouse_memory::Storage::in_bucket(bucket, extra_roots),
            None => {
                let folder = self.url.as_deref().unwrap_or(DEFAULT_FOLDER);
                dormouse_memory::Storage::in_folder(home.join(folder))
            }
        };
        storage.context("cannot use storage.url")
    }

    /// Whether the storage is a bucket for which there is no key.
    pub(super) fn is_unsigned(&self) -> bool {
        matches!(self.bucket(), Ok(Some(Bucket { key: None, .. })))
    }

    /// The S3 bucket, or `None` if the storage is a folder.
    pub(super) fn bucket(&self) -> anyhow::Result<Option<Bucket>> {
        let url = self.url.as_deref().unwrap_or_default().trim();
        let Some((scheme, location)) = url.split_once("://") else {
            return Ok(None);
        };
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));

        // The location goes into an access policy, where some other characters are wildcards.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
        ensure!(
            scheme == "s3" && !name.is_empty() && location.bytes().all(is_plain),
            "write storage.url as s3://bucket/prefix, of letters, digits and `-_./`, \
             or as a folder's path"
        );
        let key = match (&self.access_key_id, &self.secret_access_key) {
            (Some(id), Some(secret)) => Some(AccessKey {
                id: id.clone(),
                secret: secret.clone(),
            }),
            (None, None) => None,
            _ => bail!("give both storage.access_key_id and storage.secret_access_key"),
        };

        Ok(Some(Bucket {
            name: name.into(),
            prefix: prefix.trim_matches('/').into(),
            region: self.region.as_deref().unwrap_or(DEFAULT_REGION).into(),
            endpoint: parse_endpoint("endpoint", self.endpoint.as_deref())?,
            key,
            role: self.role_arn.clone(),
            sts_endpoint: parse_endpoint("sts_endpoint", self.sts_endpoint.as_deref())?,
        }))
    }
}

/// Checks the URL in `storage.<key>`, and returns it with no slash at its end.
fn parse_endpoint(key: &str, text: Option<&str>) -> anyhow::Result<Option<String>> {
    let Some(text) = text else {
        return Ok(None);
    };
    match Url::parse(text.trim()) {
        Ok(url) if url.has_host() && matches!(url.scheme(), "http" | "https") => {
            Ok(Some(url.as_str().trim_end_matches('/').to_owned()))
        }
        _ => bail!("write storage.{key} as https://s3.example.com or http://127.0.0.1:8333"),
    }
}
