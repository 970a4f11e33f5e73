//! A shared library of the host.

use std::path::{Path, PathBuf};

use rungpu_linux::elf::{Abi, Object};
use rungpu_linux::tree::Node;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Library {
    /// The name of the file itself: `libcuda.so.550.54.14`.
    pub name: String,
    /// On the host, without links.
    pub path: PathBuf,
    pub abi: Abi,
    pub soname: String,
    /// The SONAMEs that it is linked to. Discovery keeps only other parts of the driver.
    pub needed: Vec<String>,
    /// Whether it is here because the config adds it.
    pub added: bool,
    /// The directory that it must have in the container, if not that of the image's libraries.
    pub home: Option<PathBuf>,
}

impl Library {
    /// The name without `.so` and the version: `libcuda`.
    pub fn stem(&self) -> &str {
        self.name.split(".so").next().unwrap_or_default()
    }

    /// The library at a path on the host.
    pub fn at(path: &Path) -> Option<Self> {
        let node = Node::at(rustix::fs::CWD, path).ok()?;
        Self::of(&node, node.host_path().ok()?).filter(|library| library.name.contains(".so"))
    }

    pub fn of(node: &Node, path: PathBuf) -> Option<Self> {
        let file = node.open().ok()??;
        let object = Object::open(&file)?;
        let names = object.names()?;
        let name = path.file_name()?.to_str()?.to_owned();
        Some(Self {
            abi: object.abi,
            soname: names.soname.unwrap_or_else(|| name.clone()),
            needed: names.needed,
            added: false,
            home: None,
            name,
            path,
        })
    }
}
