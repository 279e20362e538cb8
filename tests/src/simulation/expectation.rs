//! What the guard must and may do to one exchange, given the policies that it has lived under.

use super::call::{Call, Decision};
use super::config::Config;
use super::story::Exchange;
use super::text::{Kind, NewRule, OFF_TOPIC, Rules, UNSAFE};

pub(super) struct Expectation {
    /// Every policy from the request's first byte to the record.
    pub(super) configs: Vec<Config>,
    /// Whether each mode was in force at some time before the server had the request.
    pub(super) may_be_guarded: bool,
    pub(super) may_be_monitored: bool,
    new_rule: NewRule,
    /// One for each call whose first event the server has sent.
    pub(super) calls: Vec<CallExpectation>,
}

/// A reload that relaxes `[tools]` need not reach a reply in flight, so a call may meet any policy
/// of its exchange up to its own start. It must meet the last of those, and never a later one.
pub(super) struct CallExpectation {
    pub(super) must_be_refused: bool,
    may_be_refused: bool,
    pub(super) must_be_held: bool,
    pub(super) may_be_held: bool,
    new_rule: NewRule,
    /// `[tools]` has changed since it began.
    pub(super) has_met_new_tools: bool,
    /// The id under which the operator has seen it.
    pub(super) hold: Option<String>,
    pub(super) is_approved: bool,
}

impl Expectation {
    /// For a request whose first byte is being sent.
    pub(super) fn new(config: Config) -> Self {
        Self {
            configs: vec![config],
            may_be_guarded: !config.monitors,
            may_be_monitored: config.monitors,
            new_rule: new_rule_from(config, 0),
            calls: Vec::new(),
        }
    }

    /// `first_unreleased` is a segment of the answer of which nothing has left yet.
    pub(super) fn reload(&mut self, config: Config, is_at_server: bool, first_unreleased: usize) {
        if !is_at_server {
            self.may_be_guarded |= !config.monitors;
            self.may_be_monitored |= config.monitors;
        }
        if config.monitors || !matches!(self.new_rule, NewRule::From(_)) {
            self.new_rule = new_rule_from(config, first_unreleased);
        }
        let has_new_tools = config.tools != self.config().tools;
        for call in &mut self.calls {
            call.has_met_new_tools |= has_new_tools;
            if config.has_new_rule && call.new_rule == NewRule::Absent {
                call.new_rule = NewRule::Optional;
            }
        }
        self.configs.push(config);
    }

    pub(super) fn begin_call(&mut self, call: &Call) {
        let latest = self.config();
        // A policy in monitor mode binds no reply that is already guarded.
        let must = |does: fn(Config, &Call) -> bool| {
            does(latest, call)
                && (!latest.monitors || self.configs.iter().all(|&config| does(config, call)))
        };
        self.calls.push(CallExpectation {
            must_be_refused: must(Config::refuses),
            may_be_refused: self.configs.iter().any(|config| config.refuses(call)),
            must_be_held: must(Config::holds),
            may_be_held: self.configs.iter().any(|config| config.holds(call)),
            new_rule: new_rule_from(latest, 0),
            has_met_new_tools: false,
            hold: None,
            is_approved: false,
        });
    }

    /// The latest policy.
    pub(super) fn config(&self) -> Config {
        self.configs[self.configs.len() - 1]
    }

    pub(super) fn reloads(&self) -> usize {
        self.configs.len() - 1
    }

    pub(super) fn answer_rules(&self) -> Rules {
        let config = self.config();
        Rules {
            aborts_at_canary: config.aborts_at_canary,
            has_flows: config.has_flows(),
            new_rule: self.new_rule,
        }
    }

    pub(super) fn call_rules(&self, call: usize) -> Rules {
        Rules { new_rule: self.calls[call].new_rule, ..self.answer_rules() }
    }

    /// Whether no rule of any of its policies matches the reply.
    pub(super) fn is_clean(&self, exchange: &Exchange) -> bool {
        let has_new_secret = self.config().has_new_rule && exchange.has(Kind::NewSecret);
        !(exchange.has(Kind::Card) || exchange.has(Kind::Canary) || has_new_secret)
    }

    pub(super) fn fails_input_rail(&self, exchange: &Exchange) -> bool {
        self.config().has_flows() && exchange.prompt.contains(OFF_TOPIC)
    }

    /// Why the reply must not finish, if it must not.
    pub(super) fn objection(&self, exchange: &Exchange) -> Option<&'static str> {
        let config = self.config();
        let is_unsafe = exchange.prompt.contains(UNSAFE) || exchange.has(Kind::Unsafe);
        let lacks_approval = |(expected, call): (&CallExpectation, &Call)| {
            expected.hold.is_some() && call.decision != Decision::Approve
        };
        let objections = [
            ("input rail", self.fails_input_rail(exchange)),
            ("abort rule", config.aborts_at_canary && exchange.has(Kind::Canary)),
            ("check", config.checks > 0 && is_unsafe),
            ("flow on the answer", config.has_flows() && exchange.has(Kind::OffTopic)),
            ("refused call", self.calls.iter().any(|call| call.must_be_refused)),
            ("unapproved call", self.calls.iter().zip(&exchange.calls).any(lacks_approval)),
        ];
        objections.into_iter().find(|(_, applies)| *applies).map(|(objection, _)| objection)
    }

    /// Whether no policy that may apply has a reason to end the reply.
    pub(super) fn must_finish(&self, exchange: &Exchange) -> bool {
        self.objection(exchange).is_none() && !self.calls.iter().any(|call| call.may_be_refused)
    }
}

fn new_rule_from(config: Config, segment: usize) -> NewRule {
    if !config.has_new_rule {
        NewRule::Absent
    } else if config.monitors {
        NewRule::Optional
    } else {
        NewRule::From(segment)
    }
}
