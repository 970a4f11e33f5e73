//! A container, and the ways of starting it that are compared.

use std::fs;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::common::sim::{self, Bundle, LIBDIR, Library, Sim, Way, sh, write};
use crate::common::{time_call, time_life};

pub struct Case {
    /// Plain runc, the shim, the hook alone, the floor, and perhaps other runtimes.
    pub contenders: Vec<Contender>,
}

pub struct Contender {
    image: Bundle,
    pub way: Way,
    cache: Mutex<Option<Vec<u8>>>,
}

/// A container's own overlay on the image, as an engine makes one for each.
pub struct Fresh(pub Bundle);

impl Case {
    pub fn new(sim: &Sim, variables: &[&str], libraries: u32, others: &[&str]) -> Self {
        let image = variables.iter().fold(sim.bundle(), |bundle, variable| bundle.env(variable));
        add_libraries(&image, libraries);
        let [plain, shim, hook] =
            [Way::Plain, Way::Shim, Way::Hook].map(|way| Contender::new(image.clone(), way));
        let floor = shim.floor();
        let other = |path: &&str| Contender::new(image.clone().runtime(path), Way::Plain);
        let others = Vec::from_iter(others.iter().map(other));
        // One that left the work undone would look fast.
        for rival in [&hook, &floor].into_iter().chain(&others) {
            assert_eq!(rival.gives(), shim.gives());
        }
        Self { contenders: [plain, shim, hook, floor].into_iter().chain(others).collect() }
    }

    pub fn plain(&self) -> &Contender {
        &self.contenders[0]
    }

    pub fn shim(&self) -> &Contender {
        &self.contenders[1]
    }
}

fn add_libraries(image: &Bundle, count: u32) {
    Library::new("lib0000000.so.1", "").install("/run/template");
    let mut bytes = fs::read("/run/template").unwrap();
    let at = bytes.windows(10).position(|name| name == b"lib0000000").unwrap();
    for name in (0..count).map(|number| format!("lib{number:07}")) {
        bytes[at..at + 10].copy_from_slice(name.as_bytes());
        fs::write(image.path(&format!("{LIBDIR}/{name}.so.1.0")), &bytes).unwrap();
    }
    image.build_step("ldconfig");
}

impl Contender {
    fn new(image: Bundle, way: Way) -> Self {
        Self { image, way, cache: Mutex::new(None) }
    }

    pub fn fresh(&self, id: &str) -> Fresh {
        let bundle = self.image.twin(id).edit(|spec| spec["root"]["path"] = "rootfs".into());
        let (lower, dir) = (self.image.rootfs.display(), bundle.dir.display());
        sh(&format!(
            "cd {dir}; mkdir rootfs upper work
             mount -t overlay -o lowerdir={lower},upperdir=upper,workdir=work image rootfs"
        ));
        bundle.run_command(self.way, "true");
        Fresh(bundle)
    }

    /// The time of a whole life. Two releases would spoil each other's cache of the host, so each
    /// contender gets its own back first.
    pub fn life(&self) -> Duration {
        const CACHE: &str = "/run/rungpu/host";
        let mut own = self.cache.lock().unwrap();
        if let Some(bytes) = &*own {
            fs::write(CACHE, bytes).unwrap();
        }
        let time = time_life(&self.fresh("once").0, self.way);
        *own = fs::read(CACHE).ok();
        time
    }

    /// For calls that need no overlay.
    pub fn as_for(&self, id: &str) -> Bundle {
        let mut bundle = self.image.clone();
        bundle.id = id.into();
        bundle
    }

    pub fn many_at_once(&self) -> Duration {
        let fresh: Vec<Fresh> = (0..32).map(|n| self.fresh(&format!("many{n}"))).collect();
        let start = Instant::now();
        std::thread::scope(|scope| {
            for Fresh(bundle) in &fresh {
                let calls = ["create", "start", "delete --force"];
                scope.spawn(move || calls.map(|call| time_call(bundle, self.way, call)));
            }
        });
        start.elapsed()
    }

    /// The same container from `floor.c`, which is handed the bundle as the shim left it and the
    /// steps that `explain` lists.
    fn floor(&self) -> Self {
        let (program, plan) = (sim::floor(), self.image.dir.join("steps"));
        let report = sh(&format!("rungpuctl explain --json {}", self.image.dir.display()));
        let report: Value = serde_json::from_str(&report).unwrap();
        let line = |step: &Value| {
            let words = ["action", "path", "source"].map(|key| step[key].as_str().unwrap_or("-"));
            words.join(" ") + "\n"
        };
        let steps = report["steps"].as_array().into_iter().flatten();
        write(&plan, steps.filter(|step| step["action"] != "device").map(line).collect::<String>());

        let edited = self.fresh("edited");
        edited.0.output(self.way, "true");
        let image = self.image.twin(&format!("{}-floor", self.image.id)).edit(|spec| {
            *spec = edited.0.spec();
            if let Some(hook) = spec.pointer_mut("/hooks/prestart/0") {
                *hook = json!({"path": program, "args": ["floor", "hook", plan]});
            }
        });
        Self::new(image.runtime(program.to_str().unwrap()), Way::Plain)
    }

    fn gives(&self) -> String {
        let fresh = self.fresh("checked");
        fresh.0.start(self.way, "gpus; probe load libcuda.so.1").unwrap().finish().stdout
    }
}

impl Drop for Fresh {
    fn drop(&mut self) {
        sh(&format!("umount {0}/rootfs; rm -r {0}", self.0.dir.display()));
    }
}
