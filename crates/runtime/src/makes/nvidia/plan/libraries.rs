//! Which libraries a container gets, and under which names.

use std::path::Path;

use rungpu_linux::elf::Abi;

use super::{Access, Image, Inputs, Step, excludes, table, wants};
use crate::driver::Library;
use crate::request::Capabilities;

/// Those that the capabilities call for, and those that they are linked to.
pub fn choose<'a>(inputs: &Inputs<'a>) -> Vec<&'a Library> {
    let usable = |library: &&Library| {
        let runs = library.abi == Abi::NATIVE
            || library.abi == Abi::I386 && wants(inputs, Capabilities::COMPAT32);
        runs && !excludes(inputs, Path::new(&library.name))
    };
    let libraries = inputs.host.libraries.iter().filter(usable);
    let (mut chosen, mut rest): (Vec<_>, Vec<_>) =
        libraries.partition(|library| wants(inputs, table::given_to(library)));
    let mut next = 0;
    while let Some(&user) = chosen.get(next) {
        let needed = |l: &mut &Library| l.abi == user.abi && user.needed.contains(&l.soname);
        chosen.extend(rest.extract_if(.., needed));
        next += 1;
    }
    chosen
}

/// The names that programs load a library by: its SONAME, and the one that linkers use.
pub fn loader_names(library: &Library) -> Vec<String> {
    let mut names = vec![library.soname.clone(), format!("{}.so", library.stem())];
    names.dedup();
    // A host that says where a library goes also lists the further links to it.
    names.truncate(if library.home.is_some() { 1 } else { 2 });
    names
}

pub fn steps(chosen: &[&Library], image: &Image) -> Vec<Step> {
    let mut steps = Vec::new();
    for library in chosen {
        let (libdir, link_dir) = (image.dir_of(library), image.link_dir_for(library.abi));
        let file = libdir.join(&library.name);
        steps.push(Step::bind(&library.path, &file, Access::ReadOnly));
        for name in loader_names(library) {
            // `.so` goes through the SONAME, as it does wherever a linker made it.
            let next = if name == library.soname { &library.name } else { &library.soname };
            if name != library.name {
                steps.push(Step::link(libdir.join(&name), next, &library.path));
            }
            if link_dir != libdir {
                steps.push(Step::link(link_dir.join(&name), &file, &library.path));
            }
            let others = image.other_libdirs.iter().filter(|_| library.abi == Abi::NATIVE);
            steps.extend(
                others.map(|dir| Step::link(dir.join(&name), &file, &library.path).optional()),
            );
        }
        for (_, alias) in table::ALIASES.iter().filter(|alias| alias.0 == library.stem()) {
            steps.push(Step::link(libdir.join(alias), &file, &library.path).optional());
        }
    }
    steps
}

/// Makes the path at which the host has one of the chosen libraries lead to it in the container.
pub fn alias(path: &Path, chosen: &[&Library], image: &Image) -> Option<Step> {
    let named = |l: &&&Library| {
        l.abi == Abi::NATIVE && (path.ends_with(&l.soname) || path.ends_with(&l.name))
    };
    let library = chosen.iter().find(named)?;
    let libdir = image.dir_of(library);
    (path.parent()? != libdir).then(|| Step::link(path, libdir.join(&library.name), &library.path))
}
