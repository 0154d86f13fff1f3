//! What `tools --help` and `tools help PATH` print. Pure: it is all made from the schemas and the caller's standing.

use serde_json::{Value, json};

use crate::schema::{Property, example, properties};
use crate::{Listed, Role, Standing, clip};

const USAGE: &str = "\
Usage: tools NAMESPACE ACTION [--option VALUE]... [--json]
       tools help NAMESPACE [ACTION]

Tools run on the host, outside this sandbox. A VALUE of `-` is read from stdin, and `--args JSON` gives several options
at once. A call that takes over a minute (or `--wait SECONDS`, or none with `--async`) goes on without you, and prints
a handle for `tools async wait`.";

const HEADINGS: [&str; 3] = ["executable", "delegated", "unavailable"];

impl Standing {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Executable { .. } => HEADINGS[0],
            Self::Delegated(_) => HEADINGS[1],
            Self::Unavailable(_) => HEADINGS[2],
        }
    }
}

fn first_line(text: &str) -> String {
    clip(
        text.trim()
            .lines()
            .next()
            .unwrap_or_default()
            .split(". ")
            .next()
            .unwrap_or_default()
            .trim_end_matches('.'),
        110,
    )
}

fn marked(one: &Listed) -> String {
    format!(
        "{}{}",
        one.tool.action,
        if one.standing == (Standing::Executable { asks: true }) {
            "*"
        } else {
            ""
        }
    )
}

/// With `is_brief`, a line for each namespace, and else for each tool.
pub fn overview(all: &[Listed], role: Role, is_brief: bool) -> String {
    let mut text = if is_brief {
        format!("{USAGE}\n\n")
    } else {
        String::new()
    };
    text += &format!(
        "Your role is `{}`. A tool marked * asks the user first.\n",
        role.name()
    );
    for heading in HEADINGS {
        let some: Vec<_> = all
            .iter()
            .filter(|one| one.standing.name() == heading)
            .collect();
        if !some.is_empty() {
            text += &format!("\n{}{}:\n", heading[..1].to_uppercase(), &heading[1..]);
        }
        for group in some
            .chunk_by(|a, b| is_brief && a.namespace == b.namespace && a.refusal() == b.refusal())
        {
            let actions = group
                .iter()
                .map(|one| marked(one))
                .collect::<Vec<_>>()
                .join(", ");
            let about = if is_brief {
                String::new()
            } else {
                format!(": {}", first_line(&group[0].tool.description))
            };
            let why = group[0]
                .refusal()
                .map(|why| format!(" ({why})"))
                .unwrap_or_default();
            text += &format!("  {} {actions}{about}{why}\n", group[0].namespace);
        }
    }
    text
}

fn option(property: &Property) -> String {
    let one = if property.is("array") {
        &property.items()
    } else {
        property
    };
    let kind = match (one.keyword("enum").as_array(), &one.types()[..]) {
        _ if property.is_file() => "FILE".into(),
        (Some(all), _) => all
            .iter()
            .map(|one| one.as_str().map_or_else(|| one.to_string(), Into::into))
            .collect::<Vec<_>>()
            .join("|"),
        (_, ["string"]) => "TEXT".into(),
        (_, ["integer" | "number"]) => "NUMBER".into(),
        (_, ["boolean"]) => "[true|false]".into(),
        _ => "JSON".into(),
    };
    let default = Some(property.keyword("default"))
        .filter(|value| !value.is_null())
        .map(|value| format!("default: {value}"));
    let notes: Vec<_> = [
        property.is_required.then(|| "required".into()),
        property.is("array").then(|| "may be repeated".into()),
        default,
    ]
    .into_iter()
    .flatten()
    .collect();
    let notes = if notes.is_empty() {
        String::new()
    } else {
        format!("  ({})", notes.join(", "))
    };
    let about: String = property
        .keyword("description")
        .as_str()
        .unwrap_or_default()
        .lines()
        .map(|line| format!("      {line}\n"))
        .collect();
    format!("  {} {kind}{notes}\n{about}", property.option())
}

pub fn detail(one: &Listed) -> String {
    let (
        Listed {
            namespace,
            tool,
            standing,
        },
        all,
    ) = (one, properties(&one.tool.schema));
    let mut text = format!(
        "tools {namespace} {}\n\n{}\n\nIt is {}",
        tool.action,
        tool.description.trim(),
        standing.name()
    );
    text += &match one.refusal() {
        Some(why) => format!(": {why}.\n"),
        None if *standing == (Standing::Executable { asks: true }) => {
            ", and asks the user first.\n".into()
        }
        None => ".\n".into(),
    };
    if !all.is_empty() {
        text += &format!("\nOptions:\n{}", all.iter().map(option).collect::<String>());
    }
    if text.contains(" JSON") {
        text += "\n`--json` after this command prints the whole schema.\n";
    }
    text + &format!(
        "\nExample:\n  {}\n",
        example(namespace, &tool.action, &tool.schema)
    )
}

pub fn as_json(one: &Listed) -> Value {
    json!({
        "path": one.path(), "description": one.tool.description, "schema": one.tool.schema, "effect": one.tool.effect,
        "access": one.standing.name(), "asks": one.standing == Standing::Executable { asks: true }, "reason": one.refusal(),
    })
}
