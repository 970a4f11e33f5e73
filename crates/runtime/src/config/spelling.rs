//! Spans of time in the config that lack their unit. None stops a container, and `doctor` reports each.

use std::time::Duration;

use anyhow::Result;
use serde::Deserializer;
use serde::de::Error as _;

use crate::typed::Ambiguous;

/// A span of time that needs its unit.
#[derive(Clone, Debug, PartialEq)]
pub enum Written {
    Span(Duration),
    /// With its text.
    Ambiguous(String),
}

impl Written {
    pub(super) fn read<'de, D: Deserializer<'de>>(
        from: D,
        parse: fn(&str) -> Result<Duration>,
    ) -> Result<Self, D::Error> {
        let text = super::text_of(from)?;
        match parse(&text) {
            Ok(span) => Ok(Self::Span(span)),
            Err(error) if error.is::<Ambiguous>() => Ok(Self::Ambiguous(text.trim().into())),
            Err(error) => Err(D::Error::custom(error)),
        }
    }

    pub fn span(&self) -> Option<Duration> {
        match self {
            Self::Span(span) => Some(*span),
            Self::Ambiguous(_) => None,
        }
    }
}
