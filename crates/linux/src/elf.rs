//! What the loader needs to know of a shared library, read without reading the library.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use goblin::container::Ctx;
use goblin::elf::header::{EM_386, EM_AARCH64, EM_X86_64, ET_DYN};
use goblin::elf::program_header::{PT_DYNAMIC, PT_INTERP};
use goblin::elf::section_header::SHT_NOTE;
use goblin::elf::{Dynamic, Elf, Header, ProgramHeader, SectionHeader, dynamic};
use serde::{Deserialize, Serialize};

/// The most that is read of one table or note. Real ones are a few hundred bytes.
const MAX_PIECE: usize = 16 << 10;
const MAX_NAME: usize = 256;
const MAX_NEEDED: usize = 64;

/// Bytes that can be read in pieces. A file is never mapped: one that shrinks raises SIGBUS.
pub trait Source {
    /// Up to `length` bytes at `offset`.
    fn piece(&self, offset: u64, length: usize) -> Option<Vec<u8>>;
}

impl Source for File {
    fn piece(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length.min(MAX_PIECE)];
        let read = self.read_at(&mut bytes, offset).ok()?;
        bytes.truncate(read);
        Some(bytes)
    }
}

#[cfg(any(test, fuzzing))]
impl Source for [u8] {
    fn piece(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let rest = self.get(usize::try_from(offset).ok()?..)?;
        Some(rest.iter().copied().take(length.min(MAX_PIECE)).collect())
    }
}

/// The ABIs of the processors that we run on.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub enum Abi {
    X86_64,
    I386,
    Aarch64,
}

impl Abi {
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// The flags of an `ld.so.cache` entry for a library of this ABI.
    pub fn cache_flags(self) -> u32 {
        match self {
            Self::X86_64 => 0x0303,
            Self::I386 => 0x0003,
            Self::Aarch64 => 0x0a03,
        }
    }

    /// The processor's name in Debian's directories and musl's files.
    pub fn processor(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::I386 => "i386",
            Self::Aarch64 => "aarch64",
        }
    }

    /// Where glibc's loader is, on every system that runs other people's programs.
    pub fn interpreter(self) -> &'static str {
        match self {
            Self::X86_64 => "/lib64/ld-linux-x86-64.so.2",
            Self::I386 => "/lib/ld-linux.so.2",
            Self::Aarch64 => "/lib/ld-linux-aarch64.so.1",
        }
    }

    /// The directories in which a distribution keeps this ABI's libc, the most specific first.
    /// Each has a twin beneath `/usr`.
    pub fn system_dirs(self) -> [String; 3] {
        let sized = if self == Self::I386 { "/lib32" } else { "/lib64" };
        let multiarch = format!("/lib/{}-linux-gnu", self.processor());
        [multiarch, sized.to_owned(), "/lib".to_owned()]
    }
}

/// A shared object whose header has been read.
pub struct Object<'a, S: ?Sized> {
    pub abi: Abi,
    source: &'a S,
    header: Header,
    ctx: Ctx,
}

/// The names in an object's dynamic section.
#[derive(Debug, PartialEq)]
pub struct Names {
    pub soname: Option<String>,
    pub needed: Vec<String>,
}

impl<'a, S: Source + ?Sized> Object<'a, S> {
    /// `None` for anything but a shared object of a known ABI.
    pub fn open(source: &'a S) -> Option<Self> {
        Self::of_any_type(source).filter(|object| object.header.e_type == ET_DYN)
    }

    fn of_any_type(source: &'a S) -> Option<Self> {
        let header = Elf::parse_header(&source.piece(0, 64)?).ok()?;
        let ctx = Ctx::new(header.container().ok()?, header.endianness().ok()?);
        let abi = match (header.e_machine, ctx.is_big()) {
            (EM_X86_64, true) => Abi::X86_64,
            (EM_386, false) => Abi::I386,
            (EM_AARCH64, true) => Abi::Aarch64,
            _ => return None,
        };
        Some(Self { abi, source, header, ctx })
    }

    /// The SONAME alone. The inner `None` is a library that has none.
    pub fn soname(&self) -> Option<Option<String>> {
        self.soname_in(&self.dynamic()?)
    }

    pub fn names(&self) -> Option<Names> {
        let dynamic = self.dynamic()?;
        let needed = dynamic.dyns.iter().filter(|d| d.d_tag == dynamic::DT_NEEDED);
        let needed = needed.take(MAX_NEEDED);
        Some(Names {
            soname: self.soname_in(&dynamic)?,
            needed: needed.filter_map(|d| self.name(&dynamic, d.d_val)).collect(),
        })
    }

    /// The content of the first note section that `owner` wrote. Sections are searched, not
    /// segments, since a note need not be loaded.
    pub fn note(&self, owner: &str) -> Option<Vec<u8>> {
        let count = usize::from(self.header.e_shnum);
        let size = count * SectionHeader::size(self.ctx);
        let table = self.source.piece(self.header.e_shoff, size)?;
        let sections = SectionHeader::parse_from(&table, 0, count, self.ctx).ok()?;
        let mut notes = sections.iter().filter(|s| s.sh_type == SHT_NOTE);
        notes.find_map(|section| {
            let size = usize::try_from(section.sh_size).ok()?;
            let note = self.source.piece(section.sh_offset, size)?;
            let (words, _) = note.as_chunks();
            let word = |at: usize| usize::try_from(u32::from_le_bytes(*words.get(at)?)).ok();
            let (name, rest) =
                note.get(12..)?.split_at_checked(word(0)?.checked_next_multiple_of(4)?)?;
            let content = rest.get(..word(1)?)?;
            (until_nul(name) == owner.as_bytes()).then(|| until_nul(content).to_vec())
        })
    }

    fn segments(&self) -> Option<Vec<ProgramHeader>> {
        let count = usize::from(self.header.e_phnum);
        let size = count * ProgramHeader::size(self.ctx);
        let table = self.source.piece(self.header.e_phoff, size)?;
        ProgramHeader::parse(&table, 0, count, self.ctx).ok()
    }

    fn dynamic(&self) -> Option<Dynamic> {
        let mut segments = self.segments()?;
        let segment = segments.iter_mut().find(|s| s.p_type == PT_DYNAMIC)?;
        let size = usize::try_from(segment.p_filesz).ok()?;
        let bytes = self.source.piece(segment.p_offset, size)?;
        // goblin expects the whole file: tell it that the segment is all there is.
        segment.p_offset = 0;
        segment.p_filesz = u64::try_from(bytes.len()).ok()?;
        Dynamic::parse(&bytes, &segments, self.ctx).ok()?
    }

    fn soname_in(&self, dynamic: &Dynamic) -> Option<Option<String>> {
        match dynamic.dyns.iter().find(|d| d.d_tag == dynamic::DT_SONAME) {
            Some(entry) => self.name(dynamic, entry.d_val).map(Some),
            None => Some(None),
        }
    }

    /// A string of the dynamic section, if it can be the name of a file.
    fn name(&self, dynamic: &Dynamic, index: u64) -> Option<String> {
        let offset = u64::try_from(dynamic.info.strtab).ok()?.checked_add(index)?;
        let bytes = self.source.piece(offset, MAX_NAME)?;
        let name = std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?;
        let usable = !matches!(name, "" | "." | "..") && !name.contains('/');
        usable.then(|| name.to_owned())
    }
}

/// The dynamic loader that a program names.
pub fn interpreter(program: &File) -> Option<PathBuf> {
    let segments = Object::of_any_type(program)?.segments()?;
    let segment = segments.iter().find(|segment| segment.p_type == PT_INTERP)?;
    let path = program.piece(segment.p_offset, usize::try_from(segment.p_filesz).ok()?)?;
    Some(PathBuf::from(str::from_utf8(until_nul(&path)).ok()?)).filter(|path| path.is_absolute())
}

/// The SONAMEs that a program or a library is linked to.
pub fn needed(file: &File) -> Vec<String> {
    let names = Object::of_any_type(file).and_then(|object| object.names());
    names.map(|names| names.needed).unwrap_or_default()
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::sync::LazyLock;

    /// The maths library that the loader uses on this machine.
    static LIBM: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let libc = maps.split_whitespace().find(|word| word.contains("/libc.so"));
        std::fs::read(libc.unwrap().replace("libc.so", "libm.so")).unwrap()
    });

    #[test]
    fn a_real_library_is_understood() {
        let object = Object::open(LIBM.as_slice()).unwrap();
        let names = object.names().unwrap();
        assert_eq!(object.abi, Abi::NATIVE);
        assert_eq!(names.soname.as_deref(), Some("libm.so.6"));
        assert!(names.needed.contains(&"libc.so.6".to_owned()));
        assert!(object.note("GNU").is_some());
        assert_eq!(object.note("GNU C"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_library_gives_no_name_that_leaves_its_directory(
            damage in prop::collection::vec((0..1024usize, any::<u8>()), 0..16),
            keep in any::<prop::sample::Index>(),
            truncate: bool,
        ) {
            let mut bytes = LIBM.clone();
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            if truncate {
                bytes.truncate(keep.index(bytes.len()));
            }
            if let Some(object) = Object::open(bytes.as_slice()) {
                prop_assert!(object.note("GNU").is_none_or(|note| note.len() <= MAX_PIECE));
                let soname = object.soname().flatten();
                prop_assert!(soname.is_none_or(|name| !name.contains('/')));
            }
        }
    }
}
