//! Takes users' uploads, and keeps their cached uploads and layers within bounds.
//!
//! Every function here blocks.

use std::collections::HashSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use dormouse_base::{UserId, now};
use dormouse_oci::Blobs;

use super::Builds;
use crate::Error;
use crate::build::upload_key;

/// How long a link to a lent file is kept at most. A client removes its link once its build has
/// started, unless it is killed first.
const MAX_LINK_AGE: Duration = Duration::from_secs(24 * 3600);

impl Builds {
    /// Whether a user has uploaded or lent the files with this hash. This blocks.
    pub fn has_upload(&self, owner: &UserId, hash: &str) -> bool {
        let environment = &self.environment;
        environment.lent_file(owner, hash).is_some()
            || environment.uploads(owner).get(&upload_key(hash)).is_some()
    }

    /// Stores an upload. `room` is what is left of the user's quota, if they have one. This blocks.
    pub fn keep_upload(
        &self,
        owner: &UserId,
        hash: &str,
        tar: impl Read,
        room: Option<u64>,
    ) -> Result<(), Error> {
        let room = room.unwrap_or(u64::MAX);
        let mut uploads = self.environment.uploads(owner);
        let needed_room = uploads.room_of(&self.needed_uploads(owner));
        uploads.limits.size = uploads.limits.size.min(room.saturating_sub(needed_room));

        let stored = uploads.put(Some(&upload_key(hash)), tar);
        self.trim_uploads(owner, room);
        match stored {
            Ok(_) => Ok(()),
            Err(error) => Err(Error::Invalid(format!("cannot take the upload: {error:#}"))),
        }
    }

    /// Removes a user's uploads that do not fit in `room` bytes, and returns the room that is left.
    ///
    /// The uploads that a build under way needs are kept. This blocks.
    pub fn trim_uploads(&self, owner: &UserId, room: u64) -> u64 {
        let needed = self.needed_uploads(owner);
        self.environment.uploads(owner).trim(room, &needed)
    }

    /// Removes a user's cached layers that do not fit in `room` bytes. This blocks.
    pub fn trim_layers(&self, owner: &UserId, room: u64) {
        self.environment.layers(owner).trim(room, &HashSet::new());
    }

    /// Removes the layers and uploads that nobody has used in this long, and returns how many.
    /// This blocks.
    pub fn sweep(&self, unused_for: Duration) -> usize {
        let links = self.remove_old_links(unused_for.min(MAX_LINK_AGE));
        let blobs = Blobs::sweep(&self.environment.blobs_folder(), unused_for);
        links + blobs
    }

    fn remove_old_links(&self, max_age: Duration) -> usize {
        let cutoff = now() / 1000 - max_age.as_secs().cast_signed();
        let mut removed = 0;
        for link in self.environment.home.lent_files() {
            let is_old = link
                .metadata()
                .is_ok_and(|metadata| metadata.ctime() <= cutoff);
            if is_old && std::fs::remove_file(&link).is_ok() {
                removed += 1;
            }
        }
        removed
    }

    /// The keys of the uploads that a user's builds under way name.
    fn needed_uploads(&self, owner: &UserId) -> HashSet<String> {
        let active = self.queues.active(owner);
        active
            .values()
            .flat_map(|build| build.uploads.iter().cloned())
            .collect()
    }
}
