//! Writing a cache in the layout that it was read in.

use super::*;

impl Cache<'_> {
    pub fn to_bytes(&self) -> Vec<u8> {
        // Strings count from the end of the old table, which is also where the new header is.
        let mut strings = Strings {
            list: Vec::with_capacity(self.entries.len()),
            end: match self.layout {
                Layout::Old => 0,
                _ => NEW_HEADER + self.entries.len() * NEW_ENTRY,
            },
        };
        let start = strings.end;
        if self.layout == Layout::Old {
            // A path in the place of the combined layout's second header could pass for one.
            strings.add(&[0; 7]);
        }
        let placed: Vec<Placed> = self.entries.iter().map(|e| strings.place(e)).collect();
        let sections: Vec<Vec<u8>> = self.extensions.iter().map(|e| strings.section(e)).collect();

        let mut out = Output(Vec::with_capacity(strings.end + placed.len() * OLD_ENTRY + 4096));
        if self.layout != Layout::New {
            out.old_table(&placed, self.layout);
        }
        if self.layout != Layout::Old {
            let extensions_at = match self.extensions.is_empty() {
                true => 0,
                false => (out.0.len() + strings.end).next_multiple_of(4),
            };
            out.new_table(&placed, strings.end - start, extensions_at);
        }

        for string in strings.list {
            out.0.extend_from_slice(string);
            out.0.push(0);
        }
        if !self.extensions.is_empty() {
            out.extensions(&self.extensions, &sections);
        }
        out.0
    }
}

/// An entry with the offsets of its strings.
struct Placed<'a> {
    entry: &'a Entry<'a>,
    name: usize,
    path: usize,
}

struct Strings<'a> {
    list: Vec<&'a [u8]>,
    end: usize,
}

impl<'a> Strings<'a> {
    fn add(&mut self, string: &'a [u8]) -> usize {
        let at = self.end;
        self.list.push(string);
        self.end += string.len() + 1;
        at
    }

    fn place(&mut self, entry: &'a Entry) -> Placed<'a> {
        let path = self.add(&entry.path);
        let name = match entry.path.strip_suffix(&*entry.name) {
            Some(directory) => path + directory.len(),
            None => self.add(&entry.name),
        };
        Placed { entry, name, path }
    }

    fn section(&mut self, extension: &'a Extension) -> Vec<u8> {
        let mut data = Output(Vec::new());
        match &extension.content {
            Content::Opaque(bytes) => data.0.extend_from_slice(bytes),
            Content::Hwcaps(names) => names.iter().for_each(|name| data.size(self.add(name))),
        }
        data.0
    }
}

struct Output(Vec<u8>);

impl Output {
    fn old_table(&mut self, placed: &[Placed], layout: Layout) {
        let mut plain: Vec<&Placed> = placed.iter().filter(|p| p.entry.hwcap == 0).collect();
        // 32-bit and 64-bit loaders align the new header differently. After an even number
        // of entries both look in the same place.
        if layout == Layout::Combined && plain.len() % 2 == 1 {
            plain.extend(plain.last().copied());
        }
        self.0.extend_from_slice(OLD_MAGIC);
        self.align();
        self.size(plain.len());
        plain.into_iter().for_each(|placed| self.entry(placed));
    }

    fn new_table(&mut self, placed: &[Placed], strings_size: usize, extensions_at: usize) {
        self.0.extend_from_slice(NEW_MAGIC);
        self.size(placed.len());
        self.size(strings_size);
        self.0.extend_from_slice(&[BYTE_ORDER, 0, 0, 0]);
        self.size(extensions_at);
        self.0.extend_from_slice(&[0; 12]);
        for placed in placed {
            self.entry(placed);
            self.word(placed.entry.os_version);
            self.0.extend_from_slice(&placed.entry.hwcap.to_ne_bytes());
        }
    }

    fn extensions(&mut self, extensions: &[Extension], sections: &[Vec<u8>]) {
        self.align();
        self.word(EXTENSION_MAGIC);
        self.size(extensions.len());
        let mut at = self.0.len() + extensions.len() * 16;
        for (extension, data) in extensions.iter().zip(sections) {
            self.word(extension.tag);
            self.word(extension.flags);
            self.size(at);
            self.size(data.len());
            at += data.len().next_multiple_of(4);
        }
        for data in sections {
            self.align();
            self.0.extend_from_slice(data);
        }
    }

    fn entry(&mut self, placed: &Placed) {
        self.word(placed.entry.flags);
        self.size(placed.name);
        self.size(placed.path);
    }

    fn word(&mut self, word: u32) {
        self.0.extend_from_slice(&word.to_ne_bytes());
    }

    /// The limits on what is read and scanned keep every size far below 4 GiB.
    fn size(&mut self, size: usize) {
        self.word(u32::try_from(size).unwrap_or(u32::MAX));
    }

    fn align(&mut self) {
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }
}
