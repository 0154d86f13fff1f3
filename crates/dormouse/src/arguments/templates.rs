//! The arguments of `template`, `model` and `kernel`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use dormouse_api::template::Service;
use dormouse_api::units;

use super::Format;

#[derive(Subcommand)]
#[command(defer = true)]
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
#[command(group(ArgGroup::new("source").args(["from", "file", "weights"]).multiple(true)))]
pub struct TemplateBuild {
    /// NAME or NAME:TAG. Built in are base, browser, code-interpreter-v1, desktop, docker and model
    pub name: String,
    /// The folder that COPY reads [default: the Dockerfile's]
    #[arg(requires = "file")]
    pub context: Option<PathBuf>,
    /// An image in a registry, another template, or a file: an OCI or `docker save` archive, or a tar of a root
    #[arg(long, value_name = "IMAGE", conflicts_with = "file")]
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
    /// Boot the image's systemd
    #[arg(long, requires = "source")]
    pub systemd: bool,
    /// A command that is started at every boot, and again if it fails
    #[arg(long, value_name = "NAME[@USER]=COMMAND", value_parser = service, requires = "source")]
    pub service: Vec<Service>,
    /// A model for the `model` template: a GGUF file, or OWNER/REPOSITORY[:QUANTIZATION] on Hugging Face
    #[arg(long, value_name = "MODEL")]
    pub weights: Option<String>,
    /// A command that succeeds once that is ready
    #[arg(long, value_name = "COMMAND", requires = "source")]
    pub ready: Option<String>,
    /// A port that it listens on once it is ready
    #[arg(
        long,
        value_name = "PORT",
        requires = "source",
        conflicts_with = "ready"
    )]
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
    /// Sign in to the registry or to Hugging Face as this user. The password or token comes from stdin
    #[arg(long, value_name = "USER", requires = "source")]
    pub login: Option<String>,
    /// The registry that the password is for [default: that of --from]
    #[arg(long, value_name = "HOST", requires = "login")]
    pub registry: Option<String>,
    /// Run every step again, or for a built-in template use today's packages
    #[arg(long, visible_alias = "no-cache")]
    pub fresh: bool,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ModelCommand {
    /// Print the model's answer to a prompt
    Ask {
        sandbox: String,
        prompt: String,
        #[arg(long, default_value_t = 512)]
        max_tokens: u32,
    },
    /// Show which model it serves, and the URL for OpenAI's clients
    Show {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Serve another model. Requests under way finish, and if it does not load the old one stays
    Swap {
        sandbox: String,
        /// A GGUF file here, which is copied in
        file: PathBuf,
        /// FILE is in the sandbox already
        #[arg(long)]
        inside: bool,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum KernelCommand {
    /// Compile a lean kernel, which boots faster than Debian's, and use it from now on
    Build {
        /// Compile today's source, even if the cache has a kernel
        #[arg(long)]
        fresh: bool,
    },
    /// Print which kernel guests boot
    Show(Format),
    /// Go back to Debian's kernel
    Rm,
}

fn service(text: &str) -> Result<Service, &'static str> {
    let (name, command) = text.split_once('=').ok_or("write it as NAME=COMMAND")?;
    let (name, user) = name
        .split_once('@')
        .map_or((name, None), |(name, user)| (name, Some(user.into())));
    Ok(Service {
        name: name.into(),
        command: command.into(),
        user,
    })
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as NAME=VALUE")
}
