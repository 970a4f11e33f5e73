//! What the checks have found. The names of a finding's fields are a promise to scripts.

use std::fmt::{self, Display};

use rungpu_runtime::text::OneLine;
use serde::Serialize;

const OK: &str = "ok";
const WARNING: &str = "warning";
const ERROR: &str = "error";

#[derive(Default, Serialize)]
pub struct Findings(Vec<Finding>);

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: &'static str,
    message: String,
    /// A command.
    fix: Option<String>,
}

/// Takes the findings of one check.
pub struct Check<'a> {
    name: &'static str,
    all: &'a mut Vec<Finding>,
    /// How many findings there were before it.
    earlier: usize,
}

impl Findings {
    pub fn of(&mut self, name: &'static str) -> Check<'_> {
        Check { name, earlier: self.0.len(), all: &mut self.0 }
    }

    pub fn has_error(&self) -> bool {
        self.0.iter().any(|finding| finding.level == ERROR)
    }

    /// Only the warnings and errors, if there are any.
    pub fn into_problems(mut self) -> Option<Self> {
        self.0.retain(|finding| finding.level != OK);
        (!self.0.is_empty()).then_some(self)
    }
}

impl Check<'_> {
    /// Something that stops GPU containers, or a limit that is not kept.
    pub fn error(&mut self, message: impl Display, fix: impl Into<String>) {
        self.add(ERROR, message, Some(fix.into()));
    }

    pub fn warning(&mut self, message: impl Display, fix: impl Into<String>) {
        self.add(WARNING, message, Some(fix.into()));
    }

    /// Says that all is well, unless something has been found.
    pub fn ok(mut self, message: impl Display) {
        if self.all.len() == self.earlier {
            self.add(OK, message, None);
        }
    }

    fn add(&mut self, level: &'static str, message: impl Display, fix: Option<String>) {
        self.all.push(Finding { check: self.name, level, message: format!("{message:#}"), fix });
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Finding { check, level, message, fix } in &self.0 {
            writeln!(f, "{level:9}{check:12}{}", OneLine(message))?;
            if let Some(fix) = fix {
                writeln!(f, "{:21}fix: {}", "", OneLine(fix))?;
            }
        }
        Ok(())
    }
}
