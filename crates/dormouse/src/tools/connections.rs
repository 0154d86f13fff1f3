//! `tool` and `skill`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_api::tools::{
    AgentTool, Connection, NewConnection, NewMailAccount, OAuthClient, Offer, Skill, ToolCall,
    Verdict,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::arguments::{NewTool, SkillCommand, ToolCommand, ToolPatterns};
use crate::client::{Client, encode};
use crate::manage::read_secret;
use crate::output::{self, line, note};
use crate::{Exit, copy, library, terminal};

const QUERY: &str = "mutation($argv:[String!],$files:JSON){toolExecute(argv:$argv,files:$files){stdout stderr exitCode needs files{path data}}}";

fn path(name: &str) -> String {
    format!("/api/v1/connections/{}", encode(name))
}

fn word(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

fn print_notice(response: &reqwest::Response) {
    if let Some(notice) = response.headers().get(NOTICE_HEADER) {
        note(format_args!(
            "note: {}",
            String::from_utf8_lossy(notice.as_bytes())
        ));
    }
}

async fn add(client: &Client, new: NewTool) -> anyhow::Result<()> {
    let NewTool {
        name,
        url,
        client_id,
        scope,
        authorization_url,
        token_url,
        user,
        imap,
        smtp,
        command,
        template,
        ..
    } = new;
    let is_offer = url.is_none() && command.is_empty() && (new.address.is_none() || name == "mail");
    let needs = client
        .get::<Vec<Offer>>("/api/v1/offers")
        .await?
        .into_iter()
        .find(|offer| is_offer && offer.name == name)
        .map(|offer| offer.needs);
    let wants_key = new.key
        || new.header.is_some()
        || (client_id.is_none() && (new.address.is_some() || needs.as_deref() == Some("key")));
    let key = wants_key
        .then(|| {
            read_secret(if new.address.is_some() {
                "the app password"
            } else {
                "the key"
            })
        })
        .transpose()?;
    let wants_secret =
        new.client_secret || (client_id.is_some() && needs.as_deref() == Some("client"));
    let client_secret = wants_secret
        .then(|| read_secret("the client's secret"))
        .transpose()?;
    let dir = new.dir.map(fs_err::canonicalize).transpose()?;
    if !command.is_empty() {
        library::ensure_template(client, template.as_deref().or(Some("base"))).await?;
    }
    let wanted = NewConnection {
        offer: is_offer.then(|| name.clone()),
        mail: new.address.map(|address| NewMailAccount {
            address,
            user,
            imap,
            smtp,
        }),
        oauth: OAuthClient {
            client_id,
            client_secret,
            scope,
            authorization_url,
            token_url,
        },
        header: new.header,
        allow: new.allow,
        secrets: new.secret,
        env: new.env.into_iter().collect(),
        timeout_seconds: new.timeout.map(|timeout| timeout.as_secs()),
        url,
        command,
        key,
        template,
    };
    let response = client
        .send(client.request(Method::PUT, &path(&name)).json(&wanted))
        .await?;
    print_notice(&response);
    let added: Connection = response.json().await?;
    if let Some((dir, sandbox)) = dir.zip(added.sandbox) {
        copy::copy(
            client,
            dir.as_os_str(),
            format!("{sandbox}:server").as_ref(),
            None,
        )
        .await?;
    }
    connect(client, &name).await
}

async fn connect(client: &Client, name: &str) -> anyhow::Result<()> {
    let mut now: Connection = client
        .post(&format!("{}/connect", path(name)), &())
        .await?
        .json()
        .await?;
    if let Some(link) = now.sign_in.take() {
        note("open this link within 15 minutes, and sign in:");
        line(link);
        let waiting = now.problem.clone();
        if !terminal::is_interactive() {
            return Ok(());
        }
        while now.problem == waiting {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let all: Vec<Connection> = client.get("/api/v1/connections").await?;
            now = all
                .into_iter()
                .find(|one| one.name == name)
                .context("it has been removed")?;
        }
    }
    if let Some(why) = now.problem {
        bail!(
            "{name} does not work: {why}\nit is kept, so mend that and run `dormouse tool connect {name}`, or add it again"
        );
    }
    note(format_args!(
        "{name} is connected, with {} tools; `dormouse tool call help {name}` lists them",
        now.tools
    ));
    Ok(())
}

async fn call(client: &Client, words: Vec<String>) -> Exit {
    let mut files = BTreeMap::new();
    let call = loop {
        let mut answer: Value = client
            .post(
                "/api/v1/graphql",
                &json!({"query": QUERY, "variables": {"argv": words, "files": files}}),
            )
            .await?
            .json()
            .await?;
        answer["errors"][0]["message"]
            .as_str()
            .map_or(Ok(()), |why| Err(anyhow::Error::msg(why.to_owned())))?;
        let call = answer["data"]["toolExecute"].take();
        let needs: Vec<String> = serde_json::from_value(call["needs"].clone())?;
        if needs.is_empty() {
            break call;
        }
        for path in needs {
            // A server is not given a file that the command does not name.
            ensure!(
                words.iter().any(|word| word.contains(&path)) && !files.contains_key(&path),
                "the server asks for {path}"
            );
            let mut bytes = if path == "-" {
                Vec::new()
            } else {
                fs_err::read(&path)?
            };
            if path == "-" {
                std::io::stdin().read_to_end(&mut bytes)?;
            }
            files.insert(path, BASE64_STANDARD.encode(bytes));
        }
    };
    let mut stdout = word(&call["stdout"]);
    for file in call["files"].as_array().into_iter().flatten() {
        let theirs = word(&file["path"]);
        let here = theirs
            .strip_prefix("/tmp/")
            .filter(|here| here.starts_with("tools-") && !here.split('/').any(|part| part == ".."));
        let here = Path::new(here.context("the server names a file outside this folder")?);
        fs_err::create_dir_all(Path::new(".").join(here).with_file_name(""))?;
        fs_err::write(here, BASE64_STANDARD.decode(word(&file["data"]))?)?;
        stdout = stdout.replace(&theirs, &here.to_string_lossy());
    }
    output::raw(output::plain(&stdout).as_bytes());
    word(&call["stderr"]).lines().for_each(note);
    Ok(call["exitCode"].as_i64().unwrap_or(1).try_into()?)
}

pub async fn tool(client: &Client, command: ToolCommand) -> Exit {
    let rules = |agent: &str| format!("/api/v1/agents/{}/tools", encode(agent));
    let set = async |ToolPatterns { agent, patterns }, verdict: Option<Verdict>| {
        let changes: BTreeMap<_, _> = patterns.iter().map(|pattern| (pattern, verdict)).collect();
        let all: Vec<AgentTool> = client
            .send(client.request(Method::PATCH, &rules(&agent)).json(&changes))
            .await?
            .json()
            .await?;
        for what in patterns
            .iter()
            .filter_map(|pattern| pattern.rsplit(':').next())
        {
            if what != "*"
                && !all
                    .iter()
                    .any(|tool| tool.path == what || tool.path.starts_with(&format!("{what}.")))
            {
                note(format_args!(
                    "note: no tool matches `{what}` now; `dormouse tool ls {agent}` lists them"
                ));
            }
        }
        anyhow::Ok(())
    };
    match command {
        ToolCommand::Add(new) => add(client, *new).await?,
        ToolCommand::Connect { name } => connect(client, &name).await?,
        ToolCommand::Rm { name } => print_notice(
            &client
                .send(client.request(Method::DELETE, &path(&name)))
                .await?,
        ),
        ToolCommand::Allow(which) => set(which, Some(Verdict::Allow)).await?,
        ToolCommand::Ask(which) => set(which, Some(Verdict::Ask)).await?,
        ToolCommand::Deny(which) => set(which, Some(Verdict::Deny)).await?,
        ToolCommand::Reset(which) => set(which, None).await?,
        ToolCommand::Call { words } => return call(client, words).await,
        ToolCommand::Ls {
            agent: Some(agent),
            format,
        } => {
            let all: Vec<AgentTool> = client.get(&rules(&agent)).await?;
            output::list(format, &all, ["TOOL", "EFFECT", "MAIN", "TASK"], |tool| {
                [
                    tool.path.clone(),
                    word(tool.effect),
                    word(tool.main),
                    word(tool.task),
                ]
            });
        }
        ToolCommand::Ls {
            agent: None,
            format,
        } => {
            let all: Vec<Connection> = client.get("/api/v1/connections").await?;
            output::list(
                format,
                &all,
                ["NAME", "KIND", "TOOLS", "TARGET", "PROBLEM"],
                |one| {
                    [
                        one.name.clone(),
                        one.kind.clone(),
                        one.tools.to_string(),
                        one.target.clone(),
                        one.problem.clone().unwrap_or_default(),
                    ]
                },
            );
        }
        ToolCommand::Log { limit, format } => {
            let all: Vec<ToolCall> = client.get(&format!("/api/v1/calls?limit={limit}")).await?;
            let cells = |call: &ToolCall| {
                let ToolCall {
                    created_at,
                    agent,
                    sandbox,
                    role,
                    path,
                    status,
                    arguments,
                    ..
                } = call.clone();
                [
                    created_at,
                    agent.or(sandbox).unwrap_or_default(),
                    role,
                    path,
                    status,
                    arguments.to_string().chars().take(80).collect(),
                ]
            };
            output::list_with_end_users(
                format,
                &all,
                ["TIME", "BY", "ROLE", "TOOL", "STATUS", "ARGUMENTS"],
                cells,
                |call| call.end_user.clone(),
            );
        }
    }
    Ok(0)
}

/// The folder itself if it is a skill, and else those in it that are.
fn skills_in(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (folder, is_skill) = (fs_err::canonicalize(folder)?, |folder: &PathBuf| {
        folder.join("SKILL.md").exists()
    });
    let folder = if folder.ends_with("SKILL.md") {
        folder.with_file_name("")
    } else {
        folder
    };
    if is_skill(&folder) {
        return Ok(vec![folder]);
    }
    let mut found: Vec<_> = fs_err::read_dir(&folder)?
        .flatten()
        .map(|entry| entry.path())
        .filter(is_skill)
        .collect();
    ensure!(
        !found.is_empty(),
        "there is no SKILL.md in {}, nor in a folder there",
        folder.display()
    );
    found.sort();
    Ok(found)
}

pub async fn skill(client: &Client, command: SkillCommand) -> anyhow::Result<()> {
    match command {
        SkillCommand::Add { folders } => {
            for folder in folders
                .iter()
                .map(|folder| skills_in(folder))
                .collect::<Result<Vec<_>, _>>()?
                .concat()
            {
                let sent = copy::send_packed(
                    client,
                    client.request(Method::POST, "/api/v1/skills"),
                    folder.clone(),
                )
                .await;
                line(
                    sent.with_context(|| format!("cannot add {}", folder.display()))?
                        .json::<Skill>()
                        .await?
                        .name,
                );
            }
        }
        SkillCommand::Ls(format) => {
            let all: Vec<Skill> = client.get("/api/v1/skills").await?;
            output::list(format, &all, ["NAME", "DESCRIPTION"], |skill| {
                [
                    skill.name.clone(),
                    skill.description.chars().take(100).collect(),
                ]
            });
        }
        SkillCommand::Rm { name } => {
            client
                .delete(&format!("/api/v1/skills/{}", encode(name)))
                .await?
        }
    }
    Ok(())
}
