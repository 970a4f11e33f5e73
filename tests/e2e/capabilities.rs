//! The rest of the driver: graphics, sockets, procfs and the optional devices.

use std::os::unix::net::UnixListener;

use serde_json::json;

use crate::files::loadable;
use crate::sim::{Host, LIBDIR, Library, Way, link, majors, sh, write};

#[test]
fn graphics_brings_the_vendor_files_and_only_the_chosen_gpus_dri_nodes() {
    Host::with_minors(&[2, 0]).run(|sim| {
        let script = format!(
            "cat /etc/vulkan/icd.d/* /usr/share/glvnd/egl_vendor.d/* /usr/share/egl/*/* | grep -o \
             'lib[^\"]*so[^\"]*' >/tmp
             probe load $(cat /tmp /etc/OpenCL/vendors/*) {LIBDIR}/gbm/nvidia-drm_gbm.so \
             libGLX_indirect.so.0
             cat /usr/lib/xorg/modules/extensions/libglxserver_nvidia.so; echo
             echo /dev/dri/*[0-9]; probe open /dev/dri/by-path/pci-0000:1a:00.0-render \
             /dev/nvidia-modeset
             probe gpus {}; grep -o '0x[0-9a-f]*' /etc/nvidia/*rc.d/10-container.conf",
            majors::DRM
        );
        for capability in ["graphics", "display"] {
            let expected = [
                "libGLX_nvidia 550.54.14",
                "libEGL_nvidia 550.54.14",
                "libnvidia-egl-gbm 1.1.1",
                "libnvidia-opencl 550.54.14",
                "libnvidia-allocator 550.54.14",
                "libGLX_nvidia 550.54.14",
                "GLX",
                "/dev/dri/card3 /dev/dri/renderD130",
                "allowed",
                "allowed",
                "3",
                "0x4",
            ];
            for way in Way::BOTH {
                let seen = sim.bundle().gpus("0").capabilities(capability).output(way, &script);
                assert_eq!(seen, expected.join("\n"), "{capability} {way:?}");
            }
        }
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "echo /dev/dr*"), "/dev/dr*");
    });
}

#[test]
fn display_starts_without_modeset() {
    Host::with_gpus(1).run(|sim| {
        sh("rm /dev/nvidia-modeset");
        let bundle = sim.bundle().gpus("0").capabilities("display");
        assert_eq!(bundle.output(Way::Shim, "probe open /dev/nvidia-modeset; gpus"), "missing\n0");
    });
}

#[test]
fn a_vendor_file_that_names_its_library_by_the_hosts_path_works() {
    Host::with_gpus(1).run(|sim| {
        let paths = [
            "/usr/lib64/libGLX_nvidia.so.0".to_owned(),
            format!("{}/libEGL_nvidia.so.550.54.14", &LIBDIR[4..]),
        ];
        write(
            "/usr/share/vulkan/icd.d/nvidia_icd.json",
            json!({"a": paths[0], "b": paths[1]}).to_string(),
        );
        let bundle = sim.bundle().gpus("0").capabilities("graphics");
        for way in [Way::Hook, Way::Shim] {
            assert_eq!(bundle.output(way, &loadable(&paths.join(" "))), "++");
        }
    });
}

#[test]
fn ngx_and_firmware() {
    Host::with_gpus(1).run(|sim| {
        let script = format!(
            "{}; cat /lib/firmware/nvidia/550.54.14/gsp_*; echo",
            loadable("libnvidia-ngx.so.1 libcuda.so.1")
        );
        for way in Way::BOTH {
            assert_eq!(
                sim.bundle().gpus("0").capabilities("ngx").output(way, &script),
                "+-\nfirmware"
            );
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn compat32_adds_the_32_bit_builds_where_the_image_keeps_its_own() {
    Host::with_gpus(1).run(|sim| {
        let listed = "ldconfig -p | grep 'libcuda.so.1 ' | sed 's/.*(//'";
        let native = format!("libc6,x86-64) => {LIBDIR}/libcuda.so.1");
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, listed), native);
        for (way, libdir) in [(Way::Shim, "/usr/lib/i386-linux-gnu"), (Way::Hook, "/usr/lib32")] {
            let bundle = sim.bundle().gpus("0").capabilities("compute,compat32");
            let libc = Library { is_32_bit: true, ..Library::new("libc.so.6", "") };
            libc.install(bundle.path(&format!("{libdir}/libc.so.6")));
            let seen = bundle.output(
                way,
                &format!("{listed}; ldconfig; ldconfig -p | grep -c rungpu/32/libcuda.so.1"),
            );
            assert_eq!(seen, format!("{native}\nlibc6) => {libdir}/libcuda.so.1\n1"));
        }
    });
}

#[test]
fn sockets_are_shared_while_their_services_run() {
    Host::with_gpus(1).run(|sim| {
        let script = "for p in /var/run/nvidia-*/socket /tmp/nvidia-mps/control; do [ ! -S $p ] \
                      || echo $p; done
                      grep -E 'socket|mps ' /proc/self/mountinfo | cut -d' ' -f6 | sort -u";
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, script), "");
        sh("mkdir /run/nvidia-persistenced /run/nvidia-fabricmanager /tmp/nvidia-mps");
        let paths = [
            "/var/run/nvidia-fabricmanager/socket",
            "/var/run/nvidia-persistenced/socket",
            "/tmp/nvidia-mps/control",
        ];
        let _listeners = paths.map(|path| UnixListener::bind(path).unwrap());
        for way in Way::BOTH {
            let seen = sim.bundle().gpus("0").output(way, script);
            assert_eq!(seen, paths.join("\n") + "\nrw,nosuid,nodev,noexec,relatime");
            assert_eq!(sim.bundle().gpus("0").capabilities("graphics").output(way, script), "");
        }
    });
}

#[test]
fn a_link_that_a_user_left_in_tmp_is_not_mounted() {
    Host::with_gpus(1).run(|sim| {
        link("/tmp/nvidia-mps", "/etc");
        let outcome = sim.bundle().gpus("0").run(Way::ByHand, "gpus; ls /tmp/nvidia-mps");
        assert_eq!(outcome.stdout, "0");
    });
}

#[test]
fn procfs_shows_only_the_chosen_gpus_and_keeps_libraries_from_making_nodes() {
    Host::with_gpus(3).run(|sim| {
        let script = "cd /proc/driver/nvidia; echo * gpus/*; grep Modify params; grep -c \
                      550.54.14 version
                      if touch new 2>/dev/null; then echo writable; fi";
        let expected = "gpus params registry version gpus/0000:1e:00.0\nModifyDeviceFiles: 0\n1";
        for way in Way::ALL {
            assert_eq!(sim.bundle().gpus("1").output(way, script), expected, "{way:?}");
        }
        // Under a real module, the container's procfs has the driver's whole directory.
        let show = "nsenter --mount --target $(sed 's/.*\"pid\":\\([0-9]*\\).*/\\1/') mount \
                    --bind /proc/driver $PWD/rootfs/proc/driver";
        let module = json!({"path": "/bin/sh", "args": ["sh", "-c", show]});
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("1").push(&["hooks", "prestart"], module.clone());
            assert_eq!(
                bundle.output(way, &format!("{script}; ls ..")),
                format!("{expected}\nnvidia\nnvidia-caps")
            );
        }
    });
}

#[test]
fn a_library_that_a_later_driver_adds_is_picked_up() {
    Host::with_gpus(1).run(|sim| {
        let needs = vec!["libnvidia-helper.so.3".into()];
        Library { needs, ..Library::new("libnvidia-future.so.1", "libfuture") }
            .install(format!("{LIBDIR}/libnvidia-future.so.550.54.14"));
        Library::new("libnvidia-helper.so.3", "libhelper")
            .install(format!("{LIBDIR}/libnvidia-helper.so.3"));
        Library::new("libGL.so.1", "libGL").install(format!("{LIBDIR}/libGL.so.550.54.14"));
        for (capabilities, expected) in [("compute", "+-"), ("graphics", "+-"), ("utility", "--")] {
            let bundle = sim.bundle().gpus("0").capabilities(capabilities);
            assert_eq!(
                bundle.output(Way::Shim, &loadable("libnvidia-future.so.1 libGL.so.1")),
                expected
            );
        }
    });
}

#[test]
fn the_config_adds_and_excludes_files() {
    Host::with_gpus(1).run(|sim| {
        Library::new("libsite.so.1", "libsite").install("/run/site/libsite.so.1.2");
        write("/run/site/nccl.conf", "tuned\n");
        sim.config(
            "[files]\nadd = ['/run/site/libsite.so.1.2', '/run/site/nccl.conf']\nexclude = \
             ['*opencl*', 'nvidia.icd']",
        );
        let script = format!(
            "{}; cat /run/site/nccl.conf; echo /etc/Open*",
            loadable("libsite.so.1 libnvidia-opencl.so.1")
        );
        for way in Way::BOTH {
            assert_eq!(sim.bundle().gpus("0").output(way, &script), "+-\ntuned\n/etc/Open*");
        }
        sh("rm /run/site/nccl.conf");
        sim.bundle().gpus("0").refused(Way::Shim, &["cannot add /run/site/nccl.conf"]);
    });
}

#[test]
fn further_devices_come_only_when_their_variable_asks() {
    Host::with_gpus(1).run(|sim| {
        let nodes = "nvidia-fs0 infiniband/uverbs0 infiniband/rdma_cm infiniband/umad0 \
                     nvidia-nvswitchctl nvidia-nvswitch0 gdrdrv";
        sh(&format!(
            "mkdir /dev/infiniband; n=0; for d in {nodes}; do mknod /dev/$d c {} $n; n=$((n+1)); \
             done",
            majors::OTHER
        ));
        write("/etc/cufile.json", "{}");
        let script =
            format!("probe gpus {}; probe gpus {}; echo /etc/cufile*", majors::OTHER, majors::IMEX);
        for (variable, expected) in [
            ("NVIDIA_GDS=disabled", "none\nnone\n/etc/cufile*"),
            ("NVIDIA_GDS=enabled", "0\nnone\n/etc/cufile.json"),
            ("NVIDIA_MOFED=Enabled", "1,2\nnone\n/etc/cufile*"),
            ("NVIDIA_NVSWITCH=enabled", "4,5\nnone\n/etc/cufile*"),
            ("NVIDIA_GDRCOPY=true", "6\nnone\n/etc/cufile*"),
            ("NVIDIA_IMEX_CHANNELS=3, channel7", "none\n3,7\n/etc/cufile*"),
            ("NVIDIA_IMEX_CHANNELS=all", "none\nnone\n/etc/cufile*"),
        ] {
            for way in Way::BOTH {
                assert_eq!(
                    sim.bundle().gpus("0").env(variable).output(way, &script),
                    expected,
                    "{variable}"
                );
            }
        }
        let channel = sim.bundle().gpus("0").env("NVIDIA_IMEX_CHANNELS=9");
        assert_eq!(
            channel.output(Way::Hook, "probe open /dev/nvidia-caps-imex-channels/channel9"),
            "allowed"
        );
        sim.bundle()
            .gpus("0")
            .env("NVIDIA_GDS=maybe")
            .refused(Way::Shim, &["NVIDIA_GDS is \"maybe\""]);
    });
}

#[test]
fn graphics_alone_has_what_optix_and_opencl_need_of_cuda() {
    Host::with_gpus(1).run(|sim| {
        let script = "probe load libcuda.so.1; probe open /dev/nvidia-uvm";
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("0").capabilities("graphics");
            assert_eq!(bundle.output(way, script), "libcuda 550.54.14\nallowed");
        }
        sh("rm /dev/nvidia-uvm*; grep -v uvm /proc/devices >/run/less; cat /run/less >/proc/devices");
        let without_uvm = sim.bundle().gpus("0").capabilities("graphics");
        assert_eq!(without_uvm.output(Way::Shim, script), "libcuda 550.54.14\nmissing");
    });
}
