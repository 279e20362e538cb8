//! What applies to one exchange: the policy's top level, or a scope laid over it.

use std::sync::Arc;
use std::time::Duration;

use super::file::{CheckTable, Mode, OnDeadline, PolicyFile, ScopeTable, Side, ToolsTable};
use super::rules::{self, Sources};
use super::tools::Tools;
use super::verdict::VerdictTable;
use super::{Contract, FlowConfig, ReadFile, SpannedError, VerdictSettings};
use crate::detect::{Action, Detector, Landing, Redactor, Restorer, Senders, Syntax};
use crate::dialect::Speaker;

#[derive(Clone)]
pub(crate) struct Profile {
    /// This is the name of its scope.
    pub(crate) name: Option<String>,
    /// It only records, in a policy that enforces elsewhere.
    pub(crate) is_monitored: bool,
    pub(crate) abort_message: Option<String>,
    /// This has all rules for requests. It reads the text of every speaker who is not listed below.
    pub(crate) requests: Arc<Detector>,
    pub(crate) requests_by_speaker: Vec<(Speaker, Arc<Detector>)>,
    pub(crate) replies: Arc<Detector>,
    pub(crate) contract: Contract,
    /// The window is counted in tokens.
    pub(crate) window: usize,
    pub(crate) enforces_json: bool,
    pub(crate) tools: Option<Tools>,
    pub(crate) prompt_leak: Option<PromptLeak>,
    pub(crate) checks: Vec<CheckConfig>,
    pub(crate) flows: Option<FlowConfig>,
    /// Its rules for requests pseudonymize, or seek entities.
    pub(super) builds_detectors: bool,
    pub(super) keeps_values: bool,
}

/// The rule that detects `system_prompt`.
#[derive(Clone)]
pub(crate) struct PromptLeak {
    pub(crate) name: String,
    pub(crate) words: usize,
    pub(crate) action: Action,
    pub(crate) is_monitored: bool,
    pub(crate) message: Option<String>,
}

#[derive(Clone)]
pub(crate) struct CheckConfig {
    pub(crate) name: String,
    pub(crate) is_required: bool,
    pub(crate) reads_prompt: bool,
    pub(crate) reads_reply: bool,
    /// How long a question may go unanswered, any bounded hold included.
    pub(crate) timeout: Duration,
    /// Whether silence ends in a refusal, and not in an error.
    pub(crate) refuses: bool,
}

impl Profile {
    /// A scope that changes no rule shares the detectors of `base`.
    pub(super) fn new(
        file: &PolicyFile,
        scope: &ScopeTable,
        base: Option<&Self>,
        read: ReadFile<'_>,
    ) -> Result<Self, SpannedError> {
        let sources = Sources::new(file, scope);
        let changes_rules = !scope.rule.is_empty()
            || scope.defaults.is_some()
            || scope.disable.is_some()
            || scope.urls.is_some();
        let (requests_by_speaker, requests, replies) = match base.filter(|_| !changes_rules) {
            Some(base) => {
                (base.requests_by_speaker.clone(), base.requests.clone(), base.replies.clone())
            }
            None => {
                let for_requests = rules::gather(&sources, Side::Request, read)?;
                (
                    for_requests.compile_for_speakers()?,
                    for_requests.compile()?,
                    rules::gather(&sources, Side::Response, read)?.compile()?,
                )
            }
        };
        let verdict = file.verdict.as_ref().map(toml::Spanned::get_ref);
        let flows = match (&scope.flows, base, &file.flows) {
            (Some(table), ..) | (None, None, Some(table)) => FlowConfig::new(table, verdict, read)?,
            (None, base, _) => base.and_then(|base| base.flows.clone()),
        };
        let needs = flows.as_ref().map(|config| &config.flows.needs);
        let any_call = ToolsTable { validate: Some(false), ..ToolsTable::default() };
        // A restored value may make a link, which shows only in the whole call.
        let may_restore_link = sources.urls.is_some()
            && requests.rules().any(|rule| rule.restores.contains(&Landing::Tools));
        let any_call =
            (may_restore_link || needs.is_some_and(|needs| needs.calls)).then_some(&any_call);
        let pseudonymizes = requests.rules().any(|rule| rule.action == Action::Pseudonymize);
        if pseudonymizes {
            Restorer::prepare();
        }
        let builds_detectors = pseudonymizes || requests.seeks_entities();
        let tools = scope.tools.as_ref().or(file.tools.as_ref()).or(any_call);
        let mut checks = scope.check.as_ref().unwrap_or(&file.check).clone();
        if scope.check.is_none() && !checks.iter().any(|check| check.name == VerdictSettings::CHECK)
        {
            checks.extend(verdict.and_then(VerdictTable::check));
        }
        let scoped = &scope.release;
        let general = &file.release;
        let abort_message = scope.abort.message.as_ref().or(file.abort.message.as_ref());
        let profile = Self {
            name: scope.name.clone(),
            is_monitored: scope.mode.unwrap_or(file.mode) == Mode::Monitor && !file.monitors(),
            abort_message: abort_message.map(|message| message.get_ref().clone()),
            contract: needs
                .filter(|needs| needs.buffering)
                .map(|_| Contract::Buffer)
                .or(scoped.contract)
                .or(general.contract)
                .unwrap_or_default(),
            window: scoped.window.or(general.window).map_or(8, |window| window.0 as usize),
            enforces_json: scoped.enforce_json.or(general.enforce_json).unwrap_or(false),
            tools: tools.map(|table| Tools::new(table, &replies, read)).transpose()?,
            prompt_leak: rules::prompt_leak(&sources)?,
            checks: checks.iter().map(CheckConfig::new).collect::<Result<_, _>>()?,
            flows,
            builds_detectors,
            keeps_values: builds_detectors
                || replies.seeks_entities()
                || replies.senders() != Senders::default(),
            requests,
            requests_by_speaker,
            replies,
        };
        let of_rules = sources.enabled().filter_map(|(_, table)| table.get_ref().message.as_ref());
        let mut messages = abort_message.into_iter().chain(of_rules);
        match messages.find(|message| profile.would_change(message.get_ref().as_bytes())) {
            Some(message) => Err(SpannedError::new(
                message.span(),
                "this message would itself be masked or aborted by a rule",
            )),
            None => Ok(profile),
        }
    }

    /// The rules that read what a speaker says in a request.
    pub(crate) fn requests_for(&self, speaker: Option<Speaker>) -> &Arc<Detector> {
        let listed = self.requests_by_speaker.iter().find(|(known, _)| Some(*known) == speaker);
        listed.map_or(&self.requests, |(_, detector)| detector)
    }

    /// Whether its exchanges need values of their own.
    pub(crate) fn keeps_values(&self) -> bool {
        self.keeps_values
    }

    pub(crate) fn seeks_entities(&self) -> bool {
        self.keeps_values && (self.requests.seeks_entities() || self.replies.seeks_entities())
    }

    /// Whether its requests are refused while the guard model or the sidecar is away.
    pub(super) fn requires_verdict(&self) -> bool {
        let asks =
            |config: &FlowConfig| config.flows.needs.checks || config.flows.needs.intents.is_some();
        self.checks.iter().any(|check| check.is_required && check.name == VerdictSettings::CHECK)
            || self.flows.as_ref().is_some_and(asks)
            || self.requests.requires_entities()
            || self.replies.requires_entities()
    }

    pub(crate) fn restores(&self) -> bool {
        self.requests.rules().any(|rule| !rule.restores.is_empty())
    }

    /// Whether anything but masking stands between the server and the client.
    pub(crate) fn needs_release_stage(&self) -> bool {
        self.contract != Contract::Stream
            || self.enforces_json
            || self.tools.is_some()
            || self.prompt_leak.is_some()
            || !self.checks.is_empty()
            || self.flows.as_ref().is_some_and(FlowConfig::follow_replies)
    }

    /// Whether anything could keep a reply's text from its client.
    pub(crate) fn withholds_replies(&self) -> bool {
        self.replies.withholds() || self.needs_release_stage()
    }

    pub(crate) fn withholds_prompts(&self) -> bool {
        self.requests.withholds()
            || self.flows.is_some()
            || self.checks.iter().any(|check| check.reads_prompt)
    }

    /// `text` as the rules for replies would leave it, or `None` if one aborts.
    pub(crate) fn mask(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut redactor = Redactor::new(self.replies.clone(), Syntax::Plain, usize::MAX);
        let mut masked = Vec::new();
        redactor.push(text, &mut masked).and_then(|()| redactor.finish(&mut masked)).ok()?;
        Some(masked)
    }

    pub(crate) fn would_change(&self, text: &[u8]) -> bool {
        self.mask(text).is_none_or(|masked| masked != text)
    }
}

impl CheckConfig {
    pub(super) fn new(table: &CheckTable) -> Result<Self, SpannedError> {
        let on = table.on.as_ref().map(|on| rules::items(on, "on")).transpose()?;
        let hold = match table.on_deadline {
            OnDeadline::Hold => table.hold_ms.map_or(10_000, |hold| hold.0),
            OnDeadline::Refuse | OnDeadline::Error => 0,
        };
        Ok(Self {
            name: table.name.clone(),
            is_required: table.required.unwrap_or(true),
            reads_prompt: on.is_none_or(|on| on.contains(&Side::Request)),
            reads_reply: on.is_none_or(|on| on.contains(&Side::Response)),
            timeout: Duration::from_millis(table.deadline_ms.map_or(10_000, |time| time.0) + hold),
            refuses: table.on_deadline != OnDeadline::Error,
        })
    }
}
