//! Paired devices, and what the app needs to know at its start.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The link and the code each work once.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Pairing {
    pub url: String,
    pub code: String,
    /// The link as a QR code: a row for each line, with `#` for dark and no margin.
    pub qr: Vec<String>,
    pub expires_at: String,
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(Deserialize, ToSchema)]
pub struct NewDevice {
    /// A link's token, or a code.
    pub token: String,
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Device {
    pub id: String,
    pub name: String,
    /// The id of the key or device that paired this device. Revoking that signs this device out.
    pub paired_by: String,
    /// Whether it has asked for push messages.
    pub push: bool,
    pub created_at: String,
    /// To the hour.
    pub seen_at: String,
}

/// What a browser's `PushSubscription` gives as JSON.
#[derive(Deserialize, ToSchema)]
pub struct PushSubscription {
    pub endpoint: String,
    pub keys: PushKeys,
    /// Browsers include it. It is not used, since the push service says when a subscription has ended.
    #[serde(rename = "expirationTime")]
    pub expiration_time: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
pub struct PushKeys {
    pub p256dh: String,
    pub auth: String,
}

#[derive(Debug, Deserialize, ToSchema)]
pub struct Presence {
    /// True holds this device's push messages back for 25 s.
    pub visible: bool,
    /// It must grow from call to call, so that one which is overtaken does not count.
    pub clock: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Session {
    pub user: String,
    pub operator: bool,
    /// The id of the device that is asking, if one is.
    pub device: Option<String>,
    /// The server's key, to subscribe to push messages with.
    pub push_key: String,
    /// Those that are installed, and those that can be.
    pub harnesses: Vec<OfferedHarness>,
    /// For the operator: what is wrong with the server's certificate, and what to do.
    pub certificate_problem: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct OfferedHarness {
    pub name: String,
    pub installed: bool,
    /// The secret in which it looks for its model API's key, and that API's host.
    pub secret: Option<String>,
    pub host: Option<String>,
}
