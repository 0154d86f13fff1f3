//! Repository chats: a clone in the sandbox, its changes, and its pull request.
//!
//! Git runs only in the sandbox, with a placeholder for the token. The host talks only to the
//! forge's API.
//!
//! | Module | Job |
//! |---|---|
//! | `checkout` | Decides what a new chat will clone |
//! | `prepare`, `step`, `setup` | Clone the repository and run its set-up script, in a turn |
//! | `changes`, `diff`, `working_copy` | Show the agent's work, and publish it |
//! | `pushes`, `branches` | Decide which pushes the gateway lets through |
//! | `watch`, `polling` | Follow the pull request, and pass its feedback to the chat |
//! | `scripts` | The scripts that run git |

mod branches;
mod changes;
mod checkout;
mod diff;
mod polling;
mod prepare;
mod pushes;
mod scripts;
mod setup;
mod step;
mod watch;
mod working_copy;

pub(crate) use self::branches::reserve_branches;
pub(crate) use self::changes::follow_current_branch;
pub use self::changes::{Changes, changes, publish};
pub use self::checkout::RepositoryRequest;
pub(crate) use self::checkout::{plan_checkout, share_checkout};
pub use self::diff::Change;
pub use self::polling::watch_pulls;
pub(crate) use self::prepare::prepare;
pub(crate) use self::pushes::SandboxPushGuard;
pub use self::setup::{set_setup_script, setup_script};
pub(crate) use self::watch::check_pull_soon;
pub use self::watch::{Watch, set_wakes, watch};
