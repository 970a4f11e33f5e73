//! The driver's device nodes. They are looked up at each start, since a reloaded module can get
//! another major, and are made if they are missing.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{CWD, FileType, Mode};

use super::Minor;
use super::kernel::{self, PCI_DEVICES, PROC};
use crate::config::Config;
use crate::file;
use crate::format::bus_id::BusId;
use crate::format::device_filter::DeviceNumber;
use crate::format::text;

pub const CAPS_DIR: &str = "/dev/nvidia-caps";
/// What the GPUs' major is called in `/proc/devices`, by newer drivers and by older ones.
const NVIDIA: &[&str] = &["nvidia", "nvidia-frontend"];

/// A group of nodes that a container needs.
#[derive(Debug, PartialEq)]
pub enum Need {
    Control,
    Gpu(Minor),
    /// Unified memory, without which CUDA does not start.
    Uvm {
        required: bool,
    },
    Modeset,
    Drm(BusId),
    /// The node that a file beneath `/proc/driver/nvidia/capabilities` stands for.
    Capability(String),
    /// Access to every MIG device that this GPU has, or may get.
    EveryMig(Minor),
    ImexChannel(u32),
    /// A node that a CDI spec lists, if the host has it.
    Path(PathBuf),
    /// Whatever the host has in a directory under names with this prefix.
    Existing {
        dir: &'static str,
        prefix: &'static str,
    },
}

#[derive(Debug, PartialEq)]
pub struct DeviceNode {
    /// In the container.
    pub path: PathBuf,
    /// On the host.
    pub source: PathBuf,
    pub number: DeviceNumber,
    pub mode: u32,
    /// A link to it that programs look for.
    pub alias: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub nodes: Vec<DeviceNode>,
    /// Devices that may be opened once their nodes appear in `caps_dir`.
    pub later: Vec<DeviceNumber>,
    /// The host's [`CAPS_DIR`], if the container is to see all of it.
    pub caps_dir: Option<PathBuf>,
    /// In a preview, the nodes that would have been made.
    pub missing: Vec<String>,
}

impl Nodes {
    pub fn find(needs: &[Need], config: &Config) -> Result<Self> {
        Self::look_up(needs, config, true)
    }

    /// The same, but nothing is loaded or made.
    pub fn preview(needs: &[Need], config: &Config) -> Result<Self> {
        Self::look_up(needs, &config.without_loading(), false)
    }

    fn look_up(needs: &[Need], config: &Config, may_make: bool) -> Result<Self> {
        // A driver container has its own /dev. A driver that is merely installed elsewhere has not.
        let own_dev = config.driver_root.join("dev/nvidiactl").exists();
        let mut finder = Finder {
            config,
            may_make,
            root: if own_dev { &config.driver_root } else { Path::new("/") },
            majors: majors()?,
            found: Self::default(),
        };
        needs.iter().try_for_each(|need| finder.find(need))?;
        Ok(finder.found)
    }

    /// Every device that the container's cgroup must allow.
    pub fn numbers(&self) -> Vec<DeviceNumber> {
        let mut numbers: Vec<_> = self.nodes.iter().map(|node| node.number).collect();
        numbers.extend(&self.later);
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// Makes the `/dev/char` links that udev makes for other drivers. systemd finds a device
    /// through them, and runc does not tell it of a device that has none.
    pub fn link_for_systemd(&self) {
        for node in &self.nodes {
            let link = PathBuf::from(format!("/dev/char/{}", node.number));
            if link.exists() {
                continue;
            }
            // It may be there and dangle.
            let _ = fs::remove_file(&link);
            let made = file::create_dir(Path::new("/dev/char"), 0o755)
                .and_then(|()| std::os::unix::fs::symlink(&node.source, &link));
            if let Err(error) = made {
                log::debug!("cannot create {}: {error}", link.display());
            }
        }
    }
}

struct Finder<'a> {
    config: &'a Config,
    may_make: bool,
    root: &'a Path,
    majors: Vec<(u32, String)>,
    found: Nodes,
}

impl Finder<'_> {
    fn find(&mut self, need: &Need) -> Result<()> {
        let params = format!("{PROC}/params");
        match need {
            Need::Control => self.provide("/dev/nvidiactl", NVIDIA, 255, &params, "-c 255"),
            Need::Gpu(Minor(n)) => {
                self.provide(&format!("/dev/nvidia{n}"), NVIDIA, *n, &params, &format!("-c {n}"))
            }
            Need::Uvm { required: true } => self.uvm(),
            Need::Uvm { required: false } => optional(self.uvm()),
            Need::Modeset => optional(self.modeset(&params)),
            Need::Drm(bus_id) => self.drm(*bus_id),
            Need::Capability(name) => {
                let (file, minor) =
                    (format!("{PROC}/capabilities/{name}"), capability_minor(name)?);
                self.provide(
                    &capability_path(name)?,
                    &["nvidia-caps"],
                    minor,
                    &file,
                    &format!("-f {file}"),
                )
            }
            Need::Path(path) => {
                let is_new = !self.found.nodes.iter().any(|node| node.path == *path);
                let node = path.to_str().filter(|_| is_new).and_then(|path| self.existing(path));
                self.found.nodes.extend(node);
                Ok(())
            }
            Need::EveryMig(gpu) => self.every_mig(*gpu),
            Need::ImexChannel(n) => {
                let node = format!("/dev/nvidia-caps-imex-channels/channel{n}");
                self.provide(
                    &node,
                    &["nvidia-caps-imex-channels"],
                    *n,
                    &params,
                    &format!("-i {n}:1"),
                )
            }
            Need::Existing { dir, prefix } => {
                let names = file::names(self.on_host(dir));
                let names = names.iter().filter(|name| name.starts_with(prefix));
                let nodes: Vec<_> =
                    names.filter_map(|n| self.existing(&format!("{dir}/{n}"))).collect();
                if nodes.is_empty() {
                    log::warn!("the container asks for {dir}/{prefix}*, but this host has none");
                }
                self.found.nodes.extend(nodes);
                Ok(())
            }
        }
    }

    fn uvm(&mut self) -> Result<()> {
        const UVM: &[&str] = &["nvidia-uvm"];
        if major_of(&self.majors, UVM).is_none()
            && let Err(why) = self.load("nvidia-uvm")
            && self.existing("/dev/nvidia-uvm").is_none()
        {
            bail!(
                "CUDA needs the module nvidia-uvm, which is not loaded ({why:#}); run \
                 `nvidia-modprobe -u -c 0` on the host"
            );
        }
        self.provide("/dev/nvidia-uvm", UVM, 0, "", "-u -c 0")?;
        optional(self.provide("/dev/nvidia-uvm-tools", UVM, 1, "", "-u -c 0"))
    }

    fn modeset(&mut self, params: &str) -> Result<()> {
        const PATH: &str = "/dev/nvidia-modeset";
        if self.existing(PATH).is_none() {
            self.load("nvidia-modeset")?;
        }
        self.provide(PATH, NVIDIA, 254, params, "-m")
    }

    fn drm(&mut self, bus_id: BusId) -> Result<()> {
        for name in file::names(format!("{PCI_DEVICES}/{bus_id}/drm")) {
            let role = match name.trim_end_matches(|c: char| c.is_ascii_digit()) {
                "card" => "card",
                "renderD" => "render",
                _ => continue,
            };
            let alias = Some(format!("/dev/dri/by-path/pci-{bus_id}-{role}").into());
            let node = self.existing(&format!("/dev/dri/{name}"));
            self.found.nodes.extend(node.map(|node| DeviceNode { alias, ..node }));
        }
        Ok(())
    }

    fn every_mig(&mut self, Minor(gpu): Minor) -> Result<()> {
        const PATH: &str = "/proc/driver/nvidia-caps/mig-minors";
        let major =
            major_of(&self.majors, &["nvidia-caps"]).context("this driver has no MIG support")?;
        let text = fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?;
        let prefix = format!("gpu{gpu}/");
        let lines = text.lines().filter(|line| line.starts_with(&prefix));
        let minors = lines.filter_map(|line| text::number(line.split_whitespace().nth(1)?));
        self.found.later.extend(minors.map(|minor| DeviceNumber { major, minor }));
        self.found.caps_dir = Some(self.on_host(CAPS_DIR));
        Ok(())
    }

    /// Takes the node at `path`, after making it if it is missing or has stale numbers.
    ///
    /// `settings` is the file in which the module says who may open it, and `by_hand` are the
    /// arguments with which `nvidia-modprobe` makes it for an ordinary user.
    fn provide(
        &mut self,
        path: &str,
        driver: &[&str],
        minor: u32,
        settings: &str,
        by_hand: &str,
    ) -> Result<()> {
        let number = major_of(&self.majors, driver).map(|major| DeviceNumber { major, minor });
        let is_right = |node: &DeviceNode| match number {
            Some(number) => node.number == number,
            // A node that outlived its module must not lead to whoever has that major now.
            None => self.majors.iter().all(|other| other.0 != node.number.major),
        };
        if let Some(number) = number
            .filter(|_| !self.may_make && !self.existing(path).is_some_and(|node| is_right(&node)))
        {
            self.found.missing.push(path.into());
            self.found.nodes.push(DeviceNode {
                path: path.into(),
                source: self.on_host(path),
                number,
                mode: 0o666,
                alias: None,
            });
            return Ok(());
        }
        let node = self.existing(path).filter(is_right).map_or_else(
            || {
                let number = number.context("its module is not loaded")?;
                make(&self.on_host(path), number, settings).context("it cannot be created")?;
                self.existing(path).context("it was removed again")
            },
            Ok,
        );
        let node = node.map_err(|why| {
            anyhow!(
                "{path} is missing or stale, and {why:#}; run `nvidia-modprobe {by_hand}` on the \
                 host"
            )
        })?;
        if !self.found.nodes.contains(&node) {
            self.found.nodes.push(node);
        }
        Ok(())
    }

    fn existing(&self, path: &str) -> Option<DeviceNode> {
        let source = self.on_host(path);
        let file = fs::symlink_metadata(&source).ok()?;
        file.file_type().is_char_device().then(|| DeviceNode {
            path: path.into(),
            source,
            number: DeviceNumber {
                major: rustix::fs::major(file.rdev()),
                minor: rustix::fs::minor(file.rdev()),
            },
            mode: file.mode() & 0o777,
            alias: None,
        })
    }

    fn load(&mut self, module: &str) -> Result<()> {
        kernel::load_module(self.config, module)?;
        self.majors = majors()?;
        Ok(())
    }

    fn on_host(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }
}

fn optional(result: Result<()>) -> Result<()> {
    if let Err(error) = result {
        log::debug!("going on without an optional device: {error:#}");
    }
    Ok(())
}

/// The node for a file beneath `/proc/driver/nvidia/capabilities`.
pub fn capability_path(name: &str) -> Result<String> {
    Ok(format!("{CAPS_DIR}/nvidia-cap{}", capability_minor(name)?))
}

fn capability_minor(name: &str) -> Result<u32> {
    let path = format!("{PROC}/capabilities/{name}");
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    let minor = text::field(&text, "DeviceFileMinor").and_then(text::number);
    minor.with_context(|| format!("{path} names no device minor"))
}

pub fn gpu_major() -> Result<Option<u32>> {
    Ok(major_of(&majors()?, NVIDIA))
}

fn major_of(majors: &[(u32, String)], names: &[&str]) -> Option<u32> {
    majors.iter().find(|entry| names.contains(&entry.1.as_str())).map(|entry| entry.0)
}

/// The majors of character devices, with their drivers' names.
fn majors() -> Result<Vec<(u32, String)>> {
    let text = fs::read_to_string("/proc/devices").context("cannot read /proc/devices")?;
    let lines = text.lines().take_while(|line| !line.starts_with("Block"));
    let pairs = lines.filter_map(|line| line.trim().split_once(' '));
    Ok(pairs.filter_map(|(major, name)| Some((text::number(major)?, name.to_owned()))).collect())
}

/// By rename, so that a start beside ours never finds a node whose mode is not yet set.
fn make(path: &Path, number: DeviceNumber, settings: &str) -> std::io::Result<()> {
    let settings = fs::read_to_string(settings).unwrap_or_default();
    let setting = |key| text::field(&settings, key).and_then(text::number::<u32>);
    file::create_dir(path.parent().unwrap_or(path), 0o755)?;
    file::create_by_rename(path, |temporary| {
        let device = rustix::fs::makedev(number.major, number.minor);
        rustix::fs::mknodat(CWD, temporary, FileType::CharacterDevice, Mode::empty(), device)?;
        std::os::unix::fs::chown(temporary, setting("DeviceFileUID"), setting("DeviceFileGID"))?;
        let mode = setting("DeviceFileMode").unwrap_or(0o666) & 0o777;
        fs::set_permissions(temporary, fs::Permissions::from_mode(mode))
    })
}
