//! `rungpuctl setup`, with Debian's Docker and Podman. `boot::setup` has it restart a real Docker.

use crate::sim::engines::{self, Daemon, IMAGE};
use crate::sim::{
    Cgroups, Host, Outcome, Sim, Way, assert_has, command, link, run, sh, spawn, write,
};

const DOCKER: &str = "docker run --rm --network none";

fn with_engines(host: Host, part: impl FnOnce(&mut Sim, Daemon)) {
    host.cgroups(Cgroups::V1).run(|sim| {
        engines::install(sim);
        if sim.host.amd.is_empty() {
            sim.install_cuda("");
        }
        engines::configure_podman();
        write("/etc/docker/daemon.json", "{\"log-level\": \"warn\"}\n");
        part(sim, engines::dockerd());
    });
}

fn setup(answers: &str, flags: &str) -> Outcome {
    run(command("sh -c").arg(format!("printf '{answers}' | rungpuctl setup {flags}")))
}

/// All that it could change.
fn state() -> String {
    sh("find /etc /var/run/cdi -type f -exec md5sum {} + 2>/dev/null | sort
        docker ps --all --quiet; docker info --format '{{json .Runtimes}}'")
}

#[test]
fn it_shows_and_asks_and_names_the_package_that_is_missing() {
    with_engines(Host::with_gpus(1), |_, _docker| {
        let before = state();
        let plan = setup("", "--dry-run").success();
        assert_has(&plan, &["Found 1 GPU", "Docker and Podman", "runtime nvidia to /etc/docker"]);
        for answer in ["", "n\\n", "\\n"] {
            let refused = setup(answer, "");
            assert!(!refused.ok && refused.stderr.contains("nothing was changed"), "{refused:#?}");
        }
        run(&mut command(&format!("{} rungpuctl setup", crate::sim::as_user(1000, None))))
            .refusal(&["use sudo"]);
        assert_eq!(state(), before);

        let said = setup(" Y\\r\\n", "").success();
        assert_has(&said, &["0 failed", "left to do", "rungpu-nvidia-compat is missing"]);
        for command in [
            format!("{DOCKER} --runtime nvidia"),
            format!("{DOCKER} --runtime rungpu"),
            "podman run --rm --device nvidia.com/gpu=0".into(),
        ] {
            assert_eq!(sh(&format!("{command} {IMAGE} gpus")), "0", "{command}");
        }
        assert_eq!(sh(&format!("{DOCKER} {IMAGE} gpus")), "none");
        let after = state();
        assert_has(&setup("", "").success(), &["There is nothing to change."]);
        assert_eq!(state(), after);
    });
}

#[test]
fn docker_is_restarted_only_if_it_must_be_and_stops_nothing_unasked() {
    with_engines(Host::with_gpus(1), |_, docker| {
        write("/usr/local/sbin/systemctl", "#!/bin/sh\necho \"$@\" >>/run/systemctl");
        sh("chmod 755 /usr/local/sbin/systemctl; touch /run/systemctl");
        let calls = || sh("cat /run/systemctl; : >/run/systemctl");
        engines::add_nvidias_names();
        assert_has(&setup("", "--dry-run").success(), &["Restart Docker if"]);
        assert_eq!(sh("docker events --since 1h --until 0s --filter type=container"), "");
        assert_has(&sh("rungpuctl doctor"), &["until Docker is restarted", "no runtime nvidia"]);

        sh(&format!("docker run -d --name db --network none {IMAGE}"));
        for (answers, flags) in [("y\\ny\\n", "--yes"), ("y\\nn\\n", ""), ("y\\n", "")] {
            let said = setup(answers, flags).success();
            assert_has(&said, &["stops these containers: db.", "until Docker is restarted"]);
            assert_eq!(calls(), "");
        }
        setup("y\\ny\\n", "").success();
        assert_eq!(calls(), "restart docker");
        sh("docker rm --force db");
        setup("", "--yes").success();
        assert_eq!(calls(), "restart docker");

        // As in an upgrade of the package, the links are newer than the daemon.
        drop(docker);
        let _docker = engines::dockerd();
        sh("touch -h /usr/local/bin/nvidia-*");
        assert_has(&setup("", "").success(), &["nothing to change", "This host is set up."]);
        assert_eq!([calls(), sh("docker ps --all --quiet")], ["", ""]);
        assert_eq!(sh(&format!("{DOCKER} --gpus 1 {IMAGE} gpus")), "0");
    });
}

#[test]
fn a_second_run_finishes_what_failed_and_a_failed_self_test_undoes_nothing() {
    with_engines(Host::with_gpus(1), |sim, _docker| {
        sh("mount --bind -o ro /etc/containers /etc/containers");
        let failed = setup("", "--yes");
        assert_has(&failed.stderr, &["step 4 has failed", "Read-only", "does what is left"]);
        assert_eq!(
            sh(&format!("umount /etc/containers; {DOCKER} --runtime rungpu {IMAGE} gpus")),
            "0"
        );

        sim.install_cuda("-DIDLE");
        let failed = setup("", "--yes");
        assert!(!failed.ok && !failed.stdout.contains("daemon.json"), "{failed:#?}");
        assert_has(&failed.stdout, &["1. Add the runtime rungpu to /etc/containers", "3 failed"]);
        assert_has(&setup("", "--dry-run").success(), &["There is nothing to change."]);

        sh("rungpuctl register docker --name other");
        assert_has(&sh("rungpuctl doctor"), &["does not have the runtimes", "reload docker"]);
        assert_has(&setup("", "--dry-run").success(), &["1. Reload Docker"]);
    });
}

#[test]
fn for_a_lab_it_first_says_what_becomes_of_each_job() {
    with_engines(Host::with_gpus(4), |sim, _docker| {
        let old = "# Ours.\nnvml-timeout = '90s'\n[allocator]\npool = '0-2'\n";
        sim.config(old);
        let _anns = sim.bundle().twin("train").count(1).env("RUNGPU_OWNER=ann").sleeper(Way::Shim);
        let _unknown = sim.bundle().twin("web").gpus("3").sleeper(Way::Shim);
        let outcome = setup("y\\n", "--lab");
        assert_eq!(outcome.stderr, "");
        let said = outcome.success();
        let (before_asking, _) = said.split_once("Go on?").unwrap();
        assert_has(
            before_asking,
            &[
                "train of ann goes on, but its quota ends it 72h from now, or once it has been idle for 2h",
                "web of unknown goes on, and no quota will end it. After its next restart it shares no GPU",
                "even one that is stopped or is not listed here",
                "`--gpus all` gives it 1 GPU.",
                "NVIDIA_VISIBLE_DEVICES=all without `--gpus` gives it no GPU.",
            ],
        );
        assert_eq!(sh("cat /etc/rungpu/config.toml.before-lab"), old.trim_end());
        assert_has(&sh("cat /etc/rungpu/config.toml"), &["pool = '0-2'", "'90s'", "max-idle"]);
        for engine in [DOCKER, "podman run --rm"] {
            assert_eq!(
                sh(&format!("{engine} -e RUNGPU_COUNT=1 -e RUNGPU_OWNER=bob {IMAGE} gpus")),
                "1"
            );
        }
        assert_has(&setup("", "--lab --dry-run").success(), &["nothing to change"]);
        sim.config("# Without the quotas.");
        assert_has(&setup("", "--lab --dry-run").success(), &["config.toml.before-lab.2"]);

        for key in ["scheduler = 'slurm'", "allow-holds = ['shared']"] {
            sim.config(&format!("[allocator]\n{key}"));
            assert_has(&setup("", "--lab --yes").stderr, &["leave --lab out"]);
        }
    });
}

#[test]
fn a_host_with_quotas_of_its_own_keeps_those_and_gets_the_rest_of_a_labs_config() {
    with_engines(Host::with_gpus(4), |sim, _docker| {
        sim.config("[[quota]]\nowners = ['*']\nmax-gpus = 3\nmax-time = '1h'");
        let _anns = sim.bundle().twin("train").count(1).env("RUNGPU_OWNER=ann").sleeper(Way::Shim);
        let said = setup("", "--lab --yes").success();
        assert_has(&said, &["train of ann goes on, under the quota that it has now."]);
        assert_has(&said, &["find-owner, require-owner", "Your settings stay"]);

        // The image says NVIDIA_VISIBLE_DEVICES=all, and rungpu has become the default runtime.
        assert_eq!(sh(&format!("{DOCKER} {IMAGE} gpus")), "none");
        let three = format!("{DOCKER} -e RUNGPU_COUNT=3 -e RUNGPU_OWNER=bob {IMAGE} gpus");
        assert_eq!(sh(&three), "1,2,3");
        assert_has(&sh("cat /etc/rungpu/config.toml"), &["'1h'", "\n#fence = true\n"]);
        assert_has(&setup("", "--lab --dry-run").success(), &["nothing to change"]);
    });
}

#[test]
fn on_amd_it_becomes_the_default_and_doctor_knows_what_each_docker_needs() {
    with_engines(Host::with_amd(1), |sim, docker| {
        assert_has(&setup("", "--yes").success(), &["as the default", "only from 28.3"]);
        // The image says NVIDIA_VISIBLE_DEVICES=all, as Ollama's and Jellyfin's do.
        let ollama = format!(
            "docker run -d --name ollama --network none --device /dev/kfd --device /dev/dri {IMAGE}"
        );
        sh(&ollama);
        assert_eq!([sim.column("leases", "name"), sh("docker logs ollama 2>&1")], ["ollama", ""]);
        assert_eq!(
            sh(&format!("{DOCKER} --runtime amd -e AMD_VISIBLE_DEVICES=0 {IMAGE} gpus")),
            "128"
        );
        assert_has(&setup("", "").success(), &["no GPU is free, so a container shares GPU 0"]);
        sh("docker rm --force ollama");
        drop(docker);

        let finding_with = |version: &str| {
            write(
                "/usr/local/sbin/dockerd",
                format!("#!/bin/sh\necho Docker version {version}, build 1"),
            );
            sh("chmod 755 /usr/local/sbin/dockerd; rungpuctl doctor | grep '^[a-z]* *docker'")
        };
        assert!(finding_with("29.3.0").starts_with("ok"));
        assert_has(&finding_with("28.5.2+dfsg3"), &["rungpu-amd-compat is missing"]);
        sh("rm /etc/cdi/*");
        assert_has(&finding_with("29.3.0"), &["no CDI spec"]);
        link("/usr/local/bin/amd-container-runtime", "rungpu");
        assert!(
            finding_with("28.5.2").starts_with("ok") && finding_with("29.3.0").starts_with("ok")
        );
        sh("rungpuctl unregister docker; rungpuctl register docker");
        assert_has(&finding_with("28.5.2"), &["not the default runtime"]);
        engines::add_nvidias_names();
        assert_has(&finding_with("29.3.0"), &["asks for NVIDIA's GPUs"]);
    });
}

#[test]
fn it_leaves_a_kubernetes_nodes_engine_and_the_makers_toolkit_alone() {
    with_engines(Host::with_gpus(1), |_, _docker| {
        let theirs = r#"{"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}}"#;
        write("/etc/docker/daemon.json", theirs);
        sh("cd /usr/local/bin; cp /bin/sleep kubelet
            for name in runtime runtime-hook; do cp /bin/true nvidia-container-$name; done");
        let mut kubelet = spawn(&mut command("kubelet 600"));
        sh(&format!("docker run -d --name pod -l io.kubernetes.pod.name=a --network none {IMAGE}"));
        assert_has(&setup("", "--yes").success(), &["Kubernetes node", "Found Podman."]);
        assert_eq!(
            sh("cat /etc/docker/daemon.json; test ! -e /etc/containerd/config.toml"),
            theirs
        );

        sh("docker rm --force pod");
        assert_has(&setup("", "--yes").success(), &["goes to NVIDIA's own toolkit"]);
        assert_eq!(
            sh("jq -r .runtimes.nvidia.path /etc/docker/daemon.json"),
            "nvidia-container-runtime"
        );

        sh(&format!("docker run -d -l io.kubernetes.pod.name=a --network none {IMAGE}"));
        sh("rm $(command -v podman)");
        let said = setup("", "--yes").success();
        assert!(said.contains("Kubernetes node") && !said.contains("is installed"), "{said}");
        kubelet.kill().unwrap();
        kubelet.wait().unwrap();
    });
}

#[test]
fn a_default_runtime_that_is_a_sandbox_stays_and_a_config_that_docker_refuses_is_taken_back() {
    with_engines(Host::with_amd(1), |_, docker| {
        let gvisor =
            r#"{"default-runtime": "runsc", "runtimes": {"runsc": {"path": "/bin/true"}}}"#;
        write("/etc/docker/daemon.json", gvisor);
        assert_has(&setup("", "--yes").success(), &["Docker's default runtime stays runsc"]);
        assert_eq!(sh("docker info --format '{{.DefaultRuntime}}'"), "runsc");
        drop(docker);

        write("/etc/docker/daemon.json", "{}");
        let flags =
            "--iptables=false --ip-forward=false --bridge=none --pidfile /run/elsewhere.pid";
        let _docker =
            Daemon::start(&format!("dockerd {flags} --default-runtime=runc"), "docker info");
        assert_has(&setup("", "--yes").stderr, &["has not taken its new config", "back as it was"]);
        assert_eq!(sh("cat /etc/docker/daemon.json"), "{}");
    });
}
