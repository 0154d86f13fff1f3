//! The environment that points a sandbox's S3 clients at its memory's bucket. None of it is secret.

use dormouse_memory::{Memory, Storage};
use dormouse_sandbox::STORAGE_HOST;
use url::Url;

/// The sync script writes this file, which makes AWS's tools fetch credentials from the host.
const AWS_CONFIG: &str = "/memory/.git/aws";

/// The bucket's endpoint if it speaks plain HTTP, and so is on the operator's own network.
pub fn plain_endpoint(storage: &Storage) -> Option<Url> {
    let endpoint = storage.bucket.as_ref()?.endpoint.as_ref()?;
    Url::parse(endpoint)
        .ok()
        .filter(|url| url.scheme() == "http")
}

pub fn variables(memory: &Memory, storage: &Storage) -> Vec<(String, String)> {
    let Some(bucket) = &storage.bucket else {
        return Vec::new();
    };
    let mut variables = vec![
        ("AWS_CONFIG_FILE".into(), AWS_CONFIG.into()),
        ("AWS_REGION".into(), bucket.region.clone()),
        ("AWS_DEFAULT_REGION".into(), bucket.region.clone()),
        ("DORMOUSE_MIRROR".into(), memory.status().mirror),
        ("DORMOUSE_OBSERVATIONS".into(), memory.added_observations()),
    ];
    let endpoint = match plain_endpoint(storage) {
        Some(url) => Some(format!(
            "http://{STORAGE_HOST}{}",
            url.path().trim_end_matches('/')
        )),
        None => bucket.endpoint.clone(),
    };
    if let Some(endpoint) = endpoint {
        variables.push(("AWS_ENDPOINT_URL".into(), endpoint));
    }
    variables
}
