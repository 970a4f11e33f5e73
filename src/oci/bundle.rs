//! A bundle's `config.json`.
//!
//! It is someone else's document, so it stays a JSON tree: we look only at what we need, and
//! leave it to the runtime to judge the rest.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::linux::device_filter::{BLOCK, CHARACTER, MKNOD, READ, Rule, WRITE};
use crate::linux::file;
use crate::request::{Asker, DEVICE_MOUNTS, Environment};
use crate::text;

pub const SPEC_NAME: &str = "config.json";
const MAX_SIZE: usize = 16 << 20;

pub struct Bundle {
    pub dir: PathBuf,
    pub spec_path: PathBuf,
    pub(super) tree: Value,
    /// The file as it is on disk.
    text: Vec<u8>,
    pub(super) is_edited: bool,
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
        let bytes =
            file::read(&spec_path, MAX_SIZE).with_context(|| format!("cannot read {shown}"))?;
        let tree: Value = serde_json::from_str(&text::decode(&bytes))
            .with_context(|| format!("{shown} is not valid JSON"))?;
        ensure!(tree.is_object(), "{shown} is not a JSON object");
        Ok(Self { dir, spec_path, tree, text: bytes, is_edited: false })
    }

    /// For a caller that has only a root. Its `/dev` is its own unless it is the host's.
    pub fn bare(rootfs: &Path) -> Self {
        let hosts =
            serde_json::json!({"destination": "/host/dev", "type": "bind", "source": "/dev"});
        let tree = serde_json::json!({
            "root": {"path": rootfs.to_string_lossy()},
            "mounts": [{"destination": "/dev", "type": "tmpfs"}, hosts],
        });
        Self { dir: rootfs.to_owned(), ..Self::of(tree) }
    }

    pub(super) fn of(tree: Value) -> Self {
        let (dir, spec_path) = Default::default();
        Self { dir, spec_path, tree, text: Vec::new(), is_edited: false }
    }

    /// If the tree has changed, replaces the file or the one that it links to. That keeps its
    /// owner and mode.
    pub fn save(&self) -> Result<()> {
        if !self.is_edited {
            return Ok(());
        }
        // An engine writes one line, which the runtime parses sooner. A person's stays readable.
        let mut json = match self.text.trim_ascii().contains(&b'\n') {
            true => serde_json::to_vec_pretty(&self.tree)?,
            false => serde_json::to_vec(&self.tree)?,
        };
        json.push(b'\n');
        if json == self.text {
            return Ok(());
        }
        file::save(&self.spec_path, &json)
            .with_context(|| format!("cannot update {}", self.spec_path.display()))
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
            cdi_annotations: self.cdi_annotations(),
            gets_everything: false,
            under_kubernetes: self.pod().is_some(),
            is_sandbox: self.annotation(&[
                "io.kubernetes.cri.container-type",
                "io.kubernetes.cri-o.ContainerType",
            ]) == Some("sandbox"),
        }
    }

    /// The container as its user knows it, if the bundle tells.
    pub fn name(&self) -> Option<String> {
        let pod = self.pod().map(|(namespace, pod)| format!("{namespace}/{pod}"));
        pod.or_else(|| self.annotation(&["nerdctl/name"]).map(str::to_owned))
    }

    /// A number that stands for the configuration's path, however that is spelled.
    pub fn key(&self) -> u64 {
        let mut sum = DefaultHasher::new();
        fs::canonicalize(&self.spec_path).ok().hash(&mut sum);
        sum.finish()
    }

    /// The device nodes that the runtime is told to make. A rootless engine has it bind them.
    pub fn node_paths(&self) -> Vec<PathBuf> {
        let listed =
            self.items("/linux/devices").iter().filter_map(|device| device.get("path")?.as_str());
        let is_node = |path: &PathBuf| {
            path.starts_with("/dev")
                && fs::metadata(path).is_ok_and(|file| file.file_type().is_char_device())
        };
        listed
            .map(PathBuf::from)
            .chain(self.mounts().filter_map(|mount| mount.bound).filter(is_node))
            .collect()
    }

    pub fn gpu_minors(&self) -> Vec<u32> {
        let minor = |path: &PathBuf| text::number(path.to_str()?.strip_prefix("/dev/nvidia")?);
        self.node_paths().iter().filter_map(minor).collect()
    }

    pub fn has_gpu_nodes(&self) -> bool {
        !self.gpu_minors().is_empty()
    }

    /// The arguments of all the hooks that run in the container.
    pub fn hook_arguments(&self) -> impl Iterator<Item = &str> {
        let lists = self
            .items("/hooks/createContainer")
            .iter()
            .filter_map(|hook| hook.get("args")?.as_array());
        lists.flatten().filter_map(Value::as_str)
    }

    pub fn device_rules(&self) -> Vec<Rule> {
        let rule = |rule: &Value| {
            let text = |key| rule.get(key).and_then(Value::as_str).unwrap_or_default();
            let number = |key| u32::try_from(rule.get(key)?.as_u64()?).ok();
            let letters = [('m', MKNOD), ('r', READ), ('w', WRITE)].into_iter();
            let given = letters.filter(|(letter, _)| {
                text("access").is_empty() || text("access").contains(*letter)
            });
            Rule {
                allow: rule.get("allow") == Some(&Value::Bool(true)),
                kind: [("b", BLOCK), ("c", CHARACTER)]
                    .into_iter()
                    .find(|kind| kind.0 == text("type"))
                    .map(|kind| kind.1),
                major: number("major"),
                minor: number("minor"),
                access: given.map(|(_, bit)| bit).sum(),
            }
        };
        self.items("/linux/resources/devices").iter().map(rule).collect()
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

    /// The CDI devices that annotations name.
    pub fn cdi_annotations(&self) -> Vec<&str> {
        let all = self.tree.get("annotations").and_then(Value::as_object).into_iter().flatten();
        let lists = all
            .filter(|(key, _)| key.starts_with("cdi.k8s.io/"))
            .filter_map(|(_, list)| list.as_str());
        lists.flat_map(|list| list.split(',')).map(str::trim).collect()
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
