//! Bundles, and the ways of starting a container from one.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::image::{self, Libc};
use super::shell::{Outcome, as_user, command, link, run, wait_until, write};

const HOOK: &str = "/usr/local/bin/rungpu-hook";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// `rungpu run`.
    Shim,
    /// `rungpu create` and `rungpu start`, as engines do it.
    ShimCreate,
    /// `runc run`, with the hook at `prestart`.
    Hook,
    /// The same at `createRuntime`.
    CreateRuntime,
    /// `runc create`, the hook with the state on its stdin, and `runc start`.
    ByHand,
    /// `runc run`, and nothing of ours.
    Plain,
}

impl Way {
    pub const ALL: [Self; 5] =
        [Self::Shim, Self::ShimCreate, Self::Hook, Self::CreateRuntime, Self::ByHand];
    /// The shim, and the hook alone.
    pub const BOTH: [Self; 2] = [Self::Shim, Self::Hook];
}

#[derive(Clone)]
pub struct Bundle {
    /// The container's id.
    pub id: String,
    pub dir: PathBuf,
    pub rootfs: PathBuf,
    /// The runtime, and what runs it: a user's command, or a seccomp filter.
    runtime: String,
    wrapper: String,
}

impl Bundle {
    pub(super) fn new(id: &str, libc: Libc) -> Self {
        let dir = Path::new("/run/sim/bundles").join(id);
        let rootfs = dir.join("rootfs");
        image::build(&rootfs, &libc);
        run(command("runc spec --bundle").arg(&dir)).success();
        let bundle =
            Self { id: id.into(), dir, rootfs, runtime: "runc".into(), wrapper: String::new() };
        bundle.edit(|spec| {
            // What Docker gives, as far as the tests need it.
            let set = json!(["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_KILL", "CAP_MKNOD"]);
            spec["process"]["capabilities"] =
                json!({"bounding": set, "effective": set, "permitted": set});
            spec["process"]["terminal"] = false.into();
            spec["root"]["readonly"] = false.into();
        })
    }

    /// Another container from the same root file system.
    pub fn twin(&self, id: &str) -> Self {
        let twin = Self { id: id.into(), dir: self.dir.with_file_name(id), ..self.clone() };
        write(twin.spec_path(), self.spec().to_string());
        twin.edit(|spec| spec["root"]["path"] = json!(self.rootfs))
    }

    pub fn spec_path(&self) -> PathBuf {
        self.dir.join("config.json")
    }

    pub fn spec(&self) -> Value {
        serde_json::from_slice(&fs::read(self.spec_path()).unwrap()).unwrap()
    }

    pub fn edit(self, change: impl FnOnce(&mut Value)) -> Self {
        self.edit_in_place(change);
        self
    }

    fn edit_in_place(&self, change: impl FnOnce(&mut Value)) {
        let mut spec = self.spec();
        let before = spec.clone();
        change(&mut spec);
        if spec != before {
            fs::write(self.spec_path(), format!("{spec:#}")).unwrap();
        }
    }

    /// Appends `item` to the array that `keys` lead to.
    pub fn push(self, keys: &[&str], item: Value) -> Self {
        self.edit(|spec| push(spec, keys, item))
    }

    /// Appends a variable. An earlier one of that name stays, as it does under Docker.
    pub fn env(self, entry: &str) -> Self {
        self.push(&["process", "env"], entry.into())
    }

    pub fn gpus(self, list: &str) -> Self {
        self.env(&format!("NVIDIA_VISIBLE_DEVICES={list}"))
    }

    pub fn amd(self, list: &str) -> Self {
        self.env(&format!("AMD_VISIBLE_DEVICES={list}"))
    }

    pub fn count(self, count: u32) -> Self {
        self.env(&format!("RUNGPU_COUNT={count}"))
    }

    pub fn capabilities(self, list: &str) -> Self {
        self.env(&format!("NVIDIA_DRIVER_CAPABILITIES={list}"))
    }

    pub fn privileged(self) -> Self {
        self.push(&["process", "capabilities", "bounding"], "CAP_SYS_ADMIN".into())
    }

    /// Gives it a node of the host, as an engine's `--device` does.
    pub fn device(self, path: &str) -> Self {
        let number = fs::metadata(path).unwrap().rdev();
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let node = json!({"path": path, "type": "c", "major": major, "minor": minor});
        let rule =
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"});
        self.push(&["linux", "devices"], node).push(&["linux", "resources", "devices"], rule)
    }

    pub fn bind(self, source: &str, destination: &str) -> Self {
        self.push(
            &["mounts"],
            json!({"source": source, "destination": destination, "options": ["rbind"]}),
        )
    }

    /// Without a pid namespace of its own, its processes outlive its first.
    pub fn sharing_pids(self) -> Self {
        self.edit(|spec| {
            spec["linux"]["namespaces"].as_array_mut().unwrap().retain(|ns| ns["type"] != "pid")
        })
    }

    /// Maps `size` ids from `inside` to those from `outside`, which come to own the bundle.
    pub fn user_namespace(self, inside: u32, outside: u32, size: u32) -> Self {
        run(command(&format!("chown -hR {outside}:{outside}")).arg(&self.dir)).success();
        self.push(&["linux", "namespaces"], json!({"type": "user"})).edit(|spec| {
            let map = json!([{"containerID": inside, "hostID": outside, "size": size}]);
            (spec["linux"]["uidMappings"], spec["linux"]["gidMappings"]) = (map.clone(), map);
            spec["process"]["user"] = json!({"uid": inside, "gid": inside});
        })
    }

    /// Has the ordinary user `uid` run the container, and be `inside` in it.
    pub fn rootless(self, uid: u32, inside: u32) -> Self {
        let user = as_user(uid, None);
        let bundle = self.user_namespace(inside, uid, 1).wrapped(&user);
        bundle.edit(|spec| {
            spec["linux"].as_object_mut().unwrap().remove("resources");
            let mounts = spec["mounts"].as_array_mut().unwrap();
            mounts.retain(|mount| {
                !["devpts", "cgroup"].contains(&mount["type"].as_str().unwrap_or(""))
            });
        })
    }

    /// For the ways that do not go through the shim.
    pub fn runtime(self, runtime: &str) -> Self {
        Self { runtime: runtime.into(), ..self }
    }

    /// Puts these words before each command.
    pub fn wrapped(self, wrapper: &str) -> Self {
        Self { wrapper: wrapper.into(), ..self }
    }

    /// A path of the image, on the host.
    pub fn path(&self, path: &str) -> PathBuf {
        self.rootfs.join(path.trim_start_matches('/'))
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        write(self.path(path), contents);
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        link(self.path(path), target);
    }

    /// Runs a step of the image's build.
    #[track_caller]
    pub fn build_step(&self, script: &str) -> String {
        run(command("chroot").arg(&self.rootfs).args(["/bin/sh", "-ec", script])).success()
    }

    /// What `script` prints in a container that must start and succeed.
    #[track_caller]
    pub fn output(&self, way: Way, script: &str) -> String {
        let outcome = self.run(way, &format!("{script}\necho finished"));
        let Some(stdout) = outcome.stdout.strip_suffix("finished").filter(|_| outcome.ok) else {
            panic!("{way:?}: {outcome:#?}");
        };
        stdout.trim_end().to_owned()
    }

    /// Asserts that the container does not start, and that the error has all of `parts`.
    #[track_caller]
    pub fn refused(&self, way: Way, parts: &[&str]) {
        self.run(way, "echo started").refusal(parts);
    }

    pub fn run(&self, way: Way, script: &str) -> Outcome {
        if !matches!(way, Way::ShimCreate | Way::ByHand) {
            let outcome = run(&mut self.run_command(way, script));
            self.check_edits();
            return outcome;
        }
        self.start(way, script).map_or_else(|outcome| outcome, Running::finish)
    }

    /// `run`, for the caller to spawn.
    pub fn run_command(&self, way: Way, script: &str) -> Command {
        self.prepare(way, script);
        self.call(way, "run")
    }

    /// Starts a container that waits to be killed.
    #[track_caller]
    pub fn sleeper(&self, way: Way) -> Running {
        self.start(way, "exec sleep 600").unwrap()
    }

    /// Creates and starts the container, and leaves it running.
    pub fn start(&self, way: Way, script: &str) -> Result<Running, Outcome> {
        let container = self.create(way, script)?;
        if way == Way::ByHand {
            let hook = container.hook_by_hand();
            if !hook.ok {
                return Err(hook);
            }
        }
        run(&mut self.call(way, "start")).success();
        Ok(container)
    }

    pub fn create(&self, way: Way, script: &str) -> Result<Running, Outcome> {
        self.prepare(way, script);
        // The container keeps these, so a pipe would not end with `create`.
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(self.dir.join(name)).unwrap());
        let status = self.call(way, "create").stdout(stdout).stderr(stderr).status().unwrap();
        self.check_edits();
        match status.success() {
            true => Ok(Running { bundle: self.clone(), way }),
            false => Err(self.outcome(status)),
        }
    }

    /// Every bundle that the shim has edited must be a valid spec to `oci-spec`.
    fn check_edits(&self) {
        let text = fs::read_to_string(self.spec_path()).unwrap();
        if text.contains("--grant") {
            let spec = oci_spec::runtime::Spec::load(self.spec_path()).unwrap();
            #[allow(deprecated)]
            let ours = spec.hooks().as_ref().unwrap().prestart().as_ref().unwrap().last().unwrap();
            assert!(ours.path().ends_with("rungpu-hook"), "{ours:?}");
        }
    }

    fn prepare(&self, way: Way, script: &str) {
        self.edit_in_place(|spec| {
            spec["process"]["args"] = json!(["/bin/sh", "-ec", script]);
            let entry = json!({"path": HOOK, "args": ["rungpu-hook", "prestart"]});
            for (stage, wanted) in [("prestart", Way::Hook), ("createRuntime", Way::CreateRuntime)]
            {
                if let Some(Value::Array(hooks)) = spec.pointer_mut(&format!("/hooks/{stage}")) {
                    hooks.retain(|hook| *hook != entry);
                }
                if way == wanted {
                    push(spec, &["hooks", stage], entry.clone());
                }
            }
        });
    }

    /// A call of the runtime about this container.
    pub fn call(&self, way: Way, arguments: &str) -> Command {
        let program =
            if matches!(way, Way::Shim | Way::ShimCreate) { "rungpu" } else { &self.runtime };
        let mut call = command(&format!("{} {program} {arguments} {}", self.wrapper, self.id));
        call.current_dir(&self.dir);
        call
    }

    fn outcome(&self, status: std::process::ExitStatus) -> Outcome {
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| fs::read(self.dir.join(name)).unwrap());
        std::process::Output { status, stdout, stderr }.into()
    }
}

/// A container that exists. Dropping this deletes it.
pub struct Running {
    bundle: Bundle,
    way: Way,
}

impl Running {
    pub fn call(&self, arguments: &str) -> Command {
        self.bundle.call(self.way, arguments)
    }

    pub fn id(&self) -> &str {
        &self.bundle.id
    }

    pub fn state(&self) -> Value {
        serde_json::from_str(&run(&mut self.call("state")).success()).unwrap()
    }

    pub fn pid(&self) -> u64 {
        self.state()["pid"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn exec(&self, script: &str) -> String {
        run(self.call("exec").args(["/bin/sh", "-ec", script])).success()
    }

    pub fn kill(&self) {
        run(self.call("kill").arg("KILL")).success();
    }

    pub fn hook_by_hand(&self) -> Outcome {
        let state = self.bundle.dir.join("state.json");
        write(&state, self.state().to_string());
        let mut hook = command(&format!("{} {HOOK} prestart", self.bundle.wrapper));
        run(hook.stdin(Stdio::from(File::open(state).unwrap())))
    }

    /// Waits for it to end. Its exit status is not known.
    pub fn finish(self) -> Outcome {
        wait_until("the container has ended", || self.state()["status"] == "stopped");
        self.bundle.outcome(Default::default())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.call("delete --force").output();
    }
}

fn push(spec: &mut Value, keys: &[&str], item: Value) {
    let list = keys.iter().fold(spec, |value, key| &mut value[*key]);
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}
