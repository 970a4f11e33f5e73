//! `rungpuctl status`.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use super::{at_once, enqueue};
use crate::sim::{Health, Host, Way, as_user, command, finish, sh};

#[test]
fn it_shows_every_gpu_and_the_queue_to_anyone() {
    Host::with_gpus(4).gpu(2, |gpu| gpu.health = Health::OffTheBus).run(|sim| {
        let job = at_once(sim, 1).sleeper(Way::Shim);
        let _sharer = sim.bundle().gpus("1").sleeper(Way::Hook);
        let mut waiter = enqueue(sim, sim.bundle().count(2), Way::Shim, "true");
        let expected = "\
GPU MODEL USE MEMORY STATE HOLDER OWNER HOLD AGE IDLE LEFT ID
0 NVIDIA A100-SXM4-80GB - 0 / 81920 MiB held c0 unknown exclusive Ns - - ID
1 NVIDIA A100-SXM4-80GB - 0 / 81920 MiB held c1 unknown shared Ns - - ID
2 - - - lost -
3 NVIDIA A100-SXM4-80GB - 0 / 81920 MiB kept -

QUEUE WAITER OWNER WANTS HOLD AGE WAITS FOR SERVED WITHIN ID
1 c2 unknown 2 of 0-1,3 exclusive Ns free GPUs - ID

GPU 3 is kept for the waiter c2.";
        let any_age = "sed -E 's/ [0-9a-f]{7}$/ ID/; s/ [0-9]+s/ Ns/; s/ +/ /g'";
        for user in [String::new(), as_user(1000, None)] {
            assert_eq!(sh(&format!("{user} rungpuctl status | {any_age}")), expected);
        }
        let mut holder = sim.status()["gpus"][0]["holders"][0].clone();
        let since = holder["since"].take().as_u64().unwrap();
        assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(since) < 600);
        let expected = json!({
            "name": "c0", "container_id": "c0", "pid": job.pid(), "uid": 0, "user": "root",
            "hold": "exclusive", "state": "running", "since": null, "count": 1,
            "uuids": [sim.uuid(0)], "record": holder["record"],
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&holder[key], value, "{key}");
        }
        waiter.kill().and_then(|()| waiter.wait()).unwrap();
    });
}

#[test]
fn a_hostile_name_stays_text_and_promtool_accepts_the_metrics() {
    Host::with_gpus(2).run(|sim| {
        let named = || {
            sim.bundle()
                .gpus("1")
                .edit(|spec| spec["annotations"] = json!({"nerdctl/name": "a\"}\\ 1\n\u{1b}[2J"}))
        };
        let _same_name = [named().sleeper(Way::Shim), named().sleeper(Way::Shim)];
        assert!(sh("rungpuctl status").contains("a\"}\\ 1\\n\\u{1b}[2J"));

        let metrics = sh("rungpuctl status --prometheus") + "\n";
        assert!(metrics.contains(&format!(
            "rungpu_gpu_state{{gpu=\"1\",uuid=\"{}\",state=\"held\"}} 1\n",
            sim.uuid(1)
        )));
        assert_eq!(metrics.matches("\nrungpu_holder_age_seconds{").count(), 1);
        let Some(promtool) = crate::sim::downloaded("validators/usr/bin/promtool") else { return };
        let mut check = command(&format!("{} check metrics", promtool.display()))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        check.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
        finish(check).success();
    });
}

#[test]
fn it_shows_the_hooks_recent_failures_which_crun_discards() {
    Host::with_gpus(1).cgroups(crate::sim::Cgroups::V1).run(|sim| {
        assert!(!sim.bundle().gpus("5").runtime("crun").run(Way::Hook, "true").ok);
        let status = sh("rungpuctl status | tail -2 | tr -s ' ' | sed -E 's/ [0-9]+s / /'");
        assert!(
            status.starts_with(
                "FAILED OWNER AGO ERROR\nc0 unknown NVIDIA_VISIBLE_DEVICES names GPU 5"
            ),
            "{status}"
        );
    });
}

#[test]
fn holders_are_shown_beside_a_broken_driver_or_config() {
    Host::with_gpus(2).run(|sim| {
        let holder = at_once(sim, 1).sleeper(Way::Shim);
        let expect = |part: &str, fault: &str| {
            let text = sh("rungpuctl status");
            assert!(text.contains(holder.id()) && text.contains(fault), "{text}");
            assert_eq!(
                (sim.column("leases", "name"), sim.column("faults", "part")),
                (holder.id().into(), part.into())
            );
            let metrics = sh("rungpuctl status --prometheus");
            assert!(metrics.contains(&format!("holder=\"{}\"", holder.id())), "{metrics}");
            assert!(metrics.contains(&format!("rungpu_fault{{part=\"{part}\"}} 1")), "{metrics}");
        };
        sim.config("pool = [6, 7]");
        expect("config", "it belongs in the section [allocator]");
        sim.config("");
        sim.replace_driver_files("570.86.10");
        expect("driver", "570.86.10");
        assert_eq!(sim.states(), "held free");
        sh("rm /run/rungpu/host");
        expect("driver", "570.86.10");
    });
}

#[test]
fn no_output_has_a_character_of_a_name_that_could_drive_a_terminal() {
    Host::with_gpus(1).run(|sim| {
        let name = "a\u{1b}b\rc\0d\u{9b}e\u{202e}f\u{7f}";
        let bundle = at_once(sim, 1).edit(|spec| spec["annotations"]["nerdctl/name"] = name.into());
        let _holder = bundle.sleeper(Way::Shim);
        assert_eq!(sim.column("leases", "name"), name);
        let outputs = ["", "--json", "--prometheus", &bundle.id]
            .map(|flag| sh(&format!("rungpuctl status {flag}")));
        for output in outputs.into_iter().chain([sh("! rungpuctl run -n 1 --wait 0 true 2>&1")]) {
            assert!(
                output.contains("202e")
                    && output.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
                "{output:?}"
            );
        }
    });
}
