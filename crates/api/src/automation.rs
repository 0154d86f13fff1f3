//! Schedules and webhooks, which send messages to a chat without a person.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A request to send a message to a chat at set times.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSchedule {
    /// When to send the message, as five cron fields, such as `0 9 * * MON-FRI`.
    pub cron: String,
    /// The IANA time zone of the cron fields, such as `Europe/Paris`. The default is UTC.
    pub time_zone: Option<String>,
    /// The message to send.
    pub text: String,
}

/// A message that is sent to a chat at set times.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Schedule {
    pub id: String,
    /// The id of the chat that gets the message.
    pub chat: String,
    /// The end user that the chat belongs to, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_user: Option<String>,
    pub cron: String,
    pub time_zone: String,
    /// The cron pattern in words.
    pub description: String,
    /// The message that is sent.
    pub text: String,
    /// When the message is next sent. Null while the schedule is paused.
    pub next_at: Option<String>,
    /// Why the schedule is paused, if it is. A paused schedule sends nothing until it is resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused: Option<String>,
}

/// A request for a URL that sends a message to a chat when it is called.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    /// The message to send. The body of each request is attached to it as a file.
    pub text: String,
}

// This type holds a secret, so it has no `Debug` and cannot be logged.
/// A URL that sends a message to a chat when it gets a signed request.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub id: String,
    /// The id of the chat that gets the message.
    pub chat: String,
    /// The end user that the chat belongs to, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_user: Option<String>,
    pub text: String,
    pub url: String,
    /// The secret that requests are signed with. It is given only in the answer to the request that
    /// made the webhook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}
