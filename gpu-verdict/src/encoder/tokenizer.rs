//! Cuts a text into windows of tokens that an encoder can read.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;

use super::read;

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// These two tokens start and end each window.
    frame: [u32; 2],
    /// A window has up to this many tokens between them.
    width: usize,
}

impl Tokenizer {
    pub(super) fn load(folder: &Path, max_tokens: usize, vocabulary_size: usize) -> Result<Self> {
        let mut inner = if folder.join("tokenizer.json").exists() {
            let parsed = read(folder, "tokenizer.json")?.parse::<tokenizers::Tokenizer>();
            parsed.map_err(|error| anyhow!("tokenizer.json is damaged: {error}"))?
        } else if folder.join("vocab.txt").exists() {
            from_vocabulary(folder).context("vocab.txt")?
        } else {
            bail!("it has neither tokenizer.json nor vocab.txt");
        };
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        // Judged text must not be able to spell a separator.
        inner.set_encode_special_tokens(true);
        let empty = inner.encode("", true).map_err(|error| anyhow!(error))?;
        let frame: [u32; 2] = empty.get_ids().try_into().ok().context(
            "its tokenizer does not put one token before a text and one after it, such as [CLS] and [SEP]",
        )?;
        let highest = inner.get_vocab(true).into_values().chain(frame).max().unwrap_or_default();
        ensure!(
            (highest as usize) < vocabulary_size,
            "its tokenizer has more tokens than its weights have, so they are of different models"
        );
        Ok(Self { inner, frame, width: max_tokens - 2 })
    }

    /// Returns the tokens, and the bytes of each.
    pub(super) fn encode(&self, text: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let encoding = self.inner.encode(text, false).map_err(|error| anyhow!(error))?;
        let ranges = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok((encoding.get_ids().to_vec(), ranges.collect()))
    }

    /// Returns each window with the number of its first token. No token is left out, and
    /// neighbouring windows overlap by at least a quarter.
    pub(super) fn frame(&self, ids: &[u32]) -> Vec<(usize, Vec<u32>)> {
        let last_start = ids.len().saturating_sub(self.width);
        let starts = (0..last_start).step_by(self.width * 3 / 4).chain([last_start]);
        let [first, last] = self.frame;
        let window =
            |start| [&[first], &ids[start..ids.len().min(start + self.width)], &[last]].concat();
        starts.map(|start| (start, window(start))).collect()
    }
}

/// Builds BERT's own tokenizer, for a model that was published before `tokenizer.json` existed.
fn from_vocabulary(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let settings = match folder.join("tokenizer_config.json").exists() {
        true => serde_json::from_str(&read(folder, "tokenizer_config.json")?)?,
        false => Value::Null,
    };
    let words = WordPiece::from_file(&folder.join("vocab.txt").to_string_lossy()).build();
    let mut tokenizer = tokenizers::Tokenizer::new(words.map_err(|error| anyhow!(error))?);
    let special = |token: &str| {
        let id = tokenizer.token_to_id(token).with_context(|| format!("it has no {token}"))?;
        anyhow::Ok((token.to_owned(), id))
    };
    let frame = BertProcessing::new(special("[SEP]")?, special("[CLS]")?);
    let normalizer = BertNormalizer::new(
        true,
        settings["tokenize_chinese_chars"].as_bool().unwrap_or(true),
        settings["strip_accents"].as_bool(),
        settings["do_lower_case"].as_bool().unwrap_or(true),
    );
    tokenizer.with_normalizer(Some(normalizer)).map_err(|error| anyhow!(error))?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(frame));
    Ok(tokenizer)
}
