//! Finding out what a container gets, or got.

use serde_json::{Value, json};

use crate::sim::{Host, LIBDIR, Library, Way, command, run, sh};

fn explain(arguments: &str) -> Value {
    serde_json::from_str(&sh(&format!("rungpuctl explain --json {arguments}"))).unwrap()
}

#[test]
fn explain_lists_what_a_start_then_mounts_and_changes_nothing() {
    Host::with_gpus(3).run(|sim| {
        let _other = sim.bundle().gpus("0").sleeper(Way::Shim);
        let bundle = sim
            .bundle()
            .count(1)
            .capabilities("video")
            .env("NVIDIA_REQUIRE_CUDA=cuda>=12.8 brand=nvidia,driver>=550");
        sh("rm /dev/nvidia1");
        let everything = format!(
            "find {} /dev /run/rungpu/leases -printf '%p %s\\n' | sort",
            bundle.dir.display()
        );
        let before = sh(&everything);
        let report = explain(&bundle.dir.display().to_string());
        let text = sh(&format!("rungpuctl explain {} | tr -s ' '", bundle.dir.display()));
        assert_eq!(sh(&everything), before);

        assert_eq!(
            (&report["gpus"][0]["uuid"], &report["hold"]),
            (&json!(sim.uuid(1)), &json!("exclusive"))
        );
        assert!(
            text.contains("\nRequirement: NVIDIA_REQUIRE_CUDA holds by brand=nvidia,driver>=550\n"),
            "{text}"
        );
        assert!(
            text.contains(&format!("\nmount {LIBDIR}/libnvcuvid.so.550.54.14 video\n")),
            "{text}"
        );
        let steps =
            report["steps"].as_array().unwrap().iter().filter(|step| step["action"] == "mount");
        let foreseen: Vec<&str> = steps
            .filter_map(|step| step["path"].as_str())
            .filter(|path| path.contains(".so"))
            .collect();
        let mounted =
            bundle.output(Way::Hook, "gpus; cut -d' ' -f5 /proc/self/mountinfo | grep '\\.so'");
        assert_eq!(mounted, format!("1\n{}", foreseen.join("\n")));
    });
}

#[test]
fn explain_says_which_libcuda_wins() {
    Host::with_gpus(2).gpu(1, |gpu| gpu.brand = 5).run(|sim| {
        let bundle = sim.bundle();
        Library::new("libcuda.so.1", "compat")
            .install(bundle.path("/usr/local/cuda/compat/libcuda.so.570.86.10"));
        Library::new("libcuda.so.1", "image").install(bundle.path("/opt/libcuda.so.1"));
        for (n, (variables, from, why, loaded)) in [
            (&["NVIDIA_VISIBLE_DEVICES=0"][..], "compat", "newer", "compat"),
            (&["NVIDIA_VISIBLE_DEVICES=1"], "host", "GeForce", "libcuda 550.54.14"),
            (
                &["NVIDIA_VISIBLE_DEVICES=0", "LD_LIBRARY_PATH=/none:/opt"],
                "image",
                "LD_LIBRARY_PATH names /opt",
                "image",
            ),
        ]
        .into_iter()
        .enumerate()
        {
            let libcuda = &explain(&format!(
                "{} -e {}",
                bundle.dir.display(),
                variables.join(" -e ")
            ))["libcuda"];
            assert!(
                libcuda["from"] == from && libcuda["why"].as_str().unwrap().contains(why),
                "{libcuda}"
            );
            let started = variables
                .iter()
                .fold(bundle.twin(&format!("t{n}")), |bundle, variable| bundle.env(variable));
            assert_eq!(started.output(Way::Shim, "probe load libcuda.so.1"), loaded);
        }
    });
}

#[test]
fn explain_works_from_variables_alone() {
    Host::with_gpus(2).run(|_| {
        assert_eq!(explain("-e RUNGPU_COUNT=2")["gpus"].as_array().unwrap().len(), 2);
        assert!(sh("rungpuctl explain -e A=b").starts_with("It asks for no GPU"));
        sh("rungpuctl cdi --output /etc/cdi/rungpu.json");
        let unmet = "-e NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=0 -e 'NVIDIA_REQUIRE_CUDA=cuda>=99'";
        assert!(sh(&format!("rungpuctl explain {unmet}")).contains("_CUDA is not enforced\n"));
        run(&mut command("rungpuctl explain -e NVIDIA_VISIBLE_DEVICES=5"))
            .refusal(&["names GPU 5"]);
    });
}

#[test]
fn status_shows_what_one_container_was_given() {
    Host::with_gpus(2).run(|sim| {
        let _container = sim.bundle().gpus("1").capabilities("utility").sleeper(Way::Hook);
        let shown = sh("rungpuctl status c0");
        assert!(
            shown.starts_with("c0 is running, with the hold shared\n")
                && shown.contains("\nGPU 1: NVIDIA A100"),
            "{shown}"
        );
        assert!(
            shown.contains("\n/usr/bin/nvidia-smi\n")
                && shown.contains("libnvidia-ml")
                && !shown.contains("libcuda"),
            "{shown}"
        );
        assert!(sh("rungpuctl status c --json").contains("\"/usr/bin/nvidia-smi\""));
        run(&mut command("rungpuctl status other")).refusal(&["\"other\""]);
    });
}

#[test]
fn the_debug_log_has_each_decision_and_a_failures_command_line() {
    Host::with_gpus(2).run(|sim| {
        sim.config("debug-log = '/run/debug.log'");
        let outcome = sim.bundle().count(1).run(Way::Shim, "gpus");
        assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), ("0", ""));
        sim.bundle().gpus("7").refused(Way::Shim, &["GPU 7"]);
        let log = sh("cat /run/debug.log");
        for part in [
            "c0 asks for 1 of GPUs 0-1, exclusive",
            "c0 gets GPUs 0",
            "providing /usr/bin/nvidia-smi",
            r#"["rungpu", "run", "c1"]"#,
        ] {
            assert!(log.contains(part), "no {part} in {log}");
        }
        assert_eq!(sim.status()["failures"][0]["command"], json!(["rungpu", "run", "c1"]));
    });
}
