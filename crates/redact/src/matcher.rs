//! The search for a set of secrets in all of their forms.

use std::ops::Range;
use std::sync::Arc;

use crate::encodings;
use crate::form::{Form, head_length};

/// Finds secrets in all of their forms, and knows what replaces each. Clones share the forms.
#[derive(Clone, Default)]
pub struct Matcher {
    forms: Vec<Arc<Form>>,
}

impl Matcher {
    /// Finds one secret, unless it is shorter than [`crate::MIN_SECRET_LENGTH`].
    pub fn new(secret: &str, replacement: &str) -> Self {
        let forms = encodings::forms(secret, replacement);
        Self {
            forms: forms.into_iter().map(Arc::new).collect(),
        }
    }

    /// Also finds whatever `other` finds.
    pub fn include(&mut self, other: &Self) {
        self.forms.extend_from_slice(&other.forms);
    }

    /// Also finds `text`, which is a secret that the caller has encoded. It may still be escaped.
    pub fn include_encoded(&mut self, text: &str, replacement: &str) {
        let form = Form::with_any_escapes(text, replacement, head_length(text));
        self.forms.push(Arc::new(form));
    }

    /// Whether there is nothing to search for.
    pub fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }

    pub fn is_match(&self, data: &[u8]) -> bool {
        self.forms.iter().any(|form| form.find(data, 0).is_some())
    }

    /// Whether a name that has lost its case, as a header's does, has a telling part of a secret.
    pub fn is_match_in_name(&self, name: &str) -> bool {
        self.forms
            .iter()
            .any(|form| form.has_anchor_in_any_case(name))
    }

    /// The ranges of the secrets in `data`. They are in no order, and may overlap.
    pub fn find_all(&self, data: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for form in &self.forms {
            let mut from = 0;
            while let Some(range) = form.find(data, from) {
                from = range.end;
                ranges.push(range);
            }
        }
        ranges
    }

    pub(crate) fn forms(&self) -> &[Arc<Form>] {
        &self.forms
    }
}
