//! Finds a model's GGUF files on Hugging Face, and downloads them.

use std::io::Read;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use dormouse_oci::{Checked, Data, Download, Reply};
use serde::Deserialize;
use url::Url;

use super::Work;

pub const HOST: &str = "huggingface.co";
/// The usual choice between size and quality.
const USUAL: &str = "Q4_K_M";
const MAX_LISTING: u64 = 8 << 20;

#[derive(Debug, PartialEq)]
pub struct Wanted {
    repository: [String; 2],
    revision: String,
    /// A file's path or a quantization.
    which: Option<String>,
}

#[derive(Deserialize)]
struct Listed {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    /// Its SHA-256.
    oid: String,
}

impl FromStr for Wanted {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut rest = text.trim().split(['?', '#']).next().unwrap_or_default();
        for prefix in ["hf://", "https://", "huggingface.co/", "hf.co/"] {
            rest = rest.strip_prefix(prefix).unwrap_or(rest);
        }
        let (path, quantization) = rest
            .split_once(':')
            .map_or((rest, None), |(path, last)| (path, Some(last)));
        let is_plain = |part: &&str| {
            !part.trim_matches('.').is_empty()
                && part
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
        };
        let parts: Vec<_> = path.trim_end_matches('/').split('/').collect();
        let (owner, name, revision, file) = match &parts[..] {
            _ if !parts.iter().chain(&quantization).all(is_plain) => None,
            [owner, name, "blob" | "resolve" | "tree", revision, file @ ..] => Some((owner, name, *revision, file)),
            [owner, name, file @ ..] => Some((owner, name, "main", file)),
            _ => None,
        }
        .with_context(|| {
            format!(
                "`{}` is no file here, and no model on Hugging Face such as OWNER/REPOSITORY:{USUAL}",
                text.escape_debug()
            )
        })?;
        let which = quantization
            .map(Into::into)
            .or_else(|| (!file.is_empty()).then(|| file.join("/")));
        Ok(Self {
            repository: [owner, name].map(|part| part.to_string()),
            revision: revision.into(),
            which,
        })
    }
}

/// A large model is split into `NAME-00001-of-00003.gguf` and so on.
fn model_of(path: &str) -> &str {
    let stem = path.strip_suffix(".gguf").unwrap_or(path);
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", number, model] if is_number(count) && is_number(number) => model,
        _ => stem,
    }
}

/// The files of the one model that is meant.
fn choose(mut files: Vec<Listed>, which: Option<&str>) -> anyhow::Result<Vec<Listed>> {
    // The others are projectors for pictures.
    files.retain(|file| file.path.ends_with(".gguf") && !file.path.contains("mmproj"));
    let mut models: Vec<_> = files
        .iter()
        .map(|file| model_of(&file.path).to_owned())
        .collect();
    models.sort();
    models.dedup();
    ensure!(
        !models.is_empty(),
        "it has no GGUF file; look for a repository of this model whose name ends in -GGUF"
    );
    let is_meant = |model: &&String| match which.unwrap_or(USUAL) {
        _ if which.is_none() && models.len() == 1 => true,
        file if file.ends_with(".gguf") => *model == model_of(file),
        ending => model
            .to_lowercase()
            .strip_suffix(&ending.to_lowercase())
            .is_some_and(|rest| rest.ends_with(['-', '.', '_'])),
    };
    let [meant] = models.iter().filter(is_meant).collect::<Vec<_>>()[..] else {
        let some: Vec<_> = files
            .iter()
            .take(30)
            .map(|file| file.path.escape_debug().to_string())
            .collect();
        bail!("name one of its files: {}", some.join(", "));
    };
    files.retain(|file| model_of(&file.path) == meant);
    Ok(files)
}

impl Work {
    fn ask_hub(&self, path: &[&str], query: Option<&str>, from: u64) -> anyhow::Result<Reply> {
        let mut url = Url::parse(&format!("https://{HOST}"))?;
        url.path_segments_mut()
            .ok()
            .context("no path")?
            .extend(path.iter().flat_map(|part| part.split('/')));
        url.set_query(query);
        let token = self
            .login
            .as_ref()
            .filter(|login| login.host == HOST)
            .map(|login| format!("Bearer {}", login.password));
        let reply = dormouse_oci::request(self, &url, token.as_deref(), from)?;
        let advice = match reply.status().as_u16() {
            200..300 => return Ok(reply),
            401 | 403 | 404 => {
                "; check its name, and for a gated or private one pipe a token in with `--login`"
            }
            _ => "",
        };
        bail!("{HOST} answered {}{advice}", reply.status())
    }

    pub(super) fn take_from_hub(&self, wanted: &Wanted) -> anyhow::Result<Vec<(String, Data)>> {
        let Wanted {
            repository: [owner, name],
            revision,
            which,
        } = wanted;
        let listing = self
            .ask_hub(
                &["api/models", owner, name, "tree", revision],
                Some("recursive=true"),
                0,
            )?
            .into_body();
        let listing = serde_json::from_reader(std::io::BufReader::new(listing.take(MAX_LISTING)));
        let files = choose(
            listing.context("cannot read the list of its files")?,
            which.as_deref(),
        )?;
        self.blobs.limits.check(
            files
                .iter()
                .fold(0, |sum, file| file.size.saturating_add(sum)),
        )?;
        let take = |Listed { path, size, lfs }| {
            let digest = format!(
                "sha256:{}",
                lfs.context("its file is too small to be a model")?.oid
            );
            let (key, open) = (format!("weights {digest}"), |from| {
                self.ask_hub(&[owner, name, "resolve", revision, &path], None, from)
            });
            let had = self.blobs.get(&key);
            self.log.say(format!(
                "{}, {} MB: {}",
                path.escape_debug(),
                size / 1_000_000,
                if had.is_some() {
                    "cached"
                } else {
                    "downloading"
                }
            ));
            let data = had.map_or_else(
                || {
                    self.blobs.put(
                        Some(&key),
                        Checked::new(Download::new(size, open), &digest)?,
                    )
                },
                Ok,
            )?;
            Ok((path, data))
        };
        files.into_iter().map(take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str, paths: &[&str]) -> Result<String, String> {
        let files = paths
            .iter()
            .map(|&path| Listed {
                path: path.into(),
                size: 1,
                lfs: None,
            })
            .collect();
        let files = name
            .parse()
            .and_then(|wanted: Wanted| choose(files, wanted.which.as_deref()));
        files
            .map(|files| {
                files
                    .into_iter()
                    .map(|file| file.path)
                    .collect::<Vec<_>>()
                    .join(" ")
            })
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_model_is_named_as_people_paste_it() {
        let all = [
            "m-q4_k_m.gguf",
            "m-iq4_k_m.gguf",
            "m.Q8_0.gguf",
            "mmproj-Q8_0.gguf",
            "big/m-f16-00001-of-00002.gguf",
            "big/m-f16-00002-of-00002.gguf",
        ];
        for (name, meant) in [
            ("a/b", "m-q4_k_m.gguf"),
            ("hf.co/a/b:q8_0", "m.Q8_0.gguf"),
            (
                " https://huggingface.co/a/b/resolve/v1/m.Q8_0.gguf?download=true",
                "m.Q8_0.gguf",
            ),
            ("https://huggingface.co/a/b/tree/main", "m-q4_k_m.gguf"),
            (
                "hf://a/b/big/m-f16-00002-of-00002.gguf",
                &all[4..].join(" "),
            ),
        ] {
            assert_eq!(chosen(name, &all).as_deref(), Ok(meant), "{name}");
        }
        assert_eq!(
            chosen("a/b", &["README.md", "only.gguf"]).as_deref(),
            Ok("only.gguf")
        );
        assert!(
            chosen("a/b:Q2_K", &all)
                .unwrap_err()
                .contains("m.Q8_0.gguf")
        );
        assert!(
            chosen("a/b", &["model.safetensors"])
                .unwrap_err()
                .contains("no GGUF")
        );
        for wrong in [
            "model.gguf",
            "a/../b",
            "https://example.com:8/a/b",
            "a/b c",
            "",
        ] {
            assert!(
                chosen(wrong, &all).unwrap_err().contains("no file here"),
                "{wrong}"
            );
        }
    }
}
