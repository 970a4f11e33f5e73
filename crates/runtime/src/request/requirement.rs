//! Conditions on the driver and the GPU: `cuda>=12.8 brand=tesla,driver>=535`.
//!
//! A blank or `or` separates alternatives. A comma or `and` joins terms that must all hold.

use std::cmp::Ordering;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use super::Environment;
use crate::gpu::Vendor;
use crate::text::Quoted;
use crate::typed::Size;
use crate::version::Version;

/// The official CUDA images have values of about 3 KiB.
const MAX_LENGTH: usize = 32 << 10;
const MAX_VARIABLES: usize = 32;
const OPERATOR: [char; 4] = ['<', '>', '=', '!'];

#[derive(Clone, Debug)]
pub struct Requirement {
    /// The variable that it came from.
    pub origin: String,
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Debug)]
pub struct Alternative {
    pub text: String,
    /// Or why it is invalid. Images carry alternatives that only other tools understand, so
    /// that matters only when no other one holds.
    pub terms: Result<Vec<Term>, String>,
    /// Whether `or` stands before it, and not only a blank.
    follows_or: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    /// The outcomes of comparing the host's value to `value` that satisfy the term.
    accepts: &'static [Ordering],
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Cuda(Version),
    Driver(Version),
    Arch(Version),
    /// An architecture that has a name, such as `gfx90a`.
    Target(String),
    Brand(String),
    Memory(Size),
    Model(String),
    Profile(String),
}

/// What a requirement is checked against.
pub struct Facts<'a> {
    pub cuda: Option<&'a Version>,
    pub driver: &'a Version,
    /// With no GPU, every term about one holds.
    pub gpu: Option<GpuFacts<'a>>,
}

pub struct GpuFacts<'a> {
    pub arch: Option<&'a Version>,
    pub target: Option<&'a str>,
    pub brand: &'a str,
    pub memory: Option<u64>,
    pub model: &'a str,
    /// Empty for a whole GPU.
    pub profile: &'a str,
}

/// The `NVIDIA_REQUIRE_*` variables, and the CUDA version of a legacy image.
pub fn of_image(env: &Environment) -> Result<Vec<Requirement>> {
    // These values only feed a check. NVIDIA's toolkit starts a container whatever they are.
    let disabled = env.switch("NVIDIA_DISABLE_REQUIRE").inspect_err(|error| log::warn!("{error}"));
    if disabled.unwrap_or(false) {
        return Ok(Vec::new());
    }
    let mut requirements = Vec::new();
    for (name, value) in env.with_prefix("NVIDIA_REQUIRE_") {
        // That one lists files to mount on a Jetson.
        if !name.starts_with("NVIDIA_REQUIRE_JETPACK") {
            requirements.push(Requirement::parse(name, value)?);
        }
        ensure!(
            requirements.len() <= MAX_VARIABLES,
            "the container has more than {MAX_VARIABLES} NVIDIA_REQUIRE_* variables"
        );
    }
    if let Some(version) = env.legacy_cuda() {
        let numbers = version.trim_start_matches('v').split(['.', '-', '+']);
        let release = numbers.take(2).collect::<Vec<_>>().join(".");
        match Version::parse(&release) {
            Some(_) => {
                requirements.push(Requirement::parse("CUDA_VERSION", &format!("cuda>={release}"))?)
            }
            None => {
                log::debug!("not checking CUDA_VERSION, since {} is no version", Quoted(version))
            }
        }
    }
    Ok(requirements)
}

impl Requirement {
    pub fn parse(origin: &str, text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_LENGTH, "{origin} is longer than {MAX_LENGTH} bytes");
        let mut alternatives = Vec::new();
        let mut follows_or = false;
        for text in pieces(text) {
            if text.eq_ignore_ascii_case("or") {
                follows_or = true;
                continue;
            }
            let terms = text.split(',').filter(|term| !term.is_empty());
            let terms = terms.map(Term::parse).collect::<Result<_>>();
            let terms = terms.map_err(|error| error.to_string());
            alternatives.push(Alternative { text, terms, follows_or });
            follows_or = false;
        }
        Ok(Self { origin: origin.to_owned(), alternatives })
    }

    /// A condition that a person has typed for a count, so every part of it must make sense.
    pub fn for_count(origin: &str, text: &str) -> Result<Self> {
        let is_and = |word: &str| word.eq_ignore_ascii_case("and");
        let words = text.split_whitespace().map(|word| if is_and(word) { "," } else { word });
        let text = Vec::from_iter(words).join(" ");
        let joined = Vec::from_iter(text.split(',').map(str::trim)).join(",");
        let condition = Self::parse(origin, &joined)?;
        condition.validate().map(|()| condition)
    }

    /// The same from a flag, where nothing that is ambiguous has to go on working.
    pub fn of_flag(text: &str) -> Result<Self> {
        let condition = Self::for_count("--match", text)?;
        match condition.ambiguity() {
            Some(why) => bail!(why),
            None => Ok(condition),
        }
    }

    /// People take the blank in `memory>=40GiB arch>=7.0` for an "and", and NVIDIA for an "or".
    pub fn ambiguity(&self) -> Option<String> {
        for (first, second) in self.alternatives.iter().zip(self.alternatives.iter().skip(1)) {
            let (Ok([one]), Ok([other])) = (first.terms.as_deref(), second.terms.as_deref()) else {
                continue;
            };
            let are_on_two_keys =
                std::mem::discriminant(&one.value) != std::mem::discriminant(&other.value);
            // As `arch>=8.0 arch<9.0` are.
            let are_a_range = one.accepts.contains(&Ordering::Greater)
                && other.accepts.contains(&Ordering::Less)
                || one.accepts.contains(&Ordering::Less)
                    && other.accepts.contains(&Ordering::Greater);
            if !second.follows_or && (are_on_two_keys || are_a_range) {
                let both = format!("{},{}", first.text, second.text);
                let either = format!("{} or {}", first.text, second.text);
                return Some(format!(
                    "{} has a blank between two conditions; write {} if both must hold, or {} if \
                     one is enough",
                    self.origin,
                    Quoted(&both),
                    Quoted(&either)
                ));
            }
        }
        None
    }

    pub fn names_profile(&self) -> bool {
        let mut terms = self.alternatives.iter().flat_map(|a| a.terms.iter().flatten());
        terms.any(|term| matches!(term.value, Value::Profile(_)))
    }

    pub fn holds(&self, facts: &Facts) -> bool {
        self.alternatives.is_empty() || self.holds_by(facts).is_some()
    }

    /// The first alternative that holds.
    pub fn holds_by(&self, facts: &Facts) -> Option<&str> {
        let all_hold = |terms: &Vec<Term>| terms.iter().all(|term| term.holds(facts));
        let first = self.alternatives.iter().find(|a| a.terms.as_ref().is_ok_and(all_hold));
        first.map(|alternative| alternative.text.as_str())
    }

    /// Fails for the first alternative that cannot be understood.
    pub fn validate(&self) -> Result<()> {
        match self.alternatives.iter().find_map(|a| a.terms.as_ref().err()) {
            Some(why) => bail!("{} has {why}", self.origin),
            None => Ok(()),
        }
    }
}

/// As it can be parsed again.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let alternatives = self.alternatives.iter().map(|alternative| alternative.text.as_str());
        f.write_str(&Vec::from_iter(alternatives).join(" or "))
    }
}

impl Term {
    fn parse(text: &str) -> Result<Self> {
        use Ordering::{Equal, Greater, Less};
        let invalid = |why: &str| format!("the invalid term {}: {why}", Quoted(text));
        let (key, rest) = text.split_at(text.find(OPERATOR).unwrap_or(text.len()));
        let value = rest.trim_start_matches(OPERATOR);
        let operator = rest.strip_suffix(value).unwrap_or_default();
        let accepts: &[Ordering] = match operator {
            "=" | "==" => &[Equal],
            "!=" => &[Less, Greater],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Greater, Equal],
            _ => bail!(invalid("compare with =, !=, <, <=, > or >=, as in cuda>=12.4")),
        };
        let version =
            || Version::parse(value).with_context(|| invalid("a version is digits and dots"));
        let name = || {
            let valid = !value.is_empty() && !operator.contains(['<', '>']);
            ensure!(valid, invalid("compare it to a name, with = or !="));
            Ok(value.to_ascii_lowercase())
        };
        let value = match key.to_ascii_lowercase().as_str() {
            "cuda" => Value::Cuda(version()?),
            "driver" => Value::Driver(version()?),
            "arch" if is_target(value) => Value::Target(name()?),
            "arch" => Value::Arch(version()?),
            "brand" => Value::Brand(name()?),
            "model" => Value::Model(name()?),
            "profile" => Value::Profile(name()?),
            "memory" => Value::Memory(
                value.parse().ok().with_context(|| invalid("give a size such as 40GiB"))?,
            ),
            _ => {
                bail!(invalid("the keys are cuda, driver, arch, brand, memory, model and profile"))
            }
        };
        Ok(Self { accepts, value })
    }

    pub fn holds(&self, facts: &Facts) -> bool {
        let ordering = match (&self.value, &facts.gpu) {
            (Value::Cuda(value), _) => facts.cuda.map(|cuda| cuda.cmp(value)),
            (Value::Driver(value), _) => Some(facts.driver.cmp(value)),
            (_, None) => return true,
            (Value::Arch(value), Some(gpu)) => gpu.arch.map(|arch| arch.cmp(value)),
            (Value::Target(value), Some(gpu)) => Some(gpu.target.unwrap_or_default().cmp(value)),
            (Value::Brand(value), Some(gpu)) => Some(gpu.brand.to_ascii_lowercase().cmp(value)),
            (Value::Memory(size), Some(gpu)) if self.fits_the_box(*size, gpu) => return true,
            (Value::Memory(size), Some(gpu)) => gpu.memory.map(|bytes| size.compared_to_it(bytes)),
            (Value::Model(value), Some(gpu)) if has_words(gpu.model, value) => {
                Some(Ordering::Equal)
            }
            (Value::Model(_), Some(_)) => Some(Ordering::Less),
            (Value::Profile(value), Some(gpu)) => Some(gpu.profile.cmp(value)),
        };
        ordering.is_some_and(|ordering| self.accepts.contains(&ordering))
    }

    /// Whether `=` or `>=` holds for the size that the card is sold under.
    fn fits_the_box(&self, size: Size, gpu: &GpuFacts) -> bool {
        let Some(ordering) = gpu.memory.and_then(|bytes| size.box_compared_to_it(bytes)) else {
            return false;
        };
        match self.accepts {
            [Ordering::Equal] => ordering.is_eq(),
            [Ordering::Greater, Ordering::Equal] => ordering.is_ge(),
            _ => false,
        }
    }
}

/// The text between blanks. Those around an operator, or before a unit, separate nothing.
fn pieces(text: &str) -> Vec<String> {
    let is_unit = |word: &str| {
        let first = word.split(',').next().unwrap_or_default();
        first.starts_with(char::is_alphabetic) && format!("1{first}").parse::<Size>().is_ok()
    };
    let mut pieces: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match pieces.last_mut() {
            Some(last)
                if last.ends_with(OPERATOR) || word.starts_with(OPERATOR) || is_unit(word) =>
            {
                last.push_str(word);
            }
            _ => pieces.push(word.to_owned()),
        }
    }
    pieces.retain(|piece| piece.contains(|c| c != ','));
    pieces
}

fn is_target(text: &str) -> bool {
    let mut prefixes = Vendor::ALL.into_iter().filter_map(|vendor| vendor.names().arch_prefix);
    prefixes.any(|prefix| text.to_ascii_lowercase().starts_with(prefix))
}

/// Whether each word of `wanted` is one of `model`: an `a10` is no `NVIDIA A100-SXM4-80GB`.
fn has_words(model: &str, wanted: &str) -> bool {
    let is_gap = |c: char| !c.is_alphanumeric();
    wanted.split(is_gap).all(|word| model.split(is_gap).any(|its| its.eq_ignore_ascii_case(word)))
}
