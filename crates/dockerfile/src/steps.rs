//! What each instruction asks for.

use anyhow::{bail, ensure};

use crate::lines::{Flag, Instruction, NO_BREAK_SPACE, split_first_word};
use crate::words::{Quotes, Word};

const HEALTHCHECK_FLAGS: &[&str] = &[
    "interval",
    "timeout",
    "start-period",
    "start-interval",
    "retries",
];

/// What a step does.
#[derive(Debug, PartialEq)]
pub enum Op {
    Run(Run),
    /// `COPY` or `ADD`.
    Copy(Box<Copy>),
    /// Each variable's name and value.
    Env(Vec<(Word, Word)>),
    /// Each argument's name, and its default if it has one.
    Arg(Vec<(String, Option<Word>)>),
    Workdir(Word),
    User(Word),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    /// The check's command, or `None` for `HEALTHCHECK NONE`.
    Healthcheck(Option<Command>),
    /// An instruction that describes a container, such as `EXPOSE` or `VOLUME`. It changes nothing
    /// in a sandbox, where every port can be reached and the whole disk lasts.
    Ignored,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// A text for the image's shell.
    Shell(String),
    /// A program and its arguments, written as a JSON array.
    Exec(Vec<String>),
    /// A here-document that names its own interpreter.
    Script(String),
}

#[derive(Debug, PartialEq)]
pub struct Run {
    pub command: Command,
    pub mounts: Vec<Mount>,
    /// Whether the step has `--network=none`.
    pub offline: bool,
}

/// A place whose content is there for one `RUN`, and stays out of the result.
#[derive(Debug, Default, PartialEq)]
pub struct Mount {
    pub target: Word,
    /// The path of the content. Without one, the mount starts empty.
    pub source: Option<Word>,
    /// The stage or image that has `source`, unless the build's folder has it.
    pub from: Option<Word>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Copy {
    pub is_add: bool,
    pub sources: Vec<Word>,
    /// The name and the content of each here-document.
    pub documents: Vec<(String, Word)>,
    pub destination: Word,
    /// The stage or image that has `sources`, unless the build's folder has them.
    pub from: Option<Word>,
    pub owner: Option<Word>,
    pub mode: Option<Word>,
    pub checksum: Option<Word>,
}

impl Op {
    /// Parses any instruction but `FROM`.
    pub(crate) fn parse(mut instruction: Instruction) -> anyhow::Result<Self> {
        let keyword = instruction.keyword.clone();
        let instruction = &mut instruction;
        let op = match keyword.as_str() {
            "RUN" => Self::Run(parse_run(instruction)?),
            "COPY" | "ADD" => Self::Copy(Box::new(parse_copy(instruction)?)),
            "ENV" => Self::Env(parse_env(instruction)?),
            "ARG" => Self::Arg(parse_arg(instruction)?),
            "WORKDIR" => Self::Workdir(parse_one_word(instruction)?),
            "USER" => Self::User(parse_one_word(instruction)?),
            "SHELL" => Self::Shell(parse_shell(instruction)?),
            "CMD" => Self::Cmd(parse_command(instruction)?),
            "ENTRYPOINT" => Self::Entrypoint(parse_command(instruction)?),
            "HEALTHCHECK" => Self::Healthcheck(parse_healthcheck(instruction)?),
            "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" => Self::Ignored,
            "ONBUILD" => bail!("ONBUILD is not supported"),
            unknown => {
                let start = unknown.chars().take(40);
                let shown: String = start.flat_map(char::escape_debug).collect();
                bail!("`{shown}` is not an instruction");
            }
        };
        Ok(op)
    }

    /// Whether the step needs the build's folder.
    pub(crate) fn reads_context(&self) -> bool {
        match self {
            Self::Copy(copy) => copy.from.is_none() && !copy.sources.is_empty(),
            Self::Run(run) => run
                .mounts
                .iter()
                .any(|mount| mount.from.is_none() && mount.source.is_some()),
            _ => false,
        }
    }
}

impl Command {
    /// As in Docker, what is no JSON array of strings is for the shell.
    fn parse(text: &str) -> Self {
        match parse_json_array(text) {
            Some(words) => Self::Exec(words),
            None => Self::Shell(text.to_owned()),
        }
    }
}

/// Parses an array of strings. A no-break space outside the strings counts as a space.
fn parse_json_array(text: &str) -> Option<Vec<String>> {
    let mut json = String::with_capacity(text.len());
    let mut is_in_string = false;
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        let is_pasted_space = letter == NO_BREAK_SPACE && !is_in_string;
        json.push(if is_pasted_space { ' ' } else { letter });
        match letter {
            '"' => is_in_string = !is_in_string,
            '\\' => json.extend(letters.next()),
            _ => {}
        }
    }
    serde_json::from_str(&json).ok()
}

fn parse_one_word(instruction: &mut Instruction) -> anyhow::Result<Word> {
    instruction.take_flags(&[])?;
    instruction.word(&instruction.arguments)
}

fn parse_command(instruction: &mut Instruction) -> anyhow::Result<Command> {
    instruction.take_flags(&[])?;
    Ok(Command::parse(&instruction.arguments))
}

fn parse_shell(shell: &mut Instruction) -> anyhow::Result<Vec<String>> {
    match parse_command(shell)? {
        Command::Exec(words) if !words.is_empty() => Ok(words),
        _ => bail!(r#"write it as `SHELL ["/bin/bash", "-c"]`"#),
    }
}

fn parse_env(env: &mut Instruction) -> anyhow::Result<Vec<(Word, Word)>> {
    env.take_flags(&[])?;
    // In the old form, `ENV NAME VALUE`, the value is the whole rest of the line.
    let (first, rest) = split_first_word(&env.arguments);
    if !first.contains('=') && !rest.is_empty() {
        return Ok(vec![(env.word(first)?, env.word(rest)?)]);
    }

    let mut variables = Vec::new();
    for word in env.raw_words() {
        match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => {
                variables.push((env.word(name)?, env.word(value)?));
            }
            _ => bail!("write it as `ENV NAME=VALUE …`"),
        }
    }
    Ok(variables)
}

fn parse_arg(arg: &mut Instruction) -> anyhow::Result<Vec<(String, Option<Word>)>> {
    arg.take_flags(&[])?;
    let mut arguments = Vec::new();
    for word in arg.raw_words() {
        match word.split_once('=') {
            Some((name, default)) => arguments.push((name.to_owned(), Some(arg.word(default)?))),
            None => arguments.push((word.to_owned(), None)),
        }
    }
    Ok(arguments)
}

fn parse_healthcheck(healthcheck: &mut Instruction) -> anyhow::Result<Option<Command>> {
    healthcheck.take_flags(HEALTHCHECK_FLAGS)?;
    let (kind, command) = split_first_word(&healthcheck.arguments);
    match kind.to_ascii_uppercase().as_str() {
        "NONE" => Ok(None),
        "CMD" => Ok(Some(Command::parse(command))),
        _ => bail!("write it as `HEALTHCHECK CMD …` or `HEALTHCHECK NONE`"),
    }
}

fn parse_run(run: &mut Instruction) -> anyhow::Result<Run> {
    let mut mounts = Vec::new();
    let mut offline = false;
    for Flag { name, value } in run.take_flags(&["mount", "network"])? {
        if name == "mount" {
            mounts.push(parse_mount(run, value.trim_matches('"'))?);
            continue;
        }
        offline = match value.as_str() {
            "none" => true,
            "default" => false,
            _ => bail!("`RUN --network={value}` is not supported"),
        };
    }
    Ok(Run {
        command: command_of_run(run),
        mounts,
        offline,
    })
}

fn command_of_run(run: &Instruction) -> Command {
    match run.here_documents.as_slice() {
        [] => Command::parse(&run.arguments),
        // A document that is all that the instruction has is itself the script.
        [only] if only.opener == run.arguments => {
            if only.content.starts_with("#!") {
                Command::Script(only.content.clone())
            } else {
                Command::Shell(only.content.clone())
            }
        }
        // The shell reads any others as here-documents of its own.
        documents => {
            let mut script = format!("{}\n", run.arguments);
            for document in documents {
                script.push_str(&document.source);
            }
            Command::Shell(script)
        }
    }
}

/// Parses the `key=value,…` of a `--mount`.
fn parse_mount(run: &Instruction, text: &str) -> anyhow::Result<Mount> {
    let options: Vec<(&str, &str)> = text
        .split(',')
        .map(|option| option.split_once('=').unwrap_or((option, "")))
        .collect();
    let type_option = options.iter().find(|(key, _)| *key == "type");

    let mut mount = Mount::default();
    match type_option.map_or("bind", |&(_, value)| value) {
        // The empty path is the root of the source.
        "bind" => mount.source = Some(Word::default()),
        "cache" | "tmpfs" => {}
        kind => bail!("mounts of the type `{kind}` are not supported"),
    }
    for (key, value) in options {
        match key {
            "target" | "dst" | "destination" => mount.target = run.word(value)?,
            "source" | "src" => mount.source = Some(run.word(value)?),
            "from" => mount.from = Some(run.word(value)?),
            // What is mounted is a copy that anyone may write, and that no other step shares.
            "type" | "id" | "sharing" | "ro" | "readonly" | "rw" | "readwrite" | "mode" | "uid"
            | "gid" | "size" => {}
            _ => bail!("a mount's `{key}` is not supported"),
        }
    }
    ensure!(mount.target != Word::default(), "a mount needs a `target`");
    Ok(mount)
}

fn parse_copy(instruction: &mut Instruction) -> anyhow::Result<Copy> {
    let mut copy = Copy {
        is_add: instruction.keyword == "ADD",
        ..Copy::default()
    };
    let own_flag = if copy.is_add { "checksum" } else { "from" };
    for flag in instruction.take_flags(&["chown", "chmod", "link", own_flag])? {
        let value = Some(instruction.word(&flag.value)?);
        match flag.name.as_str() {
            "chown" => copy.owner = value,
            "chmod" => copy.mode = value,
            "from" => copy.from = value,
            "checksum" => copy.checksum = value,
            // `--link` is only about how layers are stored.
            _ => {}
        }
    }

    let mut paths = parse_paths(instruction)?;
    for document in &instruction.here_documents {
        let content = if document.is_quoted {
            Word::literal(&document.content)
        } else {
            Word::unquoted(&document.content)?
        };
        copy.documents.push((document.name.clone(), content));
    }

    let destination = paths.pop();
    let has_source = !paths.is_empty() || !copy.documents.is_empty();
    match destination {
        Some(destination) if has_source => copy.destination = destination,
        _ => bail!("{} needs a source and a destination", instruction.keyword),
    }
    copy.sources = paths;
    Ok(copy)
}

/// The paths of a `COPY` or an `ADD`, without the words that open here-documents.
fn parse_paths(instruction: &Instruction) -> anyhow::Result<Vec<Word>> {
    if let Some(paths) = parse_json_array(&instruction.arguments) {
        return paths
            .iter()
            .map(|path| Word::parse(path, instruction.escape, Quotes::Plain))
            .collect();
    }

    let mut paths = Vec::new();
    for word in instruction.raw_words() {
        let mut documents = instruction.here_documents.iter();
        if !documents.any(|document| document.opener == word) {
            paths.push(instruction.word(word)?);
        }
    }
    Ok(paths)
}
