//! Refuses the keys of `config.toml` that mean nothing, and suggests the nearest one that does.

use anyhow::bail;
use strsim::damerau_levenshtein;

const KEYS: &[&str] = &[
    "server.listen",
    "server.public_url",
    "server.domain",
    "server.https_listen",
    "server.acme_directory",
    "server.certificate",
    "server.private_key",
    "server.push_contact",
    "server.preview_domain",
    "server.preview_ports",
    "sandbox.idle",
    "sandbox.background",
    "sandbox.boot_timeout",
    "sandbox.cold_after",
    "sandbox.pool",
    "sandbox.spares",
    "sandbox.keep_unused",
    "vmm.driver",
    "vmm.acceleration",
    "vmm.qemu",
    "vmm.firecracker",
    "vmm.firecracker_release",
    "vmm.runc",
    "vmm.save_ram",
    "limits.ram",
    "limits.ram_reserve",
    "limits.disk_reserve",
    "quota.awake",
    "quota.ram",
    "quota.disk",
    "templates.max_size",
    "forges.poll",
    "gateway.extra_ca",
    "gateway.mapped_only",
    "gateway.hosts",
    "gateway.groups",
    "gateway.allow_private",
    "gateway.exempt",
    "gateway.proxy",
    "gateway.proxy_resolves",
    "gateway.no_proxy",
    "gateway.name_servers",
    "gateway.connections",
    "gateway.rate",
    "storage.url",
    "storage.endpoint",
    "storage.region",
    "storage.access_key_id",
    "storage.secret_access_key",
    "storage.role_arn",
    "storage.sts_endpoint",
    "memory.max_size",
    "memory.mirror_after",
    "memory.time_zone",
    "memory.model",
    "memory.model_api",
    "memory.model_url",
    "memory.model_secret",
    "speech.url",
    "speech.model",
    "speech.voice",
    "speech.secret",
];

/// Fails on the first unknown key of a parsed file.
pub fn check(file: &toml::Table) -> anyhow::Result<()> {
    for (section, value) in file {
        for key in keys_in(section, value) {
            if !KEYS.contains(&key.as_str()) {
                bail!("unknown key `{key}`; did you mean `{}`?", nearest(&key));
            }
        }
    }
    Ok(())
}

/// The full names of the keys under one top-level entry. An entry that is not a section counts as
/// a key itself.
fn keys_in(section: &str, value: &toml::Value) -> Vec<String> {
    if let Some(table) = value.as_table()
        && !table.is_empty()
    {
        return table.keys().map(|key| format!("{section}.{key}")).collect();
    }
    if is_section(section) {
        return Vec::new();
    }
    vec![section.to_owned()]
}

fn is_section(name: &str) -> bool {
    KEYS.iter().any(|key| key.split('.').next() == Some(name))
}

/// The known key that is most like `unknown`. The part after the section counts most, so a key in
/// the wrong section, or in none, is nearest to itself in the right one.
fn nearest(unknown: &str) -> &'static str {
    let unknown_leaf = leaf(unknown);
    let closest = KEYS.iter().copied().min_by_key(|key| {
        let leaf_distance = damerau_levenshtein(&unknown_leaf, &leaf(key));
        (leaf_distance, damerau_levenshtein(unknown, key))
    });
    closest.unwrap_or_default()
}

fn leaf(key: &str) -> String {
    key.rsplit('.').next().unwrap_or_default().to_lowercase()
}
