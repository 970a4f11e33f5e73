//! What `explain` prints. The names of these fields are its JSON keys, and a promise to scripts.

use std::fmt;
use std::path::Path;

use rungpu_runtime::driver::Host;
use rungpu_runtime::gpu::{Device, Vendor};
use rungpu_runtime::makes::nvidia::table;
use rungpu_runtime::plan::{self, Access, Action};
use rungpu_runtime::request::{Capabilities, Request};
use rungpu_runtime::text::OneLine;
use serde::Serialize;

use crate::table::Table;

#[derive(Serialize)]
pub struct Report {
    pub requested: bool,
    pub vendor: Vendor,
    pub origin: &'static str,
    pub gpus: Vec<Gpu>,
    pub hold: &'static str,
    pub capabilities: String,
    pub requirements: Vec<Requirement>,
    /// `None` where a container gets no part of the driver.
    pub libcuda: Option<Libcuda>,
    pub steps: Vec<Step>,
}

#[derive(Serialize)]
pub struct Gpu {
    index: String,
    uuid: String,
    model: String,
}

#[derive(Serialize)]
pub struct Requirement {
    pub variable: String,
    pub holds_by: Option<String>,
}

#[derive(Serialize)]
pub struct Libcuda {
    pub from: &'static str,
    pub why: String,
}

#[derive(Serialize)]
pub struct Step {
    action: &'static str,
    path: String,
    source: Option<String>,
    why: Option<String>,
}

impl Gpu {
    pub fn of(device: &Device) -> Self {
        Self { index: device.to_string(), uuid: device.uuid().into(), model: device.model() }
    }
}

impl Step {
    pub fn of(step: &plan::Step, request: &Request, host: &Host) -> Self {
        let (action, source, why) = match &step.action {
            Action::Bind { source, access: Access::Device | Access::DeviceDir }
            | Action::Node(source) => ("device", Some(source), None),
            Action::Bind { source, .. } => ("mount", Some(source), reason(source, request, host)),
            Action::Link { points_to, .. } | Action::LinkIfMissing(points_to) => {
                ("link", Some(points_to), None)
            }
            Action::Write(_) => ("write", None, None),
            Action::Remove | Action::Unmount => {
                ("remove", None, Some("its GPU was not chosen".into()))
            }
            Action::Tmpfs => ("tmpfs", None, None),
        };
        let source = source.map(|path| path.display().to_string());
        Self { action, path: step.path.display().to_string(), source, why }
    }
}

/// Why a container gets this file of the driver.
fn reason(source: &Path, request: &Request, host: &Host) -> Option<String> {
    let given_to = table::given_with(host, source)?;
    Some(match given_to.intersection(request.nvidia.capabilities) {
        _ if given_to == Capabilities::all() => "always".into(),
        some if some.is_empty() => "another library needs it".into(),
        some => some.to_string(),
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |label: &str, text: String| writeln!(f, "{label:14}{}", OneLine(&text));
        line("Asked by:", format!("{}, to be held as {}", self.origin, self.hold))?;
        for Gpu { index, uuid, model } in &self.gpus {
            line("GPU:", format!("{index} {model} {uuid}"))?;
        }
        if self.libcuda.is_some() {
            line("Capabilities:", self.capabilities.clone())?;
        }
        for Requirement { variable, holds_by } in &self.requirements {
            let verdict = holds_by.as_ref().map(|alternative| format!("holds by {alternative}"));
            let verdict = verdict.as_deref().unwrap_or("is not enforced");
            line("Requirement:", format!("{variable} {verdict}"))?;
        }
        if let Some(Libcuda { from, why }) = &self.libcuda {
            line("libcuda:", format!("{from}: {why}"))?;
        }

        let mut table = Table::new(["STEP", "IN THE CONTAINER", "WHY"]);
        for step in self.steps.iter().filter(|step| step.action != "link") {
            table.row([&step.action, &step.path, &step.why.as_deref().unwrap_or_default()]);
        }
        writeln!(
            f,
            "\n{}\n--json also has the links, and where each file comes from.",
            table.render()
        )
    }
}
