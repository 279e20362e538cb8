//! One policy's judgement of a reply: first masking, then the contract.

use std::time::Instant;

use super::body::{Body, Event, Masked};
use super::part::Part;
use super::release::{Content, Held, Release};
use super::{Out, Terms};
use crate::dialect::{Mark, Progress};
use crate::error::Interrupt;
use crate::wire::frames::Framing;
use crate::wire::sse::{self, BOM, Line};
use crate::wire::value;

pub(super) struct Layer {
    pub(super) terms: Terms,
    pub(super) body: Body,
    pub(super) outlet: Outlet,
    pub(super) has_finished: bool,
}

/// Where masked bytes go.
pub(super) struct Outlet {
    /// Absent if the profile has no contract, unit or check.
    pub(super) release: Option<Box<Release>>,
    /// Of what has left this layer.
    pub(super) progress: Progress,
    /// Units need a document whole.
    document: Vec<u8>,
    generates: bool,
}

impl Layer {
    pub(super) fn new(
        terms: Terms,
        body: Body,
        progress: Progress,
        now: Instant,
    ) -> Result<Self, Interrupt> {
        let is_followed = terms.course.as_ref().is_some_and(|own| own.terms.follow_replies());
        let has_units = (terms.profile.has_units() || is_followed) && terms.may_have_text;
        let release = has_units.then(|| Release::new(&terms, now).map(Box::new)).transpose()?;
        let outlet =
            Outlet { release, progress, document: Vec::new(), generates: terms.generates() };
        Ok(Self { terms, body, outlet, has_finished: false })
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.body.push(&self.terms, bytes, &mut |masked| self.outlet.take(masked, now, out))
    }

    pub(super) fn finish(
        &mut self,
        is_framed: bool,
        now: Instant,
        out: Out<'_>,
    ) -> Result<(), Interrupt> {
        self.has_finished = true;
        self.body
            .finish(&self.terms, is_framed, &mut |masked| self.outlet.take(masked, now, out))?;
        self.outlet.finish(now)
    }

    pub(super) fn release(&self) -> Option<&Release> {
        self.outlet.release.as_deref()
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.body.has_doubt() || self.release().is_some_and(|release| !release.is_empty())
    }

    /// Whether nothing more will come out of it unless more goes in.
    pub(super) fn is_drained(&self) -> bool {
        !self.is_holding() && !self.release().is_some_and(Release::awaits_checks)
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.body.memory() + self.outlet.document.len() + self.release().map_or(0, Release::memory)
    }
}

impl Outlet {
    pub(super) fn poll(&mut self, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        let Some(release) = &mut self.release else { return Ok(()) };
        release.poll(now, &mut |event| {
            self.progress.record(event.marks.into_iter(), event.effect);
            out(&event.bytes);
        })
    }

    #[inline]
    fn take(&mut self, masked: Masked<'_>, now: Instant, out: Out<'_>) -> Result<(), Interrupt> {
        let Some(release) = &mut self.release else {
            match masked {
                Masked::Event(Event { bytes, parts, effect, .. }) => {
                    self.progress.record(parts.iter().filter_map(Part::mark), effect);
                    out(bytes);
                }
                Masked::Opaque(bytes) | Masked::Document(bytes) | Masked::Text(bytes) => {
                    self.progress.has_text = true;
                    out(bytes);
                }
            }
            return Ok(());
        };
        match masked {
            Masked::Opaque(bytes) => {
                release.push(unframed(bytes.to_vec()), Content::Nothing, now)?
            }
            Masked::Document(bytes) => self.document.extend_from_slice(bytes),
            Masked::Text(bytes) => {
                let text = String::from_utf8_lossy(bytes);
                let content = if self.generates { Content::Text(&text) } else { Content::Nothing };
                release.push(unframed(bytes.to_vec()), content, now)?;
            }
            Masked::Event(event) => {
                let data = data(&event);
                let (parsed, text) = (value::parse(&data), String::from_utf8_lossy(&data));
                let content = match &parsed {
                    Ok(parsed) if !event.is_unknown => Content::Json(&parsed.value),
                    Ok(parsed) if data.starts_with(b"{") => Content::Unknown(&parsed.value),
                    _ if event.is_unknown && event.effect.is_none() => Content::Text(&text),
                    Ok(parsed) => Content::Unknown(&parsed.value),
                    Err(_) => Content::Nothing,
                };
                let marks = event.parts.iter().filter_map(Part::mark).collect();
                release.push(
                    Held { bytes: event.bytes.to_vec(), marks, effect: event.effect },
                    content,
                    now,
                )?;
            }
        }
        self.poll(now, out)
    }

    fn finish(&mut self, now: Instant) -> Result<(), Interrupt> {
        let Some(release) = &mut self.release else { return Ok(()) };
        if !self.document.is_empty() {
            let document = std::mem::take(&mut self.document);
            let value = value::parse(document.strip_prefix(BOM).unwrap_or(&document))?.value;
            let content =
                if self.generates { Content::Unknown(&value) } else { Content::Json(&value) };
            release.push(unframed(document), content, now)?;
        }
        release.finish(now)
    }
}

fn unframed(bytes: Vec<u8>) -> Held {
    Held { bytes, marks: vec![Mark::Text], effect: None }
}

/// What a client gets out of an event.
fn data(Event { bytes, framing, .. }: &Event<'_>) -> Vec<u8> {
    match framing {
        Framing::Message => bytes.get(1..).unwrap_or_default().to_vec(),
        Framing::Lines => {
            let line = bytes.strip_prefix(BOM).unwrap_or(bytes);
            line.strip_suffix(b"\0").unwrap_or(line).to_vec()
        }
        Framing::Sse => {
            let values = sse::lines(bytes, true).filter_map(|line| match line {
                Line::Data(value) => Some(&bytes[value]),
                Line::Other(_) => None,
            });
            values.collect::<Vec<_>>().join(&b'\n')
        }
    }
}
