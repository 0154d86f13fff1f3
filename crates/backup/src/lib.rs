//! The backup file, and restoring a home from it.
//!
//! A backup is a tar in one zstd frame with a checksum. Its first entry is [`FORMAT_ENTRY`], and
//! its last is [`END_ENTRY`]. Sparse files and hard links are kept, in GNU's way, so `tar` can
//! unpack it too.
//!
//! Everything here blocks. This crate knows nothing of what a home's files mean.

mod restore;
mod writer;

pub use restore::{check, finish_restore, restore};
pub use writer::Writer;

/// The name of the entry that holds [`VERSION`].
const FORMAT_ENTRY: &str = "dormouse-backup";
/// The name of the empty entry that shows that the writer finished.
const END_ENTRY: &str = "dormouse-backup-end";
const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::Path;

    use tempfile::{TempDir, tempdir};

    use super::*;

    const DISK_SIZE: u64 = 256 << 30;

    /// Starts a backup that has a large sparse disk under two names, and a configuration.
    fn start_backup(out: &mut Vec<u8>) -> Writer<&mut Vec<u8>> {
        let folder = tempdir().unwrap();
        let disk_path = folder.path().join("disk");
        let config_path = folder.path().join("config.toml");

        let mut noise = vec![0; 20_000];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let disk = fs::File::create(&disk_path).unwrap();
        disk.write_all_at(&noise, 200 << 30).unwrap();
        disk.set_len(DISK_SIZE).unwrap();
        fs::hard_link(&disk_path, folder.path().join("same")).unwrap();
        fs::write(&config_path, "old").unwrap();

        let mut writer = Writer::new(out).unwrap();
        writer.add_still(Path::new("a/b"), folder.path()).unwrap();
        writer
            .add_changing(Path::new("config.toml"), &config_path)
            .unwrap();
        writer
    }

    fn whole_backup() -> Vec<u8> {
        let mut bytes = Vec::new();
        start_backup(&mut bytes).finish().unwrap();
        bytes
    }

    fn restored_home() -> TempDir {
        let home = tempdir().unwrap();
        restore(whole_backup().as_slice(), home.path()).unwrap();
        home
    }

    /// Offsets all through a backup, and each of those around its checksum.
    fn sample_offsets(backup: &[u8]) -> Vec<usize> {
        let spread = (0..backup.len()).step_by(211);
        spread.chain(backup.len() - 20..backup.len()).collect()
    }

    #[track_caller]
    fn assert_refused_without_a_trace(backup: &[u8]) {
        let home = tempdir().unwrap();
        assert!(check(backup).is_err(), "{} bytes", backup.len());
        assert!(restore(backup, home.path()).is_err());
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
    }

    #[test]
    fn holes_take_no_room_in_a_backup() {
        assert!(whole_backup().len() < 30_000);
    }

    #[test]
    fn a_sparse_file_is_restored_with_its_holes() {
        let home = restored_home();
        let disk = fs::metadata(home.path().join("a/b/disk")).unwrap();
        assert_eq!(disk.len(), DISK_SIZE);
        assert!(disk.blocks() < 100);
    }

    #[test]
    fn hard_links_are_restored() {
        let home = restored_home();
        let disk = fs::metadata(home.path().join("a/b/disk")).unwrap();
        assert_eq!(disk.nlink(), 2);
    }

    #[test]
    fn a_homes_own_configuration_stays() {
        let home = tempdir().unwrap();
        fs::write(home.path().join("config.toml"), "new").unwrap();
        restore(whole_backup().as_slice(), home.path()).unwrap();

        let read = |name: &str| fs::read_to_string(home.path().join(name)).unwrap();
        assert_eq!(read("config.toml"), "new");
        assert_eq!(read("config.toml.restored"), "old");
    }

    #[test]
    fn a_home_with_data_is_not_overwritten() {
        let home = restored_home();
        let error = restore(whole_backup().as_slice(), home.path()).unwrap_err();
        assert!(format!("{error:#}").contains("has data"));
    }

    #[test]
    fn a_backup_that_is_cut_anywhere_is_refused() {
        let backup = whole_backup();
        for offset in sample_offsets(&backup) {
            assert_refused_without_a_trace(&backup[..offset]);
        }
    }

    #[test]
    fn a_backup_that_is_changed_anywhere_is_refused() {
        let backup = whole_backup();
        for offset in sample_offsets(&backup) {
            let mut changed = backup.clone();
            changed[offset] ^= 1;
            assert_refused_without_a_trace(&changed);
        }
    }

    #[test]
    fn a_backup_that_was_not_finished_is_refused() {
        let mut bytes = Vec::new();
        drop(start_backup(&mut bytes));
        assert_refused_without_a_trace(&bytes);
    }
}
