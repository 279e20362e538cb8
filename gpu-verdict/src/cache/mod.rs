//! Decides what the model's key and value cache holds.
//!
//! Each stream has a sequence of tokens. When it is given new ones it keeps those that it already
//! starts with, so a check costs only its new text and the prompt's closing lines.
//!
//! The cache is split into segments, and grows by one when streams need it. llama.cpp computes
//! attention over all that a context holds, and gives one at most 256 sequences, so a single large
//! context would slow every check. Within a segment, streams share the prompt's fixed prefix.

mod contexts;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use llama_cpp_2::token::LlamaToken;

pub(crate) use self::contexts::{Budget, Contexts};

pub(crate) struct Cache<S> {
    storage: S,
    segments: Vec<Segment>,
    /// The clock counts checks.
    clock: u64,
    /// Sequences that were used after this time are in the current batch, and are not evicted.
    batch_start: u64,
    /// This many tokens have been run through the model.
    pub(crate) decoded: usize,
}

/// What the cache asks of the model.
pub(crate) trait Storage {
    /// Adds a segment if there is memory for one, and returns how many tokens it holds.
    fn grow(&mut self) -> Option<usize>;

    fn truncate(&mut self, place: Place, length: usize) -> Result<()>;

    /// Starts an empty sequence with the tokens of another in its segment, which takes no room.
    fn share(&mut self, from: Place, to: Place) -> Result<()>;

    /// Runs tokens of one segment, and has `read` called with the logits after each sequence's last.
    fn decode(&mut self, tokens: &[NewToken], read: &mut dyn FnMut(Place, &[f32])) -> Result<()>;
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Place {
    segment: usize,
    sequence: usize,
}

pub(crate) struct NewToken {
    place: Place,
    position: usize,
    token: LlamaToken,
    is_last: bool,
}

struct Segment {
    capacity: usize,
    sequences: Vec<Option<Sequence>>,
}

struct Sequence {
    /// A prefix has no key.
    key: Option<u64>,
    tokens: Vec<LlamaToken>,
    /// The model has run this many of the tokens.
    cached: usize,
    /// The first tokens are those of the sequence with this number, and take no room of their own.
    prefix: Option<usize>,
    /// This much room is set aside for the rest.
    room: usize,
    used_at: u64,
}

impl<S: Storage> Cache<S> {
    pub(crate) fn new(mut storage: S) -> Result<Self> {
        let segments = Vec::from_iter(storage.grow().map(Segment::new));
        ensure!(!segments.is_empty(), "cannot allocate the cache; lower --memory");
        Ok(Self { storage, segments, clock: 0, batch_start: 0, decoded: 0 })
    }

    pub(crate) fn begin_batch(&mut self) {
        self.batch_start = self.clock;
    }

    /// Gives a stream's sequence these tokens, of which the first `shared` are the same for all
    /// streams. Returns `None` if they do not fit beside the rest of the batch.
    pub(crate) fn assign(
        &mut self,
        key: u64,
        tokens: &[LlamaToken],
        shared: usize,
    ) -> Result<Option<Place>> {
        self.clock += 1;
        let prefix = &tokens[..shared];
        let room = (tokens.len() - shared + ANSWER_TOKENS).max(MIN_ROOM);
        let place = match self.continue_stream(key, prefix, room)? {
            Some(place) => Some(place),
            None => self.start_stream(key, prefix, room)?,
        };
        let Some(place) = place else { return Ok(None) };
        let sequence = self.sequence(place);
        // The last token is run again in any case, for its logits.
        let kept =
            common_prefix_len(&sequence.tokens[..sequence.cached], &tokens[..tokens.len() - 1]);
        sequence.tokens = tokens.to_vec();
        sequence.cached = kept;
        self.storage.truncate(place, kept)?;
        Ok(Some(place))
    }

    /// Adds to a sequence of the current batch, by up to [`ANSWER_TOKENS`] in all.
    pub(crate) fn extend(&mut self, place: Place, tokens: &[LlamaToken]) {
        self.sequence(place).tokens.extend(tokens);
    }

    /// Runs the new tokens of these sequences, and reads the logits after each one's last.
    pub(crate) fn run<T>(
        &mut self,
        places: &[Place],
        read: impl Fn(&[f32]) -> T,
    ) -> Result<Vec<T>> {
        let mut new = Vec::new();
        for &place in places {
            let Sequence { tokens, cached, .. } = self.sequence(place);
            new.extend((*cached..tokens.len()).map(|position| NewToken {
                place,
                position,
                token: tokens[position],
                is_last: position + 1 == tokens.len(),
            }));
            *cached = tokens.len();
        }
        self.decoded += new.len();
        new.sort_by_key(|token| token.place.segment);
        let mut results = Vec::new();
        for tokens in new.chunk_by(|a, b| a.place.segment == b.place.segment) {
            self.storage
                .decode(tokens, &mut |place, logits| results.push((place, read(logits))))?;
        }
        results.sort_by_key(|(place, _)| places.iter().position(|asked| asked == place));
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    pub(crate) fn release(&mut self, key: u64) -> Result<()> {
        self.find(key).map_or(Ok(()), |place| self.remove(place))
    }

    /// Empties the cache, as is needed after any error.
    pub(crate) fn clear(&mut self) {
        let places: Vec<_> = self.occupied().map(|(place, _)| place).collect();
        for place in places {
            // Even a model that cannot roll a sequence back can drop all of it.
            drop(self.remove(place));
        }
    }

    /// Returns the stream's place, if it has one and can stay there.
    fn continue_stream(
        &mut self,
        key: u64,
        prefix: &[LlamaToken],
        room: usize,
    ) -> Result<Option<Place>> {
        let Some(place) = self.find(key) else { return Ok(None) };
        let known_prefix = self.segments[place.segment].find_prefix(prefix);
        let now = self.clock;
        let sequence = self.sequence(place);
        sequence.used_at = now;
        sequence.room = room;
        if sequence.prefix == known_prefix && self.make_room(place.segment, |_| (0, 0))? {
            return Ok(Some(place));
        }
        self.remove(place)?;
        Ok(None)
    }

    fn start_stream(
        &mut self,
        key: u64,
        prefix: &[LlamaToken],
        room: usize,
    ) -> Result<Option<Place>> {
        let needs = |segment: &Segment| match segment.find_prefix(prefix) {
            Some(_) => (room, 1),
            None => (room + prefix.len(), 2),
        };
        let Some(segment) = self.choose_segment(needs)? else { return Ok(None) };
        let shared = match self.segments[segment].find_prefix(prefix) {
            Some(sequence) => Place { segment, sequence },
            None => {
                let place = self.insert(segment, None, prefix, prefix.len());
                self.run(&[place], |_| ())?;
                place
            }
        };
        let place = self.insert(segment, Some(key), prefix, room);
        let sequence = self.sequence(place);
        sequence.prefix = Some(shared.sequence);
        sequence.cached = prefix.len();
        self.storage.share(shared, place)?;
        Ok(Some(place))
    }

    /// `needs` tells how many tokens and sequences a new stream would take of a segment.
    fn choose_segment(
        &mut self,
        needs: impl Fn(&Segment) -> (usize, usize) + Copy,
    ) -> Result<Option<usize>> {
        // A quarter of each is left for its streams to grow into, as long as there is memory.
        let is_roomy = |segment: &Segment| {
            let (tokens, sequences) = needs(segment);
            segment.fits((tokens + segment.capacity / 4, sequences))
        };
        if let Some(segment) = self.segments.iter().position(is_roomy) {
            return Ok(Some(segment));
        }
        self.segments.extend(self.storage.grow().map(Segment::new));
        if let Some(segment) = self.segments.iter().rposition(|each| each.fits(needs(each))) {
            return Ok(Some(segment));
        }
        let mut order: Vec<_> = (0..self.segments.len()).collect();
        order.sort_by_cached_key(|&segment| self.victim(segment).map(|(rank, _)| rank));
        for segment in order.into_iter().rev() {
            if self.make_room(segment, needs)? {
                return Ok(Some(segment));
            }
        }
        Ok(None)
    }

    /// Evicts until a segment has what is needed, and returns whether it has.
    fn make_room(
        &mut self,
        segment: usize,
        needs: impl Fn(&Segment) -> (usize, usize),
    ) -> Result<bool> {
        while !self.segments[segment].fits(needs(&self.segments[segment])) {
            let Some((_, place)) = self.victim(segment) else { return Ok(false) };
            self.remove(place)?;
        }
        Ok(true)
    }

    /// Returns the sequence to evict first, with a rank that is higher for a better choice.
    ///
    /// Streams are checked in turn, so the one that was checked last is needed last. Evicting the
    /// least recently used would drop each just before its turn, and nothing would ever hit.
    fn victim(&self, segment: usize) -> Option<((bool, u64), Place)> {
        let sequences = &self.segments[segment].sequences;
        let is_shared =
            |number| sequences.iter().flatten().any(|other| other.prefix == Some(number));
        let rank = |(number, sequence): (usize, &Option<Sequence>)| {
            let Sequence { key, used_at, .. } = sequence.as_ref()?;
            let is_idle = match key {
                Some(_) if *used_at > self.batch_start => return None,
                Some(_) => self.clock - used_at > IDLE_CHECKS,
                None if is_shared(number) => return None,
                None => true,
            };
            Some(((is_idle, *used_at), Place { segment, sequence: number }))
        };
        sequences.iter().enumerate().filter_map(rank).max_by_key(|(rank, _)| *rank)
    }

    fn insert(
        &mut self,
        segment: usize,
        key: Option<u64>,
        tokens: &[LlamaToken],
        room: usize,
    ) -> Place {
        let sequences = &mut self.segments[segment].sequences;
        let sequence = sequences.iter().position(Option::is_none).expect("room has been made");
        let tokens = tokens.to_vec();
        sequences[sequence] =
            Some(Sequence { key, tokens, cached: 0, prefix: None, room, used_at: self.clock });
        Place { segment, sequence }
    }

    fn remove(&mut self, place: Place) -> Result<()> {
        self.segments[place.segment].sequences[place.sequence] = None;
        self.storage.truncate(place, 0)
    }

    fn find(&self, key: u64) -> Option<Place> {
        self.occupied().find(|(_, sequence)| sequence.key == Some(key)).map(|(place, _)| place)
    }

    fn occupied(&self) -> impl Iterator<Item = (Place, &Sequence)> {
        self.segments.iter().enumerate().flat_map(|(segment, Segment { sequences, .. })| {
            let numbered = sequences.iter().enumerate();
            numbered.filter_map(move |(sequence, content)| {
                Some((Place { segment, sequence }, content.as_ref()?))
            })
        })
    }

    fn sequence(&mut self, place: Place) -> &mut Sequence {
        let sequence = &mut self.segments[place.segment].sequences[place.sequence];
        sequence.as_mut().expect("a place stays taken throughout its batch")
    }
}

impl Segment {
    fn new(capacity: usize) -> Self {
        Self { capacity, sequences: (0..SEQUENCES).map(|_| None).collect() }
    }

    fn find_prefix(&self, tokens: &[LlamaToken]) -> Option<usize> {
        let is_it = |sequence: &Sequence| sequence.key.is_none() && sequence.tokens == tokens;
        self.sequences.iter().position(|sequence| sequence.as_ref().is_some_and(is_it))
    }

    /// Whether so many more tokens and sequences fit.
    fn fits(&self, (tokens, sequences): (usize, usize)) -> bool {
        let taken = self.sequences.iter().flatten();
        taken.clone().count() + sequences <= SEQUENCES
            && taken.map(|sequence| sequence.room).sum::<usize>() + tokens <= self.capacity
    }
}

pub(crate) fn common_prefix_len(a: &[LlamaToken], b: &[LlamaToken]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Each stream has room for the model's answer too.
pub(crate) const ANSWER_TOKENS: usize = 32;
/// A segment has this many sequences.
const SEQUENCES: usize = 64;
/// A reply starts short and grows, so it is counted as at least this many tokens.
const MIN_ROOM: usize = 384;
/// A stream that has had none of so many checks is paused, and is evicted first.
const IDLE_CHECKS: u64 = 8192;
