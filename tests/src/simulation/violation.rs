//! The ways in which a schedule can fail.

use std::fmt;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Promise {
    CutsDoNotMatter,
    OnlyDoubtIsHeld,
    CleanMeansUntouched,
    NoSideDoor,
    FailureIsNeverRelease,
    ReloadKeepsCleanText,
    ReloadKeepsBytes,
    ReloadKeepsCalls,
    NewRuleApplies,
    ArgumentsParse,
    CallKeepsItsPolicy,
    OneApproval,
    EnforcementBegins,
    MonitorOnlyWatches,
    NothingIsLost,
    RecordTellsTheTruth,
    ResourcesAreFreed,
    NoPanic,
}

#[derive(Debug)]
pub(super) struct Violation {
    pub(super) promise: Promise,
    pub(super) detail: String,
}

pub(super) type Checked<T = ()> = Result<T, Violation>;

/// Returns a [`Violation`] of the promise unless the condition holds.
macro_rules! require {
    ($condition:expr, $promise:expr, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let detail = format!($($detail)+);
            return Err($crate::simulation::violation::Violation { promise: $promise, detail });
        }
    };
}
pub(super) use require;

impl fmt::Display for Promise {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::CutsDoNotMatter => "cuts do not matter",
            Self::OnlyDoubtIsHeld => "only doubt is held",
            Self::CleanMeansUntouched => "clean means untouched",
            Self::NoSideDoor => "there is no side door",
            Self::FailureIsNeverRelease => "failure is never release",
            Self::ReloadKeepsCleanText => "text that no rule matches survives a reload",
            Self::ReloadKeepsBytes => "an unrelated reload changes no byte",
            Self::ReloadKeepsCalls => "a reload that leaves [tools] alone refuses no valid call",
            Self::NewRuleApplies => "a new rule applies to text that has not left",
            Self::ArgumentsParse => "a call's arguments still parse as JSON",
            Self::CallKeepsItsPolicy => "a call finishes under the [tools] that it began with",
            Self::OneApproval => "a call is held for approval only once",
            Self::EnforcementBegins => "a request that begins in enforce mode is guarded",
            Self::MonitorOnlyWatches => "monitor mode passes every byte at once",
            Self::NothingIsLost => "nothing is lost unless the policy objects",
            Self::RecordTellsTheTruth => "each exchange has one true record",
            Self::ResourcesAreFreed => "a session ends, and frees what it holds",
            Self::NoPanic => "nothing panics",
        })
    }
}
