//! Tracks each user's builds that are under way, and limits how many of them run at once.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_api::template::Recipe;
use dormouse_base::{BuildId, UserId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::build::{self, Log};

/// How many of a user's builds run at once. The others wait.
const MAX_RUNNING: usize = 2;
/// The limit on a user's builds that run or wait.
const MAX_ACTIVE: usize = 32;

/// The queue of each user.
#[derive(Default)]
pub struct Queues(Mutex<HashMap<UserId, Queue>>);

struct Queue {
    /// A build runs only while it has a permit.
    slots: Arc<Semaphore>,
    /// The builds that run or wait, by id.
    active: HashMap<BuildId, ActiveBuild>,
}

/// A handle on a build that has been started and has not ended.
#[derive(Clone)]
pub struct ActiveBuild {
    pub template: String,
    /// The keys of the uploads that the recipe names, which stay in the cache until the build ends.
    pub uploads: Arc<[String]>,
    pub log: Arc<Log>,
    /// Cancel this to stop the build.
    pub stop: CancellationToken,
    /// This is cancelled once the build has ended, and its end is recorded.
    pub ended: CancellationToken,
}

impl ActiveBuild {
    pub fn new(template: &str, recipe: &Recipe) -> Self {
        Self {
            template: template.into(),
            uploads: build::uploads_of(recipe).map(build::upload_key).collect(),
            log: Arc::default(),
            stop: CancellationToken::new(),
            ended: CancellationToken::new(),
        }
    }
}

impl Queues {
    /// The user's builds that run or wait, by id.
    pub fn active(&self, owner: &UserId) -> HashMap<BuildId, ActiveBuild> {
        let queues = self.0.lock();
        queues
            .get(owner)
            .map(|queue| queue.active.clone())
            .unwrap_or_default()
    }

    /// Adds a build, and returns the semaphore from which it must get a permit to run.
    pub fn add(
        &self,
        owner: &UserId,
        id: &BuildId,
        build: ActiveBuild,
    ) -> Result<Arc<Semaphore>, Error> {
        let mut queues = self.0.lock();
        let queue = queues.entry(owner.clone()).or_insert_with(|| Queue {
            slots: Arc::new(Semaphore::new(MAX_RUNNING)),
            active: HashMap::new(),
        });
        if queue.active.contains_key(id) {
            return Err(already_started());
        }
        if queue.active.len() == MAX_ACTIVE {
            tracing::info!(
                build = id.as_str(),
                user = %owner,
                "build refused: too many are under way"
            );
            let message = format!("a user may have {MAX_ACTIVE} builds under way");
            return Err(dormouse_sandbox::Error::Quota(message).into());
        }
        queue.active.insert(id.clone(), build);
        Ok(queue.slots.clone())
    }

    pub fn remove(&self, owner: &UserId, id: &BuildId) {
        if let Some(queue) = self.0.lock().get_mut(owner) {
            queue.active.remove(id);
        }
    }
}

pub fn already_started() -> Error {
    Error::Conflict("this build has been started already".into())
}
