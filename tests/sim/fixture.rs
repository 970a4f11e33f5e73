//! The stand-in programs and libraries, compiled once and kept in `target/sim`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::shell::{command, copy, run};

/// Compiles the files in `c/` that match `pattern`, unless that has been done with these arguments.
pub fn compile(compiler: &str, pattern: &str, arguments: &[String]) -> PathBuf {
    let sources = files_matching(pattern);
    let mut sum = DefaultHasher::new();
    (compiler, arguments).hash(&mut sum);
    for file in sources.iter().chain(&files_matching("**/*.h")) {
        std::fs::read(file).unwrap().hash(&mut sum);
    }
    let built = PathBuf::from(format!("/run/keep/{:016x}", sum.finish()));
    if !built.exists() {
        // Tests beside this one may be building it too.
        let temporary = tempfile::NamedTempFile::new_in("/run/keep").unwrap().into_temp_path();
        let mut compiler = command(&format!("{compiler} -O1 -Wall -Wextra -Werror -o"));
        run(compiler.arg(&temporary).args(sources).args(arguments)).success();
        run(command("chmod 755").arg(&temporary)).success();
        temporary.persist(&built).unwrap();
    }
    built
}

fn files_matching(pattern: &str) -> Vec<PathBuf> {
    let dir = glob::Pattern::escape(super::source_dir().to_str().unwrap());
    glob::glob(&format!("{dir}/c/{pattern}")).unwrap().map(Result::unwrap).collect()
}

/// A library whose `sim_identity` the probe prints.
#[derive(Clone, Default)]
pub struct Library {
    pub soname: String,
    pub identity: String,
    pub needs: Vec<String>,
    pub is_32_bit: bool,
    /// The JSON of a forward-compatibility note.
    pub note: Option<String>,
}

impl Library {
    pub fn new(soname: &str, identity: &str) -> Self {
        Self { soname: soname.into(), identity: identity.into(), ..Self::default() }
    }

    pub fn install(&self, path: impl AsRef<Path>) {
        copy(self.build(), path);
    }

    fn build(&self) -> PathBuf {
        let mut arguments = vec![
            format!("-DIDENTITY={:?}", self.identity),
            format!("-Wl,--no-as-needed,-soname,{}", self.soname),
        ];
        arguments.extend(self.is_32_bit.then(|| "-m32".into()));
        // Once for the assembler, and once for C.
        arguments.extend(self.note.iter().map(|note| format!("-DNOTE={:?}", format!("{note:?}"))));
        for soname in &self.needs {
            let needed = Self { is_32_bit: self.is_32_bit, ..Self::new(soname, "") };
            arguments.push(needed.build().display().to_string());
        }
        compile("cc -shared -fPIC -nostdlib -Wl,-z,noseparate-code", "library.c", &arguments)
    }
}
