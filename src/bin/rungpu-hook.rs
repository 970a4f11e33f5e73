//! The OCI hook that puts GPUs and their driver into a container.

// See `sys::start`.
#![no_main]

#[allow(unsafe_code)]
// SAFETY: under `no_main` nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    rungpu_runtime::programs::hook()
}
