//! The files of the allocator.
//!
//! ```text
//! /run/rungpu/leases/            root:rungpu, sticky: nobody removes another's record
//!     lock                       only those who may write records can open it
//!     <name>                     a record in JSON; see `name.rs`
//!     <token>.ending             a note of when the holder was first seen to be ending
//!     bell.<token>               a waiter's FIFO; see `wait/sleep.rs`
//!     passed.<token>.<n>         empty; one for each time that a waiter was overtaken
//!     extended.<job>.<uid>       see `extensions.rs`
//! /run/rungpu/ended/             see `ended.rs`
//! ```
//!
//! Any member of the group can put anything here, so all of it is untrusted input.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rungpu_linux::clock::since_boot;
use rungpu_linux::tree::Node;
use rungpu_linux::{file, user};
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::name::{ENDING, Name};
use super::record::Record;
use super::stored;
use crate::request::Token;
use crate::state::{self, ENDED, LEASES, note};
use crate::text;

pub const GROUP: &str = "rungpu";
/// Stands between the name of a record and the time of its end.
pub(super) const ENDED_AT: char = '@';
const BELL: &str = "bell.";
const PASSED: &str = "passed.";
/// How often a waiter may be overtaken under the fair order.
const MAX_PASSES: u32 = 8;
/// Room for the names of about 10,000 records.
const MAX_LISTING: usize = 1 << 20;
/// The most that the kernel adds to a name in a listing.
const DIRENT_SIZE: usize = 27;
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Ledger {
    /// `None` if root has not made it yet. It has no records then.
    dir: Option<Rc<File>>,
    /// Why we may not write to it, unless we may.
    obstacle: Option<Errno>,
}

impl Ledger {
    pub fn open() -> Result<Self> {
        let is_ours_to_make = !Path::new(LEASES).exists() && user::is_admin();
        let made = if is_ours_to_make { Self::set_up() } else { Ok(()) };
        let obstacle = match made {
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Some(Errno::ROFS),
            Err(error) => return Err(error).with_context(|| format!("cannot create {LEASES}")),
            Ok(()) => rustix::fs::accessat(CWD, LEASES, Access::WRITE_OK, AtFlags::EACCESS).err(),
        };
        Ok(Self { obstacle, ..Self::open_to_read()? })
    }

    /// Through this nothing is created, and not even a dead record is removed.
    pub fn open_to_read() -> Result<Self> {
        let dir = match File::open(LEASES) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            dir => Some(dir.with_context(|| format!("cannot open {LEASES}"))?.into()),
        };
        Ok(Self { dir, obstacle: Some(Errno::ACCESS) })
    }

    /// Makes the directory, and opens it to the group if that exists. It takes root.
    pub fn set_up() -> io::Result<()> {
        let group = user::group_id(GROUP);
        let lock = Path::new(LEASES).join("lock");
        file::create_dir(Path::new(state::RUN_DIR), 0o755)?;
        file::create_dir(Path::new(LEASES), 0o755)?;
        file::create_dir(Path::new(ENDED), 0o755)?;
        // The lock must be root's before anyone else can create it.
        let lock = open_lock(&lock, OFlags::CREATE)?;
        let (lock_mode, dir_mode) = if group.is_some() { (0o660, 0o3775) } else { (0o600, 0o1755) };
        for (file, mode) in
            [(lock, lock_mode), (File::open(LEASES)?, dir_mode), (File::open(ENDED)?, dir_mode)]
        {
            std::os::unix::fs::fchown(&file, Some(0), group)?;
            file.set_permissions(fs::Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    pub fn is_writable(&self) -> bool {
        self.obstacle.is_none()
    }

    pub fn is_on_read_only_mount(&self) -> bool {
        self.obstacle == Some(Errno::ROFS)
    }

    pub fn require_access(&self) -> Result<()> {
        ensure!(
            !self.is_on_read_only_mount(),
            "cannot record a lease: {LEASES} is on a read-only file system; mount it read-write"
        );
        ensure!(
            self.is_writable(),
            "holding GPUs takes write access to {LEASES}: join the group `{GROUP}`, and have root \
             run `rungpuctl status` once, which opens the directory to it"
        );
        Ok(())
    }

    /// The lock keeps requests from deciding at once and then having to try again. Safety does not
    /// rest on it (see `wait/ticket.rs`), so whoever sits on it only makes others wait this long.
    pub fn lock(&self) -> Option<File> {
        let lock = open_lock(&Path::new(LEASES).join("lock"), OFlags::empty()).ok()?;
        file::lock_within(&lock, LOCK_PATIENCE).ok()?.then_some(lock)
    }

    /// The records' names at one instant: the kernel keeps a directory still during one call.
    pub fn list(&self) -> Result<Vec<Name>> {
        let Some(mut dir) = self.dir.as_deref() else {
            return Ok(Vec::new());
        };
        io::Seek::rewind(&mut dir)?;
        let mut buffer = Vec::<u8>::with_capacity(MAX_LISTING);
        let mut entries = RawDir::new(dir, buffer.spare_capacity_mut());
        let mut names = Vec::new();
        let mut overdue = BTreeSet::new();
        let mut size = 0;
        while let Some(entry) = entries.next() {
            let entry = entry.with_context(|| format!("cannot list {LEASES}"))?;
            let name = entry.file_name().to_str().unwrap_or_default();
            size += entry.file_name().count_bytes() + DIRENT_SIZE;
            ensure!(
                size < MAX_LISTING,
                "{LEASES} has too many files; remove those that are no records"
            );
            if let Some(mark) = name.strip_prefix(PASSED) {
                overdue.extend(last_pass_of(mark));
            } else if !name.starts_with(BELL) {
                names.extend(Name::parse(name).or_else(|| Name::not_understood(name)));
            }
        }
        for name in names.iter_mut().filter(|name| name.is_waiting()) {
            name.is_overdue = overdue.contains(&name.token);
        }
        Ok(names)
    }

    /// A record and its owner, or `None` if it has been removed meanwhile.
    pub(super) fn read(&self, name: &Name) -> Option<(u32, Result<Record>)> {
        let node = match owned_file(self.dir.as_deref()?, name.to_string()) {
            Ok(node) => node?,
            Err(error) => return Some((0, Err(error.into()))),
        };
        let record = if name.is_understood {
            stored::read(&node, Some(name.token))
        } else {
            Err(anyhow!("its name is not one that this rungpu understands"))
        };
        Some((node.stat.st_uid, record))
    }

    /// The file gets its name only when it is whole, and leaves nothing behind if we are killed.
    pub fn write(&self, name: &Name, record: &Record) -> Result<()> {
        let write = || -> io::Result<()> {
            let dir = self.dir.as_deref().ok_or(ErrorKind::NotFound)?;
            let flags = OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(dir, ".", flags, Mode::empty())?);
            file.write_all(&stored::to_bytes(record)?)?;
            file.set_permissions(fs::Permissions::from_mode(0o644))?;
            let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
            Ok(rustix::fs::linkat(CWD, unnamed, dir, name.to_string(), AtFlags::SYMLINK_FOLLOW)?)
        };
        match write() {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                bail!(
                    "cannot record the lease in {LEASES}: /run is full; make room there (`du -xsh \
                     /run/*`)"
                )
            }
            written => written.with_context(|| format!("cannot record the lease in {LEASES}")),
        }
    }

    /// Gives a waiter another record. It keeps its bell, and the count of those that overtook it.
    pub fn rewrite(&self, old: &Name, new: &Name, record: &Record) -> Result<()> {
        self.unlink(&old.to_string());
        self.write(new, record)
    }

    /// Ends a lease. Every way in which one can end comes through here.
    ///
    /// A start must not wait for a disk, so the record only moves to where root collects it.
    pub(super) fn retire(&self, name: &Name) {
        if let Some(dir) = self.writable_dir()
            && !name.is_waiting()
        {
            let file = name.to_string();
            let rename = || rustix::fs::renameat(dir, &file, CWD, ended_path(name));
            // The first release did not make that directory.
            let lacks_dir = rename() == Err(Errno::NOENT) && !Path::new(ENDED).exists();
            if lacks_dir && Self::set_up().is_ok() {
                let _ = rename();
            }
        }
        self.remove(name);
    }

    /// A record that stays, because it is another user's, is passed over by whoever reads it.
    pub fn remove(&self, name: &Name) {
        self.unlink(&name.to_string());
        self.unlink(&ending_mark(name.token));
        if name.is_waiting() {
            for number in 0..MAX_PASSES {
                self.unlink(&passed_mark(name.token, number));
            }
            self.unlink(&format!("{BELL}{}", name.token));
        }
    }

    /// Removes the bells and marks that have outlived their records. A waiter may have been killed,
    /// and nobody but root can remove a mark that another user has made.
    pub(super) fn tidy(&self) {
        if !self.is_writable() {
            return;
        }
        let files = file::names(LEASES);
        let records = files.iter().filter(|file| !file.ends_with(ENDING));
        let tokens = BTreeSet::from_iter(records.filter_map(|file| file.get(..32)));
        for file in &files {
            let rest = file.strip_prefix(BELL).or(file.strip_prefix(PASSED));
            if let Some(rest) = rest.or(file.strip_suffix(ENDING))
                && rest.get(..32).is_some_and(|token| !tokens.contains(token))
            {
                self.unlink(file);
            }
        }
    }

    pub fn bell_path(waiter: Token) -> PathBuf {
        Path::new(LEASES).join(format!("{BELL}{waiter}"))
    }

    pub fn note_overtaken(&self, waiter: Token) {
        for number in 0..MAX_PASSES {
            if make_mark(&passed_mark(waiter, number)) != Err(Errno::EXIST) {
                break;
            }
        }
    }

    /// Notes that this holder is ending, and returns how long ago someone first did.
    pub(super) fn note_ending(&self, name: &Name) -> Duration {
        let path = Path::new(LEASES).join(ending_mark(name.token));
        let now = since_boot();
        let first_seen = || Some(Duration::from_secs(text::number(&note::read(&path)?.1)?));
        if self.is_writable() && first_seen().is_none() {
            // Not by a rename: nothing here would remove what a killed writer leaves of that.
            self.unlink(&ending_mark(name.token));
            let _ = note::create(&path, &now.as_secs().to_string());
        }
        let seen = first_seen();
        // If the record went while we made the note, nobody else would remove that.
        if self.read(name).is_none() {
            self.remove(name);
        }
        now.saturating_sub(seen.unwrap_or(now))
    }

    fn unlink(&self, file: &str) {
        if let Some(dir) = self.writable_dir() {
            let _ = rustix::fs::unlinkat(dir, file, AtFlags::empty());
        }
    }

    fn writable_dir(&self) -> Option<&File> {
        self.dir.as_deref().filter(|_| self.is_writable())
    }
}

/// An entry of a directory that members write to, if it can only have been written by its owner.
///
/// The kernel lets a member make a hard link to any file that they may write, such as root's lock.
pub(super) fn owned_file(dir: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<Option<Node>> {
    let others_may_write = |node: &Node| node.kind().is_file() && node.stat.st_mode & 0o022 != 0;
    Ok(Node::child_of(dir, name)?.filter(|node| !others_may_write(node)))
}

fn open_lock(path: &Path, create: OFlags) -> io::Result<File> {
    let flags = create | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn make_mark(name: &str) -> rustix::io::Result<()> {
    rustix::fs::mknodat(CWD, Path::new(LEASES).join(name), FileType::RegularFile, Mode::RUSR, 0)
}

fn ending_mark(token: Token) -> String {
    format!("{token}{ENDING}")
}

fn passed_mark(token: Token, number: u32) -> String {
    format!("{PASSED}{token}.{number}")
}

/// The waiter in `<token>.<number>`, if it may be overtaken no more after that.
fn last_pass_of(mark: &str) -> Option<Token> {
    let (token, number) = mark.split_once('.')?;
    if number.parse() == Ok(MAX_PASSES - 1) { Token::parse(token) } else { None }
}

/// Where the record of a lease goes that ends now.
fn ended_path(name: &Name) -> String {
    format!("{ENDED}/{name}{ENDED_AT}{}", since_boot().as_nanos())
}
