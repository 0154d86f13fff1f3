//! The built-in templates, which are built at their first use.

use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_store::Table;

use super::Library;
use crate::debian::{self, Recipe};
use crate::spec::TemplateSpec;
use crate::version::{DEFAULT_TAG, Version, split_tag};
use crate::{BUILT_IN, Error, Progress, desktop, docker, interpreter, model};

const RECIPES: [Recipe; 6] = [
    debian::BASE,
    debian::BROWSER,
    interpreter::RECIPE,
    desktop::RECIPE,
    docker::RECIPE,
    model::RECIPE,
];

impl Library {
    /// Finds the template that a user means by a name, an alias or `NAME:TAG`.
    ///
    /// A built-in template is built first, if it never has been.
    pub async fn template(&self, user: &UserId, name: &str) -> Result<Version, Error> {
        if let Some(version) = self.find(user, name).await? {
            return Ok(version);
        }
        self.check_template(user, name).await?;

        let real_name = self.real_name(user, name).await?;
        let no_progress: Progress = Arc::new(|_, _| {});
        self.build_template(&real_name, false, no_progress).await?;

        let built = self.find(user, name).await?;
        built.ok_or_else(|| Error::NoTemplate(name.into()))
    }

    /// Refuses a name that is neither built nor built in.
    pub async fn check_template(&self, user: &UserId, name: &str) -> Result<(), Error> {
        let (_, tag) = split_tag(name);
        let real_name = self.real_name(user, name).await?;
        let is_built_in = tag == DEFAULT_TAG && BUILT_IN.contains(&real_name.as_str());
        if is_built_in || self.find(user, name).await?.is_some() {
            return Ok(());
        }
        Err(Error::NoTemplate(name.into()))
    }

    /// Builds a built-in template, which keeps any weights that it has.
    ///
    /// With `fresh`, the cache's copy is not used, so the packages are today's.
    pub async fn build_template(
        &self,
        name: &str,
        fresh: bool,
        progress: Progress,
    ) -> Result<(), Error> {
        let Some(recipe) = RECIPES.into_iter().find(|recipe| recipe.name == name) else {
            return Err(Error::NotBuiltIn(name.into()));
        };
        let mut spec = TemplateSpec {
            user: "user".into(),
            image: (recipe.image)(),
            ..TemplateSpec::default()
        };

        if let Some(old) = self.find(&self.operator, name).await? {
            if is_users_own(&old, &recipe) {
                return Err(Error::Conflict(format!(
                    "`{name}` is a template or alias of your own; remove it to get the built-in one"
                )));
            }
            if old.spec.weights.is_some() {
                spec.weights = old.spec.weights;
                spec.sizes = old.spec.sizes;
            }
        }

        self.build_shared(Table::Templates, name, move |cache, disks| {
            let built = recipe.build(cache, fresh, &*progress)?;
            spec.bytes = disks.import(&built)? + spec.weights_bytes();
            spec.digest = built.digest;
            Ok(spec)
        })
        .await
    }
}

/// Whether the operator was using a recipe's name before that became a built-in template's.
///
/// Only a recipe with services can tell: the operator's own template lacks them.
fn is_users_own(existing: &Version, recipe: &Recipe) -> bool {
    let is_alias = existing.name != recipe.name;
    let services = (recipe.image)().services;
    services
        .iter()
        .any(|service| is_alias || !existing.spec.image.has_service(&service.name))
}
