//! An async lock for each key.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// Holds one key's lock until it is dropped.
pub type KeyedGuard = OwnedMutexGuard<()>;

/// Serializes work on the same key, and lets work on different keys run at once.
///
/// A key's lock exists only while someone holds it or waits for it.
#[derive(Default)]
pub struct KeyedLock {
    locks: Mutex<HashMap<String, Weak<AsyncMutex<()>>>>,
}

impl KeyedLock {
    /// Waits for the lock of `key`.
    pub async fn lock(&self, key: impl Into<String>) -> KeyedGuard {
        self.mutex_of(key.into()).lock_owned().await
    }

    /// Takes the lock of `key` if nobody holds it.
    pub fn try_lock(&self, key: impl Into<String>) -> Option<KeyedGuard> {
        self.mutex_of(key.into()).try_lock_owned().ok()
    }

    fn mutex_of(&self, key: String) -> Arc<AsyncMutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        if let Some(lock) = locks.get(&key).and_then(Weak::upgrade) {
            return lock;
        }
        let lock = Arc::default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_held_key_blocks_only_itself() {
        let locks = KeyedLock::default();
        let _held = locks.lock("a").await;
        assert!(locks.try_lock("a").is_none());
        assert!(locks.try_lock("b").is_some());
    }

    #[tokio::test]
    async fn a_released_key_is_forgotten() {
        let locks = KeyedLock::default();
        drop(locks.lock("a").await);
        let _held = locks.lock("b").await;
        assert_eq!(locks.locks.lock().len(), 1);
    }
}
