//! What other programs read from us, compared with the files in `snapshots/`.
//!
//! A change that is meant is recorded by running these with `UPDATE_SNAPSHOTS=1`. Keys may be
//! added, but none may go.

use regex_lite::Regex;
use serde_json::json;

use crate::sim::{Health, Host, Sim, Way, sh};

fn on_a_mixed_host(part: impl FnOnce(&mut Sim)) {
    Host::with_minors(&[2, 0, 1]).gpu(2, |gpu| gpu.migs = Some(vec!["3g.40gb"])).run(part);
}

#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    let mut text = format!("{text}\n");
    for (varying, fixed) in [
        ("[0-9a-f]{32}", "TOKEN"),
        (r#"("(?:pid|since|time)": )[0-9]+"#, "${1}0"),
        (r#"("short_id": ")[0-9a-f]{7}"#, "${1}ID"),
        ("(waiting|reserved)-[0-9]+", "$1-0"),
    ] {
        text = Regex::new(varying).unwrap().replace_all(&text, fixed).into_owned();
    }
    let path = format!("{}/tests/e2e/snapshots/{name}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    let recorded = std::fs::read_to_string(&path).unwrap();
    assert!(recorded == text, "{name}:\n{}", diffy::create_patch(&recorded, &text));
}

#[test]
fn the_edited_bundle() {
    on_a_mixed_host(|sim| {
        let bundle = sim.bundle().count(1).capabilities("compute,graphics");
        bundle.output(Way::Shim, "true");
        // The rest is what `runc spec` wrote, which differs between its versions.
        let spec = bundle.spec();
        let (env, linux) = (&spec["process"]["env"], &spec["linux"]);
        let edited = json!([env, linux["devices"], linux["resources"], spec["hooks"]]);
        assert_snapshot("config.json", &format!("{edited:#}"));
    });
}

#[test]
fn the_cdi_specs() {
    on_a_mixed_host(|sim| {
        assert_snapshot("cdi.json", &sh("rungpuctl cdi"));
        sim.config("[policy]\nallow-capabilities = ['utility']");
        assert_snapshot("cdi-static.json", &sh("rungpuctl cdi --static"));
    });
}

#[test]
fn explain() {
    on_a_mixed_host(|sim| {
        let bundle = sim.bundle().gpus("0,2:0").env("NVIDIA_REQUIRE_CUDA=cuda>=99 arch>=8");
        let explained = sh(&format!("rungpuctl explain --json {}", bundle.dir.display()));
        assert_snapshot("explain.json", &explained);
    });
}

#[test]
fn status() {
    on_a_mixed_host(|sim| {
        let _holder = sim.bundle().count(1).sleeper(Way::Shim);
        sim.bundle().gpus("7").refused(Way::Shim, &[]);
        sim.change(|host| host.gpus[1].health = Health::OffTheBus);
        assert_snapshot("status.json", &sh("rungpuctl status --json"));
    });
}
