//! Which of the driver's files a container gets, and where.

use crate::sim::{Host, LIBDIR, Way, sh};

/// For each library, `+` if it loads and `-` if it does not.
pub fn loadable(sonames: &str) -> String {
    format!("probe load {sonames} | sed 's/^unloadable$/-/; s/^lib.*/+/' | tr -d '\\n'; echo")
}

#[test]
fn each_capability_brings_its_own_files() {
    Host::with_gpus(1).run(|sim| {
        let libraries =
            loadable("libnvidia-ml.so.1 libcuda.so.1 libnvidia-encode.so.1 libGLX_nvidia.so.0");
        let script =
            format!("{libraries}; echo $(ls /usr/bin | grep nvidia) $(ls /dev | grep uvm$)");
        let mps = "nvidia-cuda-mps-control nvidia-cuda-mps-server";
        for (capabilities, expected) in [
            ("", format!("++--\n{mps} nvidia-debugdump nvidia-smi nvidia-uvm")),
            ("utility", "+---\nnvidia-debugdump nvidia-smi".into()),
            ("compute", format!("-+--\n{mps} nvidia-uvm")),
            ("video", "-++-\nnvidia-uvm".into()),
        ] {
            for way in Way::BOTH {
                let bundle = sim.bundle().gpus("0").capabilities(capabilities);
                assert_eq!(bundle.output(way, &script), expected, "{capabilities} {way:?}");
            }
        }
    });
}

#[test]
fn libraries_are_in_the_default_libdir_with_their_links() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::ALL {
            let script = format!(
                "cd {LIBDIR}; readlink libcuda.so; readlink libcuda.so.1
                 probe where libcuda.so.1; ldconfig -p | grep -c 'libcuda.so.* => {LIBDIR}/'; \
                 nvidia-smi"
            );
            let expected = format!(
                "libcuda.so.1\nlibcuda.so.550.54.14\n{LIBDIR}/libcuda.so.1\n2\nSimulated driver: \
                 libnvidia-ml 550.54.14\nGPU 0: NVIDIA A100-SXM4-80GB (UUID: {})",
                sim.uuid(0)
            );
            assert_eq!(sim.bundle().gpus("0").output(way, &script), expected, "{way:?}");
        }
    });
}

#[test]
fn the_drivers_files_are_read_only_nosuid_and_nodev() {
    Host::with_gpus(1).run(|sim| {
        let script = "grep -E 'libcuda.so|nvidia-smi' /proc/self/mountinfo | cut -d' ' -f6,7
                      if echo x >>/usr/bin/nvidia-smi; then echo written; fi";
        for way in Way::ALL {
            let seen = sim.bundle().gpus("0").output(way, script);
            // The `-` says that the mount is in no peer group.
            assert_eq!(seen, "ro,nosuid,nodev,relatime -\nro,nosuid,nodev,relatime -", "{way:?}");
        }
    });
}

#[test]
fn the_environment_is_left_alone() {
    Host::with_gpus(1).run(|sim| {
        let bundle =
            sim.bundle().gpus("0").env("LD_LIBRARY_PATH=/mine").env("CUDA_VISIBLE_DEVICES=7");
        assert_eq!(bundle.output(Way::Hook, "env"), bundle.output(Way::Plain, "env"));
        assert_eq!(bundle.output(Way::Plain, "env"), bundle.output(Way::Shim, "env"));
    });
}

#[test]
fn no_mount_reaches_the_host() {
    Host::with_gpus(1).run(|sim| {
        for (way, propagation) in
            Way::ALL.into_iter().flat_map(|way| [(way, "rshared"), (way, "rslave")])
        {
            let bundle = sim
                .bundle()
                .gpus("0")
                .edit(|spec| spec["linux"]["rootfsPropagation"] = propagation.into());
            let points = "cut -d' ' -f5 /proc/self/mountinfo";
            let before = sh(points);
            let container = bundle.sleeper(way);
            assert_eq!(container.exec("probe load libcuda.so.1"), "libcuda 550.54.14");
            assert_eq!(sh(points), before, "{way:?} {propagation}");
        }
    });
}

#[test]
fn containers_that_share_a_root_keep_their_own_driver() {
    Host::with_gpus(2).run(|sim| {
        let bundle = sim.bundle();
        let [video, plain] = ["video", "plain"].map(|id| bundle.twin(id));
        let running = video.gpus("0").capabilities("video").sleeper(Way::Shim);
        let check = format!("gpus; {}", loadable("libcuda.so.1 libnvcuvid.so.1"));
        assert_eq!(plain.gpus("1").output(Way::Shim, &check), "1\n+-");
        assert_eq!(running.exec(&check), "0\n++");
    });
}
