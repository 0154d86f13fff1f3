//! Reads what a recipe asks for. No I/O.

use dormouse_api::template::{Recipe, Weights};

/// The text of an optional field, unless it is blank.
pub fn non_blank(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.trim().is_empty())
}

/// The key under which an upload is cached.
pub fn upload_key(hash: &str) -> String {
    format!("upload {hash}")
}

/// The hashes of all the uploads that a recipe names.
pub fn uploads_of(recipe: &Recipe) -> impl Iterator<Item = &str> {
    let context = recipe
        .dormouse
        .as_ref()
        .and_then(|extras| extras.files.as_deref());
    let copied = recipe
        .steps
        .iter()
        .filter_map(|step| step.files_hash.as_deref());
    let weights = match weights_of(recipe) {
        Some(Weights::Upload { files, .. }) => Some(files.as_str()),
        _ => None,
    };
    context.into_iter().chain(copied).chain(weights)
}

/// The aliases that are to lead to the new template.
pub fn aliases_of(recipe: &Recipe) -> &[String] {
    match &recipe.dormouse {
        Some(extras) => &extras.aliases,
        None => &[],
    }
}

/// Where the template's weights come from, if it is to have any.
pub fn weights_of(recipe: &Recipe) -> Option<&Weights> {
    recipe.dormouse.as_ref()?.weights.as_ref()
}

/// Whether a recipe with weights asks for nothing else, so that `model`'s own disk serves as it is.
pub fn wants_only_weights(recipe: &Recipe) -> bool {
    let texts = [
        &recipe.from_image,
        &recipe.from_template,
        &recipe.start_cmd,
        &recipe.ready_cmd,
    ];
    if texts.into_iter().any(|text| non_blank(text).is_some()) || !recipe.steps.is_empty() {
        return false;
    }
    recipe.dormouse.as_ref().is_none_or(|extras| {
        extras.dockerfile.is_none()
            && extras.files.is_none()
            && extras.ready_port.is_none()
            && !extras.systemd
            && extras.services.is_empty()
    })
}
