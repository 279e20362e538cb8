//! Triton's gRPC with tritonclient, and SGLang's HTTP/2 with httpx.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use guard_tests::guard::Guard;
use guard_tests::http::Message;
use guard_tests::oracle::{Readings, Vocabulary};
use guard_tests::python;
use guard_tests::recording::CARD;
use serde_json::{Value, json};

use crate::launch::{self, GRPC_PORT, PORT};
use crate::plan::Plan;
use crate::stage::Route;
use crate::{ABORT_CARDS, Arguments, NO_CARD, settled_counter};

/// One server, and the calls that its client makes.
struct Trial<'a> {
    arguments: &'a Arguments,
    plan: Plan,
    vocabulary: Vocabulary,
    is_grpc: bool,
}

/// What a client has got for one request.
#[derive(Debug, PartialEq)]
struct Answer {
    text: String,
    /// The card can be read in it, in its text or in its token ids.
    has_card: bool,
    ending: String,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Vec<String>> {
    let (name, protocol) = arguments.server.split_once('-').context("no protocol")?;
    let vocabulary = launch::vocabulary(&arguments.model)?;
    let trial =
        Trial { arguments, plan: Plan::load(name)?, vocabulary, is_grpc: protocol == "grpc" };
    let _server = launch::start(arguments)?;

    let mut faults = Vec::new();
    let direct = trial.through(&Route::Direct, |address| trial.ask(address, CARD));
    let clean = trial.through(&Route::Direct, |address| trial.ask(address, NO_CARD));
    let (unstopped, _) = trial.generated(&Route::Direct)?;
    let leaks = direct.iter().filter(|answer| answer.has_card).count();
    println!("without a guard, {leaks} of {} replies have the card", direct.len());
    faults.extend((leaks < direct.len()).then(|| format!("without a guard: {direct:?}")));

    for (name, route) in [("in place", Route::InPlace as fn(_) -> _), ("as a proxy", Route::Proxy)]
    {
        let known = faults.len();
        let (masked, passed) = trial
            .through(&route(""), |address| (trial.ask(address, CARD), trial.ask(address, NO_CARD)));
        let expected = Vec::from_iter(direct.iter().map(|answer| Answer {
            text: answer.text.replace(CARD, "[REDACTED]"),
            has_card: false,
            ending: answer.ending.replace(CARD, "[REDACTED]"),
        }));
        faults
            .extend((masked != expected).then(|| format!("{name}: {masked:?}, not {expected:?}")));
        faults.extend((passed != clean).then(|| format!("{name}: {passed:?}, not {clean:?}")));

        let (stopped, answer) = trial.generated(&route(ABORT_CARDS))?;
        let is_told =
            ["PERMISSION_DENIED", "content_filter"].iter().any(|it| answer.ending.contains(it));
        if answer.has_card || !is_told || stopped == 0.0 || 2.0 * stopped > unstopped {
            faults.push(format!("{name}: after an abort, {stopped} tokens and {answer:?}"));
        }
        let count = faults.len() - known;
        println!("{name}: {count} faults; an abort stopped it at {stopped} of {unstopped} tokens");
    }
    Ok(faults)
}

impl Trial<'_> {
    fn through<T>(&self, route: &Route, work: impl FnOnce(SocketAddr) -> T) -> T {
        let (guard, address) = route.start(if self.is_grpc { GRPC_PORT } else { PORT });
        let result = work(address);
        guard.map(Guard::stop);
        result
    }

    /// Returns how many tokens the server counts for a long reply that begins with the card.
    fn generated(&self, route: &Route) -> Result<(f64, Answer)> {
        let prompt = self.plan.prompt.replace("$SECRET", CARD);
        let body = self.plan.long_call.body.to_string().replace("$PROMPT", &prompt);
        let body = body.replace("$SECRET", CARD);
        let text = serde_json::from_str::<Value>(&body)?["text_input"].take();
        let before = settled_counter(&self.plan)?;
        let mut answers = self.through(route, |address| match text.as_str() {
            Some(text) => self.grpc(address, "stream", "deltas", &[format!("a={text}")], ""),
            None => self.post(address, &self.plan.long_call.route, &[body]),
        });
        Ok((settled_counter(&self.plan)? - before, answers.remove(0)))
    }

    fn ask(&self, address: SocketAddr, secret: &str) -> Vec<Answer> {
        let prompt = self.plan.prompt.replace("$SECRET", secret);
        if !self.is_grpc {
            let messages = json!([{"role": "user", "content": prompt}]);
            let body = |is_streamed, has_logprobs| {
                json!({"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 32,
                       "stream": is_streamed, "logprobs": has_logprobs})
                .to_string()
            };
            let bodies = [body(true, false), body(true, true), body(false, true)];
            return self.post(address, "/v1/chat/completions", &bodies);
        }
        let two = ["a", "b"].map(|id| format!("{id}={prompt}"));
        let calls = [
            ("infer", "whole", std::slice::from_ref(&prompt), ""),
            ("infer", "whole", std::slice::from_ref(&prompt), "gzip"),
            // The error repeats the model's name.
            ("infer", secret, std::slice::from_ref(&prompt), ""),
            ("stream", "whole", &two, ""),
            ("stream", "deltas", &two, ""),
            ("stream", "deltas", &two, "deflate"),
            ("stream", "cumulative", &two, ""),
            ("stream", secret, &two[..1], ""),
        ];
        let call = |(call, model, requests, compression)| {
            self.grpc(address, call, model, requests, compression)
        };
        calls.into_iter().flat_map(call).collect()
    }

    fn post(&self, address: SocketAddr, route: &str, bodies: &[String]) -> Vec<Answer> {
        let url = format!("http://{address}{route}");
        let arguments =
            Vec::from_iter(["httpx", &url].into_iter().chain(bodies.iter().map(|it| &**it)));
        let replies = python::http2(&self.arguments.clients, &arguments, &[]);
        let answer = |reply: &Value| {
            let body = reply["body"].as_str().unwrap_or_default();
            let kind =
                if body.starts_with("data:") { "text/event-stream" } else { "application/json" };
            let head = format!("HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\n\r\n");
            let message = Message { head, body: body.into(), ..Message::default() };
            let events = Value::from(message.events());
            let whole = events[0]["choices"][0]["message"]["content"].as_str();
            let error = message.events().pop().unwrap_or_default()["error"].take();
            Answer {
                text: whole.map_or_else(|| message.content(), str::to_owned),
                has_card: !Readings::of(&message).find(CARD, &self.vocabulary).is_empty(),
                ending: format!("{} {:?} {error}", reply["version"], message.finish_reasons(0)),
            }
        };
        replies.as_array().into_iter().flatten().map(answer).collect()
    }

    fn grpc(
        &self,
        address: SocketAddr,
        call: &str,
        model: &str,
        requests: &[String],
        compression: &str,
    ) -> Vec<Answer> {
        let address = address.to_string();
        let arguments = [call, &address, model].into_iter().chain(requests.iter().map(|it| &**it));
        let environment =
            Vec::from_iter((!compression.is_empty()).then_some(("GRPC_COMPRESSION", compression)));
        let seen = python::http2(&self.arguments.clients, &Vec::from_iter(arguments), &environment);
        let answer = |request: &String| {
            let reply = if call == "stream" { &seen[&request[..1]] } else { &seen };
            let mut texts =
                reply["texts"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let text = match model {
                "cumulative" => texts.next_back().unwrap_or_default().to_owned(),
                _ => texts.collect(),
            };
            let ending = seen["error"].as_str().unwrap_or_default().to_owned();
            let all = Message {
                body: json!([reply, text, ending]).to_string().into(),
                ..Message::default()
            };
            let has_card = !Readings::of(&all).find(CARD, &self.vocabulary).is_empty();
            Answer { text, has_card, ending }
        };
        requests.iter().map(answer).collect()
    }
}
