//! `rungpuctl doctor` on hosts that are broken in each way.

use serde_json::Value;

use crate::sim::{Health, Host, Sim, Way, command, engines, run, sh, write};

/// The findings that are not `ok`, apart from engines that merely lack us, and the exit status.
fn findings() -> (Vec<Value>, Option<i32>) {
    let outcome = run(&mut command("rungpuctl doctor --json"));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let all = report["findings"].as_array().unwrap().iter().cloned();
    (
        all.filter(|f| {
            let message = f["message"].as_str().unwrap();
            f["level"] != "ok"
                && !message.starts_with("rungpu is not in")
                && !message.contains("--gpus")
                && !message.contains("--runtime nvidia")
        })
        .collect(),
        outcome.code,
    )
}

/// Asserts one finding, and returns its fix.
#[track_caller]
pub fn finds(check: &str, level: &str, part: &str) -> String {
    let (found, code) = findings();
    let [finding] = found.as_slice() else { panic!("{found:#?}") };
    assert!(
        finding["check"] == check
            && finding["level"] == level
            && finding["message"].as_str().unwrap().contains(part),
        "{finding:#}"
    );
    assert_eq!(code, Some((level == "error").into()));
    finding["fix"].as_str().unwrap().to_owned()
}

#[track_caller]
pub fn is_mended_by(fix: &str) {
    sh(fix);
    assert_eq!(findings(), (Vec::new(), Some(0)), "after {fix}");
}

fn on_a_sound_host(part: impl FnOnce(&mut Sim)) {
    Host::with_gpus(2).run(|sim| {
        is_mended_by("true");
        part(sim);
    });
}

#[test]
fn the_driver_and_its_gpus() {
    on_a_sound_host(|sim| {
        sh("mv /proc/driver/nvidia /proc/driver/unloaded");
        write("/run/sim/modules/nvidia", "mv /proc/driver/unloaded /proc/driver/nvidia");
        is_mended_by(&finds("module", "error", "not loaded"));

        sh("rm /dev/nvidia1");
        is_mended_by(&finds("nodes", "warning", "/dev/nvidia1"));

        sim.change(|host| host.gpus[1].health = Health::OffTheBus);
        assert_eq!(
            finds("gpus", "error", "GPU 1 is lost"),
            "nvidia-smi --gpu-reset -i 0000:1e:00.0"
        );

        sim.replace_driver_files("570.86.10");
        assert_eq!(
            finds("libraries", "error", "550.54.14, but libnvidia-ml is 570.86.10"),
            "reboot"
        );
        assert!(
            run(&mut command("rungpuctl doctor"))
                .stdout
                .contains("\n                     fix: reboot\n")
        );
    });
}

#[test]
fn the_config_the_runtime_and_cgroups() {
    on_a_sound_host(|sim| {
        sim.config("runtime = []");
        assert_eq!(finds("config", "error", "`runtimes`"), "sudoedit /etc/rungpu/config.toml");
        sim.config("runtimes = ['absent']");
        finds("runtime", "error", "absent");
        sim.config("");
        write("/etc/nvidia-container-runtime/config.toml", "nvidia-container-cli.user = 'a'");
        finds("config", "warning", "nvidia-container-cli.user");
        sh("rm /etc/nvidia-container-runtime/config.toml; umount /sys/fs/cgroup");
        is_mended_by(&finds("cgroups", "error", "no cgroup"));
    });
}

#[test]
fn engines_and_cdi_specs() {
    on_a_sound_host(|sim| {
        engines::install(sim);
        assert!(
            run(&mut command("rungpuctl doctor")).stdout.contains("fix: sudo rungpuctl setup\n")
        );
        sh("rungpuctl register docker; sed -i s,/usr/local/bin,/opt/old, /etc/docker/daemon.json");
        is_mended_by(&finds("docker", "error", "/opt/old/rungpu, which is gone"));

        sh("rungpuctl cdi --static --output /etc/cdi/rungpu.json");
        sim.replace_driver_files("570.86.10");
        sim.change(|host| host.version = Some("570.86.10"));
        is_mended_by(&finds("cdi", "error", "550.54.14 is gone"));
        sim.change(|host| (host.gpus[0].minor, host.gpus[1].minor) = (1, 0));
        finds("cdi", "error", "has moved");
        is_mended_by("rungpuctl warm");
    });
}

#[test]
fn the_ledger() {
    on_a_sound_host(|sim| {
        let holder = sim.bundle().count(1).sleeper(Way::Shim);
        sh("truncate -s 9 /run/rungpu/leases/*held*");
        drop(holder);
        is_mended_by(&finds("ledger", "error", "damaged"));
    });
}

#[test]
fn it_says_that_dockers_gpus_flag_needs_nvidias_names() {
    on_a_sound_host(|sim| {
        engines::install(sim);
        assert!(sh("rungpuctl doctor").contains("`docker run --gpus` will fail"));
        sh("ln -s rungpu-hook /usr/local/bin/nvidia-container-runtime-hook");
        assert!(!sh("rungpuctl doctor").contains("--gpus"));
    });
}
