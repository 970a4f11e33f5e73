//! What the targets in `.ci/fuzz/` check. It is here because the parsers are private.

#![allow(clippy::indexing_slicing, clippy::unwrap_used)]

use std::collections::BTreeMap;

use crate::gpu::Vendor;
use crate::linux::device_filter::{self, DeviceNumber};
use crate::linux::elf::Object;
use crate::linux::ld_cache::{Cache, Entry};
use crate::linux::ld_conf;
use crate::makes;
use crate::request::requirement::{Facts, GpuFacts, Requirement};
use crate::request::{Container, DeviceList, Environment, Policy, Reading};
use crate::version::Version;

/// Whatever is read survives an insertion and being written back.
pub fn ld_cache(input: &[u8]) {
    let Some(mut cache) = Cache::parse(input) else { return };
    cache.insert(vec![Entry::new("libcuda.so.1", "/lib/libcuda.so.1", 0x303)], |_, _| false);
    let file = cache.to_bytes();
    // Beyond the limit it is no longer read.
    if file.len() < 1 << 20 {
        assert_eq!(Cache::parse(&file).unwrap().entries(), cache.entries());
    }
}

/// The input is several files, which may include each other.
pub fn ld_conf(input: &[u8]) {
    let names = [ld_conf::PATH, "/etc/a", "/etc/d/a.conf", "/etc/d/b.conf"];
    let files: BTreeMap<&str, &[u8]> =
        names.into_iter().zip(input.split(|&byte| byte == 0)).collect();
    let found = ld_conf::directories(&files);
    assert!(found.len() <= 256 && found.iter().all(|dir| dir.is_absolute()));
}

pub fn elf(input: &[u8]) {
    let Some(object) = Object::open(input) else { return };
    object.note("NVIDIA Corporation");
    if let Some(names) = object.names() {
        assert_eq!(object.soname(), Some(names.soname.clone()));
        assert!(names.soname.iter().chain(&names.needed).all(|name| !name.contains('/')));
    }
}

/// A list that is understood means the same once it has been printed. Further lines of the
/// input are other variables.
pub fn selectors(input: &[u8]) {
    let read = |text: &str| {
        let container = Container { env: Environment::new(text.lines()), ..Container::default() };
        makes::read(Vendor::Nvidia, &container, Reading::Plain, &Policy::default())
            .ok()
            .flatten()
            .map(|request| request.selection.devices)
    };
    let text = format!("NVIDIA_VISIBLE_DEVICES={}", String::from_utf8_lossy(input));
    match read(&text) {
        Some(DeviceList::All) => assert!(text.to_lowercase().contains("all")),
        Some(DeviceList::These(selectors)) if !selectors.is_empty() => {
            let printed = selectors.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let again = read(&format!("NVIDIA_VISIBLE_DEVICES={printed}"));
            assert_eq!(again, Some(DeviceList::These(selectors)));
        }
        _ => {}
    }
}

/// A requirement holds exactly if one of its alternatives does alone.
pub fn requirement(input: &[u8]) {
    let [cuda, driver, arch] =
        ["12.4", "550.54.14", "8.0"].map(|text| Version::parse(text).unwrap());
    let gpu = GpuFacts {
        arch: Some(&arch),
        target: None,
        brand: "Tesla",
        memory: Some(1 << 36),
        model: "A100",
        profile: "",
    };
    let facts = Facts { cuda: Some(&cuda), driver: &driver, gpu: Some(gpu) };
    let Ok(whole) = Requirement::parse("R", &String::from_utf8_lossy(input)) else { return };
    let alone = |text: &str| Requirement::parse("R", text).unwrap().holds(&facts);
    let any = whole.alternatives.iter().any(|alternative| alone(&alternative.text));
    assert_eq!(whole.holds(&facts), any || whole.alternatives.is_empty());
}

/// The input is an access and then device numbers. The program is rewritten twice.
pub fn device_filter(input: &[u8]) {
    let words: Vec<u32> = input.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let Some((&access, rest)) = words.split_first_chunk::<3>() else { return };
    let numbers = rest.as_chunks().0.iter().map(|&[major, minor]| DeviceNumber { major, minor });
    let devices: Vec<DeviceNumber> = numbers.collect();
    let (first, second) = devices.split_at(devices.len() / 2);
    let program = device_filter::deciding(
        true,
        second,
        &device_filter::deciding(true, first, &device_filter::answering(0)),
    );
    let named = access[0] & 0xffff == 2
        && devices.contains(&DeviceNumber { major: access[1], minor: access[2] });
    assert_eq!(device_filter::interpret(&program, access), Some(u32::from(named)));
}
