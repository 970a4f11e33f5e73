//! The BPF program with which cgroup v2 filters access to devices.
//!
//! It is called with a pointer in r1 to three words: the access and device type, the major and
//! the minor. It returns 1 to allow.

use serde::{Deserialize, Serialize};

/// The number of a character device.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl std::fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

pub type Instruction = [u8; 8];

const LOAD_WORD: u8 = 0x61;
const AND_32: u8 = 0x54;
const JUMP_IF_DIFFERENT: u8 = 0x55;
const MOVE_32: u8 = 0xb4;
const EXIT: u8 = 0x95;
const CHARACTER_DEVICE: u32 = 2;

/// A program that allows `devices`, and answers for any other device as `program` does.
///
/// Jumps are relative, so `program` can follow our tests unchanged. They leave r1 alone.
pub fn allowing(devices: &[DeviceNumber], program: &[Instruction]) -> Vec<Instruction> {
    let mut tests = Vec::new();
    for device in devices {
        // Each test loads its words anew. What the verifier has learned of a register in one
        // test then ends with it, and the paths that it follows do not multiply.
        tests.extend([
            instruction(LOAD_WORD, 2, 1, 0, 0),
            instruction(AND_32, 2, 0, 0, 0xffff),
            instruction(JUMP_IF_DIFFERENT, 2, 0, 6, CHARACTER_DEVICE),
            instruction(LOAD_WORD, 2, 1, 4, 0),
            instruction(JUMP_IF_DIFFERENT, 2, 0, 4, device.major),
            instruction(LOAD_WORD, 2, 1, 8, 0),
            instruction(JUMP_IF_DIFFERENT, 2, 0, 2, device.minor),
            instruction(MOVE_32, 0, 0, 0, 1),
            instruction(EXIT, 0, 0, 0, 0),
        ]);
    }
    tests.extend_from_slice(program);
    tests
}

/// In little-endian order, like every ABI that has a driver.
fn instruction(code: u8, target: u8, source: u8, offset: i16, value: u32) -> Instruction {
    let ([o0, o1], [v0, v1, v2, v3]) = (offset.to_le_bytes(), value.to_le_bytes());
    [code, source << 4 | target, o0, o1, v0, v1, v2, v3]
}

/// A program that gives every device the same answer.
#[cfg(any(test, fuzzing))]
pub fn answering(answer: u32) -> [Instruction; 2] {
    [instruction(MOVE_32, 0, 0, 0, answer), instruction(EXIT, 0, 0, 0, 0)]
}

/// Runs a program made of our own instructions. The end-to-end tests have the kernel do it.
#[cfg(any(test, fuzzing))]
pub fn interpret(program: &[Instruction], context: [u32; 3]) -> Option<u32> {
    let (mut registers, mut at) = ([0u32; 16], 0);
    loop {
        let [code, operands, o0, o1, value @ ..] = *program.get(at)?;
        let offset = usize::from(u16::from_le_bytes([o0, o1]));
        let value = u32::from_le_bytes(value);
        let target = registers.get_mut(usize::from(operands & 15))?;
        match code {
            LOAD_WORD => *target = *context.get(offset / 4)?,
            AND_32 => *target &= value,
            MOVE_32 => *target = value,
            JUMP_IF_DIFFERENT => at += if *target == value { 0 } else { offset },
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

    proptest! {
        #![proptest_config(crate::format::seeded())]

        #[test]
        fn only_the_named_character_devices_change_their_answer(
            numbers in prop::collection::vec((0..3u32, 0..3u32), 0..5),
            (access, kind, major, minor) in (1..8u32, 1..3u32, 0..3u32, 0..3u32),
        ) {
            let devices: Vec<_> = numbers.iter().map(|&(major, minor)| DeviceNumber { major, minor }).collect();
            let program = allowing(&devices, &answering(7));
            let named = kind == CHARACTER_DEVICE && numbers.contains(&(major, minor));
            let answer = interpret(&program, [access << 16 | kind, major, minor]);
            prop_assert_eq!(answer, Some(if named { 1 } else { 7 }));
        }
    }
}
