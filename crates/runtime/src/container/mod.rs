//! The only code that touches a container: its root, its mounts and its cgroup.
//!
//! We are root, the image is hostile, and its files may change while we work. So a path in the
//! container is resolved inside its root, once, and all else is done through the descriptor.
//! Nothing is executed in or from the container.

mod apply;
mod cgroup;
mod change;
mod labelled;
mod leftovers;
mod mark;
mod mount;
mod namespaces;
mod overlay;
mod prepare;
mod process;
mod rootfs;
mod systemd;
mod target;

pub use leftovers::tidy;
pub use mark::{LINK_DIR, LINK_DIR_IN_DEV, LINK_DIRS};
pub use mount::has_our_mounts;
pub use rootfs::Rootfs;
pub use target::Target;
