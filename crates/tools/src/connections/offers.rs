//! Services that can be connected by name. Pure.
//!
//! docs/owner/tools.md says where each address is documented.

use dormouse_api::tools::{NewConnection, Offer, Requirement};
use dormouse_base::clip;

use crate::error::Error;
use crate::mail;

struct Service {
    name: &'static str,
    title: &'static str,
    /// The URL of the service's MCP server.
    url: Option<&'static str>,
    needs: Requirement,
    hint: &'static str,
    help_url: Option<&'static str>,
    /// The OAuth scope to ask for.
    scope: Option<&'static str>,
}

/// What the request lacks. A key will do for an OAuth client, and a client for a key.
fn missing_from(new: &NewConnection, needs: Requirement) -> Option<&'static str> {
    let has_credentials = new.key.is_some() || new.oauth.client_id.is_some();
    match needs {
        Requirement::Key if !has_credentials => Some("a key"),
        Requirement::OAuthClient if !has_credentials => Some("a client's id and secret"),
        Requirement::MailAccount if new.mail.is_none() => Some("an address"),
        _ => None,
    }
}

const SERVICES: [Service; 6] = [
    Service {
        name: "github",
        title: "GitHub",
        url: Some("https://api.githubcopilot.com/mcp/"),
        needs: Requirement::Key,
        hint: "A personal access token, for the repositories that agents may see.",
        help_url: Some("https://github.com/settings/personal-access-tokens/new"),
        scope: None,
    },
    Service {
        name: "notion",
        title: "Notion",
        url: Some("https://mcp.notion.com/mcp"),
        needs: Requirement::Nothing,
        hint: "You sign in at Notion.",
        help_url: None,
        scope: None,
    },
    Service {
        name: "slack",
        title: "Slack",
        url: Some("https://mcp.slack.com/mcp"),
        needs: Requirement::OAuthClient,
        hint: "Slack wants an app of your own, with MCP turned on.",
        help_url: Some("https://api.slack.com/apps"),
        scope: Some(
            "search:read.public search:read.private search:read.im search:read.users \
             channels:history channels:read groups:history groups:read im:history im:read \
             users:read chat:write",
        ),
    },
    Service {
        name: "stripe",
        title: "Stripe",
        url: Some("https://mcp.stripe.com"),
        needs: Requirement::Nothing,
        hint: "You sign in at Stripe.",
        help_url: Some("https://docs.stripe.com/mcp"),
        scope: None,
    },
    Service {
        name: mail::NAME,
        title: "Mail",
        url: None,
        needs: Requirement::MailAccount,
        hint: "Any account with IMAP and SMTP, by an app password.",
        help_url: None,
        scope: None,
    },
    Service {
        name: "calendar",
        title: "Google Calendar",
        url: Some("https://calendarmcp.googleapis.com/mcp/v1"),
        needs: Requirement::OAuthClient,
        hint: "Google wants an OAuth client of your own, \
               in a project with the Calendar MCP API turned on.",
        help_url: Some("https://developers.google.com/workspace/guides/configure-mcp-servers"),
        scope: Some(
            "https://www.googleapis.com/auth/calendar.calendarlist.readonly \
             https://www.googleapis.com/auth/calendar.events.freebusy \
             https://www.googleapis.com/auth/calendar.events",
        ),
    },
];

impl Service {
    fn offer(&self) -> Offer {
        Offer {
            name: self.name.to_owned(),
            title: self.title.to_owned(),
            needs: self.needs,
            hint: self.hint.to_owned(),
            help_url: self.help_url.map(str::to_owned),
        }
    }
}

/// The services that can be connected by name.
pub fn offers() -> Vec<Offer> {
    SERVICES.iter().map(Service::offer).collect()
}

/// Fills in a request from the offer that it names, and refuses one that lacks what that needs.
pub fn apply(new: &mut NewConnection) -> Result<(), Error> {
    let Some(name) = new.offer.take() else {
        return Ok(());
    };
    let Some(service) = SERVICES.iter().find(|service| service.name == name) else {
        let names = SERVICES.map(|service| service.name).join(", ");
        return Err(Error::Invalid(format!(
            "`{}` is not one of {names}; give its URL or its command",
            clip(&name, 40)
        )));
    };

    if let Some(missing) = missing_from(new, service.needs) {
        let mut message = format!("{} needs {missing}. {}", service.title, service.hint);
        if let Some(help_url) = service.help_url {
            message += &format!(" {help_url}");
        }
        return Err(Error::Invalid(message));
    }

    new.url = service.url.map(str::to_owned);
    if new.oauth.scope.is_none() {
        new.oauth.scope = service.scope.map(str::to_owned);
    }
    Ok(())
}
