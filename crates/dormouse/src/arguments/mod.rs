//! The command line. The comments here are its help.

mod agents;
mod browser;
mod chats;
mod memory;
mod network;
mod sandboxes;
#[cfg(feature = "server")]
mod server;
mod templates;
mod tools;
mod users;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use dormouse_api::units;

pub use self::agents::*;
pub use self::browser::*;
pub use self::chats::*;
pub use self::memory::*;
pub use self::network::*;
pub use self::sandboxes::*;
#[cfg(feature = "server")]
pub use self::server::*;
pub use self::templates::*;
pub use self::tools::*;
pub use self::users::*;

/// Gives every AI agent its own computer: a microVM that wakes on a message, works, and sleeps at no cost
#[derive(Parser)]
#[command(name = "dormouse", version)]
pub struct Arguments {
    /// Act for this one of your end users, and see only what is theirs
    #[arg(long, global = true, value_name = "ID")]
    pub end_user: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

// With `defer`, only the command that is run has its options built. Building them all is most of the program's start.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Server(ServerCommand),
    /// Put every sandbox to sleep and stop the server
    Down,
    /// Have the server read its configuration and its program again, with sandboxes left running
    Reload,
    /// Save the whole home while the server runs. The file opens every secret
    Backup {
        /// `-` is stdout
        file: PathBuf,
    },
    /// Remove now the disks, snapshots and downloads that nothing uses and that can be made again
    Clean {
        /// [default: sandbox.keep_unused, which is 30d]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        unused_for: Option<Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// Show your limits, and how much of them you use
    Quota(Format),
    /// Show the running server
    Status(Format),
    /// Print `export` lines that point clients at this server
    Env,
    /// Print a one-time link, QR code and short code with which a phone or browser signs in to the app
    Pair(Format),
    /// Manage the devices that are signed in to the app
    #[command(subcommand)]
    Device(DeviceCommand),
    /// Run one command in a throwaway sandbox, starting the server if need be
    Run {
        #[command(flatten)]
        machine: Machine,
        #[command(flatten)]
        process: Process,
    },
    /// Make a sandbox and print its id. Without --allow it may reach any public host
    Create {
        name: Option<String>,
        #[command(flatten)]
        machine: Machine,
        /// Set a variable for all of its commands
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
        env: Vec<(String, String)>,
    },
    /// Run a command in a sandbox, waking it if need be
    Exec {
        sandbox: String,
        /// Print its pid and return. It then sleeps and wakes with the sandbox
        #[arg(short, long)]
        detach: bool,
        /// Keep the sandbox awake until the detached command ends, for at most this long
        #[arg(long, requires = "detach", value_name = "DURATION", value_parser = units::duration)]
        hold: Option<Duration>,
        #[command(flatten)]
        process: Process,
    },
    /// Open a login shell in a sandbox
    Shell {
        sandbox: String,
        #[arg(short, long)]
        user: Option<String>,
    },
    /// Follow a command that is running or has lately ended, and exit with its status
    Attach {
        sandbox: String,
        pid: u32,
        /// Skip this many bytes of its output, counting stdout and stderr together
        #[arg(long, value_name = "OFFSET", default_value_t = 0)]
        from: u64,
    },
    /// List the commands running in a sandbox
    Ps {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Send a signal to a command and its children
    Kill {
        sandbox: String,
        pid: u32,
        #[arg(short, long, default_value = "TERM")]
        signal: String,
    },
    /// Copy a file or folder in or out; one side is SANDBOX:PATH
    Cp {
        source: OsString,
        destination: OsString,
        /// Who owns what is created in the sandbox
        #[arg(short, long)]
        user: Option<String>,
    },
    /// List sandboxes
    Ls(Format),
    /// Save a sandbox's RAM and end its VM
    Sleep {
        sandbox: String,
        /// Keep only the disk, which ends its processes
        #[arg(long)]
        cold: bool,
        /// Cut work in progress short
        #[arg(long)]
        force: bool,
    },
    /// Wake a sandbox that is asleep, or boot one that is cold
    Wake { sandbox: String },
    /// Keep a sandbox awake for a while, and print the hold's id. With no duration, list its holds
    Hold {
        sandbox: String,
        #[arg(value_parser = units::duration)]
        duration: Option<Duration>,
        /// End all of its holds
        #[arg(long, conflicts_with = "duration")]
        release: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Copy a sandbox with its running processes, and print one new id a line
    Fork {
        /// How many copies
        #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
        count: u32,
        sandbox: String,
    },
    /// Manage named snapshots, which `create -t` starts from
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Show what a sandbox takes of the host
    Usage {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete sandboxes and their disks
    Rm {
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Show a sandbox's console
    Logs { sandbox: String },
    /// Show or change what a sandbox may reach. A change counts at once
    Policy(PolicyOptions),
    /// List the groups of hosts that a rule can name
    Groups(Format),
    /// Show the connections and requests that a sandbox has made, with their verdicts
    Egress {
        sandbox: String,
        /// Go on showing new ones. With --json, each is an object on a line
        #[arg(short, long)]
        follow: bool,
        /// Show only those that were not allowed, or failed
        #[arg(long)]
        refused: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a link to a web server in a sandbox. Following it wakes the sandbox
    Preview(PreviewOptions),
    /// Carry TCP connections from this machine to ports in a sandbox, until interrupted
    Forward {
        sandbox: String,
        /// With no LOCAL it is the same number, and 0 picks a free one
        #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = port_pair)]
        ports: Vec<(u16, u16)>,
        /// The address to listen on. Whoever can reach it needs no key
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
        bind: IpAddr,
    },
    /// Manage secrets, of which sandboxes see only placeholders
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Manage templates, the root disks that sandboxes start from
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Use the model in a sandbox of the `model` template
    #[command(subcommand)]
    Model(ModelCommand),
    /// The guests' kernel
    #[command(subcommand)]
    Kernel(KernelCommand),
    /// Serve sandboxes to an MCP client, on stdin and stdout
    Mcp {
        /// Let it copy files from and to this local folder
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
        /// Let it use all your own sandboxes, and not only those made through MCP
        #[arg(long)]
        all: bool,
    },
    /// Manage harnesses, the programs that drive a model
    #[command(subcommand)]
    Harness(HarnessCommand),
    /// Manage agents
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Connect MCP servers and mail, say which agent may call what, and see what they have called
    #[command(subcommand)]
    Tool(ToolCommand),
    /// Manage the browsers that agents lease: their profiles, and which sites each agent may use
    #[command(subcommand)]
    Browser(BrowserCommand),
    /// Manage the logins, cards and addresses that are filled into pages for agents, who never see them
    #[command(subcommand)]
    Vault(VaultCommand),
    /// Manage skills: folders with a SKILL.md, which new chats get at /mnt/skills
    #[command(subcommand)]
    Skill(SkillCommand),
    /// Talk to an agent, continuing your latest chat with it
    Chat(ChatOptions),
    /// Manage chats
    #[command(subcommand)]
    Chats(ChatsCommand),
    /// Read and manage what agents remember: a git repository of Markdown notes
    #[command(subcommand)]
    Memory(MemoryCommand),
    /// List your end users, and export or erase all that is held on one
    #[command(subcommand)]
    EndUser(EndUserCommand),
    /// Manage accounts at GitHub, Gitea and Forgejo
    #[command(subcommand)]
    Forge(ForgeCommand),
    /// List repositories, and set their set-up scripts
    #[command(subcommand)]
    Repo(RepoCommand),
    /// Send a chat messages at set times
    #[command(subcommand)]
    Schedule(ScheduleCommand),
    /// Let signed HTTP requests send a chat messages
    #[command(subcommand)]
    Webhook(WebhookCommand),
    /// Manage users
    #[command(subcommand)]
    User(UserCommand),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn variable(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into()))
        .ok_or_else(|| "write it as NAME=VALUE".into())
}
