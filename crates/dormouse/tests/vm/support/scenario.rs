//! Tests that share one set-up.
//!
//! Starting a server and a sandbox takes seconds, so a scenario does it once. It then checks
//! several behaviours in order, and the test runner reports each as a test of its own:
//!
//! ```ignore
//! scenario!(a_sleeping_sandbox: set_up => keeps_its_processes, wakes_for_a_command);
//!
//! fn set_up() -> Host { /* … */ }
//! fn keeps_its_processes(host: &Host) { /* … */ }
//! fn wakes_for_a_command(host: &Host) { /* … */ }
//! ```
//!
//! A behaviour takes the fixture by `&` or `&mut`, and may rely on what earlier ones left.
//! Running any one test runs its whole scenario.
//!
//! To skip a scenario on some hosts, write `if CONDITION` before the colon, where the condition
//! is a function that says why through `skip` and returns false. Attributes such as `#[ignore]`
//! go before the scenario's name.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A named check of a fixture.
pub type Behaviour<F> = (&'static str, fn(&mut F));

/// The point at which a scenario stopped.
pub struct Failure {
    /// The position of the first behaviour that did not pass.
    position: usize,
    /// The name of that behaviour, or of the set-up or the clean-up.
    stage: &'static str,
    message: String,
}

/// Sets the fixture up, checks the behaviours in order until one fails, and cleans up.
pub fn run<F>(set_up: fn() -> F, behaviours: &[Behaviour<F>]) -> Result<(), Failure> {
    let mut position = 0;
    let mut stage = "the set-up";
    // The fixture is dropped while a panic unwinds, which is when a host prints its server's log.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut fixture = set_up();
        for (index, (name, check)) in behaviours.iter().enumerate() {
            position = index;
            stage = name;
            check(&mut fixture);
        }
        stage = "the clean-up";
    }));
    outcome.map_err(|panic| Failure {
        position,
        stage,
        message: message_of(&*panic),
    })
}

/// Passes or fails the test of the behaviour `name`, which is one of `all`.
pub fn report(outcome: &Result<(), Failure>, all: &[&str], name: &str) {
    let Err(failure) = outcome else {
        return;
    };
    let position = all.iter().position(|other| *other == name).unwrap();
    if position == failure.position {
        panic!("{} failed: {}", failure.stage, failure.message);
    }
    assert!(
        position < failure.position,
        "not run, because {} failed first",
        failure.stage
    );
}

fn message_of(panic: &(dyn Any + Send)) -> String {
    if let Some(message) = panic.downcast_ref::<&str>() {
        return (*message).to_owned();
    }
    panic.downcast_ref::<String>().cloned().unwrap_or_default()
}

/// Declares a module `$name` with one test for each behaviour.
macro_rules! scenario {
    (
        $(#[$attribute:meta])* $name:ident $(if $can_run:path)?:
        $set_up:path => $($behaviour:ident),+ $(,)?
    ) => {
        mod $name {
            use $crate::support::scenario::{Failure, report};

            static OUTCOME: std::sync::OnceLock<Result<(), Failure>> = std::sync::OnceLock::new();

            fn run_all() -> Result<(), Failure> {
                use super::*;
                $(if !$can_run() {
                    return Ok(());
                })?
                $crate::support::scenario::run(
                    $set_up,
                    &[$((stringify!($behaviour), |fixture| super::$behaviour(fixture))),+],
                )
            }

            fn check(behaviour: &str) {
                report(OUTCOME.get_or_init(run_all), &[$(stringify!($behaviour)),+], behaviour);
            }

            $crate::support::scenario::tests!([$(#[$attribute])*] $($behaviour)+);
        }
    };
}

/// Declares a test for each name, all with the same attributes.
macro_rules! tests {
    ($attributes:tt $($behaviour:ident)+) => {
        $($crate::support::scenario::tests!(@one $attributes $behaviour);)+
    };
    (@one [$(#[$attribute:meta])*] $behaviour:ident) => {
        #[test]
        $(#[$attribute])*
        fn $behaviour() {
            check(stringify!($behaviour));
        }
    };
}

pub(crate) use {scenario, tests};
