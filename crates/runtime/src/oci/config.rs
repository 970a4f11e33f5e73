//! What `config.json` says about a container. We look only at what we need, and leave it to the
//! runtime to judge the rest.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rungpu_linux::device_filter::{BLOCK, CHARACTER, MKNOD, READ, Rule, WRITE};

use super::json::Json;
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
    // A rootless engine cannot have nodes made, so it has the host's bound in.
    let is_node = |path: &&Path| {
        path.starts_with("/dev")
            && fs::metadata(path).is_ok_and(|file| file.file_type().is_char_device())
    };
    container.nodes.extend(Vec::from_iter(container.bound().filter(is_node).map(PathBuf::from)));
    container
}

pub fn path(entry: &Json) -> Option<PathBuf> {
    entry.string("path").map(PathBuf::from)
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
