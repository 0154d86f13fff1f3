//! Pauses and resumes a sandbox, whether it runs until a timeout or sleeps when idle.

use std::sync::Arc;

use dormouse_sandbox::{Sandbox, Sizes, SleepOptions, State};

use crate::{Error, Node, Result, creating};

#[derive(Clone, Copy)]
pub struct PauseOptions {
    /// Whether the RAM is saved. Otherwise the sandbox keeps only its disk.
    pub keep_ram: bool,
    /// Whether work in progress is cut short. It always is in a sandbox that has a timeout.
    pub force: bool,
    /// Whether to refuse if the guest does not answer.
    pub require_healthy_guest: bool,
    /// Whether to refuse `keep_ram` on a host that cannot save RAM.
    pub require_ram_support: bool,
    /// Whether to refuse a sandbox that is paused already, rather than discard its saved RAM.
    pub refuse_second_pause: bool,
}

pub struct ResumeOptions {
    /// The least time for which a sandbox that has a timeout then runs.
    pub min_timeout_ms: i64,
    /// The sizes that the caller expects. A sandbox of any other size is refused.
    pub sizes: Sizes,
    /// Whether a sandbox that is not running boots afresh, without its saved RAM.
    pub discard_ram: bool,
}

/// Stops a sandbox's VM. A sandbox that has nothing to stop is a conflict.
pub async fn pause(node: &Node, sandbox: &Arc<Sandbox>, options: PauseOptions) -> Result<()> {
    let keep_ram = options.keep_ram;
    let has_timeout = sandbox.lifetime().is_some();

    if options.require_healthy_guest && sandbox.is_silent().await {
        let message = "the guest does not answer, so the sandbox is left running";
        return Err(Error::Unavailable(message.into()));
    }
    if options.require_ram_support && keep_ram {
        node.sandboxes.check_keeps_ram()?;
    }

    // This pauses only a sandbox that has a timeout and is running. Any other is put to sleep.
    let has_paused = sandbox.pause(keep_ram).await?;
    if !has_paused {
        let has_nothing_to_stop = match sandbox.status().state {
            State::Cold | State::Failed => true,
            State::Asleep => keep_ram,
            State::Starting | State::Awake => false,
        };
        if has_nothing_to_stop || (options.refuse_second_pause && has_timeout) {
            return Err(Error::Conflict("the sandbox is not running".into()));
        }
        let sleep = SleepOptions {
            force: options.force,
            cold: !keep_ram,
        };
        sandbox.sleep(sleep).await?;
    }

    if let Some(failure) = sandbox.status().failure {
        let message = format!("the sandbox has stopped, but {failure}");
        return Err(Error::Incomplete(message));
    }
    Ok(())
}

/// Wakes or resumes a sandbox. Its timeout may be extended, but is never shortened.
pub async fn resume(sandbox: &Sandbox, options: ResumeOptions) -> Result<()> {
    creating::check_same_size(&sandbox.spec, &options.sizes)?;

    let is_paused_with_ram = !sandbox.is_running() && sandbox.status().state == State::Asleep;
    if is_paused_with_ram && options.discard_ram {
        let sleep = SleepOptions {
            force: false,
            cold: true,
        };
        sandbox.sleep(sleep).await?;
    }
    sandbox.resume(options.min_timeout_ms).await?;
    Ok(())
}
