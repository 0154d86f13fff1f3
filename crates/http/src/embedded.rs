//! The web app's files, which the binary embeds and hands down.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;

/// One file of the web app.
#[derive(Clone, Copy)]
pub struct Asset {
    /// The file's path from the app's root, with no leading slash.
    pub path: &'static str,
    pub gzipped: &'static [u8],
}

impl Asset {
    pub(crate) fn content_type(&self) -> &'static str {
        match self.path.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("js") => "text/javascript",
            Some("css") => "text/css",
            Some("svg") => "image/svg+xml",
            Some("png") => "image/png",
            Some("webmanifest") => "application/manifest+json",
            _ => "application/octet-stream",
        }
    }

    pub(crate) fn cache_control(&self) -> &'static str {
        // Vite names the files of this folder by their content.
        if self.path.starts_with("assets/") {
            "public, max-age=31536000, immutable"
        } else {
            "no-cache"
        }
    }

    pub(crate) fn etag(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.gzipped.hash(&mut hasher);
        format!("W/\"{:x}\"", hasher.finish())
    }

    pub(crate) fn decompress(&self) -> Vec<u8> {
        let mut content = Vec::new();
        flate2::read::GzDecoder::new(self.gzipped)
            .read_to_end(&mut content)
            .expect("the build has gzipped it");
        content
    }
}

/// All the files of the web app.
pub struct Assets(Vec<Asset>);

impl Assets {
    pub fn new(assets: Vec<Asset>) -> Self {
        Self(assets)
    }

    /// Finds the file that a URL's path names.
    pub fn find(&self, url_path: &str) -> Option<&Asset> {
        let path = match url_path {
            "/" => "index.html",
            other => other.strip_prefix('/')?,
        };
        self.0.iter().find(|asset| asset.path == path)
    }
}
