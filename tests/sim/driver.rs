//! The files of a simulated driver, named and linked as the real ones are.

use std::path::{Path, PathBuf};

use super::fixture::{Library, compile};
use super::shell::{copy, link, sh, write};

pub const LIBDIR: &str = if cfg!(target_arch = "aarch64") {
    "/usr/lib/aarch64-linux-gnu"
} else {
    "/usr/lib/x86_64-linux-gnu"
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// NVIDIA's own installer: everything in the system's directories.
    Installer,
    /// Most of it in `nvidia/current`, behind links through `/etc/alternatives`.
    Debian,
    /// Libraries in this directory, which only the loader's cache knows of.
    Elsewhere(&'static str),
    /// Debian's layout beneath `/run/nvidia/driver`, as a driver container leaves it.
    Container,
    /// NVIDIA's real files of this branch, where its installer puts them.
    Real(&'static str),
    /// None. The test brings its own.
    Bare,
}

/// Each a stem, the end of its SONAME, and a SONAME that it needs. `V` is the driver's version.
const LIBRARIES: [(&str, &str, &str); 20] = [
    ("libnvidia-ml", "1", ""),
    ("libnvidia-cfg", "1", ""),
    ("libcuda", "1", ""),
    ("libcudadebugger", "1", ""),
    ("libnvidia-opencl", "1", ""),
    ("libnvidia-ptxjitcompiler", "1", ""),
    ("libnvidia-allocator", "1", ""),
    ("libnvidia-nvvm", "4", ""),
    ("libnvidia-gpucomp", "V", ""),
    ("libnvcuvid", "1", ""),
    ("libnvidia-encode", "1", "libnvcuvid.so.1"),
    ("libnvidia-opticalflow", "1", "libnvcuvid.so.1"),
    ("libvdpau_nvidia", "1", ""),
    ("libnvidia-tls", "V", ""),
    ("libnvidia-glsi", "V", ""),
    ("libnvidia-glcore", "V", "libnvidia-tls.so.V"),
    ("libGLX_nvidia", "0", "libnvidia-glcore.so.V"),
    ("libEGL_nvidia", "0", "libnvidia-glsi.so.V"),
    ("libnvoptix", "1", ""),
    ("libnvidia-ngx", "1", ""),
];
const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];

pub fn install(version: &str, layout: Layout) {
    let root = root(layout);
    let in_debian = matches!(layout, Layout::Debian | Layout::Container);
    let libdir = match layout {
        Layout::Bare => return,
        Layout::Real(branch) => return super::emulated::install_driver(branch),
        Layout::Elsewhere(dir) => dir,
        _ => LIBDIR,
    };
    let alternative = |path: &str, target: &str| {
        let name = Path::new(path).file_name().unwrap().display();
        link(format!("{root}{path}"), format!("/etc/alternatives/nvidia--{name}"));
        link(format!("{root}/etc/alternatives/nvidia--{name}"), target);
    };

    for (stem, abi, needs) in LIBRARIES {
        let [soname, needs] = [&format!("{stem}.so.{abi}"), needs].map(|n| n.replace('V', version));
        let name = format!("{stem}.so.{version}");
        let dir = match stem {
            _ if in_debian && abi != "V" => format!("{libdir}/nvidia/current"),
            "libvdpau_nvidia" => format!("{libdir}/vdpau"),
            _ => libdir.to_owned(),
        };
        let mut library = Library::new(&soname, &format!("{stem} {version}"));
        library.needs.extend(Some(needs).filter(|needs| !needs.is_empty()));
        if stem == "libnvidia-ml" {
            copy(stand_in_nvml(version), format!("{root}{dir}/{name}"));
        } else {
            library.install(format!("{root}{dir}/{name}"));
        }
        if soname != name {
            link(format!("{root}{dir}/{soname}"), &name);
        }
        if in_debian && soname != name {
            alternative(&format!("{libdir}/{soname}"), &format!("{dir}/{soname}"));
        }
        if cfg!(target_arch = "x86_64") && stem == "libcuda" {
            library.is_32_bit = true;
            library.install(format!("{root}/usr/lib/i386-linux-gnu/{name}"));
        }
    }
    Library::new("libnvidia-egl-gbm.so.1", "libnvidia-egl-gbm 1.1.1")
        .install(format!("{root}{libdir}/libnvidia-egl-gbm.so.1.1.1"));
    link(format!("{root}{libdir}/libnvidia-egl-gbm.so.1"), "libnvidia-egl-gbm.so.1.1.1");

    for program in PROGRAMS {
        let path =
            format!("{}/{program}", if in_debian { "/usr/lib/nvidia/current" } else { "/usr/bin" });
        copy(compile("cc", "smi.c", &[]), format!("{root}{path}"));
        if in_debian {
            alternative(&format!("/usr/bin/{program}"), &path);
        }
    }
    install_data(root, version);
    if let Layout::Elsewhere(dir) = layout {
        sh(&format!("ldconfig {dir}"));
    }
}

pub fn stand_in_nvml(version: &str) -> PathBuf {
    let limits = format!("-DHAS_MEMORY_LIMITS={}", u8::from(version >= "615"));
    let arguments =
        [format!("-DVERSION={version:?}"), limits, "-Wl,-soname,libnvidia-ml.so.1".into()];
    compile("cc -shared -fPIC", "nvml.c", &arguments)
}

fn install_data(root: &str, version: &str) {
    let icd = |library| format!("{{\"ICD\": {{\"library_path\": \"{library}\"}}}}");
    for (path, text) in [
        ("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1".to_owned()),
        ("/usr/share/vulkan/icd.d/nvidia_icd.json", icd("libGLX_nvidia.so.0")),
        ("/usr/share/glvnd/egl_vendor.d/10_nvidia.json", icd("libEGL_nvidia.so.0")),
        (
            "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
            icd("libnvidia-egl-gbm.so.1"),
        ),
        ("/usr/lib/xorg/modules/drivers/nvidia_drv.so", "X driver".into()),
        (
            &format!("/usr/lib/xorg/modules/extensions/libglxserver_nvidia.so.{version}"),
            "GLX".into(),
        ),
        (&format!("/lib/firmware/nvidia/{version}/gsp_ga10x.bin"), "firmware".into()),
    ] {
        write(format!("{root}{path}"), text);
    }
}

pub fn remove(version: &str, layout: Layout) {
    let dir = if let Layout::Elsewhere(dir) = layout { dir } else { LIBDIR };
    let root = root(layout);
    sh(&format!(
        "find {root}{dir} {root}/usr/lib/i386-linux-gnu -name '*.so.{version}' -delete || true"
    ));
}

fn root(layout: Layout) -> &'static str {
    if layout == Layout::Container { "/run/nvidia/driver" } else { "" }
}
