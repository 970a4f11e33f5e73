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
    ACTIVITY, CHECKPOINT, CONTAINERS, CRIU_CONFIG, ENDED, EXTENSIONS, FAILURES, FOUND_OWNER,
    HANDOVER, HOST_CACHE, LASTING_DIR, LEASES, MADE_IN_ROOT, NOTICES, READINGS, RESTRICTIONS,
    ROOTS_GPUS, RUN_DIR, USER_NAMES, WATCH, WHY_ENDED, own_run_dir,
};
