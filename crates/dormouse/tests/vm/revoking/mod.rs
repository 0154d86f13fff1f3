//! Whatever a key or a device obtained ends with it. The app's side is in
//! web/e2e/signing-out.spec.js.

mod devices;
mod sandboxes;
mod triggers;

use std::rc::Rc;

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::host::send;
use crate::support::{Host, RUNTIME, string};

/// A client that holds a key or a device's cookie. The server runs for as long as it has a client.
struct Client {
    host: Rc<Host>,
    header: &'static str,
    secret: String,
}

impl Client {
    fn operator_of(host: Host) -> Self {
        Self {
            header: "x-api-key",
            secret: host.key(),
            host: Rc::new(host),
        }
    }

    /// Starts a server, and returns a client with its operator's key.
    fn operator() -> Self {
        Self::operator_of(Host::start(""))
    }

    /// Returns another client of the same server.
    fn with_key(&self, key: String) -> Self {
        Self {
            host: Rc::clone(&self.host),
            header: "x-api-key",
            secret: key,
        }
    }

    /// Adds the user `ada`, and returns a client with her key.
    fn add_ada(&self) -> Self {
        self.with_key(self.host.cli("user add ada").ok())
    }

    /// Replaces the key of the user `ada`, and returns a client with the new one.
    fn rekey_ada(&self) -> Self {
        self.with_key(self.host.cli("user rekey ada").ok())
    }

    /// Pairs a device with the same server, showing nothing but `token`. Returns the device, or
    /// the status of the refusal.
    fn redeem(&self, token: &str) -> Result<Self, u16> {
        let request = self
            .host
            .request("POST", "/api/v1/devices")
            .json(&json!({"token": token, "name": "Phone"}));
        let response = RUNTIME.block_on(request.send()).unwrap();
        let Some(header) = response.headers().get("set-cookie") else {
            return Err(response.status().as_u16());
        };
        let cookie = header.to_str().unwrap().split(';').next().unwrap();
        Ok(Self {
            host: Rc::clone(&self.host),
            header: "cookie",
            secret: cookie.to_owned(),
        })
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.host
            .request(method, path)
            .header(self.header, &self.secret)
            .header("sec-fetch-site", "same-origin")
    }

    /// Makes a request that must succeed.
    #[track_caller]
    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, text) = send(self.request(method, path).json(&body));
        assert!(status < 300, "{method} {path}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call("POST", path, body)
    }

    fn pairing_code(&self) -> String {
        string(&self.post("/api/v1/pairings", Value::Null)["code"])
    }

    fn pair_another(&self) -> Self {
        self.redeem(&self.pairing_code()).unwrap()
    }

    fn device_id(&self) -> String {
        string(&self.get("/api/v1/session")["device"])
    }

    fn is_signed_in(&self) -> bool {
        send(self.request("GET", "/api/v1/session")).0 == 200
    }

    fn sign_out(&self, device: &Client) {
        let path = format!("/api/v1/devices/{}", device.device_id());
        self.call("DELETE", &path, Value::Null);
    }
}
