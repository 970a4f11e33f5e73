//! Everything that rungpu keeps on the host: where it is, and how it is encoded.
//!
//! `docs/architecture.md` has a table of these files, with each one's writer and lifetime.

pub mod json;
mod lock;
mod names;
pub mod note;
mod places;

pub use lock::Lock;
pub use names::{has_user_name, remember_user_names, user_name};
pub use places::{
    ACTIVITY, CHECKPOINT, CONTAINERS, CRIU_CONFIG, ENDED, EPILOG, EXTENSIONS, FAILURES,
    FENCE_SOCKET, FOUND_OWNER, GREETING, HANDOVER, HOST_CACHE, LAST_FENCE, LASTING_DIR, LEASES,
    MADE_IN_ROOT, NARROWED, NOTICES, OPENINGS, READINGS, RESTRICTIONS, ROOTS_GPUS, RUN_DIR,
    USER_NAMES, WATCH, WHY_ENDED, own_run_dir,
};
