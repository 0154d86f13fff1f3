//! Switches guests between Debian's kernel and the lean one.

use std::sync::Arc;

use dormouse_api::host::KernelKind;
use dormouse_templates::Progress;

use crate::{Error, Node, Result};

/// The kernel that the next boot uses.
pub fn in_use(node: &Node) -> KernelKind {
    if !node.sandboxes.has_vms() {
        KernelKind::Host
    } else if node.platform.has_lean_kernel() {
        KernelKind::Lean
    } else {
        KernelKind::Debian
    }
}

/// Compiles the lean kernel. With `fresh`, it is compiled even if the cache has one.
pub async fn build_lean(node: Arc<Node>, fresh: bool, progress: Progress) -> Result<()> {
    node.platform
        .build_lean_kernel(fresh, move |fraction, step| progress(fraction, step))
        .await?;
    node.sandboxes.sweep().await;
    tracing::info!("lean kernel built");
    Ok(())
}

/// Removes the lean kernel, so that guests boot Debian's again.
pub async fn remove_lean(node: &Node) -> Result<()> {
    let existed = node.platform.remove_lean_kernel().await?;
    if !existed {
        let message = "there is no lean kernel; `dormouse kernel build` makes it";
        return Err(Error::Missing(message.into()));
    }
    node.sandboxes.sweep().await;
    tracing::info!("lean kernel removed");
    Ok(())
}
