//! The host bounds what an image can ask for.

use crate::files::loadable;
use crate::sim::{Bundle, Host, Way, majors};

#[test]
fn capabilities_can_be_limited() {
    Host::with_gpus(1).run(|sim| {
        sim.config("[policy]\nallow-capabilities = ['Compute', 'utility']");
        for way in Way::BOTH {
            let asking = |capabilities| sim.bundle().gpus("0").capabilities(capabilities);
            assert_eq!(asking("all").output(way, &loadable("libcuda.so.1 libnvcuvid.so.1")), "+-");
            asking("compute,video")
                .refused(way, &["names video, but this host allows only compute,utility"]);
        }
    });
}

#[test]
fn the_variables_can_be_kept_for_privileged_containers() {
    Host::with_gpus(2).run(|sim| {
        sim.config("[policy]\naccept-env-when-unprivileged = false");
        for way in Way::BOTH {
            for (variable, minors) in [
                ("NVIDIA_VISIBLE_DEVICES=all", "0,1"),
                ("RUNGPU_COUNT=1", "0"),
                ("CUDA_VERSION=9.0", "0,1"),
            ] {
                assert_eq!(sim.bundle().env(variable).output(way, "gpus"), "none");
                assert_eq!(sim.bundle().env(variable).privileged().output(way, "gpus"), minors);
            }
        }
    });
}

#[test]
fn the_device_plugins_volume_mounts_name_the_gpus_where_they_are_accepted() {
    Host::with_gpus(3).run(|sim| {
        let listed = "/var/run/nvidia-container-devices";
        let pod = || -> Bundle {
            let bundle = sim.bundle().gpus(listed).env("NVIDIA_IMEX_CHANNELS=9");
            let bundle = [sim.uuid(2), "0", "imex/5"]
                .iter()
                .fold(bundle, |b, id| b.bind("/dev/null", &format!("{listed}/{id}")));
            bundle.bind("/dev/zero", &format!("{listed}/1"))
        };
        pod().refused(Way::Shim, &["set accept-volume-mounts"]);
        sim.config("[policy]\naccept-env-when-unprivileged = false\naccept-volume-mounts = true");
        for way in Way::BOTH {
            assert_eq!(pod().output(way, &format!("gpus; probe gpus {}", majors::IMEX)), "0,2\n5");
            assert_eq!(pod().gpus("all").output(way, "gpus"), "0,2");
        }
    });
}
