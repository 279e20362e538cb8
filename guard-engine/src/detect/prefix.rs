//! Splits a regex after its fixed first characters.
//!
//! Each regex needs a machine of its own, since its alternatives have an order. A prefix has no
//! order, so the prefixes of all regexes share a machine, and the cost of a character does not grow
//! with their number.

use regex_syntax::hir::{Class, Hir, HirKind};

/// Returns the prefix and the rest, if both take text.
pub(super) fn split(regex: &Hir) -> Option<(Hir, Hir)> {
    let mut parts = Vec::new();
    flatten(regex, &mut parts);
    let fixed = parts.iter().take(MAX_PARTS).take_while(|part| is_fixed(part)).count();
    (1..=fixed).rev().find_map(|length| {
        let [prefix, rest] =
            [&parts[..length], &parts[length..]].map(|parts| Hir::concat(parts.to_vec()));
        let takes_text =
            |part: &Hir| part.properties().minimum_len().is_some_and(|length| length > 0);
        // The rest would look behind at the text as it is written, and not as it was read.
        let looks_behind = !rest.properties().look_set_prefix_any().is_empty();
        (takes_text(&prefix) && takes_text(&rest) && !looks_behind).then_some((prefix, rest))
    })
}

fn flatten(regex: &Hir, parts: &mut Vec<Hir>) {
    match regex.kind() {
        HirKind::Concat(inner) => inner.iter().for_each(|part| flatten(part, parts)),
        HirKind::Capture(group) => flatten(&group.sub, parts),
        _ => parts.push(regex.clone()),
    }
}

/// Tells whether a part has few matches, of which none begins another.
fn is_fixed(part: &Hir) -> bool {
    let is_literal = |part: &Hir| matches!(part.kind(), HirKind::Literal(_));
    match part.kind() {
        HirKind::Look(_) => true,
        HirKind::Literal(literal) => literal.0.len() <= MAX_LITERAL,
        // A letter has up to three cases, as `k` has in the Kelvin sign.
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().map(|range| range.len()).sum::<usize>() <= 3
        }
        HirKind::Class(Class::Bytes(class)) => {
            class.iter().map(|range| range.len()).sum::<usize>() <= 3
        }
        HirKind::Alternation(choices) => {
            let length = part.properties().maximum_len();
            choices.len() <= 8
                && choices.iter().all(is_literal)
                && length == part.properties().minimum_len()
                && length <= Some(MAX_LITERAL)
        }
        _ => false,
    }
}

const MAX_PARTS: usize = 8;
const MAX_LITERAL: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regex_is_split_only_where_no_choice_is_left_open() {
        let parse = |source| regex_syntax::parse(source).unwrap();
        for (regex, expected) in [
            (r"(key_[0-9]{4})", Some(("key_", "[0-9]{4}"))),
            (r"(?-u:\b)(?i:ab)[0-9]+", Some((r"(?-u:\b)(?i:ab)", "[0-9]+"))),
            ("(?:ab|cd)-x+", Some(("(?:ab|cd)-", "x+"))),
            ("(?i:ab)x*", Some(("(?i:a)", "(?i:b)x*"))),
            ("(?:a|ab)x+", None),
            ("[a-z]x", None),
            ("abx*", None),
        ] {
            let expected = expected.map(|(prefix, rest)| (parse(prefix), parse(rest)));
            assert_eq!(split(&parse(regex)), expected, "{regex}");
        }
    }
}
