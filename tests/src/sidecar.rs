//! A scorer that takes a set time for each batch, and judges by markers in the text.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use guard_verdict::{Job, Score, Scorer, Service, Template, parse_categories};

use crate::guard::{Guard, binary};

pub const TEMPLATE: &str = "unsafe?<BEGIN UNSAFE CONTENT CATEGORIES>\n<END UNSAFE CONTENT CATEGORIES>\
     {% for message in messages %}[{{ message.content }}]{% endfor %}\n";

/// `BAD` scores 0.9 and `ODD` 0.4, with the categories that follow after a colon.
pub struct Scripted(pub Duration);

impl Scorer for Scripted {
    fn batch(&self) -> usize {
        1024
    }

    fn score(&mut self, jobs: &[Job]) -> Vec<anyhow::Result<Score>> {
        std::thread::sleep(self.0);
        let score = |job: &Job| {
            let text = job.prompt.turns.last().unwrap();
            let (probability, codes) = match (text.split_once("BAD"), text.split_once("ODD")) {
                (Some((_, rest)), _) => (0.9, rest),
                (_, Some((_, rest))) => (0.4, rest),
                _ => (0.0, ""),
            };
            Ok(Score {
                probability,
                categories: parse_categories(codes.strip_prefix(':').unwrap_or_default()),
            })
        };
        jobs.iter().map(score).collect()
    }
}

pub fn service(mut scorer: impl Scorer + Send + 'static, capacity: usize) -> Arc<Service> {
    let service =
        Service::new(Some(Arc::new(Template::new(TEMPLATE, "", "").unwrap())), 1, false, capacity);
    let working = service.clone();
    std::thread::spawn(move || working.run_guard(0, &mut scorer));
    service
}

/// Starts [`Scripted`] as a process.
pub fn start(socket: &Path, milliseconds: u64) -> Guard {
    let mut command = Command::new(binary("verdict-scripted"));
    Guard::launch(command.arg(socket).arg(milliseconds.to_string()), tempfile::tempdir().unwrap())
}
