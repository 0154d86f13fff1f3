//! Each user's skills. They are all on one read-only disk, which is made again at every change.

use std::path::Path;

use dormouse_base::{UserId, blocking, write_private};
use dormouse_image::{Disks, squash};
use dormouse_store::Table;

use super::Library;
use crate::Error;
use crate::skills::{self, Skill, Skills, Upload};

const MAX_SKILLS: usize = 200;
/// The name of each user's one row.
const ROW: &str = "all";

impl Library {
    pub async fn skills(&self, owner: &UserId) -> Result<Skills, Error> {
        let row = self.store.get::<Skills>(Table::Skills, owner, ROW).await?;
        Ok(row.map(|row| row.spec).unwrap_or_default())
    }

    /// What a user's skills take of the host's disk: their archives, and the disk made of those.
    pub async fn bytes_of_skills(&self, owner: &UserId) -> Result<u64, Error> {
        let skills = self.skills(owner).await?;
        let archives = self.skills_folder.join(owner);
        let mut bytes = 0;
        for skill in &skills.all {
            bytes += file_size(&crate::skills::archive_path(skill, &archives));
        }
        if let Some(digest) = &skills.digest {
            bytes += file_size(&self.disks.path(digest));
        }
        Ok(bytes)
    }

    /// Adds the skill in a tar of one folder. A skill of the same name is replaced.
    pub async fn add_skill(&self, owner: &UserId, tar: Vec<u8>) -> Result<Skill, Error> {
        let checked = blocking(move || Upload::read(&tar)).await;
        let upload = checked.map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let skill = upload.skill.clone();
        self.replace_skill(owner, &skill.name, Some(upload)).await?;
        Ok(skill)
    }

    pub async fn remove_skill(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        self.replace_skill(owner, name, None).await
    }

    /// Puts `new`, or nothing, in the place of the skill with this name, and makes the disk again.
    async fn replace_skill(
        &self,
        owner: &UserId,
        name: &str,
        new: Option<Upload>,
    ) -> Result<(), Error> {
        let changing = self.skills_lock.lock().await;
        let pinned = self.pin_disks().await;

        let mut kept = self.skills(owner).await?.all;
        let position = kept.iter().position(|skill| skill.name == name);
        let old = position.map(|position| kept.remove(position));
        if old.is_none() && new.is_none() {
            let name = name.escape_debug();
            return Err(Error::Missing(format!("there is no skill named `{name}`")));
        }
        if kept.len() >= MAX_SKILLS {
            return Err(Error::Conflict(format!(
                "a user may have {MAX_SKILLS} skills; remove one"
            )));
        }

        let archives = self.skills_folder.join(owner);
        let make = {
            let archives = archives.clone();
            let disks = self.disks.clone();
            move || make_disk(kept, new, &archives, &disks)
        };
        let skills = blocking(make).await.map_err(|source| Error::Build {
            name: "skills".into(),
            source,
        })?;
        self.store
            .upsert(Table::Skills, owner, ROW, &skills)
            .await?;
        if let Some(old) = old {
            remove_archive_if_unused(&old, &skills, &archives);
        }

        drop(pinned);
        drop(changing);
        self.sweep().await?;
        Ok(())
    }
}

/// Stores the new skill's archive, if there is one, and makes a disk of all the skills.
fn make_disk(
    mut all: Vec<Skill>,
    new: Option<Upload>,
    archives: &Path,
    disks: &Disks,
) -> anyhow::Result<Skills> {
    if let Some(upload) = new {
        fs_err::create_dir_all(archives)?;
        write_private(
            &crate::skills::archive_path(&upload.skill, archives),
            &upload.tar,
        )?;
        all.push(upload.skill);
    }
    if all.is_empty() {
        return Ok(Skills::default());
    }

    all.sort_by(|a, b| a.name.cmp(&b.name));
    let (digest, _) = disks.make(|disk| squash(disk, |pipe| skills::pack(&all, archives, pipe)))?;
    Ok(Skills {
        digest: Some(digest),
        all,
    })
}

/// Archives are named by their content, so a skill that is added again keeps its archive.
fn remove_archive_if_unused(old: &Skill, skills: &Skills, archives: &Path) {
    let path = crate::skills::archive_path(old, archives);
    if skills
        .all
        .iter()
        .any(|skill| crate::skills::archive_path(skill, archives) == path)
    {
        return;
    }
    if let Err(error) = fs_err::remove_file(path) {
        tracing::warn!(%error, "cannot remove a skill's archive");
    }
}

/// A file that cannot be read counts as empty.
fn file_size(path: &Path) -> u64 {
    std::fs::metadata(path).map_or(0, |metadata| metadata.len())
}
