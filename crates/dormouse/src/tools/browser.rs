//! `browser`.

use anyhow::bail;
use dormouse_api::browser::{Access, Lease, LeaseMode, NewLease, Profile, Released, SiteGrant};
use reqwest::Method;

use crate::arguments::BrowserCommand;
use crate::client::{Client, encode};
use crate::library;
use crate::output::{self, line, note};

const LEASES: &str = "/api/v1/browser/leases";
const PROFILES: &str = "/api/v1/browser/profiles";
const GRANTS: &str = "/api/v1/browser/grants";
const GUIDANCE: &str = "/api/v1/browser/guidance";

pub async fn browser(client: &Client, command: BrowserCommand) -> anyhow::Result<()> {
    let set = async |grant: SiteGrant| {
        client
            .send(client.request(Method::PUT, GRANTS).json(&grant))
            .await
            .map(drop)
    };
    match command {
        BrowserCommand::Ls(format) => {
            let headings = ["LEASE", "PROFILE", "WRITABLE", "HELD BY", "EXPIRES"];
            output::list(
                format,
                &client.get::<Vec<Lease>>(LEASES).await?,
                headings,
                |lease| {
                    let holder = lease
                        .agent
                        .clone()
                        .filter(|_| !lease.taken_over)
                        .unwrap_or("you".into());
                    let writable = if lease.writable { "yes" } else { "no" };
                    [
                        lease.lease_id.clone(),
                        lease.profile.clone(),
                        writable.into(),
                        holder,
                        lease.expires_at.clone(),
                    ]
                },
            );
        }
        BrowserCommand::Open { profile } => {
            library::ensure_template(client, Some("browser")).await?;
            let wanted = NewLease {
                profile,
                mode: LeaseMode::Write,
                timeout: Some(10),
                minutes: None,
            };
            let lease: Lease = client.post(LEASES, &wanted).await?.json().await?;
            line(format_args!("{}/#/live/{}", client.url(), lease.lease_id));
            note(
                "open it on a paired device, where it is also under Settings, and press Done once you have signed in",
            );
        }
        BrowserCommand::Release { lease } => {
            let released = client
                .send(client.request(Method::DELETE, &format!("{LEASES}/{}", encode(lease))))
                .await?;
            if let Released {
                problem: Some(problem),
                ..
            } = released.json().await?
            {
                bail!("it is released, but {problem}");
            }
        }
        BrowserCommand::Profiles(format) => {
            output::list(
                format,
                &client.get::<Vec<Profile>>(PROFILES).await?,
                ["NAME", "SAVED", "SITES"],
                |profile| {
                    [
                        profile.name.clone(),
                        profile.saved_at.clone(),
                        profile.sites.join(", "),
                    ]
                },
            );
        }
        BrowserCommand::Rm { profile } => {
            client
                .delete(&format!("{PROFILES}/{}", encode(profile)))
                .await?
        }
        BrowserCommand::Grant { agent, site, act } => {
            set(SiteGrant {
                agent,
                site,
                access: Some(if act { Access::Act } else { Access::Read }),
            })
            .await?;
        }
        BrowserCommand::Revoke { agent, site } => {
            set(SiteGrant {
                agent,
                site,
                access: None,
            })
            .await?
        }
        BrowserCommand::Grants(format) => {
            output::list(
                format,
                &client.get::<Vec<SiteGrant>>(GRANTS).await?,
                ["AGENT", "SITE", "MAY"],
                |grant| {
                    [
                        grant.agent.clone(),
                        grant.site.clone(),
                        if grant.access == Some(Access::Act) {
                            "act"
                        } else {
                            "read"
                        }
                        .into(),
                    ]
                },
            );
        }
        BrowserCommand::Guidance { forget: Some(site) } => {
            client
                .delete(&format!("{GUIDANCE}/{}", encode(site)))
                .await?
        }
        BrowserCommand::Guidance { forget: None } => {
            output::json(&client.get::<serde_json::Value>(GUIDANCE).await?)
        }
    }
    Ok(())
}
