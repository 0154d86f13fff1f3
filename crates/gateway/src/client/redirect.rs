//! Follows redirects, for every caller that does. It does not know how a request is sent.

use hyper::header::{AUTHORIZATION, COOKIE, HeaderMap, LOCATION};
use hyper::{Request, Response};
use url::{Position, Url};

#[derive(Debug, thiserror::Error)]
pub enum RedirectError {
    #[error("it redirects over {0} times")]
    TooMany(usize),
    #[error(transparent)]
    BadLocation(#[from] url::ParseError),
    #[error(transparent)]
    BadRequest(#[from] hyper::http::Error),
}

/// The first reply that is no redirect, and the URL that gave it.
pub struct FinalReply<B> {
    pub url: Url,
    pub reply: Response<B>,
}

/// Gets `url`, following up to `max_redirects` redirects. `send` makes each request.
///
/// Every request has `headers`, but the credentials among them go only to the origin of `url`.
/// Those are `Authorization`, `Cookie`, and any value that is marked as sensitive.
pub async fn follow_redirects<B, E, F>(
    mut url: Url,
    headers: HeaderMap,
    max_redirects: usize,
    mut send: impl FnMut(Request<Vec<u8>>) -> F,
) -> Result<FinalReply<B>, E>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: From<RedirectError>,
{
    let first_origin = url.origin();
    for _ in 0..=max_redirects {
        let hop_headers = if url.origin() == first_origin {
            headers.clone()
        } else {
            without_credentials(&headers)
        };
        let request = get_request(&url, hop_headers)?;
        let reply = send(request).await?;
        match redirect_target(&url, &reply)? {
            Some(next) => url = next,
            None => return Ok(FinalReply { url, reply }),
        }
    }
    Err(RedirectError::TooMany(max_redirects).into())
}

fn get_request(url: &Url, headers: HeaderMap) -> Result<Request<Vec<u8>>, RedirectError> {
    let mut request = Request::get(&url[..Position::AfterQuery]).body(Vec::new())?;
    *request.headers_mut() = headers;
    Ok(request)
}

fn redirect_target<B>(url: &Url, reply: &Response<B>) -> Result<Option<Url>, RedirectError> {
    if !reply.status().is_redirection() {
        return Ok(None);
    }
    let Some(location) = reply.headers().get(LOCATION) else {
        return Ok(None);
    };
    let target = url.join(&String::from_utf8_lossy(location.as_bytes()))?;
    Ok(Some(target))
}

fn without_credentials(headers: &HeaderMap) -> HeaderMap {
    let mut kept = HeaderMap::new();
    for (name, value) in headers {
        let is_credential = name == AUTHORIZATION || name == COOKIE || value.is_sensitive();
        if !is_credential {
            kept.append(name.clone(), value.clone());
        }
    }
    kept
}
