//! Starts, stops and crashes a host's server.

use std::fs::File;

use super::Host;
use crate::support::{kill, wait_until};

impl Host {
    /// Starts the server.
    pub fn up(&self) {
        self.run(&["up"]).ok();
    }

    /// Stops the server cleanly, and starts another.
    pub fn down_then_up(&self) {
        self.run(&["down"]).ok();
        self.up();
    }

    pub fn server_pid(&self) -> u32 {
        let pid = self.json(&["status"])["pid"].as_u64().unwrap();
        pid.try_into().unwrap()
    }

    /// Kills the server, and returns once another could start.
    pub fn crash_server(&self) {
        kill(self.server_pid());
        self.wait_for_no_server();
    }

    /// Starts a server in place of one that has crashed by itself.
    pub fn recover(&self) {
        self.wait_for_no_server();
        self.up();
    }

    fn wait_for_no_server(&self) {
        wait_until("the lock to be free", || {
            let lock = File::open(self.home.join("server.lock")).unwrap();
            lock.try_lock_shared().is_ok()
        });
    }
}
