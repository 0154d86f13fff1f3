//! Stores which sites an agent may read or act on without asking, and asks the user for more.

mod decision;

use dormouse_api::approval::Question;
use dormouse_api::browser::{Access, SiteGrant};
use dormouse_base::{EndUserId, UserId, clip};
use dormouse_store::{Change, NamedRecord, Principal, Store};
use url::{Position, Url};

pub use self::decision::{Grants, LeaseGrant};
use crate::client::Client;
use crate::prompt::{self, ALLOW_ONCE};
use crate::{Error, Result, site};

const KIND: &str = "grant";
const MAX_GRANTS: usize = 2000;
const MAX_AGENT_NAME_BYTES: usize = 128;
const MAX_QUOTED_URL_BYTES: usize = 300;
/// The ids of the choices that store a grant.
const ALWAYS_READ: &str = "read";
const ALWAYS_ACT: &str = "act";

pub struct GrantStore {
    store: Store,
}

impl GrantStore {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    pub async fn list(&self, principal: &Principal) -> Result<Vec<SiteGrant>> {
        let rows = self.store.sealed_records(principal, KIND).await?;
        Ok(rows.into_iter().filter_map(parse_row).collect())
    }

    /// Stores a grant, or revokes it if it has no access.
    pub async fn set(&self, principal: &Principal, grant: SiteGrant) -> Result<()> {
        let site = normalize_site(&grant.site)?;
        let agent = grant.agent;
        if agent.is_empty()
            || agent.len() > MAX_AGENT_NAME_BYTES
            || agent.contains(char::is_control)
        {
            return Err(Error::Invalid(
                "give an agent's name, or `*` for all".into(),
            ));
        }

        let stored = self.list(principal).await?;
        let exists = stored
            .iter()
            .any(|other| other.agent == agent && other.site == site);
        let name = row_name(&agent, &site);
        let change = match grant.access {
            None if exists => Change::remove(KIND, &name),
            None => return Err(Error::Missing(format!("{agent} has no grant for {site}"))),
            Some(access) if exists || stored.len() < MAX_GRANTS => {
                Change::put(KIND, &name, &access)?
            }
            Some(_) => {
                return Err(Error::TooMany(format!(
                    "a user may have {MAX_GRANTS} grants; `*` stands for any site"
                )));
            }
        };
        self.store
            .change_sealed_records(principal, [change])
            .await?;
        tracing::info!(user = %principal.owner, %agent, %site, access = ?grant.access, "grant changed");
        Ok(())
    }

    /// Revokes the grants that an owner and their end users have given an agent.
    pub async fn forget_agent(&self, owner: &UserId, agent: &str) -> Result<()> {
        for end_user in self.store.end_users_with_sealed_records(owner).await? {
            self.revoke_all(owner, Some(end_user), agent).await?;
        }
        self.revoke_all(owner, None, agent).await
    }

    async fn revoke_all(
        &self,
        owner: &UserId,
        end_user: Option<EndUserId>,
        agent: &str,
    ) -> Result<()> {
        let principal = Principal {
            owner: owner.clone(),
            end_user,
        };
        let mut changes = Vec::new();
        for grant in self.list(&principal).await? {
            if grant.agent == agent {
                changes.push(Change::remove(KIND, &row_name(agent, &grant.site)));
            }
        }
        if !changes.is_empty() {
            self.store
                .change_sealed_records(&principal, changes)
                .await?;
        }
        Ok(())
    }

    /// Asks the user to let the calling agent use a site, and fails unless they agree.
    ///
    /// A grant for good is stored. A grant for this lease is returned, for the lease to keep.
    pub async fn request(
        &self,
        client: &dyn Client,
        profile: &str,
        url: &Url,
        access: Access,
    ) -> Result<Option<LeaseGrant>> {
        let agent = client.agent().ok_or_else(Error::rejected)?;
        let grants = Grants::new(&agent.name, self.list(client.principal()).await?, &[]);
        let site = grants.site_to_ask_for(url);
        if agent.chat.is_none() {
            tracing::info!(site, ?access, "site refused: there is no chat to ask in");
            return Err(no_chat_error(&agent.name, site, access));
        }

        let question = grant_question(&agent.name, site, access, profile, url);
        let chosen = client.ask(question, None).await?;
        let grant_of = |access| SiteGrant {
            agent: agent.name.clone(),
            site: site.into(),
            access: Some(access),
        };
        let lasting_access = match chosen.as_deref() {
            Some(ALLOW_ONCE) => {
                tracing::info!(site, ?access, "site granted for the lease");
                return Ok(Some(grants.for_lease(grant_of(access))));
            }
            Some(ALWAYS_READ) => Access::Read,
            Some(ALWAYS_ACT) => Access::Act,
            _ => {
                tracing::info!(site, ?access, "site refused by the user");
                return Err(Error::rejected());
            }
        };
        self.set(client.principal(), grant_of(lasting_access))
            .await?;
        Ok(None)
    }
}

/// The name under which a grant is stored.
fn row_name(agent: &str, site: &str) -> String {
    format!("{agent} {site}")
}

fn parse_row(row: NamedRecord<Access>) -> Option<SiteGrant> {
    let (agent, site) = row.name.rsplit_once(' ')?;
    Some(SiteGrant {
        agent: agent.into(),
        site: site.into(),
        access: Some(row.spec),
    })
}

/// Reads `*`, a host, `*.HOST` or a URL as the site that a grant is stored for.
fn normalize_site(given: &str) -> Result<String> {
    let given = given.trim().trim_start_matches("*.");
    if given == "*" {
        return Ok(given.into());
    }
    let url = site::web_url(given)?;
    Ok(site::host(&url).into())
}

fn verb(access: Access) -> &'static str {
    match access {
        Access::Read => "read",
        Access::Act => "act on",
    }
}

fn no_chat_error(agent: &str, site: &str, access: Access) -> Error {
    let verb = verb(access);
    let flag = if access == Access::Act { " --act" } else { "" };
    Error::Conflict(format!(
        "this sandbox may not {verb} {site}; its owner can let it with `dormouse browser grant \
         {agent} {site}{flag}`"
    ))
}

fn grant_question(agent: &str, site: &str, access: Access, profile: &str, url: &Url) -> Question {
    let mut options = vec![prompt::allow_once("For this lease")];
    if access == Access::Read {
        options.push(prompt::allow_always(ALWAYS_READ, "Always let it read"));
    }
    options.push(prompt::allow_always(ALWAYS_ACT, "Always let it act"));

    let title = format!("Let {agent} {} {site}?", verb(access));
    let page = clip(&url[..Position::AfterPath], MAX_QUOTED_URL_BYTES);
    let detail = format!("as you, in the browser profile `{profile}`\nat {page}");
    prompt::question(title, detail, options)
}
