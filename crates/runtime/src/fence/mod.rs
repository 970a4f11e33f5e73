//! The fence, as a start meets it: asking the step that runs as root, and reading what that has opened.
//!
//! The step itself is `rungpuctl`'s. systemd runs it for each connection to its socket.

mod client;
mod openings;
mod question;

use std::path::Path;

use rungpu_linux::{cgroup, user};

pub use client::{ask, hang_up, is_listening, tell};
pub use openings::{Opening, Openings};
pub use question::Question;

use crate::request::Token;

const JOB_PREFIX: &str = "rungpu-job-";

/// The name of the cgroup in which this user's `rungpuctl run` with this lease is confined. A member
/// can write a record with anybody's token, so the token alone would not tell two jobs apart.
pub fn job_cgroup_name(lease: Token, uid: u32) -> String {
    format!("{JOB_PREFIX}{lease}-{uid}")
}

pub fn is_job_cgroup(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(JOB_PREFIX.as_bytes()))
}

pub fn is_in_a_job() -> bool {
    cgroup::own_unified().is_some_and(|own| own.ancestors().any(is_job_cgroup))
}

/// Whether the drivers may hide GPUs from this process because of a filter of ours.
pub fn may_hide_gpus() -> bool {
    is_listening() && (is_in_a_job() || user::is_rootless() && Openings::read().is_fence_up)
}

/// Has the fence closed soon behind a container that has ended. The next holder of its GPUs would see
/// to that too, and so would `enforce`.
pub fn note_ended_lease() {
    if is_listening() && Openings::read().is_fence_up {
        let _ = tell(&Question::Update);
    }
}
