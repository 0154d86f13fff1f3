//! Finds a model's GGUF files on Hugging Face, and downloads them.

use std::io::{BufReader, Read};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use dormouse_oci::{Checked, Data, Download, Reply};
use serde::Deserialize;
use url::Url;

use super::BuildJob;

pub const HOST: &str = "huggingface.co";
/// The usual trade between a model's size and its quality.
const DEFAULT_QUANTIZATION: &str = "Q4_K_M";
const MAX_LISTING: u64 = 8 << 20;
/// How many files are offered when it is not clear which model is meant.
const MAX_SUGGESTED_FILES: usize = 30;

/// A model on Hugging Face, as a user has named it.
#[derive(Debug, PartialEq)]
pub struct HubModel {
    owner: String,
    repository: String,
    revision: String,
    /// A file's path or a quantization, which picks one of the repository's models.
    selector: Option<String>,
}

/// A file in the listing of a repository.
#[derive(Deserialize)]
struct HubFile {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LfsPointer>,
}

#[derive(Deserialize)]
struct LfsPointer {
    /// The SHA-256 of the file's content.
    oid: String,
}

impl FromStr for HubModel {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        parse_name(text).with_context(|| {
            format!(
                "`{}` is no file here, and no model on Hugging Face \
                 such as OWNER/REPOSITORY:{DEFAULT_QUANTIZATION}",
                text.escape_debug()
            )
        })
    }
}

/// Parses `OWNER/REPOSITORY[:QUANTIZATION]`, or the URL of a repository or of one of its files.
fn parse_name(text: &str) -> Option<HubModel> {
    let mut name = text.trim().split(['?', '#']).next()?;
    for prefix in ["hf://", "https://", "huggingface.co/", "hf.co/"] {
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    let (path, quantization) = match name.split_once(':') {
        Some((path, quantization)) => (path, Some(quantization)),
        None => (name, None),
    };
    let segments: Vec<&str> = path.trim_end_matches('/').split('/').collect();
    if !segments.iter().copied().chain(quantization).all(is_plain) {
        return None;
    }

    let [owner, repository, rest @ ..] = &segments[..] else {
        return None;
    };
    let (revision, file) = match rest {
        ["blob" | "resolve" | "tree", revision, file @ ..] => (*revision, file),
        file => ("main", file),
    };
    let selector = match quantization {
        Some(quantization) => Some(quantization.to_owned()),
        None if file.is_empty() => None,
        None => Some(file.join("/")),
    };
    Some(HubModel {
        owner: (*owner).to_owned(),
        repository: (*repository).to_owned(),
        revision: revision.to_owned(),
        selector,
    })
}

fn is_plain(segment: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte);
    !segment.trim_matches('.').is_empty() && segment.bytes().all(is_allowed)
}

/// The name of the model that a file belongs to. A large model is split into files such as
/// `NAME-00001-of-00003.gguf`.
fn model_of(path: &str) -> &str {
    let stem = path.strip_suffix(".gguf").unwrap_or(path);
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let from_the_end: Vec<&str> = stem.rsplitn(4, '-').collect();
    match from_the_end[..] {
        [count, "of", number, model] if is_number(count) && is_number(number) => model,
        _ => stem,
    }
}

/// Whether `selector` is one of the files of `model`, or the quantization that its name ends in.
fn selects(selector: &str, model: &str) -> bool {
    if selector.ends_with(".gguf") {
        return model == model_of(selector);
    }
    let model = model.to_lowercase();
    let rest = model.strip_suffix(&selector.to_lowercase());
    rest.is_some_and(|rest| rest.ends_with(['-', '.', '_']))
}

/// Keeps the files of the one model that `selector` means.
fn choose(mut files: Vec<HubFile>, selector: Option<&str>) -> anyhow::Result<Vec<HubFile>> {
    // An `mmproj` file is a projector for pictures, and no model.
    files.retain(|file| file.path.ends_with(".gguf") && !file.path.contains("mmproj"));
    ensure!(
        !files.is_empty(),
        "it has no GGUF file; look for a repository of this model whose name ends in -GGUF"
    );

    let mut models: Vec<String> = files
        .iter()
        .map(|file| model_of(&file.path).to_owned())
        .collect();
    models.sort();
    models.dedup();
    if selector.is_some() || models.len() > 1 {
        let selector = selector.unwrap_or(DEFAULT_QUANTIZATION);
        models.retain(|model| selects(selector, model));
    }

    let [model] = &models[..] else {
        let suggested = files.iter().take(MAX_SUGGESTED_FILES);
        let paths: Vec<String> = suggested
            .map(|file| file.path.escape_debug().to_string())
            .collect();
        bail!("name one of its files: {}", paths.join(", "));
    };
    files.retain(|file| model_of(&file.path) == model);
    Ok(files)
}

/// Each of `parts` may hold several segments of the path.
fn hub_url(parts: &[&str]) -> anyhow::Result<Url> {
    let mut url = Url::parse(&format!("https://{HOST}"))?;
    let segments = parts.iter().flat_map(|part| part.split('/'));
    url.path_segments_mut()
        .ok()
        .context("no path")?
        .extend(segments);
    Ok(url)
}

impl BuildJob {
    /// Gets the files of a model, from the cache where it can. Returns each with its path.
    pub(super) fn take_from_hub(&self, wanted: &HubModel) -> anyhow::Result<Vec<(String, Data)>> {
        let files = choose(self.list_hub_files(wanted)?, wanted.selector.as_deref())?;
        let total_size = files
            .iter()
            .map(|file| file.size)
            .fold(0, u64::saturating_add);
        self.blobs.limits.check(total_size)?;

        let mut fetched = Vec::new();
        for file in files {
            let data = self.fetch_hub_file(wanted, &file)?;
            fetched.push((file.path, data));
        }
        Ok(fetched)
    }

    fn list_hub_files(&self, wanted: &HubModel) -> anyhow::Result<Vec<HubFile>> {
        let HubModel {
            owner,
            repository,
            revision,
            ..
        } = wanted;
        let mut url = hub_url(&["api/models", owner, repository, "tree", revision])?;
        url.set_query(Some("recursive=true"));
        let listing = self.get_from_hub(&url, 0)?.into_body().take(MAX_LISTING);
        serde_json::from_reader(BufReader::new(listing))
            .context("cannot read the list of its files")
    }

    fn fetch_hub_file(&self, wanted: &HubModel, file: &HubFile) -> anyhow::Result<Data> {
        let pointer = file
            .lfs
            .as_ref()
            .context("its file is too small to be a model")?;
        let digest = format!("sha256:{}", pointer.oid);
        let key = format!("weights {digest}");
        let label = format!("{}, {} MB", file.path.escape_debug(), file.size / 1_000_000);
        if let Some(cached) = self.blobs.get(&key) {
            self.log.info(format!("{label}: cached"));
            return Ok(cached);
        }

        self.log.info(format!("{label}: downloading"));
        let HubModel {
            owner,
            repository,
            revision,
            ..
        } = wanted;
        let url = hub_url(&[owner, repository, "resolve", revision, &file.path])?;
        let download = Download::new(file.size, |from| self.get_from_hub(&url, from));
        self.blobs.put(Some(&key), Checked::new(download, &digest)?)
    }

    /// Gets `url` from the byte `from` on, with the user's token if there is one.
    fn get_from_hub(&self, url: &Url, from: u64) -> anyhow::Result<Reply> {
        let authorization = match &self.login {
            Some(login) if login.host == HOST => Some(format!("Bearer {}", login.password)),
            _ => None,
        };
        let reply = dormouse_oci::request(self, url, authorization.as_deref(), from)?;
        let advice = match reply.status().as_u16() {
            200..300 => return Ok(reply),
            401 | 403 | 404 => {
                "; check its name, and for a gated or private one pipe a token in with `--login`"
            }
            _ => "",
        };
        bail!("{HOST} answered {}{advice}", reply.status())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 6] = [
        "m-q4_k_m.gguf",
        "m-iq4_k_m.gguf",
        "m.Q8_0.gguf",
        "mmproj-Q8_0.gguf",
        "big/m-f16-00001-of-00002.gguf",
        "big/m-f16-00002-of-00002.gguf",
    ];

    /// Those of `paths` that the model's `name` selects.
    fn chosen(name: &str, paths: &[&str]) -> anyhow::Result<Vec<String>> {
        let wanted: HubModel = name.parse()?;
        let files = paths.iter().map(|&path| HubFile {
            path: path.into(),
            size: 1,
            lfs: None,
        });
        let files = choose(files.collect(), wanted.selector.as_deref())?;
        Ok(files.into_iter().map(|file| file.path).collect())
    }

    fn error(name: &str, paths: &[&str]) -> String {
        chosen(name, paths).unwrap_err().to_string()
    }

    #[test]
    fn a_model_is_named_as_people_paste_it() {
        for (name, meant) in [
            ("a/b", "m-q4_k_m.gguf"),
            ("hf.co/a/b:q8_0", "m.Q8_0.gguf"),
            (
                " https://huggingface.co/a/b/resolve/v1/m.Q8_0.gguf?download=true",
                "m.Q8_0.gguf",
            ),
            ("https://huggingface.co/a/b/tree/main", "m-q4_k_m.gguf"),
        ] {
            assert_eq!(chosen(name, &FILES).unwrap(), [meant], "{name}");
        }
    }

    #[test]
    fn one_part_of_a_split_model_selects_all_of_them() {
        let parts = chosen("hf://a/b/big/m-f16-00002-of-00002.gguf", &FILES).unwrap();
        assert_eq!(parts, &FILES[4..]);
    }

    #[test]
    fn the_only_model_needs_no_selector() {
        assert_eq!(
            chosen("a/b", &["README.md", "only.gguf"]).unwrap(),
            ["only.gguf"]
        );
    }

    #[test]
    fn a_missing_quantization_gets_a_list_of_files() {
        assert!(error("a/b:Q2_K", &FILES).contains("m.Q8_0.gguf"));
    }

    #[test]
    fn a_repository_with_no_gguf_is_refused() {
        assert!(error("a/b", &["model.safetensors"]).contains("no GGUF"));
    }

    #[test]
    fn a_malformed_name_is_refused() {
        for name in [
            "model.gguf",
            "a/../b",
            "https://example.com:8/a/b",
            "a/b c",
            "",
        ] {
            assert!(error(name, &FILES).contains("no file here"), "{name}");
        }
    }
}
