//! NVIDIA's real user-space driver, from Debian's non-free. `make test-whole-driver` runs these.
//!
//! There is still no GPU, so the real NVML cannot describe one. The stand-in covers it during
//! discovery only: the container gets the real file.

use std::path::PathBuf;

use crate::selftest::Steps;
use crate::sim::{Host, LIBDIR, Layout, Libc, Way, command, downloaded, run, sh, stand_in_nvml};

fn debian(part: &str) -> PathBuf {
    downloaded("debian").expect("run `make test-whole-driver`").join(part)
}

/// `arrange` puts the driver from the root that it is given onto the simulated host.
fn everything_loads(arrange: impl Fn(&str)) {
    let root = debian("host").display().to_string();
    let version =
        sh(&format!("cd {root}{LIBDIR}/nvidia/current; echo libcuda.so.*.* | cut -d. -f3-")).leak();
    Host::with_gpus(1).driver(version, 12020).layout(Layout::Bare).run(|sim| {
        arrange(&root);
        let refusal = run(&mut command("rungpuctl list"));
        let nvml = refusal.stderr.split(['(', ')']).nth(1).unwrap().to_owned();
        assert!(!refusal.stderr.contains("libloading"), "the real NVML loads: {refusal:#?}");
        refusal.refusal(&[&format!("libnvidia-ml.so.{version}) failed")]);
        let stand_in = stand_in_nvml(version).display().to_string();
        sh(&format!("mount --bind {stand_in} {nvml}; rungpuctl list; umount {nvml}"));

        for (capabilities, at_least) in
            [("compute,utility", 9), ("video", 11), ("graphics", 14), ("all", 26)]
        {
            for way in Way::BOTH {
                let bundle = sim
                    .bundle_with(Libc::Root(debian("image")))
                    .gpus("0")
                    .capabilities(capabilities);
                // Each in a process of its own, so that none relies on what another has loaded.
                let each = "for name in $(ls /usr/lib/rungpu | grep '\\.so\\.'); do echo $name \
                            $(probe load $name 2>&1); done";
                for script in [each.to_owned(), format!("/sbin/ldconfig; {each}")] {
                    let report = bundle.output(way, &script);
                    assert!(report.lines().count() >= at_least, "{capabilities}:\n{report}");
                    assert!(
                        report.lines().all(|line| line.ends_with(" loaded")),
                        "{capabilities}:\n{report}"
                    );
                    assert!(report.contains("libcuda.so.1 loaded"), "{capabilities}:\n{report}");
                }
            }
        }

        sh(&format!("mount --bind {stand_in} {nvml}"));
        let steps = Steps::run("");
        steps.says("host kernel", "cuInit: CUDA_ERROR_").says("shim driver", "cuInit: CUDA_ERROR_");
        steps.says("hook driver", "cuInit: CUDA_ERROR_").says("hook isolation", "and no other GPU");
        sh(&format!("umount {nvml}"));

        // It ends with 12 if it cannot find its library, and with 9 if that cannot find a GPU.
        let smi = sim
            .bundle_with(Libc::Root(debian("image")))
            .gpus("0")
            .run(Way::Shim, "/usr/bin/nvidia-smi");
        assert!(
            smi.stdout.starts_with("NVIDIA-SMI has failed because it couldn't communicate"),
            "{smi:#?}"
        );
        assert_eq!(smi.code, Some(9));
    });
}

#[test]
#[ignore = "downloads NVIDIA's driver: run `make test-whole-driver`"]
fn in_debians_layout() {
    everything_loads(|root| {
        sh(&format!(
            "cd {root}; find etc/alternatives etc/OpenCL usr/bin usr/sbin usr/lib usr/share ! \
             -type d |
             grep -Ei 'nvidia|libcuda|libnv' | tar -cT - | tar -xC / --keep-directory-symlink"
        ));
        assert!(sh(&format!("readlink {LIBDIR}/libcuda.so.1")).starts_with("/etc/alternatives/"));
    });
}

#[test]
#[ignore = "downloads NVIDIA's driver: run `make test-whole-driver`"]
fn in_the_layout_of_nvidias_installer() {
    everything_loads(|root| {
        sh(&format!(
            "find {root}{LIBDIR} -type f -name 'lib*.so.*' | grep -Ei \
             '/lib[^/]*(nvidia|cuda|nvcuvid)[^/]*$' | xargs cp -t {LIBDIR}
             mkdir -p {LIBDIR}/vdpau; mv {LIBDIR}/libvdpau_nvidia.so.* {LIBDIR}/vdpau
             cp {root}/usr/lib/nvidia/current/nvidia-smi /usr/bin; ldconfig"
        ));
    });
}

#[test]
#[ignore = "downloads NVIDIA's driver: run `make test-whole-driver`"]
fn in_a_driver_root() {
    everything_loads(|root| {
        sh(&format!("mkdir /etc/rungpu; echo 'driver-root = \"{root}\"' >/etc/rungpu/config.toml"));
    });
}
