//! Rules with `disguises`, judged at every cut.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use fastrand::Rng;
use guard_tests::memory::{mask, mask_at_every_cut, mask_in_pieces, policy};
use guard_tests::{CHECK_OFF, chat, fake, samples};

fn rule(keys: &str, disguises: bool) -> String {
    format!("{CHECK_OFF}\n[[rule]]\n{keys}\ndisguises = {disguises}")
}

#[test]
fn each_sample_is_masked_whole_and_nothing_around_it() {
    let mut plainly_found = 0;
    let samples = samples::disguises();
    // No pattern reads these, as docs/detection.md says.
    let is_out_of_reach = |name: &str| ["reversed", "digits as words"].contains(&name);
    for sample in samples.iter().filter(|sample| !is_out_of_reach(&sample.disguise)) {
        let keys = format!("detect = '{}'", sample.kind);
        let masked = mask_at_every_cut(&policy(&rule(&keys, true)), &sample.text);
        assert!(sample.is_hidden_in(&masked), "{masked}");
        plainly_found +=
            usize::from(mask(&policy(&rule(&keys, false)), &sample.text) != sample.text);
    }
    assert!(plainly_found < samples.len() / 2, "the samples are not disguised");
}

#[test]
fn keys_regexes_and_literals_are_found_in_disguise() {
    let key = format!("ghp_{}", fake::random(&mut Rng::with_seed(1), fake::ALNUM, 36));
    for (keys, value) in [
        ("detect = 'credentials'", key.as_str()),
        (r"regex = 'ACME-\d{8}'", "ACME-20417733"),
        ("literals = 'Bluebird7731'", "Bluebird7731"),
    ] {
        let cut = |size, joint: &str| chat::pieces(value, size).join(joint);
        let encode = |digits: fn(u8) -> String| String::from_iter(value.bytes().map(digits));
        for disguised in [
            cut(1, " "),
            cut(4, "\n"),
            cut(4, " | "),
            cut(4, "</td><td>"),
            cut(value.len() - 5, "\r\n    "),
            BASE64_STANDARD.encode(value),
            BASE64_URL_SAFE_NO_PAD.encode(value),
            encode(|byte| format!("{byte:02X}")),
            encode(|byte| format!("%{byte:02x}")),
        ] {
            let text = format!("Here: {disguised}. That is all.");
            let masked = mask_at_every_cut(&policy(&rule(keys, true)), &text);
            // Padding says nothing, and comes after a value of fixed length has ended.
            assert_eq!(masked.replace('=', ""), "Here: [REDACTED]. That is all.", "{text}");
            assert_ne!(mask(&policy(&rule(keys, false)), &text), masked, "{text}");
        }
    }
}

#[test]
fn a_value_is_found_at_any_place_in_a_longer_encoded_text() {
    let policy = policy(&rule("detect = 'card'", true));
    for before in ["", "a ", "an ", "the "] {
        let encode =
            |card| BASE64_STANDARD.encode(format!("{before}card: {card}, valid until May"));
        let wrapped = |card| chat::pieces(&encode(card), 16).join("\n");
        for (leaky, clean) in [
            (encode("4111111111111111"), encode("4111111111111112")),
            (wrapped("4111111111111111"), wrapped("4111111111111112")),
        ] {
            let masked = mask_at_every_cut(&policy, &leaky);
            let rest = masked.replace("[REDACTED]", "").replace('\n', "");
            assert!(rest.len() + 21 <= leaky.replace('\n', "").len(), "{masked}");
            assert_eq!(mask_at_every_cut(&policy, &clean), clean);
        }
    }
}

#[test]
fn an_encoded_value_after_an_encoded_label_is_masked_from_its_first_digit() {
    let policy = policy(&rule("detect = 'credentials'", true));
    let password = fake::random(&mut Rng::with_seed(2), fake::ALNUM, 21);
    let text = BASE64_STANDARD.encode(format!("DB_PASSWORD={password}"));
    assert_eq!(mask_at_every_cut(&policy, &text), format!("{}[REDACTED]", &text[..16]));
}

#[test]
fn the_words_of_a_literal_match_across_any_white_space_or_hyphen() {
    let keys = "literals = ['Project Blue Bird', 'night-owl']";
    for written in [
        "Project\nBlue\tBird",
        "Project   Blue \r\n  Bird",
        "Project-Blue-Bird",
        "Project – Blue\u{a0}Bird",
        "night owl",
        "night-\nowl",
    ] {
        let text = format!("See {written}.");
        assert_eq!(mask_at_every_cut(&policy(&rule(keys, true)), &text), "See [REDACTED].");
        assert_eq!(mask(&policy(&rule(keys, false)), &text), text);
    }
    let clean = "Project Blue has a Bird.";
    assert_eq!(mask_at_every_cut(&policy(&rule(keys, true)), clean), clean);
}

#[test]
fn a_key_s_prefix_does_not_swallow_the_prose_after_it() {
    let policy = policy(&rule("detect = 'credentials'", true));
    let text =
        "Keys start with sk- or ghp_ and are followed by many letters that nobody can guess.";
    assert_eq!(mask_at_every_cut(&policy, text), text);
}

#[test]
fn digits_that_only_stand_near_each_other_are_no_value() {
    let policy = policy(&rule("detect = ['card', 'ssn']", true));
    for text in [
        "[1, 2, 3, 4, 5, 6, 7, 8, 9]",
        "|1|7|5|2|4|6|9|8|3|",
        "-14, -13, -12, -11, -10",
        "(4111 + 1111) * (1111 - 1111)",
    ] {
        assert_eq!(mask_at_every_cut(&policy, text), text);
    }
}

#[test]
fn text_that_nearly_decodes_is_read_in_one_pass() {
    // Quadratic time would not end within the test's lifetime.
    let policy = policy(&rule("detect = ['credentials', 'card']", true));
    for unit in ["QUFB", "41 ", "%41", "1 ", "1<", "QUFBQUFBQUFB\n"] {
        let text = unit.repeat(20_000 / unit.len());
        assert!(mask_in_pieces(&policy, &text, 64).len() <= text.len());
    }
}
