//! Values that the policy file reads more generously, or more strictly, than TOML does.

use std::fmt;

use bytesize::ByteSize;
use serde::Deserialize;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use toml::Spanned;

use super::SpannedError;

/// A whole number within these bounds.
#[derive(Clone, Copy)]
pub(super) struct Between<const LOW: u64, const HIGH: u64>(pub(super) u64);

/// It may be up to a week.
pub(super) type Milliseconds = Between<1, 604_800_000>;

impl<'de, const LOW: u64, const HIGH: u64> Deserialize<'de> for Between<LOW, HIGH> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u64::deserialize(deserializer) {
            Ok(number) if (LOW..=HIGH).contains(&number) => Ok(Self(number)),
            _ => {
                Err(de::Error::custom(format_args!("expected a whole number from {LOW} to {HIGH}")))
            }
        }
    }
}

/// A share is above 0, and at most 1.
#[derive(Clone, Copy)]
pub(super) struct Share(pub(super) f32);

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match f32::deserialize(deserializer) {
            Ok(share) if share > 0.0 && share <= 1.0 => Ok(Self(share)),
            _ => Err(de::Error::custom("expected a number above 0 and at most 1")),
        }
    }
}

/// A number of bytes, or a string with a unit.
#[derive(Clone, Copy)]
pub(super) struct Size(pub(super) u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match ByteSize::deserialize(deserializer) {
            Ok(ByteSize(bytes @ 1..)) => Ok(Self(bytes)),
            _ => Err(de::Error::custom(
                "expected a size above zero, such as 4096, \"10 MB\" or \"32MiB\"",
            )),
        }
    }
}

/// A list, or a single value that stands for a list of one.
#[derive(Clone)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a value or a list of values")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(text.into_deserializer()).map(|item| Self(vec![item]))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        T::deserialize(number.into_deserializer()).map(|item| Self(vec![item]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Self)
    }
}

pub(super) type Strings = Option<Spanned<List<String>>>;

pub(super) fn parse_each<T>(
    list: &Strings,
    expected: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>, SpannedError> {
    let Some(list) = list else { return Ok(Vec::new()) };
    let read =
        |text: &String| read(text.trim()).ok_or_else(|| SpannedError::new(list.span(), expected));
    list.get_ref().0.iter().map(read).collect()
}
