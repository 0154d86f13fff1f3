//! The `memory` and `observations` namespaces.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_memory::{Author, Memory, Whose};
use dormouse_tools::{Caller, Effect, Failure, Input, Namespace, Output, Role, Tool};
use serde_json::json;

use super::Toolbox;

pub struct Notes(pub Arc<Toolbox>);
pub struct Observations(pub Arc<Toolbox>);

fn lacks(caller: &Caller) -> Option<&'static str> {
    caller
        .memory
        .is_none()
        .then_some("you have not been given a memory")
}

fn limit(input: &Input) -> u32 {
    u32::try_from(input.number("limit").unwrap_or(20).min(200)).unwrap_or_default()
}

impl Toolbox {
    async fn memory(&self, caller: &Caller) -> Result<Arc<Memory>, Failure> {
        if caller.role != Role::Owner {
            return Ok(self
                .context
                .memory
                .memories
                .by_id(caller.memory.as_deref().unwrap_or_default())
                .ok_or("your memory has been erased")?);
        }
        let owner_name = self.context.store.user(&caller.owner).await?.name;
        Ok(self
            .context
            .memory
            .memories
            .get(&Whose {
                owner: caller.owner.to_string(),
                owner_name,
                end_user: caller.end_user.clone().map(String::from),
            })
            .await?)
    }
}

#[async_trait]
impl Namespace for Notes {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let tools = [
            Tool::new("list", Effect::Read, "List a folder of the memory.").may(
                "path",
                "string",
                "The default is its root",
            ),
            Tool::new(
                "read",
                Effect::Read,
                "Read a note, with the notes that link to it.",
            )
            .needs("path", "string", "Its path, its id or an alias"),
            Tool::new("search", Effect::Read, "Search the notes, best first.")
                .needs("query", "string", "Words, and phrases in quotes")
                .may("limit", "integer", "20 unless you say"),
            Tool::new(
                "write",
                Effect::Write,
                "Make or replace a note, and commit it. /memory has it from your next turn.",
            )
            .needs("path", "string", "Such as knowledge/facts/allergies.md")
            .needs(
                "text",
                "string",
                "All of it, with frontmatter that has `id`, `type` and `aliases`",
            ),
        ];
        tools.map(|tool| tool.lacking(lacks(caller))).into()
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &str,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let (memory, path) = (self.0.memory(caller).await?, input.text("path"));
        let path = path
            .strip_prefix("/memory")
            .unwrap_or(path)
            .trim_matches('/');
        Ok(match action {
            "list" => {
                let names: Vec<_> = memory
                    .folder(path)
                    .await?
                    .into_iter()
                    .map(|entry| entry.name + if entry.is_folder { "/" } else { "" })
                    .collect();
                Output::new(names.join("\n"), json!(names))
            }
            "search" => {
                let hits = memory.search(input.text("query"), limit(input)).await?;
                Output::list(
                    hits.into_iter()
                        .map(|hit| json!({"id": hit.id, "path": hit.path, "snippet": hit.snippet}))
                        .collect(),
                    "No note matches.",
                )
            }
            "read" => {
                let path = if memory.file(path).await.is_ok() {
                    path.into()
                } else {
                    memory.locate(path).await?
                };
                let page = memory.page(&path).await?;
                let from: Vec<_> = page.backlinks.into_iter().map(|(path, _)| path).collect();
                let linked = if from.is_empty() {
                    String::new()
                } else {
                    format!("\n[Linked from {}]", from.join(", "))
                };
                Output::new(
                    format!("{}{linked}", page.text),
                    json!({"path": path, "text": page.text, "backlinks": from}),
                )
            }
            _ => {
                let name = caller.agent.as_deref().or(caller.sandbox.as_deref());
                let by = name.map_or(Author::Person("owner"), Author::Agent);
                memory
                    .edit(by, path, Some(input.text("text")), Some(&memory.head()))
                    .await?;
                Output::new("Saved.", json!({"path": path}))
            }
        })
    }
}

#[async_trait]
impl Namespace for Observations {
    fn name(&self) -> &'static str {
        "observations"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let search = Tool::new(
            "search",
            Effect::Read,
            "Search the raw events of earlier chats, the newest first.",
        );
        vec![
            search
                .needs("query", "string", "Words that must all be there")
                .may("limit", "integer", "20 unless you say")
                .lacking(lacks(caller)),
        ]
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &str,
        _: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let lines = self
            .0
            .memory(caller)
            .await?
            .search_observations(input.text("query"), limit(input) as usize)
            .await?;
        Ok(Output::list(
            lines
                .into_iter()
                .map(|line| serde_json::from_str(&line).unwrap_or_else(|_| line.into()))
                .collect(),
            "No event matches.",
        ))
    }
}
