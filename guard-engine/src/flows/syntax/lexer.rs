//! Cuts a file into statements, and those into tokens.

use super::LineError;

/// One statement, which may span several lines of the file.
pub(super) struct Line {
    pub(super) number: usize,
    pub(super) indent: String,
    tokens: Vec<Spaced>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token {
    Word(String),
    Variable(String),
    Number(String),
    /// This holds what stands between the quotes, as it is written.
    Text(String),
    Symbol(&'static str),
}

/// A token, and whether white space comes before it.
type Spaced = (Token, bool);

/// What is left of a statement. A copy serves to look ahead.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a>(&'a [Spaced]);

pub(super) fn lines(source: &str) -> Result<Vec<Line>, LineError> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut rest = source.as_str();
    let mut number = 1;
    let mut lines = Vec::<Line>::new();
    while !rest.is_empty() {
        let start = rest;
        let indent = take(&mut rest, is_space).to_owned();
        let tokens = statement(&mut rest).map_err(|message| LineError { line: number, message })?;
        let mut first = Tokens(&tokens);
        let continues = first.eat("and") || (first.eat("or") && !first.eat("when"));
        match lines.last_mut() {
            _ if tokens.is_empty() => {}
            Some(last) if continues => last.tokens.extend(tokens),
            _ => lines.push(Line { number, indent, tokens }),
        }
        number += start[..start.len() - rest.len()].matches('\n').count();
    }
    Ok(lines)
}

/// Reads tokens up to a line break outside brackets.
fn statement(rest: &mut &str) -> Result<Vec<Spaced>, String> {
    let mut tokens = Vec::new();
    let mut depth = 0_usize;
    loop {
        let is_spaced = !take(rest, |c| is_space(c) || (c == '\n' && depth > 0)).is_empty();
        match rest.chars().next() {
            None if depth > 0 => return Err("a bracket is never closed".into()),
            None => return Ok(tokens),
            Some('\n') => {
                *rest = &rest[1..];
                return Ok(tokens);
            }
            Some('#') => drop(take(rest, |c| c != '\n')),
            Some(first) => {
                let token = token(rest, first)?;
                match token {
                    Token::Symbol("(" | "[" | "{") => depth += 1,
                    Token::Symbol(")" | "]" | "}") => depth = depth.saturating_sub(1),
                    _ => {}
                }
                tokens.push((token, is_spaced));
            }
        }
    }
}

fn token(rest: &mut &str, first: char) -> Result<Token, String> {
    const SYMBOLS: &str = "-> == != <= >= += -= ** // ( ) [ ] { } , : . = < > + - * / % @";
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    match first {
        '"' | '\'' => text(rest).map(Token::Text),
        '$' if rest[1..].starts_with(is_word) => {
            *rest = &rest[1..];
            Ok(Token::Variable(take(rest, is_word).to_owned()))
        }
        _ if rest.starts_with("...") || first == '…' => {
            Err("`...` asks a language model, and flows run without one; write the steps or the value out".into())
        }
        _ if rest.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit()) => {
            let mut last = ' ';
            let goes_on = |c: char| {
                let is_signed = matches!(last, 'e' | 'E');
                last = c;
                is_word(c) || c == '.' || (is_signed && matches!(c, '+' | '-'))
            };
            Ok(Token::Number(take(rest, goes_on).replace('_', "")))
        }
        _ if is_word(first) => Ok(Token::Word(take(rest, is_word).to_owned())),
        '“' | '”' | '‘' | '’' => Err(format!("{first} is a curly quote; use a straight one")),
        _ => {
            let symbol = SYMBOLS.split(' ').find(|symbol| rest.starts_with(symbol));
            let symbol = symbol.ok_or_else(|| format!("{first:?} has no meaning here"))?;
            *rest = &rest[symbol.len()..];
            Ok(Token::Symbol(symbol))
        }
    }
}

fn text(rest: &mut &str) -> Result<String, String> {
    let is_long = rest.starts_with("\"\"\"") || rest.starts_with("'''");
    let (quote, inside) = rest.split_at(if is_long { 3 } else { 1 });
    let mut characters = inside.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '\n' if !is_long => break,
            _ if inside[at..].starts_with(quote) => {
                *rest = &inside[at + quote.len()..];
                return Ok(inside[..at].to_owned());
            }
            _ => {}
        }
    }
    Err("a string is never closed".into())
}

fn take<'a>(rest: &mut &'a str, mut goes_on: impl FnMut(char) -> bool) -> &'a str {
    let (taken, left) = rest.split_at(rest.find(|c| !goes_on(c)).unwrap_or(rest.len()));
    *rest = left;
    taken
}

fn is_space(character: char) -> bool {
    character != '\n' && (character.is_whitespace() || character == '\u{feff}')
}

impl Line {
    /// Reads the tokens of an expression inside a string.
    pub(super) fn of(mut text: &str) -> Result<Self, String> {
        Ok(Self { number: 0, indent: String::new(), tokens: statement(&mut text)? })
    }

    pub(super) fn tokens(&self) -> Tokens<'_> {
        Tokens(&self.tokens)
    }

    pub(super) fn error(&self, message: impl Into<String>) -> LineError {
        LineError { line: self.number, message: message.into() }
    }
}

impl<'a> Tokens<'a> {
    pub(super) fn peek(&self) -> Option<&'a Token> {
        self.0.first().map(|(token, _)| token)
    }

    pub(super) fn skip(&mut self) {
        self.0 = self.0.get(1..).unwrap_or_default();
    }

    /// Tells whether the next token touches the one before it.
    pub(super) fn is_joined(&self) -> bool {
        self.0.first().is_some_and(|(_, is_spaced)| !is_spaced)
    }

    /// Tells whether this word or symbol is next.
    pub(super) fn is(&self, text: &str) -> bool {
        match self.peek() {
            Some(Token::Word(word)) => word == text,
            Some(Token::Symbol(symbol)) => *symbol == text,
            _ => false,
        }
    }

    /// Takes these words and symbols, if all of them are next.
    pub(super) fn eat(&mut self, texts: &str) -> bool {
        let mut ahead = *self;
        for text in texts.split(' ') {
            if !ahead.is(text) {
                return false;
            }
            ahead.skip();
        }
        *self = ahead;
        true
    }

    pub(super) fn expect(&mut self, text: &str) -> Result<(), String> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    pub(super) fn word(&mut self) -> Result<&'a str, String> {
        let Some(Token::Word(word)) = self.peek() else { return Err(self.expected("a name")) };
        self.skip();
        Ok(word)
    }

    pub(super) fn variable(&mut self) -> Result<&'a str, String> {
        let Some(Token::Variable(name)) = self.peek() else {
            return Err(self.expected("a $variable"));
        };
        self.skip();
        Ok(name)
    }

    /// Reads a flow's name, which may be several words.
    pub(super) fn name(&mut self) -> Result<String, String> {
        let mut name = self.word()?.to_owned();
        while !["and", "or", "as", "True", "False", "None"].iter().any(|word| self.is(word))
            && let Ok(word) = self.word()
        {
            name.extend([" ", word]);
        }
        Ok(name)
    }

    pub(super) fn end(&self) -> Result<(), String> {
        self.peek().map_or(Ok(()), |_| Err(self.expected("the end of the statement")))
    }

    pub(super) fn expected(&self, what: &str) -> String {
        let found = match self.peek() {
            None => "the end of the line".to_owned(),
            Some(Token::Text(_)) => "a string".to_owned(),
            Some(Token::Variable(name)) => format!("`${name}`"),
            Some(Token::Word(text) | Token::Number(text)) => format!("`{text}`"),
            Some(Token::Symbol(symbol)) => format!("`{symbol}`"),
        };
        format!("expected {what}, and found {found}")
    }
}
