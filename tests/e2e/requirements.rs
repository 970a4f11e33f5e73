//! A container that cannot work is refused.

use crate::sim::{Host, Way};

/// `NVIDIA_REQUIRE_CUDA` as the official images have it: the CUDA version, and then each brand
/// on each older driver branch that forward compatibility supports.
fn official(cuda: &str, brands: &str, branches: &[u32]) -> String {
    let on = |branch: u32| {
        brands
            .split(' ')
            .map(move |brand| format!(" brand={brand},driver>={branch},driver<{}", branch + 1))
    };
    format!(
        "NVIDIA_REQUIRE_CUDA=cuda>={cuda}{}",
        branches.iter().copied().flat_map(on).collect::<String>()
    )
}

fn cuda_12_8() -> String {
    let brands =
        "unknown grid tesla nvidia quadro quadrortx nvidiartx vapps vpc vcs vws cloudgaming";
    official("12.8", brands, &[470, 535, 550, 560, 565])
}

#[test]
fn an_official_image_starts_where_forward_compatibility_can_carry_it() {
    Host::with_gpus(2).gpu(1, |gpu| gpu.brand = 5).run(|sim| {
        for way in Way::BOTH {
            let image = |gpus| sim.bundle().gpus(gpus).env(&cuda_12_8());
            assert_eq!(image("0").output(way, "gpus"), "0");
            assert_eq!(image("none").output(way, "gpus"), "none");
            let parts = [
                "NVIDIA_REQUIRE_CUDA needs \"cuda>=12.8\"",
                "the host's driver 550.54.14 sets the limit at CUDA 12.4",
                "upgrade the driver",
                "NVIDIA_DISABLE_REQUIRE=1",
            ];
            image("all").refused(way, &parts);
            assert_eq!(image("1").env("NVIDIA_DISABLE_REQUIRE=True").output(way, "gpus"), "1");
            assert_eq!(image("all").count(1).output(way, "gpus"), "0");
            let older = official("11.8", "tesla unknown nvidia geforce", &[450, 470]);
            assert_eq!(image("1").env(&older).output(way, "gpus"), "1");
        }
    });
    Host::with_gpus(1).driver("545.23.08", 12030).run(|sim| {
        sim.bundle().gpus("0").env(&cuda_12_8()).refused(Way::Shim, &["12.8", "CUDA 12.3"]);
    });
}

#[test]
fn each_kind_of_need_is_explained() {
    Host::with_gpus(1).run(|sim| {
        for (variable, explanation) in [
            ("NVIDIA_REQUIRE_ARCH=arch>=9.0", "GPU 0 (NVIDIA A100-SXM4-80GB) has arch 8.0"),
            ("NVIDIA_REQUIRE_DRIVER=driver>=560", "the host's driver is 550.54.14"),
            ("NVIDIA_REQUIRE_BRAND=brand=tesla", "brand Nvidia"),
            ("NVIDIA_REQUIRE_CUDA=cuda=>12", "the invalid term \"cuda=>12\""),
        ] {
            sim.bundle()
                .gpus("0")
                .env(variable)
                .refused(Way::Shim, &[explanation, "NVIDIA_DISABLE_REQUIRE"]);
        }
        sim.bundle()
            .gpus("0")
            .env("NVIDIA_REQUIRE_JETPACK=csv-mounts=all")
            .output(Way::Shim, "true");
        sim.bundle().env("NVIDIA_REQUIRE_CUDA=cuda>=99").output(Way::Shim, "true");
    });
}

#[test]
fn a_legacy_image_gets_every_gpu_and_capability() {
    Host::with_gpus(2).run(|sim| {
        for way in Way::BOTH {
            let seen = sim
                .bundle()
                .env("CUDA_VERSION=8.0.61")
                .output(way, "gpus; probe load libGLX_nvidia.so.0");
            assert_eq!(seen, "0,1\nlibGLX_nvidia 550.54.14");
            sim.bundle()
                .env("CUDA_VERSION=13.0.1")
                .refused(way, &["CUDA_VERSION needs \"cuda>=13.0\""]);
        }
    });
}
