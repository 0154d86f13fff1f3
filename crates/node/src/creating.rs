//! The rules for making a sandbox from a template or a snapshot.
//!
//! Every choice arrives in [`Options`]. This module knows nothing of SDKs, headers or the shapes
//! of requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use dormouse_api::tools::ToolRules;
use dormouse_base::{EndUserId, UserId};
use dormouse_sandbox::{END_USER, Lifetime, Policy, Sandbox, Sizes, Snapshot, Spec};

use crate::{Error, Node, Result};

/// The label in which a sandbox keeps the idempotency key that it was created with.
const IDEMPOTENCY_LABEL: &str = "idempotency-key";

/// All that a caller can choose about a new sandbox.
pub struct Options {
    /// The name of the new sandbox.
    pub name: Option<String>,
    pub source: Source,
    pub sizes: Sizes,
    /// Variables that are added to those of the source.
    pub env: BTreeMap<String, String>,
    /// The caller's own labels. The one named [`END_USER`] gives the sandbox to an end user.
    pub metadata: BTreeMap<String, String>,
    /// The names of the secrets that the sandbox may use. With none, it has those of the source.
    pub secrets: Vec<String>,
    pub tools: ToolRules,
    pub memory: MemoryOptions,
    pub egress: Egress,
    pub ports: PortAccess,
    /// The `Host` header that requests to the sandbox's ports are given.
    pub request_host: Option<String>,
    /// The sandbox's timeout. Without one, it sleeps when it falls idle.
    pub lifetime: Option<Lifetime>,
    /// Whether the sandbox is deleted when it falls idle.
    pub throwaway: bool,
}

/// What a sandbox is made from: the snapshot if there is one, and otherwise the template.
pub struct Source {
    /// The id or name of a snapshot.
    pub snapshot: String,
    /// The name or alias of a template, with or without a tag.
    pub template: String,
}

/// Whether a new sandbox gets `/memory`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryOptions {
    /// With `None`, only an end user's sandbox gets a memory. A sandbox made from a snapshot that
    /// has a memory always gets one, so such a snapshot refuses `Some(false)`.
    pub enabled: Option<bool>,
    /// Whether the sandbox also gets credentials for the memory's mirror and observations.
    pub credentials: bool,
    /// Whether to fail, rather than go without, if the source cannot have a memory.
    pub required: bool,
}

/// What a new sandbox may connect to.
pub enum Egress {
    /// A snapshot's own policy, or the whole internet for a template.
    Inherited,
    /// The whole internet, or nothing if the source must stay offline.
    OpenIfPossible,
    /// This policy. Creating fails if the source cannot have it.
    Exactly(Policy),
}

/// Whether requests to a new sandbox's ports need a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PortAccess {
    Private,
    Public,
    /// Public, except for a source that must stay offline.
    PublicUnlessOffline,
}

/// Makes a running sandbox. A built-in template is built at its first use.
pub async fn create(node: &Node, owner: &UserId, options: Options) -> Result<Arc<Sandbox>> {
    create_with_labels(node, owner, options, BTreeMap::new()).await
}

/// Makes a running sandbox, unless one that was made with the same idempotency key still exists.
///
/// `options` is awaited only if a sandbox must be made. So a repeated request succeeds even if its
/// options are no longer valid, as when a secret that they name has been deleted.
pub async fn create_once<E: From<Error>>(
    node: &Node,
    owner: &UserId,
    end_user: Option<&EndUserId>,
    key: &str,
    options: impl Future<Output = std::result::Result<Options, E>>,
) -> std::result::Result<Arc<Sandbox>, E> {
    let _guard = node.create_locks.lock(format!("{owner} {key}")).await;
    if let Some(sandbox) = find_by_key(node, owner, end_user, key) {
        tracing::info!(user = %owner, sandbox = %sandbox.id, "repeated create found its sandbox");
        return Ok(sandbox);
    }

    let options = options.await?;
    let labels = BTreeMap::from([(IDEMPOTENCY_LABEL.to_owned(), key.to_owned())]);
    Ok(create_with_labels(node, owner, options, labels).await?)
}

/// Refuses sizes that differ from those of a machine that has already run.
pub fn check_same_size(spec: &Spec, sizes: &Sizes) -> Result<()> {
    check_unchanged(u64::from(spec.cpus), sizes.cpus.map(u64::from), "CPUs")?;
    check_unchanged(spec.ram_mib, sizes.ram_mib, "MiB of RAM")?;
    check_unchanged(spec.disk_mib, sizes.disk_mib, "MiB of disk")
}

fn check_unchanged(actual: u64, wanted: Option<u64>, unit: &str) -> Result<()> {
    if wanted.is_some_and(|wanted| wanted != actual) {
        return Err(Error::invalid(format!(
            "it has {actual} {unit}, which cannot be changed"
        )));
    }
    Ok(())
}

fn find_by_key(
    node: &Node,
    owner: &UserId,
    end_user: Option<&EndUserId>,
    key: &str,
) -> Option<Arc<Sandbox>> {
    node.sandboxes.search(|sandbox| {
        let its_key = sandbox.spec.labels.get(IDEMPOTENCY_LABEL);
        sandbox.owner == *owner
            && its_key.is_some_and(|its_key| its_key == key)
            && sandbox.spec.end_user().as_ref() == end_user
    })
}

async fn create_with_labels(
    node: &Node,
    owner: &UserId,
    options: Options,
    labels: BTreeMap<String, String>,
) -> Result<Arc<Sandbox>> {
    dormouse_tools::check_rules(&options.tools)?;
    node.secrets.check_exist(owner, &options.secrets).await?;

    let end_user = options.metadata.get(END_USER).cloned().map(EndUserId::from);
    let snapshot = node
        .sandboxes
        .find_snapshot_for(owner, end_user.as_ref(), &options.source.snapshot)
        .await?;
    let mut spec = match &snapshot {
        Some(snapshot) => spec_of_snapshot(snapshot, &options.sizes)?,
        None => spec_of_template(node, owner, &options.source.template, &options.sizes).await?,
    };
    check_same_end_user(&spec, end_user.as_ref())?;

    let is_offline = spec.image.offline;
    apply_egress(&mut spec, options.egress)?;
    let wants_memory = wants_memory(&spec, options.memory, end_user.as_ref())?;

    spec.env.extend(options.env);
    if !options.secrets.is_empty() {
        spec.secrets = options.secrets;
    }
    spec.public = match options.ports {
        PortAccess::Private => false,
        PortAccess::Public => true,
        PortAccess::PublicUnlessOffline => !is_offline,
    };
    spec.labels = labels;
    spec.metadata = options.metadata;
    spec.throwaway = options.throwaway;
    spec.tools = options.tools;
    spec.tools_granted_at = dormouse_base::now();
    spec.lifetime = options.lifetime;
    spec.request_host = options.request_host;

    if wants_memory || spec.memory.is_some() {
        let had_credentials = spec.memory.as_ref().is_some_and(|grant| grant.credentials);
        let credentials = options.memory.credentials || had_credentials;
        let memory = &node.agent.memory;
        memory.attach(owner, credentials, &mut spec).await?;
    }

    let sandboxes = &node.sandboxes;
    let sandbox = match &snapshot {
        Some(snapshot) => sandboxes.create_from(snapshot, options.name, spec).await?,
        None => sandboxes.create_awake(owner, options.name, spec).await?,
    };
    Ok(sandbox)
}

/// A snapshot's machine has already run, so of its sizes only the idle time can be chosen.
fn spec_of_snapshot(snapshot: &Snapshot, sizes: &Sizes) -> Result<Spec> {
    let saved = &snapshot.spec.spec;
    check_same_size(saved, sizes)?;

    let origin = match &snapshot.name {
        Some(name) => name.clone(),
        None => snapshot.id.to_string(),
    };
    Ok(Spec {
        origin: Some(origin),
        idle_ms: sizes.idle_ms.or(saved.idle_ms),
        ..saved.clone()
    })
}

async fn spec_of_template(node: &Node, owner: &UserId, name: &str, sizes: &Sizes) -> Result<Spec> {
    let template = node.library.template(owner, name).await?;
    Ok(Spec {
        policy: Policy::open(),
        ..template.machine(sizes, node.sandboxes.accelerated())
    })
}

/// Keeps one end user's files from reaching another through a snapshot.
fn check_same_end_user(source: &Spec, end_user: Option<&EndUserId>) -> Result<()> {
    match source.end_user() {
        Some(original) if Some(&original) != end_user => Err(Error::invalid(
            "that snapshot is of an end user's sandbox, so it serves only the same `dormouse.user`",
        )),
        _ => Ok(()),
    }
}

fn apply_egress(spec: &mut Spec, egress: Egress) -> Result<()> {
    match egress {
        Egress::Inherited => {}
        Egress::OpenIfPossible => spec.policy = Policy::open(),
        Egress::Exactly(policy) => {
            spec.image.check_reach(&policy)?;
            spec.policy = policy;
        }
    }
    if spec.image.offline {
        spec.policy = Policy::default();
    }
    Ok(())
}

fn wants_memory(
    source: &Spec,
    memory: MemoryOptions,
    end_user: Option<&EndUserId>,
) -> Result<bool> {
    // The snapshot's disk holds a clone, so taking the grant away would not leave the memory out.
    if memory.enabled == Some(false) && source.memory.is_some() {
        return Err(Error::invalid(
            "that snapshot holds a memory, so a sandbox made from it cannot go without one",
        ));
    }
    if !source.image.offline {
        return Ok(memory.enabled.unwrap_or(end_user.is_some()));
    }
    if memory.required {
        return Err(Error::invalid(
            "a model's sandbox reaches nothing, so it cannot have a memory",
        ));
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use dormouse_sandbox::MemoryGrant;

    use super::*;

    const UNSPECIFIED: MemoryOptions = MemoryOptions {
        enabled: None,
        credentials: false,
        required: false,
    };

    fn offline_spec() -> Spec {
        let mut spec = Spec::default();
        spec.image.offline = true;
        spec
    }

    #[test]
    fn a_machine_that_has_run_cannot_be_resized() {
        let spec = Spec {
            ram_mib: 512,
            ..Spec::default()
        };
        let sizes = Sizes {
            ram_mib: Some(1024),
            ..Sizes::default()
        };
        let error = check_same_size(&spec, &sizes).unwrap_err();
        assert_eq!(
            error.to_string(),
            "it has 512 MiB of RAM, which cannot be changed"
        );
    }

    #[test]
    fn an_offline_source_stays_offline_when_the_internet_is_optional() {
        let mut spec = offline_spec();
        apply_egress(&mut spec, Egress::OpenIfPossible).unwrap();
        assert_eq!(spec.policy, Policy::default());
    }

    #[test]
    fn an_offline_source_refuses_an_open_policy() {
        assert!(apply_egress(&mut offline_spec(), Egress::Exactly(Policy::open())).is_err());
    }

    #[test]
    fn only_an_end_users_sandbox_has_a_memory_by_default() {
        let end_user = EndUserId::from("zoe");
        assert!(wants_memory(&Spec::default(), UNSPECIFIED, Some(&end_user)).unwrap());
        assert!(!wants_memory(&Spec::default(), UNSPECIFIED, None).unwrap());
    }

    #[test]
    fn a_snapshot_with_a_memory_cannot_go_without_it() {
        let snapshot = Spec {
            memory: Some(MemoryGrant {
                id: "memory".into(),
                credentials: false,
            }),
            ..Spec::default()
        };
        let declined = MemoryOptions {
            enabled: Some(false),
            ..UNSPECIFIED
        };
        assert!(wants_memory(&snapshot, declined, None).is_err());
    }

    #[test]
    fn an_offline_source_goes_without_an_implied_memory() {
        let end_user = EndUserId::from("zoe");
        assert!(!wants_memory(&offline_spec(), UNSPECIFIED, Some(&end_user)).unwrap());
    }
}
