//! Requests that read and write a guest's files.

use dormouse_link::Stream;
use dormouse_link::files::{Entry, MAX_LISTED, Operation};
use dormouse_link::message::{ByteBuf, Folder, Request, Transfer};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Guest;
use crate::error::Error;

const MAX_LISTING_BYTES: u64 = 64 << 20;

impl Guest {
    pub async fn read_folder(&self, transfer: Transfer) -> Result<Folder, Error> {
        self.call(Request::ReadFolder(transfer)).await
    }

    /// Does an operation on files that has one reply, as the guest's `user`.
    pub async fn operate<T: DeserializeOwned>(
        &self,
        user: &str,
        operation: Operation,
    ) -> Result<T, Error> {
        let request = Request::Files {
            user: user.into(),
            operation,
        };
        self.call(request).await
    }

    /// Lists the entries under `path`, down to `depth`.
    pub async fn list(&self, user: &str, path: String, depth: u32) -> Result<Vec<Entry>, Error> {
        let request = Request::Files {
            user: user.into(),
            operation: Operation::List { path, depth },
        };
        let mut stream = self.open(&request).await?.take(MAX_LISTING_BYTES);

        let mut entries = Vec::new();
        while entries.len() <= MAX_LISTED {
            let batch: Vec<Entry> = self.read_reply(&mut stream).await?;
            if batch.is_empty() {
                return Ok(entries);
            }
            entries.extend(batch);
        }
        Err(Error::Lost("the guest's listing does not end".into()))
    }

    /// Ends the workload, and gives a tar of the files that it has changed, or with `whole` of
    /// all its files.
    pub async fn export(&self, whole: bool) -> Result<Download, Error> {
        self.start_download(Request::Export { whole }).await
    }

    pub async fn download(&self, transfer: Transfer) -> Result<Download, Error> {
        self.start_download(Request::Download(transfer)).await
    }

    async fn start_download(&self, request: Request) -> Result<Download, Error> {
        Ok(Download {
            stream: self.open(&request).await?,
            guest: self.clone(),
        })
    }

    /// Writes `content` into the guest, and returns the absolute path that was written.
    pub async fn upload(
        &self,
        transfer: Transfer,
        content: impl AsyncRead + Unpin,
    ) -> Result<Vec<u8>, Error> {
        let request = Request::Upload(transfer);
        let path: ByteBuf = self.call_with_body(request, content).await?;
        Ok(path.into_vec())
    }
}

/// The content of a file or a tar, as the guest sends it.
pub struct Download {
    stream: Stream,
    guest: Guest,
}

impl Download {
    /// Returns the next chunk, and `None` only once the whole content has come.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let chunk: ByteBuf = self.guest.read_reply(&mut self.stream).await?;
        if chunk.is_empty() {
            return Ok(None);
        }
        Ok(Some(chunk.into_vec()))
    }
}
