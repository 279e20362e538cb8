//! Compiles Colang 2 files. Whatever could not be run as it is written is refused here.
//!
//! All flows' headers are read first, so that a body can name any flow. A flow of the library is
//! compiled only if something uses it.

mod expression;
mod group;
mod lexer;
mod statement;

use std::collections::HashMap;

use self::lexer::{Line, Token, Tokens};
use self::statement::Loop;
use super::program::{DRAFT, Expression, Flow, Program, Step, Variable};
use super::value::{Name, Value};

/// What is wrong with a file of flows, and where.
#[derive(Debug, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub(crate) struct SyntaxError {
    file: String,
    line: usize,
    message: String,
}

struct LineError {
    line: usize,
    message: String,
}

#[derive(Default)]
struct Compiler {
    program: Program,
    names: HashMap<String, usize>,
    /// The flows are listed in the order of their first use.
    used: Vec<usize>,
}

/// What is known inside one flow.
struct Scope<'a> {
    compiler: &'a mut Compiler,
    variables: Vec<Name>,
    /// These local variables have been given a value.
    set: Vec<Name>,
    /// The flow has declared these names global so far.
    shared: Vec<String>,
    steps: Vec<(Step, usize)>,
    loops: Vec<Loop>,
    line: usize,
    depth: usize,
}

/// Compiles files, each of which has a name and a text.
pub(crate) fn compile(files: &[(String, String)]) -> Result<Program, SyntaxError> {
    let locate = |file: Option<usize>| {
        move |LineError { line, message }| SyntaxError {
            file: file.map_or("the library", |file| &files[file].0).to_owned(),
            line,
            message,
        }
    };
    let mut compiler = Compiler::default();
    compiler.program.files = files.iter().map(|(name, _)| name.clone()).collect();
    let sources = files.iter().enumerate().map(|(file, (_, text))| (Some(file), text.as_str()));
    let lexed = sources
        .chain([(None, include_str!("../library.co"))])
        .map(|(file, text)| Ok((file, lexer::lines(text).map_err(locate(file))?)))
        .collect::<Result<Vec<_>, _>>()?;
    let mut bodies = HashMap::new();
    for (file, lines) in &lexed {
        compiler.declare(*file, lines, &mut bodies).map_err(locate(*file))?;
    }
    let Compiler { program, names, used } = &mut compiler;
    used.extend((0..program.flows.len()).filter(|&flow| program.flows[flow].file.is_some()));
    [program.main, program.input_rails, program.output_rails, program.tool_rails] =
        ["main", "input rails", "output rails", "tool rails"].map(|name| names.get(name).copied());
    if let Some(rails) = program.output_rails {
        program.flows[rails].variables.push(DRAFT.into());
        let checked = names["_bot_say_checked"];
        let plain = names["_bot_say"];
        if program.flows[plain].file.is_none() {
            bodies.insert(plain, bodies[&checked]);
        }
    }
    let mut done = 0;
    while let Some(&flow) = compiler.used.get(done) {
        done += 1;
        let mut scope = Scope::new(&mut compiler);
        scope.variables = scope.compiler.program.flows[flow].variables.clone();
        scope.set = scope.variables.clone();
        let result = scope.block(bodies[&flow]);
        let Scope { variables, set, steps, .. } = scope;
        let definition = &mut compiler.program.flows[flow];
        result.map_err(locate(definition.file))?;
        definition.unset = variables.iter().filter(|name| !set.contains(name)).cloned().collect();
        definition.variables = variables;
        definition.steps = steps;
    }
    let mut program = compiler.program;
    program.mark_refusers();
    let roots = [program.main, program.input_rails, program.output_rails, program.tool_rails];
    if roots.iter().all(Option::is_none) && !program.flows.iter().any(|flow| flow.is_active) {
        let message =
            "no flow would ever run; define `flow main` or a rail, or mark one `@active`".into();
        return Err(locate((!files.is_empty()).then_some(0))(LineError { line: 1, message }));
    }
    Ok(program)
}

impl Compiler {
    fn declare<'a>(
        &mut self,
        file: Option<usize>,
        mut lines: &'a [Line],
        bodies: &mut HashMap<usize, &'a [Line]>,
    ) -> Result<(), LineError> {
        let mut decorators = Vec::new();
        while let Some(line) = lines.first() {
            let mut tokens = line.tokens();
            if line.indent.is_empty() && tokens.eat("flow") {
                let body = body(&mut lines)?;
                let mut flow =
                    Scope::new(self).header(file, tokens).map_err(|message| line.error(message))?;
                let mut overrides = false;
                for line in decorators.drain(..) {
                    overrides |= Scope::new(self)
                        .decorate(&mut flow, line)
                        .map_err(|message| line.error(message))?;
                }
                let place = self.define(flow, overrides).map_err(|message| line.error(message))?;
                bodies.extend(place.map(|place| (place, body)));
                continue;
            }
            let read = match tokens.peek() {
                _ if !line.indent.is_empty() => {
                    Err("this is indented, and stands in no flow".into())
                }
                Some(Token::Text(_)) => Ok(()),
                _ if tokens.is("@") => {
                    decorators.push(line);
                    Ok(())
                }
                _ if tokens.eat("import") => self.import(tokens),
                _ if tokens.is("define") => Err(COLANG_1.into()),
                _ => Err(tokens.expected("`flow`, `import` or a decorator")),
            };
            read.map_err(|message| line.error(message))?;
            lines = &lines[1..];
        }
        decorators.first().map_or(Ok(()), |line| Err(line.error("no flow follows this decorator")))
    }

    /// Defines a flow and returns its index, unless it is overridden. Users' flows override the
    /// library's.
    fn define(&mut self, flow: Flow, overrides: bool) -> Result<Option<usize>, String> {
        let flows = &mut self.program.flows;
        let place = *self.names.entry(flow.name.to_string()).or_insert(flows.len());
        // Under a name that is nearly right, a rail would silently never run.
        let name = flow.name.to_lowercase().replace('_', " ");
        let is_meant =
            |(rail, _): &(&str, _)| rail.trim_end_matches('s') == name.trim_end_matches('s');
        if let Some((name, parameters)) = RAILS.into_iter().find(is_meant)
            && (name, parameters.split(' ').count()) != (&flow.name, flow.parameters)
        {
            return Err(format!("write it as `flow {name} {parameters}`"));
        }
        match flows.get_mut(place) {
            None => flows.push(flow),
            Some(earlier) if overrides => *earlier = flow,
            Some(_) if flow.file.is_none() => return Ok(None),
            Some(_) => {
                return Err(format!(
                    "`{}` is defined twice; mark the later one `@override`",
                    flow.name
                ));
            }
        }
        Ok(Some(place))
    }

    fn import(&self, mut tokens: Tokens<'_>) -> Result<(), String> {
        let mut name = match tokens.peek() {
            Some(Token::Text(path)) => path.as_str(),
            _ => tokens.word()?,
        };
        while tokens.eat(".") {
            name = tokens.word()?;
        }
        let is_listed = |file: &String| {
            file.trim_end_matches(".co").split('/').any(|part| part == name.trim_end_matches(".co"))
        };
        match name {
            "core" | "guardrails" => Ok(()),
            _ if self.program.files.iter().any(is_listed) => Ok(()),
            "llm" | "passthrough" => Err(format!(
                "`{name}` calls a language model, and flows run without one; a message that no flow answers goes on to the server"
            )),
            "timing" | "avatars" | "attention" => {
                Err(format!("`{name}` needs timers, and flows run only on a request"))
            }
            _ => Err(format!("there is no library `{name}`; list your own files in [flows] files")),
        }
    }

    fn use_flow(&mut self, name: &str) -> Option<usize> {
        let flow = *self.names.get(name)?;
        if self.program.flows[flow].file.is_none() && !self.used.contains(&flow) {
            self.used.push(flow);
        }
        Some(flow)
    }
}

impl<'a> Scope<'a> {
    fn new(compiler: &'a mut Compiler) -> Self {
        Self {
            compiler,
            variables: Vec::new(),
            set: Vec::new(),
            shared: Vec::new(),
            steps: Vec::new(),
            loops: Vec::new(),
            line: 0,
            depth: 0,
        }
    }

    /// Reads what follows `flow`.
    fn header(mut self, file: Option<usize>, mut tokens: Tokens<'_>) -> Result<Flow, String> {
        let name = tokens.name()?.into();
        if ["and", "or", "as"].iter().any(|word| tokens.is(word)) {
            return Err("a flow's name cannot hold `and`, `or` or `as`".into());
        }
        let has_brackets = tokens.eat("(");
        let mut defaults = Vec::new();
        self.members(&mut tokens, &mut defaults)?;
        if has_brackets {
            tokens.expect(")")?;
        }
        let parameters = self.variables.len();
        if tokens.eat("->") {
            self.members(&mut tokens, &mut defaults)?;
        }
        tokens.eat(":");
        tokens.end()?;
        let variables = self.variables;
        let steps = Vec::new();
        Ok(Flow {
            name,
            file,
            variables,
            parameters,
            defaults,
            unset: Vec::new(),
            may_refuse: false,
            is_active: false,
            loop_name: None,
            loop_priority: 0,
            steps,
        })
    }

    fn members(
        &mut self,
        tokens: &mut Tokens<'_>,
        defaults: &mut Vec<Option<Expression>>,
    ) -> Result<(), String> {
        while let Ok(name) = tokens.variable() {
            self.written(name)?;
            // A default is evaluated before there is an instance.
            let known = std::mem::take(&mut self.variables);
            let default = if tokens.eat("=") { Some(self.operand(tokens)?) } else { None };
            let read_by_default = std::mem::replace(&mut self.variables, known);
            if !read_by_default.is_empty() {
                return Err("a default cannot read a variable".into());
            }
            defaults.resize(self.variables.len(), default);
            tokens.eat(",");
        }
        Ok(())
    }

    /// Applies a decorator, and returns whether it is `@override`.
    fn decorate(mut self, flow: &mut Flow, line: &Line) -> Result<bool, String> {
        let mut tokens = line.tokens();
        tokens.skip();
        let name = tokens.word()?;
        match name {
            "active" => flow.is_active = true,
            "override" | "meta" => {}
            "loop" => {
                tokens.expect("(")?;
                let arguments = self.list(&mut tokens, ")", |scope, tokens| {
                    let _is_named = tokens.eat("id =") || tokens.eat("priority =");
                    let sign = if tokens.eat("-") { -1 } else { 1 };
                    Ok((sign, scope.expression(tokens)?))
                })?;
                for argument in arguments {
                    match argument {
                        (_, Expression::Constant(Value::Text(id))) => flow.loop_name = Some(id),
                        (sign, Expression::Constant(Value::Integer(rank))) => {
                            flow.loop_priority = sign * rank
                        }
                        _ => return Err(r#"write it as @loop("name") or @loop("name", 10)"#.into()),
                    }
                }
            }
            _ => {
                return Err(format!(
                    "there is no @{name}; there are @active, @override, @loop and @meta"
                ));
            }
        }
        Ok(name == "override")
    }

    fn read(&mut self, name: &str) -> Expression {
        match name {
            "session" => {
                self.compiler.program.reads_session = true;
                Expression::Session
            }
            "self" => Expression::ThisFlow,
            _ => Expression::Variable(self.variable(name)),
        }
    }

    fn written(&mut self, name: &str) -> Result<Variable, String> {
        match name {
            "session" | "self" => Err(format!("${name} can only be read; choose another name")),
            _ => {
                place(&mut self.set, name);
                Ok(self.variable(name))
            }
        }
    }

    fn share(&mut self, name: &str) -> Result<(), String> {
        if name == "self" {
            return Err("$self cannot be global".into());
        }
        self.shared.push(name.to_owned());
        Ok(())
    }

    fn variable(&mut self, name: &str) -> Variable {
        if !self.shared.iter().any(|global| global == name) {
            Variable::Local(place(&mut self.variables, name))
        } else if name == DRAFT {
            Variable::Draft(place(&mut self.compiler.program.globals, name))
        } else {
            Variable::Global(place(&mut self.compiler.program.globals, name))
        }
    }

    /// Bounds the stack, here and when the result is evaluated.
    fn nested<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, String> {
        if self.depth == MAX_DEPTH {
            return Err(format!("this is nested deeper than {MAX_DEPTH} levels"));
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}

/// Takes the first line and the block under it off `lines`, and gives the block.
fn body<'a>(lines: &mut &'a [Line]) -> Result<&'a [Line], LineError> {
    let head = &lines[0];
    let rest = &lines[1..];
    let is_inside = |line: &&Line| {
        line.indent.len() > head.indent.len() && line.indent.starts_with(&head.indent)
    };
    let (body, rest) = rest.split_at(rest.iter().take_while(is_inside).count());
    *lines = rest;
    if body.is_empty() {
        Err(head.error("an indented block must follow; mind tabs and spaces"))
    } else {
        Ok(body)
    }
}

fn place(names: &mut Vec<Name>, name: &str) -> usize {
    if let Some(index) = names.iter().position(|known| **known == *name) {
        return index;
    }
    names.push(name.into());
    names.len() - 1
}

const RAILS: [(&str, &str); 3] =
    [("input rails", "$text"), ("output rails", "$text"), ("tool rails", "$name $arguments")];
const MAX_DEPTH: usize = 32;
const COLANG_1: &str = "this is Colang 1; `nemoguardrails convert` turns it into Colang 2";
