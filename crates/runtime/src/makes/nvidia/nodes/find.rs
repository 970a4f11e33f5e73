//! From what a container needs to the nodes that the host has for it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rungpu_linux::device_filter::DeviceNumber;
use rungpu_linux::devices::Majors;
use rungpu_linux::file;
use rungpu_linux::pci::PCI_DEVICES;

use super::recipe::{self, Recipe};
use super::{CAPS_DIR, Need};
use crate::config::Config;
use crate::driver::nodes::{DeviceNode, Nodes};
use crate::gpu::{BusId, Minor};
use crate::makes::nvidia::module;
use crate::text;

pub struct Finder<'a> {
    config: &'a Config,
    may_make: bool,
    /// The directory above the `dev` that has the nodes.
    root: &'a Path,
    majors: Majors,
    found: Nodes,
}

impl<'a> Finder<'a> {
    pub fn new(config: &'a Config, may_make: bool) -> Result<Self> {
        // A driver container has its own /dev. A driver that is merely installed elsewhere has not.
        let has_own_dev = config.driver_root.join("dev/nvidiactl").exists();
        let root = if has_own_dev { &config.driver_root } else { Path::new("/") };
        Ok(Self { config, may_make, root, majors: Majors::read()?, found: Nodes::default() })
    }

    pub fn find_all(mut self, needs: &[Need]) -> Result<Nodes> {
        for need in needs {
            match need {
                Need::Control => self.provide(&Recipe::control())?,
                Need::Gpu(Minor(minor)) => self.provide(&Recipe::gpu(*minor))?,
                Need::Uvm { required: true } => self.uvm()?,
                Need::Uvm { required: false } => optional(self.uvm()),
                Need::Modeset => optional(self.modeset()),
                Need::Drm(bus_id) => self.drm(*bus_id),
                Need::Capability(name) => self.provide(&Recipe::capability(name)?)?,
                Need::EveryMig(gpu) => self.every_mig(*gpu)?,
                Need::ImexChannel(number) => self.provide(&Recipe::imex_channel(*number))?,
                Need::Present(path) => self.present(path)?,
                Need::Matching(pattern) => self.matching(pattern)?,
                Need::Existing { dir, prefix } => self.all_with_prefix(dir, prefix),
            }
        }
        Ok(self.found)
    }

    fn uvm(&mut self) -> Result<()> {
        let uvm = Recipe::uvm();
        if self.majors.of(recipe::UVM).is_none()
            && let Err(why) = self.load("nvidia-uvm")
            && self.existing(&uvm.path).is_none()
        {
            bail!(
                "CUDA needs the module nvidia-uvm, which is not loaded ({why:#}); run \
                 `nvidia-modprobe {}` on the host",
                uvm.by_hand
            );
        }
        self.provide(&uvm)?;
        optional(self.provide(&Recipe::uvm_tools()));
        Ok(())
    }

    fn modeset(&mut self) -> Result<()> {
        let modeset = Recipe::modeset();
        if self.existing(&modeset.path).is_none() {
            self.load("nvidia-modeset")?;
        }
        self.provide(&modeset)
    }

    fn drm(&mut self, bus_id: BusId) {
        for name in file::names(format!("{PCI_DEVICES}/{bus_id}/drm")) {
            let role = match name.trim_end_matches(|c: char| c.is_ascii_digit()) {
                "card" => "card",
                "renderD" => "render",
                _ => continue,
            };
            let alias = Some(format!("/dev/dri/by-path/pci-{bus_id}-{role}").into());
            let node = self.existing(&format!("/dev/dri/{name}"));
            self.add(node.map(|node| DeviceNode { alias, ..node }));
        }
    }

    fn every_mig(&mut self, Minor(gpu): Minor) -> Result<()> {
        const PATH: &str = "/proc/driver/nvidia-caps/mig-minors";
        let major = self.majors.of(recipe::CAPS).context("this driver has no MIG support")?;
        let text = fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?;
        let prefix = format!("gpu{gpu}/");
        let lines = text.lines().filter(|line| line.starts_with(&prefix));
        let minors = lines.filter_map(|line| text::number(line.split_whitespace().nth(1)?));
        self.found.later.extend(minors.map(|minor| DeviceNumber { major, minor }));
        self.found.caps_dir = Some(self.on_host(CAPS_DIR));
        Ok(())
    }

    fn present(&mut self, path: &str) -> Result<()> {
        let why = || format!("the GPU's device node {path} is missing; see `rungpuctl doctor`");
        self.add([self.existing(path).with_context(why)?]);
        Ok(())
    }

    fn matching(&mut self, pattern: &Path) -> Result<()> {
        let root = glob::Pattern::escape(&self.root.to_string_lossy());
        let pattern = format!("{}{}", root.trim_end_matches('/'), pattern.display());
        for source in glob::glob(&pattern)?.flatten() {
            let path = Path::new("/").join(source.strip_prefix(self.root)?);
            self.add(path.to_str().and_then(|path| self.existing(path)));
        }
        Ok(())
    }

    fn all_with_prefix(&mut self, dir: &str, prefix: &str) {
        let names = file::names(self.on_host(dir));
        let names = names.iter().filter(|name| name.starts_with(prefix));
        let nodes =
            Vec::from_iter(names.filter_map(|name| self.existing(&format!("{dir}/{name}"))));
        if nodes.is_empty() {
            log::warn!("the container asks for {dir}/{prefix}*, but this host has none");
        }
        self.add(nodes);
    }

    /// Takes a node, after making it if it is missing or has stale numbers.
    fn provide(&mut self, recipe: &Recipe) -> Result<()> {
        let Recipe { path, driver, minor, by_hand, .. } = recipe;
        let number = self.majors.of(driver).map(|major| DeviceNumber { major, minor: *minor });
        let is_right = |node: &DeviceNode| match number {
            Some(number) => node.number == number,
            // A node that outlived its module must not lead to whoever has that major now.
            None => !self.majors.is_taken(node.number.major),
        };
        let node = match self.existing(path).filter(is_right) {
            Some(node) => node,
            None => self.make(recipe, number).map_err(|why| {
                anyhow!(
                    "{path} is missing or stale, and {why:#}; run `nvidia-modprobe {by_hand}` on \
                     the host"
                )
            })?,
        };
        self.add([node]);
        Ok(())
    }

    fn make(&mut self, recipe: &Recipe, number: Option<DeviceNumber>) -> Result<DeviceNode> {
        let (path, source) = (&recipe.path, self.on_host(&recipe.path));
        let number = number.context("its module is not loaded")?;
        if !self.may_make {
            self.found.missing.push(path.clone());
            return Ok(DeviceNode::new(path.into(), source, number));
        }
        recipe.make(&source, number).context("it cannot be created")?;
        self.existing(path).context("it was removed again")
    }

    fn add(&mut self, nodes: impl IntoIterator<Item = DeviceNode>) {
        for node in nodes {
            if self.found.nodes.iter().all(|old| old.path.as_os_str() != node.path.as_os_str()) {
                self.found.nodes.push(node);
            }
        }
    }

    fn existing(&self, path: &str) -> Option<DeviceNode> {
        DeviceNode::at(path, self.on_host(path))
    }

    fn load(&mut self, module: &str) -> Result<()> {
        module::load(self.config, module)?;
        self.majors = Majors::read()?;
        Ok(())
    }

    fn on_host(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }
}

fn optional(result: Result<()>) {
    if let Err(error) = result {
        log::debug!("going on without an optional device: {error:#}");
    }
}
