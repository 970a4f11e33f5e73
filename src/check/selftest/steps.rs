//! The outcome of each step. The names of a step's fields are a promise to scripts.

use std::fmt;

use anyhow::Result;
use rungpu_runtime::share::lease::wait::Refusal;
use serde::Serialize;

/// An error that is no failure: it says why a step cannot be tried here.
#[derive(Debug)]
pub struct Skip(pub String);

#[derive(Serialize)]
pub struct Step {
    pub name: String,
    pub state: Verdict,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Failed,
    Skipped,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}

pub struct Steps<'a> {
    pub taken: Vec<Step>,
    /// What stands before the names of further steps.
    pub prefix: String,
    show: &'a dyn Fn(&Step),
}

impl<'a> Steps<'a> {
    pub fn new(show: &'a dyn Fn(&Step)) -> Self {
        Self { taken: Vec::new(), prefix: String::new(), show }
    }

    /// Records a step, whose outcome is a value for later steps and a sentence for the reader.
    ///
    /// If it did not succeed, the result is the reason to skip the steps that need it.
    pub fn take<T>(&mut self, name: &str, outcome: Result<(T, String)>) -> Result<T, Skip> {
        let name = format!("{}{name}", self.prefix);
        let (state, message) = match &outcome {
            Ok((_, message)) => (Verdict::Ok, message.clone()),
            // Others are using the GPUs, which is no fault of the host's.
            Err(error) if error.is::<Skip>() || error.is::<Refusal>() => {
                (Verdict::Skipped, error.to_string())
            }
            Err(error) => (Verdict::Failed, format!("{error:#}")),
        };
        let reason = match state {
            Verdict::Failed => format!("the step \"{name}\" failed"),
            _ => message.clone(),
        };
        let step = Step { name, state, message };
        (self.show)(&step);
        self.taken.push(step);
        outcome.map(|(value, _)| value).map_err(|_| Skip(reason))
    }

    /// The same for a step that nothing else needs.
    pub fn check(&mut self, name: &str, check: impl FnOnce() -> Result<String>) {
        let _ = self.take(name, check().map(|message| ((), message)));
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
