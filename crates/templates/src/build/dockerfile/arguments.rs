//! Works out the values of a Dockerfile's `ARG`s. No I/O.

use anyhow::Context;
use dormouse_arch::Arch;
use dormouse_dockerfile::{Dockerfile, Op, Variables, Word, at_line};

pub struct BuildArguments<'a> {
    /// The values that the user has given with `--build-arg`.
    given: &'a Variables,
    /// The `ARG`s before the first `FROM`, and those that describe the platform.
    pub global: Variables,
}

impl<'a> BuildArguments<'a> {
    /// Evaluates the `ARG`s before the first `FROM`.
    pub fn new(file: &Dockerfile, given: &'a Variables) -> anyhow::Result<Self> {
        let mut arguments = Self {
            given,
            global: platform_arguments(),
        };
        for step in &file.arguments {
            let Op::Arg(declared) = &step.op else {
                continue;
            };
            let mut global = arguments.global.clone();
            arguments
                .declare(declared, &arguments.global, &mut global)
                .with_context(|| at_line(step.line))?;
            arguments.global = global;
        }
        Ok(arguments)
    }

    /// Adds the names of one `ARG` instruction, each with its default if it has one, to `scope`.
    ///
    /// A default may refer to what is in `scope` and in `overrides`, and the second wins.
    pub fn declare(
        &self,
        declared: &[(String, Option<Word>)],
        overrides: &Variables,
        scope: &mut Variables,
    ) -> anyhow::Result<()> {
        let mut visible = scope.clone();
        visible.extend(overrides.clone());

        for (name, default) in declared {
            let value = match (self.given.get(name), default, self.global.get(name)) {
                (Some(given), _, _) => given.clone(),
                (None, Some(default), _) => default.expand(&visible)?,
                (None, None, Some(global)) => global.clone(),
                (None, None, None) => continue,
            };
            if !overrides.contains_key(name) {
                visible.insert(name.clone(), value.clone());
            }
            scope.insert(name.clone(), value);

            let sizes = scope.iter().map(|(name, value)| name.len() + value.len());
            dormouse_oci::check_variables(sizes)?;
        }
        Ok(())
    }
}

/// The arguments that Docker defines by itself, such as `TARGETARCH`.
fn platform_arguments() -> Variables {
    let arch = Arch::guest();
    let mut arguments = Variables::new();
    for side in ["TARGET", "BUILD"] {
        arguments.insert(format!("{side}PLATFORM"), arch.platform().into());
        arguments.insert(format!("{side}OS"), "linux".into());
        arguments.insert(format!("{side}ARCH"), arch.debian().into());
        arguments.insert(format!("{side}VARIANT"), String::new());
    }
    arguments
}

/// The names that the user has given a value, and that no `ARG` declares.
pub fn undeclared(file: &Dockerfile, given: &Variables) -> Vec<String> {
    let mut unused = given.clone();
    let stage_steps = file.stages.iter().flat_map(|stage| &stage.steps);
    for step in file.arguments.iter().chain(stage_steps) {
        if let Op::Arg(declared) = &step.op {
            for (name, _) in declared {
                unused.remove(name);
            }
        }
    }
    unused.into_keys().collect()
}
