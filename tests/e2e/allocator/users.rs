//! Ordinary users and rootless containers on root's ledger.

use super::at_once;
use crate::sim::{Host, Way, as_user, command, run, sh, wait_until};

const GROUP: u32 = 2999;
const LEASES: &str = "/run/rungpu/leases";

fn member(uid: u32) -> String {
    sh(&format!(
        "grep -q ^rungpu: /etc/group || echo rungpu:x:{GROUP}: >>/etc/group; rungpuctl status"
    ));
    as_user(uid, Some(GROUP))
}

#[test]
fn rootless_and_rootful_containers_share_one_ledger() {
    Host::with_gpus(3).run(|sim| {
        let _roots = at_once(sim, 1).sleeper(Way::Shim);
        let rootless = |way| at_once(sim, 1).rootless(1000, 0).wrapped(&member(1000)).sleeper(way);
        let containers = Way::BOTH.map(rootless);
        let nodes = containers.each_ref().map(|container| container.exec("echo /dev/nvidia[0-9]"));
        assert_eq!(nodes, ["/dev/nvidia1", "/dev/nvidia2"]);
        at_once(sim, 1)
            .refused(Way::Hook, &["GPU 0: unknown, 1 job (c0); GPUs 1-2: ", "2 jobs (c1, c2)"]);
        assert_eq!(sim.status()["gpus"][2]["holders"][0]["uid"], 1000);
        drop(containers);
        assert_eq!(sim.states(), "held free free");
    });
}

#[test]
fn without_access_a_shared_request_starts_unrecorded_and_a_count_fails() {
    Host::with_gpus(2).run(|sim| {
        let rootless =
            |variable: &str| sim.bundle().env(variable).env("RUNGPU_WAIT=0").rootless(1000, 0);
        rootless("RUNGPU_COUNT=1").refused(Way::Shim, &["join the group `rungpu`"]);
        let _roots = at_once(sim, 1).sleeper(Way::Shim);
        for way in Way::BOTH {
            rootless("RUNGPU_COUNT=1").refused(way, &["join the group `rungpu`"]);
            rootless("NVIDIA_VISIBLE_DEVICES=0").refused(way, &["0 is held by c1"]);
            let _unrecorded = rootless("NVIDIA_VISIBLE_DEVICES=1").sleeper(way);
            assert_eq!(sim.states(), "held free");
        }
        assert_eq!(
            sh("find /run/user/1000/rungpu -name '*held*' -o -name leases"),
            "",
            "no private ledger"
        );
    });
}

#[test]
fn a_member_cannot_end_anothers_lease() {
    Host::with_gpus(2).run(|sim| {
        let (alice, bob) = (member(1000), member(1001));
        let _roots = at_once(sim, 1).sleeper(Way::Shim);
        let mut alices =
            command(&format!("{alice} rungpuctl run --count 1 sleep 600")).spawn().unwrap();
        // Her record changes its name as the command starts, and he could make one of the old name.
        wait_until("her command has its record", || {
            let files = sh(&format!("ls {LEASES}"));
            files.contains(".held-1.") && files.matches(".held-").count() == 2
        });
        sh(&format!(
            "{bob} sh -c 'for f in {LEASES}/*; do rm -f $f; mv $f $f.x; true >$f; done; true'"
        ));
        // Nor by taking it for dead, where procfs hides its process.
        sh("mount -o remount,hidepid=2 /proc");
        run(&mut command(&format!("{bob} rungpuctl run --count 1 --wait 0 true")))
            .refusal(&["0 is held by c0, 1 by sleep["]);
        assert_eq!(sim.states(), "held held");
        sh(&format!("kill {}", alices.id()));
        alices.wait().unwrap();
    });
}

#[test]
fn a_member_cannot_feed_root_a_path() {
    Host::with_gpus(4).run(|sim| {
        let user = member(1000);
        let real = sh(&format!(
            "{user} rungpuctl run --count 1 sh -c 'until cat {LEASES}/*held-1*; do :; done'"
        ));
        sh("mkdir /run/bait; mkfifo /run/bait/tasks /run/bait/cgroup.events \
            /run/bait/cgroup.procs; echo 'root only' >/run/secret");
        let cgroup =
            format!("{{\"path\":\"../../../run/bait\",\"inode\":{}}}", sh("stat -c %i /run/bait"));
        crate::sim::write(
            "/run/forged",
            real.replace("\"cgroup\":null", &format!("\"cgroup\":{cgroup}")),
        );
        let name = |n| format!("{LEASES}/{n:032}.held-0.exclusive.{n}");
        let plant = format!(
            "cp /run/forged {}; ln -s /run/secret {}; mkfifo {}; ln -s /run/planted \
             {LEASES}/{:032}.ending",
            name(0),
            name(1),
            name(2),
            0
        );
        run(command(&format!("{user} sh -ec")).arg(plant)).success();

        sh("strace -f -y -o /run/trace -e trace=%file,read timeout 60 rungpuctl status");
        assert_eq!(
            sh("grep -c -e '</run/bait' -e '</run/secret' -e /run/planted /run/trace || true"),
            "0"
        );
        assert_eq!(sim.states(), "free damaged damaged free");
    });
}

#[test]
fn nobody_can_hang_a_start_by_sitting_on_the_lock() {
    Host::with_gpus(1).run(|sim| {
        let user = member(1000);
        assert!(
            !run(&mut command(&format!("{} flock {LEASES}/lock true", as_user(1001, None)))).ok
        );
        let mut sitter =
            command(&format!("{user} flock --no-fork {LEASES}/lock sleep 600")).spawn().unwrap();
        wait_until("it has the lock", || {
            !run(&mut command(&format!("flock -n {LEASES}/lock true"))).ok
        });
        for way in Way::BOTH {
            assert_eq!(at_once(sim, 1).output(way, "gpus"), "0");
        }
        sitter.kill().and_then(|()| sitter.wait()).unwrap();
    });
}
