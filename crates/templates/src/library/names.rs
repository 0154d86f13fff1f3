//! Which disk a name means: templates, their tags, and aliases.
//!
//! A user's own names come first, and then the operator's.

use dormouse_sandbox::{Sizes, Spec, check_name};
use dormouse_store::{Named, Table};

use crate::{BUILT_IN, Error, Library, TemplateSpec};

pub const DEFAULT_TAG: &str = "default";
const MAX_NAMES: usize = 1000;
/// E2B's routes have these where a name could stand.
const RESERVED: [&str; 2] = ["tags", "aliases"];

#[derive(Debug, Clone)]
pub struct Version {
    pub owner: String,
    pub name: String,
    pub tag: String,
    pub spec: TemplateSpec,
    pub created_at: i64,
}

/// E2B writes its team before a name.
pub fn split_tag(given: &str) -> (&str, &str) {
    let given = given.split_once('/').map_or(given, |(_team, name)| name);
    given.split_once(':').unwrap_or((given, DEFAULT_TAG))
}

pub(crate) fn row_name(name: &str, tag: &str) -> String {
    if tag == DEFAULT_TAG {
        name.into()
    } else {
        format!("{name}:{tag}")
    }
}

pub(crate) fn uuid(bits: u128) -> String {
    let hex = format!("{bits:032x}");
    format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    )
}

impl Version {
    pub fn machine(&self, wanted: &Sizes, accelerated: bool) -> Spec {
        let origin = (self.tag != DEFAULT_TAG).then(|| row_name(&self.name, &self.tag));
        Spec {
            origin,
            ..self.spec.machine(&self.name, wanted, accelerated)
        }
    }

    pub fn build(&self) -> String {
        let of_digest = || {
            uuid(
                self.spec
                    .digest
                    .get(..32)
                    .and_then(|hex| u128::from_str_radix(hex, 16).ok())
                    .unwrap_or_default(),
            )
        };
        self.spec.build.clone().unwrap_or_else(of_digest)
    }
}

impl Library {
    pub fn is_operator(&self, user: &str) -> bool {
        user == self.operator
    }

    pub(crate) async fn versions_of(&self, owner: &str) -> Result<Vec<Version>, Error> {
        let version = |Named {
                           name,
                           spec,
                           created_at,
                       }| {
            let (name, tag) = split_tag(&name);
            Version {
                owner: owner.into(),
                name: name.into(),
                tag: tag.into(),
                spec,
                created_at,
            }
        };
        Ok(self
            .store
            .list(Table::Templates, owner)
            .await?
            .into_iter()
            .map(version)
            .collect())
    }

    /// The sizes of the disks of the owner's own templates, by their digests.
    pub async fn disks_of(
        &self,
        owner: &str,
    ) -> Result<std::collections::HashMap<String, u64>, Error> {
        Ok(self
            .versions_of(owner)
            .await?
            .iter()
            .flat_map(|version| version.spec.disks())
            .collect())
    }

    /// All that the user may use.
    pub async fn versions(&self, user: &str) -> Result<Vec<Version>, Error> {
        let own = self.versions_of(user).await?;
        let mut shared = if self.is_operator(user) {
            Vec::new()
        } else {
            self.versions_of(&self.operator).await?
        };
        shared.retain(|theirs| {
            own.iter()
                .all(|version| (&version.name, &version.tag) != (&theirs.name, &theirs.tag))
        });
        Ok([own, shared].concat())
    }

    /// Each with the template that it means. The user's own come first.
    pub async fn aliases(&self, user: &str) -> Result<Vec<Named<String>>, Error> {
        let shared = if self.is_operator(user) {
            Vec::new()
        } else {
            self.store.list(Table::Aliases, &self.operator).await?
        };
        Ok([self.store.list(Table::Aliases, user).await?, shared].concat())
    }

    /// The template's own name, with no tag, whether or not it exists.
    pub async fn real_name(&self, user: &str, given: &str) -> Result<String, Error> {
        let name = split_tag(given).0;
        Ok(
            match self
                .aliases(user)
                .await?
                .into_iter()
                .find(|alias| alias.name == name)
            {
                Some(alias)
                    if self
                        .versions_of(user)
                        .await?
                        .iter()
                        .all(|own| own.name != name) =>
                {
                    alias.spec
                }
                _ => name.into(),
            },
        )
    }

    /// A build's id serves as a tag, for as long as some tag leads to that build.
    pub async fn find(&self, user: &str, given: &str) -> Result<Option<Version>, Error> {
        let (name, tag) = (self.real_name(user, given).await?, split_tag(given).1);
        Ok(self
            .versions(user)
            .await?
            .into_iter()
            .find(|one| one.name == name && (one.tag == tag || one.build() == tag)))
    }

    /// Refuses what cannot be the name of one more of the owner's templates, with these tags.
    pub(crate) async fn check_new(
        &self,
        owner: &str,
        name: &str,
        tags: &[String],
    ) -> Result<(), Error> {
        std::iter::once(name)
            .chain(tags.iter().map(String::as_str))
            .try_for_each(check_name)?;
        if RESERVED.contains(&name) {
            return Err(Error::Invalid(format!("the name `{name}` is reserved")));
        }
        let (versions, aliases) = (
            self.versions_of(owner).await?,
            self.store.list::<String>(Table::Aliases, owner).await?,
        );
        if versions.len() + aliases.len() + tags.len() > MAX_NAMES {
            return Err(Error::Invalid(format!(
                "a user may have {MAX_NAMES} templates, tags and aliases; remove some"
            )));
        }
        match aliases
            .iter()
            .find(|alias| alias.name == name)
            .filter(|_| !tags.is_empty())
        {
            Some(alias) => Err(Error::Conflict(format!(
                "`{name}` is an alias of `{}`; build that, or remove the alias",
                alias.spec
            ))),
            None => Ok(()),
        }
    }

    pub(crate) async fn check_alias(&self, owner: &str, alias: &str) -> Result<(), Error> {
        self.check_new(owner, alias, &[]).await?;
        match self
            .versions_of(owner)
            .await?
            .iter()
            .any(|own| own.name == alias)
        {
            true => Err(Error::Conflict(format!(
                "`{alias}` is the name of a template"
            ))),
            false => Ok(()),
        }
    }

    /// Makes the alias, or moves it. Returns the template's own name.
    pub async fn set_alias(
        &self,
        owner: &str,
        alias: &str,
        template: &str,
    ) -> Result<String, Error> {
        self.check_alias(owner, alias).await?;
        let name = self.real_name(owner, template).await?;
        if template.contains(':') || name == alias {
            return Err(Error::Invalid(
                "an alias leads to another name, with no tag".into(),
            ));
        }
        if !BUILT_IN.contains(&&*name)
            && self
                .versions(owner)
                .await?
                .iter()
                .all(|version| version.name != name)
        {
            return Err(Error::NoTemplate(template.into()));
        }
        Ok(self
            .store
            .put(Table::Aliases, owner, alias, &name, true)
            .await
            .map(|()| name)?)
    }

    /// Points the tags at the version that `target` means.
    pub async fn tag(&self, owner: &str, target: &str, tags: &[String]) -> Result<Version, Error> {
        let _kept = self.building.read().await;
        let version = self
            .find(owner, target)
            .await?
            .ok_or_else(|| Error::NoTemplate(target.into()))?;
        if version.owner != owner {
            return Err(Error::NotOwn(version.name));
        }
        self.check_new(owner, &version.name, tags).await?;
        let mut tx = self.store.begin().await?;
        for tag in tags {
            tx.put(
                Table::Templates,
                owner,
                &row_name(&version.name, tag),
                &version.spec,
                true,
            )
            .await?;
        }
        Ok(tx.commit().await.map(|()| version)?)
    }

    /// Removes these versions of a template, or with `None` all of it and its aliases.
    pub(crate) async fn remove_versions(
        &self,
        owner: &str,
        name: &str,
        tags: Option<&[String]>,
    ) -> Result<(), Error> {
        let mut versions: Vec<_> = self
            .versions(owner)
            .await?
            .into_iter()
            .filter(|version| version.name == name)
            .collect();
        if versions.first().map_or(
            BUILT_IN.contains(&name) && !self.is_operator(owner),
            |version| version.owner != owner,
        ) {
            return Err(Error::NotOwn(name.into()));
        }
        versions.retain(|version| version.owner == owner);
        let missing = tags
            .into_iter()
            .flatten()
            .find(|tag| versions.iter().all(|version| version.tag != **tag));
        if versions.is_empty() || missing.is_some() {
            return Err(Error::NoTemplate(row_name(
                name,
                missing.map_or(DEFAULT_TAG, |tag| tag),
            )));
        }
        for version in versions
            .iter()
            .filter(|version| tags.is_none_or(|tags| tags.contains(&version.tag)))
        {
            self.store
                .remove(Table::Templates, owner, &row_name(name, &version.tag))
                .await?;
        }
        for alias in self
            .store
            .list::<String>(Table::Aliases, owner)
            .await?
            .iter()
            .filter(|alias| tags.is_none() && alias.spec == name)
        {
            self.store
                .remove(Table::Aliases, owner, &alias.name)
                .await?;
        }
        self.sweep().await.map(drop)
    }

    pub async fn untag(&self, owner: &str, template: &str, tags: &[String]) -> Result<(), Error> {
        self.remove_versions(owner, &self.real_name(owner, template).await?, Some(tags))
            .await
    }
}
