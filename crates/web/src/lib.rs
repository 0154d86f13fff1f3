//! The app in `web/`, as `build.rs` has built it. It knows nothing of HTTP.

pub struct Asset {
    /// From the root, with no leading slash.
    pub path: &'static str,
    pub gzipped: &'static [u8],
}

pub static ASSETS: &[Asset] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));
