//! A client's command line, and whether a container could have come of it.
//!
//! A command must always fit the container that it has made. So only what Docker stores as it was
//! typed is compared, and every other flag is passed over.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use crate::oci::engine::docker::Created;

/// The flags that take no value, before the command of `docker` or of Compose.
const GLOBAL_SWITCHES: &[&str] = &[
    "D",
    "debug",
    "tls",
    "tlsverify",
    "all-resources",
    "compatibility",
    "dry-run",
    "no-ansi",
    "verbose",
];
/// The same for `docker run`.
const RUN_SWITCHES: &[&str] = &[
    "d",
    "detach",
    "i",
    "interactive",
    "t",
    "tty",
    "P",
    "publish-all",
    "q",
    "quiet",
    "disable-content-trust",
    "init",
    "no-healthcheck",
    "oom-kill-disable",
    "privileged",
    "read-only",
    "rm",
    "sig-proxy",
    "use-api-socket",
];
/// The commands of Compose that start containers.
const STARTING: &[&str] = &["up", "run", "start", "restart", "scale", "watch"];

#[derive(Debug)]
pub enum Command {
    Run(Run),
    Compose(Compose),
}

#[derive(Debug, Default)]
pub struct Run {
    image: String,
    /// Without any, the container has the image's.
    arguments: Vec<String>,
    name: Option<String>,
    user: Option<String>,
    is_detached: bool,
    has_tty: bool,
    variables: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    /// The host's directories, from `-v`.
    bound: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Compose {
    project: Option<String>,
    /// The project's directory, or where the search for it begins.
    dir: PathBuf,
    /// Whether it looks for its file in the directories above.
    searches: bool,
    /// Whether it is `compose run`.
    makes_one_off: bool,
}

/// The variables that stand in for Compose's flags.
#[derive(Default)]
pub struct ComposeVariables<'a> {
    project: Option<&'a str>,
    file: Option<&'a str>,
}

/// A flag's name without dashes, and its value, which for a bare switch is `true`.
type Flag<'a> = (&'a str, &'a str);

impl<'a> ComposeVariables<'a> {
    pub fn of(variables: &BTreeMap<&str, &'a str>) -> Self {
        let filled = |name| variables.get(name).copied().filter(|value| !value.is_empty());
        let file = filled("COMPOSE_FILE").and_then(|files| files.split(':').next());
        Self { project: filled("COMPOSE_PROJECT_NAME"), file }
    }
}

impl Command {
    /// `None` unless it is one that starts containers.
    pub fn parse(words: &[&str], compose_variables: &ComposeVariables) -> Option<Self> {
        let is_program = |word: &str, name: &str| Path::new(word).ends_with(name);
        match words {
            [program, rest @ ..] if is_program(program, "docker") => {
                match split_flags(rest, GLOBAL_SWITCHES).1 {
                    ["run", rest @ ..] | ["container", "run", rest @ ..] => {
                        Run::parse(rest).map(Self::Run)
                    }
                    _ => None,
                }
            }
            [program, rest @ ..] if is_program(program, "docker-compose") => {
                Compose::parse(rest, compose_variables).map(Self::Compose)
            }
            _ => None,
        }
    }

    pub fn fits(&self, container: &Created) -> bool {
        match self {
            Self::Run(run) => run.fits(container),
            Self::Compose(compose) => compose.fits(container),
        }
    }
}

impl Run {
    fn parse(words: &[&str]) -> Option<Self> {
        let (flags, rest) = split_flags(words, RUN_SWITCHES);
        let (image, arguments) = rest.split_first()?;
        let arguments = arguments.iter().map(|&word| word.to_owned()).collect();
        let mut run = Self { image: (*image).to_owned(), arguments, ..Self::default() };
        for (name, value) in flags {
            let filled = || Some(value.to_owned()).filter(|value| !value.is_empty());
            match name {
                "name" => run.name = filled(),
                "u" | "user" => run.user = filled(),
                "d" | "detach" => run.is_detached = is_true(value),
                "t" | "tty" => run.has_tty = is_true(value),
                "e" | "env" => set(&mut run.variables, value),
                "l" | "label" => set(&mut run.labels, value),
                "v" | "volume" => {
                    if let Some((source, _)) = value.split_once(':')
                        && source.starts_with('/')
                    {
                        run.bound.push(clean(Path::new(source)));
                    }
                }
                _ => {}
            }
        }
        Some(run)
    }

    fn fits(&self, container: &Created) -> bool {
        let config = &container.config;
        let name = container.name.trim_start_matches('/');
        let has_name = match &self.name {
            Some(given) => given.trim_start_matches('/') == name,
            // Docker makes one up, of two words.
            None => name.contains('_'),
        };
        let has_variable = |(key, value): (&String, &String)| {
            let mut variables = config.env.iter().flatten();
            variables.any(|variable| variable.split_once('=') == Some((key, value)))
        };
        self.image == config.image
            && has_name
            && !container.is_service()
            && (self.arguments.is_empty() || config.cmd.as_ref() == Some(&self.arguments))
            && self.is_detached != container.is_attached()
            && self.has_tty == config.tty
            && self.user.as_ref().is_none_or(|user| *user == config.user)
            && self.variables.iter().all(has_variable)
            && self.labels.iter().all(|(key, value)| container.label(key) == Some(value))
            && self.bound.iter().all(|source| container.mounts(source))
    }
}

impl Compose {
    fn parse(words: &[&str], compose_variables: &ComposeVariables) -> Option<Self> {
        let (mut flags, mut rest) = split_flags(words, GLOBAL_SWITCHES);
        // As a plugin it gets the whole of Docker's command line.
        if let ["compose", own @ ..] = rest {
            (flags, rest) = split_flags(own, GLOBAL_SWITCHES);
        }
        let verb = *rest.first().filter(|verb| STARTING.contains(verb))?;
        let values = |names: &'static [&str]| {
            flags.iter().filter(|(name, _)| names.contains(name)).map(|(_, value)| *value)
        };
        let project = values(&["p", "project-name"]).next_back().or(compose_variables.project);
        let file = values(&["f", "file"]).next().or(compose_variables.file);
        let given_dir = values(&["project-directory"]).next_back().map(Path::new);
        let dir = given_dir.or_else(|| Path::new(file?).parent());
        Some(Self {
            project: project.map(str::to_owned),
            dir: dir.map(Path::to_owned).unwrap_or_default(),
            searches: file.is_none(),
            makes_one_off: verb == "run",
        })
    }

    /// Makes its paths absolute.
    pub fn run_from(&mut self, working_dir: &Path) {
        self.dir = clean(&working_dir.join(&self.dir));
    }

    fn fits(&self, container: &Created) -> bool {
        let Some(dir) = container.label("com.docker.compose.project.working_dir") else {
            return false;
        };
        let has_dir =
            if self.searches { self.dir.starts_with(dir) } else { self.dir == Path::new(dir) };
        let project = container.label("com.docker.compose.project");
        // `compose run` also starts the services that its own depends on.
        has_dir
            && self.project.as_deref().is_none_or(|given| Some(given) == project)
            && (self.makes_one_off || container.is_service())
    }
}

/// Reads flags as Go's pflag does, up to the first word that is none. A flag that is not among
/// `switches` takes a value.
fn split_flags<'a, 'w>(
    mut words: &'w [&'a str],
    switches: &[&str],
) -> (Vec<Flag<'a>>, &'w [&'a str]) {
    let mut flags = Vec::new();
    while let [word, rest @ ..] = words
        && word.starts_with('-')
        && *word != "-"
    {
        words = rest;
        let (name, value) = match word.strip_prefix("--") {
            Some("") => break,
            Some(long) => match long.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (long, None),
            },
            None => split_letters(&word[1..], switches, &mut flags),
        };
        match (value, words) {
            (Some(value), _) => flags.push((name, value)),
            (None, _) if switches.contains(&name) => flags.push((name, "true")),
            (None, [value, rest @ ..]) => {
                flags.push((name, value));
                words = rest;
            }
            (None, []) => {}
        }
    }
    (flags, words)
}

/// Adds the leading switches of a word like `-itv/a:/b` to `flags`. Returns its last flag, and the
/// value if that is in the same word.
fn split_letters<'a>(
    mut letters: &'a str,
    switches: &[&str],
    flags: &mut Vec<Flag<'a>>,
) -> (&'a str, Option<&'a str>) {
    loop {
        let (name, rest) = letters.split_at(letters.chars().next().map_or(0, char::len_utf8));
        if rest.is_empty() {
            return (name, None);
        }
        if let Some(value) = rest.strip_prefix('=') {
            return (name, Some(value));
        }
        if !switches.contains(&name) {
            return (name, Some(rest));
        }
        flags.push((name, "true"));
        letters = rest;
    }
}

fn is_true(value: &str) -> bool {
    ["1", "t", "true"].contains(&value.to_lowercase().as_str())
}

/// The last value for a key counts. A bare key has one that we do not know.
fn set(pairs: &mut BTreeMap<String, String>, pair: &str) {
    match pair.split_once('=') {
        Some((key, value)) => pairs.insert(key.to_owned(), value.to_owned()),
        None => pairs.remove(pair),
    };
}

/// Takes `.` and `..` out without looking at any file, as Go does.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(part);
        }
    }
    cleaned
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn fits(line: &str, container: &Created) -> bool {
        let words = Vec::from_iter(line.split(' '));
        let Some(mut command) = Command::parse(&words, &ComposeVariables::default()) else {
            return false;
        };
        if let Command::Compose(compose) = &mut command {
            compose.run_from(Path::new("/home/ann/lab/src"));
        }
        command.fits(container)
    }

    fn training() -> Created {
        Created::sample(
            r#"{"Image": "cuda", "Cmd": ["train", "-d"], "Env": ["SEED=1"], "Tty": true,
            "AttachStdout": true}"#,
        )
    }

    #[test]
    fn docker_run_fits_in_each_way_to_type_it() {
        for line in [
            "docker run -it cuda train -d",
            "/usr/bin/docker -D -H unix:///s --context=x container run --tty --gpus 1 -- cuda",
            "docker run -iteSEED=0 --env SEED=1 -e HOME --detach=false -d=0 cuda",
            "docker run --rm -tv /home/bob/../ann/:/work:ro -v data:/data --name bold_curie cuda",
        ] {
            assert!(fits(line, &training()), "{line}");
        }
        for line in [
            "docker run cuda",
            "docker run -td cuda",
            "docker run -t debian cuda",
            "docker run -t cuda train",
            "docker run -t --name mine cuda",
            "docker run -t -e SEED=2 cuda",
            "docker run -t -l a=b cuda",
            "docker run -t -u 7 cuda",
            "docker run -t -v /home/bob:/work cuda",
            "docker exec -t cuda",
        ] {
            assert!(!fits(line, &training()), "{line}");
        }
    }

    #[test]
    fn compose_fits_by_its_directory_and_project() {
        let service = Created::sample(
            r#"{"Labels": {"com.docker.compose.project": "lab", "com.docker.compose.oneoff": "False",
            "com.docker.compose.project.working_dir": "/home/ann/lab"}}"#,
        );
        for (words, expected) in [
            ("compose up -d", true),
            ("-D compose -p lab -f ../compose.yaml -f /srv/more.yaml up", true),
            ("--project-directory=/home/ann/lab -f /srv/compose.yaml run train", true),
            ("compose -f compose.yaml up", false),
            ("compose -p other up", false),
            ("compose logs -f", false),
        ] {
            assert_eq!(fits(&format!("docker-compose {words}"), &service), expected, "{words}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_flag_that_is_not_compared_hides_nothing_whatever_its_value(
            flag in "--(gpus|entrypoint|of-the-future)[ =]|-i?[wpm][ =]?",
            value in "[-=a-zé]{1,6}|--name|-d|cuda",
        ) {
            let line = format!("docker run {flag}{value} -t cuda train -d");
            prop_assert!(fits(&line, &training()));
        }

        #[test]
        fn no_words_make_it_panic(line in "docker(-compose)? (run |up )?[-= détv/:.]{0,24}") {
            fits(&line, &training());
        }
    }
}
