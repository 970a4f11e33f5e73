//! What the shim writes into `config.json`, and how it takes that out again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rungpu_linux::device_filter::{DeviceNumber, Rule};
use rungpu_linux::file::STANDARD_PATH;
use rungpu_linux::user;
use serde_json::{Value, json};

use super::bundle::Bundle;
use super::config::{self, DEVICES, ENV, GROUPS, MOUNTS, POSTSTOP, PRESTART, RULES, STAGES};
use super::engine;
use super::grant::{self, Grant};
use super::json::{self, Json};
use crate::cdi;
use crate::config::Loaded;
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::installation::{CDI_HOOKS, GRANT_FLAG, HOOK_NAME, TIDY_FLAG, sibling};
use crate::plan::Plan;
use crate::request::{Container, HookCall, Reading};

const GPU_HOOKS: [&str; 3] =
    [HOOK_NAME, "nvidia-container-runtime-hook", "nvidia-container-toolkit"];
/// Keeps the entries that we took out of the bundle. It is a variable of our hook and not part of
/// its arguments, which any user can read: Docker gives its GPU hook the daemon's environment.
const REMOVED: &str = "RUNGPU_REMOVED=";

/// The path of an array, an index in it, and the text that stood there.
type Removed = (String, usize, String);

/// How to run the hook.
pub struct Hook {
    pub path: PathBuf,
    /// Never empty: a runtime would then pass on its own.
    pub env: Vec<String>,
}

impl Hook {
    /// Our hook, set to find what this program found.
    pub fn ours(loaded: &Loaded) -> Result<Self> {
        let mut env = vec![format!("PATH={STANDARD_PATH}")];
        if let Some(path) = &loaded.path {
            env.push(format!("{}={}", crate::config::VARIABLE, path.display()));
        }
        if let Some(path) = &loaded.nvidia_path {
            env.push(format!("{}={}", crate::config::nvidia::VARIABLE, path.display()));
        }
        if let Ok(dir) = std::env::var("XDG_RUNTIME_DIR") {
            env.push(format!("XDG_RUNTIME_DIR={dir}"));
        }
        Ok(Self { path: sibling(HOOK_NAME)?, env })
    }
}

impl Bundle {
    /// Undoes what an earlier start changed, and says whether there was anything.
    pub fn revoke(&mut self) -> Result<bool> {
        if !self.text.contains(GRANT_FLAG) {
            return Ok(false);
        }
        let ours = json::remove(&mut self.text, PRESTART, |hook| grant_of(hook).is_some());
        let Some((_, ours)) = ours else { return Ok(false) };
        let (ours, text) = (Json::parse(&ours)?, &mut self.text);
        let added = Grant::parse(&grant_of(&ours).unwrap_or_default())?.added;
        for path in &added.nodes {
            json::remove(text, DEVICES, |device| config::path(device).as_ref() == Some(path));
        }
        let rules = added
            .rules
            .iter()
            .map(|&[major, minor]| (RULES.into(), rule(DeviceNumber { major, minor })));
        for (array, ours) in rules.chain(added.items) {
            json::remove(text, &array, |item| {
                serde_json::from_str(item.text).is_ok_and(|item: Value| item == ours)
            });
        }
        if added.env.is_some() {
            json::remove(text, ENV, |entry| entry.string("") == added.env);
        }
        for list in
            ours.strings("env").filter_map(|entry| Some(entry.strip_prefix(REMOVED)?.to_owned()))
        {
            let list: Vec<Removed> = serde_json::from_str(&list).context(grant::DAMAGED)?;
            for (array, index, item) in list.iter().rev() {
                json::insert(text, array, *index, item)?;
            }
        }
        for (parent, key) in added.parents.iter().rev().filter_map(|path| path.rsplit_once('/')) {
            json::remove(text, parent, |child| child.key() == key && child.children().is_empty());
        }
        Ok(true)
    }

    /// Adds the plan's devices and our hook, which takes the place of any other GPU hook.
    pub fn grant(
        &mut self,
        container: &Container,
        plan: &Plan,
        mut grant: Grant,
        mut hook: Hook,
    ) -> Result<()> {
        let mut removed: Vec<Removed> = Vec::new();
        // The hooks of a maker's CDI spec stay, unless we bring the driver.
        let brings_driver = grant.reading != Reading::Nodes;
        let is_gpu_hook = |hook: &HookCall| {
            hook.is_one_of(&GPU_HOOKS) || brings_driver && hook.is_one_of(&CDI_HOOKS)
        };
        for stage in STAGES.iter().filter(|_| container.hooks.iter().any(is_gpu_hook)) {
            self.take_out(stage, &mut removed, |hook| is_gpu_hook(&config::hook(hook)));
        }

        for node in &plan.withdrawn {
            let (major, minor) = (Some(node.number.major), Some(node.number.minor));
            let allows_it = |rule: Rule| rule.allow && (rule.major, rule.minor) == (major, minor);
            self.take_out(DEVICES, &mut removed, |device| {
                config::path(device).as_ref() == Some(&node.path)
            });
            self.take_out(RULES, &mut removed, |rule| allows_it(config::rule(rule)));
            self.take_out(MOUNTS, &mut removed, |mount| {
                mount.string("destination").is_some_and(|path| node.path == Path::new(&path))
            });
        }

        let hook_path = hook.path.to_str().context("the path of rungpu-hook is not UTF-8")?;
        if brings_driver && engine::may_become_image(container) {
            let args = [HOOK_NAME, "poststop", TIDY_FLAG];
            let entry = json!({"path": hook_path, "args": args, "env": hook.env});
            grant.added.items.push((POSTSTOP.into(), entry));
        }

        // A rootless runtime can neither make nodes nor filter them, and some fail if they are
        // asked to. In a user namespace the runtime binds the host's node of the same path. The
        // hook brings what the runtime cannot.
        let nodes = if user::is_rootless() { &Nodes::default() } else { &plan.nodes };

        let is_reachable = |node: &&DeviceNode| {
            // SELinux does not let a container open a node with the host's label.
            let can_be_bound =
                node.source == node.path && !node.is_for_all && container.mount_label.is_none();
            !container.has_user_namespace || can_be_bound
        };
        let new = nodes.nodes.iter().filter(is_reachable);
        let new = Vec::from_iter(new.filter(|node| !container.nodes.contains(&node.path)));
        let added = &mut grant.added;
        added.nodes = new.iter().map(|node| node.path.clone()).collect();
        added.rules = nodes.numbers().iter().map(|number| [number.major, number.minor]).collect();
        let mut items = vec![
            (DEVICES, listed(new.iter().map(|node| device(node, container.user)))),
            (RULES, listed(nodes.numbers().into_iter().map(rule))),
            (ENV, listed(added.env.iter().map(|entry| json!(entry)))),
        ];
        items.extend(
            grant.added.items.iter().map(|(array, item)| (array.as_str(), item.to_string())),
        );
        items.retain(|(_, text)| !text.is_empty());

        // Every runtime knows `prestart`. An older one would ignore `createRuntime` silently.
        let (spec, arrays) =
            (self.json()?, items.iter().map(|(array, _)| *array).chain([PRESTART]));
        for path in arrays.flat_map(|array| spec.missing(array)) {
            if grant.added.parents.iter().all(|known| known != path) {
                grant.added.parents.push(path.into());
            }
        }
        hook.env.extend((!removed.is_empty()).then(|| format!("{REMOVED}{}", json!(removed))));
        let entry = json!({
            "path": hook_path,
            "args": [HOOK_NAME, "prestart", GRANT_FLAG, serde_json::to_string(&grant)?],
            "env": hook.env,
        });
        items.push((PRESTART, entry.to_string()));
        json::append(&mut self.text, items)
            .with_context(|| format!("cannot update {}", self.spec_path.display()))
    }

    fn take_out(
        &mut self,
        array: &str,
        removed: &mut Vec<Removed>,
        chosen: impl Fn(&Json) -> bool,
    ) {
        while let Some((index, item)) = json::remove(&mut self.text, array, &chosen) {
            removed.push((array.into(), index, item));
        }
    }
}

impl Grant {
    /// Has the runtime apply the mounts, variables and groups of a CDI spec, and run these hooks.
    pub fn add<'a>(&mut self, edits: &cdi::Edits, hooks: impl Iterator<Item = &'a cdi::Hook>) {
        let mut add = |array: &str, item| self.added.items.push((array.into(), item));
        edits.env.iter().for_each(|entry| add(ENV, json!(entry)));
        // Like the engines, we never add the group of root.
        edits
            .additional_gids
            .iter()
            .filter(|gid| **gid != 0)
            .for_each(|gid| add(GROUPS, json!(gid)));
        for cdi::Mount { host_path, container_path, options, kind } in &edits.mounts {
            let kind = kind.as_deref().filter(|kind| !kind.is_empty()).unwrap_or("bind");
            let lacks_bind =
                kind == "bind" && !options.iter().any(|option| option.ends_with("bind"));
            let options = Vec::from_iter(
                options.iter().map(String::as_str).chain(lacks_bind.then_some("rbind")),
            );
            let mount = json!({
                "destination": container_path, "type": kind, "source": host_path, "options": options,
            });
            add(MOUNTS, mount);
        }
        for cdi::Hook { hook_name, path, args, env, timeout } in hooks {
            // Without variables of its own, a hook would be given the image's.
            let env = if env.is_empty() { &vec![format!("PATH={STANDARD_PATH}")] } else { env };
            let entry = [("path", json!(path)), ("args", json!(args)), ("env", json!(env))];
            add(
                &format!("/hooks/{hook_name}"),
                Value::from_iter(entry.into_iter().chain(timeout.map(|t| ("timeout", json!(t))))),
            );
        }
    }
}

fn listed(items: impl Iterator<Item = Value>) -> String {
    Vec::from_iter(items.map(|item| item.to_string())).join(",")
}

fn grant_of(hook: &Json) -> Option<String> {
    match <[String; 4]>::try_from(config::hook(hook).args) {
        Ok([name, _, flag, record]) if name == HOOK_NAME && flag == GRANT_FLAG => Some(record),
        _ => None,
    }
}

/// A node that not everybody may open belongs to the container's user, who has asked for it. It
/// keeps the host's group, which an image that starts as root may give to the user that it becomes.
fn device(node: &DeviceNode, [uid, gid]: [u32; 2]) -> Value {
    let (uid, gid) = match (node.mode & 0o006 == 0o006, node.group) {
        (true, _) => (0, 0),
        (false, 0) => (uid, gid),
        (false, group) => (uid, group),
    };
    json!({
        "path": node.path.to_string_lossy(),
        "type": "c",
        "major": node.number.major,
        "minor": node.number.minor,
        "fileMode": node.mode,
        "uid": uid,
        "gid": gid,
    })
}

fn rule(DeviceNumber { major, minor }: DeviceNumber) -> Value {
    json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Vendor;
    use proptest::prelude::*;

    fn bundle(tree: &Value) -> Bundle {
        let mut bundle = Bundle::default();
        bundle.text = tree.to_string();
        bundle
    }

    fn node(minor: u32) -> DeviceNode {
        let path = PathBuf::from(format!("/dev/nvidia{minor}"));
        DeviceNode::new(path.clone(), path, DeviceNumber { major: 195, minor })
    }

    /// This is what the first release stored. It must open in every later one.
    #[test]
    fn a_bundle_with_record_version_1_is_restored() {
        let record = r#"{"version":1,"devices":["GPU-1"],"lease":"0000000000000000000000000000000f","mode":"plain",
            "spec":"/b/config.json","log":{"file":null,"json":false,"debug":false},
            "added":{"nodes":["/dev/nvidia2"],"rules":[[195,2]],"env":"RUNGPU_ASSIGNED=GPU-1",
                     "parents":["/linux/devices","/process","/process/env","/hooks",
                                "/hooks/prestart"]}}"#;
        let args = ["rungpu-hook", "prestart", "--grant", record];
        let mut bundle = bundle(&json!({
            "linux": {
                "resources": {"devices": [
                    {"allow": false},
                    {"allow": true, "type": "c", "major": 195, "minor": 2, "access": "rwm"},
                ]},
                "devices": [{"path": "/dev/nvidia2", "type": "c", "major": 195, "minor": 2}],
            },
            "process": {"env": ["RUNGPU_ASSIGNED=GPU-1"]},
            "hooks": {"prestart": [{"path": "/usr/bin/rungpu-hook", "args": args}]},
        }));
        assert!(bundle.revoke().unwrap());
        assert_eq!(bundle.text, r#"{"linux":{"resources":{"devices":[{"allow":false}]}}}"#);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn revoking_gives_back_the_document_with_the_users_own_devices(
            theirs in prop::collection::btree_set(0..4u32, 0..3),
            ours in prop::collection::btree_set(0..4u32, 0..4),
            present in prop::sample::subsequence(vec!["linux", "hooks", "x"], 0..=3),
        ) {
            let theirs: Vec<_> = theirs.into_iter().map(node).collect();
            let rules: Value = theirs.iter().map(|node| rule(node.number)).collect();
            let mut tree = json!({
                "linux": {
                    "devices": theirs.iter().map(|n| device(n, [0, 0])).collect::<Value>(),
                    "resources": {"devices": rules},
                },
                "hooks": {"createRuntime": [{"path": "/bin/rungpu-hook"}, {"path": "/bin/true"}]},
                "x": {},
            });
            tree.as_object_mut().unwrap().retain(|key, _| present.contains(&key.as_str()));
            let mut bundle = bundle(&tree);
            let nodes = Nodes { nodes: ours.into_iter().map(node).collect(), ..Nodes::default() };
            let plan = Plan { nodes, ..Plan::default() };
            let hook = Hook { path: "/hook".into(), env: vec!["A=b".into()] };
            let grant = Grant::new(Vendor::Nvidia, Reading::Plain, PathBuf::new(), Default::default());
            bundle.grant(&bundle.container("").unwrap(), &plan, grant, hook).unwrap();
            prop_assert!(bundle.revoke().unwrap());
            prop_assert_eq!(bundle.text, tree.to_string());
        }
    }
}
