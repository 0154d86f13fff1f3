//! Finds the hosts from which this machine's own apt, pip, npm and cargo get their packages. It blocks, reads only
//! local settings, and keeps nothing of a URL but its host and port.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use dormouse_api::units;
use dormouse_gateway::Rule;

/// Prints the index that pip uses when nothing is set, and where that index keeps its files.
const PIP_DEFAULTS: &str = "from pip._internal.models.index import PyPI as p; print(p.simple_url, 'https://' + p.file_storage_domain)";

pub fn find() -> Vec<Rule> {
    let found = std::thread::scope(|scope| {
        [apt, pip, npm, cargo]
            .map(|tool| scope.spawn(tool))
            .map(|asked| asked.join())
    });
    let mut rules: Vec<_> = found
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|url| rule(&url))
        .collect();
    rules.sort_by_key(Rule::to_string);
    rules.dedup();
    rules
}

/// Tools put their own words before a scheme, as in `sparse+https://`.
fn rule(url: &str) -> Option<Rule> {
    let url = url::Url::parse(&url[url.find("http")?..]).ok()?;
    Some(Rule::only(
        &url.host_str()?.parse().ok()?,
        url.port_or_known_default()?,
    ))
}

/// Empty if the program is missing, fails or hangs.
fn output(words: &[&str]) -> String {
    let ran = Command::new("timeout")
        .arg("30")
        .args(words)
        .current_dir("/")
        .stdin(Stdio::null())
        .output();
    ran.map(|ran| String::from_utf8_lossy(&ran.stdout).into_owned())
        .unwrap_or_default()
}

fn read(path: &Path) -> String {
    units::text(&std::fs::read(path).unwrap_or_default())
}

fn folder(variable: &str, in_home: &str) -> PathBuf {
    std::env::var_os(variable).map_or_else(
        || std::env::home_dir().unwrap_or_default().join(in_home),
        PathBuf::from,
    )
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn apt() -> Vec<String> {
    let expand = |source: String| match source.strip_prefix("mirror+file:") {
        None => vec![source],
        Some(list) => {
            let list = read(Path::new(
                &*percent_encoding::percent_decode_str(list.trim_end_matches('/'))
                    .decode_utf8_lossy(),
            ));
            list.lines()
                .filter(|line| !line.starts_with('#'))
                .flat_map(words)
                .collect()
        }
    };
    let sources = output(&[
        "apt-get",
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ]);
    sources
        .lines()
        .map(str::to_owned)
        .flat_map(expand)
        .collect()
}

/// Its files are read here, since a host may have them and no pip.
fn pip() -> Vec<String> {
    let files = [
        "/etc/xdg/pip/pip.conf".into(),
        "/etc/pip.conf".into(),
        std::env::home_dir()
            .unwrap_or_default()
            .join(".pip/pip.conf"),
        folder("XDG_CONFIG_HOME", ".config").join("pip/pip.conf"),
        PathBuf::from(std::env::var_os("PIP_CONFIG_FILE").unwrap_or_default()),
    ];
    let texts = files.map(|path| read(&path));
    let setting = |name: &str| {
        let variable = std::env::var(format!("PIP_{}", name.to_uppercase().replace('-', "_"))).ok();
        variable
            .or_else(|| texts.iter().rev().find_map(|text| ini_value(text, name)))
            .map(|value| words(&value))
    };
    let defaults = words(&output(&["python3", "-c", PIP_DEFAULTS]));
    let mut urls = setting("index-url").unwrap_or_else(|| defaults.clone());
    urls.extend(
        ["extra-index-url", "find-links"]
            .into_iter()
            .filter_map(setting)
            .flatten(),
    );
    if defaults
        .first()
        .is_some_and(|usual| urls.iter().any(|url| rule(url) == rule(usual)))
    {
        urls.extend(defaults);
    }
    urls
}

/// The last value of that name in any section, with the indented lines that go on from it.
fn ini_value(text: &str, name: &str) -> Option<String> {
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.trim_start().starts_with(['#', ';']))
        .collect();
    let indent = |line: &str| line.len() - line.trim_start().len();
    lines.iter().enumerate().rev().find_map(|(index, line)| {
        let (_, value) = line
            .split_once(['=', ':'])
            .filter(|(key, _)| key.trim().to_lowercase().replace('_', "-") == name)?;
        let more = lines[index + 1..]
            .iter()
            .take_while(|next| next.trim().is_empty() || indent(next) > indent(line));
        Some(more.fold(value.to_owned(), |value, next| value + " " + next))
    })
}

fn npm() -> Vec<String> {
    let listed = output(&[
        "npm",
        "config",
        "list",
        "--json",
        "--cache=/dev/null",
        "--logs-max=0",
        "--no-update-notifier",
    ]);
    let settings: serde_json::Map<_, _> = serde_json::from_str(&listed).unwrap_or_default();
    let registries = settings
        .iter()
        .filter(|(key, _)| *key == "registry" || key.ends_with(":registry"));
    registries
        .filter_map(|(_, url)| Some(url.as_str()?.to_owned()))
        .collect()
}

/// Cargo cannot be asked for its default, but it names a folder for each index that it has used, and keeps there the
/// index's word on where its crates are.
fn cargo() -> Vec<String> {
    let (home, mut urls) = (folder("CARGO_HOME", ".cargo"), Vec::new());
    for settings in ["config.toml", "config"].map(|name| {
        read(&home.join(name))
            .parse::<toml::Table>()
            .unwrap_or_default()
    }) {
        for (section, key) in [("source", "registry"), ("registries", "index")] {
            let entries = settings
                .get(section)
                .and_then(toml::Value::as_table)
                .into_iter()
                .flat_map(toml::Table::values);
            urls.extend(entries.filter_map(|entry| Some(entry.get(key)?.as_str()?.to_owned())));
        }
    }
    let is_index = |name: &str| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    let variables = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_index));
    urls.extend(variables.filter_map(|(_, url)| url.into_string().ok()));
    for index in std::fs::read_dir(home.join("registry/index"))
        .into_iter()
        .flatten()
        .flatten()
    {
        let about: serde_json::Value =
            serde_json::from_str(&read(&index.path().join("config.json"))).unwrap_or_default();
        if let Some((crates, (host, _))) = about["dl"]
            .as_str()
            .zip(index.file_name().to_string_lossy().rsplit_once('-'))
        {
            urls.extend([crates.to_owned(), format!("https://{host}")]);
        }
    }
    urls
}
