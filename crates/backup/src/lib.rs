//! The backup file, and restoring a home from it. It all blocks, and knows nothing of what a home's files mean.
//!
//! A backup is a tar in one zstd frame with a checksum. Its first entry is [`FORMAT`], and its last is [`END`]. Sparse
//! files and hard links are kept, in GNU's way, so `tar` can unpack it too.

mod restore;
mod writer;

pub use restore::{check, finish_restore, restore};
pub use writer::Writer;

/// It holds [`VERSION`].
const FORMAT: &str = "dormouse-backup";
const VERSION: u32 = 1;
const END: &str = "dormouse-backup-end";

#[cfg(test)]
mod tests {
    #![allow(clippy::unwrap_used)]

    use std::fs;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::Path;

    use super::*;

    fn sample(folder: &Path, is_finished: bool) -> Vec<u8> {
        let mut noise = vec![0; 20_000];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let disk = fs::File::create(folder.join("disk")).unwrap();
        disk.write_all_at(&noise, 200 << 30)
            .and_then(|()| disk.set_len(256 << 30))
            .unwrap();
        fs::write(folder.join("config.toml"), "old").unwrap();
        fs::hard_link(folder.join("disk"), folder.join("same")).unwrap();
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes).unwrap();
        writer.add_still("a/b".as_ref(), folder).unwrap();
        writer
            .add_changing("config.toml".as_ref(), &folder.join("config.toml"))
            .unwrap();
        if is_finished {
            writer.finish().unwrap()
        } else {
            drop(writer)
        }
        bytes
    }

    #[test]
    fn holes_and_links_are_kept_and_a_newer_configuration_stays() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(to.path().join("config.toml"), "new").unwrap();
        let bytes = sample(from.path(), true);
        restore(&bytes[..], to.path()).unwrap();
        let disk = fs::metadata(to.path().join("a/b/disk")).unwrap();
        assert!(
            bytes.len() < 30_000
                && disk.blocks() < 100
                && (disk.len(), disk.nlink()) == (256 << 30, 2)
        );
        let read = |name| fs::read_to_string(to.path().join(name)).unwrap();
        assert_eq!(
            [read("config.toml"), read("config.toml.restored")],
            ["new", "old"]
        );
        assert!(format!("{:#}", restore(&bytes[..], to.path()).unwrap_err()).contains("has data"));
    }

    #[test]
    fn a_backup_that_is_cut_or_changed_anywhere_leaves_nothing() {
        let [from, other, to] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let whole = sample(from.path(), true);
        let places = (0..whole.len())
            .step_by(211)
            .chain(whole.len() - 20..whole.len());
        let flipped = |at: usize| {
            (0..)
                .zip(&whole)
                .map(|(place, byte)| byte ^ u8::from(place == at))
                .collect()
        };
        let broken = places
            .flat_map(|at| [whole[..at].to_vec(), flipped(at)])
            .chain([sample(other.path(), false)]);
        for bytes in broken {
            assert!(
                check(&bytes[..]).is_err() && restore(&bytes[..], to.path()).is_err(),
                "{}",
                bytes.len()
            );
            assert_eq!(fs::read_dir(to.path()).unwrap().count(), 0);
        }
    }
}
