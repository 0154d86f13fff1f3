//! `template`: lists, names and deletes templates, and hands builds to [`build`].

use clap::Subcommand;
use dormouse_api::template::{Aliased, Template};
use indicatif::HumanBytes;

use super::build::{self, BuildArgs};
use crate::client::{Client, encode};
use crate::output::{self, Format};

const BUILD_EXAMPLES: &str = "Examples:

    dormouse template build browser
    dormouse template build node --from node:22
    dormouse template build app -f Dockerfile --start 'npm start' --ready-port 3000";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Build a template from an image or a Dockerfile, or build a built-in one.
    ///
    /// Sandboxes that exist keep the disk that they have. See docs/builder/templates.md, and also
    /// docs/builder/systems.md for `--service` and `--systemd`, and docs/owner/models.md for
    /// `--weights`.
    #[command(after_long_help = BUILD_EXAMPLES)]
    Build(Box<BuildArgs>),
    /// Give a template another name, such as an id that is written into a program.
    Alias {
        /// The new name.
        alias: String,
        /// The template that the new name stands for.
        template: String,
    },
    /// Stop the builds of a template that are under way.
    Cancel {
        /// The template's name.
        name: String,
    },
    /// List templates.
    Ls(Format),
    /// Delete a template, one version of it, or an alias.
    Rm {
        /// The template's name, `NAME:TAG`, or an alias.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Build(args) => build::run(client, *args).await,
        Command::Alias { alias, template } => add_alias(client, &alias, template).await,
        Command::Cancel { name } => build::cancel(client, &name, None).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&format!("/templates/{}", encode(name))).await,
    }
}

async fn add_alias(client: &Client, alias: &str, template: String) -> anyhow::Result<()> {
    let path = format!("/templates/aliases/{}", encode(alias));
    let target = Aliased {
        template,
        public: false,
    };
    client.put(&path, &target).await?;
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let templates: Vec<Template> = client.get("/v2/templates").await?;
    let headings = ["NAME", "SIZE", "BUILT", "TAGS", "ALIASES"];
    output::list(format, &templates, headings, |template| {
        let aliases = template.names.get(1..).unwrap_or_default();
        [
            template.id.clone(),
            HumanBytes(template.bytes).to_string(),
            template.created_at.clone(),
            template.tags.join(","),
            aliases.join(","),
        ]
    });
    Ok(())
}
