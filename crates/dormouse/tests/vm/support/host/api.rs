//! Calls the server's HTTP API.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::sync::LazyLock;

use reqwest::RequestBuilder;
use serde_json::Value;

use super::Host;
use crate::support::{RUNTIME, WAIT_TIMEOUT};

impl Host {
    /// The operator's API key.
    pub fn key(&self) -> String {
        let key = fs::read_to_string(self.home.join("operator.key")).unwrap();
        key.trim().to_owned()
    }

    /// The server's URL, whose port changes whenever the server starts.
    pub fn url(&self) -> String {
        let record = fs::read(self.home.join("server.json")).unwrap();
        let address: Value = serde_json::from_slice(&record).unwrap();
        address["url"].as_str().unwrap().to_owned()
    }

    /// A request that carries no key.
    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        http_client().request(method.parse().unwrap(), self.url() + path)
    }

    /// A request that carries the operator's key.
    pub fn operator_request(&self, method: &str, path: &str) -> RequestBuilder {
        self.request(method, path).bearer_auth(self.key())
    }

    /// Calls the API as the operator. Returns the status, and the body or null if it is not JSON.
    pub fn api(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        send_json(self.operator_request(method, path), &body)
    }

    /// Calls the API as the operator, acting for one of their end users.
    pub fn api_for(&self, end_user: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = self
            .operator_request(method, path)
            .header("dormouse-user", end_user.as_bytes());
        send_json(request, &body)
    }

    /// The body that the operator gets for a GET of `path`, whatever the status.
    pub fn get(&self, path: &str) -> Value {
        let (_, body) = self.api("GET", path, Value::Null);
        body
    }

    /// A sandbox's id and its access token.
    pub fn access(&self, sandbox: &str) -> (String, String) {
        let about = self.get(&format!("/sandboxes/{sandbox}"));
        let id = about["sandboxID"].as_str().unwrap();
        let token = about["envdAccessToken"].as_str().unwrap();
        (id.into(), token.into())
    }

    /// A request that carries a sandbox's access token.
    pub fn sandbox_request(&self, sandbox: &str, method: &str, path: &str) -> RequestBuilder {
        let (id, token) = self.access(sandbox);
        self.request(method, path)
            .header("e2b-sandbox-id", id)
            .header("x-access-token", token)
    }

    /// Connects to the server, for a test that writes HTTP itself.
    pub fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(self.url().trim_start_matches("http://")).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        socket
    }

    /// The value of a metric, or 0 if there is none of that name.
    pub fn metric(&self, name: &str) -> f64 {
        let (_, text) = send(self.operator_request("GET", "/metrics"));
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
            .unwrap_or_default()
    }
}

/// A client for loopback. It keeps no connections, since tests stop and kill servers.
pub fn http_client() -> &'static reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        reqwest::Client::builder()
            .no_proxy()
            .pool_max_idle_per_host(0)
            .build()
            .unwrap()
    });
    &CLIENT
}

/// Sends a request, and returns the status and the body.
pub fn send(request: RequestBuilder) -> (u16, String) {
    RUNTIME.block_on(async {
        let mut response = request.send().await.unwrap();
        let status = response.status().as_u16();
        // The inbox is a stream that never ends, so only its first event is read.
        if response.url().path() == "/api/v1/inbox" {
            let event = response.chunk().await.unwrap().unwrap();
            return (status, String::from_utf8_lossy(&event).into_owned());
        }
        (status, response.text().await.unwrap())
    })
}

/// Reads a response as far as its status, such as `HTTP/1.1 200`.
pub fn read_status(socket: &mut TcpStream) -> String {
    let mut start = [0; 12];
    socket.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start).into_owned()
}

fn send_json(request: RequestBuilder, body: &Value) -> (u16, Value) {
    let (status, text) = send(request.json(body));
    (status, serde_json::from_str(&text).unwrap_or_default())
}
