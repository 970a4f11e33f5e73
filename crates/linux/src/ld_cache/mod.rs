//! glibc's `/etc/ld.so.cache`.
//!
//! ```text
//! old:       "ld.so-1.7.0\0" count | 12-byte entries | strings
//! new:       "glibc-ld.so.cache1.1" 28 more bytes | 24-byte entries | strings | extensions
//! combined:  the old header and entries, then all of the new format where the strings would be
//! ```
//!
//! An old entry's strings count from the end of the old table, a new entry's from the new
//! header, and an extension's data from the start of the file. Numbers are in the machine's
//! byte order. The loader bisects the table, so its order is part of the format.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::HashSet;

pub const PATH: &str = "/etc/ld.so.cache";
/// The largest file that is read, and the most that its entries' strings may add up to.
pub const MAX_SIZE: usize = 12 << 20;
const MAX_ENTRIES: usize = 150_000;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_COUNT: usize = 12;
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;
const NEW_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
/// The offsets of the header's fields. The size of the strings follows the count.
const NEW_COUNT: usize = 20;
const NEW_BYTE_ORDER: usize = 28;
const NEW_EXTENSIONS: usize = 32;
const NEW_HEADER: usize = 48;
const NEW_ENTRY: usize = 24;
/// The header's mark for this machine's byte order. Before glibc 2.33 it was left zero.
const BYTE_ORDER: u8 = if cfg!(target_endian = "little") { 2 } else { 3 };
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const EXTENSIONS_HEADER: usize = 8;
const EXTENSION: usize = 16;
const HWCAPS_TAG: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cache<'a> {
    layout: Layout,
    entries: Vec<Entry<'a>>,
    extensions: Vec<Extension<'a>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Layout {
    Old,
    Combined,
    /// `ldconfig` writes this since glibc 2.32, but loaders have read it since 2.2.
    #[default]
    New,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry<'a> {
    /// What a program asks the loader for.
    pub name: Cow<'a, [u8]>,
    pub path: Cow<'a, [u8]>,
    /// The ABI.
    pub flags: u32,
    os_version: u32,
    /// Processor features that the file needs, or an index into [`Content::Hwcaps`].
    hwcap: u64,
}

#[derive(Clone, Debug, PartialEq)]
struct Extension<'a> {
    tag: u32,
    flags: u32,
    content: Content<'a>,
}

#[derive(Clone, Debug, PartialEq)]
enum Content<'a> {
    /// The names of `glibc-hwcaps` subdirectories. They are in the string table, so they move.
    Hwcaps(Vec<&'a [u8]>),
    Opaque(&'a [u8]),
}

impl Entry<'_> {
    /// An entry for any processor and any kernel.
    pub fn new(name: impl Into<Vec<u8>>, path: impl Into<Vec<u8>>, flags: u32) -> Self {
        Self { name: name.into().into(), path: path.into().into(), flags, os_version: 0, hwcap: 0 }
    }

    /// The directory and the file name of the path.
    pub fn split_path(&self) -> (&[u8], &[u8]) {
        let start = memchr::memrchr(b'/', &self.path).map_or(0, |slash| slash + 1);
        let (dir, file) = self.path.split_at(start);
        (dir.strip_suffix(b"/").unwrap_or(dir), file)
    }

    /// The order of the table. Of entries that it finds equal, the loader takes the first.
    fn table_order(&self, other: &Self) -> Ordering {
        self.key_order(other).then((self.hwcap == 0).cmp(&(other.hwcap == 0)))
    }

    fn key_order(&self, other: &Self) -> Ordering {
        compare_names(&other.name, &self.name).then(other.flags.cmp(&self.flags))
    }
}

impl<'a> Cache<'a> {
    pub fn entries(&self) -> &[Entry<'a>] {
        &self.entries
    }

    /// The directories that hold its libraries.
    pub fn directories(&self) -> HashSet<&[u8]> {
        // Neighbours mostly share theirs, and comparing is cheaper than hashing.
        let (mut all, mut last) = (HashSet::new(), None);
        for dir in self.entries.iter().map(|entry| entry.split_path().0) {
            if last.replace(dir) != Some(dir) {
                all.insert(dir);
            }
        }
        all
    }

    /// The entries that the loader finds as good as this one.
    pub fn find(&self, entry: &Entry) -> &[Entry<'a>] {
        let start = self.entries.partition_point(|other| other.table_order(entry).is_lt());
        let end = self.entries.partition_point(|other| other.table_order(entry).is_le());
        self.entries.get(start..end).unwrap_or_default()
    }

    pub fn retain(&mut self, keep: impl FnMut(&Entry) -> bool) {
        self.entries.retain(keep);
    }

    /// Removes the entries with this one's name and ABI, for whichever processor they are.
    pub fn remove_like(&mut self, entry: &Entry) {
        let start = self.entries.partition_point(|other| other.key_order(entry).is_lt());
        let like =
            self.entries.iter().skip(start).take_while(|other| other.key_order(entry).is_eq());
        self.entries.drain(start..start + like.count());
    }

    /// Adds entries where the loader will find them, and moves no other.
    ///
    /// A new entry goes ahead of those with its name and ABI, except the leading ones for
    /// which `yields(new, old)` holds. New entries keep their order among themselves.
    pub fn insert(&mut self, mut new: Vec<Entry<'a>>, yields: impl Fn(&Entry, &Entry) -> bool) {
        new.sort_by(Entry::table_order);
        let mut start = 0;
        let place = |entry: &Entry| {
            let rest = self.entries.get(start..).unwrap_or_default();
            let before = rest.partition_point(|other| other.table_order(entry).is_lt());
            let rivals = rest.iter().skip(before);
            start += before
                + rivals
                    .take_while(|other| other.table_order(entry).is_eq() && yields(entry, other))
                    .count();
            start
        };
        let places: Vec<usize> = new.iter().map(place).collect();

        // In place and from the end, since the table can take megabytes.
        let mut end = self.entries.len();
        self.entries.reserve_exact(new.len());
        self.entries.resize(end + new.len(), Entry::new("", "", 0));
        for (earlier, (entry, place)) in new.into_iter().zip(places).enumerate().rev() {
            (place..end).rev().for_each(|old| self.entries.swap(old, old + earlier + 1));
            if let Some(gap) = self.entries.get_mut(place + earlier) {
                *gap = entry;
            }
            end = place;
        }
    }
}

/// The loader's order of names: runs of digits compare as numbers, and after any other byte.
pub fn compare_names(mut left: &[u8], mut right: &[u8]) -> Ordering {
    loop {
        let (a, b) = (next_token(&mut left), next_token(&mut right));
        if a != b || a == Token::Byte(0) {
            return a.cmp(&b);
        }
    }
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Token {
    /// A C `char`, whose sign depends on the processor. The end of the name is 0.
    Byte(std::ffi::c_char),
    /// A C `int`, which the loader lets overflow.
    Number(i32),
}

fn next_token(name: &mut &[u8]) -> Token {
    let mut number = None;
    while let Some((digit @ b'0'..=b'9', rest)) = name.split_first() {
        let tens = number.unwrap_or(0i32).wrapping_mul(10);
        number = Some(tens.wrapping_add(i32::from(digit - b'0')));
        *name = rest;
    }
    number.map(Token::Number).unwrap_or_else(|| {
        let byte = name.split_off_first().copied().unwrap_or(0);
        Token::Byte(std::ffi::c_char::from_ne_bytes([byte]))
    })
}
