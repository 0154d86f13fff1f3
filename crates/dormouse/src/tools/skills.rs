//! `skill`: adds, lists and deletes skills.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Subcommand;
use dormouse_api::tools::Skill;
use reqwest::Method;

use crate::client::{Client, encode, upload};
use crate::output::{self, Format, line};

const SKILLS: &str = "/api/v1/skills";
const SKILL_FILE: &str = "SKILL.md";
/// How many characters of a skill's description the table shows.
const DESCRIPTION_CHARS: usize = 100;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add or replace skills, and print their names.
    Add {
        /// A folder with a `SKILL.md`, or a folder of such folders.
        #[arg(required = true, value_name = "DIR")]
        folders: Vec<PathBuf>,
    },
    /// List skills.
    Ls(Format),
    /// Delete a skill. Chats that have it keep their copy.
    Rm {
        /// The skill's name.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add { folders } => add(client, &folders).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&format!("{SKILLS}/{}", encode(name))).await,
    }
}

async fn add(client: &Client, folders: &[PathBuf]) -> anyhow::Result<()> {
    // Every folder is checked before any is sent.
    let mut skill_folders = Vec::new();
    for folder in folders {
        skill_folders.extend(find_skills(folder)?);
    }

    for folder in skill_folders {
        let request = client.request(Method::POST, SKILLS);
        let response = upload::send_archive(client, request, folder.clone())
            .await
            .with_context(|| format!("cannot add {}", folder.display()))?;
        let skill: Skill = response.json().await?;
        line(skill.name);
    }
    Ok(())
}

/// The folder itself if it is a skill, and else the folders in it that are. The path of a
/// `SKILL.md` stands for its folder.
fn find_skills(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut folder = fs_err::canonicalize(path)?;
    if folder.ends_with(SKILL_FILE) {
        folder.set_file_name("");
    }
    if is_skill(&folder) {
        return Ok(vec![folder]);
    }

    let mut skills: Vec<PathBuf> = fs_err::read_dir(&folder)?
        .flatten()
        .map(|entry| entry.path())
        .filter(|child| is_skill(child))
        .collect();
    ensure!(
        !skills.is_empty(),
        "there is no SKILL.md in {}, nor in a folder there",
        folder.display()
    );
    skills.sort();
    Ok(skills)
}

fn is_skill(folder: &Path) -> bool {
    folder.join(SKILL_FILE).exists()
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let skills: Vec<Skill> = client.get(SKILLS).await?;
    output::list(format, &skills, ["NAME", "DESCRIPTION"], |skill| {
        let description = output::first_chars(&skill.description, DESCRIPTION_CHARS);
        [skill.name.clone(), description]
    });
    Ok(())
}
