//! Random ids. They need only be unique, so they never wait for the kernel to gather entropy.

use std::io;

use rustix::rand::GetRandomFlags;

/// 128 random bits, as 32 hexadecimal digits.
pub fn hex() -> io::Result<String> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, GetRandomFlags::INSECURE)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// A UUID of version 4.
pub fn uuid() -> io::Result<String> {
    let hex = hex()?;
    Ok(format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    ))
}
