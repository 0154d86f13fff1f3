//! What sends a chat messages without a person.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSchedule {
    /// Five fields, such as `0 9 * * MON-FRI`.
    pub cron: String,
    /// An IANA name, such as `Europe/Paris`. The default is UTC.
    pub time_zone: Option<String>,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Schedule {
    pub id: String,
    pub chat: String,
    /// The end user whose chat that is, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_user: Option<String>,
    pub cron: String,
    pub time_zone: String,
    /// The pattern in words.
    pub description: String,
    pub text: String,
    /// Null while it is paused.
    pub next_at: Option<String>,
    /// Why it is paused, if it is. It sends nothing until it is resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    /// The message. Each request's body goes with it as a file.
    pub text: String,
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub id: String,
    pub chat: String,
    /// The end user whose chat that is, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_user: Option<String>,
    pub text: String,
    pub url: String,
    /// Only in the answer to the request that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}
