//! The parts of the driver that a container can ask for.

use serde::Serialize;
use std::fmt;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::text::Quoted;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
    #[serde(into = "Vec<String>", try_from = "Vec<String>")]
    pub struct Capabilities: u8 {
        const COMPAT32 = 1;
        const COMPUTE = 1 << 1;
        const DISPLAY = 1 << 2;
        const GRAPHICS = 1 << 3;
        const NGX = 1 << 4;
        const UTILITY = 1 << 5;
        const VIDEO = 1 << 6;
    }
}

impl Capabilities {
    pub const DEFAULT: Self = Self::COMPUTE.union(Self::UTILITY);
    /// Those that run CUDA: the video codecs are built on it.
    pub const CUDA: Self = Self::COMPUTE.union(Self::VIDEO);
    pub const DRAWING: Self = Self::GRAPHICS.union(Self::DISPLAY);
    /// OptiX, OpenCL and Vulkan's ray tracing are built on CUDA too.
    pub const CUDA_OR_DRAWING: Self = Self::CUDA.union(Self::DRAWING);

    pub fn parse(items: &[impl AsRef<str>]) -> Result<Self> {
        let items = items.iter().map(|item| item.as_ref().trim());
        if items.clone().any(|item| item.eq_ignore_ascii_case("all")) {
            return Ok(Self::all());
        }
        let one = |item: &str| {
            Self::from_name(&item.to_ascii_uppercase()).with_context(|| {
                let (item, all) = (Quoted(item), Self::all());
                format!("the unknown capability {item}; use `all`, or any of {all}")
            })
        };
        items.map(one).collect()
    }
}

impl TryFrom<Vec<String>> for Capabilities {
    type Error = anyhow::Error;

    fn try_from(items: Vec<String>) -> Result<Self> {
        Self::parse(&items)
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names = Vec::from(*self);
        f.write_str(&if names.is_empty() { "none".into() } else { names.join(",") })
    }
}

impl From<Capabilities> for Vec<String> {
    fn from(capabilities: Capabilities) -> Self {
        capabilities.iter_names().map(|(name, _)| name.to_lowercase()).collect()
    }
}
