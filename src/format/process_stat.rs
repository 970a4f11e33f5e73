//! `/proc/<pid>/stat`.

use super::text;

const PF_EXITING: u64 = 0x4;
const SIGKILL_BIT: u64 = 1 << 8;

#[derive(Debug, PartialEq)]
pub struct Stat {
    pub name: String,
    pub parent: u32,
    pub session: u32,
    /// In clock ticks since boot.
    pub start: u64,
    /// A zombie, with no thread left that could use a device.
    pub is_dead: bool,
    /// It has SIGKILL pending, or has begun to exit.
    pub is_dying: bool,
    pub is_stopped: bool,
}

impl Stat {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(bytes);
        // A process chooses its name, parentheses and all.
        let (name, rest) = line.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        // By their numbers in proc(5).
        let field = |number: usize| fields.get(number - 3).copied();
        let number = |number| text::number::<u64>(field(number)?);
        let (zombie, threads) = (matches!(field(3)?, "Z" | "X"), number(20)?);
        Some(Self {
            name: name.to_owned(),
            parent: text::number(field(4)?)?,
            // One that is being reaped has -1.
            session: text::number(field(6)?).unwrap_or(0),
            start: number(22)?,
            is_dead: zombie && threads <= 1,
            is_dying: number(31)? & SIGKILL_BIT != 0 || number(9)? & PF_EXITING != 0,
            is_stopped: field(3)? == "T",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn this_process_is_alive() {
        let stat = Stat::parse(&std::fs::read("/proc/self/stat").unwrap()).unwrap();
        assert_eq!(stat.parent, std::os::unix::process::parent_id());
        assert!(!stat.is_dead && !stat.is_dying && !stat.is_stopped);
    }

    proptest! {
        #![proptest_config(crate::format::seeded())]

        #[test]
        fn a_process_cannot_name_itself_dead(
            name in "(\\) Z |[() \n0-9a-z]){0,15}",
            threads in 1..3u32,
            state in "[SZ]",
        ) {
            let line = format!(
                "7 ({name}) {state} 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 99 \
                 0 0 0 0 0 0 0 0 0 0\n"
            );
            let stat = Stat::parse(line.as_bytes()).unwrap();
            prop_assert_eq!((stat.name, stat.start), (name, 99));
            prop_assert_eq!(stat.is_dead, state == "Z" && threads == 1);
        }
    }
}
