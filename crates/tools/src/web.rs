//! The `web` namespace.
//!
//! A page is fetched through the egress of the caller's sandbox, so that sandbox's policy and audit
//! log apply to it and to every redirect.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{CallId, blocking, clip};
use dormouse_gateway::{Gateway, RedirectError, RequestError, SandboxEgress, follow_redirects};
use dormouse_sandbox::Sandboxes;
use encoding_rs::{Encoding, UTF_8};
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use serde_json::json;
use url::Url;

use crate::body::read_body;
use crate::markdown;
use crate::tool::{Effect, FailureMessage, File, Input, Namespace, Output, Tool, ToolCaller};

const MAX_PAGE_BYTES: usize = 8 << 20;
const MAX_REDIRECTS: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(45);
/// How far into a page its own declaration of a charset is looked for.
const CHARSET_SCAN_BYTES: usize = 1024;
const OUR_USER_AGENT: &str = concat!(
    "Mozilla/5.0 (compatible; dormouse/",
    env!("CARGO_PKG_VERSION"),
    ")"
);
const ACCEPTED_TYPES: &str = "text/markdown, text/html;q=0.9, */*;q=0.8";

pub struct Web {
    pub sandboxes: Arc<Sandboxes>,
    pub gateway: Arc<Gateway>,
}

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("only http and https can be fetched, and with no password in the URL")]
    UnsupportedUrl,
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Redirect(RedirectError),
}

impl From<RedirectError> for FetchError {
    fn from(error: RedirectError) -> Self {
        match error {
            // No request can even be built for a URL such as `file:///etc/passwd`.
            RedirectError::BadRequest(_) => Self::UnsupportedUrl,
            other => Self::Redirect(other),
        }
    }
}

/// The reply at the end of all redirects.
struct Page {
    url: Url,
    status: StatusCode,
    /// The `Content-Type` header in lower case, or empty.
    content_type: String,
    bytes: Vec<u8>,
}

impl Namespace for Web {
    fn name(&self) -> &'static str {
        "web"
    }

    fn tools(&self, _caller: &ToolCaller) -> Vec<Tool> {
        let fetch = Tool::new(
            "fetch",
            Effect::Read,
            "Fetch a page as Markdown. What is not text is saved as a file. No script is run.",
        )
        .required(
            "url",
            "string",
            "It must be one that your sandbox may reach",
        )
        .optional("raw", "boolean", "Leave HTML as it is");
        vec![fetch]
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _id: &CallId,
        _action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        match tokio::time::timeout(TIMEOUT, self.fetch(caller, input)).await {
            Ok(result) => result,
            Err(_) => Err(format!("it took over {} s", TIMEOUT.as_secs()).into()),
        }
    }
}

impl Web {
    async fn fetch(&self, caller: &ToolCaller, input: &Input) -> Result<Output, FailureMessage> {
        let parsed = parse_url(input.text("url"));
        let first_url = parsed.map_err(|error| format!("that is no URL: {error}"))?;
        let page = self.download(caller, first_url).await?;

        let url = page.url.clone();
        let status = page.status;
        let mut value = json!({
            "url": url.as_str(),
            "status": status.as_u16(),
            "content_type": page.content_type,
        });

        if status.is_success() && !page.is_text() {
            let size = page.bytes.len();
            let text = format!("It is {}, of {size} bytes.", page.content_type);
            let mut output = Output::new(text, value);
            output.files.push(File::new(url.path(), page.bytes));
            return Ok(output);
        }

        let is_raw = input.flag("raw");
        let render = move || if is_raw { page.text() } else { page.markdown() };
        let text = blocking(move || io::Result::Ok(render())).await?;
        if !status.is_success() {
            let excerpt = clip(text.trim(), 1000);
            return Err(format!("{url} answered {status}: {excerpt}").into());
        }
        value["markdown"] = json!(text);
        Ok(Output::new(text, value))
    }

    async fn download(&self, caller: &ToolCaller, url: Url) -> Result<Page, FailureMessage> {
        let egress = match &caller.sandbox {
            Some(id) => Some(self.sandboxes.get(id)?.egress()),
            None => None,
        };
        let mut headers = HeaderMap::new();
        headers.insert(USER_AGENT, HeaderValue::from_static(OUR_USER_AGENT));
        headers.insert(ACCEPT, HeaderValue::from_static(ACCEPTED_TYPES));

        let send_hop = |request| send(self.gateway.clone(), egress.clone(), request);
        let followed = follow_redirects(url, headers, MAX_REDIRECTS, send_hop).await?;

        let (head, body) = followed.reply.into_parts();
        let content_type = match head.headers.get(CONTENT_TYPE) {
            Some(value) => String::from_utf8_lossy(value.as_bytes()).to_lowercase(),
            None => String::new(),
        };
        let bytes = read_body(body, MAX_PAGE_BYTES).await?;
        Ok(Page {
            url: followed.url,
            status: head.status,
            content_type,
            bytes,
        })
    }
}

/// A URL without a scheme is taken to be `https`.
fn parse_url(text: &str) -> Result<Url, url::ParseError> {
    let text = text.trim();
    if text.contains("://") {
        Url::parse(text)
    } else {
        Url::parse(&format!("https://{text}"))
    }
}

/// Sends one request through a sandbox's egress, or as the server's own if there is none.
async fn send(
    gateway: Arc<Gateway>,
    egress: Option<Arc<SandboxEgress>>,
    request: Request<Vec<u8>>,
) -> Result<Response<Incoming>, FetchError> {
    if !is_fetchable(request.uri()) {
        return Err(FetchError::UnsupportedUrl);
    }
    let reply = match egress {
        Some(egress) => egress.request(request).await?,
        None => gateway.open_allowing_http(request).await?,
    };
    Ok(reply)
}

fn is_fetchable(uri: &Uri) -> bool {
    let is_http = matches!(uri.scheme_str(), Some("http" | "https"));
    let has_credentials = uri
        .authority()
        .is_some_and(|authority| authority.as_str().contains('@'));
    is_http && !has_credentials
}

impl Page {
    fn is_text(&self) -> bool {
        let kind = &self.content_type;
        if kind.is_empty() {
            return str::from_utf8(&self.bytes).is_ok();
        }
        let names_text = ["json", "xml", "javascript"]
            .iter()
            .any(|word| kind.contains(word));
        kind.starts_with("text/") || names_text
    }

    fn is_html(&self) -> bool {
        self.content_type.contains("html")
    }

    /// The page's text, converted to Markdown if it is HTML.
    fn markdown(&self) -> String {
        let text = self.text();
        if self.is_html() {
            return markdown::of_html(&text, Some(&self.url));
        }
        text
    }

    fn text(&self) -> String {
        let encoding = self.declared_encoding().unwrap_or(UTF_8);
        let (text, _encoding, _had_errors) = encoding.decode(&self.bytes);
        text.into_owned()
    }

    /// The encoding that the header names, or else the one that HTML names near its start.
    fn declared_encoding(&self) -> Option<&'static Encoding> {
        let in_header = charset_in(&self.content_type);
        if in_header.is_some() || !self.is_html() {
            return in_header;
        }
        let start = &self.bytes[..self.bytes.len().min(CHARSET_SCAN_BYTES)];
        charset_in(&String::from_utf8_lossy(start))
    }
}

fn charset_in(text: &str) -> Option<&'static Encoding> {
    let text = text.to_lowercase();
    let (_, rest) = text.split_once("charset=")?;
    let unquoted = rest.trim_start_matches(['"', '\'']);
    let label = unquoted.split(['"', '\'', ';', ' ', '>', '/']).next()?;
    Encoding::for_label(label.as_bytes())
}
