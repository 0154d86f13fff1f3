//! Paired devices, and what the app needs to know when it starts.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// An invitation for a device to log in to the app. The link and the code each work once.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Pairing {
    pub url: String,
    /// A short code to type into the app, in place of opening the link.
    pub code: String,
    /// The link as a QR code with no margin. Each string is a row, with `#` for a dark module.
    pub qr: Vec<String>,
    pub expires_at: String,
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// A device's request to log in.
#[derive(Deserialize, ToSchema)]
pub struct NewDevice {
    /// The token from a pairing's link, or the pairing's code.
    pub token: String,
    pub name: String,
}

/// A phone or browser that is logged in to the app.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Device {
    pub id: String,
    pub name: String,
    /// The id of the key or device that paired this device. Revoking that logs this device out.
    pub paired_by: String,
    /// Whether the device has subscribed to push messages.
    pub push: bool,
    pub created_at: String,
    /// When the device was last used, to the hour.
    pub seen_at: String,
}

/// A browser's `PushSubscription`, in the form of its JSON.
#[derive(Deserialize, ToSchema)]
pub struct PushSubscription {
    pub endpoint: String,
    pub keys: PushKeys,
    /// Browsers send this field, but the server ignores it: the push service says when a
    /// subscription has ended.
    #[serde(rename = "expirationTime")]
    pub expiration_time: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
pub struct PushKeys {
    pub p256dh: String,
    pub auth: String,
}

/// A device's report of whether the app is on its screen.
#[derive(Debug, Deserialize, ToSchema)]
pub struct Presence {
    /// True holds this device's push messages back for 25 s.
    pub visible: bool,
    /// A number that must grow with each report, so that a report which arrives late is ignored.
    pub clock: u64,
}

/// What the app needs to know about the caller and the server.
#[derive(Debug, Serialize, ToSchema)]
pub struct Session {
    pub user: String,
    /// Whether the user is the server's operator.
    pub operator: bool,
    /// The id of the calling device, if the caller is a device.
    pub device: Option<String>,
    /// The server's public key, with which to subscribe to push messages.
    pub push_key: String,
    /// The harnesses that are installed, and those that can be.
    pub harnesses: Vec<OfferedHarness>,
    /// What is wrong with the server's certificate, and what to do. Only the operator is told.
    pub certificate_problem: Option<String>,
}

/// A harness that is installed, or that can be.
#[derive(Debug, Serialize, ToSchema)]
pub struct OfferedHarness {
    pub name: String,
    pub installed: bool,
    /// The name of the secret in which the harness looks for its model API's key.
    pub secret: Option<String>,
    /// The host of the harness's model API.
    pub host: Option<String>,
}
