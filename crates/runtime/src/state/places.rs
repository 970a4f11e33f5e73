//! The paths of what rungpu keeps.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rungpu_linux::{file, user};

/// Where root keeps what lasts until the next boot.
pub const RUN_DIR: &str = "/run/rungpu";
/// The ledger. Members of the group write to it, and to [`ENDED`].
pub const LEASES: &str = "/run/rungpu/leases";
pub const ENDED: &str = "/run/rungpu/ended";
pub const CONTAINERS: &str = "/run/rungpu/containers";
pub const EXTENSIONS: &str = "/run/rungpu/extensions";
pub const NOTICES: &str = "/run/rungpu/notices";
pub const WATCH: &str = "/run/rungpu/watch";
pub const ACTIVITY: &str = "/run/rungpu/activity";
pub const USER_NAMES: &str = "/run/rungpu/users";
pub const OPENINGS: &str = "/run/rungpu/openings";
pub const ROOTS_GPUS: &str = "/run/rungpu/host.gpus";
pub const EPILOG: &str = "/run/rungpu/epilog";

/// It is systemd's, and so not in our directory.
pub const FENCE_SOCKET: &str = "/run/rungpu-fence.socket";
/// `pam_motd` shows it at each login.
pub const GREETING: &str = "/run/motd.d/rungpu";

// Each user has these, in the directory of [`own_run_dir`].
pub const HOST_CACHE: &str = "host";
pub const READINGS: &str = "readings";
pub const FAILURES: &str = "failures";
pub const CRIU_CONFIG: &str = "criu.conf";

/// Where root keeps what outlasts a reboot. The files of the history are directly in it.
pub const LASTING_DIR: &str = "/var/lib/rungpu";
pub const RESTRICTIONS: &str = "/var/lib/rungpu/closures.json";
pub const LAST_FENCE: &str = "/var/lib/rungpu/fence.json";

// These are among an engine's files for a container, and go when the container does.
pub const FOUND_OWNER: &str = "rungpu-owner";
pub const NARROWED: &str = "rungpu-narrowed";
pub const WHY_ENDED: &str = "rungpu-ended";

/// In a bundle.
pub const HANDOVER: &str = "rungpu-handover.json";
pub const MADE_IN_ROOT: &str = "rungpu-made.jsonl";

/// In the directory of a checkpoint.
pub const CHECKPOINT: &str = "rungpu.json";

/// Where this user keeps what lasts until the next boot, if there is a place that nobody else can
/// write to.
pub fn own_run_dir() -> Option<PathBuf> {
    // The hook of a CDI spec gets none of the user's variables.
    let personal = || {
        let usual = || Some(format!("/run/user/{}", user::host_uid()).into());
        let dir =
            env::var_os("XDG_RUNTIME_DIR").or_else(usual).filter(|dir| Path::new(dir).is_dir())?;
        Some(Path::new(&dir).join("rungpu"))
    };
    let mut dirs =
        [PathBuf::from(RUN_DIR)].into_iter().chain(std::iter::once_with(personal).flatten());
    dirs.find(|dir| {
        let found = fs::symlink_metadata(dir).or_else(|_| {
            file::create_dir(dir, 0o755)?;
            fs::symlink_metadata(dir)
        });
        let me = rustix::process::geteuid().as_raw();
        found.is_ok_and(|dir| dir.is_dir() && dir.uid() == me && dir.mode() & 0o022 == 0)
    })
}
