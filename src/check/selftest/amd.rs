//! The self-test on AMD's GPUs. A test container has no ROCm, so nothing is computed.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rungpu_runtime::driver::Host;
use rungpu_runtime::oci::runtime;

use super::probe::{self, Check};
use super::{Skip, Trial, need};

/// ROCm's installer puts it on nobody's path.
const ROCMINFO: [&str; 2] = ["rocminfo", "/opt/rocm/bin/rocminfo"];

pub fn run(trial: &mut Trial) {
    let host = trial.host;
    let limit = trial.loaded.lenient().nvml_timeout;
    trial.steps.check("host rocminfo", || compare_with_rocminfo(need(host)?, limit));
    trial.in_containers(&[Check::Nodes, Check::Open], |steps, way, container| {
        steps.check(&format!("{way} nodes"), || {
            need(container)?.probe.found(Check::Nodes)?;
            Ok("it may open /dev/kfd and the nodes of its GPU".into())
        });
        steps.check(&format!("{way} isolation"), || need(container)?.no_other_opens());
    });
    trial.under_selinux(&[Check::Nodes], "a confined container opens its GPU");
}

fn compare_with_rocminfo(host: &Host, limit: Duration) -> Result<String> {
    if let Some(gpu) = host.lost().next() {
        bail!("{gpu}");
    }
    let program = runtime::find(&ROCMINFO).map_err(|_| Skip("rocminfo is not installed".into()))?;
    let listed = probe::isolated(limit, "rocminfo", || {
        let mut command = Command::new(&program);
        command.env_remove("ROCR_VISIBLE_DEVICES").stdin(Stdio::null());
        let output = command.output().context("rocminfo")?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        let said = format!("{stdout}{stderr}");
        ensure!(output.status.success(), "rocminfo: {}", said.trim().lines().last().unwrap_or(""));
        Ok(uuids_in(&stdout))
    })?;
    ensure!(
        listed.len() == host.gpus.len(),
        "rocminfo lists {} GPUs, but rungpu finds {}",
        listed.len(),
        host.gpus.len()
    );
    let listed = BTreeSet::from_iter(listed);
    let mut names = host.gpus.iter().filter_map(|gpu| gpu.alias.as_ref());
    if let Some(unknown) = names.find(|name| name.starts_with("GPU-") && !listed.contains(*name)) {
        bail!("rocminfo does not list {unknown}, but only {listed:?}");
    }
    Ok("it lists the same GPUs as rungpu".into())
}

/// One for each GPU. Processors have `CPU-XX`, and a GPU without an id has `GPU-XX`.
fn uuids_in(output: &str) -> Vec<String> {
    let uuids = output.lines().filter_map(|line| line.trim().strip_prefix("Uuid:")).map(str::trim);
    uuids.filter(|uuid| uuid.starts_with("GPU-")).map(str::to_owned).collect()
}
