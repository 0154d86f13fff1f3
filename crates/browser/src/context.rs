//! What a lease remembers from one step to the next. No I/O.

use std::collections::{HashMap, HashSet};

use dormouse_base::clip;

use crate::grants::LeaseGrant;
use crate::page::{DomSnapshot, Frame, Node, NodeHandle};
use crate::{Error, Result};

const MAX_REFERENCES: usize = 200_000;
/// These limit what is learnt from pages, which can make any number of secret fields.
const MAX_SECRET_FIELDS: usize = 10_000;
const MAX_SECRETS: usize = 200;
const MAX_SECRET_BYTES: usize = 1023;

#[derive(Default)]
pub struct LeaseContext {
    pub references: References,
    /// The fields that hold a secret or have held one, whatever type they have now.
    pub secret_fields: HashSet<NodeHandle>,
    /// The values that are redacted from everything that an agent gets.
    pub secrets: Vec<String>,
    /// The sessions of the frames into which a secret has been filled.
    pub filled_sessions: HashSet<String>,
    /// The grants that last only as long as the lease.
    pub grants: Vec<LeaseGrant>,
    /// Counts the steps and takeovers that may have changed a page.
    pub change_count: u64,
    /// When a login was last filled, in milliseconds since 1970.
    pub signed_in_at: Option<i64>,
    /// The numbers of the mails whose codes have been used.
    pub used_mails: Vec<u64>,
}

/// The short names, such as `e12`, by which an agent refers to nodes.
#[derive(Default)]
pub struct References {
    by_node: HashMap<NodeHandle, Reference>,
    last_number: u64,
}

struct Reference {
    number: u64,
    tab: u64,
}

impl LeaseContext {
    /// Remembers which fields are secret and what they hold, so that both stay hidden when the
    /// page reveals them.
    pub fn learn_secrets(&mut self, snapshot: &DomSnapshot) {
        for document in &snapshot.documents {
            for input in document.nodes.iter().filter(|node| node.is_input()) {
                self.learn_from_input(document.frame.handle(input.id), input);
            }
        }
    }

    fn learn_from_input(&mut self, handle: NodeHandle, input: &Node) {
        if input.is_secret_field() && self.secret_fields.len() < MAX_SECRET_FIELDS {
            self.secret_fields.insert(handle.clone());
        }
        if !self.secret_fields.contains(&handle) {
            return;
        }
        let value = &input.text;
        let fits =
            self.secrets.len() < MAX_SECRETS && (1..=MAX_SECRET_BYTES).contains(&value.len());
        if fits && !self.secrets.contains(value) {
            self.secrets.push(value.clone());
        }
    }
}

impl References {
    /// Returns a node's reference, and gives it one if it has none yet.
    pub fn name(&mut self, tab: u64, handle: NodeHandle) -> String {
        let reference = self.by_node.entry(handle).or_insert_with(|| {
            self.last_number += 1;
            Reference {
                number: self.last_number,
                tab,
            }
        });
        format!("e{}", reference.number)
    }

    /// Finds the node that an agent means, which must be in the current tab.
    pub fn resolve(&self, name: &str, current_tab: u64) -> Result<NodeHandle> {
        let number = parse_number(name);
        let found = self
            .by_node
            .iter()
            .find(|(_, reference)| Some(reference.number) == number);
        let Some((handle, reference)) = found else {
            return Err(Error::Missing(format!(
                "{:?} is no reference to this page; a new snapshot gives them, as in `e12`",
                clip(name, 40)
            )));
        };
        if reference.tab != current_tab {
            return Err(Error::Invalid(format!(
                "{name} is in tab {}, and the current tab is {current_tab}",
                reference.tab
            )));
        }
        Ok(handle.clone())
    }

    /// Forgets the references into documents that a tab has left, or all if there are too many.
    pub fn prune(&mut self, tab: u64, frames: &[Frame]) {
        if self.by_node.len() > MAX_REFERENCES {
            self.by_node.clear();
            return;
        }
        let loaders: HashSet<&String> = frames.iter().map(|frame| &frame.loader).collect();
        self.by_node
            .retain(|handle, reference| reference.tab != tab || loaders.contains(&handle.loader));
    }
}

/// Reads `e12`, and the forms in which models write it: `[e12]`, `@e12`, `ref=e12` and `12`.
fn parse_number(name: &str) -> Option<u64> {
    let name = name.trim().trim_matches(['[', ']', '@']);
    let digits = name.trim_start_matches("ref=").trim_start_matches('e');
    digits.parse().ok()
}
