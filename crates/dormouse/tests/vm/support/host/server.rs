//! Starts, stops and crashes a host's server.

use std::fs::{self, File};

use super::Host;
use crate::support::{kill, wait_until};

impl Host {
    /// Starts the server.
    pub fn up(&self) {
        self.run(&["up"]).ok();
    }

    /// Stops the server cleanly, and starts another.
    #[track_caller]
    pub fn restart(&self) {
        self.run(&["down"]).ok();
        self.up();
    }

    pub fn server_pid(&self) -> u32 {
        let pid = self.json(&["status"])["pid"].as_u64().unwrap();
        pid.try_into().unwrap()
    }

    pub fn server_log(&self) -> String {
        fs::read_to_string(self.home.join("server.log")).unwrap()
    }

    /// Returns the server's notices for its operator, as one text.
    pub fn server_notices(&self) -> String {
        self.json(&["status"])["notices"].to_string()
    }

    /// Kills the server, and returns once another could start.
    pub fn crash_server(&self) {
        kill(self.server_pid());
        self.wait_for_no_server();
    }

    pub fn crash_and_restart(&self) {
        self.crash_server();
        self.up();
    }

    /// Kills the server, which leaves its sandboxes running, and starts one with `config`.
    pub fn crash_and_reconfigure(&self, config: &str) {
        self.crash_server();
        self.configure(config);
        self.up();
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
