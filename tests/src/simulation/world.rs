//! Drives a session between a client, a server, checks and an operator, a step at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use fastrand::Rng;
use guard_engine::{Command, Hold, Host, Origin, ServerEnd, Session};
use serde_json::Value;

use super::call::Decision;
use super::client::Client;
use super::config::{CHECKS, Change, Config};
use super::expectation::Expectation;
use super::multiplexer::Multiplexer;
use super::policy;
use super::scorer::{Behaviour, Scorer};
use super::server::Server;
use super::story::{Story, exchange_named};
use super::violation::{Checked, Promise, require};

/// The engine may end a reply after 64.
const MOST_RELOADS: usize = 60;

pub(super) struct World<'a> {
    pub(super) story: &'a Story,
    pub(super) config: Config,
    pub(super) client: Client,
    pub(super) server: Server,
    /// It stands between those two and the session if the story is in HTTP/2.
    pub(super) multiplexer: Option<Multiplexer>,
    pub(super) scorers: Vec<Scorer>,
    /// One for each exchange whose request has begun.
    pub(super) expectations: Vec<Expectation>,
    /// For each exchange, its records.
    pub(super) records: Vec<Vec<Value>>,
    /// Records of requests that ended before they had named their model.
    pub(super) unnamed_records: usize,
    /// What has been handed out for the client, and has not been written.
    pub(super) in_flight: Vec<u8>,
    pub(super) changes: Vec<Change>,
    /// Nothing fails, and nobody is late.
    pub(super) is_calm: bool,
    pub(super) is_draining: bool,
    pub(super) is_over: bool,
    pub(super) session: Session,
    pub(super) start: Instant,
    pub(super) now: Instant,
    pub(super) rng: Rng,
    alarm: Arc<Alarm>,
    host: Arc<Host>,
    is_traced: bool,
}

/// Remembers that the session has asked to be woken.
#[derive(Default)]
struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub(super) enum Step {
    ClientSends(usize),
    ServerSends(usize),
    ClientReads(usize),
    ScorerAnswers(usize, Behaviour),
    OperatorDecides,
    /// No timer fires meanwhile, as when the thread is busy.
    Stall(Duration),
    Wake,
    Reload(Change),
    Upgrade,
    ServerEnds(ServerEnd),
    ClientLeaves,
    ResetStream {
        is_by_client: bool,
    },
}

impl<'a> World<'a> {
    pub(super) fn new(
        story: &'a Story,
        config: Config,
        rng: Rng,
        is_calm: bool,
        is_traced: bool,
    ) -> Self {
        let now = Instant::now();
        let scorers: Vec<_> = (0..config.checks).map(|_| Scorer::new(now)).collect();
        let mut host = Host::new(policy::compile(config));
        for (scorer, (name, _)) in scorers.iter().zip(CHECKS) {
            host = host.with_check(name, Arc::new(scorer.clone()));
        }
        let host = Arc::new(host);
        let origin = Origin { client: [192, 0, 2, 7].into(), port: policy::port(config) };
        let alarm = Arc::<Alarm>::default();
        Self {
            story,
            config,
            client: Client::new(story),
            server: Server::new(story),
            multiplexer: story.is_http2.then(Multiplexer::new),
            scorers,
            expectations: Vec::new(),
            records: vec![Vec::new(); story.exchanges.len()],
            unnamed_records: 0,
            in_flight: Vec::new(),
            changes: Vec::new(),
            is_calm,
            is_draining: false,
            is_over: false,
            session: Session::new(host.clone(), origin, alarm.clone().into(), now),
            start: now,
            now,
            rng,
            alarm,
            host,
            is_traced,
        }
    }

    /// A step that nobody can take just now does nothing.
    pub(super) fn take(&mut self, step: Step) -> Checked {
        if self.is_over {
            return Ok(());
        }
        if self.is_traced {
            println!("{:?} {step:?}", self.now - self.start);
        }
        match step {
            Step::ClientSends(size) => self.send_request(size),
            Step::ServerSends(size) => self.send_reply(size),
            Step::ClientReads(size) => self.read_reply(size),
            Step::ScorerAnswers(scorer, behaviour) => {
                if let Some(scorer) = self.scorers.get(scorer) {
                    scorer.answer_one(&mut self.rng, behaviour);
                    self.session.handle_wake(self.now);
                }
            }
            Step::OperatorDecides => self.decide(),
            Step::Stall(duration) => {
                self.now += duration;
                for scorer in &self.scorers {
                    scorer.state().now = self.now;
                }
            }
            Step::Wake => {
                self.alarm.0.store(false, Ordering::Relaxed);
                self.session.handle_wake(self.now);
            }
            Step::Reload(change) => self.reload(change),
            Step::Upgrade => {
                self.host.drain();
                self.is_draining = true;
            }
            Step::ServerEnds(end) => {
                if self.server.is_connected {
                    self.server.disconnect();
                    self.session.handle_server_end(end, self.now);
                }
            }
            Step::ClientLeaves => self.session.handle_client_end(self.now),
            Step::ResetStream { is_by_client } => self.reset_stream(is_by_client),
        }
        self.flush()?;
        if self.is_draining && !self.is_over && self.in_flight.is_empty() && self.session.is_idle()
        {
            self.session.handle_client_end(self.now);
            self.flush()?;
        }
        self.note_holds()?;
        self.check_streams()?;
        self.check_step()
    }

    /// Ends the session, which must leave nothing behind.
    pub(super) fn close(self) -> Checked {
        let promise = Promise::ResourcesAreFreed;
        require!(!self.server.is_connected, promise, "generation goes on");
        drop(self.session);
        require!(self.host.held() == 0, promise, "memory is still counted");
        let has_inquiries = self.scorers.iter().any(|scorer| scorer.state().open_inquiries > 0);
        require!(!has_inquiries, promise, "an inquiry is still open");
        Ok(())
    }

    pub(super) fn has_asked_to_be_woken(&self) -> bool {
        self.alarm.0.load(Ordering::Relaxed)
    }

    /// The first hold that the operator will answer, with its exchange and call.
    pub(super) fn answerable_hold(&self) -> Option<(String, usize, usize)> {
        self.session.holds().find_map(|hold| {
            let (exchange, call) = self.call_of(hold)?;
            let is_answered =
                self.story.exchanges[exchange].calls[call].decision != Decision::Silence;
            is_answered.then(|| (hold.id.clone(), exchange, call))
        })
    }

    fn send_request(&mut self, size: usize) {
        let size = if self.story.is_http2 { 0 } else { size };
        let bytes = self.client.send(self.story, &self.server, size);
        if bytes.is_empty() && !self.open_stream() {
            return;
        }
        let begun = self.client.sent.iter().filter(|&&sent| sent > 0).count();
        self.expectations.resize_with(begun, || Expectation::new(self.config));
        for scorer in &self.scorers {
            scorer.state().latest_exchange = begun - 1;
        }
        if !bytes.is_empty() {
            self.session.handle_client(&bytes, self.now);
        }
    }

    fn send_reply(&mut self, size: usize) {
        self.continue_stream(size);
        let bytes = self.server.send(self.story, if self.story.is_http2 { 0 } else { size });
        for (index, expectation) in self.expectations.iter_mut().enumerate() {
            let exchange = &self.story.exchanges[index];
            let begun = exchange.position_at(self.server.sent[index]).calls;
            for call in &exchange.calls[expectation.calls.len()..begun] {
                expectation.begin_call(call);
            }
        }
        if !bytes.is_empty() {
            self.session.handle_server(&bytes, self.now);
        }
    }

    fn read_reply(&mut self, size: usize) {
        let bytes: Vec<u8> = self.in_flight.drain(..size.min(self.in_flight.len())).collect();
        if self.is_traced && !bytes.is_empty() {
            println!("    the client reads {:?}", String::from_utf8_lossy(&bytes));
        }
        match &mut self.multiplexer {
            Some(multiplexer) => multiplexer.client.receive(&bytes),
            None => self.client.receive(&bytes),
        }
    }

    fn decide(&mut self) {
        let Some((id, exchange, call)) = self.answerable_hold() else { return };
        let approves = self.story.exchanges[exchange].calls[call].decision == Decision::Approve;
        let was_open = self.session.decide(&id, approves, self.now);
        self.expectations[exchange].calls[call].is_approved |= approves && was_open;
        if !was_open {
            // It has expired, and the timer has yet to fire.
            self.session.handle_wake(self.now);
        }
    }

    fn reload(&mut self, mut change: Change) {
        let open: Vec<_> =
            (0..self.expectations.len()).filter(|&index| self.is_open(index)).collect();
        if open.iter().any(|&index| self.expectations[index].reloads() == MOST_RELOADS) {
            return;
        }
        // A turn on a WebSocket has no head to show which mode it has met, so it must be certain.
        if change == Change::Mode && self.story.is_socket() && !self.config.monitors {
            change = Change::Unrelated;
        }
        self.config = self.config.changed(change, &mut self.rng);
        if self.is_traced {
            println!("    {:?}", self.config);
        }
        self.changes.push(change);
        self.host.reload(policy::compile(self.config));
        for index in open {
            let first_unreleased = self.first_unreleased(index);
            let is_at_server = self.server.requests[index].is_some();
            self.expectations[index].reload(self.config, is_at_server, first_unreleased);
        }
    }

    /// Whether a reload can still bear on an exchange.
    fn is_open(&self, index: usize) -> bool {
        let is_handshake = self.story.is_socket() && index == 0;
        let has_left = self.client.replies[index].is_complete;
        self.records[index].is_empty() && !(is_handshake && has_left)
    }

    /// A segment of an answer from which on the session has certainly released nothing.
    fn first_unreleased(&self, index: usize) -> usize {
        let exchange = &self.story.exchanges[index];
        let rules = self.expectations[index].answer_rules();
        match exchange.answer.compare(&self.client.replies[index].answer, rules) {
            Ok(received) if self.in_flight.is_empty() => received.begun,
            _ => {
                exchange
                    .answer
                    .progress_at(exchange.position_at(self.server.sent[index]).answer)
                    .begun
            }
        }
    }

    /// Does what a driver must after each call.
    fn flush(&mut self) -> Checked {
        self.exchange_frames();
        self.move_bytes();
        while !self.is_over && self.exchange_frames() {
            self.move_bytes();
        }
        while let Some(record) = self.session.poll_record() {
            let mut value = serde_json::to_value(&record).unwrap();
            value["line"] = record.to_string().into();
            if self.is_traced {
                println!("    the record is {value}");
            }
            self.check_record(&value)?;
            match self.exchange_of(&value) {
                Some(index) => self.records[index].push(value),
                None => self.unnamed_records += 1,
            }
        }
        Ok(())
    }

    fn move_bytes(&mut self) {
        self.run_commands();
        if self.in_flight.is_empty() {
            self.session.poll_client(&mut self.in_flight, self.now);
        }
        let mut request = Vec::new();
        self.session.poll_server(&mut request);
        match &mut self.multiplexer {
            Some(multiplexer) => multiplexer.server.receive(&request),
            None if request.is_empty() => {}
            None => self.server.receive(self.story, &request),
        }
        self.run_commands();
    }

    fn run_commands(&mut self) {
        while let Some(command) = self.session.poll_command() {
            if self.is_traced && !matches!(command, Command::Allow(_)) {
                println!("    {command:?}");
            }
            match command {
                Command::Connect => {
                    self.server.is_connected = true;
                    self.multiplexer.iter_mut().for_each(Multiplexer::reconnect);
                }
                Command::ResetServer => self.server.disconnect(),
                // The client sees the end of the stream, and closes its side too.
                Command::FinishClient => self.session.handle_client_end(self.now),
                Command::CloseClient | Command::ResetClient => self.is_over = true,
                _ => {}
            }
        }
    }

    fn exchange_of(&self, record: &Value) -> Option<usize> {
        if self.story.is_socket() {
            return (1..self.expectations.len()).find(|&turn| self.records[turn].is_empty());
        }
        exchange_named(record["model"].as_str()?)
    }

    pub(super) fn call_of(&self, hold: &Hold) -> Option<(usize, usize)> {
        self.story.exchanges.iter().enumerate().find_map(|(index, exchange)| {
            let call = exchange.calls.iter().position(|call| hold.arguments.contains(&call.id))?;
            Some((index, call))
        })
    }

    fn note_holds(&mut self) -> Checked {
        let holds: Vec<Hold> = self.session.holds().cloned().collect();
        for hold in holds {
            let (exchange, call) = self.check_hold(&hold)?;
            self.expectations[exchange].calls[call].hold = Some(hold.id);
        }
        Ok(())
    }
}
