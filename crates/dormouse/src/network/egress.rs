//! What a sandbox may reach, and what it has tried to.

use dormouse_api::network::{EgressEntry, Group, Policy, PolicyChange};
use indicatif::BinaryBytes;
use reqwest::Method;

use crate::arguments::{Format, PolicyOptions, Rules};
use crate::client::{Client, Lines};
use crate::output::{self, line, note};
use crate::sandboxes;

pub async fn policy(client: &Client, options: PolicyOptions) -> anyhow::Result<()> {
    let PolicyOptions {
        sandbox,
        rules:
            Rules {
                allow,
                deny,
                ports,
                exempt,
            },
        remove,
        inspect,
        format,
    } = options;
    let narrows = !allow.is_empty() && !allow.iter().any(|rule| rule == "*");
    let change = PolicyChange {
        remove,
        allow,
        deny,
        exempt,
        ports: Some(ports).filter(|ports| !ports.is_empty()),
        inspect,
    };
    let path = format!("/api/v1{}/policy", sandboxes::path(&sandbox));
    let policy: Policy = match change == PolicyChange::default() {
        true => client.get(&path).await?,
        false => {
            client
                .send(client.request(Method::PATCH, &path).json(&change))
                .await?
                .json()
                .await?
        }
    };
    if format.json {
        output::json(&policy);
        return Ok(());
    }
    if narrows && policy.allow.iter().any(|rule| rule == "*") {
        note("note: `*` still allows any public host; `--remove '*'` takes it out");
    }
    let Policy {
        mut allow,
        deny,
        exceptions,
        once,
        ports,
        allow_secret_hosts,
        inspect,
        exempt,
    } = policy;
    allow.extend(allow_secret_hosts.then(|| "(the hosts of its secrets)".into()));
    let or = |list: Vec<String>, otherwise: &str| {
        if list.is_empty() {
            vec![otherwise.to_owned()]
        } else {
            list
        }
    };
    let inspect = vec![
        if inspect {
            "all TLS"
        } else {
            "what a secret or a rule needs"
        }
        .to_owned(),
    ];
    let (allow, ports) = (or(allow, "(nothing)"), vec![or(ports, "*").join(",")]);
    let lists = [
        ("allow", allow),
        ("once", once),
        ("deny", deny),
        ("except", exceptions),
        ("ports", ports),
    ];
    for (name, items) in lists
        .into_iter()
        .chain([("inspect", inspect), ("exempt", exempt)])
    {
        items
            .iter()
            .for_each(|item| line(format_args!("{name:8} {}", output::plain(item))));
    }
    Ok(())
}

pub async fn groups(client: &Client, format: Format) -> anyhow::Result<()> {
    let groups: Vec<Group> = client.get("/api/v1/groups").await?;
    output::list(format, &groups, ["NAME", "HOSTS"], |group| {
        [group.name.clone(), group.hosts.join(" ")]
    });
    Ok(())
}

pub async fn show(
    client: &Client,
    sandbox: &str,
    follow: bool,
    refused: bool,
    format: Format,
) -> anyhow::Result<()> {
    let path = format!("/api/v1{}/egress", sandboxes::path(sandbox));
    let (is_wanted, mut after) = (
        |entry: &EgressEntry| !refused || entry.verdict != "allowed",
        0,
    );
    if !follow {
        let mut all = Vec::new();
        while let page @ [.., last] = &client
            .get::<Vec<EgressEntry>>(&format!("{path}?after={after}"))
            .await?[..]
        {
            after = last.seq;
            all.extend(page.iter().filter(|entry| is_wanted(entry)).cloned());
        }
        match format.json {
            true => output::json(&all),
            false => all.iter().map(describe).for_each(line),
        }
        return Ok(());
    }
    loop {
        let request = || client.request(Method::GET, &format!("{path}?follow=true&after={after}"));
        let mut lines = Lines::new(client.persist(request).await?);
        while let Ok(next) = lines.next().await {
            // It ends by itself only with the sandbox.
            let Some(next) = next else { return Ok(()) };
            let Some(json) = next.strip_prefix(b"data: ") else {
                continue;
            };
            let entry: EgressEntry = serde_json::from_slice(json)?;
            after = entry.seq;
            match format.json {
                _ if !is_wanted(&entry) => {}
                true => output::raw(json),
                false => line(describe(&entry)),
            }
        }
    }
}

fn describe(entry: &EgressEntry) -> String {
    let EgressEntry {
        time,
        host,
        port,
        verdict,
        millis,
        ..
    } = entry;
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let what = entry
        .method
        .as_ref()
        .or(entry.protocol.as_ref())
        .map_or("-", String::as_str);
    let (sent, received) = (BinaryBytes(entry.sent), BinaryBytes(entry.received));
    let parts = [
        format!(
            "{time}  {verdict:7}  {what:8} {host}:{port}{}",
            text(&entry.path)
        ),
        entry
            .status
            .map(|status| status.to_string())
            .unwrap_or_default(),
        if entry.open {
            "still open".into()
        } else {
            format!("{sent} out, {received} in, {millis} ms")
        },
        if entry.secrets.is_empty() {
            String::new()
        } else {
            format!("with {}", entry.secrets.join(", "))
        },
        text(&entry.reason),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    output::plain(&parts.join("  ")).replace(['\n', '\t'], " ")
}
