//! Reading a cache in any of its three layouts.

use super::*;

const MAX_EXTENSIONS: usize = 64;
const MAX_HWCAPS: usize = 1024;

impl<'a> Cache<'a> {
    /// `None` if `file` is not a whole cache for this byte order, or is beyond our limits.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut reader = Reader { file, allowance: MAX_SIZE };
        if file.starts_with(NEW_MAGIC) {
            return reader.new_format(file, Layout::New);
        }
        if !file.starts_with(OLD_MAGIC) {
            return None;
        }
        let table = table::<OLD_ENTRY>(file, OLD_HEADER, offset(file, OLD_COUNT)?)?;
        let end = OLD_HEADER + table.len() * OLD_ENTRY;
        if let Some(new) = file.get(end.next_multiple_of(8)..)
            && new.starts_with(NEW_MAGIC)
        {
            return reader.new_format(new, Layout::Combined);
        }
        Some(Self {
            layout: Layout::Old,
            entries: reader.entries(table, file.get(end..)?)?,
            extensions: Vec::new(),
        })
    }
}

struct Reader<'a> {
    file: &'a [u8],
    /// How many more bytes may be taken. Entries can share a string, so the size of the file
    /// bounds neither the work nor what we would write back.
    allowance: usize,
}

impl<'a> Reader<'a> {
    fn new_format(&mut self, new: &'a [u8], layout: Layout) -> Option<Cache<'a>> {
        if ![0, BYTE_ORDER].contains(&(new.get(NEW_BYTE_ORDER)? & 3)) {
            return None;
        }
        let table = table::<NEW_ENTRY>(new, NEW_HEADER, offset(new, NEW_COUNT)?)?;
        Some(Cache {
            layout,
            entries: self.entries(table, new)?,
            extensions: match offset(new, NEW_EXTENSIONS)? {
                0 => Vec::new(),
                at => self.extensions(self.file.get(at..)?, new)?,
            },
        })
    }

    /// An old entry is the first half of a new one.
    fn entries<const N: usize>(
        &mut self,
        table: &[[u8; N]],
        strings: &'a [u8],
    ) -> Option<Vec<Entry<'a>>> {
        let mut entries = Vec::with_capacity(table.len());
        for raw in table {
            let hwcap = raw.get(16..).and_then(<[u8]>::first_chunk);
            entries.push(Entry {
                flags: word(raw, 0)?,
                name: self.string(strings, offset(raw, 4)?)?.into(),
                path: self.string(strings, offset(raw, 8)?)?.into(),
                os_version: word(raw, 12).unwrap_or(0),
                hwcap: hwcap.copied().map_or(0, u64::from_ne_bytes),
            });
        }
        Some(entries)
    }

    fn extensions(&mut self, directory: &[u8], strings: &'a [u8]) -> Option<Vec<Extension<'a>>> {
        let count = offset(directory, 4)?;
        if word(directory, 0)? != EXTENSION_MAGIC || count > MAX_EXTENSIONS {
            return None;
        }
        let sections = table::<EXTENSION>(directory, EXTENSIONS_HEADER, count)?.iter().map(|raw| {
            let data = self.file.get(offset(raw, 8)?..)?.get(..offset(raw, 12)?)?;
            self.allowance = self.allowance.checked_sub(data.len())?;
            let (tag, flags) = (word(raw, 0)?, word(raw, 4)?);
            let content = match (tag, data.as_chunks::<4>().0) {
                (HWCAPS_TAG, names) if names.len() > MAX_HWCAPS => return None,
                (HWCAPS_TAG, names) => {
                    let names = names.iter().map(|at| self.string(strings, offset(at, 0)?));
                    Content::Hwcaps(names.collect::<Option<_>>()?)
                }
                _ => Content::Opaque(data),
            };
            Some(Extension { tag, flags, content })
        });
        sections.collect()
    }

    fn string(&mut self, strings: &'a [u8], at: usize) -> Option<&'a [u8]> {
        let rest = strings.get(at..)?;
        let string = rest.get(..memchr::memchr(0, rest)?)?;
        self.allowance = self.allowance.checked_sub(string.len())?;
        Some(string)
    }
}

fn table<const N: usize>(bytes: &[u8], at: usize, count: usize) -> Option<&[[u8; N]]> {
    let table = bytes.get(at..)?.as_chunks().0.get(..count)?;
    (count <= MAX_ENTRIES).then_some(table)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn offset(bytes: &[u8], at: usize) -> Option<usize> {
    usize::try_from(word(bytes, at)?).ok()
}
