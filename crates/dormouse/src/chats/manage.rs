//! Commands that only make, list and delete records: secrets, agents, chats and users.

use std::io::{BufRead, Read};

use anyhow::{Context, ensure};
use dormouse_api::chat::{self, Accepted, Agent, Answer, Chat};
use dormouse_api::host::{NewUser, User};
use dormouse_api::sandbox::{NewSecret, Secret};
use reqwest::{Method, StatusCode};

use crate::arguments::{
    AgentCommand, Approve, BuiltinOptions, ChatsCommand, SecretCommand, UserCommand,
};
use crate::client::{Client, Lines, encode, refused_with};
use crate::output::{self, line, note};
use crate::{devices, operations, repositories, terminal};

/// Well over what the server takes, so that the refusal is the server's.
const MAX_SECRET_FILE: u64 = 128 * 1024;
const MIN_SCRUBBED: usize = 6;

pub async fn secret(client: &Client, command: SecretCommand) -> anyhow::Result<()> {
    let path = |name: &str| format!("/secrets/{}", encode(name));
    match command {
        SecretCommand::Set { name, host, query } => {
            let exists = match client.get::<Secret>(&path(&name)).await {
                Err(error) if refused_with(&error, StatusCode::NOT_FOUND) => false,
                found => found.map(|_| true)?,
            };
            ensure!(
                exists || !host.is_empty(),
                "a new secret needs `--host HOST`: only those hosts are ever sent it"
            );
            let route = if exists {
                path(&name)
            } else {
                "/secrets".into()
            };
            let (value, hosts) = (
                read_secret(&format!("the value of {name}"))?,
                Some(host).filter(|hosts| !hosts.is_empty()),
            );
            let is_short = value.len() < MIN_SCRUBBED;
            client
                .post(
                    &route,
                    &NewSecret {
                        name: Some(name),
                        value,
                        metadata: None,
                        hosts,
                        query,
                        randomized_placeholder: None,
                    },
                )
                .await?;
            if is_short {
                note(format_args!(
                    "note: a value under {MIN_SCRUBBED} bytes is not taken out of replies that repeat it"
                ));
            }
        }
        SecretCommand::Ls(format) => {
            output::list(
                format,
                &client.get::<Vec<Secret>>("/secrets").await?,
                ["NAME", "HOSTS", "UPDATED"],
                |secret| {
                    [
                        secret.name.clone(),
                        secret.hosts.join(","),
                        secret.updated_at.clone(),
                    ]
                },
            );
        }
        SecretCommand::Rm { name } => client.delete(&path(&name)).await?,
    }
    Ok(())
}

/// From a terminal, one line that is not shown. From a file, its text however it was saved, less the blanks around it.
pub fn read_secret(name: &str) -> anyhow::Result<String> {
    let (mut bytes, mut stdin) = (Vec::new(), std::io::stdin().lock().take(MAX_SECRET_FILE));
    match terminal::without_echo() {
        Some(_hidden) => {
            note(format_args!(
                "paste {name}, and press Enter (it is not shown)"
            ));
            stdin.read_until(b'\n', &mut bytes)
        }
        None => stdin.read_to_end(&mut bytes),
    }
    .context("cannot read the value from stdin")?;
    let text = dormouse_api::units::text(&bytes);
    ensure!(
        !text.trim().is_empty(),
        "stdin is empty; pipe the value in, or paste it at the prompt"
    );
    ensure!(
        !text.contains(char::REPLACEMENT_CHARACTER),
        "the value is not text"
    );
    Ok(text.trim().to_owned())
}

pub async fn agent(client: &Client, command: AgentCommand) -> anyhow::Result<()> {
    match command {
        AgentCommand::Create {
            name,
            harness,
            preset,
            instructions,
            model,
            approve,
            machine,
            builtin,
        } => {
            let BuiltinOptions {
                model_api: api,
                model_url: url,
                model_sandbox: sandbox,
                model_secret: secret,
                context,
                budget,
                max_steps,
            } = *builtin;
            let builtin = chat::Builtin {
                api,
                url,
                sandbox,
                secret,
                context_tokens: context,
                budget_tokens: budget,
                max_steps,
            };
            let agent = Agent {
                name,
                preset,
                instructions,
                tools: Some(machine.tool)
                    .filter(|rules| !rules.is_empty())
                    .map(FromIterator::from_iter),
                builtin: Some(builtin).filter(|builtin| *builtin != chat::Builtin::default()),
                harness: harness.unwrap_or_default(),
                model,
                approve: if approve == Approve::Auto {
                    chat::Approve::Auto
                } else {
                    chat::Approve::Ask
                },
                template: Some(machine.template),
                cpus: machine.cpus,
                ram_mib: machine.ram,
                disk_mib: machine.disk,
                idle_seconds: machine.idle.map(|idle| idle.as_secs()),
                allow: machine.rules.allow,
                deny: machine.rules.deny,
                ports: machine.rules.ports,
                exempt: machine.rules.exempt,
                secrets: machine.secret,
                memory: machine.memory,
                memory_credentials: machine.memory_credentials,
            };
            client.post("/api/v1/agents", &agent).await?;
            note(format_args!("next: dormouse chat {}", agent.name));
        }
        AgentCommand::Ls(format) => {
            output::list(
                format,
                &client.get::<Vec<Agent>>("/api/v1/agents").await?,
                ["NAME", "HARNESS", "MODEL", "APPROVE"],
                |agent| {
                    let approve = format!("{:?}", agent.approve).to_lowercase();
                    [
                        agent.name.clone(),
                        agent.harness.clone(),
                        agent.model.clone().unwrap_or_default(),
                        approve,
                    ]
                },
            );
        }
        AgentCommand::Rm { name } => {
            client
                .delete(&format!("/api/v1/agents/{}", encode(name)))
                .await?
        }
    }
    Ok(())
}

pub async fn chats(client: &Client, command: ChatsCommand) -> anyhow::Result<()> {
    let path = |id: &str| format!("/api/v1/chats/{}", encode(id));
    match command {
        ChatsCommand::Ls(format) => {
            let headings = ["ID", "AGENT", "SANDBOX", "STATE", "LAST ACTIVE", "TITLE"];
            let all: Vec<Chat> = client.get("/api/v1/chats").await?;
            let cells = |chat: &Chat| {
                let state = match chat.approvals.first() {
                    Some(open) if open.rule.is_none() || chat.waiting == 0 => {
                        format!("asking {}", open.approval)
                    }
                    _ if chat.waiting > 0 => "working".into(),
                    _ => chat.sandbox_state.clone().unwrap_or_default(),
                };
                [
                    chat.id.clone(),
                    chat.agent.clone(),
                    chat.sandbox.clone(),
                    state,
                    chat.updated_at.clone(),
                    chat.title.clone().unwrap_or_default(),
                ]
            };
            output::list_with_end_users(format, &all, headings, cells, |chat| {
                chat.end_user.clone()
            });
        }
        ChatsCommand::Log { id } => {
            let mut lines = Lines::new(
                client
                    .send(
                        client.request(Method::GET, &format!("{}/events?follow=false", path(&id))),
                    )
                    .await?,
            );
            while let Some(line) = lines.next().await? {
                output::raw(line.strip_prefix(b"data: ").unwrap_or_default());
            }
        }
        ChatsCommand::Answer {
            id,
            approval,
            option,
        } => {
            client
                .post(
                    &format!("{}/approvals/{}", path(&id), encode(approval)),
                    &Answer { option },
                )
                .await?;
        }
        ChatsCommand::Cancel { id } => {
            if client
                .post(&format!("{}/cancel", path(&id)), &())
                .await?
                .json::<Accepted>()
                .await?
                .seq
                .is_none()
            {
                note("no turn is under way in this chat; any task agents below it are stopped");
            }
        }
        ChatsCommand::Rename { id, title } => {
            let change = chat::ChatChange {
                title: Some(title),
                ..Default::default()
            };
            client
                .send(client.request(Method::PATCH, &path(&id)).json(&change))
                .await?;
        }
        ChatsCommand::Diff { id, format } => repositories::diff(client, &path(&id), format).await?,
        ChatsCommand::Pr { id, title, body } => {
            repositories::open_pull(client, &path(&id), title, body).await?
        }
        ChatsCommand::Watch { id, setting } => {
            let change = chat::ChatChange {
                watch: Some(setting == "on"),
                ..Default::default()
            };
            client
                .send(client.request(Method::PATCH, &path(&id)).json(&change))
                .await?;
        }
        ChatsCommand::Rm { id } => client.delete(&path(&id)).await?,
    }
    Ok(())
}

pub async fn user(client: &Client, command: UserCommand) -> anyhow::Result<()> {
    let keyed = match command {
        UserCommand::Add { name } => client.post("/api/v1/users", &NewUser { name }).await?,
        UserCommand::Rekey { name } => {
            client
                .post(&format!("/api/v1/users/{}/key", encode(name)), &())
                .await?
        }
        UserCommand::Quota(options) => return operations::set_quota(client, options).await,
        UserCommand::Ls(format) => {
            let headings = ["NAME", "ID", "CREATED", "AWAKE", "RAM", "DISK"];
            output::list(
                format,
                &client.get::<Vec<User>>("/api/v1/users").await?,
                headings,
                |user| {
                    let [awake, ram, disk] = operations::describe(user.quota);
                    [
                        user.name.clone(),
                        user.id.clone(),
                        user.created_at.clone(),
                        awake,
                        ram,
                        disk,
                    ]
                },
            );
            return Ok(());
        }
    };
    let user: User = keyed.json().await?;
    line(user.key.context("the server gave no key")?);
    if let Some(revoked) = user.revoked {
        devices::report_revoked(revoked);
    }
    Ok(())
}
