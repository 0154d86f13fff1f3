//! The errors of setting the gateway up, and of parsing what users and operators write for it.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    /// A host, rule or setting is malformed. The text says how to write it.
    #[error("{0}")]
    Invalid(String),
}
