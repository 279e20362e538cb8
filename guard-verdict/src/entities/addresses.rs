//! Finds street addresses.
//!
//! An address is a run of proper nouns, short numbers and street words. Many titles and tables are
//! such runs too, so one counts only if it has a sign: a house number beside a street, for one.

use std::ops::Range;

use super::EntityKind;
use super::words::{LEXICON, Word};

/// Returns the numbers of each address's words.
pub(super) fn find(words: &[Word<'_>]) -> Vec<Range<usize>> {
    let mut addresses: Vec<Range<usize>> = Vec::new();
    for index in 0..words.len() {
        let floor = addresses.last().map_or(0, |last| last.end);
        if let Some(core) = Some(index).filter(|_| index >= floor).and_then(|at| core(words, at)) {
            addresses.push(start(words, core.start.max(floor), floor)..end(words, core.end));
        }
    }
    addresses
}

/// Returns the words around this one that show an address, if there are any.
fn core(words: &[Word<'_>], at: usize) -> Option<Range<usize>> {
    let word = &words[at];
    if word.score(EntityKind::Address) >= 0.5 {
        return Some(at..at + 1);
    }
    if LEXICON.military.has(word) {
        let is_posted = matches!(&words[at + 1..], [region, code, ..] if region.text.len() == 2 && is_postcode(code));
        let ship = at.checked_sub(2).filter(|&ship| words[ship].lower.starts_with("us"));
        return is_posted.then_some(ship.unwrap_or(at)..at + 3);
    }
    if !is_number(word) {
        return None;
    }
    let after = street_after(words, at);
    let before = street_before(words, at);
    let named = after.clone().filter(|street| has_street_word(&words[street.clone()], true));
    if let Some(street) = named {
        return Some(at..street.end);
    }
    if let Some(street) =
        before.clone().filter(|street| has_street_word(&words[street.clone()], false))
    {
        return Some(street.start..at + 1);
    }
    if is_box(words, at) {
        return Some(at.saturating_sub(1)..at + 1);
    }
    // A street of no known form needs more: a unit, a postcode and a place, or a word before it.
    let core = before.map_or(at, |street| street.start)..after.map_or(at + 1, |street| street.end);
    let run = &words[core.start..end(words, core.end)];
    let has_unit = run.windows(2).any(|pair| LEXICON.units.has(&pair[0]) && is_number(&pair[1]));
    let numbers = run.iter().filter(|word| is_number(word)).count();
    let has_place = run.iter().any(|word| word.score(EntityKind::Place) >= 0.5);
    let has_postcode = run.iter().skip(2).any(is_postcode);
    let has_street = words[core.clone()].iter().any(|word| word.is_proper() && !word.is_common);
    let is_announced = is_announced(&words[..start(words, core.start, 0)]);
    let signs = [has_unit, has_place, has_postcode, is_announced, numbers >= 3];
    let is_sure = (has_unit && numbers >= 3) || (is_announced && has_street && !is_year(word));
    let is_likely = numbers >= 2
        && (has_unit || has_postcode)
        && signs.iter().filter(|&&it| it).count() >= 2 + usize::from(!has_street);
    (core.len() > 1 && (is_sure || is_likely)).then_some(core)
}

/// Returns the words after a house number that could name its street.
fn street_after(words: &[Word<'_>], number: usize) -> Option<Range<usize>> {
    let fits = |at: &usize| is_on_line(words, *at) && may_name_street(&words[*at]);
    let count = (number + 1..words.len()).take(MAX_STREET).take_while(fits).count();
    (count > 0).then_some(number + 1..number + 1 + count)
}

fn street_before(words: &[Word<'_>], number: usize) -> Option<Range<usize>> {
    let fits = |at: &usize| is_on_line(words, at + 1) && may_name_street(&words[*at]);
    let mut street = number - (0..number).rev().take(MAX_STREET).take_while(fits).count()..number;
    // What precedes `Rue` or `Elm` may be the name of the person who lives there.
    let prefix = street.clone().find(|&at| LEXICON.streets_before.has(&words[at]));
    let is_person =
        |at: &usize| words[*at].score(EntityKind::Name) >= 0.5 || LEXICON.titles.has(&words[*at]);
    let has_own_name =
        words[street.clone()].last().is_some_and(|last| LEXICON.street_endings.has_ending_of(last));
    street.start = match prefix {
        Some(prefix) if prefix + 1 < number => prefix,
        _ if has_own_name => {
            street.clone().rev().skip(1).find(is_person).map_or(street.start, |at| at + 1)
        }
        _ => street.clone().find(|&at| words[at].is_proper())?,
    };
    Some(street).filter(|street| !street.is_empty())
}

/// Street words such as `Way` are everyday words too, so they count only beside a name.
fn has_street_word(street: &[Word<'_>], follows_number: bool) -> bool {
    let is_named = |word: &Word<'_>| word.is_proper() || is_ordinal(word);
    let has_suffix = street.windows(2).any(|pair| {
        // `Elm Street 12` is written in few English-speaking places, and `Google Drive 2` is no street.
        let is_apt = if follows_number {
            pair[1].is_proper() || !pair[0].is_common || is_plain_street(&pair[1])
        } else {
            !pair[1].is_common || !pair[1].is_proper()
        };
        LEXICON.streets_after.has(&pair[1])
            && is_apt
            && (is_named(&pair[0]) || is_plain_street(&pair[1]))
    });
    let has_prefix = matches!(street, [first, rest @ ..]
        if LEXICON.streets_before.has(first) && rest.iter().any(is_named) && (first.is_proper() || !first.is_common || first.after.starts_with('.')));
    let is_compound = |word: &Word<'_>| {
        word.is_proper() && !word.is_common && LEXICON.street_endings.has_ending_of(word)
    };
    has_suffix || has_prefix || street.last().is_some_and(is_compound)
}

fn is_plain_street(word: &Word<'_>) -> bool {
    matches!(word.lower.as_str(), "street" | "st" | "avenue" | "ave" | "rd" | "blvd")
}

fn may_name_street(word: &Word<'_>) -> bool {
    let is_listed = LEXICON.streets_after.has(word)
        || LEXICON.streets_before.has(word)
        || LEXICON.particles.has(word);
    let is_before_street = || {
        let next =
            word.after.strip_prefix(' ').and_then(|rest| rest.split([' ', ',', '.', '\n']).next());
        matches!(next, Some("street" | "st" | "avenue" | "ave" | "rd" | "blvd"))
            && !LEXICON.function_words.has(word)
    };
    (word.is_proper() || is_listed || is_ordinal(word) || is_before_street())
        && !LEXICON.units.has(word)
        && !is_label(word)
}

fn is_box(words: &[Word<'_>], number: usize) -> bool {
    let last = |back: usize| number.checked_sub(back).map_or("", |at| words[at].lower.as_str());
    matches!((last(3), last(2), last(1)), (_, "po", "box") | ("p", "o", "box") | (.., "postfach"))
}

fn is_announced(before: &[Word<'_>]) -> bool {
    let is_corner =
        matches!(before, [.., corner, of] if corner.lower == "corner" && of.lower == "of");
    is_corner
        || before.iter().rev().take(MAX_CUE_DISTANCE).any(|word| LEXICON.address_cues.has(word))
}

/// Goes back over numbers, units and boxes, and over the other street of a corner.
fn start(words: &[Word<'_>], mut start: usize, floor: usize) -> usize {
    while start > floor && is_linked(words, start) {
        let word = &words[start - 1];
        let is_postal =
            matches!((&*word.lower, &*words[start].lower), ("p", "o") | ("o" | "po", "box"));
        let is_numbered = LEXICON.units.has(word) && is_number(&words[start]);
        let is_near = !words[start].gap.contains(['\n', ','])
            || (start > 1 && LEXICON.units.has(&words[start - 2]));
        if !(is_postal || is_numbered || (is_number(word) && is_near)) {
            break;
        }
        start -= 1;
    }
    let last = |back: usize| {
        start.checked_sub(back).filter(|&at| at >= floor).map(|at| words[at].lower.as_str())
    };
    match [last(3), last(2), last(1)] {
        [Some("the"), Some("corner"), Some("of")] => start - 3,
        _ => start,
    }
}

/// Goes on over the unit, the town, the postcode and the country.
fn end(words: &[Word<'_>], mut end: usize) -> usize {
    let is_corner =
        words[..end].iter().rev().take(2 * MAX_STREET).any(|word| word.lower == "corner");
    let first = end;
    let mut at = end;
    while let Some(word) = words
        .get(at)
        .filter(|word| at < first + MAX_TAIL && is_linked(words, at) && !is_label(word))
    {
        let is_listed = LEXICON.units.has(word) || LEXICON.streets_after.has(word);
        // A region's code may be in lower case, or be spelled like a word.
        let is_region = word.text.len() <= 3
            && (!word.is_common || word.text.chars().all(char::is_uppercase))
            && word.text != "I";
        let is_number = is_number(word) && !is_in_longer_number(words, at);
        if word.is_proper()
            || is_number
            || is_region
            || word.score(EntityKind::Place) >= 0.5
            || (is_listed && at == end && word.gap == " ")
        {
            end = at + 1;
        } else if !(is_listed || LEXICON.particles.has(word) || (is_corner && word.lower == "and"))
        {
            break;
        }
        at += 1;
    }
    end
}

/// Whether what stands before this word can stand inside an address.
fn is_linked(words: &[Word<'_>], at: usize) -> bool {
    let (before, word) = (&words[at - 1], &words[at]);
    let is_short = before.text.chars().count() <= 4;
    let is_abbreviation = before.is_initial()
        || LEXICON.units.has(before)
        || (is_short && (!before.is_common || LEXICON.streets_before.has(before)));
    let gap = match word.gap.strip_prefix('.') {
        // After a full stop, only what cannot begin a sentence goes on.
        Some(rest) if is_abbreviation || is_number(before) || LEXICON.streets_after.has(before) => {
            let goes_on = !word.is_common
                || LEXICON.units.has(word)
                || is_number(word)
                || before.is_initial();
            if goes_on || !rest.starts_with(' ') { rest } else { return false }
        }
        _ => word.gap,
    };
    gap.matches('\n').count() <= 1
        && gap.chars().all(|mark| mark.is_whitespace() || ",()#/".contains(mark))
}

fn is_on_line(words: &[Word<'_>], at: usize) -> bool {
    is_linked(words, at) && !words[at].gap.contains(['\n', ',', '(', ')'])
}

/// Such as `12`, `221B`, `53-320` or a part of `NW1 6XE`.
fn is_number(word: &Word<'_>) -> bool {
    let digits = word.text.bytes().filter(u8::is_ascii_digit).count();
    let is_zip = word.text.len() == 10 && word.text.find('-') == Some(5);
    let is_amount =
        matches!(word.after.as_bytes(), [b'%', ..] | [b'.' | b':' | b',', b'0'..=b'9', ..])
            || word.gap.ends_with(['$', '€', '£', '+'])
            || matches!(word.gap, "." | ":" | ",");
    digits > 0
        && (word.text.len() <= 8 || is_zip)
        && word.text.len() - digits <= 3
        && !is_amount
        && !is_ordinal(word)
}

/// A telephone number on the next line is no part of the address.
fn is_in_longer_number(words: &[Word<'_>], at: usize) -> bool {
    let line = words[at].after.split('\n').next().unwrap_or_default();
    let rest = line.chars().take_while(|mark| mark.is_ascii_digit() || " ()-".contains(*mark));
    words[at].gap.contains('\n') && rest.filter(char::is_ascii_digit).count() >= 4
}

fn is_postcode(word: &Word<'_>) -> bool {
    let digits = word.text.bytes().take_while(u8::is_ascii_digit).count();
    is_number(word) && digits >= 4 && !is_year(word)
}

fn is_year(word: &Word<'_>) -> bool {
    word.text.parse().is_ok_and(|year: u32| (1800..2100).contains(&year))
}

fn is_ordinal(word: &Word<'_>) -> bool {
    let ending = word.lower.trim_start_matches(|character: char| character.is_ascii_digit());
    ending != word.lower && matches!(ending, "st" | "nd" | "rd" | "th")
}

fn is_label(word: &Word<'_>) -> bool {
    word.after.starts_with(':') && word.is_common
}

/// These count words.
const MAX_STREET: usize = 6;
const MAX_TAIL: usize = 16;
const MAX_CUE_DISTANCE: usize = 6;
