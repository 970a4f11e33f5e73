//! Discovery on made-up machines, whole and damaged.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use tempfile::TempDir;

use super::discovery::discover;
use super::numbering::places;
use super::sysfs::{CARDS, KFD, Sysfs, Unread};
use crate::driver::{Host, Refresh};

/// The cards are found in another order than that of the bus.
const BUSES: [u32; 3] = [0x63, 0x03, 0x43];

/// Each card has its mode, and that many partitions of the eight that it could have.
fn machine(cards: &[(&str, u32)]) -> TempDir {
    let sys = TempDir::new().unwrap();
    let write = |path: String, text: String| {
        let path = sys.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write(format!("{KFD}/topology/nodes/0/properties"), "drm_render_minor 0\n".into());
    let mut nodes = 1..;
    for ((number, (mode, count)), bus) in (0..).zip(cards).zip(BUSES) {
        let card = format!("{CARDS}/0000:{bus:02x}:00.0");
        write(format!("{card}/current_compute_partition"), format!("{mode}\n"));
        for partition in 0..8 {
            let offset = number * 8 + partition;
            let device = match partition {
                0 => card.clone(),
                _ => format!("devices/platform/amdgpu_xcp_{offset}"),
            };
            write(format!("{device}/drm/card{offset}"), String::new());
            write(format!("{device}/drm/renderD{}", 128 + offset), String::new());
            if partition < *count {
                let properties = format!(
                    "gfx_target_version 90402\ndevice_id 29857\nlocation_id {}\ndrm_render_minor \
                     {}\nunique_id {bus}\n",
                    bus << 8 | partition,
                    128 + offset
                );
                let node = nodes.next().unwrap();
                write(format!("{KFD}/topology/nodes/{node}/properties"), properties);
            }
        }
    }
    sys
}

fn load(sys: &TempDir) -> anyhow::Result<Host> {
    discover(sys.path(), Refresh::Never)
}

/// Every file and directory beneath `dir`, but for the cards' own directories. Those come and go
/// with the cards.
fn parts(dir: &Path) -> Vec<PathBuf> {
    let all = glob::glob(&format!("{}/**/*", dir.display())).unwrap().flatten();
    all.filter(|path| !path.parent().unwrap().ends_with(CARDS)).collect()
}

fn cards() -> impl Strategy<Value = Vec<(&'static str, u32)>> {
    prop::sample::select(vec![4, 6, 8]).prop_flat_map(|dies| {
        let modes = vec![("SPX", 1), ("DPX", 2), ("QPX", 4), ("CPX", dies), ("CPX", dies)];
        prop::collection::vec(prop::sample::select(modes), 1..=BUSES.len())
    })
}

#[test]
fn cards_are_in_the_order_of_the_bus_and_partitions_have_names_of_their_own() {
    let host = load(&machine(&[("SPX", 1), ("DPX", 2)])).unwrap();
    let described = host.gpus.iter().map(|gpu| {
        let alias = gpu.alias.as_ref().unwrap();
        format!("{} {} {} {alias} {}", gpu.index, gpu.node(), gpu.uuid, gpu.arch_name())
    });
    let expected = [
        "0 /dev/dri/renderD136 GPU-0000000000000003-0 1 gfx942",
        "1 /dev/dri/renderD137 GPU-0000000000000003-1 2 gfx942",
        "2 /dev/dri/renderD128 GPU-0000000000000063 GPU-0000000000000063 gfx942",
    ];
    assert_eq!(Vec::from_iter(described), expected);
}

#[test]
fn cards_without_an_id_of_their_own_are_named_by_their_address() {
    let sys = machine(&[("SPX", 1); 3]);
    for (node, from, to) in [(1, "unique_id 99", "unique_id 3"), (3, "unique_id 67\n", "")] {
        let path = sys.path().join(format!("{KFD}/topology/nodes/{node}/properties"));
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    }
    let uuids = Vec::from_iter(load(&sys).unwrap().gpus.into_iter().map(|gpu| gpu.uuid));
    assert_eq!(uuids, ["GPU-0000-03-00-0", "GPU-0000-43-00-0", "GPU-0000-63-00-0"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..crate::seeded() })]

    #[test]
    fn damage_to_any_one_file_never_shifts_an_index(
        cards in cards(),
        which in any::<prop::sample::Index>(),
        content in prop::option::of(prop::collection::vec(any::<u8>(), 0..40)),
    ) {
        let sys = machine(&cards);
        let whole = load(&sys).unwrap();
        let parts = parts(sys.path());
        let part = which.get(&parts);
        match (part.is_dir(), content) {
            (true, _) => fs::remove_dir_all(part).unwrap(),
            (false, Some(content)) => fs::write(part, content).unwrap(),
            (false, None) => fs::remove_file(part).unwrap(),
        }
        match load(&sys) {
            Ok(host) => for gpu in host.gpus {
                let before = &whole.gpus[gpu.index as usize];
                prop_assert_eq!((gpu.minor, gpu.uuid), (before.minor, before.uuid.clone()), "{:?}", part);
            },
            Err(error) => prop_assert!(error.to_string().contains("amdgpu") || error.to_string().contains("kfd"), "{error}"),
        }
    }

    #[test]
    fn a_cgroup_that_hides_any_gpus_leaves_each_its_place(cards in cards(), hidden in any::<u32>()) {
        let mut sysfs = Sysfs::read(machine(&cards).path()).unwrap();
        let minors = |sysfs: &Sysfs| {
            Vec::from_iter(places(sysfs).unwrap().iter().map(|place| place.render_minor))
        };
        let before = minors(&sysfs);
        let all = sysfs.nodes.len();
        sysfs.nodes.retain(|node| hidden >> (node.properties.render_minor - 128) & 1 == 0);
        let unread = || Unread { why: String::new(), is_forbidden: true };
        sysfs.unread_nodes.resize_with(all - sysfs.nodes.len(), unread);
        prop_assert_eq!(minors(&sysfs), before);
    }
}
