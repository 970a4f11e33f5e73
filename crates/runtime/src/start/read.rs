//! From a container to what it asks for.

use anyhow::{Context, Result, bail};

use super::caller::Caller;
use super::{Start, Subject, advice, given_nodes};
use crate::config::{Config, Loaded, overrides};
use crate::gpu::Vendor;
use crate::installation::{CDI_FLAG, CDI_HOOKS, HOOK_NAME};
use crate::logging::TO_USER;
use crate::oci::grant::Grant;
use crate::request::{self, CDI_PREFIX, COUNT, Container, Reading, Request, misspellings};
use crate::share::allocated_by::AllocatedBy;
use crate::share::lease::ledger::Phase;
use crate::{cdi, makes};

/// `None` if the container wants nothing of us. Only otherwise does the config have to be sound.
pub fn read(container: &Container, caller: Caller, loaded: &Loaded) -> Result<Option<Start>> {
    let lenient = loaded.lenient();
    let allocated_by = AllocatedBy::for_container(container, lenient);
    let may_narrow = allocated_by.gives_counts(lenient) || allocated_by.scheduled().is_some();

    let is_hook = matches!(caller.phase, Some(Phase::Held { .. }));
    let applied =
        if is_hook { AppliedCdi::No } else { applied_cdi(container, may_narrow, lenient) };
    let reading = match applied {
        AppliedCdi::No => caller.reading,
        AppliedCdi::WithOurHook if !caller.is_preview() => return Ok(None),
        // Where that hook will serve the container, its nodes still say what it gets.
        AppliedCdi::WithOurHook | AppliedCdi::ForUs => Reading::Cdi,
        AppliedCdi::WithMakersHooks => Reading::Nodes,
    };
    let mut vendors = Vec::new();
    let mut request = None;
    if reading != Reading::Nodes {
        vendors = makes::for_container(container, reading, lenient);
        request = by_variables(container, &vendors, reading, &allocated_by, lenient)?;
    }
    // The hook of a CDI spec of ours takes the lease for that spec's nodes.
    let has_our_cdi_hook = container.hooks.iter().any(|hook| overrides_in(&hook.args).is_some());
    if allocated_by == AllocatedBy::Rungpu && reading != Reading::Cdi && !has_our_cdi_hook {
        request = given_nodes::add_to(request, container, lenient)?;
    }
    let has_count = container.env.filled(COUNT).is_some() && !container.is_sandbox();
    // CDI gives its devices and then sets the list to `void`.
    let has_gpu_nodes = vendors.iter().any(|vendor| container.has_gpu_nodes(*vendor));
    if request.is_none() && has_count && has_gpu_nodes {
        advice::refuse_own_count()?;
    }
    warn_of_idle_variables(container, request.as_ref(), vendors.first().filter(|_| has_count));
    request.map(|request| start_with(request, container, caller, allocated_by, loaded)).transpose()
}

/// The request that the shim has granted, for a hook that was handed nothing.
pub(super) fn read_granted(container: &Container, grant: &Grant, loaded: &Loaded) -> Result<Start> {
    let allocated_by = AllocatedBy::for_container(container, loaded.lenient());
    let request =
        by_variables(container, &[grant.vendor], grant.reading, &allocated_by, loaded.lenient())?;
    let request = request.context(
        "config.json has GPUs that it no longer asks for; run it through rungpu, which takes \
         them out",
    )?;
    start_with(request, container, Caller::hook(grant.reading), allocated_by, loaded)
}

fn start_with(
    mut request: Request,
    container: &Container,
    caller: Caller,
    allocated_by: AllocatedBy,
    loaded: &Loaded,
) -> Result<Start> {
    let mut config = loaded.strict()?.clone();
    let cdi = look_up_cdi_names(&mut request, &mut config)?;
    let subject = Subject::Container(container.clone().into());
    Ok(Start { cdi, ..Start::new(subject, request, &config, caller, allocated_by) })
}

/// Whether the engine has applied a CDI spec to the bundle.
enum AppliedCdi {
    No,
    /// It has, and we take the place of the spec's hooks.
    ForUs,
    /// It has, and the spec's hook is one of ours that does all of the work.
    WithOurHook,
    /// It has, and the spec and its hooks bring the driver. Only the lease is left to us.
    WithMakersHooks,
}

/// `may_narrow` says whether the config can leave a container fewer GPUs than the spec gave it.
fn applied_cdi(container: &Container, may_narrow: bool, config: &Config) -> AppliedCdi {
    if let Some(overrides) = container.hooks.iter().find_map(|hook| overrides_in(&hook.args)) {
        // Only that hook knows which driver the spec was written for.
        return if overrides.is_empty() { AppliedCdi::ForUs } else { AppliedCdi::WithOurHook };
    }
    // Our specs and NVIDIA's set the list to `void`, even one that has no hooks.
    let is_given = |vendor: Vendor| {
        container.has_void_list(vendor)
            && container.has_gpu_nodes(vendor)
            && makes::served(config).contains(&vendor)
    };
    let may_choose = may_narrow || request::asks_without_list(&container.env);
    let has_choice = may_choose && Vendor::ALL.into_iter().any(is_given);
    let nvidias = Vec::from_iter(container.hooks.iter().filter(|hook| hook.is_one_of(&CDI_HOOKS)));
    if has_choice || nvidias.iter().any(|hook| !hook.path.exists()) {
        return AppliedCdi::ForUs;
    }
    // An engine that knows CDI has acted on the annotations already, and left them.
    if !nvidias.is_empty() && container.cdi_annotations(CDI_PREFIX).next().is_some() {
        return AppliedCdi::WithMakersHooks;
    }
    AppliedCdi::No
}

/// If these are the arguments of our hook in a CDI spec, those that change the config.
fn overrides_in(args: &[String]) -> Option<&[String]> {
    match args {
        [_, _, flag, overrides @ ..] if flag == CDI_FLAG => Some(overrides),
        _ => None,
    }
}

/// What it asks of the one of these vendors of which it asks anything.
fn by_variables(
    container: &Container,
    vendors: &[Vendor],
    reading: Reading,
    allocated_by: &AllocatedBy,
    config: &Config,
) -> Result<Option<Request>> {
    let mut requests = Vec::new();
    for &vendor in vendors {
        requests.extend(makes::read(vendor, container, reading, &config.policy)?);
    }
    if let [one, other, ..] = &requests[..] {
        let [one, other] = [one, other].map(|request| request.vendor.names());
        let fix = match reading {
            Reading::Cdi => "give it the CDI devices of only one".into(),
            _ => format!("set {} or {} to `void`", one.variable, other.variable),
        };
        bail!(
            "the container asks for {}'s GPUs and for {}'s, but it can have those of only one make; {fix}",
            one.title,
            other.title
        );
    }
    let request = requests.pop();
    match &request {
        Some(Request { selection, nvidia, .. }) => {
            let capabilities = nvidia.capabilities;
            log::debug!("{} asks for {:?} with {capabilities}", selection.origin, selection.devices)
        }
        None => log::debug!("the container asks for no GPU"),
    }
    match allocated_by.scheduled() {
        Some(scheduled) => scheduled.request(request, container, reading, config),
        None => Ok(request),
    }
}

/// `counted` is the vendor whose GPUs its count is of, if it has one.
fn warn_of_idle_variables(
    container: &Container,
    request: Option<&Request>,
    counted: Option<&Vendor>,
) {
    for warning in misspellings(&container.env) {
        log::warn!(target: TO_USER, "{warning}");
    }
    let admits_a_gpu = request.is_some_and(|request| {
        !request.selection.devices.is_none() || request.has_nodes() || !request.cdi_names.is_empty()
    });
    if let Some(vendor) = counted
        && !admits_a_gpu
    {
        log::warn!(
            target: TO_USER,
            "{COUNT} has no effect, because {} admits no GPU; set that to `all`",
            vendor.names().variable
        );
    }
}

/// A CDI name stands for the nodes that its spec lists, and for the driver that the spec was
/// written for.
fn look_up_cdi_names(request: &mut Request, config: &mut Config) -> Result<cdi::Edits> {
    if request.cdi_names.is_empty() {
        return Ok(cdi::Edits::default());
    }
    let edits = cdi::edits_for(&request.cdi_names, &config.policy.cdi_spec_dirs)?;
    let inside = edits.device_nodes.iter().map(|node| &node.path);
    let on_host = edits.device_nodes.iter().flat_map(|node| &node.host_path);
    request.nodes = inside.chain(on_host).cloned().collect();
    let mut ours = edits.hooks.iter().filter(|hook| hook.path.ends_with(HOOK_NAME));
    if let Some(arguments) = ours.find_map(|hook| overrides_in(&hook.args)) {
        overrides::apply(arguments, config)?;
    }
    Ok(edits)
}
