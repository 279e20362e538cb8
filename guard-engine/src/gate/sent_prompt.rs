//! The request as the server got it, in case the reply has its token ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::inspector::Inspector;
use crate::detect::{Detector, Rule, Syntax};
use crate::dialect::{Field, FieldKind, Kind, REQUEST, Tensors, Walker};
use crate::wire::sse::BOM;

/// Few replies have a prompt's ids, so a prompt is kept and only then scanned.
#[derive(Default)]
pub(crate) struct SentPrompt {
    kept: Vec<u8>,
    /// For what was scanned at once.
    has_finding: AtomicBool,
}

impl SentPrompt {
    /// A larger request is scanned at once, since keeping it would cost too much memory.
    pub(crate) const MAX_KEPT: usize = 2 << 20;

    pub(crate) fn keep(body: &[u8]) -> Self {
        Self { kept: body.to_vec(), has_finding: AtomicBool::new(false) }
    }

    /// Adds a body without keeping it.
    pub(crate) fn scan(&self, body: &[u8], detector: &Arc<Detector>) {
        self.has_finding.fetch_or(is_masked(body, detector), Ordering::Relaxed);
    }

    /// Whether the rules for replies would mask anything in it.
    pub(super) fn has_finding(&self, detector: &Arc<Detector>) -> bool {
        self.has_finding.load(Ordering::Relaxed) || is_masked(&self.kept, detector)
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.kept.len()
    }
}

fn is_masked(body: &[u8], detector: &Arc<Detector>) -> bool {
    if body.is_empty() || !detector.withholds() {
        return false;
    }
    // Only the model could tell, and it has not read the prompt for these rules.
    if detector.rules().any(Rule::withholds_entities) {
        return true;
    }
    let body = body.strip_prefix(BOM).unwrap_or(body);
    // The request has passed its limit of tokens already.
    let mut walker = Walker::for_request(usize::MAX);
    let walked = walker.walk(&REQUEST, body, true);
    if Tensors::of_request(body, &mut walker, walked).is_err() {
        walker.fields = vec![Field::raw(0..body.len(), FieldKind::Whole(Syntax::Json, Kind::Echo))];
    }
    let mut inspector = Inspector::with_rules(detector.clone(), None);
    let verdict = inspector.inspect_document(body, &walker.fields, &mut Vec::new());
    verdict.is_err() || inspector.strips_token_echoes()
}
