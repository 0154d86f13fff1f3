//! Skills, which are folders with a `SKILL.md`: reads an upload, and packs skills into a tar.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use dormouse_base::text::{Decoded, NotText, decode};
pub use dormouse_store::specs::Skill;
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

use crate::folder;

/// Where a sandbox sees its user's skills.
pub const SKILLS_MOUNT: &str = "/mnt/skills";
/// The limit on the size of a skill's tar, in bytes.
pub const MAX_SKILL: usize = 64 << 20;
const MAX_DESCRIPTION_CHARS: usize = 1024;
/// How much of `SKILL.md` is read to find its frontmatter.
const HEAD_BYTES: usize = 64 * 1024;
const NO_BREAK_SPACE: char = '\u{a0}';

/// All of one user's skills. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Skills {
    /// The digest of the disk that has the skills. With no skill there is no disk.
    pub digest: Option<String>,
    pub all: Vec<Skill>,
}

/// A skill that has been checked, with its files.
pub struct Upload {
    pub skill: Skill,
    /// The skill's files, without the folder around them.
    pub tar: Vec<u8>,
}

#[derive(Deserialize)]
struct Frontmatter {
    name: Option<String>,
    description: Option<String>,
}

/// A skill's name and description, once they have been checked.
#[derive(Debug)]
struct Metadata {
    name: String,
    description: String,
}

/// The path of the skill's tar in its user's folder of archives.
pub(crate) fn archive_path(skill: &Skill, archives: &Path) -> PathBuf {
    archives.join(&skill.archive)
}

impl Upload {
    /// Checks a tar of one folder.
    pub fn read(uploaded: &[u8]) -> anyhow::Result<Self> {
        let mut tar = Vec::new();
        folder::repack(uploaded, &mut tar)?;
        let folder_name = top_folder_name(uploaded)?;
        let head = read_skill_md_head(&tar)?;

        let Metadata { name, description } = parse_metadata(&head, &folder_name)?;
        let archive = format!("{}.tar", blake3::hash(&tar));
        let skill = Skill {
            name,
            description,
            archive,
        };
        Ok(Self { skill, tar })
    }
}

fn top_folder_name(tar: &[u8]) -> anyhow::Result<String> {
    let mut archive = Archive::new(tar);
    let first_entry = archive.entries()?.next().context("the folder is empty")??;
    let path = first_entry.path()?;
    let top = path.iter().next().unwrap_or_default();
    Ok(top.to_string_lossy().into_owned())
}

/// Reads the start of `SKILL.md`. If the tar has it twice, the last counts, as it does on the disk.
fn read_skill_md_head(tar: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut archive = Archive::new(tar);
    let mut head = None;
    for entry in archive.entries()? {
        let entry = entry?;
        let is_file = entry.header().entry_type().is_file();
        if is_file && *entry.path()? == *Path::new("SKILL.md") {
            let mut bytes = Vec::new();
            entry.take(HEAD_BYTES as u64).read_to_end(&mut bytes)?;
            head = Some(bytes);
        }
    }
    head.context("the folder has no file named SKILL.md")
}

/// Reads the start of a `SKILL.md`. A skill with no name of its own has its folder's.
fn parse_metadata(head: &[u8], folder_name: &str) -> anyhow::Result<Metadata> {
    let decoded = decode_head(head).context("cannot read SKILL.md")?;
    // Only the frontmatter is taken from this text, and a pasted no-break space there is a space.
    let frontmatter = Frontmatter::parse(&decoded.text.replace(NO_BREAK_SPACE, " "))?;

    let name = frontmatter.name.as_deref().unwrap_or(folder_name);
    let name = name.trim().to_lowercase().replace(' ', "-");
    dormouse_base::check_name(&name)?;

    let description = frontmatter.description.unwrap_or_default();
    let description = description.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(
        (1..=MAX_DESCRIPTION_CHARS).contains(&description.chars().count()),
        "SKILL.md needs a `description` of up to {MAX_DESCRIPTION_CHARS} letters, which says when \
         to use the skill"
    );
    ensure!(
        description.is_ascii() || !decoded.may_be_garbled(),
        "SKILL.md is only partly UTF-8, so its `description` could be misread; save the whole \
         file as UTF-8"
    );

    if let Some(encoding) = decoded.guessed_encoding() {
        tracing::warn!(skill = %name, encoding, "SKILL.md's encoding guessed");
    }
    Ok(Metadata { name, description })
}

fn decode_head(head: &[u8]) -> Result<Decoded, NotText> {
    // A long file may have been cut inside a letter, which would make Unicode pass for a code page.
    if head.len() == HEAD_BYTES {
        for dropped_bytes in 0..4 {
            if let Ok(decoded) = decode(&head[..HEAD_BYTES - dropped_bytes])
                && decoded.guessed_encoding().is_none()
            {
                return Ok(decoded);
            }
        }
    }
    decode(head)
}

impl Frontmatter {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let mut lines = text.trim_start_matches(['\u{feff}', '\n', ' ']).lines();
        ensure!(
            lines.next().is_some_and(is_fence),
            "SKILL.md must start with frontmatter between two lines of `---`"
        );
        let lines: Vec<&str> = lines.take_while(|line| !is_fence(line)).collect();
        let yaml = lines.join("\n");

        // Descriptions are often written with a bare colon in them, which is not YAML.
        Ok(serde_saphyr::from_str(&yaml).unwrap_or_else(|_| Self {
            name: rest_of_line(&lines, "name:"),
            description: rest_of_line(&lines, "description:"),
        }))
    }
}

fn is_fence(line: &str) -> bool {
    line.trim_end() == "---"
}

/// What follows `key` on the first line that starts with it, without any quotes around it.
fn rest_of_line(lines: &[&str], key: &str) -> Option<String> {
    let value = lines.iter().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().trim_matches(['"', '\'']).to_owned())
}

/// Writes one tar that has a folder for each skill.
pub fn pack(skills: &[Skill], archives: &Path, out: impl Write) -> anyhow::Result<()> {
    let mut builder = Builder::new(BufWriter::new(out));
    for skill in skills {
        builder.append_data(&mut folder_header(), &skill.name, io::empty())?;

        let file = fs_err::File::open(archive_path(skill, archives))?;
        let mut archive = Archive::new(BufReader::new(file));
        for entry in archive.entries()? {
            let mut entry = entry?;
            let mut header = entry.header().clone();
            let path = Path::new(&skill.name).join(entry.path()?);
            match entry.link_name()?.map(PathBuf::from) {
                Some(target) => builder.append_link(&mut header, path, target)?,
                None => builder.append_data(&mut header, path, &mut entry)?,
            }
        }
    }
    builder.into_inner()?.flush()?;
    Ok(())
}

fn folder_header() -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Directory);
    header.set_mode(0o755);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frontmatter_reads_the_same_however_it_was_saved() {
        for text in [
            "---\nname: pdf-forms\ndescription: 'Fills forms: any PDF'\n---\nBody",
            "\u{feff}---\r\nname: PDF Forms\r\ndescription: >\r\n  Fills forms:\r\n  any PDF\r\n\
             --- \r\n",
            "\n---\ndescription: Fills forms: any PDF\nlicense: MIT\n---",
            "---\nname:\u{a0}PDF\u{a0}Forms\ndescription:\u{a0}'Fills forms: any PDF'\n---",
        ] {
            let metadata = parse_metadata(text.as_bytes(), "pdf-forms").unwrap();
            assert_eq!(metadata.name, "pdf-forms", "{text}");
            assert_eq!(metadata.description, "Fills forms: any PDF", "{text}");
        }
    }

    #[test]
    fn bad_frontmatter_is_refused_with_its_cause() {
        for (text, cause) in [
            ("# Title", "frontmatter"),
            ("---\nname: a\n---", "description"),
            ("---\nname: ../a\n---", "cannot be a name"),
            ("---\0", "cannot read SKILL.md"),
        ] {
            let error = parse_metadata(text.as_bytes(), "x").unwrap_err();
            assert!(error.to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_long_file_that_is_cut_inside_a_letter_is_still_unicode() {
        let mut head = "---\ndescription: Café\n---\n".as_bytes().to_vec();
        head.resize(HEAD_BYTES - 1, b'x');
        head.push("é".as_bytes()[0]);
        assert_eq!(parse_metadata(&head, "x").unwrap().description, "Café");
    }

    #[test]
    fn a_description_in_latin_1_is_read() {
        let head = b"---\ndescription: Gr\xFC\xDFe aus dem Caf\xE9\n---\n\xE0 bient\xF4t\n";
        let metadata = parse_metadata(head, "x").unwrap();
        assert_eq!(metadata.description, "Grüße aus dem Café");
    }

    #[test]
    fn a_description_in_utf_8_beside_a_stray_byte_is_refused() {
        let head = b"---\ndescription: Caf\xC3\xA9\n---\ncaf\xE9\n";
        let error = parse_metadata(head, "x").unwrap_err();
        assert!(error.to_string().contains("partly UTF-8"), "{error}");
    }

    #[test]
    fn mixed_encodings_are_accepted_below_the_frontmatter() {
        let head = b"---\ndescription: Coffee\n---\ncaf\xC3\xA9\ncaf\xE9\n";
        assert_eq!(parse_metadata(head, "x").unwrap().description, "Coffee");
    }
}
