//! Translates MCP's tools and results into ours. Pure, and bounded whatever the server says.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::clip;
use serde_json::{Value, json};

use super::effect::{self, NamingStyle};
use crate::reply::ConnectionError;
use crate::tool::{File, Output, Tool};

const MAX_TOOLS: usize = 500;
const MAX_LIST_BYTES: usize = 2 << 20;
const MAX_NAME: usize = 128;
const MAX_DESCRIPTION: usize = 16 * 1024;
const MAX_FILES: usize = 100;

/// The tools of a server's list, sorted by name. Those whose name is unfit for a command are left
/// out.
pub fn tools(list: &Value) -> Result<Vec<Tool>, ConnectionError> {
    let entries = list.as_array().map(Vec::as_slice).unwrap_or_default();
    if entries.len() > MAX_TOOLS || list.to_string().len() > MAX_LIST_BYTES {
        return Err(ConnectionError::Failed(format!(
            "it has over {MAX_TOOLS} tools, or over {} MiB of their schemas",
            MAX_LIST_BYTES >> 20
        )));
    }

    let names: Vec<&str> = entries.iter().map(name_of).collect();
    let naming = NamingStyle::of(&names);
    let mut tools: Vec<Tool> = entries
        .iter()
        .filter_map(|entry| tool(entry, naming))
        .collect();
    tools.sort_by(|a, b| a.action.cmp(&b.action));
    tools.dedup_by(|a, b| a.action == b.action);
    Ok(tools)
}

fn name_of(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

fn tool(entry: &Value, naming: NamingStyle) -> Option<Tool> {
    let name = name_of(entry);
    if !is_usable_name(name) {
        return None;
    }
    let effect = effect::guess(name, naming, &entry["annotations"]);
    let description = entry["description"].as_str().or(entry["title"].as_str());
    let description = clip(description.unwrap_or_default(), MAX_DESCRIPTION);

    let mut tool = Tool::new(name, effect, &description);
    tool.schema = entry["inputSchema"].clone();
    Some(tool)
}

fn is_usable_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte);
    (1..=MAX_NAME).contains(&name.len()) && !name.starts_with('-') && name.bytes().all(is_allowed)
}

/// The output for a tool's result, or the error that the result reports.
pub fn output(mut result: Value) -> Result<Output, ConnectionError> {
    let (text, files) = read_content(&result["content"]);
    if result["isError"] == true {
        return Err(ConnectionError::Failed(text));
    }

    let mut output = match result["structuredContent"].take() {
        Value::Null => {
            let value = value_of_text(&text);
            Output::new(text, value)
        }
        structured if text.is_empty() => Output::json(structured),
        structured => Output::new(text, structured),
    };
    output.files = files;
    Ok(output)
}

/// Joins the text of a result's blocks, and makes a file of each binary one.
fn read_content(blocks: &Value) -> (String, Vec<File>) {
    let mut texts = Vec::new();
    let mut files = Vec::new();
    for block in blocks.as_array().into_iter().flatten() {
        let content = if block["resource"].is_object() {
            &block["resource"]
        } else {
            block
        };

        if let Some(text) = content["text"].as_str() {
            texts.push(text);
        } else if let Some(file) = file_in(content) {
            if files.len() < MAX_FILES {
                files.push(file);
            }
        } else if let Some(link) = content["uri"].as_str() {
            texts.push(link);
        }
    }
    (texts.join("\n"), files)
}

/// A file that has no URI is named by its type, as in `image.png`.
fn file_in(content: &Value) -> Option<File> {
    let encoded = content["data"].as_str().or(content["blob"].as_str())?;
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    if let Some(uri) = content["uri"].as_str() {
        return Some(File::new(uri, bytes));
    }
    let mime_type = content["mimeType"].as_str().unwrap_or_default();
    Some(File::new(&mime_type.replace('/', "."), bytes))
}

/// Many servers give JSON only as text.
fn value_of_text(text: &str) -> Value {
    match serde_json::from_str::<Value>(text) {
        Ok(value) if value.is_object() || value.is_array() => value,
        _ => json!({"text": text}),
    }
}
