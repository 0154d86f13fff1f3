//! Starts a template's services, and judges whether they stay up.
//!
//! Init starts a service again when it fails, so one service may wait for another in that way.

use std::time::Duration;

use dormouse_link::message::{Process, Selector, Status};
use tokio::time::sleep;

use super::{template_error, template_process, wait_for_exit};
use crate::error::Error;
use crate::guest::{Guest, SIGTERM};
use crate::spec::Spec;

/// A service that has failed this often has failed for good. Init's waits between these runs add
/// up to a quarter of a minute.
const MAX_RUNS: usize = 7;
/// A service that has failed before counts as up once it has run this long.
const STABLE_AFTER: Duration = Duration::from_secs(3);
const SIGINT: i32 = 2;

/// Starts every service. If some cannot be started, the error names the last of them.
pub async fn start(guest: &Guest, spec: &Spec) -> Result<(), Error> {
    let mut outcome = Ok(());
    for service in &spec.image.services {
        let mut spawn = template_process(spec, &service.argv);
        spawn.tag = Some(service.name.clone());
        if let Some(user) = &service.user {
            spawn.user.clone_from(user);
        }
        match guest.supervise(spawn).await {
            Ok(_) => {}
            Err(Error::Guest(failure)) => {
                let problem = format!("service `{}` did not start: {failure}", service.name);
                outcome = Err(template_error(&problem, b""));
            }
            Err(error) => return Err(error),
        }
    }
    outcome
}

/// Returns only if a service keeps failing, or the guest is lost.
pub async fn wait_for_failure(guest: &Guest, spec: &Spec) -> Error {
    loop {
        sleep(STABLE_AFTER).await;
        if let Err(error) = unstable_services(guest, spec).await {
            return error;
        }
    }
}

/// Returns once each service that has failed has been running for [`STABLE_AFTER`].
pub async fn wait_until_stable(guest: &Guest, spec: &Spec) -> Result<(), Error> {
    if spec.image.services.is_empty() {
        return Ok(());
    }
    let mut earlier_runs = Vec::new();
    loop {
        let runs = unstable_services(guest, spec).await?;
        let have_all_lasted = runs
            .iter()
            .all(|run| run.running && earlier_runs.contains(&run.id));
        if have_all_lasted {
            return Ok(());
        }
        earlier_runs = runs.into_iter().map(|run| run.id).collect();
        sleep(STABLE_AFTER).await;
    }
}

/// The latest run of each service that has failed. A service that keeps failing is an error.
async fn unstable_services(guest: &Guest, spec: &Spec) -> Result<Vec<Process>, Error> {
    let processes = guest.processes().await?;
    let mut unstable = Vec::new();
    for service in &spec.image.services {
        let name = &service.name;
        let runs: Vec<_> = processes
            .iter()
            .filter(|process| process.tag.as_ref() == Some(name))
            .collect();
        let Some(&latest) = runs.last() else {
            continue;
        };
        if latest.running {
            if runs.len() > 1 {
                unstable.push(latest.clone());
            }
            continue;
        }

        let ended = guest
            .attach(Selector::Id(latest.id.clone()), Some(0))
            .await?;
        let mut output = Vec::new();
        let status = wait_for_exit(ended, &mut output).await?;
        let is_deliberate = matches!(status, Status::Code(0) | Status::Signal(SIGINT | SIGTERM));
        if is_deliberate {
            continue;
        }
        if runs.len() >= MAX_RUNS {
            let problem = format!("service `{name}` keeps ending with {status}");
            return Err(template_error(&problem, &output));
        }
        unstable.push(latest.clone());
    }
    Ok(unstable)
}
