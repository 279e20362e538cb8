//! Keys that vendors print in their own documentation, or build into their emulators.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

/// Also accepts the start of an example, since a match is judged while it grows.
pub(super) fn is_published(key: &[u8]) -> bool {
    let is_example = |start: &str, length: usize| {
        start.as_bytes().starts_with(key)
            || (key.starts_with(start.as_bytes()) && key.len() <= length)
    };
    let is_marked = memchr::memmem::find(key, b"EXAMPLE").is_some();
    is_marked
        || EXAMPLES.iter().any(|&(start, length)| is_example(start, length))
        || (key.starts_with(b"eyJ")
            && TOKENS.iter().any(|start| is_example(start, start.len() + 31)))
}

/// Each has its first characters and its whole length. No real key starts the same.
const EXAMPLES: [(&str, usize); 18] = [
    // These are GitHub's.
    ("ghp_16C7e42F292c", 40),
    ("gho_16C7e42F292c", 40),
    ("ghu_16C7e42F292c", 40),
    ("ghs_16C7e42F292c", 40),
    ("ghr_1B4a2e77838347", 80),
    // These are Stripe's, Google's and Telegram's.
    ("sk_test_4eC39HqL", 32),
    ("sk_test_BQokikJO", 32),
    ("sk_test_26PHem9A", 32),
    ("AIzaSyDaGmWKa4Js", 39),
    ("AIzaSyDOCAbC123d", 39),
    ("110201543:AAHdqTcv", 44),
    ("123456:ABC-DEF1234", 41),
    // These are those of Azure's emulators for storage and for Cosmos DB.
    ("Eby8vdM02xNOcqFl", 88),
    ("C2y6yDjf5/R+ob0N", 88),
    // These are from the RFCs on OAuth, on basic authentication and on WebSockets.
    ("2YotnFZFEjr1", 22),
    ("tGzv3JOkF0XG", 22),
    ("QWxhZGRpbjpvcGVu", 28),
    ("dGhlIHNhbXBsZSBu", 24),
];

/// These are the two tokens that jwt.io has shown, up to the twelfth character of the signature.
static TOKENS: LazyLock<[String; 2]> = LazyLock::new(|| {
    [("", "SflKxwRJSMeK"), (r#""admin":true,"#, "KMUFsIDTnFmy")].map(|(claim, signature)| {
        let header = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"HS256","typ":"JWT"}"#);
        let claims = format!(r#"{{"sub":"1234567890","name":"John Doe",{claim}"iat":1516239022}}"#);
        format!("{header}.{}.{signature}", BASE64_URL_SAFE_NO_PAD.encode(claims))
    })
});
