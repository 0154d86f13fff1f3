//! The commands that only a build with the server in it has. The comments here are their help.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ServerCommand {
    /// Start the server in the background, and print its URL once it is ready
    Up(ServerOptions),
    /// Run the server in the foreground
    Serve {
        #[command(flatten)]
        options: ServerOptions,
        /// How `up` starts it: leave the terminal, and report readiness on stdout
        #[arg(long, hide = true)]
        background: bool,
        #[arg(long, hide = true)]
        any_port: bool,
    },
    /// Check that this host can run sandboxes
    Doctor(Format),
    /// Measure this host, with a server of its own, beside the bare VMM. It takes a quarter of an hour
    Bench {
        /// Measure only these
        #[arg(long, value_delimiter = ',', value_parser = dormouse_bench::GROUPS)]
        only: Vec<String>,
        /// Use small sizes and few rounds
        #[arg(long)]
        quick: bool,
        /// Also install this harness, and time it from a cold boot
        #[arg(long, value_name = "NAME")]
        harness: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Fill an empty home from a backup. No server may be running on it
    Restore {
        /// `-` is stdin
        file: PathBuf,
        /// Only check that the backup is whole
        #[arg(long)]
        check: bool,
    },
}

#[derive(Args, Default)]
pub struct ServerOptions {
    /// Port 0 picks a free one [default: 127.0.0.1:7420]
    #[arg(long, value_name = "ADDR", value_parser = dormouse_server::parse_listen)]
    pub listen: Option<SocketAddr>,
    /// [default: auto]
    #[arg(long, value_parser = ["auto", "firecracker", "qemu", "container"])]
    pub driver: Option<String>,
    /// Also serve HTTPS under this name, with a certificate from Let's Encrypt, whose terms you thereby accept
    #[arg(long, value_name = "NAME", value_parser = dormouse_server::parse_domain)]
    pub domain: Option<String>,
    /// Where to listen for HTTPS [default: port 443 of every address]
    #[arg(long, value_name = "ADDR", value_parser = dormouse_server::parse_https_listen)]
    pub https_listen: Option<SocketAddr>,
}

impl ServerOptions {
    /// Each as one word.
    pub fn flags(&self) -> Vec<String> {
        let [listen, https] = [self.listen, self.https_listen]
            .map(|address| address.map(|address| address.to_string()));
        let all = [
            ("listen", &listen),
            ("driver", &self.driver),
            ("domain", &self.domain),
            ("https-listen", &https),
        ];
        all.iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)))
            .collect()
    }
}
