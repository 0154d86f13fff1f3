//! What a tool is, who calls it, and what it takes and returns.
//!
//! These types are all that a built-in tool needs. Start at [`Namespace`].

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
pub use dormouse_api::tools::Effect;
use dormouse_base::text::safe_file_name;
use dormouse_base::{CallId, ChatId, EndUserId, MemoryId, SandboxId, UserId, canonical_json};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The namespace of the tools that list and wait for a caller's earlier calls.
pub(crate) const ASYNC: &str = "async";
/// The schema keyword of an option whose values are paths of files, which come with the call.
pub(crate) const FILE_KEYWORD: &str = "x-file";

const MAX_LIST_ITEMS: usize = 50;

/// A group of built-in tools, which an agent calls as `tools NAMESPACE ACTION`.
///
/// To add a tool, describe it in [`Namespace::tools`] and carry it out in [`Namespace::call`]. A
/// new namespace must also be among those that are passed to [`Tools::open`](crate::Tools::open).
/// Help, the parsing of options, permissions, approvals and the audit log all follow from the
/// description.
///
/// ```
/// use dormouse_base::CallId;
/// use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Tool, ToolCaller};
/// use serde_json::json;
///
/// struct Text;
///
/// impl Namespace for Text {
///     fn name(&self) -> &'static str {
///         "text"
///     }
///
///     fn tools(&self, _caller: &ToolCaller) -> Vec<Tool> {
///         let count = Tool::new("count", Effect::Read, "Count the words of a text.")
///             .required("text", "string", "What to count")
///             .optional("lines", "boolean", "Count lines instead");
///         vec![count]
///     }
///
///     async fn call(
///         &self,
///         _caller: &ToolCaller,
///         _id: &CallId,
///         _action: &str,
///         input: &Input,
///     ) -> Result<Output, FailureMessage> {
///         let text = input.text("text");
///         let count = if input.flag("lines") {
///             text.lines().count()
///         } else {
///             text.split_whitespace().count()
///         };
///         Ok(Output::new(count.to_string(), json!({"count": count})))
///     }
/// }
/// ```
pub trait Namespace: Send + Sync {
    /// The first word of the namespace's commands, and its name in rules.
    fn name(&self) -> &'static str;

    /// Describes the namespace's tools. This runs before every call, so it must be quick.
    ///
    /// Return those that the caller cannot use too, marked with [`Tool::only_for`] or
    /// [`Tool::unavailable_if`], so that help can say why.
    fn tools(&self, caller: &ToolCaller) -> Vec<Tool>;

    /// Carries out the call `id` of the tool named `action`.
    ///
    /// By now the call has been permitted and stored, and `input` has passed the tool's schema.
    /// This runs at most once for each call, and goes on even if the caller disconnects.
    fn call(
        &self,
        caller: &ToolCaller,
        id: &CallId,
        action: &str,
        input: &Input,
    ) -> impl Future<Output = Result<Output, FailureMessage>> + Send;
}

/// A [`Namespace`] as a trait object. Every namespace implements this.
///
/// `async_trait` would save this second trait. But the compiler proves anew for each of its methods
/// that all the types below are `Send`, which takes seconds for each namespace.
pub trait DynNamespace: Send + Sync {
    fn name(&self) -> &'static str;

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool>;

    fn call<'a>(
        &'a self,
        caller: &'a ToolCaller,
        id: &'a CallId,
        action: &'a str,
        input: &'a Input,
    ) -> BoxFuture<'a, Result<Output, FailureMessage>>;
}

impl<T: Namespace> DynNamespace for T {
    fn name(&self) -> &'static str {
        Namespace::name(self)
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        Namespace::tools(self, caller)
    }

    fn call<'a>(
        &'a self,
        caller: &'a ToolCaller,
        id: &'a CallId,
        action: &'a str,
        input: &'a Input,
    ) -> BoxFuture<'a, Result<Output, FailureMessage>> {
        Box::pin(Namespace::call(self, caller, id, action, input))
    }
}

/// Who makes a call. A stored format.
///
/// The server works this out from a sandbox's link or from a key. A guest only says which of its
/// own chats is calling.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolCaller {
    pub owner: UserId,
    pub end_user: Option<EndUserId>,
    pub role: Role,
    pub sandbox: Option<SandboxId>,
    pub chat: Option<ChatId>,
    /// The name of the chat's agent.
    pub agent: Option<String>,
    /// The memory that the caller reads and writes, if it has one.
    pub memory: Option<MemoryId>,
}

impl ToolCaller {
    /// The sandbox under which this caller's calls are stored. Its id is empty if there is none.
    pub(crate) fn stored_sandbox(&self) -> SandboxId {
        SandboxId::from(self.sandbox.as_deref().unwrap_or_default())
    }
}

/// The kind of a caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The agent that a person chats with.
    Main,
    /// An agent that another has started for a task.
    Task,
    /// A process in a sandbox that belongs to no chat.
    Sandbox,
    /// An API key or a paired device.
    Owner,
}

impl Role {
    pub fn of_chat(chat: &dormouse_chat::Chat) -> Self {
        match chat.spec.task {
            Some(_) => Self::Task,
            None => Self::Main,
        }
    }

    /// The role's name in rules, in help and in the audit log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::Task => "task",
            Self::Sandbox => "sandbox",
            Self::Owner => "owner",
        }
    }
}

/// The description of one tool. A stored format, for the tools of MCP servers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    /// The tool's name within its namespace.
    pub action: String,
    pub description: String,
    /// The JSON Schema of the tool's arguments.
    pub schema: Value,
    pub effect: Effect,
    /// The one role that may call the tool. See [`Tool::only_for`].
    #[serde(skip)]
    pub only: Option<Role>,
    /// Whether the tool uses the owner's accounts. If so, an end user or a sandbox with no chat
    /// may call it only if a rule says so.
    #[serde(skip)]
    pub uses_owner_accounts: bool,
    /// See [`Tool::using_agents_grants`].
    #[serde(skip)]
    pub uses_agents_grants: bool,
    /// Why this caller cannot use the tool. See [`Tool::unavailable_if`].
    #[serde(skip)]
    pub lacks: Option<&'static str>,
    /// The identity of the connection that offers the tool, unless the tool is built in.
    #[serde(skip)]
    pub connection: Option<String>,
}

impl Tool {
    /// Describes a tool that has no options yet.
    ///
    /// `effect` decides what happens when no rule names the tool: one that reads or writes is
    /// allowed, and any other asks the user first. An overview shows only the first sentence of
    /// `description`.
    pub fn new(action: &str, effect: Effect, description: &str) -> Self {
        let schema = json!({
            "type": "object",
            "properties": {},
            "required": [],
            "additionalProperties": false,
        });
        Self {
            action: action.into(),
            description: description.into(),
            schema,
            effect,
            only: None,
            uses_owner_accounts: false,
            uses_agents_grants: false,
            lacks: None,
            connection: None,
        }
    }

    /// Adds an option that the caller may leave out. `page_size` is written `--page-size`.
    ///
    /// | `kind` | The option takes | Read it with |
    /// |---|---|---|
    /// | `string` | A text | [`Input::maybe`], [`Input::text`] |
    /// | `a\|b\|c` | One of these words | [`Input::maybe`], [`Input::text`] |
    /// | `integer` | A whole number from 0 up | [`Input::number`] |
    /// | `boolean` | Nothing, `true` or `false` | [`Input::flag`] |
    /// | `file` | The path of a file, which is sent with the call | [`Input::files`] |
    /// | Another type of JSON Schema | JSON | [`Input::arguments`] |
    /// | Any of these followed by `[]` | Up to 50 values | [`Input::list`], [`Input::files`] |
    pub fn optional(mut self, name: &str, kind: &str, description: &str) -> Self {
        let mut property = schema_of_kind(kind.trim_end_matches("[]"));
        if kind.ends_with("[]") {
            property = json!({"type": "array", "items": property, "maxItems": MAX_LIST_ITEMS});
        }
        property["description"] = description.into();
        self.schema["properties"][name] = property;
        self
    }

    /// Adds a required option, of one of the kinds that [`Tool::optional`] lists.
    ///
    /// Words that follow no `--option` fill the required options, in the order of these calls.
    pub fn required(mut self, name: &str, kind: &str, description: &str) -> Self {
        if let Some(required) = self.schema["required"].as_array_mut() {
            required.push(name.into());
        }
        self.optional(name, kind, description)
    }

    /// Lets only callers in this role use the tool, whatever the rules say.
    pub fn only_for(mut self, role: Role) -> Self {
        self.only = Some(role);
        self
    }

    /// Marks a tool that acts with more of an agent's grants than its rules for tools, such as its
    /// sites or a task agent's sandbox.
    ///
    /// The tool then asks first in a sandbox that is shared with another agent's chat, since either
    /// chat's processes can pass for the other's.
    pub fn using_agents_grants(mut self) -> Self {
        self.uses_agents_grants = true;
        self
    }

    /// Makes the tool unavailable if `lacks` gives a reason, such as a missing setting. The tool
    /// stays in help, beside that reason.
    pub fn unavailable_if(mut self, lacks: Option<&'static str>) -> Self {
        self.lacks = lacks;
        self
    }
}

fn schema_of_kind(kind: &str) -> Value {
    match kind {
        "file" => json!({"type": "string", FILE_KEYWORD: true}),
        "integer" => json!({"type": "integer", "minimum": 0}),
        _ if kind.contains('|') => {
            let choices: Vec<&str> = kind.split('|').collect();
            json!({"type": "string", "enum": choices})
        }
        _ => json!({"type": kind}),
    }
}

/// The tools of one namespace, whether built in or a connection's.
pub(crate) struct ToolGroup {
    pub namespace: String,
    pub tools: Vec<Tool>,
}

/// A call's arguments and files. A stored format.
///
/// A tool gets them only once they have passed its schema, so no method here can fail.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Input {
    /// An object with a field for each option that was given.
    pub arguments: Value,
    /// The content of each of the caller's files as base64, by its path.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
}

impl Input {
    /// The text of an option, if it was given.
    pub fn maybe(&self, name: &str) -> Option<&str> {
        self.arguments[name].as_str()
    }

    /// The text of an option. It is empty if the option was not given.
    pub fn text(&self, name: &str) -> &str {
        self.maybe(name).unwrap_or_default()
    }

    /// The value of an `integer` option, if it was given.
    pub fn number(&self, name: &str) -> Option<u64> {
        self.arguments[name].as_u64()
    }

    /// Whether a `boolean` option was given as true.
    pub fn flag(&self, name: &str) -> bool {
        self.arguments[name] == true
    }

    /// The texts of an option that may be repeated. A single text counts as a list of one.
    pub fn list(&self, name: &str) -> Vec<&str> {
        match &self.arguments[name] {
            Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
            Value::String(text) => vec![text.as_str()],
            _ => Vec::new(),
        }
    }

    /// The files that a `file` or `file[]` option names, with their content.
    pub fn files(&self, name: &str) -> Vec<File> {
        let paths = self.list(name);
        paths
            .into_iter()
            .filter_map(|path| self.file_at(path))
            .collect()
    }

    fn file_at(&self, path: &str) -> Option<File> {
        let encoded = self.files.get(path)?;
        let content = BASE64_STANDARD.decode(encoded).ok()?;
        Some(File::new(path, content))
    }
}

/// A file that a tool takes or returns.
#[derive(Debug, Clone)]
pub struct File {
    /// The file's name, with no folder in it.
    pub name: String,
    pub content: Vec<u8>,
}

impl File {
    /// Names a file by the last part of `path`, which may come from anyone.
    pub fn new(path: &str, content: Vec<u8>) -> Self {
        let mut name = safe_file_name(path);
        // To the command that gets the file, `-` would mean stdin.
        if name.trim_matches(['.', ' ', '-']).is_empty() {
            name = "file".to_owned();
        }
        Self { name, content }
    }
}

/// What a call returns. A stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Output {
    /// What `--json` prints and the API returns. Its keys are sorted on the way out.
    pub value: Value,
    /// What the `tools` command prints without `--json`.
    pub text: String,
    /// Files that the `tools` command saves in the caller's sandbox.
    #[serde(skip)]
    pub files: Vec<File>,
}

impl Output {
    /// An output with a text for an agent to read, and a value for a program.
    pub fn new(text: impl Into<String>, value: Value) -> Self {
        Self {
            value,
            text: text.into(),
            files: Vec::new(),
        }
    }

    /// An output whose text is `value` as indented JSON.
    pub fn json(mut value: Value) -> Self {
        value.sort_all_objects();
        Self::new(format!("{value:#}"), value)
    }

    /// An output whose text has a line of JSON for each item, or is `if_empty` if there are none.
    pub fn list(items: Vec<Value>, if_empty: &str) -> Self {
        if items.is_empty() {
            return Self::new(if_empty, Value::Array(items));
        }
        let lines: Vec<String> = items.iter().map(canonical_json).collect();
        Self::new(lines.join("\n"), Value::Array(items))
    }

    /// Roughly how many bytes of RAM the output takes.
    pub(crate) fn size(&self) -> usize {
        let file_bytes: usize = self.files.iter().map(|file| file.content.len()).sum();
        self.text.len() + self.value.to_string().len() + file_bytes
    }
}

/// What the caller of a tool, who is a model or a person, is told of why a call has no output.
///
/// This is a text and not a typed error, since it is only ever stored and shown. `?` turns any
/// error or text into [`FailureMessage::Failed`].
#[derive(Debug)]
pub enum FailureMessage {
    /// The call was not carried out.
    Failed(String),
    /// The call may have been carried out, so the caller is told to check before repeating it.
    OutcomeUnknown(String),
}

impl<E: std::fmt::Display> From<E> for FailureMessage {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}
