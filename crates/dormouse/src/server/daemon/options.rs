//! The options that `up` and `serve` share.

use std::net::SocketAddr;

use clap::{Args, ValueEnum};

use super::logging::{LogFormat, LogLevel};

#[derive(Args, Default)]
pub struct ServerOptions {
    /// The address to listen on. Port 0 picks a free port [default: `127.0.0.1:7420`]
    #[arg(long, value_name = "ADDR", value_parser = dormouse_server::parse_listen)]
    pub listen: Option<SocketAddr>,
    /// What runs the sandboxes [default: `auto`]
    #[arg(long, value_parser = ["auto", "firecracker", "qemu", "container"])]
    pub driver: Option<String>,
    /// Also serve HTTPS under this name, with a certificate from Let's Encrypt. By using this
    /// option you accept Let's Encrypt's terms.
    #[arg(long, value_name = "NAME", value_parser = dormouse_server::parse_domain)]
    pub domain: Option<String>,
    /// The address to listen on for HTTPS [default: port 443 of every address]
    #[arg(long, value_name = "ADDR", value_parser = dormouse_server::parse_https_listen)]
    pub https_listen: Option<SocketAddr>,
    /// Write the log as lines of text, or as one JSON object on each line [default: `text`]
    #[arg(
        long,
        value_name = "FORMAT",
        env = "DORMOUSE_LOG_FORMAT",
        hide_env_values = true
    )]
    pub log_format: Option<LogFormat>,
    /// How much to log. `debug` adds a line for each request [default: `info`]
    #[arg(
        long,
        value_name = "LEVEL",
        env = "DORMOUSE_LOG_LEVEL",
        hide_env_values = true
    )]
    pub log_level: Option<LogLevel>,
}

impl ServerOptions {
    /// The options that were given, as arguments for `serve`. Each is one word, `--name=value`.
    pub fn to_flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        if let Some(address) = self.listen {
            flags.push(format!("--listen={address}"));
        }
        if let Some(driver) = &self.driver {
            flags.push(format!("--driver={driver}"));
        }
        if let Some(domain) = &self.domain {
            flags.push(format!("--domain={domain}"));
        }
        if let Some(address) = self.https_listen {
            flags.push(format!("--https-listen={address}"));
        }
        if let Some(format) = self
            .log_format
            .and_then(|format| format.to_possible_value())
        {
            flags.push(format!("--log-format={}", format.get_name()));
        }
        if let Some(level) = self.log_level.and_then(|level| level.to_possible_value()) {
            flags.push(format!("--log-level={}", level.get_name()));
        }
        flags
    }
}
