//! Limits how many tests have a server at once.
//!
//! The tests of a scenario wait for the one of them that runs it, so the test runner needs many
//! more threads than there are cores. These slots are what bounds the load.

use std::cell::RefCell;
use std::sync::{Arc, Condvar, LazyLock, Mutex, Weak};

static FREE: LazyLock<Mutex<usize>> = LazyLock::new(|| Mutex::new(limit()));
static FREED: Condvar = Condvar::new();

thread_local! {
    static HELD: RefCell<Weak<Slot>> = const { RefCell::new(Weak::new()) };
}

fn limit() -> usize {
    match std::env::var("DORMOUSE_TEST_SLOTS") {
        Ok(slots) => slots.parse().unwrap(),
        Err(_) => std::thread::available_parallelism().unwrap().get(),
    }
}

pub struct Slot;

impl Slot {
    /// Waits for a slot. All the hosts that one thread makes share one.
    pub fn take() -> Arc<Self> {
        if let Some(slot) = HELD.with_borrow(Weak::upgrade) {
            return slot;
        }
        let free = FREE.lock().unwrap();
        let mut free = FREED.wait_while(free, |free| *free == 0).unwrap();
        *free -= 1;
        let slot = Arc::new(Self);
        HELD.set(Arc::downgrade(&slot));
        slot
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *FREE.lock().unwrap() += 1;
        FREED.notify_one();
    }
}
