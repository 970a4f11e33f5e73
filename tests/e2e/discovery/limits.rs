//! Limits on GPU memory, where the driver keeps them in the kernel's dmem controller.

use crate::sim::{Host, Way, command, engines, run, sh, write};

fn host() -> Host {
    Host::with_gpus(1).driver("615.10.01", 13040)
}

#[test]
fn in_a_cgroup_without_dmem_files_a_share_is_a_booking_and_nvidias_limit_warns() {
    host().run(|sim| {
        write("/run/sim/no-dmem-files", "");
        for way in Way::BOTH {
            assert_eq!(sim.bundle().env("RUNGPU_MEMORY=2GiB").output(way, "gpus"), "0");
        }
        let limited = sim.bundle().gpus("0").env("NVIDIA_GPU_MEMORY_LIMIT=512");
        let container = limited.create(Way::ByHand, "true").unwrap();
        let hook = container.hook_by_hand();
        assert!(hook.ok && hook.stderr.contains("MEMORY_LIMIT has no effect"), "{hook:?}");
    });
}

#[test]
fn a_soft_limit_that_would_outlast_the_container_is_not_set() {
    host().run(|sim| {
        engines::add_nvidias_names();
        write("/run/sim/dmem.min", "");
        let bundle =
            sim.bundle().env("NVIDIA_GPU_MEMORY_LIMIT=512").env("NVIDIA_GPU_MEMORY_REQUEST=256");
        let container = bundle.sleeper(Way::Plain);
        write("/run/state.json", container.state().to_string());

        // This kernel need not have the controller, so the hook is shown a copy of the cgroup.
        let script = format!(
            "cgroup=/sys/fs/cgroup$(sed -n s/^0:://p /proc/{}/cgroup)
             mkdir /run/copy; cp $cgroup/cgroup.procs /run/copy; touch /run/copy/dmem.min
             mount --bind /run/copy $cgroup
             nvidia-cdi-hook apply-cuda-memory-limits --gpu-id {} </run/state.json",
            container.pid(),
            sim.uuid(0)
        );
        let hook = run(command("unshare --mount sh -ec").arg(script));
        assert_eq!(sh("cut -d' ' -f2,3 /run/sim/memory-limits"), "0 512", "{hook:?}");
        assert_eq!(sh("cat /run/sim/dmem.min"), "");
        assert!(hook.ok && hook.stderr.contains("MEMORY_REQUEST has no effect"), "{hook:?}");
    });
}

#[test]
fn a_soft_limit_without_a_hard_one_is_not_ignored_in_silence() {
    host().run(|sim| {
        let soft = || sim.bundle().gpus("0").env("NVIDIA_GPU_MEMORY_REQUEST=256");
        let alone = soft().run(Way::Shim, "true");
        let warning = "MEMORY_REQUEST has no effect without NVIDIA_GPU_MEMORY_LIMIT";
        assert!(alone.ok && alone.stderr.matches(warning).count() == 1, "{alone:?}");

        let both = soft().env("NVIDIA_GPU_MEMORY_LIMIT=512").run(Way::Shim, "true");
        assert!(both.ok && !both.stderr.contains("has no effect"), "{both:?}");
    });
}

#[test]
fn a_share_or_a_hard_limit_reserves_nothing_in_the_parent_cgroups() {
    host().run(|sim| {
        write("/run/sim/dmem.min", "");
        for variable in ["RUNGPU_MEMORY=2GiB", "NVIDIA_GPU_MEMORY_LIMIT=512"] {
            sim.bundle().gpus("0").env(variable).output(Way::Shim, "true");
        }
        assert_eq!(sh("cat /run/sim/dmem.min"), "");
        assert_eq!(sh("cut -d' ' -f3 /run/sim/memory-limits"), "2048\n512");
    });
}
