//! Hosts and images that keep things in unusual places.

use crate::sim::{Host, LIBDIR, Layout, Libc, Way, interpreted_by, link, sh, write};

const WORKS: &str = "probe load libcuda.so.1; nvidia-smi -L | grep -c ^GPU";
const WORKED: &str = "libcuda 550.54.14\n1";
/// Each manifest that the loaders of Vulkan and EGL would read, and the library that it leads to.
const MANIFESTS: &str = "for dir in /etc /usr/local/share /usr/share; do
        for file in $dir/vulkan/icd.d/* $dir/glvnd/egl_vendor.d/*; do
            [ -e $file ] || continue
            cd ${file%/*}; echo $file $(probe load $(grep -o '[^\"]*so\\.0' $file))
        done
    done";

/// Moves the driver to where no loader is told of it.
fn relocate(libraries: &str, programs: &str) {
    sh(&format!(
        "mkdir -p {libraries} {programs}; mv /usr/bin/nvidia-* {programs}; cd {LIBDIR}
         mv libnvidia* libcuda* libnvcuvid* libnvoptix* lib*_nvidia* vdpau/*nvidia* {libraries}"
    ));
}

#[test]
fn the_driver_is_found_with_no_config_on_systems_made_for_containers() {
    for (libraries, programs) in [
        ("/usr/local/nvidia/lib64", "/usr/local/nvidia/bin"),
        ("/var/lib/nvidia/lib64", "/var/lib/nvidia/bin"),
        ("/opt/nvidia/current/usr/lib64", "/opt/bin"),
        ("/usr/lib/nvidia/tesla", "/usr/libexec/nvidia/tesla/bin"),
        ("/usr/local/glibc/usr/lib", "/usr/local/bin"),
        ("/usr/local/glibc/lib", "/usr/local/bin"),
    ] {
        Host::with_gpus(1).run(|sim| {
            sh("mount -t tmpfs opt /opt");
            relocate(libraries, programs);
            assert_eq!(sim.bundle().gpus("0").output(Way::Shim, WORKS), WORKED, "{libraries}");
        });
    }
}

#[test]
fn a_sandbox_that_shows_only_the_modules_parameters() {
    Host::with_gpus(1).run(|sim| {
        relocate("/usr/local/nvidia/lib64", "/usr/local/nvidia/bin");
        sh("cd /proc/driver/nvidia; rm -r version gpus capabilities; : >/run/sim/devices");
        assert!(sh("rungpuctl list").starts_with("Driver 550.54.14"));
        assert_eq!(sim.bundle().gpus("0").output(Way::Shim, "gpus"), "0");
    });
}

#[test]
fn the_programs_of_nixos_run_although_their_loader_is_in_its_store() {
    Host::with_gpus(1).run(|sim| {
        let loader = "/nix/store/4a1b-glibc-2.40/lib/ld-linux.so.2";
        relocate("/run/opengl-driver/lib", "/run/current-system/sw/bin");
        sh(&format!(
            "cp {} /run/current-system/sw/bin/nvidia-smi",
            interpreted_by(loader).display()
        ));
        for way in Way::BOTH {
            assert_eq!(sim.bundle().gpus("0").output(way, WORKS), WORKED);
        }
        let with_its_own = sim.bundle().gpus("0");
        with_its_own.link(loader, "its-own");
        assert_eq!(with_its_own.output(Way::Shim, &format!("readlink {loader}")), "its-own");
    });
}

#[test]
fn vendor_files_beneath_a_prefix_or_a_driver_root_are_each_found_once() {
    let expected = "/etc/vulkan/icd.d/nvidia_icd.json libGLX_nvidia 550.54.14\n\
                    /usr/share/glvnd/egl_vendor.d/10_nvidia.json libEGL_nvidia 550.54.14\noptix";
    let script = format!("{MANIFESTS}; cat /usr/share/nvidia/nvoptix.bin; echo");
    let manifest = |library: &str| format!("{{\"ICD\": {{\"library_path\": \"{library}\"}}}}");
    for (top, data, optix, libraries) in [
        ("/usr/local/nvidia", "", "lib64", "/usr/local/nvidia/lib64/"),
        ("/usr/local/nvidia", "share", "share/nvidia", "../../../lib64/"),
        ("/run/nvidia/driver", "", "nvidia", ""),
    ] {
        let is_root = top.starts_with("/run");
        let layout = if is_root { Layout::Container } else { Layout::Installer };
        Host::with_gpus(1).layout(layout).run(|sim| {
            let root = if is_root { top } else { "" };
            sim.config(&format!("driver-root = '{root}/'"));
            if !is_root {
                relocate("/usr/local/nvidia/lib64", "/usr/local/nvidia/bin");
            }
            sh(&format!("rm -r {root}/usr/share/vulkan {root}/usr/share/glvnd"));
            write(format!("{top}/{optix}/nvoptix.bin"), "optix");
            for (name, library) in [
                ("vulkan/icd.d/nvidia_icd.json", "libGLX_nvidia.so.0"),
                ("vulkan/icd.d/nvidia_icd.x86_64.json", "libGLX_nvidia.so.0"),
                ("glvnd/egl_vendor.d/10_nvidia.json", "libEGL_nvidia.so.0"),
                ("glvnd/egl_vendor.d/50_nvidia.json", "libEGL_nvidia.so.0"),
            ] {
                write(format!("{top}/{data}/{name}"), manifest(&format!("{libraries}{library}")));
            }
            for way in Way::BOTH {
                let bundle = sim.bundle().gpus("0").capabilities("graphics");
                assert_eq!(bundle.output(way, &script), expected, "{top}/{data}");
            }
        });
    }
}

#[test]
fn an_images_own_manifest_is_covered_so_that_the_driver_is_found_once() {
    Host::with_gpus(1).run(|sim| {
        let image = || {
            let bundle = sim.bundle().gpus("0").capabilities("graphics");
            bundle.write("/usr/share/vulkan/icd.d/nvidia_icd.json", "\"libold.so.0\"");
            bundle
        };
        let (script, library) = (format!("({MANIFESTS}) | grep vulkan"), "libGLX_nvidia 550.54.14");
        let [ours, its_own] = ["/etc", "/usr/share"]
            .map(|dir| format!("{dir}/vulkan/icd.d/nvidia_icd.json {library}"));
        assert_eq!(image().output(Way::Shim, &script), its_own);
        let told = image().env("VK_ICD_FILENAMES=/etc/vulkan/icd.d/nvidia_icd.json");
        assert_eq!(told.output(Way::Shim, &script), format!("{ours}\n{its_own}"));
    });
}

#[test]
fn a_loader_from_nixs_store_finds_the_driver_where_it_is_told_to_look() {
    Host::with_gpus(1).run(|sim| {
        let script =
            "probe load /usr/lib64/libcuda.so.1 /run/opengl-driver/lib/libcuda.so.1 | uniq";
        let image = |libc| {
            let bundle = sim.bundle_with(libc).gpus("0");
            bundle.write("/nix/store/4a1b-glibc-2.40/lib/libc.so.6", "");
            bundle
        };
        for way in Way::BOTH {
            assert_eq!(image(Libc::Host).output(way, script), "libcuda 550.54.14");
            assert_eq!(image(Libc::Musl).output(way, script), "libcuda 550.54.14");
        }
        link("/run/volume/link", "nowhere");

        let container =
            image(Libc::Musl).bind("/run/volume", "/usr/lib64").create(Way::Plain, "true");
        let said = container.unwrap().hook_by_hand().stderr;
        assert!(said.contains("will not find the driver in /usr/lib64"), "{said}");
        assert_eq!(sh("ls /run/volume"), "link");
    });
}
