//! What the shim writes into `config.json`, and how it takes that out again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::bundle::Bundle;
use super::grant::{Added, Grant};
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::linux::device_filter::DeviceNumber;

pub const HOOK_NAME: &str = "rungpu-hook";
pub const GRANT_FLAG: &str = "--grant";
/// Tells the hook that the nodes in the bundle are the request.
pub const CDI_FLAG: &str = "--cdi";

const DEVICES: &str = "/linux/devices";
const RULES: &str = "/linux/resources/devices";
const PRESTART: &str = "/hooks/prestart";
const ENV: &str = "/process/env";
const GPU_HOOKS: [&str; 3] =
    [HOOK_NAME, "nvidia-container-runtime-hook", "nvidia-container-toolkit"];
/// Those that the CDI specs of NVIDIA's tools name.
const CDI_HOOKS: [&str; 2] = ["nvidia-ctk", "nvidia-cdi-hook"];
const CREATE_RUNTIME: &str = "/hooks/createRuntime";
const CREATE_CONTAINER: &str = "/hooks/createContainer";

/// How to run the hook.
pub struct Hook {
    pub path: PathBuf,
    /// Never empty: a runtime would then pass on its own.
    pub env: Vec<String>,
}

impl Bundle {
    /// Takes out what an earlier start added, and says whether there was anything.
    pub fn revoke(&mut self) -> Result<bool> {
        let Some(record) = self.items(PRESTART).iter().find_map(grant_of) else {
            return Ok(false);
        };
        let added = Grant::parse(record)?.added;
        self.is_edited = true;
        self.remove_last(PRESTART, |hook| grant_of(hook).is_some());
        for path in &added.nodes {
            self.remove_last(DEVICES, |device| path_of(device) == Some(path));
        }
        for &[major, minor] in &added.rules {
            let ours = rule(DeviceNumber { major, minor });
            self.remove_last(RULES, |rule| *rule == ours);
        }
        if let Some(ours) = &added.env {
            self.remove_last(ENV, |entry| entry == ours);
        }
        for pointer in added.parents.iter().rev() {
            self.remove_if_empty(pointer);
        }
        Ok(true)
    }

    /// Whether the engine has applied a CDI spec for GPUs, ours or NVIDIA's.
    pub fn has_cdi_hooks(&self) -> bool {
        let is_ours = |hook: &Value| hook.pointer("/args/2").is_some_and(|flag| flag == CDI_FLAG);
        self.items(CREATE_RUNTIME).iter().any(is_ours)
            || self.items(CREATE_CONTAINER).iter().any(|hook| is_one_of(hook, &CDI_HOOKS))
    }

    /// Whether the engine has applied a CDI spec whose hooks are NVIDIA's, on a host without them.
    pub fn has_orphaned_cdi_hooks(&self) -> bool {
        let is_orphan =
            |hook: &Value| is_one_of(hook, &CDI_HOOKS) && !path_of(hook).is_some_and(Path::exists);
        self.items(CREATE_CONTAINER).iter().any(is_orphan)
    }

    /// For `explain`, which never saves.
    pub fn add_variables(&mut self, entries: &[String]) -> Result<()> {
        let entries = entries.iter().map(|entry| entry.as_str().into()).collect();
        self.append(ENV, entries, &mut Added::default())
    }

    /// Adds the devices and our hook, which takes the place of any other GPU hook.
    pub fn grant(&mut self, mut grant: Grant, nodes: &Nodes, hook: Hook) -> Result<()> {
        self.is_edited = true;
        let added = &mut grant.added;
        let listed = Vec::from_iter(self.items(DEVICES).iter().filter_map(path_of));
        // In a user namespace the runtime binds the host's node of the same path. The hook brings
        // those that are elsewhere.
        let (binds, user) = (self.has_user_namespace(), self.user());
        let is_reachable = |node: &&DeviceNode| !binds || node.source == node.path;
        let new = nodes.nodes.iter().filter(is_reachable);
        let new = Vec::from_iter(new.filter(|node| !listed.contains(&node.path.as_path())));
        let numbers = nodes.numbers();
        added.nodes = new.iter().map(|node| node.path.clone()).collect();
        added.rules = numbers.iter().map(|number| [number.major, number.minor]).collect();
        self.append(DEVICES, new.iter().map(|node| device(node, user)).collect(), added)?;
        self.append(RULES, numbers.into_iter().map(rule).collect(), added)?;
        self.append(ENV, added.env.iter().map(|entry| entry.as_str().into()).collect(), added)?;
        for stage in [PRESTART, CREATE_RUNTIME, CREATE_CONTAINER] {
            if let Some(Value::Array(hooks)) = self.tree.pointer_mut(stage) {
                hooks.retain(|hook| !is_one_of(hook, &GPU_HOOKS) && !is_one_of(hook, &CDI_HOOKS));
            }
        }
        // Every runtime knows `prestart`. An older one would ignore `createRuntime` silently.
        let hooks = self.array(PRESTART, added)?;
        hooks.push(json!({
            "path": hook.path.to_str().context("the path of rungpu-hook is not UTF-8")?,
            "args": [HOOK_NAME, "prestart", GRANT_FLAG, serde_json::to_string(&grant)?],
            "env": hook.env,
        }));
        Ok(())
    }

    fn append(&mut self, pointer: &str, items: Vec<Value>, added: &mut Added) -> Result<()> {
        if !items.is_empty() {
            self.array(pointer, added)?.extend(items);
        }
        Ok(())
    }

    /// The array at `pointer`, which is created with its parents if it is missing or `null`.
    fn array(&mut self, pointer: &str, added: &mut Added) -> Result<&mut Vec<Value>> {
        let wrong_type = || format!("{}: {pointer} is not an array", self.spec_path.display());
        let (mut value, mut here) = (&mut self.tree, String::new());
        for key in pointer.split('/').skip(1) {
            here = format!("{here}/{key}");
            value =
                value.as_object_mut().with_context(wrong_type)?.entry(key).or_insert(Value::Null);
            if value.is_null() {
                *value = if here == pointer { json!([]) } else { json!({}) };
                added.parents.push(here.clone());
            }
        }
        value.as_array_mut().with_context(wrong_type)
    }

    fn remove_last(&mut self, pointer: &str, is_ours: impl Fn(&Value) -> bool) {
        if let Some(Value::Array(items)) = self.tree.pointer_mut(pointer)
            && let Some(index) = items.iter().rposition(is_ours)
        {
            items.remove(index);
        }
    }

    fn remove_if_empty(&mut self, pointer: &str) {
        if let Some((parent, key)) = pointer.rsplit_once('/')
            && let Some(Value::Object(parent)) = self.tree.pointer_mut(parent)
            && parent.get(key).is_some_and(|v| *v == json!([]) || *v == json!({}))
        {
            parent.shift_remove(key);
        }
    }
}

fn grant_of(hook: &Value) -> Option<&str> {
    match hook.get("args")?.as_array()?.as_slice() {
        [name, _, flag, record] if name == HOOK_NAME && flag == GRANT_FLAG => record.as_str(),
        _ => None,
    }
}

fn is_one_of(hook: &Value, programs: &[&str]) -> bool {
    let name = path_of(hook).and_then(Path::file_name);
    name.is_some_and(|name| programs.iter().any(|known| name == *known))
}

fn path_of(entry: &Value) -> Option<&Path> {
    entry.get("path")?.as_str().map(Path::new)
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
    use proptest::prelude::*;

    fn node(minor: u32) -> DeviceNode {
        let path = PathBuf::from(format!("/dev/nvidia{minor}"));
        DeviceNode {
            source: path.clone(),
            path,
            number: DeviceNumber { major: 195, minor },
            mode: 0o666,
            group: 0,
            alias: None,
        }
    }

    /// This is what the first release stored. It must open in every later one.
    #[test]
    fn a_bundle_with_record_version_1_is_restored() {
        let record = r#"{"version":1,"devices":["GPU-1"],"lease":"0f","mode":"plain",
            "spec":"/b/config.json","log":{"file":null,"json":false,"debug":false},
            "added":{"nodes":["/dev/nvidia2"],"rules":[[195,2]],"env":"RUNGPU_ASSIGNED=GPU-1",
                     "parents":["/linux/devices","/process","/process/env","/hooks",
                                "/hooks/prestart"]}}"#;
        let args = ["rungpu-hook", "prestart", "--grant", record];
        let mut bundle = Bundle::of(json!({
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
        assert_eq!(bundle.tree, json!({"linux": {"resources": {"devices": [{"allow": false}]}}}));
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
                "hooks": {"prestart": [{"path": "/bin/true"}]},
                "x": {},
            });
            tree.as_object_mut().unwrap().retain(|key, _| present.contains(&key.as_str()));
            let mut bundle = Bundle::of(tree.clone());
            let nodes = Nodes { nodes: ours.into_iter().map(node).collect(), ..Nodes::default() };
            let hook = Hook { path: "/hook".into(), env: vec!["A=b".into()] };
            let grant = Grant::new(Vec::new(), None, PathBuf::new(), Default::default());
            bundle.grant(grant, &nodes, hook).unwrap();
            prop_assert!(bundle.revoke().unwrap());
            prop_assert_eq!(bundle.tree.to_string(), tree.to_string());
        }
    }
}
