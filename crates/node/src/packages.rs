//! Finds the hosts from which this machine's own apt, pip, npm and cargo get their packages.
//!
//! This module blocks. It reads only local settings, and keeps nothing of a URL but its host and
//! port, since the rest may hold a password.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use dormouse_gateway::Rule;
use percent_encoding::percent_decode_str;

const COMMAND_TIMEOUT_SECONDS: &str = "30";
/// Prints the index that pip uses when nothing is set, and where that index keeps its files.
const PRINT_PIP_DEFAULTS: &str = "from pip._internal.models.index import PyPI as p; \
    print(p.simple_url, 'https://' + p.file_storage_domain)";

/// Asks all four tools at once, and returns a rule for each host that any of them uses.
pub fn find() -> Vec<Rule> {
    let urls_by_tool = std::thread::scope(|scope| {
        let threads = [apt_urls, pip_urls, npm_urls, cargo_urls].map(|urls| scope.spawn(urls));
        threads.map(|thread| thread.join().unwrap_or_default())
    });
    let urls = urls_by_tool.iter().flatten();
    let mut rules: Vec<Rule> = urls.filter_map(|url| rule_for(url)).collect();
    rules.sort_by_key(Rule::to_string);
    rules.dedup();
    rules
}

/// The rule that allows a URL's host and port.
fn rule_for(url: &str) -> Option<Rule> {
    // Tools put words of their own before a scheme, as in `sparse+https://`.
    let scheme_start = url.find("http")?;
    let url = url::Url::parse(&url[scheme_start..]).ok()?;
    let host = url.host_str()?.parse().ok()?;
    Some(Rule::only(&host, url.port_or_known_default()?))
}

fn apt_urls() -> Vec<String> {
    let sources = output_of(&[
        "apt-get",
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ]);
    let mut urls = Vec::new();
    for source in sources.lines() {
        match source.strip_prefix("mirror+file:") {
            Some(list) => urls.extend(apt_mirrors(list)),
            None => urls.push(source.to_owned()),
        }
    }
    urls
}

/// The words in a file that lists mirrors. Its path is percent-encoded.
fn apt_mirrors(list: &str) -> Vec<String> {
    let path = percent_decode_str(list.trim_end_matches('/')).decode_utf8_lossy();
    let text = read_text(Path::new(&*path));
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(words).collect()
}

fn pip_urls() -> Vec<String> {
    let files = pip_config_files().map(|path| read_text(&path));
    let defaults = words(&output_of(&["python3", "-c", PRINT_PIP_DEFAULTS]));

    let mut urls = pip_setting(&files, "index-url").unwrap_or_else(|| defaults.clone());
    for name in ["extra-index-url", "find-links"] {
        urls.extend(pip_setting(&files, name).unwrap_or_default());
    }

    // The default index keeps its files on another host, which whoever uses that index needs too.
    let uses_default_index = defaults
        .first()
        .is_some_and(|index| urls.iter().any(|url| rule_for(url) == rule_for(index)));
    if uses_default_index {
        urls.extend(defaults);
    }
    urls
}

/// The files with pip's settings, of which the later override the earlier. They are read here,
/// rather than by asking pip, since a host may have them and no pip.
fn pip_config_files() -> [PathBuf; 5] {
    [
        "/etc/xdg/pip/pip.conf".into(),
        "/etc/pip.conf".into(),
        env::home_dir().unwrap_or_default().join(".pip/pip.conf"),
        user_folder("XDG_CONFIG_HOME", ".config").join("pip/pip.conf"),
        env::var_os("PIP_CONFIG_FILE").unwrap_or_default().into(),
    ]
}

/// The words of one of pip's settings, from the environment or else from the texts of its files.
fn pip_setting(files: &[String], name: &str) -> Option<Vec<String>> {
    let variable = format!("PIP_{}", name.to_uppercase().replace('-', "_"));
    let value = match env::var(variable) {
        Ok(value) => value,
        Err(_) => files.iter().rev().find_map(|text| ini_value(text, name))?,
    };
    Some(words(&value))
}

/// The last value of that name in any section, with the indented lines that continue it.
fn ini_value(text: &str, name: &str) -> Option<String> {
    let lines: Vec<&str> = text
        .lines()
        .filter(|line| !line.trim_start().starts_with(['#', ';']))
        .collect();

    for (index, line) in lines.iter().enumerate().rev() {
        let Some((key, value)) = line.split_once(['=', ':']) else {
            continue;
        };
        if key.trim().to_lowercase().replace('_', "-") != name {
            continue;
        }

        let mut parts = vec![value];
        for &next in &lines[index + 1..] {
            let is_continuation = next.trim().is_empty() || indentation(next) > indentation(line);
            if !is_continuation {
                break;
            }
            parts.push(next);
        }
        return Some(parts.join(" "));
    }
    None
}

fn indentation(line: &str) -> usize {
    line.chars().take_while(|next| next.is_whitespace()).count()
}

fn npm_urls() -> Vec<String> {
    let json = output_of(&[
        "npm",
        "config",
        "list",
        "--json",
        "--cache=/dev/null",
        "--logs-max=0",
        "--no-update-notifier",
    ]);
    let settings: serde_json::Map<_, _> = serde_json::from_str(&json).unwrap_or_default();
    settings
        .iter()
        .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"))
        .filter_map(|(_, url)| url.as_str().map(str::to_owned))
        .collect()
}

fn cargo_urls() -> Vec<String> {
    let home = user_folder("CARGO_HOME", ".cargo");
    let mut urls = cargo_configured_urls(&home.join("config.toml"));
    urls.extend(cargo_configured_urls(&home.join("config")));
    urls.extend(cargo_environment_urls());
    urls.extend(cargo_used_urls(&home));
    urls
}

fn cargo_configured_urls(file: &Path) -> Vec<String> {
    let settings: toml::Table = read_text(file).parse().unwrap_or_default();
    let mut urls = Vec::new();
    for (section, key) in [("source", "registry"), ("registries", "index")] {
        let Some(entries) = settings.get(section).and_then(toml::Value::as_table) else {
            continue;
        };
        for entry in entries.values() {
            if let Some(url) = entry.get(key).and_then(toml::Value::as_str) {
                urls.push(url.to_owned());
            }
        }
    }
    urls
}

fn cargo_environment_urls() -> Vec<String> {
    let is_index = |name: &str| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(is_index))
        .filter_map(|(_, url)| url.into_string().ok())
        .collect()
}

/// Cargo cannot be asked for its default index. But it has a folder `<host>-<hash>` for each index
/// that it has used, and keeps there the index's own statement of where its crates are.
fn cargo_used_urls(cargo_home: &Path) -> Vec<String> {
    let Ok(folders) = std::fs::read_dir(cargo_home.join("registry/index")) else {
        return Vec::new();
    };
    let mut urls = Vec::new();
    for folder in folders.flatten() {
        let json = read_text(&folder.path().join("config.json"));
        let config: serde_json::Value = serde_json::from_str(&json).unwrap_or_default();
        let name = folder.file_name().to_string_lossy().into_owned();
        if let Some(downloads) = config["dl"].as_str()
            && let Some((host, _hash)) = name.rsplit_once('-')
        {
            urls.extend([downloads.to_owned(), format!("https://{host}")]);
        }
    }
    urls
}

/// What a command prints. That is nothing if the program is missing, fails or hangs.
fn output_of(command: &[&str]) -> String {
    let output = Command::new("timeout")
        .arg(COMMAND_TIMEOUT_SECONDS)
        .args(command)
        .current_dir("/")
        .stdin(Stdio::null())
        .output();
    let stdout = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&stdout).into_owned()
}

/// The text of a file. That is empty if the file is missing or is not text.
fn read_text(path: &Path) -> String {
    let bytes = std::fs::read(path).unwrap_or_default();
    let Ok(decoded) = dormouse_base::text::decode(&bytes) else {
        return String::new();
    };
    if let Some(encoding) = decoded.guessed_encoding() {
        tracing::warn!(path = %path.display(), encoding, "file's encoding guessed");
    }
    decoded.text
}

/// The folder that an environment variable names, or else its default in the user's home.
fn user_folder(variable: &str, default_in_home: &str) -> PathBuf {
    match env::var_os(variable) {
        Some(folder) => folder.into(),
        None => env::home_dir().unwrap_or_default().join(default_in_home),
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}
