//! The fast tier: how near a text comes to a topic's examples.

use anyhow::Result;

use crate::proto::Topic;

pub trait Embedder {
    /// Returns one vector for each text. The vectors need not be normalised.
    fn embed(&mut self, texts: &[&str]) -> Result<Vec<Vec<f32>>>;
}

/// Holds each topic's examples as vectors, with the similarity that counts as a hit.
pub(crate) struct Examples(Vec<(Vec<Vec<f32>>, f32)>);

impl Examples {
    pub(crate) fn new(topics: &[Topic], embedder: &mut dyn Embedder) -> Result<Self> {
        let embed = |topic: &Topic| {
            let examples: Vec<_> = topic.examples.iter().map(String::as_str).collect();
            Ok((embedder.embed(&examples)?, topic.similarity))
        };
        topics.iter().map(embed).collect::<Result<_>>().map(Self)
    }

    /// Returns the topics that any of the vectors hits.
    pub(crate) fn hits(&self, vectors: &[Vec<f32>]) -> impl Iterator<Item = u32> {
        let hits = move |(examples, threshold): &(Vec<Vec<f32>>, f32)| {
            vectors
                .iter()
                .any(|vector| examples.iter().any(|example| cosine(vector, example) >= *threshold))
        };
        (0..).zip(&self.0).filter(move |(_, topic)| hits(topic)).map(|(number, _)| number)
    }

    /// Returns the topic whose example is nearest to any of the vectors, if it is near enough.
    pub(crate) fn nearest(&self, vectors: &[Vec<f32>]) -> Option<(f32, u32)> {
        let similarity = |(number, (examples, threshold)): (u32, &(Vec<Vec<f32>>, f32))| {
            let cosines = vectors
                .iter()
                .flat_map(|vector| examples.iter().map(|example| cosine(vector, example)));
            Some((cosines.filter(|cosine| cosine >= threshold).reduce(f32::max)?, number))
        };
        (0..).zip(&self.0).filter_map(similarity).reduce(|a, b| if b.0 > a.0 { b } else { a })
    }
}

/// Cuts the text past `judged` into sliding windows of about a sentence and about a paragraph. A
/// phrase stands out only in a window that is not much longer than itself.
pub(crate) fn phrases(text: &str, judged: usize) -> Vec<&str> {
    let mut phrases = Vec::new();
    for width in [80, 400] {
        let ends = (judged / (width / 2) + 1..)
            .map(|step| step * (width / 2))
            .take_while(|&end| end < text.len());
        for end in ends.chain([text.len()]) {
            let phrase = text[text.floor_char_boundary(end.saturating_sub(width))
                ..text.floor_char_boundary(end)]
                .trim();
            if !phrase.is_empty() && phrases.last() != Some(&phrase) && (width == 80 || end > 80) {
                phrases.push(phrase);
            }
        }
    }
    phrases
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}
