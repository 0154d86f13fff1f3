//! Where mirrors and observations go: an S3 bucket, or a folder.
//!
//! Nothing about the storage is taken from the environment.
//!
//! The bucket and its STS have an HTTP client of their own, and not the gateway's. The gateway
//! guards addresses that users supply, while these are the operator's, and are often on loopback or
//! a private network. Opening such an address in the guard would open it to users as well. The
//! storage also trusts its own roots, may speak plain HTTP, and goes through no proxy.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::buffered::BufWriter;
use object_store::client::{HttpClient, HttpConnector};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;

use crate::error::{Error, Result};

/// A bucket in S3, or in a service that speaks its protocol.
#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    /// The start of every object's key, with no slash at either end.
    pub prefix: String,
    pub region: String,
    /// The service's URL, unless the service is AWS.
    pub endpoint: Option<String>,
    /// The key that signs requests. Without one they are not signed.
    pub key: Option<AccessKey>,
    /// The role that is assumed to get credentials for sandboxes.
    pub role: Option<String>,
    pub sts_endpoint: Option<String>,
}

/// An access key for S3. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Default)]
pub struct AccessKey {
    pub id: String,
    pub secret: String,
}

pub struct Storage {
    pub(crate) objects: Arc<dyn ObjectStore>,
    /// The bucket, if the storage is one.
    pub bucket: Option<Bucket>,
    /// The client for the bucket and its STS.
    pub(crate) http: Option<reqwest::Client>,
    /// The folder, if the storage is one.
    pub folder: Option<PathBuf>,
    url: String,
}

/// Makes `object_store` use our HTTP client, and not one that it configures itself.
#[derive(Debug)]
struct FixedConnector(reqwest::Client);

impl HttpConnector for FixedConnector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

fn http_client(extra_roots: &[Vec<u8>]) -> reqwest::Result<reqwest::Client> {
    let certificates = extra_roots
        .iter()
        .flat_map(|pem| reqwest::Certificate::from_pem_bundle(pem).unwrap_or_default());
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_merge(certificates)
        .connect_timeout(Duration::from_secs(5))
        .read_timeout(Duration::from_secs(120))
        .build()
}

fn s3_client(bucket: &Bucket, http: reqwest::Client) -> object_store::Result<AmazonS3> {
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: Duration::from_secs(10),
        ..RetryConfig::default()
    };
    // Given no key at all, the builder would ask the cloud's metadata service for one.
    let key = bucket.key.clone().unwrap_or_default();
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.name)
        .with_region(&bucket.region)
        .with_retry(retry)
        .with_http_connector(FixedConnector(http))
        .with_access_key_id(key.id)
        .with_secret_access_key(key.secret)
        .with_skip_signature(bucket.key.is_none())
        .with_disable_bulk_delete(true);
    if let Some(endpoint) = &bucket.endpoint {
        builder = builder.with_endpoint(endpoint).with_allow_http(true);
    }
    builder.build()
}

impl Storage {
    pub fn in_folder(folder: PathBuf) -> Result<Self> {
        fs_err::create_dir_all(&folder)?;
        let objects = LocalFileSystem::new_with_prefix(&folder)?
            .with_fsync(true)
            .with_automatic_cleanup(true);
        Ok(Self {
            objects: Arc::new(objects),
            bucket: None,
            http: None,
            url: folder.display().to_string(),
            folder: Some(folder),
        })
    }

    /// `extra_roots` are PEM certificates to trust beside the system's.
    pub fn in_bucket(bucket: Bucket, extra_roots: &[Vec<u8>]) -> Result<Self> {
        let http = http_client(extra_roots).map_err(anyhow::Error::from)?;
        let s3 = s3_client(&bucket, http.clone())?;
        let objects = PrefixStore::new(s3, bucket.prefix.as_str());
        let url = format!("s3://{}/{}", bucket.name, bucket.prefix);
        Ok(Self {
            objects: Arc::new(objects),
            bucket: Some(bucket),
            http: Some(http),
            folder: None,
            url: url.trim_end_matches('/').to_owned(),
        })
    }

    /// The `s3://` URL or the folder under which others find `prefix`.
    pub(crate) fn url(&self, prefix: &str) -> String {
        format!("{}/{prefix}", self.url)
    }

    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<ObjectMeta>> {
        let prefix = Path::from(prefix);
        let objects: Vec<ObjectMeta> = self.objects.list(Some(&prefix)).try_collect().await?;
        Ok(objects)
    }

    /// The content of a small object, or `None` if there is no such object.
    pub(crate) async fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.objects.get(path).await {
            Ok(object) => Ok(Some(object.bytes().await?.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Copies an object of any size into the empty `file`, and returns that ready to be read.
    pub(crate) async fn download(&self, path: &Path, mut file: File) -> Result<File> {
        let mut chunks = self.objects.get(path).await?.into_stream();
        let mut writer = tokio::fs::File::from_std(file.try_clone()?);
        while let Some(chunk) = chunks.try_next().await? {
            writer.write_all(&chunk).await?;
        }
        writer.flush().await?;
        file.rewind()?;
        Ok(file)
    }

    /// Stores the rest of `file` as an object, in parts if it is large.
    pub(crate) async fn upload(&self, path: Path, file: File) -> Result<()> {
        let mut file = tokio::fs::File::from_std(file);
        let mut upload = BufWriter::new(self.objects.clone(), path).with_max_concurrency(2);
        tokio::io::copy(&mut file, &mut upload)
            .await
            .map_err(Error::storage)?;
        upload.shutdown().await.map_err(Error::storage)
    }

    /// Removes an object, if it is there.
    pub(crate) async fn remove(&self, path: &Path) -> Result<()> {
        match self.objects.delete(path).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) async fn remove_all(&self, prefix: &str) -> Result<()> {
        for object in self.list(prefix).await? {
            self.remove(&object.location).await?;
        }
        Ok(())
    }
}
