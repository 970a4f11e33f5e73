//! PCI addresses.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A PCI address. It is shown as sysfs and procfs name it: `0000:3b:00.0`.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize,
)]
pub struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    pub fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        Self { domain, bus, device, function }
    }

    /// Whether the two differ at most in their function.
    pub fn is_on_device_of(self, other: Self) -> bool {
        Self { function: other.function, ..self } == other
    }

    /// Takes any case, and a domain of any width: NVML prints eight digits, `lspci` none.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |part: &str| {
            let digits = part.bytes().all(|byte| byte.is_ascii_hexdigit());
            digits.then(|| u32::from_str_radix(part, 16).ok())?
        };
        let byte = |part| u8::try_from(hex(part)?).ok();
        let (rest, function) = text.split_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain)?,
            bus: byte(bus)?,
            device: byte(device)?,
            function: byte(function)?,
        })
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:", self.domain, self.bus)?;
        write!(f, "{:02x}.{:x}", self.device, self.function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nvml_and_sysfs_spellings_are_one_address(domain: u16, bus: u8, device in 0..32u8) {
            let id = BusId::parse(&format!("{domain:08X}:{bus:02X}:{device:02X}.0")).unwrap();
            prop_assert_eq!(id.to_string(), format!("{domain:04x}:{bus:02x}:{device:02x}.0"));
            prop_assert_eq!(BusId::parse(&id.to_string()), Some(id));
        }
    }
}
