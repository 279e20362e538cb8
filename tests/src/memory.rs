//! Drives a session with no sockets and a simulated clock, so that every cut is exact.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use guard_engine::{Command, Hold, Host, Origin, Policy, Redactor, ServerEnd, Session};
use parking_lot::Mutex;
use serde_json::Value;

use crate::chat;
use crate::http::{self, Message};
use crate::workers::Workers;

/// A policy is kept, since compiling it takes longer than most tests do.
pub fn policy(source: &str) -> Arc<Policy> {
    static KNOWN: Mutex<BTreeMap<String, Arc<Policy>>> = Mutex::new(BTreeMap::new());
    if let Some(known) = KNOWN.lock().get(source) {
        return known.clone();
    }
    let no_files = |_: &str| Err(std::io::ErrorKind::NotFound.into());
    let policy =
        Arc::new(Policy::parse(source, no_files).unwrap_or_else(|error| panic!("{error}")));
    KNOWN.lock().insert(source.to_owned(), policy.clone());
    policy
}

pub fn host(source: &str) -> Arc<Host> {
    host_of(&policy(source))
}

/// Like the daemon's, it hands slow work over. The simulation's host does all work at once.
pub fn host_of(policy: &Arc<Policy>) -> Arc<Host> {
    Arc::new(Host::new(policy.clone()).with_executor(Arc::new(Workers)))
}

/// `text` masked whole.
pub fn mask(policy: &Policy, text: &str) -> String {
    mask_in_pieces(policy, text, usize::MAX)
}

/// `text` masked `step` bytes at a time.
pub fn mask_in_pieces(policy: &Policy, text: &str, step: usize) -> String {
    String::from_utf8(redact(policy, text.as_bytes().chunks(step)).1).unwrap()
}

/// `text` masked, which must come out the same wherever it is cut.
#[track_caller]
pub fn mask_at_every_cut(policy: &Policy, text: &str) -> String {
    let masked = mask_in_pieces(policy, text, 1);
    for cut in 0..text.len() {
        let (head, tail) = text.as_bytes().split_at(cut);
        let (_, in_two) = redact(policy, [head, tail].into_iter());
        assert_eq!(String::from_utf8_lossy(&in_two), masked, "cut at {cut} of {text:?}");
    }
    masked
}

/// The rule of each finding in `text`.
pub fn findings(policy: &Policy, text: &str) -> Vec<String> {
    let (redactor, _) = redact(policy, [text.as_bytes()].into_iter());
    redactor.findings().iter().map(|finding| finding.rule.to_owned()).collect()
}

fn redact<'a>(policy: &Policy, pieces: impl Iterator<Item = &'a [u8]>) -> (Redactor, Vec<u8>) {
    let mut redactor = policy.redactor();
    let mut masked = Vec::new();
    for piece in pieces {
        redactor.push(piece, &mut masked).unwrap();
    }
    redactor.finish(&mut masked).unwrap();
    (redactor, masked)
}

/// What a chat client receives when the server sends `wire` at once.
pub fn relay(policy: &Arc<Policy>, wire: &[u8]) -> Message {
    Link::asked(policy, &http::chat_request()).server_sends(wire).reply()
}

pub struct Link {
    session: Session,
    woken: Arc<Woken>,
    now: Instant,
    pub at_client: Vec<u8>,
    pub at_server: Vec<u8>,
    pub commands: Vec<Command>,
    pub log: String,
    pub records: Vec<Value>,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Link {
    pub fn new(policy: &Arc<Policy>) -> Self {
        Self::to(&host_of(policy))
    }

    pub fn to(host: &Arc<Host>) -> Self {
        let now = Instant::now();
        let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
        let woken = Arc::<Woken>::default();
        let session = Session::new(host.clone(), origin, woken.clone().into(), now);
        Self {
            woken,
            session,
            now,
            at_client: Vec::new(),
            at_server: Vec::new(),
            commands: Vec::new(),
            log: String::new(),
            records: Vec::new(),
        }
    }

    pub fn asked(policy: &Arc<Policy>, request: &[u8]) -> Self {
        let mut link = Self::new(policy);
        link.client_sends(request);
        link
    }

    /// A chat request whose reply has its head, and may get chunks.
    pub fn begun(host: &Arc<Host>, content_type: &str) -> Self {
        let mut link = Self::to(host);
        link.client_sends(http::chat_request()).server_sends(http::chunked_head(content_type));
        link
    }

    pub fn client_sends(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.session.handle_client(bytes.as_ref(), self.now);
        self.flush()
    }

    pub fn server_sends(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.session.handle_server(bytes.as_ref(), self.now);
        self.flush()
    }

    pub fn server_trickles(&mut self, bytes: &[u8], step: usize) -> &mut Self {
        bytes.chunks(step).fold(self, Self::server_sends)
    }

    /// A chat event for each token, after the head.
    pub fn server_says<'a>(&mut self, tokens: impl IntoIterator<Item = &'a str>) -> &mut Self {
        tokens
            .into_iter()
            .map(|token| http::chunk(chat::token(token)))
            .fold(self, Self::server_sends)
    }

    pub fn server_finishes(&mut self) -> &mut Self {
        self.server_sends(http::chunk(chat::stream::<&str>([]).concat()))
            .server_sends(http::chunk(""))
    }

    pub fn client_leaves(&mut self) -> &mut Self {
        self.session.handle_client_end(self.now);
        self.flush()
    }

    /// As when a check has answered.
    pub fn wake(&mut self) -> &mut Self {
        self.session.handle_wake(self.now);
        self.flush()
    }

    pub fn enforce_bans(&mut self) -> &mut Self {
        self.session.enforce_bans(self.now);
        self.flush()
    }

    pub fn kill(&mut self, id: &str) -> bool {
        let was_open = self.session.kill_exchange(id, self.now);
        self.flush();
        was_open
    }

    pub fn holds(&self) -> Vec<Hold> {
        self.session.holds().cloned().collect()
    }

    pub fn decide(&mut self, hold: &str, approves: bool) -> bool {
        let was_open = self.session.decide(hold, approves, self.now);
        self.flush();
        was_open
    }

    pub fn reads_server(&self) -> bool {
        self.session.reads_server()
    }

    /// The only one.
    #[track_caller]
    pub fn record(&self) -> &Value {
        assert_eq!(self.records.len(), 1, "{:?}", self.records);
        &self.records[0]
    }

    pub fn server_ends(&mut self, end: ServerEnd) -> &mut Self {
        self.session.handle_server_end(end, self.now);
        self.flush()
    }

    pub fn wait(&mut self, duration: Duration) -> &mut Self {
        let end = self.now + duration;
        while let Some(deadline) = self.session.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.session.handle_wake(self.now);
            self.flush();
        }
        self.now = end;
        self
    }

    /// The reply as far as it has come; empty if not even its head has.
    pub fn reply(&self) -> Message {
        Message::parse(&self.at_client).unwrap_or_default()
    }

    pub fn request(&self) -> Message {
        Message::parse(&self.at_server).expect("the server has had no request")
    }

    fn flush(&mut self) -> &mut Self {
        while Workers::run() {
            self.session.handle_wake(self.now);
        }
        let mut buffer = Vec::new();
        loop {
            self.session.poll_server(&mut buffer);
            self.at_server.extend_from_slice(&buffer);
            if buffer.is_empty() {
                break;
            }
        }
        loop {
            self.session.poll_client(&mut buffer, self.now);
            self.at_client.extend_from_slice(&buffer);
            if buffer.is_empty() {
                break;
            }
        }
        self.commands.extend(std::iter::from_fn(|| self.session.poll_command()));
        while let Some(record) = self.session.poll_record() {
            self.records.push(serde_json::to_value(&record).unwrap());
            if record.is_notable() {
                self.log += &format!("{record}\n");
            }
        }
        // A stream that has found a buffer full goes on.
        if self.session.speaks_http2() && self.woken.0.swap(false, Ordering::Relaxed) {
            return self.wake();
        }
        self
    }
}
