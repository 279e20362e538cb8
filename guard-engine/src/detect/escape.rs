//! Escapes and colour codes end in a letter or digit, yet a word begins after them, as in `\nsk-`,
//! `%20sk-` and `ESC[32msk-`.

/// Tells whether `text` ends with an escape or a colour code.
#[inline]
pub(super) fn ends(text: &[u8]) -> bool {
    let are_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    match text {
        [.., b'\\', b'n' | b'r' | b't'] => true,
        [rest @ .., b'm' | b'K'] => {
            let is_parameter = |byte: &&u8| byte.is_ascii_digit() || **byte == b';';
            let parameters =
                rest.iter().rev().take(MAX_LENGTH - 2).take_while(is_parameter).count();
            // The escape character has many spellings, and logs often lose it.
            rest[..rest.len() - parameters].ends_with(b"[")
        }
        [.., b'%', b'2', b'5', b'0'..=b'7', last]
        | [.., b'%', b'0'..=b'7', last]
        | [.., b'\\', b'x', b'0'..=b'7', last] => last.is_ascii_hexdigit(),
        [.., b'\\', b'u', a, b, c, d] => are_hex(&[*a, *b, *c, *d]),
        _ => false,
    }
}

#[inline]
pub(super) fn may_begin_with(byte: u8) -> bool {
    matches!(byte, b'\\' | b'%' | b'[')
}

/// Tells whether `text` may end inside an escape or a colour code, or right after one.
pub(super) fn is_near(text: &[u8]) -> bool {
    let is_inner = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b';';
    let first = text.iter().rev().take(MAX_LENGTH).find(|byte| !is_inner(byte));
    first.is_some_and(|&byte| may_begin_with(byte))
}

/// A code for two colours of 24 bits fits.
const MAX_LENGTH: usize = 40;
