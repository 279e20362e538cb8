//! Operators and functions whose result depends on their operands alone. No error quotes a value.

use std::cmp::Ordering;
use std::sync::Arc;

use super::pattern::{self, Matcher, Phrases};
use super::value::Value;

/// Each function comes with its number of arguments. The last two read the machine.
pub(super) const FUNCTIONS: &[(&str, usize)] = &[
    ("regex", 1),
    ("phrases", 1),
    ("search", 2),
    ("find_all", 2),
    ("len", 1),
    ("str", 1),
    ("int", 1),
    ("float", 1),
    ("lower", 1),
    ("type", 1),
    ("is_str", 1),
    ("is_int", 1),
    ("is_float", 1),
    ("is_bool", 1),
    ("is_regex", 1),
    ("has_role", 1),
    ("uid", 0),
];

pub(super) fn call(
    name: &str,
    arguments: &[Value],
    matcher: &mut Matcher,
) -> Result<Value, String> {
    let unfit = || {
        let kinds: Vec<_> = arguments.iter().map(Value::kind).collect();
        format!("{name}() cannot take this {}", kinds.join(" and "))
    };
    Ok(match (name, arguments) {
        ("regex", [Value::Text(pattern)]) => Value::Regex(Arc::new(pattern::regex(pattern)?)),
        ("regex", [done @ Value::Regex(_)]) | ("phrases", [done @ Value::Phrases(_)]) => {
            done.clone()
        }
        ("phrases", [phrases]) => Value::Phrases(Arc::new(Phrases::new(phrases)?)),
        ("search" | "find_all", [pattern @ Value::Text(_), text]) => {
            let regex = call("regex", std::slice::from_ref(pattern), matcher)?;
            return call(name, &[regex, text.clone()], matcher);
        }
        ("search", [pattern @ (Value::Regex(_) | Value::Phrases(_)), text @ Value::Text(_)]) => {
            Value::Bool(matcher.score(text, pattern) > 0.0)
        }
        ("find_all", [Value::Regex(regex), Value::Text(text)]) => {
            let found = |captures: regex::Captures<'_>| {
                let group =
                    |index| Value::from(captures.get(index).map_or("", |found| found.as_str()));
                match captures.len() {
                    groups @ ..=2 => group(groups - 1),
                    groups => Value::List((1..groups).map(group).collect()),
                }
            };
            // This is one more than any event can pay for.
            Value::List(
                regex.captures_iter(text).take(super::MAX_EVENT_STEPS + 1).map(found).collect(),
            )
        }
        ("len", [Value::Text(text)]) => Value::Integer(text.chars().count() as i64),
        ("len", [Value::List(items) | Value::Set(items)]) => Value::Integer(items.len() as i64),
        ("len", [Value::Dictionary(entries)]) => Value::Integer(entries.len() as i64),
        ("str", [value]) => value.to_string().as_str().into(),
        ("int", [Value::Text(text)]) => Value::Integer(text.trim().parse().map_err(|_| unfit())?),
        ("int", [Value::Float(number)]) if number.abs() < 9e18 => Value::Integer(*number as i64),
        ("int", [value]) => Value::Integer(value.integer().ok_or_else(unfit)?),
        ("float", [Value::Text(text)]) => Value::Float(text.trim().parse().map_err(|_| unfit())?),
        ("float", [value]) => Value::Float(value.number().ok_or_else(unfit)?),
        ("lower", [Value::Text(text)]) => text.to_lowercase().as_str().into(),
        ("type", [value]) => value.kind().into(),
        ("is_regex", [value]) => Value::Bool(value.kind() == "Pattern"),
        ("is_int", [value]) => Value::Bool(value.integer().is_some()),
        ("is_str" | "is_float" | "is_bool", [value]) => Value::Bool(value.kind() == &name[3..]),
        _ => return Err(unfit()),
    })
}

/// Applies a comparison, or returns `None` if the operator is not one.
pub(super) fn compare(operator: &str, left: &Value, right: &Value) -> Option<Result<bool, String>> {
    let order = |holds: fn(Ordering) -> bool| left.partial_cmp(right).map(holds);
    let contains = || match right {
        Value::Text(text) => Some(text.contains(left.text()?)),
        Value::List(items) | Value::Set(items) => Some(items.contains(left)),
        Value::Dictionary(_) => Some(right.get(left).is_some()),
        _ => None,
    };
    let is_same = || left.kind() == right.kind() && left == right;
    let result = match operator {
        "==" => Some(left == right),
        "!=" => Some(left != right),
        "is" => Some(is_same()),
        "is not" => Some(!is_same()),
        "in" => contains(),
        "not in" => contains().map(|contains| !contains),
        "<" => order(Ordering::is_lt),
        "<=" => order(Ordering::is_le),
        ">" => order(Ordering::is_gt),
        ">=" => order(Ordering::is_ge),
        _ => return None,
    };
    Some(result.ok_or_else(|| unfit(operator, left, right)))
}

pub(super) fn calculate(operator: &str, left: &Value, right: &Value) -> Result<Value, String> {
    match (operator, left, right) {
        ("+", Value::Text(a), Value::Text(b)) => return Ok(Value::Text(format!("{a}{b}").into())),
        ("+", Value::List(a), Value::List(b)) => return Ok(Value::List([&**a, b].concat().into())),
        ("*", Value::Text(text), &Value::Integer(times))
            if (text.len() as i64).saturating_mul(times) <= 100_000 =>
        {
            return Ok(text.repeat(times.max(0) as usize).as_str().into());
        }
        _ => {}
    }
    let (a, b) = left.number().zip(right.number()).ok_or_else(|| unfit(operator, left, right))?;
    if b == 0.0 && matches!(operator, "/" | "//" | "%") {
        return Err("a division by zero".into());
    }
    let is_whole = operator != "/" && !(operator == "**" && b < 0.0);
    if let Some((a, b)) = left.integer().zip(right.integer()).filter(|_| is_whole) {
        // Python rounds down, and Rust towards zero.
        let floored = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
        let result = match operator {
            "+" => a.checked_add(b),
            "-" => a.checked_sub(b),
            "*" => a.checked_mul(b),
            "//" => floored(),
            "%" => floored().and_then(|quotient| a.checked_sub(quotient.checked_mul(b)?)),
            _ => b.try_into().ok().and_then(|power| a.checked_pow(power)),
        };
        return result.map(Value::Integer).ok_or_else(|| "an integer is over 64 bits".into());
    }
    Ok(Value::Float(match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => (a / b).floor(),
        "%" => a - b * (a / b).floor(),
        _ => a.powf(b),
    }))
}

pub(super) fn index(value: &Value, key: &Value) -> Result<Value, String> {
    let place = |length| usize::try_from(from_start(key.integer()?, length)).ok();
    let item = match value {
        Value::Dictionary(_) => value.get(key).cloned(),
        Value::List(items) => place(items.len()).and_then(|at| items.get(at).cloned()),
        Value::Text(text) => place(text.chars().count())
            .and_then(|at| Some(text.chars().nth(at)?.to_string().as_str().into())),
        _ => None,
    };
    item.ok_or_else(|| format!("this {} has no such item", value.kind()))
}

pub(super) fn slice(value: &Value, from: &Value, to: &Value) -> Result<Value, String> {
    let range = |length: usize| {
        let bound = |bound: &Value, default| match bound {
            Value::None => Some(default),
            _ => Some(from_start(bound.integer()?, length).clamp(0, length as i64) as usize),
        };
        let start = bound(from, 0)?;
        Some(start..bound(to, length)?.max(start))
    };
    let part = match value {
        Value::List(items) => range(items.len()).map(|range| Value::List(items[range].into())),
        Value::Text(text) => range(text.chars().count()).map(|range| {
            text.chars().take(range.end).skip(range.start).collect::<String>().as_str().into()
        }),
        _ => None,
    };
    part.ok_or_else(|| format!("this {} cannot be sliced so", value.kind()))
}

fn from_start(index: i64, length: usize) -> i64 {
    if index < 0 { index + length as i64 } else { index }
}

fn unfit(operator: &str, left: &Value, right: &Value) -> String {
    format!("`{operator}` cannot take this {} and {}", left.kind(), right.kind())
}
