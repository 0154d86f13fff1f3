//! A template's services. Init starts one again when it fails, so one may wait for another in that way.

use std::convert::Infallible;
use std::time::Duration;

use dormouse_link::message::{Process, Selector, Spawn, Status};
use serde::{Deserialize, Serialize};

use super::{failure, finish, spawn_of};
use crate::{Error, Guest, Spec};

/// Init's waits between these add up to a quarter of a minute.
const MAX_RUNS: usize = 7;
/// One that has failed before counts as up once it has run this long.
const STEADY: Duration = Duration::from_secs(3);

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub argv: Vec<String>,
    /// With none, the template's.
    pub user: Option<String>,
}

pub async fn begin(guest: &Guest, spec: &Spec) -> Result<(), Error> {
    let mut outcome = Ok(());
    for Service { name, argv, user } in &spec.image.services {
        let user = user.clone().unwrap_or_else(|| spec.user.clone());
        match guest
            .supervise(Spawn {
                tag: Some(name.clone()),
                user,
                ..spawn_of(spec, argv)
            })
            .await
        {
            Err(Error::Guest(why)) => {
                outcome = Err(failure(
                    &format!("service `{name}` did not start: {why}"),
                    b"",
                ))
            }
            started => drop(started?),
        }
    }
    outcome
}

/// The latest run of each that is failing or has failed. One that keeps failing is an error.
async fn shaky(guest: &Guest, spec: &Spec) -> Result<Vec<Process>, Error> {
    let (all, mut shaky) = (guest.processes().await?, Vec::new());
    for Service { name, .. } in &spec.image.services {
        let runs: Vec<_> = all
            .iter()
            .filter(|process| process.tag.as_ref() == Some(name))
            .collect();
        let Some(&latest) = runs
            .last()
            .filter(|latest| runs.len() > 1 || !latest.running)
        else {
            continue;
        };
        if !latest.running {
            let mut printed = Vec::new();
            match finish(
                guest
                    .attach(Selector::Id(latest.id.clone()), Some(0))
                    .await?,
                &mut printed,
            )
            .await?
            {
                Status::Code(0) | Status::Signal(2 | 15) => continue,
                status if runs.len() >= MAX_RUNS => {
                    return Err(failure(
                        &format!("service `{name}` keeps ending with {status}"),
                        &printed,
                    ));
                }
                _ => {}
            }
        }
        shaky.push(latest.clone());
    }
    Ok(shaky)
}

/// Returns only with what has gone wrong.
pub async fn watch(guest: &Guest, spec: &Spec) -> Error {
    let look = async {
        loop {
            tokio::time::sleep(STEADY).await;
            shaky(guest, spec).await?;
        }
    };
    let Err::<Infallible, _>(error) = look.await;
    error
}

pub async fn settle(guest: &Guest, spec: &Spec) -> Result<(), Error> {
    let mut before = Vec::new();
    while !spec.image.services.is_empty() {
        let now = shaky(guest, spec).await?;
        if now
            .iter()
            .all(|process| process.running && before.contains(&process.id))
        {
            break;
        }
        before = now.into_iter().map(|process| process.id).collect();
        tokio::time::sleep(STEADY).await;
    }
    Ok(())
}
