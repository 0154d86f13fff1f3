//! Has the server build its built-in templates, with the progress shown.

use dormouse_api::template::Template;
use reqwest::StatusCode;

use super::progress;
use crate::client::{Client, encode, has_status};

pub async fn build(client: &Client, name: &str, fresh: bool) -> anyhow::Result<()> {
    let path = format!("/api/v1/templates/{}/build?fresh={fresh}", encode(name));
    let response = client.post(&path, &()).await?;
    progress::watch(&format!("building template {name}"), response).await
}

/// Builds the named template now, if it is a built-in one that has not been built yet.
///
/// The server would build it anyway at its first use, but silently. Asking first shows the
/// progress, at least to the operator.
pub async fn ensure_built(client: &Client, name: Option<&str>) -> anyhow::Result<()> {
    let templates: Vec<Template> = client.get("/v2/templates").await?;
    let Some(name) = name else {
        return Ok(());
    };
    if templates.iter().any(|template| has_name(template, name)) {
        return Ok(());
    }

    match build(client, name, false).await {
        Err(error) if is_declined(&error) => Ok(()),
        result => result,
    }
}

fn has_name(template: &Template, name: &str) -> bool {
    template.id == name || template.aliases.iter().any(|alias| alias == name)
}

/// Whether the server has declined to start a build, as it does for a user who is not the operator
/// or a name that is not built in. The request that needs the template reports any real problem.
fn is_declined(error: &anyhow::Error) -> bool {
    has_status(error, StatusCode::FORBIDDEN)
        || has_status(error, StatusCode::NOT_FOUND)
        || has_status(error, StatusCode::CONFLICT)
}
