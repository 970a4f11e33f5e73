//! What the targets in `.ci/fuzz/` check. It is here so that the tests compile it.

#![allow(clippy::indexing_slicing, clippy::unwrap_used)]

use std::collections::BTreeMap;

use crate::device_filter::{self, DeviceNumber};
use crate::elf::Object;
use crate::ld_cache::{Cache, Entry};
use crate::ld_conf;

/// Whatever is read survives an insertion and being written back.
pub fn ld_cache(input: &[u8]) {
    let Some(mut cache) = Cache::parse(input) else { return };
    cache.insert(vec![Entry::new("libnew.so.1", "/lib/libnew.so.1", 0x303)], |_, _| false);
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
    object.note("GNU");
    if let Some(names) = object.names() {
        assert_eq!(object.soname(), Some(names.soname.clone()));
        assert!(names.soname.iter().chain(&names.needed).all(|name| !name.contains('/')));
    }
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
