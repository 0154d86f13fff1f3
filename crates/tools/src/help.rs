//! What `tools --help` and `tools help PATH` print. Pure: it is all made from the tools' schemas
//! and their permission with the caller.

use std::fmt::Display;

use dormouse_base::clip;
use serde_json::{Value, json};

use crate::permission::ToolWithPermission;
use crate::schema::{self, Property};
use crate::tool::Role;

const USAGE: &str = "\
Usage: tools NAMESPACE ACTION [--option VALUE]... [--json]
       tools help NAMESPACE [ACTION]

Tools run on the host, outside this sandbox. A VALUE of `-` is read from stdin, \
and `--args JSON` gives several options
at once. A call that takes over a minute (or `--wait SECONDS`, or none with `--async`) \
goes on without you, and prints
a handle for `tools async wait`.";

/// The sections of an overview, each for the permission of the same name.
const HEADINGS: [&str; 3] = ["Executable", "Delegated", "Unavailable"];
const MAX_SUMMARY: usize = 110;

/// The command's usage, and a line for each namespace.
pub fn overview(tools: &[ToolWithPermission], role: Role) -> String {
    let sections = by_permission(tools, role, namespace_lines);
    format!("{USAGE}\n\n{sections}")
}

/// A line for each tool of one namespace.
pub fn namespace_overview(tools: &[ToolWithPermission], role: Role) -> String {
    by_permission(tools, role, tool_lines)
}

/// A section for each permission, in which `lines_of` describes the tools.
fn by_permission(
    tools: &[ToolWithPermission],
    role: Role,
    lines_of: fn(&[&ToolWithPermission]) -> String,
) -> String {
    let role = role.name();
    let mut text = format!("Your role is `{role}`. A tool marked * asks the user first.\n");
    for heading in HEADINGS {
        let section: Vec<&ToolWithPermission> = tools
            .iter()
            .filter(|listed| heading.eq_ignore_ascii_case(listed.permission.name()))
            .collect();
        if !section.is_empty() {
            text += &format!("\n{heading}:\n{}", lines_of(&section));
        }
    }
    text
}

fn namespace_lines(tools: &[&ToolWithPermission]) -> String {
    let mut text = String::new();
    for group in tools.chunk_by(|a, b| a.namespace == b.namespace && a.refusal() == b.refusal()) {
        let namespace = &group[0].namespace;
        let actions: Vec<String> = group.iter().copied().map(marked_action).collect();
        let refusal = refusal_note(group[0]);
        text += &format!("  {namespace} {}{refusal}\n", actions.join(", "));
    }
    text
}

fn tool_lines(tools: &[&ToolWithPermission]) -> String {
    let mut text = String::new();
    for listed in tools {
        let action = marked_action(listed);
        let summary = first_sentence(&listed.tool.description);
        let refusal = refusal_note(listed);
        text += &format!("  {} {action}: {summary}{refusal}\n", listed.namespace);
    }
    text
}

fn marked_action(listed: &ToolWithPermission) -> String {
    let mark = if listed.permission.asks() { "*" } else { "" };
    format!("{}{mark}", listed.tool.action)
}

fn refusal_note(listed: &ToolWithPermission) -> String {
    match listed.refusal() {
        Some(reason) => format!(" ({reason})"),
        None => String::new(),
    }
}

fn first_sentence(description: &str) -> String {
    let line = description.trim().lines().next().unwrap_or_default();
    let sentence = line.split(". ").next().unwrap_or_default();
    clip(sentence.trim_end_matches('.'), MAX_SUMMARY)
}

/// All about one tool: its description, its permission, its options and an example.
pub fn detail(listed: &ToolWithPermission) -> String {
    let tool = &listed.tool;
    let mut text = format!("tools {} {}\n\n", listed.namespace, tool.action);
    text += &format!("{}\n\n", tool.description.trim());

    let permission = listed.permission.name();
    text += &match listed.refusal() {
        Some(reason) => format!("It is {permission}: {reason}.\n"),
        None if listed.permission.asks() => {
            format!("It is {permission}, and asks the user first.\n")
        }
        None => format!("It is {permission}.\n"),
    };

    let properties = schema::properties(&tool.schema);
    if !properties.is_empty() {
        text += "\nOptions:\n";
    }
    for property in &properties {
        text += &describe_option(property);
    }
    if text.contains(" JSON") {
        text += "\n`--json` after this command prints the whole schema.\n";
    }

    text += &format!("\nExample:\n  {}\n", example(listed));
    text
}

fn describe_option(property: &Property) -> String {
    let mut text = format!("  {} {}", property.option(), placeholder(property));
    let notes = notes_on(property);
    if !notes.is_empty() {
        text += &format!("  ({})", notes.join(", "));
    }
    text.push('\n');

    let description = property.keyword("description").as_str().unwrap_or_default();
    for line in description.lines() {
        text += &format!("      {line}\n");
    }
    text
}

/// What stands for an option's value in help.
fn placeholder(property: &Property) -> String {
    if property.is_file() {
        return "FILE".to_owned();
    }
    let item = if property.is("array") {
        property.items()
    } else {
        *property
    };
    if let Some(choices) = item.keyword("enum").as_array() {
        let choices: Vec<String> = choices.iter().map(unquoted).collect();
        return choices.join("|");
    }
    let placeholder = match item.types().as_slice() {
        ["string"] => "TEXT",
        ["integer" | "number"] => "NUMBER",
        ["boolean"] => "[true|false]",
        _ => "JSON",
    };
    placeholder.to_owned()
}

fn unquoted(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn notes_on(property: &Property) -> Vec<String> {
    let mut notes = Vec::new();
    if property.is_required {
        notes.push("required".to_owned());
    }
    if property.is("array") {
        notes.push("may be repeated".to_owned());
    }
    let default = property.keyword("default");
    if !default.is_null() {
        notes.push(format!("default: {default}"));
    }
    notes
}

/// What help prints about a tool with `--json`.
pub fn as_json(listed: &ToolWithPermission) -> Value {
    json!({
        "path": listed.path(),
        "description": listed.tool.description,
        "schema": listed.tool.schema,
        "effect": listed.tool.effect,
        "access": listed.permission.name(),
        "asks": listed.permission.asks(),
        "reason": listed.refusal(),
    })
}

/// A mistake in a tool's options, followed by an example and a pointer to help.
pub fn with_example(listed: &ToolWithPermission, mistake: &impl Display) -> String {
    format!(
        "{mistake}\nexample: {}\nmore: tools help {} {}",
        example(listed),
        listed.namespace,
        listed.tool.action
    )
}

fn example(listed: &ToolWithPermission) -> String {
    schema::example(&listed.namespace, &listed.tool.action, &listed.tool.schema)
}
