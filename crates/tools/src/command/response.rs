//! Turns a call or an output into what the `tools` command prints, saves and exits with. Pure.

use std::sync::Arc;

use dormouse_base::text::prefix;
use serde_json::{Value, json};

use crate::calls::{Call, Status};
use crate::tool::{File, Output};

/// The most bytes of text that are printed. JSON is read by programs, and is never cut.
const MAX_PRINTED: usize = 24 * 1024;

const EXIT_FAILED: i32 = 1;
const EXIT_USAGE: i32 = 2;
// These are `EX_SOFTWARE`, `EX_TEMPFAIL` and `EX_NOPERM` of sysexits.h.
const EXIT_UNKNOWN: i32 = 70;
const EXIT_STILL_OPEN: i32 = 75;
const EXIT_REFUSED: i32 = 77;

/// How a result is printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

/// The answer to a request: a call with its result, or only something to print.
#[derive(Default)]
pub struct CommandResponse {
    pub call: Option<Arc<Call>>,
    /// The result as JSON, with its keys sorted.
    pub result: Value,
    pub printed: CommandOutput,
    /// The paths of files with which the caller must send the request again. `-` is stdin.
    pub needs: Vec<String>,
}

/// What the `tools` command does in the guest.
#[derive(Default)]
pub struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
    pub exit_code: i32,
    /// The path and the content of each file to save.
    pub files: Vec<(String, Vec<u8>)>,
}

impl CommandResponse {
    pub(super) fn needing(paths: Vec<String>) -> Self {
        Self {
            needs: paths,
            ..Self::default()
        }
    }

    pub(super) fn usage_error(message: &str) -> Self {
        Self::error(message, EXIT_USAGE)
    }

    fn error(message: &str, exit_code: i32) -> Self {
        let printed = CommandOutput {
            stderr: format!("error: {message}\n"),
            exit_code,
            ..CommandOutput::default()
        };
        Self {
            printed,
            ..Self::default()
        }
    }

    pub(super) fn of_call(call: Arc<Call>, format: Format) -> Self {
        let error = call.spec.error.as_deref().unwrap_or_default();
        let mut response = match Status::of(&call) {
            Status::Asking => Self::of_open_call(&call, "waits for the user's approval", format),
            Status::Running => Self::of_open_call(&call, "is still running", format),
            Status::Done => Self::of_done_call(&call, format),
            Status::Failed => Self::error(error, EXIT_FAILED),
            Status::Invalid => Self::error(error, EXIT_USAGE),
            Status::Denied | Status::Rejected => Self::error(error, EXIT_REFUSED),
            Status::Unknown => {
                let message = format!(
                    "the outcome is unknown: {error}. \
                     It may have been carried out; check before you repeat it"
                );
                Self::error(&message, EXIT_UNKNOWN)
            }
        };
        response.call = Some(call);
        response
    }

    fn of_open_call(call: &Call, progress: &str, format: Format) -> Self {
        let id = &call.id;
        let alternative = match call.spec.caller.chat {
            Some(_) => ", or end your turn: you get a message when it has ended",
            None => "",
        };
        let text = format!(
            "Call {id} {progress}. Do not make it again. Run `tools async wait {id}`{alternative}."
        );
        let output = Output::new(text, json!({"handle": id, "status": call.status}));

        let mut response = Self::of_output(id, &output, format);
        response.printed.exit_code = EXIT_STILL_OPEN;
        response
    }

    fn of_done_call(call: &Call, format: Format) -> Self {
        if let Some(output) = &call.spec.output {
            return Self::of_output(&call.id, output, format);
        }
        let text = "The call was made, and its result is no longer kept.";
        Self::of_output(&call.id, &Output::new(text, Value::Null), format)
    }

    /// Every result leaves through here. `label` becomes part of the paths of the saved files.
    pub(super) fn of_output(label: &str, output: &Output, format: Format) -> Self {
        let paths = paths_to_save_at(label, &output.files);
        let mut printed = CommandOutput::default();
        for (path, file) in paths.iter().zip(&output.files) {
            printed.files.push((path.clone(), file.content.clone()));
        }

        let mut result = output.value.clone();
        if !paths.is_empty()
            && let Some(fields) = result.as_object_mut()
        {
            fields.insert("files".to_owned(), json!(paths));
        }
        result.sort_all_objects();

        match format {
            Format::Json => printed.print_line(&result.to_string()),
            Format::Text => {
                printed.print_text(label, &output.text);
                for path in &paths {
                    printed.print_line(&format!("Saved {path}"));
                }
            }
        }
        Self {
            result,
            printed,
            ..Self::default()
        }
    }
}

impl CommandOutput {
    /// An empty line is left out.
    fn print_line(&mut self, line: &str) {
        if !line.is_empty() {
            self.stdout.push_str(line);
            self.stdout.push('\n');
        }
    }

    /// Prints a text. A long one is cut, and saved whole as a file.
    fn print_text(&mut self, label: &str, text: &str) {
        self.print_line(prefix(text.trim_end(), MAX_PRINTED));
        let size = text.len();
        if size > MAX_PRINTED {
            let path = format!("/tmp/tools-{label}.txt");
            let note = format!("[The output is cut here. All {size} bytes of it are in {path}]");
            self.print_line(&note);
            self.files.push((path, text.as_bytes().to_vec()));
        }
    }
}

/// A path for each file. One whose name is taken gets its index in front.
fn paths_to_save_at(label: &str, files: &[File]) -> Vec<String> {
    let mut paths = Vec::new();
    for (index, file) in files.iter().enumerate() {
        let name = &file.name;
        let is_taken = files[..index].iter().any(|earlier| earlier.name == *name);
        if is_taken {
            paths.push(format!("/tmp/tools-{label}/{index}-{name}"));
        } else {
            paths.push(format!("/tmp/tools-{label}/{name}"));
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_json_result_is_printed_with_sorted_keys() {
        let mut output = Output::new("", json!({"z": {"y": 1, "x": 2}, "a": 3}));
        output.files.push(File::new("f", Vec::new()));
        let response = CommandResponse::of_output("h1", &output, Format::Json);
        let expected = r#"{"a":3,"files":["/tmp/tools-h1/f"],"z":{"x":2,"y":1}}"#;
        assert_eq!(response.printed.stdout.trim_end(), expected);
    }

    #[test]
    fn a_list_is_printed_with_sorted_keys() {
        let output = Output::list(vec![json!({"z": 1, "a": 2})], "");
        let response = CommandResponse::of_output("h1", &output, Format::Text);
        assert_eq!(response.printed.stdout.trim_end(), r#"{"a":2,"z":1}"#);
    }
}
