//! Does each operation to the real programs, and reads what they say.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::checks::{Broken, Checked, ensure};
use super::logins;
use super::make::Make;
use super::operation::{
    Activity, Asker, Config, Gpus, Limit, Name, Operation, Request, Wanted, Way, all_gpus, list,
};
use super::process::{self, Process};
use super::rules::Model;
use crate::sim::{
    Bundle, Cgroups, Health, Sim, command, engines, fence, run, sh, wait_until, write,
};

pub struct Driver<'a> {
    sim: &'a mut Sim,
    make: Make,
    /// Each GPU's UUID and minor.
    gpus: Vec<(String, u32)>,
    image: Bundle,
    pub processes: BTreeMap<Name, Process>,
    /// What each `run` has put into `RUNGPU_LEASE`.
    lease_keys: BTreeMap<Name, String>,
    /// A shell of each of [`logins::USERS`], on a host with the units.
    logins: BTreeMap<&'static str, Process>,
    /// What rungpu calls each process without a lease.
    pub outsiders: BTreeMap<Name, String>,
}

impl<'a> Driver<'a> {
    pub fn new(sim: &'a mut Sim, make: Make) -> Self {
        engines::add_nvidias_names();
        sh("sed -i '/^staff:/d' /etc/group; echo staff:x:2998:ann >>/etc/group");
        let mut logins = BTreeMap::new();
        if let Cgroups::Systemd = sim.host.cgroups {
            fence::install(sim);
            for (number, user) in logins::USERS.into_iter().enumerate() {
                let words = with_script(&fence::login(user), &process::script("open-gpus"));
                let mut shell = Process::spawn(Name { letter: 'l', number }, &words);
                shell.read_line().unwrap();
                logins.insert(user, shell);
            }
        } else {
            sh("echo ann:x:3001:3001::/:/bin/sh >>/etc/passwd");
        }
        let script = process::script("gpus");
        let image = sim.bundle().edit(|spec| spec["process"]["args"] = json!(["sh", "-c", script]));
        let gpus = make.gpus(sim);
        Self {
            sim,
            make,
            gpus,
            image,
            processes: BTreeMap::new(),
            lease_keys: BTreeMap::new(),
            logins,
            outsiders: BTreeMap::new(),
        }
    }

    /// Makes the host what a new [`Model`] takes it to be.
    pub fn reset(&mut self) {
        for name in Vec::from_iter(self.processes.keys().copied()) {
            self.forget(name);
        }
        wait_until("nothing of the last sequence is at work", process::all_sleep);
        sh("rm -rf /run/rungpu /var/lib/rungpu");
        for gpu in all_gpus() {
            self.make.set_health(self.sim, gpu, Health::Sound);
            self.make.set_outsider(self.sim, gpu, None);
        }
        self.set_activity(&all_gpus(), Activity::Busy);
        self.configure(&Config::default());
    }

    fn has_units(&self) -> bool {
        !self.logins.is_empty()
    }

    fn configure(&self, config: &Config) {
        let has_fence = config.has_fence && self.has_units();
        write_config(&Config { has_fence, ..config.clone() }, self.make);
        self.update_fence();
    }

    fn update_fence(&self) {
        if self.has_units() {
            sh("rungpuctl warm");
        }
    }

    /// The GPUs that a login of that user's can open. `None` on a host without the units.
    pub fn look_as(&mut self, user: &str) -> Option<Gpus> {
        Some(indexes(&self.logins.get_mut(user)?.look().unwrap()))
    }

    /// Kills what is left of it, and deletes its container as an engine would.
    pub fn forget(&mut self, name: Name) {
        self.processes.remove(&name);
        if name.letter == 'c' {
            drop(run(&mut command(&format!("runc delete --force {name}"))));
        }
    }

    /// `model` is as it was before the operation. This does not wait for a request's answer.
    pub fn perform(&mut self, operation: &Operation, model: &Model) -> Checked {
        let make = self.make;
        let admin = |arguments: String| {
            if model.refuses(operation) {
                refused(&arguments)
            } else {
                rungpuctl(&arguments).map(drop)
            }
        };
        match operation {
            Operation::Ask(request) => {
                let process = Process::spawn(request.name, &self.words_for(request));
                self.processes.insert(request.name, process);
            }
            Operation::Detach { container, gpus } => {
                let gpus = gpus.as_ref().map(|gpus| make.names(gpus)).unwrap_or_default();
                admin(format!("detach {container} {gpus}"))?;
            }
            Operation::Stop(name) => self.process(*name).stop(),
            Operation::Kill(name) if model.is_waiting(*name) || model.is_run(*name) => {
                self.process(*name).signal_group(Signal::KILL);
            }
            Operation::Kill(name) => drop(sh(&format!("runc kill {name} KILL"))),
            Operation::Interrupt(name) => self.process(*name).signal_group(Signal::INT),
            Operation::Orphan(name) => self.process(*name).kill_first(),
            Operation::Evict(name) => admin(format!("evict {name}"))?,
            Operation::EvictOwner(owner) => admin(format!("evict --owner {}", owner.0))?,
            Operation::Extend(name, limit) => {
                admin(format!("extend {name} --time {}s", limit.seconds()))?;
            }
            Operation::Shorten(name, limit) => {
                admin(format!("extend {name} --time {}s --shorten", limit.seconds()))?;
            }
            Operation::Suspend(name) => self.process(*name).signal_group(Signal::STOP),
            Operation::EvictSlurmJob(name) => {
                let parts = model.parts(model.holders[name].job).map(|(name, _)| name.to_string());
                put_into_slurm_job(&Vec::from_iter(parts), model.step);
                admin(format!("evict --job {}", model.step))?;
            }
            Operation::Enforce => enforce(model)?,
            Operation::EnforceInOutage => {
                sh("sed -i 's/^staff:/gone:/' /etc/group");
                let enforced = enforce(model);
                sh("sed -i 's/^gone:/staff:/' /etc/group");
                enforced?;
            }
            Operation::BeginSlot(gpu) => begin_slot(&self.gpus[*gpu].0),
            Operation::SetActivity(gpus, activity) => self.set_activity(gpus, *activity),
            Operation::Drain(gpu) => admin(format!("drain {}", make.name(gpu)))?,
            Operation::Reserve(gpu, owner) => {
                admin(format!("reserve {} --for {} --time 6h", make.name(gpu), owner.0))?;
            }
            Operation::Book(gpu, owner) => {
                let from = Limit::UntilSlot.seconds();
                admin(format!(
                    "reserve {} --for {} --from {from}s --time 6h",
                    make.name(gpu),
                    owner.0
                ))?;
            }
            Operation::Resume(gpu) => admin(format!("resume {}", make.name(gpu)))?,
            Operation::ResumeFor(gpu, owner) => {
                admin(format!("resume {} --for {}", make.name(gpu), owner.0))?
            }
            Operation::Configure(config) => self.configure(config),
            Operation::Lose(gpu) => self.set_health(*gpu, Health::SilentlyLost)?,
            Operation::Recover(gpu) => self.set_health(*gpu, Health::Sound)?,
            Operation::Occupy(name, gpu) => self.occupy(*name, *gpu, model),
            Operation::Vacate(gpu) => {
                self.process(model.gpus[*gpu].outsider.unwrap()).kill_first();
                make.set_outsider(self.sim, *gpu, None);
            }
        }
        if operation.changes_settings() {
            wake_waiters();
        }
        Ok(())
    }

    pub fn process(&mut self, name: Name) -> &mut Process {
        self.processes.get_mut(&name).unwrap()
    }

    /// Reads the line with which a request says that it was served.
    pub fn greet(&mut self, request: &Request) {
        let line = self.process(request.name).read_line().unwrap_or_default();
        if let Asker::Run { .. } = request.asker {
            let (_, key) = line.split_once(' ').unwrap();
            self.lease_keys.insert(request.name, key.into());
        }
    }

    /// The GPUs that a container or a confined `run` can open, or that another has given its command. `None` if it has
    /// ended.
    pub fn look(&mut self, name: Name) -> Option<Gpus> {
        let line = self.process(name).look()?;
        if name.letter == 'r' && self.has_units() {
            return Some(indexes(line.split(' ').next().unwrap()));
        }
        let items = line.split(' ').next().unwrap().split(',').filter(|item| *item != "none");
        let gpu = |item: &str| match item.parse::<u32>() {
            Ok(minor) => self.gpus.iter().position(|(_, its)| *its == minor).unwrap(),
            Err(_) => self.index_of(item),
        };
        Some(items.map(gpu).collect())
    }

    pub fn index_of(&self, uuid: &str) -> usize {
        let index = self.gpus.iter().position(|(its, _)| its == uuid);
        index.unwrap_or_else(|| panic!("{uuid:?} is no GPU"))
    }

    fn words_for(&self, request: &Request) -> Vec<String> {
        let Request { name, wanted, .. } = request;
        let wait = if request.waits { "forever" } else { "0" };
        let time = request.time.map(|it| format!("--time {}s", it.seconds())).unwrap_or_default();
        match request.asker {
            Asker::Container { way, owner } => {
                self.container(request, way, &format!("RUNGPU_OWNER={}", owner.0), wait)
            }
            Asker::Joiner { way, run } => self.container(
                request,
                way,
                &format!("RUNGPU_LEASE={}", self.lease_keys[&run]),
                wait,
            ),
            Asker::Run { owner } => {
                let (user, gpus) = if self.has_units() {
                    (fence::login(&owner.key()), "$(open-gpus)")
                } else {
                    (format!("RUNGPU_OWNER={}", owner.0), "$RUNGPU_ASSIGNED")
                };
                let mut line = format!("{user} rungpuctl run --name {name}");
                match wanted {
                    Wanted::Count(count) => write!(line, " --count {count}"),
                    Wanted::Share(size) => write!(line, " --memory {size}GiB"),
                    _ => {
                        write!(line, " --gpus device={}", self.make.names(request.named().unwrap()))
                    }
                }
                .unwrap();
                if self.make == Make::AmdBesideNvidia && request.named().is_none() {
                    line += " --gpus amd:all";
                }
                let look = &format!("echo {gpus} $RUNGPU_LEASE");
                with_script(&format!("{line} {time} --wait {wait} --"), &process::script(look))
            }
            Asker::Attach { container, has_command } => {
                let gpus = match wanted {
                    Wanted::Count(count) => format!("--count {count}"),
                    _ => self.make.names(request.named().unwrap()),
                };
                let line = format!("rungpuctl attach {container} {gpus} {time} --wait {wait}");
                if has_command {
                    with_script(&format!("{line} --"), &process::script("echo none"))
                } else {
                    words(&line)
                }
            }
        }
    }

    /// Writes a container's bundle, and returns the words that start it.
    fn container(&self, request: &Request, way: Way, variable: &str, wait: &str) -> Vec<String> {
        let name = request.name;
        let mut bundle = self.image.twin(&name.to_string());
        bundle = bundle.env(variable).env(&format!("RUNGPU_WAIT={wait}"));
        bundle = match request.wanted {
            Wanted::Exclusive(_) => bundle.env("RUNGPU_HOLD=exclusive"),
            Wanted::Count(count) => bundle.env(&format!("RUNGPU_COUNT={count}")),
            // Under CDI `all` is a list, and a share is of each GPU in a list unless there is a count.
            Wanted::Share(size) if way == Way::Cdi => {
                bundle.count(1).env(&format!("RUNGPU_MEMORY={size}GiB"))
            }
            Wanted::Share(size) => bundle.env(&format!("RUNGPU_MEMORY={size}GiB")),
            Wanted::Nothing | Wanted::Named(_) | Wanted::WholeRun => bundle,
        };
        if let Some(limit) = request.time {
            bundle = bundle.env(&format!("RUNGPU_TIME={}s", limit.seconds()));
        }
        let devices = match request.named() {
            Some(gpus) => list(gpus),
            None if request.wanted == Wanted::Nothing => "none".into(),
            None => "all".into(),
        };
        let gpus = request.named().cloned().unwrap_or_else(all_gpus);
        let minors = Vec::from_iter(gpus.iter().map(|gpu| self.gpus[*gpu].1));
        bundle = match way {
            Way::Nodes => self.make.with_nodes(bundle, &minors),
            _ => self.make.with_list(bundle, &devices),
        };
        // Only NVIDIA has that command.
        let way = if way == Way::Configure && self.make != Make::Nvidia { Way::Hook } else { way };

        let target = format!("--bundle {} {name}", bundle.dir.display());
        let script = match way {
            Way::ShimRun | Way::Nodes => format!("exec rungpu run {target}"),
            Way::ShimCreate => format!("rungpu create {target} && rungpu start {name}"),
            Way::Hook => {
                let hook = json!({"path": "/usr/local/bin/rungpu-hook", "args": ["rungpu-hook", "prestart"]});
                bundle.push(&["hooks", "prestart"], hook);
                format!("exec runc run {target}")
            }
            Way::HookByHand => format!(
                "runc create {target} && runc state {name} | rungpu-hook prestart && runc start {name}"
            ),
            Way::Cdi => {
                self.make.with_cdi(bundle, &minors);
                format!("exec runc run {target}")
            }
            Way::Configure => {
                // `configure` finds the bundle just above the root.
                let root = bundle.dir.join("rootfs").display().to_string();
                let image = self.image.rootfs.display();
                sh(&format!("[ -d {root} ] || {{ mkdir {root}; mount --bind {image} {root}; }}"));
                let pid_file = bundle.dir.join("pid").display().to_string();
                bundle.edit(|spec| spec["root"]["path"] = "rootfs".into());
                format!(
                    "runc create --pid-file {pid_file} {target} && nvidia-container-cli configure \
                     --device={devices} --compute --utility --pid=$(cat {pid_file}) {root} && \
                     runc start {name}"
                )
            }
        };
        with_script("", &script)
    }

    /// Each GPU has a user of its own, so that two processes are never taken for one job.
    fn occupy(&mut self, name: Name, gpu: usize, model: &Model) {
        let user = format!("setpriv --reuid {}", outsiders_owner(gpu));
        let mut process = Process::spawn(name, &with_script(&user, &process::script("echo none")));
        process.read_line().unwrap();
        self.make.set_outsider(self.sim, gpu, Some(process.pid()));
        self.outsiders.insert(name, format!("sh[{}]", process.pid()));
        self.processes.insert(name, process);
        if !model.queue.is_empty() {
            // A waiter may go by what the driver has said within the last second.
            std::thread::sleep(Duration::from_millis(1050));
            self.sim.forget_readings();
        }
    }

    fn set_activity(&self, gpus: &Gpus, activity: Activity) {
        for gpu in gpus {
            self.make.set_activity(self.sim, *gpu, activity);
        }
    }

    fn set_health(&mut self, gpu: usize, health: Health) -> Checked {
        self.make.set_health(self.sim, gpu, health);
        // Such a change leaves no trace until someone asks the driver.
        rungpuctl("list")?;
        self.update_fence();
        Ok(())
    }
}

/// What `open-gpus` has printed.
fn indexes(list: &str) -> Gpus {
    list.split(',').filter(|item| *item != "none").map(|item| item.parse().unwrap()).collect()
}

pub fn outsiders_owner(gpu: usize) -> String {
    (3010 + gpu).to_string()
}

fn enforce(model: &Model) -> Checked {
    if model.has_short_limit() {
        // The `status` that ended the last step has taken the first sample of activity.
        std::thread::sleep(Duration::from_millis(1050) * Limit::Short.seconds());
    }
    rungpuctl("enforce").map(drop)
}

/// Gives the leases of these holders the number that a start under Slurm would have.
fn put_into_slurm_job(holders: &[String], number: usize) {
    for path in sh("ls -d /run/rungpu/leases/*.held-*").lines() {
        edit_json(path, |record| {
            if holders.iter().any(|name| record["label"] == *name) {
                record["terms"]["slurm_job"] = number.into();
            }
        });
    }
}

/// Moves the start of the GPU's booking into the past.
fn begin_slot(uuid: &str) {
    edit_json("/var/lib/rungpu/closures.json", |stored| {
        for booking in stored["bookings"].as_array_mut().unwrap() {
            if booking["gpu"] == uuid {
                booking["from"] = booking["made"].clone();
            }
        }
    });
}

/// A waiter may read the file at any moment, or remove a dead record.
fn edit_json(path: &str, change: impl FnOnce(&mut Value)) {
    let Ok(text) = fs::read_to_string(path) else { return };
    let old: Value = serde_json::from_str(&text).unwrap();
    let mut new = old.clone();
    change(&mut new);
    if new != old {
        let next = std::path::Path::new(path).with_file_name("next");
        write(&next, new.to_string());
        fs::rename(next, path).unwrap();
    }
}

/// The output of a command that must succeed.
fn rungpuctl(arguments: &str) -> Result<String, Broken> {
    let outcome = run(&mut command(&format!("rungpuctl {arguments}")));
    ensure!(outcome.ok, "an admin's command succeeds", "`{arguments}` says: {}", outcome.stderr);
    Ok(outcome.stdout)
}

/// Runs a command that must fail, and say why.
fn refused(arguments: &str) -> Checked {
    let outcome = run(&mut command(&format!("rungpuctl {arguments}")));
    let is_refused = outcome.code == Some(1) && outcome.stderr.contains("rungpu: ");
    ensure!(is_refused, "what the rules forbid is refused", "`{arguments}` gives {outcome:?}");
    Ok(())
}

/// What `status`, `usage` or `history` says.
pub fn report(command: &str) -> Result<Value, Broken> {
    Ok(serde_json::from_str(&rungpuctl(&format!("{command} --json"))?).unwrap())
}

fn write_config(config: &Config, make: Make) {
    let order = if config.is_fair { "fair" } else { "arrival" };
    let pool = make.names(&config.pool);
    let mut text = make.config().to_owned();
    writeln!(text, "[allocator]\ngrace = 0\nmax-wait = '1d'\norder = '{order}'\npool = '{pool}'")
        .unwrap();
    writeln!(text, "fence = {}", config.has_fence).unwrap();
    let span = |limit: Limit| format!("'{}s'", limit.seconds());
    for (owners, quota) in [("@staff", config.anns_quota), ("*", config.others_quota)] {
        writeln!(text, "[[quota]]\nowners = ['{owners}']").unwrap();
        for (key, value) in [
            ("max-gpus", quota.max_gpus.map(|count| count.to_string())),
            ("max-time", quota.max_time.map(span)),
            ("max-idle", quota.max_idle.map(span)),
        ] {
            if let Some(value) = value {
                writeln!(text, "{key} = {value}").unwrap();
            }
        }
    }
    // A waiter may read it at any moment.
    write("/etc/rungpu/next", text);
    fs::rename("/etc/rungpu/next", "/etc/rungpu/config.toml").unwrap();
}

/// A waiter notices new settings by a timer of some seconds, and until then nobody can say which it
/// goes by. A byte in its FIFO has it look now, so it has noticed once it sleeps again.
fn wake_waiters() {
    for entry in fs::read_dir("/run/rungpu/leases").into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_fifo())
            && let Ok(fifo) = fs::File::options().read(true).write(true).open(entry.path())
        {
            rustix::io::write(fifo, b"!").unwrap();
        }
    }
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn with_script(line: &str, script: &str) -> Vec<String> {
    let mut words = words(line);
    words.extend(["sh", "-c", script].map(String::from));
    words
}
