//! The `tools` command, which runs on the host and not in the guest: words in, and what it prints
//! out. A call through the API joins it at [`Tools::execute`].

mod options;
mod response;

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::units::timestamp;
use dormouse_base::{CallId, clip};
use dormouse_store::CallFilter;
use serde_json::{Value, json};

use self::options::{Options, STDIN};
pub use self::response::{CommandOutput, CommandResponse, Format};
use crate::calls::Call;
use crate::error::Error;
use crate::permission::ToolWithPermission;
use crate::tool::{ASYNC, Input, Output, ToolCaller};
use crate::{Tools, help, schema};

/// How long a new call is waited for, unless the caller says otherwise.
const DEFAULT_WAIT_SECONDS: u64 = 60;
/// How long `tools async wait` waits, unless the caller says otherwise.
const DEFAULT_ASYNC_WAIT_SECONDS: u64 = 100;
const MAX_WAIT_SECONDS: u64 = 3600;
const MAX_WORDS: usize = 1000;
const MAX_LISTED_CALLS: u32 = 50;

/// A request to call a tool.
pub struct Request {
    /// An idempotency key. A request that repeats one makes no new call, and follows the first.
    pub key: Option<String>,
    pub input: Input,
    /// How many seconds to wait for the call's end before answering with its handle.
    pub wait: Option<u64>,
}

/// The words of `tools [--json] [help] [NAMESPACE [ACTION]] [OPTION]...`.
struct CommandLine<'a> {
    starts_with_json: bool,
    wants_help: bool,
    namespace: Option<&'a str>,
    action: Option<&'a str>,
    /// The words after the tool's name.
    rest: &'a [String],
}

impl<'a> CommandLine<'a> {
    fn parse(mut words: &'a [String]) -> Self {
        let is_name = |word: &str| !word.starts_with('-');

        let starts_with_json = take_word(&mut words, |word| word == "--json").is_some();
        let wants_help = take_word(&mut words, |word| word == "help").is_some();
        let (namespace, action) = match take_word(&mut words, is_name) {
            Some(first) => match first.split_once(['.', ' ', '/']) {
                Some((namespace, action)) => (Some(namespace), Some(action)),
                None => (Some(first), take_word(&mut words, is_name)),
            },
            None => (None, None),
        };
        Self {
            starts_with_json,
            wants_help,
            namespace,
            action,
            rest: words,
        }
    }

    /// Help is printed even if the options cannot be parsed, so any `--json` among them counts.
    fn help_format(&self) -> Format {
        if self.starts_with_json || self.rest.iter().any(|word| word == "--json") {
            Format::Json
        } else {
            Format::Text
        }
    }
}

/// Removes and returns the first of `words`, if it is wanted.
fn take_word<'a>(words: &mut &'a [String], is_wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
    let (first, rest) = words.split_first()?;
    if !is_wanted(first) {
        return None;
    }
    *words = rest;
    Some(first.as_str())
}

impl Tools {
    /// Runs the `tools` command. A mistake in its words is printed, and is no error here.
    ///
    /// `key` is as in [`Request`], and `files` as in [`Input`].
    pub async fn command(
        &self,
        caller: &ToolCaller,
        words: &[String],
        key: Option<String>,
        files: BTreeMap<String, String>,
    ) -> Result<CommandResponse, Error> {
        match self.run_command(caller, words, key, files).await {
            Err(Error::Invalid(mistake) | Error::Missing(mistake)) => {
                Ok(CommandResponse::usage_error(&mistake))
            }
            other => other,
        }
    }

    async fn run_command(
        &self,
        caller: &ToolCaller,
        words: &[String],
        key: Option<String>,
        files: BTreeMap<String, String>,
    ) -> Result<CommandResponse, Error> {
        if words.len() > MAX_WORDS {
            return Err(Error::Invalid(format!(
                "a command may have {MAX_WORDS} words"
            )));
        }
        let line = CommandLine::parse(words);
        let (Some(namespace), Some(action)) = (line.namespace, line.action) else {
            return self.show_overview(caller, &line).await;
        };
        let tool = self.find(caller, namespace, action).await?;

        let stdin = stdin_text(&files);
        let parsed = Options::parse(&tool.tool.schema, line.rest, stdin.as_deref());
        if line.wants_help || parsed.as_ref().is_ok_and(|options| options.help) {
            let output = Output::new(help::detail(&tool), help::as_json(&tool));
            return Ok(CommandResponse::of_output(
                "help",
                &output,
                line.help_format(),
            ));
        }
        let options = parsed.map_err(|error| Error::Invalid(help::with_example(&tool, &error)))?;

        let input = Input {
            arguments: Value::Object(options.arguments),
            files,
        };
        if options.needs_stdin {
            return ask_for_stdin(&tool, &input);
        }
        let format = if line.starts_with_json || options.json {
            Format::Json
        } else {
            Format::Text
        };
        let request = Request {
            key,
            input,
            wait: options.wait,
        };
        self.execute(caller, tool, request, format).await
    }

    /// Answers a command that names no action with a list of tools.
    async fn show_overview(
        &self,
        caller: &ToolCaller,
        line: &CommandLine<'_>,
    ) -> Result<CommandResponse, Error> {
        let tools = self.list(caller, line.namespace).await?;
        let text = match line.namespace {
            Some(_) => help::namespace_overview(&tools, caller.role),
            None => help::overview(&tools, caller.role),
        };

        let is_stray = |word: &&String| !matches!(word.as_str(), "--help" | "-h" | "--json");
        if !line.wants_help
            && let Some(stray) = line.rest.iter().find(is_stray)
        {
            return Err(Error::Invalid(format!(
                "a namespace and an action come before `{}`\n{text}",
                clip(stray, 80)
            )));
        }

        let output = Output::new(text, tools.iter().map(help::as_json).collect());
        Ok(CommandResponse::of_output(
            "help",
            &output,
            line.help_format(),
        ))
    }

    /// Calls a tool, and waits for its end for as long as the request says.
    pub async fn execute(
        &self,
        caller: &ToolCaller,
        tool: ToolWithPermission,
        mut request: Request,
        format: Format,
    ) -> Result<CommandResponse, Error> {
        // Approvals and the audit log show the arguments in the order of their keys.
        request.input.arguments.sort_all_objects();
        if tool.namespace == ASYNC {
            return self.execute_async(caller, &tool, &request, format).await;
        }

        // A call that will be denied needs no files.
        if tool.refusal().is_none() {
            let mut missing = schema::file_paths(&tool.tool.schema, &request.input);
            missing.retain(|path| !request.input.files.contains_key(path));
            if !missing.is_empty() {
                return Ok(CommandResponse::needing(missing));
            }
        }

        let path = tool.path();
        let wait = capped_wait(request.wait.unwrap_or(DEFAULT_WAIT_SECONDS));
        let key = request.key.as_deref();
        let id = self.calls.start(caller, tool, key, request.input)?;
        let call = self.calls.follow(caller, &id, wait).await?;
        if call.spec.path != path {
            return Err(Error::invalid("that key has been used for another tool"));
        }
        Ok(CommandResponse::of_call(call, format))
    }

    /// Carries out `tools async wait` or `list`. These only look at calls, and are not stored.
    async fn execute_async(
        &self,
        caller: &ToolCaller,
        tool: &ToolWithPermission,
        request: &Request,
        format: Format,
    ) -> Result<CommandResponse, Error> {
        let input = &request.input;
        if let Err(error) = schema::validate(&tool.tool.schema, &input.arguments) {
            return Err(Error::Invalid(help::with_example(tool, &error)));
        }
        let Some(handle) = input.maybe("handle") else {
            return self.show_latest_calls(caller, format).await;
        };

        let id = CallId::from(handle);
        let seconds = input.number("timeout").or(request.wait);
        let wait = capped_wait(seconds.unwrap_or(DEFAULT_ASYNC_WAIT_SECONDS));
        let call = self.calls.follow(caller, &id, wait).await?;
        Ok(CommandResponse::of_call(call, format))
    }

    async fn show_latest_calls(
        &self,
        caller: &ToolCaller,
        format: Format,
    ) -> Result<CommandResponse, Error> {
        let sandbox = caller.stored_sandbox();
        let filter = CallFilter {
            sandbox: Some(&sandbox),
            end_user: caller.end_user.as_ref(),
            before: None,
        };
        let calls = self.calls(&caller.owner, filter, MAX_LISTED_CALLS).await?;
        let entries = calls.iter().map(describe_call).collect();
        let output = Output::list(entries, "You have made no call.");
        Ok(CommandResponse::of_output("list", &output, format))
    }
}

fn capped_wait(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(MAX_WAIT_SECONDS))
}

/// The caller's stdin, if it has been sent and is text.
fn stdin_text(files: &BTreeMap<String, String>) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(files.get(STDIN)?).ok()?;
    String::from_utf8(bytes).ok()
}

/// Asks the caller to send the command again with its stdin and its files.
fn ask_for_stdin(tool: &ToolWithPermission, input: &Input) -> Result<CommandResponse, Error> {
    if input.files.contains_key(STDIN) {
        return Err(Error::invalid("stdin must be UTF-8 text"));
    }
    let mut needed = schema::file_paths(&tool.tool.schema, input);
    needed.push(STDIN.to_owned());
    Ok(CommandResponse::needing(needed))
}

fn describe_call(call: &Call) -> Value {
    json!({
        "handle": call.id,
        "path": call.spec.path,
        "status": call.status,
        "started_at": timestamp(call.created_at),
    })
}
