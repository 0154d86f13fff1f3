//! Stores and removes a device's subscription to push messages.

use dormouse_base::{DeviceId, canonical_json};

use super::web_push::Subscription;
use crate::{Error, Node, Result};

/// Checks a subscription, and stores it in place of any that the device had.
pub async fn subscribe(node: &Node, device: &DeviceId, subscription: &Subscription) -> Result<()> {
    // Building a message checks the endpoint and the keys. The message is not sent.
    node.push
        .sender
        .request(subscription, "check", b"")
        .map_err(Error::invalid)?;

    let stored = canonical_json(subscription);
    node.store.set_device_push(device, Some(&stored)).await?;
    Ok(())
}

/// Removes the device's subscription, if it has one.
pub async fn unsubscribe(node: &Node, device: &DeviceId) -> Result<()> {
    node.store.set_device_push(device, None).await?;
    Ok(())
}
