//! CUDA forward compatibility.

use crate::sim::{Bundle, Host, Library, Sim, Way};

const LOADED: &str = "probe load libcuda.so.1 libnvidia-ptxjitcompiler.so.1 libnvidia-ml.so.1 | \
                      cut -d' ' -f2 | xargs";
const HOSTS: &str = "550.54.14 550.54.14 550.54.14";

/// As in the official images, `/usr/local/cuda` is an absolute link through the alternatives.
fn image(sim: &Sim, version: &str, branches: Option<&str>) -> Bundle {
    let bundle = sim.bundle().gpus("0");
    bundle.link("/usr/local/cuda", "/etc/alternatives/cuda");
    bundle.link("/etc/alternatives/cuda", "/usr/local/cuda-12");
    let note = |branches| {
        let brands = "1,2,7,8,9,10,11,12,13,14";
        format!(r#"{{"format":1,"CUDA version":"12.9","driver":[{branches}],"device":[{brands}]}}"#)
    };
    for stem in ["libcuda", "libnvidia-ptxjitcompiler"] {
        let library = Library {
            note: branches.map(note),
            ..Library::new(&format!("{stem}.so.1"), &format!("{stem} {version}"))
        };
        library.install(bundle.path(&format!("/usr/local/cuda-12/compat/{stem}.so.{version}")));
        bundle.link(
            &format!("/usr/local/cuda-12/compat/{stem}.so.1"),
            format!("{stem}.so.{version}"),
        );
    }
    bundle
}

/// What loads, which must be the same after the container has run `ldconfig`.
fn loaded(bundle: &Bundle, way: Way) -> String {
    let seen = bundle.output(way, &format!("{LOADED}; ldconfig; {LOADED}"));
    let (before, after) = seen.split_once('\n').unwrap();
    assert_eq!(before, after);
    before.to_owned()
}

#[test]
fn the_images_libraries_are_used_only_if_they_are_newer_and_can_work() {
    Host::with_gpus(1).run(|sim| {
        for (version, branches, used) in [
            ("570.86.10", None, true),
            ("550.90.07", None, false),
            ("535.54.03", None, false),
            ("575.57.08", Some("535,550"), true),
            ("575.57.08", Some("535,570"), false),
            ("550.90.07", Some("535,550"), true),
            ("550.54.14", Some("550"), false),
            ("550.40.07", Some("550"), false),
        ] {
            let expected =
                if used { format!("{version} {version} 550.54.14") } else { HOSTS.into() };
            for way in Way::BOTH {
                assert_eq!(
                    loaded(&image(sim, version, branches), way),
                    expected,
                    "{version} {branches:?}"
                );
            }
        }
    });
}

#[test]
fn a_geforce_gets_the_hosts_libraries_even_if_the_image_prefers_its_own() {
    Host::with_gpus(1).gpu(0, |gpu| gpu.brand = 5).run(|sim| {
        for branches in [None, Some("550")] {
            let bundle = image(sim, "575.57.08", branches);
            bundle.write("/etc/ld.so.conf.d/00-compat.conf", "/usr/local/cuda/compat\n");
            assert_eq!(bundle.build_step("ldconfig; probe load libcuda.so.1"), "libcuda 575.57.08");
            assert_eq!(loaded(&bundle, Way::Shim), HOSTS);
        }
    });
}

#[test]
fn a_restart_on_a_newer_driver_stops_using_them() {
    Host::with_gpus(1).run(|sim| {
        let bundle = image(sim, "570.86.10", None);
        Library::new("libnvidia-only.so.1", "x")
            .install(bundle.path("/usr/local/cuda-12/compat/libnvidia-only.so.1"));
        assert_eq!(loaded(&bundle, Way::Shim), "570.86.10 570.86.10 550.54.14");
        sim.replace_driver_files("580.65.06");
        sim.change(|host| host.version = Some("580.65.06"));
        assert_eq!(bundle.output(Way::Shim, "probe load libnvidia-only.so.1"), "unloadable");
        assert_eq!(loaded(&bundle, Way::Shim), "580.65.06 580.65.06 580.65.06");
    });
}

#[test]
fn for_a_brand_that_we_do_not_know_the_notes_drivers_decide() {
    for brand in [0, 77] {
        Host::with_gpus(1).gpu(0, |gpu| gpu.brand = brand).run(|sim| {
            assert_eq!(loaded(&image(sim, "575.57.08", Some("535")), Way::Shim), HOSTS);
            let bundle = image(sim, "575.57.08", Some("550"));
            assert_eq!(loaded(&bundle, Way::Shim), "575.57.08 575.57.08 550.54.14");
            let explained = crate::sim::sh(&format!("rungpuctl explain {}", bundle.dir.display()));
            let why =
                format!("(NVML's number {brand}), so it went by the drivers in the library's note");
            assert!(explained.contains(&why), "{explained}");
        });
    }
}
