//! A member can write any record into the ledger. The fence opens no GPU for it that is another's.

use super::{Shell, attempt, behind_the_fence, by};
use crate::sim::fence::login;
use crate::sim::{Host, Sim, Way, command, finish, sh, spawn, wait_until};

/// A run's lease gets its last record when the command has started.
fn record_of_the_run_on_gpu_0() -> String {
    let list = || sh("ls /run/rungpu/leases/*.exclusive.0 2>&1 || true");
    wait_until("it has one record", || list().contains("held-1") && !list().contains("held-0"));
    list()
}

/// Has Bob write a copy of his record `own` under this name, with another GPU in it.
fn forge(sim: &Sim, own: &str, gpu: usize, name: &str) {
    let edit = format!(
        ".devices = [\"{}\"] | .units[0].minor = {gpu} | .since = 1 | .terms.owner.name = \"cy\"",
        sim.uuid(gpu)
    );
    by("bob", &format!("jq -c '{edit}' {own} >/run/rungpu/leases/{name}"));
}

#[test]
fn a_forged_record_opens_nothing_that_is_anothers_and_closes_nothing() {
    behind_the_fence(Host::with_gpus(6), |sim| {
        let _roots = sim.bundle().gpus("1").count(1).sleeper(Way::Shim);
        let _anns = Shell::in_job("ann", "--gpus device=2");
        sh("rungpuctl drain 3; rungpuctl reserve 4 --for ann --time 1h");
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        let forge = |gpu: usize, minor_in_name: usize| {
            forge(sim, &own, gpu, &format!("{gpu:032}.held-0.exclusive.{minor_in_name}"));
        };
        (1..5).for_each(|gpu| forge(gpu, gpu));
        forge(5, 0);
        sh("rungpuctl enforce");
        assert_eq!(["ann", "bob", "cy"].map(|user| by(user, "open-gpus")), ["2", "0", "none"]);

        // This one is what the allocator would have written.
        sh("rm /run/rungpu/leases/0*5.*");
        forge(5, 5);
        sh("rungpuctl enforce");
        assert_eq!(["bob", "cy"].map(|user| by(user, "open-gpus")), ["0,5", "none"]);
    });
}

#[test]
fn a_record_with_the_token_of_anothers_lease_opens_nothing() {
    behind_the_fence(Host::with_gpus(3), |sim| {
        let _roots = sim.bundle().gpus("1").count(1).sleeper(Way::Shim);
        let _anns = Shell::in_job("ann", "--gpus device=2");
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        for gpu in [1, 2] {
            let token = sh(&format!("cd /run/rungpu/leases; ls *.{gpu} | cut -d. -f1 | uniq"));
            forge(sim, &own, gpu, &format!("{token}.held-9.exclusive.{gpu}"));
        }
        assert_eq!(sh("rungpuctl status --json | jq '.leases | length'"), "5");
        sh("rungpuctl enforce");
        assert_eq!(["ann", "bob"].map(|user| by(user, "open-gpus")), ["2", "0"]);
    });
}

#[test]
fn a_record_that_no_longer_keeps_its_gpu_from_others_no_longer_opens_it() {
    for new_ending in ["exclusive.1", "monitor.0"] {
        behind_the_fence(Host::with_gpus(2), |sim| {
            let _bobs = Shell::in_job("bob", "--gpus device=0");
            let own = record_of_the_run_on_gpu_0();
            by("bob", &format!("mv {own} {}", own.replace("exclusive.0", new_ending)));
            let _next = sim.bundle().gpus("0").count(1).sleeper(Way::Shim);
            assert_eq!(by("bob", "open-gpus"), "none", "{new_ending}");
        });
    }
}

#[test]
fn a_file_with_the_token_of_roots_lease_does_not_hide_that_lease() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        let _roots = sim.bundle().twin("roots").gpus("1").count(1).sleeper(Way::Shim);
        let token = sh("cd /run/rungpu/leases; ls *.1 | cut -d. -f1");
        by("bob", &format!("touch /run/rungpu/leases/{token}.x"));
        forge(sim, &own, 1, &format!("{:032}.held-0.exclusive.1", 1));
        sh("rungpuctl enforce");
        assert_eq!(by("bob", "open-gpus"), "0");
        assert!(sim.column("leases", "name").contains("roots"));
    });
}

#[test]
fn a_record_that_looks_like_a_waiters_own_still_keeps_that_waiter_from_the_gpu() {
    for has_its_token in [true, false] {
        behind_the_fence(Host::with_gpus(2), |sim| {
            let _lasting = sim.bundle().gpus("1").sleeper(Way::Shim);
            let bobs = Shell::in_job("bob", "--gpus device=0");
            let own = record_of_the_run_on_gpu_0();
            let wait = format!("{} rungpuctl run --gpus 0 --wait forever open-gpus", login("ann"));
            let anns = spawn(&mut command(&wait));
            wait_until("she waits", || !sim.column("queue", "name").is_empty());

            let life_in = |name: &str| sh(&format!("jq -c .life /run/rungpu/leases/{name}"));
            let hers = sh("cd /run/rungpu/leases; ls *.waiting-*");
            let (token, life) = if has_its_token {
                (hers[..32].to_owned(), life_in("*.shared.1"))
            } else {
                (format!("{:032}", 1), life_in(&hers))
            };
            let forged = format!("/run/rungpu/leases/{token}.held-9.shared.0");
            by("bob", &format!("jq -c '.life = {life}' {own} >{forged}"));
            sh("rungpuctl enforce");
            drop(bobs);
            // Meanwhile she looks at the ledger again.
            assert!(!attempt("cy", "rungpuctl run --gpus 0 --wait 1 true").ok);
            assert_eq!(sim.column("queue", "owner"), "ann");

            sh(&format!("rm {forged}"));
            assert_eq!(finish(anns).success(), "0");
        });
    }
}

#[test]
fn an_exclusive_record_opens_no_gpu_that_is_open_to_another() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        let shared = sim.bundle().gpus("1").rootless(3001, 0).wrapped(&login("ann"));
        let _anns = shared.sleeper(Way::ShimCreate);
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        forge(sim, &own, 1, &format!("{:032}.held-0.exclusive.1", 1));
        sh("rungpuctl enforce");
        assert_eq!(["ann", "bob"].map(|user| by(user, "open-gpus")), ["1", "0"]);
    });
}

#[test]
fn a_damaged_record_does_not_keep_a_gpu_that_root_has_taken() {
    behind_the_fence(Host::with_gpus(1), |sim| {
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        // It is out of sight while the container starts, and back before the fence is looked at.
        sh(&format!("systemctl stop rungpu-fence.socket; mv {own} /run/rungpu/leases/away"));
        let _roots = sim.bundle().count(1).sleeper(Way::Shim);
        by("bob", &format!(": >{own}"));
        sh("systemctl start rungpu-fence.socket; rungpuctl enforce");
        assert_eq!(by("bob", "open-gpus"), "none");
    });
}

/// The lock is root's file, but members may write to it. So the kernel lets them link to it.
#[test]
fn a_link_to_the_lock_is_no_record_of_roots() {
    behind_the_fence(Host::with_gpus(2), |sim| {
        let mut anns = Shell::in_job("ann", "--gpus device=1");
        let _bobs = Shell::in_job("bob", "--gpus device=0");
        let own = record_of_the_run_on_gpu_0();
        let name = format!("{:032}.held-0.exclusive.1", 1);
        let edit = format!(".devices = [\"{}\"] | .units[0].minor = 1", sim.uuid(1));
        by(
            "bob",
            &format!(
                "cd /run/rungpu; jq -c '{edit}' {own} >leases/lock
                 ln leases/lock leases/{name}; ln leases/lock ended/{:032}.held-0.exclusive.1@1",
                2
            ),
        );
        sh("rungpuctl enforce");
        assert_eq!(["ann", "bob"].map(|user| by(user, "open-gpus")), ["1", "0"]);
        assert_eq!(anns.ask("open-gpus"), "1");
        assert_eq!(sim.column("leases", "owner"), "ann bob");
        assert_eq!(sh("rungpuctl history --json | jq '.jobs | length'"), "0");
    });
}
