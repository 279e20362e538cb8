//! Reads expressions.

use super::Scope;
use super::lexer::{Line, Token, Tokens};
use crate::flows::operators::{self, FUNCTIONS};
use crate::flows::pattern::Matcher;
use crate::flows::program::Expression;
use crate::flows::value::Value;

type Parsed = Result<Expression, String>;

impl Scope<'_> {
    pub(super) fn expression(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        self.nested(|scope| scope.chain(tokens, 0))
    }

    /// Reads an argument without brackets, after which `and` and `or` belong to the statement.
    pub(super) fn operand(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        self.chain(tokens, SUMS)
    }

    /// Reads items that are separated by commas, up to `close`.
    pub(super) fn list<T>(
        &mut self,
        tokens: &mut Tokens<'_>,
        close: &str,
        mut item: impl FnMut(&mut Self, &mut Tokens<'_>) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = Vec::new();
        while !tokens.eat(close) {
            items.push(item(self, tokens)?);
            if !tokens.is(close) && !tokens.eat(",") {
                return Err(tokens.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn chain(&mut self, tokens: &mut Tokens<'_>, rank: usize) -> Parsed {
        let Some(operators) = PRECEDENCE.get(rank) else { return self.signed(tokens) };
        if rank == COMPARISONS && tokens.eat("not") {
            return Ok(Expression::Not(self.nested(|scope| scope.chain(tokens, rank))?.into()));
        }
        let first = self.chain(tokens, rank + 1)?;
        let mut rest = Vec::new();
        while let Some(operator) = operators.iter().find(|operator| tokens.eat(operator)) {
            rest.push((*operator, self.chain(tokens, rank + 1)?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Chain(first.into(), rest) })
    }

    fn signed(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        let (left, operator) = match ["-", "+"].into_iter().find(|sign| tokens.eat(sign)) {
            Some(sign) => (Expression::Constant(Value::Integer(0)), sign),
            None => {
                let atom = self.atom(tokens)?;
                let base = self.parts_of(atom, tokens)?;
                if !tokens.eat("**") {
                    return Ok(base);
                }
                (base, "**")
            }
        };
        let right = self.nested(|scope| scope.signed(tokens))?;
        Ok(Expression::Chain(left.into(), vec![(operator, right)]))
    }

    /// Reads the attributes, items and slices that follow an expression.
    fn parts_of(&mut self, whole: Expression, tokens: &mut Tokens<'_>) -> Parsed {
        let none = || Ok(Expression::Constant(Value::None));
        let part = if tokens.eat(".") {
            let name = tokens.word()?;
            if tokens.is("(") && tokens.is_joined() {
                return Err(format!(
                    "Python's methods, such as .{name}(), are not available; use `in`, `[…]`, lower() or search()"
                ));
            }
            Expression::Attribute(whole.into(), name.into())
        } else if tokens.is_joined() && tokens.eat("[") {
            let from = if tokens.is(":") { none() } else { self.expression(tokens) }?;
            let part = if !tokens.eat(":") {
                Expression::Index([whole, from].into())
            } else if tokens.is("]") {
                Expression::Slice([whole, from, none()?].into())
            } else {
                Expression::Slice([whole, from, self.expression(tokens)?].into())
            };
            tokens.expect("]")?;
            part
        } else {
            return Ok(whole);
        };
        self.nested(|scope| scope.parts_of(part, tokens))
    }

    fn atom(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        let before = *tokens;
        tokens.skip();
        Ok(match before.peek() {
            Some(Token::Variable(name)) => self.read(name),
            Some(Token::Text(raw)) => self.text(raw)?,
            Some(Token::Number(digits)) => {
                let integer = digits.parse().map(Value::Integer);
                let number = integer.or_else(|_| digits.parse().map(Value::Float));
                Expression::Constant(number.map_err(|_| format!("{digits} is no number"))?)
            }
            Some(Token::Word(word)) => match word.as_str() {
                "None" => Expression::Constant(Value::None),
                "True" | "False" => Expression::Constant(Value::Bool(word == "True")),
                _ if tokens.eat("(") => self.function(word, tokens)?,
                _ => return Err(before.expected("a value, such as a string, a $variable or True")),
            },
            Some(Token::Symbol("(")) => {
                let inner = self.expression(tokens)?;
                tokens.expect(")")?;
                inner
            }
            Some(Token::Symbol("[")) => {
                let items = self.list(tokens, "]", Self::expression)?;
                match constants(&items) {
                    Some(values) => Expression::Constant(Value::List(values.into())),
                    None => Expression::List(items),
                }
            }
            Some(Token::Symbol("{")) => self.braces(tokens)?,
            _ => return Err(before.expected("a value")),
        })
    }

    fn braces(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        let mut values = Vec::new();
        let keys = self.list(tokens, "}", |scope, tokens| {
            let key = scope.expression(tokens)?;
            if tokens.eat(":") {
                values.push(scope.expression(tokens)?);
            }
            Ok(key)
        })?;
        match values.len() {
            all if all == keys.len() => {
                Ok(Expression::Dictionary(keys.into_iter().zip(values).collect()))
            }
            0 => Ok(Expression::Set(keys)),
            _ => Err("in a dictionary, every key needs a value".into()),
        }
    }

    /// A pattern that is written out is compiled here, once.
    pub(super) fn function(&mut self, name: &str, tokens: &mut Tokens<'_>) -> Parsed {
        let Some(&(name, count)) = FUNCTIONS.iter().find(|(function, _)| *function == name) else {
            let known: Vec<_> = FUNCTIONS.iter().map(|(name, _)| *name).collect();
            return Err(match name {
                "rand" | "randint" => {
                    format!("{name}() is not available, since every host must give the same answer")
                }
                _ => format!("there is no function {name}(); there are {}", known.join(", ")),
            });
        };
        let mut arguments = self.list(tokens, ")", Self::expression)?;
        if arguments.len() != count {
            return Err(format!("{name}() takes {count} arguments"));
        }
        self.compiler.program.reads_session |= name == "has_role";
        let maker = match name {
            "regex" | "search" | "find_all" => "regex",
            "phrases" => "phrases",
            _ => return Ok(Expression::Function(name, arguments)),
        };
        match &mut arguments[0] {
            Expression::Constant(Value::Phrases(_)) => {}
            Expression::Constant(pattern) => {
                *pattern = compiled(maker, pattern)?;
            }
            _ => return Ok(Expression::Function(name, arguments)),
        }
        Ok(if name == maker { arguments.remove(0) } else { Expression::Function(name, arguments) })
    }

    /// Values are put in after the escapes have been read, so a client's text is never evaluated.
    fn text(&mut self, mut raw: &str) -> Parsed {
        let mut parts = Vec::new();
        let mut plain = String::new();
        while let Some(character) = raw.chars().next() {
            raw = &raw[character.len_utf8()..];
            let inner =
                || raw.find(['{', '}']).filter(|&end| end > 0 && raw[end..].starts_with('}'));
            match character {
                '\\' => plain.push(escape(&mut raw)),
                '{' | '}' if raw.starts_with(character) => {
                    raw = &raw[1..];
                    plain.push(character);
                }
                '{' if let Some(end) = inner() => {
                    parts.push(Expression::Constant(std::mem::take(&mut plain).as_str().into()));
                    parts.push(self.inserted(&raw[..end]).map_err(|error| {
                        format!("in a string, {{…}} inserts a value, and {{{{…}}}} gives braces: {error}")
                    })?);
                    raw = &raw[end + 1..];
                }
                other => plain.push(other),
            }
        }
        let last = Expression::Constant(plain.as_str().into());
        Ok(if parts.is_empty() { last } else { Expression::Joined([parts, vec![last]].concat()) })
    }

    fn inserted(&mut self, source: &str) -> Parsed {
        let line = Line::of(source)?;
        let mut tokens = line.tokens();
        let value = self.expression(&mut tokens)?;
        tokens.end()?;
        match value {
            // `\d{3}` would silently become `\d3`.
            Expression::Constant(Value::Integer(_)) => Err("this is only a number".into()),
            value => Ok(value),
        }
    }
}

/// Compiles a pattern with `maker`, which is `regex` or `phrases`.
pub(super) fn compiled(maker: &str, source: &Value) -> Result<Value, String> {
    operators::call(maker, std::slice::from_ref(source), &mut Matcher::default())
}

fn constants(items: &[Expression]) -> Option<Vec<Value>> {
    let constant = |item: &Expression| match item {
        Expression::Constant(value) => Some(value.clone()),
        _ => None,
    };
    items.iter().map(constant).collect()
}

/// Reads what a backslash and the start of `raw` stand for. As in Python, an unknown escape stays.
fn escape(raw: &mut &str) -> char {
    let hex = |digits: usize| {
        let code = u32::from_str_radix(raw.get(1..=digits)?, 16).ok()?;
        Some((char::from_u32(code)?, digits + 1))
    };
    let known = match raw.chars().next() {
        Some(same @ ('\\' | '\'' | '"')) => Some((same, 1)),
        Some('x') => hex(2),
        Some('u') => hex(4),
        Some('U') => hex(8),
        letter => letter
            .and_then(|letter| "abfnrtv".find(letter))
            .map(|at| (char::from(b"\x07\x08\x0c\n\r\t\x0b"[at]), 1)),
    };
    let (character, length) = known.unwrap_or(('\\', 0));
    *raw = &raw[length..];
    character
}

/// The operators are listed from the loosest binding to the tightest.
const PRECEDENCE: [&[&str]; 5] = [
    &["or"],
    &["and"],
    &["==", "!=", "<=", ">=", "<", ">", "in", "not in", "is not", "is"],
    &["+", "-"],
    &["*", "//", "/", "%"],
];
const COMPARISONS: usize = 2;
const SUMS: usize = 3;
