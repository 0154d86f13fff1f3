//! The bash scripts that run in a chat's sandbox. Each is joined from the files in `scripts/` that it needs.

macro_rules! script {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("scripts/", $name, ".sh"))),+)
    };
}

pub const CLONE: &str = script!("leftovers", "sign-in", "clone");
pub const SETUP: &str = script!("leftovers", "setup");
pub const BRANCH: &str = script!("leftovers", "sign-in", "branch");
pub const WHICH_BRANCH: &str = concat!(script!("enter"), r#"echo "$branch""#);
pub const CHANGES: &str = script!("leftovers", "enter", "changes");
pub const PUBLISH: &str = script!("leftovers", "enter", "publish");

/// The exit status of [`BRANCH`] when new commits conflict with the set-up script's edits.
pub const OUTDATED: i32 = 75;

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    use super::*;

    /// Makes a forge, which is a bare repository, and a checkout from which its `main` can be changed.
    const FORGE: &str = "git init -q --bare -b main forge; git init -q -b main upstream; cd upstream
        git config user.name Bob; git config user.email bob@example.com; git remote add origin ../forge
        echo 'a - b' >calc.py; echo 'port = 1' >settings; git add -A; git commit -qm first; git push -q origin main";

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

        #[track_caller]
        fn ok(&self, script: &str) -> String {
            let ran = self.run(script);
            assert!(ran.status.success(), "{ran:?}");
            String::from_utf8(ran.stdout).unwrap().trim().to_owned()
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
    fn the_set_up_scripts_edits_stay_and_count_only_once_the_agent_edits_the_file() {
        let home = Home::set_up("echo 'port = 2' >settings");
        home.ok(BRANCH);
        home.ok("echo 'a + b' >app/calc.py");
        home.assert_work(&["calc.py"]);
        assert_eq!(home.ok("cat app/settings"), "port = 2");

        home.ok("echo 'debug = 1' >>app/settings");
        home.assert_work(&["calc.py", "settings"]);
    }

    #[test]
    fn the_set_up_script_runs_again_when_new_commits_conflict_with_its_edits() {
        let home = Home::set_up("sed -i s/port/local_port/ settings; mkdir made; touch made/file");
        home.ok("cd upstream; echo 'port = 3' >settings; git commit -qam newer; git push -q origin main");
        assert_eq!(home.run(BRANCH).status.code(), Some(OUTDATED));
        for script in [CLONE, SETUP, BRANCH] {
            home.ok(script);
        }
        assert_eq!(home.ok("cat app/settings"), "local_port = 3");
    }
}
