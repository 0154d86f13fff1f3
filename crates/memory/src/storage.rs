//! Where mirrors and observations go: an S3 bucket, or a folder. Nothing about it is taken from the environment.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::client::{HttpClient, HttpConnector};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;

use crate::{Error, Result, text};

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    /// With no slash at either end.
    pub prefix: String,
    pub region: String,
    /// With none, AWS's.
    pub endpoint: Option<String>,
    /// An access key's id and its secret. With none, requests are not signed.
    pub key: Option<(String, String)>,
    /// The role that sandboxes' credentials come of.
    pub role: Option<String>,
    pub sts_endpoint: Option<String>,
}

pub struct Storage {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub bucket: Option<Bucket>,
    pub(crate) http: Option<reqwest::Client>,
    /// Where it is, unless that is a bucket.
    pub folder: Option<PathBuf>,
    url: String,
}

#[derive(Debug)]
struct Ours(reqwest::Client);

impl HttpConnector for Ours {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

impl Storage {
    pub fn in_folder(folder: PathBuf) -> Result<Self> {
        fs_err::create_dir_all(&folder)?;
        let objects = Arc::new(
            LocalFileSystem::new_with_prefix(&folder)?
                .with_fsync(true)
                .with_automatic_cleanup(true),
        );
        Ok(Self {
            objects,
            bucket: None,
            http: None,
            url: folder.display().to_string(),
            folder: Some(folder),
        })
    }

    /// `roots` are PEM certificates to trust beside the system's.
    pub fn in_bucket(bucket: Bucket, roots: &[Vec<u8>]) -> Result<Self> {
        let roots = roots
            .iter()
            .flat_map(|pem| reqwest::Certificate::from_pem_bundle(pem).unwrap_or_default());
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_certs_merge(roots);
        let http = http
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(120))
            .build()
            .map_err(anyhow::Error::from)?;
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(10),
            ..RetryConfig::default()
        };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(&bucket.name)
            .with_region(&bucket.region)
            .with_retry(retry)
            .with_http_connector(Ours(http.clone()));
        // With no key at all it would ask the cloud's metadata service for one.
        let (id, secret) = bucket.key.clone().unwrap_or_default();
        let builder = builder
            .with_access_key_id(id)
            .with_secret_access_key(secret)
            .with_skip_signature(bucket.key.is_none())
            .with_disable_bulk_delete(true);
        let builder = bucket.endpoint.iter().fold(builder, |builder, endpoint| {
            builder.with_endpoint(endpoint).with_allow_http(true)
        });
        let objects = Arc::new(object_store::prefix::PrefixStore::new(
            builder.build()?,
            &*bucket.prefix,
        ));
        let url = format!("s3://{}/{}", bucket.name, bucket.prefix)
            .trim_end_matches('/')
            .into();
        Ok(Self {
            objects,
            folder: None,
            bucket: Some(bucket),
            http: Some(http),
            url,
        })
    }

    pub(crate) fn url(&self, prefix: &str) -> String {
        format!("{}/{prefix}", self.url)
    }

    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<ObjectMeta>> {
        Ok(self
            .objects
            .list(Some(&prefix.into()))
            .try_collect()
            .await?)
    }

    pub(crate) async fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.objects.get(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        }
    }

    /// Copies an object of any size into the empty `file`, and returns that ready to be read.
    pub(crate) async fn download(&self, path: &Path, mut file: File) -> Result<File> {
        let mut chunks = self.objects.get(path).await?.into_stream();
        let mut writing = tokio::fs::File::from_std(file.try_clone()?);
        while let Some(chunk) = chunks.try_next().await? {
            writing.write_all(&chunk).await?;
        }
        writing.flush().await?;
        file.rewind()?;
        Ok(file)
    }

    /// Stores the rest of `file` as an object, in parts if it is large.
    pub(crate) async fn upload(&self, path: Path, file: File) -> Result<()> {
        let mut file = tokio::fs::File::from_std(file);
        let mut upload = object_store::buffered::BufWriter::new(self.objects.clone(), path)
            .with_max_concurrency(2);
        let copy = async {
            tokio::io::copy(&mut file, &mut upload).await?;
            upload.shutdown().await
        };
        let copied: std::io::Result<()> = copy.await;
        copied.map_err(|error| {
            Error::Outside(format!(
                "the storage failed: {}",
                text::clip(&error.to_string(), 400)
            ))
        })
    }

    pub(crate) async fn remove(&self, path: &Path) -> Result<()> {
        match self.objects.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => Ok(removed?),
        }
    }

    pub(crate) async fn remove_all(&self, prefix: &str) -> Result<()> {
        for object in self.list(prefix).await? {
            self.remove(&object.location).await?;
        }
        Ok(())
    }
}
