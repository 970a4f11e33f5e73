//! Files on the host: reading, replacing and locking them.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::{Builder, NamedTempFile};

use crate::text;

/// Where programs are when `PATH` does not say: engines call a runtime with little or none.
pub const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Begins the name that a file has until it is renamed into place.
const TEMPORARY: &str = ".rungpu-";

/// One of the host's programs, to be run with nothing of our caller's: that may be an image's.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.current_dir("/").env_clear().env("PATH", STANDARD_PATH);
    command
}

/// The content of a file, unless it has more than `limit` bytes.
pub fn read(path: impl AsRef<Path>, limit: usize) -> io::Result<Vec<u8>> {
    read_limited(File::open(path)?, limit)
}

/// The same for a file that a person may have saved, in whatever editor.
pub fn read_text(path: impl AsRef<Path>, limit: usize) -> io::Result<String> {
    Ok(text::decode(&read(path, limit)?).into_owned())
}

/// Reads to the end, or fails beyond `limit` bytes.
pub fn read_limited(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit.min(16 << 10));
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit { Err(too_large(limit)) } else { Ok(bytes) }
}

/// Whether the error only says that there is no such file.
pub fn is_absent(error: &io::Error) -> bool {
    [io::ErrorKind::NotFound, io::ErrorKind::NotADirectory].contains(&error.kind())
}

pub fn too_large(limit: usize) -> io::Error {
    let message = format!("it is larger than the limit of {} KiB", limit >> 10);
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// The sorted names in a directory. One that cannot be read has none.
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // Up to 256 bytes are never cut short.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_ne_bytes(bytes))
}

/// A name under which to make a file in a directory of which we have only a descriptor.
pub fn temporary_name() -> io::Result<String> {
    Ok(format!("{TEMPORARY}{:032x}", random()?))
}

/// Creates a file with its directories, or replaces it. A link to it, its owner and its mode stay.
pub fn save(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut path = std::path::absolute(path)?;
    // Unlike `canonicalize`, this also follows a link to a file that is yet to be made.
    for _ in 0..40 {
        let Ok(target) = fs::read_link(&path) else { break };
        path.set_file_name(target);
    }
    match fs::metadata(&path) {
        Ok(old) if !old.is_file() => fs::write(&path, contents),
        Ok(old) => replace(&path, contents, Some(&old)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            replace(&path, contents, None)
        }
        Err(error) => Err(error),
    }
}

/// Whether two paths lead to one file.
pub fn is_same(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Replaces the file at `path` by rename, so that a reader sees the old or the new one, whole.
///
/// It takes the owner and mode of `like`, or else is ours and readable by all.
pub fn replace(path: &Path, contents: &[u8], like: Option<&fs::Metadata>) -> io::Result<()> {
    written_beside(path, contents, like)?.persist(path)?;
    Ok(())
}

/// Replaces a file, so that even after a power cut it is the old or the new one, whole.
pub fn replace_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary = written_beside(path, contents, None)?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    File::open(dir_of(path))?.sync_all()
}

fn written_beside(
    path: &Path,
    contents: &[u8],
    like: Option<&fs::Metadata>,
) -> io::Result<NamedTempFile> {
    // tempfile would put the temporary name into each error.
    let create = |new: &Path| File::options().write(true).create_new(true).mode(0o600).open(new);
    let temporary = Builder::new().prefix(TEMPORARY).make_in(dir_of(path), create)?;
    let mut file = temporary.as_file();
    file.write_all(contents)?;
    if let Some(old) = like {
        // Only root may give a file away. Anyone else has the right to replace it anyway.
        let _ = std::os::unix::fs::fchown(file, Some(old.uid()), Some(old.gid()));
    }
    file.set_permissions(like.map_or(Permissions::from_mode(0o644), |old| old.permissions()))?;
    Ok(temporary)
}

fn dir_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Has `create` make a file beside `path`, and renames it into place or removes it.
pub fn create_by_rename(
    path: &Path,
    create: impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = Builder::new().prefix(TEMPORARY).make_in(dir_of(path), create)?;
    Ok(temporary.persist(path)?)
}

/// Creates a directory with exactly this mode, whatever the umask, unless it is there.
pub fn create_dir(path: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
}

/// Opens a file that is only there to be locked, and makes it if it is missing.
pub fn open_lock(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

/// Waits for the exclusive lock on such a file.
pub fn lock(path: &Path) -> io::Result<File> {
    open_lock(path).and_then(|file| file.lock().map(|()| file))
}

/// Takes an exclusive lock, or says that it could not in time. `flock` has no deadline of its own.
pub fn lock_within(file: &File, patience: Duration) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if start.elapsed() >= patience => return Ok(false),
            Err(TryLockError::WouldBlock) => {
                let pause = start.elapsed() / 8;
                std::thread::sleep(
                    pause.clamp(Duration::from_micros(100), Duration::from_millis(10)),
                );
            }
        }
    }
}
