//! Writing a cache in the layout that it was read in.
//!
//! The file can take megabytes, so it is built in one buffer: the tables are left blank, and
//! filled in as their strings are appended.

use super::*;

impl Cache<'_> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let (has_old, has_new) = (self.layout != Layout::New, self.layout != Layout::Old);
        let is_in_old = |entry: &Entry| has_old && entry.hwcap == 0;
        // 32-bit and 64-bit loaders align the new header differently. After an even number
        // of old entries both look in the same place.
        let step = if has_new { 2 } else { 1 };
        let old_count = self.entries.iter().filter(|e| is_in_old(e)).count().next_multiple_of(step);
        let base = if has_old { OLD_HEADER + old_count * OLD_ENTRY } else { 0 };
        // Without a gap, a path in the place of the new header could pass for one.
        let strings = base + if has_new { NEW_HEADER + self.entries.len() * NEW_ENTRY } else { 8 };

        let most: usize = self.entries.iter().map(|e| e.path.len() + e.name.len() + 2).sum();
        let mut out = Output { bytes: Vec::with_capacity(strings + most + 4096), base };
        out.bytes.resize(strings, 0);
        let (mut old, mut new) = (OLD_HEADER, base + NEW_HEADER);
        for entry in &self.entries {
            let [name, path] = out.add_strings(entry);
            if is_in_old(entry) {
                old = out.put_words(old, &[entry.flags, name, path]);
            }
            if has_new {
                new = out.put_words(new, &[entry.flags, name, path, entry.os_version]);
                new = out.put(new, &entry.hwcap.to_ne_bytes());
            }
        }
        if old < base {
            // The last entry fills the spare place too.
            out.bytes.copy_within(old - OLD_ENTRY..old, old);
        }
        let sections: Vec<Vec<u8>> = self.extensions.iter().map(|e| out.section(e)).collect();

        if has_old {
            out.put(0, OLD_MAGIC);
            out.put_words(OLD_COUNT, &[word(old_count)]);
        }
        if has_new {
            let sizes = [self.entries.len(), out.bytes.len() - strings].map(word);
            let extensions = out.add_extensions(&self.extensions, &sections);
            out.put(base, NEW_MAGIC);
            out.put_words(base + NEW_COUNT, &sizes);
            out.put(base + NEW_BYTE_ORDER, &[BYTE_ORDER]);
            out.put_words(base + NEW_EXTENSIONS, &[extensions]);
        }
        out.bytes
    }
}

struct Output {
    bytes: Vec<u8>,
    /// Where the offsets of strings count from.
    base: usize,
}

impl Output {
    /// Returns the offsets of the name and the path.
    fn add_strings(&mut self, entry: &Entry) -> [u32; 2] {
        let path = self.add_string(&entry.path);
        let name = match entry.path.strip_suffix(&*entry.name) {
            Some(directory) => path + word(directory.len()),
            None => self.add_string(&entry.name),
        };
        [name, path]
    }

    fn add_string(&mut self, string: &[u8]) -> u32 {
        let offset = word(self.bytes.len() - self.base);
        self.bytes.extend_from_slice(string);
        self.bytes.push(0);
        offset
    }

    /// An extension's data. Its strings go with the others.
    fn section(&mut self, extension: &Extension) -> Vec<u8> {
        match &extension.content {
            Content::Opaque(bytes) => bytes.to_vec(),
            Content::Hwcaps(names) => {
                names.iter().flat_map(|name| self.add_string(name).to_ne_bytes()).collect()
            }
        }
    }

    /// Returns where their directory is, which is 0 if there are none.
    fn add_extensions(&mut self, extensions: &[Extension], sections: &[Vec<u8>]) -> u32 {
        if extensions.is_empty() {
            return 0;
        }
        let directory = self.align();
        self.bytes.resize(directory + EXTENSIONS_HEADER + extensions.len() * EXTENSION, 0);
        let mut at = self.put_words(directory, &[EXTENSION_MAGIC, word(extensions.len())]);
        for (extension, data) in extensions.iter().zip(sections) {
            let [start, size] = [self.align(), data.len()].map(word);
            self.bytes.extend_from_slice(data);
            at = self.put_words(at, &[extension.tag, extension.flags, start, size]);
        }
        word(directory)
    }

    fn put_words(&mut self, at: usize, words: &[u32]) -> usize {
        words.iter().fold(at, |at, word| self.put(at, &word.to_ne_bytes()))
    }

    /// Fills in a blank, and returns where that ends.
    fn put(&mut self, at: usize, bytes: &[u8]) -> usize {
        let end = at + bytes.len();
        if let Some(blank) = self.bytes.get_mut(at..end) {
            blank.copy_from_slice(bytes);
        }
        end
    }

    fn align(&mut self) -> usize {
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        self.bytes.len()
    }
}

/// The limits on what is read and scanned keep every size far below 4 GiB.
fn word(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}
