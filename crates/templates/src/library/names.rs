//! Which disk a name means: templates, their tags, and aliases.
//!
//! A user's own names come first, and then the operator's.

use std::collections::HashMap;

use dormouse_base::{UserId, check_name};
use dormouse_store::{NamedRecord, Table};

use super::Library;
use crate::spec::TemplateSpec;
use crate::version::{Version, split_tag, tagged_name};
use crate::{BUILT_IN, Error};

/// The limit on a user's templates, tags and aliases together.
const MAX_NAMES: usize = 1000;
/// E2B's routes have these words where a template's name could stand.
const RESERVED_NAMES: [&str; 2] = ["tags", "aliases"];

impl Library {
    /// The versions that a user has built or tagged.
    pub(crate) async fn own_versions(&self, owner: &UserId) -> Result<Vec<Version>, Error> {
        let rows = self
            .store
            .list::<TemplateSpec>(Table::Templates, owner)
            .await?;
        let mut versions = Vec::new();
        for row in rows {
            let (name, tag) = split_tag(&row.name);
            versions.push(Version {
                owner: owner.clone(),
                name: name.into(),
                tag: tag.into(),
                spec: row.spec,
                created_at: row.created_at,
            });
        }
        Ok(versions)
    }

    async fn own_aliases(&self, owner: &UserId) -> Result<Vec<NamedRecord<String>>, Error> {
        Ok(self.store.list(Table::Aliases, owner).await?)
    }

    async fn has_own_template(&self, owner: &UserId, name: &str) -> Result<bool, Error> {
        let versions = self.own_versions(owner).await?;
        Ok(versions.iter().any(|version| version.name == name))
    }

    /// The sizes of the disks of a user's own templates, by their digests.
    pub async fn disks_of(&self, owner: &UserId) -> Result<HashMap<String, u64>, Error> {
        let versions = self.own_versions(owner).await?;
        Ok(versions
            .iter()
            .flat_map(|version| version.spec.disks())
            .collect())
    }

    /// All the versions that a user may use: their own, and then the operator's other ones.
    pub async fn versions(&self, user: &UserId) -> Result<Vec<Version>, Error> {
        let mut versions = self.own_versions(user).await?;
        if self.is_operator(user) {
            return Ok(versions);
        }
        let mut shared = self.own_versions(&self.operator).await?;
        shared.retain(|shared| {
            !versions
                .iter()
                .any(|own| own.name == shared.name && own.tag == shared.tag)
        });
        versions.extend(shared);
        Ok(versions)
    }

    /// The aliases that a user may use, their own first. Each has the name of its template.
    pub async fn aliases(&self, user: &UserId) -> Result<Vec<NamedRecord<String>>, Error> {
        let mut aliases = self.own_aliases(user).await?;
        if !self.is_operator(user) {
            aliases.extend(self.own_aliases(&self.operator).await?);
        }
        Ok(aliases)
    }

    /// Resolves an alias and drops the tag. The template that is named need not exist.
    pub async fn real_name(&self, user: &UserId, given: &str) -> Result<String, Error> {
        let (name, _) = split_tag(given);
        let aliases = self.aliases(user).await?;
        let Some(alias) = aliases.into_iter().find(|alias| alias.name == name) else {
            return Ok(name.into());
        };
        // A user's own template hides an alias of the operator's.
        if self.has_own_template(user, name).await? {
            return Ok(name.into());
        }
        Ok(alias.spec)
    }

    /// Finds the version that a user means by a name, an alias or `NAME:TAG`.
    ///
    /// A build's id serves as a tag, for as long as some tag leads to that build.
    pub async fn find(&self, user: &UserId, given: &str) -> Result<Option<Version>, Error> {
        let name = self.real_name(user, given).await?;
        let (_, tag) = split_tag(given);
        let versions = self.versions(user).await?;
        Ok(versions.into_iter().find(|version| {
            version.name == name && (version.tag == tag || version.build_id() == tag)
        }))
    }

    /// Checks that a user may have one more template with this name and these tags.
    ///
    /// With no tags, this checks the name of an alias, which may exist already.
    pub(crate) async fn check_new_name(
        &self,
        owner: &UserId,
        name: &str,
        tags: &[String],
    ) -> Result<(), Error> {
        check_name(name)?;
        for tag in tags {
            check_name(tag)?;
        }
        if RESERVED_NAMES.contains(&name) {
            return Err(Error::Invalid(format!("the name `{name}` is reserved")));
        }

        let versions = self.own_versions(owner).await?;
        let aliases = self.own_aliases(owner).await?;
        if versions.len() + aliases.len() + tags.len() > MAX_NAMES {
            return Err(Error::Invalid(format!(
                "a user may have {MAX_NAMES} templates, tags and aliases; remove some"
            )));
        }
        if !tags.is_empty()
            && let Some(alias) = aliases.iter().find(|alias| alias.name == name)
        {
            return Err(Error::Conflict(format!(
                "`{name}` is an alias of `{}`; build that, or remove the alias",
                alias.spec
            )));
        }
        Ok(())
    }

    pub(crate) async fn check_alias(&self, owner: &UserId, alias: &str) -> Result<(), Error> {
        self.check_new_name(owner, alias, &[]).await?;
        if self.has_own_template(owner, alias).await? {
            return Err(Error::Conflict(format!(
                "`{alias}` is the name of a template"
            )));
        }
        Ok(())
    }

    /// Makes an alias or moves it, and returns the template's own name.
    pub async fn set_alias(
        &self,
        owner: &UserId,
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
        let is_built_in = BUILT_IN.contains(&name.as_str());
        if !is_built_in && self.versions_named(owner, &name).await?.is_empty() {
            return Err(Error::NoTemplate(template.into()));
        }
        self.store
            .upsert(Table::Aliases, owner, alias, &name)
            .await?;
        Ok(name)
    }

    /// Points the tags at the version that `target` means.
    pub async fn tag(
        &self,
        owner: &UserId,
        target: &str,
        tags: &[String],
    ) -> Result<Version, Error> {
        let _pinned = self.pin_disks().await;
        let Some(version) = self.find(owner, target).await? else {
            return Err(Error::NoTemplate(target.into()));
        };
        if version.owner != *owner {
            return Err(Error::NotOwn(version.name));
        }
        self.check_new_name(owner, &version.name, tags).await?;

        let mut transaction = self.store.begin().await?;
        for tag in tags {
            let name = tagged_name(&version.name, tag);
            transaction
                .upsert(Table::Templates, owner, &name, &version.spec)
                .await?;
        }
        transaction.commit().await?;
        Ok(version)
    }

    /// Removes these versions of a template. If one of them does not exist, none is removed.
    pub async fn untag(
        &self,
        owner: &UserId,
        template: &str,
        tags: &[String],
    ) -> Result<(), Error> {
        let name = self.real_name(owner, template).await?;
        let existing = self.removable_tags(owner, &name).await?;
        if let Some(missing) = tags.iter().find(|tag| !existing.contains(tag)) {
            return Err(Error::NoTemplate(tagged_name(&name, missing)));
        }
        if existing.is_empty() {
            return Err(Error::NoTemplate(name));
        }

        self.remove_versions(owner, &name, tags).await?;
        self.sweep().await?;
        Ok(())
    }

    /// Removes all versions of a template, and its aliases.
    pub(crate) async fn remove_template(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        let tags = self.removable_tags(owner, name).await?;
        if tags.is_empty() {
            return Err(Error::NoTemplate(name.into()));
        }

        self.remove_versions(owner, name, &tags).await?;
        for alias in self.own_aliases(owner).await? {
            if alias.spec == name {
                self.store
                    .remove(Table::Aliases, owner, &alias.name)
                    .await?;
            }
        }
        self.sweep().await?;
        Ok(())
    }

    /// The tags of a user's own versions of a template. Fails if the name is only the operator's.
    async fn removable_tags(&self, owner: &UserId, name: &str) -> Result<Vec<String>, Error> {
        let versions = self.versions_named(owner, name).await?;
        let is_operators = match versions.first() {
            Some(version) => version.owner != *owner,
            None => BUILT_IN.contains(&name) && !self.is_operator(owner),
        };
        if is_operators {
            return Err(Error::NotOwn(name.into()));
        }
        let own = versions
            .into_iter()
            .filter(|version| version.owner == *owner);
        Ok(own.map(|version| version.tag).collect())
    }

    async fn versions_named(&self, user: &UserId, name: &str) -> Result<Vec<Version>, Error> {
        let mut versions = self.versions(user).await?;
        versions.retain(|version| version.name == name);
        Ok(versions)
    }

    async fn remove_versions(
        &self,
        owner: &UserId,
        name: &str,
        tags: &[String],
    ) -> Result<(), Error> {
        for tag in tags {
            self.store
                .remove(Table::Templates, owner, &tagged_name(name, tag))
                .await?;
        }
        Ok(())
    }
}
