//! Services that can be connected by name. docs/owner/tools.md says where each address is documented.

use dormouse_api::tools::{NewConnection, Offer};

use crate::{Error, clip, mail};

struct Service {
    name: &'static str,
    title: &'static str,
    url: &'static str,
    needs: &'static str,
    hint: &'static str,
    help_url: &'static str,
    scope: &'static str,
}

const SERVICES: [Service; 6] = [
    Service {
        name: "github",
        title: "GitHub",
        url: "https://api.githubcopilot.com/mcp/",
        needs: "key",
        hint: "A personal access token, for the repositories that agents may see.",
        help_url: "https://github.com/settings/personal-access-tokens/new",
        scope: "",
    },
    Service {
        name: "notion",
        title: "Notion",
        url: "https://mcp.notion.com/mcp",
        needs: "nothing",
        hint: "You sign in at Notion.",
        help_url: "",
        scope: "",
    },
    Service {
        name: "slack",
        title: "Slack",
        url: "https://mcp.slack.com/mcp",
        needs: "client",
        hint: "Slack wants an app of your own, with MCP turned on.",
        help_url: "https://api.slack.com/apps",
        scope: "search:read.public search:read.private search:read.im search:read.users channels:history channels:read \
                groups:history groups:read im:history im:read users:read chat:write",
    },
    Service {
        name: "stripe",
        title: "Stripe",
        url: "https://mcp.stripe.com",
        needs: "nothing",
        hint: "You sign in at Stripe.",
        help_url: "https://docs.stripe.com/mcp",
        scope: "",
    },
    Service {
        name: mail::NAME,
        title: "Mail",
        url: "",
        needs: "mail",
        hint: "Any account with IMAP and SMTP, by an app password.",
        help_url: "",
        scope: "",
    },
    Service {
        name: "calendar",
        title: "Google Calendar",
        url: "https://calendarmcp.googleapis.com/mcp/v1",
        needs: "client",
        hint: "Google wants an OAuth client of your own, in a project with the Calendar MCP API turned on.",
        help_url: "https://developers.google.com/workspace/guides/configure-mcp-servers",
        scope: "https://www.googleapis.com/auth/calendar.calendarlist.readonly \
                https://www.googleapis.com/auth/calendar.events.freebusy https://www.googleapis.com/auth/calendar.events",
    },
];

pub fn offers() -> Vec<Offer> {
    let offer = |service: &Service| Offer {
        name: service.name.into(),
        title: service.title.into(),
        needs: service.needs.into(),
        hint: service.hint.into(),
        help_url: Some(service.help_url.into()).filter(|url: &String| !url.is_empty()),
    };
    SERVICES.iter().map(offer).collect()
}

/// Fills in what the offer says, and refuses a request that lacks what it needs.
pub fn apply(new: &mut NewConnection) -> Result<(), Error> {
    let Some(name) = new.offer.take() else {
        return Ok(());
    };
    let names = SERVICES.map(|service| service.name).join(", ");
    let unknown = || {
        Error::Invalid(format!(
            "`{}` is not one of {names}; give its URL or its command",
            clip(&name, 40)
        ))
    };
    let service = SERVICES
        .iter()
        .find(|service| service.name == name)
        .ok_or_else(unknown)?;
    let lacks = match service.needs {
        "mail" => new.mail.is_none().then_some("an address"),
        needs if needs != "nothing" && new.key.is_none() && new.oauth.client_id.is_none() => {
            Some(if needs == "key" {
                "a key"
            } else {
                "a client's id and secret"
            })
        }
        _ => None,
    };
    if let Some(lacks) = lacks {
        return Err(Error::Invalid(
            format!(
                "{} needs {lacks}. {} {}",
                service.title, service.hint, service.help_url
            )
            .trim_end()
            .into(),
        ));
    }
    new.url = Some(service.url.into()).filter(|url: &String| !url.is_empty());
    new.oauth.scope = new
        .oauth
        .scope
        .take()
        .or((!service.scope.is_empty()).then(|| service.scope.into()));
    Ok(())
}
