//! Commands and files, in one line each.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

#[derive(Debug)]
#[must_use]
pub struct Outcome {
    pub ok: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Self {
            ok: output.status.success(),
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Outcome {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ok, "failed with {:?}:\n{}\n{}", self.code, self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts a failure with no output but one error, which has all of `parts` in it.
    #[track_caller]
    pub fn refusal(self, parts: &[&str]) {
        // runc adds a warning of its own where cgroup v2 has no memory controller.
        let lines =
            self.stderr.lines().filter(|line| !line.contains("unable to get oom kill count"));
        let alone = lines.count() == 1 && self.stderr.contains("rungpu: ");
        assert!(!self.ok && self.stdout.is_empty() && alone, "not a one-line refusal: {self:#?}");
        // runc quotes what a hook says.
        let said = self.stderr.replace("\\\"", "\"");
        for part in parts {
            assert!(said.contains(part), "no {part:?} in: {}", self.stderr);
        }
    }
}

/// A command from words without quoting.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null());
    command
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).into()
}

/// Starts a command whose outcome is asked for later, with [`finish`].
pub fn spawn(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

/// The output of a script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    run(command("sh -ec").arg(script)).success()
}

/// Creates a file, with its directories, in the place of whatever is there.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::write(make_room(path.as_ref()), contents).unwrap();
}

pub fn link(path: impl AsRef<Path>, target: impl AsRef<Path>) {
    std::os::unix::fs::symlink(target, make_room(path.as_ref())).unwrap();
}

pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let from = from.as_ref();
    fs::copy(from, make_room(to.as_ref())).unwrap_or_else(|e| panic!("{}: {e}", from.display()));
}

fn make_room(path: &Path) -> &Path {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    path
}

/// The limit only keeps a broken test from hanging.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The words that run a command as an ordinary user, with a home and a runtime directory.
pub fn as_user(uid: u32, group: Option<u32>) -> String {
    sh(&format!("mkdir -p /run/user && install -d -m 700 -o {uid} -g {uid} /run/user/{uid}"));
    let groups = group.map_or("--clear-groups".into(), |group| format!("--groups={group}"));
    format!(
        "setpriv --reuid={uid} --regid={uid} {groups} env HOME=/run/user/{uid} \
         XDG_RUNTIME_DIR=/run/user/{uid}"
    )
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
