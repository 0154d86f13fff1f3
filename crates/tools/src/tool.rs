//! What a tool is, who calls it, and what it takes and gives.

use std::collections::BTreeMap;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
pub use dormouse_api::tools::Effect;
use dormouse_base::{CallId, ChatId, EndUserId, MemoryId, SandboxId, UserId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The namespace of the tools that list and wait for a caller's earlier calls.
pub(crate) const ASYNC: &str = "async";
/// In a property's schema: its values are paths of the caller's files, which come with the call.
pub(crate) const IS_FILE: &str = "x-file";

/// The server works it out from a link or a key. A guest only says which of its own chats calls. A stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    pub owner: UserId,
    pub end_user: Option<EndUserId>,
    pub role: Role,
    pub sandbox: Option<SandboxId>,
    pub chat: Option<ChatId>,
    pub agent: Option<String>,
    /// The id of the memory that it has.
    pub memory: Option<MemoryId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Main,
    Task,
    /// One that is no chat's.
    Sandbox,
    /// A key or a device.
    Owner,
}

impl Role {
    pub fn of_chat(chat: &dormouse_chat::Chat) -> Self {
        match chat.spec.task {
            Some(_) => Self::Task,
            None => Self::Main,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::Task => "task",
            Self::Sandbox => "sandbox",
            Self::Owner => "owner",
        }
    }
}

/// A stored format, for those of MCP servers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub action: String,
    pub description: String,
    /// The JSON Schema of its arguments.
    pub schema: Value,
    pub effect: Effect,
    /// The one role that it is for.
    #[serde(skip)]
    pub only: Option<Role>,
    /// Whether it uses the owner's accounts, so that an end user or a sandbox with no chat has it only by a rule.
    #[serde(skip)]
    pub personal: bool,
    /// Whether it acts with more of the agent's grants than its rules for tools: its sites, or a task agent's sandbox.
    #[serde(skip)]
    pub uses_agents_grants: bool,
    /// What this caller lacks for it.
    #[serde(skip)]
    pub lacks: Option<&'static str>,
    /// The identity of the connection that offers it, unless it is built in.
    #[serde(skip)]
    pub connection: Option<String>,
}

impl Tool {
    pub fn new(action: &str, effect: Effect, description: &str) -> Self {
        let schema = json!({"type": "object", "properties": {}, "required": [], "additionalProperties": false});
        Self {
            action: action.into(),
            description: description.into(),
            schema,
            effect,
            only: None,
            personal: false,
            uses_agents_grants: false,
            lacks: None,
            connection: None,
        }
    }

    /// `kind` is a type of JSON Schema's, `file`, words with `|` between them, or one of those and `[]`.
    pub fn may(mut self, name: &str, kind: &str, description: &str) -> Self {
        let one = match kind.trim_end_matches("[]") {
            "file" => json!({"type": "string", IS_FILE: true}),
            "integer" => json!({"type": "integer", "minimum": 0}),
            words if words.contains('|') => {
                json!({"type": "string", "enum": words.split('|').collect::<Vec<_>>()})
            }
            kind => json!({"type": kind}),
        };
        let property = &mut self.schema["properties"][name];
        *property = if kind.ends_with("[]") {
            json!({"type": "array", "items": one, "maxItems": 50})
        } else {
            one
        };
        property["description"] = description.into();
        self
    }

    pub fn needs(mut self, name: &str, kind: &str, description: &str) -> Self {
        self.schema["required"]
            .as_array_mut()
            .into_iter()
            .for_each(|required| required.push(name.into()));
        self.may(name, kind, description)
    }

    pub fn only_for(self, role: Role) -> Self {
        Self {
            only: Some(role),
            ..self
        }
    }

    pub fn using_agents_grants(self) -> Self {
        Self {
            uses_agents_grants: true,
            ..self
        }
    }

    pub fn lacking(self, lacks: Option<&'static str>) -> Self {
        Self { lacks, ..self }
    }
}

/// Arguments that have passed the tool's schema. A stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Input {
    pub arguments: Value,
    /// By path, as base64.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
}

impl Input {
    pub fn maybe(&self, name: &str) -> Option<&str> {
        self.arguments[name].as_str()
    }

    pub fn text(&self, name: &str) -> &str {
        self.maybe(name).unwrap_or_default()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.arguments[name].as_u64()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.arguments[name] == true
    }

    pub fn list(&self, name: &str) -> Vec<&str> {
        let given = &self.arguments[name];
        given
            .as_array()
            .map_or(std::slice::from_ref(given), Vec::as_slice)
            .iter()
            .filter_map(Value::as_str)
            .collect()
    }

    pub fn files(&self, name: &str) -> Vec<File> {
        let read = |path: &str| {
            Some(File::new(
                path,
                BASE64_STANDARD.decode(self.files.get(path)?).ok()?,
            ))
        };
        self.list(name).into_iter().filter_map(read).collect()
    }
}

#[derive(Debug, Clone)]
pub struct File {
    /// One part of a path.
    pub name: String,
    pub content: Vec<u8>,
}

impl File {
    pub fn new(name: &str, content: Vec<u8>) -> Self {
        let name = name
            .rsplit(['/', '\\'])
            .next()
            .unwrap_or_default()
            .replace(char::is_control, "");
        Self {
            name: if name.trim_matches(['.', ' ', '-']).is_empty() {
                "file".into()
            } else {
                crate::clip(name.trim(), 200)
            },
            content,
        }
    }
}

/// A stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Output {
    /// What `--json` prints.
    pub value: Value,
    pub text: String,
    #[serde(skip)]
    pub files: Vec<File>,
}

impl Output {
    pub fn new(text: impl Into<String>, value: Value) -> Self {
        Self {
            value,
            text: text.into(),
            files: Vec::new(),
        }
    }

    pub fn json(value: Value) -> Self {
        Self::new(format!("{value:#}"), value)
    }

    /// A line for each, or `none`.
    pub fn list(items: Vec<Value>, none: &str) -> Self {
        let lines: Vec<_> = items.iter().map(Value::to_string).collect();
        Self::new(
            if lines.is_empty() {
                none.into()
            } else {
                lines.join("\n")
            },
            items.into(),
        )
    }

    pub(crate) fn size(&self) -> usize {
        self.text.len()
            + self.value.to_string().len()
            + self
                .files
                .iter()
                .map(|file| file.content.len())
                .sum::<usize>()
    }
}

#[derive(Debug)]
pub enum Failure {
    Failed(String),
    /// It may have been carried out.
    Unknown(String),
}

impl<E: std::fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Tools that are built in.
#[async_trait]
pub trait Namespace: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether a connection may have its name, and then takes its place. Users may have had one before this existed.
    fn gives_way(&self) -> bool {
        false
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool>;

    /// The caller may make this call. `id` is the call's.
    async fn call(
        &self,
        caller: &Caller,
        id: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure>;
}
