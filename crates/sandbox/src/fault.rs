//! The steps of a life cycle at which tests crash the server or make it fail.

use crate::error::Error;

/// Marks a step at which a test may inject a fault.
pub fn step(name: &str) -> Result<(), Error> {
    dormouse_base::fault::step(name).map_err(Error::host)
}

/// Marks a step that cannot fail, so that a test can only crash the server or make it wait there.
pub fn crash_point(name: &str) {
    let _ = dormouse_base::fault::step(name);
}
