//! No two modules import each other, directly or through others. Only a `mod.rs` and its own
//! children may.
//!
//! Each import is followed through re-exports to the module that has the item. It then counts at the
//! place where the two paths part: between two files, two directories, or one of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::LazyLock;

use regex_lite::Regex;

const CRATES: [&str; 3] = ["src", "crates/runtime/src", "crates/linux/src"];

static USE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?m)^(?:pub )?use ([^;]+);").unwrap());
static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"as \w+|\w+|[{},]").unwrap());

/// The names on the way from a crate's root.
type Path = Vec<String>;
/// The source of each module.
type Crate = BTreeMap<Path, String>;
/// For each module, those beside it that it imports.
type Imports = BTreeMap<Path, BTreeSet<Path>>;

fn read_crate(dir: &str) -> Crate {
    let mut modules = Crate::new();
    for file in glob::glob(&format!("{dir}/**/*.rs")).unwrap().map(Result::unwrap) {
        let name = file.strip_prefix(dir).unwrap().with_extension("");
        let mut path = Path::from_iter(name.iter().map(|part| part.to_str().unwrap().into()));
        path.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
        modules.insert(path, fs::read_to_string(file).unwrap());
    }
    modules
}

/// `a::{b, c::{self, d}}` as `a::b`, `a::c` and `a::c::d`.
fn leaves(tree: &str) -> Vec<Path> {
    let mut leaves = Vec::new();
    let mut groups = vec![Path::new()];
    let mut path = Path::new();
    for token in TOKEN.find_iter(&format!("{tree},")) {
        match token.as_str() {
            "{" => groups.push(path.clone()),
            end @ ("," | "}") => {
                if Some(&path) != groups.last() {
                    path.pop_if(|last| last == "self");
                    leaves.push(path);
                }
                if end == "}" {
                    groups.pop();
                }
                path = groups.last().unwrap().clone();
            }
            word if word.starts_with("as ") => {}
            word => path.push(word.into()),
        }
    }
    leaves
}

/// `None` for a path into another crate.
fn absolute(code: &Crate, from: &[String], path: &[String]) -> Option<Path> {
    match path.split_first()? {
        (first, rest) if first == "crate" => Some(rest.to_vec()),
        (first, rest) if first == "super" => {
            let parent = from.split_last()?.1;
            absolute(code, parent, rest).or_else(|| Some([parent, rest].concat()))
        }
        _ => code.contains_key(&[from, &path[..1]].concat()).then(|| [from, path].concat()),
    }
}

/// The module that has the item at this path.
fn home(code: &Crate, path: &[String]) -> Path {
    let length = (0..=path.len()).rfind(|length| code.contains_key(&path[..*length])).unwrap();
    let (module, rest) = path.split_at(length);
    for found in USE.captures_iter(&code[module]) {
        assert!(!found[1].contains('*') || !found[0].starts_with("pub"), "name each export");
        for leaf in leaves(&found[1]).iter().filter(|leaf| leaf.last() == rest.first()) {
            if let Some(origin) = absolute(code, module, leaf).filter(|origin| origin != path) {
                return home(code, &origin);
            }
        }
    }
    module.to_vec()
}

/// All that a module names in its own crate.
fn named_by(code: &Crate, module: &Path) -> Vec<Path> {
    let uncommented = Regex::new("//.*").unwrap().replace_all(&code[module], "");
    let (own, tests) = uncommented.split_once("\nmod tests {").unwrap_or((&uncommented, ""));
    let of_tests = [module, &["tests".to_owned()][..]].concat();
    let mention =
        Regex::new(r"(?m)^ *(?:pub )?use ([^;]+);|\b((?:crate|super)(?:::\w+)+)").unwrap();
    let mut named = Vec::new();
    for (from, text) in [(module, own), (&of_tests, tests)] {
        for found in mention.captures_iter(text) {
            let tree = found.get(1).or(found.get(2)).unwrap().as_str();
            let paths = leaves(tree).into_iter().filter_map(|leaf| absolute(code, from, &leaf));
            named.extend(paths.filter(|_| !tree.ends_with("super::*")));
        }
    }
    named
}

fn imports(code: &Crate) -> Imports {
    let mut imports = Imports::new();
    for module in code.keys() {
        for path in named_by(code, module) {
            // Through its own parent's name, a module could reach every sibling unseen.
            assert!(!module.starts_with(&path), "{module:?} imports {path:?}, which it is in");
            let home = home(code, &path);
            let common = module.iter().zip(&home).take_while(|(a, b)| a == b).count();
            if let (Some(from), Some(to)) = (module.get(..=common), home.get(..=common)) {
                imports.entry(from.to_vec()).or_default().insert(to.to_vec());
            }
        }
    }
    imports
}

/// Each import that lies on a circle.
fn circles(code: &Crate) -> Vec<String> {
    let imports = imports(code);
    let mut found = Vec::new();
    for (from, targets) in &imports {
        for to in targets {
            let mut reached = BTreeSet::new();
            let mut next = vec![to];
            while let Some(module) = next.pop() {
                if reached.insert(module) {
                    next.extend(imports.get(module).into_iter().flatten());
                }
            }
            if reached.contains(from) {
                found.push(format!("{} -> {}", from.join("::"), to.join("::")));
            }
        }
    }
    found
}

fn sample(files: &[(&str, &str)]) -> Crate {
    let module = |&(path, source): &(&str, &str)| {
        (path.split_terminator('/').map(String::from).collect(), source.into())
    };
    files.iter().map(module).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    for dir in CRATES {
        let code = read_crate(dir);
        assert!(!imports(&code).is_empty(), "no import was found in {dir}");
        let circles = circles(&code);
        assert!(circles.is_empty(), "in {dir}:\n{}", circles.join("\n"));
    }
}

#[test]
fn a_circle_is_found_behind_a_re_export_and_across_directories() {
    let re_exported = sample(&[
        ("", ""),
        ("a", "pub use one::One;\npub use two::{Two as Second, Two};"),
        ("a/one", "use super::{Two};"),
        ("a/two", "fn f() { crate::a::One::new() }"),
    ]);
    assert_eq!(circles(&re_exported), ["a::one -> a::two", "a::two -> a::one"]);

    let across = sample(&[
        ("", ""),
        ("a", ""),
        ("a/low", ""),
        ("a/high", "use crate::{b::{self, B}, c};"),
        ("b", "use crate::a::low;"),
        ("c", ""),
    ]);
    assert_eq!(circles(&across), ["a -> b", "b -> a"]);
}

#[test]
fn a_parent_and_its_children_may_import_each_other() {
    let code = sample(&[("", ""), ("a", "use child::Child;"), ("a/child", "use super::Parent;")]);
    assert!(circles(&code).is_empty());
}

#[test]
fn the_linux_crate_has_no_word_of_gpus() {
    let word = Regex::new(r"(?i)\b(gpus?|nvidia|amd|cuda|nvml)\b").unwrap();
    for (module, source) in read_crate("crates/linux/src") {
        assert_eq!(word.find(&source).map(|word| word.as_str()), None, "in {module:?}");
    }
}
