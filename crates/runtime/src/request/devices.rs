//! The ways of naming GPUs.

use std::fmt;

use anyhow::{Result, bail, ensure};

use super::environment::unquote;
use crate::gpu::{BusId, Vendor};
use crate::text::{self, Quoted};

/// Where a request comes from that is made of the nodes which an engine gives.
pub const DEVICE_FLAG: &str = "--device";
/// Where the Kubernetes device plugin mounts `/dev/null` once for each device.
pub const DEVICE_MOUNTS: &str = "/var/run/nvidia-container-devices";
const MAX_ITEMS: usize = 1024;
/// Stands before a plain name in what NVIDIA's runtime passes on.
const BUILT_IN_KIND: &str = "runtime.nvidia.com/gpu=";

#[derive(Clone, Debug, PartialEq)]
pub enum DeviceList {
    All,
    /// Empty for `none`: the driver, but no GPU.
    These(Vec<Selector>),
}

/// One item of the list. A UUID is in lower case, lacks its `GPU-` or `MIG-`, and may be only
/// the start of one.
#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    Index(u32),
    /// `amd:0`, whichever vendor comes first.
    IndexOf(Vendor, u32),
    /// `amd:all`.
    AllOf(Vendor),
    Uuid(String),
    Bus(BusId),
    /// `<gpu>:<slot>`, as `nvidia-smi -L` numbers them.
    MigIndex {
        gpu: u32,
        slot: u32,
    },
    MigUuid(String),
    /// `MIG-GPU-<uuid>/<GPU instance>/<compute instance>`, the form before driver 470.
    MigInstance {
        gpu: String,
        ids: [u32; 2],
    },
}

impl DeviceList {
    pub const NONE: Self = Self::These(Vec::new());

    /// A list as a person types it on a command line.
    pub fn typed(origin: &str, text: &str) -> Result<Self> {
        // Docker's flag has it so.
        let text = unquote(text).trim_start();
        let items = text::items(text.strip_prefix("device=").unwrap_or(text));
        let items =
            Vec::from_iter(items.iter().map(|it| it.strip_prefix(BUILT_IN_KIND).unwrap_or(it)));
        ensure!(
            !items.iter().copied().any(is_cdi_name),
            "{origin} takes GPUs by index or UUID, not by CDI name"
        );
        ensure!(!Self::is_void(&items), "{origin} names no GPU");
        Self::parse(origin, &items)
    }

    /// The same for a command that would do nothing with `none`.
    pub fn typed_with_gpus(origin: &str, text: &str) -> Result<Self> {
        let list = Self::typed(origin, text)?;
        ensure!(!list.is_none(), "{origin} names no GPU");
        Ok(list)
    }

    /// Whether the items ask for nothing at all, not even the driver.
    pub fn is_void(items: &[&str]) -> bool {
        items.is_empty() || items.iter().any(|item| item.eq_ignore_ascii_case("void"))
    }

    /// The first `all` or `none` stands for the whole list, but every item must make sense.
    pub fn parse(origin: &str, items: &[&str]) -> Result<Self> {
        let mut keyword = None;
        let mut selectors = Vec::new();
        for item in &without_ranges(origin, items)? {
            let lower = item.to_ascii_lowercase();
            match (lower.as_str(), Selector::parse(&lower)) {
                ("all", _) => keyword = keyword.or(Some(Self::All)),
                ("none", _) => keyword = keyword.or(Some(Self::NONE)),
                (_, Some(selector)) if selectors.contains(&selector) => {}
                (_, Some(selector)) => selectors.push(selector),
                (_, None) => bail!("{origin} names {}, {}", Quoted(item), advice(&lower)),
            }
        }
        Ok(keyword.unwrap_or(Self::These(selectors)))
    }

    pub fn is_none(&self) -> bool {
        *self == Self::NONE
    }

    pub fn names_mig(&self) -> bool {
        matches!(self, Self::These(selectors) if selectors.iter().any(Selector::is_mig))
    }
}

/// Puts each index in the place of `0-3` or `amd:0-3`.
fn without_ranges(origin: &str, items: &[&str]) -> Result<Vec<String>> {
    let mut single = Vec::new();
    for &item in items {
        let (prefix, rest) = item.split_at(item.rfind(':').map_or(0, |colon| colon + 1));
        let range = rest.split_once('-').and_then(|(first, last)| {
            text::number::<u32>(first.trim()).zip(text::number::<u32>(last.trim()))
        });
        match range {
            Some((first, last)) => {
                ensure!(
                    first <= last,
                    "{origin} names the range {}, which is backwards",
                    Quoted(item)
                );
                let indexes = (first..=last).take(MAX_ITEMS + 1);
                single.extend(indexes.map(|index| format!("{prefix}{index}")));
            }
            None => single.push(item.to_owned()),
        }
        ensure!(single.len() <= MAX_ITEMS, "{origin} has more than {MAX_ITEMS} items");
    }
    Ok(single)
}

/// Whether an item is `<vendor>/<class>=<name>`.
pub fn is_cdi_name(item: &str) -> bool {
    item.split_once('=').is_some_and(|(kind, _)| kind.contains('/'))
}

fn advice(item: &str) -> &'static str {
    if item == DEVICE_MOUNTS {
        "which means that the devices are listed as volume mounts; set accept-volume-mounts under \
         [policy] in rungpu's config"
    } else if item.contains([' ', '\t', ';']) {
        "which is not one GPU; put commas between GPUs"
    } else {
        "which is not a GPU; use `all`, `none`, or indexes, ranges, UUIDs and PCI bus ids with commas \
         between them (see `rungpuctl list`)"
    }
}

impl Selector {
    pub fn is_mig(&self) -> bool {
        matches!(self, Self::MigIndex { .. } | Self::MigUuid(_) | Self::MigInstance { .. })
    }

    fn parse(item: &str) -> Option<Self> {
        let uuid = |text: &str| {
            let valid = text.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
            (valid && (1..=36).contains(&text.len())).then(|| text.to_owned())
        };
        if let Some(rest) = item.strip_prefix("mig-gpu-") {
            let (gpu, ids) = rest.split_once('/')?;
            let (first, second) = ids.split_once('/')?;
            let (gpu, ids) = (uuid(gpu)?, [text::number(first)?, text::number(second)?]);
            Some(Self::MigInstance { gpu, ids })
        } else if let Some(rest) = item.strip_prefix("mig-") {
            uuid(rest).map(Self::MigUuid)
        } else if let Some(rest) = item.strip_prefix("gpu-") {
            uuid(rest).map(Self::Uuid)
        } else if item.contains('.') {
            BusId::parse(item).map(Self::Bus)
        } else if let Some((name, index)) = item.split_once(':')
            && let Ok(vendor) = name.parse::<Vendor>()
        {
            match index {
                "all" => Some(Self::AllOf(vendor)),
                _ => Some(Self::IndexOf(vendor, text::number(index)?)),
            }
        } else if let Some((gpu, slot)) = item.split_once(':') {
            let (gpu, slot) = (text::number(gpu)?, text::number(slot)?);
            Some(Self::MigIndex { gpu, slot })
        } else if item.len() == 36 {
            // PyTorch and Slurm print a UUID without its prefix.
            uuid(item).map(Self::Uuid)
        } else {
            text::number(item).map(Self::Index)
        }
    }
}

/// As it can be parsed again.
impl fmt::Display for DeviceList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::These(selectors) if selectors.is_empty() => f.write_str("none"),
            Self::These(selectors) => {
                f.write_str(&Vec::from_iter(selectors.iter().map(Selector::to_string)).join(","))
            }
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{index}"),
            Self::IndexOf(vendor, index) => write!(f, "{}:{index}", vendor.name()),
            Self::AllOf(vendor) => write!(f, "{}:all", vendor.name()),
            Self::Uuid(uuid) => write!(f, "GPU-{uuid}"),
            Self::Bus(id) => write!(f, "{id}"),
            Self::MigIndex { gpu, slot } => write!(f, "{gpu}:{slot}"),
            Self::MigUuid(uuid) => write!(f, "MIG-{uuid}"),
            Self::MigInstance { gpu, ids: [a, b] } => write!(f, "MIG-GPU-{gpu}/{a}/{b}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_taken() {
        for (text, meaning) in [
            ("ALL", "all"),
            (" 1 , 0, 1,", "1,0"),
            ("0-3", "0,1,2,3"),
            ("5, 0 - 1", "5,0,1"),
            ("amd:1-2", "amd:1,amd:2"),
            ("device=2", "2"),
            ("\"device=0,2\"", "0,2"),
            ("1:0", "1:0"),
            ("GPU-5D3C", "GPU-5d3c"),
            ("3b:00.0", "0000:3b:00.0"),
        ] {
            assert_eq!(DeviceList::typed("the list", text).unwrap().to_string(), meaning);
        }
    }

    #[test]
    fn what_is_refused() {
        for (text, cause) in [
            ("3-1", "backwards"),
            ("0-4294967295", "more than 1024 items"),
            ("0 1", "put commas between GPUs"),
            ("0-", "is not a GPU"),
            ("-1", "is not a GPU"),
            ("nvidia.com/gpu=0", "not by CDI name"),
            ("void", "names no GPU"),
        ] {
            let error = DeviceList::typed("the list", text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
