//! The arguments of `template`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use dormouse_api::units;

use super::Format;

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Build a template from an image or a Dockerfile, or a built-in one. Sandboxes that exist keep what they have
    Build(Box<TemplateBuild>),
    /// Give a template another name, such as an id that is written into a program
    Alias { alias: String, template: String },
    /// Stop the builds of a template that are under way
    Cancel { name: String },
    /// List templates
    Ls(Format),
    /// Delete a template, one NAME:TAG of it, or an alias
    Rm { name: String },
}

#[derive(Args)]
#[command(group(ArgGroup::new("source").args(["from", "file"])))]
pub struct TemplateBuild {
    /// NAME or NAME:TAG. Built in are base, browser and code-interpreter-v1
    pub name: String,
    /// The folder that COPY reads [default: the Dockerfile's]
    #[arg(requires = "file")]
    pub context: Option<PathBuf>,
    /// An image in a registry, another template, or a file: an OCI or `docker save` archive, or a tar of a root
    #[arg(long, value_name = "IMAGE")]
    pub from: Option<String>,
    #[arg(short, long, value_name = "DOCKERFILE")]
    pub file: Option<PathBuf>,
    /// A value for one of the Dockerfile's ARGs
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair, requires = "file")]
    pub build_arg: Vec<(String, String)>,
    /// The Dockerfile's stage to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "file")]
    pub target: Option<String>,
    /// A command that is already running in every new sandbox [default: the Dockerfile's own ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND", requires = "source")]
    pub start: Option<String>,
    /// A command that succeeds once that is ready
    #[arg(long, value_name = "COMMAND", requires = "source")]
    pub ready: Option<String>,
    /// A port that it listens on once it is ready
    #[arg(long, value_name = "PORT", requires = "source", conflicts_with = "ready")]
    pub ready_port: Option<u16>,
    /// Another name for the template
    #[arg(long, requires = "source")]
    pub alias: Vec<String>,
    /// For its steps, and for its sandboxes unless they say otherwise
    #[arg(long, requires = "source")]
    pub cpus: Option<u32>,
    /// Likewise
    #[arg(long, value_parser = units::mebibytes, requires = "source")]
    pub ram: Option<u64>,
    /// Sign in to the registry as this user. The password comes from stdin
    #[arg(long, value_name = "USER", requires = "source")]
    pub login: Option<String>,
    /// The registry that the password is for [default: that of --from]
    #[arg(long, value_name = "HOST", requires = "login")]
    pub registry: Option<String>,
    /// Run every step again, or for a built-in template use today's packages
    #[arg(long, visible_alias = "no-cache")]
    pub fresh: bool,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}
