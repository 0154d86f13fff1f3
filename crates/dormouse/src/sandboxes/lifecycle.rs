//! Makes, lists and ends sandboxes.

use dormouse_api::network::Policy;
use dormouse_api::sandbox::{NewSandbox, NewSandboxExtras, Pause, PauseExtras, Sandbox};
use reqwest::{Method, StatusCode};
use serde::Serialize;

use crate::arguments::{Format, Machine, Process, Rules};
use crate::client::{Client, encode, refused_with};
use crate::output::{self, line, note};
use crate::{Exit, library, process};

/// How long a throwaway sandbox outlives a `run` that was killed.
const THROWAWAY_IDLE_SECONDS: u64 = 30;

pub fn path(sandbox: &str) -> String {
    format!("/sandboxes/{}", encode(sandbox))
}

fn describe(machine: Machine) -> NewSandbox {
    let policy = (machine.rules != Rules::default()).then(|| {
        let Rules {
            allow,
            deny,
            ports,
            exempt,
        } = machine.rules;
        Policy {
            allow: if allow.is_empty() {
                vec!["*".into()]
            } else {
                allow
            },
            deny,
            ports,
            exempt,
            ..Policy::default()
        }
    });
    NewSandbox {
        template: Some(machine.template),
        cpu_count: machine.cpus,
        ram_mib: machine.ram,
        dormouse: NewSandboxExtras {
            disk_mib: machine.disk,
            idle_seconds: machine.idle.map(|idle| idle.as_secs()),
            secrets: machine.secret,
            memory: machine.memory,
            memory_credentials: machine.memory_credentials,
            tools: machine.tool.into_iter().collect(),
            policy,
            ..NewSandboxExtras::default()
        },
        ..NewSandbox::default()
    }
}

async fn make(client: &Client, new: &NewSandbox) -> anyhow::Result<Sandbox> {
    library::ensure_template(&client.for_user(), new.template.as_deref()).await?;
    let sandbox: Sandbox = client.post("/v2/sandboxes", new).await?.json().await?;
    sandbox
        .dormouse
        .notice
        .iter()
        .for_each(|notice| note(format_args!("note: {notice}")));
    Ok(sandbox)
}

pub async fn create(
    client: &Client,
    name: Option<String>,
    machine: Machine,
    env: Vec<(String, String)>,
) -> anyhow::Result<()> {
    let mut new = describe(machine);
    (new.dormouse.name, new.env_vars) = (name, Some(env.into_iter().collect()));
    line(make(client, &new).await?.id);
    Ok(())
}

pub async fn run(client: &Client, machine: Machine, command: Process) -> Exit {
    let mut new = describe(machine);
    new.dormouse.throwaway = true;
    new.dormouse
        .idle_seconds
        .get_or_insert(THROWAWAY_IDLE_SECONDS);
    let inside = client.inside(make(client, &new).await?)?;
    let status = process::exec(&inside, command).await;
    let _ = client.delete(&path(&inside.id)).await; // Else it goes when it falls idle.
    status
}

#[derive(Serialize)]
struct Row {
    id: String,
    name: Option<String>,
    state: String,
    template: String,
    agent: Option<String>,
    chat: Option<String>,
    end_user: Option<String>,
    vmm_pid: Option<u32>,
    failure: Option<String>,
}

pub async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let row = |Sandbox {
                   id,
                   template,
                   dormouse: ours,
                   ..
               }| Row {
        id,
        name: ours.name,
        state: ours.state,
        template,
        agent: ours.agent,
        chat: ours.chat,
        end_user: ours.end_user,
        vmm_pid: ours.vmm_pid,
        failure: ours.failure,
    };
    let rows: Vec<_> = client
        .get::<Vec<Sandbox>>("/v2/sandboxes")
        .await?
        .into_iter()
        .map(row)
        .collect();
    let cells = |row: &Row| {
        [
            row.id.clone(),
            row.name.clone().unwrap_or_default(),
            row.state.clone(),
            row.template.clone(),
            row.agent.clone().unwrap_or_default(),
        ]
    };
    output::list_with_end_users(
        format,
        &rows,
        ["ID", "NAME", "STATE", "TEMPLATE", "AGENT"],
        cells,
        |row| row.end_user.clone(),
    );
    for (row, failure) in rows
        .iter()
        .filter(|_| !format.json)
        .filter_map(|row| Some((row, row.failure.as_ref()?)))
    {
        note(format_args!(
            "{} failed, and boots again at its next use: {failure}",
            row.name.as_ref().unwrap_or(&row.id)
        ));
    }
    Ok(())
}

pub async fn sleep(client: &Client, sandbox: &str, force: bool, cold: bool) -> anyhow::Result<()> {
    let pause = Pause {
        memory: Some(!cold),
        dormouse: PauseExtras { force },
        ..Pause::default()
    };
    match client
        .post(&format!("{}/pause", path(sandbox)), &pause)
        .await
    {
        Err(error) if !refused_with(&error, StatusCode::CONFLICT) => Err(error),
        _ => Ok(()),
    }
}

pub async fn wake(client: &Client, sandbox: &str) -> anyhow::Result<()> {
    let response = client
        .post(
            &format!("/v2{}/connect", path(sandbox)),
            &serde_json::json!({}),
        )
        .await?;
    if response.status() == StatusCode::CREATED {
        let ours = response.json::<Sandbox>().await?.dormouse;
        ours.notice
            .iter()
            .for_each(|notice| note(format_args!("note: {notice}")));
        ours.boot_ms
            .iter()
            .for_each(|&millis| note(output::came_up(millis, ours.restored)));
    }
    Ok(())
}

/// Like `rm`, it goes on after one that fails.
pub async fn remove(client: &Client, sandboxes: &[String]) -> Exit {
    let mut status = 0;
    for sandbox in sandboxes {
        if let Err(error) = client.delete(&path(sandbox)).await {
            note(format_args!("error: {error:#}"));
            status = 1;
        }
    }
    Ok(status)
}

pub async fn logs(client: &Client, sandbox: &str) -> anyhow::Result<()> {
    let console = client
        .send(client.request(Method::GET, &format!("/api/v1{}/console", path(sandbox))))
        .await?
        .bytes()
        .await?;
    output::raw(output::plain(&String::from_utf8_lossy(&console)).as_bytes());
    Ok(())
}
