//! A host on which the makers' own programs run, because its kernel modules are emulated.
//!
//! `c/emulated/` is a library that every program on the host and in an image preloads. It reads the
//! simulated machine from `/run/sim` and `/sys`, which a container therefore gets as volumes.

use std::path::PathBuf;

use serde_json::json;

use super::fixture::compile;
use super::shell::{copy, sh, write};
use super::{Bundle, Host, LIBDIR, Layout, Libc, Sim, downloaded};

/// The branches of NVIDIA's driver that `make test-driver` downloads.
pub const BRANCHES: [&str; 2] = ["535", "550"];
/// The flags with which an engine gives a container what the emulation reads.
pub const VOLUMES: &str = "-v /run/sim:/run/sim:ro -v /sys:/sys:ro";
const MODULE: &str = "/run/sim/emulated-module.so";
const PRELOAD: &str = "/etc/ld.so.preload";

pub fn download(name: &str) -> PathBuf {
    downloaded(name).expect("run `make test-driver`")
}

impl Host {
    /// Gives it NVIDIA's real driver of this branch, in the place of the stand-ins.
    pub fn real_driver(self, branch: &'static str) -> Self {
        let dir = download(&format!("nvidia-{branch}")).join(&LIBDIR[1..]).join("nvidia/current");
        let libcuda = std::fs::read_link(dir.join("libcuda.so.1")).unwrap();
        let version = libcuda.to_str().unwrap().strip_prefix("libcuda.so.").unwrap().to_owned();
        Self {
            version: Some(version.leak()),
            layout: Layout::Real(branch),
            is_emulated: true,
            ..self
        }
    }

    /// Gives it and its images AMD's real `rocminfo` and `amd-smi`.
    pub fn real_rocm(self) -> Self {
        Self { is_emulated: true, ..self }
    }
}

pub(super) fn install_driver(branch: &str) {
    let root = download(&format!("nvidia-{branch}")).display().to_string();
    sh(&format!(
        "cp -a {root}{LIBDIR}/nvidia/current/*.so.* {LIBDIR}
         cp {root}/usr/lib/nvidia/current/nvidia-smi /usr/bin"
    ));
}

pub(super) fn load_module(host: &Host) {
    copy(compile("cc -shared -fPIC", "emulated/*.c", &[]), MODULE);
    write(PRELOAD, format!("{MODULE}\n"));
    if host.amd.is_empty() {
        copy(cuda_gpus(), "/usr/local/bin/cuda-gpus");
    } else {
        super::amd::make_nodes_for_kfd(&host.amd);
        install_rocminfo();
    }
}

/// It needs a newer libc than this machine may have, so it is run by the loader that came with it.
fn install_rocminfo() {
    let root = download("rocm").display().to_string();
    let loader = format!("{root}{LIBDIR}/ld-linux-*.so.? --library-path {root}{LIBDIR}");
    write("/usr/local/bin/rocminfo", format!("#!/bin/sh\nexec {loader} {root}/usr/bin/rocminfo\n"));
    sh("chmod 755 /usr/local/bin/rocminfo");
}

/// An image for NVIDIA has `cuda-gpus` and nothing of the driver. One for AMD has ROCm.
pub(super) fn bundle(sim: &Sim) -> Bundle {
    let bundle = if sim.host.amd.is_empty() {
        let bundle = sim.bundle_with(Libc::Host);
        for name in ["libm.so.6", "libpthread.so.0", "librt.so.1"] {
            copy(format!("{LIBDIR}/{name}"), bundle.path(&format!("{LIBDIR}/{name}")));
        }
        copy(cuda_gpus(), bundle.path("/bin/cuda-gpus"));
        bundle
    } else {
        sim.bundle_with(Libc::Root(download("rocm")))
    };
    bundle.write(PRELOAD, format!("{MODULE}\n"));
    bundle.bind("/run/sim", "/run/sim").bind("/sys", "/sys")
}

/// Puts a script before runc that gives the emulation to containers which have no image.
pub fn reach_containers_without_an_image() {
    let mounts = ["/run/sim", "/sys", PRELOAD]
        .map(|path| json!({"source": path, "destination": path, "options": ["rbind"]}));
    write("/run/sim/mounts.json", json!(mounts).to_string());
    write(
        "/usr/local/sbin/runc",
        r#"#!/bin/sh -e
        if [ "$1 $2" = "run --bundle" ]; then
            jq --slurpfile more /run/sim/mounts.json '.mounts += $more[0]' "$3/config.json" >"$3/new"
            mv "$3/new" "$3/config.json"
        fi
        PATH=${PATH#/usr/local/sbin:} exec runc "$@"
        "#,
    );
    sh("chmod 755 /usr/local/sbin/runc");
}

fn cuda_gpus() -> PathBuf {
    compile("cc", "cuda_gpus.c", &["-ldl".into()])
}
