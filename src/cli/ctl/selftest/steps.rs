//! The outcome of each step. The names of a step's fields are a promise to scripts.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::cli::print;
use crate::lease::Refusal;
use crate::text::OneLine;

const FAILED: &str = "failed";
const SKIPPED: &str = "skipped";

/// An error that is no failure: it says why a step cannot be tried here.
#[derive(Debug)]
pub struct Skip(pub String);

#[derive(Serialize)]
struct Step {
    name: String,
    state: &'static str,
    message: String,
}

pub struct Steps {
    all: Vec<Step>,
    as_json: bool,
}

impl Steps {
    pub fn new(as_json: bool) -> Self {
        Self { all: Vec::new(), as_json }
    }

    /// Records a step, whose outcome is a value for later steps and a sentence for the reader.
    ///
    /// If it did not succeed, the result is the reason to skip the steps that need it.
    pub fn take<T>(&mut self, name: &str, outcome: Result<(T, String)>) -> Result<T, Skip> {
        let (state, message) = match &outcome {
            Ok((_, message)) => ("ok", message.clone()),
            // Others are using the GPUs, which is no fault of the host's.
            Err(error) if error.is::<Skip>() || error.is::<Refusal>() => {
                (SKIPPED, error.to_string())
            }
            Err(error) => (FAILED, format!("{error:#}")),
        };
        if !self.as_json {
            let _ = print(&format!("{state:9}{name:18}{}\n", OneLine(&message)));
        }
        let reason = match state {
            FAILED => format!("the step \"{name}\" failed"),
            _ => message.clone(),
        };
        self.all.push(Step { name: name.into(), state, message });
        outcome.map(|(value, _)| value).map_err(|_| Skip(reason))
    }

    /// The same for a step that nothing else needs.
    pub fn check(&mut self, name: &str, check: impl FnOnce() -> Result<String>) {
        let _ = self.take(name, check().map(|message| ((), message)));
    }

    /// Prints the end of the output, and says whether no step failed.
    pub fn finish(self) -> Result<bool> {
        let count = |state| self.all.iter().filter(|step| step.state == state).count();
        let [ok, failed, skipped] = ["ok", FAILED, SKIPPED].map(count);
        print(&match self.as_json {
            true => format!("{:#}\n", serde_json::json!({"ok": failed == 0, "steps": self.all})),
            false => format!("\n{ok} ok, {failed} failed, {skipped} skipped\n"),
        })?;
        Ok(failed == 0)
    }
}

/// The value of an earlier step that this one cannot do without.
pub fn need<T>(earlier: &Result<T, Skip>) -> Result<&T> {
    earlier.as_ref().map_err(|Skip(reason)| Skip(reason.clone()).into())
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}
