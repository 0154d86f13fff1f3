//! The bash scripts that run in a chat's sandbox.
//!
//! Each is joined from the files in `scripts/` that it needs.

use std::collections::BTreeMap;

use dormouse_base::new_id;
use dormouse_chat::Checkout;
use dormouse_link::message::{ByteBuf, Spawn};

macro_rules! script {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("scripts/", $name, ".sh"))),+)
    };
}

/// Clones the repository, or cleans an earlier clone, and leaves it at the base branch.
pub const CLONE: &str = script!("leftovers", "sign-in", "clone");
/// Runs the owner's set-up script, and records what that leaves in the clone.
pub const SETUP: &str = script!("leftovers", "setup");
/// Moves the clone to the chat's own branch.
pub const BRANCH: &str = script!("leftovers", "sign-in", "branch");
/// Prints the branch that the chat's work is pushed to.
pub const CURRENT_BRANCH: &str = concat!(script!("enter"), r#"echo "$branch""#);
/// Prints a line with the branch, a line with `pushed` or `unpushed`, and the diff.
pub const CHANGES: &str = script!("leftovers", "enter", "changes");
/// Commits and pushes, and prints the branch.
pub const PUBLISH: &str = script!("leftovers", "enter", "publish");

/// The exit status of [`BRANCH`] when new commits conflict with the set-up script's edits.
pub const OUTDATED: i32 = 75;

/// The command that runs one of these scripts for a checkout.
///
/// A script gets all of its input in variables named `DORMOUSE_…`, so that no name is ever read as
/// a command. `variables` are those that it needs besides the checkout's.
pub fn command(checkout: &Checkout, script: &str, variables: &[(&str, &str)]) -> Spawn {
    let of_checkout = [
        ("URL", checkout.url.as_str()),
        ("FOLDER", checkout.folder.as_str()),
        ("BASE", checkout.base.as_str()),
        ("BRANCH", checkout.branch.as_str()),
    ];
    let mut env = BTreeMap::new();
    for &(name, value) in of_checkout.iter().chain(variables) {
        env.insert(format!("DORMOUSE_{name}"), value.to_owned());
    }
    env.insert("GIT_TERMINAL_PROMPT".into(), "0".into());

    Spawn {
        id: new_id('p'),
        argv: ["/bin/bash", "-c", script].map(ByteBuf::from).into(),
        env,
        ..Spawn::default()
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    use super::*;

    /// Makes a forge, which is a bare repository, and a checkout for changing its `main`.
    const FORGE: &str = "
        git init -q --bare -b main forge
        git init -q -b main upstream
        cd upstream
        git config user.name Bob
        git config user.email bob@example.com
        git remote add origin ../forge
        echo 'a - b' >calc.py
        echo 'port = 1' >settings
        git add -A
        git commit -qm first
        git push -q origin main";

    /// A folder that stands for the sandbox's home.
    struct Home {
        folder: tempfile::TempDir,
        setup: &'static str,
    }

    impl Home {
        /// Clones the forge, and runs the set-up script.
        fn set_up(setup: &'static str) -> Self {
            let home = Self {
                folder: tempfile::tempdir().unwrap(),
                setup,
            };
            for script in [FORGE, CLONE, SETUP] {
                home.ok(script);
            }
            home
        }

        fn run(&self, script: &str) -> Output {
            let home = self.folder.path();
            Command::new("bash")
                .args(["-ec", script])
                .current_dir(home)
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .env("HOME", home)
                .env("DORMOUSE_URL", home.join("forge"))
                .env("DORMOUSE_FOLDER", home.join("app"))
                .env("DORMOUSE_OUTDATED", OUTDATED.to_string())
                .envs([
                    ("GIT_CONFIG_NOSYSTEM", "1"),
                    ("DORMOUSE_BASE", "main"),
                    ("DORMOUSE_BRANCH", "dormouse/a"),
                    ("DORMOUSE_NAME", "Ada"),
                    ("DORMOUSE_EMAIL", "ada@example.com"),
                    ("DORMOUSE_PLACEHOLDER", "placeholder"),
                    ("DORMOUSE_LIMIT", "100000"),
                    ("DORMOUSE_TITLE", "Work"),
                    ("DORMOUSE_SCRIPT", self.setup),
                ])
                .output()
                .unwrap()
        }

        /// Runs a script that must succeed, and returns what it printed.
        #[track_caller]
        fn ok(&self, script: &str) -> String {
            let output = self.run(script);
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap().trim().to_owned()
        }

        /// Checks that both the diff and the pushed branch have exactly these files.
        #[track_caller]
        fn assert_work(&self, expected: &[&str]) {
            let diff = self.ok(CHANGES);
            let shown: Vec<_> = diff
                .lines()
                .filter_map(|line| line.strip_prefix("+++ b/"))
                .collect();
            assert_eq!(shown, expected);
            self.ok(PUBLISH);
            assert_eq!(
                self.ok("git -C forge diff --name-only main dormouse/a"),
                expected.join("\n")
            );
        }
    }

    #[test]
    fn the_agents_files_count_in_folders_that_the_set_up_script_made() {
        let home = Home::set_up(
            "mkdir tests many; echo x | tee tests/fixture.dat tests/edited; touch many/{1..600}",
        );
        home.ok(BRANCH);
        home.ok("cd app; echo new | tee tests/test_calc.py many/mine >>tests/edited");
        home.assert_work(&["many/mine", "tests/edited", "tests/test_calc.py"]);
    }

    #[test]
    fn a_leftover_that_has_only_been_touched_is_no_change() {
        let home = Home::set_up("echo x >built; ln -s built link");
        home.ok(BRANCH);
        home.ok(
            "cd app; touch --no-dereference --date=2001-01-01 built link; echo 'a + b' >calc.py",
        );
        home.assert_work(&["calc.py"]);
    }

    #[test]
    fn the_agents_own_commit_has_its_files_among_the_set_up_scripts() {
        let home = Home::set_up("mkdir many; touch many/{1..600}");
        home.ok(BRANCH);
        home.ok("cd app; echo new | tee many/mine >>calc.py; git add -A; git commit -qm mine");
        assert_eq!(
            home.ok("git -C app show --name-only --format="),
            "calc.py\nmany/mine"
        );
    }

    #[test]
    fn the_set_up_scripts_edits_stay_in_the_clone_without_being_published() {
        let home = Home::set_up("echo 'port = 2' >settings");
        home.ok(BRANCH);
        home.ok("echo 'a + b' >app/calc.py");
        home.assert_work(&["calc.py"]);
        assert_eq!(home.ok("cat app/settings"), "port = 2");
    }

    #[test]
    fn a_file_that_the_set_up_script_edited_counts_once_the_agent_edits_it() {
        let home = Home::set_up("echo 'port = 2' >settings");
        home.ok(BRANCH);
        home.ok("echo 'a + b' >app/calc.py");
        home.ok(PUBLISH);

        home.ok("echo 'debug = 1' >>app/settings");
        home.assert_work(&["calc.py", "settings"]);
    }

    #[test]
    fn the_set_up_script_runs_again_when_new_commits_conflict_with_its_edits() {
        let home = Home::set_up("sed -i s/port/local_port/ settings; mkdir made; touch made/file");
        home.ok("echo 'port = 3' >upstream/settings");
        home.ok("cd upstream; git commit -qam newer; git push -q origin main");
        assert_eq!(home.run(BRANCH).status.code(), Some(OUTDATED));
        for script in [CLONE, SETUP, BRANCH] {
            home.ok(script);
        }
        assert_eq!(home.ok("cat app/settings"), "local_port = 3");
    }
}
