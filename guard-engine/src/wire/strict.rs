//! Tells at each byte whether a text can still become JSON, by RFC 8259 to the letter.

use super::json::JsonError;

#[derive(Default)]
pub(crate) struct JsonPrefix {
    /// This stack holds the closing bracket of each open container.
    closers: Vec<u8>,
    state: State,
    in_key: bool,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum State {
    #[default]
    Value,
    ValueOrClose,
    Key,
    KeyOrClose,
    Colon,
    AfterValue,
    String,
    Escape,
    /// This many hex digits are still to come.
    Unicode(u8),
    /// These letters are still to come.
    Word(&'static [u8]),
    Minus,
    Zero,
    Integer,
    Point,
    Fraction,
    Exponent,
    ExponentSign,
    ExponentDigits,
}

impl JsonPrefix {
    pub(crate) fn push(&mut self, text: &[u8]) -> Result<(), JsonError> {
        for &byte in text {
            self.state = self.after(byte)?;
        }
        Ok(())
    }

    pub(crate) fn is_complete(&self) -> bool {
        use State::*;
        self.closers.is_empty()
            && matches!(self.state, AfterValue | Zero | Integer | Fraction | ExponentDigits)
    }

    fn after(&mut self, byte: u8) -> Result<State, JsonError> {
        use State::*;
        Ok(match (self.state, byte) {
            (String, b'"') if self.in_key => Colon,
            (String, b'"') => AfterValue,
            (String, b'\\') => Escape,
            (String, b' '..) => String,
            (Escape, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') => String,
            (Escape, b'u') => Unicode(4),
            (Unicode(1), _) if byte.is_ascii_hexdigit() => String,
            (Unicode(left), _) if byte.is_ascii_hexdigit() => Unicode(left - 1),
            (Word(&[last]), _) if byte == last => AfterValue,
            (Word([next, rest @ ..]), _) if byte == *next => Word(rest),

            (Value | ValueOrClose, b'-') => Minus,
            (Value | ValueOrClose | Minus, b'0') => Zero,
            (Value | ValueOrClose | Minus | Integer, b'0'..=b'9') => Integer,
            (Zero | Integer, b'.') => Point,
            (Point | Fraction, b'0'..=b'9') => Fraction,
            (Zero | Integer | Fraction, b'e' | b'E') => Exponent,
            (Exponent, b'+' | b'-') => ExponentSign,
            (Exponent | ExponentSign | ExponentDigits, b'0'..=b'9') => ExponentDigits,
            (Zero | Integer | Fraction | ExponentDigits, _) => {
                self.state = AfterValue;
                self.after(byte)?
            }

            (
                Value | ValueOrClose | Key | KeyOrClose | Colon | AfterValue,
                b' ' | b'\t' | b'\r' | b'\n',
            ) => self.state,
            (Value | ValueOrClose | Key | KeyOrClose, b'"') => {
                self.in_key = matches!(self.state, Key | KeyOrClose);
                String
            }
            (Value | ValueOrClose, b't') => Word(b"rue"),
            (Value | ValueOrClose, b'f') => Word(b"alse"),
            (Value | ValueOrClose, b'n') => Word(b"ull"),
            (Value | ValueOrClose, b'{') => self.open(b'}', KeyOrClose)?,
            (Value | ValueOrClose, b'[') => self.open(b']', ValueOrClose)?,
            (Colon, b':') => Value,
            (AfterValue, b',') if self.closers.last() == Some(&b'}') => Key,
            (AfterValue, b',') if self.closers.last() == Some(&b']') => Value,
            (AfterValue | ValueOrClose | KeyOrClose, _) if self.closers.last() == Some(&byte) => {
                self.closers.pop();
                AfterValue
            }
            _ => return Err(JsonError::Malformed),
        })
    }

    fn open(&mut self, closer: u8, then: State) -> Result<State, JsonError> {
        self.closers.push(closer);
        if self.closers.len() > MAX_STRUCTURE_DEPTH { Err(JsonError::TooDeep) } else { Ok(then) }
    }
}

/// Depth is limited because schemas are checked by recursion.
pub(crate) const MAX_STRUCTURE_DEPTH: usize = 128;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_serde_json_on_every_prefix() {
        let pieces: Vec<_> =
            r#"{ } [ ] , : " "a" \ \n \u00e 9 0 - . e+ tru e null x"#.split(' ').collect();
        let mut rng = fastrand::Rng::with_seed(3);
        let mut valid = 0;
        for _ in 0..200_000 {
            let piece =
                |_| rng.choice(&pieces).copied().filter(|_| rng.u8(..20) > 0).unwrap_or("\n");
            let json: String = (0..6).map(piece).collect();
            let mut ours = JsonPrefix::default();
            for end in 1..=json.len() {
                let pushed = ours.push(&json.as_bytes()[end - 1..end]);
                let read = |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text);
                let theirs = read(&json[..end]);
                assert_eq!(pushed.is_ok() && ours.is_complete(), theirs.is_ok(), "{json} to {end}");
                valid += usize::from(theirs.is_ok());
                if pushed.is_err() {
                    assert!(read(&json).is_err(), "{json} was ended at {end}");
                    break;
                }
                let can_go_on = |more| read(&format!("{}{more}", &json[..end])).is_ok();
                assert!(
                    theirs.is_ok()
                        || theirs.is_err_and(|e| e.is_eof())
                        || can_go_on("0")
                        || json[..end].contains(['[', '{']),
                    "{json} to {end}"
                );
            }
        }
        assert!(valid > 5000, "{valid}");
    }
}
