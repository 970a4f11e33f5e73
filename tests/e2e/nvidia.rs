//! What was set up for NVIDIA's toolkit works unchanged.

mod places;

use serde_json::json;

use crate::sim::engines::{self, IMAGE};
use crate::sim::{Cgroups, Host, LIBDIR, Library, Sim, Way, command, run, sh, write};

const CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";

pub fn with_nvidias_names(part: impl FnOnce(&mut Sim)) {
    Host::with_minors(&[3, 2, 1, 0]).cgroups(Cgroups::V1).run(|sim| {
        engines::add_nvidias_names();
        part(sim);
    });
}

#[test]
fn docker_gpus_and_the_nvidia_runtime() {
    with_nvidias_names(|sim| {
        engines::install(sim);
        sh("nvidia-ctk runtime configure --runtime=docker");
        let _daemon = engines::dockerd();
        let docker =
            |flags: &str, rest: &str| format!("docker run --network none {flags} {IMAGE} {rest}");
        let see = "sh -c 'echo $(gpus; probe load libnvcuvid.so.1 2>/dev/null)'";
        for (flags, expected) in [
            ("--gpus all", "0,1,2,3 unloadable"),
            ("--gpus '\"device=0,2\"'", "1,3 unloadable"),
            ("--gpus 'all,capabilities=video' -e RUNGPU_COUNT=1", "3 libnvcuvid 550.54.14"),
            (
                "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1 -e 'NVIDIA_REQUIRE_CUDA=cuda>=99'",
                "2 libnvcuvid 550.54.14",
            ),
        ] {
            assert_eq!(sh(&docker(&format!("--rm {flags}"), see)), expected, "{flags}");
        }
        assert_eq!(
            sh(&docker("--rm --runtime=nvidia --gpus all", "nvidia-smi")).lines().count(),
            5
        );

        sim.config("[allocator]\ndefault-hold = 'exclusive'");
        sh(&docker("-d --name first --gpus 2", ""));
        let second = run(command("sh -c").arg(docker("--rm --gpus 1 -e RUNGPU_WAIT=0", "")));
        assert!(
            second.stderr.contains("GPU 0 requested, 0 free: 0 is held by first"),
            "{second:#?}"
        );
        assert_eq!(sh(&docker("--rm --gpus all -e RUNGPU_COUNT=2", "gpus")), "0,1");
        sh("docker rm -f first");
    });
}

#[test]
fn ctr_gpus() {
    with_nvidias_names(|sim| {
        engines::install(sim);
        engines::configure_containerd();
        sh("nvidia-ctk runtime configure --runtime=containerd --set-as-default");
        let _daemon = engines::containerd();
        let seen = sh(&format!(
            "ctr -n k8s.io run --rm --gpus 0 {IMAGE} one sh -c 'gpus; probe load libcuda.so.1'"
        ));
        assert_eq!(seen, "3\nlibcuda 550.54.14");
    });
}

#[test]
fn the_commands_of_the_install_guide() {
    with_nvidias_names(|sim| {
        sh("export HOME=/run/home
            nvidia-ctk runtime configure --runtime=docker --config=$HOME/.config/docker/daemon.json
            grep -q '\"nvidia\"' $HOME/.config/docker/daemon.json
            nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place
            nvidia-ctk runtime configure --runtime=crio
            grep -q 'runtimes.nvidia]' /etc/crio/crio.conf.d/*
            nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml
            rm /dev/nvidiactl; nvidia-ctk system create-device-nodes --control-devices; test -c \
            /dev/nvidiactl
            nvidia-ctk system create-dev-char-symlinks --create-all; test -c /dev/char/120:255");
        assert!(sh(&format!("cat {CONFIG}")).contains("no-cgroups = true"));
        assert!(sh("nvidia-ctk cdi list").starts_with("nvidia.com/gpu=0\nnvidia.com/gpu=1\n"));
        assert!(
            sh("nvidia-ctk --version")
                .starts_with("NVIDIA Container Toolkit CLI version 1.20.0\ncommit: rungpu")
        );
        assert!(sh("nvidia-container-runtime --version").contains("\n\nrunc version"));
        assert_eq!(
            sim.bundle().gpus("0").run(Way::Shim, "gpus").stderr,
            "",
            "nothing in that file is dropped"
        );

        for (line, flag) in [
            ("nvidia-ctk cdi generate --vendor=1", "--vendor"),
            ("nvidia-ctk cdi generate --dev-root=/opt", "--dev-root"),
            ("nvidia-ctk config --set no.such=1", "no.such"),
            ("nvidia-container-cli --colour info", "--colour"),
            ("nvidia-container-cli configure /run", "--pid"),
            ("nvidia-container-runtime-hook -x prestart", "-x"),
        ] {
            run(&mut command(line)).refusal(&[flag]);
        }
    });
}

#[test]
fn the_low_level_command() {
    with_nvidias_names(|sim| {
        let first =
            format!("0,3,NVIDIA A100-SXM4-80GB,Nvidia,{},00000000:1a:00.0,8.0\n", sim.uuid(0));
        let csv = sh("nvidia-container-cli info --csv");
        assert!(
            csv.starts_with("NVRM version,CUDA version\n550.54.14,12.4\n\nDevice Index,")
                && csv.contains(&first),
            "{csv}"
        );
        assert!(
            sh("nvidia-container-cli -k info").starts_with(
                "NVRM version:   550.54.14\nCUDA version:   12.4\n\nDevice Index:   0\n"
            )
        );
        assert_eq!(
            sh("nvidia-container-cli list -d 0 | xargs"),
            "/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia-modeset /dev/nvidia3"
        );
        assert!(
            sh("nvidia-container-cli list").contains(&format!("\n{LIBDIR}/libcuda.so.550.54.14\n"))
        );

        // The nodes are not beneath a root that has no `dev` of its own.
        sh(&format!("mkdir -p /run/root/lib; cp -a {LIBDIR}/libnvidia-ml* /run/root/lib"));
        assert_eq!(
            sh("nvidia-container-cli --root /run/root list -d 0 --libraries | sed -n '1p; $p'"),
            "/dev/nvidiactl\n/lib/libnvidia-ml.so.550.54.14"
        );

        // Its bundle is not above its root, so all that the command has is its flags.
        let bundle = sim.bundle().twin("elsewhere");
        sh("rm /run/sim/bundles/c0/config.json");
        let container =
            bundle.create(Way::Plain, "gpus; probe load libnvidia-ml.so.1 libcuda.so.1").unwrap();
        let configure = |flags| {
            let line = format!(
                "nvidia-container-cli --load-kmods configure --ldconfig=@/sbin/ldconfig {flags} \
                 --pid={}",
                container.pid()
            );
            run(command(&line).arg(&bundle.rootfs))
        };
        configure("--device=9").refusal(&["--device names GPU 9"]);
        configure("--device=1 --require=cuda>=13").refusal(&["cuda>=13"]);
        configure("--device=1 --util").success();
        run(&mut container.call("start")).success();
        assert_eq!(container.finish().stdout, "2\nlibnvidia-ml 550.54.14\nunloadable");
    });
}

#[test]
fn nvidias_config_is_honoured_and_ours_overrides_it() {
    with_nvidias_names(|sim| {
        let asking = || sim.bundle().gpus("0");
        write(CONFIG, "\u{feff}accept-nvidia-visible-devices-envvar-when-unprivileged = false\r\n");
        assert_eq!(Way::BOTH.map(|way| asking().output(way, "gpus")), ["none", "none"]);
        sim.config("[policy]\naccept-env-when-unprivileged = true");
        assert_eq!(asking().output(Way::Shim, "gpus"), "3");

        write(
            CONFIG,
            "supported-driver-capabilities = 'compute, utility'\ndisable-require = \
             true\nswarm-resource = 'DOCKER_RESOURCE_GPU'",
        );
        asking().capabilities("video").refused(Way::Hook, &["allows only compute,utility"]);
        assert_eq!(
            asking()
                .env("NVIDIA_REQUIRE_CUDA=cuda>=99")
                .env("DOCKER_RESOURCE_GPU=3")
                .output(Way::Shim, "gpus"),
            "0"
        );

        write(
            CONFIG,
            "[nvidia-container-runtime]\nmode = 'legacy'\n[nvidia-container-cli]\nuser = \
             'root:video'",
        );
        let legacy = asking()
            .runtime("nvidia-container-runtime")
            .run(Way::Plain, "probe load libnvcuvid.so.1");
        assert!(
            legacy.stdout == "unloadable"
                && legacy
                    .stderr
                    .contains("sets nvidia-container-cli.user, which rungpu does not honour"),
            "{legacy:#?}"
        );

        write(CONFIG, "accept-nvidia-visible-devices-as-volume-mounts = 'no'");
        asking().refused(Way::Shim, &[CONFIG, "expected a boolean"]);
        assert_eq!(sim.bundle().output(Way::Shim, "gpus"), "none");
    });
}

#[test]
fn a_cdi_spec_that_nvidias_tool_left_on_disk() {
    with_nvidias_names(|sim| {
        engines::install(sim);
        engines::configure_podman();
        let options = ["ro", "nosuid", "nodev", "rbind", "rprivate"];
        let mount = |path| json!({"hostPath": path, "containerPath": path, "options": options});
        let hook = |line: String| {
            let args: Vec<&str> = line.split(' ').collect();
            json!({
                "hookName": "createContainer", "path": format!("/usr/local/bin/{}", args[0]),
                "args": args, "env": ["NVIDIA_CTK_DEBUG=false"],
            })
        };
        let hooks = [
            format!(
                "nvidia-cdi-hook create-symlinks --link libcuda.so.1::{LIBDIR}/libcuda.so --link \
                 ../libcuda.so.1::{LIBDIR}/gbm/x.so"
            ),
            "nvidia-cdi-hook enable-cuda-compat --host-driver-version=550.54.14".into(),
            format!("nvidia-ctk hook update-ldcache --folder {LIBDIR}"),
            "nvidia-cdi-hook disable-device-node-modification".into(),
            "nvidia-cdi-hook --debug update-application-profile --container-spec -".into(),
            "nvidia-cdi-hook chmod --mode 755 --path /dev/dri".into(),
            "nvidia-cdi-hook from-a-later-release --flag".into(),
            "nvidia-cdi-hook --quiet noop".into(),
        ];
        let libraries =
            ["libcuda", "libnvidia-ml"].map(|stem| mount(format!("{LIBDIR}/{stem}.so.550.54.14")));
        let spec = json!({
            "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu",
            "devices": [
                {"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia3"}]}},
            ],
            "containerEdits": {
                "env": ["NVIDIA_VISIBLE_DEVICES=void"], "hooks": hooks.map(hook),
                "mounts": libraries,
            },
        });
        write("/etc/cdi/nvidia.yaml", spec.to_string());

        let script = format!(
            "gpus; probe load libcuda.so.1 {LIBDIR}/gbm/x.so; grep Modify \
             /proc/driver/nvidia/params; grep -o 0x. /etc/nvidia/*/*"
        );
        let podman = |image: &str| {
            sh(&format!(
                "podman --runtime runc run --rm --device nvidia.com/gpu=0 {image} sh -c \
                 '{script}' | xargs"
            ))
        };
        assert_eq!(podman(IMAGE), "3 libcuda 550.54.14 libcuda 550.54.14 ModifyDeviceFiles: 0 0x8");
        let newer = sim.bundle();
        Library::new("libcuda.so.1", "compat")
            .install(newer.path("/usr/local/cuda/compat/libcuda.so.570.86.10"));
        assert!(podman(&format!("--rootfs {}", newer.rootfs.display())).starts_with("3 compat "));

        // As in a Jetson's spec.
        let flags = r#""--host-cuda-version=12.6","--cuda-compat-container-root=/usr/local/cuda/compat_orin""#;
        let jetsons = spec.to_string().replace(r#""--host-driver-version=550.54.14""#, flags);
        write("/etc/cdi/nvidia.yaml", jetsons);
        assert!(
            podman(&format!("--rootfs {}", sim.bundle().rootfs.display()))
                .starts_with("3 libcuda ")
        );
    });
}

#[test]
fn a_wrong_value_in_nvidias_file_is_named_with_its_key_and_line() {
    Host::with_gpus(1).run(|sim| {
        let text =
            "# ours\ndisable-require = false\n\n[nvidia-container-cli]\nload-kmods = \"true\"\n";
        write("/etc/nvidia-container-runtime/config.toml", text);
        sim.bundle()
            .gpus("0")
            .refused(Way::Shim, &["config.toml: line 5: load-kmods", "expected a boolean"]);
    });
}
