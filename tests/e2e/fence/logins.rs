//! With `fence = true`, a login can open the GPUs that its user has leases on.

use super::{FENCE, Shell, attempt, behind_the_fence, by, nvidia_host, with_units};
use crate::sim::fence::login;
use crate::sim::{
    Health, Host, Way, command, finish, run, sh, spawn, wait_until, without_calls, write,
};

#[test]
fn no_lease_means_no_gpu() {
    for host in [nvidia_host(), Host::with_amd(4)] {
        behind_the_fence(host, |_| {
            let mut logins = ["ann", "bob"].map(|user| Shell::under(&login(user)));
            let mut seen = || logins.each_mut().map(|shell| shell.ask("open-gpus"));
            assert_eq!(seen(), ["none", "none"]);
            let mut first = Shell::in_job("ann", "--gpus device=1");
            let second = Shell::in_job("ann", "--gpus device=2");
            sh("systemctl daemon-reload; systemctl daemon-reexec");
            assert_eq!(
                (first.ask("open-gpus"), seen()),
                ("1".into(), ["1,2", "none"].map(String::from))
            );
            drop(second);
            let _bobs = Shell::in_job("bob", "--gpus device=2");
            assert_eq!(seen(), ["1", "2"]);
            drop(first);
            assert_eq!(seen(), ["none", "2"]);
        });
    }
}

#[test]
fn root_services_system_accounts_displays_and_what_is_outside_the_pool_are_not_fenced() {
    behind_the_fence(nvidia_host(), |sim| {
        let in_slice = "systemd-run --quiet --scope --slice=user-3001.slice";
        for words in [in_slice, &format!("{in_slice} setpriv --reuid 120"), "setpriv --reuid 3001"]
        {
            assert_eq!(sh(&format!("{words} open-gpus")), "0,1,2,3", "{words}");
        }
        // Only the real id counts, so this has the right to make a node and is still fenced.
        let node = format!("c {} 0", crate::sim::majors::NVIDIA);
        let made = format!("{in_slice} setpriv --ruid 3001 mknod /dev/mine {node}");
        assert_eq!(
            sh(&format!("{made}; {in_slice} setpriv --ruid 3001 probe open /dev/mine /dev/null")),
            "denied\nopen"
        );

        let card = format!("/sys/bus/pci/devices/{}/drm/card9", sim.host.gpus[0].bus_id());
        write(format!("{card}/card9-DP-1/status"), "disconnected\n");
        sim.config(&format!("{FENCE}pool = '0-2'"));
        assert_eq!(by("ann", "open-gpus"), "none");
        sh("rungpuctl warm");
        assert_eq!(by("ann", "open-gpus"), "3");
        write(format!("{card}/card9-DP-1/status"), "connected\n");
        sh("rungpuctl enforce");
        assert_eq!(by("ann", "open-gpus"), "0,3");
    });
}

#[test]
fn it_goes_up_with_warm_and_comes_off_and_a_broken_config_changes_nothing() {
    with_units(nvidia_host(), |sim| {
        let finding = || sh("rungpuctl doctor | grep '^[a-z]* *fence'");
        let mut before = Shell::in_job("bob", "--gpus device=3");
        sim.config(FENCE);
        assert!(finding().starts_with("error"), "{}", finding());
        sh("rungpuctl warm");
        assert!(
            finding().starts_with("ok") && sh("cat /run/motd.d/rungpu").contains("rungpuctl run")
        );
        assert_eq!(
            [by("ann", "open-gpus"), by("bob", "open-gpus"), before.ask("open-gpus")],
            ["none", "3", "3"]
        );

        // As if the disk had been full.
        sh("rm /var/lib/rungpu/fence.json");
        sim.config("[allocator]\nfense = true");
        assert!(!run(&mut command("rungpuctl enforce")).ok);
        drop(before);
        assert_eq!([by("ann", "open-gpus"), by("bob", "open-gpus")], ["none", "none"]);

        for (config, lower) in [("", "warm"), (FENCE, "fence-off")] {
            sim.config(FENCE);
            sh("rungpuctl warm");
            sim.config(config);
            sh(&format!("rungpuctl {lower}; test ! -e /run/motd.d/rungpu"));
            assert_eq!(by("ann", "open-gpus"), "0,1,2,3");
        }
    });
    behind_the_fence(nvidia_host(), |_| {
        sh("systemctl stop user.slice; rungpuctl warm");
        assert_eq!(by("ann", "open-gpus"), "none");
    });
}

#[test]
fn it_is_up_again_after_a_boot_with_a_broken_config_and_when_the_driver_comes_back() {
    with_units(nvidia_host(), |sim| {
        sim.config(&format!("{FENCE}pool = '0-2'"));
        sh("rungpuctl warm");
        assert!(sh("rungpuctl doctor | grep '^ok *fence'").contains("other than 3"));

        sh("mv /proc/driver/nvidia/version /proc/driver/nvidia/unloaded; rungpuctl enforce
            mv /proc/driver/nvidia/unloaded /proc/driver/nvidia/version");
        assert_eq!(by("ann", "open-gpus"), "3");

        sim.config("[allocator]\nfense = true");
        sh("systemctl stop user.slice; rm -r /run/rungpu");
        run(&mut command("rungpuctl warm")).refusal(&["fense"]);
        assert_eq!(by("ann", "open-gpus"), "3");
    });
}

#[test]
fn a_job_that_would_find_its_gpu_closed_is_refused_while_the_socket_is_stopped() {
    behind_the_fence(Host::with_amd(2), |sim| {
        sh("systemctl stop rungpu-fence.socket");
        attempt("ann", "rungpuctl run --count 1 true").refusal(&["is not listening"]);
        let bundle = sim.bundle().env("AMD_VISIBLE_DEVICES=1");
        bundle.rootless(3001, 0).wrapped(&login("ann")).refused(Way::Shim, &["behind the fence"]);
    });
}

#[test]
fn nobody_goes_blind() {
    behind_the_fence(nvidia_host(), |sim| {
        sim.occupy(0, 1);
        let states = "rungpuctl status --json | jq -r '[.gpus[].state] | join(\" \")'";
        assert_eq!(by("dee", states), "busy free free free");
        assert_eq!(by("dee", "rungpuctl list --json | jq '.gpus | length'"), "4");
        assert_eq!(by("ann", "rungpuctl run --count 3 open-gpus"), "1,2,3");
        attempt("ann", "rungpuctl run --wait 0 --count 4 true").refusal(&["0 is occupied"]);

        // `top` asks again and again, over one connection.
        let accepted =
            || sh("systemctl show -P NAccepted rungpu-fence.socket").parse::<u32>().unwrap();
        let before = accepted();
        let tmux = "tmux -S /run/user/3004/tmux -f /dev/null";
        by("dee", &format!("{tmux} new -d -x 80 -y 24 'rungpuctl top' 2>/dev/null"));
        let shows = |text: &str| sh(&format!("{tmux} capture-pane -p")).contains(text);
        wait_until("it shows the process", || shows("no lease"));
        sim.vacate(0);
        wait_until("it has asked again", || !shows("no lease"));
        assert_eq!(accepted(), before + 1);
        sh(&format!("{tmux} kill-server"));
    });
}

#[test]
fn a_gpu_is_closed_to_its_last_holder_before_the_next_has_it() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        for way in Way::BOTH {
            let mut job = Shell::in_job("ann", "--gpus device=1");
            job.0.kill().unwrap();
            drop(job);
            wait_until("it has ended", || sim.states() == "free free");
            // Being declared a container's owner opens nothing.
            let _next = sim.bundle().gpus("1").env("RUNGPU_OWNER=ann").sleeper(way);
            assert_eq!(by("ann", "open-gpus"), "none");
        }
        let _job = Shell::in_job("ann", "--gpus device=0");
        let by_sudo =
            Shell::under("env SUDO_USER=bob rungpuctl run --name by-sudo --gpus device=1");
        assert_eq!([by("ann", "open-gpus"), by("bob", "open-gpus")], ["0", "1"]);
        sh("rungpuctl drain all; rungpuctl evict by-sudo");
        assert_eq!([by("ann", "open-gpus"), by("bob", "open-gpus")], ["0", "none"]);
        drop(by_sudo);
    });
}

#[test]
fn a_rootless_container_has_its_gpus_under_each_of_its_users_ids() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        write("/etc/subuid", "ann:200000:65536\nbob:300000:65536\n");
        let look = "probe open /dev/nvidia?";
        let as_further_id = |id: u32| {
            sh(&format!(
                "systemd-run --quiet --scope --slice=user-3001.slice setpriv --reuid {id} open-gpus"
            ))
        };
        for way in [Way::ShimCreate, Way::Hook] {
            let bundle = sim.bundle().gpus("1").rootless(3001, 0).wrapped(&login("ann"));
            let container = bundle.sleeper(way);
            assert_eq!(container.exec(look), "allowed");
            assert_eq!([200_033, 300_033].map(as_further_id), ["1", "none"]);
            container.kill();
            drop(container.finish());
            if way == Way::ShimCreate {
                wait_until("its GPU is closed", || by("ann", "open-gpus") == "none");
            }
        }
        let outsiders = sim.bundle().gpus("0").rootless(3004, 0).wrapped(&login("dee"));
        outsiders.refused(Way::Shim, &["behind the fence", "group rungpu"]);
    });
}

#[test]
fn a_job_keeps_a_gpu_that_is_lost_for_a_while_and_nobody_else_gets_it() {
    behind_the_fence(nvidia_host(), |sim| {
        let mut job = Shell::in_job("ann", "--gpus 0,1");
        sim.set_health(0, Health::SilentlyLost);
        sh("rungpuctl list; rungpuctl enforce");
        sim.set_health(0, Health::Sound);
        assert_eq!([job.ask("open-gpus"), by("bob", "open-gpus")], ["0,1", "none"]);
    });
}

#[test]
fn a_container_that_joins_a_job_after_a_drain_keeps_its_gpu_when_the_run_ends() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        let mut job = Shell::in_job("ann", "--gpus device=1");
        sh("rungpuctl drain 1");
        let joining = sim.bundle().env(&job.ask("echo RUNGPU_LEASE=$RUNGPU_LEASE"));
        let container = joining.rootless(3001, 0).wrapped(&login("ann")).sleeper(Way::ShimCreate);
        drop(job);
        sh("rungpuctl enforce");
        assert_eq!(container.exec("probe open /dev/nvidia1"), "allowed");
    });
}

#[test]
fn an_enforce_that_began_before_the_fence_went_up_does_not_take_it_down() {
    with_units(nvidia_host(), |sim| {
        sim.config("[allocator]\ngrace = 60");
        // Under the hook alone, the end of a container does not bring the fence up to date.
        let script = "trap 'touch /asked' TERM; while :; do sleep 0.1; done";
        let bundle = sim.bundle().count(1).env("RUNGPU_TIME=1s");
        let container = bundle.start(Way::Hook, script).unwrap();
        wait_until("its time is up", || sh("rungpuctl enforce --dry-run").contains("Would end"));
        let enforce = spawn(&mut command("rungpuctl enforce"));
        wait_until("its grace has begun", || bundle.path("/asked").exists());

        sim.config(FENCE);
        sh("rungpuctl warm");
        container.kill();
        finish(enforce).success();
        assert_eq!(by("ann", "open-gpus"), "none");
    });
}

#[test]
fn a_fence_that_the_kernel_refuses_does_not_count_as_up() {
    with_units(nvidia_host(), |sim| {
        sim.config(FENCE);
        let warm = format!("{} rungpuctl warm", without_calls(&[libc::SYS_bpf]));
        run(&mut command(&warm)).refusal(&["cannot attach the fence"]);
        let finding = sh("rungpuctl doctor | grep '^[a-z]* *fence'");
        assert!(finding.starts_with("error") && finding.contains("is not up"), "{finding}");
    });
}

#[test]
fn while_the_socket_is_stopped_a_container_is_told_that_its_gpu_may_be_open_to_another() {
    behind_the_fence(Host::with_gpus(1), |sim| {
        let job = Shell::in_job("ann", "--count 1");
        sh("systemctl stop rungpu-fence.socket");
        drop(job);
        let next = sim.bundle().count(1).run(Way::Shim, "true");
        assert!(next.ok && next.stderr.contains("cannot bring the fence up to date"), "{next:?}");
    });
}

#[test]
fn the_selftest_checks_both() {
    with_units(nvidia_host(), |sim| {
        let steps = || {
            let report = finish(spawn(&mut command("rungpuctl selftest"))).stdout;
            let ours =
                report.lines().filter(|it| it.contains("confined run") || it.contains(" fence "));
            Vec::from_iter(ours.map(|line| line.split(' ').next().unwrap().to_owned()))
        };
        assert_eq!(steps(), ["ok"]);
        sim.config(FENCE);
        sh("rungpuctl warm");
        assert_eq!(steps(), ["ok", "ok"]);
        // The filter goes with the cgroup, and without the step nothing puts it back.
        sh("systemctl stop rungpu-fence.socket user.slice; systemctl start user.slice");
        assert_eq!(steps(), ["failed"]);
    });
}
