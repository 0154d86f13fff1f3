//! Builds those stages of a Dockerfile that its target needs.

mod arguments;
mod copy;
mod run;

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::{Context, ensure};
use dormouse_api::template::RecipeExtras;
use dormouse_arch::Arch;
use dormouse_dockerfile::{Command, Dockerfile, Op, Step, Variables, Word, at_line};
use dormouse_oci::{Data, Health, Tree};

use self::arguments::BuildArguments;
use super::BuildJob;
use super::draft::Draft;
use super::shell::absolute;

/// Where a here-document that names its interpreter lies while it runs.
const SCRIPT_PATH: &str = ".dormouse-step";

struct Builder<'a> {
    work: &'a BuildJob,
    file: &'a Dockerfile,
    /// The files of the user's folder.
    context: &'a Tree,
    arguments: BuildArguments<'a>,
    /// The stages that have been built, by index.
    finished: HashMap<usize, Draft>,
    /// The size of all here-documents so far. They are kept in memory.
    here_document_bytes: Cell<usize>,
}

/// A stage that is being built.
struct StageState {
    index: usize,
    draft: Draft,
    /// The values of the stage's `ARG`s so far.
    arguments: Variables,
    /// Whether this stage has had a `CMD`.
    has_cmd: bool,
}

impl BuildJob {
    /// `context` is a tar of the user's folder.
    pub(super) fn build_dockerfile(
        &self,
        text: &str,
        context: Option<Data>,
        extras: &RecipeExtras,
    ) -> anyhow::Result<Draft> {
        let file = dormouse_dockerfile::parse(text)?;
        let context = match context {
            Some(tar) => Tree::of(&tar).context("cannot use the build's folder")?,
            None => Tree::default(),
        };
        for name in arguments::undeclared(&file, &extras.build_args) {
            self.log
                .warn(format!("no ARG names `{name}`, so it has no effect"));
        }
        let arguments = BuildArguments::new(&file, &extras.build_args)?;
        let target = match &extras.target {
            Some(name) => find_stage(&file, file.stages.len(), name)
                .with_context(|| format!("no stage is named `{name}`"))?,
            None => file.stages.len() - 1,
        };

        let mut builder = Builder {
            work: self,
            file: &file,
            context: &context,
            arguments,
            finished: HashMap::new(),
            here_document_bytes: Cell::new(0),
        };
        builder.build_stage(target)
    }
}

impl Builder<'_> {
    /// Builds a stage, and before it the stages that it reads. Each is built only once.
    fn build_stage(&mut self, index: usize) -> anyhow::Result<Draft> {
        if let Some(draft) = self.finished.get(&index) {
            return Ok(draft.clone());
        }
        let file = self.file;
        let stage = &file.stages[index];

        let mut state = StageState {
            index,
            draft: self
                .load_stage_base(index)
                .with_context(|| at_line(stage.line))?,
            arguments: Variables::new(),
            has_cmd: false,
        };
        for step in &stage.steps {
            self.apply(&mut state, step)
                .with_context(|| at_line(step.line))?;
        }
        self.finished.insert(index, state.draft.clone());
        Ok(state.draft)
    }

    /// Loads what a stage's `FROM` names.
    fn load_stage_base(&mut self, index: usize) -> anyhow::Result<Draft> {
        let stage = &self.file.stages[index];
        let global = &self.arguments.global;
        if let Some(platform) = &stage.platform {
            let ours = Arch::guest().platform();
            ensure!(
                platform.expand(global)?.starts_with(ours),
                "sandboxes are {ours}, and no other platform can be built"
            );
        }

        let name = stage.from.expand(global)?;
        let draft = self.load_named(index, &name)?;
        let has_triggers = draft
            .image
            .config
            .on_build
            .as_ref()
            .is_some_and(|steps| !steps.is_empty());
        ensure!(
            !has_triggers,
            "the image has ONBUILD steps, which are not supported"
        );
        Ok(draft)
    }

    /// Loads a stage before the one at `before`, by its name or its number, or else an image.
    fn load_named(&mut self, before: usize, name: &str) -> anyhow::Result<Draft> {
        if let Some(index) = find_stage(self.file, before, name) {
            return self.build_stage(index);
        }
        match name.parse::<usize>() {
            Ok(index) if index < before => self.build_stage(index),
            _ if name == "scratch" => Ok(Draft::default()),
            _ => self.work.load_image(name),
        }
    }

    fn apply(&mut self, state: &mut StageState, step: &Step) -> anyhow::Result<()> {
        // A variable from `ENV` hides an `ARG` of the same name.
        let mut variables = state.arguments.clone();
        variables.extend(state.draft.variables());

        // The stages that a step reads are built first, so its own lines stay together in the log.
        let loaded = self.load_sources(state.index, &step.op, &variables)?;
        let sources: Vec<&Tree> = loaded
            .iter()
            .map(|tree| tree.as_ref().unwrap_or(self.context))
            .collect();
        self.work
            .log
            .info(format!("[line {}] {}", step.line, step.text));

        let draft = &mut state.draft;
        match &step.op {
            Op::Run(run) => self.run(draft, run, &sources, variables)?,
            Op::Copy(copy) => self.copy(draft, copy, sources[0], &variables)?,
            Op::Env(pairs) => {
                for (name, value) in pairs {
                    draft
                        .image
                        .config
                        .set(&name.expand(&variables)?, &value.expand(&variables)?)?;
                }
            }
            Op::Arg(declared) => {
                self.arguments
                    .declare(declared, &draft.variables(), &mut state.arguments)?;
            }
            Op::Workdir(path) => {
                let from = absolute(draft.workdir().unwrap_or("/"), "/");
                draft.set_workdir(&path.expand(&variables)?, &from)?;
            }
            Op::User(user) => draft.image.config.user = Some(user.expand(&variables)?),
            Op::Shell(shell) => draft.image.config.shell = Some(shell.clone()),
            Op::Cmd(command) => {
                draft.image.config.cmd = Some(argv_of(draft, command));
                draft.has_own_command = true;
                state.has_cmd = true;
            }
            Op::Entrypoint(command) => {
                // An inherited CMD was meant for the inherited entry point.
                if !state.has_cmd {
                    draft.image.config.cmd = None;
                }
                draft.image.config.entrypoint = Some(argv_of(draft, command));
                draft.has_own_command = true;
            }
            Op::Healthcheck(command) => set_health_check(draft, command.as_ref()),
            Op::Ignored => {}
        }
        Ok(())
    }

    /// Loads the files that a `COPY`, or each mount of a `RUN`, names with `from`.
    ///
    /// `None` stands for one that names nothing, and so reads the user's folder.
    fn load_sources(
        &mut self,
        stage: usize,
        op: &Op,
        variables: &Variables,
    ) -> anyhow::Result<Vec<Option<Tree>>> {
        let names: Vec<&Option<Word>> = match op {
            Op::Copy(copy) => vec![&copy.from],
            Op::Run(run) => run.mounts.iter().map(|mount| &mount.from).collect(),
            _ => Vec::new(),
        };
        let mut trees = Vec::new();
        for name in names {
            let tree = match expand_optional(name, variables)? {
                Some(name) => Some(self.load_named(stage, &name)?.image.tree),
                None => None,
            };
            trees.push(tree);
        }
        Ok(trees)
    }
}

/// Finds a stage by its name, among those before the one at `before`.
fn find_stage(file: &Dockerfile, before: usize, name: &str) -> Option<usize> {
    file.stages[..before].iter().position(|stage| {
        stage
            .name
            .as_ref()
            .is_some_and(|known| known.eq_ignore_ascii_case(name))
    })
}

fn expand_optional(word: &Option<Word>, variables: &Variables) -> anyhow::Result<Option<String>> {
    word.as_ref().map(|word| word.expand(variables)).transpose()
}

/// The arguments that run a command, with the draft's `SHELL` if it is in shell form.
fn argv_of(draft: &Draft, command: &Command) -> Vec<String> {
    match command {
        Command::Shell(text) => {
            let shell = draft.image.config.shell.clone();
            let mut argv = shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
            argv.push(text.clone());
            argv
        }
        Command::Exec(words) => words.clone(),
        Command::Script(_) => vec![format!("/{SCRIPT_PATH}")],
    }
}

/// No command stands for `HEALTHCHECK NONE`.
fn set_health_check(draft: &mut Draft, command: Option<&Command>) {
    let test = command.map(|command| {
        let mut test = vec!["CMD".to_owned()];
        test.extend(argv_of(draft, command));
        test
    });
    draft.image.config.healthcheck = Some(Health { test });
}
