//! A bundle's `config.json`.
//!
//! It is someone else's document, so it stays a JSON tree: we look only at what we need, and
//! leave it to the runtime to judge the rest.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::file;
use crate::format::device_filter::DeviceNumber;
use crate::format::text;
use crate::request::{Asker, DEVICE_MOUNTS, Environment};

pub const SPEC_NAME: &str = "config.json";
const MAX_SIZE: usize = 16 << 20;

pub struct Bundle {
    pub dir: PathBuf,
    pub spec_path: PathBuf,
    pub(super) tree: Value,
    /// The tree as it is on disk, from the first edit on.
    pub(super) saved: Option<Value>,
}

/// One of the mounts that the runtime makes.
pub struct Mount<'a> {
    pub destination: &'a Path,
    pub fs_type: &'a str,
    /// The host's file, for a bind mount.
    pub bound: Option<PathBuf>,
}

impl Bundle {
    /// `spec` is the name of the configuration, relative to the bundle.
    pub fn open(dir: &Path, spec: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir).context("cannot find the bundle")?;
        let spec_path = dir.join(spec);
        let shown = spec_path.display();
        let bytes = File::open(&spec_path)
            .and_then(|file| file::read_limited(file, MAX_SIZE))
            .with_context(|| format!("cannot read {shown}"))?;
        let tree: Value = serde_json::from_str(&text::decode(&bytes))
            .with_context(|| format!("{shown} is not valid JSON"))?;
        ensure!(tree.is_object(), "{shown} is not a JSON object");
        Ok(Self { dir, spec_path, tree, saved: None })
    }

    /// If the tree has changed, replaces the file or the one that it links to. That keeps its
    /// owner and mode.
    pub fn save(&self) -> Result<()> {
        if self.saved.as_ref().is_none_or(|saved| *saved == self.tree) {
            return Ok(());
        }
        let save = || {
            let path = fs::canonicalize(&self.spec_path)?;
            let mut json = serde_json::to_vec_pretty(&self.tree)?;
            json.push(b'\n');
            file::replace(&path, &json, Some(&fs::metadata(&path)?))
        };
        save().with_context(|| format!("cannot update {}", self.spec_path.display()))
    }

    pub fn asker(&self) -> Asker<'_> {
        let device_mounts = self.mounts().filter_map(|mount| {
            let id = mount.destination.strip_prefix(DEVICE_MOUNTS).ok()?.to_str()?;
            (mount.bound? == Path::new("/dev/null") && !id.is_empty()).then_some(id)
        });
        Asker {
            env: Environment::new(self.strings("/process/env")),
            privileged: self
                .strings("/process/capabilities/bounding")
                .any(|c| c == "CAP_SYS_ADMIN"),
            device_mounts: device_mounts.collect(),
            under_kubernetes: self.pod().is_some(),
            is_sandbox: self.annotation(&[
                "io.kubernetes.cri.container-type",
                "io.kubernetes.cri-o.ContainerType",
            ]) == Some("sandbox"),
        }
    }

    /// The container as its user knows it, as far as the bundle tells.
    pub fn label(&self, id: &str) -> String {
        match (self.pod(), self.annotation(&["nerdctl/name"])) {
            (Some((namespace, pod)), _) => format!("{namespace}/{pod}"),
            (None, Some(name)) => name.to_owned(),
            // Engines show their ids cut to this length.
            (None, None) if id.len() == 64 => id.chars().take(12).collect(),
            (None, None) => id.to_owned(),
        }
    }

    /// A number that stands for the configuration's path, however that is spelled.
    pub fn key(&self) -> u64 {
        let mut sum = DefaultHasher::new();
        fs::canonicalize(&self.spec_path).ok().hash(&mut sum);
        sum.finish()
    }

    /// Whether the runtime is told to put the node of a GPU into the container.
    pub fn has_gpu_nodes(&self) -> bool {
        let is_gpu = |path: &Path| {
            path.to_str()
                .and_then(|p| text::number::<u32>(p.strip_prefix("/dev/nvidia")?))
                .is_some()
        };
        let mut listed =
            self.items("/linux/devices").iter().filter_map(|device| device.get("path")?.as_str());
        listed.any(|path| is_gpu(Path::new(path)))
            || self.mounts().filter_map(|mount| mount.bound).any(|path| is_gpu(&path))
    }

    /// Whether the last cgroup rule about opening this device allows it.
    pub fn allows(&self, number: DeviceNumber) -> bool {
        let applies = |rule: &&Value| {
            let text = |key| rule.get(key).and_then(Value::as_str).unwrap_or_default();
            let fits = |key, ours: u32| {
                rule.get(key).and_then(Value::as_u64).is_none_or(|n| n == u64::from(ours))
            };
            text("type") != "b"
                && text("access") != "m"
                && fits("major", number.major)
                && fits("minor", number.minor)
        };
        let last = self.items("/linux/resources/devices").iter().rfind(applies);
        last.is_some_and(|rule| rule.get("allow") == Some(&Value::Bool(true)))
    }

    /// The container's root on the host, without links.
    pub fn rootfs(&self) -> Result<PathBuf> {
        let path = self.string("/root/path");
        let path =
            path.with_context(|| format!("{} has no root.path", self.spec_path.display()))?;
        let path = self.dir.join(path);
        let real =
            fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()))?;
        ensure!(
            real != Path::new("/"),
            "root.path is the host's own root, which rungpu does not change"
        );
        Ok(real)
    }

    pub fn mounts(&self) -> impl Iterator<Item = Mount<'_>> {
        self.items("/mounts").iter().filter_map(|mount| {
            let text = |key| mount.get(key).and_then(Value::as_str);
            let options = mount.get("options").and_then(Value::as_array);
            let fs_type = text("type").unwrap_or_default();
            let bind = options.into_iter().flatten().any(|o| o == "bind" || o == "rbind");
            Some(Mount {
                destination: Path::new(text("destination")?),
                bound: text("source")
                    .filter(|_| bind || fs_type == "bind")
                    .map(|s| self.dir.join(s)),
                fs_type,
            })
        })
    }

    pub fn mount_label(&self) -> Option<&str> {
        self.string("/linux/mountLabel").filter(|label| !label.is_empty())
    }

    /// The user and group of the container's process.
    pub fn user(&self) -> [u32; 2] {
        let id = |pointer| u32::try_from(self.tree.pointer(pointer)?.as_u64()?).ok();
        ["/process/user/uid", "/process/user/gid"].map(|pointer| id(pointer).unwrap_or(0))
    }

    pub fn has_user_namespace(&self) -> bool {
        let is_user = |namespace: &Value| namespace.get("type").is_some_and(|t| t == "user");
        self.items("/linux/namespaces").iter().any(is_user)
    }

    pub(super) fn items(&self, pointer: &str) -> &[Value] {
        self.tree.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// Its namespace and name, as containerd or CRI-O give them.
    fn pod(&self) -> Option<(&str, &str)> {
        let namespace = self
            .annotation(&["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"]);
        namespace
            .zip(self.annotation(&["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]))
    }

    fn annotation(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.tree.get("annotations")?.get(name)?.as_str())
    }

    fn string(&self, pointer: &str) -> Option<&str> {
        self.tree.pointer(pointer)?.as_str()
    }

    fn strings(&self, pointer: &str) -> impl Iterator<Item = &str> {
        self.items(pointer).iter().filter_map(Value::as_str)
    }
}
