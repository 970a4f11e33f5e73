//! What rungpu says of the GPUs is what the makers' programs and `gpustat` say.

use std::process::Child;

use serde_json::{Value, json};

use super::{NVIDIA_RTX, amd_host, with_each_driver};
use crate::sim::emulated::download;
use crate::sim::{
    Health, LIBDIR, Sim, Way, as_user, command, sh, spawn, stand_in_nvml, wait_until, write,
};

/// A process of the host's, which is killed when this is dropped.
struct Computing(Child);

impl Drop for Computing {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// GPU 1 computes for a process, GPU 2 only draws, and the other two are idle.
fn put_to_work(sim: &mut Sim) -> Computing {
    let process = spawn(&mut command("sleep 600"));
    sim.change(|host| host.gpus[1].process = Some(process.id()));
    for (index, percent_and_mebibytes) in ["0 0", "87 30000", "5 300", "0 0"].iter().enumerate() {
        write(format!("/run/sim/use/{}", sim.uuid(index)), percent_and_mebibytes);
    }
    Computing(process)
}

fn json_of(line: &str) -> Value {
    serde_json::from_str(&sh(line)).unwrap()
}

fn gpus_of(report: &Value) -> &[Value] {
    report["gpus"].as_array().unwrap()
}

fn mebibytes(bytes: &Value) -> u64 {
    bytes.as_u64().unwrap() >> 20
}

/// One line for each GPU, in the form of [`ask_smi`].
fn lines(report: &Value, line: impl Fn(&Value) -> Value) -> String {
    let lines = gpus_of(report).iter().map(|gpu| line(gpu).to_string());
    Vec::from_iter(lines).join("\n").replace(['"', '[', ']'], "").replace(',', ", ")
}

fn ask_smi(query: &str) -> String {
    sh(&format!("nvidia-smi --format=csv,noheader,nounits --query-{query}"))
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn list_agrees_with_smi() {
    with_each_driver(|sim| {
        sim.change(|host| (host.gpus[2].model, host.gpus[2].mebibytes) = ("NVIDIA A30", 24576));
        let list = json_of("rungpuctl list --json");
        let ours = lines(&list, |gpu| {
            let bus_id = format!("0000{}", gpu["bus_id"].as_str().unwrap().to_uppercase());
            let memory = mebibytes(&gpu["memory_bytes"]);
            json!([gpu["index"], gpu["uuid"], gpu["model"], bus_id, memory, gpu["arch"]])
        });
        assert_eq!(ours, ask_smi("gpu=index,uuid,name,pci.bus_id,memory.total,compute_cap"));
        assert!(ours.contains("NVIDIA A30, 00000000:22:00.0, 24576, 8.0"), "{ours}");

        let described = |label| sh(&format!("nvidia-smi -q | sed -n 's/^ *{label} *: //p'"));
        assert_eq!(lines(&list, |gpu| gpu["minor"].clone()), described("Minor Number"));
        assert_eq!(list["driver_version"], described("Driver Version"));
        assert_eq!(list["cuda_version"], described("CUDA Version"));
    });
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn status_agrees_with_smi_and_with_gpustat() {
    with_each_driver(|sim| {
        let process = put_to_work(sim);
        let status = sim.status();
        let ours = lines(&status, |gpu| {
            let used = mebibytes(&gpu["memory_used_bytes"]);
            json!([gpu["index"], gpu["uuid"], gpu["utilization_percent"], used])
        });
        assert!(ours.contains("87, 30000"), "{ours}");
        assert_eq!(ours, ask_smi("gpu=index,uuid,utilization.gpu,memory.used"));

        let path = download("gpustat").display().to_string();
        let gpustat = json_of(&format!("PYTHONPATH={path} python3 -B -m gpustat --json"));
        let theirs = lines(&gpustat, |gpu| {
            json!([gpu["index"], gpu["uuid"], gpu["utilization.gpu"], gpu["memory.used"]])
        });
        assert_eq!(ours, theirs);

        let pid = process.0.id();
        assert_eq!(ask_smi("compute-apps=gpu_uuid,pid"), format!("{}, {pid}", sim.uuid(1)));
        let pids = |list: &Value| Value::from_iter(list.as_array().unwrap().iter().map(pid_of));
        let ours = lines(&status, |gpu| pids(&gpu["outside_processes"]));
        assert_eq!(ours, format!("\n{pid}\n\n"));
        assert_eq!(ours, lines(&gpustat, |gpu| pids(&gpu["processes"])));
    });
}

fn pid_of(process: &Value) -> Value {
    process["pid"].clone()
}

#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn a_job_is_idle_when_smi_shows_no_load() {
    with_each_driver(|sim| {
        sim.config("[allocator]\ngrace = 0\n[[quota]]\nowners = ['*']\nmax-idle = '1s'");
        let process = put_to_work(sim);
        assert_eq!(ask_smi("gpu=utilization.gpu"), "0\n87\n5\n0");
        let _held = ["0", "1"].map(|gpu| sim.bundle().gpus(gpu).sleeper(Way::Shim));
        wait_until("the idle job is ended", || sh("rungpuctl enforce").contains("Ending"));
        assert_eq!(sim.column("leases", "name"), format!("c1 sleep[{}]", process.0.id()));
    });
}

/// Most tests have only the stand-in, so it must lead rungpu to the same answers.
#[test]
#[ignore = "downloads NVIDIA's programs: run `make test-driver`"]
fn the_stand_in_answers_as_the_nvml_of_smi_does() {
    with_each_driver(|sim| {
        let version = sim.host.version.unwrap();
        let nvml = format!("{LIBDIR}/libnvidia-ml.so.{version}");
        let stand_in = stand_in_nvml(version).display().to_string();
        let cuda = sh("cuda-gpus | sed -n 's/CUDA 12.//p'").parse::<u32>().unwrap();
        sim.change(|host| {
            host.cuda = 12000 + cuda * 10;
            host.gpus.iter_mut().for_each(|gpu| gpu.brand = NVIDIA_RTX);
        });
        let _process = put_to_work(sim);

        // `usable` is the number of GPUs that both must list.
        let compare = |what: &str, user: &str, usable: usize| {
            let ask = || {
                sh("rm -rf /run/rungpu/host*");
                // The process grows older between the two questions.
                let ageless = "jq 'del(.gpus[].outside_processes[]?.age_seconds)'";
                ["list", "status"]
                    .map(|it| json_of(&format!("{user} rungpuctl {it} --json | {ageless}")))
            };
            let real = ask();
            sh(&format!("mount --bind {stand_in} {nvml}"));
            let simulated = ask();
            sh(&format!("umount {nvml}"));
            assert_eq!(gpus_of(&real[0]).len(), usable, "{what}");
            let [simulated, real] = [simulated, real].map(|it| format!("{:#}", json!(it)));
            let difference = diffy::create_patch(&simulated, &real);
            assert!(simulated == real, "{what}, from the stand-in to the real:\n{difference}");
        };
        compare("a sound host", "", 4);
        for health in [Health::OffTheBus, Health::SilentlyLost, Health::NotStarted] {
            sim.change(|host| host.gpus[2].health = health);
            compare(&format!("{health:?}"), "", 3);
        }
        sim.change(|host| host.gpus[2].health = Health::Sound);
        sh("chmod 600 /dev/nvidia1");
        compare("a node's mode", &as_user(1000, None), 3);
        // Root's NVML would make it again.
        sh("rm /dev/nvidia1");
        compare("a missing node", &as_user(1000, None), 3);
    });
}

#[test]
#[ignore = "downloads AMD's programs: run `make test-driver`"]
fn list_agrees_amd_hostinfo_and_has_the_order_of_amd_smi() {
    amd_host().run(|sim| {
        let list = json_of("rungpuctl list --json");
        let ours = lines(&list, |gpu| json!([gpu["arch"], gpu["uuid"]]));
        let mut ours = Vec::from_iter(ours.lines());
        let theirs =
            sh(r#"rocminfo | awk '/^  Name:/ { name = $2 } /GPU-/ { print name ", " $2 }'"#);
        let mut theirs = Vec::from_iter(theirs.lines());
        ours.sort();
        theirs.sort();
        assert_eq!(ours, theirs);

        let order =
            sim.bundle().amd("all").output(Way::Shim, "amd-smi list | sed -n 's/.*BDF: //p'");
        assert_eq!(lines(&list, |gpu| gpu["bus_id"].clone()), order);
    });
}
