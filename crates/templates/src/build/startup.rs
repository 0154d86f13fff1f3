//! Settles what a build's sandboxes start with: systemd, services, and a start command.

use anyhow::ensure;
use dormouse_api::template::Recipe;
use dormouse_base::check_name;
use dormouse_link::message::SYSTEMD;
use dormouse_oci::Image;
use dormouse_sandbox::{Ready, Service, Start};

use super::finish::login_shell;
use super::{Made, accounts, given};

/// How long a start command or a service gets when nothing says when it is ready.
const SETTLING_SECONDS: u64 = 5;
const MAX_SERVICES: usize = 8;
const MAX_COMMAND: usize = 16 * 1024;

pub fn check(recipe: &Recipe) -> anyhow::Result<()> {
    let services = recipe
        .dormouse
        .as_ref()
        .map_or(&[][..], |ours| &ours.services);
    ensure!(
        services.len() <= MAX_SERVICES,
        "a template may have {MAX_SERVICES} services; for more, use systemd"
    );
    for (index, service) in services.iter().enumerate() {
        let name = &service.name;
        check_name(name)?;
        ensure!(
            name != "start",
            "`start` is the start command's name; choose another for the service"
        );
        ensure!(
            services[..index].iter().all(|other| other.name != *name),
            "two services are named `{name}`"
        );
        let fits = (1..=MAX_COMMAND).contains(&service.command.trim().len());
        ensure!(
            fits,
            "the service `{name}` needs a command, of up to {} KiB",
            MAX_COMMAND >> 10
        );
    }
    Ok(())
}

/// As Dockerfiles for systemd end.
fn runs_systemd(made: &Made) -> bool {
    let (tree, config) = (&made.image.tree, &made.image.config);
    let program = config
        .entrypoint
        .iter()
        .chain(&config.cmd)
        .flatten()
        .next()
        .and_then(|path| tree.resolve(path).ok());
    made.has_command && program.is_some_and(|path| path.ends_with(b"/systemd/systemd"))
}

/// With `is_plain` the Dockerfile's own command is left out. Also returns whether it would be right to do that.
pub fn settle(
    made: &Made,
    recipe: &Recipe,
    is_plain: bool,
) -> anyhow::Result<(dormouse_sandbox::Image, bool)> {
    let (tree, mut image) = (&made.image.tree, made.inherited.clone());
    let ours = recipe.dormouse.clone().unwrap_or_default();
    image.systemd |= ours.systemd || runs_systemd(made);
    ensure!(
        !image.systemd || SYSTEMD.iter().any(|path| tree.file(path).is_some()),
        "the image has no systemd; install it in a step, as with `RUN apt-get update && apt-get install -y systemd dbus`"
    );
    for service in ours.services {
        let is_known = service
            .user
            .iter()
            .all(|user| accounts::find(tree, user).is_some());
        ensure!(
            is_known,
            "the image lacks the user of the service `{}`",
            service.name
        );
        image
            .services
            .retain(|inherited| inherited.name != service.name);
        image.services.push(Service {
            name: service.name,
            argv: login_shell(tree, &service.command),
            user: service.user,
        });
    }
    ensure!(
        image.services.len() <= MAX_SERVICES,
        "a template may have {MAX_SERVICES} services; for more, use systemd"
    );
    let (start, is_optional) = if is_plain {
        (None, false)
    } else {
        start(made, recipe)
    };
    let ready = Ready::Seconds(if image.services.is_empty() {
        0
    } else {
        SETTLING_SECONDS
    });
    let waiting = (image.systemd || !image.services.is_empty()).then(|| Start {
        argv: Vec::new(),
        ready,
    });
    Ok((
        dormouse_sandbox::Image {
            start: start.or(waiting),
            ..image
        },
        is_optional,
    ))
}

/// E2B's `wait_for_port` needs `ss`, which many images lack.
fn awaited_port(command: &str) -> Option<u16> {
    let rest = command
        .strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#)
        .and_then(|rest| rest.strip_suffix(r#")" ]"#));
    rest.or_else(|| command.strip_prefix("ss -tuln | grep :"))?
        .parse()
        .ok()
}

fn health_check(image: &Image) -> Option<Ready> {
    match image.config.healthcheck.as_ref()?.test.as_deref()? {
        [kind, text] if kind == "CMD-SHELL" => Some(Ready::Command(vec![
            "/bin/sh".into(),
            "-c".into(),
            text.clone(),
        ])),
        [kind, words @ ..] if kind == "CMD" => Some(Ready::Command(words.into())),
        _ => None,
    }
}

/// And whether it is only the Dockerfile's, which may have been written for `docker run` and need more to work.
fn start(made: &Made, recipe: &Recipe) -> (Option<Start>, bool) {
    let (tree, config) = (&made.image.tree, &made.image.config);
    let by_command = |text| {
        awaited_port(text)
            .filter(|_| tree.file("usr/bin/ss").is_none())
            .map_or_else(|| Ready::Command(login_shell(tree, text)), Ready::Port)
    };
    let ready = recipe
        .dormouse
        .as_ref()
        .and_then(|ours| ours.ready_port)
        .map(Ready::Port)
        .or(given(&recipe.ready_cmd).map(by_command));
    let own: Vec<_> = config
        .entrypoint
        .iter()
        .chain(&config.cmd)
        .flatten()
        .filter(|_| made.has_command && !runs_systemd(made))
        .cloned()
        .collect();
    let (settled, is_optional) = (Ready::Seconds(SETTLING_SECONDS), ready.is_none());
    match (given(&recipe.start_cmd), made.inherited.start.clone()) {
        (Some(text), _) => (
            Some(Start {
                argv: login_shell(tree, text),
                ready: ready.unwrap_or(settled),
            }),
            false,
        ),
        _ if !own.is_empty() => (
            Some(Start {
                argv: own,
                ready: ready.or(health_check(&made.image)).unwrap_or(settled),
            }),
            is_optional,
        ),
        (None, Some(inherited)) => (
            Some(Start {
                ready: ready.unwrap_or(inherited.ready),
                ..inherited
            }),
            false,
        ),
        (None, None) => (
            ready.map(|ready| Start {
                argv: Vec::new(),
                ready,
            }),
            false,
        ),
    }
}
