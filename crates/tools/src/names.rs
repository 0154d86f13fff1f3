//! Matches and splits the names of namespaces, actions and options. Pure.

use dormouse_base::clip;

/// A name that takes more edits than this to reach is not suggested.
const MAX_EDITS: usize = 3;

/// No item has the wanted name.
#[derive(Debug)]
pub struct NoSuchName {
    nearest: Option<String>,
}

impl NoSuchName {
    /// The end of a sentence that suggests the nearest name. It is empty if none is near.
    pub fn hint(&self) -> String {
        match &self.nearest {
            Some(name) => format!("; did you mean `{name}`?"),
            None => String::new(),
        }
    }
}

/// Finds the item named `wanted`, or else one whose name differs only in case, `-` and `_`.
pub fn find<'a, T>(
    wanted: &str,
    items: &'a [T],
    name_of: impl Fn(&'a T) -> &'a str,
) -> Result<&'a T, NoSuchName> {
    let names: Vec<&str> = items.iter().map(name_of).collect();
    if let Some(index) = names.iter().position(|name| *name == wanted) {
        return Ok(&items[index]);
    }
    let normalized = normalize(wanted);
    match names.iter().position(|name| normalize(name) == normalized) {
        Some(index) => Ok(&items[index]),
        None => Err(NoSuchName {
            nearest: nearest(wanted, &names),
        }),
    }
}

fn normalize(name: &str) -> String {
    name.to_lowercase().replace(['-', '_'], "")
}

fn nearest(wanted: &str, names: &[&str]) -> Option<String> {
    let wanted = normalize(&clip(wanted, 80));
    let edits_to = |name: &str| strsim::damerau_levenshtein(&normalize(name), &wanted);
    let (edits, name) = names.iter().map(|name| (edits_to(name), *name)).min()?;
    (edits <= MAX_EDITS).then(|| name.to_owned())
}

/// The words of a text or of a name such as `listIssues` or `DROP_VIEW`, in lower case.
pub fn split_words(name: &str) -> Vec<String> {
    let has_lowercase = name.chars().any(char::is_lowercase);
    let mut spaced = String::new();
    for letter in name.chars() {
        if has_lowercase && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(letter);
    }
    spaced
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}
