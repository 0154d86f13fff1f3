//! The steps of a life cycle at which tests crash the server or make it fail.

use crate::Error;

pub fn step(name: &str) -> Result<(), Error> {
    dormouse_base::fault::step(name).map_err(Error::host)
}
