//! The steps of E2B's template builder, with the habits of E2B's sandboxes.

use anyhow::{Context, bail};
use dormouse_api::template::{Recipe, Step};
use dormouse_dockerfile::Word;
use dormouse_link::message::{Failure, FailureKind};
use dormouse_oci::{Image, Inode, Ownership, Tree, join};

use super::run::Run;
use super::{Made, Work, absolute, accounts, finish, given, upload_key};

const USER: &str = "user";
const TOOLS: &str = include_str!("../../../../recipes/e2b/tools.sh");
const SUDOERS: &str = include_str!("../../../../recipes/base/sudoers");

fn has(tree: &Tree, program: &str) -> bool {
    super::PATH
        .split(':')
        .any(|folder| tree.file(format!("{folder}/{program}")).is_some())
}

/// Where its relative paths start.
fn here(made: &Made) -> String {
    let home = || accounts::find(&made.image.tree, made.user()).map(|account| account.home);
    made.workdir()
        .map(Into::into)
        .or_else(home)
        .unwrap_or("/".into())
}

fn open_to_all(image: &mut Image, folder: &str) -> anyhow::Result<()> {
    image.tree.make_folder(folder.as_bytes(), (0, 0))?;
    let top = image.tree.resolve(folder)?;
    let inside = image
        .tree
        .within(&top)
        .map(|(path, inode)| (join(&top, path), inode));
    let all = inside
        .chain(image.tree.get(&top).map(|inode| (top.clone(), inode)))
        .filter(|(_, inode)| inode.is_folder());
    let opened: Vec<_> = all
        .map(|(path, inode)| {
            (
                path,
                Inode {
                    mode: 0o777,
                    ..Inode::clone(inode)
                },
            )
        })
        .collect();
    opened
        .into_iter()
        .try_for_each(|(path, inode)| image.tree.put(&path, inode.into()))
}

impl Work {
    pub(super) fn follow_steps(&self, recipe: &Recipe) -> anyhow::Result<Made> {
        let mut made = self.base(recipe)?;
        if given(&recipe.from_image).is_some() {
            self.provision(&mut made)?;
        }
        for (number, step) in (1..).zip(&recipe.steps) {
            self.step.replace(format!("{number}"));
            self.fresh.set(self.fresh.get() || step.force == Some(true));
            // A variable's value may be a key.
            let shown: Vec<_> = step
                .args
                .iter()
                .step_by(if step.kind == "ENV" { 2 } else { 1 })
                .map(String::as_str)
                .collect();
            self.log.say(format!(
                "[{number}/{}] {} {}",
                recipe.steps.len(),
                step.kind,
                shown.join(" ").trim_end()
            ));
            self.take_step(&mut made, step)?;
        }
        Ok(made)
    }

    fn provision(&self, made: &mut Made) -> anyhow::Result<()> {
        let tree = &made.image.tree;
        let can_install = ["apt-get", "apk", "dnf", "pacman"]
            .iter()
            .any(|manager| has(tree, manager));
        if can_install
            && !["bash", "sudo", "curl", "git", "pgrep", "ss"]
                .iter()
                .all(|tool| has(tree, tool))
        {
            self.log
                .say("installing the tools that E2B's sandboxes have");
            let run = Run {
                argv: ["/bin/sh", "-c", TOOLS].map(Into::into).into(),
                env: made.variables(),
                user: "root",
                cwd: Some("/"),
                offline: false,
            };
            if let Err(error) = self.run(&mut made.image, &run) {
                self.make_do(
                    error.context("cannot install the tools"),
                    "the build goes on without them",
                )?;
            }
        }
        accounts::add(&mut made.image, USER)?;
        made.image
            .tree
            .write_file("etc/sudoers.d/user", SUDOERS, 0o440)?;
        ["/usr/local", "/code"]
            .iter()
            .try_for_each(|folder| open_to_all(&mut made.image, folder))?;
        made.image.advance(SUDOERS);
        (made.image.config.user, made.image.config.working_dir) = (Some(USER.into()), None);
        Ok(())
    }

    fn take_step(&self, made: &mut Made, step: &Step) -> anyhow::Result<()> {
        let optional = |place: usize| {
            step.args
                .get(place)
                .map(String::as_str)
                .filter(|text| !text.is_empty())
        };
        match (&*step.kind, &step.args[..]) {
            ("RUN", [command, ..]) => {
                let (user, cwd) = (
                    optional(1).unwrap_or(made.user()).to_owned(),
                    made.workdir().map(str::to_owned),
                );
                let argv = finish::login_shell(&made.image.tree, command);
                let run = Run {
                    argv,
                    env: made.variables(),
                    user: &user,
                    cwd: cwd.as_deref(),
                    offline: false,
                };
                // Programs and their tests know E2B's wording.
                let ran =
                    self.run(&mut made.image, &run)
                        .map_err(|error| match error.downcast_ref() {
                            Some(dormouse_sandbox::Error::Guest(Failure {
                                kind: FailureKind::NoUser,
                                ..
                            })) => {
                                anyhow::anyhow!(
                                    "command failed: unauthenticated: invalid username: '{user}'"
                                )
                            }
                            _ => error,
                        });
                ran.with_context(|| format!("failed to run command '{command}'"))
            }
            ("COPY", [source, destination, ..]) => {
                let tar = step
                    .files_hash
                    .as_ref()
                    .and_then(|hash| self.uploads.get(&upload_key(hash)));
                let missing = || {
                    format!(
                        "the files of `{source}` have not been uploaded, or no longer fit your quota"
                    )
                };
                let files = Tree::of(&tar.with_context(missing)?);
                let files =
                    files.with_context(|| format!("cannot use the upload of `{source}`"))?;
                // The SDK has sent only what a pattern matches, so all that is in the folder where it starts is meant.
                let fixed: Vec<_> = source
                    .split('/')
                    .take_while(|part| !part.contains(['*', '?', '[', '{']))
                    .collect();
                let found = files
                    .source(source.as_bytes(), false)
                    .or_else(|_| files.source(fixed.join("/").as_bytes(), false))?;
                let mode = optional(3).map(|mode| {
                    u32::from_str_radix(mode, 8)
                        .ok()
                        .filter(|&mode| mode <= 0o7777)
                        .context("a mode is in octal, as 0755")
                });
                let owner = accounts::ids(&made.image.tree, optional(2).unwrap_or(made.user()))?;
                let to = absolute(
                    destination.strip_prefix("~/").unwrap_or(destination),
                    &here(made),
                );
                made.image.copy(
                    &[found],
                    &to,
                    Ownership {
                        owner: Some(owner),
                        mode: mode.transpose()?,
                    },
                )
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let mut known = made.variables();
                known.extend(
                    accounts::find(&made.image.tree, made.user())
                        .map(|account| ("HOME".into(), account.home)),
                );
                for [name, value] in pairs.as_chunks().0 {
                    let value = Word::unquoted(value)
                        .and_then(|word| word.expand(&known))
                        .unwrap_or_else(|_| value.clone());
                    made.image.config.set(name, &value)?;
                    known.insert(name.clone(), value);
                }
                Ok(())
            }
            ("WORKDIR", [path]) => made.enter(path, &here(made)),
            ("USER", [name, ..]) => {
                made.image.config.user = Some(name.clone());
                accounts::add(&mut made.image, name)
            }
            (kind, _) => bail!(
                "dormouse does not support the step `{kind}` with {} arguments",
                step.args.len()
            ),
        }
    }
}
