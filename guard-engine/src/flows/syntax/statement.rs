//! Turns a flow's statements into steps.

use super::lexer::{Line, Token, Tokens};
use super::{LineError, Scope};
use crate::flows::operators::FUNCTIONS;
use crate::flows::program::{Alternative, Expression, Step, Variable, Wait};

/// A `while` whose end is not known yet.
pub(super) struct Loop {
    start: usize,
    breaks: Vec<usize>,
}

impl Scope<'_> {
    pub(super) fn block(&mut self, mut lines: &[Line]) -> Result<(), LineError> {
        let indent = lines.first().map(|line| &line.indent);
        while let Some(line) = lines.first() {
            if Some(&line.indent) != indent {
                return Err(
                    line.error("its indentation fits no line above it; mind tabs and spaces")
                );
            }
            let tokens = line.tokens();
            if tokens.is("if") {
                self.choice(&mut lines)?;
            } else if tokens.is("when") {
                self.race(&mut lines)?;
            } else if tokens.is("while") {
                self.repetition(&mut lines)?;
            } else {
                self.line = line.number;
                self.simple(tokens).map_err(|message| line.error(message))?;
                lines = &lines[1..];
            }
        }
        Ok(())
    }

    /// If the next line has this indentation and begins with one of `keywords`, reads the rest of
    /// it with `header`, and then the block under it.
    fn clause(
        &mut self,
        lines: &mut &[Line],
        (indent, keywords): (&str, &[&str]),
        header: impl FnOnce(&mut Self, &mut Tokens<'_>) -> Result<(), String>,
    ) -> Result<bool, LineError> {
        let Some(line) = lines.first().filter(|line| line.indent == indent) else {
            return Ok(false);
        };
        let mut tokens = line.tokens();
        if !keywords.iter().any(|keyword| tokens.eat(keyword)) {
            return Ok(false);
        }
        self.line = line.number;
        let body = super::body(lines)?;
        let read = header(self, &mut tokens).and_then(|()| {
            tokens.eat(":");
            tokens.end()
        });
        read.map_err(|message| line.error(message))?;
        if indent.len() > 8 * super::MAX_DEPTH {
            return Err(line.error("this is nested too deeply"));
        }
        self.block(body)?;
        Ok(true)
    }

    fn choice(&mut self, lines: &mut &[Line]) -> Result<(), LineError> {
        let indent = &*lines[0].indent;
        let mut keywords = &["if"][..];
        let mut ends = Vec::new();
        loop {
            let test = self.steps.len();
            if !self.clause(lines, (indent, keywords), Self::test)? {
                break;
            }
            ends.push(self.emit(Step::Jump(0)));
            self.patch_jump(test);
            keywords = &["elif", "else if"];
        }
        self.clause(lines, (indent, &["else"]), |_, _| Ok(()))?;
        for jump in ends {
            self.patch_jump(jump);
        }
        Ok(())
    }

    fn repetition(&mut self, lines: &mut &[Line]) -> Result<(), LineError> {
        let indent = &*lines[0].indent;
        let start = self.steps.len();
        self.loops.push(Loop { start, breaks: vec![start] });
        self.clause(lines, (indent, &["while"]), Self::test)?;
        self.emit(Step::Jump(start));
        for jump in self.loops.pop().into_iter().flat_map(|ended| ended.breaks) {
            self.patch_jump(jump);
        }
        Ok(())
    }

    fn race(&mut self, lines: &mut &[Line]) -> Result<(), LineError> {
        let indent = &*lines[0].indent;
        let mut keywords = &["when"][..];
        self.line = lines[0].number;
        let place = self.emit(Step::Abort);
        let mut alternatives = Vec::new();
        let mut ends = Vec::new();
        while self.clause(lines, (indent, keywords), |scope, tokens| {
            let then = scope.steps.len();
            let group = scope.group("when", tokens)?;
            alternatives.extend(group.into_iter().map(|parts| Alternative { parts, then }));
            Ok(())
        })? {
            ends.push(self.emit(Step::Jump(0)));
            keywords = &["or when", "orwhen"];
        }
        let otherwise = self.steps.len();
        let otherwise =
            self.clause(lines, (indent, &["else"]), |_, _| Ok(()))?.then_some(otherwise);
        for jump in ends {
            self.patch_jump(jump);
        }
        self.steps[place].0 = Step::Wait(Wait {
            alternatives,
            otherwise,
            is_group: true,
            is_scope: true,
            result: None,
        });
        Ok(())
    }

    fn test(&mut self, tokens: &mut Tokens<'_>) -> Result<(), String> {
        let condition = self.expression(tokens)?;
        self.emit(Step::JumpUnless(condition, 0));
        Ok(())
    }

    fn simple(&mut self, mut tokens: Tokens<'_>) -> Result<(), String> {
        let all = tokens;
        let first = tokens.peek();
        tokens.skip();
        let keyword = if let Some(Token::Word(word)) = first { word.as_str() } else { "" };
        let step = match (first, keyword) {
            (Some(Token::Text(_)), _) | (_, "pass") => None,
            (Some(Token::Variable(name)), _) => self.assignment(name, &mut tokens).map(Some)?,
            (_, "return") if tokens.peek().is_none() => Some(Step::Return(None)),
            (_, "return") => Some(Step::Return(Some(self.expression(&mut tokens)?))),
            (_, "abort") => Some(Step::Abort),
            (_, "priority") => Some(Step::Priority(self.expression(&mut tokens)?)),
            (_, "log" | "print") => {
                self.expression(&mut tokens)?;
                None
            }
            (_, "global") => {
                self.share(tokens.variable()?)?;
                None
            }
            (_, "break" | "continue") => {
                let innermost = self
                    .loops
                    .last_mut()
                    .ok_or(format!("`{keyword}` stands outside any `while`"))?;
                if keyword == "break" {
                    innermost.breaks.push(self.steps.len());
                }
                Some(Step::Jump(innermost.start))
            }
            (_, "else" | "elif" | "or" | "orwhen") => {
                return Err("this belongs to no `if` or `when`; mind the indentation".into());
            }
            (_, "for") if matches!(tokens.peek(), Some(Token::Variable(_))) => {
                return Err("there is no `for`; use `while`".into());
            }
            (_, "flow" | "import") => {
                return Err(format!("`{keyword}` belongs at the start of a line"));
            }
            (_, "execute") => return Err(super::COLANG_1.into()),
            (_, "stop") => {
                return Err("there is no `stop`; use `abort`, or `send $reference.Stop()`".into());
            }
            (Some(Token::Word(_)), label) if tokens.eat(":") => {
                if matches!(label, "refuse" | "escalate") {
                    return Err(format!("`{label}:` is a label, and does nothing; drop the colon"));
                }
                (label == "start_new_flow_instance").then_some(Step::Renew)
            }
            _ => {
                tokens = all;
                Some(self.wait(&mut tokens, None)?)
            }
        };
        self.steps.extend(step.map(|step| (step, self.line)));
        tokens.end()
    }

    fn assignment(&mut self, name: &str, tokens: &mut Tokens<'_>) -> Result<Step, String> {
        let variable = self.written(name)?;
        if let Some(operator) = ["+=", "-="].into_iter().find(|operator| tokens.eat(operator)) {
            let change = vec![(&operator[..1], self.expression(tokens)?)];
            return Ok(Step::Set(variable, Expression::Chain(self.read(name).into(), change)));
        }
        tokens.expect("=")?;
        let mut ahead = *tokens;
        let is_value = ahead.word().map_or(true, |word| {
            let is_known = FUNCTIONS.iter().any(|(function, _)| *function == word);
            let is_flow = word.ends_with("Action") || self.compiler.names.contains_key(word);
            matches!(word, "not" | "None" | "True" | "False")
                || (ahead.is("(") && (is_known || (!is_flow && !VERBS.contains(&word))))
        });
        if is_value {
            Ok(Step::Set(variable, self.expression(tokens)?))
        } else {
            self.wait(tokens, Some(variable))
        }
    }

    fn wait(&mut self, tokens: &mut Tokens<'_>, result: Option<Variable>) -> Result<Step, String> {
        let verb = VERBS.into_iter().find(|verb| tokens.eat(verb)).unwrap_or("await");
        let group = self.group(verb, tokens)?;
        let is_one = group.len() == 1 && group[0].len() == 1;
        let waits = matches!(verb, "await" | "match");
        if result.is_some() && !(is_one && waits) {
            return Err(
                "only `await` or `match` of one thing gives a value; use `as $reference`".into()
            );
        }
        let then = self.steps.len() + 1;
        Ok(Step::Wait(Wait {
            is_group: group.len() > 1 || (waits && !is_one),
            is_scope: group.len() > 1 && waits,
            alternatives: group.into_iter().map(|parts| Alternative { parts, then }).collect(),
            otherwise: None,
            result,
        }))
    }

    fn emit(&mut self, step: Step) -> usize {
        self.steps.push((step, self.line));
        self.steps.len() - 1
    }

    /// Points a jump at the next step.
    fn patch_jump(&mut self, jump: usize) {
        let here = self.steps.len();
        if let Step::Jump(target) | Step::JumpUnless(_, target) = &mut self.steps[jump].0 {
            *target = here;
        }
    }
}

const VERBS: [&str; 6] = ["match", "await", "start", "send", "activate", "deactivate"];
