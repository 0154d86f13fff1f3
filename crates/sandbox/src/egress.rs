//! Hands a guest's outbound connections to the gateway, with the grant of the sandbox whose link they came by.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use dormouse_gateway::{Grant, Policy, Secret};
use dormouse_link::Link;
use dormouse_link::message::{self, Dial};
use tokio::task::JoinSet;

use crate::Sandbox;

const MAX_DIAL: usize = 1024;
/// A program that retries meets the same trouble many times; its owner hears of it once in this long.
const REPEAT_AFTER: Duration = Duration::from_secs(20);

struct SandboxGrant {
    sandbox: Arc<Sandbox>,
    reported: Mutex<HashMap<String, Instant>>,
}

/// Returns only when the link has ended.
pub async fn serve(sandbox: Arc<Sandbox>, link: Link) -> String {
    let gateway = sandbox.shared.gateway.clone();
    let grant = Arc::new(SandboxGrant { sandbox, reported: Mutex::default() });
    let mut connections = JoinSet::new();
    while let Some(mut stream) = link.accept().await {
        while connections.try_join_next().is_some() {}
        let (gateway, grant) = (gateway.clone(), grant.clone());
        connections.spawn(async move {
            let Dial { host, port } = message::receive_within(&mut stream, MAX_DIAL).await?;
            gateway.serve(grant, &host, port, stream).await
        });
    }
    "its link has ended".into()
}

#[async_trait]
impl Grant for SandboxGrant {
    fn policy(&self) -> &Policy {
        &self.sandbox.spec.policy
    }

    async fn secrets(&self) -> Result<Vec<Secret>, String> {
        let rows = self.sandbox.secrets().await.map_err(|error| error.to_string())?;
        let open = |row| {
            let value = self.sandbox.shared.store.unseal(&row).map_err(|error| error.to_string())?;
            let dormouse_store::SecretRow { name, placeholder, spec: crate::SecretSpec { hosts, .. }, .. } = row;
            Ok(Secret { name, hosts, placeholder, value })
        };
        rows.into_iter().map(open).collect()
    }

    fn report(&self, trouble: String) {
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        reported.retain(|_, when| when.elapsed() < REPEAT_AFTER);
        if reported.len() < 8 && !reported.contains_key(&trouble) {
            reported.insert(trouble.clone(), Instant::now());
            let sandbox = self.sandbox.clone();
            tokio::spawn(async move { sandbox.shared.observer.notice(&sandbox.spec, trouble).await });
        }
    }
}
