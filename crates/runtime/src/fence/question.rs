//! What anybody may ask of the step. A question is one line of JSON, and so is its answer.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::driver::Refresh;
use crate::gpu::Vendor;
use crate::request::Token;
use crate::state::json::{self, Format};

/// More than any host has GPUs and MIG devices.
const MAX_UUIDS: usize = 1024;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub enum Question {
    /// Only shows that the step runs.
    Hello,
    /// Brings the filters up to date with the ledger.
    Update,
    /// The same, and then confines the caller, which is the `rungpuctl run` with this lease.
    Confine { lease: Token },
    /// The answer is that vendor's `Host`.
    Host { vendor: Vendor, refresh: Refresh },
    /// The answer is each device's `Usage`, unless the driver takes longer than `limit`.
    Usage { vendor: Vendor, uuids: Vec<String>, limit: Duration },
}

#[derive(Deserialize, Serialize)]
struct Line {
    question: Question,
}

impl Format for Line {
    const VERSION: u32 = 1;
    const MAX_SIZE: usize = Question::MAX_SIZE;
}

impl Question {
    pub const MAX_SIZE: usize = 64 << 10;

    pub fn parse(line: &[u8]) -> Result<Self> {
        ensure!(line.len() <= Self::MAX_SIZE, "a question has at most {} bytes", Self::MAX_SIZE);
        let Line { question } = json::parse(line).context("the question cannot be read")?;
        if let Self::Usage { uuids, .. } = &question {
            ensure!(uuids.len() <= MAX_UUIDS, "a question names at most {MAX_UUIDS} devices");
        }
        Ok(question)
    }

    pub fn to_line(&self) -> Result<String> {
        Ok(serde_json::to_string(&json::versioned(&Line { question: self.clone() }))? + "\n")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_question_is_one_line_and_is_read_as_it_was_asked(
            lease: u128,
            uuids in prop::collection::vec("(?s).{0,8}", 0..4),
        ) {
            let usage = Question::Usage { vendor: Vendor::Amd, uuids, limit: Duration::MAX };
            for question in [Question::Confine { lease: Token(lease) }, usage] {
                let line = question.to_line().unwrap();
                prop_assert_eq!(line.matches('\n').count(), 1);
                prop_assert_eq!(Question::parse(line.as_bytes()).unwrap(), question);
            }
        }

        #[test]
        fn one_that_is_damaged_is_refused_or_still_a_question(at in 0..60usize, byte: u8) {
            let question = Question::Host { vendor: Vendor::Nvidia, refresh: Refresh::Always };
            let mut line = question.to_line().unwrap().into_bytes();
            line.splice(at..=at, [byte]);
            if let Ok(question) = Question::parse(&line) {
                let again = Question::parse(question.to_line().unwrap().as_bytes());
                prop_assert_eq!(again.unwrap(), question);
            }
        }
    }
}
