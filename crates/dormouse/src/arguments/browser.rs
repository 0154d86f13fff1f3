//! The commands for browsers and the vault. The comments here are their help.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Format, variable};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum BrowserCommand {
    /// List the browsers that are out on lease
    Ls(Format),
    /// Lease a browser for yourself, and print the link at which to sign in to sites in the app
    Open {
        /// [default: default]
        profile: Option<String>,
    },
    /// End a lease, and save its profile if it is writable
    Release { lease: String },
    /// List profiles, with the sites that they have cookies of
    Profiles(Format),
    /// Delete a profile, with all its logins
    Rm { profile: String },
    /// Let an agent read a site, or act on it, without asking. Where grants overlap, the narrowest decides
    Grant {
        /// An agent, a sandbox that is no chat's, or `*`
        agent: String,
        /// A domain with all that is under it, or `*`
        site: String,
        /// Let it click, type and fill too
        #[arg(long)]
        act: bool,
    },
    /// Take a grant away. A wider one then applies, if there is one
    Revoke { agent: String, site: String },
    /// List grants
    Grants(Format),
    /// Print what agents have recorded of sites, as JSON
    Guidance {
        /// Delete what is recorded of this one
        #[arg(long, value_name = "SITE")]
        forget: Option<String>,
    },
}

#[derive(Args)]
pub struct ItemOptions {
    #[arg(long)]
    pub name: Option<String>,
    /// Where a login may be filled. Give it again for each further origin
    #[arg(long)]
    pub url: Vec<String>,
    /// A login has username and mail_from; a card expiry and holder; and an address full_name, company, street, street2,
    /// city, region, postal_code, country, phone and email
    #[arg(long, value_name = "FIELD=VALUE", value_parser = variable)]
    pub set: Vec<(String, String)>,
    /// Fields to read from stdin or a prompt, a line each: password, totp, number or cvc [default for a new item: its
    /// password, or its number and cvc]
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    pub secret: Vec<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum VaultCommand {
    /// Add a login, a card or an address
    Add {
        #[arg(value_parser = ["login", "card", "address"], default_value = "login")]
        kind: String,
        #[command(flatten)]
        options: ItemOptions,
    },
    /// Change an item. What you do not give stays as it is
    Update {
        /// Its id or its name
        item: String,
        #[command(flatten)]
        options: ItemOptions,
    },
    /// Add the logins of a CSV export from a password manager or a browser, and name all that is left out
    Import {
        file: PathBuf,
        /// Let the file's password win over another that the vault has for the same login
        #[arg(long)]
        replace: bool,
    },
    /// List items, without their secrets
    Ls(Format),
    /// Delete an item
    Rm { item: String },
}
