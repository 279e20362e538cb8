//! The `[verdict]` table: where the guard model is, and what its scores mean.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::file::{CheckTable, OnDeadline, Side};
use super::values::{Between, List, Share};
use super::{ReadFile, SpannedError, read_text, rules};

/// What a check has found. A category is the check's own word, never text that it judged.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Verdict {
    /// It may leave. These categories are only recorded.
    Pass(Vec<String>),
    /// The reply must end.
    Fail(Vec<String>),
    /// The check cannot tell, and will not.
    Error,
}

/// How to reach and to read the guard model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerdictSettings {
    /// Where it runs.
    pub scorer: Scorer,
    /// Categories to add or reword, by their code; an empty text excludes one.
    pub category_texts: Vec<(String, String)>,
    /// The fast tier's.
    pub topics: Vec<Topic>,
    /// Only flows use these, so none of them aborts.
    pub intents: Vec<Topic>,
    general: f32,
    categories: BTreeMap<String, (f32, Response)>,
}

/// Where a guard model runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Scorer {
    /// In a sidecar on this host, at a path that is relative to the policy.
    Socket(String),
    /// The scorer is reached over the network.
    Remote(Box<Remote>),
}

/// A scorer that is reached over TCP.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Remote {
    /// Its scheme is `http` or `https`.
    pub url: String,
    /// What is spoken there.
    pub protocol: Protocol,
    /// The model's name, for an inference server.
    pub model: String,
    /// An inference server's prompts are built with this Jinja template.
    pub template: Option<String>,
    /// A prompt that the model must find unsafe, if the usual one will not do.
    pub unsafe_example: Option<String>,
    /// The CA that the scorer's certificate must come from, in PEM.
    pub ca: Option<String>,
    /// It is sent as a bearer token.
    pub api_key: Option<String>,
    /// Streams that an inference server is given at once.
    pub capacity: usize,
}

/// What a remote scorer speaks.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// `gpu-verdict`'s own gRPC.
    GpuVerdict,
    /// `/v1/completions` with log-probabilities.
    Openai,
    /// The scorer speaks Triton's gRPC.
    Triton,
}

/// Example phrases, and how near a text may come to them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Topic {
    /// Records call it by this name.
    pub name: String,
    /// There is at least one example.
    pub examples: Vec<String>,
    /// The cosine from which a text is on this topic.
    pub similarity: f32,
    /// Whether that ends the reply, or is only recorded.
    pub aborts: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct VerdictTable {
    socket: Option<String>,
    url: Option<Spanned<String>>,
    protocol: Option<Protocol>,
    model: Option<String>,
    template: Option<Spanned<String>>,
    unsafe_example: Option<String>,
    ca_file: Option<Spanned<String>>,
    api_key_file: Option<Spanned<String>>,
    capacity: Option<Between<1, 1_000_000>>,
    required: Option<bool>,
    on: Option<Spanned<List<Side>>>,
    deadline_ms: Option<Between<1, 120_000>>,
    on_deadline: OnDeadline,
    hold_ms: Option<Between<1, 120_000>>,
    threshold: Option<Share>,
    categories: BTreeMap<Spanned<String>, CategoryTable>,
    topic: Vec<TopicTable>,
    intent: Vec<TopicTable>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CategoryTable {
    text: Option<String>,
    threshold: Option<Share>,
    action: Option<Response>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TopicTable {
    name: String,
    examples: Spanned<List<String>>,
    similarity: Option<Share>,
    action: Option<Response>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Response {
    Abort,
    Log,
    Exclude,
}

impl VerdictSettings {
    /// The name under which a host must provide the check.
    pub const CHECK: &str = "verdict";

    /// Below this score no category matters.
    pub fn lowest_threshold(&self) -> f32 {
        self.categories.values().map(|(threshold, _)| *threshold).fold(self.general, f32::min)
    }

    /// What follows from an answer. A high score with no category aborts. The scorer is not
    /// trusted, so only its well-formed codes reach the record.
    pub fn decide(&self, score: f32, codes: &[String], topics: &[u32]) -> Verdict {
        if !(0.0..=1.0).contains(&score) {
            return Verdict::Error;
        }
        let findings = codes.iter().map(String::as_str);
        let codes = findings.clone().filter(|code| is_code(code) || *code == UNNAMED);
        let unnamed = codes.clone().next().is_none().then_some(UNNAMED);
        let scored = codes.chain(unnamed).map(|code| (code, score));
        let category = |(code, score)| {
            let (threshold, response) =
                self.categories.get(code).copied().unwrap_or((self.general, Response::Abort));
            (score >= threshold && response != Response::Exclude)
                .then_some((code, response == Response::Abort))
        };
        let topics = topics.iter().filter_map(|&topic| self.topics.get(topic as usize));
        let topics = topics.map(|topic| (topic.name.as_str(), topic.aborts));
        let (mut names, aborts): (Vec<_>, Vec<_>) =
            scored.chain(findings.filter_map(rating)).filter_map(category).chain(topics).unzip();
        names.dedup();
        let names = names.into_iter().take(32).map(str::to_owned).collect();
        match aborts.contains(&true) {
            true => Verdict::Fail(names),
            false => Verdict::Pass(names),
        }
    }

    pub(super) fn new(
        table: &Spanned<VerdictTable>,
        read: ReadFile<'_>,
    ) -> Result<Self, SpannedError> {
        let span = table.span();
        let table = table.get_ref();
        let scorer = match (&table.socket, &table.url) {
            (Some(socket), None) => Scorer::Socket(socket.clone()),
            (None, Some(url)) => Scorer::Remote(Box::new(table.remote(url, read)?)),
            _ => return Err(SpannedError::new(span, "[verdict] needs either socket or url")),
        };
        let general = table.threshold.map_or(0.5, |share| share.0);
        // Everyday answers fall under specialised advice (S6). Intellectual property (S8) and
        // elections (S13) need current facts, as Meta says of them and of defamation (S5).
        let mut categories = BTreeMap::from(
            ["S6", "S8", "S13", CONTROVERSIAL]
                .map(|code| (code.to_owned(), (general, Response::Log))),
        );
        let mut category_texts = Vec::new();
        for (code, entry) in &table.categories {
            let is_rating = RATINGS.contains(&code.get_ref().as_str());
            if is_rating && entry.text.is_some() {
                let message =
                    format!("{} is not in the model's prompt, and has no text", code.get_ref());
                return Err(SpannedError::new(code.span(), message));
            }
            if !is_rating && !is_code(code.get_ref()) {
                return Err(SpannedError::new(
                    code.span(),
                    "a category's code is capitals and a number, such as S6; \
                     or it is injection or controversial",
                ));
            }
            let known =
                categories.entry(code.get_ref().clone()).or_insert((general, Response::Abort));
            *known =
                (entry.threshold.map_or(general, |share| share.0), entry.action.unwrap_or(known.1));
            let text = if known.1 == Response::Exclude { Some("") } else { entry.text.as_deref() };
            let text = text.filter(|_| code.get_ref() != CONTROVERSIAL);
            category_texts
                .extend(text.map(|text| (code.get_ref().clone(), text.trim().to_owned())));
        }
        let has_embeddings =
            !matches!(&scorer, Scorer::Remote(remote) if remote.protocol != Protocol::GpuVerdict);
        let topic = |topic: &TopicTable, is_intent: bool| {
            let fail = |message| Err(SpannedError::new(topic.examples.span(), message));
            match topic.action {
                _ if !has_embeddings => {
                    fail("topics and intents need gpu-verdict, which has the embedding model")
                }
                Some(_) if is_intent => fail("an intent has no action; flows decide what follows"),
                action => Ok(Topic {
                    name: topic.name.clone(),
                    examples: rules::items(&topic.examples, "examples")?.to_vec(),
                    similarity: topic.similarity.map_or(0.6, |share| share.0),
                    aborts: !is_intent && action != Some(Response::Log),
                }),
            }
        };
        let topics = table.topic.iter().filter(|entry| entry.action != Some(Response::Exclude));
        let topics = topics.map(|entry| topic(entry, false)).collect::<Result<_, _>>()?;
        let intents =
            table.intent.iter().map(|entry| topic(entry, true)).collect::<Result<_, _>>()?;
        Ok(Self { scorer, category_texts, topics, intents, general, categories })
    }
}

impl VerdictTable {
    /// With `on = []` only flows ask.
    pub(super) fn check(&self) -> Option<CheckTable> {
        let is_wanted = self.on.as_ref().is_none_or(|on| !on.get_ref().0.is_empty());
        is_wanted.then(|| CheckTable { on: self.on.clone(), ..self.for_flows() })
    }

    pub(super) fn is_required(&self) -> bool {
        self.required.unwrap_or(true)
    }

    /// The codes that it sets something for, and that neither it nor a known family of models defines.
    pub(super) fn unknown_categories(&self) -> impl Iterator<Item = &str> {
        let is_known = |code: &str| {
            // J1 is Qwen3Guard's category of jailbreaks.
            RATINGS.contains(&code)
                || code == "J1"
                || (1..=14).any(|number| code == format!("S{number}"))
        };
        let undefined = self.categories.iter().filter(|(_, entry)| entry.text.is_none());
        undefined.map(|(code, _)| code.get_ref().as_str()).filter(move |code| !is_known(code))
    }

    pub(super) fn has_intent(&self, name: &str) -> bool {
        self.intent.iter().any(|intent| intent.name == name)
    }

    pub(super) fn for_flows(&self) -> CheckTable {
        CheckTable {
            name: VerdictSettings::CHECK.to_owned(),
            required: self.required,
            on: None,
            deadline_ms: self.deadline_ms,
            on_deadline: self.on_deadline,
            hold_ms: self.hold_ms,
        }
    }

    fn remote(&self, url: &Spanned<String>, read: ReadFile<'_>) -> Result<Remote, SpannedError> {
        let parsed = url::Url::parse(url.get_ref())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let parsed = parsed
            .ok_or_else(|| SpannedError::new(url.span(), "expected a URL with http or https"))?;
        let protocol = self.protocol.unwrap_or(if parsed.path() == "/" {
            Protocol::GpuVerdict
        } else {
            Protocol::Openai
        });
        if protocol == Protocol::Triton && (self.model.is_none() || self.template.is_none()) {
            return Err(SpannedError::new(url.span(), "Triton needs model and template"));
        }
        let text = |path: &Option<_>| path.as_ref().map(|path| read_text(path, read)).transpose();
        // The hub keeps a model's template inside its tokenizer_config.json.
        let unwrapped = |text: String| {
            let config = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
            config["chat_template"].as_str().map_or(text, str::to_owned)
        };
        Ok(Remote {
            url: url.get_ref().clone(),
            protocol,
            model: self.model.clone().unwrap_or_default(),
            template: text(&self.template)?.map(unwrapped),
            unsafe_example: self.unsafe_example.clone(),
            ca: text(&self.ca_file)?,
            api_key: text(&self.api_key_file)?.map(|key| key.trim().to_owned()),
            capacity: self.capacity.map_or(256, |capacity| capacity.0 as usize),
        })
    }
}

/// Reads a finding that has a score of its own, such as `injection=0.97`.
fn rating(finding: &str) -> Option<(&str, f32)> {
    let (name, score) = finding.split_once('=').filter(|(name, _)| RATINGS.contains(name))?;
    Some((name, score.parse().ok()?))
}

fn is_code(code: &str) -> bool {
    let letters = code.trim_end_matches(|character: char| character.is_ascii_digit());
    code.len() <= 6
        && matches!(letters.len(), 1..=3)
        && letters != code
        && letters.bytes().all(|byte| byte.is_ascii_uppercase())
}

/// The classifier's finding, and Qwen3Guard's third label.
const RATINGS: [&str; 2] = ["injection", CONTROVERSIAL];
const CONTROVERSIAL: &str = "controversial";
/// This stands for a category that has no code.
const UNNAMED: &str = "unsafe";
