//! The host's requests about the workload's files. Everything here blocks, on a thread inside the
//! workload that ends with the request.

mod entries;
mod operations;
mod paths;
mod transfer;
mod watch;

use std::io;

use dormouse_link::message::{Failure, Reply};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

pub use self::operations::operate;
pub use self::transfer::{chunk_writer, download, read_folder, upload};
use crate::account::Account;

/// Makes `user` the owner of what this thread creates from now on. The thread may still reach every
/// file, as the caller could by asking for root.
fn act_as(user: &str) -> Reply<Account> {
    let account = Account::find(user)?;
    assume_with_file_access(&account)
        .map_err(|error| Failure::io(format_args!("become {}", account.name), &error))?;
    Ok(account)
}

fn assume_with_file_access(account: &Account) -> io::Result<()> {
    rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    account.assume()?;
    let kept = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(())
}
