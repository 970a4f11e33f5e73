//! The BPF program with which cgroup v2 filters access to devices.
//!
//! It is called with a pointer in r1 to three words: the access and device type, the major and
//! the minor. It returns 1 to allow.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// The number of a character device.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    pub fn of(node: &std::fs::Metadata) -> Self {
        Self { major: rustix::fs::major(node.rdev()), minor: rustix::fs::minor(node.rdev()) }
    }
}

impl std::fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

pub type Instruction = [u8; 8];

/// One line of a device policy. What it leaves open, it matches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub allow: bool,
    pub kind: Option<u32>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub access: u32,
}

/// A character device that only some users may open.
#[derive(Debug)]
pub struct Gate {
    pub number: DeviceNumber,
    /// By their real ids. Any beyond [`MAX_RANGES`] are left out.
    pub users: Vec<RangeInclusive<u32>>,
}

/// A jump must get past them all.
const MAX_RANGES: usize = 4096;

pub const BLOCK: u32 = 1;
pub const CHARACTER: u32 = 2;
pub const MKNOD: u32 = 1;
pub const READ: u32 = 2;
pub const WRITE: u32 = 4;
const ANY_ACCESS: u32 = MKNOD | READ | WRITE;

const LOAD_WORD: u8 = 0x61;
const AND_32: u8 = 0x54;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_IF_DIFFERENT: u8 = 0x55;
const MOVE_32: u8 = 0xb4;
const COPY_32: u8 = 0xbc;
const SUBTRACT_32: u8 = 0x14;
/// Linux has it since 5.1. The jumps on 64 bits would take a large id for a negative number.
const JUMP_IF_GREATER_32: u8 = 0x26;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
/// It returns the group in the upper half of r0, and the user in the lower.
const GET_CURRENT_UID_GID: u32 = 15;

impl Rule {
    fn allowing(major: u32, minor: Option<u32>) -> Self {
        Self { allow: true, kind: Some(CHARACTER), major: Some(major), minor, access: ANY_ACCESS }
    }

    /// Answers if the rule matches, and otherwise goes on. It leaves r1 alone.
    fn compile(&self) -> Vec<Instruction> {
        self.leading_to(answering(self.allow.into()).into())
    }

    /// The same with other code for a match, which must answer.
    ///
    /// Each test loads its word anew. What the verifier has learned of a register in one rule
    /// then ends with it, and the paths that it follows do not multiply.
    fn leading_to(&self, on_match: Vec<Instruction>) -> Vec<Instruction> {
        let mut tests = Vec::new();
        let mut test = |offset, mask, jump, value| tests.push((offset, mask, jump, value));
        self.kind.inspect(|&kind| test(0, 0xffff, JUMP_IF_DIFFERENT, kind));
        self.major.inspect(|&major| test(4, u32::MAX, JUMP_IF_DIFFERENT, major));
        self.minor.inspect(|&minor| test(8, u32::MAX, JUMP_IF_DIFFERENT, minor));
        match self.allow {
            _ if self.access == ANY_ACCESS => {}
            true => test(0, (!self.access & ANY_ACCESS) << 16, JUMP_IF_DIFFERENT, 0),
            false => test(0, self.access << 16, JUMP_IF_EQUAL, 0),
        }
        // Built from the end, so that each jump knows how much it skips.
        let mut code = VecDeque::from(on_match);
        for (offset, mask, jump, value) in tests.into_iter().rev() {
            let skipped = i16::try_from(code.len()).unwrap_or(i16::MAX);
            code.push_front(instruction(jump, 2, 0, skipped, value));
            if mask != u32::MAX {
                code.push_front(instruction(AND_32, 2, 0, 0, mask));
            }
            code.push_front(instruction(LOAD_WORD, 2, 1, offset, 0));
        }
        code.into()
    }
}

/// Whether the last of `rules` that has a say in opening this character device allows it.
pub fn allows(rules: &[Rule], device: DeviceNumber) -> bool {
    let fits = |wanted: Option<u32>, actual| wanted.is_none_or(|wanted| wanted == actual);
    let has_a_say = |rule: &&Rule| {
        let numbers = fits(rule.major, device.major) && fits(rule.minor, device.minor);
        numbers && fits(rule.kind, CHARACTER) && rule.access & (READ | WRITE) != 0
    };
    rules.iter().rfind(has_a_say).is_some_and(|rule| rule.allow)
}

/// A program that allows or denies `devices`, and answers for any other device as `program` does.
/// Jumps are relative, so that can follow our tests unchanged.
pub fn deciding(
    allow: bool,
    devices: &[DeviceNumber],
    program: &[Instruction],
) -> Vec<Instruction> {
    // Runtimes let every container make nodes, which is harmless.
    let access = if allow { MKNOD | READ | WRITE } else { READ | WRITE };
    let rule = |device: &DeviceNumber| Rule {
        allow,
        access,
        ..Rule::allowing(device.major, Some(device.minor))
    };
    devices
        .iter()
        .flat_map(|device| rule(device).compile())
        .chain(program.iter().copied())
        .collect()
}

/// A program that allows everything but opening a gate's device as one who is not among its users.
pub fn gated(gates: &[Gate]) -> Vec<Instruction> {
    // Nearly every device that is opened has another major, and is allowed at once.
    let majors = BTreeSet::from_iter(gates.iter().map(|gate| gate.number.major));
    let mut first = VecDeque::from(answering(1));
    for major in majors {
        let skipped = i16::try_from(first.len()).unwrap_or(i16::MAX);
        first.push_front(instruction(JUMP_IF_EQUAL, 2, 0, skipped, major));
        first.push_front(instruction(LOAD_WORD, 2, 1, 4, 0));
    }
    let mut program = Vec::from(first);
    for Gate { number, users } in gates {
        let opening = Rule {
            allow: false,
            access: READ | WRITE,
            ..Rule::allowing(number.major, Some(number.minor))
        };
        program.extend(opening.leading_to(allowing_only(users)));
    }
    // The verifier refuses code that cannot be reached.
    if !gates.is_empty() {
        program.extend(answering(1));
    }
    program
}

fn allowing_only(users: &[RangeInclusive<u32>]) -> Vec<Instruction> {
    let mut code = vec![instruction(CALL, 0, 0, 0, GET_CURRENT_UID_GID)];
    for range in users.iter().filter(|range| !range.is_empty()).take(MAX_RANGES) {
        // An id beneath the range wraps round, so one test does for both ends.
        code.push(instruction(COPY_32, 2, 0, 0, 0));
        code.push(instruction(SUBTRACT_32, 2, 0, 0, *range.start()));
        code.push(instruction(JUMP_IF_GREATER_32, 2, 0, 2, range.end() - range.start()));
        code.extend(answering(1));
    }
    code.extend(answering(0));
    code
}

/// The program that a runtime makes of a spec's rules, of which the last that matches counts.
pub fn from_rules(rules: &[Rule]) -> Vec<Instruction> {
    // What runc and crun both allow in every container: making nodes, and /dev/null, zero, full,
    // random, urandom, tty, ptmx and the terminals.
    let mknod = Rule { allow: true, kind: None, major: None, minor: None, access: MKNOD };
    let usual = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)]
        .map(|(a, b)| Rule::allowing(a, Some(b)));
    let mut program = Vec::new();
    for rule in [mknod, Rule::allowing(136, None)].iter().chain(&usual).chain(rules.iter().rev()) {
        let code = rule.compile();
        program.extend(&code);
        // The verifier refuses code that cannot be reached.
        if code == answering(rule.allow.into()) {
            return program;
        }
    }
    program.extend(answering(0));
    program
}

/// In little-endian order, like every ABI that has a driver.
fn instruction(code: u8, target: u8, source: u8, offset: i16, value: u32) -> Instruction {
    let ([o0, o1], [v0, v1, v2, v3]) = (offset.to_le_bytes(), value.to_le_bytes());
    [code, source << 4 | target, o0, o1, v0, v1, v2, v3]
}

/// A program that gives every device the same answer.
pub fn answering(answer: u32) -> [Instruction; 2] {
    [instruction(MOVE_32, 0, 0, 0, answer), instruction(EXIT, 0, 0, 0, 0)]
}

/// Runs a program made of our own instructions. The end-to-end tests have the kernel do it.
#[cfg(any(test, fuzzing))]
pub fn interpret(program: &[Instruction], context: [u32; 3]) -> Option<u32> {
    interpret_as(0, program, context)
}

#[cfg(any(test, fuzzing))]
fn interpret_as(uid: u32, program: &[Instruction], context: [u32; 3]) -> Option<u32> {
    let (mut registers, mut at) = ([0u32; 16], 0);
    loop {
        let [code, operands, o0, o1, value @ ..] = *program.get(at)?;
        let offset = usize::from(u16::from_le_bytes([o0, o1]));
        let value = u32::from_le_bytes(value);
        let source = *registers.get(usize::from(operands >> 4))?;
        let target = registers.get_mut(usize::from(operands & 15))?;
        match code {
            LOAD_WORD => *target = *context.get(offset / 4)?,
            AND_32 => *target &= value,
            MOVE_32 => *target = value,
            JUMP_IF_DIFFERENT => at += if *target == value { 0 } else { offset },
            JUMP_IF_EQUAL => at += if *target == value { offset } else { 0 },
            COPY_32 => *target = source,
            SUBTRACT_32 => *target = target.wrapping_sub(value),
            JUMP_IF_GREATER_32 => at += if *target > value { offset } else { 0 },
            CALL => *target = uid,
            EXIT => return Some(*target),
            _ => return None,
        }
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn rule() -> impl Strategy<Value = Rule> {
        use prop::option::of;
        (any::<bool>(), of(1..3u32), of(7..9u32), of(0..2u32), 1..8u32).prop_map(
            |(allow, kind, major, minor, access)| Rule { allow, kind, major, minor, access },
        )
    }

    fn number() -> impl Strategy<Value = DeviceNumber> {
        (0..3u32, 0..3u32).prop_map(|(major, minor)| DeviceNumber { major, minor })
    }

    fn id() -> impl Strategy<Value = u32> {
        prop_oneof![0..4u32, u32::MAX - 2..=u32::MAX]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_last_rule_that_matches_counts(
            rules in prop::collection::vec(rule(), 0..6),
            access in prop_oneof![Just(READ), Just(WRITE)],
            (kind, major, minor) in (1..3u32, 7..9u32, 0..2u32),
        ) {
            let fits = |wanted: Option<u32>, actual| wanted.is_none_or(|wanted| wanted == actual);
            let matches = |rule: &&Rule| {
                let numbers = fits(rule.major, major) && fits(rule.minor, minor);
                rule.access & access != 0 && fits(rule.kind, kind) && numbers
            };
            let expected = rules.iter().rfind(matches).is_some_and(|rule| rule.allow);
            let answer = interpret(&from_rules(&rules), [access << 16 | kind, major, minor]);
            prop_assert_eq!(answer, Some(expected.into()));
        }

        #[test]
        fn a_gate_keeps_only_other_users_from_opening_its_device(
            gates in prop::collection::btree_map(
                number(),
                prop::collection::vec((id(), id()), 0..3),
                0..4,
            ),
            (access, kind, opened, uid) in (1..8u32, 1..3u32, number(), id()),
        ) {
            let gates = Vec::from_iter(gates.into_iter().map(|(number, users)| Gate {
                number,
                users: users.into_iter().map(|(first, last)| first..=last).collect(),
            }));
            let keeps_out = |gate: &Gate| {
                gate.number == opened && !gate.users.iter().any(|users| users.contains(&uid))
            };
            let is_denied = kind == CHARACTER && access != MKNOD && gates.iter().any(keeps_out);
            let context = [access << 16 | kind, opened.major, opened.minor];
            prop_assert_eq!(interpret_as(uid, &gated(&gates), context), Some((!is_denied).into()));
        }

        #[test]
        fn only_the_named_character_devices_change_their_answer(
            devices in prop::collection::vec(number(), 0..5),
            (access, kind, opened) in (1..8u32, 1..3u32, number()),
        ) {
            let program = deciding(true, &devices, &answering(7));
            let named = kind == CHARACTER && devices.contains(&opened);
            let answer = interpret(&program, [access << 16 | kind, opened.major, opened.minor]);
            prop_assert_eq!(answer, Some(if named { 1 } else { 7 }));
        }
    }
}
