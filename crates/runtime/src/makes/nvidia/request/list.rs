//! Finding a container's list of GPUs. It can be in annotations, in mounts or in variables, and the
//! host's policy says which of those count.

use anyhow::{Result, bail, ensure};

use crate::gpu::Vendor;
use crate::request::{CDI_PREFIX, Container, DEVICE_MOUNTS, DeviceList, List, Policy, is_cdi_name};
use crate::text::Quoted;

pub const IMEX_CHANNELS: &str = "NVIDIA_IMEX_CHANNELS";
const CDI_ANNOTATIONS: &str = "a CDI annotation";
const BUILT_IN_KIND: &str = "runtime.nvidia.com/gpu";

/// Whether it names NVIDIA's GPUs in a way that is no other vendor's.
pub fn is_asked_for(container: &Container, policy: &Policy) -> bool {
    let by_variables = match container.env.list(Vendor::Nvidia.names().variable) {
        Some(items) => !DeviceList::is_void(&items),
        None => container.env.legacy_cuda().is_some(),
    };
    by_variables || outside_variables(container, policy).is_some()
}

/// Whether its user has asked for them. An image for several makes says `all` by itself.
pub fn is_insisted_on(container: &Container, policy: &Policy) -> bool {
    let names = Vendor::Nvidia.names();
    let has_gpus_flag = container.hooks.iter().any(|it| it.is_one_of(&[names.docker_looks_for]));
    let items = container.env.list(names.variable).unwrap_or_default();
    let is_keyword = |item: &&str| ["all", "none"].iter().any(|it| item.eq_ignore_ascii_case(it));
    has_gpus_flag || !items.iter().all(is_keyword) || outside_variables(container, policy).is_some()
}

/// `None` if the container wants nothing of the driver.
pub fn of<'a>(container: &'a Container, policy: &Policy) -> Result<Option<List<'a>>> {
    let list = match outside_variables(container, policy) {
        Some(list) => Some(list).filter(|list| !DeviceList::is_void(&list.items)),
        None => in_variables(container, policy).filter(|list| list.counts(container, policy)),
    };
    let Some(list) = list else { return Ok(None) };
    let origin = list.origin;
    let is_from_kubelet =
        origin == DEVICE_MOUNTS || origin == CDI_ANNOTATIONS && container.pod().is_some();
    if !policy.accept_cdi_names
        && !is_from_kubelet
        && let Some(name) = split_off_cdi(&list.items, "").0.first()
    {
        bail!(
            "{origin} names the CDI device {}, which this host forbids (accept-cdi-names in \
             rungpu's config); give it to the engine, with --device",
            Quoted(name)
        );
    }
    let is_variable = origin != DEVICE_MOUNTS && origin != CDI_ANNOTATIONS;
    for name in split_off_cdi(&list.items, "").0.iter().filter(|_| is_variable) {
        let kind = name.split('=').next().unwrap_or_default();
        ensure!(
            policy.lets_variables_name(kind),
            "{origin} names the CDI device {}, and an image could have set that; give it to the \
             engine with --device, or add {} to cdi-kinds under [policy] in rungpu's config",
            Quoted(name),
            Quoted(kind)
        );
    }
    Ok(Some(list))
}

fn outside_variables<'a>(container: &'a Container, policy: &Policy) -> Option<List<'a>> {
    let annotated = annotated(container, policy);
    if !annotated.is_empty() {
        return Some(List { origin: CDI_ANNOTATIONS, items: annotated });
    }
    let mounted = Vec::from_iter(mounted(container, policy).filter(|id| !is_channel(id)));
    (!mounted.is_empty()).then_some(List { origin: DEVICE_MOUNTS, items: mounted })
}

fn in_variables<'a>(container: &'a Container, policy: &Policy) -> Option<List<'a>> {
    let legacy = container.env.legacy_cuda();
    List::in_variables(Vendor::Nvidia, container, policy)
        .or(legacy.map(|_| List { origin: "CUDA_VERSION", items: vec!["all"] }))
}

/// The IMEX channels that it asks for. Mounts come before the variable, as they do for GPUs.
pub fn imex_channels<'a>(container: &'a Container, policy: &Policy) -> Vec<&'a str> {
    if !policy.accept_imex_channels {
        return Vec::new();
    }
    let mounted = Vec::from_iter(mounted(container, policy).filter(|id| is_channel(id)));
    if mounted.is_empty() && policy.accepts_variables_of(container) {
        return container.env.list(IMEX_CHANNELS).unwrap_or_default();
    }
    mounted
}

fn annotated<'a>(container: &'a Container, policy: &Policy) -> Vec<&'a str> {
    // The kubelet writes these annotations. Elsewhere they may be the image's own.
    if container.pod().is_none() && !policy.accepts_variables_of(container) {
        return Vec::new();
    }
    let mut names = Vec::new();
    for prefix in &policy.cdi_annotation_prefixes {
        // Other vendors' names under the standard prefix are the engine's business.
        let is_ours = |name: &&str| prefix != CDI_PREFIX || is_nvidias_cdi_name(name);
        names.extend(container.cdi_annotations(prefix).filter(is_ours));
    }
    names
}

fn mounted<'a>(container: &'a Container, policy: &Policy) -> impl Iterator<Item = &'a str> {
    policy.accept_volume_mounts.then(|| container.device_mounts()).into_iter().flatten()
}

fn is_channel(mount: &str) -> bool {
    mount.starts_with("imex/")
}

/// Whether an item is `<vendor>/<class>=<name>`, with NVIDIA as the vendor.
fn is_nvidias_cdi_name(item: &str) -> bool {
    let vendor =
        item.split_once('=').and_then(|(kind, _)| kind.split_once('/')).map(|(vendor, _)| vendor);
    vendor
        .is_some_and(|vendor| format!(".{}", vendor.to_ascii_lowercase()).ends_with(".nvidia.com"))
}

/// The CDI names among the items, each as `<kind>=<name>`, and the rest.
pub fn split_off_cdi<'a>(items: &[&'a str], default_kind: &str) -> (Vec<String>, Vec<&'a str>) {
    let (mut names, mut rest) = (Vec::new(), Vec::new());
    for &item in items {
        // As volume mounts they may also be `cdi/<vendor>/<class>/<name>`.
        let pair = match item.strip_prefix("cdi/") {
            Some(path) => path.split_once('=').or_else(|| path.rsplit_once('/')),
            None => item.split_once('=').filter(|_| is_cdi_name(item)),
        };
        match pair {
            // This kind has no spec file: NVIDIA's runtime makes it up.
            Some((kind, name)) if kind.eq_ignore_ascii_case(BUILT_IN_KIND) => rest.push(name),
            Some((kind, name)) => names.push(format!("{kind}={name}")),
            None if ["", BUILT_IN_KIND].contains(&default_kind)
                || item.eq_ignore_ascii_case("none") =>
            {
                rest.push(item)
            }
            None => names.push(format!("{default_kind}={item}")),
        }
    }
    (names, rest)
}
