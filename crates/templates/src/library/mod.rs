//! Keeps disks under names.

pub(crate) mod names;
