//! What all downloads have in common: the type of a reply, retries, and which hosts are local.

use std::io::Read;
use std::time::Duration;

use url::{Host, Url};

/// How many tries in a row may bring no byte.
pub const MAX_TRIES: u32 = 4;
/// The wait before a retry, which is multiplied by the number of tries so far.
pub const PAUSE: Duration = Duration::from_millis(250);

/// An HTTP response whose body is read as it comes.
pub type Reply = http::Response<Box<dyn Read>>;

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}
