//! Sharing AMD's GPUs. The model test and the stress test do much more of this.

use super::{assert_has, column, json_of, rungpuctl};
use crate::sim::amd::Card;
use crate::sim::{Cgroups, Host, Way, command, run, sh, spawn, wait_until, write};

#[test]
fn attach_and_detach_change_what_any_user_of_a_container_opens() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_amd(2).cgroups(cgroups).run(|sim| {
            let notebook = sim.bundle().amd("none").sleeper(Way::Shim);
            let plain = sim.bundle().sleeper(Way::Plain);
            sh(&format!(
                "rungpuctl attach {}; rungpuctl attach --pid {}",
                notebook.id(),
                plain.pid()
            ));
            assert_eq!([notebook.exec("gpus"), plain.exec("gpus")], ["129", "128"]);
            let modes = plain.exec("echo $(stat -c %a /dev/kfd /dev/dri/*)");
            assert_eq!((modes.as_str(), sim.states().as_str()), ("666 666 666", "held held"));

            sh(&format!("rungpuctl detach {} 0", notebook.id()));
            assert_eq!(notebook.exec("gpus; ls /dev/dri"), "none");
            assert_eq!(sim.states(), "free held");
        });
    }
}

#[test]
fn run_names_its_gpus_to_rocm_and_replaces_the_filters_that_would_hide_them() {
    Host::with_amd(2).run(|sim| {
        let look = "echo $ROCR_VISIBLE_DEVICES ${HIP_VISIBLE_DEVICES-unset}";
        let said =
            sh(&format!("HIP_VISIBLE_DEVICES=3 rungpuctl run --gpus device=1 -- sh -c '{look}'"));
        assert_eq!(said, format!("{} 0", sim.amd_gpus()[1].uuid));
        assert_eq!(column(&json_of("history")["jobs"], "vendor"), "amd");
    });
}

#[test]
fn status_shows_use_and_outsiders_and_a_count_avoids_those() {
    Host::with_amd(2).run(|sim| {
        sim.amd_gpus()[0].set_use(1, 9000, 80);
        let gpus = &sim.status()["gpus"];
        assert_eq!(column(gpus, "utilization_percent"), "80 0");
        assert_eq!(gpus[0]["memory_used_bytes"], 9000u64 << 20);
        assert_eq!(column(&gpus[0]["outside_processes"], "pid"), "1");
        assert_eq!(sim.states(), "busy free");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "128");
        sim.bundle()
            .count(2)
            .env("RUNGPU_WAIT=0")
            .refused(Way::Shim, &["0 is occupied", "9000 MiB"]);
        run(&mut command("rungpuctl enforce")).success();
        assert_eq!(
            [sim.column("leases", "hold"), sim.column("leases", "vendor")],
            ["outside", "amd"]
        );
        sim.config("[allocator]\navoid-busy = false");
        assert_eq!(sim.bundle().count(1).output(Way::Shim, "gpus"), "129");
    });
}

#[test]
fn a_process_that_computes_through_vulkan_occupies_its_gpu_and_one_that_draws_does_not() {
    Host::with_amd(2).run(|sim| {
        let gpu = &sim.amd_gpus()[0];
        let mut program = spawn(&mut command("sleep 600"));
        let pid = program.id();
        // No driver is behind the node, so procfs is shown as it would be if the node were open.
        sh(&format!(
            "mkdir /run/fd /run/fdinfo; ln -s /dev/dri/renderD{} /run/fd/3
             mount --bind /run/fd /proc/{pid}/fd; mount --bind /run/fdinfo /proc/{pid}/fdinfo",
            gpu.minor
        ));
        write(format!("{}/mem_info_vram_used", gpu.dir), (4u64 << 30).to_string());
        let use_engine = |engine: &str| {
            let client = format!("drm-client-id:\t7\ndrm-pdev:\t{}\n", gpu.bus_id());
            let usage = format!("drm-memory-vram:\t4096 MiB\ndrm-engine-{engine}:\t9 ns\n");
            write("/run/fdinfo/3", client + &usage);
            sim.forget_readings();
        };
        let both = || sim.bundle().count(2).env("RUNGPU_WAIT=0");

        use_engine("gfx");
        assert!(both().run(Way::Shim, "true").ok);
        use_engine("compute");
        both().refused(Way::Shim, &[&format!("0 is occupied by sleep[{pid}] of root (4096 MiB")]);
        program.kill().and_then(|()| program.wait()).unwrap();
    });
}

#[test]
fn shares_are_bookings_of_a_partitions_own_memory() {
    Host::with_amd_cards([Card { mode: Some("DPX"), partitions: 2, ..Card::mi300(0) }]).run(
        |sim| {
            let share = |size| sim.bundle().env(&format!("RUNGPU_MEMORY={size}GiB"));
            let all = [16, 8, 1].map(|size| share(size).sleeper(Way::Shim));
            assert_eq!(
                all.each_ref().map(|container| container.exec("gpus")),
                ["128", "128", "129"]
            );
            share(25).refused(Way::Shim, &["the size of the share"]);
        },
    );
}

#[test]
fn a_partition_is_idle_only_while_its_whole_card_is() {
    Host::with_amd_cards([Card::mi300(0)]).run(|sim| {
        sim.config("[allocator]\ngrace = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'");
        let container = sim.bundle().count(1).env("RUNGPU_OWNER=ann").sleeper(Way::Shim);
        sim.amd_gpus()[5].set_use(1, 100, 40);
        sh("rungpuctl enforce; sleep 1.2; rungpuctl enforce");
        assert_eq!(container.state()["status"], "running");
        sim.amd_gpus()[5].set_use(1, 100, 0);
        wait_until("it is ended", || {
            run(&mut command("rungpuctl enforce")).success();
            container.state()["status"] == "stopped"
        });
        assert_has(&rungpuctl("history").success(), &["idle"]);
    });
}
