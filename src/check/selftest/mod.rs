//! `rungpuctl selftest`: proves, step by step, that containers can compute on this host's GPUs.

mod amd;
mod dependencies;
mod fence;
mod kernel;
mod labelled;
mod nvidia;
pub mod probe;
mod running;
mod steps;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rungpu_linux::life::Life;
use rungpu_linux::user;
use rungpu_runtime::config::Loaded;
use rungpu_runtime::driver::{Host, Refresh};
use rungpu_runtime::gpu::{Device, Minor, Vendor};
use rungpu_runtime::oci::runtime;
use rungpu_runtime::request::{COUNT, DeviceList, Hold, Selection, Selector, Wait};
use rungpu_runtime::share::lease::SELFTEST;
use rungpu_runtime::share::lease::ledger::Ledger;
use rungpu_runtime::share::lease::wait::Refusal;
use rungpu_runtime::start::{Assignment, Caller, Start};
use rungpu_runtime::{makes, select};

use super::selinux::ContainerLabels;
use probe::Check;
use running::{Asking, Through};

pub use running::Probe;
pub use steps::{Skip, Step, Steps, Verdict, need};

const NAME: &str = "rungpuctl selftest";

const WAYS: [(&str, Through); 2] = [("shim", Through::Shim), ("hook", Through::Hook)];

/// The test of one vendor's GPUs, once they have been looked for. The vendor says what follows.
pub struct Trial<'a, 'show> {
    pub steps: &'a mut Steps<'show>,
    pub host: &'a Result<Host, Skip>,
    pub loaded: &'a Loaded,
    vendor: Vendor,
    /// Whether this machine has been seen to run a container.
    containers: Result<(), Skip>,
    /// Why no container has had a GPU, unless one has.
    unproved: Option<String>,
}

pub struct Outcome {
    pub steps: Vec<Step>,
    /// Why nothing was proved about containers, on some vendor's GPUs.
    pub unproved: Option<String>,
}

impl Outcome {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.steps.iter().filter(|step| step.state == verdict).count()
    }

    pub fn is_success(&self) -> bool {
        self.count(Verdict::Failed) == 0 && self.unproved.is_none()
    }
}

/// Takes every step, and calls `show` after each.
pub fn run(loaded: &Loaded, show: &dyn Fn(&Step)) -> Outcome {
    let mut steps = Steps::new(show);
    let mut unproved = None;
    for vendor in makes::served(loaded.lenient()) {
        if loaded.lenient().vendors.is_secondary(vendor) {
            steps.prefix = format!("{} ", vendor.name());
        }
        let host = &steps.take("discovery", discover(vendor, loaded));
        let containers = Err(Skip("no container has been tried".into()));
        let trial =
            &mut Trial { steps: &mut steps, host, loaded, vendor, containers, unproved: None };
        match vendor {
            Vendor::Nvidia => nvidia::run(trial),
            Vendor::Amd => amd::run(trial),
        }
        fence::run(trial);
        unproved = unproved.or(trial.unproved.take());
    }
    Outcome { steps: steps.taken, unproved }
}

impl<'a> Trial<'a, '_> {
    /// Starts a container that makes these checks through the shim, and one through the hook.
    /// `judge` gets each with the name of its way, and adds the steps that say what it found.
    pub fn in_containers(
        &mut self,
        checks: &[Check],
        judge: impl Fn(&mut Steps, &str, &Result<Container, Skip>),
    ) {
        let loaded = self.loaded;
        self.containers = self.steps.take("containers", plain_container(self.vendor, loaded));
        let mut has_started_one = false;
        let mut why_not = None;
        for (way, through) in WAYS {
            let started = self.host().and_then(|host| {
                let (asking, _) = free_or_shared(host, Caller::preview, loaded)?;
                Container::start(through, asking, host, loaded, checks)
            });
            let container =
                self.steps.take(&format!("{way} start"), started.map(Container::described));
            judge(self.steps, way, &container);
            match container {
                Ok(_) => has_started_one = true,
                Err(Skip(reason)) => why_not = Some(reason),
            }
        }
        self.unproved = if has_started_one { None } else { why_not };
        let host = self.host();
        self.steps.check("two counts", || two_counts(host?, loaded));
    }

    /// Where SELinux confines containers, these checks must pass in such a one too.
    pub fn under_selinux(&mut self, checks: &[Check], success: &str) {
        let Some(labels) = &ContainerLabels::enforced() else { return };
        let Self { vendor, host, loaded, .. } = *self;
        let plain = self.host().and_then(|_| plain_labelled(vendor, labels, loaded));
        let confined = self.steps.take("selinux", plain);
        for (way, through) in WAYS {
            self.steps.check(&format!("{way} selinux"), || {
                need(&confined)?;
                let (asking, _) = free_or_shared(need(host)?, Caller::preview, loaded)?;
                labelled::run(vendor, through, &asking, loaded, labels, checks).map_err(|why| {
                    anyhow!("{why:#}; `ausearch -m avc -ts recent` shows what was denied")
                })?;
                Ok(success.into())
            });
        }
    }

    /// For a step that starts a container with a GPU.
    fn host(&self) -> Result<&'a Host> {
        need(&self.containers).and(need(self.host))
    }
}

fn discover(vendor: Vendor, loaded: &Loaded) -> Result<(Host, String)> {
    let host = makes::discover(vendor, loaded.strict()?, Refresh::Always)?;
    let why = || host.missing.first().map_or("the driver finds no GPU".into(), ToString::to_string);
    let model = &host.gpus.first().with_context(why)?.model;
    let (driver, count) = (&host.driver, host.gpus.len());
    let message = format!("driver {driver}, GPUs: {count}, the first of which is {model}");
    Ok((host, message))
}

/// A host that cannot run any container has no fault of rungpu's.
fn plain_container(vendor: Vendor, loaded: &Loaded) -> Result<((), String)> {
    let cannot = |why| Skip(format!("this machine cannot run containers: {why:#}"));
    ensure!(!user::is_rootless(), Skip("only the host's root can run the test containers".into()));
    let runtime = runtime::find(&loaded.lenient().runtimes).map_err(cannot)?;
    Probe::in_container(vendor, Through::Runtime, &Asking::Count, loaded, &[], &[])
        .map_err(cannot)?;
    Ok(((), format!("{} runs a container without a GPU", runtime.display())))
}

/// Nor has one whose policy lets no such container start.
fn plain_labelled(
    vendor: Vendor,
    labels: &ContainerLabels,
    loaded: &Loaded,
) -> Result<((), String)> {
    let label = &labels.process;
    labelled::run(vendor, Through::Runtime, &Asking::Count, loaded, labels, &[])
        .map_err(|why| Skip(format!("the runtime cannot run a container as {label}: {why:#}")))?;
    Ok(((), format!("it is enforcing, and a container without a GPU runs as {label}")))
}

/// A running test container, and the GPU that the ledger says it holds.
pub struct Container<'a> {
    pub probe: Probe,
    pub gpu: Device<'a>,
    pub host: &'a Host,
    asking: Asking,
}

impl<'a> Container<'a> {
    fn start(
        through: Through,
        asking: Asking,
        host: &'a Host,
        loaded: &Loaded,
        checks: &[Check],
    ) -> Result<Self> {
        // With a minor that no GPU has, the cgroup is put to the test on a host with one GPU too.
        let mut minors = Vec::from_iter(host.gpus.iter().map(|gpu| gpu.minor.0));
        let lowest = minors.iter().copied().min().unwrap_or(0);
        minors.extend((lowest..).find(|minor| !minors.contains(minor)));
        let probe = Probe::in_container(host.vendor, through, &asking, loaded, checks, &minors)?;

        let entries = Ledger::open_to_read()?.everyone()?;
        let mut records = entries.iter().flat_map(|entry| &entry.record);
        let record = records.find(|record| record.id.as_ref() == Some(&probe.id));
        match select::by_uuids(&record.context("the container has no lease")?.devices, host)?[..] {
            [gpu] => Ok(Self { probe, gpu, host, asking }),
            ref gpus => bail!("the container asked for one GPU, and was given {}", gpus.len()),
        }
    }

    pub fn no_other_opens(&self) -> Result<String> {
        let Self { probe, gpu, host, .. } = self;
        ensure!(!host.shares_nodes, Skip("this kind of host does not keep GPUs apart".into()));
        let open = probe.found(Check::Open)?.iter().filter_map(|minor| minor.parse().ok());
        let open = Vec::from_iter(open.map(Minor));
        if let Some(other) = open.iter().find(|minor| **minor != gpu.gpu.minor) {
            let node = host.vendor.node(*other);
            bail!("open: the container may open {node}, which it was not given");
        }
        let own = gpu.gpu.node();
        ensure!(open.contains(&gpu.gpu.minor), "open: the container may not open its own {own}");
        Ok(format!("it may open {own} and no other GPU"))
    }

    fn described(self) -> (Self, String) {
        let message = match self.asking {
            Asking::Count => format!("a container with RUNGPU_COUNT=1 holds GPU {}", self.gpu),
            Asking::ToShare(_) => format!("no GPU is free, so a container shares GPU {}", self.gpu),
        };
        (self, message)
    }
}

fn two_counts(host: &Host, loaded: &Loaded) -> Result<String> {
    take(host.vendor, Caller::preview(), 2, loaded)
        .map_err(|why| Skip(format!("it needs two GPUs: {why}")))?;
    let first = Container::start(Through::Shim, Asking::Count, host, loaded, &[])?;
    let second = Container::start(Through::Hook, Asking::Count, host, loaded, &[])?;
    ensure!(first.gpu != second.gpu, "both containers were given GPU {}", first.gpu);
    Ok(format!("two containers at once got GPUs {} and {}", first.gpu, second.gpu))
}

/// A free GPU, or else one that its holders share with whoever names it.
fn free_or_shared(
    host: &Host,
    caller: fn() -> Caller,
    loaded: &Loaded,
) -> Result<(Asking, Assignment)> {
    let refusal = match take(host.vendor, caller(), 1, loaded) {
        Err(error) if error.is::<Refusal>() => error,
        free => return Ok((Asking::Count, free?)),
    };
    for gpu in host.gpus.iter().filter(|gpu| gpu.migs.is_none() && !gpu.is_beside_a_card) {
        let list = DeviceList::These(vec![Selector::IndexOf(gpu.vendor, gpu.index)]);
        let selection = Selection { hold: Some(Hold::Shared), ..Selection::new(list, NAME) };
        if let Ok(shared) = assign(selection, caller(), loaded)
            && let [uuid] = &shared.uuids[..]
        {
            return Ok((Asking::ToShare(uuid.clone()), shared));
        }
    }
    Err(refusal)
}

/// This many of a vendor's GPUs, if they are free now.
fn take(vendor: Vendor, caller: Caller, count: usize, loaded: &Loaded) -> Result<Assignment> {
    let all = DeviceList::These(vec![Selector::AllOf(vendor)]);
    assign(Selection { count: Some(count), ..Selection::new(all, COUNT) }, caller, loaded)
}

fn assign(selection: Selection, caller: Caller, loaded: &Loaded) -> Result<Assignment> {
    let selection =
        Selection { wait: Some(Wait(Duration::ZERO)), owner: Some(SELFTEST.into()), ..selection };
    Start::for_command(NAME.into(), None, selection, loaded.strict()?, caller)?
        .resolve()?
        .assign(Life::ours()?)
}
