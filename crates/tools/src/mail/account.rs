//! A mail account's settings, and those of the well-known providers. No I/O.

use dormouse_api::tools::NewMailAccount;
use dormouse_gateway::{Gateway, Host};
use serde::{Deserialize, Serialize};

use super::address::{Address, InvalidAddress};
use crate::oauth;

// The default ports, on which TLS starts at once. Any other port must offer STARTTLS.
pub const IMAP_TLS_PORT: u16 = 993;
pub const SMTP_TLS_PORT: u16 = 465;

struct Provider {
    domains: &'static [&'static str],
    imap: &'static str,
    smtp: &'static str,
    oauth: Option<OAuthSettings>,
}

struct OAuthSettings {
    authorization_url: &'static str,
    token_url: &'static str,
    scope: &'static str,
}

const PROVIDERS: &[Provider] = &[
    Provider {
        domains: &["gmail.com", "googlemail.com"],
        imap: "imap.gmail.com:993",
        smtp: "smtp.gmail.com:465",
        oauth: Some(OAuthSettings {
            authorization_url: "https://accounts.google.com/o/oauth2/v2/auth",
            token_url: "https://oauth2.googleapis.com/token",
            scope: "https://mail.google.com/",
        }),
    },
    Provider {
        domains: &["outlook.com", "hotmail.com", "live.com", "msn.com"],
        imap: "outlook.office365.com:993",
        smtp: "smtp-mail.outlook.com:587",
        oauth: Some(OAuthSettings {
            authorization_url: "https://login.microsoftonline.com/common/oauth2/v2.0/authorize",
            token_url: "https://login.microsoftonline.com/common/oauth2/v2.0/token",
            scope: "https://outlook.office.com/IMAP.AccessAsUser.All \
                    https://outlook.office.com/SMTP.Send offline_access",
        }),
    },
    Provider {
        domains: &["icloud.com", "me.com", "mac.com"],
        imap: "imap.mail.me.com:993",
        smtp: "smtp.mail.me.com:587",
        oauth: None,
    },
    Provider {
        domains: &["fastmail.com", "fastmail.fm"],
        imap: "imap.fastmail.com:993",
        smtp: "smtp.fastmail.com:465",
        oauth: None,
    },
    Provider {
        domains: &["yahoo.com", "ymail.com"],
        imap: "imap.mail.yahoo.com:993",
        smtp: "smtp.mail.yahoo.com:465",
        oauth: None,
    },
];

#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error(transparent)]
    Address(#[from] InvalidAddress),
    #[error("the servers of {0} are not known; give its IMAP and SMTP servers")]
    UnknownDomain(String),
    #[error(transparent)]
    BadHost(#[from] dormouse_gateway::Error),
    #[error("write a mail server as HOST or HOST:PORT")]
    BadPort,
    #[error(
        "give an app password, or for XOAUTH2 a client's id, \
         with its endpoints unless it is Google's or Microsoft's"
    )]
    NoCredentials,
    #[error("the user's name must be one line")]
    BadUser,
}

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub address: String,
    /// The name to log in with.
    pub(super) user: String,
    /// The IMAP server's host and port.
    pub(super) imap: (String, u16),
    /// The SMTP server's host and port.
    pub(super) smtp: (String, u16),
}

pub enum Secret {
    Password(String),
    /// An OAuth access token, for XOAUTH2.
    Token(String),
}

/// An account, with all that is needed to reach it.
pub struct Login<'a> {
    pub(super) account: &'a Account,
    pub(super) gateway: &'a Gateway,
    pub(super) secret: Secret,
}

impl Account {
    /// Checks a new account, and fills in its provider's servers.
    ///
    /// An account with no password has an OAuth `client`, which gets its provider's endpoints.
    pub fn new(
        new: &NewMailAccount,
        client: Option<&mut oauth::Client>,
    ) -> Result<Self, AccountError> {
        let address = Address::parse(&new.address)?.email;
        let domain = address
            .rsplit('@')
            .next()
            .unwrap_or_default()
            .to_lowercase();
        let provider = PROVIDERS
            .iter()
            .find(|provider| provider.domains.iter().any(|known| *known == domain));
        let unknown_domain = || AccountError::UnknownDomain(domain.clone());

        let imap = new.imap.as_deref().or(provider.map(|known| known.imap));
        let imap = parse_server(imap.ok_or_else(unknown_domain)?, IMAP_TLS_PORT)?;
        let smtp = new.smtp.as_deref().or(provider.map(|known| known.smtp));
        let smtp = parse_server(smtp.ok_or_else(unknown_domain)?, SMTP_TLS_PORT)?;

        if let Some(client) = client {
            let (imap_host, _port) = &imap;
            fill_in_endpoints(client, imap_host);
            if !client.is_complete() {
                return Err(AccountError::NoCredentials);
            }
        }

        let user = match &new.user {
            Some(user) => user.trim().to_owned(),
            None => address.clone(),
        };
        if user.contains(char::is_control) {
            return Err(AccountError::BadUser);
        }
        Ok(Self {
            address,
            user,
            imap,
            smtp,
        })
    }

    pub fn login<'a>(&'a self, gateway: &'a Gateway, secret: Secret) -> Login<'a> {
        Login {
            account: self,
            gateway,
            secret,
        }
    }
}

/// Parses `HOST` or `HOST:PORT`.
fn parse_server(text: &str, default_port: u16) -> Result<(String, u16), AccountError> {
    let text = text.trim();
    let Some((host, port)) = text.rsplit_once(':') else {
        return Ok((text.parse::<Host>()?.to_string(), default_port));
    };
    let host: Host = host.parse()?;
    let port: u16 = port.parse().map_err(|_| AccountError::BadPort)?;
    Ok((host.to_string(), port))
}

/// The provider is found by its IMAP host, since it may also serve its customers' own domains.
fn fill_in_endpoints(client: &mut oauth::Client, imap_host: &str) {
    let provider = PROVIDERS
        .iter()
        .find(|provider| provider.imap.split(':').next() == Some(imap_host));
    let Some(settings) = provider.and_then(|provider| provider.oauth.as_ref()) else {
        return;
    };
    client
        .authorization_url
        .get_or_insert_with(|| settings.authorization_url.to_owned());
    client
        .token_url
        .get_or_insert_with(|| settings.token_url.to_owned());
    client
        .scope
        .get_or_insert_with(|| settings.scope.to_owned());
}
