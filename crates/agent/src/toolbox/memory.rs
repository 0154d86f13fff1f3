//! The namespaces that act on the caller's memory: `memory` for its notes, and `observations` for
//! the raw events of earlier chats.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_memory::{Author, Memory, MemoryKey};
use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Role, Tool, ToolCaller};
use serde_json::{Value, json};

use super::{Toolbox, unknown_action};

const DEFAULT_LIMIT: u64 = 20;
const MAX_LIMIT: u64 = 200;

pub struct Notes(pub Arc<Toolbox>);

impl Namespace for Notes {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let list = Tool::new("list", Effect::Read, "List a folder of the memory.").optional(
            "path",
            "string",
            "The default is its root",
        );
        let read = Tool::new(
            "read",
            Effect::Read,
            "Read a note, with the notes that link to it.",
        )
        .required("path", "string", "Its path, its id or an alias");
        let search = Tool::new("search", Effect::Read, "Search the notes, best first.")
            .required("query", "string", "Words, and phrases in quotes")
            .optional("limit", "integer", "20 unless you say");
        let write = Tool::new(
            "write",
            Effect::Write,
            "Make or replace a note, and commit it. /memory has it from your next turn.",
        )
        .required("path", "string", "Such as knowledge/facts/allergies.md")
        .required(
            "text",
            "string",
            "All of it, with frontmatter that has `id`, `type` and `aliases`",
        );
        needing_memory(caller, [list, read, search, write])
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let memory = memory_of(&self.0, caller).await?;
        match action {
            "list" => list(&memory, input).await,
            "read" => read(&memory, input).await,
            "search" => search(&memory, input).await,
            "write" => write(&memory, caller, input).await,
            _ => Err(unknown_action(action)),
        }
    }
}

async fn list(memory: &Memory, input: &Input) -> Result<Output, FailureMessage> {
    let mut names = Vec::new();
    for entry in memory.folder(path_in_memory(input)).await? {
        let suffix = if entry.is_folder { "/" } else { "" };
        names.push(entry.name + suffix);
    }
    Ok(Output::new(names.join("\n"), json!(names)))
}

async fn read(memory: &Memory, input: &Input) -> Result<Output, FailureMessage> {
    let name = path_in_memory(input);
    let is_path = memory.file(name).await.is_ok();
    let path = if is_path {
        name.to_owned()
    } else {
        memory.locate(name).await?
    };
    let page = memory.page(&path).await?;
    let backlinks: Vec<String> = page.backlinks.into_iter().map(|(from, _)| from).collect();

    let value = json!({"backlinks": backlinks, "path": path, "text": page.text});
    let mut text = page.text;
    if !backlinks.is_empty() {
        text += &format!("\n[Linked from {}]", backlinks.join(", "));
    }
    Ok(Output::new(text, value))
}

async fn search(memory: &Memory, input: &Input) -> Result<Output, FailureMessage> {
    let hits = memory.search(input.text("query"), limit(input)).await?;
    let described = hits
        .iter()
        .map(|hit| json!({"id": hit.id, "path": hit.path, "snippet": hit.snippet}))
        .collect();
    Ok(Output::list(described, "No note matches."))
}

async fn write(
    memory: &Memory,
    caller: &ToolCaller,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let author = match caller.agent.as_deref().or(caller.sandbox.as_deref()) {
        Some(name) => Author::Agent(name),
        None => Author::Person("owner"),
    };
    let path = path_in_memory(input);
    let text = input.text("text");
    let base = memory.head();
    memory.edit(author, path, Some(text), Some(&base)).await?;
    Ok(Output::new("Saved.", json!({"path": path})))
}

pub struct Observations(pub Arc<Toolbox>);

impl Namespace for Observations {
    fn name(&self) -> &'static str {
        "observations"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let search = Tool::new(
            "search",
            Effect::Read,
            "Search the raw events of earlier chats, the newest first.",
        )
        .required("query", "string", "Words that must all be there")
        .optional("limit", "integer", "20 unless you say");
        needing_memory(caller, [search])
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let memory = memory_of(&self.0, caller).await?;
        match action {
            "search" => search_observations(&memory, input).await,
            _ => Err(unknown_action(action)),
        }
    }
}

async fn search_observations(memory: &Memory, input: &Input) -> Result<Output, FailureMessage> {
    let query = input.text("query");
    let limit = limit(input) as usize;
    let mut events = Vec::new();
    for line in memory.search_observations(query, limit).await? {
        // A line that is not JSON is shown as a string.
        let parsed = serde_json::from_str::<Value>(&line);
        events.push(parsed.unwrap_or(Value::String(line)));
    }
    Ok(Output::list(events, "No event matches."))
}

/// Marks the tools as unavailable, unless the caller has a memory.
fn needing_memory(caller: &ToolCaller, tools: impl IntoIterator<Item = Tool>) -> Vec<Tool> {
    let lacks = match caller.memory {
        Some(_) => None,
        None => Some("you have not been given a memory"),
    };
    tools
        .into_iter()
        .map(|tool| tool.unavailable_if(lacks))
        .collect()
}

/// The memory that a sandbox was given, or that of a key's user, which is made if it is missing.
async fn memory_of(toolbox: &Toolbox, caller: &ToolCaller) -> Result<Arc<Memory>, FailureMessage> {
    let memories = &toolbox.context.memory.memories;
    if caller.role != Role::Owner {
        let given = caller.memory.as_ref().and_then(|id| memories.by_id(id));
        return given.ok_or_else(|| "your memory has been erased".into());
    }

    let owner = toolbox.context.store.user(&caller.owner).await?;
    let key = MemoryKey {
        owner: caller.owner.clone(),
        owner_name: owner.name,
        end_user: caller.end_user.clone(),
    };
    Ok(memories.get(&key).await?)
}

/// The `path` argument, relative to the memory's root. Agents also write it as the clone has it.
fn path_in_memory(input: &Input) -> &str {
    let path = input.text("path");
    match path.strip_prefix("/memory") {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_matches('/'),
        _ => path.trim_matches('/'),
    }
}

/// The most results that a search returns.
fn limit(input: &Input) -> u32 {
    let wanted = input.number("limit").unwrap_or(DEFAULT_LIMIT);
    u32::try_from(wanted.min(MAX_LIMIT)).unwrap_or_default()
}
