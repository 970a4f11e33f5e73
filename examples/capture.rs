//! Runs a release's own programs on simulated hosts, and keeps what they store in `tests/stored`:
//!
//!     cargo build && cargo run --example capture -- COMMIT PROGRAMS [SCENE]
//!
//! PROGRAMS is a directory with that release's programs and its `configs`. What the release says
//! of each scene is printed, since that is the meaning which the tests must assert.

// A scene's processes end with its sandbox.
#![allow(clippy::zombie_processes)]

#[path = "../tests/sim/mod.rs"]
mod sim;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, mem, thread};

use serde_json::json;
use sim::people::{self, by};
use sim::{Bundle, Cgroups, Host, Layout, Sim, Way, command, engines, run, sh, spawn};
use sim::{wait_until, write};

/// Any other commit counts as a later release.
const RELEASES: [&str; 3] = ["d7a9cc6", "15791fb", "e169e71"];
const LEDGER: &str = "/run/rungpu/leases /run/rungpu/ended /run/rungpu/containers \
                      /run/rungpu/extensions /run/sim/bundles/*/config.json";

/// Sets up a scene, and returns the files and directories to keep.
type Play = fn(&Scene) -> String;

/// Each with the first of [`RELEASES`] that has it.
const SCENES: [(&str, usize, Play); 20] = [
    ("config", 0, config),
    ("containers", 0, containers),
    ("run", 0, joined_run),
    ("bundle", 0, edited_bundle),
    ("register", 0, register),
    ("cdi", 0, cdi),
    ("cdi-root", 1, cdi_with_flags),
    ("attached", 1, attached),
    ("shares", 1, shares),
    ("over-quota", 1, over_quota),
    ("ended", 1, ended),
    ("history", 1, history),
    ("restrictions", 1, restrictions),
    ("checkpoint", 1, checkpoint),
    ("attach-waits", 2, attach_waits),
    ("extended", 2, extended),
    ("mount-points", 2, mount_points),
    ("docker", 2, docker),
    ("slurm", 2, slurm),
    ("amd", 2, amd),
];

struct Scene<'a> {
    sim: &'a Sim,
    /// Its place in [`RELEASES`].
    release: usize,
    programs: PathBuf,
}

fn main() -> ExitCode {
    let args = Vec::from_iter(env::args().skip(1));
    let [commit, programs, chosen @ ..] = &args[..] else { panic!("COMMIT PROGRAMS [SCENE]") };
    let release = RELEASES.iter().position(|it| it == commit).unwrap_or(RELEASES.len());
    let Some(name) = chosen.first() else {
        for (name, ..) in SCENES.iter().filter(|scene| scene.1 <= release) {
            let mut one = Command::new(env::current_exe().unwrap());
            assert!(one.args([commit, programs, *name]).status().unwrap().success(), "{name}");
        }
        return ExitCode::SUCCESS;
    };
    let (.., play) = SCENES.iter().find(|scene| scene.0 == name).expect("no such scene");
    let host = Host::with_minors(&[2, 3, 0, 1]);
    let host = match name.as_str() {
        "amd" => Host::with_amd(2),
        "cdi-root" => host.layout(Layout::Container),
        "slurm" => host.cgroups(Cgroups::V1),
        _ => host,
    };
    host.main(|sim| {
        for program in ["rungpu", "rungpu-hook", "rungpuctl"] {
            sh(&format!("mount --bind {programs}/{program} /usr/local/bin/{program}"));
        }
        if name != "cdi-root" {
            people::add();
        }
        let kept = play(&Scene { sim, release, programs: programs.into() });
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
        keep(&kept, &samples.join(commit).join(name));
        let reports = ["status", "history"].map(|it| run(command("rungpuctl").arg(it)).stdout);
        println!("== {commit}/{name}\n{}", reports.join("\n"));
        true
    })
}

/// Keeps each file under the last two parts of its path. `index.json` has the clocks, and says
/// where each file was, whose it was and whether it was a link.
fn keep(paths: &str, dir: &Path) {
    let _ = fs::remove_dir_all(dir);
    let mut files = Vec::new();
    let find = format!("find {paths} '(' -type f -o -type l ')' ! -name lock 2>/dev/null | sort");
    for path in sh(&find).lines().map(Path::new) {
        let file = path.symlink_metadata().unwrap();
        let contents = match fs::read_link(path) {
            Ok(target) => target.into_os_string().into_encoded_bytes(),
            Err(_) => fs::read(path).unwrap(),
        };
        let short = path.strip_prefix(path.ancestors().nth(2).unwrap()).unwrap();
        write(dir.join(short), contents);
        let (uid, link, mtime) = (file.uid(), file.is_symlink(), file.mtime());
        files.push(json!({"path": path, "uid": uid, "link": link, "mtime": mtime}).to_string());
    }
    let [date, uptime] = ["date +%s", "cut -d. -f1 /proc/uptime"].map(sh);
    let files = files.join(",\n");
    let index = format!("{{\"date\":{date},\"uptime\":{uptime},\"files\":[\n{files}\n]}}\n");
    write(dir.join("index.json"), index);
}

impl Scene<'_> {
    /// A short spec with these variables. The first release knew no owners or times.
    fn bundle(&self, id: &str, variables: &str) -> Bundle {
        let first = self.sim.bundle();
        let bundle = first.twin(id).edit(|spec| {
            spec["root"]["path"] = "rootfs".into();
            spec["mounts"].as_array_mut().unwrap().truncate(2);
            let set = json!(["CAP_MKNOD"]);
            spec["process"]["capabilities"] =
                json!({"bounding": set, "effective": set, "permitted": set});
            spec["process"].as_object_mut().unwrap().remove("rlimits");
            spec["linux"]["maskedPaths"] = json!(["/proc/kcore"]);
            spec["linux"].as_object_mut().unwrap().remove("readonlyPaths");
        });
        fs::rename(&first.rootfs, bundle.dir.join("rootfs")).unwrap();
        fs::remove_dir_all(&first.dir).unwrap();
        let is_known = |it: &&str| {
            self.release > 0 || !(it.starts_with("RUNGPU_OWNER") || it.starts_with("RUNGPU_TIME"))
        };
        variables.split_whitespace().filter(is_known).fold(bundle, Bundle::env)
    }

    fn start(&self, id: &str, variables: &str) {
        mem::forget(self.bundle(id, variables).sleeper(Way::Shim));
    }

    /// Starts `rungpuctl run` behind the words `before`, and returns its `RUNGPU_LEASE`.
    fn run(&self, before: &str, flags: &str) -> String {
        sh("rm -rf /run/told; install -d -m 777 /run/told");
        let script = "cd /run/told; echo $RUNGPU_LEASE >new; mv new RUNGPU_LEASE; exec sleep 600";
        let mut run = command(&format!("{before} rungpuctl run {flags} -- sh -c"));
        run.arg(script).spawn().unwrap();
        wait_until("it has its key", || Path::new("/run/told/RUNGPU_LEASE").exists());
        format!("RUNGPU_LEASE={}", sh("cat /run/told/RUNGPU_LEASE"))
    }

    fn await_waiter(&self) {
        wait_until("it waits", || !self.sim.column("queue", "name").is_empty());
    }

    /// Has the shim hand over to this script.
    fn runtime(&self, script: &str) {
        write("/usr/local/bin/stand-in", format!("#!/bin/sh\n{script}"));
        sh("chmod 755 /usr/local/bin/stand-in");
        self.sim.config("runtimes = ['stand-in']");
    }
}

/// The shipped configs, with each key switched on.
fn config(scene: &Scene) -> String {
    sh(&format!(
        "mkdir -p /etc/rungpu; cd {}/configs
         for name in config.toml lab.toml; do
             [ -e $name ] || continue
             sed -E 's/^#([a-z-]+ = )/\\1/' $name >/etc/rungpu/$name
             RUNGPU_CONFIG=/etc/rungpu/$name rungpuctl list
         done",
        scene.programs.display()
    ));
    "/etc/rungpu".into()
}

fn containers(scene: &Scene) -> String {
    let first_two = "NVIDIA_VISIBLE_DEVICES=0,1 RUNGPU_COUNT=2";
    scene.start("train", &format!("{first_two} RUNGPU_OWNER=ann RUNGPU_TIME=2h"));
    let viewer = scene.bundle("viewer", "NVIDIA_VISIBLE_DEVICES=2").bind("/run/home/cy", "/home");
    mem::forget(viewer.sleeper(Way::Shim));
    scene.start("dashboard", "NVIDIA_VISIBLE_DEVICES=all RUNGPU_HOLD=monitor");
    let next = scene.bundle("next", "RUNGPU_COUNT=2 RUNGPU_WAIT=forever RUNGPU_OWNER=bob");
    spawn(&mut next.run_command(Way::Shim, "true"));
    scene.await_waiter();
    LEDGER.into()
}

fn joined_run(scene: &Scene) -> String {
    let flags = if scene.release > 0 { "--gpus 1,2 --name sweep --time 2h" } else { "" };
    let key = scene.run(&by("ann"), &format!("--count 2 {flags}"));
    scene.start("whole", &key);
    if scene.release > 1 {
        scene.start("part", &format!("{key} RUNGPU_COUNT=1"));
    }
    format!("{LEDGER} /run/told")
}

/// The shim has edited the bundle and become the runtime, which has not run the hook yet.
fn edited_bundle(scene: &Scene) -> String {
    scene.runtime("touch /run/called; exec sleep 600");
    let bundle = scene.bundle("train", "NVIDIA_VISIBLE_DEVICES=1 RUNGPU_COUNT=1 RUNGPU_OWNER=ann");
    let mut shim = bundle.run_command(Way::Shim, "exec sleep 600");
    fs::copy(bundle.spec_path(), bundle.dir.join("before.json")).unwrap();
    spawn(&mut shim);
    wait_until("the runtime is called", || Path::new("/run/called").exists());
    format!("{LEDGER} /run/sim/bundles/train/before.json")
}

fn register(_: &Scene) -> String {
    let files = [
        (
            "docker",
            "/etc/docker/daemon.json",
            "{\n  \"default-runtime\": \"crun\",\n  \"runtimes\": {\n    \
             \"crun\": {\"path\": \"/usr/bin/crun\"}\n  }\n}\n",
        ),
        (
            "containerd",
            "/etc/containerd/config.toml",
            "version = 2\n\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\n\
             default_runtime_name = \"runc\" # ours\n",
        ),
        ("crio", "/etc/crio/crio.conf.d/99-rungpu.conf", ""),
        ("podman", "/etc/containers/containers.conf", "[engine]\nruntime = \"crun\"\n"),
    ];
    sh("touch /run/began");
    for (engine, path, before) in files {
        if !before.is_empty() {
            write(path, before);
            write(format!("{path}.before"), before);
        }
        sh(&format!("rungpuctl register {engine} --default"));
    }
    let links = sh("find /etc /usr/local /var/lib -type l -newer /run/began");
    format!("/etc/docker /etc/containerd /etc/crio /etc/containers {}", links.replace('\n', " "))
}

fn cdi(_: &Scene) -> String {
    sh("mkdir -p /etc/cdi; rungpuctl cdi --output /etc/cdi/rungpu.json");
    "/etc/cdi".into()
}

/// The host's config does not say where the driver is.
fn cdi_with_flags(scene: &Scene) -> String {
    engines::add_nvidias_names();
    let more = "--library-search-path /opt/gpu/lib64 --disable-hook enable-cuda-compat";
    sh(&format!(
        "mkdir -p /etc/cdi
         nvidia-ctk cdi generate --driver-root /run/nvidia/driver --output /etc/cdi/nvidia.json {}",
        if scene.release > 1 { more } else { "" }
    ));
    "/etc/cdi".into()
}

fn attached(scene: &Scene) -> String {
    scene.start("idle", "NVIDIA_VISIBLE_DEVICES=none RUNGPU_OWNER=cy");
    scene.start("notebook", "NVIDIA_VISIBLE_DEVICES=none RUNGPU_OWNER=bob RUNGPU_TIME=5h");
    sh(&format!(
        "rungpuctl attach notebook 0 {}",
        if scene.release > 1 { "--time 1h" } else { "" }
    ));
    spawn(command("rungpuctl attach notebook 1 -- sh -c").arg("touch /run/lent; exec sleep 600"));
    wait_until("it is lent", || Path::new("/run/lent").exists());
    scene.start("joiner", &scene.run(&by("ann"), "--gpus 2 --count 1 --name sweep --time 2h"));
    sh("rungpuctl attach joiner 3");
    LEDGER.into()
}

fn shares(scene: &Scene) -> String {
    scene.start("small", "NVIDIA_VISIBLE_DEVICES=1 RUNGPU_MEMORY=20GiB RUNGPU_OWNER=ann");
    scene.run(&by("bob"), "--gpus 1 --count 1 --memory 40GiB --name half");
    LEDGER.into()
}

fn over_quota(scene: &Scene) -> String {
    scene.sim.config("[[quota]]\nowners = ['bob']\nmax-gpus = 1");
    scene.run(&by("bob"), "--gpus 0 --count 1 --name first");
    let second = "rungpuctl run --count 1 --wait forever --name second -- true";
    spawn(&mut command(&format!("{} {second}", by("bob"))));
    scene.await_waiter();
    LEDGER.into()
}

/// Only users have seen these end, and they cannot write the history.
fn ended(scene: &Scene) -> String {
    let (ann, bob) = (by("ann"), by("bob"));
    scene.run(&bob, "--gpus 0,1 --count 2 --name stale");
    let line = format!("{ann} rungpuctl run --gpus 0 --count 1 --wait 1m --name failing -- sh -c");
    let failing = spawn(command(&line).arg("sleep 2; exit 3"));
    scene.await_waiter();
    thread::sleep(Duration::from_secs(2));
    let reason = if scene.release > 1 { "--reason 'wrong data'" } else { "" };
    sh(&format!("{bob} rungpuctl evict stale {reason}"));
    assert_eq!(sim::finish(failing).code, Some(3));
    LEDGER.into()
}

fn history(scene: &Scene) -> String {
    ended(scene);
    // The release closes a file at this size. The padding is taken off again.
    let size = sh("rungpuctl enforce >&2; stat -c %s /var/lib/rungpu/history");
    sh("truncate -s 32M /var/lib/rungpu/history");
    scene.start("half", "NVIDIA_VISIBLE_DEVICES=3 RUNGPU_MEMORY=40GiB RUNGPU_OWNER=cy");
    scene.start("open", "NVIDIA_VISIBLE_DEVICES=2 RUNGPU_OWNER=dee");
    sh(&format!(
        "sleep 2; runc delete --force half; rungpuctl enforce
         cd /var/lib/rungpu; truncate -s {size} history.1*"
    ));
    "/var/lib/rungpu".into()
}

fn restrictions(scene: &Scene) -> String {
    sh("rungpuctl drain 0 --reason 'the fan is broken'; rungpuctl reserve 1 --for ann --time 2d");
    if scene.release > 1 {
        sh("rungpuctl reserve 2 --for bob --from 3d --time 1d --reason 'a deadline'");
    }
    "/var/lib/rungpu".into()
}

/// The runtime saves nothing, so this needs no CRIU.
fn checkpoint(scene: &Scene) -> String {
    scene.start("train", "NVIDIA_VISIBLE_DEVICES=3 RUNGPU_COUNT=1");
    scene.runtime("true");
    sh("rungpu checkpoint --image-path /run/image train");
    "/run/image".into()
}

fn attach_waits(scene: &Scene) -> String {
    sh("rungpuctl drain 3");
    scene.start("train", "RUNGPU_COUNT=3 RUNGPU_OWNER=ann");
    scene.start("notebook", "NVIDIA_VISIBLE_DEVICES=none RUNGPU_OWNER=bob");
    spawn(&mut command("rungpuctl attach notebook --count 1 --wait forever"));
    scene.await_waiter();
    format!("{LEDGER} /var/lib/rungpu/closures.json")
}

fn extended(scene: &Scene) -> String {
    scene.start("longer", "RUNGPU_COUNT=1 RUNGPU_OWNER=bob RUNGPU_TIME=1h");
    scene.start("shorter", "RUNGPU_COUNT=1 RUNGPU_OWNER=bob RUNGPU_TIME=9h");
    scene.run(&by("ann"), "--count 1 --name own --time 1h");
    scene.run(&by("cy"), "--count 1 --name over --time 1s");
    let shorten = if scene.release > 2 { "--shorten" } else { "" };
    sh(&format!("rungpuctl extend longer --time 5h; rungpuctl extend shorter --time 2h {shorten}"));
    sh(&format!("{} rungpuctl extend own --time 3h; sleep 2", by("ann")));
    LEDGER.into()
}

/// By its id it is a step of `podman build`.
fn mount_points(scene: &Scene) -> String {
    scene.start("buildah-step", "NVIDIA_VISIBLE_DEVICES=0 NVIDIA_DRIVER_CAPABILITIES=utility");
    "/run/sim/bundles/buildah-step/*.json*".into()
}

fn docker(scene: &Scene) -> String {
    engines::install(scene.sim);
    engines::add_nvidias_names();
    scene.sim.config("[allocator]\nfind-owner = true");
    mem::forget(engines::dockerd());
    sh(&format!("{} docker run -d --network none --gpus 1 {}", by("ann"), engines::IMAGE));
    "/var/lib/docker/containers/*/rungpu-owner".into()
}

fn slurm(scene: &Scene) -> String {
    scene.sim.config("[allocator]\nscheduler = 'slurm'");
    let step = "/sys/fs/cgroup/devices/slurm/uid_3001/job_7/step_0";
    let deny = format!("echo \"c {}:$minor rwm\" >{step}/devices.deny", sim::majors::NVIDIA);
    sh(&format!("mkdir -p {step}; for minor in 0 1 2; do {deny}; done"));
    write("/run/in-job", format!("echo 0 >{step}/cgroup.procs; exec \"$@\""));
    scene.start("train", &scene.run(&format!("sh /run/in-job {}", by("ann")), "--name step"));
    LEDGER.into()
}

fn amd(scene: &Scene) -> String {
    scene.start("train", "AMD_VISIBLE_DEVICES=1 RUNGPU_COUNT=1 RUNGPU_OWNER=ann");
    LEDGER.into()
}
