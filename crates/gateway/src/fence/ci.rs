//! Finds the files of CI's definition that a commit changes.
//!
//! CI runs what the tip of a branch defines, so only the tip's files are compared, and its history
//! plays no part.

use std::collections::BTreeSet;

use super::objects::{Entry, Id, ObjectError, Objects, Tree};

const MAX_CHANGES: usize = 200;
const MAX_NAMES: usize = 2_000_000;
const MAX_DEPTH: usize = 100;
const MAX_PATH: usize = 1024;

/// These paths, and everything below them, define CI. A forge may mirror to another, so all of
/// them count at every forge.
const DEFINITIONS: &[&str] = &[
    ".appveyor.yml",
    ".azure-pipelines",
    ".azure-pipelines.yml",
    ".buildkite",
    ".circleci",
    ".cirrus.star",
    ".cirrus.yml",
    ".drone.jsonnet",
    ".drone.star",
    ".drone.yaml",
    ".drone.yml",
    ".forgejo/actions",
    ".forgejo/workflows",
    ".gitea/actions",
    ".gitea/workflows",
    ".github/actions",
    ".github/workflows",
    ".gitlab-ci.yml",
    ".gitlab/ci",
    ".semaphore",
    ".teamcity",
    ".tekton",
    ".travis.yml",
    ".woodpecker",
    ".woodpecker.yaml",
    ".woodpecker.yml",
    "appveyor.yml",
    "azure-pipelines.yaml",
    "azure-pipelines.yml",
    "bitbucket-pipelines.yml",
    "buildspec.yml",
    "cloudbuild.yaml",
    "cloudbuild.yml",
];
/// Files with these names define CI in any folder.
const DEFINITION_NAMES: &[&str] = &["action.yaml", "action.yml", "jenkinsfile"];

#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    /// The file as the first baseline has it.
    pub before: Option<Entry>,
    /// The file as the tip has it.
    pub after: Option<Entry>,
}

/// Lists the files of CI's definition in which `tip` differs from every one of the `baselines`.
pub fn changes(objects: &Objects, tip: &str, baselines: &[Id]) -> Result<Vec<Change>, ObjectError> {
    let root = objects.root(tip)?;
    let mut old_entries = Vec::new();
    for baseline in baselines {
        old_entries.push(Some(objects.root(baseline)?));
    }
    if old_entries.is_empty() {
        // With no baseline, every file counts as new.
        old_entries.push(None);
    }
    let uses_gitlab = objects
        .tree(&root.id)?
        .contains_key(".gitlab-ci.yml".as_bytes());
    let mut walk = Walk {
        objects,
        uses_gitlab,
        names_seen: 0,
        changes: Vec::new(),
    };
    walk.compare("", Some(root), &old_entries, 0)?;
    Ok(walk.changes)
}

struct Walk<'a> {
    objects: &'a Objects,
    uses_gitlab: bool,
    /// How many names have been compared. A few small trees can stand for billions of files.
    names_seen: usize,
    changes: Vec<Change>,
}

impl Walk<'_> {
    /// Compares what the tip has at `path` with what each baseline has there, and all below it.
    fn compare(
        &mut self,
        path: &str,
        new: Option<Entry>,
        old_entries: &[Option<Entry>],
        depth: usize,
    ) -> Result<(), ObjectError> {
        self.names_seen += 1;
        if self.names_seen > MAX_NAMES {
            return Err(ObjectError::TooMany("changed files"));
        }
        if old_entries.contains(&new) {
            return Ok(());
        }
        if depth > MAX_DEPTH || path.len() > MAX_PATH {
            return Err(ObjectError::Malformed("path, which is too long"));
        }

        let after = as_file(&new);
        if self.defines_ci(path) && old_entries.iter().all(|old| as_file(old) != after) {
            if self.changes.len() == MAX_CHANGES {
                return Err(ObjectError::TooMany(
                    "changes to CI's definition for one review",
                ));
            }
            self.changes.push(Change {
                path: path.to_owned(),
                before: old_entries.first().and_then(as_file),
                after,
            });
        }

        let new_tree = self.as_tree(&new)?;
        let old_trees = old_entries
            .iter()
            .map(|old| self.as_tree(old))
            .collect::<Result<Vec<_>, _>>()?;
        let names: BTreeSet<&Vec<u8>> = old_trees
            .iter()
            .chain([&new_tree])
            .flat_map(|tree| tree.keys())
            .collect();
        for name in names {
            let separator = if path.is_empty() { "" } else { "/" };
            let path = format!("{path}{separator}{}", String::from_utf8_lossy(name));
            let old_entries: Vec<_> = old_trees
                .iter()
                .map(|tree| tree.get(name).cloned())
                .collect();
            self.compare(&path, new_tree.get(name).cloned(), &old_entries, depth + 1)?;
        }
        Ok(())
    }

    /// The content of `entry` if it is a folder. Anything else counts as an empty folder.
    fn as_tree(&self, entry: &Option<Entry>) -> Result<Tree, ObjectError> {
        match entry {
            Some(entry) if entry.is_tree() => self.objects.tree(&entry.id),
            _ => Ok(Tree::new()),
        }
    }

    fn defines_ci(&self, path: &str) -> bool {
        // A runner's file system may ignore case.
        let path = path.to_lowercase();
        let name = path.rsplit('/').next().unwrap_or_default();
        // A link or a submodule in the place of `.github` replaces all that is below it.
        let overlaps =
            |definition: &&str| is_within(&path, definition) || is_within(definition, &path);
        // GitLab's definition can include any YAML file of the repository.
        let may_be_included =
            self.uses_gitlab && (name.ends_with(".yml") || name.ends_with(".yaml"));
        DEFINITIONS.iter().any(overlaps) || DEFINITION_NAMES.contains(&name) || may_be_included
    }
}

/// The entry if it is a file, a link or a submodule.
fn as_file(entry: &Option<Entry>) -> Option<Entry> {
    entry.clone().filter(|entry| !entry.is_tree())
}

fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use bytes::Bytes;
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;
    use crate::fence::objects::{Format, KeptObjects};

    /// A real repository, whose branch `base` has a workflow, and enough other files for git to
    /// send trees as deltas.
    struct Repository {
        folder: tempfile::TempDir,
        format: Format,
    }

    impl Repository {
        fn new(format: Format) -> Self {
            let repository = Self {
                folder: tempfile::tempdir().unwrap(),
                format,
            };
            let hash = match format {
                Format::Sha1 => "sha1",
                Format::Sha256 => "sha256",
            };
            repository.sh(&format!(
                "git init -q -b work --object-format={hash}
                git config user.name Ada; git config user.email ada@example.com
                for n in $(seq 20); do echo $n >file$n; done
                put .github/workflows/ci.yml; commit; git branch base"
            ));
            repository
        }

        fn sh(&self, script: &str) -> Vec<u8> {
            let functions = r#"put() { mkdir -p "$(dirname "$1")"; echo line >>"$1"; }
                commit() { git add -A; git commit -qm change --allow-empty; }"#;
            let ran = Command::new("sh")
                .args(["-ec", &format!("{functions}\n{script}")])
                .current_dir(self.folder.path())
                .envs([
                    ("GIT_CONFIG_GLOBAL", "/dev/null"),
                    ("GIT_CONFIG_NOSYSTEM", "1"),
                ])
                .output()
                .unwrap();
            assert!(ran.status.success(), "{script}: {ran:?}");
            ran.stdout
        }

        fn id(&self, name: &str) -> Id {
            String::from_utf8(self.sh(&format!("git rev-parse {name}")))
                .unwrap()
                .trim()
                .to_owned()
        }

        /// The thin pack that a push of `work` would send.
        fn pushed(&self) -> Bytes {
            let script = r"printf 'work\n^base\n' |
                git pack-objects -q --revs --thin --delta-base-offset --stdout";
            self.sh(script).into()
        }

        fn at_forge(&self) -> Bytes {
            self.sh("echo base | git pack-objects -q --revs --stdout")
                .into()
        }

        fn changed_paths(&self) -> Result<Vec<String>, ObjectError> {
            let mut objects = Objects::new(self.format, KeptObjects::CommitsAndTrees);
            objects.add_pack(&self.pushed())?;
            objects.add_pack(&self.at_forge())?;
            let found = changes(&objects, &self.id("work"), &[self.id("base")])?;
            Ok(found.into_iter().map(|change| change.path).collect())
        }
    }

    #[test]
    fn other_changes_are_not_reported() {
        let repository = Repository::new(Format::Sha1);
        repository.sh("put src/main.rs; put .github/CODEOWNERS; put config.yml");
        repository.sh("put docs/.github/workflows/a.yml; commit");
        assert!(repository.changed_paths().unwrap().is_empty());
    }

    #[test]
    fn every_way_of_changing_ci_is_found() {
        let repository = Repository::new(Format::Sha1);
        for (script, expected) in [
            (
                "put .github/workflows/ci.yml; commit; put file1",
                ".github/workflows/ci.yml",
            ),
            (
                "git mv .github/workflows/ci.yml off.yml",
                ".github/workflows/ci.yml",
            ),
            (
                "put .gitea/workflows/a; put .Forgejo/Workflows/b",
                ".Forgejo/Workflows/b .gitea/workflows/a",
            ),
            (
                "put .gitlab-ci.yml; put jobs/deploy.yaml",
                ".gitlab-ci.yml jobs/deploy.yaml",
            ),
            ("put tools/build/action.yml", "tools/build/action.yml"),
            (
                "put .tekton/push.yaml; put cloudbuild.yaml",
                ".tekton/push.yaml cloudbuild.yaml",
            ),
            ("ln -s elsewhere .gitea", ".gitea"),
        ] {
            repository.sh(&format!("git reset -q --hard base; {script}; commit"));
            assert_eq!(
                repository.changed_paths().unwrap().join(" "),
                expected,
                "{script}"
            );
        }
    }

    #[test]
    fn a_sha256_repository_is_read_too() {
        let repository = Repository::new(Format::Sha256);
        repository.sh("put .github/workflows/ci.yml; commit");
        assert_eq!(
            repository.changed_paths().unwrap(),
            [".github/workflows/ci.yml"]
        );
    }

    #[test]
    fn a_tree_that_has_a_name_twice_is_refused() {
        let repository = Repository::new(Format::Sha1);
        repository.sh(
            "tree=$({ git ls-tree base; git ls-tree base .github; } | git mktree)
            git update-ref refs/heads/work $(git commit-tree -p base -m twice $tree)",
        );
        assert_eq!(
            repository.changed_paths(),
            Err(ObjectError::Malformed("tree"))
        );
    }

    #[test]
    fn a_damaged_pack_never_hides_a_change() {
        let repository = Repository::new(Format::Sha1);
        repository.sh("put .github/workflows/ci.yml; commit; put file1; commit");
        let pushed = repository.pushed();
        let at_forge = repository.at_forge();
        let tip = repository.id("work");
        let baselines = [repository.id("base")];
        let config = ProptestConfig {
            rng_seed: RngSeed::Fixed(15),
            failure_persistence: None,
            ..Default::default()
        };
        let check = |(at, byte): (usize, u8)| {
            let mut damaged = pushed.to_vec();
            damaged[at] = byte;
            let mut objects = Objects::new(Format::Sha1, KeptObjects::CommitsAndTrees);
            if objects.add_pack(&Bytes::from(damaged)).is_ok()
                && objects.add_pack(&at_forge).is_ok()
                && let Ok(found) = changes(&objects, &tip, &baselines)
            {
                prop_assert_eq!(found.len(), 1);
            }
            Ok(())
        };
        TestRunner::new(config)
            .run(&(0..pushed.len(), any::<u8>()), check)
            .unwrap();
    }
}
