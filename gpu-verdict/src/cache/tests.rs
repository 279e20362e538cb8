use std::collections::HashMap;

use super::*;

/// Keeps the tokens that a model would have run. Its logits are the sequence's tokens.
#[derive(Default)]
struct Fake {
    segments_left: usize,
    capacity: usize,
    /// Each token has the number of its cell, which sequences can share.
    sequences: HashMap<Place, Vec<(usize, f32)>>,
    cells: usize,
    checks_capacity: bool,
}

impl Storage for Fake {
    fn grow(&mut self) -> Option<usize> {
        self.segments_left = self.segments_left.checked_sub(1)?;
        Some(self.capacity)
    }

    fn truncate(&mut self, place: Place, length: usize) -> Result<()> {
        self.sequences.entry(place).or_default().truncate(length);
        Ok(())
    }

    fn share(&mut self, from: Place, to: Place) -> Result<()> {
        let tokens = self.sequences.get(&from).cloned().unwrap_or_default();
        assert_eq!(from.segment, to.segment);
        assert_eq!(self.sequences.insert(to, tokens).unwrap_or_default(), []);
        Ok(())
    }

    fn decode(&mut self, tokens: &[NewToken], read: &mut dyn FnMut(Place, &[f32])) -> Result<()> {
        for run in tokens.chunk_by(|a, b| a.place == b.place) {
            let sequence = self.sequences.entry(run[0].place).or_default();
            assert!(run[0].position == sequence.len() && run[run.len() - 1].is_last);
            sequence.extend((self.cells..).zip(run.iter().map(|new| new.token.0 as f32)));
            self.cells += run.len();
            read(run[0].place, &Vec::from_iter(sequence.iter().map(|(_, token)| *token)));
        }
        if self.checks_capacity {
            let here = |(place, _): &(&Place, _)| place.segment == tokens[0].place.segment;
            let cells = self.sequences.iter().filter(here).flat_map(|(_, tokens)| tokens);
            let cells: std::collections::HashSet<_> = cells.map(|(cell, _)| cell).collect();
            assert!(cells.len() <= self.capacity);
        }
        Ok(())
    }
}

/// Builds a prompt of a prefix of 200 tokens, a stream's text, and 50 closing tokens.
fn prompt(prefix: i32, key: u64, length: usize) -> Vec<LlamaToken> {
    let runs = [(-prefix - 2, 200), (key as i32, length), (-1, 50)];
    runs.into_iter().flat_map(|(token, count)| vec![LlamaToken(token); count]).collect()
}

/// Checks the prompts in as few batches as they fit into, and returns how many were cached.
fn check(cache: &mut Cache<Fake>, mut jobs: &[(u64, Vec<LlamaToken>)]) -> usize {
    let mut hits = 0;
    while !jobs.is_empty() {
        cache.begin_batch();
        let mut places = Vec::new();
        for (key, tokens) in jobs {
            let Some(place) = cache.assign(*key, tokens, 200).unwrap() else { break };
            hits += usize::from(cache.sequence(place).cached > 200);
            places.push(place);
        }
        assert!(!places.is_empty());
        let seen = cache.run(&places, <[f32]>::to_vec).unwrap();
        for (seen, (_, tokens)) in seen.iter().zip(jobs) {
            assert!(seen.iter().copied().eq(tokens.iter().map(|token| token.0 as f32)));
        }
        for &place in &places {
            cache.extend(place, &[LlamaToken(-9); ANSWER_TOKENS]);
        }
        assert_eq!(cache.run(&places, |_| ()).unwrap().len(), places.len());
        jobs = &jobs[places.len()..];
    }
    hits
}

/// Returns the percentage of hits for streams of 800 tokens that are checked in turn.
fn hit_rate(segments: usize, streams: u64) -> usize {
    let storage = Fake { segments_left: segments, capacity: 16_384, ..Fake::default() };
    let mut cache = Cache::new(storage).unwrap();
    let mut round = |round: usize| {
        let jobs = Vec::from_iter((0..streams).map(|key| (key, prompt(0, key, 745 + round))));
        jobs.chunks(32).map(|batch| check(&mut cache, batch)).sum::<usize>()
    };
    round(0);
    100 * (1..=5).map(round).sum::<usize>() / (5 * streams as usize)
}

#[test]
fn hits_fall_gently_once_the_streams_outgrow_the_memory() {
    let rates = [(20, 256), (14, 256), (8, 200), (8, 256), (8, 512)]
        .map(|(segments, streams)| hit_rate(segments, streams));
    // Eight segments hold 152 such streams, so no policy could do better than 76, 59 and 29.
    let floors = [100, 100, 72, 56, 28];
    assert!(rates.iter().zip(floors).all(|(rate, floor)| *rate >= floor), "{rates:?}");
}

#[test]
fn the_model_sees_each_prompt_whole_whatever_is_evicted() {
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let segments_left = random.usize(1..4);
        let storage =
            Fake { segments_left, capacity: 3000, checks_capacity: true, ..Fake::default() };
        let mut cache = Cache::new(storage).unwrap();
        let mut hits = 0;
        for _ in 0..40 {
            let keys = random.choose_multiple(0..12, 6);
            let job = |key: u64| {
                let prefix = if random.u8(..10) == 0 { random.i32(..4).rem_euclid(4) } else { 0 };
                let longest = if random.u8(..10) == 0 { 2700 } else { 500 };
                (key, prompt(prefix, key, random.usize(1..longest)))
            };
            hits += check(&mut cache, &Vec::from_iter(keys.into_iter().map(job)));
            cache.release(random.u64(..12)).unwrap();
        }
        assert!(hits > 0, "seed {seed}");
    }
}

#[test]
fn finished_streams_do_not_make_the_cache_grow() {
    let mut cache =
        Cache::new(Fake { segments_left: 9, capacity: 16_384, ..Fake::default() }).unwrap();
    for key in 0..300 {
        check(&mut cache, &[(key, prompt(0, key, 100))]);
        cache.release(key).unwrap();
    }
    assert_eq!((cache.segments.len(), cache.decoded), (1, 200 + 300 * (150 + ANSWER_TOKENS)));
}
