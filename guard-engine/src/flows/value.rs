//! Colang's values, which behave as Python's do.

use std::cmp::Ordering;
use std::fmt::{self, Write};
use std::sync::Arc;

use regex::Regex;

use super::pattern::Phrases;

pub(super) type Name = Arc<str>;
/// Identifies a running flow, an action or an activation.
pub(super) type Id = u32;

#[derive(Clone, Default)]
pub(super) enum Value {
    #[default]
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Arc<str>),
    List(Arc<[Self]>),
    Set(Arc<[Self]>),
    Dictionary(Arc<[(Self, Self)]>),
    Regex(Arc<Regex>),
    Phrases(Arc<Phrases>),
    Event(Arc<Event>),
    Flow(Id),
    Action(Id),
}

pub(super) struct Event {
    pub(super) name: Name,
    pub(super) fields: Vec<(Name, Value)>,
    /// The event is about this flow or action.
    pub(super) source: Value,
}

impl Event {
    pub(super) fn new<const N: usize>(name: &str, fields: [(&str, Value); N]) -> Self {
        let fields = fields.into_iter().map(|(key, value)| (key.into(), value)).collect();
        Self { name: name.into(), fields, source: Value::None }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.fields.iter().find(|(name, _)| **name == *key).map(|(_, value)| value)
    }

    pub(super) fn says_the_same(&self, other: &Self) -> bool {
        self.name == other.name
            && self.fields.len() == other.fields.len()
            && self.fields.iter().all(|(key, value)| other.get(key) == Some(value))
    }
}

impl Value {
    pub(super) fn dictionary(fields: &[(Name, Self)]) -> Self {
        Self::Dictionary(
            fields.iter().map(|(key, value)| (Self::Text(key.clone()), value.clone())).collect(),
        )
    }

    pub(super) fn is_true(&self) -> bool {
        match self {
            Self::None => false,
            Self::Text(text) => !text.is_empty(),
            Self::List(items) | Self::Set(items) => !items.is_empty(),
            Self::Dictionary(entries) => !entries.is_empty(),
            other => other.number() != Some(0.0),
        }
    }

    pub(super) fn integer(&self) -> Option<i64> {
        match *self {
            Self::Bool(truth) => Some(truth.into()),
            Self::Integer(number) => Some(number),
            _ => None,
        }
    }

    pub(super) fn number(&self) -> Option<f64> {
        match *self {
            Self::Float(number) => Some(number),
            _ => self.integer().map(|number| number as f64),
        }
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn get(&self, key: &Self) -> Option<&Self> {
        let Self::Dictionary(entries) = self else { return None };
        entries.iter().rfind(|(candidate, _)| candidate == key).map(|(_, value)| value)
    }

    /// Returns the values directly inside this one.
    pub(super) fn inner(&self) -> impl Iterator<Item = &Self> {
        let (items, entries, event): (&[_], &[_], _) = match self {
            Self::List(items) | Self::Set(items) => (items, &[], None),
            Self::Dictionary(entries) => (&[], entries, None),
            Self::Event(event) => (&[], &[], Some(&**event)),
            _ => (&[], &[], None),
        };
        let fields = event.into_iter().flat_map(|event: &Event| {
            event.fields.iter().map(|(_, value)| value).chain([&event.source])
        });
        items.iter().chain(entries.iter().flat_map(|(key, value)| [key, value])).chain(fields)
    }

    /// Returns Python's name for the value's type.
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::None => "NoneType",
            Self::Bool(_) => "bool",
            Self::Integer(_) => "int",
            Self::Float(_) => "float",
            Self::Text(_) => "str",
            Self::List(_) => "list",
            Self::Set(_) => "set",
            Self::Dictionary(_) => "dict",
            Self::Regex(_) | Self::Phrases(_) => "Pattern",
            Self::Event(_) => "Event",
            Self::Flow(_) => "FlowState",
            Self::Action(_) => "Action",
        }
    }

    /// Writes the value as it appears inside a list.
    fn quote(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Text(text) = self else { return write!(formatter, "{self}") };
        let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
        formatter.write_char(quote)?;
        for character in text.chars() {
            if character == quote || matches!(character, '\\' | '\n' | '\r' | '\t') {
                write!(formatter, "{}", character.escape_default())?;
            } else {
                formatter.write_char(character)?;
            }
        }
        formatter.write_char(quote)
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Set(a), Self::Set(b)) => a.len() == b.len() && a.iter().all(|a| b.contains(a)),
            (Self::Dictionary(a), Self::Dictionary(b)) => {
                a.len() == b.len() && a.iter().all(|(key, value)| other.get(key) == Some(value))
            }
            (Self::Regex(a), Self::Regex(b)) => a.as_str() == b.as_str(),
            (Self::Phrases(a), Self::Phrases(b)) => a == b,
            (Self::Event(a), Self::Event(b)) => Arc::ptr_eq(a, b),
            (Self::Flow(a), Self::Flow(b)) | (Self::Action(a), Self::Action(b)) => a == b,
            _ => self.partial_cmp(other) == Some(Ordering::Equal),
        }
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Text(a), Self::Text(b)) => a.partial_cmp(b),
            (Self::Integer(a), Self::Integer(b)) => a.partial_cmp(b),
            _ => self.number()?.partial_cmp(&other.number()?),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_list = matches!(self, Self::List(_));
        match self {
            Self::None => formatter.write_str("None"),
            Self::Bool(truth) => formatter.write_str(if *truth { "True" } else { "False" }),
            Self::Integer(number) => write!(formatter, "{number}"),
            Self::Float(number) => write!(formatter, "{number:?}"),
            Self::Text(text) => formatter.write_str(text),
            Self::List(_) | Self::Set(_) | Self::Dictionary(_) => {
                formatter.write_char(if is_list { '[' } else { '{' })?;
                for (index, item) in self.inner().enumerate() {
                    let follows_key = matches!(self, Self::Dictionary(_)) && index % 2 == 1;
                    if index > 0 {
                        formatter.write_str(if follows_key { ": " } else { ", " })?;
                    }
                    item.quote(formatter)?;
                }
                formatter.write_char(if is_list { ']' } else { '}' })
            }
            other => write!(formatter, "<{}>", other.kind()),
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&serde_json::Value> for Value {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::None,
            Json::Bool(truth) => Self::Bool(*truth),
            Json::Number(number) => number
                .as_i64()
                .map_or_else(|| Self::Float(number.as_f64().unwrap_or_default()), Self::Integer),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Json::Object(members) => Self::Dictionary(
                members.iter().map(|(key, value)| (key.as_str().into(), value.into())).collect(),
            ),
        }
    }
}
