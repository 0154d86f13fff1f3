//! Skills: folders with a `SKILL.md`. Each user's are on one read-only disk, which is made again at every change.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use dormouse_store::Table;
pub use dormouse_store::specs::Skill;
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder};

use crate::{Error, Library, folder};

pub const SKILLS_MOUNT: &str = "/mnt/skills";
/// Of its tar.
pub const MAX_SKILL: usize = 64 << 20;
const MAX_SKILLS: usize = 200;
const MAX_DESCRIPTION: usize = 1024;
const MAX_FRONTMATTER: u64 = 64 * 1024;
/// The name of each user's one row.
const ROW: &str = "all";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Skills {
    /// Of their disk. With no skill there is none.
    pub digest: Option<String>,
    pub all: Vec<Skill>,
}

#[derive(Deserialize)]
struct Frontmatter {
    name: Option<String>,
    description: Option<String>,
}

/// Its name and description. With no name of its own it has its folder's.
fn describe(bytes: &[u8], folder: &str) -> anyhow::Result<(String, String)> {
    let text = dormouse_base::text::decode(bytes)?.text;
    let mut lines = text.trim_start_matches(['\u{feff}', '\n', ' ']).lines();
    ensure!(
        lines.next().is_some_and(|line| line.trim_end() == "---"),
        "SKILL.md must start with frontmatter between two lines of `---`"
    );
    let lines: Vec<_> = lines.take_while(|line| line.trim_end() != "---").collect();
    // Descriptions are often written with a bare colon in them, which is not YAML.
    let field = |key: &str| {
        lines.iter().find_map(|line| {
            Some(
                line.strip_prefix(key)?
                    .trim()
                    .trim_matches(['"', '\''])
                    .to_owned(),
            )
        })
    };
    let Frontmatter { name, description } = serde_saphyr::from_str(&lines.join("\n"))
        .unwrap_or_else(|_| Frontmatter {
            name: field("name:"),
            description: field("description:"),
        });
    let name = name
        .as_deref()
        .unwrap_or(folder)
        .trim()
        .to_lowercase()
        .replace(' ', "-");
    dormouse_base::check_name(&name)?;
    let description = description
        .unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    ensure!(
        (1..=MAX_DESCRIPTION).contains(&description.chars().count()),
        "SKILL.md needs a `description` of up to {MAX_DESCRIPTION} letters, which says when to use the skill"
    );
    Ok((name, description))
}

/// Checks a tar of one folder, and returns it without that folder's name.
fn read(tar: &[u8]) -> anyhow::Result<(Skill, Vec<u8>)> {
    let mut plain = Vec::new();
    folder::repack(tar, &mut plain)?;
    let top = Archive::new(tar)
        .entries()?
        .next()
        .context("the folder is empty")??
        .path()?
        .components()
        .next()
        .map(|top| Component::as_os_str(top).to_string_lossy().into_owned());
    let mut text = None;
    for entry in Archive::new(&plain[..]).entries()? {
        let entry = entry?;
        if entry.header().entry_type().is_file() && *entry.path()? == *Path::new("SKILL.md") {
            entry
                .take(MAX_FRONTMATTER)
                .read_to_end(text.insert(Vec::new()))?;
        }
    }
    let (name, description) = describe(
        &text.context("the folder has no file named SKILL.md")?,
        &top.unwrap_or_default(),
    )?;
    Ok((
        Skill {
            name,
            description,
            archive: format!("{}.tar", blake3::hash(&plain)),
        },
        plain,
    ))
}

fn pack(skills: &[Skill], archives: &Path, out: impl io::Write) -> anyhow::Result<()> {
    let mut to = Builder::new(io::BufWriter::new(out));
    for skill in skills {
        let mut top = tar::Header::new_gnu();
        top.set_entry_type(tar::EntryType::Directory);
        top.set_mode(0o755);
        top.set_size(0);
        top.set_uid(0);
        top.set_gid(0);
        top.set_mtime(0);
        to.append_data(&mut top, &skill.name, io::empty())?;
        for entry in Archive::new(io::BufReader::new(fs_err::File::open(
            archives.join(&skill.archive),
        )?))
        .entries()?
        {
            let mut entry = entry?;
            let (mut header, path) = (
                entry.header().clone(),
                Path::new(&skill.name).join(entry.path()?),
            );
            match entry.link_name()?.map(PathBuf::from) {
                Some(target) => to.append_link(&mut header, path, target)?,
                None => to.append_data(&mut header, path, &mut entry)?,
            }
        }
    }
    Ok(io::Write::flush(&mut to.into_inner()?)?)
}

impl Library {
    pub async fn skills(&self, owner: &str) -> Result<Skills, Error> {
        Ok(self
            .store
            .get(Table::Skills, owner, ROW)
            .await?
            .map(|row| row.spec)
            .unwrap_or_default())
    }

    /// What the owner's skills take of the host's disk: their archives, and the disk that is made of those.
    pub async fn bytes_of_skills(&self, owner: &str) -> Result<u64, Error> {
        let skills = self.skills(owner).await?;
        let archives = skills
            .all
            .iter()
            .map(|skill| self.skills_folder.join(owner).join(&skill.archive));
        let files = archives.chain(skills.digest.map(|digest| self.disks.path(&digest)));
        Ok(files
            .flat_map(std::fs::metadata)
            .map(|about| about.len())
            .sum())
    }

    /// `tar` holds one folder. A skill of the same name is replaced.
    pub async fn add_skill(&self, owner: &str, tar: Vec<u8>) -> Result<Skill, Error> {
        let checked = tokio::task::spawn_blocking(move || read(&tar))
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        let (skill, plain) = checked.map_err(|error| Error::Invalid(format!("{error:#}")))?;
        self.change_skills(owner, &skill.name, Some((skill.clone(), plain)))
            .await
            .map(|()| skill)
    }

    pub async fn remove_skill(&self, owner: &str, name: &str) -> Result<(), Error> {
        self.change_skills(owner, name, None).await
    }

    async fn change_skills(
        &self,
        owner: &str,
        name: &str,
        new: Option<(Skill, Vec<u8>)>,
    ) -> Result<(), Error> {
        let (changing, building) = (
            self.changing_skills.lock().await,
            self.building.read().await,
        );
        let (archives, mut all, disks) = (
            self.skills_folder.join(owner),
            self.skills(owner).await?.all,
            self.disks.clone(),
        );
        let old: Vec<_> = all.extract_if(.., |skill| skill.name == name).collect();
        if old.is_empty() && new.is_none() {
            return Err(Error::Missing(format!(
                "there is no skill named `{}`",
                name.escape_debug()
            )));
        }
        if all.len() >= MAX_SKILLS {
            return Err(Error::Conflict(format!(
                "a user may have {MAX_SKILLS} skills; remove one"
            )));
        }
        let place = archives.clone();
        let make = move || {
            if let Some((skill, plain)) = new {
                fs_err::create_dir_all(&place)?;
                dormouse_base::write_private(&place.join(&skill.archive), &plain)?;
                all.push(skill);
            }
            all.sort_by(|a, b| a.name.cmp(&b.name));
            let made = (!all.is_empty()).then(|| {
                disks.make(|disk| dormouse_image::squash(disk, |pipe| pack(&all, &place, pipe)))
            });
            anyhow::Ok(Skills {
                digest: made.transpose()?.map(|(digest, _)| digest),
                all,
            })
        };
        let made = tokio::task::spawn_blocking(make)
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        let skills = made.map_err(|source| Error::Build {
            name: "skills".into(),
            source,
        })?;
        self.store
            .upsert(Table::Skills, owner, ROW, &skills)
            .await?;
        for gone in old
            .iter()
            .filter(|old| skills.all.iter().all(|kept| kept.archive != old.archive))
        {
            let _ = fs_err::remove_file(archives.join(&gone.archive)); // It only takes room.
        }
        drop((building, changing));
        self.sweep().await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frontmatter_reads_the_same_however_it_was_saved() {
        for text in [
            "---\nname: pdf-forms\ndescription: 'Fills forms: any PDF'\n---\nBody",
            "\u{feff}---\r\nname: PDF Forms\r\ndescription: >\r\n  Fills forms:\r\n  any PDF\r\n--- \r\n",
            "\n---\ndescription: Fills forms: any PDF\nlicense: MIT\n---",
        ] {
            assert_eq!(
                describe(text.as_bytes(), "pdf-forms").unwrap(),
                ("pdf-forms".into(), "Fills forms: any PDF".into())
            );
        }
        for (text, cause) in [
            ("# Title", "frontmatter"),
            ("---\nname: a\n---", "description"),
            ("---\nname: ../a\n---", "cannot be a name"),
        ] {
            assert!(
                describe(text.as_bytes(), "x")
                    .unwrap_err()
                    .to_string()
                    .contains(cause),
                "{text}"
            );
        }
    }
}
