//! Each failure is one line that names its cause, and loses nothing.

use std::fs;

use serde_json::{Value, json};

use crate::sim::{Host, Way, command, run, sh, without_calls, write};

#[test]
fn a_bad_request_stops_the_start_and_leaves_the_bundle_whole() {
    Host::with_gpus(8).run(|sim| {
        for (variable, message) in [
            (
                "NVIDIA_VISIBLE_DEVICES=0,9",
                "NVIDIA_VISIBLE_DEVICES names GPU 9, but this host has GPUs 0-7",
            ),
            ("NVIDIA_VISIBLE_DEVICES=GPU-ffff", "names GPU-ffff, but this host has GPUs 0-7"),
            ("NVIDIA_VISIBLE_DEVICES=0 1", "put commas between GPUs"),
            ("NVIDIA_VISIBLE_DEVICES=x\n\u{1b}[2Jy", "which is not a GPU"),
            (
                "NVIDIA_DRIVER_CAPABILITIES=compute,cuda",
                "NVIDIA_DRIVER_CAPABILITIES names the unknown capability",
            ),
        ] {
            for way in Way::ALL {
                let bundle = sim.bundle().gpus("0").env(variable);
                bundle.refused(way, &[message]);
                let before = fs::read(bundle.spec_path()).unwrap();
                bundle.refused(way, &[message]);
                assert_eq!(fs::read(bundle.spec_path()).unwrap(), before);
                assert!(!bundle.spec().to_string().contains("--grant"));
                assert_eq!(sh("runc list -q"), "");
            }
        }
    });
}

#[test]
fn an_ambiguous_uuid_is_refused() {
    let host = Host::with_gpus(2).gpu(1, |gpu| gpu.uuid.replace_range(..8, "GPU-5d3c"));
    host.run(|sim| sim.bundle().gpus("GPU-5d3c").refused(Way::Shim, &["more than one UUID"]));
}

#[test]
fn a_missing_driver_is_named() {
    Host::without_driver().run(|sim| {
        let parts = ["the NVIDIA driver is not loaded", "Module nvidia not found"];
        for way in Way::ALL {
            sim.bundle().gpus("all").refused(way, &parts);
        }
        run(&mut command("rungpuctl list")).refusal(&parts);
    });
}

#[test]
fn a_bundle_or_state_that_is_not_json_is_named() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        let hook = |state: &str| {
            run(command("sh -c").args(["printf %s \"$0\" | rungpu-hook prestart", state]))
        };
        for state in ["", "not json", "{\"pid\": 1}", "[]"] {
            hook(state).refusal(&["stdin is not a container's state in JSON"]);
        }
        let state = json!({"pid": 0, "bundle": bundle.dir}).to_string();
        hook(&state).refusal(&["the container is not running"]);

        let cut = "{\n\"process\": {\"env\": [";
        write(bundle.spec_path(), cut);
        let parts = ["c0/config.json is not valid JSON", "line 2"];
        run(&mut bundle.call(Way::Shim, "run")).refusal(&parts);
        hook(&state).refusal(&parts);
        assert_eq!(fs::read_to_string(bundle.spec_path()).unwrap(), cut);
    });
}

#[test]
fn an_error_goes_to_the_runtimes_log_in_its_format() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0,1,2");
        let message = "rungpu: NVIDIA_VISIBLE_DEVICES names GPU 1, but this host has only GPU 0 \
                       (see `rungpuctl list`)";
        run(&mut bundle.call(Way::Shim, "--log /run/log.json --log-format json create"))
            .refusal(&[message]);
        let entry: Value = serde_json::from_str(&sh("cat /run/log.json")).unwrap();
        assert_eq!((&entry["level"], &entry["msg"]), (&"error".into(), &message.into()));
        run(&mut bundle.call(Way::Shim, "--log /run/log.txt create")).refusal(&[message]);
        assert!(sh("cat /run/log.txt").ends_with(&format!("level=error msg={message:?}")));
    });
}

#[test]
fn an_extra_that_cannot_be_placed_is_a_warning_in_the_log() {
    Host::with_gpus(1).run(|sim| {
        for bundle in [sim.bundle(), sim.bundle().user_namespace(0, 100_000, 65536)] {
            // So that the hook is the one to create the log.
            let remove = json!({"path": "/bin/rm", "args": ["rm", "/run/log"]});
            let bundle = bundle.gpus("0").push(&["hooks", "prestart"], remove);
            bundle.build_step("mkdir /usr/bin/nvidia-smi");
            bundle.run_command(Way::Shim, "probe open /dev/nvidia0");
            let outcome = run(&mut bundle.call(Way::Shim, "--log /run/log run"));
            assert_eq!(outcome.success(), "allowed");
            let warning = "level=warning msg=\"rungpu: a part of the driver is left out: cannot provide /usr/bin/nvidia-smi: ";
            assert!(sh("cat /run/log").contains(warning));
            assert_eq!(sh("stat -c %a /run/log"), sh("touch /run/new; stat -c %a /run/new"));
        }
    });
}

#[test]
fn a_hook_that_may_not_join_the_container_says_so() {
    Host::with_gpus(1).run(|sim| {
        let container = sim.bundle().gpus("0").create(Way::ByHand, "true").unwrap();
        write("/run/state", container.state().to_string());
        let denied = without_calls(&[libc::SYS_setns]);
        run(command("sh -c").arg(format!("{denied} rungpu-hook prestart </run/state")))
            .refusal(&["cannot join the container's mount namespace"]);
    });
}

#[test]
fn the_hooks_error_goes_to_the_system_log() {
    Host::with_gpus(1).run(|sim| {
        let socket = std::os::unix::net::UnixDatagram::bind("/dev/log").unwrap();
        socket.set_nonblocking(true).unwrap();
        sim.bundle().gpus("4").refused(Way::Hook, &["GPU 4"]);
        let mut message = [0; 512];
        let length = socket.recv(&mut message).unwrap();
        assert!(message[..length].starts_with(b"<27>rungpu: NVIDIA_VISIBLE_DEVICES names GPU 4"));
    });
}

#[test]
fn a_broken_config_stops_only_what_wants_a_gpu() {
    Host::with_gpus(1).run(|sim| {
        let running = sim.bundle().gpus("0").sleeper(Way::Shim);
        sim.config("\ndriver_root = '/'\n");
        for way in Way::BOTH {
            sim.bundle()
                .gpus("0")
                .refused(way, &["/etc/rungpu/config.toml: line 2", "`driver-root`"]);
            let outcome = sim.bundle().run(way, "echo started");
            assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("started", ""));
        }
        run(running.call("kill").arg("KILL")).success();
        run(&mut running.call("delete --force")).success();
    });
}

#[test]
fn a_full_disk_leaves_the_bundle_whole() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        let spec = bundle.spec().to_string().replace("\"rootfs\"", &format!("{:?}", bundle.rootfs));
        sh("mkdir /run/full; mount -t tmpfs -o size=4k full /run/full");
        write("/run/full/config.json", &spec);
        run(&mut command("rungpu run -b /run/full c"))
            .refusal(&["cannot update /run/full/config.json", "No space"]);
        assert_eq!(
            sh("ls -A /run/full; cat /run/full/config.json"),
            format!("config.json\n{spec}")
        );
    });
}

#[test]
fn a_container_without_a_mount_namespace_is_told_so_before_anything_changes() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0").edit(|spec| {
            let linux = spec["linux"].as_object_mut().unwrap();
            linux["namespaces"].as_array_mut().unwrap().retain(|ns| ns["type"] != "mount");
            // runc refuses these without the namespace.
            linux.retain(|key, _| key != "maskedPaths" && key != "readonlyPaths");
        });
        for way in Way::BOTH {
            bundle.refused(way, &["no mount namespace of its own", "linux.namespaces"]);
            assert!(!bundle.spec().to_string().contains("--grant"));
        }
    });
}

#[test]
fn what_is_meant_for_rungpuctl_is_sent_there() {
    Host::with_gpus(1).run(|_| {
        let listed =
            sh("rungpuctl --help | sed -n '/^Commands/,/^$/p' | awk '/^  [a-z]/ { print $1 }'");
        let mut lines = Vec::from_iter(listed.lines());
        // runc has these too.
        lines.retain(|command| !["run", "list", "resume", "help"].contains(command));
        assert!(lines.contains(&"status"), "{listed}");
        lines.extend([
            "run --count 1 -- python train.py",
            "run -- bash",
            "run python x.py",
            "list --json",
        ]);
        for line in lines {
            run(&mut command(&format!("rungpu {line}"))).refusal(&[&format!("`rungpuctl {line}`")]);
        }
        assert!(sh("rungpu list").starts_with("ID"));
    });
}

#[test]
fn a_host_with_one_gpu_has_no_free_one_to_advise() {
    Host::with_gpus(1).run(|sim| {
        let _holder = sim.bundle().count(1).sleeper(Way::Shim);
        let container = sim.bundle().gpus("all").env("RUNGPU_WAIT=0").run(Way::Shim, "true");
        for refused in [container, run(&mut command("rungpuctl run --gpus all --wait 0 true"))] {
            let said = &refused.stderr;
            assert!(said.contains("c0") && !said.contains("free one"), "{refused:#?}");
        }
    });
}
