//! The `web` namespace. A page is fetched through the caller's own outlet, so its policy and its audit log apply.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::CallId;
use dormouse_gateway::Gateway;
use dormouse_sandbox::Sandboxes;
use encoding_rs::{Encoding, UTF_8};
use serde_json::json;
use url::Url;

use crate::{
    Caller, Effect, Failure, File, Input, Namespace, Output, Tool, clip, markdown, read_body,
};

const MAX_PAGE: usize = 8 << 20;
const MAX_REDIRECTS: usize = 10;
const PATIENCE: Duration = Duration::from_secs(45);

pub struct Web {
    pub sandboxes: Arc<Sandboxes>,
    pub gateway: Arc<Gateway>,
}

fn decode(bytes: &[u8], content_type: &str) -> String {
    let named = |text: &str| {
        let name = text
            .to_lowercase()
            .split_once("charset=")?
            .1
            .trim_start_matches(['"', '\''])
            .split(['"', '\'', ';', ' ', '>', '/'])
            .next()?
            .to_owned();
        Encoding::for_label(name.as_bytes())
    };
    let in_page = || {
        named(&String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]))
            .filter(|_| content_type.contains("html"))
    };
    named(content_type)
        .or_else(in_page)
        .unwrap_or(UTF_8)
        .decode(bytes)
        .0
        .into_owned()
}

impl Web {
    async fn fetch(&self, caller: &Caller, mut url: Url, is_raw: bool) -> Result<Output, Failure> {
        let outlet = caller
            .sandbox
            .as_ref()
            .map(|id| self.sandboxes.get(id))
            .transpose()?
            .map(|sandbox| sandbox.outlet());
        for _ in 0..=MAX_REDIRECTS {
            if !["http", "https"].contains(&url.scheme())
                || !url.username().is_empty()
                || url.password().is_some()
            {
                return Err(
                    "only http and https can be fetched, and with no password in the URL".into(),
                );
            }
            let request = http::Request::get(&url[..url::Position::AfterQuery])
                .header(
                    "user-agent",
                    concat!(
                        "Mozilla/5.0 (compatible; dormouse/",
                        env!("CARGO_PKG_VERSION"),
                        ")"
                    ),
                )
                .header("accept", "text/markdown, text/html;q=0.9, */*;q=0.8")
                .body(Vec::new())?;
            let (head, body) = match &outlet {
                Some(outlet) => outlet.clone().request(request).await?.into_parts(),
                None => self.gateway.open_allowing_http(request).await?.into_parts(),
            };
            let header = |name| {
                head.headers
                    .get(name)
                    .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
            };
            if let Some(next) = header("location").filter(|_| head.status.is_redirection()) {
                url = url.join(&next)?;
                continue;
            }
            let (bytes, kind) = (
                read_body(body, MAX_PAGE).await?,
                header("content-type").unwrap_or_default().to_lowercase(),
            );
            let mut about =
                json!({"url": url.as_str(), "status": head.status.as_u16(), "content_type": kind});
            let is_text = kind.starts_with("text/")
                || ["json", "xml", "javascript"]
                    .iter()
                    .any(|word| kind.contains(word));
            if head.status.is_success()
                && !is_text
                && (!kind.is_empty() || str::from_utf8(&bytes).is_err())
            {
                let (text, file) = (
                    format!("It is {kind}, of {} bytes.", bytes.len()),
                    File::new(url.path(), bytes),
                );
                return Ok(Output {
                    files: vec![file],
                    ..Output::new(text, about)
                });
            }
            let (base, is_html) = (url.clone(), kind.contains("html") && !is_raw);
            let read = move || {
                if is_html {
                    markdown::of_html(&decode(&bytes, &kind), Some(&base))
                } else {
                    decode(&bytes, &kind)
                }
            };
            let text = tokio::task::spawn_blocking(read).await?;
            if !head.status.is_success() {
                return Err(format!(
                    "{url} answered {}: {}",
                    head.status,
                    clip(text.trim(), 1000)
                )
                .into());
            }
            about["markdown"] = text.clone().into();
            return Ok(Output::new(text, about));
        }
        Err(format!("it redirects over {MAX_REDIRECTS} times").into())
    }
}

#[async_trait]
impl Namespace for Web {
    fn name(&self) -> &'static str {
        "web"
    }

    fn tools(&self, _: &Caller) -> Vec<Tool> {
        let fetch = Tool::new(
            "fetch",
            Effect::Read,
            "Fetch a page as Markdown. What is not text is saved as a file. No script is run.",
        );
        vec![
            fetch
                .needs(
                    "url",
                    "string",
                    "It must be one that your sandbox may reach",
                )
                .may("raw", "boolean", "Leave HTML as it is"),
        ]
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &CallId,
        _: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let given = input.text("url").trim();
        let url = if given.contains("://") {
            given.parse()
        } else {
            format!("https://{given}").parse()
        };
        let fetching = self.fetch(
            caller,
            url.map_err(|error| format!("that is no URL: {error}"))?,
            input.flag("raw"),
        );
        tokio::time::timeout(PATIENCE, fetching)
            .await
            .map_err(|_| format!("it took over {} s", PATIENCE.as_secs()))?
    }
}
