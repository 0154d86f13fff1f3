//! What each instruction asks for.

use anyhow::{Context, bail, ensure};

use crate::Stage;
use crate::lines::Instruction;
use crate::words::{Word, split};

#[derive(Debug, PartialEq)]
pub enum Op {
    Run(Run),
    Copy(Box<Copy>),
    Env(Vec<(Word, Word)>),
    Arg(Vec<(String, Option<Word>)>),
    Workdir(Word),
    User(Word),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Healthcheck(Option<Command>),
    /// It describes a container, and changes nothing in a sandbox: all its ports can be reached, and all its disk lasts.
    Remark,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Shell(String),
    Words(Vec<String>),
    /// A here-document that names its own interpreter.
    Script(String),
}

#[derive(Debug, PartialEq)]
pub struct Run {
    pub command: Command,
    pub mounts: Vec<Mount>,
    pub offline: bool,
}

/// A place whose content is there for one `RUN`, and stays out of the result.
#[derive(Debug, Default, PartialEq)]
pub struct Mount {
    pub target: Word,
    /// With none it starts empty.
    pub source: Option<Word>,
    pub from: Option<Word>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Copy {
    pub is_add: bool,
    pub sources: Vec<Word>,
    /// By name.
    pub documents: Vec<(String, Word)>,
    pub destination: Word,
    pub from: Option<Word>,
    pub owner: Option<Word>,
    pub mode: Option<Word>,
    pub checksum: Option<Word>,
}

impl Instruction {
    fn word(&self, text: &str) -> anyhow::Result<Word> {
        Word::read(text, self.escape, true)
    }

    /// Takes them off the front.
    fn flags(&mut self, known: &[&str]) -> anyhow::Result<Vec<(String, String)>> {
        let mut flags = Vec::new();
        while let Some(flag) = split(&self.rest, self.escape)
            .first()
            .filter(|word| word.starts_with("--"))
        {
            let (name, value) = flag[2..].split_once('=').unwrap_or((&flag[2..], ""));
            ensure!(
                known.contains(&name),
                "`{} --{name}` is not supported",
                self.keyword
            );
            ensure!(flags.len() < 64, "it has too many flags");
            flags.push((name.to_owned(), value.to_owned()));
            self.rest = self.rest[flag.len()..].trim_start().into();
        }
        ensure!(
            !self.rest.is_empty(),
            "{} needs something after it",
            self.keyword
        );
        Ok(flags)
    }
}

fn command(text: &str) -> Command {
    serde_json::from_str(text).map_or_else(|_| Command::Shell(text.into()), Command::Words)
}

pub fn from(mut from: Instruction) -> anyhow::Result<Stage> {
    let platform = from
        .flags(&["platform"])?
        .pop()
        .map(|(_, value)| from.word(&value))
        .transpose()?;
    let (image, name) = match split(&from.rest, from.escape)[..] {
        [image] => (image, None),
        [image, link, name] if link.eq_ignore_ascii_case("as") => {
            (image, Some(name.to_lowercase()))
        }
        _ => bail!("write it as `FROM IMAGE` or `FROM IMAGE AS NAME`"),
    };
    Ok(Stage {
        line: from.line,
        from: from.word(image)?,
        platform,
        name,
        steps: Vec::new(),
    })
}

pub fn op(mut it: Instruction) -> anyhow::Result<Op> {
    match &*it.keyword {
        "RUN" => return run(it).map(Op::Run),
        "COPY" | "ADD" => return copy(it).map(|copy| Op::Copy(copy.into())),
        "HEALTHCHECK" => drop(it.flags(&[
            "interval",
            "timeout",
            "start-period",
            "start-interval",
            "retries",
        ])?),
        "ENV" | "ARG" | "WORKDIR" | "USER" | "SHELL" | "CMD" | "ENTRYPOINT" => drop(it.flags(&[])?),
        "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" => return Ok(Op::Remark),
        "ONBUILD" => bail!("ONBUILD is not supported"),
        other => {
            bail!(
                "`{}` is not an instruction",
                other
                    .chars()
                    .take(40)
                    .flat_map(char::escape_debug)
                    .collect::<String>()
            )
        }
    }
    let (words, (first, others)) = (
        split(&it.rest, it.escape),
        it.rest
            .split_once(char::is_whitespace)
            .unwrap_or((&it.rest, "")),
    );
    Ok(match &*it.keyword {
        "ENV" if !first.contains('=') && !others.is_empty() => {
            Op::Env(vec![(it.word(first)?, it.word(others.trim())?)])
        }
        "ENV" => {
            let pair = |word: &str| {
                let (name, value) = word
                    .split_once('=')
                    .filter(|(name, _)| !name.is_empty())
                    .context("write it as `ENV NAME=VALUE …`")?;
                anyhow::Ok((it.word(name)?, it.word(value)?))
            };
            Op::Env(words.into_iter().map(pair).collect::<Result<_, _>>()?)
        }
        "ARG" => {
            let argument = |word: &str| match word.split_once('=') {
                Some((name, default)) => anyhow::Ok((name.into(), Some(it.word(default)?))),
                None => Ok((word.into(), None)),
            };
            Op::Arg(words.into_iter().map(argument).collect::<Result<_, _>>()?)
        }
        "WORKDIR" => Op::Workdir(it.word(&it.rest)?),
        "USER" => Op::User(it.word(&it.rest)?),
        "SHELL" => match command(&it.rest) {
            Command::Words(words) if !words.is_empty() => Op::Shell(words),
            _ => bail!(r#"write it as `SHELL ["/bin/bash", "-c"]`"#),
        },
        "CMD" => Op::Cmd(command(&it.rest)),
        "ENTRYPOINT" => Op::Entrypoint(command(&it.rest)),
        _ if first.eq_ignore_ascii_case("none") => Op::Healthcheck(None),
        _ if first.eq_ignore_ascii_case("cmd") => Op::Healthcheck(Some(command(others.trim()))),
        _ => bail!("write it as `HEALTHCHECK CMD …` or `HEALTHCHECK NONE`"),
    })
}

fn run(mut it: Instruction) -> anyhow::Result<Run> {
    let (mut mounts, mut offline) = (Vec::new(), false);
    for (name, value) in it.flags(&["mount", "network"])? {
        match (&*name, &*value) {
            ("mount", _) => mounts.push(mount(&it, value.trim_matches('"'))?),
            (_, "none" | "default") => offline = value == "none",
            _ => bail!("`RUN --network={value}` is not supported"),
        }
    }
    let command = match &it.documents[..] {
        [] => command(&it.rest),
        [only] if only.opener == it.rest && only.content.starts_with("#!") => {
            Command::Script(only.content.clone())
        }
        [only] if only.opener == it.rest => Command::Shell(only.content.clone()),
        all => Command::Shell(format!(
            "{}\n{}",
            it.rest,
            all.iter()
                .map(|document| &*document.source)
                .collect::<String>()
        )),
    };
    Ok(Run {
        command,
        mounts,
        offline,
    })
}

fn mount(it: &Instruction, text: &str) -> anyhow::Result<Mount> {
    let options: Vec<_> = text
        .split(',')
        .map(|option| option.split_once('=').unwrap_or((option, "")))
        .collect();
    let kind = options
        .iter()
        .find(|(key, _)| *key == "type")
        .map_or("bind", |(_, kind)| kind);
    ensure!(
        ["bind", "cache", "tmpfs"].contains(&kind),
        "mounts of the type `{kind}` are not supported"
    );
    let mut mount = Mount {
        source: (kind == "bind").then(Word::default),
        ..Mount::default()
    };
    for (key, value) in options {
        match key {
            "target" | "dst" | "destination" => mount.target = it.word(value)?,
            "source" | "src" => mount.source = Some(it.word(value)?),
            "from" => mount.from = Some(it.word(value)?),
            // What is mounted is a copy that anyone may write, and that no other step shares.
            "type" | "id" | "sharing" | "ro" | "readonly" | "rw" | "readwrite" | "mode" | "uid"
            | "gid" | "size" => {}
            _ => bail!("a mount's `{key}` is not supported"),
        }
    }
    ensure!(mount.target != Word::default(), "a mount needs a `target`");
    Ok(mount)
}

fn copy(mut it: Instruction) -> anyhow::Result<Copy> {
    let mut copy = Copy {
        is_add: it.keyword == "ADD",
        ..Copy::default()
    };
    // `--link` is about how layers are stored.
    for (name, value) in it.flags(&[
        "chown",
        "chmod",
        "link",
        if copy.is_add { "checksum" } else { "from" },
    ])? {
        let value = Some(it.word(&value)?);
        match &*name {
            "chown" => copy.owner = value,
            "chmod" => copy.mode = value,
            "from" => copy.from = value,
            "checksum" => copy.checksum = value,
            _ => {}
        }
    }
    let mut words = match command(&it.rest) {
        Command::Words(words) => words
            .iter()
            .map(|word| Word::read(word, it.escape, false))
            .collect::<Result<Vec<_>, _>>()?,
        _ => {
            let paths = split(&it.rest, it.escape)
                .into_iter()
                .filter(|word| it.documents.iter().all(|document| document.opener != *word));
            paths.map(|word| it.word(word)).collect::<Result<_, _>>()?
        }
    };
    for document in &it.documents {
        let content = if document.is_quoted {
            Word::plain(&document.content)
        } else {
            Word::unquoted(&document.content)?
        };
        copy.documents.push((document.name.clone(), content));
    }
    let destination = words
        .pop()
        .filter(|_| words.len() + copy.documents.len() > 0);
    Ok(Copy {
        destination: destination
            .with_context(|| format!("{} needs a source and a destination", it.keyword))?,
        sources: words,
        ..copy
    })
}
