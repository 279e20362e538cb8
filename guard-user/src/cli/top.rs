//! `streamguard top`: a live view.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Sparkline, Table};

use super::Format;
use super::operate::{STREAM_TITLES, is_guarded, stream_row};
use crate::control::client::Client;
use crate::control::proto::{DaemonStatus, Empty, Stream};
use crate::plain;

#[derive(Default, serde::Serialize)]
struct View {
    tokens_per_second: f64,
    /// How long text was held, for each token.
    added_delay_ms: f64,
    status: DaemonStatus,
    streams: Vec<Stream>,
    #[serde(skip)]
    history: VecDeque<u64>,
    #[serde(skip)]
    read_at: Option<Instant>,
}

/// With `--json` it prints the view of one second.
pub(super) fn run(state: &Path, format: Format) -> Result<()> {
    let mut view = View::default();
    view.refresh(state)?;
    if format.json {
        std::thread::sleep(PERIOD);
        view.refresh(state)?;
        return Ok(writeln!(io::stdout(), "{}", plain::json(&serde_json::to_string(&view)?))?);
    }
    ensure!(io::stdout().is_terminal(), "this needs a terminal; pass --json");
    ratatui::run(|terminal| {
        let mut trouble = None;
        loop {
            terminal.draw(|frame| view.draw(frame, trouble.as_deref()))?;
            let event = if event::poll(PERIOD)? { Some(event::read()?) } else { None };
            match event {
                Some(Event::Key(key))
                    if matches!(key.code, KeyCode::Char('q' | 'c') | KeyCode::Esc) =>
                {
                    return Ok(());
                }
                Some(_) => {}
                None => trouble = view.refresh(state).err().map(|error| error.to_string()),
            }
        }
    })
}

impl View {
    /// It connects each time, and so goes on after an upgrade.
    fn refresh(&mut self, state: &Path) -> Result<()> {
        let mut client = Client::connect(state)?;
        let status = client.call(async |control| control.glance(Empty {}).await)?;
        let now = Instant::now();
        if let Some(before) = self.read_at.replace(now).filter(|_| status.pid == self.status.pid) {
            let tokens = status.events.saturating_sub(self.status.events) as f64;
            self.tokens_per_second = tokens / (now - before).as_secs_f64();
            self.added_delay_ms =
                1e3 * (status.held_seconds - self.status.held_seconds).max(0.0) / tokens.max(1.0);
            self.history.push_front(self.tokens_per_second as u64);
            self.history.truncate(500);
        }
        self.streams = client.call(async |control| control.list_streams(Empty {}).await)?.streams;
        self.status = status;
        Ok(())
    }

    fn draw(&self, frame: &mut Frame<'_>, trouble: Option<&str>) {
        let status = &self.status;
        let [head, middle, bottom] =
            Layout::vertical([Length(1), Length(8), Fill(1)]).areas(frame.area());
        let [figures, rate, findings] =
            Layout::horizontal([Length(32), Fill(1), Length(30)]).areas(middle);
        let guarded = status.ports.iter().filter(|port| is_guarded(port)).count();
        let ports = format!("{guarded} of {} ports guarded", status.ports.len());
        let ports = if guarded == status.ports.len() { ports.green() } else { ports.red() };
        let title = format!("  mode {}  policy {}  ", status.mode, status.revision);
        frame.render_widget(
            Line::from(vec![
                " streamguard".bold(),
                title.into(),
                trouble.map_or(ports, Stylize::red),
                "  q quits".dim(),
            ]),
            head,
        );

        let queue = match status.scorer {
            None => "-".to_owned(),
            Some(scorer) if scorer.connected => format!("{} of {}", scorer.waiting, scorer.open),
            Some(_) => "out of reach".to_owned(),
        };
        let rows = [
            ("Streams", status.open_streams.to_string()),
            ("Tokens/s", format!("{:.0}", self.tokens_per_second)),
            ("Added delay", format!("{:.2} ms", self.added_delay_ms)),
            ("Verdict queue", queue),
            ("Calls to approve", status.holds.to_string()),
            ("Ended", status.outcomes.values().sum::<u64>().to_string()),
        ];
        let lines: Vec<_> =
            rows.iter().map(|(name, value)| Line::from(format!("{name:<17}{value:>13}"))).collect();
        frame.render_widget(Paragraph::new(lines).block(Block::bordered().title("Now")), figures);
        let history = self.history.iter().take(rate.width.saturating_sub(2).into()).rev().copied();
        frame.render_widget(
            Sparkline::default()
                .data(history)
                .fg(Color::Cyan)
                .block(Block::bordered().title("Tokens/s")),
            rate,
        );

        let mut counts: Vec<_> = status.findings.iter().collect();
        counts.sort_by_key(|&(rule, count)| (std::cmp::Reverse(count), rule));
        let rows = counts
            .into_iter()
            .map(|(rule, count)| Row::new([plain::text(rule), format!("{count:>8}")]));
        frame.render_widget(
            Table::new(rows, [Fill(1), Length(8)])
                .block(Block::bordered().title("Findings by rule")),
            findings,
        );

        let row = |stream: &Stream| {
            Row::new(stream_row(stream).map(|cell| plain::text(&cell)))
                .fg(if stream.rules.is_empty() { Color::Reset } else { Color::Yellow })
        };
        let widths = [Length(12), Length(8), Length(15), Fill(3), Fill(2), Length(7), Fill(2)];
        let streams = Table::new(self.streams.iter().take(bottom.height.into()).map(row), widths);
        frame.render_widget(
            streams
                .header(Row::new(STREAM_TITLES).bold())
                .block(Block::bordered().title("Streams")),
            bottom,
        );
    }
}

const PERIOD: Duration = Duration::from_secs(1);
