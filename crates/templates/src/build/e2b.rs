//! The steps of E2B's template builder, with the habits of E2B's sandboxes.

use anyhow::{Context, anyhow, bail};
use dormouse_api::template::{Recipe, Step};
use dormouse_dockerfile::{Variables, Word};
use dormouse_link::message::{Failure, FailureKind};
use dormouse_oci::{Inode, Ownership, Tree, join};

use super::draft::Draft;
use super::recipe::{non_blank, upload_key};
use super::run::Run;
use super::shell::{absolute, has_program, login_command, parse_mode};
use super::{BuildJob, accounts};

const USER: &str = "user";
const INSTALL_TOOLS: &str = include_str!("../../../../recipes/e2b/tools.sh");
const SUDOERS: &str = include_str!("../../../../recipes/base/sudoers");
const PACKAGE_MANAGERS: [&str; 4] = ["apt-get", "apk", "dnf", "pacman"];
/// The programs that E2B's SDKs and their users expect.
const EXPECTED_TOOLS: [&str; 6] = ["bash", "sudo", "curl", "git", "pgrep", "ss"];
/// The folders that every user may write to in E2B's sandboxes.
const OPEN_FOLDERS: [&str; 2] = ["/usr/local", "/code"];

impl BuildJob {
    pub(super) fn build_e2b_steps(&self, recipe: &Recipe) -> anyhow::Result<Draft> {
        let mut draft = self.load_base(recipe)?;
        if non_blank(&recipe.from_image).is_some() {
            self.install_tools(&mut draft)?;
            add_default_user(&mut draft)?;
        }

        let total = recipe.steps.len();
        for (index, step) in recipe.steps.iter().enumerate() {
            let number = index + 1;
            self.step.replace(number.to_string());
            // Forcing one step forces all that follow it too.
            if step.force == Some(true) {
                self.skips_cache.set(true);
            }
            self.log
                .info(format!("[{number}/{total}] {}", describe(step)));
            self.apply_e2b_step(&mut draft, step)?;
        }
        Ok(draft)
    }

    /// Installs the expected tools, if the image lacks one and has a package manager.
    fn install_tools(&self, draft: &mut Draft) -> anyhow::Result<()> {
        let tree = &draft.image.tree;
        let can_install = PACKAGE_MANAGERS.iter().any(|name| has_program(tree, name));
        let has_all = EXPECTED_TOOLS.iter().all(|name| has_program(tree, name));
        if has_all || !can_install {
            return Ok(());
        }

        self.log
            .info("installing the tools that E2B's sandboxes have");
        let run = Run {
            argv: vec!["/bin/sh".into(), "-c".into(), INSTALL_TOOLS.into()],
            env: draft.variables(),
            user: "root",
            cwd: Some("/"),
            offline: false,
        };
        if let Err(error) = self.run_step(&mut draft.image, &run) {
            let error = error.context("cannot install the tools");
            self.degrade(error, "the build goes on without them")?;
        }
        Ok(())
    }

    fn apply_e2b_step(&self, draft: &mut Draft, step: &Step) -> anyhow::Result<()> {
        match (step.kind.as_str(), step.args.as_slice()) {
            ("RUN", [command, ..]) => self.e2b_run(draft, command, optional_argument(step, 1)),
            ("COPY", [source, destination, ..]) => self.e2b_copy(draft, step, source, destination),
            ("ENV", pairs) if pairs.len().is_multiple_of(2) => set_variables(draft, pairs),
            ("WORKDIR", [path]) => {
                let from = current_folder(draft);
                draft.set_workdir(path, &from)
            }
            ("USER", [name, ..]) => {
                draft.image.config.user = Some(name.clone());
                accounts::add(&mut draft.image, name)
            }
            (kind, arguments) => bail!(
                "dormouse does not support the step `{kind}` with {} arguments",
                arguments.len()
            ),
        }
    }

    fn e2b_run(&self, draft: &mut Draft, command: &str, user: Option<&str>) -> anyhow::Result<()> {
        let user = user.unwrap_or(draft.user()).to_owned();
        let cwd = draft.workdir().map(str::to_owned);
        let run = Run {
            argv: login_command(&draft.image.tree, command),
            env: draft.variables(),
            user: &user,
            cwd: cwd.as_deref(),
            offline: false,
        };
        self.run_step(&mut draft.image, &run)
            .map_err(|error| in_e2b_words(error, &user))
            .with_context(|| format!("failed to run command '{command}'"))
    }

    /// The step's further arguments are the files' owner and their mode.
    fn e2b_copy(
        &self,
        draft: &mut Draft,
        step: &Step,
        source: &str,
        destination: &str,
    ) -> anyhow::Result<()> {
        let files = self.uploaded_files(step, source)?;
        // The SDK has sent only what a pattern matches, so a pattern means all that is in the
        // folder where it starts.
        let found = files
            .source(source.as_bytes())
            .or_else(|_| files.source(folder_before_pattern(source).as_bytes()))?;

        let owner = optional_argument(step, 2).unwrap_or(draft.user());
        let mut ownership = Ownership {
            owner: Some(accounts::ids(&draft.image.tree, owner)?),
            mode: None,
        };
        if let Some(mode) = optional_argument(step, 3) {
            ownership.mode = Some(parse_mode(mode).context("a mode is in octal, as 0755")?);
        }

        let destination = destination.strip_prefix("~/").unwrap_or(destination);
        let destination = absolute(destination, &current_folder(draft));
        draft.image.copy(&[found], &destination, ownership)
    }

    fn uploaded_files(&self, step: &Step, source: &str) -> anyhow::Result<Tree> {
        let hash = step.files_hash.as_deref();
        let Some(tar) = hash.and_then(|hash| self.uploads.get(&upload_key(hash))) else {
            bail!("the files of `{source}` have not been uploaded, or no longer fit your quota");
        };
        Tree::of(&tar).with_context(|| format!("cannot use the upload of `{source}`"))
    }
}

/// A step as the log shows it. The values of variables are left out, since they may be keys.
fn describe(step: &Step) -> String {
    let stride = if step.kind == "ENV" { 2 } else { 1 };
    let shown: Vec<&str> = step
        .args
        .iter()
        .step_by(stride)
        .map(String::as_str)
        .collect();
    format!("{} {}", step.kind, shown.join(" ").trim_end())
}

/// The SDKs send an empty string for an argument that is left out.
fn optional_argument(step: &Step, index: usize) -> Option<&str> {
    let argument = step.args.get(index)?;
    if argument.is_empty() {
        return None;
    }
    Some(argument)
}

/// Where a step's relative paths start: the working folder, or else the user's home.
fn current_folder(draft: &Draft) -> String {
    match draft.workdir() {
        Some(folder) => folder.into(),
        None => draft.home().unwrap_or_else(|| "/".into()),
    }
}

fn folder_before_pattern(pattern: &str) -> String {
    let literal_parts: Vec<&str> = pattern
        .split('/')
        .take_while(|part| !part.contains(['*', '?', '[', '{']))
        .collect();
    literal_parts.join("/")
}

/// Words the error for an unknown user as E2B does, since programs and their tests look for that.
fn in_e2b_words(error: anyhow::Error, user: &str) -> anyhow::Error {
    match error.downcast_ref() {
        Some(dormouse_sandbox::Error::Guest(Failure {
            kind: FailureKind::NoUser,
            ..
        })) => {
            anyhow!("command failed: unauthenticated: invalid username: '{user}'")
        }
        _ => error,
    }
}

/// Sets variables from a list of names and values. A value may refer to those before it.
fn set_variables(draft: &mut Draft, names_and_values: &[String]) -> anyhow::Result<()> {
    let mut known = draft.variables();
    if let Some(home) = draft.home() {
        known.insert("HOME".into(), home);
    }
    let (pairs, _) = names_and_values.as_chunks::<2>();
    for [name, value] in pairs {
        // A value that cannot be expanded is taken as it is.
        let value = expand(value, &known).unwrap_or_else(|_| value.clone());
        draft.image.config.set(name, &value)?;
        known.insert(name.clone(), value);
    }
    Ok(())
}

fn expand(text: &str, variables: &Variables) -> anyhow::Result<String> {
    Word::unquoted(text)?.expand(variables)
}

/// Gives an image the user that E2B's sandboxes have, with `sudo`, and makes it the default.
fn add_default_user(draft: &mut Draft) -> anyhow::Result<()> {
    let image = &mut draft.image;
    accounts::add(image, USER)?;
    image
        .tree
        .write_file("etc/sudoers.d/user", SUDOERS, 0o440)?;
    for folder in OPEN_FOLDERS {
        open_to_all(&mut image.tree, folder)?;
    }
    image.record_change(SUDOERS);
    image.config.user = Some(USER.into());
    image.config.working_dir = None;
    Ok(())
}

/// Lets every user write to a folder, and to all the folders inside it.
fn open_to_all(tree: &mut Tree, folder: &str) -> anyhow::Result<()> {
    tree.make_folder(folder.as_bytes(), accounts::ROOT)?;
    let top = tree.resolve(folder)?;

    let mut folders = Vec::new();
    for (path, inode) in tree.descendants(&top) {
        if inode.is_folder() {
            folders.push((join(&top, path), Inode::clone(inode)));
        }
    }
    if let Some(inode) = tree.get(&top)
        && inode.is_folder()
    {
        folders.push((top.clone(), Inode::clone(inode)));
    }

    for (path, mut inode) in folders {
        inode.mode = 0o777;
        tree.put(&path, inode.into())?;
    }
    Ok(())
}
