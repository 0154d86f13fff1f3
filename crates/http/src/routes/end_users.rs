//! A builder's end users: who they are, and exporting or erasing all that is held on one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, Write};

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dormouse_api::memory::EndUser;
use dormouse_base::UserId;
use dormouse_chat::Chat;
use dormouse_store::Whose;
use serde_json::json;
use tokio_util::io::ReaderStream;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Acting, Caller, check_end_user};
use crate::error::{Error, Result};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_end_users))
        .routes(routes!(export_end_user))
        .routes(routes!(erase_end_user))
}

async fn everyone(app: &App, owner: &UserId) -> Result<BTreeMap<String, EndUser>> {
    let mut all = BTreeMap::new();
    let mut count = |id: Option<&str>, change: &dyn Fn(&mut EndUser)| {
        id.into_iter().for_each(|id| {
            change(all.entry(id.to_owned()).or_insert_with(|| EndUser {
                id: id.into(),
                ..EndUser::default()
            }))
        });
    };
    for memory in app
        .memories
        .all()
        .iter()
        .filter(|memory| memory.owner == *owner)
    {
        count(memory.end_user.as_deref(), &|one| {
            one.memory = Some(memory.id.clone())
        });
    }
    app.sandboxes
        .list(owner)
        .iter()
        .for_each(|sandbox| count(sandbox.spec.end_user(), &|one| one.sandboxes += 1));
    app.agent
        .chats
        .list(owner)
        .await?
        .iter()
        .for_each(|chat| count(chat.spec.end_user.as_deref(), &|one| one.chats += 1));
    app.store
        .end_users_with_privates(owner)
        .await?
        .iter()
        .for_each(|id| count(Some(id), &|_| {}));
    Ok(all)
}

async fn chats_of(app: &App, owner: &UserId, id: &str) -> Result<Vec<Chat>> {
    Ok(app
        .agent
        .chats
        .list(owner)
        .await?
        .into_iter()
        .filter(|chat| chat.spec.end_user.as_deref() == Some(id))
        .collect())
}

/// Those who have a memory, a sandbox, a chat, a vault or a browser profile here.
#[utoipa::path(get, path = "/api/v1/end-users", responses((status = 200, body = [EndUser])))]
async fn list_end_users(
    Caller(user): Caller,
    State(app): State<App>,
) -> Result<Json<Vec<EndUser>>> {
    Ok(Json(
        everyone(&app, &user.id).await?.into_values().collect(),
    ))
}

struct Export(tar::Builder<File>);

impl Export {
    fn add(&mut self, name: &str, size: u64, content: impl Read) -> std::io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(dormouse_base::now().unsigned_abs() / 1000);
        tokio::task::block_in_place(|| self.0.append_data(&mut header, name, content))
    }

    fn add_file(&mut self, name: &str, mut file: File) -> std::io::Result<()> {
        file.rewind()
            .and_then(|()| self.add(name, file.metadata()?.len(), file))
    }
}

async fn export(app: &App, owner: &UserId, about: EndUser) -> anyhow::Result<File> {
    let scratch = || tempfile::tempfile_in(&app.home.root);
    let mut export = Export(tar::Builder::new(scratch()?));
    let mut sandboxes = app.sandboxes.list(owner);
    sandboxes.retain(|sandbox| sandbox.spec.end_user() == Some(&about.id));
    let sandboxes: Vec<_> = sandboxes
        .iter()
        .map(|sandbox| super::sandboxes::describe(sandbox))
        .collect();
    let summary = serde_json::to_vec_pretty(&json!({"id": about.id, "sandboxes": sandboxes}))?;
    export.add("end-user.json", summary.len() as u64, &summary[..])?;
    let filter = dormouse_store::CallFilter {
        end_user: Some(&about.id),
        ..Default::default()
    };
    let calls: Vec<_> = app
        .tools
        .calls(owner, filter, u32::MAX)
        .await?
        .into_iter()
        .map(super::tools::describe)
        .collect();
    if !calls.is_empty() {
        let calls = serde_json::to_vec_pretty(&calls)?;
        export.add("calls.json", calls.len() as u64, &calls[..])?;
    }
    let (whose, browsers) = (
        Whose {
            owner: owner.into(),
            end_user: Some(about.id.clone()),
        },
        &app.browsers,
    );
    if app
        .store
        .end_users_with_privates(owner)
        .await?
        .contains(&about.id)
    {
        let held = serde_json::to_vec_pretty(&json!({
            "vault": browsers.vault.list(&whose, None, None).await?,
            "profiles": browsers.profiles(&whose).await?,
            "grants": browsers.grants(&whose).await?,
            "guidance": browsers.guidance.export(&whose).await?,
        }))?;
        export.add("browser.json", held.len() as u64, &held[..])?;
    }
    if let Some(memory) = about.memory.and_then(|id| app.memories.by_id(&id)) {
        export.add_file("memory.bundle", memory.bundle(&memory.head()).await?)?;
        memory
            .export_observations(|name, batch| {
                export.add_file(&format!("observations/{name}"), batch)
            })
            .await?;
        memory
            .export_unsaved(|name, file| export.add_file(&format!("unsaved/{name}"), file))
            .await?;
    }
    for chat in chats_of(app, owner, &about.id)
        .await
        .map_err(|error| anyhow::Error::msg(error.message))?
    {
        let (mut events, mut after) = (std::io::BufWriter::new(scratch()?), 0);
        while let page = app.agent.log.read(&chat.id, after).await?
            && let Some(last) = page.last()
        {
            after = last.seq;
            page.iter().try_for_each(|entry| {
                writeln!(
                    events,
                    "{}",
                    json!({"seq": entry.seq, "time": entry.time, "event": entry.body})
                )
            })?;
        }
        export.add_file(
            &format!("chats/{}/events.jsonl", chat.id),
            events.into_inner()?,
        )?;
        for file in std::fs::read_dir(app.home.root.join("files").join(&chat.id))
            .into_iter()
            .flatten()
            .flatten()
        {
            export.add_file(
                &format!("chats/{}/files/{}", chat.id, file.file_name().display()),
                File::open(file.path())?,
            )?;
        }
    }
    let mut file = export.0.into_inner()?;
    Ok(file.rewind().map(|()| file)?)
}

/// A tar of their memory as a git bundle, their observations, their chats with those chats' files, their calls of tools, and lists of their sandboxes, vault items and browser profiles.
#[utoipa::path(get, path = "/api/v1/end-users/{id}/export", params(("id" = String, Path)),
    responses((status = 200, content_type = "application/x-tar", description = "The archive")))]
async fn export_end_user(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<impl IntoResponse> {
    app.memories
        .find(
            &Acting {
                user: user.clone(),
                end_user: Some(id.clone()),
            }
            .whose(),
        )
        .await?;
    let about = everyone(&app, &user.id)
        .await?
        .remove(&id)
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "you have no such end user"))?;
    let file = export(&app, &user.id, about)
        .await
        .map_err(dormouse_memory::Error::Other)?;
    Ok((
        [(CONTENT_TYPE, "application/x-tar")],
        Body::from_stream(ReaderStream::with_capacity(
            tokio::fs::File::from_std(file),
            1 << 18,
        )),
    ))
}

/// Deletes their sandboxes, snapshots, chats, calls of tools, vault, browser profiles and memory, with its mirror and observations. It may be repeated, and
/// should be if it fails.
#[utoipa::path(delete, path = "/api/v1/end-users/{id}", params(("id" = String, Path)), responses((status = 204, description = "Nothing is held on them")))]
async fn erase_end_user(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    check_end_user(&id)?;
    for sandbox in app
        .sandboxes
        .list(&user.id)
        .iter()
        .filter(|sandbox| sandbox.spec.end_user() == Some(&id))
    {
        sandbox.discard().await?;
    }
    for chat in chats_of(&app, &user.id, &id).await? {
        dormouse_agent::chats::delete(&app.agent, &chat).await?;
    }
    for snapshot in app
        .sandboxes
        .snapshots(&user.id)
        .await?
        .iter()
        .filter(|one| one.spec.spec.end_user() == Some(&id))
    {
        app.sandboxes.delete_snapshot(snapshot).await?;
    }
    let whose = Whose {
        owner: user.id.to_string(),
        end_user: Some(id.clone()),
    };
    app.browsers.erase(&whose).await?;
    app.store.erase_idempotency_records(&whose).await?;
    app.tools.erase_end_user(&user.id, &id).await?;
    app.memories
        .erase(
            &Acting {
                user,
                end_user: Some(id),
            }
            .whose(),
        )
        .await?;
    Ok(app.store.flush().await.map(|()| StatusCode::NO_CONTENT)?)
}
