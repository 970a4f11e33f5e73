//! Puts the files of a scene back where its release had them.
//!
//! Only what must be live is changed: the processes and cgroups in records, the boot, and the
//! clocks, which are moved as if the scene had just been captured.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::sim::{Bundle, Outcome, Running, Sim, Way};
use crate::sim::{command, finish, link, people, sh, spawn, write};

/// A scene's clocks are known only to the second, and nothing may come to lie in the future.
const AGE: i64 = 2;
/// A number of seconds below this is a time on the boot clock.
const FIRST_DATE: i64 = 1_000_000_000;

pub struct Sample {
    pub release: &'static str,
    dir: PathBuf,
    index: Index,
}

#[derive(Deserialize)]
struct Index {
    date: i64,
    uptime: i64,
    files: Vec<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    path: PathBuf,
    uid: u32,
    link: bool,
    mtime: i64,
}

/// What stands in for the holders and waiters of a scene.
pub struct Planted {
    pub bundles: BTreeMap<String, Bundle>,
    pub containers: BTreeMap<String, Running>,
    /// Those outside of containers, by the pids that they had. Each is a shell that awaits a line.
    processes: BTreeMap<u64, Child>,
    /// By how many seconds the dates and the boot clock's times have been moved.
    date_shift: i64,
    uptime_shift: i64,
}

impl Sample {
    pub fn of(release: &'static str, scene: &str) -> Self {
        let dir =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(release).join(scene);
        let index = serde_json::from_slice(&fs::read(dir.join("index.json")).unwrap()).unwrap();
        Self { release, dir, index }
    }

    /// The text of the file whose path ends so.
    pub fn text(&self, end: &str) -> String {
        let file = self.index.files.iter().find(|file| file.path.ends_with(end));
        self.read(file.unwrap_or_else(|| panic!("no {end} in {}", self.dir.display())))
    }

    pub fn json(&self, end: &str) -> Value {
        serde_json::from_str(&self.text(end)).unwrap()
    }

    /// Has its dates lie this much further back, but not its times on the boot clock.
    pub fn dated_back(mut self, seconds: u64) -> Self {
        self.index.date += i64::try_from(seconds).unwrap();
        self
    }

    /// Plants its files with nothing changed, as they are found after a reboot.
    pub fn plant_as_it_is(&self) {
        for file in &self.index.files {
            file.plant(&self.read(file));
        }
    }

    /// Plants its files, and starts a container or a process for each that its records name.
    pub fn plant(&self, sim: &Sim) -> Planted {
        people::add();
        let image = LazyCell::new(|| sim.bundle());
        let bundles =
            BTreeMap::from_iter(self.bundle_ids().map(|id| (id.into(), twin(&image, id))));
        let containers = self.start_containers(sim, &bundles);
        // Today's programs have set up the containers, and must remember nothing of that.
        sh("rm -rf /run/rungpu /var/lib/rungpu; install -d -m 3775 -g rungpu /run/rungpu/leases");
        sh("install -m 660 -g rungpu /dev/null /run/rungpu/leases/lock");
        if self.release != "d7a9cc6" {
            sh("install -d -m 3775 -g rungpu /run/rungpu/ended");
        }
        let [date, uptime] =
            ["date +%s", "cut -d. -f1 /proc/uptime"].map(|clock| sh(clock).parse::<i64>().unwrap());
        let mut planted = Planted {
            bundles,
            containers,
            processes: BTreeMap::new(),
            date_shift: date - AGE - self.index.date,
            uptime_shift: uptime - AGE - self.index.uptime,
        };
        for file in &self.index.files {
            planted.add(file, &self.read(file));
        }
        planted
    }

    fn read(&self, file: &Stored) -> String {
        let short = file.path.strip_prefix(file.path.ancestors().nth(2).unwrap()).unwrap();
        fs::read_to_string(self.dir.join(short)).unwrap()
    }

    fn bundle_ids(&self) -> impl Iterator<Item = &str> {
        self.index.files.iter().filter_map(|file| {
            file.path.to_str()?.strip_prefix("/run/sim/bundles/")?.strip_suffix("/config.json")
        })
    }

    /// Each can open the GPUs that its records list.
    fn start_containers(
        &self,
        sim: &Sim,
        bundles: &BTreeMap<String, Bundle>,
    ) -> BTreeMap<String, Running> {
        let mut gpus_of: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for file in self.index.files.iter().filter(|file| file.is_live_record()) {
            let record: Value = serde_json::from_str(&self.read(file)).unwrap();
            if !record["life"]["cgroup"].is_null() {
                let uuids = Vec::<String>::deserialize(&record["devices"]).unwrap();
                gpus_of.entry(record["id"].as_str().unwrap().into()).or_default().extend(uuids);
            }
        }
        let start = |(id, uuids): (String, BTreeSet<String>)| {
            let list =
                if uuids.is_empty() { "none".into() } else { Vec::from_iter(uuids).join(",") };
            let bundle = bundles[&id].clone();
            let bundle =
                if sim.host.amd.is_empty() { bundle.gpus(&list) } else { bundle.amd(&list) };
            (id, bundle.sleeper(Way::Shim))
        };
        gpus_of.into_iter().map(start).collect()
    }
}

/// One that has its root where the stored `config.json` expects it.
fn twin(image: &Bundle, id: &str) -> Bundle {
    let bundle = image.twin(id);
    let (from, to) = (bundle.rootfs.display(), bundle.dir.display());
    sh(&format!("mkdir {to}/rootfs; mount --bind {from} {to}/rootfs"));
    bundle
}

impl Stored {
    fn is_live_record(&self) -> bool {
        let dirs = ["/run/rungpu/leases", "/run/rungpu/containers"];
        !self.link && dirs.iter().any(|dir| self.path.starts_with(dir))
    }

    fn plant(&self, text: &str) {
        if self.link {
            link(&self.path, text)
        } else {
            write(&self.path, text)
        }
        lchown(&self.path, Some(self.uid), Some(self.uid)).unwrap();
    }
}

impl Planted {
    /// Has the one process of the scene go on with this command.
    pub fn go_on_with(&mut self, line: &str) -> Outcome {
        let (_, mut process) = self.processes.pop_first().unwrap();
        writeln!(process.stdin.take().unwrap(), "{line}").unwrap();
        finish(process)
    }

    /// Ends all that are outside of containers.
    pub fn end_processes(&mut self) {
        while let Some((_, process)) = self.processes.pop_first() {
            drop(finish(process));
        }
    }

    fn add(&mut self, file: &Stored, text: &str) {
        let has_clocks =
            file.path.starts_with("/run/rungpu") || file.path.ends_with("closures.json");
        let Some(mut json) = serde_json::from_str(text).ok().filter(|_| has_clocks) else {
            return file.plant(text);
        };
        self.move_clocks(&mut json);
        let mut path = file.path.clone();
        if file.is_live_record() {
            self.bring_to_life(&mut json, file.uid);
            if path.starts_with("/run/rungpu/containers") {
                path.set_file_name(json["life"]["processes"][0]["pid"].to_string());
            }
        }
        let file = Stored { path: self.with_arrival_moved(&path), ..*file };
        file.plant(&json.to_string());
        if !file.link {
            let shift = if file.mtime < FIRST_DATE { self.uptime_shift } else { self.date_shift };
            let time = UNIX_EPOCH + Duration::from_secs((file.mtime + shift).try_into().unwrap());
            File::open(&file.path).unwrap().set_modified(time).unwrap();
        }
    }

    fn move_clocks(&self, json: &mut Value) {
        match json {
            Value::Array(items) => items.iter_mut().for_each(|item| self.move_clocks(item)),
            Value::Object(fields) => {
                for (key, value) in fields {
                    match (key.as_str(), value.as_i64()) {
                        ("since" | "until" | "date", Some(date)) => {
                            *value = (date + self.date_shift).into();
                        }
                        ("secs", Some(time)) => *value = (time + self.uptime_shift).into(),
                        ("boot", _) => *value = sh("cat /proc/sys/kernel/random/boot_id").into(),
                        _ => self.move_clocks(value),
                    }
                }
            }
            _ => {}
        }
    }

    /// A waiter's name has the nanoseconds from the boot to its arrival.
    fn with_arrival_moved(&self, path: &Path) -> PathBuf {
        let Some((start, rest)) = path.to_str().unwrap().split_once(".waiting-") else {
            return path.into();
        };
        let (arrival, end) = rest.split_once('.').unwrap();
        let arrival = arrival.parse::<i64>().unwrap() + self.uptime_shift * 1_000_000_000;
        format!("{start}.waiting-{arrival}.{end}").into()
    }

    fn bring_to_life(&mut self, record: &mut Value, uid: u32) {
        let container =
            record["id"].as_str().and_then(|id| self.containers.get(id)).map(Running::pid);
        if let Some(pid) = record.pointer_mut("/terms/container_pid") {
            *pid = json!(container);
        }
        let life = &mut record["life"];
        life["pid_namespace"] = fs::metadata("/proc/self/ns/pid").unwrap().ino().into();
        let is_containers = !life["cgroup"].is_null();
        if is_containers {
            let cgroup = Path::new("/sys/fs/cgroup").join(life["cgroup"]["path"].as_str().unwrap());
            life["cgroup"]["inode"] = fs::metadata(cgroup).unwrap().ino().into();
        }
        for process in life["processes"].as_array_mut().unwrap() {
            let pid = match is_containers {
                true => container.unwrap(),
                false => self.process_for(process["pid"].as_u64().unwrap(), uid),
            };
            let start: u64 = sh(&format!("cut -d' ' -f22 /proc/{pid}/stat")).parse().unwrap();
            *process = json!({"pid": pid, "start": start});
        }
    }

    fn process_for(&mut self, old_pid: u64, uid: u32) -> u64 {
        let start = || {
            let mut shell = command("sh -c");
            spawn(shell.arg("read line; eval \"$line\"").uid(uid).gid(uid).stdin(Stdio::piped()))
        };
        self.processes.entry(old_pid).or_insert_with(start).id().into()
    }
}
