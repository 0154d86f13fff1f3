//! Decides what a template's sandboxes start with: systemd, services, and a start command. No I/O.

use anyhow::ensure;
use dormouse_api::template::{Recipe, RecipeExtras};
use dormouse_base::check_name;
use dormouse_link::message::SYSTEMD;
use dormouse_oci::{Config, Tree};
use dormouse_sandbox::{Image, Ready, Service, Start};

use super::accounts;
use super::draft::Draft;
use super::recipe::non_blank;
use super::shell::login_command;

/// How long a start command or a service gets when nothing says when it is ready.
const SETTLING_SECONDS: u64 = 5;
const MAX_SERVICES: usize = 8;
const MAX_COMMAND_BYTES: usize = 16 * 1024;

pub struct Startup {
    pub image: Image,
    /// What to use if `image` does not get ready. There is a fallback only if the start command is
    /// just the Dockerfile's, which may have been written for `docker run` and need more to work.
    pub fallback: Option<Image>,
}

/// Refuses services that no template could have.
pub fn check_services(extras: &RecipeExtras) -> anyhow::Result<()> {
    let services = &extras.services;
    check_service_count(services.len())?;
    for (index, service) in services.iter().enumerate() {
        let name = &service.name;
        check_name(name)?;
        ensure!(
            name != "start",
            "`start` is the start command's name; choose another for the service"
        );
        let is_unique = services[..index].iter().all(|other| other.name != *name);
        ensure!(is_unique, "two services are named `{name}`");
        ensure!(
            (1..=MAX_COMMAND_BYTES).contains(&service.command.trim().len()),
            "the service `{name}` needs a command, of up to {} KiB",
            MAX_COMMAND_BYTES >> 10
        );
    }
    Ok(())
}

fn check_service_count(count: usize) -> anyhow::Result<()> {
    ensure!(
        count <= MAX_SERVICES,
        "a template may have {MAX_SERVICES} services; for more, use systemd"
    );
    Ok(())
}

/// Decides how the sandboxes of a finished draft start.
pub fn plan(draft: &Draft, recipe: &Recipe, workdir: Option<String>) -> anyhow::Result<Startup> {
    let mut image = with_services(draft, recipe)?;
    image.env = draft.image.config.variables();
    image.workdir = workdir;
    image.start = wait_for_services(&image);

    let tree = &draft.image.tree;
    let ready = requested_readiness(tree, recipe);
    let own_command = if runs_systemd(draft) {
        Vec::new()
    } else {
        draft.own_command()
    };
    let settled = Ready::Seconds(SETTLING_SECONDS);

    let mut fallback = None;
    if let Some(command) = non_blank(&recipe.start_cmd) {
        image.start = Some(Start {
            argv: login_command(tree, command),
            ready: ready.unwrap_or(settled),
        });
    } else if !own_command.is_empty() {
        if ready.is_none() {
            fallback = Some(image.clone());
        }
        image.start = Some(Start {
            argv: own_command,
            ready: ready
                .or(health_check(&draft.image.config))
                .unwrap_or(settled),
        });
    } else if let Some(inherited) = draft.inherited.start.clone() {
        image.start = Some(Start {
            argv: inherited.argv,
            ready: ready.unwrap_or(inherited.ready),
        });
    } else if let Some(ready) = ready {
        image.start = Some(Start {
            argv: Vec::new(),
            ready,
        });
    }
    Ok(Startup { image, fallback })
}

/// Adds the recipe's systemd and services to those that the draft has inherited.
fn with_services(draft: &Draft, recipe: &Recipe) -> anyhow::Result<Image> {
    let tree = &draft.image.tree;
    let extras = recipe.dormouse.clone().unwrap_or_default();
    let mut image = draft.inherited.clone();

    image.systemd |= extras.systemd || runs_systemd(draft);
    if image.systemd {
        ensure!(
            SYSTEMD.iter().any(|path| tree.file(path).is_some()),
            "the image has no systemd; install it in a step, as with `RUN apt-get update && \
             apt-get install -y systemd dbus`"
        );
    }

    for service in extras.services {
        if let Some(user) = &service.user {
            ensure!(
                accounts::find(tree, user).is_some(),
                "the image lacks the user of the service `{}`",
                service.name
            );
        }
        image
            .services
            .retain(|inherited| inherited.name != service.name);
        image.services.push(Service {
            name: service.name,
            argv: login_command(tree, &service.command),
            user: service.user,
        });
    }
    check_service_count(image.services.len())?;
    Ok(image)
}

/// Whether the Dockerfile's own command is systemd, as in Dockerfiles that are written for it.
fn runs_systemd(draft: &Draft) -> bool {
    let command = draft.own_command();
    let Some(program) = command.first() else {
        return false;
    };
    let resolved = draft.image.tree.resolve(program);
    resolved.is_ok_and(|path| path.ends_with(b"/systemd/systemd"))
}

/// A start with no command, which only has the snapshot wait for systemd and the services.
fn wait_for_services(image: &Image) -> Option<Start> {
    let has_services = !image.services.is_empty();
    if !has_services && !image.systemd {
        return None;
    }
    Some(Start {
        argv: Vec::new(),
        ready: Ready::Seconds(if has_services { SETTLING_SECONDS } else { 0 }),
    })
}

/// The recipe's own way of telling that a sandbox is ready.
fn requested_readiness(tree: &Tree, recipe: &Recipe) -> Option<Ready> {
    if let Some(port) = recipe
        .dormouse
        .as_ref()
        .and_then(|extras| extras.ready_port)
    {
        return Some(Ready::Port(port));
    }
    let command = non_blank(&recipe.ready_cmd)?;
    // E2B's `wait_for_port` needs `ss`, which many images lack.
    if let Some(port) = awaited_port(command)
        && tree.file("usr/bin/ss").is_none()
    {
        return Some(Ready::Port(port));
    }
    Some(Ready::Command(login_command(tree, command)))
}

/// The port in a command that E2B's `wait_for_port` has written, in either of its forms.
fn awaited_port(command: &str) -> Option<u16> {
    let port = match command.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#) {
        Some(rest) => rest.strip_suffix(r#")" ]"#)?,
        None => command.strip_prefix("ss -tuln | grep :")?,
    };
    port.parse().ok()
}

/// The image's `HEALTHCHECK`, as a way of telling that a sandbox is ready.
fn health_check(config: &Config) -> Option<Ready> {
    let argv = match config.healthcheck.as_ref()?.test.as_deref()? {
        [kind, command] if kind == "CMD-SHELL" => {
            vec!["/bin/sh".into(), "-c".into(), command.clone()]
        }
        [kind, words @ ..] if kind == "CMD" => words.to_vec(),
        _ => return None,
    };
    Some(Ready::Command(argv))
}
