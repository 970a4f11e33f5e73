//! The table of driver files: what each is, and which capabilities get it.
//!
//! A file that the host lacks is left out. A library of the driver's version that is not
//! listed goes to every container that computes or draws.

use std::path::Path;

use crate::driver::{DriverFile, Host, Kind, Library};
use crate::request::Capabilities;

struct Row {
    given_to: Capabilities,
    what: What,
}

#[derive(Clone, Copy)]
enum What {
    /// Libraries named `<stem>.so.<driver version>`, by stem.
    Libraries(&'static str),
    /// Libraries with versions of their own, by SONAME.
    Companions(&'static str),
    /// Other files, by pattern, and the directory that they go to.
    Files(Kind, &'static str, &'static str),
    /// A socket or a directory of pipes, in the driver root and in the container.
    Channel { on_host: &'static str, inside: &'static str },
}

const UTILITY: Capabilities = Capabilities::UTILITY;
const COMPUTE: Capabilities = Capabilities::COMPUTE;
const CUDA: Capabilities = Capabilities::CUDA;
const VIDEO: Capabilities = Capabilities::VIDEO;
const DRAWING: Capabilities = Capabilities::DRAWING;
const CUDA_OR_DRAWING: Capabilities = Capabilities::CUDA_OR_DRAWING;
const ALWAYS: Capabilities = Capabilities::all();
const NEVER: Capabilities = Capabilities::empty();

/// Names are separated by blanks.
#[rustfmt::skip]
const TABLE: &[Row] = {
    use {Kind::*, What::*};
    const fn row(given_to: Capabilities, what: What) -> Row { Row { given_to, what } }
    &[
        row(UTILITY, Libraries("libnvidia-ml libnvidia-cfg libnvidia-nscq libnvidia-sandboxutils")),
        row(UTILITY, Files(Program, "nvidia-smi nvidia-debugdump nvidia-persistenced nv-fabricmanager", "/usr/bin")),
        row(UTILITY, Files(Program, "nvidia-imex nvidia-imex-ctl", "/usr/bin")),
        row(UTILITY, Channel { on_host: "run/nvidia-persistenced/socket", inside: "/var/run/nvidia-persistenced/socket" }),
        row(UTILITY, Channel { on_host: "run/nvidia-fabricmanager/socket", inside: "/var/run/nvidia-fabricmanager/socket" }),

        row(CUDA, Libraries("libcudadebugger libnvidia-tileiras")),
        row(CUDA, Libraries("libnvidia-pkcs11 libnvidia-pkcs11-openssl3")),
        row(CUDA_OR_DRAWING, Companions("libnvidia-nvvm70.so.4")),
        row(CUDA, Channel { on_host: "tmp/nvidia-mps", inside: "/tmp/nvidia-mps" }),
        row(COMPUTE, Files(Program, "nvidia-cuda-mps-control nvidia-cuda-mps-server", "/usr/bin")),
        row(CUDA_OR_DRAWING, Libraries("libcuda libnvidia-fatbinaryloader")),
        row(CUDA_OR_DRAWING, Libraries("libnvidia-allocator libnvidia-gpucomp libnvidia-ptxjitcompiler")),
        row(CUDA_OR_DRAWING, Libraries("libnvidia-nvvm libnvidia-opencl libnvidia-compiler")),
        row(CUDA_OR_DRAWING, Files(Data, "OpenCL/vendors/nvidia.icd", "/etc")),

        row(VIDEO, Libraries("libvdpau_nvidia libnvidia-encode libnvidia-opticalflow libnvcuvid")),

        row(DRAWING, Libraries("libnvidia-eglcore libnvidia-glcore libnvidia-tls libnvidia-glsi")),
        row(DRAWING, Libraries("libnvidia-fbc libnvidia-ifr libnvidia-rtcore libnvoptix libnvidia-cbl")),
        row(DRAWING, Libraries("libGLX_nvidia libEGL_nvidia libGLESv2_nvidia libGLESv1_CM_nvidia")),
        row(DRAWING, Libraries("libnvidia-glvkspirv libnvidia-vulkan-producer libnvidia-vksc-core")),
        row(DRAWING, Libraries("libnvidia-present libnvidia-wayland-client libnvidia-gtk2 libnvidia-gtk3")),
        row(DRAWING, Companions("libnvidia-api.so.1 libnvidia-egl-gbm.so.1 libnvidia-egl-xcb.so.1")),
        row(DRAWING, Companions("libnvidia-egl-xlib.so.1 libnvidia-egl-wayland.so.1 libnvidia-egl-wayland2.so.1")),
        row(DRAWING, Files(Data, "vulkan/icd.d/nvidia_icd.json vulkan/icd.d/nvidia_icd.{processor}.json", "/etc")),
        row(DRAWING, Files(Data, "vulkan/icd.d/nvidia_layers.json vulkan/implicit_layer.d/nvidia_layers.json", "/etc")),
        row(DRAWING, Files(Data, "glvnd/egl_vendor.d/*nvidia*.json egl/egl_external_platform.d/*nvidia*.json", "/usr/share")),
        row(DRAWING, Files(Data, "nvidia/nvoptix.bin", "/usr/share")),
        row(DRAWING, Files(Data, "nvoptix.bin", "/usr/share/nvidia")),
        row(DRAWING, Files(Data, "X11/xorg.conf.d/10-nvidia.conf X11/xorg.conf.d/nvidia-drm-outputclass.conf", "/usr/share")),
        // Beneath the directory in which the image's distribution keeps X.
        row(DRAWING, Files(Xorg, "nvidia_drv.so", "xorg/modules/drivers")),
        row(DRAWING, Files(Xorg, "libglxserver_nvidia.so.{version}", "xorg/modules/extensions")),
        row(DRAWING, Files(Program, "nvidia-xconfig", "/usr/bin")),

        row(Capabilities::NGX, Libraries("libnvidia-ngx")),

        row(ALWAYS, Files(Firmware, "nvidia/{version}/gsp*.bin", "/lib/firmware")),
        // On WSL2 every other library talks to Windows through it.
        row(ALWAYS, Libraries("libdxcore")),
        // From before GLVND. They would take the place of the image's own dispatchers.
        row(NEVER, Libraries("libGL libEGL libGLESv1_CM libGLESv2")),
    ]
};

/// Further names for a library, relative to its directory, by stem.
pub const ALIASES: [(&str, &str); 3] = [
    ("libGLX_nvidia", "libGLX_indirect.so.0"),
    ("libnvidia-allocator", "gbm/nvidia-drm_gbm.so"),
    ("libvdpau_nvidia", "vdpau/libvdpau_nvidia.so.1"),
];

/// The SONAMEs of the libraries that do not have the driver's version in their names.
pub fn companions() -> impl Iterator<Item = &'static str> {
    let lists = TABLE.iter().filter_map(|row| match row.what {
        What::Companions(sonames) => Some(sonames),
        _ => None,
    });
    lists.flat_map(|sonames| sonames.split(' '))
}

pub fn file_patterns() -> impl Iterator<Item = (Kind, &'static str)> {
    let lists = TABLE.iter().filter_map(|row| match row.what {
        What::Files(kind, patterns, _) => {
            Some(patterns.split(' ').map(move |pattern| (kind, pattern)))
        }
        _ => None,
    });
    lists.flatten()
}

/// The sockets for these capabilities: their paths in the driver root, and in the container.
pub fn channels(capabilities: Capabilities) -> impl Iterator<Item = (&'static str, &'static str)> {
    TABLE.iter().filter_map(move |row| match row.what {
        What::Channel { on_host, inside } if capabilities.intersects(row.given_to) => {
            Some((on_host, inside))
        }
        _ => None,
    })
}

/// The capabilities that get a library.
pub fn given_to(library: &Library) -> Capabilities {
    let lists = |row: &&Row| match row.what {
        What::Libraries(stems) => has(stems, library.stem()),
        What::Companions(sonames) => has(sonames, &library.soname),
        _ => false,
    };
    match TABLE.iter().find(lists) {
        _ if library.added || library.home.is_some() => ALWAYS,
        Some(row) => row.given_to,
        None => CUDA_OR_DRAWING,
    }
}

/// The capabilities that get a file, and the directory that its name is relative to.
pub fn place_of(file: &DriverFile) -> (Capabilities, &'static str) {
    let place = |row: &Row| match row.what {
        What::Files(_, patterns, dir) if has(patterns, &file.pattern) => Some((row.given_to, dir)),
        _ => None,
    };
    TABLE.iter().find_map(place).unwrap_or((ALWAYS, "/"))
}

fn has(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// The capabilities that get the host's file at this path, if it is the driver's.
pub fn given_with(host: &Host, path: &Path) -> Option<Capabilities> {
    let library = host.libraries.iter().find(|library| library.path == path);
    let file = host.files.iter().find(|file| file.path == path);
    library.map(given_to).or(file.map(|file| place_of(file).0))
}
