//! `rungpuctl selftest` passes on a sound host, and fails at the right step on a broken one.

use serde_json::Value;

use crate::sim::{Cgroups, Health, Host, Layout, Way, as_user, command, people, run, sh, write};

/// The steps of one run.
pub struct Steps(Vec<Value>);

impl Steps {
    pub fn run(wrapper: &str) -> Self {
        let outcome = run(&mut command(&format!("{wrapper} rungpuctl selftest --json")));
        let json: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let steps = Self(json["steps"].as_array().unwrap().clone());
        let has_proved = steps.that("ok").contains(" start");
        let passed = steps.that("failed").is_empty() && has_proved;
        assert_eq!((outcome.code, &json["ok"]), (Some(i32::from(!passed)), &passed.into()));
        steps
    }

    /// The names of the steps in this state, with commas between them.
    pub fn that(&self, state: &str) -> String {
        let steps = self.0.iter().filter(|step| step["state"] == state);
        Vec::from_iter(steps.map(|step| step["name"].as_str().unwrap())).join(", ")
    }

    #[track_caller]
    pub fn expect(&self, failed: &str, skipped: &str) -> &Self {
        assert_eq!([self.that("failed"), self.that("skipped")], [failed, skipped], "{:#?}", self.0);
        self
    }

    pub fn message(&self, name: &str) -> &str {
        self.0.iter().find(|step| step["name"] == name).unwrap()["message"].as_str().unwrap()
    }

    #[track_caller]
    pub fn says(&self, name: &str, part: &str) -> &Self {
        let message = self.message(name);
        assert!(message.contains(part), "{name}: {message}");
        self
    }
}

const IN_CONTAINERS: &str = "shim start, shim driver, shim nvidia-smi, shim isolation, shim kernel, \
    hook start, hook driver, hook nvidia-smi, hook isolation, hook kernel, two counts";
const KERNELS: &str = "host kernel, shim kernel, hook kernel";

#[test]
fn a_sound_host_passes_every_step_and_is_left_as_it_was() {
    for cgroups in [Cgroups::V1, Cgroups::V2] {
        Host::with_minors(&[2, 0, 1]).cgroups(cgroups).run(|sim| {
            sim.install_cuda("");
            let _holder = sim.bundle().gpus("0").sleeper(Way::Shim);
            let temporary = sh("ls /tmp");
            let steps = Steps::run("");
            steps.expect("", "").says("shim isolation", "/dev/nvidia0 and no other");
            steps.says("two counts", "GPUs 1 and 2").says("host kernel", "256 numbers");
            assert_eq!((sim.states(), sh("ls /tmp")), ("held free free".into(), temporary));
            assert_eq!(sh("runc list -q"), "c0");

            sim.config("[policy]\naccept-env-when-unprivileged = false");
            assert!(sh("rungpuctl selftest").ends_with("15 ok, 0 failed, 0 skipped"));
        });
    }
}

#[test]
fn the_admin_who_runs_it_through_sudo_is_not_charged() {
    Host::with_gpus(2).run(|sim| {
        people::add();
        sim.install_cuda("");
        sim.config("[[quota]]\nowners = ['ann']\nmax-gpus = 0");
        write("/run/log-in", "echo 3001 >/proc/self/loginuid && exec \"$@\"");
        Steps::run("sh /run/log-in env SUDO_USER=ann SUDO_UID=3001").expect("", "");
        let owners = sh("rungpuctl history --json | jq -r '.jobs[].owner' | sort -u");
        assert_eq!(owners, "selftest");
    });
}

#[test]
fn a_libcuda_that_cannot_compute_fails_it() {
    Host::with_gpus(2).run(|sim| {
        Steps::run("")
            .expect("host kernel, shim driver, hook driver", "shim kernel, hook kernel")
            .says("shim driver", "cuInit: libcuda.so.1 has no such function")
            .says("shim kernel", "\"shim driver\" failed");
        sim.install_cuda("-DIDLE");
        Steps::run("").expect(KERNELS, "").says("hook kernel", "is 1000, but it should be 1000000");
        sim.install_cuda("-DCRASH");
        Steps::run("").expect(KERNELS, "").says("shim kernel", "killed by signal 11");
        sim.install_cuda("");
        sh("rm /dev/nvidia-uvm");
        Steps::run("").says("host kernel", "cuInit: CUDA_ERROR_NO_DEVICE (100)");
    });
}

#[test]
fn a_driver_that_hangs_is_waited_for_once() {
    Host::with_gpus(2).run(|sim| {
        let in_containers = "shim driver, shim nvidia-smi, shim kernel, \
            hook driver, hook nvidia-smi, hook kernel";
        sim.config("nvml-timeout = '3s'");
        sim.install_cuda("-DHANG");
        Steps::run("")
            .expect("host kernel", in_containers)
            .says("host kernel", "cuInit did not finish within 3s");
        write("/usr/bin/nvidia-smi", "#!/bin/sh\nexec sleep 600");
        sh("chmod 755 /usr/bin/nvidia-smi");
        Steps::run("").expect("host nvidia-smi", &format!("host kernel, {in_containers}"));
    });
}

#[test]
fn a_runtime_that_does_not_keep_gpus_apart_fails_it() {
    Host::with_gpus(1).run(|sim| {
        sim.install_cuda("");
        Steps::run("").expect("", "two counts").says("two counts", "it needs two GPUs");
        let allow_all = r#"sed -i 's/"allow":false/"allow":true/' "$3/config.json""#;
        write("/usr/local/bin/lax", format!("#!/bin/sh\n{allow_all}\nexec runc \"$@\""));
        sh("chmod 755 /usr/local/bin/lax");
        sim.config("runtimes = ['lax']");
        Steps::run("").says("shim isolation", "may open /dev/nvidia1, which it was not given");
    });
}

#[test]
fn nvidia_smi_must_agree_and_no_gpu_may_be_lost() {
    Host::with_gpus(3).run(|sim| {
        sim.install_cuda("");
        sim.change(|host| host.gpus[1].health = Health::NotStarted);
        Steps::run("").expect("host nvidia-smi", "").says("host nvidia-smi", "GPU 1 is lost");
        sim.change(|host| host.gpus[1].health = Health::Sound);
        sh("sed -i 's/UUID: .*GPU-/&0/' /proc/driver/nvidia/gpus/*/information");
        Steps::run("").expect("host nvidia-smi, shim nvidia-smi, hook nvidia-smi", "");
    });
}

#[test]
fn without_containers_it_still_checks_discovery_and_runs_the_kernel() {
    Host::with_gpus(1).layout(Layout::Elsewhere("/usr/local/nvidia/lib64")).run(|sim| {
        sim.install_cuda("");
        sh("ldconfig");
        let skipped = format!("containers, {IN_CONTAINERS}");
        Steps::run(&as_user(1000, None))
            .expect("", &skipped)
            .says("host kernel", "without a lease");
        sim.config("runtimes = ['false']");
        Steps::run("").expect("", &skipped).says("shim start", "cannot run containers");
    });
}

#[test]
fn it_shares_a_gpu_that_is_only_shared_and_proves_nothing_where_all_are_held() {
    Host::with_gpus(1).run(|sim| {
        sim.install_cuda("");
        let sharer = sim.bundle().gpus("all").sleeper(Way::Shim);
        Steps::run("").expect("", "two counts").says("hook start", "shares GPU 0");
        drop(sharer);

        let _holder = sim.bundle().count(1).sleeper(Way::Shim);
        Steps::run("")
            .expect("", &format!("host kernel, {IN_CONTAINERS}"))
            .says("hook start", "c1");
        let outcome = run(&mut command("rungpuctl selftest"));
        assert!(!outcome.ok && outcome.stdout.contains("Nothing was proved"), "{outcome:#?}");
    });
}

#[test]
fn without_a_driver_the_first_step_fails() {
    Host::without_driver().run(|_| {
        let steps = Steps::run("");
        steps.says("discovery", "the NVIDIA driver is not loaded");
        assert_eq!([steps.that("failed"), steps.that("ok")], ["discovery", "containers"]);
    });
}
