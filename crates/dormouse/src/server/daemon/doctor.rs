//! `doctor`: prints the server's checks of this host.

use dormouse_api::home::Home;
use dormouse_server::Verdict;

use super::service;
use crate::exit::{self, Exit};
use crate::output::{self, Format};

pub fn run(format: Format) -> Exit {
    let home = Home::from_env()?;
    service::rerun_as_service_user(&home)?;

    let checks = dormouse_server::doctor(&home);
    output::list(format, &checks, ["CHECK", "RESULT", "DETAIL"], |check| {
        let result = format!("{:?}", check.verdict).to_lowercase();
        [check.name.into(), result, check.detail.clone()]
    });

    if checks.iter().any(|check| check.verdict == Verdict::Error) {
        return Ok(exit::FAILURE);
    }
    Ok(exit::SUCCESS)
}
