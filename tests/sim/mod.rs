//! A simulated GPU host, on which the unmodified programs run under the real runtimes.
//!
//! ```ignore
//! Host::with_minors(&[2, 0]).run(|sim| {
//!     let bundle = sim.bundle().env("NVIDIA_VISIBLE_DEVICES=0");
//!     assert_eq!(bundle.output(Way::Shim, "gpus"), "2");
//! });
//! ```
//!
//! `run` starts the test again in a sandbox, so the closure is root on a machine of its own and
//! can change any path on it. See `docs/testing.md`.

// Each program that includes this uses a part of it.
#![allow(dead_code, unused_imports, clippy::unwrap_used)]

pub mod amd;
mod bundle;
pub mod cri;
mod driver;
pub mod emulated;
pub mod engines;
pub mod fence;
mod fixture;
mod hardware;
mod image;
mod installed;
mod machine;
mod outsiders;
pub mod people;
pub mod platforms;
pub mod schedulers;
mod shell;

use std::cell::Cell;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use serde_json::{Value, json};

pub use bundle::{Bundle, Running, Way};
pub use driver::{LIBDIR, Layout, stand_in_nvml};
pub use fixture::Library;
pub use hardware::{Gpu, Health, NVSWITCH, majors};
pub use image::Libc;
pub use machine::{Machine, System};
pub use shell::{
    Outcome, as_user, assert_has, command, finish, link, run, sh, spawn, wait_until, write,
};

pub const VERSION: &str = "550.54.14";
/// Says which of a test's calls of [`Host::run`] this process is in the sandbox for.
const INSIDE: &str = "RUNGPU_SIM_CALL";
/// In the place of `~/.docker`, which can choose another daemon.
const DOCKER_CONFIG: &str = "/run/sim/docker-client";

#[derive(Clone, Copy, Debug)]
pub enum Cgroups {
    V1,
    V2,
    /// v2, with systemd as pid 1.
    Systemd,
}

/// The description of a machine.
#[derive(Clone)]
pub struct Host {
    pub gpus: Vec<Gpu>,
    /// The version of the kernel module, or `None` for a machine without the driver.
    pub version: Option<&'static str>,
    /// As NVML gives it: 12040 is 12.4.
    pub cuda: u32,
    pub layout: Layout,
    pub cgroups: Cgroups,
    pub nvml_delay: Duration,
    /// Whether persistence mode is on.
    pub is_persistent: bool,
    /// AMD's cards, in the order in which the driver has found them. All else here is of NVIDIA's.
    pub amd: Vec<amd::Card>,
    /// Whether the kernel modules are emulated, so that the makers' own programs run.
    pub is_emulated: bool,
}

/// A machine that is running.
pub struct Sim {
    pub host: Host,
    bundles: Cell<u32>,
}

impl Host {
    pub fn with_gpus(count: u32) -> Self {
        Self::with_minors(&Vec::from_iter(0..count))
    }

    /// GPU `n` gets the device minor `minors[n]`.
    pub fn with_minors(minors: &[u32]) -> Self {
        Self {
            gpus: (0..).zip(minors).map(|(index, &minor)| Gpu::new(index, minor)).collect(),
            version: Some(VERSION),
            cuda: 12040,
            layout: Layout::Installer,
            cgroups: Cgroups::V2,
            nvml_delay: Duration::ZERO,
            is_persistent: false,
            amd: Vec::new(),
            is_emulated: false,
        }
    }

    pub fn without_driver() -> Self {
        Self { version: None, ..Self::with_gpus(0) }
    }

    /// Only AMD's cards, of which the first has the render minor 128.
    pub fn with_amd(count: u32) -> Self {
        Self::without_driver().and_amd(count)
    }

    /// Adds AMD's cards, whose render minors follow those of NVIDIA's.
    pub fn and_amd(self, count: u32) -> Self {
        let first = self.gpus.iter().map(|gpu| 129 + gpu.minor).max().unwrap_or(128);
        let amd = (0..count).map(|number| amd::Card::mi210(number, first + number)).collect();
        Self { amd, ..self }
    }

    pub fn with_amd_cards(cards: impl IntoIterator<Item = amd::Card>) -> Self {
        Self { amd: cards.into_iter().collect(), ..Self::without_driver() }
    }

    pub fn cgroups(self, cgroups: Cgroups) -> Self {
        Self { cgroups, ..self }
    }

    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub fn driver(self, version: &'static str, cuda: u32) -> Self {
        Self { version: Some(version), cuda, ..self }
    }

    pub fn gpu(mut self, index: usize, change: impl FnOnce(&mut Gpu)) -> Self {
        change(&mut self.gpus[index]);
        self
    }

    /// Runs a part of a test on this machine. A test can have several such parts.
    pub fn run(self, part: impl FnOnce(&mut Sim)) {
        thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
        let call = CALLS.replace(CALLS.get() + 1).to_string();
        match env::var(INSIDE) {
            Ok(chosen) if chosen == call => {
                installed::show_only_listed_programs();
                part(&mut self.boot());
            }
            Ok(_) => {}
            Err(_) => {
                let test = std::thread::current().name().unwrap().to_owned();
                let only_this = ["--exact", &test, "--include-ignored", "--nocapture"];
                let outcome = run(self.sandbox(&call).args(only_this));
                let passed = outcome.ok && outcome.stdout.contains("1 passed");
                assert!(
                    passed,
                    "part {call}, in the sandbox:\n{}\n{}",
                    outcome.stdout, outcome.stderr
                );
                outcome.stderr.lines().for_each(|line| println!("{line}"));
            }
        }
    }

    /// The same for the whole of a program that is not a test. It keeps this machine's programs,
    /// since a benchmark may be told to run one.
    pub fn main(self, body: impl FnOnce(&mut Sim) -> bool) -> ExitCode {
        let ok = match env::var(INSIDE) {
            Ok(_) => body(&mut self.boot()),
            Err(_) => self.sandbox("0").args(env::args_os().skip(1)).status().unwrap().success(),
        };
        if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }

    fn sandbox(&self, call: &str) -> Command {
        let fixtures = target_dir().join("sim");
        std::fs::create_dir_all(&fixtures).unwrap();
        let mut sandbox = Command::new(source_dir().join("sandbox"));
        sandbox.arg(format!("{:?}", self.cgroups).to_lowercase()).arg(fixtures);
        sandbox.arg(env::current_exe().unwrap()).env(INSIDE, call);
        for name in installed::VARIABLES.split_whitespace() {
            sandbox.env_remove(name);
        }
        sandbox.env("DOCKER_CONFIG", DOCKER_CONFIG);
        sandbox
    }

    fn boot(self) -> Sim {
        installed::show_only_listed_settings();
        write(format!("{DOCKER_CONFIG}/config.json"), "{}");
        for program in ["rungpu", "rungpu-hook", "rungpuctl"] {
            let installed = Path::new("/usr/local/bin").join(program);
            write(&installed, "");
            run(command("mount --bind").arg(profile_dir().join(program)).arg(installed)).success();
        }
        hardware::mount_kernel_views();
        if !self.amd.is_empty() {
            amd::mount_kernel_views();
        }
        if let Some(version) = self.version {
            driver::install(version, self.layout);
        }
        hardware::show(&self);
        hardware::make_nodes(&self);
        if self.is_emulated {
            emulated::load_module(&self);
        }
        Sim { host: self, bundles: Cell::new(0) }
    }
}

impl Sim {
    /// A new bundle with this machine's glibc, laid out as Debian does it.
    pub fn bundle(&self) -> Bundle {
        match self.host.is_emulated {
            true => emulated::bundle(self),
            false => self.bundle_with(Libc::Host),
        }
    }

    pub fn bundle_with(&self, libc: Libc) -> Bundle {
        let number = self.bundles.replace(self.bundles.get() + 1);
        let bundle = Bundle::new(&format!("c{number}"), libc);
        if let Some(first) = self.host.amd.iter().flat_map(|card| &card.minors).min() {
            image::show_amd_gpus(&bundle.rootfs, *first);
        }
        bundle
    }

    /// Changes what the kernel and NVML report, as a failure or a reloaded module would.
    pub fn change(&mut self, change: impl FnOnce(&mut Host)) {
        change(&mut self.host);
        hardware::show(&self.host);
    }

    /// Changes only what NVML says of a GPU, and in one step, so that programs may be running.
    pub fn set_health(&mut self, index: usize, health: Health) {
        self.host.gpus[index].health = health;
        write("/run/sim/nvml.next", hardware::for_nvml(&self.host));
        std::fs::rename("/run/sim/nvml.next", "/run/sim/nvml").unwrap();
    }

    /// Replaces the driver's files, and leaves the loaded module as it is.
    pub fn replace_driver_files(&self, version: &str) {
        driver::remove(self.host.version.unwrap(), self.host.layout);
        driver::install(version, self.host.layout);
    }

    /// Puts a libcuda that runs kernels in the place of the one that only loads. See `c/cuda.c`.
    pub fn install_cuda(&self, defines: &str) {
        let version = self.host.version.unwrap();
        let mut arguments =
            vec![format!("-DVERSION={version:?}"), "-Wl,-soname,libcuda.so.1".into()];
        arguments.extend(defines.split_whitespace().map(String::from));
        let built = fixture::compile("cc -shared -fPIC", "cuda.c", &arguments);
        let libdir = if let Layout::Elsewhere(dir) = self.host.layout { dir } else { LIBDIR };
        shell::copy(built, format!("{libdir}/libcuda.so.{version}"));
    }

    pub fn config(&self, text: &str) {
        write("/etc/rungpu/config.toml", text);
    }

    pub fn uuid(&self, index: usize) -> &str {
        &self.host.gpus[index].uuid
    }

    /// In the order of their indexes.
    pub fn amd_gpus(&self) -> Vec<amd::Gpu> {
        amd::gpus(&self.host.amd)
    }

    /// `rungpuctl status --json`.
    pub fn status(&self) -> Value {
        serde_json::from_str(&sh("rungpuctl status --json")).unwrap()
    }

    /// The state of each GPU, with blanks between them.
    pub fn states(&self) -> String {
        self.column("gpus", "state")
    }

    /// One field of each item in a list of the status, with blanks between them.
    pub fn column(&self, list: &str, field: &str) -> String {
        let status = self.status();
        let items = status[list].as_array().unwrap().iter();
        items.map(|item| item[field].as_str().unwrap_or("-")).collect::<Vec<_>>().join(" ")
    }

    /// How often NVML has been initialised.
    pub fn nvml_loads(&self) -> u64 {
        std::fs::metadata("/run/sim/nvml-loads").unwrap().len()
    }
}

/// The rule of a spec that allows a device which is no GPU.
pub fn other_device(minor: u32, access: &str) -> Value {
    let major = majors::OTHER;
    json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": access})
}

/// The words that run a command as on a kernel that lacks these system calls.
pub fn without_calls(calls: &[libc::c_long]) -> String {
    let numbers: Vec<String> = calls.iter().map(|number| number.to_string()).collect();
    format!("{} {} --", fixture::compile("cc", "deny.c", &[]).display(), numbers.join(" "))
}

/// The words that run a command as on a kernel with `net.core.bpf_jit_harden=2`.
pub fn with_hardened_bpf() -> String {
    format!(
        "env LD_PRELOAD={}",
        fixture::compile("cc -shared -fPIC", "hardened.c", &["-ldl".into()]).display()
    )
}

/// The words that run a command whose forked children never finish exiting.
pub fn with_slow_exit() -> String {
    format!("env LD_PRELOAD={}", fixture::compile("cc -shared -fPIC", "slow_exit.c", &[]).display())
}

/// The stand-in for `nvidia-smi`, built to be run by this dynamic loader.
pub fn interpreted_by(loader: &str) -> PathBuf {
    fixture::compile("cc -no-pie", "smi.c", &[format!("-Wl,--dynamic-linker={loader}")])
}

/// A shim and a hook that leave out all but the kernel's work. See `c/floor.c`.
pub fn floor() -> PathBuf {
    fixture::compile("cc", "floor.c", &[])
}

/// Something that `make test` downloads into the target directory, such as an old glibc.
/// Without it the test is skipped aloud, and fails in CI.
pub fn downloaded(name: &str) -> Option<PathBuf> {
    use std::io::Write;
    let path = target_dir().join("downloads").join(name);
    if !path.exists() {
        let message = format!(
            "{} is missing: install micromamba, and run the tests with `make`",
            path.display()
        );
        assert!(env::var_os("CI").is_none(), "{message}");
        // The test harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("\nSKIPPED: {message}\n").as_bytes()).unwrap();
    }
    path.exists().then_some(path)
}

fn source_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim")
}

/// That of the profile, such as `target/debug`, of which we are in `deps` or `examples`.
fn profile_dir() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

pub fn target_dir() -> PathBuf {
    profile_dir().parent().unwrap().to_owned()
}
