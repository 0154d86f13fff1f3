//! Refuses, before a build starts, a recipe that no build could follow. No I/O.

use anyhow::{Context, bail, ensure};
use dormouse_api::template::{Recipe, Weights};
use dormouse_oci::{Login, Reference};

use super::recipe::{non_blank, wants_only_weights, weights_of};
use super::{hub, startup};

const MAX_STEPS: usize = 1000;

pub fn check(recipe: &Recipe) -> anyhow::Result<()> {
    check_has_one_base(recipe)?;
    ensure!(
        recipe.steps.len() <= MAX_STEPS,
        "a build may have {MAX_STEPS} steps"
    );
    if let Some(extras) = &recipe.dormouse {
        ensure!(
            recipe.steps.is_empty(),
            "give either `steps` or `dormouse`, not both"
        );
        if let Some(dockerfile) = &extras.dockerfile {
            dormouse_dockerfile::parse(dockerfile)?;
        }
        if let Some(Weights::HuggingFace(name)) = &extras.weights {
            name.parse::<hub::HubModel>()?;
        }
        startup::check_services(extras)?;
    }
    login_of(recipe)?;
    Ok(())
}

/// A recipe with weights needs no base, since it starts from the `model` template by default.
fn check_has_one_base(recipe: &Recipe) -> anyhow::Result<()> {
    let has_image = non_blank(&recipe.from_image).is_some();
    let has_template = non_blank(&recipe.from_template).is_some();
    let has_files = recipe
        .dormouse
        .as_ref()
        .is_some_and(|extras| extras.dockerfile.is_some() || extras.files.is_some());

    let bases = u8::from(has_image) + u8::from(has_template) + u8::from(has_files);
    ensure!(
        bases == 1 || (bases == 0 && weights_of(recipe).is_some()),
        "a build needs just one of `fromImage`, `fromTemplate`, and a Dockerfile or an archive"
    );
    Ok(())
}

/// The login that a recipe has for a registry or for Hugging Face.
pub fn login_of(recipe: &Recipe) -> anyhow::Result<Option<Login>> {
    let Some(login) = recipe.from_image_registry.clone() else {
        return Ok(None);
    };
    let (username, password) = match login.kind.as_str() {
        "registry" => (login.username, login.password),
        "gcp" => ("_json_key".into(), login.service_account_json),
        "aws" => bail!(
            "dormouse does not support `aws` registry keys; give the user `AWS` and what `aws ecr \
             get-login-password` prints"
        ),
        _ => bail!("a registry's `type` must be `registry` or `gcp`"),
    };
    let host = match login.host {
        Some(host) => host,
        None => implied_login_host(recipe)?,
    };
    Ok(Some(Login {
        host,
        username,
        password,
    }))
}

/// The host that a login is for if it names none.
fn implied_login_host(recipe: &Recipe) -> anyhow::Result<String> {
    if let Some(Weights::HuggingFace(_)) = weights_of(recipe) {
        ensure!(
            wants_only_weights(recipe),
            "say whether the password is for {} or a registry, with `--registry`",
            hub::HOST
        );
        return Ok(hub::HOST.into());
    }
    let image = non_blank(&recipe.from_image).context("say which registry the password is for")?;
    Ok(image.parse::<Reference>()?.host)
}
