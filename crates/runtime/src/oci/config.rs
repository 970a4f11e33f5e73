//! What `config.json` says about a container. We look only at what we need, and leave it to the
//! runtime to judge the rest.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rungpu_linux::device_filter::{self, BLOCK, CHARACTER, DeviceNumber, MKNOD, READ, Rule, WRITE};
use rungpu_linux::devices::Majors;
use rungpu_linux::user;

use super::json::Json;
use crate::gpu::{Minor, Vendor};
use crate::request::{Container, Environment, HookCall, Mount};

pub const DEVICES: &str = "/linux/devices";
pub const RULES: &str = "/linux/resources/devices";
pub const MOUNTS: &str = "/mounts";
pub const GROUPS: &str = "/process/user/additionalGids";
pub const ENV: &str = "/process/env";
pub const PRESTART: &str = "/hooks/prestart";
pub const POSTSTOP: &str = "/hooks/poststop";
/// The stages at which a hook can give a container its GPUs.
pub const STAGES: [&str; 3] = [PRESTART, "/hooks/createRuntime", "/hooks/createContainer"];

pub fn read(spec: &Json, bundle: &Path) -> Container {
    let annotations = spec.all("/annotations").into_iter().flat_map(Json::children);
    let annotations = annotations.filter_map(|text| Some((text.key().into(), text.string("")?)));
    let has_type = |item: &Json, kind| item.string("type").is_some_and(|its| its == kind);
    let namespaces = spec.items("/linux/namespaces");
    let stages = STAGES.into_iter().chain([POSTSTOP]);
    let mut container = Container {
        bundle: bundle.into(),
        root: spec.string("/root/path").map(|path| bundle.join(path)),
        env: Environment::new(spec.strings(ENV)),
        privileged: spec.strings("/process/capabilities/bounding").any(|c| c == "CAP_SYS_ADMIN"),
        annotations: annotations.collect(),
        mounts: spec.items(MOUNTS).iter().filter_map(|item| mount(item, bundle)).collect(),
        nodes: spec.items(DEVICES).iter().filter_map(path).collect(),
        renamed_nodes: renamed_nodes(spec.items(DEVICES)),
        device_rules: spec.items(RULES).iter().map(rule).collect(),
        hooks: stages.flat_map(|stage| spec.items(stage)).map(hook).collect(),
        mount_label: spec.string("/linux/mountLabel").filter(|label| !label.is_empty()),
        has_terminal: spec.is_true("/process/terminal"),
        user: ["/process/user/uid", "/process/user/gid"].map(|id| spec.number(id).unwrap_or(0)),
        has_user_namespace: namespaces.iter().any(|ns| has_type(ns, "user")),
        lacks_mount_namespace: !namespaces.iter().any(|ns| has_type(ns, "mount")),
        ..Container::default()
    };
    let masked =
        ["/linux/maskedPaths", "/linux/readonlyPaths"].iter().flat_map(|list| spec.strings(list));
    let mut covered = masked
        .map(PathBuf::from)
        .chain(container.mounts.iter().map(|mount| mount.destination.clone()));
    container.has_uncovered_proc =
        !covered.any(|path| path.parent().is_some_and(|dir| dir.starts_with("/proc")));
    add_bound_nodes(&mut container);
    container
}

/// A rootless engine cannot have nodes made, so it has the host's bound in.
fn add_bound_nodes(container: &mut Container) {
    for Mount { destination, bound, .. } in &container.mounts {
        let Some(source) = bound.as_ref().filter(|source| source.starts_with("/dev")) else {
            continue;
        };
        let Some(node) = fs::metadata(source).ok().filter(|it| it.file_type().is_char_device())
        else {
            continue;
        };
        let may_open = device_filter::allows(&container.device_rules, DeviceNumber::of(&node));
        if may_open || user::is_rootless() {
            container.nodes.push(destination.clone());
            container.renamed_nodes.insert(destination.clone(), source.clone());
        }
    }
}

pub fn path(entry: &Json) -> Option<PathBuf> {
    entry.string("path").map(PathBuf::from)
}

/// The host's path for each node that is a GPU's under another name, or has a GPU's name and is not.
fn renamed_nodes(devices: &[Json]) -> BTreeMap<PathBuf, PathBuf> {
    // Most containers have no node that makes us read this.
    let majors = LazyCell::new(|| Majors::read().ok());
    let mut renamed = BTreeMap::new();
    for device in devices {
        let Some(inside) = path(device) else { continue };
        let Some(number) = character_number(device) else { continue };
        let minor_in_name = Vendor::ALL.into_iter().find_map(|vendor| vendor.minor_of(&inside));
        if minor_in_name == Some(Minor(number.minor)) {
            continue;
        }
        if let Some(node) = majors.as_ref().and_then(|majors| node_of_gpu(number, majors)) {
            renamed.insert(inside, node);
        } else if minor_in_name.is_some() {
            renamed.insert(inside, format!("/dev/char/{number}").into());
        }
    }
    renamed
}

fn character_number(device: &Json) -> Option<DeviceNumber> {
    let number = DeviceNumber { major: device.number("major")?, minor: device.number("minor")? };
    Some(number).filter(|_| device.string("type").is_none_or(|kind| kind != "b"))
}

/// The host's node of the GPU with this number.
fn node_of_gpu(number: DeviceNumber, majors: &Majors) -> Option<PathBuf> {
    let has_major = |vendor: &Vendor| majors.of(vendor.names().node_drivers) == Some(number.major);
    let vendor = Vendor::ALL.into_iter().find(has_major)?;
    let is_a_gpu = vendor.names().node_minors.contains(&number.minor);
    is_a_gpu.then(|| vendor.node(Minor(number.minor)).into())
}

pub fn hook(hook: &Json) -> HookCall {
    HookCall { path: path(hook).unwrap_or_default(), args: hook.strings("args").collect() }
}

pub fn rule(rule: &Json) -> Rule {
    let [kind, access] = ["type", "access"].map(|key| rule.string(key).unwrap_or_default());
    let letters = [('m', MKNOD), ('r', READ), ('w', WRITE)].into_iter();
    let given = letters.filter(|(letter, _)| access.is_empty() || access.contains(*letter));
    Rule {
        allow: rule.get("allow").is_some_and(|allow| allow.text == "true"),
        kind: [("b", BLOCK), ("c", CHARACTER)].into_iter().find(|k| k.0 == kind).map(|k| k.1),
        major: rule.number("major"),
        minor: rule.number("minor"),
        access: given.map(|(_, bit)| bit).sum(),
    }
}

fn mount(mount: &Json, bundle: &Path) -> Option<Mount> {
    let kind = mount.string("type").unwrap_or_default();
    let is_bind = kind == "bind" || mount.strings("options").any(|o| o == "bind" || o == "rbind");
    Some(Mount {
        destination: Path::new("/").join(mount.string("destination")?),
        is_tmpfs: kind == "tmpfs" && !is_bind,
        bound: mount.string("source").filter(|_| is_bind).map(|source| bundle.join(source)),
    })
}
