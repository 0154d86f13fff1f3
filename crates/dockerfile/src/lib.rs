//! Reads a Dockerfile into stages and steps, and packs the folder that it is built in. It runs nothing.
//!
//! All that can be known to be wrong without building is found here, so no step runs before a typo is reported.

mod context;
mod lines;
mod steps;
mod words;

use anyhow::{Context as _, ensure};

pub use context::Context;
pub use steps::{Command, Copy, Mount, Op, Run};
pub use words::{Variables, Word};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_STEPS: usize = 1000;
const MAX_STAGES: usize = 64;

#[derive(Debug, Default, PartialEq)]
pub struct Dockerfile {
    /// The `ARG`s before the first `FROM`.
    pub arguments: Vec<Step>,
    pub stages: Vec<Stage>,
}

#[derive(Debug, PartialEq)]
pub struct Stage {
    pub line: usize,
    pub from: Word,
    pub platform: Option<Word>,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// To show.
    pub text: String,
    pub op: Op,
}

/// What an error about a line starts with.
pub fn at(line: usize) -> String {
    format!("line {line} of the Dockerfile")
}

pub fn parse(text: &str) -> anyhow::Result<Dockerfile> {
    ensure!(text.len() <= MAX_BYTES, "a Dockerfile may be 1 MiB at most");
    let (mut file, instructions) = (Dockerfile::default(), lines::split(text)?);
    ensure!(
        instructions.len() <= MAX_STEPS,
        "a Dockerfile may have {MAX_STEPS} instructions"
    );
    for instruction in instructions {
        let line = instruction.line;
        file.add(instruction).with_context(|| at(line))?;
    }
    ensure!(!file.stages.is_empty(), "the Dockerfile has no FROM");
    Ok(file)
}

impl Dockerfile {
    /// Whether any step needs the build's folder.
    pub fn reads_context(&self) -> bool {
        self.stages
            .iter()
            .flat_map(|stage| &stage.steps)
            .any(|step| match &step.op {
                Op::Copy(copy) => copy.from.is_none() && !copy.sources.is_empty(),
                Op::Run(run) => run
                    .mounts
                    .iter()
                    .any(|mount| mount.from.is_none() && mount.source.is_some()),
                _ => false,
            })
    }

    fn add(&mut self, instruction: lines::Instruction) -> anyhow::Result<()> {
        if instruction.keyword == "FROM" {
            let stage = steps::from(instruction)?;
            ensure!(
                stage.name.is_none() || self.stages.iter().all(|other| other.name != stage.name),
                "another stage has this name"
            );
            ensure!(
                self.stages.len() < MAX_STAGES,
                "there may be {MAX_STAGES} stages"
            );
            self.stages.push(stage);
            return Ok(());
        }
        let text = format!(
            "{} {}",
            instruction.keyword,
            instruction
                .rest
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        );
        let step = Step {
            line: instruction.line,
            text,
            op: steps::op(instruction)?,
        };
        match self.stages.last_mut() {
            Some(stage) => stage.steps.push(step),
            None if matches!(step.op, Op::Arg(_)) => self.arguments.push(step),
            None => anyhow::bail!("only ARG may come before FROM"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ops(text: &str) -> Vec<Op> {
        parse(text)
            .unwrap()
            .stages
            .into_iter()
            .flat_map(|stage| stage.steps)
            .map(|step| step.op)
            .collect()
    }

    fn command(text: &str) -> Command {
        let Some(Op::Run(run)) = ops(&format!("FROM a\n{text}")).pop() else {
            panic!("{text}")
        };
        run.command
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "ARG V=1\nFROM a:$V AS b\nRUN echo a b\nCOPY <<END /f\nx\nEND\nENV A=1 B=2\n";
        for saved in [
            format!("\u{FEFF}{}", clean.replace('\n', "\r\n")),
            "arg V=1\n\n  from\ta:$V as B\nrun echo a \\ \n  # why\n\nb\ncopy <<END /f\nx\nEND\nenv A=1 \\\n  B=2"
                .into(),
            format!("# syntax=docker/dockerfile:1\n#  ESCAPE = \\\n# a comment \\\n{clean}"),
        ] {
            assert_eq!(ops(&saved), ops(clean), "{saved}");
        }
        assert_eq!(
            ops("# escape=`\nFROM a\nRUN echo a `\nb"),
            ops("FROM a\nRUN echo a b")
        );
    }

    #[test]
    fn here_documents_reach_the_shell_whole() {
        let shell = |text: &str| Command::Shell(text.into());
        assert_eq!(
            command("RUN <<EOF\n# kept\na \\\nb\nEOF"),
            shell("# kept\na \\\nb\n")
        );
        assert_eq!(
            command("RUN cat <<A >f && cat <<-'B'\n1\nA\n\t2\n\tB"),
            shell("cat <<A >f && cat <<-'B'\n1\nA\n\t2\n\tB\n")
        );
        assert_eq!(
            command("RUN <<EOF\n#!/bin/python\nx\nEOF"),
            Command::Script("#!/bin/python\nx\n".into())
        );
        assert_eq!(
            command("RUN echo '<<A' $((1 << 2)) <<<b"),
            shell("echo '<<A' $((1 << 2)) <<<b")
        );
        assert_eq!(command("RUN [ -f a ]"), shell("[ -f a ]"));
    }

    #[test]
    fn what_cannot_be_done_names_its_line() {
        for (text, expected) in [
            ("RUN a", "line 1 of the Dockerfile: only ARG"),
            (
                "FROM a\n\nRNU \\\n b",
                "line 3 of the Dockerfile: `RNU` is not an instruction",
            ),
            (
                "FROM a\nRUN <<EOF\nb",
                "line 2 of the Dockerfile: the here-document has no line `EOF`",
            ),
            (
                "FROM a\nRUN --mount=type=secret,id=a b",
                "line 2 of the Dockerfile: mounts of the type `secret`",
            ),
            (
                "FROM a\nCOPY --parents a b",
                "line 2 of the Dockerfile: `COPY --parents` is not supported",
            ),
            ("FROM a\nONBUILD RUN b", "line 2 of the Dockerfile: ONBUILD"),
            ("FROM a\nENV A=\"b", "line 2 of the Dockerfile: a quote"),
            (
                "FROM a\nWORKDIR ${A/b/c}",
                "line 2 of the Dockerfile: `${A/`",
            ),
            ("FROM a\nCOPY a", "line 2 of the Dockerfile: COPY needs"),
            (
                "# syntax=other/language\nFROM a",
                "line 1 of the Dockerfile: the syntax",
            ),
            ("# nothing", "has no FROM"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_parses_or_names_a_line(text in r#"((RUN|COPY|ENV|ARG|CMD|FROM|HEALTHCHECK) (--from=|<<|[ é$\{\}:\-=\\'"\[\]aA#]){0,12}\n(A\n)?){1,3}"#) {
            if let Err(error) = parse(&format!("FROM a\n{text}")) {
                prop_assert!(error.to_string().starts_with("line "), "{error:#}");
            }
        }
    }
}
