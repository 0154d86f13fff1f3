//! Reads a Dockerfile into stages and steps, and packs the folder that it is built in. It runs
//! nothing.
//!
//! All that can be known to be wrong without building is found here, so no step runs before a typo
//! is reported.
//!
//! The crate `parse-dockerfile` (0.1.9) cannot stand in for this parser. In a `RUN` it reads only
//! one here-document, and only as the first word, so it misreads `RUN cat <<EOF >file`. It also
//! leaves the pairs of `ENV` and `ARG`, quotes, variables and mounts to its caller.

mod context;
mod lines;
mod steps;
mod words;

use anyhow::{Context as _, bail, ensure};

pub use context::Context;
pub use lines::at_line;
pub use steps::{Command, Copy, Mount, Op, Run};
pub use words::{Variables, Word};

use crate::lines::{Instruction, split_instructions};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 1000;
const MAX_STAGES: usize = 64;

#[derive(Debug, Default, PartialEq)]
pub struct Dockerfile {
    /// The `ARG`s before the first `FROM`.
    pub arguments: Vec<Step>,
    pub stages: Vec<Stage>,
}

/// A `FROM`, and the steps up to the next.
#[derive(Debug, PartialEq)]
pub struct Stage {
    pub line: usize,
    /// The image or earlier stage that this one starts from.
    pub from: Word,
    pub platform: Option<Word>,
    /// The name after `AS`, in lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// The instruction on one line, for a build's log.
    pub text: String,
    pub op: Op,
}

pub fn parse(text: &str) -> anyhow::Result<Dockerfile> {
    ensure!(text.len() <= MAX_BYTES, "a Dockerfile may be 1 MiB at most");
    let instructions = split_instructions(text)?;
    ensure!(
        instructions.len() <= MAX_INSTRUCTIONS,
        "a Dockerfile may have {MAX_INSTRUCTIONS} instructions"
    );

    let mut file = Dockerfile::default();
    for instruction in instructions {
        let line = instruction.line;
        let added = if instruction.keyword == "FROM" {
            file.add_stage(instruction)
        } else {
            file.add_step(instruction)
        };
        added.with_context(|| at_line(line))?;
    }
    ensure!(!file.stages.is_empty(), "the Dockerfile has no FROM");
    Ok(file)
}

impl Dockerfile {
    /// Whether any step needs the build's folder.
    pub fn reads_context(&self) -> bool {
        let mut steps = self.stages.iter().flat_map(|stage| &stage.steps);
        steps.any(|step| step.op.reads_context())
    }

    fn add_stage(&mut self, from: Instruction) -> anyhow::Result<()> {
        let stage = Stage::parse(from)?;
        let is_name_taken =
            stage.name.is_some() && self.stages.iter().any(|other| other.name == stage.name);
        ensure!(!is_name_taken, "another stage has this name");
        ensure!(
            self.stages.len() < MAX_STAGES,
            "there may be {MAX_STAGES} stages"
        );
        self.stages.push(stage);
        Ok(())
    }

    fn add_step(&mut self, instruction: Instruction) -> anyhow::Result<()> {
        let step = Step {
            line: instruction.line,
            text: instruction.on_one_line(),
            op: Op::parse(instruction)?,
        };
        match self.stages.last_mut() {
            Some(stage) => stage.steps.push(step),
            None if matches!(step.op, Op::Arg(_)) => self.arguments.push(step),
            None => bail!("only ARG may come before FROM"),
        }
        Ok(())
    }
}

impl Stage {
    fn parse(mut from: Instruction) -> anyhow::Result<Self> {
        let flags = from.take_flags(&["platform"])?;
        let platform = match flags.last() {
            Some(flag) => Some(from.word(&flag.value)?),
            None => None,
        };
        let (image, name) = match from.raw_words()[..] {
            [image] => (image, None),
            [image, keyword, name] if keyword.eq_ignore_ascii_case("as") => {
                (image, Some(name.to_lowercase()))
            }
            _ => bail!("write it as `FROM IMAGE` or `FROM IMAGE AS NAME`"),
        };
        Ok(Self {
            line: from.line,
            from: from.word(image)?,
            platform,
            name,
            steps: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PLAIN: &str =
        "ARG V=1\nFROM a:$V AS b\nRUN echo a b\nCOPY <<END /f\nx\nEND\nENV A=1 B=2\n";
    const RANDOM_INSTRUCTIONS: &str = concat!(
        r#"((RUN|COPY|ENV|ARG|CMD|FROM|HEALTHCHECK) "#,
        r#"(--from=|<<|[ é$\{\}:\-=\\'"\[\]aA#]){0,12}\n(A\n)?){1,3}"#,
    );

    fn ops(text: &str) -> Vec<Op> {
        let stages = parse(text).unwrap().stages;
        let steps = stages.into_iter().flat_map(|stage| stage.steps);
        steps.map(|step| step.op).collect()
    }

    /// The command of one `RUN`.
    fn command(run: &str) -> Command {
        let Some(Op::Run(parsed)) = ops(&format!("FROM a\n{run}")).pop() else {
            panic!("no RUN in {run}");
        };
        parsed.command
    }

    fn shell(text: &str) -> Command {
        Command::Shell(text.to_owned())
    }

    #[track_caller]
    fn assert_refused(text: &str, line: usize, reason: &str) {
        let error = format!("{:#}", parse(text).unwrap_err());
        let expected = format!("line {line} of the Dockerfile: {reason}");
        assert!(error.starts_with(&expected), "{error}");
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let saved = format!("\u{FEFF}{}", PLAIN.replace('\n', "\r\n"));
        assert_eq!(ops(&saved), ops(PLAIN));
    }

    #[test]
    fn a_file_reads_the_same_however_it_is_laid_out() {
        let loose = "arg V=1\n\n  from\ta:$V as B\nrun echo a \\ \n  # why\n\nb\n\
            copy <<END /f\nx\nEND\nenv A=1 \\\n  B=2";
        assert_eq!(ops(loose), ops(PLAIN));
    }

    #[test]
    fn the_usual_directives_change_nothing() {
        let directives = "# syntax=docker/dockerfile:1\n#  ESCAPE = \\\n# a comment \\\n";
        assert_eq!(ops(&format!("{directives}{PLAIN}")), ops(PLAIN));
    }

    #[test]
    fn a_directive_changes_the_escape() {
        assert_eq!(
            ops("# escape=`\nFROM a\nRUN echo a `\nb"),
            ops("FROM a\nRUN echo a b")
        );
    }

    #[test]
    fn a_no_break_space_between_words_is_a_space() {
        let plain = "FROM a AS b\nENV A=1 \\ \nB=2\nCMD [\"a\", \"b\"]";
        assert_eq!(ops(&plain.replace(' ', "\u{A0}")), ops(plain));
    }

    #[test]
    fn a_no_break_space_in_a_value_is_kept() {
        let words = vec!["\"\u{A0}".to_owned()];
        assert_eq!(command("RUN [\"\\\"\u{A0}\"]"), Command::Exec(words));
    }

    #[test]
    fn here_documents_reach_the_shell_whole() {
        assert_eq!(
            command("RUN <<EOF\n# kept\na \\\nb\nEOF"),
            shell("# kept\na \\\nb\n")
        );
        assert_eq!(
            command("RUN cat <<A >f && cat <<-'B'\n1\nA\n\t2\n\tB"),
            shell("cat <<A >f && cat <<-'B'\n1\nA\n\t2\n\tB\n")
        );
    }

    #[test]
    fn a_here_document_may_name_its_interpreter() {
        assert_eq!(
            command("RUN <<EOF\n#!/bin/python\nx\nEOF"),
            Command::Script("#!/bin/python\nx\n".into())
        );
    }

    #[test]
    fn shell_syntax_is_not_taken_for_a_here_document_or_for_json() {
        assert_eq!(
            command("RUN echo '<<A' $((1 << 2)) <<<b"),
            shell("echo '<<A' $((1 << 2)) <<<b")
        );
        assert_eq!(command("RUN [ -f a ]"), shell("[ -f a ]"));
    }

    #[test]
    fn a_mistake_names_its_line() {
        assert_refused("RUN a", 1, "only ARG");
        assert_refused("FROM a\n\nRNU \\\n b", 3, "`RNU` is not an instruction");
        assert_refused(
            "FROM a\nRUN <<EOF\nb",
            2,
            "the here-document has no line `EOF`",
        );
        assert_refused("FROM a\nENV A=\"b", 2, "a quote");
        assert_refused("FROM a\nCOPY a", 2, "COPY needs");
    }

    #[test]
    fn what_is_not_supported_names_its_line() {
        assert_refused(
            "FROM a\nRUN --mount=type=secret,id=a b",
            2,
            "mounts of the type `secret`",
        );
        assert_refused(
            "FROM a\nCOPY --parents a b",
            2,
            "`COPY --parents` is not supported",
        );
        assert_refused("FROM a\nONBUILD RUN b", 2, "ONBUILD");
        assert_refused("FROM a\nWORKDIR ${A/b/c}", 2, "`${A/`");
        assert_refused("# syntax=other/language\nFROM a", 1, "the syntax");
    }

    #[test]
    fn a_file_needs_a_stage() {
        let error = parse("# nothing").unwrap_err();
        assert_eq!(error.to_string(), "the Dockerfile has no FROM");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_parses_or_names_a_line(text in RANDOM_INSTRUCTIONS) {
            if let Err(error) = parse(&format!("FROM a\n{text}")) {
                prop_assert!(error.to_string().starts_with("line "), "{error:#}");
            }
        }
    }
}
