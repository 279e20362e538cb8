//! A whole transcript of speech, with its segments and words. It is never a stream.

use crate::dialect::role::Kind;
use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect};

pub(super) static DIALECT: Dialect = Dialect {
    fields: &[
        ("text", Text(Kind::Answer)),
        ("{segments[].text,words[].word,segments[].words[].word}", Text(Kind::Segment)),
        ("segments[].tokens", Tokens),
        ("{task,language,segments[].type,segments[].speaker}", Label),
        ("{duration,segments[].id,segments[].seek,segments[].temperature}", Count),
        ("segments[].{avg_logprob,compression_ratio,no_speech_prob}", Count),
        ("{segments[],words[],segments[].words[]}.{start,end,probability}", Count),
    ],
    ..BASE
};
