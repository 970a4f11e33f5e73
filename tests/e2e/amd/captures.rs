//! Discovery on what KFD showed on real machines: the `testdata` of AMD's k8s-device-plugin.
//!
//! `make test-whole-driver AMD_CAPTURES=DIR` runs these. The captures have only KFD's side of sysfs, so the
//! cards and their nodes are made to fit. With `AMD_TOOLKIT_LIST=COMMAND`, the order is also compared
//! with that of the render nodes which that command prints.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{column, json_of};
use crate::sim::amd::{Card, NODES};
use crate::sim::{Host, Sim, Way, sh};

fn setting(name: &str) -> Option<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    if value.is_none() {
        let message = format!("{name} is not set; see docs/testing.md");
        assert!(std::env::var_os("CI").is_none(), "{message}");
        // The test harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("\nSKIPPED: {message}\n").as_bytes()).unwrap();
    }
    value
}

/// The cards that the nodes in `dir` belong to.
fn cards_of(dir: &Path, mode: Option<&'static str>) -> Vec<Card> {
    let mut cards: Vec<Card> = Vec::new();
    for node in 0.. {
        let Ok(text) = std::fs::read_to_string(dir.join(format!("{node}/properties"))) else {
            break;
        };
        let property = |key: &str| -> u32 {
            let mut lines = text.lines().filter_map(|line| line.split_once(' '));
            lines.find(|(its, _)| *its == key).unwrap().1.parse().unwrap()
        };
        let minor = property("drm_render_minor");
        let (domain, bus) = (property("domain"), property("location_id") >> 8);
        match cards.last_mut() {
            _ if minor == 0 => {}
            Some(card) if (card.domain, card.bus) == (domain, bus) => card.partitions += 1,
            _ => {
                // The capture with 63 partitions has no minor above 190.
                let possible = if mode.is_some() { 8 } else { 1 };
                let minors = (minor..minor + possible).filter(|minor| *minor <= 190).collect();
                cards.push(Card { domain, bus, mode, minors, ..Card::mi210(0, 0) });
            }
        }
    }
    cards
}

fn on_capture(path: &str, mode: Option<&'static str>, part: impl FnOnce(&mut Sim)) {
    let Some(captures) = setting("AMD_CAPTURES") else { return };
    let dir = PathBuf::from(captures).join(path);
    Host::with_amd_cards(cards_of(&dir, mode)).run(|sim| {
        sh(&format!("rm -r {NODES}; cp -r '{}' {NODES}", dir.display()));
        let list = json_of("list");
        assert_eq!(column(&list["lost_gpus"], "reason"), "");
        if let Some(toolkit) = setting("AMD_TOOLKIT_LIST") {
            let theirs = sh(&format!("{toolkit} | grep -o '/dev/dri/renderD[0-9]*'"));
            assert_eq!(column(&list["gpus"], "device"), theirs.replace('\n', " "));
        }
        part(sim);
    });
}

fn distinct(field: &str) -> Vec<String> {
    let mut values =
        Vec::from_iter(column(&json_of("list")["gpus"], field).split(' ').map(String::from));
    values.sort();
    values.dedup();
    values
}

#[test]
#[ignore = "needs AMD's captures: run `make test-whole-driver AMD_CAPTURES=DIR`"]
fn eight_mi210_in_two_hives() {
    on_capture("topo-mi210-xgmi-pcie/nodes", None, |sim| {
        assert_eq!(column(&json_of("list")["gpus"], "minor"), "130 131 129 128 134 135 133 132");
        assert_eq!(distinct("arch"), ["gfx90a"]);
        assert_eq!(
            sim.bundle().amd(&format!("{:#x}", 1801979520617338022u64)).output(Way::Shim, "gpus"),
            "128"
        );
        let _one = sim.bundle().count(1).sleeper(Way::Shim);
        assert_eq!(sim.bundle().count(4).output(Way::Shim, "gpus"), "132,133,134,135");
    });
}

#[test]
#[ignore = "needs AMD's captures: run `make test-whole-driver AMD_CAPTURES=DIR`"]
fn mi300_in_63_partitions() {
    on_capture("topo-mi300-cpx/topology/nodes", Some("CPX"), |sim| {
        assert_eq!((distinct("uuid").len(), distinct("bus_id").len()), (63, 8));
        assert_eq!(distinct("arch"), ["gfx942"]);
        assert_eq!(sim.bundle().amd("62").output(Way::Hook, "gpus"), "190");
    });
}

#[test]
#[ignore = "needs AMD's captures: run `make test-whole-driver AMD_CAPTURES=DIR`"]
fn mi308_in_32_partitions_and_two_pci_domains() {
    on_capture("topology-parsing-mi308/topology/nodes", Some("CPX"), |sim| {
        assert_eq!((distinct("uuid").len(), distinct("bus_id").len()), (32, 8));
        assert_eq!(distinct("memory_bytes"), ["51522830336", "51539607552"]);
        assert_eq!(sim.bundle().amd("0001:0b:00.0").output(Way::Shim, "gpus"), "160,161,162,163");
    });
}
