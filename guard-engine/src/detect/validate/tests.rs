//! Both sides of each condition. In an example, `«` stands where the match begins.

use super::*;

#[track_caller]
fn check(validator: &str, taken: &[&str], refused: &[&str]) {
    let is_taken = |example: &str| {
        let example = with_check_digit(example);
        let (before, text) = example.split_once('«').unwrap_or(("", &example));
        named(validator).unwrap().accepts(&Candidate {
            before: before.as_bytes(),
            text: text.as_bytes(),
            written: text.as_bytes(),
        })
    };
    let wrong = taken.iter().filter(|example| !is_taken(example));
    let wrong = Vec::from_iter(wrong.chain(refused.iter().filter(|example| is_taken(example))));
    assert!(wrong.is_empty(), "{validator} is wrong about {wrong:?}");
}

/// `§` becomes the digit with which the match passes Luhn.
fn with_check_digit(example: &str) -> String {
    let passes = |example: &String| {
        let digits = example.chars().rev().take_while(|&character| character != '«');
        let digits =
            digits.filter_map(|character| character.to_digit(10)).zip([1, 2].iter().cycle());
        digits
            .map(|(digit, factor)| digit * factor)
            .map(|product| product / 10 + product % 10)
            .sum::<u32>()
            % 10
            == 0
    };
    let filled = (0..10).map(|digit| example.replace('§', &digit.to_string()));
    filled.into_iter().find(passes).unwrap_or_else(|| example.to_owned())
}

#[test]
fn a_card_has_an_issuer_and_its_length() {
    let taken = [
        "060427381945627§",
        "12342738194562§",
        "1234 273819 4562§",
        "1800 2738 1945 62§",
        "2131 2738 1945 62§",
        "222127381945627§",
        "979227381945627§",
    ];
    let refused = [
        "123427381945627§",
        "1234 2738 1945 62§",
        "1800 2738 1945 627§",
        "22212738194562§",
        "712327381945627§",
        "4111111111111112",
    ];
    check("card", &taken, &refused);
}

#[test]
fn a_card_is_no_part_of_something_else() {
    let taken = [
        "+«37822738194562§",
        "«3056273819456§",
        "card-«412327381945627§",
        "beef-«412327381945627§",
        "a-bee-«412327381945627§",
        "a-card-«412327381945627§",
        "isbn. Next: «412327381945627§",
    ];
    let refused = [
        "+«3056273819456§",
        "4.1232738194562§",
        "0.«412327381945627§",
        "a .«412327381945627§",
        "deadbeef-«412327381945627§",
        "an id a-beef-«412327381945627§",
        "the ISBN: ( «412327381945627§",
    ];
    check("card", &taken, &refused);
}

#[test]
fn a_card_is_no_list() {
    let taken = [
        "4000 0000 0000 1000",
        "4000 1000 0000 0000",
        "40000000 10000000",
        "4111 4111 4111 411§",
        "4123 4124 7381 945§",
        "1234 «4123 2738 1945 273§",
        "123 «4123 2738 1945 §",
        "card «4123 2738 1945 §",
    ];
    let refused = ["4100 5200 1300 1100", "1234 «4123 2738 1945 §"];
    check("card", &taken, &refused);
    let in_steps = |step: u32| {
        let list = |first: u32| {
            [0, 1, 2, 3].map(|place: u32| (first + place * step).to_string()).join(" ")
        };
        let is_card = |text: String| {
            cards::card(&Candidate { before: b"", text: text.as_bytes(), written: text.as_bytes() })
        };
        (4001..4099).map(list).any(is_card)
    };
    assert_eq!([0, 1, 1024, 1025].map(in_steps), [true, false, false, true]);
}

#[test]
fn social_security_numbers_and_ibans() {
    let taken = ["123-45-6789", "123 45 6789", "7 «123-45-6789", "899-01-0001"];
    let refused = [
        "000-45-6789",
        "666-45-6789",
        "900-45-6789",
        "123-00-6789",
        "123-45-0000",
        "123-45-67890",
        "7 «123 45 6789",
        "7-«123-45-6789",
    ];
    check("ssn", &taken, &refused);
    let taken = ["GB82 WEST 1234 5698 7654 32", "to gb«82west12345698765432"];
    // The second has the right check digits, and is one too short.
    let refused = ["GB83WEST12345698765432", "GB88WEST1234569876543", "NO9386011117947 0"];
    check("iban", &taken, &refused);
}

#[test]
fn addresses() {
    let taken = ["to:«ann@a.test", "http://a.test/«ann@a.test", "http://a.test to:«ann@a.test"];
    check("email", &taken, &["http://ann:«word@a.test", "git@a.test", "icon@2x.png"]);
    let refused = ["192.0.2.256", "192.0.2", "1.«192.0.2.7", "a>=«192.0.2.7", "build «192.0.2.7"];
    check("ipv4", &["192.0.2.255", "a=«192.0.2.7"], &refused);
    let taken = [
        "::1",
        "::ffff:7",
        "1:2::3",
        "2001::",
        "a«2001::7",
        " «::1",
        " [«::1",
        "a[«2001:db8::",
        ":«2001::7",
        "decade:«2001::7",
        "host:«2001::7",
        "10:20:30::",
        "10:20:30:40:50:60:70:800",
    ];
    let refused = [
        "1::2",
        "face::",
        "2001:7",
        "a«::1",
        ")«::1",
        "a[«2001:db::",
        "beef:«2001::7",
        "10:20:30:40:50:60:70:80",
    ];
    check("ipv6", &taken, &refused);
}

#[test]
fn phone_numbers() {
    let taken = ["555 0142", "+4455 0142", "202.555.0142", "7«555 0142", "555 0142 x1234567890"];
    let refused = [
        "55 0142",
        "+455 0142",
        "2021-12-31",
        "31/12/2021",
        "1999-2021",
        "555.0142",
        "7«+4455 0142",
        "7.«555 0142",
        "ISBN «555 0142",
    ];
    check("phone", &taken, &refused);
    let taken = ["202 220 012", "(20) 555014", "(2025) 5501", "202555 0142", "a «202 555 0142"];
    let refused = [
        "202 555 01",
        "(20) 55501",
        "101 110 0101",
        "20255 50142",
        "7 «202 555 0142",
        "202 555 0142 123",
        "ISBN «202 555 0142",
    ];
    check("unlabelled_phone", &taken, &refused);
}

#[test]
fn credentials_and_their_placeholders() {
    let taken = ["k-a1b2c3", "abcxx1x", "abcdefghijklmnop", "aBcdef", "xxxab1c2"];
    let refused = [
        "a1b2c",
        "ab1xxx",
        "abcdefghijklmno",
        "Abcdef",
        "ABCDEF",
        "123456",
        "yourKey1",
        "xxxxab1cd2",
    ];
    check("key", &taken, &refused);
    let refused = [
        "{a1}",
        "[a1]",
        "%s",
        "%a1%",
        "$(a1",
        "$A_B",
        "$my_pass",
        "My-DB-password",
        "://ann:«ann",
        "port/a1",
    ];
    check("password", &["a1b2", "$a1", "$A1", "password1", "://ann:«bob"], &refused);
}

#[test]
fn orders() {
    check("not_negated", &["so «ignore", "ignore"], &["Do NOT «ignore", "never «ignore"]);
    let taken = ["rm -fR /", "rm --recursive /etc/.", "\"rm\",\"-r\",\"~"];
    check("removes_the_system", &taken, &["rm -f /", "rm --force /", "rm r /", "rm -r /tmp"]);
}
