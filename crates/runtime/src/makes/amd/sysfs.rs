//! What sysfs says of AMD's GPUs, as plain data. Nothing here wakes a GPU.
//!
//! ```text
//! module/amdgpu/drivers/pci:amdgpu/<bus id>/   a card, with drm/ for its first partition
//! devices/platform/amdgpu_xcp_<n>/drm/         the further partitions that a card could have
//! class/kfd/kfd/topology/nodes/<n>/            a processor or a partition, as ROCm sees it
//! ```

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rungpu_linux::{file, pci};

use crate::gpu::BusId;
use crate::text;

pub const CARDS: &str = "module/amdgpu/drivers/pci:amdgpu";
pub const KFD: &str = "class/kfd/kfd";
const PLATFORM: &str = "devices/platform";
const MODE: &str = "current_compute_partition";
/// The lowest minor that the kernel gives to a render node.
const FIRST_RENDER_MINOR: u32 = 128;
/// A file of sysfs holds at most one page, and the largest pages have this size.
const MAX_SIZE: usize = 64 << 10;
const MAX_NODES: u32 = 1024;

pub struct Sysfs {
    /// In the order of the PCI bus.
    pub cards: Vec<Card>,
    pub further_partitions: Vec<Drm>,
    /// In KFD's order. The nodes of processors are left out.
    pub nodes: Vec<Node>,
    pub unread_nodes: Vec<Unread>,
}

pub struct Card {
    pub bus_id: BusId,
    pub dir: PathBuf,
    pub drm: Option<Drm>,
    pub mode: Mode,
    pub name: Option<String>,
    pub is_off_the_bus: bool,
    /// The id of a card that can be divided. From Linux 6.18, KFD has those of its partitions instead.
    pub unique_id: Option<u64>,
}

/// The numbers in `/dev/dri/card<n>` and `/dev/dri/renderD<n>`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drm {
    pub card: u32,
    pub render: u32,
}

/// How a card is divided.
#[derive(Debug, PartialEq)]
pub enum Mode {
    Into(usize),
    /// Into its compute dies. Only KFD says how many those are.
    ByDie,
    /// The driver does not say while it resets the card.
    BeingReset,
    /// With the reason.
    Unknown(String),
}

pub struct Node {
    pub dir: PathBuf,
    pub properties: Properties,
    /// In bytes.
    pub memory: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub struct Properties {
    pub render_minor: u32,
    /// That of its card, but with the number of the partition in the place of the function.
    pub location: BusId,
    pub device_id: u32,
    /// All partitions of a card may have the same, and old cards have none.
    pub unique_id: Option<u64>,
    pub hive_id: Option<u64>,
    /// 90010 is version 9.0.10.
    pub gfx_version: Option<u32>,
}

/// A node of KFD that does not say what it is.
pub struct Unread {
    pub why: String,
    /// KFD hides a GPU from a cgroup that may not open it. It never hides a processor.
    pub is_forbidden: bool,
}

impl Sysfs {
    pub fn read(sys: &Path) -> Result<Self> {
        let cards = cards(&sys.join(CARDS))?;
        let mut further_partitions = Vec::new();
        if cards.iter().any(|card| card.mode != Mode::Into(1)) {
            further_partitions = platform_devices(&sys.join(PLATFORM));
        }
        let mut sysfs =
            Self { cards, further_partitions, nodes: Vec::new(), unread_nodes: Vec::new() };
        sysfs.read_nodes(&sys.join(KFD).join("topology/nodes"))?;
        // The file that says so may be what is damaged.
        if sysfs.further_partitions.is_empty() && sysfs.nodes.len() > sysfs.cards.len() {
            sysfs.further_partitions = platform_devices(&sys.join(PLATFORM));
        }
        Ok(sysfs)
    }

    fn read_nodes(&mut self, nodes: &Path) -> Result<()> {
        let numbers = file::names(nodes).into_iter().filter_map(|name| text::number::<u32>(&name));
        let last = numbers.max().with_context(|| {
            format!(
                "the amdgpu driver offers no compute here ({} is missing or empty); look for kfd \
                 in `dmesg`",
                nodes.display()
            )
        })?;
        ensure!(last < MAX_NODES, "{} has more than {MAX_NODES} nodes", nodes.display());
        // KFD leaves no gaps, so a number that is not listed is a node that we cannot read.
        for number in 0..=last {
            let dir = nodes.join(number.to_string());
            let path = dir.join("properties");
            match read(&path).and_then(|text| Properties::parse(&text)) {
                Ok(Some(properties)) => {
                    self.nodes.push(Node { memory: memory(&dir), dir, properties });
                }
                Ok(None) => {}
                Err(error) => self.unread_nodes.push(Unread {
                    why: format!("cannot read {}: {error}", path.display()),
                    is_forbidden: error.kind() == ErrorKind::PermissionDenied,
                }),
            }
        }
        Ok(())
    }
}

fn cards(driver: &Path) -> Result<Vec<Card>> {
    let mut cards = Vec::new();
    for name in file::names(driver) {
        let Some(bus_id) = BusId::parse(&name) else { continue };
        let dir = driver.join(name);
        let name = read(&dir.join("product_name")).unwrap_or_default();
        let name = Some(text::cut(name.trim(), 64))
            .filter(|name| !name.is_empty() && !name.contains(text::is_unsafe));
        let is_off_the_bus = pci::is_off_the_bus(&dir);
        let (mode, unique_id) = match mode_and_id(&dir) {
            Ok(known) => known,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => (Mode::BeingReset, None),
            Err(error) => {
                let why = format!("cannot read {}: {error}", dir.join(MODE).display());
                (Mode::Unknown(why), None)
            }
        };
        cards.push(Card { bus_id, drm: drm(&dir), mode, name, is_off_the_bus, unique_id, dir });
    }
    ensure!(
        !cards.is_empty() || driver.exists(),
        "the AMD driver is not loaded ({} is missing); run `modprobe amdgpu` as root",
        driver.display()
    );
    cards.sort_by_key(|card| card.bus_id);
    Ok(cards)
}

fn platform_devices(platform: &Path) -> Vec<Drm> {
    let names = file::names(platform).into_iter().filter(|name| name.starts_with("amdgpu_xcp"));
    names.filter_map(|name| drm(&platform.join(name))).collect()
}

fn drm(device: &Path) -> Option<Drm> {
    let names = file::names(device.join("drm"));
    let number = |prefix| names.iter().find_map(|name| text::number(name.strip_prefix(prefix)?));
    Some(Drm { card: number("card")?, render: number("renderD")? })
}

fn mode_and_id(card: &Path) -> io::Result<(Mode, Option<u64>)> {
    let path = card.join(MODE);
    let mode = match read(&path) {
        // Most cards cannot be divided.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((Mode::Into(1), None)),
        text => match text?.trim() {
            "SPX" => Mode::Into(1),
            "DPX" => Mode::Into(2),
            "TPX" => Mode::Into(3),
            "QPX" => Mode::Into(4),
            "CPX" => Mode::ByDie,
            _ => Mode::Unknown(format!("{} names no mode that rungpu knows", path.display())),
        },
    };
    let id = match read(&card.join("unique_id")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
        text => text.ok().and_then(|text| u64::from_str_radix(text.trim(), 16).ok()),
    };
    Ok((mode, id.filter(|id| *id != 0)))
}

fn memory(node: &Path) -> Option<u64> {
    let text = read(&node.join("mem_banks/0/properties")).ok()?;
    property(&text, "size_in_bytes").ok()?.filter(|bytes| *bytes > 0)
}

impl Properties {
    /// `None` for a processor.
    fn parse(text: &str) -> io::Result<Option<Self>> {
        let needed = |key| property(text, key)?.ok_or_else(|| invalid(format!("it has no {key}")));
        if !text.ends_with('\n') {
            return Err(invalid("it is cut short".into()));
        }
        let render_minor: u32 = needed("drm_render_minor")?;
        if render_minor == 0 {
            return Ok(None);
        }
        if render_minor < FIRST_RENDER_MINOR {
            return Err(invalid(format!("{render_minor} is not the minor of a render node")));
        }
        let domain = property(text, "domain")?.unwrap_or(0);
        let [.., bus, slot] = needed("location_id")?.to_be_bytes();
        Ok(Some(Self {
            render_minor,
            location: BusId::new(domain, bus, slot >> 3, slot & 7),
            device_id: needed("device_id")?,
            unique_id: property(text, "unique_id")?.filter(|id| *id != 0),
            hive_id: property(text, "hive_id")?.filter(|id| *id != 0),
            gfx_version: property(text, "gfx_target_version")?.filter(|version| *version != 0),
        }))
    }
}

/// The number in the line `<key> <number>`, if there is such a line.
fn property<T: std::str::FromStr>(text: &str, key: &str) -> io::Result<Option<T>> {
    let Some(value) = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))
    else {
        return Ok(None);
    };
    match text::number(value.trim()) {
        Some(number) => Ok(Some(number)),
        None => Err(invalid(format!("its {key} is not a number"))),
    }
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

/// A file that holds one number.
pub fn number(path: &Path) -> Option<u64> {
    text::number(read(path).ok()?.trim())
}

pub fn read(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&file::read(path, MAX_SIZE)?).into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GPU: &str = "simd_count 416\ngfx_target_version 90010\ndevice_id 29711\nlocation_id \
                       25353\ndomain 1\ndrm_render_minor 130\nhive_id 0\nunique_id 255\n";

    #[test]
    fn reads_the_properties_of_a_gpu_and_passes_over_a_processor() {
        let expected = Properties {
            render_minor: 130,
            location: BusId::parse("0001:63:01.1").unwrap(),
            device_id: 0x740f,
            unique_id: Some(255),
            hive_id: None,
            gfx_version: Some(90010),
        };
        assert_eq!(Properties::parse(GPU).unwrap(), Some(expected));
        assert_eq!(Properties::parse("cpu_cores_count 64\ndrm_render_minor 0\n").unwrap(), None);
    }

    #[test]
    fn says_what_is_wrong_with_damaged_properties() {
        for (text, why) in [
            (String::new(), "it is cut short"),
            (GPU.replace("drm_render_minor 130\n", ""), "it has no drm_render_minor"),
            (GPU.replace("minor 130", "minor 13"), "13 is not the minor of a render node"),
            (GPU.replace("unique_id 255", "unique_id -1"), "its unique_id is not a number"),
        ] {
            assert_eq!(Properties::parse(&text).unwrap_err().to_string(), why);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn properties_that_are_cut_short_never_name_another_gpu(length in 0..GPU.len()) {
            if let Ok(parsed) = Properties::parse(&GPU[..length]) {
                let parsed = parsed.unwrap();
                prop_assert_eq!(parsed.render_minor, 130);
                prop_assert_eq!(parsed.location.to_string(), "0001:63:01.1");
            }
        }

        #[test]
        fn any_text_is_an_error_or_has_a_render_node(
            text in "((drm_render_minor|location_id|device_id|domain|x) [-0-9a-z]{0,12}\n){0,6}"
        ) {
            if let Ok(Some(parsed)) = Properties::parse(&text) {
                prop_assert!(parsed.render_minor >= FIRST_RENDER_MINOR);
            }
        }
    }
}
