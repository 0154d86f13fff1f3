//! An HTTP server on loopback that records its requests. It stands in for an outside site or a
//! model's API.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use parking_lot::Mutex;

use super::RUNTIME;

/// A request that an origin has received.
#[derive(Debug, Clone)]
pub struct ReceivedRequest {
    pub path: String,
    /// One line of `name: value` for each header.
    pub headers: String,
    pub body: String,
}

impl ReceivedRequest {
    async fn read(request: Request) -> Self {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        Self {
            path: head.uri.path().into(),
            headers: header_lines(&head.headers),
            body: String::from_utf8_lossy(&body).into_owned(),
        }
    }
}

/// Writes one line of `name: value` for each header.
pub fn header_lines(headers: &HeaderMap) -> String {
    headers
        .iter()
        .map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())))
        .collect()
}

pub struct Origin {
    pub url: String,
    requests: Arc<Mutex<Vec<ReceivedRequest>>>,
    task: tokio::task::JoinHandle<std::io::Result<()>>,
}

impl Origin {
    /// Starts a server that responds to every request with what `answer` returns.
    pub fn start(answer: impl Fn(&ReceivedRequest) -> Response + Send + Sync + 'static) -> Self {
        let answer = Arc::new(answer);
        let requests = Arc::<Mutex<Vec<ReceivedRequest>>>::default();
        let record = requests.clone();
        let router = axum::Router::new().fallback(move |request: Request| async move {
            let request = ReceivedRequest::read(request).await;
            record.lock().push(request.clone());
            answer(&request)
        });

        let binding = tokio::net::TcpListener::bind("127.0.0.1:0");
        let listener = RUNTIME.block_on(binding).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let task = RUNTIME.spawn(async { axum::serve(listener, router).await });
        Self {
            url,
            requests,
            task,
        }
    }

    /// The `[gateway.hosts]` section of config.toml that sends these hosts here.
    pub fn serving(&self, hosts: &[&str]) -> String {
        format!("[gateway.hosts]\n{}", self.host_lines(hosts))
    }

    /// The lines that send these hosts here, for a `[gateway.hosts]` section that has begun.
    pub fn host_lines(&self, hosts: &[&str]) -> String {
        hosts
            .iter()
            .map(|host| format!("'{host}' = '{}'\n", self.url))
            .collect()
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<ReceivedRequest> {
        self.requests.lock().clone()
    }

    pub fn last(&self) -> ReceivedRequest {
        self.requests()
            .pop()
            .expect("the origin was sent a request")
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.task.abort();
    }
}
