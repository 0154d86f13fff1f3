//! The `tools` command, which runs here and not in the guest: its words in, and what it prints out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_store::CallFilter;
use serde_json::{Value, json};

use crate::tool::ASYNC;
use crate::words::{Options, STDIN};
use crate::{
    Call, Caller, Effect, Error, Input, Listed, Output, Request, Status, Tool, Tools, help, schema,
};

const USUAL_WAIT: u64 = 60;
const USUAL_LONG_WAIT: u64 = 100;
const MAX_WAIT: u64 = 3600;
/// Of text. What a program reads as JSON is never cut.
const MAX_PRINTED: usize = 24 * 1024;
const MAX_WORDS: usize = 1000;

/// What came of a request: a call, or only something to print.
#[derive(Default)]
pub struct Shown {
    pub call: Option<Arc<Call>>,
    pub result: Value,
    pub printed: Printed,
    /// The caller's files that it is to send with the same request. `-` is stdin.
    pub needs: Vec<String>,
}

#[derive(Default)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
    pub exit_code: i32,
    /// By where the caller is to keep them.
    pub files: Vec<(String, Vec<u8>)>,
}

pub fn async_tools() -> Vec<Tool> {
    vec![
        Tool::new(
            "list",
            Effect::Read,
            "List your latest calls, with their handles and how they stand.",
        ),
        Tool::new(
            "wait",
            Effect::Read,
            "Wait for a call that has given you a handle, and print its result.",
        )
        .needs("handle", "string", "As the call printed it")
        .may(
            "timeout",
            "integer",
            "In seconds: 100 unless you say, and 3600 at most",
        ),
    ]
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count.min(MAX_WAIT))
}

impl Shown {
    fn of_output(id: &str, output: &Output, json: bool) -> Self {
        let (mut printed, mut result) = (Printed::default(), output.value.clone());
        for (place, file) in output.files.iter().enumerate() {
            let is_twice = output.files[..place]
                .iter()
                .any(|other| other.name == file.name);
            let name = if is_twice {
                format!("{place}-{}", file.name)
            } else {
                file.name.clone()
            };
            printed
                .files
                .push((format!("/tmp/tools-{id}/{name}"), file.content.clone()));
        }
        let paths: Vec<_> = printed.files.iter().map(|(path, _)| path.clone()).collect();
        if let Some(result) = result.as_object_mut().filter(|_| !paths.is_empty()) {
            result.insert("files".into(), json!(paths));
        }
        let mut lines = vec![if json {
            result.to_string()
        } else {
            output.text.trim_end().into()
        }];
        if !json && output.text.len() > MAX_PRINTED {
            let (path, size) = (format!("/tmp/tools-{id}.txt"), output.text.len());
            lines[0].truncate(output.text.floor_char_boundary(MAX_PRINTED));
            lines.push(format!(
                "[The output is cut here. All {size} bytes of it are in {path}]"
            ));
            printed.files.push((path, output.text.clone().into()));
        }
        lines.extend(
            paths
                .iter()
                .filter(|_| !json)
                .map(|path| format!("Saved {path}")),
        );
        printed.stdout = lines
            .iter()
            .filter(|line| !line.is_empty())
            .map(|line| format!("{line}\n"))
            .collect();
        Self {
            result,
            printed,
            ..Self::default()
        }
    }

    fn of_call(call: Arc<Call>, json: bool) -> Self {
        let (id, error) = (&call.id, call.spec.error.as_deref().unwrap_or_default());
        let goes_on = |how: &str| {
            let told = if call.spec.caller.chat.is_some() {
                ", or end your turn: you get a message when it has ended"
            } else {
                ""
            };
            let text = format!(
                "Call {id} {how}. Do not make it again. Run `tools async wait {id}`{told}."
            );
            (
                Self::of_output(
                    id,
                    &Output::new(text, json!({"handle": id, "status": call.status})),
                    json,
                ),
                75,
            )
        };
        let says = |text: String| Self {
            printed: Printed {
                stderr: format!("error: {text}\n"),
                ..Printed::default()
            },
            ..Self::default()
        };
        let lost = Output::new(
            "The call was made, and its result is no longer kept.",
            Value::Null,
        );
        let (mut shown, exit_code) = match Status::of(&call) {
            Status::Asking => goes_on("waits for the user's approval"),
            Status::Running => goes_on("is still running"),
            Status::Done => (
                Self::of_output(id, call.spec.output.as_ref().unwrap_or(&lost), json),
                0,
            ),
            Status::Failed => (says(error.into()), 1),
            Status::Invalid => (says(error.into()), 2),
            Status::Unknown => (
                says(format!(
                    "the outcome is unknown: {error}. It may have been carried out; check before you repeat it"
                )),
                70,
            ),
            Status::Denied | Status::Rejected => (says(error.into()), 77),
        };
        (shown.printed.exit_code, shown.call) = (exit_code, Some(call));
        shown
    }
}

impl Tools {
    /// Makes a call, unless it is of `async`, which only looks at others.
    pub async fn execute(
        self: &Arc<Self>,
        caller: &Caller,
        tool: Listed,
        request: Request,
        json: bool,
    ) -> Result<Shown, Error> {
        let Input { arguments, files } = &request.input;
        if tool.namespace != ASYNC {
            let mut needs = schema::paths(&tool.tool.schema, &request.input);
            needs.retain(|path| !files.contains_key(path) && tool.refusal().is_none());
            if !needs.is_empty() {
                return Ok(Shown {
                    needs,
                    ..Shown::default()
                });
            }
            let wait = seconds(request.wait.unwrap_or(USUAL_WAIT));
            let (path, id) = (tool.path(), self.start(caller, tool, request)?);
            let call = self.follow(caller, &id, wait).await?;
            let reused = || Error::Invalid("that key has been used for another tool".into());
            return (call.spec.path == path)
                .then(|| Shown::of_call(call, json))
                .ok_or_else(reused);
        }
        if let Some(complaint) = schema::complaint(&tool.tool.schema, arguments) {
            return Err(Error::Invalid(tool.with_example(&complaint)));
        }
        if let Some(id) = request.input.maybe("handle") {
            let wait = seconds(
                request
                    .input
                    .number("timeout")
                    .or(request.wait)
                    .unwrap_or(USUAL_LONG_WAIT),
            );
            return Ok(Shown::of_call(self.follow(caller, id, wait).await?, json));
        }
        let filter = CallFilter {
            sandbox: Some(caller.sandbox.as_deref().unwrap_or_default()),
            end_user: caller.end_user.as_deref(),
            before: None,
        };
        let describe = |call: Call| json!({"handle": call.id, "path": call.spec.path, "status": call.status, "started_at": dormouse_api::units::timestamp(call.created_at)});
        let calls = self
            .calls(&caller.owner, filter, 50)
            .await?
            .into_iter()
            .map(describe)
            .collect();
        Ok(Shown::of_output(
            "list",
            &Output::list(calls, "You have made no call."),
            json,
        ))
    }

    /// What is wrong with the words is printed, as a command would.
    pub async fn command(
        self: &Arc<Self>,
        caller: &Caller,
        words: &[String],
        key: Option<String>,
        files: BTreeMap<String, String>,
    ) -> Result<Shown, Error> {
        match self.run(caller, words, key, files).await {
            Err(Error::Invalid(why) | Error::Missing(why)) => Ok(Shown {
                printed: Printed {
                    stderr: format!("error: {why}\n"),
                    exit_code: 2,
                    ..Printed::default()
                },
                ..Shown::default()
            }),
            other => other,
        }
    }

    async fn run(
        self: &Arc<Self>,
        caller: &Caller,
        words: &[String],
        key: Option<String>,
        files: BTreeMap<String, String>,
    ) -> Result<Shown, Error> {
        if words.len() > MAX_WORDS {
            return Err(Error::Invalid(format!(
                "a command may have {MAX_WORDS} words"
            )));
        }
        let (json, words) = words
            .split_first()
            .filter(|(first, _)| *first == "--json")
            .map_or((false, words), |(_, rest)| (true, rest));
        let (wants_help, words) = words
            .split_first()
            .filter(|(first, _)| *first == "help")
            .map_or((false, words), |(_, rest)| (true, rest));
        let is_name = |word: &&String| !word.starts_with('-');
        let (path, rest): (Vec<&str>, _) = match words
            .first()
            .filter(is_name)
            .and_then(|first| first.split_once(['.', ' ', '/']))
        {
            Some((namespace, action)) => (vec![namespace, action], &words[1..]),
            None => {
                let path: Vec<_> = words
                    .iter()
                    .take(2)
                    .take_while(is_name)
                    .map(String::as_str)
                    .collect();
                (path.clone(), &words[path.len()..])
            }
        };
        let in_json = json || rest.iter().any(|word| word == "--json");
        let [namespace, action] = path[..] else {
            let all = self.list(caller, path.first().copied()).await?;
            let text = help::overview(&all, caller.role, path.is_empty());
            if !wants_help
                && let Some(stray) = rest
                    .iter()
                    .find(|word| !["--help", "-h", "--json"].contains(&word.as_str()))
            {
                return Err(Error::Invalid(format!(
                    "a namespace and an action come before `{}`\n{text}",
                    crate::clip(stray, 80)
                )));
            }
            return Ok(Shown::of_output(
                "help",
                &Output::new(text, all.iter().map(help::as_json).collect()),
                in_json,
            ));
        };
        let tool = self.find(caller, namespace, action).await?;
        let stdin = files
            .get(STDIN)
            .and_then(|data| String::from_utf8(BASE64_STANDARD.decode(data).ok()?).ok());
        let options = Options::read(&tool.tool.schema, rest, stdin.as_deref());
        if wants_help || options.as_ref().is_ok_and(|options| options.help) {
            return Ok(Shown::of_output(
                "help",
                &Output::new(help::detail(&tool), help::as_json(&tool)),
                in_json,
            ));
        }
        let options = options.map_err(|why| Error::Invalid(tool.with_example(&why)))?;
        let input = Input {
            arguments: options.arguments.into(),
            files,
        };
        match options.needs_stdin {
            true if input.files.contains_key(STDIN) => {
                Err(Error::Invalid("stdin must be UTF-8 text".into()))
            }
            true => Ok(Shown {
                needs: [schema::paths(&tool.tool.schema, &input), vec![STDIN.into()]].concat(),
                ..Shown::default()
            }),
            false => {
                self.execute(
                    caller,
                    tool,
                    Request {
                        key,
                        input,
                        wait: options.wait,
                    },
                    json || options.json,
                )
                .await
            }
        }
    }
}

impl Listed {
    pub(crate) fn with_example(&self, complaint: &str) -> String {
        let (namespace, Tool { action, schema, .. }) = (&self.namespace, &self.tool);
        format!(
            "{complaint}\nexample: {}\nmore: tools help {namespace} {action}",
            schema::example(namespace, action, schema)
        )
    }
}
