//! `rungpu` in the place of runc.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::sim::{Bundle, Host, Way, command, link, run, sh, write};

fn file_identity(bundle: &Bundle) -> (u64, Vec<u8>) {
    (fs::metadata(bundle.spec_path()).unwrap().ino(), fs::read(bundle.spec_path()).unwrap())
}

#[test]
fn without_a_request_it_is_exactly_runc_even_without_a_driver() {
    Host::without_driver().run(|sim| {
        let bundle = sim.bundle();
        let script = "cut -d' ' -f5,6 /proc/self/mountinfo; ls /dev /proc/self/fd; env
                      grep -E 'SigIgn|SigBlk|Umask' /proc/self/status; echo to stderr >&2; exit 7";
        let plain = bundle.run(Way::Plain, script);
        let before = file_identity(&bundle);
        let ours = bundle.run(Way::Shim, script);
        assert_eq!((ours.code, &ours.stdout, ours.stderr), (Some(7), &plain.stdout, plain.stderr));
        assert_eq!(file_identity(&bundle), before);
        assert!(!fs::exists("/run/rungpu").unwrap());
        for call in ["list", "--version", "spec --help", "state no-such-container"] {
            let [ours, theirs] =
                ["rungpu", "runc"].map(|name| run(&mut command(&format!("{name} {call}"))));
            assert_eq!((ours.code, ours.stdout), (theirs.code, theirs.stdout), "{call}");
        }
    });
}

#[test]
fn fields_that_we_do_not_know_survive_to_the_digit() {
    Host::with_gpus(1).run(|sim| {
        let odd = r#"{"z":1.50,"a":[340282366920938463463374607431768211456,null],"é":"\u0000"}"#;
        let bundle = sim.bundle().gpus("0").edit(|spec| {
            let odd: serde_json::Value = serde_json::from_str(odd).unwrap();
            for parent in
                ["", "/linux", "/linux/resources", "/linux/resources/devices/0", "/mounts/0"]
            {
                spec.pointer_mut(parent).unwrap()["x-later"] = odd.clone();
            }
        });
        assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
        assert_eq!(bundle.spec().to_string().matches(odd).count(), 5);
    });
}

#[test]
fn a_bundle_that_is_run_again_gets_only_what_it_asks_for_now() {
    Host::with_gpus(3).run(|sim| {
        let script = "gpus; echo /dev/nvidia[0-9]";
        let bundle = sim.bundle().gpus("void");
        bundle.output(Way::Shim, script);
        let mut original = bundle.spec();

        let bundle = bundle.gpus("0,1");
        assert_eq!(bundle.output(Way::Shim, script), "0,1\n/dev/nvidia0 /dev/nvidia1");
        let bundle = bundle.gpus("2");
        assert_eq!(bundle.output(Way::Shim, script), "2\n/dev/nvidia2");
        let bundle = bundle.gpus("void");
        assert_eq!(bundle.output(Way::Shim, script), "none\n/dev/nvidia[0-9]");

        original["process"]["env"] = bundle.spec()["process"]["env"].clone();
        assert_eq!(bundle.spec().to_string(), original.to_string());
    });
}

#[test]
fn the_file_keeps_its_owner_its_mode_and_a_link_to_it() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        let spec = bundle.spec_path().display().to_string();
        sh(&format!(
            "mv {spec} /run/real.json; chown 12:34 /run/real.json; chmod 640 /run/real.json"
        ));
        link(&spec, "/run/real.json");
        assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
        assert_eq!(
            sh(&format!("readlink {spec}; stat -c '%u %g %a' /run/real.json")),
            "/run/real.json\n12 34 640"
        );
    });
}

#[test]
fn an_engines_one_line_stays_one_and_an_unchanged_file_is_not_replaced() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("none");
        let mut start = bundle.run_command(Way::Shim, "true");
        write(bundle.spec_path(), bundle.spec().to_string());
        run(&mut start).success();
        let first = file_identity(&bundle);
        assert_eq!(String::from_utf8_lossy(&first.1).lines().count(), 1);
        assert!(bundle.spec().to_string().contains("--grant"));
        run(&mut start).success();
        assert_eq!(file_identity(&bundle), first);
    });
}

#[test]
fn closed_streams_and_broken_pipes_do_no_harm() {
    Host::with_gpus(1).run(|sim| {
        sim.config("debug-log = '/run/debug.log'");
        let bundle = sim.bundle().gpus("7");
        sh(&format!("! rungpu create -b {} x <&- >&- 2>&-", bundle.dir.display()));
        assert_eq!(sh("grep -c 'names GPU 7' /run/debug.log"), "1", "the log is not stderr too");

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = bundle.call(Way::Shim, "create").stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(1));
    });
}

#[test]
fn other_gpu_hooks_give_way_and_the_rest_stay() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim
            .bundle()
            .gpus("0")
            .push(&["hooks", "prestart"], json!({"path": "/usr/bin/nvidia-container-runtime-hook"}))
            .push(
                &["hooks", "prestart"],
                json!({"path": "/bin/touch", "args": ["touch", "/run/ran"]}),
            )
            .push(&["hooks", "createRuntime"], json!({"path": "/opt/old/rungpu-hook"}));
        assert_eq!(bundle.output(Way::Shim, "gpus"), "0");
        assert!(fs::exists("/run/ran").unwrap());
    });
}

#[test]
fn the_bundle_is_found_from_another_directory() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        bundle.output(Way::Plain, "gpus");
        for flag in ["-b bundles/c0", "--bundle=/run/sim/bundles/c0"] {
            assert_eq!(
                sh(&format!("cd /run/sim; rungpu --root /run/other run {flag} create")),
                "0\nfinished"
            );
        }
    });
}

#[test]
fn installed_as_runc_it_finds_the_real_one() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        link("/usr/local/sbin/runc", "/usr/local/bin/rungpu");
        assert_eq!(bundle.output(Way::Plain, "gpus"), "0");
    });
}

#[test]
fn a_gpu_container_is_not_restored_from_anothers_checkpoint() {
    Host::with_gpus(1).run(|sim| {
        write("/run/runtime", "#!/bin/sh\necho \"$@\"\n");
        sh("chmod 755 /run/runtime");
        sim.config("runtimes = ['/run/runtime']");
        assert_eq!(run(&mut sim.bundle().call(Way::Shim, "restore -d")).success(), "restore -d c0");
        run(&mut sim.bundle().gpus("0").call(Way::Shim, "restore"))
            .refusal(&["was not made through rungpu"]);
    });
}

#[test]
fn the_hook_uses_the_config_that_the_shim_was_given() {
    Host::with_gpus(1).run(|sim| {
        write("/run/mine.toml", "[files]\nexclude = ['nvidia-smi']");
        let bundle = sim.bundle().gpus("0").wrapped("env RUNGPU_CONFIG=/run/mine.toml");
        assert_eq!(
            bundle.output(Way::Shim, "echo /usr/bin/nvidia-[ds]*"),
            "/usr/bin/nvidia-debugdump"
        );
    });
}

#[test]
fn the_hook_takes_what_the_shim_has_worked_out_and_can_do_without_it() {
    Host::with_gpus(2).run(|sim| {
        let bundle = sim.bundle().gpus("1");
        let handover = bundle.dir.join("rungpu-handover.json");
        let before_runc = |commands: &str| {
            write("/run/runtime", format!("#!/bin/sh\n{commands}\nexec runc \"$@\"\n"));
            sh("chmod +x /run/runtime");
            sim.config("runtimes = ['/run/runtime']");
        };
        let output = || bundle.output(Way::Shim, "gpus; probe load libcuda.so.1");
        let usual = output();
        assert!(!handover.exists());

        before_runc(&format!("rm -f {}", handover.display()));
        assert_eq!(output(), usual);

        // Neither a config that breaks meanwhile nor the loss of the cache reaches the hook.
        before_runc("echo 'not toml' >>/etc/rungpu/config.toml; rm -f /run/rungpu/host");
        let loads = sim.nvml_loads();
        assert_eq!(output(), usual);
        assert_eq!(sim.nvml_loads(), loads);
    });
}

#[test]
fn an_image_that_the_hook_refuses_has_failed_to_start() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().count(1);
        sh(&format!(
            "mkdir /run/volumes; cp -a {0}/usr {0}/etc /run/volumes",
            bundle.rootfs.display()
        ));
        let bundle = bundle.bind("/run/volumes/usr", "/usr").bind("/run/volumes/etc", "/etc");
        bundle.refused(Way::Shim, &["both on volumes"]);
        assert_eq!(sh("rungpuctl history --json | jq -r '.jobs[].ended'"), "failed-to-start");
    });
}

#[test]
fn only_rungpuctl_has_the_doctor_and_the_self_test() {
    let programs = [
        env!("CARGO_BIN_EXE_rungpu"),
        env!("CARGO_BIN_EXE_rungpu-hook"),
        env!("CARGO_BIN_EXE_rungpuctl"),
    ];
    for words in ["cuLaunchKernel", "it lists the same GPUs as rungpu", "sudoedit"] {
        let has_them =
            |program| command("grep -qF").args([words, program]).status().unwrap().success();
        assert_eq!(programs.map(has_them), [false, false, true], "{words}");
    }
}
