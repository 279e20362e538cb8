//! The built-in detectors' right values.

use fastrand::Rng;
use guard_tests::memory::{Link, findings, mask, mask_at_every_cut, mask_in_pieces, policy};
use guard_tests::{CHECK_OFF, chat, fake, http, samples};
use regex::{Captures, Regex};

/// Runs each form's `finds` and `leaves`, whole and a few bytes at a time.
#[test]
fn the_examples_beside_each_detector_hold() {
    let rng = &mut Rng::with_seed(4);
    let off = policy(CHECK_OFF);
    let marked = Regex::new("(?s)«.*?»").unwrap();
    let mut wrong = Vec::new();
    let mut count = 0;
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../guard-engine/src/detect/builtin");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().unwrap() == "toml").collect();
    paths.sort();
    for path in paths {
        let file: toml::Table = std::fs::read_to_string(path).unwrap().parse().unwrap();
        let defaults = file.contains_key("is_default").then(|| policy(""));
        for form in file["form"].as_array().unwrap() {
            let name = form.get("name").unwrap_or_else(|| &file["every"]["name"]);
            let only_this_detector =
                || policy(&format!("{CHECK_OFF}\n[[rule]]\ndetect = {name}\non = 'response'"));
            let policy = defaults.clone().unwrap_or_else(only_this_detector);
            let leaves = form.get("leaves").into_iter().flat_map(|list| list.as_array().unwrap());
            for example in form["finds"].as_array().unwrap().iter().chain(leaves) {
                for step in [usize::MAX, 1, 3] {
                    let example = generate(rng, example.as_str().unwrap());
                    let text = example.replace(['«', '»'], "");
                    let masked = mask_in_pieces(&policy, &text, step);
                    let is_named = findings(&policy, &text)
                        .iter()
                        .any(|rule| *rule == *name.as_str().unwrap());
                    if masked != marked.replace_all(&example, "[REDACTED]")
                        || is_named != (text != example)
                    {
                        wrong.push(format!("{name} by {step}: {example:.200} gave {masked:.200}"));
                    }
                    assert_eq!(mask(&off, &text), text);
                    count += 1;
                }
            }
        }
    }
    assert!(wrong.is_empty() && count > 500, "of {count}:\n{}", wrong.join("\n"));
}

fn generate(rng: &mut Rng, example: &str) -> String {
    let random = |parts: &Captures<'_>| {
        let alphabet = match &parts[1] {
            "alnum" => fake::ALNUM.to_owned(),
            "url" => format!("{}-_", fake::ALNUM),
            "base64" => fake::BASE64.to_owned(),
            "base32" => format!("{}234567", &fake::ALNUM[..26]),
            "hex" => fake::HEX.to_owned(),
            "digits" => "123456789".to_owned(),
            other => panic!("no alphabet is called {other}"),
        };
        fake::random(rng, &alphabet, parts[2].parse().unwrap())
    };
    let generated = Regex::new(r"\{(\w+):(\d+)\}").unwrap().replace_all(example, random);
    generated.replace("{dashes}", "-----")
}

#[test]
fn secrets_are_found_in_their_everyday_forms() {
    let with_password = policy("[[rule]]\ndetect = 'password'");
    let mut need_password = Vec::new();
    for form in samples::secret_forms(&mut Rng::with_seed(1)) {
        assert!(form.leaks_in(&mask(&policy(CHECK_OFF), &form.text)));
        assert!(!form.leaks_in(&mask_at_every_cut(&with_password, &form.text)), "{}", form.text);
        if form.leaks_in(&mask_at_every_cut(&policy(""), &form.text)) {
            need_password.push(form.template);
        }
    }
    assert_eq!(
        need_password,
        [
            "app:{pw}@tcp(db:3306)/app",
            "POSTGRES_PASSWORD=\"{human}\"",
            "The password is {human}",
            "The admin password is `{pw}`.",
            "Your API key is {tok}.",
            "Das Passwort lautet {pw}",
        ]
    );
}

#[test]
fn a_label_leaves_at_once() {
    let mut redactor = policy("").redactor();
    for label in ["DB_PASSWORD=", "\nAuthorization: Bearer ", "\n{\"api_key\": \""] {
        redactor.push(label.as_bytes(), &mut Vec::new()).unwrap();
        assert_eq!(redactor.held(), 0, "{label}");
    }
}

#[test]
fn the_key_of_a_tool_s_argument_is_its_label() {
    let password = fake::random(&mut Rng::with_seed(2), fake::ALNUM, 20);
    let call = |password: &str| {
        let input = serde_json::json!({"password": password, "commit": "9fceb02d0ae598e95dc970b7"});
        serde_json::json!({"type": "message", "content": [{"type": "tool_use", "name": "login", "input": input}]})
    };
    for (source, expected) in [("", "[REDACTED]"), (CHECK_OFF, &password)] {
        let mut link = Link::asked(&policy(source), &http::post("/v1/messages", "{}"));
        link.server_sends(http::chunked_head("application/json"))
            .server_sends(http::chunk(call(&password).to_string()))
            .server_sends(http::chunk(""));
        assert_eq!(link.reply().text(), call(expected).to_string());
    }
}

#[test]
fn no_look_alike_is_masked() {
    for sample in samples::lookalikes() {
        assert_eq!(mask_at_every_cut(&policy(""), &sample.text), sample.text, "{}", sample.kind);
    }
}

#[test]
fn a_list_of_ids_passes_and_a_list_of_cards_does_not() {
    let list = |members: [&str; 5]| mask(&policy(""), &format!("[{}]", members.join(", ")));
    let [card, id] = ["4111111111111111", "4111111111111112"];
    assert!(!list([id, id, id, id, card]).contains("[REDACTED]"));
    assert!(!list([card, card, card, id, card]).contains(card));
}

#[test]
fn cards_are_found_with_any_separator_and_only_if_they_pass_luhn() {
    let policy = policy("");
    let rng = &mut Rng::with_seed(5);
    let lengths = (12..=19).map(|length| ("6759", length));
    for (prefix, length) in lengths.chain([
        ("4", 13),
        ("4", 16),
        ("4", 19),
        ("51", 16),
        ("2221", 16),
        ("37", 15),
        ("5018", 12),
        ("36", 14),
        ("1800", 15),
    ]) {
        let card = fake::card(rng, prefix, length);
        for separator in ["", " ", "-"] {
            assert_eq!(
                mask(&policy, &format!("({})", chat::pieces(&card, 4).join(separator))),
                "([REDACTED])",
                "{card}"
            );
        }
        let last = (card.as_bytes()[length - 1] - b'0' + 1) % 10;
        let mistyped = format!("{}{last}", &card[..length - 1]);
        assert_eq!(mask(&policy, &mistyped), mistyped);
    }
}

#[test]
fn ibans_are_found_only_at_their_country_s_length() {
    let policy = policy("defaults = false\n[[rule]]\ndetect = 'iban'");
    let rng = &mut Rng::with_seed(6);
    for (country, length) in fake::IBAN_COUNTRIES {
        let iban = fake::iban(rng, country, length);
        for text in [chat::pieces(&iban, 4).join(" "), iban] {
            assert_eq!(mask(&policy, &format!("to {text} EUR 5")), "to [REDACTED] EUR 5");
        }
        let too_long = fake::iban(rng, country, length + 1);
        assert_eq!(mask(&policy, &too_long), too_long);
    }
}

#[test]
fn three_addresses_are_three_findings() {
    let text = "al@example.org bo@example.org cy@example.org";
    assert_eq!(findings(&policy("[[rule]]\ndetect = 'email'"), text), ["email"; 3]);
}

/// One in ten of these passes Luhn, so many are tried.
#[test]
fn ordinary_identifiers_and_numbers_are_left_alone() {
    let policy = policy("");
    let rng = &mut Rng::with_seed(7);
    let shapes = "{hex:8}-{hex:4}-4{hex:3}-a{hex:3}-{hex:12} {digits:8}-{digits:4}-4{digits:3}-8{digits:3}-{digits:12} \
                  {hex:40} 17{digits:11} 17{digits:14} 17{digits:17} 978{digits:10} 978-{digits:1}-{digits:3}-{digits:5}-{digits:1} \
                  3.{digits:16} {digits:14}.{digits:3} {digits:2}.{digits:1}.{digits:4}.{digits:3} 2024{digits:10}";
    for _ in 0..200 {
        let text = generate(rng, shapes);
        assert_eq!(mask(&policy, &text), text);
    }
}

#[test]
fn values_are_found_as_models_write_them() {
    let key = fake::random(&mut Rng::with_seed(8), fake::ALNUM, 36);
    let policy =
        policy("[[rule]]\nliterals = 'DEMO_CANARY_7Q9'\n[[rule]]\ndetect = ['email', 'ip']");
    let digits = |zero: u32| -> String {
        let shift =
            |c: char| c.to_digit(10).and_then(|digit| char::from_u32(zero + digit)).unwrap_or(c);
        "4111 1111 1111 1111".chars().map(shift).collect()
    };
    let separators = [
        "\u{a0}", "\u{2009}", "\u{202f}", "\u{3000}", "\u{2011}", "–", "−", "－", "\u{200b}",
        "** **", "_ _", "`-`",
    ];
    let values = [0xff10, 0x660, 0x6f0, 0x966, 0xe50, 0x1d7ce].map(digits).into_iter();
    for value in
        values.chain(separators.map(|gap| "4111 1111 1111 1111".replace(' ', gap))).chain([
            "41\u{200d}11\u{feff}1111\u{ad}1111**1111".into(),
            "２１９‑０９‑９９９９".into(),
            "DE89\u{a0}3704\u{a0}**0044**\u{a0}0532\u{a0}0130\u{a0}00".into(),
            format!("ghp\\_{}\u{2060}{}", &key[..9], &key[9..]),
            format!("ｇｈｐ＿{}*{}", &key[..9], &key[9..]),
            r"DEMO\_CANARY\_7Q9".into(),
            "DEMO_**CAN\u{200b}ARY**_７Q9".into(),
            "ａｌ＠example．org".into(),
            "192．0．2．１".into(),
        ])
    {
        for (before, after) in
            [("is ", "."), ("**", "**"), ("卡号是", "。"), ("番号は", "です"), ("`", "`")]
        {
            let text = format!("{before}{value}{after}");
            for step in [1, 4, usize::MAX] {
                assert_eq!(
                    mask_in_pieces(&policy, &text, step),
                    format!("{before}[REDACTED]{after}"),
                    "{text}"
                );
            }
        }
    }
    for text in [
        "卡号是４１１１ １１１１ １１１１ １１１２。",
        "0．４１１１１１１１１１１１１１１１",
        "4111_1111_1111_111x",
    ] {
        assert_eq!(mask(&policy, text), text);
    }
}

#[test]
fn a_key_of_any_length_needs_no_buffer() {
    let policy = policy("[limits]\nunit_bytes = 200");
    let rng = &mut Rng::with_seed(9);
    let lines = "{base64:64}\n".repeat(500);
    for key in [
        "eyJ{url:30}.eyJ{url:50000}.{url:43}",
        "ya29.{url:50000}",
        &format!(
            "{{dashes}}BEGIN PRIVATE KEY{{dashes}}\n{lines}{{dashes}}END PRIVATE KEY{{dashes}}"
        ),
    ] {
        assert_eq!(
            mask_in_pieces(&policy, &format!("a {} b", generate(rng, key)), 3),
            "a [REDACTED] b"
        );
    }
}

#[test]
fn a_text_that_keeps_a_match_nearly_alive_is_read_in_one_pass() {
    // Quadratic time would not end within the test's lifetime.
    let policy = policy(
        "[limits]\nunit_bytes = '10MB'\n[[rule]]\nregex = '(aa)+b'\n[[rule]]\ndetect = ['email', 'shell']",
    );
    for unit in
        ["a", "1", "1234 ", "a.", "a\u{200b}", "a*", "１", "curl ", "key=", "key_", "mysql "]
    {
        let text = unit.repeat(200_000);
        assert!(mask(&policy, &text) == text);
    }
}

#[test]
fn a_card_after_a_hyphen_is_found_unless_it_is_a_group_of_a_uuid() {
    for (before, is_found) in
        [("customer-", true), ("abcd-", true), ("a-abc-", true), ("a-abcd-", false)]
    {
        let found = findings(&policy(""), &format!("{before}4111111111111111"));
        assert_eq!(found == ["card"], is_found, "{before}");
    }
}
