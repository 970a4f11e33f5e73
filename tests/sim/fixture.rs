//! The stand-in programs and libraries, compiled once and kept in `target/sim`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::shell::{command, copy, run};

/// Compiles `c/<source>`, unless that has been done with these arguments.
pub fn compile(compiler: &str, source: &str, arguments: &[String]) -> PathBuf {
    let source = super::source_dir().join("c").join(source);
    let mut sum = DefaultHasher::new();
    (compiler, std::fs::read(&source).unwrap(), arguments).hash(&mut sum);
    let built = PathBuf::from(format!("/run/keep/{:016x}", sum.finish()));
    if !built.exists() {
        // Tests beside this one may be building it too.
        let temporary = tempfile::NamedTempFile::new_in("/run/keep").unwrap().into_temp_path();
        let mut compiler = command(&format!("{compiler} -O1 -Wall -Wextra -Werror -o"));
        run(compiler.arg(&temporary).arg(source).args(arguments)).success();
        run(command("chmod 755").arg(&temporary)).success();
        temporary.persist(&built).unwrap();
    }
    built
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
