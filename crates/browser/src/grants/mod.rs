//! Which sites an agent may read, and which it may act on, without asking.

mod decision;

use dormouse_api::browser::{Access, SiteGrant};
use dormouse_store::{Change, Named, Whose};
use url::Url;

pub use self::decision::{Grants, LeaseGrant};
use crate::{Agent, Browsers, Client, Error, Result, clip, question, rejected, site};

/// A record's name is an agent, a space and a site.
const KIND: &str = "grant";
const MAX_GRANTS: usize = 2000;

impl Browsers {
    pub async fn grants(&self, whose: &Whose) -> Result<Vec<SiteGrant>> {
        let describe = |row: Named<Access>| {
            let (agent, site) = row.name.rsplit_once(' ')?;
            Some(SiteGrant {
                agent: agent.into(),
                site: site.into(),
                access: Some(row.spec),
            })
        };
        Ok(self
            .store
            .privates(whose, KIND)
            .await?
            .into_iter()
            .filter_map(describe)
            .collect())
    }

    pub async fn set_grant(
        &self,
        whose: &Whose,
        SiteGrant {
            agent,
            site,
            access,
        }: SiteGrant,
    ) -> Result<()> {
        let site = match site.trim().trim_start_matches("*.") {
            "*" => "*".into(),
            site => site::host(&site::web_url(site)?).to_owned(),
        };
        if agent.is_empty() || agent.len() > 128 || agent.contains(char::is_control) {
            return Err(Error::Invalid(
                "give an agent's name, or `*` for all".into(),
            ));
        }
        let (name, all) = (format!("{agent} {site}"), self.grants(whose).await?);
        let is_new = all
            .iter()
            .all(|grant| grant.agent != agent || grant.site != site);
        let change = match access {
            None if is_new => {
                return Err(Error::Missing(format!("{agent} has no grant for {site}")));
            }
            None => Change::remove(KIND, &name),
            Some(_) if is_new && all.len() >= MAX_GRANTS => {
                return Err(Error::TooMany(format!(
                    "a user may have {MAX_GRANTS} grants; `*` stands for any site"
                )));
            }
            Some(access) => Change::put(KIND, &name, &access)?,
        };
        Ok(self.store.change_privates(whose, [change]).await?)
    }

    /// So that a later agent of the same name starts with none, among end users too.
    pub async fn forget_agent(&self, owner: &str, agent: &str) -> Result<()> {
        for end_user in self
            .store
            .end_users_with_privates(owner)
            .await?
            .into_iter()
            .map(Some)
            .chain([None])
        {
            let whose = Whose {
                owner: owner.into(),
                end_user,
            };
            let own = self
                .grants(&whose)
                .await?
                .into_iter()
                .filter(|grant| grant.agent == agent);
            let changes: Vec<_> = own
                .map(|grant| Change::remove(KIND, &format!("{agent} {}", grant.site)))
                .collect();
            if !changes.is_empty() {
                self.store.change_privates(&whose, changes).await?;
            }
        }
        Ok(())
    }

    /// Returns once the user has agreed, for this lease or for good.
    pub(crate) async fn ask_for_grant(
        &self,
        client: &dyn Client,
        agent: &Agent,
        profile: &str,
        url: &Url,
        access: Access,
    ) -> Result<Option<LeaseGrant>> {
        let name = &agent.name;
        let grants = Grants::new(name, self.grants(client.whose()).await?, &[]);
        let site = grants.site_to_ask_for(url);
        let (verb, flag) = if access == Access::Act {
            ("act on", " --act")
        } else {
            ("read", "")
        };
        if agent.chat.is_none() {
            return Err(Error::Conflict(format!(
                "this sandbox may not {verb} {site}; its owner can let it with `dormouse browser grant {name} {site}{flag}`"
            )));
        }
        let always = [
            ("read", "Always let it read", "allow_always"),
            ("act", "Always let it act", "allow_always"),
        ];
        let always = &always[usize::from(access == Access::Act)..];
        let options = [&[("once", "For this lease", "allow_once")], always].concat();
        let detail = format!(
            "as you, in the browser profile `{profile}`\nat {}",
            clip(&url[..url::Position::AfterPath], 300)
        );
        let chosen = client
            .ask(
                question(format!("Let {name} {verb} {site}?"), detail, &options),
                None,
            )
            .await?;
        let grant = |access| SiteGrant {
            agent: name.clone(),
            site: site.into(),
            access: Some(access),
        };
        match chosen.as_deref() {
            Some("once") => Ok(Some(grants.for_lease(grant(access)))),
            Some("read") => self
                .set_grant(client.whose(), grant(Access::Read))
                .await
                .map(|()| None),
            Some("act") => self
                .set_grant(client.whose(), grant(Access::Act))
                .await
                .map(|()| None),
            _ => Err(rejected()),
        }
    }
}
