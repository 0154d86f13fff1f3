//! Renders clap's help as docs/reference/cli.md, and checks that the committed page is current.
//!
//! Help is written so that it is also Markdown: code goes in backticks, and an example is indented
//! by four spaces.

use clap::builder::StyledStr;
use clap::{Arg, Command, CommandFactory};

use crate::arguments::Arguments;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/cli.md");
const REGENERATE: &str = "make generate";

fn root() -> Command {
    let mut root = Arguments::command();
    root.build();
    root
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command
        .get_subcommands()
        .filter(|child| !child.is_hide_set() && child.get_name() != "help")
}

/// The arguments that a command's table lists. A global one is listed only at the top.
fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_root = command.get_name() == "dormouse";
    command
        .get_arguments()
        .filter(|argument| !argument.is_hide_set() && argument.get_id() != "help")
        .filter(move |argument| is_root || !argument.is_global_set())
}

fn full_name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

/// Puts back the full stop that clap takes off a one-paragraph comment.
fn sentence(text: &str) -> String {
    format!("{}.", text.trim_end().trim_end_matches('.'))
}

fn text_of(help: Option<&StyledStr>) -> String {
    help.map(StyledStr::to_string).unwrap_or_default()
}

/// Turns each mention of a page of the manual into a link.
fn link_pages(text: &str) -> String {
    let mut linked = String::new();
    for word in text.split_inclusive(char::is_whitespace) {
        let page = word.strip_prefix("docs/");
        match page.and_then(|rest| rest.split_once(".md")) {
            Some((page, after)) => linked += &format!("[{page}.md](../{page}.md){after}"),
            None => linked += word,
        }
    }
    linked
}

fn table(headings: &[&str], rows: &[Vec<String>]) -> String {
    let mut text = format!("| {} |\n", headings.join(" | "));
    text += &format!("|{}", "---|".repeat(headings.len()));
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| cell.replace('|', "\\|")).collect();
        text += &format!("\n| {} |", cells.join(" | "));
    }
    text
}

fn argument_row(argument: &Arg) -> Vec<String> {
    let name = match argument.get_short() {
        Some(short) => format!("`-{short}, {argument}`"),
        None => format!("`{argument}`"),
    };

    let help = text_of(argument.get_help());
    let help = help.as_str();
    let (help, stated_default) = help.split_once("[default: ").unwrap_or((help, ""));
    let default = match argument.get_default_values() {
        [value] if argument.get_action().takes_values() && !value.is_empty() => {
            format!("`{}`", value.to_string_lossy())
        }
        _ => stated_default.trim_end_matches(']').to_owned(),
    };

    let mut meaning = sentence(help);
    let choices: Vec<_> = argument
        .get_possible_values()
        .iter()
        .map(|choice| format!("`{}`", choice.get_name()))
        .collect();
    if !choices.is_empty() {
        meaning += &format!(" Values: {}.", choices.join(", "));
    }
    for alias in argument.get_visible_aliases().unwrap_or_default() {
        meaning += &format!(" Also `--{alias}`.");
    }
    if let Some(heading) = argument.get_help_heading() {
        meaning = format!("*{heading}:* {meaning}");
    }
    vec![name, default, meaning]
}

fn subcommand_row(command: &Command) -> Vec<String> {
    let anchor = full_name(command).replace(' ', "-");
    vec![
        format!("[`{}`](#{anchor})", command.get_name()),
        sentence(&text_of(command.get_about())),
    ]
}

/// Adds the paragraphs of a command's section, and then those of its subcommands.
fn add_section(command: &Command, heading: &str, paragraphs: &mut Vec<String>) {
    paragraphs.push(heading.to_owned());

    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage: ");
    paragraphs.push(format!("```text\n{usage}\n```"));

    let description = text_of(command.get_long_about().or(command.get_about()));
    paragraphs.push(sentence(&description));

    let rows: Vec<_> = arguments(command).map(argument_row).collect();
    if !rows.is_empty() {
        paragraphs.push(table(&["Argument", "Default", "Meaning"], &rows));
    }
    if let Some(after) = command.get_after_long_help() {
        paragraphs.push(after.to_string().trim_end().to_owned());
    }
    let rows: Vec<_> = subcommands(command).map(subcommand_row).collect();
    if !rows.is_empty() {
        paragraphs.push(table(&["Command", "What it does"], &rows));
    }

    for child in subcommands(command) {
        let name = full_name(child);
        let level = "#".repeat(name.split(' ').count());
        add_section(child, &format!("{level} {name}"), paragraphs);
    }
}

fn render() -> String {
    let mut paragraphs = vec![format!(
        "<!-- Generated from the help. Do not edit; run `{REGENERATE}`. -->"
    )];
    add_section(&root(), "# CLI", &mut paragraphs);
    link_pages(&paragraphs.join("\n\n")) + "\n"
}

#[test]
fn the_committed_page_matches_the_help() {
    let page = render();
    if std::env::var_os("UPDATE_DOCS").is_some_and(|value| value == "1") {
        std::fs::write(PAGE, &page).unwrap();
    }
    let committed = std::fs::read_to_string(PAGE).unwrap();
    assert!(committed == page, "{PAGE} is stale; run `{REGENERATE}`");
}

#[test]
fn every_command_is_fully_described() {
    let root = root();
    let mut unchecked = vec![&root];
    while let Some(command) = unchecked.pop() {
        let name = full_name(command);
        assert!(command.get_about().is_some(), "`{name}` has no help");
        for argument in arguments(command) {
            let has_help = argument.get_help().is_some();
            assert!(has_help, "`{argument}` of `{name}` has no help");
        }
        unchecked.extend(subcommands(command));
    }
}
