//! Gives expressions their values. Whatever is built is paid for in steps.

use std::fmt::Write;

use super::state::Status;
use super::{Machine, Run};
use crate::flows::operators;
use crate::flows::program::{DRAFT, Expression, Variable};
use crate::flows::value::{Id, Value};

impl Machine<'_> {
    pub(super) fn evaluate(&mut self, id: Id, expression: &Expression) -> Run<Value> {
        let built = match expression {
            Expression::Constant(value) => return Ok(value.clone()),
            Expression::Variable(Variable::Local(place)) => {
                return Ok(self.state.instances[&id].variables[*place].clone());
            }
            Expression::Variable(variable) => return Ok(self.slot(id, *variable).clone()),
            Expression::ThisFlow if id == 0 => return Err("a default cannot read $self".into()),
            Expression::ThisFlow => return Ok(Value::Flow(id)),
            Expression::Session => return Ok(self.session().clone()),
            Expression::Not(inner) => return Ok(Value::Bool(!self.evaluate(id, inner)?.is_true())),
            Expression::Chain(first, rest) => return self.chain(id, first, rest),
            Expression::Attribute(whole, name) => {
                let whole = self.evaluate(id, whole)?;
                let missing = || format!("this {} has no .{name}", whole.kind());
                return self.attribute(&whole, name).ok_or_else(missing);
            }
            Expression::Index(parts) => {
                return operators::index(
                    &self.evaluate(id, &parts[0])?,
                    &self.evaluate(id, &parts[1])?,
                );
            }
            Expression::Slice(parts) => {
                let parts = self.all(id, &**parts)?;
                operators::slice(&parts[0], &parts[1], &parts[2])?
            }
            Expression::Joined(parts) => {
                let mut text = String::new();
                for part in self.all(id, parts)? {
                    self.charge(&part, 0)?;
                    write!(text, "{part}").map_err(|error| error.to_string())?;
                }
                return Ok(Value::Text(text.into()));
            }
            Expression::List(items) => Value::List(self.all(id, items)?.into()),
            Expression::Set(items) => {
                let mut distinct = Vec::new();
                for item in self.all(id, items)? {
                    if !distinct.contains(&item) {
                        distinct.push(item);
                    }
                }
                Value::Set(distinct.into())
            }
            Expression::Dictionary(entries) => {
                let entry = |(key, value): &(_, _)| {
                    Ok((self.evaluate(id, key)?, self.evaluate(id, value)?))
                };
                Value::Dictionary(entries.iter().map(entry).collect::<Run<_>>()?)
            }
            Expression::Function(name, arguments) => {
                let arguments = self.all(id, arguments)?;
                self.call(name, &arguments)?
            }
        };
        self.charge(&built, 0)?;
        Ok(built)
    }

    /// Evaluates a value that goes inside an event or a flow, where it could nest without end too.
    pub(super) fn member(&mut self, id: Id, expression: &Expression) -> Run<Value> {
        let value = self.evaluate(id, expression)?;
        if matches!(value, Value::Event(_)) {
            self.charge(&value, 0)?;
        }
        Ok(value)
    }

    pub(super) fn slot(&mut self, id: Id, variable: Variable) -> &mut Value {
        let draft = || {
            let (rails, instance) = self
                .state
                .lineage(id)
                .find(|(_, instance)| Some(instance.flow) == self.program.output_rails)?;
            Some((
                rails,
                self.program.flows[instance.flow]
                    .variables
                    .iter()
                    .position(|name| **name == *DRAFT)?,
            ))
        };
        match variable {
            Variable::Local(place) => &mut self.state.instance(id).variables[place],
            Variable::Draft(_) if let Some((rails, place)) = draft() => {
                &mut self.state.instance(rails).variables[place]
            }
            Variable::Global(place) | Variable::Draft(place) => &mut self.state.globals[place],
        }
    }

    /// A key that a dictionary lacks is `None`, so that a missing claim is no error.
    pub(super) fn attribute(&self, whole: &Value, name: &str) -> Option<Value> {
        match (whole, name) {
            (Value::Dictionary(_), _) => Some(whole.get(&name.into()).cloned().unwrap_or_default()),
            (Value::Event(event), _) if let Some(field) = event.get(name) => Some(field.clone()),
            (Value::Event(event), "name") => Some(Value::Text(event.name.clone())),
            (Value::Event(event), "arguments") => Some(Value::dictionary(&event.fields)),
            (Value::Event(event), "flow" | "action") => Some(event.source.clone()),
            (Value::Action(id), _) => self.state.actions.get(id)?.get(name).cloned(),
            (Value::Flow(id), _) if let Some(variable) = self.variable(*id, name) => {
                Some(variable.clone())
            }
            (Value::Flow(id), _) => {
                let instance = self.state.instances.get(id)?;
                Some(match name {
                    "flow_id" => Value::Text(self.program.flows[instance.flow].name.clone()),
                    "loop_id" => Value::Text(instance.origin.loop_id.clone()),
                    "uid" => Value::Integer((*id).into()),
                    "return_value" if instance.status == Status::Finished => {
                        instance.result.clone().unwrap_or_default()
                    }
                    "is_in_output_rails" => Value::Bool(
                        self.state
                            .lineage(*id)
                            .any(|(_, instance)| Some(instance.flow) == self.program.output_rails),
                    ),
                    _ => return None,
                })
            }
            _ => None,
        }
    }

    fn chain(&mut self, id: Id, first: &Expression, rest: &[(&str, Expression)]) -> Run<Value> {
        let mut left = self.evaluate(id, first)?;
        let mut compares = false;
        for (operator, right) in rest {
            if matches!((*operator, left.is_true()), ("or", true) | ("and", false)) {
                break;
            }
            let right = self.evaluate(id, right)?;
            left = match operators::compare(operator, &left, &right).transpose()? {
                Some(false) => return Ok(Value::Bool(false)),
                Some(true) => {
                    compares = true;
                    right
                }
                None if matches!(*operator, "or" | "and") => right,
                None => {
                    let result = operators::calculate(operator, &left, &right)?;
                    self.charge(&result, 0)?;
                    result
                }
            };
        }
        Ok(if compares { Value::Bool(true) } else { left })
    }

    fn call(&mut self, name: &str, arguments: &[Value]) -> Run<Value> {
        match (name, arguments) {
            ("uid", _) => Ok(format!("uid-{}", self.state.new_id()).as_str().into()),
            ("has_role", [role @ Value::Text(_)]) => {
                let session = self.session();
                let mut claims =
                    ["role", "roles"].into_iter().filter_map(|claim| session.get(&claim.into()));
                let lists = |claim: &Value| matches!(claim, Value::List(all) if all.contains(role));
                Ok(Value::Bool(claims.any(|claim| claim == role || lists(claim))))
            }
            ("regex" | "search" | "find_all", [Value::Text(_), ..]) => {
                self.spend(REGEX_STEPS)?;
                self.state.bytes += 16 * 1024;
                operators::call(name, arguments, &mut self.matcher)
            }
            _ => operators::call(name, arguments, &mut self.matcher),
        }
    }

    fn session(&mut self) -> &Value {
        self.state.has_read_session = true;
        &self.state.session
    }

    fn all(&mut self, id: Id, expressions: &[Expression]) -> Run<Vec<Value>> {
        expressions.iter().map(|expression| self.evaluate(id, expression)).collect()
    }

    /// Counts a value as if nothing in it were shared, since it may be printed or compared so.
    fn charge(&mut self, value: &Value, depth: usize) -> Run {
        if depth > MAX_DEPTH {
            return Err(format!("a value is nested deeper than {MAX_DEPTH} levels"));
        }
        let bytes = value.text().map_or(0, str::len);
        self.state.bytes += bytes + size_of::<Value>();
        self.spend(1 + bytes / 1024)?;
        for inner in value.inner() {
            self.charge(inner, depth + 1)?;
        }
        Ok(())
    }
}

/// This is deeper than a tool call's arguments may be.
const MAX_DEPTH: usize = 160;
/// A regex that is not a literal is compiled at run time, at the cost of this many steps.
const REGEX_STEPS: usize = 500;
