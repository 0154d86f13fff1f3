//! Lists the MCP server's tools with their parameters, and checks a call's arguments against them.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde::Deserialize;
use serde_json::json;

pub struct ToolSpec {
    pub name: &'static str,
    pub action: Action,
    description: &'static str,
    parameters: &'static [Parameter],
}

/// What a tool does.
#[derive(Clone, Copy)]
pub enum Action {
    CreateSandbox,
    ListSandboxes,
    /// The tool works on the sandbox that its `sandbox` argument names.
    On(SandboxAction),
}

#[derive(Clone, Copy)]
pub enum SandboxAction {
    Delete,
    RunCommand,
    ReadFile,
    WriteFile,
    PreviewPort,
    Upload,
    Download,
}

struct Parameter {
    name: &'static str,
    json_type: &'static str,
    description: &'static str,
    is_required: bool,
}

const fn required(
    name: &'static str,
    json_type: &'static str,
    description: &'static str,
) -> Parameter {
    Parameter {
        name,
        json_type,
        description,
        is_required: true,
    }
}

const fn optional(
    name: &'static str,
    json_type: &'static str,
    description: &'static str,
) -> Parameter {
    Parameter {
        is_required: false,
        ..required(name, json_type, description)
    }
}

const SANDBOX: Parameter = required("sandbox", "string", "Its id or name.");
const PATH: Parameter = required(
    "path",
    "string",
    "In the sandbox. A relative one starts at the user's home.",
);
const LOCAL_PATH: Parameter = required(
    "local_path",
    "string",
    "Relative to the shared local folder.",
);

pub static TOOLS: [ToolSpec; 9] = [
    ToolSpec {
        name: "create_sandbox",
        action: Action::CreateSandbox,
        description: "Makes a Linux sandbox with access to the internet, and gives its id.",
        parameters: &[
            optional("name", "string", "Letters, digits, `-`, `_` and `.`."),
            optional(
                "template",
                "string",
                "The default is `base`: Debian with Python, pip, git, curl and sudo.",
            ),
        ],
    },
    ToolSpec {
        name: "list_sandboxes",
        action: Action::ListSandboxes,
        description: "Lists the sandboxes that these tools can use.",
        parameters: &[],
    },
    ToolSpec {
        name: "delete_sandbox",
        action: Action::On(SandboxAction::Delete),
        description: "Deletes a sandbox with all its files.",
        parameters: &[SANDBOX],
    },
    ToolSpec {
        name: "run_command",
        action: Action::On(SandboxAction::RunCommand),
        description: "Runs a shell command, and gives its exit code and output. Of long output it \
            keeps the start and the end.",
        parameters: &[
            SANDBOX,
            required("command", "string", "For bash."),
            optional("cwd", "string", "The folder to run it in."),
            optional(
                "timeout_seconds",
                "integer",
                "It is killed after this long. The default is 120.",
            ),
            optional(
                "background",
                "boolean",
                "Leave it running, as for a server, and give its pid at once.",
            ),
        ],
    },
    ToolSpec {
        name: "read_file",
        action: Action::On(SandboxAction::ReadFile),
        description: "Reads a file of up to 1 MiB: text as it is, a PNG or JPEG as a picture, and \
            anything else as base64.",
        parameters: &[SANDBOX, PATH],
    },
    ToolSpec {
        name: "write_file",
        action: Action::On(SandboxAction::WriteFile),
        description: "Writes a file, and makes its folders.",
        parameters: &[
            SANDBOX,
            PATH,
            required("content", "string", "All of it."),
            optional("base64", "boolean", "Whether the content is base64."),
        ],
    },
    ToolSpec {
        name: "preview_port",
        action: Action::On(SandboxAction::PreviewPort),
        description: "Gives a link at which the user can open a web server that runs in a sandbox.",
        parameters: &[
            SANDBOX,
            required("port", "integer", "The port that it listens on."),
        ],
    },
    ToolSpec {
        name: "upload",
        action: Action::On(SandboxAction::Upload),
        description: "Copies a local file or folder of any size into a sandbox.",
        parameters: &[SANDBOX, LOCAL_PATH, PATH],
    },
    ToolSpec {
        name: "download",
        action: Action::On(SandboxAction::Download),
        description: "Copies a file or folder of any size out of a sandbox.",
        parameters: &[SANDBOX, PATH, LOCAL_PATH],
    },
];

/// The arguments of a call to any tool. Those that the tool does not take have their defaults.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    pub name: Option<String>,
    pub template: Option<String>,
    pub sandbox: String,
    pub command: String,
    pub cwd: Option<String>,
    pub timeout_seconds: Option<u64>,
    pub background: bool,
    pub path: String,
    pub local_path: PathBuf,
    pub content: String,
    pub base64: bool,
    pub port: u16,
}

impl ToolSpec {
    pub fn uses_local_files(&self) -> bool {
        self.takes(LOCAL_PATH.name)
    }

    fn takes(&self, name: &str) -> bool {
        let mut parameters = self.parameters.iter();
        parameters.any(|parameter| parameter.name == name)
    }

    /// The tool as MCP lists it, with the JSON schema of its arguments.
    pub fn describe(&self) -> Tool {
        let mut properties = JsonObject::new();
        let mut required_names = Vec::new();
        for parameter in self.parameters {
            let schema = json!({"type": parameter.json_type, "description": parameter.description});
            properties.insert(parameter.name.to_owned(), schema);
            if parameter.is_required {
                required_names.push(parameter.name);
            }
        }

        let mut schema = JsonObject::new();
        schema.insert("type".into(), json!("object"));
        schema.insert("properties".into(), json!(properties));
        schema.insert("required".into(), json!(required_names));
        schema.insert("additionalProperties".into(), json!(false));

        let is_read_only = matches!(
            self.action,
            Action::ListSandboxes | Action::On(SandboxAction::ReadFile)
        );
        let hints = ToolAnnotations::new().read_only(is_read_only);
        Tool::new(self.name, self.description, schema).with_annotations(hints)
    }

    /// Checks a call's arguments against this tool's parameters. A null counts as left out.
    pub fn parse_arguments(&self, mut given: JsonObject) -> anyhow::Result<Arguments> {
        given.retain(|_, value| !value.is_null());
        let tool = self.name;
        for name in given.keys() {
            ensure!(self.takes(name), "`{tool}` takes no `{name}`");
        }
        for parameter in self.parameters {
            let name = parameter.name;
            let is_missing = parameter.is_required && !given.contains_key(name);
            ensure!(!is_missing, "`{tool}` needs `{name}`");
        }
        serde_json::from_value(given.into()).context("an argument has the wrong type")
    }
}
