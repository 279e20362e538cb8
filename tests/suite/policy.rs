//! Policy files, good and bad.

use guard_engine::Policy;
use guard_tests::memory::{mask, policy};

fn error(source: &str) -> String {
    Policy::parse(source, |_| Err(std::io::ErrorKind::NotFound.into()))
        .err()
        .expect(source)
        .to_string()
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (source, line, cause) in [
        ("\n\nlimit = 1", 3, "unknown field `limit`"),
        ("[[rule]]\nliterals = ['a']\nacton = 'mask'", 3, "unknown field `acton`"),
        (
            "[[rule]]\nliterals = ['a']\naction = 'block'",
            3,
            "expected one of `mask`, `abort`, `log`",
        ),
        ("\n[[rule]]\nname = 'a'", 2, "a rule needs"),
        ("[[rule]]\nliterals = []", 2, "would never apply"),
        ("[[rule]]\nliterals = ['a']\non = []", 3, "would never apply"),
        ("[[rule]]\nliterals = [' ']", 2, "blank literal"),
        ("[[rule]]\nliterals_file = 'gone.txt'", 2, "cannot read gone.txt"),
        ("[[rule]]\ndetect = ['cards']", 2, "no detector \"cards\""),
        ("disable = 'rule-1'\n[[rule]]\nliterals = 'a'", 1, "only if it has a `name`"),
        ("\nmode =\u{a0}'monitor'", 2, "a no-break space"),
        ("[release]\nwindow = 33", 2, "from 6 to 32"),
        ("[release]\ncontract = 'word'", 2, "expected one of `stream`"),
        ("[[check]]\nname = 'a'\ndeadline_ms = 0", 3, "from 1 to 120000"),
        ("[urls]\nallow = ['a.test, b.test']", 2, "is not of the form"),
        ("[urls]", 1, "needs allow or images"),
        ("[[scope]]\nname = 'a'", 1, "a scope needs"),
        ("[[scope]]\naddress = '10.0.0.0/33'", 2, "expected an address"),
        ("[[scope]]\nkey_sha256 = 'abc'", 2, "sha256sum"),
        ("[[tools.exempt]]\ntool = 'a'\nargument = 'b'\nrule = 'ibn'", 4, "no rule for replies"),
        ("[verdict]\nrequired = true", 1, "either socket or url"),
        ("[verdict]\nurl = 'a:1'", 2, "http or https"),
        ("[verdict]\nsocket = 'a'\nthreshold = 50", 3, "at most 1"),
        ("[verdict]\nsocket = 'a'\ncategories.hate.action = 'log'", 3, "such as S6"),
        ("disable = ['cards']", 1, "did you mean \"card\"?"),
        ("disable = ['everything']", 1, "only if it has a `name`"),
        ("[[rule]]\nliterals = 'a'\nroles = 'user'", 3, "add on = \"request\""),
        ("[[rule]]\ndetect = 'injection'\nroles = []", 3, "would never apply"),
        ("[[rule]]\ndetect = 'injection'\nroles = 'human'", 3, "`user`"),
        ("[[rule]]\ndetect = 'injection'\nturns = 'first'", 3, "`latest`"),
        ("[[rule]]\nliterals = 'a'\ncolumn = 'b'", 3, "needs a literals_file"),
        ("[[rule]]\nliterals = 'a'\nexact = true\ndisguises = true", 1, "exact and find"),
        ("[[rule]]\ndetect = 'card'\nreplacement = '{last5}'", 3, "but not {last5}"),
        ("[[rule]]\ndetect = 'card'\nexcept = ['*']", 3, "an exception needs"),
        ("[[rule]]\nregex = 'a'\ncanary = true", 1, "only literals"),
        ("[[rule]]\nliterals = 'ab-1'\ncanary = true", 2, "6 letters or digits"),
        ("[[rule]]\nregex = 'a(?=b)'", 2, "look-around"),
        ("[[rule]]\nregex = '(a)\\1'", 2, "backreferences"),
        ("[[rule]]\nregex = 'a*'", 2, "matches empty text"),
        ("[[rule]]\nregex = '\\bпароль\\b'", 2, "only ASCII words"),
        ("\n[[rule]]\nregex = '[ab]*a[ab]{40}'", 2, "automaton is too large"),
        ("[limits]\nrequest_bytes = 'lots'", 2, "expected a size"),
        ("[limits]\nrequest_bytes = 0", 2, "above zero"),
        ("[[protect]]\nport = 70000", 2, "70000"),
    ] {
        let message = error(source);
        assert!(
            message.starts_with(&format!("line {line}: ")) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn an_error_does_not_repeat_the_literals() {
    for source in [
        "[[rule]]\nliterals = ['hunter2', 3]",
        "[[rule]]\nLiterals = 'hunter2'",
        "[[rule]]\nliterals = [\n  'a'\n  'hunter2==',\n]",
        "[[rule]]\nliterals = [\n  “hunter2”,\n]",
        "rule = [{ literals = 'hunter2', acton = 'log' }]",
    ] {
        assert!(!error(source).contains("hunter2"), "{source}");
    }
}

#[test]
fn a_pasted_literal_also_means_its_plain_form() {
    let policy =
        Policy::parse("[[rule]]\nliterals = 'Ada’s\u{a0}plan\u{200b}'", |_| unreachable!());
    assert_eq!(mask(&policy.unwrap(), "Ada's plan, Ada’s plan."), "[REDACTED], [REDACTED].");
}

#[test]
fn a_list_in_an_encoding_that_cannot_be_told_is_refused() {
    let wide: Vec<u8> =
        "alpha\n".chars().flat_map(|character| u32::from(character).to_le_bytes()).collect();
    let unmarked: Vec<u8> = "тайна\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [wide, unmarked] {
        let parsed = Policy::parse("[[rule]]\nliterals_file = 'list.txt'", |_| Ok(bytes.clone()));
        assert!(parsed.err().unwrap().to_string().contains("as UTF-8"));
    }
}

#[test]
fn rules_add_to_the_defaults_unless_those_are_off() {
    let text = "ACME-12 and 4111 1111 1111 1111";
    let rule = "[[rule]]\nregex = '\\bACME-\\d+\\b'";
    assert_eq!(mask(&policy(rule), text), "[REDACTED] and [REDACTED]");
    assert_eq!(
        mask(&policy(&format!("defaults = false\n{rule}")), text),
        "[REDACTED] and 4111 1111 1111 1111"
    );
    assert_eq!(
        mask(&policy("defaults = false\n[[rule]]\ndetect = 'card'"), text),
        "ACME-12 and [REDACTED]"
    );
}

#[test]
fn a_list_of_literals_is_read_however_it_was_saved() {
    let text = "\u{feff}alpha \r\n\r\n  béta\rgamma";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let policy =
            Policy::parse("[[rule]]\nliterals_file = 'list.txt'", |_| Ok(bytes.to_vec())).unwrap();
        assert_eq!(mask(&policy, "alpha, béta, gamma"), "[REDACTED], [REDACTED], [REDACTED]");
    }
}

#[test]
fn what_would_silently_not_apply_earns_a_warning() {
    let trial = "[[rule]]\ndetect = 'card'\naction = 'abort'\nmode = 'monitor'\n";
    let kept = format!("{trial}[[rule]]\ndetect = 'card'");
    let topic = "[[verdict.topic]]\nname = 'a'\nexamples = 'b'";
    let scope = "[[scope]]\nport = 1\n";
    for (source, warning) in [
        (trial, Some("the default that masks card;")),
        (&format!("{scope}{}", trial.replace("rule", "scope.rule")), Some("masks card;")),
        (&kept, None),
        (&format!("{trial}on = 'request'"), None),
        (&format!("disable = 'card'\n{trial}"), None),
        (&format!("defaults = false\n{trial}"), None),
        (&trial.replace("card", "email"), None),
        (r#"rule = [{ regex = "\bA-[0-9]+" }]"#, Some("rule-1 has a backspace")),
        (r"rule = [{ regex = '\bA-[0-9]+' }]", None),
        ("release.window = 9", Some("window does nothing")),
        (&format!("release.window = 9\n{scope}release.contract = 'window'"), None),
        (&format!("[verdict]\nsocket = 'v'\non = []\n{topic}"), Some("topics never apply")),
        (&format!("[verdict]\nsocket = 'v'\n{topic}"), None),
    ] {
        let warnings = String::from_iter(policy(source).warnings());
        let is_right = warning.map_or(warnings.is_empty(), |expected| warnings.contains(expected));
        assert!(is_right, "{source}: {warnings}");
    }
    assert_eq!(mask(&policy(&kept), "4111 1111 1111 1111"), "[REDACTED]");
}
