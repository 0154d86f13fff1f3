//! Builds the stages of a Dockerfile that its target needs.

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::{Context, ensure};
use dormouse_api::template::RecipeExtras;
use dormouse_arch::Arch;
use dormouse_dockerfile::{Command, Copy, Dockerfile, Op, Variables, Word, at};
use dormouse_oci::{Checked, Data, Health, Image, Inode, Kind, Ownership, Tree};

use super::run::Run;
use super::{Made, Work, absolute, accounts};

const MAX_DOCUMENTS: usize = 16 << 20;
/// Where a here-document that names its interpreter is while it runs.
const SCRIPT: &str = ".dormouse-step";

struct Builder<'a> {
    work: &'a Work,
    file: &'a Dockerfile,
    context: &'a Tree,
    given: &'a Variables,
    /// Those before the first `FROM`.
    global: Variables,
    done: HashMap<usize, Made>,
    /// The bytes of here-documents, which are kept in memory.
    written: Cell<usize>,
}

impl Work {
    pub(super) fn follow_dockerfile(
        &self,
        text: &str,
        context: Option<Data>,
        ours: &RecipeExtras,
    ) -> anyhow::Result<Made> {
        let file = dormouse_dockerfile::parse(text)?;
        let context = context
            .map(|tar| Tree::of(&tar))
            .transpose()
            .context("cannot use the build's folder")?
            .unwrap_or_default();
        let arch = Arch::guest();
        let platform = [
            ("PLATFORM", arch.platform()),
            ("OS", "linux"),
            ("ARCH", arch.debian()),
            ("VARIANT", ""),
        ];
        let mut global: Variables = ["TARGET", "BUILD"]
            .iter()
            .flat_map(|side| platform.map(|(name, value)| (format!("{side}{name}"), value.into())))
            .collect();
        let mut unused = ours.build_args.clone();
        for step in file
            .arguments
            .iter()
            .chain(file.stages.iter().flat_map(|stage| &stage.steps))
        {
            if let Op::Arg(arguments) = &step.op {
                arguments
                    .iter()
                    .for_each(|(name, _)| drop(unused.remove(name)));
            }
        }
        unused.keys().for_each(|name| {
            self.log
                .warn(format!("no ARG names `{name}`, so it has no effect"))
        });
        for step in &file.arguments {
            if let Op::Arg(arguments) = &step.op {
                let before = global.clone();
                declare(arguments, &ours.build_args, &before, &before, &mut global)
                    .with_context(|| at(step.line))?;
            }
        }
        let last = match &ours.target {
            Some(target) => stage_named(&file, file.stages.len(), target)
                .with_context(|| format!("no stage is named `{target}`"))?,
            None => file.stages.len() - 1,
        };
        Builder {
            work: self,
            file: &file,
            context: &context,
            given: &ours.build_args,
            global,
            done: HashMap::new(),
            written: Cell::new(0),
        }
        .stage(last)
    }
}

fn stage_named(file: &Dockerfile, before: usize, name: &str) -> Option<usize> {
    file.stages[..before].iter().position(|stage| {
        stage
            .name
            .as_ref()
            .is_some_and(|known| known.eq_ignore_ascii_case(name))
    })
}

fn declare(
    arguments: &[(String, Option<Word>)],
    given: &Variables,
    known: &Variables,
    global: &Variables,
    scope: &mut Variables,
) -> anyhow::Result<()> {
    let mut visible: Variables = scope.clone().into_iter().chain(known.clone()).collect();
    for (name, default) in arguments {
        let value = match (given.get(name), default) {
            (Some(value), _) => Some(value.clone()),
            (None, Some(default)) => Some(default.expand(&visible)?),
            (None, None) => global.get(name).cloned(),
        };
        let Some(value) = value else { continue };
        visible.insert(name.clone(), known.get(name).unwrap_or(&value).clone());
        scope.insert(name.clone(), value);
        dormouse_oci::check_variables(scope.iter().map(|(name, value)| name.len() + value.len()))?;
    }
    Ok(())
}

fn words(made: &Made, command: &Command) -> Vec<String> {
    let shell = || {
        made.image
            .config
            .shell
            .clone()
            .unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()])
    };
    match command {
        Command::Shell(text) => [shell(), vec![text.clone()]].concat(),
        Command::Words(words) => words.clone(),
        Command::Script(_) => vec![format!("/{SCRIPT}")],
    }
}

/// `has_cmd` is whether this stage has set one.
fn set_command(made: &mut Made, op: &Op, has_cmd: &mut bool) {
    match op {
        Op::Shell(shell) => made.image.config.shell = Some(shell.clone()),
        Op::Cmd(command) => {
            (made.image.config.cmd, made.has_command, *has_cmd) =
                (Some(words(made, command)), true, true)
        }
        Op::Entrypoint(command) => {
            // The image's CMD was for the image's own entry point.
            made.image.config.cmd.take_if(|_| !*has_cmd);
            (made.image.config.entrypoint, made.has_command) = (Some(words(made, command)), true);
        }
        Op::Healthcheck(command) => {
            let test = command
                .as_ref()
                .map(|command| [vec!["CMD".into()], words(made, command)].concat());
            made.image.config.healthcheck = Some(Health { test });
        }
        _ => {}
    }
}

impl Builder<'_> {
    fn stage(&mut self, index: usize) -> anyhow::Result<Made> {
        if let Some(made) = self.done.get(&index) {
            return Ok(made.clone());
        }
        let stage = &self.file.stages[index];
        let mut begin = || {
            let platform = stage
                .platform
                .as_ref()
                .map(|word| word.expand(&self.global))
                .transpose()?;
            let ours = Arch::guest().platform();
            ensure!(
                platform.is_none_or(|platform| platform.starts_with(ours)),
                "sandboxes are {ours}, and no other platform can be built"
            );
            let made = self.named(index, &stage.from.expand(&self.global)?)?;
            ensure!(
                made.image
                    .config
                    .on_build
                    .as_ref()
                    .is_none_or(Vec::is_empty),
                "the image has ONBUILD steps, which are not supported"
            );
            Ok(made)
        };
        let (mut made, mut arguments, mut has_cmd) = (
            begin().with_context(|| at(stage.line))?,
            Variables::new(),
            false,
        );
        for step in &stage.steps {
            // The stages that a step reads are built first, so that its own lines stay together in the log.
            let known: Variables = arguments
                .clone()
                .into_iter()
                .chain(made.variables())
                .collect();
            let sources: Vec<_> = match &step.op {
                Op::Copy(copy) => vec![&copy.from],
                Op::Run(run) => run.mounts.iter().map(|mount| &mount.from).collect(),
                _ => Vec::new(),
            };
            let tree = |from: &Option<Word>| {
                from.as_ref()
                    .map(|from| anyhow::Ok(self.named(index, &from.expand(&known)?)?.image.tree))
                    .transpose()
            };
            let others = sources
                .into_iter()
                .map(tree)
                .collect::<Result<Vec<_>, _>>()
                .with_context(|| at(step.line))?;
            let trees: Vec<_> = others
                .iter()
                .map(|tree| tree.as_ref().unwrap_or(self.context))
                .collect();
            self.work
                .log
                .say(format!("[line {}] {}", step.line, step.text));
            let config = &mut made.image.config;
            let done = match &step.op {
                Op::Run(run) => self.run(&mut made, run, &trees, known),
                Op::Copy(copy) => self.copy(&mut made, copy, trees[0], &known),
                Op::Env(pairs) => pairs.iter().try_for_each(|(name, value)| {
                    config.set(&name.expand(&known)?, &value.expand(&known)?)
                }),
                Op::Arg(declared) => declare(
                    declared,
                    self.given,
                    &made.variables(),
                    &self.global,
                    &mut arguments,
                ),
                Op::Workdir(path) => path.expand(&known).and_then(|path| {
                    made.enter(&path, &absolute(made.workdir().unwrap_or("/"), "/"))
                }),
                Op::User(user) => user.expand(&known).map(|user| config.user = Some(user)),
                Op::Shell(_) | Op::Cmd(_) | Op::Entrypoint(_) | Op::Healthcheck(_) | Op::Remark => {
                    set_command(&mut made, &step.op, &mut has_cmd);
                    Ok(())
                }
            };
            done.with_context(|| at(step.line))?;
        }
        self.done.insert(index, made.clone());
        Ok(made)
    }

    /// An earlier stage by its name or number, or else an image.
    fn named(&mut self, before: usize, name: &str) -> anyhow::Result<Made> {
        match stage_named(self.file, before, name)
            .or(name.parse().ok().filter(|&index| index < before))
        {
            Some(index) => self.stage(index),
            None if name == "scratch" => Ok(Made::default()),
            None => self.work.image(name),
        }
    }

    fn run(
        &self,
        made: &mut Made,
        run: &dormouse_dockerfile::Run,
        trees: &[&Tree],
        env: Variables,
    ) -> anyhow::Result<()> {
        let (user, cwd, argv) = (
            made.user().to_owned(),
            made.workdir().unwrap_or("/").to_owned(),
            words(made, &run.command),
        );
        let image = &mut made.image;
        image.tree.make_folder(cwd.as_bytes(), (0, 0))?;
        let (before, mut places) = (image.tree.clone(), Vec::new());
        if let Command::Script(text) = &run.command {
            image.tree.write_file(SCRIPT, &**text, 0o755)?;
            image.advance(text);
            places.push(SCRIPT.into());
        }
        for (mount, tree) in run.mounts.iter().zip(trees) {
            let place = image
                .tree
                .resolve(absolute(&mount.target.expand(&env)?, &cwd))?;
            ensure!(
                !place.is_empty(),
                "a mount cannot cover the root; set a WORKDIR first"
            );
            image.tree.remove(&place);
            image
                .tree
                .put(&place, Inode::new(Kind::Folder, 0o1777).into())?;
            image.advance(&format!("mount {place:?}"));
            if let Some(source) = &mount.source {
                let from = tree.resolve(source.expand(&env)?)?;
                image.advance(&tree.source(&from, false)?.fingerprint()?);
                image.tree.graft(&place, tree, &from)?;
            }
            places.push(place);
        }
        self.work.run(
            image,
            &Run {
                argv,
                env,
                user: &user,
                cwd: Some(&cwd),
                offline: run.offline,
            },
        )?;
        places
            .iter()
            .try_for_each(|place| image.tree.graft(place, &before, place))
    }

    fn copy(
        &self,
        made: &mut Made,
        copy: &Copy,
        from: &Tree,
        known: &Variables,
    ) -> anyhow::Result<()> {
        let expand = |word: &Option<Word>| word.as_ref().map(|word| word.expand(known)).transpose();
        let octal = |mode: String| {
            u32::from_str_radix(&mode, 8)
                .ok()
                .filter(|&mode| mode <= 0o7777)
                .context("`--chmod` takes an octal mode, as 755")
        };
        let owner = expand(&copy.owner)?
            .map(|owner| accounts::ids(&made.image.tree, &owner))
            .transpose()?;
        let own = Ownership {
            owner,
            mode: expand(&copy.mode)?.map(octal).transpose()?,
        };
        // What comes from the user's folder is root's, and what comes from an image stays as it is.
        let plain = Ownership {
            owner: owner.or(copy.from.is_none().then_some((0, 0))),
            ..own
        };
        let (to, image) = (
            absolute(
                &copy.destination.expand(known)?,
                made.workdir().unwrap_or("/"),
            ),
            &mut made.image,
        );

        let (mut sources, mut loose) = (Vec::new(), Tree::default());
        for path in copy.sources.iter().map(|word| word.expand(known)) {
            match path? {
                url if copy.is_add && (url.contains("://") || url.starts_with("git@")) => {
                    let name = url
                        .split(['?', '#'])
                        .next()
                        .unwrap_or_default()
                        .rsplit('/')
                        .next()
                        .filter(|name| !name.is_empty());
                    let data = self
                        .download(&url, expand(&copy.checksum)?)
                        .with_context(|| format!("cannot download {url}"))?;
                    loose.put(
                        name.unwrap_or("download").as_bytes(),
                        Inode::new(Kind::File(data), 0o600).into(),
                    )?;
                }
                _ if copy.checksum.is_some() => anyhow::bail!("`--checksum` is for a URL"),
                path if copy.from.is_some() => sources.extend(from.find(&path)?),
                path => sources.extend(from.find(&path).context(
                    "it must be in the build's folder, and not left out by .dockerignore",
                )?),
            }
        }
        for (name, content) in &copy.documents {
            let content = content.expand(known)?;
            self.written.update(|bytes| bytes + content.len());
            ensure!(
                self.written.get() <= MAX_DOCUMENTS,
                "here-documents may expand to {} MiB together",
                MAX_DOCUMENTS >> 20
            );
            loose.write_file(name, content, 0o644)?;
        }
        let mut files = Vec::new();
        for source in sources {
            match source
                .data()
                .filter(|_| copy.is_add)
                .map(|data| self.archive(data))
                .transpose()?
                .flatten()
            {
                Some(tree) => unpack(image, &tree, &to, own)?,
                None => files.push(source),
            }
        }
        files.extend(loose.find("*")?);
        if files.is_empty() {
            Ok(())
        } else {
            image.copy(&files, &to, plain)
        }
    }

    fn download(&self, url: &str, checksum: Option<String>) -> anyhow::Result<Data> {
        let is_git = url
            .split('#')
            .next()
            .is_some_and(|url| url.ends_with(".git"));
        ensure!(
            url.starts_with("http") && !is_git,
            "ADD takes only files over HTTPS; clone a repository with RUN"
        );
        let body = dormouse_oci::fetch(self.work, url)?;
        match checksum {
            Some(digest) => self.work.blobs.hold(Checked::new(body, &digest)?),
            None => self.work.blobs.hold(body),
        }
    }

    /// `None` if it is no tar, plain or compressed.
    fn archive(&self, data: &Data) -> anyhow::Result<Option<Tree>> {
        let tar = if data.is_compressed() {
            self.work.blobs.put(None, data.clone())?
        } else {
            data.clone()
        };
        tar.is_tar().then(|| Tree::of(&tar)).transpose()
    }
}

fn unpack(image: &mut Image, archive: &Tree, to: &str, ownership: Ownership) -> anyhow::Result<()> {
    image.copy(&[archive.source(b"", false)?], &format!("{to}/"), ownership)
}
