//! An HTTP server on loopback that records what it is sent, standing in for an outside site or a model API.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::response::Response;

use super::RUNTIME;

#[derive(Debug, Clone)]
pub struct Seen {
    pub path: String,
    /// A line for each.
    pub headers: String,
    pub body: String,
}

pub struct Origin {
    pub url: String,
    seen: Arc<Mutex<Vec<Seen>>>,
    task: tokio::task::JoinHandle<std::io::Result<()>>,
}

impl Origin {
    pub fn start(answer: impl Fn(&Seen) -> Response + Send + Sync + 'static) -> Self {
        let (answer, seen) = (Arc::new(answer), Arc::<Mutex<Vec<Seen>>>::default());
        let record = seen.clone();
        let router = axum::Router::new().fallback(move |request: Request| async move {
            let (head, body) = request.into_parts();
            let headers = head
                .headers
                .iter()
                .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()))
                .collect();
            let body =
                String::from_utf8_lossy(&axum::body::to_bytes(body, usize::MAX).await.unwrap())
                    .into_owned();
            let request = Seen {
                path: head.uri.path().into(),
                headers,
                body,
            };
            record.lock().unwrap().push(request.clone());
            answer(&request)
        });
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        Self {
            url,
            seen,
            task: RUNTIME.spawn(async { axum::serve(listener, router).await }),
        }
    }

    /// The part of config.toml that sends these hosts here.
    pub fn serving(&self, hosts: &[&str]) -> String {
        hosts
            .iter()
            .fold("[gateway.hosts]\n".into(), |config, host| {
                format!("{config}'{host}' = '{}'\n", self.url)
            })
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().expect("the origin was sent a request")
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.task.abort();
    }
}
