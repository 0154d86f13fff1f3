//! The boot id that the workload and the host see. The kernel's own would be the same in every copy
//! of a snapshot.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;

use parking_lot::Mutex;

use crate::random;

/// The file that the stub binds over the kernel's boot id.
pub const PATH: &str = "/dev/.boot_id";

static CURRENT: Mutex<String> = Mutex::new(String::new());

pub fn current() -> String {
    CURRENT.lock().clone()
}

/// Makes a new boot id. The host sees it even if the file cannot be written.
pub fn renew() -> io::Result<()> {
    let id = random::uuid()?;
    *CURRENT.lock() = id.clone();
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(PATH)?;
    file.write_all(format!("{id}\n").as_bytes())
}
