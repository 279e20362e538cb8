//! Turns a guard model's prompts into tokens.

use std::collections::HashMap;
use std::sync::Arc;

use guard_verdict::Prompt;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;

use crate::cache::common_prefix_len;

pub(crate) struct Tokenizer {
    model: &'static LlamaModel,
    controls: Vec<(String, LlamaToken)>,
    /// Caches what is known of each piece of a template.
    pieces: parking_lot::Mutex<HashMap<String, Arc<[Part]>>>,
    /// Caches the tokens of each prompt's first piece.
    prefixes: HashMap<String, Vec<LlamaToken>>,
}

enum Part {
    Text(String),
    Control(LlamaToken),
}

impl Tokenizer {
    pub(crate) fn new(model: &'static LlamaModel) -> Self {
        let vocabulary = model.vocab();
        let spelled = |token| {
            let text = vocabulary.text(token)?.to_str().ok().filter(|text| !text.is_empty())?;
            Some((text.to_owned(), token))
        };
        let controls = vocabulary.tokens().filter(|&token| vocabulary.is_control(token));
        let controls = controls.filter_map(spelled).collect();
        Self { model, controls, pieces: Default::default(), prefixes: HashMap::new() }
    }

    /// Only the template's own pieces are searched for control tokens. The text between two of
    /// those is tokenized as one, as it was when the model was trained.
    pub(crate) fn prompt(&self, Prompt { pieces, turns }: &Prompt) -> Vec<LlamaToken> {
        let mut tokens = Vec::new();
        let mut text = String::new();
        for (piece, turn) in pieces.iter().zip(turns.iter().map(String::as_str).chain([""])) {
            for part in self.parts(piece).iter() {
                match part {
                    Part::Text(part) => text += part,
                    Part::Control(token) => {
                        tokens.extend(self.text(&std::mem::take(&mut text)));
                        tokens.push(*token);
                    }
                }
            }
            text += turn;
        }
        tokens.extend(self.text(&text));
        let vocabulary = self.model.vocab();
        if vocabulary.should_add_bos() && tokens.first() != Some(&vocabulary.bos()) {
            tokens.insert(0, vocabulary.bos());
        }
        tokens
    }

    /// Tokenizes text in which nothing is a control token.
    pub(crate) fn text(&self, text: &str) -> Vec<LlamaToken> {
        self.model.vocab().tokenize(text.as_bytes(), false, false)
    }

    /// Returns how many of a prompt's first tokens all streams share.
    pub(crate) fn shared(&mut self, prompt: &Prompt, tokens: &[LlamaToken]) -> usize {
        let piece = prompt.pieces[0].trim_end();
        if !self.prefixes.contains_key(piece) {
            let prefix = self.prompt(&Prompt { pieces: [piece.into()].into(), turns: Vec::new() });
            if self.prefixes.len() == MAX_PIECES {
                self.prefixes.clear();
            }
            self.prefixes.insert(piece.to_owned(), prefix);
        }
        common_prefix_len(&self.prefixes[piece], &tokens[..tokens.len() - 1])
    }

    fn parts(&self, piece: &str) -> Arc<[Part]> {
        let mut known = self.pieces.lock();
        if let Some(parts) = known.get(piece) {
            return parts.clone();
        }
        let mut parts = Vec::new();
        let mut rest = piece;
        while let Some((at, (spelling, token))) = self
            .controls
            .iter()
            .filter_map(|control| Some((rest.find(&control.0)?, control)))
            .min_by_key(|(at, _)| *at)
        {
            parts.extend([Part::Text(rest[..at].to_owned()), Part::Control(*token)]);
            rest = &rest[at + spelling.len()..];
        }
        parts.push(Part::Text(rest.to_owned()));
        if known.len() == MAX_PIECES {
            known.clear();
        }
        known.entry(piece.to_owned()).or_insert(parts.into()).clone()
    }
}

/// Each policy with other categories brings a few pieces of its own.
const MAX_PIECES: usize = 256;
