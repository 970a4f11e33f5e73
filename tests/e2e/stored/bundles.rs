//! What a release has left in bundles, checkpoints, CDI specs and Docker's files.

use serde_json::{Value, json};

use super::{host, leases, since, since_on};
use crate::sim::{Bundle, LIBDIR, Layout, Library, Sim, VERSION, Way, majors, run, sh, write};

const SEE: &str = "echo $(gpus; probe load libcuda.so.1)";

#[test]
fn the_shim_undoes_an_earlier_shims_edits() {
    since("d7a9cc6", "bundle", |sim, sample| {
        let mut planted = sample.plant(sim);
        planted.end_processes();
        let bundle = planted.bundles["train"].clone().gpus("void");
        assert_eq!(bundle.output(Way::Shim, "gpus"), "none");
        let mut before = sample.json("before.json");
        before["process"]["env"].as_array_mut().unwrap().push("NVIDIA_VISIBLE_DEVICES=void".into());
        before["process"]["args"] = bundle.spec()["process"]["args"].clone();
        assert_eq!(bundle.spec(), before);

        write(bundle.spec_path(), sample.text("config.json"));
        let seen = bundle.gpus("3").output(Way::Shim, "echo $(gpus) $RUNGPU_ASSIGNED");
        assert_eq!(seen, format!("1 {}", sim.uuid(3)));
    });
}

/// Such a shim has waited in the queue through the upgrade.
#[test]
fn the_hook_serves_the_container_of_an_earlier_shim() {
    since("d7a9cc6", "bundle", |sim, sample| {
        let mut planted = sample.plant(sim);
        sim.config("");
        let bundle = planted.bundles["train"].clone();
        assert_eq!(sim.states(), "free held free free");

        let dir = bundle.dir.display();
        let runtime = format!("exec runc run --detach --bundle {dir} train >{dir}/log 2>&1");
        assert!(planted.go_on_with(&runtime).ok, "{}", sh(&format!("cat {dir}/log")));
        let seen = run(bundle.call(Way::Plain, "exec").args(["sh", "-c", SEE])).success();
        assert_eq!(seen, format!("3 libcuda {VERSION}"));
        let owner = if sample.release == "d7a9cc6" { "unknown" } else { "ann" };
        assert_eq!(
            leases(sim, "name hold uuids state owner"),
            [format!("train exclusive 1 running {owner}")]
        );

        run(&mut bundle.call(Way::Plain, "delete --force")).success();
        assert_eq!(sim.states(), "free free free free");
    });
}

#[test]
fn the_listed_mount_points_are_removed_by_the_hook_that_the_bundle_names() {
    since("e169e71", "mount-points", |sim, sample| {
        let planted = sample.plant(sim);
        let bundle = &planted.bundles["buildah-step"];
        let files = || sh(&format!("find {} ! -type d | sort", bundle.rootfs.display()));
        let before = files();
        let made = sample.json("rungpu-made.jsonl");
        let paths = |key: &str| made[key].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
        paths("mount_points").for_each(|path| bundle.write(path, ""));
        paths("links").for_each(|path| bundle.link(path, format!("libnvidia-ml.so.{VERSION}")));
        assert_ne!(files(), before);

        let hook = &bundle.spec()["hooks"]["poststop"][0];
        let (id, dir) = (&bundle.id, &bundle.dir);
        let state = json!({"ociVersion": "1.0.2", "id": id, "status": "stopped", "bundle": dir});
        let [program, first, second] =
            [&hook["path"], &hook["args"][1], &hook["args"][2]].map(|it| it.as_str().unwrap());
        sh(&format!("echo '{state}' | {program} {first} {second}"));
        assert_eq!(files(), before);
    });
}

#[test]
fn a_checkpoint_is_restored_to_the_gpu_that_it_had() {
    since("15791fb", "checkpoint", |sim, sample| {
        sample.plant_as_it_is();
        crate::checkpoint::without_criu(sim, "");
        let bundle = sim.bundle().count(1).env("RUNGPU_WAIT=0");
        bundle.run_command(Way::Shim, "exec sleep 600");
        let restore =
            || run(&mut bundle.call(Way::Shim, "restore --image-path /run/image --detach"));
        let rival = sim.bundle().gpus("3").sleeper(Way::Shim);
        restore().refusal(&["3 is held by"]);
        drop(rival);
        restore().success();
        assert_eq!(leases(sim, "hold uuids"), ["exclusive 3"]);
        assert_eq!(run(bundle.call(Way::Shim, "exec").arg("gpus")).success(), "1");
    });
}

/// What an engine makes of GPU 1 of a CDI spec.
fn applied(sim: &Sim, spec: &Value) -> Bundle {
    let edits = &spec["containerEdits"];
    let gpu = spec["devices"].as_array().unwrap().iter().find(|it| it["name"] == "1").unwrap();
    assert_eq!(gpu["containerEdits"]["deviceNodes"][0]["path"], "/dev/nvidia3");
    let mut bundle = sim.bundle().env(edits["env"][0].as_str().unwrap());
    for (path, minor) in [("/dev/nvidia3", 3), ("/dev/nvidiactl", 255)] {
        let major = majors::NVIDIA;
        let node = json!({"path": path, "type": "c", "major": major, "minor": minor});
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
        bundle =
            bundle.push(&["linux", "devices"], node).push(&["linux", "resources", "devices"], rule);
    }
    let hook = &edits["hooks"][0];
    let entry = json!({"path": hook["path"], "args": hook["args"], "env": hook["env"]});
    bundle.push(&["hooks", hook["hookName"].as_str().unwrap()], entry)
}

#[test]
fn a_cdi_specs_hook_gives_the_driver_and_takes_a_lease() {
    since("d7a9cc6", "cdi", |sim, sample| {
        sample.plant_as_it_is();
        let spec = sample.json("rungpu.json");
        for way in [Way::Plain, Way::Shim] {
            let container = applied(sim, &spec).sleeper(way);
            assert_eq!(container.exec(SEE), format!("3 libcuda {VERSION}"));
            assert_eq!(sim.states(), "free held free free");
        }
        assert_eq!(sim.bundle().gpus("nvidia.com/gpu=2").output(Way::Shim, "gpus"), "0");
    });
}

#[test]
fn a_cdi_specs_hook_arguments_say_where_the_driver_is() {
    since_on(&host().layout(Layout::Container), "15791fb", "cdi-root", |sim, sample| {
        let bundle = applied(sim, &sample.json("nvidia.json"));
        // From this release on, the spec also names a directory and switches compatibility off.
        if sample.release != "15791fb" {
            sh(&format!(
                "cd /run/nvidia/driver; mkdir -p opt/gpu/lib64
                 mv $(find .{LIBDIR} -name libcuda.so.{VERSION}) opt/gpu/lib64"
            ));
            let newer = Library::new("libcuda.so.1", "libcuda 575.57.08");
            newer.install(bundle.path("/usr/local/cuda/compat/libcuda.so.575.57.08"));
            bundle.link("/usr/local/cuda/compat/libcuda.so.1", "libcuda.so.575.57.08");
        }
        for way in [Way::Plain, Way::Shim] {
            assert_eq!(bundle.output(way, SEE), format!("3 libcuda {VERSION}"));
        }
    });
}

#[test]
fn a_container_of_dockers_is_restarted_for_the_user_who_was_found() {
    since("e169e71", "docker", |sim, sample| {
        sim.config("[allocator]\nfind-owner = true");
        // Docker binds such files from the directory that it has for the container.
        let dir = "/run/docker/containers/train";
        write(format!("{dir}/hostname"), "train");
        write(format!("{dir}/rungpu-owner"), sample.text("rungpu-owner"));
        let bundle = sim.bundle().twin("train").bind(&format!("{dir}/hostname"), "/etc/hostname");
        let _container = bundle.count(1).sleeper(Way::Shim);
        assert_eq!(leases(sim, "owner owner_is_declared"), ["ann false"]);
    });
}
