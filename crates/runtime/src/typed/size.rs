//! Sizes of GPU memory: `40GiB`, `1.5G`, `80 GB`, `512MiB`.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    amount: u64,
    unit: Unit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    MiB,
    GiB,
    /// The makers of GPUs write this and mean GiB, but before ECC has taken its share.
    GB,
}

impl Size {
    pub fn bytes(self) -> u64 {
        self.amount * self.unit.bytes()
    }

    /// How a GPU's memory compares to this size. The memory is rounded up to the unit, since a card
    /// that is sold as 24 GB reports 23.99 GiB.
    pub fn compared_to_it(self, memory: u64) -> Ordering {
        memory.div_ceil(self.unit.bytes()).cmp(&self.amount)
    }

    /// The same for the size on the box of a card whose ECC takes a part of the memory.
    pub fn box_compared_to_it(self, memory: u64) -> Option<Ordering> {
        let on_the_box = size_before_ecc(memory).filter(|_| self.unit == Unit::GB)?;
        Some(on_the_box.cmp(&self.amount))
    }

    /// Whether `memory>=` this size holds for a GPU with that many bytes.
    pub fn fits_in(self, memory: u64) -> bool {
        self.compared_to_it(memory).is_ge()
            || self.box_compared_to_it(memory).is_some_and(Ordering::is_ge)
    }
}

impl Unit {
    fn bytes(self) -> u64 {
        if self == Self::MiB { 1 << 20 } else { 1 << 30 }
    }
}

/// In GiB. ECC takes a sixteenth of a card with GDDR memory and the driver a little more, so a T4
/// of 16 GB reports 15360 MiB. Such cards come in multiples of 4 GiB.
fn size_before_ecc(bytes: u64) -> Option<u64> {
    let size = bytes.div_ceil(4 << 30) * 4;
    let percent = (bytes >> 20).saturating_mul(100).checked_div(size << 10)?;
    (92..94).contains(&percent).then_some(size)
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(&text.trim().to_ascii_lowercase())
            .context("a size is a number with its unit, such as `20GiB` or `512MiB`")
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
fn parse(text: &str) -> Option<Size> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    let (unit, factor) = match unit.trim() {
        "m" | "mi" | "mb" | "mib" => (Unit::MiB, 1.0),
        "gi" | "gib" => (Unit::GiB, 1.0),
        "g" | "gb" => (Unit::GB, 1.0),
        "t" | "ti" | "tb" | "tib" => (Unit::GiB, 1024.0),
        _ => return None,
    };
    let is_in_range = |amount: &f64| amount * (unit.bytes() as f64) < 1e15;
    let amount = Some(number.parse::<f64>().ok()? * factor).filter(is_in_range)?;
    if amount.fract() == 0.0 || unit == Unit::MiB {
        Some(Size { amount: amount as u64, unit })
    } else {
        Some(Size { amount: (amount * 1024.0) as u64, unit: Unit::MiB })
    }
}

/// As it can be parsed again.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.amount, self.unit)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_taken() {
        for (text, mebibytes) in [
            ("512MiB", 512),
            ("512m", 512),
            (" 20 gib ", 20 << 10),
            ("20Gi", 20 << 10),
            ("80GB", 80 << 10),
            ("1.5G", 1536),
            ("1TiB", 1 << 20),
        ] {
            assert_eq!(text.parse::<Size>().unwrap().bytes(), mebibytes << 20, "{text}");
        }
    }

    #[test]
    fn what_is_refused() {
        for text in ["", "20", "GiB", "-1GiB", "1e3MiB", "20KiB", "1.2.3G", "50%", "9999999999G"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_fits_the_card_that_is_sold_as_that() {
        const H100: u64 = 81559 << 20;
        const T4: u64 = 15360 << 20;
        for (text, memory, fits) in [
            ("80GB", H100, true),
            ("80GiB", H100, true),
            ("81920MiB", H100, false),
            ("81GB", H100, false),
            ("16GB", T4, true),
            ("16GiB", T4, false),
        ] {
            assert_eq!(text.parse::<Size>().unwrap().fits_in(memory), fits, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_we_print_is_read_back(text in "([0-9]{1,5}(\\.[0-9]{1,2})? ?[mMgG]|[0-9]\\.[0-9][tT])i?[bB]?") {
            let size: Size = text.parse().unwrap();
            prop_assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
        }
    }
}
