//! `browser`: manages leases of browsers, their profiles, and agents' grants for sites.

use anyhow::bail;
use clap::Subcommand;
use dormouse_api::browser::{Access, Lease, LeaseMode, NewLease, Profile, Released, SiteGrant};
use reqwest::Method;
use serde_json::Value;

use crate::client::{Client, encode};
use crate::output::{self, Format, line, note};
use crate::templates::built_in;

const LEASES: &str = "/api/v1/browser/leases";
const PROFILES: &str = "/api/v1/browser/profiles";
const GRANTS: &str = "/api/v1/browser/grants";
const GUIDANCE: &str = "/api/v1/browser/guidance";

/// How long `browser open` waits for a profile that another lease is writing to.
const OPEN_TIMEOUT_SECONDS: u64 = 10;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the browsers that are out on lease.
    Ls(Format),
    /// Lease a browser for yourself, and print the app's link at which you can log in to sites.
    Open {
        /// The profile that keeps the logins [default: `default`]
        profile: Option<String>,
    },
    /// End a lease, and save its profile if the lease is writable.
    Release {
        /// The lease's id.
        lease: String,
    },
    /// List profiles, with the sites that they have cookies of.
    Profiles(Format),
    /// Delete a profile, with all its logins.
    Rm {
        /// The profile's name.
        profile: String,
    },
    /// Let an agent read a site, or act on it, without asking.
    ///
    /// Where grants overlap, the narrowest decides.
    Grant {
        /// An agent, a sandbox that belongs to no chat, or `*`.
        agent: String,
        /// A domain, which includes its subdomains, or `*`.
        site: String,
        /// Also let the agent click, type and fill in forms.
        #[arg(long)]
        act: bool,
    },
    /// Revoke a grant. A wider one then applies, if there is one.
    Revoke {
        /// The agent, sandbox or `*` that the grant is for.
        agent: String,
        /// The domain or `*` that the grant is for.
        site: String,
    },
    /// List grants.
    Grants(Format),
    /// Print what agents have recorded about sites, as JSON.
    Guidance {
        /// Delete what is recorded about this site.
        #[arg(long, value_name = "SITE")]
        forget: Option<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list_leases(client, format).await,
        Command::Open { profile } => open(client, profile).await,
        Command::Release { lease } => release(client, &lease).await,
        Command::Profiles(format) => list_profiles(client, format).await,
        Command::Rm { profile } => {
            let path = format!("{PROFILES}/{}", encode(profile));
            client.delete(&path).await
        }
        Command::Grant { agent, site, act } => {
            let access = if act { Access::Act } else { Access::Read };
            set_grant(client, agent, site, Some(access)).await
        }
        Command::Revoke { agent, site } => set_grant(client, agent, site, None).await,
        Command::Grants(format) => list_grants(client, format).await,
        Command::Guidance { forget: Some(site) } => {
            let path = format!("{GUIDANCE}/{}", encode(site));
            client.delete(&path).await
        }
        Command::Guidance { forget: None } => {
            let guidance: Value = client.get(GUIDANCE).await?;
            output::json(&guidance);
            Ok(())
        }
    }
}

async fn list_leases(client: &Client, format: Format) -> anyhow::Result<()> {
    let leases: Vec<Lease> = client.get(LEASES).await?;
    let headings = ["LEASE", "PROFILE", "WRITABLE", "HELD BY", "EXPIRES"];
    output::list(format, &leases, headings, |lease| {
        let writable = if lease.writable { "yes" } else { "no" };
        let holder = match &lease.agent {
            Some(agent) if !lease.taken_over => agent.as_str(),
            _ => "you",
        };
        [
            lease.lease_id.clone(),
            lease.profile.clone(),
            writable.into(),
            holder.into(),
            lease.expires_at.clone(),
        ]
    });
    Ok(())
}

async fn open(client: &Client, profile: Option<String>) -> anyhow::Result<()> {
    built_in::ensure_built(client, Some("browser")).await?;
    let request = NewLease {
        profile,
        mode: LeaseMode::Write,
        timeout: Some(OPEN_TIMEOUT_SECONDS),
        minutes: None,
    };
    let lease: Lease = client.post_and_read(LEASES, &request).await?;
    line(format_args!("{}/#/live/{}", client.url(), lease.lease_id));
    note(
        "open it on a paired device, where it is also under Settings, and press Done once you have \
         signed in",
    );
    Ok(())
}

async fn release(client: &Client, lease: &str) -> anyhow::Result<()> {
    let request = client.request(Method::DELETE, &format!("{LEASES}/{}", encode(lease)));
    let released: Released = client.send_and_read(request).await?;
    if let Some(problem) = released.problem {
        bail!("it is released, but {problem}");
    }
    Ok(())
}

async fn list_profiles(client: &Client, format: Format) -> anyhow::Result<()> {
    let profiles: Vec<Profile> = client.get(PROFILES).await?;
    output::list(format, &profiles, ["NAME", "SAVED", "SITES"], |profile| {
        [
            profile.name.clone(),
            profile.saved_at.clone(),
            profile.sites.join(", "),
        ]
    });
    Ok(())
}

/// Sets an agent's access to a site. `None` revokes the grant.
async fn set_grant(
    client: &Client,
    agent: String,
    site: String,
    access: Option<Access>,
) -> anyhow::Result<()> {
    let grant = SiteGrant {
        agent,
        site,
        access,
    };
    client.put(GRANTS, &grant).await?;
    Ok(())
}

async fn list_grants(client: &Client, format: Format) -> anyhow::Result<()> {
    let grants: Vec<SiteGrant> = client.get(GRANTS).await?;
    output::list(format, &grants, ["AGENT", "SITE", "MAY"], |grant| {
        let access = match grant.access {
            Some(Access::Act) => "act",
            Some(Access::Read) | None => "read",
        };
        [grant.agent.clone(), grant.site.clone(), access.into()]
    });
    Ok(())
}
